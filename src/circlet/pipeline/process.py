"""Process one job: read, validate, apply the task, write and score."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from circlet.io import registry
from circlet.io.signal_file import ReadOptions, SignalFile, WriteOptions
from circlet.pipeline import video
from circlet.pipeline.jobs import Job, check_output_path, create_parent_directories, is_plain_directory, is_written
from circlet.pipeline.raw import interpolate_raw, is_raw
from circlet.pipeline.regions import build_developed_template, get_full_region
from circlet.pipeline.residual import select_residual_options, write_residual
from circlet.pipeline.result import FileResult, prefix_errors
from circlet.pipeline.score import Score, report_scores
from circlet.pipeline.table import describe_columns, merge_series, split_series
from circlet.pipeline.tasks.base import Task, TaskContext


@dataclass(frozen=True)
class ProcessSettings:
    """How files are read and written.

    Attributes
    ----------
    force : bool
        Replace existing outputs.
    skip_existing : bool
        Keep existing outputs, and write only the missing ones.
    references : tuple of Path
        For each output, a clean file or a directory of them.
    """

    read_options: ReadOptions = field(default_factory=ReadOptions)
    write_options: WriteOptions = field(default_factory=WriteOptions)
    force: bool = False
    skip_existing: bool = False
    references: tuple[Path, ...] = ()

    def check_job_count(self, job_count: int) -> None:
        """Raise ValueError if one reference file would be compared with several inputs."""
        for reference in self.references:
            if job_count > 1 and not is_plain_directory(reference):
                raise ValueError(f"{reference}: is one file, but there are several inputs; pass a directory")


def process_job(job: Job, task: Task, settings: ProcessSettings, result: FileResult) -> None:
    """Write the outputs of `job`, and describe them in `result`. All validation precedes the task."""
    pending_paths = [path for path in job.list_written_paths() if not (settings.skip_existing and is_written(path))]
    if not pending_paths:
        result.add("skipped, since it exists", skipped=True)
        return
    with create_parent_directories(pending_paths), ExitStack() as resources:
        for path in pending_paths:
            check_output_path(path, settings.force)
        if task.restores_frames() and video.is_video_job(job.input_path, job.output_paths[0]):
            _process_video(job, task, settings, result, resources)
            return
        signal = registry.read_signal(job.input_path, settings.read_options)
        describe_signal(signal, result)
        _check_formats(job, task, build_developed_template(signal), settings)
        needs_baseline = job.residual_path is not None or settings.references
        baseline = interpolate_raw(signal) if needs_baseline and is_raw(signal) else signal
        scores = [_load_score(job.find_paired_file(path), baseline, task, settings) for path in settings.references]
        outputs = apply_task(task, signal, job, result, resources)
        # The residual comes first, since an output may replace the input.
        if job.residual_path is not None and job.residual_path in pending_paths:
            outputs = [write_residual(job.residual_path, baseline, outputs[0], resources)]
            result.add(f"residual in {job.residual_path}", residual=job.residual_path)
        for index, path in enumerate(job.output_paths):
            if path in pending_paths:
                output = scores[index].accumulate_score(outputs[index]) if scores else outputs[index]
                registry.write_signal(path, task.convert_output(signal, output, path), settings.write_options)
        if scores:
            report_scores(result, scores, job.output_paths)


def apply_task(task: Task, signal: SignalFile, job: Job, result: FileResult, resources: ExitStack) -> list[SignalFile]:
    """Apply `task` to each series and each extra signal of a file, and return its complete outputs."""

    def apply_to_part(part: SignalFile, name: str | None, is_extra_signal: bool = False) -> list[SignalFile]:
        part_result = result if name is None else FileResult(needs_fields=result.needs_fields)
        context = TaskContext(job, part_result, part, get_full_region(part), resources, is_extra_signal)
        with nullcontext() if name is None else prefix_errors(name):
            part_outputs = task.apply(part, context)
        if name is not None:
            result.add_part(name, part_result)
        return part_outputs

    if is_raw(signal):
        template = build_developed_template(signal)
        return task.apply_to_raw(signal, TaskContext(job, result, template, get_full_region(template), resources))
    all_series = split_series(task.prepare_signal(signal, job))
    series_outputs = [apply_to_part(series, getattr(series.metadata, "series_name", None)) for series in all_series]
    extra_outputs = [
        apply_to_part(extra, f"signal {number}", is_extra_signal=True)
        for number, extra in enumerate(signal.extra_signals, 2)
    ]
    return [
        replace(merge_series(signal, parts), extra_signals=tuple(outputs[index] for outputs in extra_outputs))
        for index, parts in enumerate(zip(*series_outputs, strict=True))
    ]


def describe_signal(signal: SignalFile, result: FileResult) -> None:
    """Add the shape of `signal` to `result`, and print the axes or columns wherever they had to be inferred."""
    message, fields = describe_columns(signal)
    result.add(message, shape=signal.samples.shape, axes=signal.axes, **fields)
    if signal.axes not in ("X", "XC", "YX", "YXC"):
        result.add(f"axes {signal.axes}")
    if signal.sample_rate:
        result.add(sample_rate=signal.sample_rate)


def _process_video(job: Job, task: Task, settings: ProcessSettings, result: FileResult, resources: ExitStack) -> None:
    if job.residual_path is not None or settings.references:
        raise ValueError("is a video, whose frames take neither --residual nor --reference; try --preview")
    if task.backend.device is not None or task.backend.uses_cluster:
        raise ValueError("is a video, which is streamed on this machine's CPU; omit --device and --scheduler")
    audio_task = task.get_audio_task()

    def restore_audio(signal: SignalFile) -> SignalFile:
        assert audio_task is not None
        return apply_task(audio_task, signal, job, result, resources)[0]

    message, fields = video.process_video(
        job.input_path,
        job.output_paths[0],
        frame_filter=task.build_frame_filter(job),
        audio_task=None if audio_task is None else restore_audio,
        write_options=settings.write_options,
        scale_factor=task.get_scale_factor(),
        keeps_thumbnails=not task.removes_content,
    )
    result.add(message, **fields)


def _check_formats(job: Job, task: Task, signal: SignalFile, settings: ProcessSettings) -> None:
    output_format = registry.get_format(job.output_paths[0])
    if settings.write_options.bitrate and output_format and output_format.kind not in ("audio", "video"):
        raise ValueError(f"--bitrate is for lossy audio, but the output is a {output_format.name} file; omit it")
    task.check_output(signal, job.output_paths[0], settings.write_options)
    if job.residual_path is not None:
        with prefix_errors(job.residual_path):
            select_residual_options(signal, job.residual_path)


def _load_score(path: Path, signal: SignalFile, task: Task, settings: ProcessSettings) -> Score:
    with prefix_errors(path):
        return Score(registry.read_signal(path, settings.read_options), signal, task.get_scale_factor())
