"""Assemble the commands into the Typer application."""

from collections.abc import Callable, Collection
from typing import Annotated

from typer import Exit, Option, Typer

import circlet
from circlet.cli.commands import analyze, learn, model, repair, restore
from circlet.cli.options import define_command

_COMMANDS: dict[str, Callable[..., None]] = {
    "denoise": restore.denoise,
    "inpaint": restore.inpaint,
    "deblur": restore.deblur,
    "upscale": restore.upscale,
    "demosaic": restore.demosaic,
    "declip": repair.declip,
    "declick": repair.declick,
    "separate": repair.separate,
    "anomalies": analyze.score_anomalies,
    "approximate": analyze.approximate,
    "tune": learn.tune,
    "show": model.show,
    "export": model.export,
    "demo": model.demo,
}
_LEARN_COMMANDS: dict[str, Callable[..., None]] = {
    "dictionary": learn.learn_dictionary,
    "convolutional": learn.learn_convolutional,
    "mixture": learn.learn_mixture,
}


def build_app(arguments: Collection[str]) -> Typer:
    """Return the application for the command line `arguments`.

    Typer converts all parameters of all commands on each run, so a command that `arguments` do not name is registered
    with its help text only.
    """
    # Importing Rich for its help pages would more than double the time of `--help`.
    app = Typer(
        callback=_handle_global_options,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    learn_app = Typer(help="Learn a model from your own files.", rich_markup_mode=None, no_args_is_help=True)
    app.add_typer(learn_app, name="learn")
    for group, commands in ((app, _COMMANDS), (learn_app, _LEARN_COMMANDS)):
        for name, function in commands.items():
            group.command(name, help=function.__doc__)(define_command(function) if name in arguments else lambda: None)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"circlet {circlet.__version__}")
        raise Exit


def _handle_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Restore images, volumes, audio, video and time series, and learn small shift-invariant models of them.

    Try: circlet denoise photo.jpg -o clean.png
    """
