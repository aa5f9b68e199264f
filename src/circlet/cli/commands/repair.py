"""The commands for audio and time series only."""

from pathlib import Path
from typing import Annotated

from typer import Option

from circlet.cli.options import BatchOptions, Residual, RestoreOptions
from circlet.cli.parsing import parse_numbers
from circlet.cli.reporter import Reporter


def declip(
    options: RestoreOptions,
    reporter: Reporter,
    clip_levels: Annotated[
        str | None, Option(metavar="L|LOW,HIGH", help="The clipping thresholds, with full scale 1. [default: detected]")
    ] = None,
    residual: Residual = None,
) -> None:
    """Restore the peaks of clipped audio and time series."""
    from circlet.cli.batch import build_backend, run_batch
    from circlet.pipeline.tasks.repair import DeclipTask

    levels = parse_numbers(clip_levels, "--clip-levels") or []
    if len(levels) > 2:
        raise ValueError(f"--clip-levels must be one level or LOW,HIGH, got {clip_levels!r}")
    thresholds = levels[0] if len(levels) == 1 else tuple(levels) or None
    run_batch(DeclipTask(build_backend(options, reporter), thresholds), options, reporter, residual)


def declick(options: RestoreOptions, reporter: Reporter, residual: Residual = None) -> None:
    """Remove clicks and crackle from audio and time series."""
    from circlet.cli.batch import build_backend, run_batch
    from circlet.pipeline.tasks.repair import DeclickTask

    run_batch(DeclickTask(build_backend(options, reporter)), options, reporter, residual)


def separate(
    options: BatchOptions,
    reporter: Reporter,
    models: Annotated[
        list[str], Option("--model", "-m", metavar="M", help="A mixture learned from one source. Pass one for each.")
    ],
    references: Annotated[
        list[Path] | None,
        Option("--reference", metavar="CLEAN", help="Each source alone, to score its output against."),
    ] = None,
) -> None:
    """Split audio into sources that add up to it.

    Each output is named after its model: -o out.wav with -m anna.npz gives out-anna.wav.
    """
    from circlet.cli.batch import run_batch
    from circlet.pipeline.backend import Backend
    from circlet.pipeline.summary import load_stored_model
    from circlet.pipeline.tasks.repair import SeparateTask

    references = references or []
    if len(models) < 2 or len(references) not in (0, len(models)):
        raise ValueError("pass --model once for each of two or more sources, and --reference for all or none of them")
    stems = tuple(Path(name).stem for name in models)
    task = SeparateTask(Backend(n_jobs=options.jobs), tuple(map(load_stored_model, models)), stems)
    run_batch(task, options, reporter, references=references)
