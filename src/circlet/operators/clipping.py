"""Clipping: the detection of its thresholds from peaks in the sample histogram, and its data fidelity term."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from circlet.tiling.audio import check_source, read_rows
from circlet.utils.types import ArraySource, FloatArray, IntArray

ClipLevels = float | Sequence[ArrayLike | None]

N_BINS = 2048  # from the center of a channel's range to either extreme
MAX_PEAK_WIDTH = N_BINS // 4
READ_BLOCK_VALUES = 1 << 20
ABRUPT_RATIO = 3.0  # the last bin of a sinusoid's histogram is only 2.4 times as high as the one before it
MIN_CLIPPED_COUNT = 4  # fewer equal samples occur by chance
MIN_Z_SCORE = 6.0  # high, since adjacent samples are not independent


@dataclass(frozen=True, eq=False)
class Clipping:
    """The clipping thresholds of each channel. The instance is true if any of them is finite.

    Attributes
    ----------
    low, high : ndarray of shape (n_channels,)
        Infinite on a side that is not clipped.
    tolerance : ndarray of shape (2, n_channels)
        How far inside `low` and `high` later noise may have moved a clipped sample.
    fraction : float
        The fraction of all samples that are clipped, or NaN if it was not measured.
    """

    low: FloatArray
    high: FloatArray
    tolerance: FloatArray
    fraction: float = math.nan

    def __bool__(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).any())

    @classmethod
    def from_levels(cls, clip_levels: ClipLevels, n_channels: int) -> "Clipping":
        """Parse `clip_levels`: one magnitude, or (low, high), each None, a number or one number per channel."""
        try:
            pair = np.multiply(clip_levels, (-1, 1)) if not np.iterable(clip_levels) else clip_levels  # type: ignore[arg-type]
            low, high = (
                np.broadcast_to(np.asarray(default if level is None else level, float), n_channels)
                for level, default in zip(pair, (-np.inf, np.inf), strict=True)
            )
            is_valid = bool((low < high).all())
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"clip_levels must be a positive number, or (low, high) with low < high, got {clip_levels!r}"
            )
        float32_rounding = 1e-6 * np.abs(np.nan_to_num([low, high], posinf=0, neginf=0))
        return cls(low, high, float32_rounding)

    def compute_signs(self, row: FloatArray, channel: int) -> IntArray:
        """Return 1 where the samples `row` of `channel` are clipped at `high`, -1 where at `low`, and else 0."""
        is_low = row <= self.low[channel] + self.tolerance[0, channel]
        is_high = row >= self.high[channel] - self.tolerance[1, channel]
        return is_high.view(np.int8) - is_low.view(np.int8)


class ClippingConstraint:
    """The `DataFidelity` of clipping: reliable samples are fixed, and clipped ones lie beyond their threshold.

    A projection would leave every uncertain sample on the threshold. Its posterior mean is further out, by about the
    denoiser's error on the reliable samples, so the projection is smoothed at that scale.

    Parameters
    ----------
    clipped : ndarray of shape (n_samples,)
    signs : ndarray of shape (n_samples,)
        As from `Clipping.compute_signs`. At least one is 0.
    softness : float
        The excess that an estimate on the threshold receives, relative to the denoiser's RMS error.
    """

    def __init__(self, clipped: FloatArray, signs: IntArray, softness: float) -> None:
        self.clipped = clipped
        self._indices = np.flatnonzero(signs)
        self._signs = signs[self._indices].astype(clipped.dtype)
        self._thresholds = clipped[self._indices]
        self._is_reliable = (signs == 0).astype(clipped.dtype)
        self._smoothing = (2 * softness) ** 2 / (len(signs) - len(self._indices))

    def build_initial_estimate(self) -> FloatArray:
        """Return the clipped signal."""
        return self.clipped

    def apply_prox(self, estimate: FloatArray, sigma: float) -> FloatArray:
        """Return the smoothed projection of `estimate`. It does not depend on `sigma`."""
        errors = (estimate - self.clipped) * self._is_reliable
        excess = self._signs * (estimate[self._indices] - self._thresholds)
        result = self.clipped.copy()
        result[self._indices] += self._signs * (excess + np.sqrt(excess**2 + self._smoothing * (errors @ errors))) / 2
        return result


class _Peak(NamedTuple):
    """A peak of a histogram, in bins."""

    position: float
    half_width: float


class _Window(NamedTuple):
    """A range of bins, and how significantly its count exceeds those further in."""

    z_score: float
    start: int
    width: int
    is_abrupt: bool


def find_clipping(source: ArraySource) -> Clipping:
    """Detect the clipping of `source`, of shape (n_samples, n_channels), in two sequential passes."""
    check_source(source, None)
    block_extremes = np.array([(rows.min(axis=1), rows.max(axis=1)) for rows in _iter_row_blocks(source)], float)
    extremes = np.stack([block_extremes[:, 0].min(axis=0), block_extremes[:, 1].max(axis=0)])
    centers = np.where((extremes[0] < 0) & (extremes[1] > 0), 0, extremes.mean(axis=0))
    counts = np.zeros((*extremes.shape, N_BINS + 1), int)
    for rows in _iter_row_blocks(source):
        for side, channel in np.argwhere(extremes != centers):
            counts[side, channel] += _compute_histogram(rows[channel], centers[channel], extremes[side, channel])
    thresholds = np.array([[-np.inf], [np.inf]]) + np.zeros(extremes.shape)
    tolerance = np.zeros(extremes.shape)
    clipped_count = 0
    for side, channel in np.ndindex(extremes.shape):
        if peak := _find_hard_clip_peak(counts[side, channel]) or _find_blurred_clip_peak(counts[side, channel]):
            bin_width = (extremes[side, channel] - centers[channel]) / N_BINS
            thresholds[side, channel] = extremes[side, channel] - (N_BINS - peak.position) * bin_width
            tolerance[side, channel] = peak.half_width * abs(bin_width)
            clipped_count += counts[side, channel, int(peak.position - peak.half_width) :].sum()
    return Clipping(thresholds[0], thresholds[1], tolerance, float(clipped_count / math.prod(source.shape)))


def _iter_row_blocks(source: ArraySource) -> Iterator[FloatArray]:
    n_samples, n_channels = source.shape
    length = READ_BLOCK_VALUES // n_channels
    return (read_rows(source, start, min(start + length, n_samples)) for start in range(0, n_samples, length))


def _compute_histogram(samples: FloatArray, center: float, extreme: float) -> IntArray:
    """Count the samples from `center` to `extreme`, except the innermost eighth. The last bin holds `extreme` only."""
    start = center + (extreme - center) / 8
    outer = samples[samples > start if extreme > center else samples < start].astype(float)
    return np.bincount(((outer - center) / (extreme - center) * N_BINS).astype(int), minlength=N_BINS + 1)


def _find_hard_clip_peak(counts: IntArray) -> _Peak | None:
    """Return the peak on the extreme value, if there is one."""
    neighbors = counts[:-1][counts[:-1] > 0][-4:]
    if len(neighbors) == 4 and counts[-1] >= max(MIN_CLIPPED_COUNT, ABRUPT_RATIO * neighbors.max()):
        return _Peak(N_BINS, 0)
    return None


def _find_blurred_clip_peak(counts: IntArray) -> _Peak | None:
    """Return a peak that noise or a codec has widened, if there is one."""
    occupied = np.flatnonzero(counts)
    if len(occupied) < 8:
        return None
    min_width = min(2 * np.diff(occupied).min(), MAX_PEAK_WIDTH)  # each value of a coarse integer type is a peak
    widths = np.unique(np.geomspace(min_width, MAX_PEAK_WIDTH, 14).astype(int)).tolist()
    cumulative_counts = np.r_[0, counts.cumsum()]
    window = max(_select_window(cumulative_counts, width) for width in widths)
    if window.z_score < MIN_Z_SCORE:
        return None
    box_width = max(1, window.width // 4)
    window_counts = np.pad(counts, (0, window.width))[window.start : window.start + window.width]
    mode = min(
        window.start + sliding_window_view(window_counts, box_width).sum(axis=1).argmax() + box_width // 2, N_BINS
    )
    outer_flank = counts[mode:]  # it has no unclipped samples, so it measures the blur
    blur = math.sqrt(outer_flank @ np.arange(len(outer_flank)) ** 2 / outer_flank.sum())
    has_tail = len(outer_flank) > 2.5 * (blur + 1)  # the peak at a sinusoid's amplitude has none
    return _Peak(mode, min(3 * blur + 1, mode / 2)) if has_tail or window.is_abrupt else None


def _select_window(cumulative_counts: IntArray, width: int) -> _Window:
    """Return the most significant of the outermost windows of `width` bins."""
    stride = max(1, width // 4)
    starts = np.arange(N_BINS // 8 + 2 * width, N_BINS + 1, stride)
    edges = cumulative_counts[(starts + width * np.arange(-2, 2)[:, None]).clip(max=N_BINS + 1)]
    second_inner, inner, counts = np.diff(edges, axis=0)
    outer = cumulative_counts[-1] - edges[-1]
    # Inward from a sinusoid's amplitude the counts keep falling; inward from a clipping threshold they rise again.
    expected = np.where(second_inner > inner, inner, ABRUPT_RATIO * inner)
    # A periodic signal repeats a few values, so it has peaks further in as well.
    lag = 2 * width // stride
    competing_peaks = np.maximum.accumulate(np.r_[np.zeros(lag), counts - inner])[:-lag]
    is_candidate = (outer < 0.1 * counts) & (counts > ABRUPT_RATIO * competing_peaks)
    z_scores = (counts - expected) / np.sqrt(counts + 2 * expected + 1) * is_candidate
    best = z_scores.argmax()
    is_abrupt = counts[best] > ABRUPT_RATIO * max(inner[best], second_inner[best])
    return _Window(z_scores[best], starts[best], width, is_abrupt)
