"""The samples and metadata of a file, and the options and checks that all formats share."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from circlet.utils.axes import CHANNEL_COUNT_RANGE, MIN_SIGNAL_TO_CHANNEL_RATIO
from circlet.utils.types import Array, DType, FloatArray

MAX_SAMPLES = 10**9  # of a file that is loaded into memory
SPATIAL_AXES = "XYZ"
ANIMATION_MESSAGE = "is an animation; save its frames as separate images, a TIFF stack or a video"
CONCATENATION_MESSAGE = "contains several concatenated images; save them as separate files, a TIFF stack or a video"
_SLAB_SIZE = 1 << 18  # samples that are quantized at once
_MAX_SERIES_CHANNELS = 64
_MIN_SERIES_TO_CHANNEL_RATIO = 50


class FileFormatError(ValueError):
    """A file cannot be read or written, for the reason that the message gives to the user.

    The registry reports any other exception of a reader as a truncated or invalid file.
    """


class FileMetadata:
    """Base class of what a format's reader passes to its writer besides the samples."""

    def get_white_level(self) -> float | None:
        """Return the sample value of full brightness, or None if the format does not define one."""
        return None

    def get_voxel_size(self) -> dict[str, float]:
        """Return the sample spacing of the file in micrometers, by axis letter, for the axes where it is known."""
        return {}

    def get_affine(self) -> FloatArray | None:
        """Return the 4x4 map from the file's (x, y, z) indices to RAS patient coordinates in millimeters, or None."""
        return None

    def redact(self) -> "FileMetadata":
        """Return the metadata without the opaque blocks that could contain the original samples, and report them."""
        return self

    def list_fields(self) -> list[str]:
        """Return the names of the fields that a format without metadata would lose, for `report_dropped`."""
        return []


@dataclass(frozen=True)
class SignalFile:
    """The samples of a file, with all that is required to write the same kind of file.

    Attributes
    ----------
    samples
        A NumPy array, a Dask array, or a source with `shape` and `dtype` that is read by slicing. A writer of audio
        or video also accepts an iterator of consecutive blocks. Missing samples (nodata, blank pixels) are NaN.
    axes
        One letter per axis: X, Y and Z are signal axes, C is channels, and T is a batch axis.
    stored_dtype
        The type in which a file of the same format stores the samples.
    metadata
        The format's metadata.
    sample_rate
        In hertz for audio, otherwise None.
    scale_factor
        The resolution of `samples` divided by that of the file, along each signal axis.
    source_suffix
        The suffix that matches the contents of the file. The registry sets it.
    extra_signals
        Further signals of the same file, which may differ in shape: FITS extensions, TIFF pages of another size, the
        other images of a Zarr store. A command restores each one separately and passes the results here.
    """

    samples: Any
    axes: str
    stored_dtype: DType
    metadata: FileMetadata | None = None
    sample_rate: int | None = None
    scale_factor: float = 1
    source_suffix: str = ""
    extra_signals: tuple["SignalFile", ...] = ()

    def __post_init__(self) -> None:
        shape = getattr(self.samples, "shape", None)
        if shape is None:
            return
        if not math.prod(shape) or not shape:
            raise FileFormatError(f"contains no samples (shape {shape}); check how it was saved")
        has_duplicates = any(self.axes.count(letter) > 1 for letter in "XYZC")
        if len(self.axes) != len(shape) or set(self.axes) - set("XYZCT") or has_duplicates or not self.n_axes:
            raise FileFormatError(
                f"has shape {shape}, which does not match the axes {self.axes}; give --axes one letter per axis: "
                "X, Y and Z for the signal, C for channels, T for independent signals such as time points"
            )

    @property
    def n_axes(self) -> int:
        """Return the number of signal axes."""
        return sum(letter in SPATIAL_AXES for letter in self.axes)

    @property
    def channel_axis(self) -> int:
        """Return the `channel_axis` argument of the tasks: False if there is no channel axis."""
        return "C" in self.axes and self.axes.index("C")

    @property
    def batch_axes(self) -> tuple[int, ...]:
        """Return the `batch_axes` argument of the tasks."""
        return tuple(axis for axis, letter in enumerate(self.axes) if letter == "T")

    @property
    def white_level(self) -> float | None:
        """Return the sample value of full brightness, or None if the file does not define one."""
        return self.metadata.get_white_level() if isinstance(self.metadata, FileMetadata) else None

    def load_samples(self) -> Array:
        """Return the samples as a NumPy array, after checking their count against `MAX_SAMPLES`."""
        check_size(self.samples.shape)
        return np.asarray(self.samples[:])

    def get_voxel_size(self) -> dict[str, float]:
        """Return the spacing of `samples` in micrometers, by axis letter, for the signal axes where it is known."""
        sizes = self.metadata.get_voxel_size() if self.metadata else {}
        return {letter: size / self.scale_factor for letter, size in sizes.items() if letter in self.axes}

    def redact_metadata(self) -> "SignalFile":
        """Return the signal with `FileMetadata.redact` applied. Call it when content is removed, as by inpainting.

        Raise FileFormatError if an extra signal may be a reduced copy, since it would keep the removed content.
        """
        for extra in self.extra_signals:
            if {"X", "Y"} <= set(self.axes) & set(extra.axes):
                height, width = (self.samples.shape[self.axes.index(letter)] for letter in "YX")
                extra_height, extra_width = (extra.samples.shape[extra.axes.index(letter)] for letter in "YX")
                if extra_width < 0.9 * width and abs(extra_height - extra_width * height / width) <= 2:
                    raise FileFormatError(
                        f"also contains a {extra_width} x {extra_height} image, which may be a preview of the "
                        "original pixels; save the main image to its own file"
                    )
        return replace(self, metadata=self.metadata.redact()) if isinstance(self.metadata, FileMetadata) else self

    def compute_scaled_shape(self, scale_factor: float) -> tuple[int, ...]:
        """Return the shape with each signal axis multiplied by `scale_factor` and rounded."""
        return tuple(
            math.floor(length * scale_factor + 0.5) if letter in SPATIAL_AXES else length
            for length, letter in zip(self.samples.shape, self.axes, strict=True)
        )


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a file. All but `axes` apply to tables."""

    axes: str | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    series: tuple[str, ...] = ()
    header: bool | None = None


@dataclass(frozen=True)
class WriteOptions:
    """The user's options for writing a file.

    Attributes
    ----------
    dtype
        The sample type of the output (`--dtype`), or None for that of the input. Values are not rescaled. The registry
        copies it to `SignalFile.stored_dtype`; a format that cannot store it rejects it in `check_writable`.
    bitrate
        Bits per second of lossy audio (`--bitrate`), or None for that of the input.
    """

    dtype: DType | None = None
    bitrate: int | None = None


def report_note(message: str) -> None:
    """Warn the user of an assumption, or of something that was not preserved."""
    warnings.warn(message, stacklevel=2)


def report_dropped(suffix: str, field_names: Iterable[str]) -> None:
    """Warn that an output with `suffix` lacks the fields in `field_names`, unless there are none."""
    if names := list(dict.fromkeys(field_names)):
        report_note(f"not kept in {suffix}: {', '.join(names)}")


def check_size(shape: tuple[int, ...]) -> None:
    """Raise FileFormatError if an array of `shape` exceeds `MAX_SAMPLES`. Call it before allocating the array."""
    if math.prod(shape) > MAX_SAMPLES:
        raise FileFormatError(
            f"{' x '.join(map(str, shape))} samples exceeds the limit of {MAX_SAMPLES:,}; "
            "split the file, or save it as Zarr, which has no limit"
        )


def infer_axes(shape: tuple[int, ...]) -> str:
    """Return the axis letters for an unlabeled array of `shape`: a short first or last axis is channels."""

    def is_channel_count(length: int) -> bool:
        if len(shape) == 2 and length <= _MAX_SERIES_CHANNELS and max(shape) >= _MIN_SERIES_TO_CHANNEL_RATIO * length:
            return True
        return length < CHANNEL_COUNT_RANGE.stop and max(shape) > MIN_SIGNAL_TO_CHANNEL_RATIO * length

    if 1 < len(shape) < 5 and is_channel_count(shape[-1]):
        return "ZYX"[4 - len(shape) :] + "C"
    if 1 < len(shape) < 5 and is_channel_count(shape[0]):
        return "C" + "ZYX"[4 - len(shape) :]
    return "ZYX"[-len(shape) :] if len(shape) < 4 else "?" * len(shape)


def sort_axes(values: Array, axes: str, order: str) -> tuple[Array, str]:
    """Return a view of `values`, whose axis letters are `axes`, with the letters sorted as in `order`, and its axes."""
    permutation = sorted(range(len(axes)), key=lambda axis: order.index(axes[axis]))
    return values.transpose(permutation), "".join(axes[axis] for axis in permutation)


def check_numeric(dtype: DType) -> None:
    """Raise FileFormatError unless `dtype` is a boolean, integer, floating-point or complex type."""
    if dtype.kind not in "biufc":
        raise FileFormatError(f"contains values of type {dtype}, not numbers; save a numeric array")


def quantize_samples(values: Array, dtype: DTypeLike, gain: float = 1, max_value: int | None = None) -> Array:
    """Return ``gain * values`` as `dtype`, rounded and saturated if that is an integer type.

    Parameters
    ----------
    values
        Array with at least one axis.
    dtype
        Type of the result.
    gain
        Factor applied before rounding.
    max_value
        Largest integer of the result; by default that of `dtype`.
    """
    dtype = np.dtype(dtype)
    if dtype.kind in "fc":
        return (values if gain == 1 else values * gain).astype(dtype, copy=False)
    if values.dtype == dtype and gain == 1:
        return values
    low = 0 if dtype.kind == "b" else np.iinfo(dtype.name).min
    high = 1 if dtype.kind == "b" else max_value or np.iinfo(dtype.name).max
    ceiling = high if float(high) == high else math.nextafter(high, 0)
    result = np.empty(values.shape, dtype)
    step = max(1, _SLAB_SIZE * len(values) // max(values.size, 1))
    for start in range(0, len(values), step):
        slab = np.multiply(values[start : start + step], gain, dtype=np.float64)
        if np.isnan(slab.min()):
            raise FileFormatError(
                f"has missing samples (NaN), which {dtype.name} cannot store; inpaint it, or write .npy or .tif"
            )
        result[start : start + step] = np.clip(np.rint(slab, out=slab), low, ceiling, out=slab)
    return result
