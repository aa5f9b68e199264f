"""Quantile-based tracking of the noise floor of a recording.

Each bin's power is averaged over segments of about 128 ms. A low quantile of five seconds of segments finds the pauses,
and a median across bins excludes steady tones. The dispersion of the segments measures the reliability of the floor.

References
----------
Stahl, Fischer and Bippus, "Quantile based noise estimation for spectral subtraction and Wiener filtering", ICASSP 2000.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaincinv

from circlet.cascade.audio_model import BAND_BINS, NOISE_FEATURE_COUNT, count_bands
from circlet.dsp.stft import STFT, compute_power, make_unit_window
from circlet.noise.tonality import measure_tonality, suppress_tonal_floor
from circlet.simd.sort import sort_columns
from circlet.utils.types import FloatArray, IntArray

HOP_MULTIPLE = 8  # of the base hop
SEGMENT_FRAMES = 4
SEGMENT_GAMMA_SHAPE = 3.7  # of a segment's power in Gaussian noise; below 4, because its frames overlap
SEGMENTS_PER_BATCH = 32
WINDOW_SEGMENTS = 40
STEP_SEGMENTS = 4
QUANTILES = (0.09, 0.3, 0.6, 0.9)  # the floor, two measures of dispersion, and the peaks
MEDIAN_BINS = 11
KNOT_BINS = 4  # the floor is stored at every fourth bin
SMOOTHING_BANDWIDTH = 0.1  # as a fraction of the frequency
SILENT_POWER = 1e-30
BROADBAND_KNOTS = 112  # up to 7 kHz

# Indices of the noise features.
DISPERSIONS = slice(0, 2)  # of the segments above the floor
COUNT_PENALTY = 2  # positive if a window has few segments
RELATIVE_FLOOR = 3  # against its median over frequency
TEMPORAL_RANGE = 4
BROADBAND_DISPERSION = 5
BROADBAND_TEMPORAL_RANGE = 6
IS_KNOWN = 7
PEAK_RATIO = 8
TONALITY = 9


@dataclass(frozen=True)
class NoiseFloor:
    """The noise of one channel. Row i applies from sample ``i * step``, and the last row to all later samples.

    Attributes
    ----------
    log_power : ndarray of shape (n_steps, n_knots)
    features : ndarray of shape (n_steps, NOISE_FEATURE_COUNT, n_knots)
    step : int
        In samples.
    knot_spacing : float
        In cycles per sample.
    known_spectrum : ndarray or None
        A stationary spectrum on a full Fourier grid, which replaces `log_power`.
    """

    log_power: FloatArray
    features: FloatArray
    step: int
    knot_spacing: float
    known_spectrum: FloatArray | None = None

    def replace_spectrum(self, spectrum: FloatArray | None) -> "NoiseFloor":
        """Return the floor of a known `spectrum`, if any. The features remain, since they also locate the signal."""
        if spectrum is None:
            return self
        features = self.features.copy()
        features[:, IS_KNOWN] = 1
        return replace(self, features=features, known_spectrum=spectrum)

    def rescale(self, factor: float) -> "NoiseFloor":
        """Return the floor with its amplitude multiplied by `factor`."""
        spectrum = None if self.known_spectrum is None else self.known_spectrum * factor**2
        return replace(self, log_power=self.log_power + np.float32(2 * np.log(factor)), known_spectrum=spectrum)

    def interpolate_to_bins(self, stft: STFT) -> tuple[FloatArray, FloatArray]:
        """Return the power, (n_steps, n_bins), and the features, (n_steps, n_bands, NOISE_FEATURE_COUNT)."""
        knots_per_bin = 1 / (stft.length * self.knot_spacing)
        features = _interpolate(self.features, (np.arange(count_bands(stft.n_bins)) + 0.5) * BAND_BINS * knots_per_bin)
        if self.known_spectrum is None:
            power = np.exp(_interpolate(self.log_power, np.arange(stft.n_bins) * knots_per_bin))
        else:
            power = np.tile(convolve_with_window(self.known_spectrum, stft).astype(np.float32), (len(features), 1))
        return power, features.swapaxes(1, 2).copy()

    def compute_mean_spectrum(self) -> FloatArray:
        """Return the mean power over time, on a full Fourier grid."""
        if self.known_spectrum is not None:
            return self.known_spectrum
        n_bins = round(KNOT_BINS / self.knot_spacing) // 2 + 1
        power = np.exp(_interpolate(self.log_power, np.arange(n_bins) / KNOT_BINS))
        return _mirror_spectrum(power.mean(axis=0, dtype=float))

    def get_row_indices(self, stft: STFT, first: int, stop: int) -> IntArray:
        """Return the row that applies at the center of each frame from `first` to `stop`."""
        centers = np.arange(first + 1, stop + 1) * stft.hop - stft.length // 2
        return (centers // self.step).clip(0, len(self.features) - 1)


def convolve_with_window(spectrum: FloatArray, stft: STFT) -> FloatArray:
    """Return the expected power in each bin of `stft`, for noise with this `spectrum` on a full Fourier grid."""
    lags = np.arange(min(stft.length, (len(spectrum) + 1) // 2))
    window = make_unit_window(stft.length, np.dtype(float))
    autocorrelation = np.fft.irfft(compute_power(np.fft.rfft(window, 2 * stft.length)))
    covariance = np.fft.ifft(spectrum).real[lags] * autocorrelation[lags]
    power = 2 * np.fft.rfft(covariance, stft.length).real - covariance[0]
    return np.maximum(power, max(spectrum.min(), SILENT_POWER))


def get_segment_length(base_hop: int) -> int:
    """Return the number of samples from one segment to the next."""
    return HOP_MULTIPLE * SEGMENT_FRAMES * base_hop


def get_floor_halo(base_hop: int) -> int:
    """Return the receptive field of `track_floor` to either side, in samples."""
    return (WINDOW_SEGMENTS + 1) * get_segment_length(base_hop)


def compute_segment_powers(signal: FloatArray, base_hop: int) -> FloatArray:
    """Return the mean periodograms, (n_segments, n_bins), of one channel. Digital silence gives infinity."""
    stft = STFT(HOP_MULTIPLE * base_hop, 2)
    n_segments = max(0, len(signal) - stft.hop) // get_segment_length(base_hop)
    segments = np.empty((n_segments, stft.n_bins), np.float32)
    for start in range(0, n_segments, SEGMENTS_PER_BATCH):
        stop = min(start + SEGMENTS_PER_BATCH, n_segments)
        spectra = stft.compute_spectra(signal, 1 + start * SEGMENT_FRAMES, 1 + stop * SEGMENT_FRAMES, exponent=2)
        periodograms = compute_power(spectra).reshape(-1, SEGMENT_FRAMES, stft.n_bins)
        segments[start:stop] = np.full(SEGMENT_FRAMES, 1 / SEGMENT_FRAMES, np.float32) @ periodograms
        segments[start:stop][(periodograms[..., 1] + periodograms[..., -2] <= SILENT_POWER).any(axis=1)] = np.inf
    return segments


def estimate_latest_floor(segments: FloatArray, base_hop: int) -> NoiseFloor:
    """Return the stationary floor of the last window of `segments`, (n_segments, n_bins); silence if there are none."""
    recent = segments[-WINDOW_SEGMENTS:] if len(segments) else np.full((1, segments.shape[1]), np.inf, np.float32)
    return _build_floor(*_estimate_window_floors(recent[None], measure_tonality(recent).sum(keepdims=True)), base_hop)


def track_floor(signal: FloatArray, base_hop: int) -> NoiseFloor:
    """Return the floor of one float32 channel: at each time, the maximum over the windows that contain that time.

    A window that spans a change of the noise estimates the quieter side, so the maximum has no lag in either direction.
    """
    segments = compute_segment_powers(signal, base_hop)
    if len(segments) <= WINDOW_SEGMENTS:
        return estimate_latest_floor(segments, base_hop)
    segments = np.vstack([segments, np.full((-len(segments) % STEP_SEGMENTS, segments.shape[1]), np.inf, np.float32)])
    windows = sliding_window_view(segments, WINDOW_SEGMENTS, 0)[::STEP_SEGMENTS].swapaxes(1, 2)
    tonality = sliding_window_view(measure_tonality(segments), WINDOW_SEGMENTS)[::STEP_SEGMENTS].sum(axis=1)
    log_power, features = _estimate_window_floors(windows, tonality)
    window_indices = np.arange(len(segments) // STEP_SEGMENTS)[:, None] - np.arange(WINDOW_SEGMENTS // STEP_SEGMENTS)
    window_indices = window_indices.clip(0, len(log_power) - 1)
    candidates = log_power[window_indices]
    selected = np.take_along_axis(window_indices, candidates.argmax(axis=1), axis=1)
    features = np.take_along_axis(features, selected[:, None], 0)
    features[:, TEMPORAL_RANGE] = _soft_clip(np.ptp(candidates, axis=1))
    return _build_floor(candidates.max(axis=1), features, base_hop)


def estimate_clip_spectrum(clip: FloatArray, base_hop: int) -> FloatArray:
    """Return the spectrum of one channel of pure noise on a full Fourier grid, smoothed except for its lines."""
    stft = STFT(max(1, min(16 * base_hop, len(clip) // 4)), 4)
    first = stft.overlap - 1
    stop = max(len(clip) // stft.hop, stft.overlap)
    power = np.zeros(stft.n_bins)
    for start in range(first, stop, 64):
        power += compute_power(stft.compute_spectra(clip, start, min(start + 64, stop))).sum(axis=0, dtype=float)
    power /= stop - first
    width = 2 * (100 // (stop - first + 7)) + 1  # a short clip's periodogram has a high variance
    neighbors = sliding_window_view(np.pad(power, width // 2, mode="edge"), width)
    line_threshold = 4 * np.median(neighbors, axis=1)
    smoothed = np.minimum(neighbors, line_threshold[:, None]).mean(axis=1)
    return _mirror_spectrum(np.where(power > line_threshold, power, smoothed))


def _interpolate(values: FloatArray, positions: FloatArray) -> FloatArray:
    """Interpolate linearly along the last axis, and extend with the last value."""
    last = values.shape[-1] - 1
    indices = np.minimum(positions.astype(int), last)
    left = values.take(indices, -1)
    right = values.take(np.minimum(indices + 1, last), -1)
    return left + (right - left) * (positions - indices).astype(np.float32)


@cache
def _build_rank_tables() -> tuple[IntArray, FloatArray]:
    """Return, by segment count, the ranks of the quantiles and the log power of unit noise at those ranks."""
    counts = np.arange(WINDOW_SEGMENTS + 1)[:, None]
    ranks = (np.array(QUANTILES) * counts).astype(int)
    expected = gammaincinv(SEGMENT_GAMMA_SHAPE, (ranks + 0.7) / (np.maximum(counts, 1) + 0.4)) / SEGMENT_GAMMA_SHAPE
    return ranks, np.log(expected).astype(np.float32)


@lru_cache(maxsize=8)
def _build_smoothing_matrix(n_knots: int) -> FloatArray:
    """Return the weights, (n_knots, n_knots), of a moving average that widens with frequency."""
    knots = np.arange(n_knots)
    weights = np.maximum(0, 1 - np.abs(knots[:, None] - knots) / (1 + SMOOTHING_BANDWIDTH * knots))
    return (weights / weights.sum(axis=0)).astype(np.float32)


def _estimate_window_floors(windows: FloatArray, tonality_sums: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the log power and the features of each of `windows`, (n_windows, n_segments, n_bins)."""
    counts = np.isfinite(windows[..., 0]).sum(axis=1)
    ranks, expected = (table[counts] for table in _build_rank_tables())
    quantiles = np.stack([sort_columns(window)[rank] for window, rank in zip(windows, ranks, strict=True)])
    quantiles[counts == 0] = 0
    padded = np.pad(quantiles, ((0, 0), (0, 0), (MEDIAN_BINS // 2,) * 2), mode="edge")
    ordered = sort_columns(np.moveaxis(sliding_window_view(padded, MEDIAN_BINS, axis=2)[:, :, ::KNOT_BINS], -1, 0))
    smoothing = _build_smoothing_matrix(ordered.shape[-1])
    fine_structure = (np.log(ordered[-3, :, 1] + SILENT_POWER) - np.log(ordered[2, :, 1] + SILENT_POWER)) @ smoothing
    log_quantiles = (np.log(ordered[MEDIAN_BINS // 2] + SILENT_POWER) - expected[..., None]) @ smoothing
    tonality = tonality_sums / np.maximum(counts, 1)

    features = np.zeros((len(windows), NOISE_FEATURE_COUNT, log_quantiles.shape[-1]), np.float32)
    features[:, DISPERSIONS] = _soft_clip(log_quantiles[:, 1:-1] - log_quantiles[:, :1])
    features[:, PEAK_RATIO] = _soft_clip((log_quantiles[:, -1] - log_quantiles[:, 0]) / 2)
    features[:, TONALITY] = np.tanh(2 * tonality)[:, None]
    features[:, COUNT_PENALTY] = (4 / (counts + 2) - 4 / (WINDOW_SEGMENTS + 2))[:, None]
    floor = suppress_tonal_floor(log_quantiles[:, 0], features[:, DISPERSIONS.stop - 1] + fine_structure, tonality)
    features[:, RELATIVE_FLOOR] = _soft_clip((floor - np.median(floor[:, :BROADBAND_KNOTS], axis=1, keepdims=True)) / 3)
    return floor, features


def _build_floor(log_power: FloatArray, features: FloatArray, base_hop: int) -> NoiseFloor:
    narrowband = features[:, [DISPERSIONS.stop - 1, TEMPORAL_RANGE], :BROADBAND_KNOTS]
    features[:, [BROADBAND_DISPERSION, BROADBAND_TEMPORAL_RANGE]] = narrowband.mean(axis=2, keepdims=True)
    step = STEP_SEGMENTS * get_segment_length(base_hop)
    return NoiseFloor(log_power, features, step, KNOT_BINS / (2 * HOP_MULTIPLE * base_hop))


def _soft_clip(values: FloatArray) -> FloatArray:
    return 3 * np.tanh(values / 3)


def _mirror_spectrum(half_spectrum: FloatArray) -> FloatArray:
    return np.r_[half_spectrum, half_spectrum[-2:0:-1]]
