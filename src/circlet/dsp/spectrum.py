"""Power spectra that are sampled on a DFT grid."""

from collections.abc import Sequence

import numpy as np
import scipy.fft

from circlet.utils.types import Array, Shape


def resample_spectrum(spectrum: Array, frequencies: Sequence[Array]) -> Array:
    """Return `spectrum` at its nearest bins to `frequencies`, which are given per axis in cycles per sample."""
    bins = [np.rint(axis * n).astype(int) % n for axis, n in zip(frequencies, spectrum.shape, strict=True)]
    return spectrum[np.ix_(*bins)]


def draw_correlated_noise(shape: Shape, spectrum: Array | None, rng: np.random.Generator) -> Array:
    """Draw float32 Gaussian noise of `shape` with the power `spectrum`; None means white with unit variance."""
    white = rng.standard_normal(shape, np.float32)
    if spectrum is None:
        return white
    response = np.sqrt(resample_spectrum(spectrum, [np.fft.fftfreq(n) for n in shape]))
    return scipy.fft.ifftn(scipy.fft.fftn(white) * response).real.astype(np.float32)
