"""Gains for the bins above 8 kHz, which the speech model does not see.

Each band of 500 Hz gets a Wiener gain against its minimum statistics. For speech, that is multiplied by the fraction
of the power above the floor that the model keeps in the reference band, just below 8 kHz.

References
----------
Martin, "Noise power spectral density estimation based on optimal smoothing and minimum statistics", 2001.
"""

import numpy as np

from circlet.cascade.speech_model import BIN_COUNT
from circlet.cascade.speech_spectra import HISTORY_FRAMES, MIN_HIGH_BINS, MIN_LEVEL
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.vector import VectorValue, get_pointer
from circlet.utils.types import Array, FloatArray

REFERENCE_START = 176  # 5.5 kHz
BAND_BINS = MIN_HIGH_BINS
SUBWINDOW_FRAMES = 32
SUBWINDOW_COUNT = 8
WINDOW_FRAMES = SUBWINDOW_FRAMES * SUBWINDOW_COUNT
POWER_DECAY = 0.8  # per frame, of the mean whose minimum is tracked
SETTLING_FRAMES = 4
REFERENCE_BIAS = 1.15  # the mean power of noise over its minimum
BAND_BIAS = 1.35
OVERSUBTRACTION = 1.3
FRACTION_GAIN = 4  # a band is kept in full if a quarter of the reference band's excess power is speech


class HighBandFilter:
    """The filter for consecutive frames of `n_bins` bins."""

    def __init__(self, n_bins: int) -> None:
        n_bands = 1 + max(0, n_bins - BIN_COUNT) // BAND_BINS  # the first is the reference band
        self._means = np.zeros(n_bands)
        self._minima = np.full((n_bands, SUBWINDOW_COUNT), np.inf)
        self._frame_count = 0

    def filter_frames(self, spectra: Array, speech: Array, general: Array, noise_scale: float = 1.0) -> None:
        """Fill the bins above 8 kHz of two estimates.

        Parameters
        ----------
        spectra : ndarray of shape (n_channels, at least HISTORY_FRAMES + n_frames, n_bins)
        speech : ndarray of shape (n_channels, n_frames, n_bins)
            The estimate of the speech, whose lower bins are filled.
        general : ndarray like `speech`
            The estimate without the steady noise. It may be `speech` itself, which is written last.
        noise_scale : float
            Multiplies the amplitude of the floor.
        """
        if len(self._means) > 1:
            arrays = (values.view(values.real.dtype) for values in (spectra, speech, general))
            _filter_frames(*arrays, noise_scale**2, self._frame_count, self._means, self._minima)
            self._frame_count += speech.shape[1]


@jit_subroutine
def _sum_power(spectra: FloatArray, row: int, start: int, stop: int) -> float:
    total = MIN_LEVEL
    for channel in range(len(spectra)):
        values = get_pointer(spectra, (channel, row, 0))
        for i in range(2 * start, 2 * stop):
            total += values[i] * values[i]
    return total


@jit_subroutine
def _track_minimum(power: float, frame: int, mean: VectorValue, minima: VectorValue) -> float:
    """Update the statistics of one band, and return its minimum power; 0 until the mean has settled."""
    mean[0] += (power - mean[0]) * (1 / (frame + 1) if frame < SETTLING_FRAMES else 1 - POWER_DECAY)
    if frame < SETTLING_FRAMES:
        return 0.0
    slot = frame // SUBWINDOW_FRAMES % SUBWINDOW_COUNT
    if frame % SUBWINDOW_FRAMES == 0 or mean[0] < minima[slot]:
        minima[slot] = mean[0]
    minimum = mean[0]
    for slot in range(SUBWINDOW_COUNT):
        if minima[slot] < minimum:
            minimum = minima[slot]
    return minimum


@jit_kernel_no_alloc
def _filter_frames(
    spectra: FloatArray,
    speech: FloatArray,
    general: FloatArray,
    floor_scale: float,
    first_frame: int,
    means: FloatArray,
    minima: FloatArray,
) -> None:
    """Filter spectra whose real and imaginary parts are interleaved."""
    lowest = np.intp(0)  # variables, so that `_sum_power` is not compiled once per constant
    reference = np.intp(REFERENCE_START)
    highest = np.intp(BIN_COUNT)
    for t in range(speech.shape[1]):
        row = HISTORY_FRAMES + t
        speech_gain = 1.0
        for band in range(len(means)):
            start = highest + (band - 1) * BAND_BINS if band else reference
            stop = highest + band * BAND_BINS if band < len(means) - 1 else spectra.shape[2] // 2
            power = _sum_power(spectra, row, start, stop)
            minimum = _track_minimum(power, first_frame + t, get_pointer(means, band), get_pointer(minima, (band, 0)))
            if band == 0:
                # If the reference band has no excess power, the fraction that is kept of all lower bins decides.
                overall_fraction = _sum_power(speech, t, lowest, highest) / _sum_power(spectra, row, lowest, highest)
                kept_power = _sum_power(speech, t, start, stop) + REFERENCE_BIAS * minimum * overall_fraction
                fraction = FRACTION_GAIN * kept_power / power
                speech_gain = np.sqrt(fraction) if fraction < 1 else 1.0
                continue
            noise_power = OVERSUBTRACTION * BAND_BIAS * floor_scale * minimum
            gain = 1 - noise_power / power if power > noise_power else 0.0
            for channel in range(len(spectra)):
                for i in range(2 * start, 2 * stop):
                    general[channel, t, i] = gain * spectra[channel, row, i]
                    speech[channel, t, i] = speech_gain * gain * spectra[channel, row, i]
