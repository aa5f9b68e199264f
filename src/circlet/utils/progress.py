"""Progress reporting. Long loops always report; the caller decides whether that is displayed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
Reporter = Callable[[Iterable[Any], int | None, str], Iterable[Any]]

_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def track_progress(items: Iterable[Item], total: int | None, label: str) -> Iterable[Item]:
    """Return `items`, wrapped by the current reporter if there is one. Tracked loops may be nested."""
    reporter = _reporter.get()
    return items if reporter is None else reporter(items, total, label)


@contextmanager
def use_progress_reporter(reporter: Reporter | None) -> Iterator[None]:
    """Make `track_progress` call ``reporter(items, total, label)`` in this context and thread. None disables it."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
