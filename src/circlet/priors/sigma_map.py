"""Noise whose standard deviation differs between samples, as noise of one level.

A signal is denoised as ``subtract_noise(signal, relative_sigma, z - denoise(z))``, with ``z`` from `whiten_signal`.
Dividing by ``sigma`` would imprint its pattern on the signal. So only the detail is divided, and only by a smooth
envelope of ``sigma``; samples that are far noisier than their neighbors are first shrunk toward those.
"""

import numpy as np

from circlet.utils.backend import clip, get_namespace, to_device_of
from circlet.utils.types import EagerArray

# Smoothing by n levels has the radius 2**n - 1.
MEAN_LEVELS = {1: 9, 2: 4, 3: 3}  # by axis count
ENVELOPE_LEVELS = 3
MAX_SIGMA_RATIO = 1.5  # to the local geometric mean
RELATIVE_ERROR_VARIANCE = 0.15  # of a denoiser's estimate, relative to the noise
MIN_RELATIVE_SIGMA = 0.02


def get_whitening_halo(n_axes: int) -> int:
    """Return the receptive field of `whiten_signal` and `subtract_noise` along each axis."""
    return 2 ** MEAN_LEVELS[n_axes] + 2 * 2**ENVELOPE_LEVELS


def whiten_signal(signal: EagerArray, relative_sigma: EagerArray) -> EagerArray:
    """Return a signal with the same local mean, whose noise level is that at ``relative_sigma == 1`` everywhere.

    Parameters
    ----------
    signal : float array of shape (*signal_shape, n_channels)
    relative_sigma : float array of shape (*signal_shape, 1 or n_channels)
        The noise level of each sample, divided by the root mean square of all.
    """
    excess_noise, envelope = _separate_excess_noise(signal, relative_sigma)
    signal = signal - excess_noise
    local_mean = _compute_weighted_mean(signal, envelope, MEAN_LEVELS[signal.ndim - 1])
    return local_mean + (signal - local_mean) / envelope


def subtract_noise(
    signal: EagerArray, relative_sigma: EagerArray, whitened_noise: EagerArray, residual_gain: float = 0.0
) -> EagerArray:
    """Return `signal` without its noise, given the noise of its `whiten_signal`. The fraction `residual_gain` stays."""
    excess_noise, envelope = _separate_excess_noise(signal, relative_sigma)
    # A sample with less noise than the envelope is combined with the estimate by inverse-variance weighting.
    variance = clip(relative_sigma / envelope, 0, 1) ** 2
    weight = variance * (1 + RELATIVE_ERROR_VARIANCE) / (variance + RELATIVE_ERROR_VARIANCE)
    noise = excess_noise + weight * envelope * whitened_noise
    return signal - (1 - residual_gain) * noise


def _separate_excess_noise(signal: EagerArray, relative_sigma: EagerArray) -> tuple[EagerArray, EagerArray]:
    """Return the estimated noise of outlying samples, and a smooth envelope of the noise level that remains."""
    xp = get_namespace(signal)
    sigma = clip(relative_sigma, MIN_RELATIVE_SIGMA, np.inf)
    capped_sigma = xp.minimum(sigma, MAX_SIGMA_RATIO * xp.exp(_smooth(xp.log(sigma), ENVELOPE_LEVELS)))
    excess_noise = (1 - capped_sigma / sigma) * (signal - _compute_weighted_mean(signal, sigma, 1))
    return excess_noise, xp.sqrt(_smooth(capped_sigma**2, ENVELOPE_LEVELS))


def _compute_weighted_mean(signal: EagerArray, sigma: EagerArray, n_levels: int) -> EagerArray:
    """Return the local mean with inverse-variance weights."""
    weights = get_namespace(signal).astype(sigma, signal.dtype) ** -2
    return _smooth(weights * signal, n_levels) / _smooth(weights, n_levels)


def _smooth(signal: EagerArray, n_levels: int) -> EagerArray:
    """Low-pass filter each signal axis with dilated [1, 2, 1] kernels, replicating the edges."""
    xp = get_namespace(signal)
    for axis, length in enumerate(signal.shape[:-1]):
        for level in range(n_levels):
            before, after = (
                xp.take(signal, to_device_of(signal, (np.arange(length) + offset).clip(0, length - 1)), axis=axis)
                for offset in (-(2**level), 2**level)
            )
            signal = signal / 2 + (before + after) / 4
    return signal
