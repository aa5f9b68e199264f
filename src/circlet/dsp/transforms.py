"""Real orthonormal transforms of flattened patches.

Every transform is orthonormal, so white noise of variance ``sigma**2`` has that variance in every coefficient. The
coefficients lie on a grid of the patch's shape, with frequency zero first:

- ``"periodic"``: the Hartley transform, ``Re(DFT) - Im(DFT)``. A real circulant covariance has equal variances at a
  frequency and at its negative, so it is diagonal in this basis too, with the DFT's variances.
- ``"reflect"``: the DCT-II, which diagonalizes symmetric convolution.

A complex patch is a real row of interleaved real and imaginary parts, and its coefficients are its DFT or DCT-II,
interleaved likewise.

A *bin* is a set of coefficients that share a variance: a conjugate pair of frequencies, the real and imaginary parts of
one frequency of a complex patch, or a single coefficient.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import scipy.fft

from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.matmul import matmul
from circlet.simd.vector import (
    aligned_zeros,
    count_lanes,
    get_pointer,
    load,
    pad_to_vector_width,
    round_up_to_lanes,
    store,
)
from circlet.utils.validation import Array, check_choice

BOUNDARIES = ("periodic", "reflect")
MAX_DENSE_SIZE = 100  # up to this many samples, one dense matrix product is fastest
MAX_DENSE_1D_SIZE = 144  # the same where the alternative is an FFT
MAX_SEPARABLE_COST = 130  # multiply-adds per sample; above it an FFT is faster than products along the axes


class _KroneckerFactors(NamedTuple):
    """A transform as ``left @ (patch @ right).reshape(-1, width)``, for a patch reshaped to (n_lines, line_length)."""

    left: Array  # (n_lines, n_terms * n_lines)
    right: Array  # (line_length, n_terms * width), where width is line_length padded to a multiple of the vector width


@dataclass(frozen=True)
class Transform:
    """The real orthonormal transform of flattened patches. `get_transform` shares instances, and so their tables.

    Attributes
    ----------
    patch_shape : tuple of int
    boundary : {"periodic", "reflect"}
    is_complex : bool
        Whether rows hold interleaved real and imaginary parts.
    """

    patch_shape: tuple[int, ...]
    boundary: str = "periodic"
    is_complex: bool = False

    def __post_init__(self) -> None:
        check_choice(self.boundary, "boundary", BOUNDARIES)

    def __reduce__(self) -> tuple[object, ...]:
        return get_transform, (self.patch_shape, self.boundary, self.is_complex)  # without the cached tables

    @property
    def n_parts(self) -> int:
        """Real numbers per sample: 1, or 2 for complex patches."""
        return 2 if self.is_complex else 1

    @cached_property
    def size(self) -> int:
        """Real numbers per row, and coefficients per row."""
        return self.n_parts * math.prod(self.patch_shape)

    @property
    def n_bins(self) -> int:
        """Number of bins."""
        return len(self.bin_members)

    @cached_property
    def matrix(self) -> Array:
        """The transform as a float64 matrix of shape (size, size), with one basis patch per row."""
        return np.ascontiguousarray(self._apply_fft(np.eye(self.size), inverse=True))

    def apply_forward(self, rows: Array) -> Array:
        """Return the coefficients of float32 or float64 `rows`. Both have shape (n_rows, size)."""
        return self._apply(rows, inverse=False)

    def apply_inverse(self, coefficients: Array) -> Array:
        """Return the rows that have these `coefficients`. Both have shape (n_rows, size)."""
        return self._apply(coefficients, inverse=True)

    @cached_property
    def bin_members(self) -> Array:
        """The two coefficients of each bin, equal in a bin of one, shape (n_bins, 2), sorted by the first.

        For real periodic 1-D patches the bins are those of ``rfft``.
        """
        first_members = np.flatnonzero(np.arange(self.size) <= self._partner_indices)
        return np.stack([first_members, self._partner_indices[first_members]], axis=1).astype(np.uint32)

    @cached_property
    def bin_indices(self) -> Array:
        """The bin of each coefficient, shape (size,): ``values[..., bin_indices]`` expands values of bins."""
        return np.searchsorted(self.bin_members[:, 0], np.minimum(np.arange(self.size), self._partner_indices))

    @cached_property
    def multiplicity(self) -> Array:
        """The number of coefficients in each bin, as floats of shape (n_bins,)."""
        return np.bincount(self.bin_indices).astype(np.float64)

    def average_bins(self, values: Array) -> Array:
        """Average `values` over each bin, from (..., size) to (..., n_bins). Averaged squares are the periodogram."""
        return (values[..., self.bin_members[:, 0]] + values[..., self.bin_members[:, 1]]) / 2

    @cached_property
    def _partner_indices(self) -> Array:
        """For each coefficient, the other one in its bin, or itself."""
        if self.is_complex:
            return np.arange(self.size) ^ 1
        if self.boundary == "reflect":
            return np.arange(self.size)
        return np.ravel_multi_index(tuple(-np.indices(self.patch_shape)), self.patch_shape, mode="wrap").ravel()

    @cached_property
    def _tables(self) -> dict[tuple[str, bool], Array | _KroneckerFactors | None]:
        return {}

    def _apply(self, rows: Array, *, inverse: bool) -> Array:
        key = rows.dtype.char, inverse
        if key not in self._tables:
            self._tables[key] = self._build_table(rows.dtype, inverse)
        table = self._tables[key]
        if table is None:
            return self._apply_fft(rows, inverse=inverse)
        if not isinstance(table, _KroneckerFactors):
            return rows @ table
        n_lines, n_stacked_lines = table.left.shape
        patches = np.require(rows, requirements=["C", "W"]).reshape(len(rows), n_lines, len(table.right))
        partial = aligned_zeros((n_lines, table.right.shape[1]), rows.dtype)
        stacked = partial.reshape(n_stacked_lines, -1)
        out = np.empty(rows.size + stacked.shape[1], rows.dtype)  # the last vector of a line may extend past its end
        result = aligned_zeros((n_lines, stacked.shape[1]), rows.dtype)
        _apply_kronecker(patches, table.left, table.right, partial, stacked, result, out)
        return out[: rows.size].reshape(rows.shape)

    def _build_table(self, dtype: np.dtype[np.floating], inverse: bool) -> Array | _KroneckerFactors | None:
        """Return the right-hand matrix or the factors that apply the transform fastest, or None for the FFT."""
        if self.size > MAX_DENSE_SIZE and not self.is_complex:
            splits = range(1, len(self.patch_shape))
            cost, split = min(((self._estimate_separable_cost(i, dtype), i) for i in splits), default=(math.inf, 0))
            if cost <= min(MAX_SEPARABLE_COST, self.size / 2):
                return self._build_kronecker_factors(split, dtype, inverse)
        if self.size > MAX_DENSE_1D_SIZE:
            return None
        return self.matrix.astype(dtype) if inverse else self.matrix.astype(dtype).T

    def _estimate_separable_cost(self, split: int, dtype: np.dtype[np.floating]) -> float:
        """Return the multiply-adds per sample if the axes from `split` on form a line."""
        line_length = math.prod(self.patch_shape[split:])
        n_terms = 2 if self.boundary == "periodic" else 1
        width = round_up_to_lanes(line_length, dtype)
        return n_terms * width * (line_length + self.size / line_length) / line_length

    def _build_kronecker_factors(self, split: int, dtype: np.dtype[np.floating], inverse: bool) -> _KroneckerFactors:
        outer = Transform(self.patch_shape[:split], self.boundary)
        inner = Transform(self.patch_shape[split:], self.boundary)
        if self.boundary == "reflect":
            terms = [(outer.matrix.T, inner.matrix) if inverse else (outer.matrix, inner.matrix.T)]
        else:  # cas(a + b) = cos(a) cas(b) + sin(a) cas(-b); the Hartley transform is its own inverse
            cosines = (outer.matrix + outer.matrix[outer._partner_indices]) / 2
            terms = [(cosines, inner.matrix), (outer.matrix - cosines, inner.matrix[inner._partner_indices])]
        left = np.stack([term[0] for term in terms], axis=-1).reshape(outer.size, -1)
        right = np.hstack([pad_to_vector_width(term[1], dtype) for term in terms])
        return _KroneckerFactors(left.astype(dtype, order="C"), pad_to_vector_width(right, dtype))

    def _apply_fft(self, rows: Array, *, inverse: bool) -> Array:
        patches = view_as_complex(rows) if self.is_complex else rows
        patches = patches.reshape(len(rows), *self.patch_shape)
        axes = tuple(range(1, patches.ndim))
        if self.boundary == "reflect" or self.is_complex:
            functions = (scipy.fft.dctn, scipy.fft.idctn)
            if self.boundary == "periodic":
                functions = (scipy.fft.fftn, scipy.fft.ifftn)
            return view_as_real(functions[inverse](patches, axes=axes, norm="ortho")).reshape(rows.shape)
        if self.size <= MAX_DENSE_1D_SIZE:  # runs once, to build `matrix`, which does not justify compiling a kernel
            spectra = scipy.fft.fftn(patches, axes=axes, norm="ortho")
            return (spectra.real - spectra.imag).reshape(rows.shape)
        line_length = self.patch_shape[-1]
        mirrored_lines = self._partner_indices[::line_length] // line_length
        half_spectra = scipy.fft.rfftn(patches, axes=axes, norm="ortho")
        half_spectra = half_spectra.reshape(len(rows), len(mirrored_lines), half_spectra.shape[-1])
        out = np.empty((len(rows), len(mirrored_lines), line_length), rows.dtype)
        _expand_to_hartley(view_as_real(half_spectra), mirrored_lines, out)
        return out.reshape(rows.shape)


@jit_kernel_no_alloc
def _apply_kronecker(
    patches: Array, left: Array, right: Array, partial: Array, stacked: Array, result: Array, out: Array
) -> None:
    """Transform each patch into the flat `out`. `partial` and `stacked` are two views of one scratch buffer."""
    n_patches, n_lines, line_length = patches.shape
    for i in range(n_patches):
        matmul(patches[i], right, partial)
        matmul(left, stacked, result)
        for line in range(n_lines):
            for column in range(0, line_length, count_lanes(out)):
                store(out, (i * n_lines + line) * line_length + column, load(result, (line, column)))


@jit_kernel_no_alloc
def _expand_to_hartley(half_spectra: Array, mirrored_lines: Array, out: Array) -> None:
    """Compute Hartley coefficients from interleaved ``rfftn`` output, whose missing half is the mirrored conjugate."""
    n_patches, n_lines, line_length = out.shape
    n_stored = half_spectra.shape[2] // 2
    for i in range(n_patches):
        for line in range(n_lines):
            source = get_pointer(half_spectra, (i, line, 0))
            mirrored = get_pointer(half_spectra, (i, mirrored_lines[line], 0))
            target = get_pointer(out, (i, line, 0))
            for k in range(n_stored):
                target[k] = source[2 * k] - source[2 * k + 1]
            for k in range(1, line_length - n_stored + 1):
                target[line_length - k] = mirrored[2 * k] + mirrored[2 * k + 1]


@lru_cache(maxsize=32)
def get_transform(patch_shape: tuple[int, ...], boundary: str = "periodic", is_complex: bool = False) -> Transform:
    """Return the shared `Transform` with these attributes."""
    return Transform(patch_shape, boundary, is_complex)


def view_as_real(array: Array) -> Array:
    """Return a complex `array` with interleaved real and imaginary parts along its last axis; a real one unchanged."""
    return np.ascontiguousarray(array).view(array.real.dtype) if array.dtype.kind == "c" else array


def view_as_complex(array: Array) -> Array:
    """Return the complex array whose real and imaginary parts are interleaved along the last axis of `array`."""
    return np.ascontiguousarray(array).view(np.result_type(array.dtype, np.complex64))


def make_sine_window(length: int) -> Array:
    """Return the analysis window of audio mixtures. Its mean square is 1, so it preserves the noise variance."""
    return math.sqrt(2) * np.sin(np.pi * (np.arange(length) + 0.5) / length)
