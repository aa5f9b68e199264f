"""Locate the data rows of a text table among its titles, headers, comments and totals."""

import csv
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from circlet.io.signal_file import FileFormatError
from circlet.io.table.delimiter import detect_delimiter, take_subsample
from circlet.io.table.numbers import find_decimal_mark, is_number, is_text, parse_cells
from circlet.utils.types import Array

MAX_FILE_BYTES = 500 * 10**6
_SUMMARY_PATTERN = re.compile(r"\s*((grand |sub)?total|sum|summe|mean|average)\b", re.IGNORECASE)
_MALFORMED_NUMBER_PATTERN = re.compile(r"\d[^\w\s]\d|^\s*([-+]?inf(inity)?|#[A-Z/0]+[!?])\s*$", re.IGNORECASE)
_UNIT_PATTERN = re.compile(r"\s*([(\[].*[)\]]|\S{0,4})\s*")
_HEADER_TEST_ROWS = 1000

Row = list[str]


@dataclass(frozen=True)
class TableLayout:
    """The records of a delimited text file.

    Attributes
    ----------
    records, rows
        The verbatim text of each record, and its cells.
    data_indices
        The indices of the records that are samples.
    numeric_columns
        The indices of the columns that hold numbers.
    names
        The header cell of each column; empty if there is none.
    """

    encoding: str
    delimiter: str
    records: list[str]
    rows: list[Row]
    data_indices: list[int]
    numeric_columns: list[int]
    names: list[str]

    def get_cells(self, column: int) -> list[str]:
        """Return the cell of `column` in each data row."""
        return [row[column] if column < len(row) else "" for row in map(self.rows.__getitem__, self.data_indices)]

    def get_name(self, column: int) -> str:
        """Return the name of `column` for messages."""
        return self.names[column] or f"column {column + 1}"

    def get_line_number(self, sample_index: int) -> int:
        """Return the line, from 1, on which a data row starts."""
        return 1 + sum(max(1, record.count("\n")) for record in self.records[: self.data_indices[sample_index]])

    def find_column(self, name: str) -> int:
        """Return the index of the column with this name, or with this number from 1."""
        for normalize in (str, str.casefold):
            matches = [index for index, cell in enumerate(self.names) if normalize(cell) == normalize(name.strip())]
            if len(matches) > 1:
                raise FileFormatError(f"has {len(matches)} columns named {name!r}; select by number, from 1")
            if matches:
                return matches[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        choices = ", ".join(cell or str(number) for number, cell in enumerate(self.names, 1))
        raise FileFormatError(f"has no column {name!r}; choose from {choices}")


def read_layout(path: Path, decimal_mark: str | None, has_header: bool | None) -> TableLayout:
    """Split a file into records and find its data rows.

    Parameters
    ----------
    path
        A CSV, TSV or space-delimited file.
    decimal_mark
        "." or ",", or None to infer it.
    has_header
        Whether a first row of numbers is a header, or None to infer it.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FileFormatError(
            f"exceeds the limit of {MAX_FILE_BYTES // 10**6} MB for a table; save its samples as .npy"
        )
    data = path.read_bytes()
    encoding = json.detect_encoding(data)  # UTF-8, unless a byte-order mark specifies otherwise
    text = data.decode(encoding, "surrogateescape")  # other bytes occur only in text cells, and are written back as is
    if "\0" in text:
        raise FileFormatError("is not a text file; correct its extension, or save it as CSV")
    lines = io.StringIO(text, newline="").readlines()
    delimiter = detect_delimiter(lines, decimal_mark)
    records, rows = _split_records(lines, delimiter)
    row_format = _RowFormat.from_rows(rows)
    first_index, header = _find_data_start(rows, row_format, has_header)
    data_indices = _list_data_rows(rows, row_format, first_index, header)
    _check_widths(rows, records, data_indices, row_format.width)
    names = [cell.strip().lstrip("#").strip() for cell in header] + [""] * row_format.width
    numeric_columns = row_format.numeric_columns
    return TableLayout(encoding, delimiter, records, rows, data_indices, numeric_columns, names[: row_format.width])


def _split_records(lines: list[str], delimiter: str) -> tuple[list[str], list[Row]]:
    if delimiter == " ":
        return lines, [line.split() for line in lines]
    records = []
    rows = []
    start = 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        records.append("".join(lines[start : reader.line_num]))
        rows.append(row)
        start = reader.line_num
    line_count = records[-1].count("\n") if records else 0
    if line_count > 1 and records[-1].count('"') % 2:
        raise FileFormatError(f"line {start - line_count + 1} has an unterminated quotation mark; close it")
    return records, rows


def _is_blank(row: Row) -> bool:
    return not "".join(row).strip()


def _is_comment(row: Row) -> bool:
    if not row or not row[0].startswith(("#", "//")):
        return False
    return is_text(row[0]) and not re.fullmatch(r"#[A-Z/0]+[!?]", row[0])


@dataclass(frozen=True)
class _RowFormat:
    """The most common number of cells in a row, the numeric columns, and the columns of dates and times as text."""

    width: int
    numeric_columns: list[int]
    timestamp_columns: list[int]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> "_RowFormat":
        subsample = [row for row in take_subsample(rows) if any(map(is_number, row)) and not _is_comment(row)]
        if not subsample:
            raise FileFormatError("has no column of numbers; keep units in the header, and one number in each cell")
        width = Counter(map(len, reversed(subsample))).most_common(1)[0][0]
        numeric_columns = []
        timestamp_columns = []
        for column in range(width):
            cells = [row[column].strip() for row in subsample if column < len(row)]
            texts = list(filter(is_text, cells))
            if sum(map(is_number, cells)) > len(texts):
                numeric_columns.append(column)
            elif 2 * sum(text[0].isdigit() for text in texts) > len(texts):
                timestamp_columns.append(column)
        return cls(width, numeric_columns, timestamp_columns)

    @property
    def named_columns(self) -> list[int]:
        """The columns that a header must name; that of an index column is often empty."""
        return self.numeric_columns[1:] or self.numeric_columns

    def is_data(self, row: Row) -> bool:
        cells = dict(enumerate(cell.strip() for cell in row))
        values = [cells.get(column, "") for column in self.numeric_columns]
        initials = [cells.get(column, "")[:1] for column in self.timestamp_columns]
        has_content = any(value.strip("-–—") for value in values) or any(map(str.isdigit, initials))
        return has_content and not any(map(is_text, values)) and not any(map(str.isalpha, initials))

    def is_malformed_data(self, row: Row) -> bool:
        if len(row) < self.width:
            return False
        cells = [row[column] for column in self.numeric_columns + self.timestamp_columns]
        return any(is_number(cell) or _MALFORMED_NUMBER_PATTERN.search(cell) for cell in cells)

    def is_footer(self, row: Row) -> bool:
        if _is_blank(row) or _is_comment(row) or _SUMMARY_PATTERN.match(row[0]):
            return True
        return not self.is_data(row) and not self.is_malformed_data(row)


def _find_data_start(rows: list[Row], row_format: _RowFormat, has_header: bool | None) -> tuple[int, Row]:
    """Return the index of the first data row, and the header, which is empty if there is none."""
    width = row_format.width
    columns = row_format.named_columns
    first = next((index for index, row in enumerate(rows) if len(row) >= width and row_format.is_data(row)), None)
    if first is None or not columns:
        raise FileFormatError("has no row of numbers; keep units in the header, and one number in each cell")
    start = first
    while start and row_format.is_malformed_data(rows[start - 1]):
        start -= 1
    if start and len(rows[start - 1]) >= width and all(is_text(rows[start - 1][column]) for column in columns):
        first = start  # malformed rows below a header are data, not titles
    candidates = [row for row in rows[:first] if len(row) > columns[-1] and all(row[c].strip() for c in columns)]
    if not candidates or not any(is_text(candidates[-1][column]) for column in columns):
        if has_header is None:
            has_header = _is_numeric_header(rows, first, row_format)
        if has_header:
            return first + 1, rows[first]
    if len(candidates) > 1 and len(candidates[-1]) > 1 and all(map(_UNIT_PATTERN.fullmatch, candidates[-1])):
        return first, candidates[-2]
    return first, candidates[-1] if candidates else []


def _is_numeric_header(rows: list[Row], index: int, row_format: _RowFormat) -> bool:
    """Return whether the numbers in `rows[index]` name their columns, as wavelengths or channel numbers do."""
    columns = [column for column in row_format.numeric_columns if is_number(rows[index][column])]
    below = [row for row in rows[index + 1 : index + _HEADER_TEST_ROWS] if len(row) >= row_format.width]
    below = list(filter(row_format.is_data, below))
    if not columns or not below:
        return False
    cells = [[row[column].strip() for row in (rows[index], *below)] for column in columns]
    decimal_mark = find_decimal_mark(cell for column in cells for cell in column) or "."
    values = [parse_cells(column, decimal_mark) for column in cells]
    labels = np.array([column[0] for column in values])
    if len(np.unique(labels)) < len(labels):
        return False
    jump_ratios = np.array([_measure_initial_jump(column) for column in values])
    is_fractional = np.array([np.mean([not cell.lstrip("-").isdecimal() for cell in c[1:]]) > 0.8 for c in cells])
    differs_in_format = all(column[0].isdecimal() for column in cells) and is_fractional[-1]
    is_enumeration = np.array_equal(labels, np.arange(len(labels)))  # as pandas writes for unnamed columns
    is_enumeration |= len(labels) > 1 and np.array_equal(labels, np.arange(len(labels)) + 1)
    # The first of three or more columns may be an axis, under any corner cell.
    is_outlier = bool((jump_ratios[int(len(labels) > 2) :] > 5).all())
    if differs_in_format and is_fractional.all() and (is_enumeration or (is_outlier and len(labels) > 1)):
        return True
    if (is_outlier and (len(labels) > 1 or differs_in_format)) or (is_enumeration and (jump_ratios > 5).any()):
        raise FileFormatError(
            f"line {index + 1} ({', '.join(rows[index][:4])}) may be a header or a sample; pass --header or --no-header"
        )
    return False


def _measure_initial_jump(values: Array) -> float:
    """Return the first difference of `values` relative to the largest later one, or 0 if there are too few."""
    steps = np.abs(np.diff(values[np.isfinite(values)]))
    return float(steps[0] / max(steps[1:].max(), 1e-100)) if len(steps) > 8 else 0.0


def _list_data_rows(rows: list[Row], row_format: _RowFormat, first: int, header: Row) -> list[int]:
    if first == len(rows):
        raise FileFormatError("has a header but no data rows")
    width = row_format.width
    last = next((index for index in range(len(rows) - 1, first, -1) if not row_format.is_footer(rows[index])), first)
    # In an all-numeric table, a row of empty cells is a sample with every value missing.
    is_double_spaced = 2 * sum(map(_is_blank, rows[first:last])) >= last - first > 2
    keeps_blank_rows = len(row_format.numeric_columns) == width and not is_double_spaced
    repeated_header = header if any(map(is_text, header)) else None

    def is_sample(row: Row) -> bool:
        if _is_blank(row):
            return keeps_blank_rows and max(len(row), 1) >= width
        return row != repeated_header and not _is_comment(row)

    return [index for index in range(first, last + 1) if is_sample(rows[index])]


def _check_widths(rows: list[Row], records: list[str], data_indices: list[int], width: int) -> None:
    for index in data_indices:
        if len(rows[index]) > width and any(map(is_number, rows[index][width:])):
            raise FileFormatError(
                f"line {index + 1} has {len(rows[index])} cells, expected {width}; "
                "quote the cells that contain the delimiter"
            )
    last = data_indices[-1]
    if len(rows[last]) < width and not records[last].endswith(("\n", "\r")):
        raise FileFormatError(f"is truncated in line {last + 1}; copy it again, or delete that line")
