"""Editing the description and the binary metadata of an ImageJ TIFF."""

import re
import struct

from circlet.io.image import ifd
from circlet.io.image.ifd import Directory, Field, IfdCodec
from circlet.io.units import convert_to_micrometers

BYTE_COUNTS_TAG, METADATA_TAG = 50838, 50839
OVERLAY_BLOCKS = (b"roi ", b"over")  # in pixel coordinates; an overlay can contain an image
LABEL_BLOCKS = (b"labl",)  # one per page
_COUNT_KEYS = {"Z": b"slices", "I": b"slices", "T": b"frames", "C": b"channels"}


def read_voxel_size(description: bytes, resolution: tuple[float, float]) -> dict[str, float]:
    """Return the voxel size in micrometers, for a file with `resolution` pixels per unit along x and y."""
    unit = _get_value(description, b"unit")
    lengths = {
        "X": (1 / resolution[0], unit),
        "Y": (1 / resolution[1], _get_value(description, b"yunit") or unit),
        "Z": (float(_get_value(description, b"spacing") or 1), _get_value(description, b"zunit") or unit),
    }
    return convert_to_micrometers(lengths)


def resize_description(description: bytes, lengths: dict[str, int], page_count: int, scale_factor: float) -> bytes:
    """Return `description` for `page_count` pages, after the axes in `lengths` were upscaled to those lengths."""
    values: dict[bytes, float] = {b"images": page_count}
    for letter, length in lengths.items():
        values[_COUNT_KEYS.get(letter, b"")] = length
        origin_key = letter.lower().encode() + b"origin"
        values[origin_key] = float(_get_value(description, origin_key) or 0) * scale_factor
    if lengths.keys() & {"Z", "I"} and (spacing := _get_value(description, b"spacing")) is not None:
        values[b"spacing"] = float(spacing) / scale_factor
    elif lengths.keys() & {"Z", "I"}:  # an absent spacing is 1
        description = description.rstrip(b"\0\n ") + b"\nspacing=%r\n" % (1 / scale_factor)
    for key, value in values.items():
        description = re.sub(rb"(?m)^%s=.*$" % key, b"%s=%r" % (key, value), description)
    return description


def remove_blocks(directory: Directory, codec: IfdCodec, kinds: tuple[bytes, ...]) -> Directory:
    """Return `directory` without the metadata blocks of `kinds`.

    The metadata is a header with a (kind, count) pair per kind, followed by the blocks; another tag lists all sizes.
    """
    if BYTE_COUNTS_TAG not in directory or METADATA_TAG not in directory:
        return directory
    header_size, *sizes = map(int, codec.unpack_numbers(directory[BYTE_COUNTS_TAG]))
    data = directory[METADATA_TAG].value
    header = data[:4]
    blocks = []
    position = header_size
    for kind, count in struct.iter_unpack(codec.byte_order + "II", data[4:header_size]):
        is_retained = kind.to_bytes(4) not in kinds
        header += struct.pack(codec.byte_order + "II", kind, count) if is_retained else b""
        for size in sizes[:count]:
            blocks += [data[position : position + size]] if is_retained else []
            position += size
        sizes = sizes[count:]
    if len(header) == header_size:
        return directory
    retained = {tag: field for tag, field in directory.items() if tag not in (BYTE_COUNTS_TAG, METADATA_TAG)}
    if blocks:
        retained[BYTE_COUNTS_TAG] = codec.pack_numbers(ifd.LONG, len(header), *map(len, blocks))
        retained[METADATA_TAG] = Field(ifd.BYTE, header + b"".join(blocks))
    return retained


def _get_value(description: bytes, key: bytes) -> str | None:
    """Return the value of `key`. ImageJ writes Latin-1 or escapes, and other programs UTF-8."""
    match = re.search(rb"(?m)^%s=([^\r\n\0]*)" % key, description)
    return match and match[1].replace(b"\xc2\xb5", b"\xb5").decode("latin-1").strip()
