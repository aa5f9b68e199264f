"""K-SVD: encode every patch, then refit each atom and its amplitudes to the residual of the other atoms.

References
----------
Aharon, Elad and Bruckstein, "K-SVD", 2006.
Rubinstein, Zibulevsky and Elad, "Efficient implementation of the K-SVD algorithm using batch OMP", 2008.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circlet.dictionary.coder import Coder
from circlet.dictionary.energy import compute_energies, to_decibels
from circlet.dictionary.learning import MAX_COHERENCE, LearningState
from circlet.dictionary.model import compute_norms, normalize_atoms
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import (
    aligned_zeros,
    count_lanes,
    fma,
    load,
    pad_to_vector_width,
    reduce_sum,
    round_up_to_lanes,
    splat,
    store,
)
from circlet.utils.types import Array, BoolArray, FloatArray

UPDATES = ("exact", "approximate")
MAX_POWER_ITERATIONS = 1000


def initialize_atoms(noise: FloatArray, patches: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return random patches at unit norm in the shape of `noise`, which fills in if too few patches are nonzero."""
    atoms = normalize_atoms(np.nan_to_num(patches[rng.permutation(len(patches))[: 4 * len(noise)]]))
    atoms = atoms[compute_norms(atoms) > 0].reshape(-1, *noise.shape[1:])
    return np.concatenate([atoms, noise])[: len(noise)]


def iter_ksvd_updates(
    state: LearningState, patches: FloatArray, update: str, max_iter: int, tol: float, n_jobs: int | None
) -> Iterator[LearningState]:
    """Yield the state after each pass over `patches`, in which a missing sample counts as its approximation."""
    n_patches, n_features = patches.shape
    energy = compute_energies(patches).sum()
    scale = 2.0 ** -(math.frexp(energy / n_patches)[1] // 2)  # keeps squares within the range of float32
    residuals = aligned_zeros((n_patches, round_up_to_lanes(n_features, patches.dtype)), patches.dtype)
    max_power_iterations = MAX_POWER_ITERATIONS if update == "exact" else 1
    power_tolerance = float(np.finfo(patches.dtype).eps ** 1.25)
    while state.iteration < max_iter and not state.converged:
        model = state.model
        penalty = model.penalty or 0.0
        coder = Coder(model, patches.dtype)
        codes = coder.encode(patches, n_jobs)
        np.subtract(patches, coder.decode(codes), out=residuals[:, :n_features])
        errors = compute_energies(residuals)
        objective = errors.sum() / 2 + penalty * np.abs(codes.values).sum(dtype=np.float64)
        np.copyto(residuals, 0, where=np.isnan(residuals))
        residuals *= scale

        by_atom = codes.to_csr(model.n_atoms).tocsc()
        previous_atoms = model.generators.reshape(len(model.generators), -1)
        padded_atoms = pad_to_vector_width(previous_atoms, patches.dtype)
        _refit_atoms(
            by_atom.indptr.astype(np.int64), by_atom.indices.astype(np.int64),
            (by_atom.data * scale).astype(patches.dtype), residuals, padded_atoms, np.empty_like(padded_atoms[0]),
            penalty * scale, bool(model.positive), max_power_iterations, power_tolerance,
        )  # fmt: skip
        atoms = normalize_atoms(padded_atoms[:, :n_features])
        converged = bool(compute_norms(atoms - previous_atoms).max() <= tol)
        if state.iteration + 1 < max_iter and not converged:
            _reinitialize_atoms(atoms, np.diff(by_atom.indptr)[: len(atoms)] == 0, patches, errors)
        model = replace(model, generators=atoms.reshape(model.generators.shape))
        state = state.record_iteration(model, to_decibels(energy, errors.sum()), objective / n_patches)
        state = replace(state, converged=converged)
        yield state


def _reinitialize_atoms(atoms: FloatArray, is_unused: BoolArray, patches: FloatArray, errors: FloatArray) -> None:
    """Replace, in place, unused atoms and duplicates of earlier ones by the patches with the largest `errors`."""
    degenerate = np.flatnonzero(is_unused | np.tril(np.abs(atoms @ atoms.T) > MAX_COHERENCE, -1).any(1))
    if len(degenerate):
        worst = np.argsort(-errors, kind="stable")[: len(degenerate)]
        worst = worst[errors[worst] > 0]
        atoms[degenerate[: len(worst)]] = normalize_atoms(np.nan_to_num(patches[worst]))


@jit_kernel_no_alloc
def _refit_atoms(
    indptr: Array, rows: Array, amplitudes: Array, residuals: Array, atoms: Array, sums: Array, penalty: float,
    positive: bool, max_iterations: int, tolerance: float,
) -> None:  # fmt: skip
    """Fit each atom to the `rows` that use it by power iteration, whose first step is the approximate update.

    The codes are in compressed sparse column form. Soft-thresholding the amplitudes makes each step lower the lasso
    objective. `sums` is scratch space for one atom.
    """
    width = atoms.shape[1]
    n_lanes = count_lanes(atoms)
    for k in range(len(atoms)):
        atom = atoms[k]
        for j in range(width):
            sums[j] = 0
        for i in range(indptr[k], indptr[k + 1]):
            for offset in range(0, width, n_lanes):
                target = fma(amplitudes[i], load(atom, offset), load(residuals, (rows[i], offset)))
                store(residuals, (rows[i], offset), target)
                store(sums, offset, fma(amplitudes[i], target, load(sums, offset)))
        for iteration in range(max_iterations):
            squared_norm = 0.0
            for j in range(width):
                squared_norm += np.float64(sums[j]) ** 2
            squared_change = 0.0
            for j in range(width):
                value = sums[j] / np.sqrt(squared_norm) if squared_norm else atom[j]
                squared_change += (value - atom[j]) ** 2
                atom[j] = value
                sums[j] = 0
            is_last = squared_change <= tolerance or iteration + 1 == max_iterations
            for i in range(indptr[k], indptr[k + 1]):
                products = splat(atom, 0)
                for offset in range(0, width, n_lanes):
                    products = fma(load(atom, offset), load(residuals, (rows[i], offset)), products)
                correlation = reduce_sum(products)
                amplitude = math.copysign(
                    max((correlation if positive else abs(correlation)) - penalty, 0), correlation
                )
                for offset in range(0, width, n_lanes):
                    target = load(residuals, (rows[i], offset))
                    if is_last:
                        store(residuals, (rows[i], offset), fma(-amplitude, load(atom, offset), target))
                    else:
                        store(sums, offset, fma(amplitude, target, load(sums, offset)))
            if is_last:
                break
