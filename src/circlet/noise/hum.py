"""The detection and estimation of mains hum, and of the spectral lines in a clip of noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circlet.dsp.stft import STFT, compute_power, round_to_fft_length
from circlet.noise.lines import (
    AVERAGING_FRAMES,
    OVERLAP,
    HarmonicBank,
    LineTrack,
    compute_local_means,
    find_offset_path,
    score_offsets,
    synthesize_lines,
    track_lines,
)
from circlet.utils.types import BoolArray, FloatArray

MAINS_FREQUENCIES = (50, 60)
FRAME_PERIODS = 4  # the other harmonics fall on zeros of the window's spectrum
MAX_MEAN_DEVIATION = 0.01  # of the mains frequency; the nearest notes, 49.0, 58.3 and 61.7 Hz, deviate by 2% or more
MAX_DEVIATION = 0.014
N_DETECTION_HARMONICS = 12
MAX_HUM_FREQUENCY = 8000
MIN_HUM_FRAMES = 30
MIN_OFFSET_SCORE = 9.0  # on average over SCORE_SEGMENTS
SCORE_SEGMENTS = 8
OFFSET_SCORE_MARGIN = 12.0  # on their sum
MIN_HUM_EVIDENCE = 25.0  # in nats
MIN_SPARSE_HUM_EVIDENCE = 60.0  # with one or two harmonics
MIN_PRESENT_FRACTION = 0.9  # a note at the mains frequency is shorter than this, and than MIN_PRESENT_FRAMES
MIN_PRESENT_FRAMES = 450
PRESENCE_FRAMES = 56
MAX_ABSENT_FRACTION = 0.25  # of the duration of the hum; a line that is absent for longer is a note
MIN_INNER_EVIDENCE = -1.5  # for a low harmonic below a significant one, which a note may mask

MAX_CLIP_LINES = 64
MAX_PERIODOGRAM_SECONDS = 2
MAX_PERIODOGRAM_LENGTH = 4096  # for a time series
MEDIAN_HALF_WIDTH = 10  # in bins
MIN_RELATIVE_LINE_POWER = 1e-6
MIN_LINE_FRAME_SECONDS = 0.08
MIN_LINE_FRAME_LENGTH = 48
MIN_LINE_FRAMES = 7
LINE_DEVIATION = 0.004
MAX_LINE_OFFSET = 0.15  # in cycles per frame
MAX_AMPLITUDE_RATIO = 3.0  # of a line in the signal to the line in the clip


@dataclass(frozen=True, eq=False)
class Hum:
    """The estimated hum: its `rows`, (n_channels, n), and the `frequencies` of its lines in cycles per sample."""

    rows: FloatArray
    frequencies: FloatArray


@dataclass(frozen=True)
class ClipLine:
    """A line of a noise clip: its demodulator, the offset in cycles per frame to search, and its amplitude."""

    bank: HarmonicBank
    max_offset: float
    amplitude: float

    def matches(self, frequencies: FloatArray) -> bool:
        """Return whether one of `frequencies`, in cycles per sample, is in the range that is searched."""
        return bool(abs(frequencies - self.bank.frequency).min() * self.bank.hop < self.max_offset)


@lru_cache(maxsize=8)
def _make_mains_bank(frequency: float, max_harmonics: int) -> HarmonicBank:
    n_harmonics = min(max_harmonics, math.floor(0.5 / frequency - 0.5))
    return HarmonicBank(frequency, n_harmonics, round(FRAME_PERIODS / OVERLAP / frequency))


def estimate_mains_hum(rows: FloatArray, sample_rate: float) -> Hum | None:
    """Return the mains hum in float32 `rows`, of shape (n_channels, n) and with a peak of about 1, or None."""
    tracks = {mains: _detect_mains(rows, mains / sample_rate) for mains in MAINS_FREQUENCIES}
    detected = [(track.evidence.clip(0).sum(), mains, track.phase) for mains, track in tracks.items() if track]
    if not detected:
        return None
    _, mains, phase = max(detected)
    bank = _make_mains_bank(mains / sample_rate, MAX_HUM_FREQUENCY // mains)
    track = track_lines(bank, bank.demodulate(rows), phase, AVERAGING_FRAMES[-2:], bank.n_harmonics)
    scales = _measure_scales(track)
    if not scales.any():
        return None
    fundamental = bank.frequency + np.diff(track.phase).mean() / (2 * np.pi * bank.hop)
    return Hum(synthesize_lines(bank, track, scales, rows.shape[1]), fundamental * bank.harmonics[scales.any(axis=0)])


def _detect_mains(rows: FloatArray, frequency: float) -> LineTrack | None:
    """Return the track of the lowest harmonics of `frequency` if they are hum, and not a note or noise."""
    bank = _make_mains_bank(frequency, N_DETECTION_HARMONICS)
    n_frames = bank.count_frames(rows.shape[1])
    if n_frames < MIN_HUM_FRAMES:
        return None
    cycles_per_frame = FRAME_PERIODS / OVERLAP
    demodulated = bank.demodulate(rows)
    scores = score_offsets(demodulated, MAX_DEVIATION * cycles_per_frame)
    n_segments = min(SCORE_SEGMENTS, len(scores))
    excess = np.convolve(scores.max(axis=1) - MIN_OFFSET_SCORE, np.ones(n_segments), "valid")
    if excess.max() < OFFSET_SCORE_MARGIN:
        return None
    offsets = find_offset_path(scores, MAX_DEVIATION * cycles_per_frame, n_frames)
    if abs(offsets).min() > 0.99 * MAX_DEVIATION * cycles_per_frame:  # a tone outside the range
        return None
    track = track_lines(bank, demodulated, 2 * np.pi * offsets.cumsum())
    harmonics = bank.harmonics[track.is_significant.any(axis=0)]
    # Unrelated tones, or the harmonics of a higher note, can coincide with a few multiples of the mains frequency.
    is_mains_series = len(harmonics) and (harmonics[0] <= 2 or (len(harmonics) >= 3 and math.gcd(*harmonics) <= 2))
    min_evidence = MIN_HUM_EVIDENCE if len(harmonics) >= 3 else MIN_SPARSE_HUM_EVIDENCE
    if not is_mains_series or track.evidence.max(axis=0).clip(0).sum() < min_evidence:
        return None
    is_present = _find_presence(track)
    if is_present.sum() < min(MIN_PRESENT_FRACTION * n_frames, MIN_PRESENT_FRAMES):
        return None
    deviation = np.median(np.gradient(track.phase)[is_present]) / (2 * np.pi * cycles_per_frame)
    return track if abs(deviation) <= MAX_MEAN_DEVIATION else None


def _find_presence(track: LineTrack) -> BoolArray:
    """Return False for the frames in which most of the significant lines are absent."""
    return np.average(_find_absence(track), axis=0, weights=track.evidence[track.is_significant]) < 0.5


def _find_absence(track: LineTrack) -> BoolArray:
    """Return where each significant line is demonstrably weaker than is typical for it: (n_significant, n_frames)."""
    selected = track.is_significant
    means, precisions = compute_local_means(track.frames[selected], track.weights[selected], PRESENCE_FRAMES)
    powers = compute_power(means)
    significance = powers * precisions + 1e-30
    typical_powers = np.average(powers, axis=1, weights=significance, keepdims=True)
    return powers + 2 / precisions < 0.25 * typical_powers


def _measure_scales(track: LineTrack) -> FloatArray:
    """Return the median magnitude of each line to remove while the lines are present, and 0 for the others."""
    if not track.is_significant.any() or not (is_present := _find_presence(track)).any():
        return np.zeros(track.evidence.shape)
    is_inner = np.cumsum(track.is_significant[:, ::-1], axis=1)[:, ::-1] > 0
    is_inner[:, N_DETECTION_HARMONICS:] = False
    is_selected = track.is_significant | (is_inner & (track.evidence > MIN_INNER_EVIDENCE))
    is_selected[track.is_significant] = _find_absence(track)[:, is_present].mean(axis=1) < MAX_ABSENT_FRACTION
    return np.median(abs(track.amplitudes[..., is_present]), axis=-1) * is_selected


def find_clip_lines(clip: FloatArray, sample_rate: float | None) -> list[ClipLine]:
    """Return the lines of a float32 `clip` of noise, (n_channels, n), strongest first.

    `sample_rate` is None for a time series.
    """
    max_frame_length = OVERLAP * (clip.shape[1] // (MIN_LINE_FRAMES + OVERLAP - 1))
    if max_frame_length < MIN_LINE_FRAME_LENGTH:
        return []
    max_length = MAX_PERIODOGRAM_SECONDS * sample_rate if sample_rate else MAX_PERIODOGRAM_LENGTH
    stft = STFT(round_to_fft_length(min(0.8 * clip.shape[1], max_length) / 4), 4)
    spectra = stft.compute_spectra(clip, stft.overlap - 1, clip.shape[1] // stft.hop, exponent=2)
    power = compute_power(spectra).mean(axis=1).max(axis=0).astype(float) + 1e-30
    windows = sliding_window_view(np.pad(power, MEDIAN_HALF_WIDTH, mode="reflect"), 2 * MEDIAN_HALF_WIDTH + 1)
    min_ratio = 4 + 26 / math.sqrt(spectra.shape[1])  # an average of more periodograms varies less
    is_peak = power == windows[:, MEDIAN_HALF_WIDTH - 2 : MEDIAN_HALF_WIDTH + 3].max(axis=1)
    is_peak &= power > np.maximum(min_ratio * np.median(windows, axis=1), MIN_RELATIVE_LINE_POWER * power.max())
    peaks = np.flatnonzero(is_peak[3:-3]) + 3
    peaks = peaks[np.argsort(-power[peaks])[:MAX_CLIP_LINES]]
    left, center, right = np.log(power[peaks + np.arange(-1, 2)[:, None]])
    frequencies = (peaks + 0.5 * (left - right) / (left - 2 * center + right - 1e-12)) / stft.length
    min_frame_length = max(MIN_LINE_FRAME_LENGTH, MIN_LINE_FRAME_SECONDS * (sample_rate or 0))
    lines = []
    for frequency, peak_power in zip(frequencies, power[peaks], strict=True):
        spacing = abs(np.r_[0, 1 - frequency, frequencies[frequencies != frequency]] - frequency).min()
        hop = round(min(max(FRAME_PERIODS / spacing, min_frame_length), max_frame_length) / OVERLAP)
        max_offset = min(hop * (LINE_DEVIATION * frequency + 0.25 / stft.length), MAX_LINE_OFFSET)
        lines.append(ClipLine(HarmonicBank(frequency, 1, hop), max_offset, math.sqrt(6 * peak_power / stft.length)))
    return lines


def subtract_lines(rows: FloatArray, lines: Sequence[ClipLine], gain: float = 1.0) -> None:
    """Subtract `lines`, where they are significant, from float32 `rows` in place. `rows` is `gain` times the clip."""
    for line in lines:
        n_frames = line.bank.count_frames(rows.shape[1])
        if n_frames < MIN_LINE_FRAMES:
            continue
        demodulated = line.bank.demodulate(rows)
        offsets = find_offset_path(score_offsets(demodulated, line.max_offset), line.max_offset, n_frames)
        track = track_lines(line.bank, demodulated, 2 * np.pi * offsets.cumsum())
        scales = _measure_scales(track)
        scales[scales > MAX_AMPLITUDE_RATIO * gain * line.amplitude] = 0  # a tone of the signal itself
        if scales.any():
            rows -= synthesize_lines(line.bank, track, scales, rows.shape[1])
