"""The short-time Fourier transform under the sine window, and its inverse."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft

from circlet.dsp.patches import make_patch_window
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.utils.types import Array, DType, FloatArray

BASE_HOP_SECONDS = 0.004


def round_to_fft_length(n: float) -> int:
    """Return the length nearest to `n` that has a fast real transform."""
    rounded = max(1, round(n))
    candidates = fft.prev_fast_len(rounded, real=True), fft.next_fast_len(rounded, real=True)
    return int(min(candidates, key=lambda length: abs(length - n)))


def compute_base_hop(sample_rate: float) -> int:
    """Return the samples in about 4 ms. Hops are multiples of it, so a bin has about the same width at any rate."""
    return round_to_fft_length(BASE_HOP_SECONDS * sample_rate)


def compute_power(spectra: Array) -> FloatArray:
    """Return the squared magnitudes of complex `spectra`."""
    magnitudes = np.abs(spectra)
    return np.square(magnitudes, out=magnitudes)


@cache
def make_unit_window(length: int, dtype: DType, exponent: int = 1) -> FloatArray:
    """Return a power of the sine window with unit energy: white noise of variance v has power v in every bin."""
    window = make_patch_window((length,)) ** exponent
    return (window / np.linalg.norm(window)).astype(dtype)


@dataclass(frozen=True)
class STFT:
    """Frames of ``overlap * hop`` samples. Frame i ends at sample ``(i + 1) * hop``; the signal is zero-padded."""

    hop: int
    overlap: int

    @property
    def length(self) -> int:
        """The number of samples in a frame."""
        return self.hop * self.overlap

    @property
    def n_bins(self) -> int:
        """The number of bins in a half spectrum."""
        return self.length // 2 + 1

    def count_frames(self, n_samples: int) -> int:
        """Return the number of frames that overlap a signal of `n_samples`."""
        return -(-n_samples // self.hop) + self.overlap - 1

    def get_sample_range(self, first: int, stop: int) -> tuple[int, int]:
        """Return the start and stop of the samples that frames `first` to `stop` cover."""
        return (first + 1) * self.hop - self.length, stop * self.hop

    def compute_spectra(self, signal: FloatArray, first: int = 0, stop: int | None = None, exponent: int = 1) -> Array:
        """Return half spectra of shape (..., stop - first, n_bins).

        Parameters
        ----------
        signal : ndarray of shape (..., n_samples)
        first, stop : int
            The range of frames; by default all that overlap the signal.
        exponent : int
            Of the sine window. 2 is the Hann window, which leaks less, but which `overlap_add` does not invert.
        """
        stop = self.count_frames(signal.shape[-1]) if stop is None else stop
        frames = np.empty((*signal.shape[:-1], stop - first, self.length), signal.dtype)
        window = make_unit_window(self.length, signal.dtype, exponent)
        start, _ = self.get_sample_range(first, first)
        for index in np.ndindex(signal.shape[:-1]):
            _extract_frames(np.ascontiguousarray(signal[index]), window, start, self.hop, frames[index])
        return fft.rfft(frames)

    def overlap_add(self, spectra: Array, out: FloatArray, first: int = 0) -> FloatArray:
        """Add frames to `out`, and return it. On zeros, this is the inverse of `compute_spectra`.

        Parameters
        ----------
        spectra : ndarray of shape (..., n_frames, n_bins)
        out : ndarray of shape (..., n_samples)
        first : int
            The index of the first frame.
        """
        frames = fft.irfft(spectra, self.length)
        window = make_unit_window(self.length, frames.dtype) * self.hop
        start, _ = self.get_sample_range(first, first)
        for index in np.ndindex(out.shape[:-1]):
            _add_frames(frames[index], window, start, self.hop, out[index])
        return out


@jit_kernel_no_alloc
def _extract_frames(signal: FloatArray, window: FloatArray, start: int, hop: int, frames: FloatArray) -> None:
    for i in range(len(frames)):
        padding = max(0, -(start + i * hop))
        source = signal[start + i * hop + padding :]
        weights = window[padding:]
        target = frames[i, padding:]
        if padding or len(source) < len(target):
            for k in range(len(window)):
                frames[i, k] = 0
        for k in range(min(len(source), len(target))):
            target[k] = weights[k] * source[k]


@jit_kernel_no_alloc
def _add_frames(frames: FloatArray, window: FloatArray, start: int, hop: int, out: FloatArray) -> None:
    """Add the frames in order, so that the rounding does not depend on their number. Drop samples outside `out`."""
    for i in range(len(frames)):
        padding = max(0, -(start + i * hop))
        source = frames[i, padding:]
        weights = window[padding:]
        target = out[start + i * hop + padding :]
        for k in range(min(len(source), len(target))):
            target[k] += weights[k] * source[k]
