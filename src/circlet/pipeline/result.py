"""The report of one processed file. This module imports no NumPy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol, cast


@dataclass
class FileResult:
    """The outcome for one file, as JSON fields and as text.

    Attributes
    ----------
    needs_fields : bool
        Whether `fields` will be read. If not, a task may omit those that are costly to compute.
    """

    fields: dict[str, object] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    needs_fields: bool = False

    def add(self, message: str = "", /, **fields: object) -> None:
        """Append `message` unless it is empty, and set `fields`."""
        if message:
            self.messages.append(message)
        self.fields |= fields

    def add_part(self, name: str, part: "FileResult") -> None:
        """Append the result of one of several signals in the file, under the field "parts"."""
        if part.messages:
            self.messages.append(f"{name}: {', '.join(part.messages)}")
        cast(list[object], self.fields.setdefault("parts", [])).append({"name": name, **part.fields})


class ResultRecorder(Protocol):
    """The receiver of per-file results."""

    def record(self, subject: object = None) -> AbstractContextManager[FileResult]:
        """Return a context that records warnings and an exception as the result for `subject`, and suppresses them."""


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Prefix the message of a ValueError with `subject`, such as the path of a mask."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith(f"{subject}: "):
            raise
        raise ValueError(f"{subject}: {error}") from error


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or the plural."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
