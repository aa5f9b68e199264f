"""Sampling of missing values in rows that have too many for exact marginalization: one step of stochastic EM."""

from zlib import crc32

import numpy as np

from circlet.dsp.transforms import Transform
from circlet.mixture.features import CHUNK_VALUES, Encoder
from circlet.mixture.gaussians import DiagonalGaussians
from circlet.optim.cg import solve_cg
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array

MAX_CG_ITERATIONS = 200
CG_TOLERANCE = 1e-6  # on the squared residual, relative to the total precision of the missing samples


def impute_missing(coefficients: Array, missing: Array, encoder: Encoder, components: DiagonalGaussians) -> Array:
    """Return `coefficients` with the `missing` samples drawn from each row's most probable component.

    A first choice of that component allows for the spectral leakage of the gaps; the conditional mean under it gives
    the final choice. The generator is seeded by the rows and the model, so the draws are reproducible and yet differ
    between iterations.
    """
    transform = encoder.transform
    rng = np.random.default_rng([crc32(array.tobytes()) for array in (components.variances, coefficients[0])])
    variances = components.variances[:, transform.bin_indices] if components.means is None else components.variances
    means = np.zeros_like(variances) if components.means is None else components.means
    precisions = invert_positive(variances)
    leaky_components = _add_spectral_leakage(components, missing.mean())
    imputed = np.empty_like(coefficients)
    step = max(1, CHUNK_VALUES // transform.size)
    for start in range(0, len(missing), step):
        estimates = coefficients[start : start + step].astype(np.float64)
        mask = missing[start : start + step]
        labels = leaky_components.compute_posterior(encoder.compute_features(estimates))[1].argmax(axis=1)
        estimates += _solve_masked(
            transform, mask, precisions[labels], precisions[labels] * (means[labels] - estimates)
        )
        labels = components.compute_posterior(encoder.compute_features(estimates))[1].argmax(axis=1)
        perturbation = np.sqrt(precisions[labels]) * rng.standard_normal(estimates.shape)
        rhs = precisions[labels] * (means[labels] - estimates) + perturbation
        imputed[start : start + step] = estimates + _solve_masked(transform, mask, precisions[labels], rhs)
    return imputed


def _add_spectral_leakage(components: DiagonalGaussians, missing_fraction: float) -> DiagonalGaussians:
    """Return the components of rows in which a random `missing_fraction` of the samples is set to the row's mean."""
    variances = components.variances
    means = components.means
    multiplicity = components.multiplicity
    powers = variances if means is None else variances + means**2
    mean_powers = (powers[:, 1:] @ multiplicity[1:])[:, None] / multiplicity.sum()
    gains = np.r_[1, np.full(len(multiplicity) - 1, 1 - missing_fraction)]
    leaky_variances = (gains**2 * variances + missing_fraction * (1 - missing_fraction) * mean_powers) * (variances > 0)
    return DiagonalGaussians(
        components.weights, leaky_variances, multiplicity, None if means is None else gains * means
    )


def _solve_masked(transform: Transform, mask: Array, precisions: Array, rhs: Array) -> Array:
    """Solve ``Q[m, m] update = rhs[m]`` for each row's masked samples m. `rhs` and the result are coefficients."""
    update = solve_cg(
        lambda rows: transform.apply_inverse(precisions * transform.apply_forward(rows)) * mask,
        transform.apply_inverse(rhs) * mask,
        max_iterations=MAX_CG_ITERATIONS,
        squared_tolerance=CG_TOLERANCE * precisions.mean(axis=-1, keepdims=True) * mask.sum(axis=1, keepdims=True),
        n_batch_axes=1,
    )
    return transform.apply_forward(update)
