"""Score a result against a reference signal, in flat memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from circlet.io import registry
from circlet.io.signal_file import SignalFile, quantize_samples
from circlet.pipeline.result import FileResult
from circlet.utils.backend import is_dask_array
from circlet.utils.metrics import compute_ratio_db
from circlet.utils.types import Array

_STRIP_SAMPLES = 1 << 20


class Score:
    """PSNR if the reference has a white level, and otherwise SNR. Missing samples are excluded.

    Attributes
    ----------
    input_score : float
        In dB; NaN if the task changes the shape.
    """

    def __init__(self, reference: SignalFile, signal: SignalFile, scale_factor: float = 1) -> None:
        expected_shape = signal.compute_scaled_shape(scale_factor)
        if reference.samples.shape != expected_shape:
            raise ValueError(f"has shape {reference.samples.shape}, but a reference must match {expected_shape}")
        if reference.sample_rate != signal.sample_rate:
            raise ValueError(f"has {reference.sample_rate} Hz, but a reference must match {signal.sample_rate} Hz")
        self._reference = reference.samples
        self.white_level = reference.white_level
        signal_white_level = signal.white_level
        self._gain = self.white_level / signal_white_level if self.white_level and signal_white_level else 1
        self._output_sums: Array | None = None
        self.input_score = self._convert_to_db(self._sum_array(signal.samples)) if scale_factor == 1 else math.nan

    def accumulate_score(self, output: SignalFile) -> SignalFile:
        """Score an array now, or an iterator of blocks as it is consumed; return the signal to write."""
        if isinstance(output.samples, np.ndarray):
            self._output_sums = self._sum_array(output.samples, output.stored_dtype)
        elif not is_dask_array(output.samples):
            return replace(output, samples=self._iter_scored_blocks(output.samples))
        return output

    def compute_output_score(self, output_path: Path) -> float:
        """Return the score in dB of the written output. A Dask result is read back instead of recomputed."""
        if self._output_sums is None:
            return self._convert_to_db(self._sum_array(registry.read_signal(output_path).samples))
        return self._convert_to_db(self._output_sums)

    def _iter_scored_blocks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        self._output_sums = np.zeros(3)
        start = 0
        for block in blocks:
            self._output_sums += self._sum_block(self._reference[start : start + len(block)], block)
            start += len(block)
            yield block

    def _sum_array(self, samples: Array, dtype: DTypeLike = float) -> Array:
        if is_dask_array(samples) or is_dask_array(self._reference):
            import dask

            return np.array(dask.compute(*self._sum_block(self._reference, samples)))
        step = max(1, _STRIP_SAMPLES // math.prod(samples.shape[1:]))
        max_value = round(self.white_level / self._gain) if self.white_level else None
        sums = np.zeros(3)
        for start in range(0, samples.shape[0], step):
            strip = samples[start : start + step]
            missing = np.isnan(strip)
            stored = quantize_samples(np.where(missing, 0, strip), dtype, 1, max_value)
            sums += self._sum_block(self._reference[start : start + step], np.where(missing, np.nan, stored))
        return sums

    def _sum_block(self, reference: Array, samples: Array) -> tuple[float, float, float]:
        """Return the sample count, the reference's energy and the squared error."""
        reference = reference.astype(float)
        errors = (reference - self._gain * samples.astype(float)) ** 2
        is_valid = ~np.isnan(errors)
        return is_valid.sum(), np.nansum(reference**2 * is_valid), np.nansum(errors)

    def _convert_to_db(self, sums: Array) -> float:
        count, energy, squared_error = sums
        return compute_ratio_db(count * self.white_level**2 if self.white_level else energy, squared_error)


def report_scores(result: FileResult, scores: Sequence[Score], output_paths: Sequence[Path]) -> None:
    """Add the score of each output, before and after the task, to `result`."""
    metric = "psnr" if scores[0].white_level else "snr"
    input_scores = [score.input_score for score in scores]
    output_scores = [score.compute_output_score(path) for score, path in zip(scores, output_paths, strict=True)]
    changes = [
        f"{before:.2f} -> {after:.2f}" if math.isfinite(before) else f"{after:.2f}"
        for before, after in zip(input_scores, output_scores, strict=True)
    ]
    fields = {f"{metric}_before": np.squeeze(input_scores), metric: np.squeeze(output_scores)}
    result.add(f"{metric.upper()} {' and '.join(changes)} dB", **fields)
