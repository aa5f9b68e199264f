"""The order in which the coders hold atoms, and the indices of their Gram rows.

The coders sweep over *slots*: atoms, padded to whole vectors. Vector v of slot j's Gram row starts at
``bases[j] + offsets[families[j], v]`` in one flat table. For a dense dictionary that table is the Gram matrix.

For a circulant one, ``<roll(g_k, s), roll(g_l, t)>`` depends on ``t - s`` alone. With slots ordered by shift, and the
generator running fastest, a shift along one chosen axis slides a window over a strip of cross-correlations that is
stored twice; a shift along an earlier axis permutes the strips; shifts along later axes have separate strips. With the
last axis chosen, the table is about three times the size of the cross-correlations and stays in cache.

The vectors are then grouped into 1, 2 or 4 equal *blocks*, followed by the constant atom's vector. Each bit of a
block's index stands for a shift by half the period along one axis, which `circlet.dictionary.correlation` exploits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from circlet.dictionary.model import SparseModel
from circlet.simd.vector import VECTOR_BYTES
from circlet.utils.types import IntArray, Shape

MAX_SMALL_TABLE_SIZE = 2**16  # entries; up to this size, a larger table costs less than padded slots


class GramLayout(NamedTuple):
    """See the module's description."""

    atom_indices: IntArray  # the atom in each slot, -1 in padding
    slots: IntArray  # the slot of each atom
    bases: IntArray
    families: IntArray
    offsets: IntArray
    sources: IntArray  # circulant: each table entry's flat index in the correlations of the generators with all slots
    block_width: int  # in slots
    feature_blocks: IntArray  # (n_blocks, n_features // n_blocks): the first row's features, shifted like each block


def get_gram_layout(model: SparseModel, dtype: DTypeLike) -> GramLayout:
    """Return the layout of `model` for vectors of `dtype`. It depends only on shapes, and is cached."""
    n_lanes = VECTOR_BYTES // np.dtype(dtype).itemsize
    if model.is_circulant:
        return _build_circulant_layout(model.generators.shape, bool(model.constant_atom), n_lanes)
    return _build_dense_layout(model.n_atoms, model.n_features, n_lanes)


@lru_cache(16)
def _build_dense_layout(n_atoms: int, n_features: int, n_lanes: int) -> GramLayout:
    atom_indices = np.pad(np.arange(n_atoms, dtype=np.int32), (0, -n_atoms % n_lanes), constant_values=-1)
    slots = np.arange(len(atom_indices))
    offsets = slots[None, ::n_lanes].copy()
    features = np.arange(n_features).reshape(1, -1)
    return GramLayout(
        atom_indices,
        slots[:n_atoms],
        slots * len(slots),
        np.zeros_like(slots),
        offsets,
        slots[:0],
        len(slots),
        features,
    )


@lru_cache(16)
def _build_circulant_layout(generator_shape: Shape, has_constant: bool, n_lanes: int) -> GramLayout:
    n_generators = generator_shape[0]
    period = generator_shape[1:-1]
    axis = _choose_sliding_axis(n_generators, period, n_lanes)
    outer_lags = _compute_lag_matrix(period[:axis])
    inner_lags = _compute_lag_matrix(period[axis + 1 :])
    n_outer = len(outer_lags)
    n_inner = len(inner_lags)
    n_slides = period[axis]
    slide = n_inner * n_generators
    n_filled = n_slides * slide
    segment_length = n_filled + -n_filled % n_lanes
    n_shifted = n_outer * segment_length
    n_slots = n_shifted + has_constant * n_lanes

    # The slots that one generator's correlations are read from: its strips, then the constant atom's.
    strip = np.arange(n_filled + segment_length)
    strip_slots = strip % n_filled // slide * slide + inner_lags[:, strip % slide // n_generators] * n_generators
    strips = np.arange(n_outer)[:, None] * segment_length + (strip_slots + strip % n_generators)[:, None]
    constant_strip = np.full((n_inner, has_constant * (n_filled + n_lanes)), n_shifted)
    rows = np.hstack([strips.reshape(n_inner, -1), constant_strip])

    atom_indices = np.full(n_slots, -1, np.int32)
    bases, families = np.zeros((2, n_slots), np.int64)
    family, shift, inner, generator = np.indices((n_outer, n_slides, n_inner, n_generators)).reshape(4, -1)
    slots = family * segment_length + shift * slide + inner * n_generators + generator
    atom_indices[slots] = generator * math.prod(period) + (family * n_slides + shift) * n_inner + inner
    bases[slots] = (generator * n_inner + inner) * rows.shape[1] + (n_slides - shift) * slide
    families[slots] = family
    offsets = (outer_lags[:, :, None] * len(strip) + np.arange(0, segment_length, n_lanes)).reshape(n_outer, -1)
    if has_constant:
        atom_indices[n_shifted] = n_generators * math.prod(period)
        bases[n_shifted] = n_generators * rows.size
        offsets = np.pad(offsets, [(0, 0), (0, 1)], constant_values=n_outer * len(strip))

    # A shift by half the period must map whole vectors to whole vectors.
    halved_axes = [a for a in range(axis + (n_filled % (2 * n_lanes) == 0)) if period[a] % 2 == 0][:2]
    slot_blocks = _group_by_halves((*period[:axis], segment_length), halved_axes)
    order = np.append(slot_blocks, np.arange(n_shifted, n_slots))
    sources = np.arange(n_generators + has_constant)[:, None, None] * n_slots + np.argsort(order)[rows]
    return GramLayout(
        atom_indices[order],
        np.argsort(atom_indices[order])[np.count_nonzero(atom_indices < 0) :],
        bases[order],
        families[order],
        offsets.take(order[::n_lanes] // n_lanes, axis=1),
        sources.ravel(),
        slot_blocks.shape[1],
        _group_by_halves(generator_shape[1:], halved_axes),
    )


def _group_by_halves(shape: Shape, axes: list[int]) -> IntArray:
    """Return the flat indices of an array of `shape`, with one row per combination of halves along `axes`."""
    blocks = [np.arange(math.prod(shape)).reshape(shape)]
    for axis in axes:
        blocks = [half for block in blocks for half in np.split(block, 2, axis)]
    return np.array([block.ravel() for block in blocks])


def _choose_sliding_axis(n_generators: int, period: Shape, n_lanes: int) -> int:
    """Return the last of the axes that need the least padding, among those whose table is small."""

    def count_padding(axis: int) -> int:
        return math.prod(period[:axis]) * (-n_generators * math.prod(period[axis:]) % n_lanes)

    def is_table_small(axis: int) -> bool:
        return 3 * n_generators**2 * math.prod(period) * math.prod(period[axis + 1 :]) <= MAX_SMALL_TABLE_SIZE

    last_axis = len(period) - 1
    return min([last_axis, *filter(is_table_small, reversed(range(last_axis)))], key=count_padding)


def _compute_lag_matrix(shape: Shape) -> IntArray:
    """Return ``lags[s, t]``, the flat index of ``t - s`` on a circular grid of `shape`."""
    lags = np.zeros((1, 1), np.int64)
    for n in shape:
        axis_lags = (np.arange(n) - np.arange(n)[:, None]) % n
        lags = (lags[:, None, :, None] * n + axis_lags[:, None]).reshape(len(lags) * n, -1)
    return lags
