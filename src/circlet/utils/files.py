"""Atomic writes and temporary files.

Neither uses `tempfile`, which on Windows tries about 2**31 names in a directory whose ACL denies writes.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def make_temporary_path(directory: Path, suffix: str = "") -> Path:
    """Return a hidden path in `directory` with a random name."""
    return directory / f".circlet-{secrets.token_hex(6)}{suffix}"


def open_temporary_file(directory: Path) -> BinaryIO:
    """Open a new file in `directory` for reading and writing. It is deleted when it is closed or the process ends."""
    path = make_temporary_path(directory)
    delete_on_close = getattr(os, "O_TEMPORARY", 0)  # Windows cannot unlink an open file
    file = open(path, "xb+", opener=lambda name, flags: os.open(name, flags | delete_on_close, 0o600))  # noqa: SIM115
    if not delete_on_close:
        path.unlink()
    return file


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the directory and suffix of `path`, and rename it to `path` if no exception occurs.

    A replaced file keeps its permissions, and a symbolic link keeps pointing to it.
    """
    target = Path(path).resolve()
    temporary_path = make_temporary_path(target.parent, Path(path).suffix)
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
