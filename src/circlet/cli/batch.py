"""Translate the shared options into pipeline objects, and report each job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.cli.options import BackendOptions, BatchOptions, InputOptions, RestoreOptions
from circlet.cli.parsing import parse_bitrate, parse_position
from circlet.cli.reporter import Reporter
from circlet.io.signal_file import ReadOptions, WriteOptions, report_note
from circlet.io.stdio import spool_stdin, spool_stdout
from circlet.pipeline.backend import Backend, connect_cluster, find_device
from circlet.pipeline.jobs import Job, check_output_path, choose_output_suffix, is_single_input, plan_jobs
from circlet.pipeline.process import ProcessSettings, process_job
from circlet.pipeline.tasks.base import Task
from circlet.priors.options import resolve_model
from circlet.utils.progress import track_progress

STANDARD_STREAM = "-"


def build_read_options(options: InputOptions) -> ReadOptions:
    """Return the options for the file readers."""
    return ReadOptions(
        axes=options.axes and options.axes.upper(),
        columns=tuple(name for names in options.columns or () for name in names.split(",")),
        decimal=options.decimal,
        series=tuple(name for names in options.series or () for name in names.split(",")),
        header=options.header,
    )


def build_backend(options: RestoreOptions, reporter: Reporter) -> Backend:
    """Load the model, and connect to the device or the cluster."""
    backend = Backend(resolve_model(options.model), options.preset, options.jobs)
    if not isinstance(options, BackendOptions):
        return backend
    if options.device and options.scheduler:
        raise ValueError("--device and --scheduler are mutually exclusive; pass one of them")
    device = find_device(options.device) if options.device else None
    uses_cluster = use_cluster(options.scheduler, reporter)
    return replace(backend, random_state=options.seed, device=device, uses_cluster=uses_cluster)


def use_cluster(address: str | None, reporter: Reporter) -> bool:
    """Send Dask's work to the scheduler at `address` until the command ends; return False if `address` is None."""
    if address is None:
        return False
    client = reporter.resources.enter_context(connect_cluster(address))
    if not client.nthreads():
        reporter.print_status(f"The cluster has no workers yet; start one with: dask worker {address}")
    return True


def run_batch(
    task: Task,
    options: BatchOptions,
    reporter: Reporter,
    residual: str | None = None,
    references: Sequence[Path] = (),
) -> None:
    """Apply `task` to each input, or to the preview. A failed file is reported, and the others are still processed."""
    if isinstance(options, RestoreOptions):
        if options.preview is not None:
            _run_preview(task, options, options.preview, reporter)
            return
        if options.preview_at is not None:
            raise ValueError("--preview-at needs --preview FIGURE")
        references = [options.reference] if options.reference else []
    if options.force and options.skip_existing:
        raise ValueError("--force and --skip-existing are mutually exclusive; pass one of them")
    settings = ProcessSettings(
        build_read_options(options),
        WriteOptions(np.dtype(options.dtype) if options.dtype else None, parse_bitrate(options.bitrate)),
        force=options.force,
        skip_existing=options.skip_existing,
        references=tuple(references),
    )
    jobs = _plan_jobs(task, options, residual, reporter)
    settings.check_job_count(len(jobs))
    for job in track_progress(jobs, len(jobs), "files"):
        with reporter.record(_get_input_name(job, options)) as result:
            output_names = [STANDARD_STREAM] if reporter.stdout_has_data else list(map(str, job.output_paths))
            result.add(" and ".join(output_names))
            process_job(job, task, settings, result)
            result.add(output=output_names[0] if len(output_names) == 1 else output_names)
    if len(jobs) > 1 and reporter.count_failures():
        reporter.print_status(f"{reporter.count_failures()} of {len(jobs)} files failed")


def _plan_jobs(task: Task, options: BatchOptions, residual: str | None, reporter: Reporter) -> list[Job]:
    assert options.output is not None
    if residual == STANDARD_STREAM:
        raise ValueError("--residual cannot be -; pass a file name")
    if options.output != STANDARD_STREAM:
        inputs = _resolve_inputs(options, reporter)
        return plan_jobs(
            inputs, options.output, options.format, task.get_stem_suffixes(), residual, task.default_format
        )
    if options.json:
        raise ValueError("--json and -o - both write to standard output; omit one of them")
    reporter.stdout_has_data = True
    inputs = _resolve_inputs(options, reporter)
    if not is_single_input(inputs) or len(task.get_stem_suffixes()) > 1:
        raise ValueError("-o - takes one output file, but there are several; pass a directory to -o")
    output_path = reporter.resources.enter_context(
        spool_stdout(choose_output_suffix(inputs[0], options.format or task.default_format).lower())
    )
    return plan_jobs(inputs, str(output_path), residual=residual)


def _run_preview(task: Task, options: RestoreOptions, figure_path: Path, reporter: Reporter) -> None:
    from circlet.pipeline.comparison import FIGURE_SUFFIXES
    from circlet.pipeline.preview import write_preview

    position = parse_position(options.preview_at)
    check_output_path(figure_path, options.force, FIGURE_SUFFIXES)
    inputs = _resolve_inputs(options, reporter)
    if not is_single_input(inputs):
        raise ValueError("--preview takes one input file, but there are several; pass one of them")
    if figure_path.exists() and figure_path.samefile(inputs[0]):
        raise ValueError(f"{figure_path}: is the input, and would be replaced; choose another --preview")
    job = Job(inputs[0], Path(inputs[0].name), (figure_path,))
    with reporter.record(_get_input_name(job, options)) as result:
        result.add(str(figure_path))
        write_preview(job, task, build_read_options(options), position, result)
        result.add(output=figure_path)
        if options.output is not None:
            report_note(f"only the preview was written; omit --preview to write {options.output}")


def _resolve_inputs(options: BatchOptions, reporter: Reporter) -> list[Path]:
    if STANDARD_STREAM not in options.inputs:
        paths = [Path(name) for name in options.inputs]
        if pipe_path := next((path for path in paths if path.is_fifo()), None):
            raise ValueError(f"{pipe_path}: is a pipe, which cannot seek; send it to standard input, and pass -")
        return paths
    if len(options.inputs) > 1:
        raise ValueError("- must be the only input")
    return [reporter.resources.enter_context(spool_stdin())]


def _get_input_name(job: Job, options: BatchOptions) -> str:
    return STANDARD_STREAM if STANDARD_STREAM in options.inputs else str(job.input_path)
