"""JPEG 2000, as a JP2 file or a bare codestream."""

import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np

from circlet.io.encoding import SampleEncoding
from circlet.io.image import metadata as fields
from circlet.io.image.boxes import Box, encode_boxes, parse_boxes
from circlet.io.image.exif import parse_exif
from circlet.io.image.metadata import ImageMetadata, append_alpha, build_image_signal, build_output_metadata
from circlet.io.image.previews import sanitize_text, sanitize_xmp
from circlet.io.image.raster import RasterFormat, extract_image
from circlet.io.signal_file import (
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
    report_dropped,
)
from circlet.io.units import METERS_PER_INCH
from circlet.utils.files import write_atomically
from circlet.utils.types import Array

_FORMAT = RasterFormat(white_levels=[2**bit_depth - 1 for bit_depth in range(1, 17)])
_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_EXIF_UUID = b"JpgTiffExif->JP2"
_GEOTIFF_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_IPTC_UUID = bytes.fromhex("33c7a4d2b81d4723a0baf1a3e097ad38")
_STRUCTURE_BOXES = {b"jP  ", b"ftyp", b"rreq", b"jp2h", b"jp2c", b"free"}
_CMYK, _SYCC, _EYCC = 12, 18, 24  # enumerated color spaces
_OPACITY, _PREMULTIPLIED_OPACITY = 1, 2  # channel types
_MAX_TERM = 2**16 - 1  # of a resolution's fraction


@dataclass(frozen=True)
class Jpeg2000Boxes(FileMetadata):
    """The sample encoding of the source, its ``colr`` box, and the XML, IPTC and GeoJP2 boxes to copy."""

    encoding: SampleEncoding
    bit_depth: int
    color_box: bytes | None = None
    boxes: tuple[Box, ...] = ()

    def list_fields(self) -> list[str]:
        """Return the names of the boxes."""
        return [_name_box(box) for box in self.boxes]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read an image of any depth and band count. A palette and YCC become RGB."""
    data = path.read_bytes()
    boxes = [(b"jp2c", data)] if data.startswith(_CODESTREAM_SIGNATURE) else parse_boxes(data)
    body_by_kind = dict(reversed(boxes))
    header = dict(reversed(parse_boxes(body_by_kind.get(b"jp2h", b""))))
    codestream = body_by_kind[b"jp2c"]
    x_end, y_end, x_start, y_start, component_count = struct.unpack_from(">4I16xH", codestream, 8)
    check_size((y_end - y_start, x_end - x_start, component_count))
    if b"\xff\xd9" not in codestream[-16:]:
        raise EOFError("the codestream has no end marker")
    color_box = header.get(b"colr", b"\0")
    color_space = int.from_bytes(color_box[3:7]) if color_box[0] == 1 else None
    is_converted = b"pclr" in header or color_space in (_SYCC, _EYCC)
    # Given the whole file, the decoder would also convert from an ICC profile to sRGB.
    pixels = imagecodecs.jpeg2k_decode(data if is_converted else codestream, planar=False, numthreads=os.cpu_count())
    depths = header[b"pclr"][3 : 3 + header[b"pclr"][2]] if b"pclr" in header else codestream[42::3][:component_count]
    if len(set(depths)) > 1:
        raise FileFormatError("has components of different bit depths; export it as TIFF")
    bit_depth = (depths[0] & 0x7F) + 1
    low = -(2 ** (bit_depth - 1)) if pixels.dtype.kind == "i" else 0
    encoding = SampleEncoding(pixels.dtype, stored_range=(low, low + 2**bit_depth - 1))
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    alpha_type = int(not header and channel_count in (2, 4) and bit_depth == 8)  # a codestream cannot label channels
    if b"cdef" in header:
        definitions = sorted(struct.iter_unpack(">HHH", header[b"cdef"][2:]), key=_rank_channel)
        alpha_type = definitions[-1][1] if definitions[-1][1] in (_OPACITY, _PREMULTIPLIED_OPACITY) else 0
        if not is_converted and len(definitions) == channel_count > 1:
            pixels = pixels[..., [index for index, _, _ in definitions]]
    color_count = channel_count - bool(alpha_type)
    metadata = ImageMetadata(
        "CMYK" if color_space == _CMYK else {1: "L", 3: "RGB"}.get(color_count, ""),
        2**bit_depth - 1 if pixels.dtype.kind == "u" and bit_depth <= 16 else None,
        is_premultiplied=alpha_type == _PREMULTIPLIED_OPACITY,
        is_lossy=_is_irreversible(codestream),
        icc_profile=color_box[3:] if color_box[0] > 1 and not is_converted else None,
        dpi=_read_dpi(header.get(b"res ", b"")),
        native=Jpeg2000Boxes(encoding, bit_depth, None if is_converted else header.get(b"colr")),
        dropped=("palette (now RGB)",) if b"pclr" in header else (),
    )
    return build_image_signal(pixels, _read_boxes(boxes, metadata), has_alpha=bool(alpha_type))


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError unless `signal` is one gray or color image, or came from JPEG 2000."""
    if not _get_native(signal, options):
        _FORMAT.check_writable(signal, suffix, options)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a lossless image: a JP2 file for ``.jp2`` and ``.jpx``, and otherwise a bare codestream."""
    suffix = path.suffix.lower()
    if native := _get_native(signal, options):
        metadata = build_output_metadata(signal)
        pixels = append_alpha(native.encoding.encode(extract_image(signal)), metadata.alpha)
        bit_depth = native.bit_depth
    else:
        pixels, metadata = _FORMAT.convert_signal(signal, suffix, options)
        bit_depth = int(metadata.white_level or 0).bit_length()
    is_container = suffix in (".jp2", ".jpx", ".jpf")
    encoded = imagecodecs.jpeg2k_encode(
        np.ascontiguousarray(pixels),
        codecformat="jp2" if is_container else "j2k",
        planar=False,
        bitspersample=bit_depth,
        reversible=True,
        numthreads=os.cpu_count(),
    )
    if is_container:
        supported = (fields.ALPHA, fields.ICC_PROFILE, fields.EXIF, fields.XMP, fields.RESOLUTION)
        metadata.report_unsupported(suffix, supported, Jpeg2000Boxes)
        encoded = encode_boxes(_add_boxes(parse_boxes(bytes(encoded)), metadata, pixels, signal.scale_factor))
    else:
        metadata.report_unsupported(suffix, [fields.ALPHA])
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encoded)


def _get_native(signal: SignalFile, options: WriteOptions) -> Jpeg2000Boxes | None:
    """Return the native metadata if the samples can be written in their original encoding."""
    native = signal.metadata.native if isinstance(signal.metadata, ImageMetadata) else None
    return native if isinstance(native, Jpeg2000Boxes) and options.dtype is None else None


def _rank_channel(definition: tuple[int, ...]) -> tuple[bool, int, int]:
    """Return the sort key of an (index, type, association) entry: colors in their order, then others, then alpha."""
    index, channel_type, association = definition
    return channel_type in (_OPACITY, _PREMULTIPLIED_OPACITY), association if channel_type == 0 else 2**16, index


def _is_irreversible(codestream: bytes) -> bool:
    """Return whether the coding style (COD) segment selects the 9/7 wavelet."""
    position = 2
    while codestream[position : position + 2] != b"\xff\x52":
        position += 2 + struct.unpack_from(">H", codestream, position + 2)[0]
    return codestream[position + 13] == 0


def _read_dpi(body: bytes) -> tuple[float, float] | None:
    """Return the capture resolution in a ``res`` box, or else the display resolution."""
    for _, resolution in sorted(parse_boxes(body)):
        *terms, y_exponent, x_exponent = struct.unpack(">4H2b", resolution)
        if all(terms):
            y_density = terms[0] / terms[1] * 10.0**y_exponent
            return terms[2] / terms[3] * 10.0**x_exponent * METERS_PER_INCH, y_density * METERS_PER_INCH
    return None


def _encode_resolution(dpi: tuple[float, float]) -> bytes:
    """Return a capture resolution box. Its exponents are never negative, because Pillow reads them as unsigned."""
    terms = []
    exponents = []
    for density in (dpi[1] / METERS_PER_INCH, dpi[0] / METERS_PER_INCH):
        exponents.append(max(0, math.ceil(math.log10(density / _MAX_TERM))))
        mantissa = density / 10 ** exponents[-1]
        denominator = min(_MAX_TERM, int(_MAX_TERM / mantissa))
        terms += [round(mantissa * denominator), denominator]
    return encode_boxes([(b"resc", struct.pack(">4H2b", *terms, *exponents))])


def _read_boxes(boxes: list[Box], metadata: ImageMetadata) -> ImageMetadata:
    """Return `metadata` with the contents of the top-level metadata boxes."""
    dropped = list(metadata.dropped)
    copied = []
    for kind, body in boxes:
        uuid = body[:16] if kind == b"uuid" else None
        if uuid == _XMP_UUID:
            metadata = replace(metadata, xmp=sanitize_xmp(body[16:], dropped))
        elif uuid == _EXIF_UUID:
            metadata = replace(metadata, exif=parse_exif(body[16:], dropped))
        elif kind == b"xml " or uuid == _IPTC_UUID:
            copied.append((kind, sanitize_text(body, _name_box((kind, body)), dropped)))
        elif kind == b"asoc" or uuid == _GEOTIFF_UUID:
            copied.append((kind, body))
        elif kind not in _STRUCTURE_BOXES:
            dropped.append(_name_box((kind, body)))
    if sum(kind == b"jp2c" for kind, _ in boxes) > 1:
        dropped.append("further codestreams")
    assert isinstance(metadata.native, Jpeg2000Boxes)
    return replace(metadata, native=replace(metadata.native, boxes=tuple(copied)), dropped=tuple(dropped))


def _add_boxes(boxes: list[Box], metadata: ImageMetadata, pixels: Array, scale_factor: float) -> list[Box]:
    """Return the encoder's `boxes` with those of `metadata` before the codestream."""
    native = metadata.native if isinstance(metadata.native, Jpeg2000Boxes) else None
    header = dict(parse_boxes(dict(boxes)[b"jp2h"]))
    header.pop(b"cdef", None)
    if metadata.icc_profile:
        header[b"colr"] = b"\2\0\0" + metadata.icc_profile
    elif native and native.color_box and metadata.color_model in ("CMYK", ""):
        header[b"colr"] = native.color_box
    if metadata.alpha is not None:
        definitions = [(index, 0, index + 1) for index in range(pixels.shape[2] - 1)]
        definitions.append((len(definitions), _PREMULTIPLIED_OPACITY if metadata.is_premultiplied else _OPACITY, 0))
        header[b"cdef"] = len(definitions).to_bytes(2) + np.array(definitions, ">u2").tobytes()
    if metadata.dpi:
        header[b"res "] = _encode_resolution(metadata.dpi)
    added = list(native.boxes) if native else []
    if scale_factor != 1 or metadata.is_transposed:
        stale = [box for box in added if _name_box(box) == "map coordinates"]
        report_dropped(".jp2", map(_name_box, stale))
        added = [box for box in added if box not in stale]
    if metadata.exif:
        added.append((b"uuid", _EXIF_UUID + metadata.exif.encode_block()))
    if metadata.xmp:
        added.append((b"uuid", _XMP_UUID + metadata.xmp))
    signature, file_type, *_, codestream = boxes
    return [signature, file_type, (b"jp2h", encode_boxes(header.items())), *added, codestream]


def _name_box(box: Box) -> str:
    kind, body = box
    if kind == b"asoc" or body.startswith(_GEOTIFF_UUID):
        return "map coordinates"
    return "IPTC" if body.startswith(_IPTC_UUID) else f"JP2 box {kind.decode('latin-1').strip()}"
