"""Inner products of real rows with all atoms, in the slot order of `circlet.dictionary.gram_layout`.

Let y_g and d_g be the feature blocks of a row and of an atom in slot block 0. The same atom in slot block b has the
feature blocks d_(g xor b), so the correlations are a dyadic convolution, which the Walsh-Hadamard transform H turns
into one product per block:

    Σ_g y_g · d_(g xor b) = H((H y) · (H d))_b / n_blocks

That takes 1 / n_blocks of the multiplications of a plain matrix product.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.gram_layout import get_gram_layout
from circlet.dictionary.intrinsics import correlate_batch
from circlet.dictionary.model import SparseModel
from circlet.dictionary.operator import FourierProducts
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import aligned_zeros, get_pointer, round_up_to_lanes
from circlet.utils.types import Array, FloatArray, IntArray

BATCH_SIZE = 24  # rows per matrix product
MIN_FFT_SIZE = 400  # from this patch size on, an FFT is faster than a matrix product
MAX_GRAM_BYTES = 2**27
MAX_MATRIX_BYTES = 2**30
HADAMARD = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]], np.float32)


class GramTables(NamedTuple):
    """What the kernels read of a dictionary. An array that a call does not need is empty."""

    factors: FloatArray  # the right operand of `correlate_rows`
    feature_blocks: IntArray
    block_width: int
    slot_atoms: FloatArray  # (n_slots, n_features), if Gram rows are computed
    gram: FloatArray  # flat, if Gram rows are looked up
    atom_indices: IntArray
    bases: IntArray
    families: IntArray
    offsets: IntArray


class Correlator:
    """The products of one real `model` in the dtype of `table`. Each table is built on first use."""

    def __init__(self, model: SparseModel, table: AtomTable) -> None:
        self.model = model
        self.table = table
        self.dtype = table.dtype
        self.layout = get_gram_layout(model, table.dtype)
        self.n_slots = len(self.layout.atom_indices)
        self.uses_fft = math.prod(model.patch_shape) >= MIN_FFT_SIZE and model.n_shifts > 1
        self.empty = np.empty((0, 0), self.dtype)

    def correlate(self, rows: FloatArray) -> FloatArray:
        """Return the inner products of C-contiguous `rows` with the atoms, shape (n_rows, n_slots)."""
        if self.uses_fft:
            return self._fourier_products.correlate(rows).take(self.layout.atom_indices, 1)
        return self._multiply(rows, self._factors)

    def compute_observed_norms(self, observed: FloatArray) -> FloatArray:
        """Return each atom's squared norm on the samples where a row of `observed` is 1, shape (n_rows, n_slots)."""
        return self._multiply(observed, self._squared_factors)

    def allocate_scratch(self, n_rows: int) -> FloatArray:
        """Allocate the `scratch` argument of `correlate_rows` for `n_rows` rows per product."""
        n_blocks, block_length = self.layout.feature_blocks.shape
        return aligned_zeros((n_rows, n_blocks * round_up_to_lanes(block_length, self.dtype)), self.dtype)

    def should_cache_gram(self, n_requests: int) -> bool:
        """Return whether a table is faster than computing `n_requests` Gram rows one by one."""
        fits_memory = self.n_slots**2 * self.dtype.itemsize <= MAX_GRAM_BYTES
        return self.model.is_circulant or (fits_memory and n_requests > self.n_slots)

    @cached_property
    def lookup_tables(self) -> GramTables:
        """The tables for looking up Gram rows."""
        if self.model.is_circulant:
            gram = self.cross_correlations.take(self.layout.sources)
        else:
            gram = self._multiply(self.product_tables.slot_atoms, self._factors).ravel()
        return self._build_tables(self.empty if self.uses_fft else self._factors, self.empty, gram)

    @cached_property
    def product_tables(self) -> GramTables:
        """The tables for computing Gram rows."""
        return self._build_tables(self._factors, self.table.get_atoms(self.layout.atom_indices), self.empty.ravel())

    @cached_property
    def unit_norms(self) -> FloatArray:
        """The squared norms of the slots, shape (1, n_slots): 1 for an atom, and 0 for padding or a zero window."""
        indices = self.layout.atom_indices
        return ((indices >= 0) & (self.table.scales[indices] > 0)).astype(self.dtype).reshape(1, -1)

    @cached_property
    def cross_correlations(self) -> FloatArray:
        """The inner products of each generator's first atom, and of the constant atom, with all slots."""
        return self.correlate(self.table.get_atoms(np.arange(0, self.model.n_atoms, self.model.n_shifts)))

    @cached_property
    def _fourier_products(self) -> FourierProducts:
        return FourierProducts(self.model, self.table)

    @cached_property
    def _factors(self) -> FloatArray:
        return self._build_factors(exponent=1)

    @cached_property
    def _squared_factors(self) -> FloatArray:
        return self._build_factors(exponent=2)

    def _build_factors(self, exponent: int) -> FloatArray:
        """Return ``H d / n_blocks`` for the atoms raised to `exponent`, then a feature block of the constant atom."""
        if self.model.n_features * self.n_slots * self.dtype.itemsize > MAX_MATRIX_BYTES:
            raise ValueError(
                f"missing samples or a long period require the dictionary as a matrix, and {self.model.n_atoms} atoms "
                f"of {self.model.n_features} samples exceed {MAX_MATRIX_BYTES >> 30} GiB; reduce patch_shape or "
                "n_generators"
            )
        layout = self.layout
        n_blocks, block_length = layout.feature_blocks.shape
        n_shifted = n_blocks * layout.block_width
        atoms = self.table.get_atoms(
            np.append(layout.atom_indices[: layout.block_width], layout.atom_indices[n_shifted:])
        )
        blocks = (atoms.T if exponent == 1 else atoms.T**exponent)[layout.feature_blocks.T]
        transformed = (HADAMARD[:n_blocks, :n_blocks] / n_blocks) @ blocks[..., : layout.block_width]
        factors = aligned_zeros((block_length, self.n_slots), self.dtype)
        factors[:, :n_shifted] = transformed.reshape(block_length, -1)
        factors[:, n_shifted:] = blocks[:, 0, layout.block_width :]
        return factors

    def _build_tables(self, factors: FloatArray, slot_atoms: FloatArray, gram: FloatArray) -> GramTables:
        layout = self.layout
        return GramTables(
            factors, layout.feature_blocks, layout.block_width, slot_atoms, gram, layout.atom_indices, layout.bases,
            layout.families, layout.offsets,
        )  # fmt: skip

    def _multiply(self, rows: FloatArray, factors: FloatArray) -> FloatArray:
        out = aligned_zeros((len(rows), self.n_slots), self.dtype)
        scratch = self.allocate_scratch(min(len(rows), BATCH_SIZE))
        correlate_rows(rows, factors, self.layout.feature_blocks, self.layout.block_width, scratch, out)
        return out


@jit_kernel_no_alloc
def correlate_rows(
    rows: Array, factors: Array, feature_blocks: Array, block_width: int, scratch: Array, out: Array
) -> None:
    """Store the inner products of `rows` with all slots in the first rows of `out`, ``len(scratch)`` rows at a time."""
    n_blocks, block_length = feature_blocks.shape
    first = 0
    while first < len(rows):
        n_rows = len(scratch) if first + len(scratch) < len(rows) else len(rows) - first
        correlate_batch(
            out.shape[1], get_pointer(rows, (first, 0)), n_rows, get_pointer(factors, 0),
            get_pointer(feature_blocks, 0), n_blocks, block_length, block_width, get_pointer(scratch, 0),
            get_pointer(out, (first, 0)),
        )  # fmt: skip
        first += n_rows
