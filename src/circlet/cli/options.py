"""The options that commands share, and the decorator that adds them to a command."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from circlet.cli.reporter import open_reporter

Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Seed of the random number generator.")]
Preset = Annotated[Literal["best", "fast"], Option(help="The trade-off between quality and speed.")]
Residual = Annotated[
    str | None, Option(metavar="PATH", help="Also save the input minus the output: a file, or a directory for several.")
]


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The options of every command."""

    force: Annotated[bool, Option("--force", "-f", help="Replace an existing output.")] = False
    json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False


@dataclass(frozen=True, kw_only=True)
class InputOptions(CommonOptions):
    """The options of commands that read signals."""

    axes: Annotated[
        str | None,
        Option(metavar="LETTERS", help="An array's axes, such as TZYX: X, Y, Z signal, C channels, T independent."),
    ] = None
    columns: Annotated[
        list[str] | None, Option("--columns", "--column", metavar="A,B", help="A table's columns, by name or number.")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, Option(help="A table's decimal mark, if it is ambiguous.")] = None
    series: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A key column of a table in long format, or none.")
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether a table's first row of numbers is a header.")
    ] = None
    jobs: Annotated[int | None, Option("--jobs", "-j", min=1, metavar="N", help="Threads. [default: all cores]")] = None


@dataclass(frozen=True, kw_only=True)
class BatchOptions(InputOptions):
    """The options of commands that write an output for each input."""

    # These paths are strings, since `Path` drops a trailing separator, and turns ./- into -.
    inputs: Annotated[list[str], Argument(metavar="INPUT", help="Files, directories to search, or - for stdin.")]
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="A file, a directory for several, or - for stdout.")
    ] = None
    format: Annotated[str | None, Option(metavar="EXT", help="The format in an output directory or on stdout.")] = None
    dtype: Annotated[
        Literal["float32", "float64"] | None, Option(help="Store unrounded samples. [default: the input's type]")
    ] = None
    bitrate: Annotated[
        str | None, Option(metavar="RATE", help="Of lossy audio, such as 192k. [default: at least the input's]")
    ] = None
    skip_existing: Annotated[bool, Option("--skip-existing", help="Skip inputs whose output exists.")] = False


@dataclass(frozen=True, kw_only=True)
class RestoreOptions(BatchOptions):
    """The options of commands that restore a signal."""

    preview: Annotated[
        Path | None, Option(metavar="FIGURE", help="Restore only a crop or an excerpt, and draw it in this .png.")
    ] = None
    preview_at: Annotated[str | None, Option(metavar="Y,X|TIME", help="The center of the preview.")] = None
    model: Annotated[
        str | None, Option("--model", "-m", metavar="M", help="A model file, a pretrained model's name, or self.")
    ] = None
    preset: Preset = "best"
    reference: Annotated[
        Path | None, Option(metavar="CLEAN", help="A clean file, or a directory of them, to score the result against.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class BackendOptions(RestoreOptions):
    """The options of commands that also restore images and volumes."""

    seed: Seed = 0
    scheduler: Scheduler = None
    device: Annotated[str | None, Option(metavar="NAME", help="Run on this PyTorch device, such as cuda.")] = None


@dataclass(frozen=True, kw_only=True)
class LearnOptions(InputOptions):
    """The options of commands that learn a model."""

    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Files, or directories to search.", readable=False)]
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.npz", help="The model file to write.")]
    seed: Seed = 0


def define_command(function: Callable[..., None]) -> Callable[..., None]:
    """Turn ``function(options, reporter, ...)`` into a Typer command.

    The fields of the dataclass that annotates `options` become parameters, listed after those of `function`.
    """
    options_parameter, _, *own_parameters = inspect.signature(function).parameters.values()
    options_class = options_parameter.annotation
    shared_parameters = inspect.signature(options_class).parameters

    @functools.wraps(function)
    def run_command(**values: object) -> None:
        options = options_class(**{name: values.pop(name) for name in shared_parameters})
        if isinstance(options, BatchOptions) and options.output is None and not getattr(options, "preview", None):
            raise BadParameter("an output path is required", param_hint="'--output' / '-o'")
        with open_reporter(options.json) as reporter:
            if isinstance(options, InputOptions):
                reporter.announce_compilation()
            function(options, reporter, **values)

    # The help lists the paths, the command's own options, and then the shared ones from specific to general.
    paths = [shared_parameters[name] for name in ("inputs", "output") if name in shared_parameters]
    shared_names = [name for base in options_class.__mro__ for name in inspect.get_annotations(base)]
    others = [shared_parameters[name] for name in shared_names if name not in ("inputs", "output")]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*paths, *own_parameters, *others)]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
