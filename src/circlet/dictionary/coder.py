"""Sparse coding of patches: choose the algorithm, prepare its tables, and run it on batches of rows in threads."""

import math
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from circlet.dictionary.active_set import ActiveSetWorkspace, run_active_set
from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.codes import Codes
from circlet.dictionary.complex_coding import encode_complex_lasso, encode_complex_omp
from circlet.dictionary.correlation import BATCH_SIZE, Correlator, GramTables
from circlet.dictionary.energy import compute_energies, normalize_rows
from circlet.dictionary.model import SparseModel
from circlet.dictionary.omp import CodingConfig, get_omp_workspace, run_omp
from circlet.tiling.plan import round_up
from circlet.utils.numeric import invert_positive
from circlet.utils.parallel import resolve_thread_count, thread_map
from circlet.utils.types import Array, DType, FloatArray
from circlet.utils.validation import check_finite

# OMP skips an atom whose fraction of energy on the observed samples is below this times their fraction of the patch.
MIN_OBSERVED_ENERGY = 0.01
CACHED_VALUES = 2**18  # correlations that are computed ahead of the kernel should stay in cache
TASK_VALUES = 2**19, 2**22  # the minimum and maximum of rows times atoms in one thread's task


class Coder:
    """Encodes and decodes patches of one dtype with one model. Threads may share it.

    Parameters
    ----------
    model : SparseModel
    dtype : dtype
        Of patches and codes: float32, float64, complex64 or complex128. It is made complex if the model is.
    masked_ridge : float
        OMP codes real patches with missing samples for the error plus this times the squared amplitudes.
    """

    def __init__(self, model: SparseModel, dtype: DTypeLike, *, masked_ridge: float = 0.0) -> None:
        self.model = model
        self.masked_ridge = masked_ridge
        self.dtype = np.result_type(dtype, np.complex64) if model.is_complex else np.dtype(dtype)
        self.table = AtomTable(model, self.dtype)
        self._is_complex = self.dtype.kind == "c"
        if self._is_complex and model.positive:
            raise ValueError("positive=True requires real data, but the patches are complex")
        self._n_encoded = 0
        eps = float(np.finfo(self.table.scales.dtype).eps)
        max_error = -math.inf if model.max_error is None else float(model.max_error)
        self._config = CodingConfig(
            int(model.n_nonzero), max_error, model.selection == "classic", eps**0.65, 16 * eps, eps
        )

    def encode(
        self, patches: Array, n_jobs: int | None = 1, *, n_nonzero: int | None = None, max_error: float | None = None
    ) -> Codes:
        """Return the codes of `patches`, shape (n_patches, n_features), in which NaN marks a missing sample.

        `n_nonzero` and `max_error` override the model's.
        """
        config = self._config
        if n_nonzero is not None:
            config = config._replace(n_nonzero=int(n_nonzero))
        if max_error is not None:
            config = config._replace(max_error=float(max_error))
        task_size = 1 if len(patches) == 1 else self._choose_task_size(len(patches), resolve_thread_count(n_jobs))
        if len(patches) <= task_size:
            return self._encode_rows(patches, config)
        tasks = (patches[start : start + task_size] for start in range(0, len(patches), task_size))
        return Codes.concatenate(thread_map(lambda rows: self._encode_rows(rows, config), tasks, n_jobs), len(patches))

    def decode(self, codes: Codes) -> Array:
        """Return the patches for `codes`, shape (n_patches, n_features)."""
        return self.table.decode_codes(codes)

    def approximate(self, patches: Array, *, n_nonzero: int | None = None, max_error: float | None = None) -> Array:
        """Return the sparse approximation of each row, including its missing samples."""
        return self.decode(self.encode(patches, n_nonzero=n_nonzero, max_error=max_error))

    def compute_errors(self, patches: Array) -> FloatArray:
        """Return each row's sum of squared approximation errors on its observed samples."""
        return compute_energies(patches - self.approximate(patches))

    def compute_coherence(self) -> FloatArray:
        """Return the largest absolute correlation of each generator's first atom with any atom of each generator."""
        n_generators = len(self.model.generators)
        n_shifted = n_generators * self.model.n_shifts
        if self._is_complex:
            correlations = self._atoms[: n_shifted : self.model.n_shifts].conj() @ self._atoms[:n_shifted].T
        else:
            slots = self._correlator.layout.slots[:n_shifted]
            correlations = self._correlator.cross_correlations[:n_generators].take(slots, 1)
        return np.abs(correlations).reshape(n_generators, n_generators, -1).max(2)

    @cached_property
    def _correlator(self) -> Correlator:
        return Correlator(self.model, self.table)

    @cached_property
    def _atoms(self) -> Array:
        return self.table.get_atoms()

    @cached_property
    def _lipschitz_constant(self) -> float:
        return float(np.linalg.norm(self._atoms, 2)) ** 2

    @cached_property
    def _double_coder(self) -> "Coder":
        return Coder(self.model, np.float64, masked_ridge=self.masked_ridge)

    def _choose_task_size(self, n_patches: int, n_threads: int) -> int:
        """Return a number of rows that takes a few milliseconds, or fewer so that each thread gets equally many."""
        model = self.model
        if self._is_complex or model.penalty or model.positive or self._correlator.uses_fft:
            return self._count_cached_rows()
        max_size = min(TASK_VALUES[1] // model.n_atoms, 2**20 // model.n_nonzero) + 1
        min_size = min(TASK_VALUES[0] // model.n_atoms, max_size)
        n_tasks = n_threads * math.ceil(n_patches / (n_threads * max_size))
        return round_up(max(min_size, math.ceil(n_patches / max(n_tasks, 1)), 1), BATCH_SIZE)

    def _count_cached_rows(self) -> int:
        row_size = max(self.model.n_atoms, self.model.n_nonzero * self.model.n_features * self._is_complex // 8)
        return max(8, CACHED_VALUES // row_size)

    def _encode_rows(self, patches: Array, config: CodingConfig) -> Codes:
        # Numba would compile again for a read-only or strided array.
        patches = patches.astype(self.dtype, "C", copy=not patches.flags.carray)
        if self._is_complex:
            return self._encode_complex(patches, config)
        normalized = np.empty_like(patches)
        energies = np.empty(len(patches))
        if not normalize_rows(patches, normalized, energies):
            return self._encode_real(patches, normalized, energies, self._correlator.empty, config)
        check_finite(patches, "X", allow_nan=True)
        is_missing = np.isnan(patches)
        is_masked = np.asarray(is_missing.any(1))
        masked_rows = np.flatnonzero(is_masked)
        batch_size = self._count_cached_rows()
        batches = (masked_rows[start : start + batch_size] for start in range(0, len(masked_rows), batch_size))
        parts = (
            self._encode_real(
                patches[rows], normalized[rows], energies[rows], (~is_missing[rows]).astype(self.dtype), config
            )
            for rows in batches
        )
        codes = Codes.concatenate(parts, len(masked_rows))
        return (
            codes
            if is_masked.all()
            else self._encode_rows(patches[~is_masked], config).interleave_rows(codes, is_masked)
        )

    def _encode_real(
        self,
        patches: FloatArray,
        normalized: FloatArray,
        energies: FloatArray,
        observed: FloatArray,
        config: CodingConfig,
    ) -> Codes:
        """Encode rows that are all masked by `observed`, or all complete if it is empty."""
        correlator = self._correlator
        self._n_encoded += len(patches)
        has_gram = not len(observed) and correlator.should_cache_gram(self._n_encoded * min(config.n_nonzero - 1, 8))
        tables = correlator.lookup_tables if has_gram else correlator.product_tables
        norms = correlator.unit_norms
        if len(observed) and self.model.penalty is None:
            norms = _exclude_unobserved_atoms(correlator.compute_observed_norms(observed), observed)
            if self.masked_ridge:  # a ridge only adds to the diagonal of the Gram matrix
                np.add(norms, self.masked_ridge, out=norms, where=norms > 0)
        if self.model.penalty or self.model.positive:
            return self._run_active_set(normalized, energies, observed, norms, tables, config)

        workspace = get_omp_workspace(correlator, 1 if len(patches) == 1 else BATCH_SIZE, config.n_nonzero, has_gram)
        precomputed = correlator.correlate(normalized) if correlator.uses_fft else correlator.empty
        codes = Codes.allocate(len(patches), config.n_nonzero, self.dtype)
        is_inaccurate = np.empty(len(patches), bool)
        has_inaccurate = run_omp(
            normalized, energies, observed, norms, precomputed, tables, config, workspace, codes, is_inaccurate
        )
        if not has_inaccurate or self.dtype == np.float64:
            return codes.trim_capacity()
        accurate = self._double_coder.encode(
            patches[is_inaccurate], n_nonzero=config.n_nonzero, max_error=config.max_error
        )
        accurate = accurate._replace(values=accurate.values.astype(self.dtype))
        return codes.take_rows(np.flatnonzero(~is_inaccurate)).interleave_rows(accurate, is_inaccurate)

    def _run_active_set(
        self, normalized: FloatArray, energies: FloatArray, observed: FloatArray, norms: FloatArray, tables: GramTables,
        config: CodingConfig,
    ) -> Codes:  # fmt: skip
        correlator = self._correlator
        penalty = float(self.model.penalty or 0)
        # A lasso support of full rank takes one more atom during a swap.
        capacity = config.n_nonzero + (penalty > 0 and config.n_nonzero == self.model.n_features)
        score_weights = np.broadcast_to(np.sqrt(invert_positive(norms)), (max(len(observed), 1), correlator.n_slots))
        codes = Codes.allocate(len(normalized), capacity, self.dtype)
        run_active_set(
            correlator.correlate(normalized), energies, observed, score_weights.copy(), tables, config, penalty,
            bool(self.model.positive), ActiveSetWorkspace.allocate(correlator, capacity), codes,
        )  # fmt: skip
        return codes.trim_capacity()

    def _encode_complex(self, patches: Array, config: CodingConfig) -> Codes:
        is_missing = np.isnan(patches)
        observed = (~is_missing if is_missing.any() else ~is_missing[:1]).astype(patches.real.dtype)
        patches = np.where(is_missing, 0, patches)
        patch_norms = np.sqrt(compute_energies(patches))
        scales = invert_positive(patch_norms)
        normalized = (patches * scales[:, None]).astype(self.dtype)
        if self.model.penalty:
            penalties = np.where(scales > 0, np.minimum(self.model.penalty * scales, 2), 2)
            codes = encode_complex_lasso(self._atoms, normalized, observed, penalties, self._lipschitz_constant)
        else:
            norms = _exclude_unobserved_atoms(observed @ np.square(np.abs(self._atoms.T)), observed)
            max_errors = config.max_error * np.where(scales > 0, scales**2, 1)
            codes = encode_complex_omp(self._atoms, normalized, observed, norms, max_errors, config)
        return Codes.from_dense((codes * patch_norms[:, None]).astype(self.dtype))


def _exclude_unobserved_atoms(norms: FloatArray, observed: FloatArray) -> FloatArray:
    """Zero, in place, the squared norms of atoms that nearly vanish on a row's observed samples."""
    norms *= norms > MIN_OBSERVED_ENERGY * observed.mean(1, keepdims=True)
    return norms


_coders: WeakKeyDictionary[SparseModel, dict[DType, Coder]] = WeakKeyDictionary()


def get_coder(model: SparseModel, dtype: DTypeLike) -> Coder:
    """Return the `Coder` of `model` for patches of `dtype`. It is cached for the lifetime of `model`."""
    coder_by_dtype = _coders.setdefault(model, {})
    dtype = np.dtype(dtype)
    if dtype not in coder_by_dtype:
        coder_by_dtype[dtype] = Coder(replace(model), dtype)  # a copy, or the value would keep its weak key alive
    return coder_by_dtype[dtype]
