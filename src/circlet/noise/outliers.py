"""Impulses that a cascade's linear filters cannot cancel exactly: extreme hot pixels, and salt-and-pepper noise."""

import numpy as np

from circlet.utils.backend import get_namespace, to_device_of, to_numpy
from circlet.utils.types import Array, EagerArray, IntArray

MAX_RELATIVE_RANGE = 0.04  # of the neighbors; even an undersampled star raises the nearest ones by more
NOISE_RANGE = 4.5  # a range of the neighbors, in units of the noise, that is always small enough
NEIGHBOR_OFFSETS = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]).T[..., None]
NEIGHBOR_WEIGHTS = np.where(NEIGHBOR_OFFSETS.all(0), 0.15, 1.0)
MIN_IMPULSE_COUNT = 8
IMPULSE_SAMPLE_SIZE = 1 << 13


def replace_outliers(plane: EagerArray, sigma: float, min_excess: float) -> int:
    """Replace each isolated extreme pixel by the median of its neighbors, in place, and return their number.

    Parameters
    ----------
    plane : float array of shape (height, width)
        With sides of 2 or more.
    sigma : float
        The level of the noise. A dot on an exactly flat background is part of a drawing, and stays.
    min_excess : float
        The least difference between an outlier and its neighbors.
    """
    xp = get_namespace(plane)
    height, width = plane.shape
    is_step = xp.ones((height, width + 1), dtype=xp.bool, device=plane.device)
    with np.errstate(over="ignore"):
        is_step[:, 1:-1] = xp.abs(plane[:, 1:] - plane[:, :-1]) > min_excess
    is_candidate = is_step[:, 1:] & is_step[:, :-1]
    if not sigma or not xp.any(is_candidate):
        return 0
    rows, columns = map(to_numpy, xp.nonzero(is_candidate))
    neighbors = np.sort(_read_neighbors(plane, rows, columns), axis=0)
    medians = neighbors[3] / 2 + neighbors[4] / 2
    excesses = np.abs(to_numpy(plane[rows, columns]).astype(np.float64) - medians)
    ranges = neighbors[-1].astype(np.float64) - neighbors[0]
    is_outlier = (excesses > min_excess) & (ranges > 0)
    is_outlier &= ranges < np.maximum(MAX_RELATIVE_RANGE * excesses, NOISE_RANGE * sigma)
    plane[rows[is_outlier], columns[is_outlier]] = to_device_of(plane, medians[is_outlier])
    return int(is_outlier.sum())


def find_impulse_values(plane: Array) -> tuple[float, float] | None:
    """Return the lowest and highest value of `plane` if it has salt-and-pepper noise at those values; else None.

    The evidence is that most isolated large deviations lie exactly at those values, and are independent of each other.
    Clipped noise and photon counts fail the first condition, and thin lines and text the second.
    """
    low, high = float(plane.min()), float(plane.max())
    indices = np.arange(0, plane.size, plane.size // IMPULSE_SAMPLE_SIZE | 1)
    rows, columns = np.divmod(indices, plane.shape[1])
    values = plane[rows, columns].astype(np.float64)
    is_extreme = (values == low) | (values == high)
    if is_extreme.sum() < MIN_IMPULSE_COUNT or is_extreme.all():
        return None
    neighbors = _read_neighbors(plane, rows, columns).astype(np.float64)
    is_deviant = np.abs(values - np.median(neighbors, axis=0)) > 0.4 * (high - low)
    is_impulse = is_deviant & is_extreme
    if is_impulse.sum() < max(MIN_IMPULSE_COUNT, 0.7 * is_deviant.sum()):
        return None
    clustering = np.mean(neighbors[:, is_impulse] == values[is_impulse])
    return (low, high) if clustering < 1.5 * is_impulse.mean() + 0.03 else None


def replace_impulses(plane: EagerArray, impulse_values: tuple[float, float]) -> None:
    """Interpolate the pixels of a float `plane` that hold `impulse_values`, in place, except in areas of that value."""
    is_extreme = (plane == impulse_values[0]) | (plane == impulse_values[1])
    rows, columns = map(to_numpy, get_namespace(plane).nonzero(is_extreme))
    values = to_numpy(plane[rows, columns])
    neighbors = _read_neighbors(plane, rows, columns)
    weights = NEIGHBOR_WEIGHTS * ~np.isin(neighbors, impulse_values)
    totals = weights.sum(0)
    means = np.where(totals > 0, (weights * neighbors).sum(0) / np.maximum(totals, 1e-9), np.median(neighbors, axis=0))
    is_area = (neighbors == values).sum(0) >= 5
    plane[rows, columns] = to_device_of(plane, np.where(is_area, values, means).astype(values.dtype))


def _read_neighbors(plane: EagerArray, rows: IntArray, columns: IntArray) -> Array:
    """Return the 8 neighbors of each position, reflected at the edges: shape (8, n_positions)."""
    height, width = plane.shape
    neighbor_rows = height - 1 - np.abs(height - 1 - np.abs(rows + NEIGHBOR_OFFSETS[0]))
    neighbor_columns = width - 1 - np.abs(width - 1 - np.abs(columns + NEIGHBOR_OFFSETS[1]))
    return to_numpy(plane[neighbor_rows, neighbor_columns])
