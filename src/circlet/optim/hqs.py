"""Plug-and-play half-quadratic splitting (HQS)."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from circlet.utils.progress import track_progress
from circlet.utils.types import Array

DenoiseFunction = Callable[[Array, float], Array]


class DataFidelity(Protocol):
    """The data term ``f(x)`` of an inverse problem: a negative log likelihood, or the indicator of a constraint."""

    def build_initial_estimate(self) -> Array:
        """Return the first iterate."""

    def apply_prox(self, estimate: Array, sigma: float) -> Array:
        """Return the ``x`` that minimizes ``f(x) + |x - estimate|**2 / (2 * sigma**2)``, as a new array."""


def solve_hqs(
    fidelity: DataFidelity,
    denoise: DenoiseFunction,
    sigmas: Sequence[float] | Array,
    momentum: float | Array = 0.0,
    relaxation: float | Array = 1.0,
) -> Array:
    """Alternate a denoiser with the proximal operator of a data term.

    Parameters
    ----------
    fidelity : DataFidelity
    denoise : callable
        ``denoise(estimate, sigma)`` removes white noise of standard deviation `sigma`. It is called once per iteration.
    sigmas : sequence of float
        The noise level of each iteration, usually decreasing geometrically.
    momentum : float, or one per iteration
        The fraction of the last update by which the denoiser's input is extrapolated.
    relaxation : float, or one per iteration
        The factor on the proximal update. Over-relaxation lets measured samples pull their unknown neighbors along.

    Returns
    -------
    array
        The output of the last proximal step.

    References
    ----------
    Zhang, Li, Zuo, Zhang, Van Gool and Timofte, "Plug-and-play image restoration with deep denoiser prior", 2021.
    """
    momenta, relaxations = (np.broadcast_to(values, len(sigmas)).tolist() for values in (momentum, relaxation))
    result = fidelity.build_initial_estimate()
    estimate = result
    extrapolated = result
    for iteration, sigma in enumerate(track_progress(map(float, sigmas), len(sigmas), "iterating")):
        denoised = denoise(extrapolated, sigma)
        result = fidelity.apply_prox(denoised, sigma)
        if iteration + 1 < len(sigmas):
            previous = estimate
            estimate = extrapolate_update(denoised, result, relaxations[iteration])
            extrapolated = extrapolate_update(previous, estimate, 1 + momenta[iteration])
    return result


def extrapolate_update(before: Array, after: Array, factor: float) -> Array:
    """Return ``before + factor * (after - before)``; `after` itself if `factor` is 1."""
    if factor == 1:
        return after
    result = after - before
    result *= factor - 1
    result += after
    return result
