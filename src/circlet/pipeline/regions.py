"""Index ranges of a file's signal: time ranges, and the region of a preview."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.io.signal_file import SignalFile
from circlet.pipeline.raw import PATTERN_PERIOD, interpolate_raw, is_raw
from circlet.utils.types import Array, Slices

TimeRange = tuple[float, float]


def get_full_region(signal: SignalFile) -> Slices:
    """Return slices with explicit bounds that select all of `signal`."""
    return tuple(slice(0, length) for length in signal.samples.shape)


def resolve_time_range(signal: SignalFile, time_range: TimeRange) -> Slices:
    """Return the region of `time_range`: in seconds for audio, in a table's time column, and otherwise in samples."""
    if signal.n_axes != 1:
        raise ValueError("has no time axis; time ranges are for audio and time series")
    axis = signal.axes.index("X")
    times = get_times(signal)
    if times is None:
        start, stop = (round(bound * (signal.sample_rate or 1)) for bound in time_range)
    else:
        indices = np.flatnonzero((times >= time_range[0]) & (times < time_range[1]))
        start, stop = (int(indices[0]), int(indices[-1]) + 1) if indices.size else (0, 0)
    stop = min(stop, signal.samples.shape[axis])
    if start >= stop:
        raise ValueError(f"has no samples in the range {time_range[0]:g}-{time_range[1]:g}; check its length and units")
    region = list(get_full_region(signal))
    region[axis] = slice(start, stop)
    return tuple(region)


def get_times(signal: SignalFile) -> Array | None:
    """Return the numeric time column of a table, or None."""
    return getattr(signal.metadata, "times", None)


def center_region(shape: Sequence[int], center: Sequence[int], size: Sequence[int]) -> Slices:
    """Return slices of at most `size` around `center`, shifted to lie inside `shape`."""
    slices = []
    for length, index, max_length in zip(shape, center, size, strict=True):
        start = max(0, min(index - max_length // 2, length - max_length))
        slices.append(slice(start, min(start + max_length, length)))
    return tuple(slices)


def build_developed_template(signal: SignalFile) -> SignalFile:
    """Return `signal` or, for camera RAW, a signal of zeros with the shape and metadata of the developed image."""
    if not is_raw(signal):
        return signal
    corner = interpolate_raw(replace(signal, samples=signal.samples[:PATTERN_PERIOD, :PATTERN_PERIOD]))
    shape = (*signal.samples.shape[:2], *corner.samples.shape[2:])
    return replace(corner, samples=np.broadcast_to(np.float32(0), shape))


def crop_signal(signal: SignalFile, region: Slices) -> SignalFile:
    """Return `region` of `signal`. Its metadata still describes the full signal, so it is not for writing."""
    if signal.sample_rate:  # an audio source is indexed along time only
        return replace(signal, samples=signal.samples[region[0]])
    return replace(signal, samples=signal.samples[region])
