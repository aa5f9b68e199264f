"""Standard input and output as temporary files, because decoders and encoders seek."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from circlet.io.registry import SIGNATURE_SIZE, match_signature
from circlet.io.signal_file import FileFormatError


@contextmanager
def spool_stdin() -> Iterator[Path]:
    """Copy standard input to a temporary file, and yield its path, whose suffix matches the contents."""
    if sys.stdin.isatty():
        raise FileFormatError("standard input is a terminal; pipe a file into circlet, or name one")
    header = sys.stdin.buffer.read(SIGNATURE_SIZE)
    with tempfile.TemporaryDirectory(prefix="circlet-", ignore_cleanup_errors=True) as directory:
        path = Path(directory, "stdin" + _identify_stream(header))
        with path.open("wb") as file:
            file.write(header)
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path


@contextmanager
def spool_stdout(suffix: str) -> Iterator[Path]:
    """Yield a path with `suffix` to write to. If the block succeeds and the file exists, copy it to standard output."""
    if sys.stdout.isatty() and suffix not in (".csv", ".tsv", ".txt"):
        raise FileFormatError(f"standard output is a terminal, and {suffix} is binary; redirect it, or name a file")
    if suffix == ".zarr":
        raise FileFormatError("a Zarr store is a directory and cannot go to standard output; pass --format npy")
    stream = sys.stdout.buffer
    with tempfile.TemporaryDirectory(prefix="circlet-", ignore_cleanup_errors=True) as directory:
        path = Path(directory, "stdout" + suffix)
        yield path
        if path.is_dir():
            raise FileFormatError("the output is a directory and cannot go to standard output; pass --format")
        if path.exists():
            with path.open("rb") as file:
                shutil.copyfileobj(file, stream)
            stream.flush()


def _identify_stream(header: bytes) -> str:
    """Return the suffix for a stream that starts with `header`. A table and an untagged MP3 have no signature."""
    if not header:
        raise FileFormatError("standard input is empty (0 bytes); check the command that writes to it")
    if suffix := match_signature(header):
        return suffix
    if re.match(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", header):
        return ".mp3"
    if header.startswith((b"\xff\xfe", b"\xfe\xff")) or not re.search(rb"[\x00-\x08\x0e-\x1f]", header):
        return ".tsv" if b"\t" in header else ".csv"
    raise FileFormatError("standard input has no known file signature; send a format with a header, such as WAV or PNG")
