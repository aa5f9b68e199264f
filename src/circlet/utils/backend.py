"""The differences between NumPy, PyTorch and Dask arrays. Nothing here imports PyTorch or Dask."""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from circlet.utils.types import AnyArray, Array, ArraySource, BackendDType, EagerArray, SignalLike, Tensor
from circlet.utils.validation import as_real_array, check_finite, check_real, get_float_dtype


def is_tensor(array: object) -> bool:
    """Return whether `array` is a PyTorch tensor."""
    return is_torch_array(array)


def is_dask_array(array: object) -> bool:
    """Return whether `array` is a Dask array."""
    return "dask.array" in sys.modules and isinstance(array, sys.modules["dask.array"].Array)


def get_namespace(array: AnyArray) -> ModuleType:
    """Return the Python array API namespace of `array`."""
    return np if isinstance(array, np.ndarray | np.generic) else array_namespace(array)


def get_fft_module(array: EagerArray) -> ModuleType:
    """Return the FFT module for `array`. SciPy's is faster than NumPy's."""
    if not isinstance(array, np.ndarray):
        return get_namespace(array).fft
    import scipy.fft

    return scipy.fft


def to_device_of(array: EagerArray, values: EagerArray) -> EagerArray:
    """Convert `values` to the array type and device of `array`, keeping their dtype."""
    if is_tensor(array) and isinstance(values, np.ndarray):
        values = np.require(values, requirements=["C", "W"])  # tensors have no negative strides and no read-only flag
    return get_namespace(array).asarray(values, device=array.device)


def to_numpy(array: SignalLike) -> Array:
    """Convert any array to NumPy: compute a Dask array; detach a tensor and copy it to the host."""
    if is_tensor(array):
        return _promote_tensor(array, half_only=True).numpy(force=True)
    return np.asarray(array)


def get_result_dtype(array: ArraySource) -> BackendDType:
    """Return the dtype of a task's result for `array`. A tensor must have passed `validate_array`."""
    return array.dtype if is_tensor(array) else get_float_dtype(array.dtype)


def as_float32(array: EagerArray) -> EagerArray:
    """Convert `array` to float32, without a copy if it already is."""
    xp = get_namespace(array)
    return xp.astype(array, xp.float32, copy=False)


def as_float64(array: EagerArray) -> EagerArray:
    """Convert `array` to float64, or to float32 on MPS devices, which have no float64."""
    xp = get_namespace(array)
    return xp.astype(array, xp.float32 if str(array.device).startswith("mps") else xp.float64, copy=False)


def clip(array: EagerArray, low: float, high: float) -> EagerArray:
    """Clip `array` to [low, high]. The array API's `clip` is slow on tensors, and so is its gradient."""
    if is_tensor(array):
        return get_namespace(array).nn.functional.hardtanh(array, low, high)
    return array.clip(low, high)


def apply_relu(array: EagerArray) -> EagerArray:
    """Return ``max(array, 0)``. The array API has no such operation, and PyTorch's own has a cheaper gradient."""
    return sys.modules["torch"].relu(array) if is_tensor(array) else array.clip(0, None)


def apply_sigmoid(array: EagerArray) -> EagerArray:
    """Return ``1 / (1 + exp(-array))``, without overflow."""
    return sys.modules["torch"].sigmoid(array) if is_tensor(array) else (1 + np.tanh(array / 2)) / 2


def disable_autocast(array: AnyArray) -> AbstractContextManager[object]:
    """Return a context in which `torch.autocast` is off on the device of `array`, if that is a tensor."""
    if not is_tensor(array):
        return nullcontext()
    torch = sys.modules["torch"]
    device_type = str(array.device).partition(":")[0]
    return torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext()


def validate_array(values: SignalLike, name: str) -> AnyArray:
    """Return `values` as a non-empty real NumPy, Dask or PyTorch array. A tensor is detached, and float32 or float64.

    Raises
    ------
    ValueError
        With `name` as the name of the argument.
    """
    if is_dask_array(values):
        check_real(values, name)
        return values
    if not is_tensor(values):
        return as_real_array(values, name)
    tensor = _promote_tensor(values)
    check_real(np.broadcast_to(np.zeros((), complex if tensor.is_complex() else float), tensor.shape), name)
    return tensor


def reject_non_finite(array: EagerArray, name: str = "signal") -> None:
    """Raise ValueError if `array` contains NaN or infinity."""
    if is_tensor(array):
        array = to_numpy(get_namespace(array).stack([array.min(), array.max()]))
    check_finite(array, name)


def require_numpy(array: EagerArray, model_description: str) -> Array:
    """Return `array`, or raise ValueError if it is a tensor, which this kind of model does not support."""
    if not isinstance(array, np.ndarray):
        raise ValueError(
            f"model is {model_description}, but tensors require a cascade; use a pretrained model or one from "
            "circlet.tune, or pass a NumPy array"
        )
    return array


def is_complex(values: object) -> bool:
    """Return whether `values` is a complex array of any type, or a list of complex numbers."""
    return values.is_complex() if is_tensor(values) else np.iscomplexobj(values)  # type: ignore


def split_complex(values: SignalLike) -> AnyArray:
    """Return the real and imaginary parts, stacked along a new first axis. Masked entries become NaN."""
    if is_tensor(values):
        return sys.modules["torch"].view_as_real(values.resolve_conj()).movedim(-1, 0)  # type: ignore[union-attr]
    array: AnyArray = values if is_dask_array(values) else np.ma.filled(values, np.nan)
    return np.stack([array.real, array.imag])


def join_complex(parts: AnyArray) -> AnyArray:
    """Invert `split_complex`."""
    return sys.modules["torch"].complex(parts[0], parts[1]) if is_tensor(parts) else parts[0] + 1j * parts[1]


def _promote_tensor(tensor: Tensor, half_only: bool = False) -> Tensor:
    """Detach `tensor` and convert it to the dtype of results; with `half_only`, only convert 16-bit floats."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_complex() or (half_only and tensor.dtype not in (torch.float16, torch.bfloat16)):
        return tensor
    needs_float64 = tensor.dtype in (torch.float64, torch.int32, torch.int64) and tensor.device.type != "mps"
    return tensor.to(torch.float64 if needs_float64 else torch.float32)
