"""Detect the delimiter of a text table."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from circlet.io.signal_file import FileFormatError
from circlet.io.table.numbers import is_number, is_text

NO_DELIMITER = "\x1f"
_DELIMITERS = "\t;|, "  # in order of priority
_SUBSAMPLE_SIZE = 500
_MAX_HEADER_LINE = 100
_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")

Item = TypeVar("Item")


def take_subsample(items: Sequence[Item]) -> Sequence[Item]:
    """Return a few hundred evenly spaced items. The stride is odd, so that alternating rows are both represented."""
    return items[:: 1 + len(items) // _SUBSAMPLE_SIZE | 1]


def detect_delimiter(lines: list[str], decimal_mark: str | None) -> str:
    """Return the delimiter of `lines`, or `NO_DELIMITER` for a single column.

    Among the delimiters that isolate a number in most lines, prefer one that splits a header into as many cells as
    the data, then the one that leaves the most digits in numeric cells.
    """
    content_lines = [line.strip("\r\n ") for line in lines if line.strip() and not line.startswith("#")]
    subsample = [line for line in take_subsample(content_lines) if any(map(str.isdigit, line))]
    scores = {}
    for delimiter in _DELIMITERS:
        rows = [_split_line(line, delimiter) for line in subsample]
        rows = [row for row in rows if len(row) > 1 and any(map(is_number, row))]
        if 2 * len(rows) > len(subsample):
            width = Counter(map(len, rows)).most_common(1)[0][0]
            leading_rows = (_split_line(line, delimiter) for line in content_lines[:_MAX_HEADER_LINE])
            has_header = any(len(row) == width and not any(map(is_number, row)) for row in leading_rows)
            digit_count = sum(sum(map(str.isdigit, cell)) for row in rows for cell in row if is_number(cell))
            # Spaces also separate the words of titles and text cells.
            scores[delimiter] = (has_header and delimiter != " ", digit_count)
    delimiter = max(scores, key=scores.__getitem__, default=NO_DELIMITER)
    if delimiter == "," and _has_one_column(content_lines, subsample, decimal_mark):
        return NO_DELIMITER
    return delimiter


def _split_line(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _has_one_column(lines: list[str], subsample: list[str], decimal_mark: str | None) -> bool:
    """Return whether lines such as 21,5 are one number each rather than two."""
    numeric_lines = [line for line in subsample if not any(map(is_text, line.split(",")))]
    if not numeric_lines or not all(map(_DECIMAL_COMMA_PATTERN.fullmatch, numeric_lines)):
        return False
    if decimal_mark:
        return decimal_mark == ","
    if any(re.search(r",0\d|^-0,", line) for line in numeric_lines):
        return True
    header_lines = list(itertools.takewhile(lambda line: not _DECIMAL_COMMA_PATTERN.fullmatch(line), lines))
    if header_lines and "," in header_lines[-1]:
        return False
    # Among this many fractional parts, some would start with a zero.
    if sum(bool(re.search(r",\d\d", line)) for line in numeric_lines) > 100:
        return False
    if header_lines:
        return True
    raise FileFormatError(
        f"{numeric_lines[0]!r} may be one number or two; add a header, or pass --decimal , or --decimal ."
    )
