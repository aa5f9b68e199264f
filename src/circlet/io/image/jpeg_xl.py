"""JPEG XL."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np

from circlet.io.image import jpeg
from circlet.io.image import metadata as fields
from circlet.io.image.boxes import Box, encode_boxes, parse_boxes, parse_exif_box
from circlet.io.image.exif import parse_exif
from circlet.io.image.jpeg_xl_header import encode_color, parse_header, replace_color
from circlet.io.image.metadata import (
    SRGB_CICP,
    ImageMetadata,
    append_alpha,
    build_image_signal,
    build_output_metadata,
    encode_srgb,
    normalize_cicp,
    reset_orientation,
)
from circlet.io.image.previews import sanitize_xmp
from circlet.io.image.raster import RasterFormat, extract_image
from circlet.io.signal_file import FileMetadata, ReadOptions, SignalFile, WriteOptions, check_size, quantize_samples
from circlet.utils.files import write_atomically

_FORMAT = RasterFormat(white_levels=[2**bit_depth - 1 for bit_depth in range(1, 17)], max_length=2**30)
_EFFORT = 2  # of 10
_CODESTREAM_SIGNATURE = b"\xff\x0a"
_STRUCTURE_BOXES = {b"JXL ", b"ftyp", b"jxll", b"jxlc", b"jxlp", b"jxli", b"jbrd"}

check_writable = _FORMAT.check_writable


@dataclass(frozen=True)
class JpegXlColor(FileMetadata):
    """The serialized color encoding of the source, if it is not an ICC profile, and whether H.273 can express it."""

    bits: str | None
    has_cicp: bool = True

    def list_fields(self) -> list[str]:
        """Return the name of a color encoding that `ImageMetadata.cicp` does not represent."""
        return [] if self.has_cicp or self.bits is None else ["gamma and primaries"]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a still JPEG XL image at its own bit depth."""
    data = path.read_bytes()
    boxes = _parse_file(data)
    header = parse_header(_join_codestream(boxes))
    check_size((header.height, header.width, 1 if header.is_gray else 3))
    pixels = imagecodecs.jpegxl_decode(data, numthreads=os.cpu_count())  # this applies the orientation
    white_level = None if pixels.dtype.kind == "f" else 2**header.bit_depth - 1
    is_present = {"preview": header.has_preview, "HDR intensity target": header.has_tone_mapping}
    dropped = [name for name, value in is_present.items() if value]
    icc_profile = None
    if header.has_icc_profile and header.is_xyb:  # the decoder then returns linear sRGB
        dropped.append("ICC profile (converted to sRGB)")
        color = pixels[..., :-1] if header.has_alpha else pixels
        color[...] = quantize_samples(encode_srgb(color / np.float32(white_level or 1)), color.dtype, white_level or 1)
    elif header.has_icc_profile:
        if b"jbrd" in dict(boxes):  # a losslessly recompressed JPEG
            icc_profile = jpeg.parse_metadata(bytes(imagecodecs.jpegxl_decode_jpeg(data, numthreads=1))).icc_profile
        dropped += [] if icc_profile else [fields.ICC_PROFILE]
    blocks = {}
    for kind, body in boxes:
        content_kind = body[:4] if kind == b"brob" else kind
        if content_kind in (b"Exif", b"xml "):
            blocks[content_kind] = bytes(imagecodecs.brotli_decode(body[4:])) if kind == b"brob" else body
        elif content_kind not in _STRUCTURE_BOXES:
            dropped.append(f"JPEG XL box {content_kind.decode('latin-1')}")
    exif = parse_exif(parse_exif_box(blocks.get(b"Exif", b"")), dropped)
    metadata = ImageMetadata(
        "L" if header.is_gray else "RGB",
        white_level,
        is_premultiplied=header.is_premultiplied,
        is_lossy=header.is_xyb or b"jbrd" in dict(boxes),
        icc_profile=icc_profile,
        cicp=header.cicp and normalize_cicp(*header.cicp),
        exif=exif,
        xmp=sanitize_xmp(blocks.get(b"xml "), dropped),
        dpi=exif.get_dpi() if exif else None,
        native=JpegXlColor(None if header.has_icc_profile else header.color_bits, header.cicp is not None),
        dropped=tuple(dropped),
    )
    metadata = reset_orientation(metadata, is_transposed=header.orientation > 4)
    return build_image_signal(pixels, metadata, header.has_alpha, orientation=1)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a lossless JPEG XL image. The samples are floats only if those of a JPEG XL input were."""
    native = signal.metadata.native if isinstance(signal.metadata, ImageMetadata) else None
    if isinstance(native, JpegXlColor) and signal.stored_dtype.kind == "f":
        metadata = build_output_metadata(signal)
        values = extract_image(signal)
        if metadata.is_premultiplied and metadata.alpha is not None:
            values = values / np.maximum(metadata.alpha.reshape(values.shape[:2] + (1,) * (values.ndim - 2)), 1e-6)
        pixels = append_alpha(values.astype(signal.stored_dtype), metadata.alpha)
    else:
        pixels, metadata = _FORMAT.convert_signal(signal, ".jxl", options)
    is_gray = metadata.color_model == "L"
    color_bits = native.bits if isinstance(native, JpegXlColor) else None
    color_bits = color_bits or encode_color(is_gray, metadata.cicp or SRGB_CICP)
    if color_bits and metadata.cicp:
        metadata = replace(metadata, cicp=None)
    metadata.report_unsupported(".jxl", (fields.ALPHA, fields.EXIF, fields.XMP), JpegXlColor)
    encoded = imagecodecs.jpegxl_encode(
        np.ascontiguousarray(pixels),
        lossless=True,
        effort=_EFFORT,
        bitspersample=int(metadata.white_level).bit_length() if metadata.white_level else None,
        usecontainer=True,
        numthreads=os.cpu_count(),
    )
    boxes = _parse_file(bytes(encoded))
    # The encoder labels all but 8-bit samples as linear light.
    codestream = replace_color(_join_codestream(boxes), color_bits or encode_color(is_gray, SRGB_CICP) or "")
    boxes = [box for box in boxes if box[0] not in (b"jxlc", b"jxlp")]
    if metadata.exif:
        boxes.append((b"Exif", bytes(4) + metadata.exif.encode_block()))
    if metadata.xmp:
        boxes.append((b"xml ", metadata.xmp))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_boxes([*boxes, (b"jxlc", codestream)]))


def _parse_file(data: bytes) -> list[Box]:
    return [(b"jxlc", data)] if data.startswith(_CODESTREAM_SIGNATURE) else parse_boxes(data)


def _join_codestream(boxes: list[Box]) -> bytes:
    """Return the codestream. Each partial box starts with a 4-byte sequence number."""
    return b"".join(body[4:] if kind == b"jxlp" else body for kind, body in boxes if kind in (b"jxlc", b"jxlp"))
