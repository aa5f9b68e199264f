"""The square blocks over which an image's noise is measured."""

import numpy as np

from circlet.utils.types import Array, BoolArray

SIDE = 16


def split_into_blocks(planes: Array, max_count: int | None = None) -> Array:
    """Return planes of shape (n_channels, n_slices, height, width) as (n_channels, n_blocks, SIDE, SIDE).

    With `max_count`, at most that many evenly spaced blocks are returned.
    """
    grid = np.lib.stride_tricks.sliding_window_view(planes, (SIDE, SIDE), (2, 3))[:, :, ::SIDE, ::SIDE]
    count = grid[0, ..., 0, 0].size
    indices = np.linspace(0, count - 1, min(count, max_count or count)).astype(int)
    slices, rows, columns = np.unravel_index(indices, grid.shape[1:4])
    return grid[:, slices, rows, columns]


def find_usable_blocks(blocks: Array) -> BoolArray:
    """Return which of one channel's `blocks` show their noise, and are neither padded, painted nor saturated."""
    lines = np.stack([blocks[:, 0], blocks[:, -1], blocks[:, :, 0], blocks[:, :, -1]], axis=1)
    has_flat_edge = (lines == lines[..., :1]).all(2).any(1)
    rows = blocks.reshape(len(blocks), -1)
    saturation = np.count_nonzero(rows == rows.max(), axis=1) / SIDE**2
    is_usable = ~has_flat_edge & (saturation <= max(0.03, np.median(saturation)))
    is_varied = (rows != rows[:, :1]).any(1)
    # Flat lines are the rule in drawings, in heavy compression, and at low photon counts.
    if is_usable.sum() > 0.4 * is_varied.sum():
        return is_usable
    return is_varied | ~is_varied.any()


def find_fill_value(windows: Array) -> Array | None:
    """Return the color of a constant border, mask or saturated area in `windows`, or None if there is none.

    `windows` has the shape (n_windows, height, width, n_channels). A drawing or a heavily compressed image, which is
    constant in many colors, has no fill value.
    """
    lattice = windows[:, ::3, ::3]
    corners = lattice[:, :-2:2, :-2:2]
    is_flat = np.ones(corners.shape[:-1], bool)
    for row, column in list(np.ndindex(3, 3))[1:]:
        is_flat &= (lattice[:, row::2, column::2][:, : corners.shape[1], : corners.shape[2]] == corners).all(-1)
    if not is_flat.any():
        return None
    colors, counts = np.unique(corners[is_flat], axis=0, return_counts=True)
    return colors[counts.argmax()] if counts.max() > 0.9 * counts.sum() else None
