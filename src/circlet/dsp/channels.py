"""Groups of correlated channels, and their principal axes."""

from dataclasses import dataclass

import numpy as np

from circlet.utils.backend import to_device_of
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array, EagerArray

MIN_CORRELATION = 0.6  # of the detail of channels that are restored jointly
BOX_SIDE = 3
OUTLIER_QUANTILE = 0.97
MAX_OUTLIER_RATIO = 10  # a difference with more energy, relative to that quantile, is an outlier or a mask's edge


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that are restored jointly, and their principal axes as columns, in order of decreasing variance."""

    channels: list[int]
    axes: Array


def mix_planes(planes: EagerArray, matrix: Array) -> EagerArray:
    """Return ``matrix @ planes`` as a new array, for float32 planes of shape (n_planes, *signal_shape)."""
    if matrix.size == 1:
        return planes * float(matrix[0, 0])
    with limit_blas_threads():
        mixed = to_device_of(planes, matrix.astype(np.float32)) @ planes.reshape(len(planes), -1)
    return mixed.reshape(len(matrix), *planes.shape[1:])


def compute_principal_axes(covariance: Array) -> Array:
    """Return the eigenvectors as columns, in order of decreasing eigenvalue, each with its largest entry positive."""
    axes = np.linalg.eigh(covariance).eigenvectors[:, ::-1]
    return axes * np.sign(axes[np.abs(axes).argmax(axis=0), range(len(axes))])


def project_on_principal_axes(signal: Array) -> Array:
    """Rotate the channels of a clean signal, shape (*signal_shape, n_channels), onto its detail's principal axes."""
    detail = np.diff(signal, axis=-2).reshape(-1, signal.shape[-1]).astype(np.float64)
    return signal @ compute_principal_axes(detail.T @ detail).astype(np.float32)


def group_channels(
    planes: Array, noise_covariance: Array, min_correlation: float = MIN_CORRELATION
) -> list[ChannelGroup]:
    """Group the channels whose detail is correlated, directly or through other channels.

    Parameters
    ----------
    planes : ndarray of shape (n_channels, n_windows, *window_shape)
    noise_covariance : ndarray of shape (n_channels, n_channels)
        That of the white noise in `planes`.
    min_correlation : float
    """
    covariance = _compute_detail_covariance(planes)
    signal_covariance = covariance - noise_covariance
    deviations = np.sqrt(np.maximum(signal_covariance.diagonal(), 0.2 * covariance.diagonal()))
    is_linked = np.abs(signal_covariance) > min_correlation * np.outer(deviations, deviations)
    is_linked |= np.eye(len(planes), dtype=bool)
    for _ in range(len(planes).bit_length()):
        is_linked = is_linked @ is_linked
    members = [np.flatnonzero(row) for row in np.unique(is_linked, axis=0)]
    return [ChannelGroup(rows.tolist(), compute_principal_axes(covariance[np.ix_(rows, rows)])) for rows in members]


def _compute_detail_covariance(planes: Array) -> Array:
    """Return the covariance of differences between boxes, which favors signal; white noise keeps its variance."""
    covariance = np.zeros((len(planes),) * 2)
    axes = [axis for axis in range(2, planes.ndim) if planes.shape[axis] >= 2 * BOX_SIDE]
    for axis in axes:
        stop = planes.shape[axis] // BOX_SIDE * BOX_SIDE
        phases = [planes[(slice(None),) * axis + (slice(phase, stop, BOX_SIDE),)] for phase in range(BOX_SIDE)]
        planes = sum(phases[1:], phases[0])
    for axis in axes:
        detail = np.diff(planes.astype(np.float64), axis=axis).reshape(len(planes), -1)
        energies = np.square(detail).sum(0)
        if energies.any():
            limit = MAX_OUTLIER_RATIO * np.quantile(energies[energies > 0], OUTLIER_QUANTILE)
            detail *= np.sqrt(limit / np.maximum(energies, limit))
            covariance += detail @ detail.T / (np.count_nonzero(energies) * 2 * BOX_SIDE ** len(axes) * len(axes))
    return covariance
