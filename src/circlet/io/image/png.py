"""PNG. libpng codes the pixels, because Pillow truncates 16-bit color to 8 bits; the other chunks are copied."""

import io
import itertools
import logging
import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np
import png

from circlet.io.image import metadata as fields
from circlet.io.image.exif import EXIF_HEADER, parse_exif
from circlet.io.image.metadata import ImageMetadata, build_image_signal, normalize_cicp
from circlet.io.image.previews import sanitize_binary, sanitize_photoshop_resources, sanitize_text, sanitize_xmp
from circlet.io.image.raster import RasterFormat
from circlet.io.signal_file import (
    ANIMATION_MESSAGE,
    CONCATENATION_MESSAGE,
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

Chunk = tuple[bytes, bytes]

_FORMAT = RasterFormat(white_levels=(255, 65535), gray_white_levels=(1, 3, 15))
_SUPPORTED_FIELDS = (fields.ALPHA, fields.ICC_PROFILE, fields.CICP, fields.EXIF, fields.XMP, fields.RESOLUTION)
_CHUNK_OVERHEAD = 12  # bytes of length, type and checksum
_GRAY, _PALETTE = 0, 3  # color types
_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
_COPIED_CHUNKS = set(b"gAMA cHRM sRGB iCCP mDCV cLLI pHYs sCAL oFFs pCAL sTER tIME sBIT bKGD".split())
_IMPLIED_CHUNKS = {b"hIST", b"iDOT"}  # these describe the old palette and the old compressed data
_XMP_KEYWORD = b"XML:com.adobe.xmp"
_RAW_PROFILE_PREFIX = b"Raw profile type "  # ImageMagick's, GIMP's and Exiv2's hexadecimal blocks
_XMP_NAMESPACE = b"http://ns.adobe.com/xap/1.0/\0"
_MAX_TEXT_SIZE = 1 << 27  # decompressed bytes of all text chunks

check_writable = _FORMAT.check_writable

# libpng logs this about imagecodecs' own calls for every interlaced image, which it decodes correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


@dataclass(frozen=True)
class PngChunks(FileMetadata):
    """The ancillary chunks to copy, and the keyword of the text chunk that held the EXIF, if one did."""

    chunks: tuple[Chunk, ...]
    exif_keyword: bytes | None = None

    def redact(self) -> "PngChunks":
        """Return the chunks without ImageMagick's copy of the MakerNote."""
        chunks = tuple(chunk for chunk in self.chunks if not chunk[1].startswith(b"exif:MakerNote\0"))
        report_dropped(".png", ["MakerNote"] if chunks != self.chunks else [])
        return replace(self, chunks=chunks)

    def list_fields(self) -> list[str]:
        """Return the chunk names, except those that `ImageMetadata` represents or that state a default."""
        kinds = {kind for kind, _ in self.chunks} - {b"cICP"}
        x_density, y_density, unit = struct.unpack(">IIB", dict(self.chunks).get(b"pHYs", bytes(9)))
        if unit or x_density == y_density or not x_density * y_density:
            kinds.discard(b"pHYs")
        if kinds & {b"sRGB", b"iCCP"}:
            kinds -= {b"sRGB", b"iCCP", b"gAMA", b"cHRM"}
        return ["PNG text" if kind in _TEXT_CHUNKS else f"PNG chunk {kind.decode()}" for kind in sorted(kinds)]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a PNG. A palette becomes RGB, a transparent color becomes alpha, and 1- to 4-bit gray is not rescaled."""
    data = path.read_bytes()
    chunks = list(png.Reader(bytes=data).chunks())
    offsets = list(
        itertools.accumulate((len(body) + _CHUNK_OVERHEAD for _, body in chunks), initial=len(png.signature))
    )
    if data.startswith(png.signature, offsets[-1]):
        raise FileFormatError(CONCATENATION_MESSAGE)
    body_by_kind = dict(chunks)
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", body_by_kind[b"IHDR"])
    check_size((height, width, 3 if color_type & 2 else 1))
    if b"acTL" in body_by_kind:
        raise FileFormatError(ANIMATION_MESSAGE)
    # libpng rejects or warns about some valid ancillary chunks, so it gets none.
    spans = [slice(*offsets[index : index + 2]) for index, (kind, _) in enumerate(chunks) if kind in _PIXEL_CHUNKS]
    pixels = imagecodecs.png_decode(b"".join([png.signature, *(memoryview(data)[span] for span in spans)]))
    white_level = np.iinfo(pixels.dtype).max
    if color_type == _GRAY and bit_depth < 8 and pixels.ndim == 2:
        white_level = 2**bit_depth - 1
        pixels //= 255 // white_level
    metadata = _read_metadata(chunks, ImageMetadata("RGB" if color_type & 2 else "L", white_level), color_type)
    return build_image_signal(pixels, metadata, has_alpha=pixels.shape[2:] in ((2,), (4,)))


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a PNG at the bit depth of `signal`, up to 16."""
    pixels, metadata = _FORMAT.convert_signal(signal, ".png", options)
    metadata.report_unsupported(".png", _SUPPORTED_FIELDS, PngChunks)
    header, *pixel_chunks = png.Reader(bytes=_encode_pixels(pixels, int(metadata.white_level or 0))).chunks()
    chunks = _build_chunks(metadata, signal.scale_factor)
    source = signal.metadata
    if isinstance(source, ImageMetadata) and (
        source.white_level != metadata.white_level or (source.alpha is None) != (metadata.alpha is None)
    ):
        stale_kinds = [kind for kind, _ in chunks if kind in (b"sBIT", b"bKGD")]
        report_dropped(".png", [f"PNG chunk {kind.decode()}" for kind in stale_kinds])
        chunks = [chunk for chunk in chunks if chunk[0] not in stale_kinds]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        png.write_chunks(file, [header, *chunks, *pixel_chunks])


def _read_metadata(chunks: list[Chunk], metadata: ImageMetadata, color_type: int) -> ImageMetadata:
    """Return `metadata` with the contents of the ancillary chunks."""
    body_by_kind = dict(chunks)
    dropped = []
    is_expanded = color_type == _PALETTE or b"tRNS" in body_by_kind
    if is_expanded:
        dropped.append("palette (now RGB)" if color_type == _PALETTE else "transparent color (now alpha)")
    copied = []
    blocks: dict[bytes, bytes] = {}  # EXIF and XMP in text chunks, by keyword
    text_budget = _MAX_TEXT_SIZE
    for kind, body in chunks:
        if kind in _TEXT_CHUNKS:
            try:
                keyword, prefix, text = _split_text(kind, body, text_budget)
                text_budget -= len(text)
                sanitized = _sanitize_text(keyword, text, blocks, dropped)
            except (ValueError, IndexError, zlib.error):
                dropped.append("invalid or oversized PNG text")
                continue
            if sanitized is not None:
                copied.append((kind, body) if sanitized == text else _build_text(kind, prefix, sanitized))
        elif kind in _COPIED_CHUNKS and _is_valid(kind, body) and not (is_expanded and kind in (b"sBIT", b"bKGD")):
            copied.append((kind, body))
        elif kind not in _PIXEL_CHUNKS | _IMPLIED_CHUNKS | {b"eXIf", b"cICP"}:
            dropped.append(f"PNG chunk {kind.decode()}")
    body_by_copied_kind = dict(copied)
    if body := body_by_copied_kind.get(b"pHYs", b""):
        x_density, y_density, unit = struct.unpack(">IIB", body)
        if unit and x_density and y_density:
            metadata = replace(metadata, dpi=(x_density * METERS_PER_INCH, y_density * METERS_PER_INCH))
    if body := body_by_copied_kind.get(b"iCCP", b""):
        metadata = replace(metadata, icc_profile=_split_text(b"iCCP", body, _MAX_TEXT_SIZE)[2])
    if len(body := body_by_kind.get(b"cICP", b"")) == 4:
        metadata = replace(metadata, cicp=normalize_cicp(*body[:2]))
        copied.insert(0, (b"cICP", body))
    xmp = sanitize_xmp(blocks.pop(_XMP_KEYWORD, None), dropped)
    exif_keyword = next(iter(blocks), None)
    exif = parse_exif(body_by_kind.get(b"eXIf") or blocks.get(exif_keyword or b""), dropped)
    return replace(metadata, exif=exif, xmp=xmp, native=PngChunks(tuple(copied), exif_keyword), dropped=tuple(dropped))


def _is_valid(kind: bytes, body: bytes) -> bool:
    """Return whether a chunk that is parsed as well as copied is well formed."""
    try:
        if kind == b"iCCP":
            _split_text(kind, body, _MAX_TEXT_SIZE)
        elif kind == b"sCAL":
            return len([float(text) for text in body[1:].split(b"\0")]) == 2
    except (ValueError, zlib.error):
        return False
    return kind not in (b"pHYs", b"oFFs") or len(body) == 9


def _split_text(kind: bytes, body: bytes, max_size: int) -> tuple[bytes, bytes, bytes]:
    """Return the keyword of a text or iCCP chunk, all bytes before its text, and its decompressed text."""
    keyword, payload = body.split(b"\0", 1)
    if kind == b"iTXt":
        payload = payload[2:].split(b"\0", 2)[2]
    elif kind != b"tEXt":
        payload = payload[1:]
    prefix = body[: len(body) - len(payload)]
    if not _is_compressed(kind, prefix):
        return keyword, prefix, payload
    decompressor = zlib.decompressobj()
    text = decompressor.decompress(payload, max(1, max_size))
    if not decompressor.eof:
        raise ValueError(f"text is truncated or exceeds {max_size} bytes")
    return keyword, prefix, text


def _build_text(kind: bytes, prefix: bytes, text: bytes) -> Chunk:
    return kind, prefix + (zlib.compress(text) if _is_compressed(kind, prefix) else text)


def _is_compressed(kind: bytes, prefix: bytes) -> bool:
    return prefix.split(b"\0", 1)[1][0] == 1 if kind == b"iTXt" else kind != b"tEXt"


def _sanitize_text(keyword: bytes, text: bytes, blocks: dict[bytes, bytes], dropped: list[str]) -> bytes | None:
    """Return `text` without previews. EXIF and XMP go to `blocks` instead, and the result is None."""
    if keyword == _XMP_KEYWORD:
        blocks[keyword] = text
        return None
    if not keyword.startswith(_RAW_PROFILE_PREFIX):
        return sanitize_text(text, "PNG text", dropped)
    _, _, _, hexadecimal = text.split(b"\n", 3)  # an empty line, the name, and the length precede the data
    profile = bytes.fromhex(hexadecimal.decode())
    name = keyword.removeprefix(_RAW_PROFILE_PREFIX).lower()
    if name == b"xmp" or profile.startswith(_XMP_NAMESPACE):
        blocks.setdefault(_XMP_KEYWORD, profile.removeprefix(_XMP_NAMESPACE))
        return None
    if name == b"exif" or profile.startswith(EXIF_HEADER):
        blocks[keyword] = profile
        return None
    if profile.startswith(b"8BIM"):
        sanitized = sanitize_photoshop_resources(profile, dropped)
    elif name in (b"iptc", b"icc", b"icm"):
        sanitized = sanitize_binary(profile, "PNG text", dropped)
    else:
        dropped.append(f"PNG {keyword.decode('latin-1')}")
        return None
    return text if sanitized == profile else _encode_raw_profile(keyword, sanitized)


def _encode_raw_profile(keyword: bytes, profile: bytes) -> bytes:
    name = keyword.removeprefix(_RAW_PROFILE_PREFIX)
    return b"\n%s\n%8d\n%s\n" % (name, len(profile), profile.hex("\n", -36).encode())


def _encode_pixels(pixels: Array, white_level: int) -> bytes:
    bit_depth = white_level.bit_length()
    if bit_depth >= 8:
        # On photographs, run lengths compress within 4% of the default strategy, in a fifth of the time.
        return bytes(imagecodecs.png_encode(pixels, level=1, strategy=imagecodecs.PNG.STRATEGY.RLE))
    bits = np.unpackbits(pixels[..., None], axis=-1)[..., -bit_depth:]
    rows = np.packbits(bits.reshape(len(pixels), -1), axis=-1)
    file = io.BytesIO()
    png.Writer(*pixels.shape[::-1], greyscale=True, bitdepth=bit_depth).write_packed(file, map(bytes, rows))
    return file.getvalue()


def _build_chunks(metadata: ImageMetadata, scale_factor: float) -> list[Chunk]:
    """Return the ancillary chunks of the output."""
    native = metadata.native if isinstance(metadata.native, PngChunks) else PngChunks(())
    chunks = [(kind, _scale_chunk(kind, body, scale_factor, metadata.is_transposed)) for kind, body in native.chunks]
    kinds = {kind for kind, _ in chunks}
    if metadata.cicp and b"cICP" not in kinds:
        chunks.append((b"cICP", bytes([*metadata.cicp, 0, 1])))
    if metadata.icc_profile and b"iCCP" not in kinds:
        chunks.append(_build_text(b"iCCP", b"ICC profile\0\0", metadata.icc_profile))
    if metadata.dpi and b"pHYs" not in kinds:
        chunks.append((b"pHYs", _pack_pair([density / METERS_PER_INCH for density in metadata.dpi]) + b"\1"))
    if metadata.exif:
        block = metadata.exif.encode_block()
        chunks.append((b"eXIf", block))
        if keyword := native.exif_keyword:
            chunks.append(_build_text(b"zTXt", keyword + b"\0\0", _encode_raw_profile(keyword, EXIF_HEADER + block)))
    if metadata.xmp:
        chunks.append((b"iTXt", _XMP_KEYWORD + bytes(5) + metadata.xmp))
    return chunks


def _scale_chunk(kind: bytes, body: bytes, scale_factor: float, is_transposed: bool) -> bytes:
    """Return the body of a chunk, adjusted to the output's pixel grid if it describes that."""
    if scale_factor == 1 and not is_transposed:
        return body
    step = -1 if is_transposed else 1
    if kind == b"sCAL":
        return body[:1] + b"\0".join(b"%.12g" % (float(text) / scale_factor) for text in body[1:].split(b"\0")[::step])
    if kind in (b"pHYs", b"oFFs"):
        is_scaled = body[8] == (kind == b"pHYs")  # pixels per meter, or an offset in pixels
        numbers = struct.unpack_from(">ii", body)[::step]
        return _pack_pair([number * (scale_factor if is_scaled else 1) for number in numbers]) + body[8:]
    return body


def _pack_pair(numbers: list[float]) -> bytes:
    return struct.pack(">ii", *(int(np.clip(round(number), 1 - 2**31, 2**31 - 1)) for number in numbers))
