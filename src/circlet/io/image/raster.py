"""Converting a signal for the formats that store one gray or color image of unsigned integers."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from circlet.io.image.metadata import ImageMetadata, append_alpha, build_output_metadata
from circlet.io.signal_file import (
    FileFormatError,
    SignalFile,
    WriteOptions,
    quantize_samples,
    report_note,
    sort_axes,
)
from circlet.utils.types import Array

_STANDARD_WHITE_LEVELS = (1, 255, 65535)
_RANGE_PERCENTILES = (2, 98)
_MAX_OVERSHOOT = 0.02  # fraction of the range by which residual noise may exceed black or white
_MIN_OUTPUT_LEVELS = 32
_MAX_PERCENTILE_SAMPLES = 10**5


@dataclass(frozen=True)
class RasterFormat:
    """What a single-image format can store.

    Attributes
    ----------
    white_levels
        The values of full brightness at each bit depth, in ascending order.
    gray_white_levels
        The same for the further depths that only a gray image without alpha can have.
    max_length
        The largest width or height.
    """

    white_levels: Sequence[int] = (255,)
    gray_white_levels: Sequence[int] = ()
    max_length: int = 2**31 - 1
    has_alpha: bool = True
    has_cmyk: bool = False

    def check_writable(self, signal: SignalFile, suffix: str, options: WriteOptions) -> None:
        """Raise FileFormatError for stacks, time series, large images and unsupported sample types."""
        shape = signal.samples.shape
        lengths = zip(signal.axes, shape, strict=True)
        axes = [letter for letter, length in lengths if letter in "XY" or (letter != "C" and length > 1)]
        if sorted(axes) != ["X", "Y"] or not build_output_metadata(replace(signal, scale_factor=1)).color_model:
            alternatives = ".csv or .npy" if signal.n_axes == 1 else ".tif or .npy"
            raise FileFormatError(
                f"has shape {shape} ({signal.axes}), but {suffix} stores one gray or color image; write {alternatives}"
            )
        if max(shape) > self.max_length:
            raise FileFormatError(f"{suffix} stores at most {self.max_length:,} pixels per side; write .png or .tif")
        is_supported = options.dtype is None or (
            options.dtype.kind == "u" and np.iinfo(options.dtype).max in self.white_levels
        )
        if not is_supported or signal.stored_dtype.kind == "c":
            raise FileFormatError(f"{suffix} cannot store {signal.stored_dtype.name} samples; write .tif or .npy")

    def convert_signal(self, signal: SignalFile, suffix: str, options: WriteOptions) -> tuple[Array, ImageMetadata]:
        """Return pixels of shape (height, width[, n_samples]), with alpha last, and their metadata."""
        metadata = build_output_metadata(signal)
        values = extract_image(signal)
        alpha: Array | None = None
        if metadata.alpha is not None:
            opaque_value = metadata.white_level or _infer_opaque_value(metadata.alpha)
            alpha = np.divide(metadata.alpha.reshape(values.shape[:2]), opaque_value, dtype=np.float32)
        if alpha is not None and metadata.is_premultiplied:
            values = values / np.maximum(_broadcast_alpha(alpha, values), 1e-6)
        is_missing = np.isnan(values) if values.dtype.kind == "f" and np.isnan(values.min()) else None
        white_levels = list(self.white_levels)
        if values.ndim == 2 and alpha is None and is_missing is None:
            white_levels = [*self.gray_white_levels, *white_levels]
        black, white, output_white = _select_levels(values, metadata.white_level, white_levels, options)
        if is_missing is not None:
            report_note(f"{np.count_nonzero(is_missing):,} missing samples were written as transparent")
            values = np.where(is_missing, black, values)
            is_known = ~is_missing.reshape(*values.shape[:2], -1).any(axis=-1)
            alpha = np.where(is_known, np.float32(1) if alpha is None else alpha, np.float32(0))
        if black:
            values = values - np.float64(black)
        if alpha is not None and not self.has_alpha:
            report_note(f"{suffix} has no alpha channel, so the image was composited over white")
            opacity = _broadcast_alpha(alpha, values)
            values = values * opacity + (1 - opacity) * (0 if metadata.color_model == "CMYK" else white - black)
            alpha = None
        dtype = np.min_scalar_type(output_white)
        pixels = quantize_samples(values, dtype, output_white / (white - black), output_white)
        if alpha is not None:
            alpha = quantize_samples(alpha, dtype, output_white, output_white)
        if metadata.color_model == "CMYK" and not self.has_cmyk:
            report_note(f"{suffix} cannot store CMYK, so the image was converted to sRGB")
            rgb = _convert_cmyk(quantize_samples(pixels, np.uint8, 255 / output_white), metadata.icc_profile)
            pixels = quantize_samples(rgb, dtype, output_white / 255)
            metadata = replace(metadata, color_model="RGB", icc_profile=None)
        metadata = replace(metadata, white_level=output_white, alpha=alpha, is_premultiplied=False)
        return np.ascontiguousarray(append_alpha(pixels, alpha)), metadata


def extract_image(signal: SignalFile) -> Array:
    """Return the samples of a signal that is one image, with shape (height, width[, n_channels >= 2])."""
    values, axes = sort_axes(signal.load_samples(), signal.axes, "TZYXC")
    values = values.reshape(*values.shape[axes.index("Y") :][:2], -1)
    return values[..., 0] if values.shape[-1] == 1 else values


def build_pillow_image(pixels: Array, metadata: ImageMetadata) -> Image.Image:
    """Return the result of `RasterFormat.convert_signal`, of at most 8 bits, as a Pillow image."""
    if metadata.white_level == 1:
        return Image.fromarray(pixels > 0)
    mode = metadata.color_model if metadata.alpha is None else metadata.color_model + "A"
    return Image.frombytes(mode, pixels.shape[1::-1], pixels.data)


def _select_levels(
    values: Array, white: float | None, white_levels: list[int], options: WriteOptions
) -> tuple[float, float, int]:
    """Return the values that map to black and to white, and the stored value of white. Report any rescaling."""
    if options.dtype is not None:
        return 0, np.iinfo(options.dtype).max, np.iinfo(options.dtype).max
    black = 0.0
    is_inferred = white is None
    if white is None:
        black, white = _infer_range(values, white_levels[-1])
    required_white = math.inf if is_inferred and (black or white != 255) else white
    output_white = next((level for level in white_levels if level >= required_white), white_levels[-1])
    if is_inferred or output_white != white:
        message = f"values from {black:g} to {white:g} were written as 0 to {output_white}"
        tolerance = (white - black) / output_white / 2
        outlier_count = is_inferred and np.count_nonzero((values < black - tolerance) | (values > white + tolerance))
        if outlier_count:
            message += f", and {outlier_count:,} samples outside that range saturated"
        report_note(f"{message} ({output_white.bit_length()}-bit); .tif keeps them unchanged")
    return black, white, output_white


def _infer_range(values: Array, output_white: int) -> tuple[float, float]:
    """Return (0, a standard white level) if `values` fit it and keep their precision, or else their own range."""
    subsample = values.ravel()[:: 1 + values.size // _MAX_PERCENTILE_SAMPLES].astype(float)
    subsample = subsample[np.isfinite(subsample)]
    if not subsample.size:
        return 0, 1
    low, high = np.percentile(subsample, _RANGE_PERCENTILES)
    for white in _STANDARD_WHITE_LEVELS:
        if high > (1 + _MAX_OVERSHOOT) * white:
            continue
        output_levels = high / white * (min(255, output_white) if white == 255 else output_white)
        min_value = -_MAX_OVERSHOOT * high if white < 65535 else -0.5  # wide values are measurements, not brightness
        if low >= min_value and output_levels >= _MIN_OUTPUT_LEVELS:
            return 0, white
        break
    finite = values[np.isfinite(values)]
    black = min(0.0, float(finite.min()))
    return black, float(finite.max()) if finite.max() > black else black + 1


def _infer_opaque_value(alpha: Array) -> float:
    """Return the alpha of an opaque pixel for a sample type without a white level."""
    if alpha.dtype.kind != "f":
        return np.iinfo(alpha.dtype.name).max
    return next((white for white in _STANDARD_WHITE_LEVELS if alpha.max() <= white), alpha.max())


def _broadcast_alpha(alpha: Array, values: Array) -> Array:
    return alpha if values.ndim == 2 else alpha[..., None]


def _convert_cmyk(cmyk: Array, icc_profile: bytes | None) -> Array:
    """Return 8-bit CMYK pixels in sRGB."""
    image = Image.frombytes("CMYK", cmyk.shape[1::-1], cmyk.tobytes())
    if not icc_profile:
        return np.asarray(image.convert("RGB"))
    from PIL import ImageCms

    srgb_profile = ImageCms.createProfile("sRGB")
    return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb_profile, outputMode="RGB"))
