"""The fused CPU kernel of `circlet.cascade.reference`.

A tile is first sorted by phase (a sample's position in its stride block) and flattened. One sample of consecutive
patches is then a contiguous run, so patches lie along the vector lanes, and nothing is transposed or reduced across
lanes. Flat positions that wrap around the end of a row are not real patches, but they only add to the tile's halo.
"""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from circlet.cascade.model import CascadePass
from circlet.cascade.reference import (
    COEFFICIENT_LIMIT,
    NoiseAdaptedWeights,
    PatchLattice,
    adapt_weights,
    compute_patch_covariance,
    get_lattice,
    mirror_indices,
)
from circlet.dsp.patches import compute_flat_offsets, sum_outer
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.matmul import matmul
from circlet.simd.vector import LANES, absolute, aligned_zeros, exp, fma, load, load_wide, maximum, minimum, store
from circlet.tiling.plan import choose_tile_shape, split_into_tiles
from circlet.utils.parallel import resolve_thread_count, thread_map
from circlet.utils.progress import track_progress
from circlet.utils.types import Array, Shape, Slices

BATCH_VECTORS = 4
BATCH_SIZE = BATCH_VECTORS * LANES  # patches whose intermediate tables fit in the L1 cache
TILE_SIZE_BY_AXIS_COUNT = {1: 1 << 18, 2: 1 << 18, 3: 1 << 20}
MIN_TILE_SIZE = 1 << 14

Bounds = tuple[tuple[int, int], ...]  # (start, stop) per axis

_thread_state = threading.local()


@jit_kernel_no_alloc
def _accumulate_noise(
    weights: NoiseAdaptedWeights,
    inputs: Array,
    offsets: Array,
    n_patches: int,
    patches: Array,
    coefficients: Array,
    amplitudes: Array,
    activations: Array,
    log_spectrum: Array,
    noise: Array,
) -> None:
    """Add each patch's noise to `noise`. `inputs` has one sorted tile per row; the five tables are scratch space."""
    n_inputs, n_filters = weights.slopes.shape
    for start in range(0, n_patches, BATCH_SIZE):
        for input_index in range(n_inputs - 1, -1, -1):  # the signal comes last, so its coefficients remain
            input_start = input_index * inputs.shape[1] + start
            for row in range(len(offsets)):
                store(patches, row * BATCH_SIZE, load_wide(inputs, input_start + offsets[row], BATCH_VECTORS))
            matmul(weights.filters, patches, coefficients)
            for index in range(0, n_filters * BATCH_SIZE, LANES):
                store(amplitudes, input_index * n_filters * BATCH_SIZE + index, absolute(load(coefficients, index)))
        matmul(weights.gate, amplitudes, activations)
        for row in range(len(activations)):
            gate_bias = weights.gate_bias[row]
            for lane in range(0, BATCH_SIZE, LANES):
                index = row * BATCH_SIZE + lane
                store(activations, index, maximum(load(activations, index) + gate_bias, 0.0))
        matmul(weights.spectra, activations, log_spectrum)
        for row in range(n_filters):
            bias = weights.bias[row]
            slope = weights.slopes[0, row]
            guide_slope = weights.slopes[1, row] if n_inputs > 1 else np.float32(0)
            for lane in range(0, BATCH_SIZE, 2 * LANES):  # two vectors at once hide the latency of exp
                index = row * BATCH_SIZE + lane
                guide_index = index + (n_inputs - 1) * n_filters * BATCH_SIZE
                value = fma(load_wide(amplitudes, index, 2), slope, load_wide(log_spectrum, index, 2) + bias)
                value = fma(load_wide(amplitudes, guide_index, 2), guide_slope, value)
                clipped = minimum(maximum(load_wide(coefficients, index, 2), -COEFFICIENT_LIMIT), COEFFICIENT_LIMIT)
                store(coefficients, index, clipped / (exp(minimum(value, 30.0)) + 1.0))
        matmul(weights.synthesis, coefficients, patches)
        # In reverse, each sample sums its patches in the same order wherever a batch starts, so tiles round alike.
        for row in range(len(offsets) - 1, -1, -1):
            index = start + offsets[row]
            patch_noise = load_wide(patches, row * BATCH_SIZE, BATCH_VECTORS)
            store(noise, index, load_wide(noise, index, BATCH_VECTORS) + patch_noise)


@jit_kernel_no_alloc
def _blend_and_sort(
    estimate: Array,
    noisy: Array,
    blend: float,
    source_rows: Array,
    row_offsets: Array,
    source_columns: Array,
    phase_step: int,
    out: Array,
) -> None:
    """Sort a blended tile by phase. Row ``source_rows[i]`` goes to ``row_offsets[i]``; columns are per phase."""
    for i in range(len(row_offsets)):
        x = estimate[source_rows[i]]
        y = noisy[source_rows[i]]
        for phase in range(len(source_columns)):
            target = out[row_offsets[i] + phase * phase_step :]
            columns = source_columns[phase]
            for j in range(len(columns)):
                target[j] = x[columns[j]] + np.float32(blend) * (y[columns[j]] - x[columns[j]])


@jit_kernel_no_alloc
def _subtract_and_unsort(
    blended: Array,
    noise: Array,
    weight: float,
    row_offsets: Array,
    column_offsets: Array,
    target_rows: Array,
    first_column: int,
    out: Array,
) -> None:
    """Write ``blended - weight * noise`` at ``row_offsets[i] + column_offsets`` to row ``target_rows[i]`` of `out`."""
    for i in range(len(row_offsets)):
        target = out[target_rows[i], first_column:]
        blended_row = blended[row_offsets[i] :]
        noise_row = noise[row_offsets[i] :]
        for j in range(len(column_offsets)):
            target[j] = blended_row[column_offsets[j]] - np.float32(weight) * noise_row[column_offsets[j]]


class _TileLayout:
    """The index tables of one tile of one pass."""

    def __init__(self, lattice: PatchLattice, shape: Shape, bounds: Bounds) -> None:
        spans = [lattice.get_span(axis, *axis_bounds) for axis, axis_bounds in enumerate(bounds)]
        block_counts = [len(span) // step for span, step in zip(spans, lattice.stride, strict=True)]
        block_steps = _compute_strides(block_counts)
        phase_step = math.prod(block_counts) + BATCH_SIZE  # the last batch may overrun
        phase_steps = [phase_step * step for step in _compute_strides(lattice.stride)]
        self.size = phase_step * math.prod(lattice.stride)

        def get_offsets(axis: int, positions: Array) -> Array:
            block, phase = np.divmod(positions, lattice.stride[axis])
            return block * block_steps[axis] + phase * phase_steps[axis]

        axes = range(len(shape))
        row_steps = _compute_strides(shape[:-1])
        sources = [mirror_indices(np.array(span), length) for span, length in zip(spans, shape, strict=True)]
        core = [np.arange(*axis_bounds) for axis_bounds in bounds]
        core_offsets = [get_offsets(axis, core[axis] - spans[axis].start) for axis in axes]
        self.patch_offsets = sum_outer([get_offsets(axis, np.arange(lattice.patch_shape[axis])) for axis in axes])
        self.n_patches = math.prod(block_counts) - int(compute_flat_offsets(lattice.blocks_per_patch, block_steps)[-1])
        self.sort_arguments = (
            sum_outer([sources[axis] * row_steps[axis] for axis in axes[:-1]]),
            sum_outer([get_offsets(axis, np.arange(len(spans[axis]))) for axis in axes[:-1]]),
            np.ascontiguousarray(sources[-1].reshape(-1, lattice.stride[-1]).T, np.uint64),
            phase_step,
        )
        self.unsort_arguments = (
            sum_outer(core_offsets[:-1]),
            core_offsets[-1].astype(np.uint64),
            sum_outer([core[axis] * row_steps[axis] for axis in axes[:-1]]),
            bounds[-1][0],
        )


_get_tile_layout = lru_cache(maxsize=256)(_TileLayout)


def _compute_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _get_scratch(size: int) -> Array:
    """Return this thread's scratch space, zeroed. A new allocation would cost a page fault per thousand samples."""
    if len(getattr(_thread_state, "scratch", ())) < size:
        _thread_state.scratch = aligned_zeros((size,), np.float32)
    scratch = _thread_state.scratch[:size]
    scratch.fill(0)
    return scratch


def _run_tile(
    lattice: PatchLattice,
    weights: NoiseAdaptedWeights,
    estimate: Array,
    noisy: Array,
    guide: Array,
    out: Array,
    bounds: Bounds,
) -> None:
    layout = _get_tile_layout(lattice, noisy.shape, bounds)
    estimate, noisy, guide, out = (array.reshape(-1, array.shape[-1]) for array in (estimate, noisy, guide, out))
    n_inputs, n_filters = weights.slopes.shape
    row_counts = (len(layout.patch_offsets), n_filters, n_inputs * n_filters, len(weights.gate), n_filters)
    table_size = BATCH_SIZE * sum(row_counts)
    scratch = _get_scratch(table_size + (n_inputs + 1) * layout.size)
    table = scratch[:table_size].reshape(-1, BATCH_SIZE)
    tables = [table[stop - count : stop] for count, stop in zip(row_counts, accumulate(row_counts), strict=True)]
    planes = scratch[table_size:].reshape(-1, layout.size)
    _blend_and_sort(estimate, noisy, float(weights.blend[0]), *layout.sort_arguments, planes[0])
    if n_inputs > 1:
        _blend_and_sort(guide, guide, 0.0, *layout.sort_arguments, planes[1])
    _accumulate_noise(weights, planes[:-1], layout.patch_offsets, layout.n_patches, *tables, planes[-1])
    _subtract_and_unsort(planes[0], planes[-1], 1 / math.prod(lattice.blocks_per_patch), *layout.unsort_arguments, out)


def get_adapted_weights(cascade_pass: CascadePass, spectrum: Array | None) -> NoiseAdaptedWeights:
    """Return the float32 weights of a pass for noise of unit variance and this power spectrum; None means white."""
    if spectrum is None:
        return _get_white_noise_weights(cascade_pass)
    return _adapt_pass(cascade_pass, compute_patch_covariance(spectrum, cascade_pass.patch_shape))


def _adapt_pass(cascade_pass: CascadePass, covariance: Array | None = None) -> NoiseAdaptedWeights:
    weights = {name: array.astype(np.float64) for name, array in cascade_pass.weights.items()}
    return NoiseAdaptedWeights(*(np.ascontiguousarray(array, "f4") for array in adapt_weights(weights, covariance)))


_get_white_noise_weights = lru_cache(maxsize=64)(_adapt_pass)


def run_passes(
    passes: Sequence[CascadePass],
    noisy: Array,
    spectrum: Array | None,
    guide: Array | None,
    n_jobs: int | None,
    region: Slices | None = None,
) -> Array:
    """Return the estimate of one plane.

    Parameters
    ----------
    passes : sequence of CascadePass
    noisy : C-contiguous float32 ndarray of shape signal_shape
        In units of its noise.
    spectrum : ndarray or None
        The noise's power spectrum, with mean 1. None means white.
    guide : ndarray like `noisy`, or None
    n_jobs : int or None
    region : tuple of slice, optional
        Each pass computes only what later passes need for this region. Elsewhere the result is finite but meaningless.
    """
    spans = region or (slice(None),) * noisy.ndim
    bounds_by_pass = [tuple(span.indices(length)[:2] for span, length in zip(spans, noisy.shape, strict=True))]
    for cascade_pass in passes[:0:-1]:
        bounds_by_pass.insert(0, _get_input_bounds(get_lattice(cascade_pass), bounds_by_pass[0], noisy.shape))
    guide = noisy if guide is None else guide
    estimate = noisy
    buffers = [np.zeros(noisy.shape, np.float32) for _ in range(2)]
    for index, cascade_pass in enumerate(track_progress(passes, len(passes), "passes")):
        out = buffers[index % 2]
        weights = get_adapted_weights(cascade_pass, spectrum)
        run_tile = partial(_run_tile, get_lattice(cascade_pass), weights, estimate, noisy, guide, out)
        for _ in thread_map(run_tile, _split_bounds(bounds_by_pass[index], resolve_thread_count(n_jobs)), n_jobs):
            pass
        estimate = out
    return estimate


def _get_input_bounds(lattice: PatchLattice, bounds: Bounds, shape: Shape) -> Bounds:
    """Return the bounds of the samples that a pass reads for its result within `bounds`, mirrored ones included."""
    spans = [lattice.get_span(axis, *axis_bounds) for axis, axis_bounds in enumerate(bounds)]
    return tuple(
        (max(0, min(span.start, 2 * length - span.stop)), min(length, max(span.stop, -span.start)))
        for span, length in zip(spans, shape, strict=True)
    )


def _split_bounds(bounds: Bounds, min_count: int) -> list[Bounds]:
    """Return tiles that cover `bounds`: at least `min_count`, unless they would be smaller than `MIN_TILE_SIZE`."""
    shape = [stop - start for start, stop in bounds]
    max_size = max(MIN_TILE_SIZE, math.ceil(math.prod(shape) / min_count))
    tile_shape = choose_tile_shape(shape, TILE_SIZE_BY_AXIS_COUNT[len(shape)])
    if max_size < math.prod(tile_shape):
        tile_shape = (math.ceil(tile_shape[0] * max_size / math.prod(tile_shape)), *tile_shape[1:])
    return [
        tuple((origin + span.start, origin + span.stop) for span, (origin, _) in zip(tile.core, bounds, strict=True))
        for tile in split_into_tiles(shape, tile_shape, [0] * len(shape))
    ]
