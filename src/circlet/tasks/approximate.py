"""The sparse approximation of a signal by a patch dictionary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

from circlet.dictionary.coder import get_coder
from circlet.dictionary.codes import Codes
from circlet.dictionary.model import SparseModel
from circlet.dictionary.signals import list_channel_groups, subtract_means
from circlet.dsp.patches import PatchGrid
from circlet.priors.dictionary import approximate_patches
from circlet.priors.options import check_model_compatibility, resolve_model
from circlet.tasks.request import TaskInput
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import is_dask_array, is_tensor
from circlet.utils.types import AnyArray, Array, DType, FloatArray, ModelLike, Shape, SignalLike
from circlet.utils.validation import check_finite, check_shape, get_float_dtype

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@overload
def approximate(
    signal: SignalLike, model: ModelLike, *, stride: int | Sequence[int] | None = None,
    return_codes: Literal[False] = False, channel_axis: int | None = None, batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None, n_jobs: int | None = None,
) -> AnyArray: ...  # fmt: skip


@overload
def approximate(
    signal: SignalLike, model: ModelLike, *, stride: int | Sequence[int] | None = None, return_codes: Literal[True],
    channel_axis: int | None = None, batch_axes: int | Sequence[int] = (), sample_rate: float | None = None,
    n_jobs: int | None = None,
) -> "tuple[FloatArray, csr_array, FloatArray]": ...  # fmt: skip


def approximate(
    signal: SignalLike,
    model: ModelLike,
    *,
    stride: int | Sequence[int] | None = None,
    return_codes: bool = False,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    n_jobs: int | None = None,
) -> "AnyArray | tuple[FloatArray, csr_array, FloatArray]":
    """Replace each patch of a signal by its sparse approximation.

    Parameters
    ----------
    signal : NumPy or Dask array
    model : PhaseInvariantDictionary, KSVD or path
        Its coding settings apply. A single-channel dictionary codes each channel separately.
    stride : int or sequence of int, optional
        The distance between patches. By default they do not overlap; overlapping ones are averaged.
    return_codes : bool, default=False
        Also return the codes and means from which the result can be reconstructed.
    channel_axis, batch_axes, sample_rate, n_jobs
        As for `denoise`.

    Returns
    -------
    approximation : ndarray
        Floats, in the shape and units of `signal`.
    codes : scipy.sparse.csr_array of shape (n_patches, n_atoms)
        Only with `return_codes`. Rows run over batch items, then separately coded channels, then patches in C order.
        Patches lie at every multiple of `stride` that overlaps the signal, which is mirrored at its edges.
    means : ndarray of shape (n_patches, the model's n_channels)
        Only with `return_codes`. The mean subtracted from each patch of an image or volume before coding; 0 in 1-D.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> dictionary = circlet.PhaseInvariantDictionary.from_generators([[4, 1, -2, -3]], n_nonzero=1)
    >>> signal = np.tile([-4.0, -6, 8, 2], 10)
    >>> np.allclose(circlet.approximate(signal, dictionary), signal)
    True
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    resolved = resolve_model(model)
    if not isinstance(resolved, SparseModel):
        raise ValueError(
            "approximate needs a dictionary of patches as model; fit one, or run `circlet learn dictionary`. "
            "A ConvolutionalDictionary has its own reconstruct method"
        )
    if is_tensor(signal) or (return_codes and is_dask_array(signal)):
        raise ValueError("approximate takes NumPy arrays and, without return_codes, Dask arrays; convert the signal")
    check_model_compatibility(resolved, (*task.shape, task.n_channels), sample_rate)
    dictionary = _rescale_coding_settings(resolved, task.signal.dtype)
    strides = _resolve_stride(stride, dictionary.patch_shape)
    halo = [n - 1 for n in dictionary.patch_shape]
    approximation = task.run(lambda _: TilePlan(partial(_approximate_tile, dictionary, strides, n_jobs), halo, strides))
    if not return_codes:
        return approximation
    items = [task.array[index] for index in np.ndindex(task.batch_shape)]
    parts = [item[..., channels] for item in items for channels in list_channel_groups(dictionary, item)]
    codes, means = zip(*(_encode_signal(dictionary, strides, n_jobs, part) for part in parts), strict=True)
    matrix = Codes.concatenate(codes, sum(map(len, means))).to_csr(dictionary.n_atoms)
    return approximation, matrix, np.concatenate(means)


def _resolve_stride(stride: int | Sequence[int] | None, patch_shape: Shape) -> Shape:
    strides = patch_shape if stride is None else check_shape(stride, "stride")
    if len(strides) == 1:
        strides *= len(patch_shape)
    if len(strides) != len(patch_shape) or any(np.greater(strides, patch_shape)):
        raise ValueError(f"stride must be one integer or one per axis, at most {patch_shape}, got {stride}")
    return strides


def _approximate_tile(model: SparseModel, stride: Shape, n_jobs: int | None, tile: Array) -> FloatArray:
    check_finite(tile)
    return approximate_patches(tile, get_coder(model, get_float_dtype(tile.dtype)), stride, n_jobs)


def _encode_signal(model: SparseModel, stride: Shape, n_jobs: int | None, signal: Array) -> tuple[Codes, FloatArray]:
    coder = get_coder(model, get_float_dtype(signal.dtype))
    rows = PatchGrid(signal.shape[:-1], model.patch_shape, stride).cut(signal.astype(coder.dtype, copy=False))
    means = subtract_means(model, rows)
    return coder.encode(rows, n_jobs), means


def _rescale_coding_settings(model: SparseModel, dtype: DType) -> SparseModel:
    """Convert `max_error` or `penalty` from the full scale of the training signals to that of an integer `dtype`."""
    if model.origin.full_scale is None or dtype.kind not in "iu":
        return model
    ratio = np.iinfo(dtype).max / model.origin.full_scale
    if model.penalty is not None:
        return replace(model, penalty=model.penalty * ratio)
    return model if model.max_error is None else replace(model, max_error=model.max_error * ratio**2)
