"""The residual of a task: its input minus its output."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from circlet.io import registry
from circlet.io.audio.source import BlockSpool
from circlet.io.signal_file import FileFormatError, SignalFile, WriteOptions, report_note
from circlet.utils.files import open_temporary_file
from circlet.utils.types import Array
from circlet.utils.validation import get_float_dtype


def select_residual_options(signal: SignalFile, path: Path) -> WriteOptions:
    """Return the options that store the residual of `signal` at `path`: as floats, if the format has them.

    Raise FileFormatError if the format can store it neither as floats nor offset by half of the white level.
    """
    registry.check_writable(signal, path)
    options = WriteOptions(dtype=get_float_dtype(signal.samples.dtype))
    try:
        registry.check_writable(signal, path, options)
    except FileFormatError:
        if signal.n_axes > 1 and not signal.white_level:
            raise FileFormatError("cannot store signed floats; give --residual a .tif, .nii or .npy file") from None
        return WriteOptions()
    return options


def write_residual(path: Path, signal: SignalFile, output: SignalFile, resources: ExitStack) -> SignalFile:
    """Write ``signal - output`` to `path`, and return `output` in a form that can still be written.

    An iterator of audio blocks can be consumed only once, so it is spooled to a file that `resources` closes.
    """
    options = select_residual_options(signal, path)
    if not hasattr(output.samples, "shape"):
        spool = BlockSpool(resources.enter_context(open_temporary_file(path.parent)))
        for block in output.samples:
            spool.append(block)
        registry.write_signal(path, replace(signal, samples=_iter_differences(signal, spool)), options)
        return replace(output, samples=spool)
    residual = _subtract_signals(signal, output)
    if options.dtype is None and signal.white_level:
        offset = (signal.white_level + 1) / 2
        report_note(f"{path.suffix} has no negative values, so {offset:g} was added to the residual; .tif is exact")
        residual = replace(residual, samples=residual.samples + offset)
    registry.write_signal(path, residual, options)
    return output


def _subtract_signals(signal: SignalFile, output: SignalFile) -> SignalFile:
    extra_signals = tuple(map(_subtract_signals, signal.extra_signals, output.extra_signals))
    minuend = signal.samples[:].astype(get_float_dtype(signal.samples.dtype), copy=False)
    return replace(output, samples=minuend - output.samples, extra_signals=extra_signals)


def _iter_differences(signal: SignalFile, blocks: Iterable[Array]) -> Iterator[Array]:
    start = 0
    for block in blocks:
        yield signal.samples[start : start + len(block)] - block
        start += len(block)
