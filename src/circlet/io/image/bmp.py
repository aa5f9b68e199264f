"""BMP."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from circlet.io.image import metadata as fields
from circlet.io.image.metadata import ImageMetadata, build_image_signal
from circlet.io.image.raster import RasterFormat, build_pillow_image
from circlet.io.output import open_output_path
from circlet.io.signal_file import ReadOptions, SignalFile, WriteOptions, check_size

_FORMAT = RasterFormat(gray_white_levels=(1,))
_INFO_HEADER_OFFSET = 14
_V5_HEADER_SIZE = 124

check_writable = _FORMAT.check_writable


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a BMP. A palette becomes RGB."""
    with BmpImageFile(path) as image:  # Image.open would apply Pillow's pixel limit
        check_size((image.height, image.width, 3 if image.mode == "P" else len(image.getbands())))
        pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image).astype(np.uint8, copy=False)
        metadata = ImageMetadata(
            "L" if pixels.ndim == 2 else "RGB",
            1 if image.mode == "1" else 255,
            icc_profile=_read_icc_profile(path),
            dpi=image.info["dpi"] if min(image.info.get("dpi", [0])) > 0 else None,
            dropped=("palette (now RGB)",) if image.mode == "P" else (),
        )
        return build_image_signal(pixels, metadata, has_alpha=image.mode == "RGBA")


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a BMP with 1 or 8 bits per sample."""
    pixels, metadata = _FORMAT.convert_signal(signal, ".bmp", options)
    image = build_pillow_image(pixels, metadata)
    metadata.report_unsupported(".bmp", [fields.RESOLUTION if metadata.alpha is None else fields.ALPHA])
    with open_output_path(path) as temporary_path:
        if metadata.alpha is None:
            image.save(temporary_path, "BMP", **({"dpi": metadata.dpi} if metadata.dpi else {}))
        else:  # Pillow writes no alpha mask, so readers would take the image for opaque
            temporary_path.write_bytes(imagecodecs.bmp_encode(np.asarray(image.convert("RGBA"))))


def _read_icc_profile(path: Path) -> bytes | None:
    """Return the profile that a BITMAPV5HEADER embeds, which Pillow ignores."""
    with path.open("rb") as file:
        file.seek(_INFO_HEADER_OFFSET)
        header = file.read(_V5_HEADER_SIZE)
        if header[:4] != _V5_HEADER_SIZE.to_bytes(4, "little") or header[56:60] != b"DEBM":
            return None
        offset, size = struct.unpack_from("<II", header, 112)
        file.seek(_INFO_HEADER_OFFSET + offset)
        return file.read(size)
