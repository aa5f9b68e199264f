"""Parse and format numbers as spreadsheets write them: either decimal mark, grouped thousands, missing-value tokens."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from circlet.utils.types import Array

MISSING_TOKENS = frozenset(
    ["", "na", "n/a", "#n/a", "#nv", "nan", "-nan", "null", "none", "missing", "-", "--", "–", "—", "?"]
)
_GROUP_SEPARATOR_BY_MARK = {".": ",", ",": "."}
_PATTERN_BY_MARK = {
    mark: re.compile(
        rf"[-+−]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{separator}\s'’]\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, separator in _GROUP_SEPARATOR_BY_MARK.items()
}
_GUARD_DIGITS = 3
_FILL_VALUES = (-99999, -9999, -9999.9, -9999.99, -999, -999.9, -999.99, -999.25, -99.9, -99.99, 999.9, 9999, 9999.9)


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return any(pattern.fullmatch(cell.strip()) for pattern in _PATTERN_BY_MARK.values())


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a missing-value token."""
    return cell.strip().lower() not in MISSING_TOKENS and not is_number(cell)


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first unambiguous number in `cells`; 1.234 is ambiguous."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in _PATTERN_BY_MARK.items() if pattern.fullmatch(cell.strip())]
            if len(marks) == 1:
                return marks[0]
    return None


def parse_cells(cells: Sequence[str], decimal_mark: str) -> Array:
    """Return the values of `cells`: NaN for a missing value, and infinity for text."""
    separator = _GROUP_SEPARATOR_BY_MARK[decimal_mark]

    def parse_cell(cell: str) -> float:
        try:
            if separator not in cell and "_" not in cell:  # float() accepts 1_000
                return float(cell.replace(",", "."))
        except ValueError:
            pass
        text = cell.strip()
        if _PATTERN_BY_MARK[decimal_mark].fullmatch(text):
            return float(re.sub(rf"[{separator}\s'’]", "", text).replace(",", ".").replace("−", "-"))
        return math.nan if text.lower() in MISSING_TOKENS else math.inf

    return np.fromiter(map(parse_cell, cells), float, len(cells))


def find_fill_values(values: Array) -> Array:
    """Return the conventional codes for a missing value, such as -9999, that lie far outside the range of `values`."""
    is_candidate = np.isin(values, _FILL_VALUES)
    remaining = values[~is_candidate & np.isfinite(values)]
    candidates = np.unique(values[is_candidate])
    if remaining.size < 2:
        return candidates[:0]
    distances = np.maximum(remaining.min() - candidates, candidates - remaining.max())
    return candidates[distances > np.ptp(remaining)]


def count_decimals(values: Array) -> int:
    """Return the number of decimals that resolves a thousandth of the small differences between adjacent `values`."""
    steps = np.abs(np.diff(values[~np.isnan(values)]))
    steps = steps[steps > 0]
    return _GUARD_DIGITS - math.floor(math.log10(np.quantile(steps, 0.25, method="lower"))) if steps.size else 15


def format_cells(values: Array, decimal_mark: str, n_decimals: int) -> Iterator[str]:
    """Yield one cell for each value; NaN gives an empty cell."""
    for value in map(float, values):
        yield "" if math.isnan(value) else repr(round(value, n_decimals)).replace(".", decimal_mark)
