"""The inpainting plan for audio and time series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from circlet.dsp.stft import compute_base_hop
from circlet.mixture.model import Mixture
from circlet.operators.base import BoxConstraint
from circlet.optim.hqs import DenoiseFunction
from circlet.priors.adaptive_wiener import (
    AdaptiveWienerDenoiser,
    build_mixture_denoiser,
    get_context_length,
    iter_damaged_spans,
    select_repair_model,
    solve_span,
)
from circlet.priors.options import TaskOptions
from circlet.tiling.audio import (
    check_source,
    get_audio_rate,
    measure_peak,
    parse_time_range,
    read_rows,
    scale_to_float32,
)
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import is_dask_array
from circlet.utils.parallel import thread_map
from circlet.utils.types import AnyArray, Array, ArraySource, BoolArray, FloatArray, IntArray, Shape, Slices
from circlet.utils.validation import get_float_dtype

N_ITERATIONS = {"best": 75, "fast": 30}
SIGMA_RANGE = (0.7, 0.0005)  # in standard deviations of the signal, times the square root of the base hop
AUDIO_TILE_BASE_HOPS = 2400
SERIES_TILE_LENGTH = 1 << 18
SERIES_SEGMENT_LENGTH = 1 << 13
SERIES_BASE_HOPS = (1, 4, 16, 64)
HALO_SEGMENTS = 4  # the longest gap that `CoarseTrend` leaves
SCAN_BLOCK_VALUES = 1 << 20
VALIDATION_LENGTH = 1 << 14
MAX_VALIDATION_GAPS = 200
VALIDATION_ITERATIONS = 50


@dataclass(frozen=True)
class SampleIndices:
    """The `ArraySource` ``arange(n_samples)[:, None]``, which takes no memory."""

    n_samples: int
    dtype = np.dtype(np.int64)

    @property
    def shape(self) -> Shape:
        return (self.n_samples, 1)

    def __getitem__(self, span: slice) -> IntArray:
        return np.arange(*span.indices(self.n_samples))[:, None]


def build_sample_indices(array: AnyArray) -> AnyArray:
    """Return `SampleIndices` as an array of shape (*batch_shape, n_samples, 1), which is lazy if `array` is."""
    *batch_shape, n_samples, _ = array.shape
    if is_dask_array(array):
        import dask.array

        return np.broadcast_to(
            dask.array.arange(n_samples, chunks=SCAN_BLOCK_VALUES)[:, None], (*batch_shape, n_samples, 1)
        )
    return np.broadcast_to(np.arange(n_samples)[:, None], (*batch_shape, n_samples, 1))


@dataclass(frozen=True, eq=False)
class CoarseTrend:
    """The centroid of the known samples in each segment of a signal. It bridges gaps that are longer than a halo.

    Attributes
    ----------
    segment_length : int
    counts, times, values : ndarray of shape (n_channels, n_segments)
        The number of known samples, their mean index and their mean value.
    """

    segment_length: int
    counts: FloatArray
    times: FloatArray
    values: FloatArray

    def fill_long_gaps(self, row: FloatArray, channel: int, offset: int) -> None:
        """Interpolate the segments of `row`, which starts at sample `offset`, that adjoin no known sample."""
        is_known = self.counts[channel] > 0
        is_remote = np.convolve(is_known, np.ones(3))[1:-1] == 0
        if is_remote.any():
            indices = offset + np.arange(len(row))
            indices = indices[is_remote[indices // self.segment_length]]
            row[indices - offset] = np.interp(indices, self.times[channel, is_known], self.values[channel, is_known])


def plan_audio_inpaint(
    sample_rate: float | None,
    options: TaskOptions,
    time_ranges: Sequence[Sequence[float]],
    source: ArraySource,
    indices: ArraySource,
    mask: ArraySource | None = None,
) -> TilePlan:
    """Return the plan that fills NaN and marked samples. Run it on ``source, indices`` and, if given, `mask`.

    Parameters
    ----------
    sample_rate : float or None
    options : TaskOptions
    time_ranges : sequence of (start, stop)
        Missing ranges in seconds, or in samples if `sample_rate` is None.
    source : ArraySource of shape (n_samples, n_channels)
        It is read once to plan.
    indices : ArraySource of shape (n_samples, 1)
        The index of each sample, such as `SampleIndices`.
    mask : ArraySource of shape (n_samples, 1 or n_channels), optional
        True where a sample is missing.
    """
    check_source(source, sample_rate)
    mixture = select_repair_model(options.model, "inpaint")
    ranges = np.array([parse_time_range(span, sample_rate, source.shape[0], "missing") for span in time_ranges], int)
    ranges = ranges.reshape(-1, 2)
    audio_rate = get_audio_rate(sample_rate)
    audio_hop = compute_base_hop(audio_rate) if audio_rate else None
    segment_length = get_context_length(audio_hop) if audio_hop else SERIES_SEGMENT_LENGTH
    trend = _scan_trend(source, mask, ranges, segment_length)
    seed = np.random.default_rng(options.random_state).integers(1 << 32)  # the same for all tiles and threads

    def inpaint_row(rows: FloatArray, offset: int, region: slice, channel: int) -> None:
        row = rows[channel]
        if not np.isnan(row[region]).any():
            return
        base_hop = audio_hop if mixture is None else mixture.patch_shape[0] // 4 + 1
        if base_hop is None and not np.isnan(row).all():
            base_hop = _select_base_hop(row, np.random.default_rng(seed))
        trend.fill_long_gaps(row, channel, offset)
        fill_gaps(row, N_ITERATIONS[options.preset], base_hop, region, mixture, sample_rate)

    def inpaint_tile(tile: Array, tile_indices: IntArray, *tile_mask: BoolArray, region: Slices) -> FloatArray:
        offset = int(tile_indices[0, 0])
        rows = _mark_missing(ranges, tile, offset, *tile_mask)
        list(thread_map(partial(inpaint_row, rows, offset, region[0]), range(len(rows)), options.n_jobs))
        return rows[:, region[0]].T

    return TilePlan(
        inpaint_tile,
        [HALO_SEGMENTS * segment_length],
        tile_shape=[AUDIO_TILE_BASE_HOPS * audio_hop if audio_hop else SERIES_TILE_LENGTH],
        accepts_region=True,
        n_jobs=options.n_jobs,
        label="inpainting",
    )


def _mark_missing(ranges: IntArray, tile: Array, offset: int, mask: BoolArray | None = None) -> FloatArray:
    """Return the rows of a `tile` that starts at sample `offset`, with NaN in `ranges` and under `mask`."""
    marked = tile.astype(get_float_dtype(tile.dtype))
    if mask is not None:
        np.copyto(marked, np.nan, where=mask)
    for start, stop in ranges[(ranges[:, 0] < offset + len(tile)) & (ranges[:, 1] > offset)] - offset:
        marked[max(start, 0) : stop] = np.nan
    return read_rows(marked, 0, len(marked), allow_nan=True)


def _scan_trend(source: ArraySource, mask: ArraySource | None, ranges: IntArray, segment_length: int) -> CoarseTrend:
    """Return the trend of `source`. Raise ValueError if a channel has no known sample."""
    n_samples, n_channels = source.shape
    block_length = segment_length * max(1, SCAN_BLOCK_VALUES // (segment_length * n_channels))
    counts, times, values = np.zeros((3, n_channels, -(-n_samples // segment_length)))
    for offset in range(0, n_samples, block_length):
        span = slice(offset, min(offset + block_length, n_samples))
        rows = _mark_missing(ranges, np.asarray(source[span]), offset, None if mask is None else np.asarray(mask[span]))
        for start in range(0, rows.shape[1], segment_length):
            segment = rows[:, start : start + segment_length]
            is_missing = np.isnan(segment)
            index = (offset + start) // segment_length
            counts[:, index] = segment.shape[1]
            times[:, index] = (segment.shape[1] - 1) / 2
            if is_missing.any():
                segment[is_missing] = 0
                counts[:, index] -= is_missing.sum(axis=1)
                times[:, index] = ~is_missing @ np.arange(segment.shape[1], dtype=float) / counts[:, index].clip(1)
            values[:, index] = segment.sum(axis=1, dtype=float) / counts[:, index].clip(1)
    if not counts.any(axis=1).all():
        raise ValueError("every sample of a channel is missing; check whether the mask is inverted")
    return CoarseTrend(segment_length, counts, times + segment_length * np.arange(counts.shape[1]), values)


def fill_gaps(
    row: FloatArray,
    n_iterations: int,
    base_hop: int | None,
    region: slice | None = None,
    mixture: Mixture | None = None,
    sample_rate: float | None = None,
) -> None:
    """Replace NaN in `row`, of shape (n_samples,), in place.

    Parameters
    ----------
    row : ndarray
    n_iterations : int
    base_hop : int or None
        The unit of the frame lengths. None interpolates linearly.
    region : slice, optional
        Gaps far from it are interpolated linearly.
    mixture : Mixture, optional
        The prior, for a signal at `sample_rate`. By default `AdaptiveWienerDenoiser`.
    sample_rate : float, optional
    """
    missing = np.isnan(row)
    if not missing.any() or missing.all():
        row[missing] = 0
        return
    row[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), row[~missing])
    if base_hop is None:
        return
    sigmas = np.geomspace(*SIGMA_RANGE, n_iterations) * math.sqrt(base_hop)
    context_length = get_context_length(base_hop)
    for span in iter_damaged_spans(missing, context_length, region):
        samples = row[span]
        is_gap = missing[span]
        trend = _fit_trend(samples, is_gap, context_length) if mixture is None else np.zeros_like(samples)
        detail = samples - trend
        peak = measure_peak(detail)
        scale = peak * float(scale_to_float32(detail, peak)[~is_gap].std())
        if scale > 0:
            signal = scale_to_float32(detail, scale)
            if mixture is None:
                denoise: DenoiseFunction = AdaptiveWienerDenoiser(base_hop).denoise
            else:
                denoise = build_mixture_denoiser(mixture, sample_rate, signal, 1 / scale)
            fidelity = BoxConstraint(signal, np.where(is_gap, -np.inf, signal), np.where(is_gap, np.inf, signal))
            samples[is_gap] = trend[is_gap] + solve_span(fidelity, denoise, sigmas)[is_gap] * row.dtype.type(scale)


def _fit_trend(samples: FloatArray, missing: BoolArray, segment_length: int) -> FloatArray:
    """Return the polyline through the centroids of the known samples in each segment. A long gap decays to it."""
    known = np.flatnonzero(~missing)
    counts, times, sums = (np.bincount(known // segment_length, weights) for weights in (None, known, samples[known]))
    is_used = counts > 0
    trend = np.interp(np.arange(len(samples)), times[is_used] / counts[is_used], sums[is_used] / counts[is_used])
    return trend.astype(samples.dtype)


def _select_base_hop(row: FloatArray, rng: np.random.Generator) -> int | None:
    """Return the `base_hop` that best fills validation gaps, with the real gaps' lengths, in the most complete part."""
    missing = np.isnan(row)
    known_counts = np.add.reduceat(~missing, range(0, len(row), VALIDATION_LENGTH), dtype=int)
    reference = row[VALIDATION_LENGTH * int(known_counts.argmax()) :][:VALIDATION_LENGTH]
    lengths = np.diff(np.flatnonzero(np.diff(missing, prepend=False, append=False)))[::2]
    lengths = lengths.clip(max=len(reference) // 8 + 1)
    damaged = reference.copy()
    for length in rng.choice(lengths, int(np.clip(len(reference) / (10 * lengths.mean()), 1, MAX_VALIDATION_GAPS))):
        damaged[rng.integers(len(reference) - length + 1) :][:length] = np.nan
    peak = measure_peak(np.nan_to_num(reference))

    def compute_error(base_hop: int | None) -> float:
        estimate = damaged.copy()
        fill_gaps(estimate, VALIDATION_ITERATIONS, base_hop)
        return float(np.nansum(((estimate - reference) / peak) ** 2))

    candidates = [hop for hop in SERIES_BASE_HOPS if hop == 1 or get_context_length(hop) <= len(reference)]
    return min([None, *candidates], key=compute_error)
