"""Sparse codes in compressed sparse row (CSR) form, as plain arrays that kernels can read."""

from collections.abc import Iterable
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from circlet.utils.types import Array, BoolArray, IntArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_TEMPLATE_ROWS = 64  # up to this many rows, SciPy's format checks would take a noticeable part of the coding time


class Codes(NamedTuple):
    """Row i has ``values[indptr[i]:indptr[i + 1]]`` on the same span of `indices`, which is int32 and sorted."""

    indptr: IntArray
    indices: IntArray
    values: Array

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    @classmethod
    def from_indices(cls, indices: IntArray, dtype: DTypeLike) -> "Codes":
        """Build one row per atom index, with a single value of 1."""
        return cls(np.arange(len(indices) + 1), indices.astype(np.int32), np.ones(len(indices), dtype))

    @classmethod
    def from_csr(cls, matrix: "csr_array") -> "Codes":
        return cls(matrix.indptr, matrix.indices.astype(np.int32, copy=False), matrix.data)

    @classmethod
    def from_dense(cls, matrix: Array) -> "Codes":
        rows, indices = np.nonzero(matrix)
        return cls(np.searchsorted(rows, np.arange(len(matrix) + 1)), indices.astype(np.int32), matrix[rows, indices])

    @classmethod
    def allocate(cls, n_rows: int, max_nonzero: int, dtype: DTypeLike) -> "Codes":
        """Allocate the output of a kernel that appends up to `max_nonzero` entries per row."""
        capacity = n_rows * max_nonzero
        return cls(np.zeros(n_rows + 1, np.int64), np.empty(capacity, np.int32), np.empty(capacity, dtype))

    @classmethod
    def concatenate(cls, parts: Iterable["Codes"], n_rows: int) -> "Codes":
        """Join the `n_rows` rows of all `parts`. The arrays grow in place, so only one part is in memory at a time."""
        indptr: IntArray = np.zeros(n_rows + 1, np.int32)
        indices = np.empty(0, np.int32)
        values = np.empty(0)
        first_row = 0
        start = 0
        for part in parts:
            end_row = first_row + part.n_rows
            stop = start + len(part.indices)
            capacity = stop * n_rows // max(end_row, 1)  # extrapolated from the rows so far
            if not start:
                indices = np.empty(capacity, np.int32)
                values = np.empty(capacity, part.values.dtype)
            elif stop > len(indices):
                indices.resize(capacity, refcheck=False)
                values.resize(capacity, refcheck=False)
            if stop >= 2**31:
                indptr = indptr.astype(np.int64, copy=False)
            indptr[first_row + 1 : end_row + 1] = part.indptr[1:]
            indptr[first_row + 1 : end_row + 1] += start
            indices[start:stop] = part.indices
            values[start:stop] = part.values
            first_row = end_row
            start = stop
        indices.resize(start, refcheck=False)
        values.resize(start, refcheck=False)
        return cls(indptr, indices, values)

    def trim_capacity(self) -> "Codes":
        """Release the capacity from `allocate` that was not used."""
        size = self.indptr[-1]
        if size == len(self.indices):
            return self
        return Codes(self.indptr, self.indices[:size].copy(), self.values[:size].copy())

    def take_rows(self, row_indices: IntArray) -> "Codes":
        """Return the rows at `row_indices`, in that order."""
        counts = np.diff(self.indptr)[row_indices]
        indptr = np.append(0, np.cumsum(counts))
        entries = np.arange(indptr[-1]) + np.repeat(self.indptr[row_indices] - indptr[:-1], counts)
        return Codes(indptr, self.indices[entries], self.values[entries])

    def interleave_rows(self, other: "Codes", is_from_other: BoolArray) -> "Codes":
        """Merge these rows with those of `other`, which go where `is_from_other` is true."""
        order = np.argsort(np.argsort(is_from_other, kind="stable"))
        return Codes.concatenate([self, other], len(is_from_other)).take_rows(order)

    def scale_rows(self, factors: Array) -> "Codes":
        """Multiply row i by ``factors[i]``."""
        return self._replace(values=self.values * np.repeat(factors, np.diff(self.indptr)))

    def to_csr(self, n_atoms: int) -> "csr_array":
        """Return a SciPy array of shape (n_rows, n_atoms) that shares these arrays."""
        # Much of scikit-learn accepts only 32-bit indices.
        indptr = self.indptr.astype(np.int32, copy=False) if len(self.indices) < 2**31 else self.indptr
        if self.n_rows > MAX_TEMPLATE_ROWS:
            return _create_csr((self.values, self.indices, indptr), shape=(self.n_rows, n_atoms))
        matrix = copy(_get_csr_template((self.n_rows, n_atoms)))
        matrix.indptr = indptr
        matrix.indices = self.indices
        matrix.data = self.values
        return matrix


def _create_csr(source: tuple[object, ...], shape: tuple[int, int] | None = None) -> "csr_array":
    from scipy.sparse import csr_array  # slow to import, and restoration does not need it

    return csr_array(source, shape=shape)


_get_csr_template = lru_cache(MAX_TEMPLATE_ROWS)(_create_csr)
