"""Atoms as windows on the unrolled generators: products with sparse codes that never build the dictionary matrix."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from circlet.dictionary.codes import Codes
from circlet.dictionary.intrinsics import disable_loop_transforms
from circlet.dictionary.model import SparseModel, compute_norms
from circlet.dsp.transforms import view_as_complex, view_as_real
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import LANES, VECTOR_BYTES, fma, get_lane_indices, load, select_greater, splat, store
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array, FloatArray, IntArray, Shape


class WindowIndices(NamedTuple):
    """Indices into the unrolled generators: a flat array, padded by one vector, in which no window wraps around."""

    sources: IntArray  # each unrolled sample's flat index in the generators; one past them for the constant atom
    starts: IntArray  # the start of each atom's window
    taps: IntArray  # each feature's offset from the start
    runs: IntArray  # (feature, tap, length) of each run of consecutive taps that fits a vector


@lru_cache(16)
def _build_window_indices(shape: Shape, period: Shape, patch_shape: Shape, n_lanes: int) -> WindowIndices:
    n_generators, *generator_shape, n_channels = shape
    wrapped = [np.arange(1 - p, m) % n for p, m, n in zip(period, patch_shape, generator_shape, strict=True)]
    selection = np.ix_(np.arange(n_generators), *wrapped, np.arange(n_channels))
    sources = np.arange(math.prod(shape)).reshape(shape)[selection]
    sources = np.concatenate([sources, np.full_like(sources[:1], math.prod(shape))])
    offsets = np.arange(sources.size).reshape(sources.shape)
    starts = np.flip(offsets[..., 0][(slice(None), *map(slice, period))], tuple(range(1, len(period) + 1))).ravel()
    taps = offsets[0][tuple(map(slice, patch_shape))].ravel()
    run_length = int(np.argmax(np.diff(taps, append=-1) != 1)) + 1
    runs = [
        (first + i, taps[first] + i, min(n_lanes, run_length - i))
        for first in range(0, len(taps), run_length)
        for i in range(0, run_length, n_lanes)
    ]
    return WindowIndices(np.pad(sources.ravel(), (0, LANES), mode="edge"), starts, taps, np.array(runs))


class AtomTable:
    """The atoms of `model` in `dtype`, which must be complex if the model is.

    Attributes
    ----------
    scales : ndarray
        For each atom, the factor that gives its window unit norm. The constant atom has an entry even if it is absent.
    """

    def __init__(self, model: SparseModel, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.generator_shape = model.generators.shape
        self.n_atoms = model.n_atoms
        self.n_features = model.n_features
        self._is_complex = self.dtype.kind == "c"
        n_lanes = VECTOR_BYTES // self.dtype.itemsize
        self._windows = _build_window_indices(self.generator_shape, model.period, model.patch_shape, n_lanes)
        self._samples = self._unroll_generators(model.generators, constant=1.0)
        scales = np.append(invert_positive(_compute_window_norms(model)), model.n_features**-0.5)
        self.scales = scales.astype(self._samples.real.dtype)
        # The kernels see a complex sample as two real ones.
        self._n_parts = 2 if self._is_complex else 1
        self._runs = self._windows.runs * self._n_parts

    def get_atoms(self, indices: IntArray | None = None) -> Array:
        """Return the atoms at `indices`, or all, as rows of length n_features. A negative index gives zeros."""
        indices = np.arange(self.n_atoms) if indices is None else indices
        windows = self._samples.take(self._windows.starts[indices, None] + self._windows.taps)
        return windows * np.where(indices < 0, 0, self.scales[indices])[:, None]

    def decode_codes(self, codes: Codes, generators: Array | None = None) -> Array:
        """Return the patches for `codes`, shape (n_rows, n_features).

        With `generators`, apply the linear map from generators to patches, at the present `scales` and without the
        constant atom.
        """
        samples = view_as_real(self._samples if generators is None else self._unroll_generators(generators, 0.0))
        row_length = self.n_features * self._n_parts
        indptr, starts, amplitudes = self._locate_entries(codes)

        def decode_part(real_amplitudes: FloatArray) -> Array:
            out = np.empty(codes.n_rows * row_length + LANES, samples.dtype)
            _sum_windows(indptr, starts, real_amplitudes, samples, self._runs, row_length, out)
            return out[:-LANES].reshape(-1, row_length)

        if not self._is_complex:
            return decode_part(amplitudes)
        real, imaginary = (view_as_complex(decode_part(part.copy())) for part in (amplitudes.real, amplitudes.imag))
        return real + 1j * imaginary

    def apply_adjoint(self, codes: Codes, patches: Array) -> Array:
        """Apply the adjoint of `decode_codes` in its `generators` to `patches`. The result has double precision."""
        padded = np.empty(patches.size + LANES, self.dtype)
        padded[:-LANES] = patches.ravel()
        padded[-LANES:] = 0
        indptr, starts, amplitudes = self._locate_entries(codes)

        def scatter_part(real_amplitudes: FloatArray) -> Array:
            sums = np.zeros_like(self._samples)
            row_length = self.n_features * self._n_parts
            _scatter_add(
                indptr, starts, real_amplitudes, view_as_real(padded), self._runs, row_length, view_as_real(sums)
            )
            return sums

        def fold_samples(sums: FloatArray) -> Array:
            return np.bincount(self._windows.sources, sums)[:-1].reshape(self.generator_shape)

        if not self._is_complex:
            return fold_samples(scatter_part(amplitudes))
        sums = scatter_part(amplitudes.real.copy()) - 1j * scatter_part(amplitudes.imag.copy())
        return fold_samples(sums.real) + 1j * fold_samples(sums.imag)

    def _unroll_generators(self, generators: Array, constant: float) -> Array:
        return np.concatenate([generators.ravel(), [constant]], dtype=self.dtype).take(self._windows.sources)

    def _locate_entries(self, codes: Codes) -> tuple[IntArray, IntArray, Array]:
        amplitudes = np.multiply(codes.values, self.scales.take(codes.indices), dtype=self.dtype)
        return codes.indptr.astype(np.int64), self._windows.starts.take(codes.indices) * self._n_parts, amplitudes


def _compute_window_norms(model: SparseModel) -> FloatArray:
    if model.generators.shape[1:-1] == model.patch_shape:
        return np.repeat(compute_norms(model.generators), model.n_shifts)
    energy = np.square(view_as_real(model.generators), dtype=np.float64).sum(-1)
    for axis, (n, m) in enumerate(zip(model.period, model.patch_shape, strict=True), 1):
        unrolled = energy.take(np.arange(1 - n, m), axis, mode="wrap")
        energy = np.flip(sliding_window_view(unrolled, m, axis).sum(-1), axis)
    return np.sqrt(energy).ravel()


@jit_kernel_no_alloc
def _sum_windows(
    indptr: Array, starts: Array, amplitudes: Array, samples: Array, runs: Array, row_length: int, out: Array
) -> None:
    disable_loop_transforms()
    # The store of a short run overlaps the next run, which is written after it.
    for row in range(len(indptr) - 1):
        for run in range(len(runs)):
            sums = splat(out, 0)
            for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                sums = fma(amplitudes[i], load(samples, starts[i] + runs[run, 1]), sums)
            store(out, row * row_length + runs[run, 0], sums)


@jit_kernel_no_alloc
def _scatter_add(
    indptr: Array, starts: Array, amplitudes: Array, patches: Array, runs: Array, row_length: int, sums: Array
) -> None:
    disable_loop_transforms()
    for row in range(len(indptr) - 1):
        for run in range(len(runs)):
            samples = load(patches, row * row_length + runs[run, 0])
            samples = select_greater(runs[run, 2], get_lane_indices(sums), samples, 0)
            for i in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                offset = starts[i] + runs[run, 1]
                store(sums, offset, fma(amplitudes[i], samples, load(sums, offset)))
