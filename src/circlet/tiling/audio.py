"""Tiled access to audio and time series, in memory that does not grow with their length.

A source has the shape (n_samples, n_channels). The 1-D algorithms work on its transpose, called rows: one contiguous
row per channel.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from circlet.tiling.plan import TilePlan
from circlet.utils.types import Array, ArraySource, FloatArray, Slices
from circlet.utils.validation import check_finite, check_positive, get_float_dtype

MIN_AUDIO_RATE = 2000
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 1024
MAX_EXCERPTS = 16
MAX_EXCERPT_VALUES = 1 << 22  # in all excerpts together


def check_source(source: ArraySource, sample_rate: float | None) -> None:
    """Raise ValueError if `source`, of shape (n_samples, n_channels), or `sample_rate` is outside the limits."""
    n_samples, n_channels = source.shape
    if sample_rate is not None and check_positive(sample_rate, "sample_rate") > MAX_SAMPLE_RATE:
        raise ValueError(
            f"sample_rate is {sample_rate}, which exceeds the limit of {MAX_SAMPLE_RATE} Hz; omit it for a time series"
        )
    if not n_samples or not n_channels:
        raise ValueError("the signal has no samples")
    if n_channels > MAX_CHANNELS:
        raise ValueError(
            f"the signal has {n_channels} channels of {n_samples} samples, and the limit is {MAX_CHANNELS} channels; "
            "check channel_axis"
        )


def get_audio_rate(sample_rate: float | None) -> float | None:
    """Return `sample_rate`, or None if it is too low for audio: the signal is then a time series."""
    return sample_rate if sample_rate is not None and sample_rate >= MIN_AUDIO_RATE else None


def read_rows(source: ArraySource, start: int, stop: int, *, allow_nan: bool = False) -> FloatArray:
    """Return a float copy of ``source[start:stop]``, of shape (n_channels, n). Reject non-finite samples."""
    samples = np.asarray(source[start:stop])
    rows = samples.T.astype(get_float_dtype(samples.dtype), order="C")
    check_finite(rows, allow_nan=allow_nan)
    return rows


def read_excerpts(source: ArraySource, excerpt_length: int) -> FloatArray:
    """Return all of a short source, or else evenly spaced excerpts, joined as (n_channels, n). NaN is allowed."""
    n_samples, n_channels = source.shape
    n_excerpts = max(1, min(MAX_EXCERPTS, MAX_EXCERPT_VALUES // (excerpt_length * n_channels)))
    if n_samples <= n_excerpts * excerpt_length:
        return read_rows(source, 0, n_samples, allow_nan=True)
    starts = ((np.arange(n_excerpts) + 0.5) / n_excerpts * (n_samples - excerpt_length)).astype(int).tolist()
    return np.hstack([read_rows(source, start, start + excerpt_length, allow_nan=True) for start in starts])


def parse_time_range(seconds: Sequence[float], sample_rate: float | None, n_samples: int, name: str) -> tuple[int, int]:
    """Return the range of samples that a time range overlaps.

    Parameters
    ----------
    seconds : (start, stop)
        In samples if `sample_rate` is None.
    sample_rate : float or None
    n_samples : int
        The length of the signal.
    name : str
        The parameter to name in an error.
    """
    rate = sample_rate or 1.0
    if np.shape(seconds) != (2,) or not 0 <= seconds[0] < seconds[1] or seconds[0] * rate >= n_samples:
        unit = "samples" if sample_rate is None else "s"
        raise ValueError(
            f"{name} has the range {seconds}; pass an increasing (start, stop) within 0 to {n_samples / rate:g} {unit}"
        )
    return math.floor(round(seconds[0] * rate, 6)), math.ceil(round(min(seconds[1] * rate, n_samples), 6))


def make_audio_plan(
    function: Callable[..., Array],
    source: ArraySource,
    *,
    tile_length: int,
    halo: int,
    alignment: int = 1,
    n_outputs: int | None = None,
    allow_nan: bool = False,
    n_jobs: int | None,
    label: str,
) -> TilePlan:
    """Return the plan that runs a channel-first function on a source of shape (n_samples, n_channels).

    Parameters
    ----------
    function : callable
        ``function(rows, region, *auxiliary_rows)``. `rows` is a writable float copy of one tile, of shape
        (n_channels, n), and `region` is a slice. It returns the result for that region only: (n_channels, n_region),
        or (n_outputs, n_channels, n_region).
    source : ArraySource
    tile_length, halo, alignment : int
        In samples.
    n_outputs : int, optional
    allow_nan : bool
        Whether NaN is valid input. Infinity never is.
    n_jobs : int or None
    label : str
    """

    def run_tile(tile: Array, *auxiliaries: Array, region: Slices) -> Array:
        rows = read_rows(tile, 0, len(tile), allow_nan=allow_nan)
        return function(rows, region[0], *(array.T for array in auxiliaries)).swapaxes(-1, -2)

    output_shape = None if n_outputs is None else (n_outputs, *source.shape)
    return TilePlan(
        run_tile,
        [halo],
        [alignment],
        output_shape,
        tile_shape=[tile_length],
        accepts_region=True,
        n_jobs=n_jobs,
        label=label,
    )


def measure_peak(signal: Array) -> float:
    """Return the maximum magnitude, or 1 for silence. Divided by it, any signal and its squares fit in float32."""
    return max(float(signal.max()), -float(signal.min())) or 1.0


def scale_to_float32(signal: Array, scale: float) -> FloatArray:
    """Return ``signal / scale`` as float32."""
    return (signal / scale).astype(np.float32, copy=False)
