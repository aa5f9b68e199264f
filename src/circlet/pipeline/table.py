"""Split a table into its series for a task, merge the results, and report which columns are processed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from circlet.io.signal_file import SignalFile
from circlet.io.table.metadata import TableMetadata
from circlet.utils.types import Array, ArraySource

_MAX_LISTED_NAMES = 12


def split_series(signal: SignalFile) -> list[SignalFile]:
    """Return one signal per series of a table, with its rows in time order. Any other signal is its own only series.

    The metadata of each series has its `times`, and its `series_name` if the table is in long format.
    """
    table = signal.metadata
    if not isinstance(table, TableMetadata):
        return [signal]
    return [
        replace(
            signal,
            samples=signal.samples[rows],
            metadata=replace(table, times=None if table.times is None else table.times[rows], series_name=name or None),
        )
        for name, rows in table.series.items()
    ]


def merge_series(signal: SignalFile, results: Sequence[SignalFile]) -> SignalFile:
    """Return `signal` with the samples of `results`, which correspond to ``split_series(signal)``."""
    table = signal.metadata
    if not isinstance(table, TableMetadata):
        return results[0]
    samples = np.empty(signal.samples.shape)
    for rows, result in zip(table.series.values(), results, strict=True):
        samples[rows] = result.samples
    return replace(signal, samples=samples)


def describe_columns(signal: SignalFile) -> tuple[str, dict[str, object]]:
    """Return a message and JSON fields that name the processed and the unchanged columns; empty for a non-table."""
    table = signal.metadata
    if not isinstance(table, TableMetadata):
        return "", {}
    message = f"{'columns' if len(table.names) > 1 else 'column'} {_join_names(table.names, ' and ')}"
    fields: dict[str, object] = {"columns": table.names, "unchanged_columns": dict(table.unchanged_columns)}
    if table.key_names:
        message += f" in {len(table.series)} series by {' and '.join(table.key_names)}"
        fields |= {"series_columns": table.key_names, "series": list(table.series)}
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in table.unchanged_columns:
        names_by_reason.setdefault(reason, []).append(name)
    if names_by_reason:
        groups = (f"{_join_names(names, ', ')} ({reason})" for reason, names in names_by_reason.items())
        message += f" [unchanged: {'; '.join(groups)}]"
    return message, fields


def get_sample_columns(signal: SignalFile) -> ArraySource:
    """Return the samples of audio or a time series with shape (n_samples, n_channels). Audio is not loaded."""
    if signal.axes not in ("X", "XC", "CX"):
        raise ValueError(
            f"has shape {signal.samples.shape} ({signal.axes}), but this command takes audio or a time series"
        )
    if signal.sample_rate:
        return signal.samples
    samples = np.asarray(signal.samples)
    return samples.T if signal.axes == "CX" else samples.reshape(len(samples), -1)


def replace_sample_columns(signal: SignalFile, columns: Array) -> SignalFile:
    """Return `signal` with the samples `columns`, of shape (n_samples, n_channels): invert `get_sample_columns`."""
    return replace(signal, samples=columns.T if signal.axes == "CX" else columns.reshape(signal.samples.shape))


def _join_names(names: Sequence[str], separator: str) -> str:
    if len(names) <= _MAX_LISTED_NAMES:
        return separator.join(names)
    return f"{', '.join(names[:3])}, ..., {names[-1]} ({len(names)} in all)"
