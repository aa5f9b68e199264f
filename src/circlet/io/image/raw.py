"""Camera RAW and DNG, through LibRaw. The samples are the linear sensor values above the black level."""

import io
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import rawpy

from circlet.io.image import exif, jpeg, tiff_tags
from circlet.io.image.ifd import IfdCodec
from circlet.io.image.metadata import ImageMetadata, apply_orientation, reset_orientation
from circlet.io.image.previews import sanitize_xmp
from circlet.io.image.raw_metadata import RawMetadata
from circlet.io.signal_file import FileFormatError, ReadOptions, SignalFile, check_size
from circlet.utils.types import FloatArray

_SRGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)  # LibRaw's flip code to EXIF's
_MAX_PATTERN_SIZE = 6  # X-Trans


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read the visible area, upright, as float32. Values below the black level stay negative."""
    data = path.read_bytes()
    with rawpy.RawPy() as raw:
        try:
            raw.open_buffer(io.BytesIO(data))
        except rawpy.LibRawFileUnsupportedError:
            raise FileFormatError(
                "is truncated, or LibRaw does not support its camera or compression; convert it to DNG"
            ) from None
        check_size((raw.sizes.raw_height, raw.sizes.raw_width))
        raw.unpack()
        orientation = _ORIENTATION_BY_FLIP[raw.sizes.flip & 7]
        black_levels = np.array(raw.black_level_per_channel, np.float32)
        white_level = float(raw.white_level - black_levels.max())
        white_balance, color_matrix = _read_color(raw)
        pattern = None
        if _is_rgb_mosaic(raw):
            color_indices = raw.raw_colors_visible
            samples = apply_orientation(raw.raw_image_visible - black_levels[color_indices], orientation)
            size = len(np.asarray(raw.raw_pattern))
            colors = np.array(["RGB".index(letter) for letter in raw.color_desc.decode()])
            pattern = colors[apply_orientation(color_indices, orientation)[:size, :size]]
        else:
            samples = _interpolate_with_libraw(raw) * np.float32(white_level / 65535)
            if raw.num_colors == 4:
                white_balance, color_matrix = np.ones(3), np.eye(3)
        image = reset_orientation(_read_image_metadata(data, raw), is_transposed=orientation > 4)
    metadata = RawMetadata(pattern, black_levels, white_level, white_balance, color_matrix, image)
    return SignalFile(np.ascontiguousarray(samples), "YXC"[: samples.ndim], samples.dtype, metadata)


def _is_rgb_mosaic(raw: rawpy.RawPy) -> bool:
    """Return whether the sensor has square pixels behind a Bayer or X-Trans filter."""
    if raw.raw_type != rawpy.RawType.Flat or raw.num_colors != 3 or raw.sizes.pixel_aspect != 1:
        return False
    try:
        return set(raw.color_desc) == set(b"RGB") and 1 < len(np.asarray(raw.raw_pattern)) <= _MAX_PATTERN_SIZE
    except NotImplementedError:
        return False


def _interpolate_with_libraw(raw: rawpy.RawPy) -> FloatArray:
    """Return upright linear samples with white at 65535: camera RGB, or sRGB for a sensor with four colors."""
    has_four_colors = raw.num_colors == 4
    samples = raw.postprocess(
        output_color=rawpy.ColorSpace.sRGB if has_four_colors else rawpy.ColorSpace.raw,
        use_camera_wb=has_four_colors,
        user_wb=None if has_four_colors else [1, 1, 1, 1],
        gamma=(1, 1),
        no_auto_bright=True,
        adjust_maximum_thr=0,
        output_bps=16,
    )
    return (samples[..., 0] if raw.num_colors == 1 else samples).astype(np.float32)


def _read_color(raw: rawpy.RawPy) -> tuple[FloatArray, FloatArray]:
    """Return the as-shot white balance, or else that of daylight, and the matrix from camera RGB to sRGB."""
    candidates = (raw.camera_whitebalance[:3], raw.daylight_whitebalance[:3], [1, 1, 1])
    white_balance = np.array(next(gains for gains in candidates if min(gains) > 0), float)
    color_matrix = np.array(raw.color_matrix[:, :3], float)
    xyz_to_camera = np.array(raw.rgb_xyz_matrix[:3], float)
    if np.linalg.matrix_rank(xyz_to_camera) == 3:
        srgb_to_camera = xyz_to_camera @ _SRGB_TO_XYZ
        color_matrix = np.linalg.inv(srgb_to_camera / srgb_to_camera.sum(axis=1, keepdims=True))
    elif np.linalg.matrix_rank(color_matrix) < 3:
        color_matrix = np.eye(3)
    return white_balance / white_balance.min(), color_matrix


def _read_image_metadata(data: bytes, raw: rawpy.RawPy) -> ImageMetadata:
    """Return the EXIF and XMP of a TIFF-based file, or else the EXIF of the embedded JPEG."""
    dropped = ["RAW previews, lens corrections and maker data"]
    camera_exif = None
    xmp = None
    with suppress(KeyError, struct.error):
        codec, offset = IfdCodec.from_header(data)
        directory, _ = codec.read_directory(data, offset, [])
        tags = directory.keys() & {*tiff_tags.EXIF_TEXT_TAGS, exif.EXIF_IFD, exif.GPS_IFD}
        camera_exif = exif.read_exif_tree(data, codec, {tag: directory[tag] for tag in tags}, []) if tags else None
        xmp = sanitize_xmp(directory[tiff_tags.XMP].value, []) if tiff_tags.XMP in directory else None
    if camera_exif is None:
        with suppress(rawpy.LibRawError, EOFError, ValueError):
            camera_exif = jpeg.parse_metadata(bytes(raw.extract_thumb().data)).exif
    if camera_exif is None:
        dropped.append("EXIF")
    # A MakerNote holds previews, and development settings that no longer apply.
    camera_exif = camera_exif and camera_exif.redact([]).relocate([])
    return ImageMetadata(
        "L" if raw.num_colors == 1 else "RGB", 65535, exif=camera_exif, xmp=xmp, dropped=tuple(dropped)
    )
