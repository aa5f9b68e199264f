"""The box structure of ISO base media files, which AVIF, JPEG 2000 and JPEG XL share."""

import struct
from collections.abc import Iterable

Box = tuple[bytes, bytes]  # (type, body)


def parse_boxes(data: bytes) -> list[Box]:
    """Return the consecutive boxes in `data`. Raise EOFError if the last one is incomplete."""
    boxes = []
    position = 0
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        header_size = 8
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, position + 8)
            header_size = 16
        elif size == 0:
            size = len(data) - position
        if size < header_size or position + size > len(data):
            raise EOFError(f"box {kind!r} is incomplete")
        boxes.append((kind, data[position + header_size : position + size]))
        position += size
    return boxes


def encode_boxes(boxes: Iterable[Box]) -> bytes:
    """Return the serialized `boxes`."""
    parts = []
    for kind, body in boxes:
        is_large = len(body) + 8 >= 2**32
        parts += [
            struct.pack(">I4sQ", 1, kind, len(body) + 16) if is_large else (len(body) + 8).to_bytes(4) + kind,
            body,
        ]
    return b"".join(parts)


def parse_exif_box(body: bytes) -> bytes:
    """Return the TIFF structure in an Exif item or box, which starts with the offset to it."""
    return body[4 + int.from_bytes(body[:4]) :]
