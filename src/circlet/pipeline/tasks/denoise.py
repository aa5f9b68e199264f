"""The denoising task."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import circlet
from circlet.io import registry
from circlet.io.signal_file import ReadOptions, SignalFile
from circlet.noise.model import Noise, compute_residual_gain
from circlet.pipeline import video
from circlet.pipeline.backend import get_axis_keywords, iter_output_blocks, load_samples
from circlet.pipeline.jobs import Job
from circlet.pipeline.raw import develop_raw
from circlet.pipeline.regions import TimeRange, crop_signal, resolve_time_range
from circlet.pipeline.result import FileResult, prefix_errors
from circlet.pipeline.sensor import SensorCalibration
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.tasks.denoise import plan_denoise
from circlet.utils.types import Array

if TYPE_CHECKING:
    from circlet.io.video.video import FrameFilter

_MAX_RMS_SAMPLES = 1 << 18


@dataclass(frozen=True)
class DenoiseTask(Task):
    """Remove noise that is described by at most one of `sigma`, `noise_sample` and `calibration`.

    Attributes
    ----------
    noise_sample : Path or (start, stop), optional
        A file, or a time range of the input, that contains only noise.
    read_options : ReadOptions
        For the file `noise_sample`.
    streams : {"all", "audio", "video"}
        What to denoise in a video. With frames, `sigma` describes only them, and `noise_sample` only the audio.
    """

    sigma: float | list[float] | None = None
    noise_sample: Path | TimeRange | None = None
    calibration: SensorCalibration | None = None
    strength: float = 1.0
    max_attenuation_db: float | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    streams: Literal["all", "audio", "video"] = "all"

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        if not self.backend.can_stream(signal):
            samples = self.preserve_missing(signal, lambda filled: self._denoise_array(filled, context), reflect=True)
            return [replace(signal, samples=samples)]
        options = self.backend.build_task_options(signal)
        noise = self._resolve_noise(signal, context)
        plan = plan_denoise(signal.samples, signal.sample_rate, options, noise=noise, **self.get_keywords())
        return [replace(signal, samples=iter_output_blocks(plan, signal.samples))]

    def apply_to_raw(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        if self.noise_sample is not None or self.calibration is not None:
            raise ValueError("is camera RAW, which takes neither --noise nor --gain; omit it, or pass --sigma")
        removed_fraction = 1 - compute_residual_gain(self.max_attenuation_db, self.strength)
        return [develop_raw(signal, self.backend, self.sigma, removed_fraction * max(1, self.strength))]

    def get_preview_side(self) -> int:
        return 384

    def restores_frames(self) -> bool:
        return self.streams != "audio"

    def get_frame_task(self) -> "DenoiseTask":
        return replace(self, backend=self.backend.restrict_model(n_axes=2), noise_sample=None)

    def get_audio_task(self) -> Task | None:
        return None if self.streams == "video" else replace(self, backend=self.backend.restrict_model(1), sigma=None)

    def build_frame_filter(self, job: Job) -> "FrameFilter":
        if self.calibration is not None:
            raise ValueError("is a video, whose values are not linear in light; omit --gain")
        return video.build_temporal_filter(**self.get_keywords(), **self.get_frame_task().backend.get_keywords())

    def get_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of `circlet.denoise` that do not depend on the signal."""
        return {"sigma": self.sigma, "max_attenuation_db": self.max_attenuation_db, "strength": self.strength}

    def _denoise_array(self, signal: SignalFile, context: TaskContext) -> Array:
        noise = self._resolve_noise(signal, context)
        denoised = self.backend.run_task(circlet.denoise, signal, noise=noise, **self.get_keywords())
        if self.sigma is None and signal.n_axes > 1 and isinstance(denoised, np.ndarray):
            rms = _compute_difference_rms(signal.samples, denoised)
            context.result.add(f"removed noise of RMS {rms:.3g}", removed_rms=rms)
        return denoised

    def _resolve_noise(self, signal: SignalFile, context: TaskContext) -> Noise | Array | None:
        """Report the noise, and return the argument `noise` of `circlet.denoise`."""
        result = context.result
        if self.sigma is not None:
            return None
        if self.calibration is not None:
            return self.calibration.build_noise(context.full_signal, result)
        if self.noise_sample is None:
            # For an in-memory image, a separate estimate would cost about as much as the blind denoiser.
            if result.needs_fields or signal.n_axes == 1 or not isinstance(signal.samples, np.ndarray):
                _estimate_and_report_noise(signal, result)
            return None
        sample = self._load_noise_sample(self.noise_sample, context.full_signal)
        noise = _estimate_and_report_noise(sample, result)
        # The 1-D denoiser extracts spectral lines from the sample itself, which a `Noise` does not describe.
        return noise if signal.n_axes > 1 else sample.samples

    def _load_noise_sample(self, location: Path | TimeRange, signal: SignalFile) -> SignalFile:
        if isinstance(location, tuple):
            return crop_signal(signal, resolve_time_range(signal, location))
        with prefix_errors(location):
            sample = registry.read_signal(location, self.read_options)
            if (sample.n_axes, sample.sample_rate) != (signal.n_axes, signal.sample_rate):
                raise ValueError("differs from the input in its axes or sample rate; convert it to match")
            return replace(sample, samples=load_samples(sample))


def _estimate_and_report_noise(signal: SignalFile, result: FileResult) -> Noise:
    if signal.sample_rate:
        from circlet.noise.audio import estimate_audio_noise

        noise = estimate_audio_noise(signal.samples, signal.sample_rate)
    else:
        noise = circlet.estimate_noise(signal.samples, **get_axis_keywords(signal))
    result.add(f"noise {noise}", noise=str(noise), sigma=noise.level)
    return noise


def _compute_difference_rms(before: Array, after: Array) -> float:
    """Return the RMS of ``before - after``, from a random subsample if the arrays are large."""
    if before.size > _MAX_RMS_SAMPLES:
        indices = np.unravel_index(np.random.default_rng(0).integers(before.size, size=_MAX_RMS_SAMPLES), before.shape)
        before = before[indices]
        after = after[indices]
    return float(np.sqrt(np.mean(np.subtract(before, after, dtype=float) ** 2)))
