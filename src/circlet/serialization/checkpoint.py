"""Periodic snapshots of a learner's state, from which an interrupted run resumes."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from circlet.serialization.archive import PathLike, read_model, write_model

WRITE_INTERVAL_SECONDS = 10.0  # the most work that a crash can lose


@dataclass(frozen=True)
class CheckpointRecord:
    """The content of a checkpoint file."""

    fingerprint: str
    state: object


class Checkpoint:
    """The latest state of one run.

    As a context manager, it writes that state if the block raises or is interrupted, and otherwise deletes the file.

    Parameters
    ----------
    path : path, optional
        Without it, nothing is written.
    fingerprint : str
        A hash of the run's data and parameters. An existing file with another fingerprint is rejected.

    Attributes
    ----------
    state : dataclass or None
        Initially the state in the file, if there is one.
    """

    def __init__(self, path: PathLike | None = None, fingerprint: str = "") -> None:
        self.path = None if path is None else Path(path)
        self.fingerprint = fingerprint
        self.state: Any = None
        self._last_write_time = time.monotonic()
        if self.path is not None and self.path.exists():
            record = read_model(self.path)
            if not isinstance(record, CheckpointRecord):
                raise ValueError(f"{self.path} is a model, not a checkpoint; choose another path for the checkpoint")
            if record.fingerprint != fingerprint:
                raise ValueError(
                    f"{self.path} is the checkpoint of a run with other data or settings; "
                    "repeat that run to finish it, or delete the file to start again"
                )
            self.state = record.state

    def save(self, state: object) -> None:
        """Record `state`, a dataclass with a schema. It is written only periodically, so call this every iteration."""
        self.state = state
        if time.monotonic() - self._last_write_time >= WRITE_INTERVAL_SECONDS:
            self._write()

    def __enter__(self) -> Self:
        self._write()  # an unwritable path fails before the work starts
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is not None and self.state is not None:
            self._write()
        elif self.path is not None:
            self.path.unlink(missing_ok=True)

    def _write(self) -> None:
        if self.path is not None:
            write_model(CheckpointRecord(self.fingerprint, self.state), self.path)
        self._last_write_time = time.monotonic()
