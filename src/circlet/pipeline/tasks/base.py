"""The interface between a task and the code that reads, previews and writes files."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

import circlet
from circlet.io import registry
from circlet.io.signal_file import SignalFile, WriteOptions, report_note
from circlet.pipeline import video
from circlet.pipeline.backend import Backend
from circlet.pipeline.jobs import Job
from circlet.pipeline.missing import fill_by_reflection, find_nan_mask, resize_nearest
from circlet.pipeline.raw import develop_raw
from circlet.pipeline.regions import get_full_region
from circlet.pipeline.result import FileResult, format_count
from circlet.utils.axes import Axes
from circlet.utils.backend import is_dask_array
from circlet.utils.types import Array, Slices

if TYPE_CHECKING:
    from circlet.io.video.video import FrameFilter


@dataclass(frozen=True)
class TaskContext:
    """What a task may use besides its signal.

    Attributes
    ----------
    full_signal : SignalFile
        The signal that masks and time ranges refer to.
    region : tuple of slice
        The part of `full_signal` that the task is applied to: all of it, except in a preview.
    resources : ExitStack
        Closed after the outputs are written.
    is_extra_signal : bool
        Whether the signal is one of the file's `extra_signals`.
    """

    job: Job
    result: FileResult
    full_signal: SignalFile
    region: Slices
    resources: ExitStack
    is_extra_signal: bool = False


@dataclass(frozen=True)
class Task(ABC):
    """A command's operation on one signal, with its parsed options."""

    backend: Backend
    removes_content: ClassVar[bool] = False  # if so, thumbnails of the input are not copied
    default_format: ClassVar[str | None] = None  # in an output directory; None is the format of each input

    @abstractmethod
    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        """Return one signal per stem suffix. Its samples may be lazy: a Dask array or an iterator of audio blocks."""

    def apply_to_raw(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        """Develop a camera RAW `signal`, and apply the task. `context` describes the developed image."""
        return self.apply(develop_raw(signal, self.backend), context)

    def prepare_signal(self, signal: SignalFile, job: Job) -> SignalFile:
        """Return the file's signal as it is to be split into series, cropped and passed to `apply`."""
        return signal

    def check_output(self, signal: SignalFile, path: Path, options: WriteOptions) -> None:
        """Raise ValueError if the output for `signal` cannot be written at `path`."""
        registry.check_writable(replace(signal, scale_factor=self.get_scale_factor()), path, options)

    def convert_output(self, signal: SignalFile, output: SignalFile, path: Path) -> SignalFile:
        """Return what is written at `path` for the merged `output` of the file's `signal`."""
        return output

    def get_scale_factor(self) -> float:
        """Return the output's size over the input's, along each signal axis."""
        return 1

    def get_stem_suffixes(self) -> tuple[str, ...]:
        """Return what each output appends to the stem of the output path."""
        return ("",)

    def get_preview_side(self) -> int:
        """Return the side, in output pixels, of an image crop that this task restores in well under a second."""
        return 192

    def find_preview_center(self, signal: SignalFile, job: Job) -> tuple[int, ...]:
        """Return the index, on each axis of `signal`, at which a preview is centered by default."""
        return tuple(length // 2 for length in signal.samples.shape)

    def restores_frames(self) -> bool:
        """Return whether the task applies to the frames of a video. If not, it applies to the audio."""
        return False

    def get_frame_task(self) -> "Task":
        """Return the task for one frame of a video."""
        return self

    def get_audio_task(self) -> "Task | None":
        """Return the task for the audio of a video whose frames are restored, or None to copy the audio."""
        return None

    def build_frame_filter(self, job: Job) -> "FrameFilter":
        """Return the filter for the frames of the job's video. By default each frame is restored alone."""

        def restore_frame(frame: SignalFile) -> SignalFile:
            context = TaskContext(job, FileResult(), frame, get_full_region(frame), ExitStack())
            return self.get_frame_task().apply(frame, context)[0]

        return video.build_frame_filter(restore_frame)

    def preserve_missing(
        self, signal: SignalFile, restore: Callable[[SignalFile], Array], *, reflect: bool = False
    ) -> Array:
        """Return ``restore(signal)``. Missing samples are filled before the call, and are NaN again in the result.

        With `reflect`, or if it is not in memory, an image or a volume is filled by reflection instead of inpainting.
        """
        is_lazy = is_dask_array(signal.samples)
        missing = (
            np.isnan(signal.samples) if is_lazy and signal.samples.dtype.kind == "f" else find_nan_mask(signal.samples)
        )
        if missing is None or not (count := int(missing.sum())):
            return restore(signal)
        report_note(f"{format_count(count, 'missing sample')} kept; circlet inpaint fills them")
        if signal.n_axes > 1 and (reflect or is_lazy):
            axes = Axes.from_shape(missing.shape, signal.channel_axis, signal.batch_axes)
            filled = fill_by_reflection(signal.samples, axes)
        else:
            filled = self.backend.run_task(circlet.inpaint, signal, missing)
        restored = restore(replace(signal, samples=filled))
        return np.where(resize_nearest(missing, restored.shape), np.nan, restored)
