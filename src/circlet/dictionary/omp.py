"""Orthogonal matching pursuit (OMP) on correlations, for any real dictionary.

Let q_k be the k-th selected atom minus its projection on the earlier ones. For every atom d the kernel keeps

    correlation  c = <d, residual>        norm  n = |d outside the selected span|²        direction  u_k = <d, q_k>

Selecting atom j, with ``w_i = u_i[j] / |q_i|²`` and ``|q_k|² = n[j]``, is then one sweep over the atoms:

    u_k = Gram[j] - Σ_i w_i u_i        c -= u_k c[j] / n[j]        n -= u_k² / n[j]

and the same sweep finds the next atom, the one with the largest ``c² / n``. The classic rule leaves n at its initial
value. Gram rows come from a table or, for masked patches and very large dictionaries, from a matrix product. Patches
have unit norm, so that tolerances are absolute.

References
----------
Pati, Rezaiifar and Krishnaprasad, "Orthogonal matching pursuit", 1993.
Cotter, Adler, Rao and Kreutz-Delgado, "Forward sequential algorithms for best basis selection", 1999.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from circlet.dictionary.codes import Codes
from circlet.dictionary.correlation import Correlator, GramTables
from circlet.dictionary.intrinsics import correlate_batch, disable_loop_transforms, select_slot, sweep_slots
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.vector import (
    VECTOR_BYTES,
    VectorValue,
    aligned_zeros,
    get_pointer,
)
from circlet.utils.types import Array, FloatArray, IntArray

GROUP_BYTES = 3000  # each time that a row of slots fits in this, one more patch joins a group
PRODUCT_GROUP_SIZE = 12  # a multiple of the height of the matrix product's register tile
MAX_CACHED_WORKSPACE_BYTES = 2**22
MAX_ROUNDING_ERROR = 0.1  # relative to the error of a code

# Rows of a patch's factorization. Per selected atom: its index, 1 / |q|², c[j] / n[j], and a row of -w.
ATOMS, INVERSE_NORMS, STEPS, WEIGHTS = range(4)


class CodingConfig(NamedTuple):
    """The selection rule and the stopping criteria of the coders."""

    n_nonzero: int
    max_error: float  # minus infinity for none
    is_classic: bool
    min_norm: float  # an atom with at most this squared norm outside the selected span is linearly dependent
    min_correlation: float  # a smaller correlation is rounding error
    eps: float


class OMPWorkspace(NamedTuple):
    """Scratch arrays. A *batch* of patches shares the first product; a *group* takes each step together."""

    scratch: FloatArray  # of `correlate_rows`, with one row per patch of a batch
    correlations: FloatArray  # (batch_size, n_slots)
    masked_atoms: FloatArray  # (group_size, n_features)
    gram_rows: FloatArray  # (group_size, n_slots)
    states: FloatArray  # (group_size, 1 + n_nonzero, n_slots): the norms, then the directions
    factorizations: FloatArray  # (group_size, WEIGHTS + n_nonzero, n_nonzero); initially zeros
    errors: FloatArray  # (group_size,), as fractions of the energy
    group_indices: IntArray  # (3, group_size): the atom counts, the slots to select next, and the active patches
    identity_offsets: IntArray  # (n_vectors,): the offsets of a computed Gram row

    @classmethod
    def allocate(cls, correlator: Correlator, batch_size: int, n_nonzero: int, has_gram: bool) -> "OMPWorkspace":
        n_slots = correlator.n_slots
        dtype = correlator.dtype
        # With a table, a group's state should fit the first-level cache; without, its rows should fill a product.
        group_size = 1 + min(3, GROUP_BYTES // (n_slots * dtype.itemsize)) if has_gram else PRODUCT_GROUP_SIZE
        group_size = min(group_size, batch_size)
        return cls(
            correlator.allocate_scratch(batch_size),
            aligned_zeros((batch_size, n_slots), dtype),
            np.empty((group_size, correlator.model.n_features), dtype),
            aligned_zeros((group_size, n_slots), dtype),
            aligned_zeros((group_size, 1 + n_nonzero, n_slots), dtype),
            aligned_zeros((group_size, WEIGHTS + n_nonzero, n_nonzero), dtype),
            np.empty(group_size),
            np.empty((3, group_size), np.int64),
            np.arange(0, n_slots, VECTOR_BYTES // dtype.itemsize),
        )


_thread_state = threading.local()


def get_omp_workspace(correlator: Correlator, batch_size: int, n_nonzero: int, has_gram: bool) -> OMPWorkspace:
    """Return a workspace for the calling thread, which reuses its last one if that is small and has the same shapes."""
    key = (
        correlator.dtype,
        correlator.n_slots,
        correlator.layout.feature_blocks.shape,
        batch_size,
        n_nonzero,
        has_gram,
    )
    cached_key, workspace = getattr(_thread_state, "entry", (None, None))
    if workspace is None or cached_key != key:
        workspace = OMPWorkspace.allocate(correlator, batch_size, n_nonzero, has_gram)
        if sum(array.nbytes for array in workspace) <= MAX_CACHED_WORKSPACE_BYTES:
            _thread_state.entry = key, workspace
    return workspace


@jit_kernel_no_alloc
def run_omp(
    patches: Array, energies: Array, observed: Array, initial_norms: Array, precomputed: Array, tables: GramTables,
    config: CodingConfig, workspace: OMPWorkspace, out: Codes, is_inaccurate: Array,
) -> bool:  # fmt: skip
    """Append the codes of `patches`, which were scaled to unit norm from `energies`, to `out`.

    `observed` is empty, or 1 at observed samples and 0 at the others, where `patches` must be 0. `initial_norms` holds
    the squared norms of the slots, 0 for unusable ones: one row per patch with `observed`, and else one row.
    `precomputed` is empty, or the correlations of the patches with all slots; it is overwritten. `is_inaccurate` marks
    the codes that rounding may have corrupted, and the result is whether there are any.
    """
    disable_loop_transforms()
    n_patches, n_features = patches.shape
    n_blocks, block_length = tables.feature_blocks.shape
    max_group_size, n_state_rows, n_slots = workspace.states.shape
    _, n_factorization_rows, width = workspace.factorizations.shape
    factors = get_pointer(tables.factors, 0)
    feature_blocks = get_pointer(tables.feature_blocks, 0)
    scratch = get_pointer(workspace.scratch, 0)
    masked_atoms = get_pointer(workspace.masked_atoms, 0)
    gram_rows = get_pointer(workspace.gram_rows, 0)
    states = get_pointer(workspace.states, 0)
    factorizations = get_pointer(workspace.factorizations, 0)
    errors = get_pointer(workspace.errors, 0)
    counts = get_pointer(workspace.group_indices, 0)
    candidates = get_pointer(counts, max_group_size)
    active = get_pointer(candidates, max_group_size)
    has_gram = len(tables.gram) > 0
    norm_stride = n_slots if len(observed) else 0
    has_inaccurate = False
    first = 0
    batch_stop = len(precomputed)
    group = get_pointer(precomputed, 0)
    while first < n_patches:
        if first == batch_stop:
            batch_stop = first + len(workspace.scratch) if first + len(workspace.scratch) < n_patches else n_patches
            group = get_pointer(workspace.correlations, 0)
            correlate_batch(
                n_slots, get_pointer(patches, first * n_features), batch_stop - first, factors, feature_blocks,
                n_blocks, block_length, tables.block_width, scratch, group,
            )  # fmt: skip
        group_size = max_group_size if first + max_group_size < batch_stop else batch_stop - first
        group_norms = get_pointer(initial_norms, first * norm_stride)
        group_energies = get_pointer(energies, first)
        i = 0
        while i < group_size:
            errors[i] = 1.0
            counts[i] = 0
            active[i] = i
            norms = get_pointer(states, i * n_state_rows * n_slots)
            candidates[i] = select_slot(
                n_slots, get_pointer(group, i * n_slots), get_pointer(group_norms, i * norm_stride), 0.0, norms
            )
            i += 1

        # The patches of a group alternate, so that the serial end of one's step overlaps the sweep of the next.
        k = np.int64(0)  # a literal would compile `_append_atom` twice
        n_active = group_size
        while n_active:
            n_previous = n_active
            n_active = 0
            a = 0
            while a < n_previous:
                i = active[a]
                a += 1
                factorization = get_pointer(factorizations, i * n_factorization_rows * width)
                error_bound = config.max_error / group_energies[i]
                if errors[i] <= error_bound:
                    continue
                slot, error_decrease = _append_atom(
                    k, candidates[i], get_pointer(group, i * n_slots), get_pointer(group_norms, i * norm_stride),
                    get_pointer(states, i * n_state_rows * n_slots), n_slots, factorization, width, config,
                )  # fmt: skip
                if slot < 0:
                    continue
                factorization[ATOMS * width + k] = get_pointer(tables.atom_indices, slot)[0]
                errors[i] -= error_decrease
                counts[i] = k + 1
                candidates[i] = slot
                if k + 1 == config.n_nonzero or errors[i] <= error_bound:
                    continue
                j = 0
                while j < n_features and not has_gram:
                    tap = get_pointer(tables.slot_atoms, slot * n_features)[j]
                    mask = get_pointer(observed, (first + i) * n_features)
                    masked_atoms[n_active * n_features + j] = tap * mask[j] if norm_stride else tap
                    j += 1
                active[n_active] = i
                n_active += 1
            if not has_gram:
                correlate_batch(
                    n_slots, masked_atoms, n_active, factors, feature_blocks, n_blocks, block_length,
                    tables.block_width, scratch, gram_rows,
                )  # fmt: skip
            a = 0
            while a < n_active:
                i = active[a]
                gram_row = get_pointer(gram_rows, a * n_slots)
                offsets = get_pointer(workspace.identity_offsets, 0)
                if has_gram:
                    gram_row = get_pointer(tables.gram, get_pointer(tables.bases, candidates[i])[0])
                    offsets = get_pointer(tables.offsets, (get_pointer(tables.families, candidates[i])[0], 0))
                factorization = get_pointer(factorizations, i * n_factorization_rows * width)
                norms = get_pointer(states, i * n_state_rows * n_slots)
                candidates[i] = sweep_slots(
                    n_slots, get_pointer(group, i * n_slots), norms, gram_row, offsets, k,
                    get_pointer(factorization, (WEIGHTS + k) * width), get_pointer(norms, n_slots),
                    -factorization[STEPS * width + k],
                    0.0 if config.is_classic else -factorization[INVERSE_NORMS * width + k],
                )  # fmt: skip
                a += 1
            k += 1

        i = 0
        while i < group_size:
            indptr = get_pointer(out.indptr, first + i)
            indptr[1] = indptr[0] + counts[i]
            code_energy = _write_code(
                get_pointer(factorizations, i * n_factorization_rows * width), width, counts[i],
                math.sqrt(group_energies[i]), get_pointer(out.indices, indptr[0]), get_pointer(out.values, indptr[0]),
            )  # fmt: skip
            # Rounding in the Gram rows moves the error by about eps times the code's energy. That matters once nearly
            # dependent atoms have made the amplitudes large, or if the error bound is as small.
            rounding_error = config.eps * code_energy / MAX_ROUNDING_ERROR
            exceeds_error = code_energy > 10 and rounding_error > errors[i]
            is_corrupt = exceeds_error or 0 < config.max_error < rounding_error * group_energies[i]
            is_inaccurate[first + i] = is_corrupt
            has_inaccurate |= is_corrupt
            i += 1
        first += group_size
        group = get_pointer(group, group_size * n_slots)
    return has_inaccurate


@jit_subroutine
def _append_atom(
    k: int, slot: int, correlations: VectorValue, initial_norms: VectorValue, state: VectorValue, n_slots: int,
    factorization: VectorValue, width: int, config: CodingConfig,
) -> tuple[int, float]:  # fmt: skip
    """Record `slot` as the k-th atom, or the next best slot if it is linearly dependent.

    Return the slot and the decrease of the error, or -1 if no atom lowers it.
    """
    disable_loop_transforms()
    while state[slot] < math.inf:
        state[slot] = math.inf
        norm = initial_norms[slot]
        i = 0
        while i < k:
            projection = state[(1 + i) * n_slots + slot]
            weight = projection * factorization[INVERSE_NORMS * width + i]
            factorization[(WEIGHTS + k) * width + i] = -weight
            norm -= weight * projection
            i += 1
        correlation = correlations[slot]
        if norm > config.min_norm:
            factorization[INVERSE_NORMS * width + k] = np.float32(1) / norm
            factorization[STEPS * width + k] = correlation / norm
            return slot if abs(correlation) > config.min_correlation else -1, correlation * correlation / norm
        slot = select_slot(n_slots, correlations, state, config.min_norm, state)
        if abs(correlations[slot]) <= config.min_correlation:
            break
    return -1, 0.0


@jit_subroutine
def _write_code(
    factorization: VectorValue, width: int, count: int, patch_norm: float, indices: VectorValue, values: VectorValue
) -> float:
    """Convert a patch's steps to amplitudes by back-substitution, and store them sorted by atom.

    Return the sum of the squared amplitudes for a patch of unit norm.
    """
    disable_loop_transforms()
    atoms = get_pointer(factorization, ATOMS * width)
    amplitudes = get_pointer(factorization, STEPS * width)
    code_energy = 0.0
    k = count
    while k:
        k -= 1
        amplitude = amplitudes[k]
        weights = get_pointer(factorization, (WEIGHTS + k) * width)
        rank = 0
        i = 0
        while i < count:
            amplitudes[i] += weights[i] * amplitude  # weights are zero from column k on
            rank += atoms[i] < atoms[k]
            i += 1
        indices[rank] = atoms[k]
        values[rank] = amplitude * patch_norm
        code_energy += amplitude * amplitude
    return code_energy
