"""Find the series of a long-format table, in which key columns state which sensor each row belongs to."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from circlet.io.signal_file import FileFormatError
from circlet.io.table.columns import MIN_STATISTICS_ROWS, Column, Role
from circlet.utils.types import Array

MIN_SERIES_ROWS = 8
_MAX_KEY_CANDIDATES = 8
_MAX_KEY_COLUMNS = 3
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*Z?)?")


def group_rows(keys: Sequence[Column], row_count: int) -> list[Array]:
    """Return the row indices of each distinct combination of `keys`, in order of first occurrence."""
    codes = _combine_codes(keys, row_count)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return sorted(groups, key=lambda rows: rows[0])


def find_series_keys(columns: Sequence[Column], roles: Sequence[Role], selected: Sequence[int]) -> list[int]:
    """Return the indices of the key columns, or none if the table is one series.

    Parameters
    ----------
    columns, roles
        All columns, and their roles if the table were one series.
    selected
        The columns that the user selected as measurements, which cannot be keys.
    """
    row_count = len(columns[0].cells)
    if row_count < MIN_STATISTICS_ROWS:
        return []
    times = [index for index, role in enumerate(roles) if role == Role.TIME and _is_time_key(columns[index], index)]
    candidates = [
        index
        for index in range(len(columns))
        if index not in (*times, *selected) and _is_key_candidate(columns[index], roles[index])
    ]
    candidates.sort(key=lambda index: (not columns[index].evidence.is_series_key, roles[index] == Role.MEASUREMENT))
    del candidates[_MAX_KEY_CANDIDATES:]
    value_roles = (Role.MEASUREMENT, Role.UNCORRELATED, Role.AMBIGUOUS)
    measurements = selected or [index for index, role in enumerate(roles) if role in value_roles]
    time_codes = _combine_codes([columns[index] for index in times], row_count)
    has_repeated_times = bool(times) and time_codes.max() + 1 < 0.75 * row_count

    if has_repeated_times:
        for size in range(1, _MAX_KEY_COLUMNS + 1):
            for keys in itertools.combinations(candidates, size):
                unique_count = _combine_codes([columns[index] for index in (*times, *keys)], row_count).max() + 1
                if unique_count >= 0.98 * row_count and set(measurements) - set(keys):
                    return list(keys)

    found_keys: list[int] = []
    for index in candidates:
        values = [columns[other] for other in measurements if other not in (index, *found_keys)]
        if _separates_series(columns[index], [columns[key] for key in found_keys], values):
            found_keys.append(index)
    if has_repeated_times and not found_keys:
        _reject_interleaved_rows(columns[times[0]], time_codes, [columns[index] for index in measurements])
    return found_keys


def sort_by_time(series: list[Array], time_columns: Sequence[Column]) -> list[Array]:
    """Sort the rows of each series by its timestamps, if they are shuffled and no other time column is in order."""
    for column in time_columns:
        if column.values is None and all(_ISO_DATE_PATTERN.fullmatch(cell.strip()) for cell in column.cells):
            times = np.unique(np.char.strip(column.cells), return_inverse=True)[1]
        elif column.values is not None and column.is_timestamp:
            times = column.values
        else:
            continue
        steps = np.concatenate([np.diff(times[rows]) for rows in series])
        if len(steps) and min(np.mean(steps < 0), np.mean(steps > 0)) > 0.1:
            return [rows[np.argsort(times[rows], kind="stable")] for rows in series]
        break
    return series


def _combine_codes(columns: Sequence[Column], row_count: int) -> Array:
    codes = np.zeros(row_count, np.int64)
    for column in columns:
        codes = np.unique(codes * row_count + column.codes, return_inverse=True)[1]
    return codes


def _is_time_key(column: Column, index: int) -> bool:
    """Return whether a column with the role TIME is part of the timestamp, unlike a row number or a cyclic key."""
    if column.values is None or column.is_timestamp:
        return True
    is_row_number = column.is_integer and bool((np.diff(column.finite_values) == 1).all())
    return not is_row_number and (column.evidence.is_time or (index == 0 and not column.evidence.is_series_key))


def _is_key_candidate(column: Column, role: Role) -> bool:
    if role == Role.MEASUREMENT and len(np.unique(column.finite_values)) > len(column.cells) // MIN_SERIES_ROWS:
        return False
    counts = np.bincount(column.codes)
    if role == Role.MEASUREMENT and counts.max() > 1.2 * counts.min():  # a depth or a coordinate occurs equally often
        return False
    return 2 <= len(counts) <= len(column.cells) // 2


def _separates_series(key: Column, previous_keys: list[Column], measurements: list[Column]) -> bool:
    """Return whether grouping by `key` makes a measurement smoother, or the key names consecutive blocks of rows."""
    row_count = len(key.cells)
    previous_series = group_rows(previous_keys, row_count)
    series = group_rows([*previous_keys, key], row_count)
    if len(series) == len(previous_series) or MIN_SERIES_ROWS * len(series) > row_count:
        return False
    if key.evidence.is_series_key and np.count_nonzero(np.diff(key.codes)) == key.codes.max():
        return True
    period = key.codes.max() + 1
    is_cyclic = np.mean(key.codes[period:] == key.codes[:-period]) > 0.9
    if key.evidence.is_category and not is_cyclic:
        max_ratio = 0.2  # a label that is derived from the value also groups similar values
    else:
        max_ratio = 0.9 if key.evidence.is_series_key or is_cyclic else 0.4
    return any(_compare_roughness(column, series, previous_series) < max_ratio for column in measurements)


def _compare_roughness(column: Column, series: list[Array], baseline_series: list[Array]) -> float:
    """Return the mean absolute step of `column` within `series`, relative to that within `baseline_series`."""
    steps = np.abs(column.compute_steps(series))
    baseline_steps = np.abs(column.compute_steps(baseline_series))
    # A column that is constant within each series is another key, and no evidence.
    return float(steps.mean() / baseline_steps.mean()) if steps.any() and baseline_steps.any() else 1.0


def _reject_interleaved_rows(time_column: Column, time_codes: Array, measurements: list[Column]) -> None:
    """Raise if the rows that share a time are from different sensors although no column identifies them."""
    rows = np.arange(len(time_codes))
    period = int(np.median(np.bincount(time_codes)))
    if not 2 <= period <= len(rows) // MIN_SERIES_ROWS:
        return
    series = [rows[offset::period] for offset in range(period)]
    for column in measurements:
        if _compare_roughness(column, series, [rows]) < 0.3:
            raise FileFormatError(
                f"has {period} rows for each {time_column.name or 'time'}, and {column.name or 'a column'} alternates "
                "between series; name the key column with --series, or pass --series none"
            )
