"""The anomaly scoring task, whose output is a heat map or an array of scores."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import circlet
from circlet.io import registry
from circlet.io.signal_file import FileFormatError, SignalFile, WriteOptions
from circlet.pipeline import comparison
from circlet.pipeline.backend import get_axis_keywords
from circlet.pipeline.raw import interpolate_raw, is_raw
from circlet.pipeline.regions import get_times
from circlet.pipeline.result import FileResult
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.utils.types import Array, Shape

_FLOAT_OPTIONS = WriteOptions(dtype=np.dtype(np.float32))


@dataclass(frozen=True)
class AnomalyTask(Task):
    """Score each sample against `examples`, the backend's mixture, or the signal itself.

    Attributes
    ----------
    examples : tuple of arrays, each of shape (*signal_shape, n_channels)
    example_white_level : float, optional
        If the signal has another white level, it is converted to this one.
    threshold : float
        The score from which a sample counts as anomalous, and the middle of the heat map's color scale.
    """

    examples: tuple[Array, ...] = ()
    example_white_level: float | None = None
    patch_shape: Shape | None = None
    threshold: float = 6.0
    default_format = "png"

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        """Return the scores, repeated for each channel; `convert_output` removes that axis."""
        samples = signal.load_samples()
        if self.example_white_level and signal.white_level not in (None, self.example_white_level):
            samples = samples * np.float32(self.example_white_level / signal.white_level)
        item_axes = signal.axes.replace("T", "")
        channel_index = item_axes.find("C")
        if any(example.ndim != signal.n_axes + 1 for example in self.examples):
            raise ValueError(f"has {signal.n_axes} signal axes, unlike the files in --good")
        if channel_index < 0 and any(example.shape[-1] > 1 for example in self.examples):
            raise ValueError("has one channel, but the files in --good have several")
        examples = [
            example[..., 0] if channel_index < 0 else np.moveaxis(example, -1, channel_index)
            for example in self.examples
        ]
        patch_shape = self.patch_shape
        if patch_shape is not None and len(patch_shape) == 1:
            patch_shape *= signal.n_axes
        scores = circlet.score_anomalies(
            samples,
            examples or self.backend.model or "self",
            patch_shape=patch_shape,
            random_state=self.backend.random_state,
            n_jobs=self.backend.n_jobs,
            **get_axis_keywords(signal),
        )
        self._report_peak(scores, signal, context.result)
        if "C" in signal.axes:
            scores = np.broadcast_to(np.expand_dims(scores, signal.channel_axis), samples.shape)
        return [replace(signal, samples=scores)]

    def check_output(self, signal: SignalFile, path: Path, options: WriteOptions) -> None:
        file_format = registry.get_format(path)
        if file_format is None or file_format.kind in ("audio", "video"):
            raise ValueError(
                f"scores cannot be stored in {path.name}; write .png for a heat map, or .tif, .npy or .csv"
            )
        if _is_heat_map_path(path) and signal.axes.replace("C", "") not in ("X", "YX"):
            raise ValueError(f"has the axes {signal.axes}, but a heat map shows one image; write .tif or .npy")
        if not _is_heat_map_path(path):
            registry.check_writable(self.convert_output(signal, _build_zeros(signal), path), path, options)

    def convert_output(self, signal: SignalFile, output: SignalFile, path: Path) -> SignalFile:
        if is_raw(signal):
            signal = interpolate_raw(signal)
        scores = output.samples
        if "C" in signal.axes:
            scores = np.moveaxis(scores, signal.channel_axis, 0)[0]
        if _is_heat_map_path(path):
            samples = signal.load_samples()
            gray = samples.mean(axis=signal.channel_axis, dtype=np.float32) if "C" in signal.axes else samples
            draw = comparison.draw_score_curve if signal.n_axes == 1 else comparison.draw_heat_map
            return SignalFile(np.asarray(draw(gray, scores, self.threshold)), "YXC", np.dtype(np.uint8))
        if signal.n_axes > 1 and "C" not in signal.axes:  # the metadata keeps the scores aligned with the input
            aligned = replace(output, stored_dtype=np.dtype(np.float32))
            with suppress(FileFormatError):
                registry.check_writable(aligned, path, _FLOAT_OPTIONS)
                return aligned
        return SignalFile(scores, signal.axes.replace("C", ""), np.dtype(np.float32))

    def _report_peak(self, scores: Array, signal: SignalFile, result: FileResult) -> None:
        index = tuple(map(int, np.unravel_index(np.nanargmax(scores), scores.shape)))
        position = " ".join(
            f"{letter} {value}" for letter, value in zip(signal.axes.replace("C", ""), index, strict=True)
        )
        if signal.sample_rate:
            position = f"{index[0] / signal.sample_rate:.3f} s"
        elif (times := get_times(signal)) is not None:
            position = f"time {times[index[0]]:.10g}"
        fraction = np.count_nonzero(scores > self.threshold) / np.count_nonzero(~np.isnan(scores))
        result.add(f"highest score {scores[index]:.1f} at {position}", max_score=scores[index], max_index=index)
        result.add(f"{100 * fraction:.3g}% above {self.threshold:g}", anomalous_fraction=fraction)


def _is_heat_map_path(path: Path) -> bool:
    return path.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def _build_zeros(signal: SignalFile) -> SignalFile:
    return replace(signal, samples=np.broadcast_to(np.float32(0), signal.samples.shape))
