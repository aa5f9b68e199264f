"""Stein's unbiased risk estimate (SURE)."""

import numpy as np

from circlet.utils.types import Array


def estimate_sure(noisy: Array, estimate: Array, perturbed_estimate: Array, probe: Array, epsilon: float) -> float:
    """Estimate the mean squared error of a denoiser ``f`` without the clean signal, up to the noise variance.

    The error is ``|y - f(y)|**2 + 2 * trace(C J) - trace(C)``, for noise of covariance ``C`` and the Jacobian ``J`` of
    ``f``. A finite difference along a random perturbation ``p`` estimates the first trace; the second is omitted.

    Parameters
    ----------
    noisy, estimate : ndarray
        ``y`` and ``f(y)``.
    perturbed_estimate : ndarray
        ``f(y + epsilon * p)``.
    probe : ndarray
        A vector whose covariance with ``p`` is ``C``: ``p`` itself if that is distributed like the noise, or ``C @ p``
        if it is white with unit variance.
    epsilon : float

    References
    ----------
    Ramani, Blu and Unser, "Monte-Carlo SURE: a black-box optimization of regularization parameters for general
    denoising algorithms", 2008.
    """
    residual = np.subtract(noisy, estimate, dtype=np.float64)
    derivative = np.subtract(perturbed_estimate, estimate, dtype=np.float64) / epsilon
    return float(np.mean(residual**2 + 2 * probe * derivative))


def fit_blend_weight(noisy: Array, first: Array, second: Array, probe: Array, epsilon: float) -> float:
    """Return the w for which ``(1 - w) * first + w * second`` has the lowest SURE.

    `first` and `second` each stack a denoiser's `estimate` and `perturbed_estimate`; see `estimate_sure`.
    """
    # SURE is quadratic in the weight, so three values determine its minimum.
    risks = [estimate_sure(noisy, pair[0], pair[1], probe, epsilon) for pair in (first, (first + second) / 2, second)]
    curvature = risks[0] - 2 * risks[1] + risks[2]
    return 0.5 + (risks[0] - risks[2]) / (4 * curvature) if curvature > 0 else 0.0
