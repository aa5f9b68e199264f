"""Vorbis comments, the tags of Ogg Vorbis, Opus and FLAC."""

from circlet.io.audio.metadata import Tags

PICTURE_TAG = "metadata_block_picture"


def parse_comments(data: bytes) -> Tags:
    """Return the tags in a comment block."""
    position = int.from_bytes(data[:4], "little") + 8
    count = int.from_bytes(data[position - 4 : position], "little")
    tags: Tags = []
    while len(tags) < count and position < len(data):
        size = int.from_bytes(data[position : position + 4], "little")
        name, _, text = data[position + 4 : position + 4 + size].decode(errors="replace").partition("=")
        tags.append((name.lower(), text))
        position += 4 + size
    return tags


def encode_comments(tags: Tags) -> bytes:
    """Return a comment block with `tags`."""
    fields = [b"circlet", *(f"{name.upper().replace('=', '_')}={text}".encode() for name, text in tags)]
    vendor, *comments = (len(field).to_bytes(4, "little") + field for field in fields)
    return vendor + len(comments).to_bytes(4, "little") + b"".join(comments)
