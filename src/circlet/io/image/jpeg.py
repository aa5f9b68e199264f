"""JPEG."""

import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image

from circlet.io.image import metadata as fields
from circlet.io.image.exif import EXIF_HEADER, parse_exif
from circlet.io.image.metadata import ImageMetadata, build_image_signal
from circlet.io.image.previews import sanitize_photoshop_resources, sanitize_text, sanitize_xmp
from circlet.io.image.raster import RasterFormat, build_pillow_image
from circlet.io.output import open_output_path
from circlet.io.signal_file import (
    CONCATENATION_MESSAGE,
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
)

QUALITY = 95
_FORMAT = RasterFormat(max_length=65500, has_alpha=False, has_cmyk=True)
_MAX_SEGMENT_SIZE = 65533
_MAX_XMP_SIZE = 65504
_SEGMENT_HEADER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_END_OF_IMAGE = b"\xff\xd9"
_LOSSLESS_FRAME, _START_OF_SCAN, _APP13, _COMMENT = 0xC3, 0xDA, 0xED, 0xFE
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_APPLICATION_MARKERS = range(0xE0, 0xF0)
_JFIF_HEADER = b"JFIF\0"
_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_ICC_HEADER = b"ICC_PROFILE\0"
_PHOTOSHOP_HEADER = b"Photoshop 3.0\0"
_PARSED_HEADERS = (_JFIF_HEADER, EXIF_HEADER, _XMP_HEADER, _ICC_HEADER, _PHOTOSHOP_HEADER, b"Adobe")
_JFIF_FIELDS = struct.Struct(">2xBHH2x")  # the unit and the densities, between the version and the thumbnail's size
_INCH_BY_UNIT = {1: 1, 2: 2.54}  # the length of an inch in each unit
_JFIF_DENSITY_OFFSET = 14  # in a file that libjpeg writes

check_writable = _FORMAT.check_writable


@dataclass(frozen=True)
class JpegSegments(FileMetadata):
    """The comments and Photoshop resources to copy, the scan order, and a pixel aspect ratio that has no unit."""

    comments: tuple[bytes, ...] = ()
    photoshop_resources: bytes = b""
    is_progressive: bool = False
    aspect_ratio: tuple[int, int] | None = None

    def list_fields(self) -> list[str]:
        """Return the names of the fields that are present."""
        values = {"comment": self.comments, "IPTC": self.photoshop_resources, "pixel aspect ratio": self.aspect_ratio}
        return [name for name, value in values.items() if value]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read the main image of a JPEG."""
    data = path.read_bytes()
    segments, _ = _split_segments(data)
    precision, height, width, channel_count = _parse_frame_header(segments)
    check_size((height, width, channel_count))
    metadata = parse_metadata(data)
    if precision == 8 and _LOSSLESS_FRAME not in dict(segments):
        # Pillow's decoder without its plugin, whose process-wide pixel limit rejects a 200-megapixel phone's images.
        raw_mode = "CMYK;I" if metadata.color_model == "CMYK" else metadata.color_model
        pixels = np.asarray(Image.frombytes(metadata.color_model, (width, height), data, "jpeg", raw_mode, ""))
    elif precision == 9 and channel_count == 3:
        raise FileFormatError("is a lossless JPEG with FFmpeg's nonstandard color transform; export it as PNG")
    elif data.rfind(_END_OF_IMAGE) < 0:
        raise EOFError("no end-of-image marker")
    else:
        pixels = imagecodecs.jpeg_decode(data)
    return build_image_signal(pixels, metadata, has_alpha=False)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a JPEG at `QUALITY`, without chroma subsampling."""
    pixels, metadata = _FORMAT.convert_signal(signal, path.suffix, options)
    native = metadata.native if isinstance(metadata.native, JpegSegments) else JpegSegments()
    exif = metadata.exif and EXIF_HEADER + metadata.exif.encode_block()
    if metadata.exif and exif and len(exif) > _MAX_SEGMENT_SIZE:
        dropped = list(metadata.dropped)
        exif = EXIF_HEADER + metadata.exif.redact(dropped).relocate(dropped).encode_block()
        metadata = replace(metadata, dropped=tuple(dropped))
    blocks = {
        (fields.ICC_PROFILE, "icc_profile"): metadata.icc_profile,
        (fields.EXIF, "exif"): exif and len(exif) <= _MAX_SEGMENT_SIZE and exif,
        (fields.XMP, "xmp"): metadata.xmp and len(metadata.xmp) <= _MAX_XMP_SIZE and metadata.xmp,
        (fields.RESOLUTION, "dpi"): metadata.dpi and max(metadata.dpi) < 2**16 - 1 and metadata.dpi,
    }
    metadata.report_unsupported(path.suffix, [name for (name, _), value in blocks.items() if value], JpegSegments)
    with open_output_path(path) as temporary_path, temporary_path.open("rb+") as file:
        build_pillow_image(pixels, metadata).save(
            file,
            "JPEG",
            quality=QUALITY,
            subsampling=0,
            progressive=native.is_progressive,
            extra=_encode_segments(native),
            **{keyword: value for (_, keyword), value in blocks.items() if value},
        )
        if native.aspect_ratio and not metadata.dpi and metadata.color_model != "CMYK":  # CMYK has no JFIF segment
            file.seek(_JFIF_DENSITY_OFFSET)
            file.write(struct.pack(">HH", *native.aspect_ratio[:: -1 if metadata.is_transposed else 1]))


def parse_metadata(data: bytes) -> ImageMetadata:
    """Return the metadata of the JPEG file `data`, without previews."""
    segments, scan_offset = _split_segments(data)
    precision, _, _, channel_count = _parse_frame_header(segments)
    dropped = []
    bodies: dict[bytes, list[bytes]] = {header: [] for header in _PARSED_HEADERS}
    for marker, body in segments:
        if marker not in _APPLICATION_MARKERS:
            continue
        if header := next((header for header in _PARSED_HEADERS if body.startswith(header)), None):
            bodies[header].append(body.removeprefix(header))
        else:
            label = re.split(rb"[^\w:/.]", body[:40])[0].decode()
            dropped.append(f"APP{marker - _APPLICATION_MARKERS.start} segment {label}".strip())
    _, _, trailer = data[scan_offset:].partition(_END_OF_IMAGE)
    # Cameras append previews, and describe them in EXIF, XMP or MPF; a Motion JPEG stream has none of these.
    if trailer.startswith(b"\xff\xd8\xff") and not (bodies[EXIF_HEADER] or bodies[_XMP_HEADER] or dropped):
        raise FileFormatError(CONCATENATION_MESSAGE)
    if trailer.strip(b"\0\xff\r\n"):
        dropped.append("previews, video, gain map or depth map after the main image")
    jfif = b"".join(bodies[_JFIF_HEADER])
    if len(jfif) > _JFIF_FIELDS.size:
        dropped.append("JFIF thumbnail")
    unit, x_density, y_density = _JFIF_FIELDS.unpack_from(jfif.ljust(_JFIF_FIELDS.size, b"\0"))
    exif = parse_exif(b"".join(bodies[EXIF_HEADER]), dropped)
    dpi = exif.get_dpi() if exif else None
    if unit in _INCH_BY_UNIT and x_density and y_density:
        dpi = (x_density * _INCH_BY_UNIT[unit], y_density * _INCH_BY_UNIT[unit])
    native = JpegSegments(
        tuple(sanitize_text(body, "comment", dropped) for marker, body in segments if marker == _COMMENT),
        sanitize_photoshop_resources(b"".join(bodies[_PHOTOSHOP_HEADER]), dropped),
        any(marker in _PROGRESSIVE_FRAMES for marker, _ in segments),
        (x_density, y_density) if not unit and 0 != x_density != y_density != 0 else None,
    )
    return ImageMetadata(
        {1: "L", 3: "RGB", 4: "CMYK"}[channel_count],
        2**precision - 1,
        is_lossy=True,
        icc_profile=b"".join(part[2:] for part in sorted(bodies[_ICC_HEADER])) or None,  # each starts with its number
        exif=exif,
        xmp=sanitize_xmp(next(iter(bodies[_XMP_HEADER]), None), dropped),
        dpi=dpi,
        native=native,
        dropped=tuple(dropped),
    )


def _split_segments(data: bytes) -> tuple[list[tuple[int, bytes]], int]:
    """Return the (marker, body) pairs up to the first scan, and the offset of its data."""
    segments: list[tuple[int, bytes]] = []
    position = 2
    while not segments or segments[-1][0] != _START_OF_SCAN:
        match = _SEGMENT_HEADER.search(data, position)  # decoders skip stray bytes between segments
        if match is None or not data.startswith(b"\xff\xd8"):
            raise EOFError("no image data")
        position = match.end() + max(0, int.from_bytes(match[2]) - 2)
        segments.append((match[1][0], data[match.end() : position]))
    return segments, position


def _parse_frame_header(segments: list[tuple[int, bytes]]) -> tuple[int, ...]:
    """Return the bits per sample, the height, the width and the number of components."""
    for marker, body in segments:
        if marker in _FRAME_MARKERS:
            return struct.unpack_from(">BHHB", body)
    raise ValueError("no frame header")


def _encode_segments(native: JpegSegments) -> bytes:
    step = _MAX_SEGMENT_SIZE - len(_PHOTOSHOP_HEADER)
    segments = [
        (_APP13, _PHOTOSHOP_HEADER + native.photoshop_resources[start : start + step])
        for start in range(0, len(native.photoshop_resources), step)
    ]
    segments += [(_COMMENT, comment) for comment in native.comments]
    return b"".join(struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body in segments)
