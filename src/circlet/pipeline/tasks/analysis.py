"""The tasks that describe a signal with a model."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import save_npz, sparray

import circlet
from circlet.io.signal_file import SignalFile
from circlet.pipeline.backend import get_axis_keywords, load_samples
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.utils.files import write_atomically
from circlet.utils.metrics import compute_snr
from circlet.utils.types import Array


@dataclass(frozen=True)
class ApproximateTask(Task):
    """Compute the sparse approximation on the backend's dictionary, and save its codes at `codes_path` if given."""

    codes_path: Path | None = None

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        samples = np.asarray(load_samples(signal))
        keywords: dict[str, Any] = get_axis_keywords(signal) | {"model": self.backend.model}
        keywords["n_jobs"] = self.backend.n_jobs
        if self.codes_path is None:
            approximation = circlet.approximate(samples, **keywords)
        elif signal.extra_signals or getattr(signal.metadata, "series_name", None):
            raise ValueError("contains several signals, but --codes stores the codes of one; split the file")
        else:
            approximation, codes, means = circlet.approximate(samples, return_codes=True, **keywords)
            _save_codes(self.codes_path, codes, means)
            message = f"{codes.nnz:,} coefficients in {self.codes_path}"
            context.result.add(message, codes=self.codes_path, n_coefficients=codes.nnz)
        snr = compute_snr(samples, approximation)
        context.result.add(f"SNR {snr:.2f} dB", snr=snr)
        return [replace(signal, samples=approximation)]


def _save_codes(path: Path, codes: sparray, means: Array) -> None:
    """Write a file for `scipy.sparse.load_npz`, with the patch means as the additional array "means"."""
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            save_npz(file, codes)
        with zipfile.ZipFile(temporary_path, "a") as archive, archive.open("means.npy", "w") as member:
            np.save(member, means)
