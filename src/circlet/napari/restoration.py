"""One cancellable run of a task on a layer's data. This module imports neither Qt nor napari."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from circlet.io.signal_file import SignalFile, check_size, quantize_samples
from circlet.pipeline.jobs import Job
from circlet.pipeline.process import apply_task
from circlet.pipeline.result import FileResult
from circlet.pipeline.tasks.base import Task
from circlet.utils.progress import use_progress_reporter
from circlet.utils.types import Array, ArraySource, Slices
from circlet.utils.validation import get_float_dtype

Item = TypeVar("Item")


class _CancelledError(Exception):
    """Unwinds the task after `Restoration.cancel`."""


@dataclass
class Restoration:
    """A task on `region` of `source`. `run` is for a worker thread; the other members may be used from any thread.

    Attributes
    ----------
    axes : str
        As in `SignalFile`.
    mask : array, optional
        Nonzero where samples are missing. It has the last axes of `source` except for RGB, as napari aligns layers.
    is_rgb : bool
        Whether the last axis is RGB or RGBA. Alpha passes through, and the result keeps the dtype of `source`.
    progress : float or None
        The completed fraction, or None before the first tile or batch item is complete.
    """

    task: Task
    source: ArraySource
    axes: str
    region: Slices
    mask: ArraySource | None = None
    is_rgb: bool = False
    result: FileResult = field(default_factory=FileResult)
    progress: float | None = None
    _cancel_event: threading.Event = field(default_factory=threading.Event)
    _is_tracking: bool = False

    def cancel(self) -> None:
        """Stop `run` before its next tile or batch item."""
        self._cancel_event.set()

    def is_cancelled(self) -> bool:
        """Return whether `cancel` was called."""
        return self._cancel_event.is_set()

    def run(self) -> Array | None:
        """Return the restored region, or None if it was cancelled."""
        check_size(tuple(span.stop - span.start for span in self.region))
        pixels = np.asarray(self.source[self.region])
        samples = pixels[..., :3] if self.is_rgb else pixels
        if self.mask is not None:
            missing = self._read_mask(self.mask)
            samples = np.where(missing, np.nan, samples.astype(get_float_dtype(samples.dtype), copy=False))
        signal = SignalFile(samples, self.axes, samples.dtype)
        try:
            with use_progress_reporter(self._track_progress), ExitStack() as resources:
                (output,) = apply_task(self.task, signal, Job(Path(), Path()), self.result, resources)
        except _CancelledError:
            return None
        if self.is_rgb:
            return np.concatenate([quantize_samples(output.samples, pixels.dtype), pixels[..., 3:]], axis=-1)
        return output.samples

    def _read_mask(self, mask: ArraySource) -> Array:
        layer_shape = self.source.shape[:-1] if self.is_rgb else self.source.shape
        if layer_shape[-len(mask.shape) :] != mask.shape:
            raise ValueError(f"the mask has shape {mask.shape}, but the image has {layer_shape}; draw a mask on it")
        missing = np.asarray(mask[self.region[len(layer_shape) - len(mask.shape) : len(layer_shape)]]) != 0
        return missing[..., None] if self.is_rgb else missing

    def _track_progress(self, items: Iterable[Item], total: int | None, label: str) -> Iterator[Item]:
        """Check for cancellation in every loop, and take `progress` from the outermost one."""
        is_outermost = not self._is_tracking and total is not None and total > 1
        self._is_tracking |= is_outermost
        for count, item in enumerate(items, 1):
            if self.is_cancelled():
                raise _CancelledError
            yield item
            if is_outermost and total:
                self.progress = count / total
        if is_outermost:
            self._is_tracking = False
