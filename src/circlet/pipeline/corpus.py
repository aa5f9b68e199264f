"""Training signals from files."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from circlet.io import registry
from circlet.io.signal_file import ReadOptions, SignalFile, report_note
from circlet.pipeline.jobs import find_inputs
from circlet.pipeline.raw import interpolate_raw, is_raw
from circlet.pipeline.result import ResultRecorder, format_count
from circlet.pipeline.summary import get_signal_kind
from circlet.pipeline.table import split_series
from circlet.utils.axes import Axes
from circlet.utils.progress import track_progress
from circlet.utils.types import Array
from circlet.utils.validation import check_finite

_CHUNK_SAMPLES = 1 << 22  # of a file that is not in memory


class Corpus:
    """The inputs as arrays with channels last, read one at a time, in the units and at the rate of the first input.

    A file that cannot be read, or that holds another kind of signal than the first, is recorded as failed and skipped.

    Parameters
    ----------
    inputs : sequence of Path
        Files, and directories to search.
    read_options : ReadOptions
    recorder : ResultRecorder
        Receives the errors and notes of each file.
    joint_channels : bool
        Whether all files need the same number of channels.

    Attributes
    ----------
    n_files : int
        The number of files that the last iteration read.
    """

    def __init__(
        self, inputs: Sequence[Path], read_options: ReadOptions, recorder: ResultRecorder, joint_channels: bool = False
    ) -> None:
        self._read_options = read_options
        self._recorder = recorder
        self._joint_channels = joint_channels
        self._paths = _exclude_sidecar_tables([job.input_path for job in find_inputs(inputs)], inputs)
        first = self._read_first_signal()
        self.white_level = first.white_level
        self.n_files = 0
        self.n_axes = first.n_axes
        self.sample_rate = first.sample_rate
        self.n_channels = first.samples.shape[first.channel_axis] if "C" in first.axes else 1
        self.kind = get_signal_kind(self.n_axes, self.sample_rate)

    def __iter__(self) -> Iterator[Array]:
        self.n_files = 0
        for path in track_progress(self._paths, len(self._paths), "reading"):
            with self._recorder.record(path):
                signal = self._read_signal(path)
                for series in split_series(signal):
                    for chunk in _iter_chunks(series):
                        yield self._convert_chunk(chunk, series)
                self.n_files += 1

    def measure_duration(self, max_seconds: float) -> float:
        """Return the total duration of the audio in seconds, or `max_seconds` if that is less."""
        seconds = 0.0
        for path in self._paths:
            # Errors and notes are recorded when the file is read for training.
            with suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
                signal = self._read_signal(path)
                seconds += signal.samples.shape[0] / (signal.sample_rate or math.inf)
            if seconds >= max_seconds:
                return max_seconds
        return seconds

    def _read_signal(self, path: Path) -> SignalFile:
        signal = registry.read_signal(path, self._read_options)
        return interpolate_raw(signal) if is_raw(signal) else signal

    def _read_first_signal(self) -> SignalFile:
        while self._paths:
            with self._recorder.record(self._paths[0]), warnings.catch_warnings(action="ignore"):
                return self._read_signal(self._paths[0])
            del self._paths[0]
        raise ValueError("no input could be read, so no model was learned")

    def _convert_chunk(self, chunk: Array, signal: SignalFile) -> Array:
        kind = get_signal_kind(signal.n_axes, signal.sample_rate)
        if kind != self.kind:
            raise ValueError(f"contains {kind}, but the first input contains {self.kind}; learn a model for each")
        if self._joint_channels and chunk.shape[-1] != self.n_channels:
            raise ValueError(f"has {chunk.shape[-1]} channels, but the first input has {self.n_channels}; omit it")
        check_finite(chunk, "the file", allow_nan=True)
        if self.sample_rate and signal.sample_rate != self.sample_rate:
            from scipy.signal import resample_poly

            report_note(f"was resampled from {signal.sample_rate} Hz to the first input's {self.sample_rate} Hz")
            return resample_poly(chunk, self.sample_rate, signal.sample_rate)
        white_level = signal.white_level
        if self.white_level and white_level and white_level != self.white_level:
            return chunk * np.float32(self.white_level / white_level)
        return chunk


def _exclude_sidecar_tables(paths: list[Path], inputs: Sequence[Path]) -> list[Path]:
    """Drop tables that were found in a directory of mostly other files, such as a list of credits."""
    tables = {path for path in paths if path.suffix.lower() in (".csv", ".tsv") and path not in inputs}
    if not tables or 2 * len(tables) > len(paths):
        return paths
    report_note(f"skipped {format_count(len(tables), 'table')}, such as {min(tables)}")
    return [path for path in paths if path not in tables]


def _iter_chunks(signal: SignalFile) -> Iterator[Array]:
    """Yield each batch item with its channels last; one that is not in memory comes in several chunks."""
    if signal.sample_rate:
        for start in range(0, signal.samples.shape[0], _CHUNK_SAMPLES):
            yield signal.samples[start : start + _CHUNK_SAMPLES]
        return
    axes = Axes.from_shape(signal.samples.shape, signal.channel_axis, signal.batch_axes)
    samples = axes.arrange(signal.samples)
    for index in np.ndindex(samples.shape[: len(axes.batch)]):
        item = samples[index]
        if isinstance(item, np.ndarray):
            yield item
        else:
            max_bytes = 4 * _CHUNK_SAMPLES * item.itemsize
            chunks = item.rechunk((*["auto"] * signal.n_axes, -1), block_size_limit=max_bytes).blocks
            yield from map(np.asarray, chunks.ravel())
