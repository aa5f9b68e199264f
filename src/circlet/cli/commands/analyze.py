"""The commands that describe a signal with a model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from circlet.cli.options import BatchOptions, Residual, Seed
from circlet.cli.parsing import parse_shape
from circlet.cli.reporter import Reporter


def score_anomalies(
    options: BatchOptions,
    reporter: Reporter,
    good: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file or a directory of normal examples. May be repeated.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="M", help="A mixture learned from normal examples.")
    ] = None,
    patch: Annotated[str | None, Option(metavar="SHAPE", help="The shape of a patch, such as 16 or 8x8.")] = None,
    threshold: Annotated[float, Option(min=0.1, metavar="T", help="The score from which a sample is anomalous.")] = 6,
    seed: Seed = 0,
) -> None:
    """Find defects: write a heat map, or a score for each sample.

    Without --good or --model, each input is compared with itself. Write .png for a heat map, and .tif, .npy or .csv
    for the scores.
    """
    from circlet.cli.batch import build_read_options, run_batch
    from circlet.pipeline.backend import Backend
    from circlet.pipeline.corpus import Corpus
    from circlet.pipeline.tasks.anomalies import AnomalyTask
    from circlet.priors.options import resolve_model

    if good and model:
        raise ValueError("--good and --model each describe normal data; pass one of them")
    corpus = Corpus(good, build_read_options(options), reporter, joint_channels=True) if good else None
    task = AnomalyTask(
        Backend(resolve_model(model), n_jobs=options.jobs, random_state=seed),
        examples=tuple(corpus or ()),
        example_white_level=corpus.white_level if corpus else None,
        patch_shape=parse_shape(patch, "--patch"),
        threshold=threshold,
    )
    run_batch(task, options, reporter)


def approximate(
    options: BatchOptions,
    reporter: Reporter,
    model: Annotated[str, Option("--model", "-m", metavar="M", help="A dictionary's file.")],
    codes: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Also save the codes, for scipy.sparse.load_npz.")
    ] = None,
    residual: Residual = None,
) -> None:
    """Write the sparse approximation, and print its SNR."""
    from circlet.cli.batch import run_batch
    from circlet.pipeline.backend import Backend
    from circlet.pipeline.jobs import check_output_path, is_single_input
    from circlet.pipeline.summary import load_stored_model
    from circlet.pipeline.tasks.analysis import ApproximateTask

    backend = Backend(load_stored_model(model), n_jobs=options.jobs)
    if codes is not None:
        check_output_path(codes, options.force, [".npz"])
        if not is_single_input([Path(name) for name in options.inputs]):
            raise ValueError(f"{codes}: stores the codes of one signal; pass one input")
    run_batch(ApproximateTask(backend, codes), options, reporter, residual)
