"""The commands that take a model and no signal, and the demonstration."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from circlet.cli.options import CommonOptions
from circlet.cli.reporter import Reporter

ModelName = Annotated[str, Argument(metavar="MODEL", help="A model file, or the name of a pretrained model.")]


def show(
    options: CommonOptions,
    reporter: Reporter,
    model: ModelName,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FIGURE", help="Plot the model in this .png, .pdf or .svg.")
    ] = None,
) -> None:
    """Print a model's settings, and plot its atoms or spectra."""
    from circlet.pipeline.summary import describe_model, load_stored_model

    stored_model = load_stored_model(model)
    with reporter.record(multiline=True) as result:
        fields = {"model": model, **describe_model(stored_model)}
        if output is not None:
            from circlet.pipeline import plotting
            from circlet.pipeline.jobs import check_output_path

            check_output_path(output, options.force, plotting.FIGURE_SUFFIXES)
            plotting.save_figure(plotting.plot_model(stored_model), output)
            fields["output"] = output
        for name, value in fields.items():
            result.add(f"{name.removeprefix('n_').replace('_', ' '):<21}{_format_value(value)}", **{name: value})


def export(
    options: CommonOptions,
    reporter: Reporter,
    model: ModelName,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A C header (.h), or .csv.")],
    bits: Annotated[int, Option(min=2, max=32, metavar="N", help="Bits per number, including the sign.")] = 16,
) -> None:
    """Write a dictionary in fixed point, for firmware."""
    from circlet.dictionary.model import Dictionary
    from circlet.io.firmware import export_dictionary
    from circlet.pipeline.jobs import check_output_path
    from circlet.pipeline.summary import describe_model, load_stored_model

    reporter.announce_compilation()
    check_output_path(output, options.force, [".h", ".csv"])
    dictionary = load_stored_model(model)
    with reporter.record(model) as result:
        if not isinstance(dictionary, Dictionary):
            kind = describe_model(dictionary)["kind"]
            raise ValueError(f"is a {kind}, which has no generators to export; use: circlet learn dictionary")
        if dictionary.generators.dtype.kind == "c":
            raise ValueError("has complex generators, but the export format stores real integers")
        snr = export_dictionary(dictionary, output, bits)
        size = dictionary.generators.size
        result.add(str(output), output=output)
        result.add(f"{size:,} numbers of {bits} bits", numbers=size, bits=bits)
        result.add(f"rounding error {-snr:.1f} dB", snr=snr)


def demo(
    options: CommonOptions,
    reporter: Reporter,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FIGURE", help="[default: circlet-demo.png]")
    ] = None,
) -> None:
    """Learn from one photograph, and fill holes in another."""
    from circlet.pipeline.demo import choose_demo_path, run_demo
    from circlet.pipeline.jobs import check_output_path
    from circlet.pipeline.plotting import FIGURE_SUFFIXES

    reporter.announce_compilation()
    output = output or choose_demo_path(options.force)
    check_output_path(output, options.force, FIGURE_SUFFIXES)
    with reporter.record(multiline=True) as result:
        run_demo(output, result)


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
