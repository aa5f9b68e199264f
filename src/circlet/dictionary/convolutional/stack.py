"""Signals in one flat array, in which the window of an atom has the same offsets at every position.

The array has shape ``(n_channels, *padded_shape)``. The signals follow one another along the first padded axis. Each is
padded by ``(n - 1) // 2`` samples before and ``n // 2`` after an axis on which atoms have length n, so the window that
*starts* at code index i is *centered* on sample i, as in ``scipy.signal.convolve(code, atom, mode="same")``.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from circlet.dsp.patches import compute_flat_offsets
from circlet.simd.vector import VECTOR_BYTES, aligned_zeros, round_up_to_lanes
from circlet.utils.types import Array

CHUNK_LENGTH = 128  # positions per matrix product; their correlations with all atoms stay in the first-level cache


class SignalStack:
    """Canonical signals, ``(*signal_shape, n_channels)`` with NaN at missing samples, laid out for `atom_shape`.

    Attributes
    ----------
    samples, observed : ndarray of shape (size,)
        The signals divided by `scale`, and 1 at observed samples. Both are 0 at missing samples and in the padding.
    scale : float
        A power of two near the largest absolute sample. It keeps squares within the range of float32.
    is_position : ndarray of shape (n_positions,)
        Whether a window may start at each flat index of the first channel.
    row_offsets, vector_offsets : ndarray
        The offsets from the start of a window to each of its contiguous rows, and to each vector of those rows.
    """

    def __init__(self, signals: Sequence[Array], atom_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.atom_shape = atom_shape
        self.dtype = np.dtype(dtype)
        self.n_channels = signals[0].shape[-1]
        self.shapes = [signal.shape[:-1] for signal in signals]
        extents = np.add(self.shapes, atom_shape) - 1
        self._first_rows = np.append(0, np.cumsum(extents[:, 0])).tolist()
        self.padded_shape = (self._first_rows[-1], *extents.max(0)[1:].tolist())
        self.strides = [math.prod(self.padded_shape[axis + 1 :]) for axis in range(len(atom_shape))]
        plane_size = math.prod(self.padded_shape)

        n_lanes = VECTOR_BYTES // self.dtype.itemsize
        self.row_offsets = compute_flat_offsets((self.n_channels, *atom_shape[:-1]), [plane_size, *self.strides[:-1]])
        self.vector_offsets = np.add.outer(self.row_offsets, np.arange(0, atom_shape[-1], n_lanes)).ravel()
        self.window_extent = int(np.dot(np.subtract(atom_shape, 1), self.strides)) + n_lanes
        self.is_position = np.zeros(plane_size + -plane_size % CHUNK_LENGTH, bool)
        size = self.n_channels * plane_size + CHUNK_LENGTH + self.window_extent

        peak = max(np.fmax.reduce(np.abs(signal), None, initial=0) for signal in signals)
        self.scale = 2.0 ** (math.frexp(peak)[1] - 1) if peak > 0 else 1.0
        self.samples = aligned_zeros((size,), dtype)
        self.observed = aligned_zeros((size,), dtype)
        for index, signal in enumerate(signals):
            is_observed = ~np.isnan(signal)
            self.view_signal(self.observed, index)[...] = is_observed
            np.divide(signal, self.scale, out=self.view_signal(self.samples, index), where=is_observed)
            self.view_code(self.is_position, index)[...] = True

    def view_padded(self, flat: Array) -> Array:
        """Return an array like `samples` with shape (*padded_shape, n_channels)."""
        planes = flat[: self.n_channels * math.prod(self.padded_shape)].reshape(self.n_channels, *self.padded_shape)
        return np.moveaxis(planes, 0, -1)

    def view_signal(self, flat: Array, index: int) -> Array:
        """Return the part of an array like `samples` that holds signal `index`, in canonical order."""
        return self.view_padded(flat)[self._get_region(index, [(n - 1) // 2 for n in self.atom_shape])]

    def view_code(self, flat: Array, index: int) -> Array:
        """Return the part of an array like `is_position` that belongs to signal `index`, in that signal's shape."""
        plane = flat[: math.prod(self.padded_shape)].reshape(self.padded_shape)
        return plane[self._get_region(index, [0] * len(self.atom_shape))]

    def pack_atoms(self, atoms: Array) -> Array:
        """Convert atoms of shape (n_atoms, *atom_shape, n_channels) to the packed rows that the kernels read."""
        row_length = self.atom_shape[-1]
        rows = np.moveaxis(atoms, -1, 1).reshape(len(atoms), -1, row_length)
        packed = aligned_zeros((*rows.shape[:2], round_up_to_lanes(row_length, self.dtype)), self.dtype)
        packed[..., :row_length] = rows
        return packed.reshape(len(atoms), -1)

    def view_atom_rows(self, packed: Array) -> Array:
        """Return packed atoms without their padding, shape (n_atoms, n_rows, row_length)."""
        return packed.reshape(len(packed), len(self.row_offsets), -1)[..., : self.atom_shape[-1]]

    def unpack_atoms(self, packed: Array) -> Array:
        """Invert `pack_atoms`."""
        return np.moveaxis(self.view_atom_rows(packed).reshape(len(packed), self.n_channels, *self.atom_shape), 1, -1)

    def _get_region(self, index: int, margins: list[int]) -> tuple[slice, ...]:
        starts = [self._first_rows[index] + margins[0], *margins[1:]]
        return tuple(slice(start, start + n) for start, n in zip(starts, self.shapes[index], strict=True))
