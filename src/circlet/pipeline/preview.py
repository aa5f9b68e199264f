"""Apply a task to a crop or an excerpt, and save a figure of the input, the output and the residual."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.io import registry
from circlet.io.signal_file import ReadOptions, SignalFile
from circlet.pipeline import comparison, video
from circlet.pipeline.jobs import Job
from circlet.pipeline.missing import resize_nearest
from circlet.pipeline.process import describe_signal
from circlet.pipeline.raw import PATTERN_PERIOD, interpolate_raw, is_raw
from circlet.pipeline.regions import build_developed_template, center_region, crop_signal, get_times, resolve_time_range
from circlet.pipeline.result import FileResult
from circlet.pipeline.table import split_series
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.utils.types import Array

_AUDIO_SECONDS = 4
_SERIES_LENGTH = 2048
_MAX_TIME = 1e20
_VOLUME_DEPTH = 8
_VOLUME_SIDE_RATIO = 0.25
_MAX_DISPLAYED_CHANNELS = 3


def write_preview(
    job: Job, task: Task, read_options: ReadOptions, position: Sequence[float] | None, result: FileResult
) -> None:
    """Write the figure for `job` to its output path.

    Parameters
    ----------
    position : sequence of float, optional
        The center: a time for audio and time series, and otherwise an index on each of the last signal and batch axes.
    """
    if task.restores_frames() and video.has_video(job.input_path):
        task = task.get_frame_task()
        signal = video.read_video_frame(job.input_path)
        result.add("the middle frame alone")
    else:
        signal = registry.read_signal(job.input_path, read_options)
    describe_signal(signal, result)
    source = split_series(task.prepare_signal(signal, job))[0]
    signal = build_developed_template(source)
    center = task.find_preview_center(signal, job) if position is None else _resolve_position(signal, position)
    region = center_region(signal.samples.shape, center, _choose_crop_shape(signal, task))
    with ExitStack() as resources:
        if is_raw(source):
            region = tuple(slice(span.start - span.start % PATTERN_PERIOD, span.stop) for span in region)
            mosaic = crop_signal(source, region[:2])
            before = interpolate_raw(mosaic)
            (after,) = task.apply_to_raw(mosaic, TaskContext(job, result, signal, region, resources))
        else:
            before = crop_signal(signal, region)
            before = replace(before, samples=np.asarray(before.samples))
            (after,) = task.apply(before, TaskContext(job, result, signal, region, resources))
        samples = np.asarray(after.samples) if hasattr(after.samples, "shape") else np.concatenate(list(after.samples))
    bounds = {letter: (span.start, span.stop) for letter, span in zip(signal.axes, region, strict=True)}
    bounds.pop("C", None)
    caption = _format_region(signal, bounds)
    result.add(f"preview of {caption}", preview_region=[(span.start, span.stop) for span in region])
    center_offsets = [index - span.start for index, span in zip(center, region, strict=True)]
    _draw_figure(job.output_paths[0], before, samples, center_offsets, caption)


def _resolve_position(signal: SignalFile, position: Sequence[float]) -> tuple[int, ...]:
    if signal.n_axes == 1:
        if len(position) > 1:
            raise ValueError(f"--preview-at has {len(position)} values; pass one time")
        try:
            return tuple(span.start for span in resolve_time_range(signal, (position[0], _MAX_TIME)))
        except ValueError:
            raise ValueError(f"ends before --preview-at {position[0]:g}; check its length and units") from None
    shape = signal.samples.shape
    axes = [axis for axis, letter in enumerate(signal.axes) if letter != "C"]
    if not 2 <= len(position) <= len(axes):
        raise ValueError(f"--preview-at must be {','.join(signal.axes.replace('C', ''))}, or at least the last two")
    center = [length // 2 for length in shape]
    for axis, index in zip(axes[-len(position) :], position, strict=True):
        if index >= shape[axis]:
            raise ValueError(f"--preview-at has {signal.axes[axis]}={index:g}, but that axis has length {shape[axis]}")
        center[axis] = int(index)
    return tuple(center)


def _choose_crop_shape(signal: SignalFile, task: Task) -> list[int]:
    side = max(16, round(task.get_preview_side() / task.get_scale_factor()))
    if signal.n_axes == 1:
        side = _AUDIO_SECONDS * signal.sample_rate if signal.sample_rate else _SERIES_LENGTH
    elif signal.n_axes == 3:
        side = round(side * _VOLUME_SIDE_RATIO)
    size_by_letter = {"X": side, "Y": side, "Z": _VOLUME_DEPTH, "T": 1}
    return [size_by_letter.get(letter, n) for letter, n in zip(signal.axes, signal.samples.shape, strict=True)]


def _format_region(signal: SignalFile, bounds: dict[str, tuple[int, int]]) -> str:
    start, stop = bounds.get("X", (0, 0))
    if signal.sample_rate:
        return f"{start / signal.sample_rate:.2f}-{stop / signal.sample_rate:.2f} s"
    if (times := get_times(signal)) is not None:
        return f"times {times[start]:.10g} to {times[stop - 1]:.10g}"
    return " ".join(f"{letter} {start}:{stop}" for letter, (start, stop) in bounds.items())


def _draw_figure(path: Path, before: SignalFile, after: Array, center: Sequence[int], caption: str) -> None:
    if before.n_axes == 1:
        original, restored = (_select_view(samples, before.axes, center, "X") for samples in (before.samples, after))
        if before.sample_rate:
            figure = comparison.draw_spectrograms(original, restored, before.sample_rate, caption)
        else:
            figure = comparison.draw_curves(original, restored, caption)
    else:
        enlarged = resize_nearest(before.samples, after.shape)
        ratios = np.divide(after.shape, before.samples.shape)
        center = [int(index * ratio) for index, ratio in zip(center, ratios, strict=True)]
        shown_axes = "".join(letter for letter in before.axes if letter in "XYZ")[-2:]
        if {"X", "Y"} <= set(before.axes):
            shown_axes = "YX"
        original, restored = (_select_view(samples, before.axes, center, shown_axes) for samples in (enlarged, after))
        # Colors need one range for all channels; measurements are stretched channel by channel.
        white_level = 255 if before.stored_dtype == np.uint8 else before.white_level
        is_rgb = original.shape[-1] == 3 and before.axes == "YXC"
        value_range = (0, min(white_level, 2 * np.nanmax(restored))) if is_rgb and white_level else None
        figure = comparison.draw_images(original, restored, caption, value_range)
    comparison.save_figure(figure, path)


def _select_view(samples: Array, axes: str, center: Sequence[int], shown_axes: str) -> Array:
    """Return the section through `center` with the shape (*shown_axes, n_channels), as floats."""
    if "C" not in axes:
        samples = samples[..., None]
        axes += "C"
    kept_axes = shown_axes + "C"
    index = tuple(slice(None) if letter in kept_axes else center[axis] for axis, letter in enumerate(axes))
    remaining = [letter for letter in axes if letter in kept_axes]
    view = samples[index].transpose([remaining.index(letter) for letter in kept_axes])
    return view[..., :_MAX_DISPLAYED_CHANNELS].astype(float)
