"""Atomic output of directories, and of files through libraries that may not detect a full disk."""

import gzip
import io
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from circlet.utils.files import write_atomically


@contextmanager
def open_output_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path as `write_atomically` does, and call `check_free_space` before it replaces `path`."""
    with write_atomically(path) as temporary_path:
        try:
            yield temporary_path
        except Exception:
            check_free_space(temporary_path)  # a full disk is a clearer cause than the library's own error
            raise
        check_free_space(temporary_path)


@contextmanager
def open_output_file(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yield a binary file that atomically becomes `path`, compressed with gzip if `path` ends in ``.gz``."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        # The empty name keeps that of the temporary file out of the gzip header.
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as compressed_file:
            yield compressed_file


@contextmanager
def open_output_directory(path: Path) -> Iterator[Path]:
    """Yield a new temporary directory beside `path`, and move it to `path` if the block succeeds.

    A directory cannot replace another in one step, so an existing one is renamed first and restored on failure.
    """
    path = path.resolve()
    new_directory, old_directory = (path.with_name(f".circlet-{secrets.token_hex(6)}") for _ in range(2))
    new_directory.mkdir()
    try:
        yield new_directory
        if path.exists():
            shutil.copymode(path, new_directory)
            path.rename(old_directory)
        new_directory.rename(path)
    finally:
        if old_directory.exists() and not path.exists():
            old_directory.rename(path)
        for directory in (new_directory, old_directory):
            shutil.rmtree(directory, ignore_errors=True)


def check_free_space(path: Path) -> None:
    """Raise OSError unless the file at `path` can grow by one byte.

    Pillow, NumPy and libsndfile can all lose their last bytes to a full disk without raising an error.
    """
    with path.open("rb+") as file:
        size = file.seek(0, 2)
        file.write(b"\0")
        file.flush()
        file.truncate(size)
