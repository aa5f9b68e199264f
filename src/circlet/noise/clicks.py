"""The detection and removal of clicks, as additive outliers of a local autoregressive (AR) model.

References
----------
Godsill and Rayner, "Digital Audio Restoration", 1998, chapter 5.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import fft

from circlet.dsp.stft import compute_power, make_unit_window
from circlet.noise.audio import NORMAL_MEDIAN_MAGNITUDE
from circlet.utils.types import FloatArray, IntArray

BLOCK_SECONDS = 0.04
MAX_CLICK_SECONDS = 0.003
LEVEL_SECONDS = 0.006  # on either side of a click, for the residual's standard deviation
PITCH_SECONDS = 0.016  # on either side of a click, for the adjacent glottal pulses and for onsets
EVIDENCE_BLOCKS = 25  # on either side of repeated evident clicks, in which `remove_evident_clicks` removes all
N_DETECTION_PASSES = 3
N_VARIANCE_ITERATIONS = 3
TRIGGER_SIGMAS = 5.0
SAMPLE_PENALTY = 5.0  # the decrease of the normalized squared residual that each sample of a click must bring
# A score is twice a penalized log likelihood ratio against no click. Its density is the score per MAX_CLICK_SECONDS.
MIN_CLICK_SCORE = 80.0
MIN_SCORE_DENSITY = 2500.0
MIN_ISOLATED_SCORE_DENSITY = 1500.0
MIN_LONG_SCORE_DENSITY = 10_000.0  # a free burst of this length explains most glottal pulses too
LONG_CLICK_FRACTION = 0.65
MIN_ISOLATED_PEAK_RATIO = 2.0
MIN_RELATIVE_SCORE = 0.95  # of the score of an excitation
MIN_ADDITIVE_MARGIN = 15.0  # over the score of an excitation, for a click at an onset
MAX_MISFIT = 6.0  # the residual's remaining energy per AR coefficient, in variances
MAX_STRICT_MISFIT = 3.5  # at an onset, or for a click of the maximum length
MIN_EVIDENT_RATIO = 3.5
MIN_EVIDENT_PEAK = 0.02  # of the second difference, relative to the peak of the signal
MAX_ONSET_RATIO = 4.0  # of the median magnitudes on the two sides
MAX_RESIDUAL_RISE = 1.8  # of the residual's standard deviation, from before a click to after it
MAX_PULSE_DISTANCE = 0.5  # between the residuals of repeated pulses, relative to their energy
MAX_PERIOD_JITTER = 0.04
MIN_SIGMA = 1e-6
DIAGONAL_LOADING = 1e-7


@dataclass(frozen=True)
class ClickConfig:
    """Lengths in samples, and the orders of the AR models."""

    block_length: int
    max_click_length: int
    level_length: int
    pitch_length: int
    detection_order: int
    interpolation_order: int

    @classmethod
    def from_sample_rate(cls, sample_rate: float | None) -> "ClickConfig":
        """Return the configuration for audio, or for a time series if `sample_rate` is None."""
        if sample_rate is None:
            return cls(256, 10, 32, 64, 8, 32)
        rate = max(sample_rate, 6000)
        lengths = (
            round(rate * seconds) for seconds in (BLOCK_SECONDS, MAX_CLICK_SECONDS, LEVEL_SECONDS, PITCH_SECONDS)
        )
        return cls(*lengths, min(32, round(rate / 800)), min(512, round(rate / 125)))  # type: ignore[call-arg]

    @property
    def halo(self) -> int:
        """The number of samples on either side of a click that affect its removal."""
        return (N_DETECTION_PASSES + 2) * self.block_length


class _Click(NamedTuple):
    start: int
    values: FloatArray

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


def remove_clicks(row: FloatArray, config: ClickConfig, blocks: IntArray | None = None) -> FloatArray:
    """Return `row` without its clicks. All other samples are unchanged.

    Parameters
    ----------
    row : ndarray of shape (n_samples,)
        With a peak of about 1.
    config : ClickConfig
    blocks : ndarray of int, optional
        The sorted indices of the blocks to search; by default all.
    """
    if len(row) < 2 * config.pitch_length:
        return row
    padding = 2 * config.block_length
    padded = np.pad(row, (padding, padding + config.block_length), mode="reflect", reflect_type="odd")
    blocks = np.arange(-(-len(row) // config.block_length)) if blocks is None else blocks
    valid = range(padding + config.detection_order, padding + len(row) - config.detection_order)
    clicks: dict[int, list[_Click]] = {}
    estimate = padded
    starts = (padding + blocks * config.block_length).tolist()
    for _ in range(N_DETECTION_PASSES):  # each pass fits its models to the previous result
        previous = estimate
        estimate = padded.copy()
        clicks = {
            start: list(_subtract_block_clicks(padded, previous, estimate, start, valid, config)) for start in starts
        }
        starts = [
            start for start in starts if any(clicks.get(start + step * config.block_length) for step in (-1, 0, 1))
        ]
        if not starts:
            return row
    for start in starts:
        if clicks[start]:
            _refine_clicks(estimate, start, clicks[start], config)
    return estimate[padding : padding + len(row)]


def remove_evident_clicks(row: FloatArray, config: ClickConfig) -> FloatArray:
    """Apply `remove_clicks` only near clicks that stand out in the second difference, which is quick to test."""
    candidates = _find_candidate_blocks(row, config)
    if not len(candidates) or (repaired := remove_clicks(row, config, candidates)) is row:
        return row
    confirmed = np.unique(np.flatnonzero(repaired != row) // config.block_length)
    has_neighbor = np.diff(confirmed) <= EVIDENCE_BLOCKS
    if not has_neighbor.any():
        return repaired
    repeated = np.union1d(confirmed[:-1][has_neighbor], confirmed[1:][has_neighbor])
    blocks = repeated[:, None] + np.arange(-EVIDENCE_BLOCKS, EVIDENCE_BLOCKS + 1)
    return remove_clicks(row, config, np.union1d(candidates, blocks.clip(0, (len(row) - 1) // config.block_length)))


def _find_candidate_blocks(row: FloatArray, config: ClickConfig) -> IntArray:
    """Return the blocks with a peak of the second difference that far exceeds those before and after it."""
    step = config.max_click_length
    n_neighbors = config.pitch_length // step
    if len(row) < (2 * n_neighbors + 4) * step:
        return np.zeros(0, int)
    peaks = np.maximum.reduceat(abs(np.diff(row, 2)), np.arange(0, len(row) - 2, step))
    padded = np.pad(peaks, n_neighbors + 1)
    shifts = (*range(n_neighbors), *range(n_neighbors + 3, 2 * n_neighbors + 3))
    background = np.max([padded[shift : shift + len(peaks)] for shift in shifts], axis=0)
    starts = step * np.flatnonzero(peaks > np.maximum(MIN_EVIDENT_RATIO * background, MIN_EVIDENT_PEAK))
    return np.unique(np.r_[starts, starts + step].clip(0, len(row) - 1) // config.block_length)


def _fit_error_filter(samples: FloatArray, order: int) -> FloatArray:
    """Return the prediction error filter, of length ``order + 1``, by the autocorrelation method."""
    from scipy.linalg import solve_toeplitz

    windowed = (samples - samples.mean()) * make_unit_window(len(samples), np.dtype(float), 2)
    length = fft.next_fast_len(len(samples) + order, real=True)
    autocorrelation = fft.irfft(compute_power(fft.rfft(windowed, length)), length)[: order + 1]
    autocorrelation[0] += DIAGONAL_LOADING * autocorrelation[0] + MIN_SIGMA**2
    return np.r_[1, -solve_toeplitz(autocorrelation[:-1], autocorrelation[1:], check_finite=False)]


def _compute_residual(samples: FloatArray, span: slice, error_filter: FloatArray, mean: float) -> FloatArray:
    return np.convolve(samples[span.start + 1 - len(error_filter) : span.stop] - mean, error_filter, "valid")


def _estimate_sigma(residual: FloatArray) -> float:
    middle = len(residual) // 2
    return max(float(np.partition(abs(residual), middle)[middle]) / NORMAL_MEDIAN_MAGNITUDE, MIN_SIGMA)


def _build_gram_matrix(error_filter: FloatArray, length: int) -> FloatArray:
    """Return ``AᵀA``, where A maps `length` consecutive samples to the residual."""
    lags = np.correlate(np.r_[error_filter, np.zeros(length - 1)], error_filter, "valid")
    return lags[abs(np.arange(length) - np.arange(length)[:, None])]


def _subtract_block_clicks(
    original: FloatArray,
    previous: FloatArray,
    estimate: FloatArray,
    block_start: int,
    valid: range,
    config: ClickConfig,
) -> Iterator[_Click]:
    """Subtract from `estimate`, and yield, the clicks that start in one block and in `valid`.

    `previous` is the result of the previous pass on `original`.
    """
    from scipy.linalg import solve_triangular

    margin = config.block_length // 2
    window = slice(block_start - margin, block_start + config.block_length + margin)
    order = config.detection_order
    error_filter = _fit_error_filter(previous[window], order)
    mean = np.float64(previous[window].mean())
    span = slice(window.start, window.stop + margin)
    residual = _compute_residual(estimate, span, error_filter, mean)
    core = residual[margin : margin + config.block_length]
    block_sigma = _estimate_sigma(core)
    triggers = margin + np.flatnonzero(abs(core) > TRIGGER_SIGMAS * block_sigma)
    if not len(triggers):
        return
    background = abs(_compute_residual(previous, span, error_filter, mean))
    factor = None
    resume_index = 0
    for trigger in triggers.tolist():
        if trigger < resume_index or span.start + trigger not in valid:
            continue
        sigma = _estimate_sigma(background[trigger - config.level_length : trigger])
        if abs(residual[trigger]) < TRIGGER_SIGMAS * sigma:
            continue
        start = trigger - 1
        while start > trigger - config.max_click_length // 4 and abs(residual[start - 3 : start]).max() > 3 * sigma:
            start -= 1
        if factor is None:
            factor = np.linalg.cholesky(_build_gram_matrix(error_filter, config.max_click_length))
        later_sigma = _estimate_sigma(background[start + config.max_click_length :][: config.level_length])
        is_stroke = later_sigma > MAX_RESIDUAL_RISE * sigma
        sigma = max(sigma, later_sigma)
        local = _isolate_burst(residual[start : start + config.max_click_length + order], 4 * sigma, order)
        # With the Cholesky factor, the partial sums of squares are the gains of all click lengths.
        whitened = solve_triangular(factor, np.correlate(local, error_filter, "valid"), lower=True, check_finite=False)
        scores = np.cumsum((whitened / sigma) ** 2 - SAMPLE_PENALTY)
        length = int(scores.argmax()) + 1
        score = scores[length - 1]
        resume_index = start + (length if score > MIN_CLICK_SCORE else order // 4)
        # A glottal pulse or a drum stroke excites the model, whereas a click is added to its output.
        excitation_score = np.cumsum((local / sigma) ** 2 - SAMPLE_PENALTY).max()
        if score < max(MIN_CLICK_SCORE, MIN_RELATIVE_SCORE * excitation_score):
            continue
        length = min(length + length // 4 + 1, len(scores))
        before = slice(max(0, start - config.pitch_length), start)
        after = slice(start + length + order, start + length + order + config.pitch_length)
        is_isolated = abs(local).max() > MIN_ISOLATED_PEAK_RATIO * max(
            background[before].max(), background[after].max()
        )
        min_density = MIN_ISOLATED_SCORE_DENSITY if is_isolated else MIN_SCORE_DENSITY
        # In the first pass the model is fitted to the click as well, which lowers its score.
        if length > LONG_CLICK_FRACTION * len(scores) and previous is not original:
            min_density = MIN_LONG_SCORE_DENSITY
        if score * len(scores) / length < min_density:
            continue
        values = solve_triangular(factor[:length, :length].T, whitened[:length], check_finite=False)
        remainder = local[: length + order] - np.convolve(values, error_filter)
        misfit = remainder @ remainder / (order * sigma**2)
        if misfit > MAX_STRICT_MISFIT and (length == len(scores) or (misfit > MAX_MISFIT and not is_isolated)):
            continue
        is_additive = score > excitation_score + MIN_ADDITIVE_MARGIN and misfit < MAX_STRICT_MISFIT
        if is_stroke and (2 * length > len(scores) or misfit > MAX_STRICT_MISFIT):
            continue
        if not is_additive and _is_onset(previous[span][before], previous[span][after]):
            continue
        click = _Click(span.start + start, values)
        if _is_periodic(original, click.start, error_filter, mean, config):
            continue
        estimate[click.span] -= values
        residual[start : start + length + order] -= np.convolve(values, error_filter)
        yield click


def _isolate_burst(residual: FloatArray, threshold: float, min_gap: int) -> FloatArray:
    """Return `residual` without the bursts that follow `min_gap` consecutive samples under `threshold`."""
    indices = np.flatnonzero(abs(residual) > threshold)
    stops = indices[1:][np.diff(indices) > min_gap]
    return residual * (np.arange(len(residual)) < stops[0] - 2) if len(stops) else residual


def _is_periodic(samples: FloatArray, start: int, error_filter: FloatArray, mean: float, config: ClickConfig) -> bool:
    """Return whether the pulse at `start` is one of three similar, evenly spaced pulses, as in a sawtooth wave."""
    max_lag = 3 * config.block_length // 2
    length = config.max_click_length // 2
    residual = _compute_residual(samples, slice(start - max_lag - 2, start + max_lag + length + 2), error_filter, mean)
    residual = np.convolve(residual, [1, 4, 6, 4, 1], "valid")  # a period need not be an integer
    pulse = residual[max_lag : max_lag + length]
    distances = np.convolve(residual**2, np.ones(length), "valid") - 2 * np.correlate(residual, pulse, "valid")
    lags = np.flatnonzero(distances < (MAX_PULSE_DISTANCE - 1) * (pulse @ pulse)) - max_lag
    lags = lags[abs(lags) > length]
    errors = np.minimum(abs(lags + lags[:, None]), abs(lags - 2 * lags[:, None]))
    return bool((errors <= 1 + MAX_PERIOD_JITTER * abs(lags[:, None])).any())


def _is_onset(before: FloatArray, after: FloatArray) -> bool:
    """Return whether the signal's level differs much between the two sides of a transient."""
    low, high = sorted(_estimate_sigma(side - side.mean()) for side in (before, after))
    return high > MAX_ONSET_RATIO * low


def _refine_clicks(estimate: FloatArray, block_start: int, clicks: list[_Click], config: ClickConfig) -> None:
    """Estimate the `clicks` of one block again, with a higher order and a variance for each of their samples.

    The variances are learned by expectation maximization, so the samples of a weak tail remain informative.
    """
    window = slice(block_start - config.block_length, block_start + 2 * config.block_length)
    error_filter = _fit_error_filter(estimate[window], config.interpolation_order)
    mean = np.float64(estimate[window].mean())
    gram = _build_gram_matrix(error_filter, max(len(click.values) for click in clicks))
    for click in clicks:
        length = len(click.values)
        span = slice(click.start, click.span.stop + config.interpolation_order)
        residual = _compute_residual(estimate, span, error_filter, mean)
        noise_variance = _estimate_sigma(residual) ** 2
        projection = np.correlate(residual, error_filter, "valid") + gram[:length, :length] @ click.values
        values = click.values
        variances = values**2 + noise_variance
        for _ in range(N_VARIANCE_ITERATIONS):
            variances = np.convolve(variances, [0.25, 0.5, 0.25])[1:-1]
            covariance = np.linalg.inv(gram[:length, :length] + np.diag(noise_variance / variances))
            values = covariance @ projection
            variances = values**2 + noise_variance * covariance.diagonal()
        estimate[click.span] += click.values - values
