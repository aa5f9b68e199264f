"""Minimum mean squared error estimation of noisy patches under a mixture."""

import numpy as np
from numpy.typing import ArrayLike

from circlet.mixture.features import CHUNK_VALUES
from circlet.mixture.gaussians import MAX_TILE_SIZE
from circlet.mixture.likelihood import Likelihood
from circlet.mixture.model import Mixture, parse_noise_variance
from circlet.simd.vector import pad_to_vector_width
from circlet.tiling.plan import round_up
from circlet.utils.types import Array


def compute_wiener_gains(variances: Array, noise: Array | float) -> Array:
    """Return ``variances / (variances + noise)``, and 1 where both are zero. The arguments broadcast."""
    noisy_variances = variances + noise
    return np.divide(variances, noisy_variances, out=np.ones_like(noisy_variances), where=noisy_variances > 0)


class WienerFilter:
    """The posterior mean of a clean patch: ``sum_c r_c (mean_c + gain_c (x - mean_c))`` at each frequency.

    If frequency zero has no variance, because the model's patches had their mean subtracted, a patch keeps its mean.

    Parameters
    ----------
    model : Mixture
    noise : float or array of shape patch_shape
        The noise variance: one number, or one per frequency.
    """

    def __init__(self, model: Mixture, noise: ArrayLike) -> None:
        noise = parse_noise_variance(noise, model.transform)
        variances = model.variances
        self._likelihood = Likelihood(model, noise)
        gains = compute_wiener_gains(variances, noise)
        if variances[0, 0] == 0:
            gains[:, 0] = 1
        gains = gains[:, model.transform.bin_indices]
        means = self._likelihood.means
        table = gains if means is None else np.hstack([gains, means * (1 - gains)])
        self._tables = {np.dtype(dtype): pad_to_vector_width(table, dtype) for dtype in (np.float32, np.float64)}

    def __call__(self, rows: Array) -> Array:
        """Return the estimates of floating-point `rows` of shape (n_rows, n_features) without NaN, in their dtype."""
        encoder = self._likelihood.encoder
        components = self._likelihood.components
        size = encoder.transform.size
        estimates = np.empty(rows.shape, rows.dtype)
        step = round_up(1 + CHUNK_VALUES // size, MAX_TILE_SIZE)
        for start in range(0, len(rows), step):
            coefficients = encoder.compute_coefficients(np.ascontiguousarray(rows[start : start + step]))
            features = encoder.compute_features(coefficients)
            expectation = components.compute_expectation(features, self._tables[coefficients.dtype])
            coefficients *= expectation[:, :size]
            if components.means is not None:
                coefficients += expectation[:, size : 2 * size]
            estimates[start : start + step] = encoder.reconstruct_rows(coefficients)
        return estimates
