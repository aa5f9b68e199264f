"""Access to byte ranges of files that may be larger than memory."""

import io
from pathlib import Path
from typing import IO

_BUFFER_SIZE = 1 << 20


class FileRange(io.RawIOBase):
    """The bytes from `start` to `stop` of the file at `path`, as a read-only file."""

    def __init__(self, path: Path, start: int, stop: int) -> None:
        self._file = path.open("rb")
        self._start = start
        self._stop = stop
        self._file.seek(start)

    def readinto(self, buffer: bytearray) -> int:  # type: ignore[override]
        data = self._file.read(max(0, min(len(buffer), self._stop - self._file.tell())))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._stop)[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def close(self) -> None:
        self._file.close()
        super().close()


def replace_prefix(file: IO[bytes], size: int, prefix: bytes) -> None:
    """Replace the first `size` bytes of `file` by `prefix`, moving the remainder in place."""
    file_size = file.seek(0, io.SEEK_END)
    shift = len(prefix) - size
    offsets = range(size, file_size, _BUFFER_SIZE) if shift else range(0)
    for offset in reversed(offsets) if shift > 0 else offsets:
        file.seek(offset)
        data = file.read(min(_BUFFER_SIZE, file_size - offset))
        file.seek(offset + shift)
        file.write(data)
    file.truncate(file_size + shift)
    file.seek(0)
    file.write(prefix)
