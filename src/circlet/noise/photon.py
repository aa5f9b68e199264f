"""Photon noise and saturation in blurred data, whose finest differences are noise alone."""

import math

import numpy as np
from scipy import ndimage

from circlet.utils.types import Array

STENCIL = np.array([1, -4, 6, -4, 1]) / math.sqrt(70)  # a fourth difference of unit norm
MIN_BIN_SIZE = 100
MIN_VARIANCE_RATIO = 3.0  # between bright and dark samples; below it, Gaussian noise is an equally good model
MAX_RELATIVE_MISFIT = 0.25
MIN_SATURATED_COUNT = 8


def estimate_photon_noise(windows: Array) -> tuple[float, float] | None:
    """Fit ``variance = gain * (value - offset)`` to one blurred channel of shape (n_windows, *window_shape).

    Return ``(gain, offset)``, or None if the variance is nearly constant or is not linear in the value.
    """
    differences = windows.astype(np.float64)
    axes = [axis for axis in range(1, windows.ndim) if windows.shape[axis] > 8]
    means = differences
    is_unclipped = ndimage.maximum_filter(differences, 5, axes=axes) < differences.max()
    for axis in axes:
        differences = ndimage.correlate1d(differences, STENCIL, axis)
        means = ndimage.correlate1d(means, STENCIL**2, axis)
    interior = tuple(slice(2, -2) if axis in axes else slice(None) for axis in range(windows.ndim))
    means, squares = (array[interior][is_unclipped[interior]] for array in (means, differences**2))
    if not axes or len(means) < 10 * MIN_BIN_SIZE:
        return None
    # Quantiles resolve the background, and equal widths resolve a few bright objects.
    fractions = np.linspace(0, 1, 7)[1:-1]
    quantiles = np.quantile(means, [*fractions, 1 - MIN_BIN_SIZE / len(means)])
    edges = np.sort([*quantiles, *(means.min() + fractions**2 * (quantiles[-1] - means.min()))])
    bins = np.digitize(means, edges)
    counts = np.bincount(bins)
    is_used = counts >= MIN_BIN_SIZE
    values, variances = (np.bincount(bins, array)[is_used] / counts[is_used] for array in (means, squares))
    if len(values) < 4 or not variances[-1] > MIN_VARIANCE_RATIO * variances[0]:
        return None
    scales = variances + 1e-3 * variances.mean()
    line = np.polynomial.Polynomial.fit(values, variances, 1, w=1 / scales)
    gain = float(line.deriv()(0))
    if gain <= 0 or math.sqrt(np.mean(((line(values) - variances) / scales) ** 2)) > MAX_RELATIVE_MISFIT:
        return None
    return gain, float(values[0] - variances[0] / gain)


def find_saturation_threshold(values: Array, sigma: float) -> float:
    """Return the value from which samples count as saturated, or infinity if the histogram has no peak at its top.

    `sigma` is the standard deviation of the noise, which may have been added after the clipping.
    """
    maximum = float(values.max())
    value_range = maximum - float(values.min())
    for width in (0.002 * value_range, min(6 * sigma, 0.05 * value_range)):
        count = np.count_nonzero(values > maximum - width)
        flank_count = np.count_nonzero(values > maximum - 5 * width) - count
        if count >= max(MIN_SATURATED_COUNT, 0.6 * flank_count) and value_range:
            return maximum - width
    return math.inf


def measure_clipping_step(windows: Array, threshold: float) -> float:
    """Return the largest difference from `threshold` to an unsaturated neighbor of a saturated sample.

    `windows` has shape (n_windows, *window_shape). The steeper the signal enters saturation, the more is clipped off.
    """
    is_saturated = windows >= threshold
    if not is_saturated.any():
        return 0.0
    neighborhood = ndimage.generate_binary_structure(windows.ndim - 1, 1)[None]
    return threshold - float(windows[ndimage.binary_dilation(is_saturated, neighborhood)].min())
