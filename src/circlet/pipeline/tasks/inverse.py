"""The tasks that invert a linear operator: deblurring, upscaling and demosaicing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

import circlet
from circlet.io import registry
from circlet.io.masks import read_kernel
from circlet.io.signal_file import SignalFile, WriteOptions, report_dropped
from circlet.operators.psf import make_disk_kernel, make_gaussian_kernel
from circlet.pipeline import video
from circlet.pipeline.jobs import Job
from circlet.pipeline.raw import develop_raw
from circlet.pipeline.result import prefix_errors
from circlet.pipeline.tasks.base import Task, TaskContext
from circlet.utils.types import Array

if TYPE_CHECKING:
    from circlet.io.video.video import FrameFilter


@dataclass(frozen=True)
class DeblurTask(Task):
    """Deconvolve with `kernel` (an array or a file), a Gaussian or a disk; if none is given, estimate the blur."""

    kernel: Array | Path | None = None
    gaussian_sigma: float | None = None
    disk_radius: float | None = None
    sigma: float | list[float] | None = None
    boundary: Literal["unknown", "periodic"] = "unknown"
    nonnegative: bool | None = None
    trust_kernel: bool = False

    def restores_frames(self) -> bool:
        return True

    def build_frame_filter(self, job: Job) -> "FrameFilter":
        if any(blur is not None for blur in (self.kernel, self.gaussian_sigma, self.disk_radius)):
            return super().build_frame_filter(job)
        # A kernel that is estimated for each frame would flicker.
        kernel = circlet.estimate_blur(video.read_video_frame(job.input_path).samples, channel_axis=-1)
        return Task.build_frame_filter(replace(self, kernel=kernel), job)

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        kernel = self.kernel
        if isinstance(kernel, Path):
            with prefix_errors(kernel):
                kernel = read_kernel(kernel, signal)
        elif self.gaussian_sigma is not None:
            kernel = make_gaussian_kernel(self.gaussian_sigma, signal.n_axes)
        elif self.disk_radius is not None:
            kernel = make_disk_kernel(self.disk_radius, signal.n_axes)
        # A crop does not wrap around, even if the full signal does.
        boundary = self.boundary if signal.samples.shape == context.full_signal.samples.shape else "unknown"

        keywords = {"nonnegative": self.nonnegative, "trust_kernel": self.trust_kernel}

        def deblur_filled(filled: SignalFile) -> Array:
            return self.backend.run_task(circlet.deblur, filled, kernel, self.sigma, boundary, **keywords)

        return [replace(signal, samples=self.preserve_missing(signal, deblur_filled))]


@dataclass(frozen=True)
class UpscaleTask(Task):
    """Enlarge each signal axis by `factor`. The writers scale alpha, resolution and voxel size to match."""

    factor: float = 2

    def get_scale_factor(self) -> float:
        return self.factor

    def restores_frames(self) -> bool:
        return True

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        if signal.n_axes == 1 and signal.metadata is not None:
            raise ValueError("is audio or a table, but upscale takes images, volumes and arrays")
        samples = self.preserve_missing(
            signal, lambda filled: self.backend.run_task(circlet.upscale, filled, self.factor)
        )
        context.result.add(f"now {' x '.join(map(str, samples.shape))}", output_shape=samples.shape)
        return [replace(signal, samples=samples, scale_factor=self.factor)]


@dataclass(frozen=True)
class DemosaicTask(Task):
    """Reconstruct RGB from a color filter array. Camera RAW has its own pattern, and is developed to sRGB."""

    pattern: str = "RGGB"
    sigma: float | list[float] | None = None

    def apply(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        keywords = self.backend.get_keywords()
        keywords["batch_axes"] = signal.batch_axes
        template = _add_color_axis(signal)
        if signal.metadata is not None:
            report_dropped("the color image", signal.metadata.list_fields())
        return [replace(template, samples=circlet.demosaic(signal.samples, self.pattern, self.sigma, **keywords))]

    def apply_to_raw(self, signal: SignalFile, context: TaskContext) -> list[SignalFile]:
        return [develop_raw(signal, self.backend, self.sigma)]

    def check_output(self, signal: SignalFile, path: Path, options: WriteOptions) -> None:
        is_developed = (
            signal.source_suffix != "" and not registry.get_format_by_suffix(signal.source_suffix).is_writable
        )
        registry.check_writable(signal if is_developed else _add_color_axis(signal), path, options)


def _add_color_axis(mosaic: SignalFile) -> SignalFile:
    """Return a signal of zeros with the shape and dtype of the color image of `mosaic`."""
    if mosaic.axes.replace("T", "") != "YX":
        raise ValueError(f"has the axes {mosaic.axes}, but a mosaic is an image with one channel")
    return SignalFile(
        np.broadcast_to(np.float32(0), (*mosaic.samples.shape, 3)), f"{mosaic.axes}C", mosaic.stored_dtype
    )
