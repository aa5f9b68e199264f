"""The commands that learn a model from files."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import circlet
from circlet.cli.options import LearnOptions, Scheduler
from circlet.cli.parsing import parse_numbers, parse_shape
from circlet.cli.reporter import Reporter
from circlet.pipeline.result import format_count

if TYPE_CHECKING:
    from circlet.pipeline.corpus import Corpus

_TUNING_COMPONENTS = 64

PatchShape = Annotated[str | None, Option(metavar="SHAPE", help="The shape of a patch, such as 8 or 8x8.")]
PatchCount = Annotated[int | None, Option(min=1, metavar="N", help="The maximum number of training patches.")]
Positive = Annotated[bool, Option("--positive", help="Allow only non-negative coefficients.")]
IterationCount = Annotated[int | None, Option(min=1, metavar="N", help="The maximum number of iterations.")]


def learn_dictionary(
    options: LearnOptions,
    reporter: Reporter,
    generators: Annotated[int | None, Option(min=1, metavar="N", help="The number of generators.")] = None,
    patch: PatchShape = None,
    period: Annotated[str | None, Option(metavar="SHAPE", help="The shape of a generator; at least a patch.")] = None,
    nonzero: Annotated[int | None, Option(min=1, metavar="N", help="The number of atoms in each code.")] = None,
    penalty: Annotated[float | None, Option(metavar="P", help="Code with the lasso and this L1 weight.")] = None,
    positive: Positive = False,
    joint_channels: Annotated[bool, Option("--joint-channels", help="Let each generator span all channels.")] = False,
    patches: PatchCount = None,
    iterations: IterationCount = None,
    scheduler: Scheduler = None,
) -> None:
    """Learn a few generators whose shifts code the signals sparsely.

    Defaults depend on the kind of signal. An interrupted run resumes when the command is repeated.
    """
    from circlet.pipeline.learning import build_dictionary

    corpus = _open_corpus(options, reporter, joint_channels)
    estimator = build_dictionary(
        corpus,
        n_generators=generators,
        patch_shape=parse_shape(patch, "--patch", corpus.n_axes),
        period=parse_shape(period, "--period", corpus.n_axes),
        n_nonzero=nonzero,
        penalty=penalty,
        positive=positive,
        n_channels=corpus.n_channels if joint_channels else 1,
        max_iter=iterations,
        random_state=options.seed,
        n_jobs=options.jobs,
    )
    _fit_and_save(estimator, corpus, patches, scheduler, options.output, reporter)


def learn_convolutional(
    options: LearnOptions,
    reporter: Reporter,
    atoms: Annotated[int | None, Option(min=1, metavar="N", help="The number of atoms.")] = None,
    patch: Annotated[str | None, Option(metavar="SHAPE", help="The shape of an atom, such as 64 or 8x8.")] = None,
    penalty: Annotated[float | None, Option(metavar="P", help="The L1 weight. [default: from the data]")] = None,
    positive: Positive = False,
    iterations: IterationCount = None,
) -> None:
    """Learn atoms whose sparse convolutions add up to whole signals.

    Defaults depend on the kind of signal. The atoms span all channels.
    """
    from circlet.pipeline.learning import build_convolutional_dictionary

    corpus = _open_corpus(options, reporter, joint_channels=True)
    estimator = build_convolutional_dictionary(
        corpus,
        n_atoms=atoms,
        atom_shape=parse_shape(patch, "--patch", corpus.n_axes),
        penalty=penalty,
        positive=positive,
        max_iter=iterations,
        random_state=options.seed,
        n_jobs=options.jobs,
    )
    with _report_training(corpus, options.output, reporter):
        circlet.save(estimator.fit_signals(corpus, -1, sample_rate=corpus.sample_rate), options.output)


def learn_mixture(
    options: LearnOptions,
    reporter: Reporter,
    components: Annotated[int | None, Option(min=1, metavar="N", help="The number of components.")] = None,
    patch: PatchShape = None,
    boundary: Annotated[Literal["periodic", "reflect"] | None, Option(help="A patch's boundary condition.")] = None,
    mean: Annotated[Literal["zero", "free"], Option(help="The components' means.")] = "zero",
    density: Annotated[float, Option(metavar="FRACTION", help="The fraction of each spectrum to keep.")] = 1.0,
    reconstruction_sigma: Annotated[
        float | None, Option(metavar="S", help="Learn band-pass filters that reconstruct to within this.")
    ] = None,
    patches: PatchCount = None,
    iterations: IterationCount = None,
    scheduler: Scheduler = None,
) -> None:
    """Learn a circulant Gaussian mixture, to restore, separate or tune with.

    Defaults depend on the kind of signal. An interrupted run resumes when the command is repeated.
    """
    from circlet.pipeline.learning import build_mixture

    corpus = _open_corpus(options, reporter)
    estimator = build_mixture(
        corpus,
        n_components=components,
        patch_shape=parse_shape(patch, "--patch", corpus.n_axes),
        boundary=boundary,
        mean=mean,
        density=density,
        reconstruction_sigma=reconstruction_sigma,
        max_iter=iterations,
        random_state=options.seed,
        n_jobs=options.jobs,
    )
    _fit_and_save(estimator, corpus, patches, scheduler, options.output, reporter)


def tune(
    options: LearnOptions,
    reporter: Reporter,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="M", help="The mixture to start from. [default: learn one]")
    ] = None,
    passes: Annotated[int | None, Option(min=1, metavar="N", help="The number of passes of the cascade.")] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="The number of gradient descent steps.")] = None,
    sigma: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The noise levels to tune for. [default: a wide range]")
    ] = None,
) -> None:
    """Train a cascade on clean images or volumes. Needs PyTorch.

    An interrupted run resumes when the command is repeated.
    """
    from circlet.pipeline.learning import build_mixture, drop_unset
    from circlet.priors.options import resolve_model

    parameters = drop_unset({"n_passes": passes, "n_steps": steps, "sigma": parse_numbers(sigma, "--sigma")})
    corpus = _open_corpus(options, reporter)
    initial_model = resolve_model(model)
    if corpus.n_axes == 1:
        raise ValueError(f"tune takes images or volumes; for {corpus.kind}, use: circlet learn mixture")
    with _report_training(corpus, options.output, reporter) as checkpoint_path:
        signals = list(corpus)
        if initial_model is None:
            mixture = build_mixture(
                corpus, n_components=_TUNING_COMPONENTS, random_state=options.seed, n_jobs=options.jobs
            )
            initial_model = mixture.fit_signals(signals, -1).model_
        cascade = circlet.tune(
            initial_model, signals, channel_axis=-1, random_state=options.seed, checkpoint=checkpoint_path, **parameters
        )
        circlet.save(cascade, options.output)


def _open_corpus(options: LearnOptions, reporter: Reporter, joint_channels: bool = False) -> "Corpus":
    from circlet.cli.batch import build_read_options
    from circlet.pipeline.corpus import Corpus
    from circlet.pipeline.jobs import check_output_path

    check_output_path(options.output, options.force, [".npz"])
    return Corpus(options.inputs, build_read_options(options), reporter, joint_channels)


def _fit_and_save(
    estimator: "circlet.PhaseInvariantDictionary | circlet.CirculantMixture",
    corpus: "Corpus",
    n_patches: int | None,
    scheduler: str | None,
    output_path: Path,
    reporter: Reporter,
) -> None:
    from circlet.cli.batch import use_cluster

    distribute = use_cluster(scheduler, reporter)
    with _report_training(corpus, output_path, reporter) as checkpoint_path:
        estimator.fit_signals(
            corpus,
            -1,
            sample_rate=corpus.sample_rate,
            n_patches=n_patches,
            checkpoint=checkpoint_path,
            distribute=distribute,
        )
        circlet.save(estimator, output_path)


@contextmanager
def _report_training(corpus: "Corpus", output_path: Path, reporter: Reporter) -> Iterator[Path]:
    """Yield the checkpoint's path to a block that writes a model to `output_path`, and then describe that model."""
    from circlet.pipeline.summary import describe_model, load_stored_model

    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    start_time = time.monotonic()
    is_resumed = checkpoint_path.exists()
    if is_resumed:
        reporter.print_status(f"Resuming from {checkpoint_path}.")
    with reporter.record() as result:
        try:
            yield checkpoint_path
        except (KeyboardInterrupt, SystemExit):
            if checkpoint_path.exists():
                reporter.print_status(f"Interrupted. Repeat the command to resume from {checkpoint_path}.")
            raise
        seconds = time.monotonic() - start_time
        fields = describe_model(load_stored_model(str(output_path)))
        result.add(f"{output_path}: a {fields['kind']} of {fields['numbers']:,} numbers", output=output_path, **fields)
        message = f"learned from {format_count(corpus.n_files, 'file')} in {seconds:.1f} s"
        result.add(message, n_files=corpus.n_files, seconds=seconds, resumed=is_resumed)
