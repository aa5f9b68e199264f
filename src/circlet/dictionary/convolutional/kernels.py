"""Kernels of the convolutional lasso. Signals are flat arrays in the layout of a `SignalStack`.

A *packed* atom is a row of whole vectors, zero-padded; vector v lies ``offsets[v]`` after the start of its window.
"""

import numpy as np

from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.matmul import matmul_add
from circlet.simd.vector import (
    absolute,
    count_lanes,
    fma,
    get_pointer,
    load,
    maximum,
    reduce_sum,
    select_greater,
    splat,
    store,
)
from circlet.utils.types import Array

N_STREAMS = 8  # consecutive updates come from distant parts of the signal, so that the processor can overlap them


@jit_kernel_no_alloc
def find_best_atoms(
    hankel: Array, atom_rows: Array, row_offsets: Array, positive: bool, scratch: Array, scores: Array, best: Array
) -> None:
    """Store in `scores` the largest correlation of an atom with the residual at each position, and the atom in `best`.

    ``hankel[j, i]`` is residual sample ``i + j``. `atom_rows` has shape (n_rows, n_atoms, row_length), and row r of a
    window starts at ``row_offsets[r]``. `scratch` is zeros of shape (n_atoms, width); `width` divides ``len(scores)``.
    """
    n_atoms, width = scratch.shape
    for start in range(0, len(scores), width):
        for row in range(len(row_offsets)):
            matmul_add(atom_rows[row], hankel[:, start + row_offsets[row] :], scratch)
        for column in range(0, width, count_lanes(scores)):
            best_score = splat(scores, 0)
            best_atom = splat(scores, 0)
            for atom in range(n_atoms):
                correlation = load(scratch, (atom, column))
                store(scratch, (atom, column), splat(scores, 0))
                score = correlation if positive else absolute(correlation)
                best_atom = select_greater(score, best_score, atom, best_atom)
                best_score = maximum(score, best_score)
            store(scores, start + column, best_score)
            store(best, start + column, best_atom)


@jit_kernel_no_alloc
def run_coordinate_descent(
    residual: Array, observed: Array, packed_atoms: Array, offsets: Array, positions: Array, atom_indices: Array,
    values: Array, penalties: Array, positive: bool, relaxation: float, max_epochs: int, min_decrease: float,
) -> None:  # fmt: skip
    """Update `values` and `residual` in place by cyclic, over-relaxed coordinate descent.

    `observed` is 1 at observed samples and 0 at the others, where `residual` stays 0. The loop ends after `max_epochs`,
    or after an epoch that lowers the objective by at most about `min_decrease`.
    """
    n_lanes = count_lanes(residual)
    stream_length = (len(values) + N_STREAMS - 1) // N_STREAMS
    for _ in range(max_epochs):
        decrease = 0.0
        for turn in range(N_STREAMS * stream_length):
            i = turn % N_STREAMS * stream_length + turn // N_STREAMS
            if i >= len(values):
                continue
            atom = get_pointer(packed_atoms, (atom_indices[i], 0))
            window = get_pointer(residual, positions[i])
            mask = get_pointer(observed, positions[i])
            products = splat(residual, 0)
            squares = splat(residual, 0)
            for v in range(len(offsets)):
                taps = load(atom, v * n_lanes) * load(mask, offsets[v])
                products = fma(taps, load(window, offsets[v]), products)
                squares = fma(taps, taps, squares)
            curvature = reduce_sum(squares)
            previous = values[i]
            target = reduce_sum(products) + curvature * previous
            magnitude = (target if positive else abs(target)) - penalties[i]
            value = 0.0
            if magnitude > 0 and curvature > 0:
                value = np.copysign(magnitude / curvature, target)
                relaxed = previous + relaxation * (value - previous)
                if value * previous > 0:  # the objective is quadratic between the two, and up to zero
                    value = relaxed if relaxed * value > 0 else 0.0
            values[i] = value
            step = previous - values[i]
            if step != 0:
                decrease += curvature * step * step / 2
                for v in range(len(offsets)):
                    taps = load(atom, v * n_lanes) * load(mask, offsets[v])
                    store(window, offsets[v], fma(step, taps, load(window, offsets[v])))
        if decrease <= min_decrease:
            return


@jit_kernel_no_alloc
def add_windows(
    target: Array, target_starts: Array, target_offsets: Array, source: Array, source_starts: Array,
    source_offsets: Array, amplitudes: Array,
) -> None:  # fmt: skip
    """Add ``amplitudes[i]`` times the i-th window of `source` to the i-th window of `target`.

    With packed atoms as the source this convolves them with a sparse code; with them as the target it is the adjoint.
    """
    for i in range(len(amplitudes)):
        amplitude = amplitudes[i]
        if amplitude != 0:
            target_window = get_pointer(target, target_starts[i])
            source_window = get_pointer(source, source_starts[i])
            for v in range(len(target_offsets)):
                total = fma(amplitude, load(source_window, source_offsets[v]), load(target_window, target_offsets[v]))
                store(target_window, target_offsets[v], total)
