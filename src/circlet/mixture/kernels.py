"""The E step and the M step's sums over a batch of rows, fused so that a tile's scores never leave the cache.

The sums visit only the pairs of row and component whose responsibility exceeds a threshold, which in practice are few.
Numba removes the branches for arguments that are None, so each kind of model compiles only its own code.
"""

import math
from typing import NamedTuple

from numba.cpython.unsafe.numbers import trailing_zeros

from circlet.mixture.scoring import (
    TILE_VECTORS,
    SparseSlopes,
    compute_direct_scores,
    compute_sparse_scores,
    compute_terms,
    select_components,
)
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.matmul import matmul
from circlet.simd.vector import (
    VectorValue,
    compare_greater,
    count_lanes,
    exp,
    fma,
    get_pointer,
    load,
    load_wide,
    maximum,
    prefetch,
    reduce_max,
    splat,
    store,
)
from circlet.utils.types import Array

SUM_VECTORS = 4  # rows of the sums are padded to a multiple of this many vectors
HALF_TILE_VECTORS = TILE_VECTORS // 2  # for loops that keep two or more wide values in registers

# Rows of `Workspace.indices`.
SLOTS = 0  # each component's slot, or -1
ACTIVE = 1  # the active components
ALL_COMPONENTS = 2
ROW_MASKS = 3  # for each active component, a bitmask of the rows on which it is above the threshold


class ScoreTables(NamedTuple):
    """The components' scores as linear functions of the terms (see `circlet.mixture.scoring`)."""

    slopes: Array  # (n_components, n_terms padded to the vector width)
    direct_components: Array  # those evaluated from squared distances; they have the first slots
    feature_weights: Array  # (n_features,): of the norm in `bounds`, or of the last term if the spectra are sparse
    bounds: Array  # (n_components, 3): no score exceeds ``b[0] - b[1] * max(norm - b[2], 0) ** 2``


class Workspace(NamedTuple):
    """Buffers for one call. `indices` must be initialized."""

    rows: Array  # a tile in row-major order, and SUM_VECTORS vectors of padding
    terms: Array  # (n_terms + padding, tile_size)
    selected_slopes: Array  # like `ScoreTables.slopes`, by slot
    scores: Array  # (n_components + 1, tile_size), by slot
    responsibilities: Array  # (n_components, tile_size), of the active components
    selected_table: Array  # the active components' rows of `table`
    indices: Array  # (4, n_components), int64


class Sums(NamedTuple):
    """The rows' weights, zero-padded to full tiles, and each component's weighted sums."""

    row_weights: Array  # overwritten
    counts: Array
    first_moments: Array  # of the distance from the mean, if there are means
    second_moments: Array  # of its square


@jit_subroutine
def _exponentiate_scores(
    scores: VectorValue,
    peaks: VectorValue,
    log_threshold: float,
    indices: Array,
    n_fixed_slots: int,
    next_rows: VectorValue,
    exponentials: VectorValue,
    totals: VectorValue,
) -> int:
    """List the active components, whose ``score - peak`` exceeds `log_threshold` on some row, and return their number.

    Also fills their row masks, their `exponentials` and each row's total, and frees the slots from `n_fixed_slots` on.
    """
    lanes = count_lanes(scores)
    tile_size = TILE_VECTORS * lanes
    slots = get_pointer(indices, (SLOTS, 0))
    active = get_pointer(indices, (ACTIVE, 0))
    row_masks = get_pointer(indices, (ROW_MASKS, 0))
    peak = load_wide(peaks, 0, TILE_VECTORS)
    n_active = 0
    for c in range(indices.shape[1]):
        slot = slots[c]
        if slot < 0:
            continue
        if slot >= n_fixed_slots:
            slots[c] = -1
        for line in range(TILE_VECTORS):  # spread over this loop, the requests overlap with computation
            prefetch(next_rows, slot * tile_size + line * lanes)
        margins = load_wide(scores, slot * tile_size, TILE_VECTORS) - peak
        store(exponentials, n_active * tile_size, margins)
        row_mask = compare_greater(margins, splat(margins, log_threshold))
        row_masks[n_active] = row_mask
        active[n_active] = c
        n_active += row_mask != 0  # a branch here would be mispredicted
    for lane in range(0, tile_size, HALF_TILE_VECTORS * lanes):
        total = splat(load_wide(totals, 0, HALF_TILE_VECTORS), 0)
        for k in range(n_active):
            values = exp(load_wide(exponentials, k * tile_size + lane, HALF_TILE_VECTORS))
            store(exponentials, k * tile_size + lane, values)
            total += values
        store(totals, lane, total)
    return n_active


@jit_subroutine
def _add_squares(
    squares: VectorValue,
    width: int,
    exponentials: VectorValue,
    factors: VectorValue,
    row_mask: int,
    sums: VectorValue,
) -> float:
    """Add the rows of `squares` in `row_mask`, times `exponentials`, to `sums`, whose padding gets arbitrary values.

    `squares` is already multiplied by `factors`. Returns the sum of ``exponentials * factors`` over those rows.
    """
    column = 0
    while True:
        total = load_wide(sums, column, SUM_VECTORS)
        count = factors[0] - factors[0]
        remaining = row_mask
        while remaining:
            i = trailing_zeros(remaining)
            remaining &= remaining - 1
            total = fma(load_wide(squares, i * width + column, SUM_VECTORS), exponentials[i], total)
            count += exponentials[i] * factors[i]
        store(sums, column, total)
        column += count_lanes(total)
        if column >= width:
            return count


@jit_subroutine
def _add_centered_moments(
    rows: VectorValue,
    width: int,
    exponentials: VectorValue,
    factors: VectorValue,
    row_mask: int,
    mean: VectorValue,
    first_moments: VectorValue,
    second_moments: VectorValue,
) -> float:
    """Like `_add_squares`, for ``rows - mean`` and its square, with the weights ``exponentials * factors``."""
    column = 0
    while True:
        first = load_wide(first_moments, column, HALF_TILE_VECTORS)
        second = load_wide(second_moments, column, HALF_TILE_VECTORS)
        center = load_wide(mean, column, HALF_TILE_VECTORS)
        count = factors[0] - factors[0]
        remaining = row_mask
        while remaining:
            i = trailing_zeros(remaining)
            remaining &= remaining - 1
            weight = exponentials[i] * factors[i]
            distances = load_wide(rows, i * width + column, HALF_TILE_VECTORS) - center
            first = fma(distances, weight, first)
            second = fma(distances * distances, weight, second)
            count += weight
        store(first_moments, column, first)
        store(second_moments, column, second)
        column += count_lanes(first)
        if column >= width:
            return count


@jit_kernel_no_alloc
def run_e_step(
    features: Array,
    n_features: int,
    tables: ScoreTables,
    means: Array | None,
    sparse: SparseSlopes | None,
    workspace: Workspace,
    threshold: float,
    peaks: Array,
    totals: Array,
    table: Array,
    out: Array,
    sums: Sums,
) -> None:
    """Evaluate the mixture on `features`, and fill `out` or `sums` unless it is empty.

    A row's log density is ``peaks + log(totals)``; both arrays are padded to full tiles. `out` starts as zeros and gets
    the responsibilities or, if `table` is not empty, their product with it. Responsibilities under `threshold` may be
    treated as zero. The rows of `features` and `table` are padded to the vector width, and those of `means` like
    those of the sums.
    """
    lanes = count_lanes(features)
    tile_size = TILE_VECTORS * lanes
    width = features.shape[1]
    n_components = workspace.indices.shape[1]
    n_direct = len(tables.direct_components)
    log_threshold = math.log(threshold)
    feature_weights = get_pointer(tables.feature_weights, 0)
    row_buffer = get_pointer(workspace.rows, 0)
    terms = get_pointer(workspace.terms, 0)
    scores = get_pointer(workspace.scores, 0)
    responsibilities = get_pointer(workspace.responsibilities, 0)
    active = get_pointer(workspace.indices, (ACTIVE, 0))
    n_active = n_components
    for start in range(0, len(features), tile_size):
        n_rows = len(features) - start
        rows = get_pointer(features, start * width)
        if n_rows <= tile_size:  # wide loads must not read past the end of `features`
            for offset in range(0, n_rows * width, lanes):
                store(row_buffer, offset, load(rows, offset))
            rows = row_buffer
        else:
            n_rows = tile_size

        if means is None:
            n_terms = n_features + 1
            min_norm = compute_terms(rows, width, n_features, feature_weights, terms, terms)
        else:
            n_terms = 2 * n_features + 1
            linear_terms = get_pointer(terms, (n_features + 1) * tile_size)
            min_norm = compute_terms(rows, width, n_features, feature_weights, terms, linear_terms)
            compute_direct_scores(tables.direct_components, tables.slopes, means, n_features, terms, scores)
        tile_peaks = get_pointer(peaks, start)
        peak = splat(load_wide(tile_peaks, 0, TILE_VECTORS), -math.inf)
        if sparse is None:
            # Score the previous tile's active components, then those whose bound comes close enough to their peaks.
            n_fixed_slots = n_direct
            n_slots = n_direct
            n_reduced = 0
            min_score = -math.inf
            n_candidates = n_active
            for list_index in range(ACTIVE, ALL_COMPONENTS + 1):
                first_slot = n_slots
                n_slots = select_components(
                    tables.slopes,
                    get_pointer(tables.bounds, 0),
                    min_norm,
                    min_score,
                    get_pointer(workspace.indices, (list_index, 0)),
                    n_candidates,
                    get_pointer(workspace.indices, (SLOTS, 0)),
                    n_slots,
                    get_pointer(workspace.selected_slopes, 0),
                )
                selected_slopes = workspace.selected_slopes[first_slot:n_slots, :n_terms]
                matmul(selected_slopes, workspace.terms, workspace.scores[first_slot:])
                for slot in range(n_reduced, n_slots):
                    peak = maximum(load_wide(scores, slot * tile_size, TILE_VECTORS), peak)
                n_reduced = n_slots
                min_score = log_threshold - reduce_max(0 - peak)
                n_candidates = n_components
        else:
            n_fixed_slots = n_components
            compute_direct_scores(tables.direct_components, tables.slopes, None, n_features, terms, scores)
            compute_sparse_scores(sparse, n_features, feature_weights, terms, get_pointer(scores, n_direct * tile_size))
            for slot in range(n_components):
                peak = maximum(load_wide(scores, slot * tile_size, TILE_VECTORS), peak)
        store(tile_peaks, 0, peak)
        tile_totals = get_pointer(totals, start)
        next_rows = get_pointer(features, (start + tile_size) * width)
        n_active = _exponentiate_scores(
            scores,
            tile_peaks,
            log_threshold,
            workspace.indices,
            n_fixed_slots,
            next_rows,
            responsibilities,
            tile_totals,
        )
        total = load_wide(tile_totals, 0, TILE_VECTORS)

        if len(sums.row_weights):
            row_factors = get_pointer(sums.row_weights, start)
            store(row_factors, 0, load_wide(row_factors, 0, TILE_VECTORS) / total)
            if means is None:
                for i in range(n_rows):
                    for offset in range(i * width, (i + 1) * width, lanes):
                        store(row_buffer, offset, load(rows, offset) * load(rows, offset) * row_factors[i])
            valid_rows = ~(-2 << (n_rows - 1))
            for k in range(n_active):
                c = active[k]
                exponentials = get_pointer(responsibilities, k * tile_size)
                row_mask = get_pointer(workspace.indices, (ROW_MASKS, k))[0] & valid_rows
                second_moments = get_pointer(sums.second_moments, (c, 0))
                if means is not None:
                    mean = get_pointer(means, (c, 0))
                    first_moments = get_pointer(sums.first_moments, (c, 0))
                    count = _add_centered_moments(
                        rows, width, exponentials, row_factors, row_mask, mean, first_moments, second_moments
                    )
                else:
                    count = _add_squares(row_buffer, width, exponentials, row_factors, row_mask, second_moments)
                get_pointer(sums.counts, c)[0] += count
        if len(out):
            factors = 1 / total
            for k in range(n_active):
                normalized = get_pointer(responsibilities, k * tile_size)
                store(normalized, 0, load_wide(normalized, 0, TILE_VECTORS) * factors)
                for column in range(0, table.shape[1], lanes):
                    store(workspace.selected_table, (k, column), load(table, (active[k], column)))
                for i in range(0 if len(table) else n_rows):
                    get_pointer(out, (start + i, active[k]))[0] = normalized[i]
            if len(table):
                matmul(workspace.responsibilities[:n_active, :n_rows].T, workspace.selected_table, out[start:])
