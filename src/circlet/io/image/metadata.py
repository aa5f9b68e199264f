"""The metadata that image formats share: color model, alpha, ICC profile, EXIF, XMP, resolution and orientation."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from circlet.io.image.exif import ORIENTATION, Exif
from circlet.io.signal_file import FileMetadata, SignalFile, report_dropped
from circlet.utils.types import Array

ALPHA, ICC_PROFILE, CICP, EXIF, XMP, RESOLUTION = (
    "alpha",
    "ICC profile",
    "CICP color space",
    "EXIF",
    "XMP",
    "resolution",
)
SRGB_CICP = (1, 13)
_PLACEHOLDER_DPI = (72, 96)  # what programs write when the resolution is unknown


@dataclass(frozen=True)
class ImageMetadata(FileMetadata):
    """All that an image file holds besides its color samples.

    Attributes
    ----------
    color_model : {"L", "RGB", "CMYK", ""}
        Empty if the channels are measurements.
    white_level
        The stored value of full brightness and full opacity; None if the sample type does not define it.
    alpha
        Opacity, with the shape of one channel.
    cicp
        The ITU-T H.273 codes of the primaries and the transfer function; None for sRGB or unspecified.
    dpi
        Pixels per inch along x and y.
    is_transposed
        Whether applying the orientation exchanged the rows and columns.
    native
        What only the source's own format can store.
    dropped
        The names of what no output preserves, such as previews.
    """

    color_model: str
    white_level: float | None
    alpha: Array | None = None
    is_premultiplied: bool = False
    is_lossy: bool = False
    icc_profile: bytes | None = None
    cicp: tuple[int, int] | None = None
    exif: Exif | None = None
    xmp: bytes | None = None
    dpi: tuple[float, float] | None = None
    is_transposed: bool = False
    native: FileMetadata | None = None
    dropped: tuple[str, ...] = ()

    def get_white_level(self) -> float | None:
        """Return `white_level`."""
        return self.white_level

    def get_voxel_size(self) -> dict[str, float]:
        """Return the voxel size of `native`."""
        return self.native.get_voxel_size() if self.native else {}

    def redact(self) -> "ImageMetadata":
        """Return the metadata without the MakerNote and the opaque blocks of `native`."""
        dropped = list(self.dropped)
        exif = self.exif and self.exif.redact(dropped)
        return replace(self, exif=exif, native=self.native and self.native.redact(), dropped=tuple(dropped))

    def list_fields(self) -> list[str]:
        """Return the names of all fields that are present."""
        return self._list_common_fields() + (self.native.list_fields() if self.native else []) + list(self.dropped)

    def report_unsupported(self, suffix: str, supported: Collection[str], native_type: type | None = None) -> None:
        """Report what an output with `suffix` loses if it stores the fields `supported` and a `native_type`."""
        names = self._list_common_fields()
        if self.native and not (native_type and isinstance(self.native, native_type)):
            names += self.native.list_fields()
        if EXIF in supported and self.exif and self.exif.get_dpi():
            supported = [*supported, RESOLUTION]
        report_dropped(suffix, [name for name in names if name not in supported] + list(self.dropped))

    def _list_common_fields(self) -> list[str]:
        is_present = {
            ALPHA: self.alpha is not None,
            ICC_PROFILE: self.icc_profile,
            CICP: self.cicp,
            EXIF: self.exif,
            XMP: self.xmp,
            RESOLUTION: self.dpi and any(round(density) not in _PLACEHOLDER_DPI for density in self.dpi),
        }
        return [name for name, value in is_present.items() if value]


def build_image_signal(
    pixels: Array, metadata: ImageMetadata, has_alpha: bool, axes: str | None = None, orientation: int | None = None
) -> SignalFile:
    """Return the signal of an image as a viewer displays it, with its alpha moved to the metadata.

    Parameters
    ----------
    pixels : ndarray of shape (..., height, width[, n_samples])
    metadata
        The metadata as stored.
    has_alpha
        Whether the last sample of each pixel is alpha.
    axes
        The axis letters of `pixels`; by default those of a single image.
    orientation
        The EXIF orientation code to apply, from 1 to 8; by default that of `metadata.exif`.
    """
    axes = axes or "YXC"[: pixels.ndim]
    if orientation is None:
        orientation = int(metadata.exif.get_number(ORIENTATION, 1)) if metadata.exif else 1
    if orientation in range(2, 9) and {"X", "Y"} <= set(axes):
        pixels = apply_orientation(pixels, orientation, axes.index("Y"), axes.index("X"))
        metadata = reset_orientation(metadata, is_transposed=orientation > 4)
    if has_alpha:
        metadata = replace(metadata, alpha=pixels[..., -1])
        pixels = pixels[..., :-1]
        if pixels.shape[-1] == 1:
            pixels = pixels[..., 0]
            axes = axes[:-1]
    return SignalFile(pixels, axes, pixels.dtype, metadata)


def apply_orientation(pixels: Array, orientation: int, row_axis: int = 0, column_axis: int = 1) -> Array:
    """Return a view of `pixels` as the EXIF `orientation`, from 1 to 8, displays them."""
    if orientation > 4:
        pixels = pixels.swapaxes(row_axis, column_axis)
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, row_axis)
    return np.flip(pixels, column_axis) if orientation in (2, 3, 6, 7) else pixels


def reset_orientation(metadata: ImageMetadata, is_transposed: bool) -> ImageMetadata:
    """Return the metadata of the upright image. `is_transposed` says whether rows and columns were exchanged."""
    return replace(
        metadata,
        exif=metadata.exif and metadata.exif.reset_orientation(is_transposed),
        xmp=_set_xmp_number(metadata.xmp, rb"tiff:Orientation", 1),
        dpi=metadata.dpi[::-1] if metadata.dpi and is_transposed else metadata.dpi,
        is_transposed=is_transposed,
    )


def build_output_metadata(signal: SignalFile) -> ImageMetadata:
    """Return the metadata of `signal` at its current size or, for a signal of another kind, plain image metadata."""
    metadata = signal.metadata
    shape = signal.samples.shape
    if not isinstance(metadata, ImageMetadata):
        channel_count = shape[signal.channel_axis] if "C" in signal.axes else 1
        is_unsigned = signal.stored_dtype.name in ("uint8", "uint16")
        white_level = signal.white_level or (np.iinfo(signal.stored_dtype.name).max if is_unsigned else None)
        return ImageMetadata({1: "L", 3: "RGB"}.get(channel_count, ""), white_level, native=metadata)
    factor = signal.scale_factor
    if {"X", "Y"} <= set(signal.axes):
        height, width = (shape[signal.axes.index(letter)] for letter in "YX")
        xmp = _set_xmp_number(metadata.xmp, rb"tiff:ImageWidth|exif:PixelXDimension", width)
        xmp = _set_xmp_number(xmp, rb"tiff:ImageLength|exif:PixelYDimension", height)
        metadata = replace(metadata, exif=metadata.exif and metadata.exif.resize(height, width, factor), xmp=xmp)
    if factor != 1 and metadata.dpi:
        metadata = replace(metadata, dpi=(metadata.dpi[0] * factor, metadata.dpi[1] * factor))
    if factor != 1 and metadata.alpha is not None:
        from scipy import ndimage

        zoom = np.divide(shape[: metadata.alpha.ndim], metadata.alpha.shape)
        alpha = metadata.alpha.astype(np.float32) if metadata.alpha.dtype == np.float16 else metadata.alpha
        metadata = replace(metadata, alpha=ndimage.zoom(alpha, zoom, order=1, mode="nearest", grid_mode=True))
    return metadata


def append_alpha(pixels: Array, alpha: Array | None) -> Array:
    """Return `pixels` with `alpha`, unless it is None, as the last sample of each pixel."""
    if alpha is None:
        return pixels
    return np.concatenate([pixels.reshape(*alpha.shape, -1), alpha[..., None].astype(pixels.dtype)], axis=-1)


def normalize_cicp(primaries: int, transfer: int) -> tuple[int, int] | None:
    """Return the H.273 codes as `ImageMetadata.cicp`. The code 2 means unspecified."""
    cicp = (SRGB_CICP[0] if primaries == 2 else primaries, SRGB_CICP[1] if transfer == 2 else transfer)
    return None if cicp == SRGB_CICP else cicp


def encode_srgb(linear: Array) -> Array:
    """Apply the sRGB transfer function (IEC 61966-2-1) to `linear`, whose white is 1."""
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.maximum(linear, 0) ** (1 / 2.4) - 0.055)


def _set_xmp_number(xmp: bytes | None, names: bytes, number: int) -> bytes | None:
    """Set the integer properties that match the regular expression `names`, as attributes or elements."""
    return xmp and re.sub(rb"((?:%s)(?:\s*=\s*[\"']|>\s*))\d+" % names, rb"\g<1>%d" % number, xmp)
