"""Error metrics in decibels."""

import math

import numpy as np
from numpy.typing import ArrayLike


def compute_ratio_db(power: float, error_power: float) -> float:
    """Return ``10 * log10(power / error_power)``: infinity for no error, and minus infinity for no power."""
    if error_power == 0:
        return math.inf
    return -math.inf if power == 0 else 10 * (math.log10(power) - math.log10(error_power))


def compute_snr(reference: ArrayLike, estimate: ArrayLike) -> float:
    """Return the energy of `reference` over that of ``estimate - reference``, in dB. Both may be complex."""
    return compute_ratio_db(_compute_mean_square(reference, 0), _compute_mean_square(estimate, reference))


def compute_psnr(reference: ArrayLike, estimate: ArrayLike, data_range: float = 255.0) -> float:
    """Return ``data_range**2`` over the mean squared error of `estimate`, in dB."""
    return compute_ratio_db(data_range**2, _compute_mean_square(estimate, reference))


def _compute_mean_square(values: ArrayLike, offset: ArrayLike) -> float:
    difference = np.asarray(values) * np.float64(1) - np.asarray(offset)  # integers would wrap around
    return float(np.mean(np.abs(difference) ** 2))
