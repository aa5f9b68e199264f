"""Exemplar-based texture synthesis for large holes.

References
----------
Efros and Freeman, "Image quilting for texture synthesis and transfer", 2001.
Newson, Almansa, Gousseau and Pérez, "Non-local patch-based image inpainting", 2017: the texture feature.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy.fft
from scipy import ndimage

from circlet.operators.masking import cover_with_boxes, halve_planes, interpolate_smoothly
from circlet.utils.types import Array, BoolArray, Slices

MIN_HOLE_WIDTH = 25
MAX_MATCHED_WIDTH = 96  # wider holes are matched at a lower resolution
MIN_CELL_SIDE = 12
GUIDE_WEIGHT = 0.01  # of the samples that have only the smooth fill, in the distance between patches
FEATURE_WEIGHT = 5.0
MAX_DEVIATION = 10.0  # from the smooth fill, in units of the surrounding texture's amplitude


def iter_large_holes(is_missing: BoolArray) -> Iterator[tuple[Slices, BoolArray, int]]:
    """Yield, for each hole of at least `MIN_HOLE_WIDTH`: a window around it, its mask in that window, and its width."""
    for core, outer in cover_with_boxes(is_missing, 2 * MIN_HOLE_WIDTH, is_missing.size):
        is_center = ndimage.minimum_filter(is_missing[outer], MIN_HOLE_WIDTH, mode="nearest")
        labels = ndimage.label(is_center)[0]
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            centers = np.pad(labels[box] == label, 1)
            width = MIN_HOLE_WIDTH + 2 * int(ndimage.distance_transform_cdt(centers).max() - 1)
            indices = (
                np.argwhere(centers) - 1 + [span.start + part.start for span, part in zip(outer, box, strict=True)]
            )
            if not all(span.start <= index < span.stop for span, index in zip(core, indices[0], strict=True)):
                continue
            margin = get_search_radius(width)
            starts = np.maximum(indices.min(axis=0) - margin, 0)
            window = tuple(map(slice, starts.tolist(), (indices.max(axis=0) + margin + 1).tolist()))
            is_hole = np.zeros(is_missing[window].shape, bool)
            is_hole[tuple((indices - starts).T)] = True
            yield window, is_missing[window] & ndimage.maximum_filter(is_hole, 3 * MIN_HOLE_WIDTH // 2), width


def get_search_radius(width: int) -> int:
    """Return the distance up to which patches are searched for a hole of `width`."""
    return 32 + 3 * width // 2


def synthesize_texture(guide: Array, is_missing: BoolArray, is_hole: BoolArray, width: int) -> Array:
    """Fill a hole with patches from its surroundings, from the rim inward.

    Parameters
    ----------
    guide : ndarray of shape (n_channels, *window_shape)
        The signal with a smooth fill. It steers the search, and it is kept where the surroundings have no texture.
    is_missing, is_hole : ndarray of shape window_shape
        The samples that are no source of patches, and those of them that are synthesized.
    width : int
        The diameter of the largest cube in the hole.
    """
    n_levels = max(0, math.ceil(math.log2(width / MAX_MATCHED_WIDTH)))
    step = 1 << n_levels
    side = step * max(MIN_CELL_SIDE, width // (4 * step))
    amplitude = _measure_texture_amplitude(guide, is_missing)
    canvas = np.concatenate([guide, FEATURE_WEIGHT * amplitude])
    # Thin damage has been filled well enough to be copied.
    sources = _reduce_planes(canvas, n_levels)
    is_excluded = _reduce_planes((is_hole | ndimage.minimum_filter(is_missing, 7))[None].astype(np.float32), n_levels)
    is_filled = ~is_hole
    confidence = np.zeros(is_hole.shape, np.float32)
    for corner in _order_cells(is_hole, side, step):
        margin = 3 * side // (4 * step) * step
        starts = np.maximum(corner - margin, 0)
        patch = tuple(map(slice, starts.tolist(), (corner + side + margin).tolist()))
        cell = tuple(map(slice, np.maximum(corner, 0).tolist(), (corner + side).tolist()))
        template = canvas[:, *patch]
        weights = np.where(is_filled[patch], 1, GUIDE_WEIGHT).astype(np.float32)[None]
        small_template, small_weights = (_reduce_planes(planes, n_levels) for planes in (template, weights))
        match = _find_best_patch(
            sources, is_excluded, small_template, small_weights, starts // step, get_search_radius(width) // step
        )
        if match is None:
            continue
        match_starts = np.minimum(step * match, np.subtract(is_hole.shape, template.shape[1:]))
        source = guide[:, *map(slice, match_starts, match_starts + template.shape[1:])]
        mismatch = template[:-1] - source
        is_target = np.zeros_like(is_filled[patch])
        is_target[
            tuple(slice(span.start - start, span.stop - start) for span, start in zip(cell, starts, strict=True))
        ] = True
        is_target &= ~is_filled[patch]
        if is_filled[patch].any():
            variance = template[:-1, is_filled[patch]].var(axis=1).sum()
            confidence[patch][is_target] = 1.5 - 5 * mismatch[:, is_filled[patch]].var(axis=1).sum() / (
                variance + 1e-12
            )
        # Interpolating the mismatch into the cell hides the seam.
        template[:-1, is_target] = (source + interpolate_smoothly(mismatch, is_filled[patch][None]))[:, is_target]
        is_filled[cell] = True
    deviation = canvas[:-1] - guide
    coverage = ndimage.uniform_filter(is_hole.astype(np.float32), side).clip(1e-3)
    power = ndimage.uniform_filter(np.mean(deviation**2, axis=0), side).clip(0) / coverage
    gain = np.maximum(
        MAX_DEVIATION * amplitude[0] / np.sqrt(power + 1e-12),
        ndimage.uniform_filter(confidence.clip(0), side) / coverage,
    )
    return guide + gain.clip(0, 1) * deviation


def _reduce_planes(planes: Array, n_levels: int) -> Array:
    planes = planes.copy()
    for _ in range(n_levels):
        planes = halve_planes(planes)
    return planes


def _measure_texture_amplitude(planes: Array, is_missing: BoolArray) -> Array:
    """Return the local geometric mean of the detail's magnitude, which ignores edges, interpolated into the holes."""
    detail = planes - ndimage.uniform_filter(planes, 7, axes=range(1, planes.ndim))
    logarithms = np.log(np.mean(detail**2, axis=0) + 1e-6) / 2
    weights = ndimage.uniform_filter((~is_missing).astype(np.float32), 11)
    means = ndimage.uniform_filter(logarithms * ~is_missing, 11) / weights.clip(1e-3)
    return np.exp(interpolate_smoothly(means[None], weights[None] > 0.25))


def _order_cells(is_hole: BoolArray, side: int, step: int) -> Array:
    """Return the corners of the cells of a grid that cover the hole, by increasing distance from its rim."""
    indices = np.argwhere(is_hole)
    origin = indices.min(axis=0) // step * step
    cells = (indices - origin) // side
    grid_shape = tuple(cells.max(axis=0) + 1)
    labels = np.ravel_multi_index(tuple(cells.T), grid_shape)
    counts = np.bincount(labels)
    occupied = np.flatnonzero(counts)
    depths = np.bincount(labels, ndimage.distance_transform_cdt(is_hole)[is_hole])[occupied] / counts[occupied]
    return origin + side * np.transpose(np.unravel_index(occupied[np.argsort(depths, kind="stable")], grid_shape))


def _find_best_patch(
    sources: Array, is_excluded: Array, template: Array, weights: Array, position: Array, radius: int
) -> Array | None:
    """Return the corner, within `radius` of `position`, of the patch with the least weighted squared distance."""
    starts = np.maximum(position - radius, 0)
    window = (slice(None), *map(slice, starts, position + radius + template.shape[1:]))
    axes = tuple(range(1, sources.ndim))
    offset = template.mean(axis=axes, keepdims=True)
    region = sources[window] - offset
    periods = [scipy.fft.next_fast_len(length, real=True) for length in region.shape[1:]]
    signals = np.concatenate([region, np.sum(region**2, axis=0, keepdims=True)])
    filters = np.concatenate([-2 * weights * (template - offset), weights])
    spectrum = np.sum(scipy.fft.rfftn(signals, periods, axes) * scipy.fft.rfftn(filters, periods, axes).conj(), axis=0)
    sides = np.array(template.shape[1:])
    counts = region.shape[1:] - sides + 1
    distances = scipy.fft.irfftn(spectrum, periods)[tuple(map(slice, counts))]
    is_invalid = ndimage.maximum_filter(is_excluded[window][0] > 0, sides)[
        tuple(map(slice, sides // 2, sides // 2 + counts))
    ]
    if is_invalid.all():
        return None
    distances[is_invalid] = np.inf
    return starts + np.unravel_index(distances.argmin(), distances.shape)
