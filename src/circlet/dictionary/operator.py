"""Products of a phase-invariant dictionary with dense arrays, by FFT."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
import scipy.fft

from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.model import SparseModel
from circlet.utils.types import Array, Shape

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def compute_spectra(arrays: Array, shape: Shape, axes: Sequence[int], is_complex: bool) -> Array:
    """Return the DFT of `arrays`, zero-padded to `shape` along `axes`: half of it unless `is_complex`."""
    return (scipy.fft.fftn if is_complex else scipy.fft.rfftn)(arrays, shape, axes)


def invert_spectra(spectra: Array, shape: Shape, axes: Sequence[int], is_complex: bool) -> Array:
    """Invert `compute_spectra`. `spectra` may be overwritten."""
    return (scipy.fft.ifftn if is_complex else scipy.fft.irfftn)(spectra, shape, axes, overwrite_x=True)


class FourierProducts:
    """``D @ codes`` and ``Dᴴ @ patches`` for many rows at once, each in O(n_atoms log period)."""

    def __init__(self, model: SparseModel, table: AtomTable) -> None:
        self._model = model
        self._dft_arguments = (model.period, tuple(range(-len(model.period), 0)), model.is_complex)
        generators = np.moveaxis(model.generators, -1, 0).astype(table.dtype)
        self._spectra = compute_spectra(generators, *self._dft_arguments)  # (channel, generator, *frequencies)
        self._conjugate_spectra = self._spectra.conj()
        self._scales = table.scales[: model.n_atoms]
        self._n_shifted = model.n_atoms - model.constant_atom

    def correlate(self, patches: Array) -> Array:
        """Map shape (n_rows, n_features) to (n_rows, n_atoms)."""
        model = self._model
        n_shifted = self._n_shifted
        channels = np.moveaxis(patches.reshape(len(patches), 1, *model.patch_shape, model.n_channels), -1, 0)
        spectra = compute_spectra(channels, *self._dft_arguments)
        products = reduce(np.add, map(np.multiply, spectra, self._conjugate_spectra))
        correlations = invert_spectra(products, *self._dft_arguments).reshape(len(patches), -1)
        out = np.empty((len(patches), model.n_atoms), correlations.dtype)
        np.multiply(correlations, self._scales[:n_shifted], out=out[:, :n_shifted])
        out[:, n_shifted:] = patches.sum(1, keepdims=True) * self._scales[n_shifted:]
        return out

    def convolve(self, codes: Array) -> Array:
        """Map shape (n_rows, n_atoms) to (n_rows, n_features)."""
        scaled = codes * self._scales
        code_maps = scaled[:, : self._n_shifted].reshape(len(codes), 1, -1, *self._model.period)
        products = (compute_spectra(code_maps, *self._dft_arguments) * self._spectra).sum(2)
        periods = invert_spectra(products, *self._dft_arguments)
        patches = np.moveaxis(periods[(slice(None),) * 2 + tuple(map(slice, self._model.patch_shape))], 1, -1).reshape(
            len(codes), -1
        )
        return patches + scaled[:, self._n_shifted :].sum(1, keepdims=True)


def build_linear_operator(model: SparseModel) -> "LinearOperator":
    """Return the dictionary as a SciPy operator of shape (n_features, n_atoms)."""
    from scipy.sparse.linalg import LinearOperator  # slow to import, and restoration does not need it

    products = FourierProducts(model, AtomTable(model, model.generators.dtype))

    def adapt_to_columns(product: Callable[[Array], Array]) -> Callable[[Array], Array]:
        def apply_product(columns: Array) -> Array:
            if np.iscomplexobj(columns) and not model.is_complex:
                return apply_product(columns.real) + 1j * apply_product(columns.imag)
            return product(np.asarray(columns).reshape(len(columns), math.prod(columns.shape[1:])).T).T

        return apply_product

    forward = adapt_to_columns(products.convolve)
    adjoint = adapt_to_columns(products.correlate)
    shape = (model.n_features, model.n_atoms)
    return LinearOperator(shape, forward, adjoint, matmat=forward, rmatmat=adjoint, dtype=model.generators.dtype)
