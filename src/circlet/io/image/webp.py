"""WebP."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np

from circlet.io.image import metadata as fields
from circlet.io.image.exif import parse_exif
from circlet.io.image.jpeg import QUALITY
from circlet.io.image.metadata import ImageMetadata, build_image_signal
from circlet.io.image.previews import sanitize_xmp
from circlet.io.image.raster import RasterFormat, build_pillow_image
from circlet.io.output import open_output_path
from circlet.io.signal_file import (
    ANIMATION_MESSAGE,
    FileFormatError,
    ReadOptions,
    SignalFile,
    WriteOptions,
)

_FORMAT = RasterFormat(max_length=16383)  # the largest image is within the size limit
_KNOWN_CHUNKS = {b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"EXIF", b"XMP "}

check_writable = _FORMAT.check_writable


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a still WebP image."""
    data = path.read_bytes()
    chunks = _read_chunks(data)
    if b"ANIM" in chunks:
        raise FileFormatError(ANIMATION_MESSAGE)
    pixels = np.asarray(imagecodecs.webp_decode(data))
    dropped = [f"WebP chunk {kind.decode('latin-1')}" for kind in chunks if kind not in _KNOWN_CHUNKS]
    exif = parse_exif(chunks.get(b"EXIF"), dropped)
    metadata = ImageMetadata(
        "RGB",
        255,
        is_lossy=b"VP8L" not in chunks,
        icc_profile=chunks.get(b"ICCP"),
        exif=exif,
        xmp=sanitize_xmp(chunks.get(b"XMP "), dropped),
        dpi=exif.get_dpi() if exif else None,
        dropped=tuple(dropped),
    )
    return build_image_signal(pixels, metadata, has_alpha=pixels.shape[-1] == 4)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a WebP image, losslessly unless the input was lossy."""
    pixels, metadata = _FORMAT.convert_signal(signal, ".webp", options)
    supported = [fields.ALPHA, fields.EXIF, fields.XMP]
    blocks = {"exif": metadata.exif and metadata.exif.encode_block(), "xmp": metadata.xmp}
    if metadata.color_model == "RGB":  # WebP stores gray as RGB, for which a gray profile is invalid
        supported.append(fields.ICC_PROFILE)
        blocks["icc_profile"] = metadata.icc_profile
    metadata.report_unsupported(".webp", supported)
    with open_output_path(path) as temporary_path:
        build_pillow_image(pixels, metadata).save(
            temporary_path,
            "WEBP",
            lossless=not metadata.is_lossy,
            quality=QUALITY,
            exact=True,
            **{keyword: block for keyword, block in blocks.items() if block},
        )


def _read_chunks(data: bytes) -> dict[bytes, bytes]:
    """Return the bodies of the RIFF chunks by kind."""
    end = 8 + int.from_bytes(data[4:8], "little")
    if not data.startswith(b"RIFF") or end > len(data):
        raise EOFError("the RIFF chunk is incomplete")
    chunks = {}
    position = 12
    while position + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, position)
        chunks[kind] = data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
    return chunks
