"""Decide which numeric columns of a table are measurements. A column is one only on positive evidence."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from circlet.io.table.delimiter import take_subsample
from circlet.io.table.names import NameEvidence, parse_name
from circlet.utils.types import Array

MIN_STATISTICS_ROWS = 20
_MIN_MEASUREMENT_LEVELS = 8
_COMPACT_DATE_PATTERN = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?(\.\d*)?")
_UNIX_TIME_RANGE = (9e8, 2.2e9)  # seconds: 1998 to 2039


class Role(StrEnum):
    """What a column holds. The values are printed in reports."""

    MEASUREMENT = "measurement"
    TIME = "time or index"
    LABEL = "identifier or label"
    CONSTANT = "constant"
    UNCORRELATED = "uncorrelated integers"
    AMBIGUOUS = "ambiguous"
    TEXT = "text"
    SERIES_KEY = "series key"
    NOT_SELECTED = "not selected"


@dataclass(frozen=True)
class Column:
    """One column of the data rows. `values` is None for a text column, and NaN where a cell is missing."""

    name: str
    cells: list[str]
    values: Array | None

    @cached_property
    def evidence(self) -> NameEvidence:
        """What the name suggests."""
        return parse_name(self.name)

    @cached_property
    def finite_values(self) -> Array:
        """The values without missing and malformed cells."""
        return np.empty(0) if self.values is None else self.values[np.isfinite(self.values)]

    @cached_property
    def is_integer(self) -> bool:
        """Whether all values are integers."""
        return bool((self.finite_values == np.rint(self.finite_values)).all())

    @cached_property
    def codes(self) -> Array:
        """For each row, the index of its cell among the distinct cells, in order of first occurrence.

        A rare spelling that differs from a common one only in case, Unicode form or a final period is the same cell.
        """
        counts = Counter(self.cells)
        canonical_cells = {cell: cell.strip() for cell in counts}
        if self.values is None:
            most_common: dict[str, str] = {}
            for cell, count in counts.most_common():
                common = most_common.setdefault(unicodedata.normalize("NFKC", cell).casefold().strip(" ."), cell)
                if 10 * count <= counts[common]:
                    canonical_cells[cell] = common.strip()
        code_by_cell: dict[str, int] = {}
        return np.array([code_by_cell.setdefault(canonical_cells[cell], len(code_by_cell)) for cell in self.cells])

    @cached_property
    def is_timestamp(self) -> bool:
        """Whether the values are dates such as 20200131, or Unix times in seconds to nanoseconds."""
        values = self.finite_values
        if not values.size:
            return False
        if all(_COMPACT_DATE_PATTERN.fullmatch(repr(value)) for value in take_subsample(values.tolist())):
            return True
        low, high = _UNIX_TIME_RANGE
        is_unix_time = any(low * 1000**power < values.min() <= values.max() < high * 1000**power for power in range(4))
        return is_unix_time and (self.evidence.is_time or not self.evidence.is_measurement)

    def compute_steps(self, series: Sequence[Array]) -> Array:
        """Return the differences between consecutive finite values within each of `series`, arrays of row indices."""
        assert self.values is not None
        return np.concatenate([np.diff(part[np.isfinite(part)]) for part in map(self.values.take, series)])


def classify_column(column: Column, series: Sequence[Array], is_first: bool) -> Role:
    """Return the role of `column`.

    Parameters
    ----------
    column
        A numeric or text column.
    series
        The row indices of each series of the table.
    is_first
        Whether it is the first of several numeric columns, the conventional position of an axis.
    """
    if column.values is None:
        return Role.TIME if _is_text_timestamp(column) else Role.TEXT
    name = column.evidence
    steps = column.compute_steps(series)
    has_gaps = len(column.finite_values) < len(column.values)
    level_count = len(np.unique(column.finite_values))
    is_discrete = column.is_integer or level_count * MIN_STATISTICS_ROWS <= len(column.values)
    if column.is_timestamp or (name.is_calendar and column.is_integer):
        return Role.TIME
    if (name.is_identifier or name.is_category) and is_discrete:
        return Role.LABEL
    if not steps.any():
        return Role.MEASUREMENT if has_gaps and name.is_measurement else Role.CONSTANT
    if _is_axis(column, steps, is_first, has_gaps):
        return Role.TIME
    if not column.is_integer:
        return Role.MEASUREMENT
    if level_count == 2 and len(steps) >= MIN_STATISTICS_ROWS:
        return Role.LABEL
    if name.is_measurement:
        return Role.MEASUREMENT
    return _classify_integers(column, steps, level_count)


def _is_text_timestamp(column: Column) -> bool:
    if column.evidence.is_series_key:
        return False
    cells = take_subsample(column.cells)
    match_count = sum(bool(re.search(r"\d[-/.]\w+[-/.]\d|\d:\d\d", cell)) for cell in cells)
    return column.evidence.is_calendar or 2 * match_count > len(cells)


def _is_axis(column: Column, steps: Array, is_first: bool, has_gaps: bool) -> bool:
    """Return whether the column is a time, an index, a counter or another independent variable."""
    name = column.evidence
    reversal_fraction = min(np.mean(steps < 0), np.mean(steps > 0))
    is_long = len(steps) >= MIN_STATISTICS_ROWS
    # A clock may wrap around, but unlike a slow measurement it almost always moves in one direction.
    is_directed = reversal_fraction <= 0.15 * np.mean(steps != 0)
    if name.is_time and is_directed:
        return True
    if has_gaps and (name.is_measurement or len(column.finite_values) < 0.9 * len(column.cells) or len(steps) < 10):
        return False
    median_step = np.quantile(steps, 0.5, method="lower")
    if median_step and np.mean(np.abs(steps - median_step) <= 0.01 * abs(median_step)) >= 0.9:
        return len(steps) > 1 or is_first
    if reversal_fraction > 0:
        return False
    if is_first and steps.max() > 0:
        return True
    return is_long and not has_gaps and (is_first or not name.is_measurement)


def _classify_integers(column: Column, steps: Array, level_count: int) -> Role:
    """Classify integers with an uninformative name by their serial correlation and distribution."""
    values = column.finite_values
    if len(steps) < MIN_STATISTICS_ROWS:
        return Role.AMBIGUOUS
    changes = np.abs(steps[steps != 0])
    # The mean absolute difference between two random rows that differ, from Gini's mean difference.
    ranks = 2 * np.arange(len(values)) + 1 - len(values)
    mean_difference = 2 * np.dot(ranks, np.sort(values - values[0])) / len(values) ** 2
    collision_probability = np.sum((np.unique(values, return_counts=True)[1] / len(values)) ** 2)
    relative_change = changes.mean() * (1 - collision_probability) / mean_difference
    is_smooth = relative_change < 1 - max(0.15, 2 / np.sqrt(len(changes)))
    if level_count < _MIN_MEASUREMENT_LEVELS:
        if column.evidence.is_series_key or len(changes) < MIN_STATISTICS_ROWS:
            return Role.LABEL
        return Role.AMBIGUOUS if is_smooth else Role.UNCORRELATED
    if is_smooth:
        return Role.MEASUREMENT if len(changes) >= 0.05 * len(steps) else Role.AMBIGUOUS
    if any(re.match(r"\s*0\d", cell) for cell in take_subsample(column.cells)):
        return Role.LABEL
    # Identifiers are not negative, and their distribution is not Gaussian.
    scores = (values - values.mean()) / values.std()
    is_gaussian = abs(np.mean(scores**3)) < 0.7 and 2.3 < np.mean(scores**4) < 5
    if np.mean(values < 0) > 0.1 or (is_gaussian and len(values) >= 100):
        return Role.MEASUREMENT
    return Role.AMBIGUOUS if len(values) < 100 else Role.UNCORRELATED
