"""Applying a patch dictionary to canonical signals, ``(*signal_shape, n_channels)``: channel groups and patch means."""

import numpy as np

from circlet.data.sampling import compute_observed_mean
from circlet.dictionary.model import SparseModel
from circlet.utils.types import Array, FloatArray


def list_channel_groups(model: SparseModel, signal: Array) -> list[slice]:
    """Return the channels of `signal` that are coded together: all of them, or each one for a single-channel model."""
    return [slice(start, start + model.n_channels) for start in range(0, signal.shape[-1], model.n_channels)]


def subtract_means(model: SparseModel, rows: FloatArray) -> FloatArray:
    """Subtract each channel's mean from `rows`, shape (n_patches, n_features), in place.

    Return the means, shape (n_patches, n_channels). They are zero for a time series, which keeps its mean in training.
    """
    if len(model.patch_shape) == 1:
        return np.zeros((len(rows), model.n_channels), rows.dtype)
    patches = rows.reshape(len(rows), -1, model.n_channels)
    means = compute_observed_mean(patches).astype(rows.dtype)
    patches -= means
    return means[:, 0]


def add_means(rows: FloatArray, means: FloatArray) -> FloatArray:
    """Invert `subtract_means` in place, and return `rows`."""
    patches = rows.reshape(len(rows), -1, means.shape[1])
    patches += means[:, None]
    return rows
