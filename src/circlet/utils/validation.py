"""Validation of users' arguments. Each error names the parameter and its value."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.utils.types import AnyArray, Array, DType, Shape


def get_float_dtype(dtype: DTypeLike) -> DType:
    """Return the dtype of results: float32 if that represents every value of `dtype`, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def check_real(array: AnyArray, name: str) -> None:
    """Raise ValueError if `array`, which may be lazy, is empty or not of a real dtype."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {array.dtype}; pass real numbers")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, so it is empty or a single number; pass an array of samples")


def as_real_array(values: ArrayLike, name: str = "signal") -> Array:
    """Return `values` as a non-empty real array, without a conversion or a copy. Masked entries become NaN."""
    if isinstance(values, np.ma.MaskedArray):
        check_real(values, name)
        values = np.ma.filled(values.astype(get_float_dtype(values.dtype)), np.nan)
    array = np.asarray(values)
    check_real(array, name)
    return array


def check_finite(array: Array, name: str = "signal", *, allow_nan: bool = False) -> None:
    """Raise ValueError for infinity, and for NaN unless `allow_nan`. No temporary array is allocated."""
    if array.dtype.kind != "f" or np.isfinite([array.min(), array.max()]).all():
        return
    if np.isinf([np.fmin.reduce(array, axis=None), np.fmax.reduce(array, axis=None)]).any():
        raise ValueError(f"{name} contains infinity; replace it, or mark it as missing with NaN and use inpaint")
    if not allow_nan:
        raise ValueError(f"{name} contains NaN; fill missing samples with inpaint first")


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Raise ValueError if `value` is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_count(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer >= {minimum}, got {value!r}")
    return int(value)


def check_positive(value: object, name: str) -> float:
    """Return `value` as a finite positive float."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def check_shape(value: int | Sequence[int], name: str) -> Shape:
    """Return a length, or a sequence of one to three lengths, as a tuple."""
    lengths = tuple(value) if np.ndim(value) == 1 else (value,)  # type: ignore[arg-type]
    if not 1 <= len(lengths) <= 3 or not all(isinstance(length, Integral) and int(length) > 0 for length in lengths):
        raise ValueError(f"{name} must be one to three positive integers, got {value!r}")
    return tuple(map(int, lengths))  # type: ignore[arg-type]


def check_sigma(sigma: ArrayLike, name: str = "sigma") -> Array:
    """Return noise levels of any shape as a float array."""
    values = np.asarray(sigma)
    if values.dtype.kind not in "biuf" or not values.size or not 0 <= values.min() <= values.max() < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {sigma!s:.80}")
    return values if values.dtype == np.float32 else values.astype(np.float64, copy=False)


def broadcast_per_channel(sigma: ArrayLike, n_channels: int, name: str = "sigma") -> Array:
    """Return one noise level, or one per channel, as a new float64 array of shape (n_channels,)."""
    values = check_sigma(sigma, name)
    if values.ndim > 1 or values.size not in (1, n_channels):
        raise ValueError(f"{name} has shape {values.shape}; pass one number, or one for each of {n_channels} channels")
    return np.broadcast_to(values, n_channels).astype(np.float64)
