"""Print results to standard output, and notes, errors and progress to standard error."""

import errno
import json
import math
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TextIO, TypeVar

import typer

from circlet.pipeline.result import FileResult
from circlet.utils.progress import use_progress_reporter

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

Item = TypeVar("Item")

PROGRESS_DELAY_SECONDS = 0.3
_HINT_BY_ERRNO = {
    errno.ENOENT: "check the path",
    errno.EACCES: "check its permissions, or choose another location",
    errno.EROFS: "choose another location",
    errno.ENOSPC: "free some space, or choose another location",
    errno.EDQUOT: "free some space, or choose another location",
    errno.EFBIG: "free some space, or choose another location",
    errno.EISDIR: "pass a file name",
    errno.EPIPE: "the command that reads the output ended early",
}


class Reporter:
    """Collects the results of one command, and prints each when it is complete.

    Attributes
    ----------
    resources : ExitStack
        Closed when the command ends.
    stdout_has_data : bool
        Whether standard output carries a file, so that results go to standard error.
    """

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.resources = ExitStack()
        self.results: list[dict[str, object]] = []
        self.stdout_has_data = False
        self._progress: Progress | None = None
        self._is_tracking = False

    def count_failures(self) -> int:
        """Return the number of results with an error."""
        return sum("error" in fields for fields in self.results)

    @contextmanager
    def record(self, subject: object = None, multiline: bool = False) -> Iterator[FileResult]:
        """Record the result for `subject`. Warnings become notes; an exception becomes the error, and is suppressed.

        With `multiline`, each message is printed on its own line.
        """
        result = FileResult({} if subject is None else {"input": str(subject)}, needs_fields=self.as_json)
        prefix = "" if subject is None else f"{subject}: "
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for category in (DeprecationWarning, FutureWarning):  # these concern code, not the file
                warnings.simplefilter("ignore", category)
            try:
                yield result
            except Exception as error:
                message = format_error(error, subject)
                result.add(error=message)
                self.print_status(f"error: {prefix}{message.removeprefix(prefix)}")
        if "error" not in result.fields:
            if result.messages and not self.as_json:
                lead = f"{subject} -> " if subject and "output" in result.fields else prefix
                lines = result.messages if multiline else [lead + ", ".join(result.messages)]
                _print_lines(lines, sys.stderr if self.stdout_has_data else sys.stdout)
            if notes := list(dict.fromkeys(str(warning.message) for warning in caught)):
                result.add(notes=notes)
                self.print_status(*(f"note: {prefix}{note}" for note in notes))
        if result.fields.keys() - {"input"}:
            self.results.append(result.fields)

    def print_status(self, *lines: str) -> None:
        """Print `lines` to standard error, above the progress bar if there is one."""
        _print_lines(lines, sys.stderr)

    def announce_compilation(self) -> None:
        """Print one line when Numba first compiles a kernel during this command."""
        from numba.core import event

        class CompilationListener(event.Listener):  # type: ignore[misc]
            has_printed = False

            def on_start(self, _: object) -> None:
                if not self.has_printed:
                    self.has_printed = True
                    message = "Compiling for this machine. It takes some seconds, and is cached for later runs."
                    _print_lines([message], sys.stderr)

            def on_end(self, _: object) -> None:
                pass

        self.resources.enter_context(event.install_listener("numba:compile", CompilationListener()))

    def track_progress(self, items: Iterable[Item], total: int | None, label: str) -> Iterator[Item]:
        """Yield `items`, with a progress bar if this is the outermost loop and it outlasts `PROGRESS_DELAY_SECONDS`."""
        if self._is_tracking or total == 1:
            yield from items
            return
        task_ids: list[TaskID] = []
        timer = threading.Timer(
            PROGRESS_DELAY_SECONDS, lambda: task_ids.append(self._get_progress().add_task(label, total=total))
        )
        timer.daemon = True
        self._is_tracking = True
        timer.start()
        try:
            for count, item in enumerate(items, 1):
                yield item
                if task_ids:
                    self._get_progress().update(task_ids[0], completed=count)
        finally:
            timer.cancel()
            timer.join()
            self._is_tracking = False
            if task_ids:
                self._get_progress().remove_task(task_ids[0])
                self._get_progress().refresh()

    def _get_progress(self) -> "Progress":
        if self._progress is None:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
            redirect_stdout = sys.stdout.isatty() and not self.stdout_has_data
            progress = Progress(console=console, transient=True, redirect_stdout=redirect_stdout)
            self._progress = self.resources.enter_context(progress)
        return self._progress


@contextmanager
def open_reporter(as_json: bool) -> Iterator[Reporter]:
    """Yield the reporter of a command. On exit, print the JSON report, and set the exit status to 1 after any error."""
    reporter = Reporter(as_json)
    progress_reporter = reporter.track_progress if sys.stderr.isatty() else None
    with reporter.record(), reporter.resources, use_progress_reporter(progress_reporter):
        yield reporter
    if as_json:
        print(
            json.dumps(_convert_to_json({"ok": not reporter.count_failures(), "results": reporter.results}), indent=2)
        )
    if reporter.count_failures():
        raise typer.Exit(1)


def format_error(error: Exception, subject: object = None) -> str:
    """Return the cause of `error` and a hint, on one line. The path `subject` is not repeated."""
    if isinstance(error, OSError) and error.strerror:
        cause = error.strerror.lower()
        if error.filename and str(error.filename) != str(subject) and ".circlet-" not in str(error.filename):
            cause = f"{error.filename}: {cause}"
        return f"{cause}; {_HINT_BY_ERRNO[error.errno]}" if error.errno in _HINT_BY_ERRNO else cause
    if isinstance(error, MemoryError):
        return "out of memory; split the input, or save it as Zarr to process it in tiles"
    message = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError | ImportError):
        return message
    return f"{type(error).__name__}: {message}; this is a bug in circlet, please report it"


def _print_lines(lines: Iterable[str], stream: TextIO) -> None:
    """Print `lines` with control characters escaped: file and column names may contain terminal commands."""
    encoding = stream.encoding or "utf-8"
    for line in lines:
        escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
        print(escaped.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _convert_to_json(value: object) -> object:
    """Return `value` with arrays as lists, non-finite numbers as None, and other objects as strings."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
