"""The detection of sustained tones, and the exclusion of music from the noise floor.

Music has no pauses, so its reverberation would be estimated as noise. Under it, only bands that are as stationary as
Gaussian noise support the estimate, and the floor of the other bands is limited by extrapolation from those.
"""

from functools import lru_cache

import numpy as np

from circlet.utils.types import FloatArray

TONAL_BINS = slice(4, 132)  # 60 Hz to 2 kHz
MELODY_BINS = slice(20, 148)  # from 300 Hz: below it, monotone speech resembles a sustained tone
GROUP_BINS = 8
MIN_MUSIC_TONALITY = 0.15
MIN_MUSIC_CORRELATION = 0.45
LAG_SEGMENTS = 2  # a quarter of a second, which is longer than speech sustains a pitch
TONALITY_RAMP = 0.3, 0.6  # the maximum of speech, and the minimum of music
NONSTATIONARITY_RAMP = 0.7, 1.3  # the maximum of noise, and the minimum of signal
UNSUPPORTED_LOG_DROP = 4.6  # without support in any band, the floor falls by 20 dB
UNSUPPORTED_WEIGHT = 0.03


def measure_tonality(segments: FloatArray) -> FloatArray:
    """Return each segment's covariance of spectral fine structure with an earlier segment; 0 in silence.

    `segments` are powers of shape (n_segments, n_bins), from `tracking.compute_segment_powers`.
    """
    tonality = np.zeros(len(segments), np.float32)
    structure = _extract_fine_structure(_group_bins(segments[:, TONAL_BINS]))
    if structure.size:
        tonality[LAG_SEGMENTS:] = (structure[LAG_SEGMENTS:] * structure[:-LAG_SEGMENTS]).mean(axis=(1, 2))
    return tonality


def is_music(segments: FloatArray) -> bool:
    """Return whether sustained tones explain much of the fine structure above the background of these `segments`."""
    segments = segments[np.isfinite(segments[:, 0])]
    if not len(segments) or measure_tonality(segments).mean() < MIN_MUSIC_TONALITY:
        return False
    groups = _group_bins(segments[:, MELODY_BINS])
    log_power = np.log(groups.mean(axis=2, keepdims=True))
    excess = np.maximum(log_power - np.quantile(log_power, 0.1, axis=0) - 1, 0)
    weights = np.sqrt(excess[LAG_SEGMENTS:] * excess[:-LAG_SEGMENTS])
    structure = _extract_fine_structure(groups)
    current = structure[LAG_SEGMENTS:]
    lagged = structure[:-LAG_SEGMENTS]
    covariance = np.sum(weights * current * lagged)
    return bool(covariance >= MIN_MUSIC_CORRELATION * np.sum(weights * (current**2 + lagged**2) / 2))


def suppress_tonal_floor(log_floor: FloatArray, nonstationarity: FloatArray, tonality: FloatArray) -> FloatArray:
    """Return `log_floor`, lowered where a window is tonal and too nonstationary for noise.

    Parameters
    ----------
    log_floor : ndarray of shape (n_windows, n_knots)
    nonstationarity : ndarray of shape (n_windows, n_knots)
        The range of the log powers over time, plus their range over neighboring bins.
    tonality : ndarray of shape (n_windows,)
    """
    music_weight = compute_ramp(tonality, *TONALITY_RAMP)[:, None]
    if not music_weight.any():
        return log_floor
    pink_spectrum, octave_weights = _build_extrapolation_tables(log_floor.shape[1])
    support = 1 - compute_ramp(nonstationarity, *NONSTATIONARITY_RAMP)
    relative = log_floor - pink_spectrum
    sums = (support * relative) @ octave_weights + UNSUPPORTED_WEIGHT * (relative - UNSUPPORTED_LOG_DROP)
    supported_floor = sums / (support @ octave_weights + UNSUPPORTED_WEIGHT)
    return log_floor - music_weight * (1 - support) * np.maximum(relative - supported_floor, 0)


def compute_ramp(values: FloatArray, start: float, stop: float) -> FloatArray:
    """Map `values` linearly from 0 at `start` to 1 at `stop`, and clip to that range."""
    return ((values - start) / (stop - start)).clip(0, 1).astype(np.float32)


def _group_bins(powers: FloatArray) -> FloatArray:
    """Reshape to (n_segments, n_groups, GROUP_BINS)."""
    n_groups = powers.shape[1] // GROUP_BINS
    return powers[:, : n_groups * GROUP_BINS].clip(1e-30, 1e30).reshape(len(powers), n_groups, GROUP_BINS)


def _extract_fine_structure(groups: FloatArray) -> FloatArray:
    log_power = np.log(groups)
    return log_power - log_power.mean(axis=2, keepdims=True)


@lru_cache(maxsize=8)
def _build_extrapolation_tables(n_knots: int) -> tuple[FloatArray, FloatArray]:
    """Return the log power of pink noise, which the extrapolation follows, and the weights between knots."""
    frequencies = np.arange(n_knots, dtype=np.float32) + 2
    octaves = np.log2(frequencies)
    return -np.log(frequencies), 1 / (frequencies[:, None] * (0.5 + (octaves[:, None] - octaves) ** 2))
