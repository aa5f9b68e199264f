"""Decode audio files through libsndfile."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from circlet.io.audio.metadata import BIT_DEPTHS
from circlet.io.audio.splice import FileRange
from circlet.utils.types import Array, DType


class _SequentialFile(soundfile.SoundFile):
    """soundfile seeks after every read of a seekable file, which is slow and inexact in a compressed one."""

    def seekable(self) -> bool:
        return False


@dataclass(frozen=True)
class Segment:
    """A part of a file that libsndfile opens separately: by default all of it.

    Attributes
    ----------
    byte_range
        Its start and stop offsets.
    raw_format
        The sample rate, channel count, subtype and byte order, if it has no header.
    """

    path: Path
    byte_range: tuple[int, int] | None = None
    raw_format: tuple[int, int, str, str] | None = None

    @contextmanager
    def open_file(self) -> Iterator[soundfile.SoundFile]:
        """Open the segment for sequential reading."""
        with ExitStack() as stack:
            file = encode_path(self.path)
            if self.byte_range:
                file = stack.enter_context(FileRange(self.path, *self.byte_range))  # type: ignore[assignment]
            arguments = (*self.raw_format, "RAW") if self.raw_format else ()
            with _suppress_stderr(self.path.suffix.lower() == ".mp3"):
                sound_file = stack.enter_context(_SequentialFile(file, "r", *arguments))
            yield sound_file


class SegmentDecoder:
    """The `Decoder` of consecutive segments with the same number of channels."""

    def __init__(self, segments: Sequence[Segment], dtype: DType) -> None:
        self._remaining = list(segments)
        self._dtype = dtype
        self._stack = ExitStack()
        self._file = self._stack.enter_context(self._remaining.pop(0).open_file())

    def read(self, count: int) -> Array:
        """Return the next `count` samples, or fewer at the end or at corrupt data."""
        try:
            blocks = [self._file.read(count, self._dtype.name, always_2d=True)]
            while (count := count - len(blocks[-1])) and self._remaining:
                self._stack.close()
                self._file = self._stack.enter_context(self._remaining.pop(0).open_file())
                blocks.append(self._file.read(count, self._dtype.name, always_2d=True))
        except soundfile.LibsndfileError:
            return np.empty((0, self._file.channels), self._dtype)
        return np.concatenate(blocks) if len(blocks) > 1 else blocks[0]

    def seek(self, position: int) -> bool:
        """Move to `position` if the subtype is lossless, and return whether it did."""
        try:
            return self._file.subtype in BIT_DEPTHS and self._file.seek(position) == position
        except soundfile.LibsndfileError:
            return True  # the file is shorter than its header declares, which the next read reports

    def close(self) -> None:
        """Close the file."""
        self._stack.close()


def encode_path(path: Path) -> str | bytes:
    """Return `path` as libsndfile takes it. soundfile cannot encode a POSIX name that is not valid UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path)


@contextmanager
def _suppress_stderr(is_enabled: bool) -> Iterator[None]:
    """Discard the warnings that the MP3 decoder writes directly to file descriptor 2."""
    if not is_enabled:
        yield
        return
    saved_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
