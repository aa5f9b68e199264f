"""Read the measurement columns of a CSV or TSV file, and write it back with every other character unchanged."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.io.signal_file import FileFormatError, ReadOptions, SignalFile, WriteOptions, report_note
from circlet.io.table import numbers
from circlet.io.table.columns import Column, Role, classify_column
from circlet.io.table.layout import TableLayout, read_layout
from circlet.io.table.metadata import TableMetadata
from circlet.io.table.series import MIN_SERIES_ROWS, find_series_keys, group_rows, sort_by_time
from circlet.utils.files import write_atomically
from circlet.utils.types import Array

_NO_SERIES = "none"


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read the columns in `options.columns`, or else the measurements, as an array of shape (n_rows, n_columns)."""
    layout = read_layout(path, options.decimal, options.header)
    selected = list(dict.fromkeys(map(layout.find_column, options.columns)))
    columns, decimal_marks = _parse_columns(layout, selected, options.decimal)
    roles = _classify_columns(columns, [np.arange(len(layout.data_indices))])
    if Role.TIME in roles:
        layout, columns = _drop_empty_rows(layout, columns, roles)

    if options.series == (_NO_SERIES,) and _NO_SERIES not in layout.names:
        keys = []
    else:
        keys = list(map(layout.find_column, options.series)) or find_series_keys(columns, roles, selected)
    series = group_rows([columns[key] for key in keys], len(layout.data_indices))
    if keys:
        roles = _classify_columns(columns, series)
        roles = [Role.SERIES_KEY if index in keys else role for index, role in enumerate(roles)]
    selected = selected or _select_measurements(layout, columns, roles)
    time_columns = [columns[index] for index, role in enumerate(roles) if role == Role.TIME and index not in selected]
    series = sort_by_time(series, time_columns)

    samples = np.column_stack([_get_samples(layout, columns[index], index) for index in selected])
    metadata = TableMetadata(
        layout=layout,
        suffix=path.suffix.lower(),
        columns=selected,
        decimal_marks=[decimal_marks[index] for index in selected],
        values=samples,
        unchanged_columns=[
            (layout.get_name(index), Role.NOT_SELECTED if role in (Role.MEASUREMENT, Role.AMBIGUOUS) else role)
            for index, role in enumerate(roles)
            if index not in selected and (layout.names[index] or any(columns[index].cells))
        ],
        times=next((column.values for column in time_columns if column.values is not None), None),
        series={_format_series_name(layout, columns, keys, rows[0]): rows for rows in series},
        key_names=list(map(layout.get_name, keys)),
    )
    short_names = [name for name, rows in metadata.series.items() if name and len(rows) < MIN_SERIES_ROWS]
    if short_names:
        report_note(f"{len(short_names)} series, such as {short_names[0]}, have fewer than {MIN_SERIES_ROWS} rows")
    return SignalFile(samples, "XC", samples.dtype, metadata)


def read_matrix(path: Path) -> Array:
    """Read every numeric column of a text file, with no classification, as an array of shape (n_rows, n_columns)."""
    layout = read_layout(path, ".", has_header=False)
    columns, _ = _parse_columns(layout, [], None)
    return np.column_stack([_get_samples(layout, columns[index], index) for index in layout.numeric_columns])


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError unless `signal` is a time series."""
    if signal.axes not in ("X", "XC", "CX"):
        raise FileFormatError(f"has shape {signal.samples.shape}, but {suffix} stores time series; write .npy or .tif")
    if np.issubdtype(signal.samples.dtype, np.complexfloating):
        raise FileFormatError(f"has complex samples, which {suffix} cannot store; write .npy")


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write `signal` as a table. If it was read from one, format only the cells whose values changed."""
    samples = np.asarray(signal.samples, float)
    samples = samples.T if signal.axes == "CX" else samples.reshape(len(samples), -1)
    table = signal.metadata
    suffix = path.suffix.lower()
    encoding = table.layout.encoding if isinstance(table, TableMetadata) else "utf-8"
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t", lineterminator="\n")
        if not isinstance(table, TableMetadata):
            cells = (numbers.format_cells(column, ".", numbers.count_decimals(column)) for column in samples.T)
            writer.writerows(zip(*cells, strict=True))
        elif suffix in (table.suffix, ".txt"):
            for record, changes in zip(table.layout.records, _iter_changes(table, samples), strict=True):
                file.write(_edit_record(record, changes, table.layout.delimiter) if changes else record)
        else:
            for row, changes in zip(table.layout.rows, _iter_changes(table, samples), strict=True):
                width = max(len(row), max(changes, default=-1) + 1)
                writer.writerow(changes.get(index) or "".join(row[index : index + 1]) for index in range(width))


def _parse_columns(
    layout: TableLayout, selected: Sequence[int], decimal_mark: str | None
) -> tuple[list[Column], dict[int, str]]:
    """Return all columns, and the decimal mark of the numeric ones: their own if unambiguous, else that of the rest."""
    cells = list(map(layout.get_cells, range(len(layout.names))))
    numeric_cells = {index: cells[index] for index in sorted({*layout.numeric_columns, *selected})}
    found_marks = {index: decimal_mark or numbers.find_decimal_mark(cells[index]) for index in numeric_cells}
    default_mark = next(filter(None, found_marks.values()), None) or _infer_decimal_mark(layout, numeric_cells)
    marks = {index: mark or default_mark for index, mark in found_marks.items()}
    columns = [
        Column(name, cells[index], numbers.parse_cells(cells[index], marks[index]) if index in marks else None)
        for index, name in enumerate(layout.names)
    ]
    return columns, marks


def _infer_decimal_mark(layout: TableLayout, numeric_cells: dict[int, list[str]]) -> str:
    """Return the decimal mark if three digits follow every mark: the delimiter must imply it, or all numbers use it."""
    for cells in numeric_cells.values():
        number_cells = [(index, cell) for index, cell in enumerate(cells) if numbers.is_number(cell)]
        for mark in ",.":
            marked_cells = [(index, cell) for index, cell in number_cells if mark in cell]
            if not marked_cells:
                continue
            matches_delimiter = (mark == ",") == (layout.delimiter == ";")
            if matches_delimiter or (len(marked_cells) == len(number_cells) and layout.delimiter != ","):
                return mark
            index, cell = marked_cells[0]
            raise FileFormatError(
                f"line {layout.get_line_number(index)}: {cell!r} may have a decimal mark or a thousands separator; "
                "pass --decimal , or --decimal ."
            )
    return "," if layout.delimiter == ";" else "."


def _classify_columns(columns: list[Column], series: list[Array]) -> list[Role]:
    numeric = [index for index, column in enumerate(columns) if column.values is not None]
    first = numeric[0] if len(numeric) > 1 else None
    return [classify_column(column, series, index == first) for index, column in enumerate(columns)]


def _drop_empty_rows(layout: TableLayout, columns: list[Column], roles: list[Role]) -> tuple[TableLayout, list[Column]]:
    """Remove the rows that have neither a time nor a value, which are not samples."""
    is_sample = ~np.isnan([column.values for column in columns if column.values is not None]).all(axis=0)
    for column, role in zip(columns, roles, strict=True):
        if column.values is None and role == Role.TIME:
            is_sample |= np.array(list(map(bool, column.cells)))
    if is_sample.all():
        return layout, columns
    layout = replace(layout, data_indices=np.array(layout.data_indices)[is_sample].tolist())
    return layout, [
        Column(column.name, layout.get_cells(index), None if column.values is None else column.values[is_sample])
        for index, column in enumerate(columns)
    ]


def _select_measurements(layout: TableLayout, columns: list[Column], roles: list[Role]) -> list[int]:
    """Return the indices of the measurement columns, or raise if there is none or a column is ambiguous."""
    measurements = [index for index, role in enumerate(roles) if role == Role.MEASUREMENT]
    ambiguous = [layout.get_name(index) for index, role in enumerate(roles) if role == Role.AMBIGUOUS]
    if measurements and not ambiguous:
        return measurements
    if not measurements:
        candidates = [index for index in layout.numeric_columns if _may_be_measurement(columns[index])]
        if len(candidates) == 1 and (len(columns) == 1 or columns[candidates[0]].evidence.is_measurement):
            return candidates
        summary = ", ".join(f"{layout.get_name(index)} ({roles[index]})" for index in layout.numeric_columns)
        raise FileFormatError(f"has no column that is evidently a measurement: {summary}; select with --columns")
    example = ",".join(layout.names[index] or str(index + 1) for index in measurements)
    raise FileFormatError(
        f"{', '.join(ambiguous)}: integers that may be measurements or labels; list the measurements with --columns "
        f"(the unambiguous ones are {example})"
    )


def _may_be_measurement(column: Column) -> bool:
    name = column.evidence
    return not (column.is_timestamp or name.is_time or name.is_identifier or name.is_category)


def _get_samples(layout: TableLayout, column: Column, index: int) -> Array:
    """Return the values of a measurement column, with NaN for fill values. Raise if a cell is not a number."""
    assert column.values is not None
    for row in np.flatnonzero(np.isinf(column.values))[:1]:
        raise FileFormatError(
            f"line {layout.get_line_number(row)}: {column.cells[row]!r} in {layout.get_name(index)} is not a number; "
            "correct or clear the cell, or select other --columns"
        )
    fill_values = numbers.find_fill_values(column.values)
    for value in fill_values:
        report_note(f"{value:g} in {layout.get_name(index)} was read as a missing sample")
    return np.where(np.isin(column.values, fill_values), np.nan, column.values)


def _format_series_name(layout: TableLayout, columns: list[Column], keys: list[int], row: int) -> str:
    return ", ".join(f"{layout.get_name(key)}={columns[key].cells[row].strip()}" for key in keys)


def _iter_changes(table: TableMetadata, samples: Array) -> Iterator[dict[int, str]]:
    """Yield, for each record of the file, its new cells by column index."""
    changed_values = np.where(samples == table.values, np.nan, samples)
    cells = np.empty(samples.shape, object)
    for rows in table.series.values():  # series may differ in scale, and so in their number of decimals
        for index, mark in enumerate(table.decimal_marks):
            n_decimals = numbers.count_decimals(samples[rows, index])
            cells[rows, index] = list(numbers.format_cells(changed_values[rows, index], mark, n_decimals))
    row_by_record = {record: row for row, record in enumerate(table.layout.data_indices)}
    for record in range(len(table.layout.rows)):
        new_cells = zip(table.columns, cells[row_by_record[record]], strict=True) if record in row_by_record else ()
        yield {column: cell for column, cell in new_cells if cell}


def _edit_record(record: str, changes: dict[int, str], delimiter: str) -> str:
    """Return `record` with the cells in `changes` replaced, and their quoting and indentation preserved."""
    line = record.rstrip("\r\n")
    if delimiter == " ":
        cells = re.findall(r"\s*\S+", line)
        delimiter = ""
    elif '"' in line:
        cells = re.findall(rf'((?: *"(?:[^"]|"")*")?[^{delimiter}]*)[{delimiter}]', line + delimiter)
    else:
        cells = line.split(delimiter)
    cells += [""] * (max(changes) + 1 - len(cells))
    for column, new_cell in changes.items():
        old_cell = cells[column]
        indent = old_cell[: len(old_cell) - len(old_cell.lstrip())]
        if column and not indent and not delimiter:
            indent = " "
        needs_quotes = '"' in old_cell or (delimiter == "," and "," in new_cell)
        cells[column] = f'{indent}"{new_cell}"' if needs_quotes else indent + new_cell
    return delimiter.join(cells) + record[len(line) :]
