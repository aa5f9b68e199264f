"""AVIF at 8, 10 and 12 bits. Pillow would reduce every depth to 8."""

import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np

from circlet.io.image import metadata as fields
from circlet.io.image.boxes import Box, parse_boxes, parse_exif_box
from circlet.io.image.exif import parse_exif
from circlet.io.image.heif import Container, Item, encode_container, parse_container
from circlet.io.image.metadata import SRGB_CICP, ImageMetadata, build_image_signal, normalize_cicp, reset_orientation
from circlet.io.image.previews import sanitize_xmp
from circlet.io.image.raster import RasterFormat
from circlet.io.signal_file import (
    ANIMATION_MESSAGE,
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
)
from circlet.utils.files import write_atomically
from circlet.utils.types import Array

_FORMAT = RasterFormat(white_levels=(255, 1023, 4095), max_length=16384)  # libavif's default decoding limit
_SUPPORTED_FIELDS = (fields.ALPHA, fields.ICC_PROFILE, fields.CICP, fields.EXIF, fields.XMP)
_LOSSY_QUALITY = 90
_LOSSLESS_QUALITY = 100
_SPEED = 9  # of 10
_IDENTITY_MATRIX = 0  # H.273: RGB is coded as it is, which only lossless encoders do
_COPIED_PROPERTIES = {b"clli": "HDR light levels", b"mdcv": "HDR mastering display", b"pasp": "pixel aspect ratio"}
_XMP_LABEL = b"XMP\0application/rdf+xml\0"

check_writable = _FORMAT.check_writable


@dataclass(frozen=True)
class AvifProperties(FileMetadata):
    """The properties of the primary image to copy."""

    boxes: tuple[Box, ...]

    def list_fields(self) -> list[str]:
        """Return the names of the properties."""
        return [_COPIED_PROPERTIES[kind] for kind, _ in self.boxes]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read the primary image, cropped, rotated and mirrored as its properties say."""
    data = path.read_bytes()
    if b"moov" in dict(parse_boxes(data)):
        raise FileFormatError(ANIMATION_MESSAGE)
    container = parse_container(data)
    image = container.items[container.primary_id]
    width, height = struct.unpack_from(">II", image.get_properties(b"ispe")[0], 4)
    check_size((height, width, 3))
    pixels = imagecodecs.avif_decode(data, numthreads=os.cpu_count())
    is_transposed = False
    for (kind, body), _ in image.properties:
        if kind == b"clap":
            pixels = _crop_aperture(pixels, body)
        elif kind == b"irot":
            pixels = np.rot90(pixels, body[0] & 3)
            is_transposed = bool(body[0] & 1)
        elif kind == b"imir":
            pixels = np.flip(pixels, body[0] & 1)
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    metadata = _read_metadata(container, "RGB" if channel_count > 2 else "L")
    # In HEIF, the EXIF orientation is informative only.
    return build_image_signal(pixels, reset_orientation(metadata, is_transposed), channel_count % 2 == 0, orientation=1)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write an AVIF without chroma subsampling, losslessly unless the input was lossy."""
    pixels, metadata = _FORMAT.convert_signal(signal, ".avif", options)
    metadata.report_unsupported(".avif", _SUPPORTED_FIELDS, AvifProperties)
    primaries, transfer = metadata.cicp or ((2, 2) if metadata.icc_profile else SRGB_CICP)
    encoded = imagecodecs.avif_encode(
        pixels,
        _LOSSY_QUALITY if metadata.is_lossy else _LOSSLESS_QUALITY,
        speed=_SPEED,
        bitspersample=int(metadata.white_level or 0).bit_length(),
        primaries=primaries,
        transfer=transfer,
        numthreads=os.cpu_count(),
    )
    container = parse_container(bytes(encoded))
    properties = container.items[container.primary_id].properties
    if metadata.icc_profile:
        properties.append(((b"colr", b"prof" + metadata.icc_profile), False))
    for kind, body in metadata.native.boxes if isinstance(metadata.native, AvifProperties) else ():
        properties.append(((kind, body[4:] + body[:4] if kind == b"pasp" and metadata.is_transposed else body), False))
    blocks = [
        (b"Exif", b"Exif\0", metadata.exif and bytes(4) + metadata.exif.encode_block()),
        (b"mime", _XMP_LABEL, metadata.xmp),
    ]
    for kind, label, block in blocks:
        if block:
            item = Item(kind, label, block, references=[(b"cdsc", [container.primary_id])])
            container.items[max(container.items) + 1] = item
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_container(container))


def _read_metadata(container: Container, color_model: str) -> ImageMetadata:
    image = container.items[container.primary_id]
    tiles = [container.items[target] for kind, targets in image.references if kind == b"dimg" for target in targets]
    flags = (tiles or [image])[0].get_properties(b"av1C")[0][2]
    bit_depth = {0: 8, 2: 10, 3: 12}[flags >> 5 & 3]  # high_bitdepth and twelve_bit
    metadata = ImageMetadata(color_model, 2**bit_depth - 1, is_lossy=True)
    for body in image.get_properties(b"colr"):
        if body.startswith(b"nclx"):
            primaries, transfer, matrix = struct.unpack_from(">HHH", body, 4)
            # A gray image has no matrix that tells, and is cheap to store losslessly.
            is_lossy = matrix != _IDENTITY_MATRIX and color_model == "RGB"
            metadata = replace(metadata, cicp=normalize_cicp(primaries, transfer), is_lossy=is_lossy)
        else:
            metadata = replace(metadata, icc_profile=body[4:])
    dropped: list[str] = []
    for item in container.items.values():
        kinds = {kind for kind, targets in item.references if container.primary_id in targets}
        if b"cdsc" in kinds and item.kind == b"Exif":
            metadata = replace(metadata, exif=parse_exif(parse_exif_box(item.data), dropped))
        elif b"cdsc" in kinds and b"application/rdf+xml" in item.label:
            metadata = replace(metadata, xmp=sanitize_xmp(item.data, dropped))
        elif b"thmb" in kinds:
            dropped.append("thumbnail")
        elif item.kind == b"tmap":
            dropped.append("gain map")
        elif kinds and not any(b"alpha" in body for body in item.get_properties(b"auxC")):
            dropped.append("auxiliary images and items")
    native = AvifProperties(tuple(box for box, _ in image.properties if box[0] in _COPIED_PROPERTIES))
    dpi = metadata.exif.get_dpi() if metadata.exif else None
    return replace(metadata, dpi=dpi, native=native, dropped=tuple(dropped))


def _crop_aperture(pixels: Array, body: bytes) -> Array:
    """Apply a clean aperture box: the width, the height and the offset of the center, each as a fraction."""
    terms = struct.unpack(">IIIIiIiI", body)
    width, height, x_offset, y_offset = (terms[index] / terms[index + 1] for index in range(0, 8, 2))
    top = max(0, round(y_offset + (pixels.shape[0] - height) / 2))
    left = max(0, round(x_offset + (pixels.shape[1] - width) / 2))
    return pixels[top : top + round(height), left : left + round(width)]
