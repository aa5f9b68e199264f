"""NumPy's .npy format."""

from pathlib import Path

import numpy as np

from circlet.io.output import open_output_path
from circlet.io.signal_file import (
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_numeric,
    check_size,
    infer_axes,
    quantize_samples,
    report_dropped,
)
from circlet.utils.types import DType


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a numeric array. Pickled objects are rejected without being loaded."""
    mapped = np.lib.format.open_memmap(path, "r")
    check_numeric(mapped.dtype)
    check_size(mapped.shape)
    return SignalFile(np.array(mapped), options.axes or infer_axes(mapped.shape), mapped.dtype)


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError if `signal` exceeds the size limit."""
    check_size(signal.samples.shape)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write the samples in the type that `select_array_dtype` gives."""
    report_dropped(".npy", signal.metadata.list_fields() if signal.metadata else [])
    samples = quantize_samples(signal.load_samples(), select_array_dtype(signal, options))
    with open_output_path(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, samples)


def select_array_dtype(signal: SignalFile, options: WriteOptions) -> DType:
    """Return the type for an array output: that of an array input, or else that of the unrounded result."""
    is_array = signal.metadata is None or signal.source_suffix == ".zarr"
    return signal.stored_dtype if is_array or options.dtype is not None else signal.samples.dtype
