"""Hierarchical block matching, and the kernels that warp, compare and accumulate frames.

References
----------
Bierling, "Displacement estimation by hierarchical blockmatching", Proc. SPIE 1001, 1988.
"""

import math

import numpy as np

from circlet.simd.jit import jit_inline, jit_kernel
from circlet.utils.types import FloatArray

BLOCK_SIZE = 8
CELL_SIZE = 2  # pixels along each axis that share a merging weight
_WINDOW_SIZE = 16  # matched around each block
_PADDING = 16
_MIN_LEVEL_SIZE = 24
_MAX_LEVELS = 6
_MAX_DESCENT_STEPS = 4
_CANDIDATE_MARGIN = 0.9  # a vector replaces an earlier candidate only below this fraction of its cost


def build_pyramid(plane: FloatArray) -> list[FloatArray]:
    """Return `plane`, of shape (height, width), and its successive reductions by two, each with padding."""
    levels = [plane]
    while len(levels) < _MAX_LEVELS and min(levels[-1].shape) >= 2 * _MIN_LEVEL_SIZE:
        height, width = (length // 2 * 2 for length in levels[-1].shape)
        rows = levels[-1][:height:2, :width] + levels[-1][1:height:2, :width]
        levels.append((rows[:, ::2] + rows[:, 1::2]) / 4)
    return [np.pad(level, _PADDING, "edge") for level in levels]


def estimate_motion(reference: list[FloatArray], neighbor: list[FloatArray], zero_bias: float) -> FloatArray:
    """Return the displacement from each block of `reference` to its match in `neighbor`, with shape (rows, columns, 2).

    Parameters
    ----------
    reference, neighbor
        Pyramids from `build_pyramid`.
    zero_bias
        The mean squared difference by which a match must improve on no motion.
    """
    vectors = np.zeros((1, 1, 2), np.float32)
    for level in reversed(range(len(reference))):
        bias = zero_bias * _WINDOW_SIZE**2 / 2**level
        vectors = _match_blocks(reference[level], neighbor[level], vectors, bias)
    return vectors


@jit_inline
def _compute_cost(reference: FloatArray, neighbor: FloatArray, top: int, left: int, dy: int, dx: int) -> float:
    shifted_top = min(max(top + dy, 0), neighbor.shape[0] - _WINDOW_SIZE)
    shifted_left = min(max(left + dx, 0), neighbor.shape[1] - _WINDOW_SIZE)
    total = np.float32(0)
    for y in range(_WINDOW_SIZE):
        reference_row = reference[top + y, left:]
        neighbor_row = neighbor[shifted_top + y, shifted_left:]
        for x in range(_WINDOW_SIZE):
            difference = reference_row[x] - neighbor_row[x]
            total += difference * difference
    return float(total)


@jit_inline
def _fit_parabola(before: float, center: float, after: float) -> float:
    """Return the offset of the minimum of the parabola through three costs."""
    curvature = before + after - 2 * center
    return min(0.5, max(-0.5, 0.5 * (before - after) / curvature)) if curvature > 0 else 0.0


@jit_kernel
def _match_blocks(reference: FloatArray, neighbor: FloatArray, coarse: FloatArray, zero_bias: float) -> FloatArray:
    """Refine the vectors of the next coarser level: take the best candidate, descend, and interpolate."""
    row_count = (reference.shape[0] - 2 * _PADDING + BLOCK_SIZE - 1) // BLOCK_SIZE
    column_count = (reference.shape[1] - 2 * _PADDING + BLOCK_SIZE - 1) // BLOCK_SIZE
    vectors = np.zeros((row_count, column_count, 2), np.float32)
    costs = np.empty((3, 3))
    for row in range(row_count):
        for column in range(column_count):
            top = _PADDING + row * BLOCK_SIZE - (_WINDOW_SIZE - BLOCK_SIZE) // 2
            left = _PADDING + column * BLOCK_SIZE - (_WINDOW_SIZE - BLOCK_SIZE) // 2
            zero_cost = _compute_cost(reference, neighbor, top, left, 0, 0)
            if zero_cost <= zero_bias:
                continue
            best_cost = zero_cost
            dy = 0
            dx = 0
            for candidate in range(7):
                if candidate < 2:  # the blocks to the left and above
                    vector = vectors[max(row - candidate, 0), max(column - 1 + candidate, 0)]
                    scale = 1
                else:  # the parent block and its four neighbors
                    parent_row = row // 2 + (candidate == 3) - (candidate == 4)
                    parent_column = column // 2 + (candidate == 5) - (candidate == 6)
                    parent_row = min(max(parent_row, 0), coarse.shape[0] - 1)
                    vector = coarse[parent_row, min(max(parent_column, 0), coarse.shape[1] - 1)]
                    scale = 2
                candidate_dy = math.floor(scale * vector[0] + 0.5)
                candidate_dx = math.floor(scale * vector[1] + 0.5)
                if candidate_dy != dy or candidate_dx != dx:
                    cost = _compute_cost(reference, neighbor, top, left, candidate_dy, candidate_dx)
                    if cost < _CANDIDATE_MARGIN * best_cost:
                        best_cost = cost
                        dy = candidate_dy
                        dx = candidate_dx
            for step in range(_MAX_DESCENT_STEPS + 1):
                best_index = 4
                costs[1, 1] = best_cost
                for index in range(1, 9, 2):
                    cost = _compute_cost(reference, neighbor, top, left, dy + index // 3 - 1, dx + index % 3 - 1)
                    costs[index // 3, index % 3] = cost
                    if cost < best_cost and step < _MAX_DESCENT_STEPS:
                        best_cost = cost
                        best_index = index
                if best_index == 4:
                    break
                dy += best_index // 3 - 1
                dx += best_index % 3 - 1
            if (dy or dx) and best_cost + zero_bias > _CANDIDATE_MARGIN * zero_cost:
                continue
            vectors[row, column, 0] = dy + _fit_parabola(costs[0, 1], best_cost, costs[2, 1])
            vectors[row, column, 1] = dx + _fit_parabola(costs[1, 0], best_cost, costs[1, 2])
    return vectors


@jit_inline
def _compute_cubic_weights(fraction: float) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Return the Catmull-Rom weights of the samples at -1, 0, 1 and 2."""
    square = fraction * fraction
    cube = square * fraction
    return (
        np.float32(square - 0.5 * (cube + fraction)),
        np.float32(1.5 * cube - 2.5 * square + 1),
        np.float32(2 * square - 1.5 * cube + 0.5 * fraction),
        np.float32(0.5 * (cube - square)),
    )


@jit_kernel
def warp_planes(planes: FloatArray, vectors: FloatArray, y_step: int, x_step: int) -> FloatArray:
    """Return `planes`, of shape (channels, height, width), interpolated at the displaced position of each block.

    The planes are subsampled by `y_step` and `x_step` relative to those that `vectors` were estimated on.
    """
    channel_count, height, width = planes.shape
    warped = np.empty_like(planes)
    block_height = BLOCK_SIZE // y_step
    block_width = BLOCK_SIZE // x_step
    line = np.empty(BLOCK_SIZE + 3, np.float32)
    for channel in range(channel_count):
        plane = planes[channel]
        for top in range(0, height, block_height):
            for left in range(0, width, block_width):
                dy = vectors[top // block_height, left // block_width, 0] / y_step
                dx = vectors[top // block_height, left // block_width, 1] / x_step
                y_offset = math.floor(dy) - 1
                first_x = left + math.floor(dx) - 1
                wy = _compute_cubic_weights(dy - math.floor(dy))
                wx = _compute_cubic_weights(dx - math.floor(dx))
                count = min(block_width, width - left)
                for y in range(top, min(top + block_height, height)):
                    target = warped[channel, y, left:]
                    if dy == 0 and dx == 0:
                        source = plane[y, left:]
                        for x in range(count):
                            target[x] = source[x]
                        continue
                    y0 = np.uintp(min(max(y + y_offset, 0), height - 1))
                    y1 = np.uintp(min(max(y + y_offset + 1, 0), height - 1))
                    y2 = np.uintp(min(max(y + y_offset + 2, 0), height - 1))
                    y3 = np.uintp(min(max(y + y_offset + 3, 0), height - 1))
                    for x in range(count + 3):
                        u = np.uintp(min(max(first_x + x, 0), width - 1))
                        upper = wy[0] * plane[y0, u] + wy[1] * plane[y1, u]
                        line[x] = upper + wy[2] * plane[y2, u] + wy[3] * plane[y3, u]
                    for x in range(count):
                        target[x] = wx[0] * line[x] + wx[1] * line[x + 1] + wx[2] * line[x + 2] + wx[3] * line[x + 3]
    return warped


@jit_kernel
def compute_cell_moments(planes: FloatArray, reference: FloatArray) -> FloatArray:
    """Return the mean and the mean square of ``planes - reference`` in each cell: (2, channels, rows, columns)."""
    channel_count, height, width = planes.shape
    moments = np.empty((2, channel_count, (height + 1) // CELL_SIZE, (width + 1) // CELL_SIZE), np.float32)
    for channel in range(channel_count):
        for row in range(moments.shape[2]):
            upper = np.uintp(CELL_SIZE * row)
            lower = np.uintp(min(CELL_SIZE * row + 1, height - 1))
            for column in range(moments.shape[3]):
                left = np.uintp(CELL_SIZE * column)
                right = np.uintp(min(CELL_SIZE * column + 1, width - 1))
                a = planes[channel, upper, left] - reference[channel, upper, left]
                b = planes[channel, upper, right] - reference[channel, upper, right]
                c = planes[channel, lower, left] - reference[channel, lower, left]
                d = planes[channel, lower, right] - reference[channel, lower, right]
                moments[0, channel, row, column] = np.float32(0.25) * (a + b + c + d)
                moments[1, channel, row, column] = np.float32(0.25) * (a * a + b * b + c * c + d * d)
    return moments


@jit_kernel
def accumulate_planes(
    total: FloatArray, planes: FloatArray, fallback: FloatArray, weights: FloatArray, y_step: int, x_step: int
) -> None:
    """Add ``weights * planes + (1 - weights) * fallback`` to `total`. `weights` has one value per full-size cell."""
    channel_count, height, width = planes.shape
    row_weights = np.empty(width, np.float32)
    for y in range(height):
        for x in range(width):
            row_weights[x] = weights[y * y_step // CELL_SIZE, x * x_step // CELL_SIZE]
        for channel in range(channel_count):
            for x in range(width):
                base = fallback[channel, y, x]
                total[channel, y, x] += base + row_weights[x] * (planes[channel, y, x] - base)
