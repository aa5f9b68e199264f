"""The tags before and after the frames of an MP3 or FLAC file: ID3v2, APEv2, Lyrics3 and ID3v1."""

import struct
from typing import IO

from circlet.io.audio.metadata import Tags
from circlet.io.audio.splice import replace_prefix

_FRAME_BY_TAG = {"title": b"TIT2", "artist": b"TPE1", "album": b"TALB", "date": b"TDRC", "genre": b"TCON"}
_FRAME_BY_TAG |= {"tracknumber": b"TRCK", "copyright": b"TCOP", "comment": b"COMM", "composer": b"TCOM"}
_FRAME_BY_TAG |= {"albumartist": b"TPE2", "discnumber": b"TPOS"}
_UTF8 = b"\3"
_ID3V1_SIZE = 128
_APE_FOOTER_SIZE = 32


def read_leading_tag(file: IO[bytes]) -> bytes:
    """Return the ID3v2 tags at the start of `file`, and position the file after them."""
    file.seek(0)
    tags = b""
    while len(header := file.read(10)) == 10 and header.startswith(b"ID3"):
        size = sum(byte << 7 * index for index, byte in enumerate(header[:5:-1]))
        footer_size = 10 if header[5] & 0x10 else 0
        tags += header + file.read(size + footer_size)
    file.seek(len(tags))
    return tags


def read_trailing_tags(file: IO[bytes]) -> dict[str, bytes]:
    """Return the tags at the end of `file` by the name of their format, in file order."""
    end = file.seek(0, 2)
    tags: dict[str, bytes] = {}
    while True:
        file.seek(max(0, end - _ID3V1_SIZE))
        name, size = _identify_trailer(file.read(min(end, _ID3V1_SIZE)))
        if not 0 < size <= end or name in tags:
            return tags
        end = file.seek(end - size)
        tags = {name: file.read(size)} | tags


def copy_tags(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy the leading and trailing tags, byte for byte, to a `target` that has none."""
    replace_prefix(target, 0, read_leading_tag(source))
    trailer = b"".join(read_trailing_tags(source).values())
    target.seek(0, 2)
    target.write(trailer)


def write_tags(file: IO[bytes], tags: Tags) -> None:
    """Prepend `tags` as ID3v2.4. libsndfile would corrupt all text but ASCII."""
    frames = b""
    for name in dict(tags):
        frame_name = _FRAME_BY_TAG.get(name, b"TXXX")
        description = {b"COMM": b"XXX\0", b"TXXX": name.encode() + b"\0"}.get(frame_name, b"")
        body = _UTF8 + description + "; ".join(text for key, text in tags if key == name).encode()
        frames += frame_name + _encode_syncsafe(len(body)) + bytes(2) + body
    if frames:
        replace_prefix(file, 0, b"ID3\4\0\0" + _encode_syncsafe(len(frames)) + frames)


def has_length_frame(file: IO[bytes]) -> bool:
    """Return whether an MP3 file starts with a Xing or Info frame, which gives its exact length."""
    read_leading_tag(file)
    first_frame = file.read(64)
    return b"Xing" in first_frame or b"Info" in first_frame


def _identify_trailer(tail: bytes) -> tuple[str, int]:
    """Return the format and size of the tag that ends with `tail`; the size is 0 if there is none."""
    if tail[-_APE_FOOTER_SIZE:].startswith(b"APETAGEX"):
        size, _, flags = struct.unpack("<III", tail[-20:-8])
        return "APEv2", size + (_APE_FOOTER_SIZE if flags >> 31 else 0)
    if tail.endswith(b"LYRICS200") and tail[-15:-9].isdigit():
        return "Lyrics3", int(tail[-15:-9]) + 15
    return "ID3v1", _ID3V1_SIZE if tail.startswith(b"TAG") else 0


def _encode_syncsafe(size: int) -> bytes:
    return bytes(size >> shift & 127 for shift in (21, 14, 7, 0))
