"""Read audio of any length by slicing, and pass it on in blocks."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from circlet.io.registry import format_ffmpeg_command
from circlet.io.signal_file import FileFormatError, quantize_samples, report_note
from circlet.utils.types import Array, ArraySource, DType

BLOCK_SIZE = 1 << 16  # samples; libsndfile's Vorbis encoder overflows its stack on a few million at once


class Decoder(Protocol):
    """An open audio stream that is read forward from its first sample."""

    def read(self, count: int) -> Array:
        """Return the next `count` samples with shape (n, n_channels), or fewer if the stream ends or is corrupt."""

    def seek(self, position: int) -> bool:
        """Move to the sample `position` if that is fast and exact, and return whether it was."""

    def close(self) -> None:
        """Close the file."""


class AudioSource:
    """An audio file as an array of shape (n_samples, n_channels) that is read by ``source[start:stop]``.

    The file is opened on demand, and closed by `close` or when a read reaches its end.
    """

    def __init__(self, path: Path, open_decoder: Callable[[], Decoder], shape: tuple[int, int], dtype: DType) -> None:
        self.path = path
        self.shape = shape
        self.dtype = dtype
        self._open_decoder = open_decoder
        self._decoder: Decoder | None = None
        self._position = 0
        self._cache = np.empty((0, shape[1]), dtype)  # the samples before `_position`; consecutive slices overlap

    def __getitem__(self, index: slice) -> Array:
        start, stop, _ = index.indices(self.shape[0])
        if start >= stop:
            return self._cache[:0].copy()
        is_cached = self._position - len(self._cache) <= start <= self._position
        if not is_cached or (self._decoder is None and stop > self._position):
            self._seek(start)
        self._cache = self._cache[len(self._cache) - (self._position - start) :]
        if stop > self._position:
            self._cache = np.concatenate([self._cache, self._read(stop - self._position)])
        if self._position == self.shape[0]:
            self.close()
        return self._cache[: stop - start].copy()

    def close(self) -> None:
        """Close the file, which Windows requires before it can be replaced."""
        if self._decoder is not None:
            self._decoder.close()
            self._decoder = None

    def _seek(self, position: int) -> None:
        self._cache = self._cache[:0]
        if self._decoder is None or position < self._position:
            self.close()
            self._decoder = self._open_decoder()
            self._position = 0
        if self._decoder.seek(position):
            self._position = position
        while self._position < position:
            self._read(min(BLOCK_SIZE, position - self._position))

    def _read(self, count: int) -> Array:
        assert self._decoder is not None
        block = self._decoder.read(count)
        if len(block) < count:
            self.close()
            self._cache = self._cache[:0]
            raise make_truncation_error(self.path)
        self._position += count
        return block


class BlockSpool:
    """Blocks stored in the temporary file `file`, for one iteration at a time. `peak` is their largest magnitude."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.block_count = 0
        self.peak = 0.0

    def append(self, block: Array) -> None:
        """Store `block` after the others."""
        np.save(self.file, block)
        self.block_count += 1
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))

    def __iter__(self) -> Iterator[Array]:
        self.file.seek(0)
        return (np.load(self.file) for _ in range(self.block_count))


def make_truncation_error(path: Path) -> FileFormatError:
    """Return the error for a recording that ends early."""
    return FileFormatError(
        f"file is truncated or corrupt; copy it again, or recover its start with: {format_ffmpeg_command(path)}"
    )


def iter_blocks(samples: ArraySource | Iterable[Array]) -> Iterator[Array]:
    """Yield an array, a source or a sequence of blocks in blocks of at most `BLOCK_SIZE` samples."""
    for part in [samples] if hasattr(samples, "shape") else samples:
        for start in range(0, part.shape[0], BLOCK_SIZE):  # type: ignore[union-attr]
            yield np.asarray(part[start : start + BLOCK_SIZE])  # type: ignore[index]


def limit_peak(blocks: Iterable[Array], is_lossy: bool, temporary_directory: Path) -> Iterator[Array]:
    """Yield `blocks`, attenuated if their peak exceeds full scale, with more headroom for a lossy codec's overshoot."""
    with tempfile.TemporaryFile(dir=temporary_directory) as file:
        spool = BlockSpool(file)
        for block in blocks:
            spool.append(block)
        gain = 1.0
        if spool.peak > 1:
            gain = (0.9 if is_lossy else 0.99) / spool.peak
            report_note(f"the gain was lowered by {-20 * math.log10(gain):.1f} dB so that the restored peaks fit")
        yield from (block * gain for block in spool)


def quantize_blocks(blocks: Iterable[Array], bit_depth: int) -> Iterator[Array]:
    """Yield `blocks` rounded to `bit_depth` bits, left-justified in int16 or int32, and report saturation."""
    full_scale = 2 ** (bit_depth - 1)
    saturated_count = 0
    for block in blocks:
        saturated_count += int(np.count_nonzero(np.abs(block) > 1.001))
        integers = np.maximum(quantize_samples(block, np.int32, full_scale, full_scale - 1), -full_scale)
        yield (integers << (16 - bit_depth)).astype(np.int16) if bit_depth <= 16 else integers << (32 - bit_depth)
    if saturated_count:
        report_note(f"{saturated_count:,} samples exceeded full scale and were saturated; a float WAV would store them")
