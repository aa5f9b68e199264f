"""Subroutines that compute the components' log densities (scores) on one tile of rows.

The rows lie along the lanes of one wide vector, so a sparse spectrum skips terms and a bound on the full tile skips a
component. A score is a linear function of a row's *terms*: the squared features, 1, and then either the features (if
there are means) or a weighted sum of the squares (if the spectra are sparse). Each scored component has a *slot*, its
row in the tile's score matrix.

The subroutines take raw pointers and call no other subroutine, which keeps compilation short.
"""

from typing import NamedTuple

from circlet.simd.jit import jit_subroutine
from circlet.simd.target import VECTOR_REGISTERS
from circlet.simd.transpose import SEGMENTS_PER_VECTOR, transpose_block
from circlet.simd.vector import (
    VectorValue,
    absolute,
    count_lanes,
    fma,
    get_pointer,
    load,
    load_wide,
    reduce_max,
    splat,
    store,
)
from circlet.utils.types import Array

TILE_VECTORS = 4  # a tile has 64 float32 or 32 float64 rows, so a set of its rows is one 64-bit mask
SPARSE_VECTORS = 4 if VECTOR_REGISTERS >= 32 else 2  # two accumulators of this width must fit in registers


class SparseSlopes(NamedTuple):
    """The nonzero slopes of consecutive slots, in pairs."""

    slopes: Array  # (n_pairs, max_terms, 2)
    terms: Array  # (n_pairs, max_terms): the terms that either component uses
    n_terms: Array  # (n_pairs,)


@jit_subroutine
def compute_terms(
    rows: VectorValue, width: int, n_features: int, weights: VectorValue, terms: VectorValue, features: VectorValue
) -> float:
    """Transpose a tile of `rows` into `features`, and fill the squares and the 1 of `terms`. The two may be equal.

    Returns the minimum over rows of ``sum(weights * abs(features))``.
    """
    lanes = count_lanes(terms)
    tile_size = TILE_VECTORS * lanes
    for row in range(0, tile_size, lanes):
        for column in range(0, n_features, lanes // SEGMENTS_PER_VECTOR):
            source = get_pointer(rows, row * width + column)
            transpose_block(source, width, get_pointer(features, column * tile_size + row), tile_size)
    norms = splat(load_wide(terms, 0, TILE_VECTORS), 0)
    for j in range(n_features):
        values = load_wide(features, j * tile_size, TILE_VECTORS)
        norms = fma(absolute(values), weights[j], norms)
        store(terms, j * tile_size, values * values)
    store(terms, n_features * tile_size, splat(norms, 1))
    return -reduce_max(0 - norms)


@jit_subroutine
def select_components(
    slopes: Array,
    bounds: VectorValue,
    min_norm: float,
    threshold: float,
    candidates: VectorValue,
    n_candidates: int,
    slots: VectorValue,
    n_slots: int,
    selected_slopes: VectorValue,
) -> int:
    """Give a slot to each candidate that has none and whose upper bound reaches `threshold`, and copy its slopes.

    Returns the new number of slots.
    """
    width = slopes.shape[1]
    for i in range(n_candidates):
        c = candidates[i]
        if slots[c] >= 0:
            continue
        excess = min_norm - bounds[3 * c + 2]
        if bounds[3 * c] - bounds[3 * c + 1] * excess * (excess + abs(excess)) / 2 >= threshold:
            for j in range(0, width, count_lanes(slopes)):
                store(selected_slopes, n_slots * width + j, load(slopes, c * width + j))
            slots[c] = n_slots
            n_slots += 1
    return n_slots


@jit_subroutine
def compute_sparse_scores(
    sparse: SparseSlopes, n_features: int, weights: VectorValue, terms: VectorValue, scores: VectorValue
) -> None:
    """Fill the last term, then score the components in pairs: neighbors use similar terms, which halves the loads."""
    tile_size = TILE_VECTORS * count_lanes(terms)
    total = splat(load_wide(terms, 0, TILE_VECTORS), 0)
    for j in range(n_features):
        total = fma(load_wide(terms, j * tile_size, TILE_VECTORS), weights[j], total)
    store(terms, (n_features + 1) * tile_size, total)
    for lane in range(0, tile_size, SPARSE_VECTORS * count_lanes(terms)):
        for pair in range(len(sparse.n_terms)):
            slopes = get_pointer(sparse.slopes, (pair, 0, 0))
            term_indices = get_pointer(sparse.terms, (pair, 0))
            first = splat(load_wide(terms, 0, SPARSE_VECTORS), 0)
            second = first
            for k in range(sparse.n_terms[pair]):
                values = load_wide(terms, term_indices[k] * tile_size + lane, SPARSE_VECTORS)
                first = fma(values, slopes[2 * k], first)
                second = fma(values, slopes[2 * k + 1], second)
            store(scores, 2 * pair * tile_size + lane, first)
            store(scores, (2 * pair + 1) * tile_size + lane, second)


@jit_subroutine
def compute_direct_scores(
    components: Array, slopes: Array, means: Array | None, n_features: int, terms: VectorValue, scores: VectorValue
) -> None:
    """Score `components` into the first slots from squared distances, since their linear form would cancel."""
    tile_size = TILE_VECTORS * count_lanes(terms)
    for slot in range(len(components)):
        c = components[slot]
        component_slopes = get_pointer(slopes, (c, 0))
        score = splat(load_wide(terms, 0, TILE_VECTORS), component_slopes[n_features])
        for j in range(n_features):
            if means is None:
                squares = load_wide(terms, j * tile_size, TILE_VECTORS)
            else:
                distances = load_wide(terms, (n_features + 1 + j) * tile_size, TILE_VECTORS) - means[c, j]
                squares = distances * distances
            score = fma(squares, component_slopes[j], score)
        store(scores, slot * tile_size, score)
