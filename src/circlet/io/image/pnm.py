"""Netpbm (PBM, PGM, PPM) and PFM. Pillow rescales or truncates samples whose maximum is not 255."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from circlet.io.image.metadata import ImageMetadata, build_image_signal, build_output_metadata
from circlet.io.image.previews import sanitize_text
from circlet.io.image.raster import RasterFormat, extract_image
from circlet.io.signal_file import (
    CONCATENATION_MESSAGE,
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
    report_note,
)
from circlet.utils.files import write_atomically
from circlet.utils.types import Array

_FORMAT = RasterFormat(white_levels=range(1, 2**16), has_alpha=False)
_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%s)++([-+.\deE]++)" % _COMMENT
_BITMAP_HEADER = re.compile(rb"(P[14])%s%s()(?:%s)?\s" % (_NUMBER, _NUMBER, _COMMENT))
_HEADER = re.compile(rb"(P[2356Ff])%s%s%s(?:%s)?\s" % (_NUMBER, _NUMBER, _NUMBER, _COMMENT))


@dataclass(frozen=True)
class PnmHeader(FileMetadata):
    """The comment lines of the header, and the scale of a PFM."""

    comments: tuple[bytes, ...] = ()
    scale: float = 1

    def list_fields(self) -> list[str]:
        """Return the names of the fields that are present."""
        return [name for name, value in (("comment", self.comments), ("PFM scale", self.scale != 1)) if value]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a plain or binary file. The white level is its maximum value; in a PBM, white becomes 1."""
    data = path.read_bytes()
    header = _BITMAP_HEADER.match(data) or _HEADER.match(data)
    if header is None:
        raise ValueError("no Netpbm header")
    magic = header[1]
    shape = (int(header[3]), int(header[2])) + ((3,) if magic in (b"P3", b"P6", b"PF") else ())
    check_size(shape)
    maximum = float(header[4] or 1)
    is_float = magic in (b"PF", b"Pf")
    if min(shape) < 1 or not (is_float or 1 <= maximum < 2**16):
        raise ValueError(f"shape {shape} or maximum value {maximum:g} is out of range")
    dropped: list[str] = []
    comments = tuple(sanitize_text(line, "comment", dropped) for line in re.findall(_COMMENT, header[0]))
    metadata = ImageMetadata(
        "L" if len(shape) == 2 else "RGB",
        None if is_float else int(maximum),
        native=PnmHeader(comments, abs(maximum) if is_float else 1),
        dropped=tuple(dropped),
    )
    return build_image_signal(_decode_raster(data[header.end() :], magic, shape, maximum), metadata, has_alpha=False)


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError unless `signal` is one image that the variant `suffix` can store."""
    if suffix == ".pfm" and options.dtype not in (None, np.float32):
        raise FileFormatError(f".pfm stores float32 samples, not {options.dtype}; write .tif")
    _FORMAT.check_writable(signal, suffix, WriteOptions() if suffix == ".pfm" else options)
    metadata = build_output_metadata(replace(signal, scale_factor=1))
    if suffix in (".pbm", ".pgm") and metadata.color_model != "L":
        raise FileFormatError(f"is a color image, but {suffix} stores gray; write .ppm")
    if suffix == ".pbm" and metadata.white_level != 1:
        raise FileFormatError("has gray levels, but .pbm stores black and white; write .pgm")
    if suffix == ".pfm" and metadata.color_model == "CMYK":
        raise FileFormatError("is CMYK, which .pfm cannot store; write .tif")


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write the binary variant that the suffix names, with the maximum value of the input."""
    suffix = path.suffix.lower()
    if suffix == ".pfm":
        pixels = extract_image(signal)
        metadata = build_output_metadata(signal)
    else:
        pixels, metadata = _FORMAT.convert_signal(signal, suffix, options)
    native = metadata.native if isinstance(metadata.native, PnmHeader) else PnmHeader()
    metadata.report_unsupported(suffix, (), PnmHeader)
    if suffix == ".ppm" and pixels.ndim == 2:
        pixels = np.dstack([pixels] * 3)
    comments = b"".join(line + b"\n" for line in native.comments)
    size = b"%d %d\n" % pixels.shape[1::-1]
    if suffix == ".pfm":
        if comments:
            report_note("not kept in .pfm: comment")
        header = b"P%s\n%s%r\n" % (b"f" if pixels.ndim == 2 else b"F", size, -float(native.scale))
        raster = pixels[::-1].astype("<f4")
    elif suffix in (".pbm", ".pnm") and metadata.white_level == 1 and pixels.ndim == 2:
        header = b"P4\n" + comments + size
        raster = np.packbits(pixels == 0, axis=1)
    else:
        header = b"P%d\n%s%s%d\n" % (5 if pixels.ndim == 2 else 6, comments, size, metadata.white_level or 0)
        raster = pixels.astype(pixels.dtype.newbyteorder(">"))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(header + raster.tobytes())


def _decode_raster(data: bytes, magic: bytes, shape: tuple[int, ...], maximum: float) -> Array:
    """Return the pixels in `data`. For a PFM, `maximum` is the scale, whose sign is the byte order."""
    dtype = np.dtype(np.uint8 if maximum < 256 else np.uint16)
    if magic == b"P1":
        digits = np.frombuffer(re.sub(rb"\s|" + _COMMENT, b"", data), np.uint8)
        return (digits == ord("0")).astype(np.uint8).reshape(shape)
    if magic in (b"P2", b"P3"):
        return np.fromstring(re.sub(_COMMENT, b"", data), dtype, sep=" ").reshape(shape)
    stored_dtype = dtype.newbyteorder(">")
    stored_shape = shape
    if magic == b"P4":
        stored_shape = (shape[0], (shape[1] + 7) // 8)
    elif magic in (b"PF", b"Pf"):
        dtype = np.dtype(np.float32)
        stored_dtype = dtype.newbyteorder("<" if maximum < 0 else ">")
    raster = np.frombuffer(data, stored_dtype, math.prod(stored_shape)).reshape(stored_shape).astype(dtype)
    if re.match(rb"\s*P[1-6Ff]\s", data[raster.nbytes : raster.nbytes + 8]):
        raise FileFormatError(CONCATENATION_MESSAGE)
    if magic == b"P4":
        return 1 - np.unpackbits(raster, axis=1, count=shape[1])
    return raster[::-1] if dtype.kind == "f" else raster
