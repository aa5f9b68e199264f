"""The least-squares update of the generators for fixed codes.

With codes X and residuals R = Y - X D, the update δ solves ``H δ = r``: r adds each residual to the windows of its
code, and H does the same to the patches that δ would add. For a circulant dictionary the DFT splits H into one small
matrix per frequency, ``A(ω) = Σ conj(x̂) x̂ᵀ``. With a longer period that is an approximation, and serves as the
preconditioner of conjugate gradients.

References
----------
Rusu, Dumitrescu and Tsaftaris, "Explicit shift-invariant dictionary learning", 2014.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.coder import get_coder
from circlet.dictionary.codes import Codes
from circlet.dictionary.intrinsics import disable_loop_transforms
from circlet.dictionary.model import SparseModel
from circlet.dictionary.operator import compute_spectra, invert_spectra
from circlet.dsp.patches import compute_flat_offsets
from circlet.optim.cg import solve_cg
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.utils.types import Array, FloatArray, IntArray, Shape

if TYPE_CHECKING:
    from scipy.sparse import csr_array

UPDATES = ("joint", "sequential")
MAX_DFT_MATRIX_SIZE = 64  # up to this many shifts, a matrix product is faster than the call of an FFT


class SolverAccuracy(NamedTuple):
    """The regularization of the update, and the stopping criteria of conjugate gradients."""

    ridge: float  # as a fraction of the mean diagonal; A is often singular
    relative_tolerance: float
    max_iterations: int


EXACT = SolverAccuracy(1e-8, 1e-6, 100)
APPROXIMATE = SolverAccuracy(1e-4, 0.1, 3)


class Statistics(NamedTuple):
    """The sufficient statistics of coded patches. Every field adds over patches."""

    gradient: Array  # r, in the shape of the generators
    lags: Array  # (p, p, *period): Σ conj(x_k[s]) x_l[s + lag] over the pairs in a code, each pair in one order only
    usage: FloatArray  # (p,): the number of nonzeros
    energy: float
    error: float
    objective: float  # error / 2, plus the lasso penalty
    code_gram: "csr_array | int"  # XᴴX for a long period, if the codes are not kept; else 0


def compute_statistics(
    patches: Array, codes: Codes, model: SparseModel, table: AtomTable, row_weights: FloatArray | None = None
) -> Statistics:
    """Return the statistics of `patches` and their `codes`, both already multiplied by any `row_weights`.

    `table` holds the atoms of `model` in double precision. A missing sample counts as equal to its approximation.
    """
    residuals = table.decode_codes(codes)
    np.subtract(patches, residuals, out=residuals)
    patches = patches.astype(table.dtype, copy=False)
    energy = float(np.vdot(patches, patches).real)
    if math.isnan(energy):
        energy = np.nansum(np.abs(patches) ** 2)
        np.copyto(residuals, 0, where=np.isnan(residuals))
    n_generators = len(model.generators)
    lags = np.zeros((n_generators, n_generators, model.n_shifts), table.dtype)
    usage = np.zeros(n_generators)
    amplitudes = np.multiply(codes.values, table.scales.take(codes.indices), dtype=table.dtype)
    lag_tables = _build_lag_tables(n_generators, model.period)
    _add_lags(codes.indptr.astype(np.int64), codes.indices, amplitudes, *lag_tables, lags, usage)
    gradient = table.apply_adjoint(codes, residuals)
    error = float(np.vdot(residuals, residuals).real)
    objective = error / 2
    if model.penalty:
        # Lasso codes are shrunk, so least squares would lengthen the atoms. The Lagrange multiplier of an atom's norm
        # constraint is its share of the penalty: it cancels that part of the gradient, and adds to the curvature.
        weighted = codes if row_weights is None else codes.scale_rows(row_weights)
        multipliers = model.penalty * np.bincount(codes.indices, np.abs(weighted.values), model.n_atoms)
        used = np.flatnonzero(multipliers)
        gradient -= table.apply_adjoint(
            Codes.from_indices(used, table.dtype).scale_rows(multipliers[used]), table.get_atoms(used)
        )
        curvatures = (multipliers * table.scales[: model.n_atoms] ** 2)[: n_generators * model.n_shifts]
        lags[..., 0] += np.diag(curvatures.reshape(n_generators, -1).sum(1) / 2)
        objective += multipliers.sum()
    lags = lags.reshape(n_generators, n_generators, *model.period)
    return Statistics(gradient, lags, usage, energy, error, objective, 0)


def compute_batch_statistics(patches: Array, model: SparseModel) -> Statistics:
    """Encode `patches`, shape (n_patches, n_features), and return statistics that add over batches."""
    codes = get_coder(model, patches.dtype).encode(patches)
    table = get_coder(model, np.float64).table
    statistics = compute_statistics(patches, codes, model, table)
    if model.is_circulant:
        return statistics
    matrix = codes.to_csr(model.n_atoms).astype(table.dtype)
    return statistics._replace(code_gram=(matrix.conj().T @ matrix).tocsr())


def solve_update(
    model: SparseModel,
    table: AtomTable,
    statistics: Statistics,
    update: str,
    accuracy: SolverAccuracy,
    *,
    codes: Codes | None = None,
    past_lags: Array | None = None,
) -> Array:
    """Return δ, for all generators jointly or by one Gauss-Seidel sweep over them.

    A long period requires either `codes` or ``statistics.code_gram``. `past_lags` adds the curvature of earlier
    batches, whose gradient counts as zero.
    """
    if not model.is_circulant:
        return _solve_windowed_update(table, statistics, update, accuracy, codes, past_lags)
    lags = statistics.lags if past_lags is None else statistics.lags + past_lags
    matrices = _add_ridge(_compute_spectral_matrices(lags), accuracy.ridge)
    return _apply_per_frequency(
        np.linalg.solve, np.tril(matrices) if update == "sequential" else matrices, statistics.gradient
    )


def _solve_windowed_update(
    table: AtomTable,
    statistics: Statistics,
    update: str,
    accuracy: SolverAccuracy,
    codes: Codes | None,
    past_lags: Array | None,
) -> Array:
    """Solve by conjugate gradients. The codes of earlier batches are gone, so they enter H as a circulant term."""
    gradient = statistics.gradient
    left = Codes.from_indices(np.arange(table.n_atoms), table.dtype) if codes is None else codes
    right = Codes.from_csr(statistics.code_gram) if codes is None else codes
    coverage = table.n_features / gradient[0].size
    past_matrices = None if past_lags is None else coverage * _compute_spectral_matrices(past_lags)
    matrices = coverage * _compute_spectral_matrices(statistics.lags)
    if past_matrices is not None:
        matrices += past_matrices
    ridge = accuracy.ridge * _compute_mean_diagonal(matrices)

    def apply_hessian(direction: Array) -> Array:
        product = table.apply_adjoint(left, table.decode_codes(right, direction)) + ridge * direction
        return product if past_matrices is None else product + _apply_per_frequency(np.matmul, past_matrices, direction)

    delta = np.zeros_like(gradient)
    identity = np.eye(len(gradient))
    for is_free in identity if update == "sequential" else identity.sum(0, keepdims=True):
        block = np.outer(is_free, is_free)
        inverses = np.linalg.inv(_add_ridge(matrices * block, 1e-3)) * block  # zero for the fixed generators
        delta += solve_cg(
            apply_hessian,
            gradient - apply_hessian(delta) if delta.any() else gradient,
            max_iterations=accuracy.max_iterations,
            relative_tolerance=accuracy.relative_tolerance,
            apply_preconditioner=partial(_apply_per_frequency, np.matmul, inverses),
        )
    return delta


def _compute_spectral_matrices(lags: Array) -> Array:
    """Return A(ω), shape (n_frequencies, p, p)."""
    by_lag = lags.reshape(len(lags), len(lags), -1).transpose(2, 0, 1)
    spectra = _get_dft(lags.shape[2:], lags.dtype.kind == "c").apply_forward(by_lag)
    return spectra + spectra.conj().swapaxes(-1, -2)


def _compute_mean_diagonal(matrices: Array) -> float:
    return float(np.diagonal(matrices, 0, -2, -1).real.mean()) or 1.0


def _add_ridge(matrices: Array, ridge: float) -> Array:
    return matrices + ridge * _compute_mean_diagonal(matrices) * np.eye(matrices.shape[-1])


def _apply_per_frequency(function: Callable[[Array, Array], Array], matrices: Array, generators: Array) -> Array:
    """Apply ``function(matrix, spectra)`` at each frequency of an array shaped like the generators."""
    dft = _get_dft(generators.shape[1:-1], generators.dtype.kind == "c")
    spectra = dft.apply_forward(generators.reshape(len(generators), -1, generators.shape[-1]).swapaxes(0, 1))
    return dft.apply_inverse(function(matrices, spectra)).swapaxes(0, 1).reshape(generators.shape)


class _PeriodDFT:
    """The DFT along axis 0 of 3-D arrays, which is a flattened `period`. Of real arrays it keeps half the spectrum."""

    def __init__(self, period: Shape, is_complex: bool) -> None:
        self._period = period
        self._arguments = (period, range(len(period)), is_complex)
        self._frequency_shape = period if is_complex else (*period[:-1], period[-1] // 2 + 1)
        self._matrices = None
        if not is_complex and math.prod(period) <= MAX_DFT_MATRIX_SIZE:
            forward = self.apply_forward(np.eye(math.prod(period))[..., None])[..., 0]
            identity = np.eye(len(forward))[..., None]
            inverse = self.apply_inverse(identity + 0j) - 1j * self.apply_inverse(1j * identity)
            self._matrices = forward, inverse[..., 0]

    def apply_forward(self, array: Array) -> Array:
        if self._matrices is not None:
            return (self._matrices[0] @ array.reshape(len(array), -1)).reshape(-1, *array.shape[1:])
        spectra = compute_spectra(array.reshape(*self._period, *array.shape[1:]), *self._arguments)
        return spectra.reshape(-1, *array.shape[1:])

    def apply_inverse(self, spectra: Array) -> Array:
        if self._matrices is not None:
            return (self._matrices[1] @ spectra.reshape(len(spectra), -1)).real.reshape(-1, *spectra.shape[1:])
        array = invert_spectra(spectra.reshape(*self._frequency_shape, *spectra.shape[1:]), *self._arguments)
        return array.reshape(-1, *spectra.shape[1:])


_get_dft = lru_cache(16)(_PeriodDFT)


@lru_cache(16)
def _build_lag_tables(n_generators: int, period: Shape) -> tuple[IntArray, IntArray, IntArray]:
    """Return each atom's generator, its offset on a grid of twice the period, and the lag of each offset difference."""
    doubled = np.indices([2 * n for n in period])
    offsets = compute_flat_offsets(period, [stride // doubled.itemsize for stride in doubled[0].strides])
    lag_by_difference = np.ravel_multi_index(tuple((doubled.T + 1).T), period, mode="wrap").ravel()
    return np.repeat(np.arange(n_generators), math.prod(period)), np.tile(offsets, n_generators), lag_by_difference


@jit_kernel_no_alloc
def _add_lags(
    indptr: Array, indices: Array, amplitudes: Array, generator_indices: Array, offsets: Array,
    lag_by_difference: Array, lags: Array, usage: Array,
) -> None:  # fmt: skip
    disable_loop_transforms()
    for row in range(len(indptr) - 1):
        start = np.uint64(indptr[row])
        for i in range(start, np.uint64(indptr[row + 1])):
            first = np.uint64(indices[i])
            if first == len(offsets):  # the constant atom, which sorts last
                break
            generator = np.uint64(generator_indices[first])
            origin = offsets[-1] - offsets[first]
            conjugate = amplitudes[i].conjugate()
            usage[generator] += 1
            lags[generator, generator, 0] += conjugate * amplitudes[i] / 2
            for j in range(start, i):
                second = np.uint64(indices[j])
                lag = np.uint64(lag_by_difference[np.uint64(origin + offsets[second])])
                lags[generator, np.uint64(generator_indices[second]), lag] += conjugate * amplitudes[j]
