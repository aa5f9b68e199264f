"""The spectral side of a `SpeechModel`: its input features and its complex filters.

Spectra have the shape (n_channels, n, n_bins). Noisy ones begin with `HISTORY_FRAMES` frames of context, so frame t of
any other array belongs to their row ``HISTORY_FRAMES + t``. All channels share their features and their filters.
"""

import numpy as np

from circlet.cascade.audio_kernel import allocate_floats
from circlet.cascade.speech_model import (
    BAND_COUNT,
    BAND_VALUES,
    BIN_COUNT,
    LEVEL_DECAY,
    NARROW_BAND_COUNT,
    POWER_FLOOR,
    TOKEN_COUNT,
    WIDE_BAND_BINS,
    WIDTH,
)
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import LANES, get_pointer, load, log, sqrt, store
from circlet.utils.types import Array, FloatArray

HISTORY_FRAMES = 2
BANDS_PER_TOKEN = BAND_COUNT // TOKEN_COUNT
MIN_LEVEL = 1e-300
MAX_LOGIT = np.float32(30)
MIN_HIGH_BINS = 16  # fewer bins above BIN_COUNT are filtered with the last band
BAND_EDGES = np.r_[:NARROW_BAND_COUNT, NARROW_BAND_COUNT : BIN_COUNT + 1 : WIDE_BAND_BINS]


class FeatureExtractor:
    """Scale-invariant features of consecutive frames.

    A band's features are its log power relative to the running level, the same minus its own running mean, its
    compressed magnitude, its change from the previous frame, and its complex coherence with the previous frame and with
    the next lower bin. The coherences encode the instantaneous frequency and the group delay.
    """

    def __init__(self) -> None:
        self._sums = np.zeros(2)  # exponentially weighted, of the level and of 1
        self._log_sums = allocate_floats(BAND_COUNT)
        self._moments = np.zeros((7, BAND_COUNT))
        self._planes = allocate_floats(BAND_VALUES, BAND_COUNT)

    def extract_features(self, spectra: Array, first: int, out: FloatArray) -> None:
        """Fill `out`, (n_frames, TOKEN_COUNT, WIDTH), with the features of the frames from `first` on."""
        state = self._sums, self._log_sums, self._moments, self._planes
        _extract_features(spectra.view(spectra.real.dtype), first + HISTORY_FRAMES, out, *state)


@jit_kernel_no_alloc
def _extract_features(
    spectra: FloatArray,
    first_row: int,
    out: FloatArray,
    sums: FloatArray,
    log_sums: FloatArray,
    moments: FloatArray,
    planes: FloatArray,
) -> None:
    n_bins = spectra.shape[2] // 2
    for t in range(len(out)):
        for index in range(len(moments)):
            for band in range(BAND_COUNT):
                moments[index, band] = 0
        total_power = 0.0
        for channel in range(len(spectra)):
            current = get_pointer(spectra, (channel, first_row + t, 0))
            previous = get_pointer(spectra, (channel, first_row + t - 1, 0))
            lower_real = 0.0
            lower_imaginary = 0.0
            sign = 1.0  # from frame to frame, a tone at the center of bin k advances by k half cycles
            band = 0
            for k in range(BIN_COUNT if n_bins > BIN_COUNT else n_bins):
                band += k == BAND_EDGES[band + 1]
                real = np.float64(current[2 * k])
                imaginary = np.float64(current[2 * k + 1])
                previous_real = sign * previous[2 * k]
                previous_imaginary = sign * previous[2 * k + 1]
                power = real * real + imaginary * imaginary
                total_power += power
                moments[0, band] += power
                moments[1, band] += previous_real * previous_real + previous_imaginary * previous_imaginary
                moments[2, band] += lower_real * lower_real + lower_imaginary * lower_imaginary
                moments[3, band] += real * previous_real + imaginary * previous_imaginary
                moments[4, band] += imaginary * previous_real - real * previous_imaginary
                moments[5, band] -= real * lower_real + imaginary * lower_imaginary
                moments[6, band] -= imaginary * lower_real - real * lower_imaginary
                lower_real = real
                lower_imaginary = imaginary
                sign = -sign
        sums[0] = LEVEL_DECAY * sums[0] + total_power / BIN_COUNT + MIN_LEVEL
        sums[1] = LEVEL_DECAY * sums[1] + 1
        inverse_level = sums[1] / sums[0]
        for index in range(len(moments)):
            for band in range(BAND_COUNT):
                scale = inverse_level if band < NARROW_BAND_COUNT else inverse_level / WIDE_BAND_BINS
                planes[index, band] = moments[index, band] * scale

        for band in range(0, BAND_COUNT, LANES):
            relative = load(planes, (0, band)) + POWER_FLOOR
            previous_relative = load(planes, (1, band)) + POWER_FLOOR
            temporal_scale = 1 / sqrt(relative * previous_relative)
            spectral_scale = 1 / sqrt(relative * (load(planes, (2, band)) + POWER_FLOOR))
            store(planes, (7, band), load(planes, (6, band)) * spectral_scale)
            store(planes, (6, band), load(planes, (5, band)) * spectral_scale)
            store(planes, (5, band), load(planes, (4, band)) * temporal_scale)
            store(planes, (4, band), load(planes, (3, band)) * temporal_scale)
            store(planes, (3, band), (relative - previous_relative) / (relative + previous_relative))
            store(planes, (2, band), sqrt(sqrt(relative)) / 2)
            log_power = log(relative)
            log_sum = load(log_sums, band) * LEVEL_DECAY + log_power
            store(log_sums, band, log_sum)
            store(planes, (1, band), (log_power - log_sum / sums[1]) / 2)
            store(planes, (0, band), log_power / 4 + 0.8)
        for token in range(TOKEN_COUNT):
            for i in range(BANDS_PER_TOKEN):
                for index in range(BAND_VALUES):
                    out[t, token, i * BAND_VALUES + index] = planes[index, token * BANDS_PER_TOKEN + i]


def apply_filter(
    coefficients: FloatArray,
    filter_index: int,
    second_lag: int,
    exponent: float,
    spectra: Array,
    first: int,
    out: Array,
) -> None:
    """Filter each bin below 8 kHz over its two neighboring bins and two neighboring frames.

    Parameters
    ----------
    coefficients : ndarray of shape (n_frames, TOKEN_COUNT, n_filters * WIDTH)
    filter_index : int
    second_lag : int
        The neighboring frames have the lags 1 and `second_lag`; -1 needs one more frame at the end of `spectra`.
    exponent : float
        The power to which the gains are raised.
    spectra : ndarray of shape (n_channels, n, n_bins)
    first : int
        The frame of `spectra` and of `out` that the first coefficients are for.
    out : ndarray of shape (n_channels, n_out, n_bins)
    """
    n_bins = BIN_COUNT if spectra.shape[2] >= BIN_COUNT + MIN_HIGH_BINS else spectra.shape[2]
    offset = filter_index * WIDTH
    _apply_filter(
        coefficients,
        offset,
        second_lag,
        exponent,
        spectra.view(spectra.real.dtype),
        first,
        n_bins,
        out.view(out.real.dtype),
    )


@jit_kernel_no_alloc
def _apply_filter(
    coefficients: FloatArray,
    offset: int,
    second_lag: int,
    exponent: float,
    spectra: FloatArray,
    first: int,
    n_bins: int,
    out: FloatArray,
) -> None:
    zero = np.float32(0)
    one = np.float32(1)
    second_alternation = -one if second_lag & 1 else one
    for t in range(len(coefficients)):
        row = HISTORY_FRAMES + first + t
        for channel in range(len(spectra)):
            current = get_pointer(spectra, (channel, row, 0))
            previous = get_pointer(spectra, (channel, row - 1, 0))
            second = get_pointer(spectra, (channel, row - second_lag, 0))
            target = get_pointer(out, (channel, first + t, 0))
            sign = one
            second_sign = one
            for band in range(BAND_COUNT):
                taps = get_pointer(
                    coefficients, (t, band // BANDS_PER_TOKEN, offset + band % BANDS_PER_TOKEN * BAND_VALUES)
                )
                gain = one / (one + np.exp(-taps[0] if taps[0] > -MAX_LOGIT else MAX_LOGIT))
                if exponent != 1:
                    gain = np.float32(gain**exponent)
                stop = BAND_EDGES[band + 1] if band + 1 < BAND_COUNT and BAND_EDGES[band + 1] < n_bins else n_bins
                for k in range(BAND_EDGES[band], stop):
                    i = 2 * k
                    j = i + 1
                    lower_real = current[i - 2] if k else zero
                    lower_imaginary = current[j - 2] if k else zero
                    upper_real = current[i + 2] if k + 1 < n_bins else zero
                    upper_imaginary = current[j + 2] if k + 1 < n_bins else zero
                    real = current[i] - taps[1] * current[j]
                    imaginary = current[j] + taps[1] * current[i]
                    real += sign * (taps[2] * previous[i] - taps[3] * previous[j])
                    imaginary += sign * (taps[2] * previous[j] + taps[3] * previous[i])
                    real += second_sign * (taps[4] * second[i] - taps[5] * second[j])
                    imaginary += second_sign * (taps[4] * second[j] + taps[5] * second[i])
                    real += taps[6] * (lower_real + upper_real) - taps[7] * (lower_imaginary - upper_imaginary)
                    imaginary += taps[6] * (lower_imaginary + upper_imaginary) + taps[7] * (lower_real - upper_real)
                    target[i] = gain * real
                    target[j] = gain * imaginary
                    sign = -sign
                    second_sign *= second_alternation
