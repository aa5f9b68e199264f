"""The inpainting task."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import circlet
from circlet.io import masks
from circlet.io.signal_file import SignalFile, report_note
from circlet.io.table.metadata import TableMetadata
from circlet.pipeline.backend import iter_output_blocks
from circlet.pipeline.jobs import Job
from circlet.pipeline.missing import find_nan_mask
from circlet.pipeline.regions import TimeRange, get_full_region, resolve_time_range
from circlet.pipeline.result import format_count, prefix_errors
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.utils.types import Array


@dataclass(frozen=True)
class InpaintTask(Task):
    """Fill NaN, the samples in `time_ranges`, and those that the mask marks.

    Attributes
    ----------
    mask_path : Path, optional
        One file for all inputs, or a directory with one for each. Without it, the mask is the input's transparency.
    """

    mask_path: Path | None = None
    invert_mask: bool = False
    time_ranges: list[TimeRange] = field(default_factory=list)
    removes_content = True

    def restores_frames(self) -> bool:
        return self.mask_path is not None

    def get_frame_task(self) -> Task:
        return replace(self, time_ranges=[])

    def get_audio_task(self) -> Task | None:
        return replace(self, mask_path=None, invert_mask=False) if self.time_ranges else None

    def prepare_signal(self, signal: SignalFile, job: Job) -> SignalFile:
        """Apply the mask of a table as NaN, since its rows may be regrouped and reordered into series."""
        mask = self._load_mask(signal, job) if isinstance(signal.metadata, TableMetadata) else None
        return signal if mask is None else replace(signal, samples=np.where(mask, np.nan, signal.samples))

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        try:
            return [self._inpaint_signal(signal, context).redact_metadata()]
        except ValueError as error:
            if not context.is_extra_signal:
                raise
            report_note(f"a further signal in the file is unchanged, since it {error}")
            return [signal]

    def _inpaint_signal(self, signal: SignalFile, context: TaskContext) -> SignalFile:
        is_full_signal = context.region == get_full_region(context.full_signal)
        is_table = isinstance(signal.metadata, TableMetadata)
        mask = None if is_table else self._load_mask(context.full_signal, context.job)
        if mask is None and is_full_signal and self.backend.can_stream(signal):
            return self._inpaint_stream(signal, context)
        missing = self._combine_masks(signal, mask, context)
        if missing is not None:
            count = int(np.count_nonzero(missing))
            message = f"{count:,} filled ({100 * count / missing.size:.3g}%)" if count else "nothing to fill"
            context.result.add(message, n_missing=count)
        elif signal.stored_dtype.kind != "f" or isinstance(
            signal.samples, np.ndarray
        ):  # else NaN is found tile by tile
            if signal.n_axes > 1:
                raise ValueError("has no samples marked as missing; pass --mask FILE")
            context.result.add("nothing to fill", n_missing=0)
        filled = replace(signal, samples=self.backend.run_task(circlet.inpaint, signal, missing))
        if is_full_signal and self._allows_alpha_mask(context.job):
            _, opaque = masks.extract_alpha_mask(signal)
            return replace(filled, metadata=opaque.metadata)
        return filled

    def find_preview_center(self, signal: SignalFile, job: Job) -> tuple[int, ...]:
        """Return the middle of the first time range, or else the median missing sample in C order."""
        if self.time_ranges:
            return tuple((span.start + span.stop) // 2 for span in resolve_time_range(signal, self.time_ranges[0]))
        missing = None if isinstance(signal.metadata, TableMetadata) else self._load_mask(signal, job)
        if missing is None:
            missing = find_nan_mask(signal.samples)
        if missing is None or not missing.any():
            return super().find_preview_center(signal, job)
        indices = np.flatnonzero(missing)
        return tuple(map(int, np.unravel_index(indices[len(indices) // 2], missing.shape)))

    def _allows_alpha_mask(self, job: Job) -> bool:
        return self.mask_path is None or job.find_paired_file(self.mask_path).resolve() == job.input_path.resolve()

    def _load_mask(self, signal: SignalFile, job: Job) -> Array | None:
        """Return the mask from alpha or from the file, broadcastable to the shape of `signal`."""
        if self._allows_alpha_mask(job):
            mask, _ = masks.extract_alpha_mask(signal, self.invert_mask)
            if mask is not None:
                return mask
        if self.mask_path is not None:
            path = job.find_paired_file(self.mask_path)
            with prefix_errors(path):
                mask = masks.read_mask(path, signal)
            return masks.broadcast_mask(mask ^ self.invert_mask, signal)
        if self.invert_mask:
            raise ValueError("has no transparent pixels for --invert-mask to invert; pass --mask FILE")
        return None

    def _combine_masks(self, signal: SignalFile, mask: Array | None, context: TaskContext) -> Array | None:
        """Return the union of `mask`, the time ranges and NaN, on `context.region`; None if there is none of them."""
        parts = [find_nan_mask(signal.samples)]
        if mask is not None:
            spans = zip(context.region, mask.shape, strict=True)
            parts.append(mask[tuple(span if length > 1 else slice(None) for span, length in spans)])
        if self.time_ranges:
            in_range = np.zeros(signal.samples.shape, bool)
            for time_range in self.time_ranges:
                pairs = zip(resolve_time_range(context.full_signal, time_range), context.region, strict=True)
                offsets = [(span.start - origin.start, span.stop - origin.start) for span, origin in pairs]
                in_range[tuple(slice(max(start, 0), max(stop, 0)) for start, stop in offsets)] = True
            parts.append(in_range)
        union = None
        for part in parts:
            if part is not None:
                union = part if union is None else union | part
        return union

    def _inpaint_stream(self, signal: SignalFile, context: TaskContext) -> SignalFile:
        from circlet.tasks.audio.inpaint import SampleIndices, plan_audio_inpaint

        can_store_nan = getattr(signal.metadata, "subtype", None) in ("FLOAT", "DOUBLE")
        if not self.time_ranges and not can_store_nan:
            raise ValueError("has no samples marked as missing; pass --range START-STOP or --mask FILE")
        sources = (signal.samples, SampleIndices(signal.samples.shape[0]))
        options = self.backend.build_task_options(signal)
        blocks = iter_output_blocks(
            plan_audio_inpaint(signal.sample_rate, options, self.time_ranges, *sources), *sources
        )
        message = f"{format_count(len(self.time_ranges), 'range')} filled" if self.time_ranges else ""
        context.result.add(message, ranges=self.time_ranges)
        return replace(signal, samples=blocks)
