"""What the table reader found, for the writer and for reports."""

from dataclasses import dataclass

from circlet.io.signal_file import FileMetadata
from circlet.io.table.layout import TableLayout
from circlet.utils.types import Array


@dataclass(frozen=True)
class TableMetadata(FileMetadata):
    """The structure of a table whose measurement columns are a signal of shape (n_rows, n_columns).

    Attributes
    ----------
    layout, suffix
        The records of the file, and its suffix.
    columns, decimal_marks, values
        The indices of the measurement columns, the decimal mark of each, and their values as read.
    unchanged_columns
        The name of each other column, and the reason why it is not processed.
    times
        The numeric time of each row, or None.
    series
        The row indices of each series in time order, by its name. A table that is not in long format has one, "".
    key_names
        The columns that identify the series.
    series_name
        The series that the signal holds, if it is one of several.
    """

    layout: TableLayout
    suffix: str
    columns: list[int]
    decimal_marks: list[str]
    values: Array
    unchanged_columns: list[tuple[str, str]]
    times: Array | None
    series: dict[str, Array]
    key_names: list[str]
    series_name: str | None = None

    @property
    def names(self) -> list[str]:
        """Return the names of the measurement columns."""
        return [self.layout.get_name(column) for column in self.columns]

    def list_fields(self) -> list[str]:
        """Return what a bare array of the measurements lacks."""
        is_present = {"column names": any(self.layout.names), "other columns": bool(self.unchanged_columns)}
        return [field for field in is_present if is_present[field]]
