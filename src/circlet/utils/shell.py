"""Commands that error messages suggest, quoted for the user's shell."""

import os
import re
import shlex
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


def format_command(arguments: Iterable[str], *, windows: bool = os.name == "nt") -> str:
    """Join `arguments` into a command line for a POSIX shell or, if `windows`, for cmd.exe and PowerShell."""
    if not windows:
        return shlex.join(arguments)
    # subprocess.list2cmdline leaves & ( ) ; and ' unquoted. Windows file names cannot contain double quotes.
    return " ".join(text if re.fullmatch(r"[\w./\\:-]+", text) else f'"{text}"' for text in arguments)


def import_extra(module_name: str, extra: str, feature: str) -> ModuleType:
    """Import a module that is, or depends on, an optional dependency.

    Parameters
    ----------
    module_name
        Absolute name of the module.
    extra
        Name of the extra that installs the dependency, such as ``"astro"``.
    feature
        What requires the dependency, as the subject of the error message, such as ``"FITS"``.

    Raises
    ------
    ModuleNotFoundError
        If the dependency is missing. The message contains the install command.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "circlet":
            raise
        command = format_command(["pip", "install", f"circlet[{extra}]"])
        clone_command = format_command(["pip", "install", f".[{extra}]"])
        raise ModuleNotFoundError(
            f"{feature} requires the {extra} extra; in circlet's environment run: {command} "
            f"(or, in a clone: {clone_command})",
            name=error.name,
        ) from None
