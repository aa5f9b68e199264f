"""A robust estimate of the level of white noise."""

import math

import numpy as np

from circlet.utils.types import Array


def estimate_sigma_mad(windows: Array) -> Array:
    """Return each channel's level of white noise, from the median absolute value of the finest differences.

    `windows` has the shape (n_windows, *signal_shape, n_channels). It works on signals of any size, and is exact where
    a blur has removed all other fine detail.
    """
    axes = [axis for axis in range(1, windows.ndim - 1) if windows.shape[axis] > 1]
    differences = windows.astype(np.float64)
    for axis in axes:
        order = min(3, differences.shape[axis] - 1)
        differences = np.diff(differences, order, axis=axis) / math.sqrt(math.comb(2 * order, order))
    sigmas = np.zeros(windows.shape[-1])
    for channel, magnitudes in enumerate(np.unstack(np.abs(differences), axis=-1)):
        nonzero = magnitudes[magnitudes > 0]  # zeros are padding or saturation
        if axes and 4 * nonzero.size > magnitudes.size:
            sigmas[channel] = np.median(nonzero) / 0.6745
    return sigmas
