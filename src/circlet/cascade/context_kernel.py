"""Fused CPU kernels for the layers of `context_reference`.

A state is stored channel by channel, as a flattened grid with a border of zeros. Planes are sorted by phase, the
position of a pixel in its stride block, onto the same grid. One value of consecutive patches is then contiguous, so
patches lie along the vector lanes and every layer is a chain of small matrix products on a table that stays in cache.
`mask` is 1 at the grid's real positions and 0 on its border.
"""

from typing import NamedTuple

import numpy as np

from circlet.cascade.context_model import COEFFICIENT_LIMIT
from circlet.simd.approximate import approximate_exp2, approximate_log2
from circlet.simd.jit import jit_kernel, jit_kernel_no_alloc, jit_subroutine
from circlet.simd.matmul import matmul
from circlet.simd.target import VECTOR_REGISTERS
from circlet.simd.vector import (
    LANES,
    absolute,
    fma,
    get_pointer,
    load,
    maximum,
    minimum,
    prefetch,
    select_greater,
    splat,
    sqrt,
    store,
)
from circlet.utils.types import Array

# Patches in a table. AVX-512 multiplies four vectors at once; elsewhere an odd count spreads rows over the cache sets.
BATCH = 64 if VECTOR_REGISTERS >= 32 else 80


class PassWeights(NamedTuple):
    """A Wiener pass's weights, with the mean removal, the scales, the overlap and a base of 2 folded in."""

    filters: Array
    gate: Array
    gate_bias: Array
    output: Array
    output_bias: Array
    slopes: Array
    synthesis: Array


class BlockWeights(NamedTuple):
    """A context block's weights."""

    depthwise: Array
    depthwise_bias: Array
    expand: Array
    expand_bias: Array
    project: Array


@jit_kernel
def split_phases(
    noisy: Array, noise: Array, stride: int, overhang: int, pitch: int, phases: Array, start: int, stop: int
) -> None:
    """Sort rows `start` to `stop` of ``noisy - noise``, with `overhang` replicated pixels around it, into `phases`."""
    plane_count, height, width = noisy.shape
    line = np.empty(width + 2 * overhang, np.float32)
    interior = get_pointer(line, overhang)
    for row in range(start, stop):
        source_row = min(max(row - overhang, 0), height - 1)
        for plane in range(plane_count):
            noisy_row = get_pointer(noisy, (plane, source_row, 0))
            noise_row = get_pointer(noise, (plane, source_row, 0))
            for column in range(width):
                interior[column] = noisy_row[column] - noise_row[column]
            for column in range(overhang):
                interior[-1 - column] = interior[0]
                interior[width + column] = interior[width - 1]
            for phase in range(stride):
                source = get_pointer(line, phase)
                target = get_pointer(
                    phases, ((row % stride * stride + phase) * plane_count + plane, row // stride * pitch)
                )
                for block in range(len(line) // stride):
                    target[block] = source[block * stride]


@jit_kernel_no_alloc
def merge_phases(
    totals: Array, retention: float, stride: int, overhang: int, pitch: int, noise: Array, start: int, stop: int
) -> None:
    """Add `totals`, which is sorted by phase, to rows `start` to `stop` of `noise`, and scale them by `retention`."""
    plane_count, _, width = noise.shape
    for row in range(start, stop):
        block_row, row_phase = divmod(row + overhang, stride)
        for plane in range(plane_count):
            for column in range(stride):
                block, phase = divmod(column + overhang, stride)
                source = get_pointer(
                    totals, ((row_phase * stride + phase) * plane_count + plane, block_row * pitch + block)
                )
                target = get_pointer(noise, (plane, row, column))
                for index in range(width // stride):
                    target[index * stride] = np.float32(retention) * (target[index * stride] + source[index])


@jit_subroutine
def _normalize_batch(state: Array, position: int, out: Array, out_position: int) -> None:
    for lane in range(0, BATCH, LANES):
        energy = splat(state, 0.0)
        for channel in range(len(state)):
            values = load(state, (channel, position + lane))
            energy = fma(values, values, energy)
        factor = 1.0 / sqrt(fma(energy, 1 / len(state), 1.0))
        for channel in range(len(state)):
            store(out, (channel, out_position + lane), load(state, (channel, position + lane)) * factor)


@jit_kernel_no_alloc
def run_wiener_pass(
    weights: PassWeights,
    phases: Array,
    offsets: Array,
    mask: Array,
    state: Array,
    totals: Array,
    table: Array,
    positions: Array,
) -> None:
    """Update `state` and add the patches' noise to `totals`, for the batches that start at `positions`.

    `offsets` locates each sample of a patch in `phases` and `totals`, relative to the patch's position.
    """
    filter_count, sample_count = weights.filters.shape
    component_count, feature_count = weights.gate.shape
    state_start = feature_count - len(state)
    coefficients = table[:filter_count]
    features = table[filter_count:]
    activations = features[feature_count:]
    patches = output = activations[component_count:]
    for position in positions:
        for sample in range(sample_count):
            for lane in range(0, BATCH, LANES):
                store(patches, sample * BATCH + lane, load(phases, offsets[sample] + position + lane))
        matmul(weights.filters, patches, coefficients)
        for index in range(0, filter_count * BATCH, LANES):
            store(features, index, approximate_log2(absolute(load(coefficients, index)) + 1.0))
        for index in range(0, (state_start - filter_count) * BATCH, LANES):
            amplitude = load(features, index)
            signed = select_greater(load(coefficients, index), 0.0, amplitude, 0.0 - amplitude)
            store(features, filter_count * BATCH + index, signed)
        _normalize_batch(state, position, features[state_start:], 0)
        matmul(weights.gate, features, activations)
        for row in range(component_count):
            for index in range(row * BATCH, (row + 1) * BATCH, LANES):
                store(activations, index, maximum(load(activations, index) + weights.gate_bias[row], 0.0))
        matmul(weights.output, activations, output)
        for row in range(filter_count):
            variance_bias = weights.output_bias[row]
            mean_bias = weights.output_bias[filter_count + row]
            slope = weights.slopes[row]
            for lane in range(0, BATCH, LANES):
                index = row * BATCH + lane
                prefetch(state, (min(row, len(state) - 1), position + BATCH + lane))
                log_variance = fma(load(features, index), slope, load(output, index) + variance_bias)
                limited = minimum(maximum(load(coefficients, index), -COEFFICIENT_LIMIT), COEFFICIENT_LIMIT)
                mean = load(output, filter_count * BATCH + index) + mean_bias
                noise = limited / (approximate_exp2(maximum(minimum(log_variance, 40.0), -40.0)) + 1.0) + mean
                store(coefficients, index, noise * load(mask, position + lane))
        for channel in range(len(state)):
            row = 2 * filter_count + channel
            for lane in range(0, BATCH, LANES):
                change = load(output, row * BATCH + lane) + weights.output_bias[row]
                previous = load(state, (channel, position + lane))
                store(state, (channel, position + lane), fma(change, load(mask, position + lane), previous))
        matmul(weights.synthesis, coefficients, patches)
        for sample in range(sample_count):
            for lane in range(0, BATCH, LANES):
                index = offsets[sample] + position + lane
                store(totals, index, load(totals, index) + load(patches, sample * BATCH + lane))


@jit_kernel_no_alloc
def normalize_state(state: Array, normalized: Array, start: int, stop: int) -> None:
    """Divide batches `start` to `stop` of `state` by their root mean square over channels, softened by 1."""
    for batch in range(start, stop):
        _normalize_batch(state, batch * BATCH, normalized, batch * BATCH)


@jit_kernel_no_alloc
def run_context_block(
    weights: BlockWeights, normalized: Array, pitch: int, mask: Array, state: Array, table: Array, positions: Array
) -> None:
    """Update `state` from the `normalized` state, for the batches that start at `positions`."""
    width = len(state)
    expanded = table[width:]
    for position in positions:
        for channel in range(width):
            center = get_pointer(normalized, (channel, position))
            taps = get_pointer(weights.depthwise, (channel, 0))
            for lane in range(0, BATCH, LANES):
                total = splat(state, weights.depthwise_bias[channel])
                for tap in range(9):
                    total = fma(load(center, (tap // 3 - 1) * pitch + tap % 3 - 1 + lane), taps[tap], total)
                store(table, channel * BATCH + lane, total)
        matmul(weights.expand, table, expanded)
        for channel in range(width):
            for index in range(channel * BATCH, (channel + 1) * BATCH, LANES):
                gate = maximum(load(expanded, index) + weights.expand_bias[channel], 0.0)
                store(
                    table, index, gate * (load(expanded, width * BATCH + index) + weights.expand_bias[width + channel])
                )
        matmul(weights.project, table, expanded)
        for channel in range(width):
            for lane in range(0, BATCH, LANES):
                previous = load(state, (channel, position + lane))
                change = load(expanded, channel * BATCH + lane)
                store(state, (channel, position + lane), fma(change, load(mask, position + lane), previous))


@jit_kernel_no_alloc
def resample_state(
    matrix: Array, is_upward: bool, column_count: int, fine: Array, coarse: Array, table: Array, start: int, stop: int
) -> None:
    """Map 2x2 blocks of `fine` to rows `start` to `stop` of `coarse`; if `is_upward`, add the reverse map to `fine`."""
    fine_pitch = 2 * column_count + 2
    coarse_rows = table[: len(coarse)]
    fine_rows = table[len(coarse) :]
    for row in range(start, stop):
        for column in range(0, column_count, BATCH):
            count = min(BATCH, column_count - column)
            padded_count = count + -count % LANES
            coarse_position = (row + 1) * (column_count + 2) + column + 1
            if is_upward:
                matmul(matrix, coarse[:, coarse_position:], fine_rows[:, :padded_count])
            for row_phase in range(2):
                for channel in range(len(fine)):
                    values = get_pointer(fine, (channel, (2 * row + row_phase + 1) * fine_pitch + 2 * column + 1))
                    even = get_pointer(fine_rows, (2 * row_phase * len(fine) + channel, 0))
                    odd = get_pointer(fine_rows, ((2 * row_phase + 1) * len(fine) + channel, 0))
                    if is_upward:
                        for index in range(count):
                            values[2 * index] += even[index]
                            values[2 * index + 1] += odd[index]
                    else:
                        for index in range(count):
                            even[index] = values[2 * index]
                            odd[index] = values[2 * index + 1]
            if not is_upward:
                matmul(matrix, fine_rows, coarse_rows[:, :padded_count])
                for channel in range(len(coarse)):
                    source = get_pointer(coarse_rows, (channel, 0))
                    target = get_pointer(coarse, (channel, coarse_position))
                    for index in range(count):
                        target[index] = source[index]
