"""The masking operator, smooth interpolation of missing samples, and the geometry of masks."""

import math
from collections.abc import Sequence

import numpy as np

from circlet.operators.base import LinearOperator
from circlet.utils.backend import as_float32, get_namespace, to_numpy
from circlet.utils.types import BoolArray, EagerArray, Shape, Slices

CELL_SIDE = 8
BOX_OVERHEAD = 3000  # the fixed cost of solving one box, in samples


class Masking(LinearOperator):
    """Multiplication by `is_known`, a boolean array of shape (n_channels, *signal_shape)."""

    def __init__(self, is_known: EagerArray) -> None:
        self.input_shape = tuple(is_known.shape)
        self.halo = (0,) * (is_known.ndim - 1)
        self._is_known = is_known

    def apply_forward(self, planes: EagerArray) -> EagerArray:
        """Set the missing samples to zero."""
        return planes * self._is_known

    def apply_adjoint(self, measurement: EagerArray) -> EagerArray:
        """Set the missing samples to zero."""
        return measurement * self._is_known

    def apply_prox(self, estimate: EagerArray, measurement: EagerArray, weight: float | EagerArray) -> EagerArray:
        """Move the known samples toward the measurement."""
        result = measurement - estimate
        result *= self._is_known
        result /= 1 + weight
        result += estimate
        return result


def _smooth_planes(planes: EagerArray) -> EagerArray:
    """Filter each signal axis with [1, 2, 1] / 4, repeating the edges."""
    for axis in range(1, planes.ndim):
        lead = (slice(None),) * axis
        total = planes + planes
        total[*lead, 1:] += planes[*lead, :-1]
        total[*lead, :-1] += planes[*lead, 1:]
        total[*lead, 0] += planes[*lead, 0]  # type: ignore[arg-type, index]
        total[*lead, -1] += planes[*lead, -1]  # type: ignore[arg-type, index]
        planes = total
    planes *= 0.25 ** (planes.ndim - 1)
    return planes


def halve_planes(planes: EagerArray) -> EagerArray:
    """Average pairs of samples along each signal axis of float planes of shape (n_channels, *signal_shape)."""
    for axis in range(1, planes.ndim):
        lead = (slice(None),) * axis
        n_pairs = planes.shape[axis] // 2
        means = planes[*lead, ::2] / 2
        means[*lead, :n_pairs] += planes[*lead, 1::2] / 2
        means[*lead, n_pairs:] *= 2
        planes = means
    return planes


def double_planes(planes: EagerArray, shape: Shape) -> EagerArray:
    """Interpolate the result of `halve_planes` linearly to the original `shape`."""
    for axis in reversed(range(1, planes.ndim)):
        planes = get_namespace(planes).repeat(planes, 2, axis=axis)
    return _smooth_planes(planes[tuple(map(slice, shape))])


def halve_known(planes: EagerArray, is_known: EagerArray) -> tuple[EagerArray, EagerArray]:
    """Return planes and their mask at half the size. Each sample is the mean of the known samples that it covers."""
    weights = halve_planes(as_float32(is_known))
    return halve_planes(planes * is_known) / (weights + 1e-20), weights > 0


def interpolate_smoothly(planes: EagerArray, is_known: EagerArray) -> EagerArray:
    """Replace the missing samples of finite `planes` by a smooth surface through the known ones (push-pull)."""
    xp = get_namespace(planes)
    if bool(xp.all(is_known)) or max(planes.shape[1:]) == 1:
        return planes * is_known
    operator = Masking(is_known)
    filled = double_planes(interpolate_smoothly(*halve_known(planes, is_known)), planes.shape)
    for _ in range(2):
        filled = _smooth_planes(operator.apply_prox(filled, planes, 0.0))
    return operator.apply_prox(filled, planes, 0.0)


def _pool_mask(mask: EagerArray, axes: Sequence[int], require_all: bool) -> EagerArray:
    """Halve a boolean array along `axes`, by the conjunction or the disjunction of each pair."""
    xp = get_namespace(mask)
    combine = xp.logical_and if require_all else xp.logical_or
    for axis in axes:
        lead = (slice(None),) * axis
        if mask.shape[axis] % 2:
            mask = xp.concat([mask, mask[*lead, -1:]], axis=axis)
        mask = combine(mask[*lead, ::2], mask[*lead, 1::2])
    return mask


def measure_hole_width(is_missing: EagerArray, axes: Sequence[int]) -> int:
    """Return the side of the largest aligned cube along `axes` that is entirely missing: a power of two."""
    width = 1
    while max(is_missing.shape[axis] for axis in axes) > 1:
        is_missing = _pool_mask(is_missing, axes, require_all=True)
        if not bool(is_missing.any()):
            break
        width *= 2
    return width


def cover_with_boxes(mask: EagerArray, halo: int, max_size: int) -> list[tuple[Slices, Slices]]:
    """Cover the true samples of `mask` with disjoint boxes, so that their total size with halos is small.

    Returns
    -------
    list of (core, outer)
        Slices of each box without and with its halo. A core has at most about `max_size` samples.
    """
    cells = mask
    for _ in range(CELL_SIDE.bit_length() - 1):
        cells = _pool_mask(cells, range(mask.ndim), require_all=False)
    boxes = _split_cells(to_numpy(cells), np.zeros(mask.ndim, int), mask.shape, halo, max_size)[1]

    def expand(box: Slices, margin: int) -> Slices:
        spans = zip(box, mask.shape, strict=True)
        return tuple(slice(max(0, span.start - margin), min(length, span.stop + margin)) for span, length in spans)

    return [(expand(box, 0), expand(box, halo)) for box in boxes]


def _split_cells(
    cells: BoolArray, origin: np.ndarray, shape: Shape, halo: int, max_size: int
) -> tuple[int, list[Slices]]:
    """Return the cost and the boxes of the best cover that recursive bisection finds."""
    occupied = [np.flatnonzero(cells.any(axis=tuple({*range(cells.ndim)} - {axis}))) for axis in range(cells.ndim)]
    if not len(occupied[0]):
        return 0, []
    cells = cells[tuple(slice(indices[0], indices[-1] + 1) for indices in occupied)]
    origin = origin + np.array([indices[0] for indices in occupied])
    starts = CELL_SIDE * origin
    stops = CELL_SIDE * (origin + cells.shape)
    cost = BOX_OVERHEAD + math.prod(np.minimum(stops + halo, shape) - np.maximum(starts - halo, 0))
    box = tuple(map(slice, starts.tolist(), stops.tolist()))
    axis = int(np.argmax(cells.shape))
    is_oversized = math.prod(stops - starts) > max_size and cells.shape[axis] * CELL_SIDE > 8 * halo
    if not is_oversized and (cells.mean() > 0.5 or cells.shape[axis] * CELL_SIDE <= 2 * halo + CELL_SIDE):
        return cost, [box]
    gaps = np.setdiff1d(np.arange(cells.shape[axis]), occupied[axis] - occupied[axis][0])
    middle = cells.shape[axis] // 2
    cut = int(gaps[np.abs(gaps - middle).argmin()]) if len(gaps) else middle
    first, second = np.split(cells, [cut], axis)
    first_cost, first_boxes = _split_cells(first, origin, shape, halo, max_size)
    second_cost, second_boxes = _split_cells(
        second, origin + cut * (np.arange(cells.ndim) == axis), shape, halo, max_size
    )
    if is_oversized or first_cost + second_cost < cost:
        return first_cost + second_cost, first_boxes + second_boxes
    return cost, [box]
