"""The tasks for audio and time series only: declipping, declicking and source separation."""

from dataclasses import dataclass, replace

import numpy as np

from circlet.io.audio.metadata import AudioMetadata
from circlet.io.audio.source import BlockSpool
from circlet.io.signal_file import SignalFile
from circlet.pipeline.backend import iter_output_blocks
from circlet.pipeline.table import get_sample_columns, replace_sample_columns
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.tiling.execute import collect_tiles
from circlet.utils.files import open_temporary_file


@dataclass(frozen=True)
class DeclipTask(Task):
    """Restore clipped peaks. `clip_levels` is one magnitude or (low, high); by default the levels are detected."""

    clip_levels: float | tuple[float, ...] | None = None

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        from circlet.operators.clipping import Clipping, find_clipping
        from circlet.tasks.audio.declip import plan_declip

        source = get_sample_columns(signal)
        if self.clip_levels is None:
            clipping = find_clipping(source)
            bounds = np.concatenate([clipping.low, clipping.high])
            levels = ", ".join(dict.fromkeys(f"{bound:.3g}" for bound in bounds[np.isfinite(bounds)]))
            message = f"{100 * clipping.fraction:.3g}% clipped (at {levels})" if clipping else "no clipping found"
            context.result.add(message, clipped_share=clipping.fraction, clip_low=clipping.low, clip_high=clipping.high)
        else:
            clipping = Clipping.from_levels(self.clip_levels, source.shape[1])
        plan = plan_declip(source, signal.sample_rate, self.backend.build_task_options(signal), clipping)
        if isinstance(signal.metadata, AudioMetadata):
            blocks = iter_output_blocks(plan, source)
            return [replace(signal, samples=blocks, metadata=replace(signal.metadata, fit_peak=True))]
        return [replace_sample_columns(signal, collect_tiles(plan, source))]


@dataclass(frozen=True)
class DeclickTask(Task):
    """Detect clicks and crackle, and fill them."""

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        from circlet.tasks.audio.declick import plan_declick

        source = get_sample_columns(signal)
        plan = plan_declick(source, signal.sample_rate, self.backend.build_task_options(signal))
        if signal.sample_rate:
            return [replace(signal, samples=iter_output_blocks(plan, source))]
        return [replace_sample_columns(signal, collect_tiles(plan, source))]


@dataclass(frozen=True)
class SeparateTask(Task):
    """Split a signal into one source per mixture in `models`. `model_stems` name the outputs."""

    models: tuple[object, ...] = ()
    model_stems: tuple[str, ...] = ()

    def get_stem_suffixes(self) -> tuple[str, ...]:
        if len(set(self.model_stems)) == len(self.model_stems):
            return tuple(f"-{stem}" for stem in self.model_stems)
        return tuple(f"-{index + 1}" for index in range(len(self.model_stems)))

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        from circlet.tasks.audio.separate import plan_separate

        source = get_sample_columns(signal)
        plan = plan_separate(source, signal.sample_rate, self.backend.build_task_options(signal), self.models)
        if not signal.sample_rate:
            return [replace_sample_columns(signal, columns) for columns in collect_tiles(plan, source)]
        # The sources are computed together but written one after another, so they are spooled to disk.
        spools = [
            BlockSpool(context.resources.enter_context(open_temporary_file(path.parent)))
            for path in context.job.output_paths
        ]
        for block in iter_output_blocks(plan, source):
            for spool, source_block in zip(spools, block, strict=True):
                spool.append(source_block)
        return [replace(signal, samples=spool) for spool in spools]
