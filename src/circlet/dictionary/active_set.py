"""The lasso and non-negative OMP, by an active-set method on the Gram matrix.

Each step adds the atom that most violates the optimality conditions and solves for the amplitudes at fixed signs. If an
amplitude would change sign, the step stops there, that atom leaves the support, and the solve is repeated. The inverse
of the support's Gram matrix is updated in float64. With a zero penalty and non-negative amplitudes this is the NNLS
algorithm, and stopping it early is non-negative OMP.

References
----------
Lee, Battle, Raina and Ng, "Efficient sparse coding algorithms", 2007 (feature-sign search).
Lawson and Hanson, "Solving least squares problems", 1974, chapter 23.
"""

import math
from typing import NamedTuple

import numpy as np

from circlet.dictionary.codes import Codes
from circlet.dictionary.correlation import Correlator, GramTables
from circlet.dictionary.intrinsics import correlate_batch, disable_loop_transforms
from circlet.dictionary.omp import CodingConfig
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.vector import (
    VectorValue,
    absolute,
    aligned_zeros,
    count_lanes,
    extract_lane,
    find_first_at_least,
    fma,
    get_lane_indices,
    get_pointer,
    load,
    load_wide,
    maximum,
    reduce_max,
    round_up_to_lanes,
    select_greater,
    splat,
    store,
)
from circlet.utils.types import Array, FloatArray, IntArray

MAX_STEPS_PER_ATOM = 20  # a guard against cycling under rounding; about 1.5 are typical

# Rows of `ActiveSetWorkspace.vectors`, each with one entry per atom of the support.
VALUES, SIGNS, GRADIENT, PRODUCT, BORDER, ZEROS = range(6)


class ActiveSetWorkspace(NamedTuple):
    """Scratch arrays for one patch, whose support has at most `capacity` atoms."""

    scratch: FloatArray  # of `correlate_rows`
    masked_atom: FloatArray  # (1, n_features)
    gram_rows: FloatArray  # (capacity, n_slots)
    negated_values: FloatArray  # (1, capacity), in the dtype of `gram_rows`
    correlations: FloatArray  # (1, n_slots), with the residual
    slots: IntArray  # (capacity,)
    inverse: FloatArray  # (capacity, capacity rounded up to vectors); zeros outside the support
    vectors: FloatArray  # (6, capacity rounded up to vectors)

    @classmethod
    def allocate(cls, correlator: Correlator, capacity: int) -> "ActiveSetWorkspace":
        dtype = correlator.dtype
        width = round_up_to_lanes(capacity, np.float64)
        return cls(
            correlator.allocate_scratch(1),
            np.empty((1, correlator.model.n_features), dtype),
            aligned_zeros((capacity, correlator.n_slots), dtype),
            np.empty((1, capacity), dtype),
            aligned_zeros((1, correlator.n_slots), dtype),
            np.empty(capacity, np.int64),
            aligned_zeros((capacity, width), np.float64),
            aligned_zeros((ZEROS + 1, width), np.float64),
        )


@jit_kernel_no_alloc
def run_active_set(
    initial_correlations: Array, energies: Array, observed: Array, score_weights: Array, tables: GramTables,
    config: CodingConfig, penalty: float, positive: bool, workspace: ActiveSetWorkspace, out: Codes,
) -> None:  # fmt: skip
    """Append to `out` the codes of patches that were scaled to unit norm from `energies`, given their correlations.

    `observed` is as for `run_omp`. `score_weights` multiplies the slots' violations, and is 0 for unusable slots; it
    has one row per patch with `observed`, and else one row.
    """
    disable_loop_transforms()
    capacity, n_slots = workspace.gram_rows.shape
    n_features = workspace.masked_atom.shape[1]
    width = workspace.inverse.shape[1]
    n_lanes = count_lanes(workspace.gram_rows)
    gram_rows = get_pointer(workspace.gram_rows, 0)
    correlations = get_pointer(workspace.correlations, 0)
    negated_values = get_pointer(workspace.negated_values, 0)
    slots = get_pointer(workspace.slots, 0)
    inverse = get_pointer(workspace.inverse, 0)
    vectors = get_pointer(workspace.vectors, 0)
    values = get_pointer(vectors, VALUES * width)
    signs = get_pointer(vectors, SIGNS * width)
    gradient = get_pointer(vectors, GRADIENT * width)
    atom_indices = get_pointer(tables.atom_indices, 0)
    for row in range(len(energies)):
        initial = get_pointer(initial_correlations, row * n_slots)
        weights = get_pointer(score_weights, row * n_slots if len(observed) else 0)
        patch_norm = math.sqrt(energies[row])
        threshold = penalty / patch_norm if penalty < patch_norm else 2.0  # correlations are at most 1
        size = np.int64(0)  # a literal would compile the subroutines twice
        for _ in range(MAX_STEPS_PER_ATOM * capacity):
            for i in range(size):
                negated_values[i] = -values[i]
            _combine_rows(negated_values, size, gram_rows, n_slots, n_slots, initial, correlations)
            error = 1.0
            max_gradient = 0.0
            tolerance = config.min_correlation
            for i in range(size):
                correlation = correlations[slots[i]]
                correlations[slots[i]] = 0
                gradient[i] = correlation - threshold * signs[i]
                max_gradient = abs(gradient[i]) if abs(gradient[i]) > max_gradient else max_gradient
                error -= values[i] * (initial[slots[i]] + correlation)
                tolerance += config.eps * abs(values[i])
            slot = _find_worst_violation(correlations, weights, n_slots, threshold, positive)
            correlation = correlations[slot]
            violation = (correlation if positive else abs(correlation)) - threshold
            can_grow = size < capacity and error > config.max_error / energies[row] and weights[slot] > 0
            if can_grow and violation > tolerance and violation > max_gradient:
                gram_row = get_pointer(gram_rows, size * n_slots)
                if len(tables.gram):
                    source = get_pointer(tables.gram, tables.bases[slot])
                    offsets = get_pointer(tables.offsets, (tables.families[slot], 0))
                    for v in range(tables.offsets.shape[1]):
                        store(gram_row, v * n_lanes, load(source, offsets[v]))
                else:
                    atom = get_pointer(tables.slot_atoms, slot * n_features)
                    mask = get_pointer(observed, row * n_features)
                    masked_atom = get_pointer(workspace.masked_atom, 0)
                    for j in range(n_features):
                        masked_atom[j] = atom[j] * mask[j] if len(observed) else atom[j]
                    correlate_batch(
                        n_slots, masked_atom, 1, get_pointer(tables.factors, 0), get_pointer(tables.feature_blocks, 0),
                        len(tables.feature_blocks), tables.feature_blocks.shape[1], tables.block_width,
                        get_pointer(workspace.scratch, 0), gram_row,
                    )  # fmt: skip
                slots[size] = slot
                values[size] = 0
                signs[size] = 1 if correlation > 0 else -1
                gradient[size] = violation * signs[size]
                _extend_inverse(size, gram_row, slots, config.min_norm, inverse, vectors, width)
                size += 1
            elif max_gradient <= tolerance:
                break
            while True:
                leaving = _take_newton_step(size, inverse, vectors, width)
                if leaving < 0:
                    break
                size -= 1  # the last atom takes the index of the one that leaves
                _shrink_inverse(size, leaving, inverse, vectors, width)
                slots[leaving] = slots[size]
                for offset in range(0, n_slots, n_lanes):
                    store(gram_rows, leaving * n_slots + offset, load(gram_rows, size * n_slots + offset))

        indptr = get_pointer(out.indptr, row)
        indptr[1] = indptr[0] + size
        for i in range(size):
            entry = indptr[0]
            for j in range(size):
                entry += atom_indices[slots[j]] < atom_indices[slots[i]]
                inverse[i * width + j] = 0
            out.indices[entry] = atom_indices[slots[i]]
            out.values[entry] = values[i] * patch_norm


@jit_subroutine
def _combine_rows(
    weights: VectorValue,
    n_rows: int,
    rows: VectorValue,
    stride: int,
    length: int,
    initial: VectorValue,
    out: VectorValue,
) -> None:
    """Store ``initial + weights @ rows`` for the first `length` columns, rounded up to vectors, in `out`."""
    disable_loop_transforms()
    n_lanes = count_lanes(rows)
    offset = 0
    while offset + 4 * n_lanes <= length:  # four vectors at a time hide the latency of the additions
        wide_total = load_wide(initial, offset, 4)
        for i in range(n_rows):
            wide_total = fma(load_wide(rows, i * stride + offset, 4), weights[i], wide_total)
        store(out, offset, wide_total)
        offset += 4 * n_lanes
    while offset < length:
        total = load(initial, offset)
        for i in range(n_rows):
            total = fma(load(rows, i * stride + offset), weights[i], total)
        store(out, offset, total)
        offset += n_lanes


@jit_subroutine
def _find_worst_violation(
    correlations: VectorValue, weights: VectorValue, n_slots: int, threshold: float, positive: bool
) -> int:
    disable_loop_transforms()
    best_scores = splat(weights, 0)
    best_offsets = splat(weights, 0)
    offsets = splat(weights, 0)
    for offset in range(0, n_slots, count_lanes(weights)):
        correlation = load(correlations, offset)
        scores = ((correlation if positive else absolute(correlation)) - threshold) * load(weights, offset)
        best_offsets = select_greater(scores, best_scores, offsets, best_offsets)
        best_scores = maximum(scores, best_scores)
        offsets = offsets + count_lanes(weights)
    lane = find_first_at_least(best_scores, reduce_max(best_scores))
    return int(extract_lane(best_offsets, lane)) + lane


@jit_subroutine
def _add_outer_product(size: int, factor: float, vector: VectorValue, inverse: VectorValue, width: int) -> None:
    """Add ``factor * outer(vector, vector)`` to the leading `size` rows and columns of `inverse`."""
    disable_loop_transforms()
    for offset in range(0, size, count_lanes(inverse)):
        columns = select_greater(size - offset, get_lane_indices(inverse), load(vector, offset) * factor, 0)
        for i in range(size):
            store(inverse, i * width + offset, fma(columns, vector[i], load(inverse, i * width + offset)))


@jit_subroutine
def _extend_inverse(
    size: int, gram_row: VectorValue, slots: VectorValue, min_pivot: float, inverse: VectorValue, vectors: VectorValue,
    width: int,
) -> None:  # fmt: skip
    """Border the inverse with the atom at index `size`.

    A linearly dependent atom gets `min_pivot`. The next step is then long and stops at a sign change, which swaps it
    for another atom.
    """
    disable_loop_transforms()
    border = get_pointer(vectors, BORDER * width)
    product = get_pointer(vectors, PRODUCT * width)
    for i in range(size):
        border[i] = gram_row[slots[i]]
    _combine_rows(border, size, inverse, width, size, get_pointer(vectors, ZEROS * width), product)
    pivot = np.float64(gram_row[slots[size]])
    for i in range(size):
        pivot -= border[i] * product[i]
    product[size] = -1
    _add_outer_product(size + 1, 1 / (pivot if pivot > min_pivot else min_pivot), product, inverse, width)


@jit_subroutine
def _take_newton_step(size: int, inverse: VectorValue, vectors: VectorValue, width: int) -> int:
    """Step toward the minimum at fixed signs. Return the index of the amplitude that reaches zero first, or -1."""
    disable_loop_transforms()
    values = get_pointer(vectors, VALUES * width)
    gradient = get_pointer(vectors, GRADIENT * width)
    direction = get_pointer(vectors, PRODUCT * width)
    _combine_rows(gradient, size, inverse, width, size, get_pointer(vectors, ZEROS * width), direction)
    step = 1.0
    leaving = -1
    for i in range(size):
        if (values[i] + step * direction[i]) * vectors[SIGNS * width + i] < 0:
            step = -values[i] / direction[i]
            leaving = i
    for i in range(size):
        values[i] += step * direction[i]
        gradient[i] *= 1 - step
    return leaving


@jit_subroutine
def _shrink_inverse(last: int, leaving: int, inverse: VectorValue, vectors: VectorValue, width: int) -> None:
    """Remove the atom at index `leaving` from `inverse` and `vectors`, and move the one at index `last` there."""
    disable_loop_transforms()
    row = get_pointer(vectors, PRODUCT * width)
    for i in range(last + 1):
        row[i] = inverse[leaving * width + i]
    _add_outer_product(last + 1, -1 / row[leaving], row, inverse, width)
    for i in range(last + 1):
        inverse[leaving * width + i] = inverse[last * width + i]
        inverse[last * width + i] = 0
    for i in range(last):
        inverse[i * width + leaving] = inverse[i * width + last]
        inverse[i * width + last] = 0
    for vector_row in range(GRADIENT + 1):
        vectors[vector_row * width + leaving] = vectors[vector_row * width + last]
