"""Type aliases and protocols that several packages share. PyTorch and Dask are imported only by type checkers."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import dask.array
    import torch

Array: TypeAlias = NDArray[Any]
FloatArray: TypeAlias = NDArray[np.floating[Any]]
IntArray: TypeAlias = NDArray[np.integer[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
DType: TypeAlias = np.dtype[Any]

if TYPE_CHECKING:
    Tensor: TypeAlias = torch.Tensor
    DaskArray: TypeAlias = dask.array.Array
    BackendDType: TypeAlias = DType | torch.dtype
else:
    Tensor = DaskArray = BackendDType = Any
EagerArray: TypeAlias = Array | Tensor  # in memory, on any device
AnyArray: TypeAlias = Array | Tensor | DaskArray
SignalLike: TypeAlias = ArrayLike | Tensor | DaskArray  # the signal argument of a public task

Shape: TypeAlias = tuple[int, ...]
Slices: TypeAlias = tuple[slice, ...]
Preset: TypeAlias = Literal["best", "fast"]
RandomState: TypeAlias = int | np.random.Generator | None


class ArraySource(Protocol):
    """An array of shape ``(*signal_shape, n_channels)`` that is read by slicing: in memory, lazy, or in a file.

    A source with one signal axis need only support ``source[start:stop]``.
    """

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> BackendDType: ...

    def __getitem__(self, index: Any, /) -> AnyArray: ...


class Model(Protocol):
    """A frozen model dataclass, as `circlet.serialization` stores it."""

    @property
    def origin(self) -> Any: ...


class Estimator(Protocol):
    """An estimator that holds its `Model` once it is fitted."""

    @property
    def model_(self) -> Model: ...


ModelLike: TypeAlias = Model | Estimator | str | os.PathLike[str]  # str: a path, a pretrained name or "self"
ResolvedModel: TypeAlias = Model | Literal["self"] | None


class _TensorLike(Protocol):
    def detach(self) -> object: ...


class _DaskLike(Protocol):
    def __dask_graph__(self) -> object: ...


_ForeignArray = TypeVar("_ForeignArray", bound=_TensorLike | _DaskLike)
_Parameters = ParamSpec("_Parameters")


class ArrayTask(Protocol[_Parameters]):
    """A task that maps a tensor to a tensor, a Dask array to a Dask array, and any other array to a NumPy array."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, signal: _ForeignArray, *args: _Parameters.args, **kwargs: _Parameters.kwargs
    ) -> _ForeignArray: ...

    @overload
    def __call__(self, signal: ArrayLike, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Array: ...


def overload_array_types(task: Callable[Concatenate[SignalLike, _Parameters], AnyArray]) -> ArrayTask[_Parameters]:
    """Declare to type checkers that `task` returns the array type of its first argument. Return `task` itself."""
    return cast(ArrayTask[_Parameters], task)
