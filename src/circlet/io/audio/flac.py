"""The metadata blocks of FLAC files (RFC 9639, section 8)."""

import base64
from typing import IO

from circlet.io.audio import id3, speakers
from circlet.io.audio.comments import PICTURE_TAG, encode_comments, parse_comments
from circlet.io.audio.metadata import AudioHeader
from circlet.io.audio.splice import replace_prefix

_COMMENT_BLOCK = 4
_PICTURE_BLOCK = 6
_OTHER_BLOCKS = {2: "application data", 5: "cue sheet"}
_METADATA_BLOCKS = {_COMMENT_BLOCK, _PICTURE_BLOCK, *_OTHER_BLOCKS}
_LAST_BLOCK_FLAG = 128
_MASK_TAG = "waveformatextensible_channel_mask"

Block = tuple[int, bytes]


def read_header(file: IO[bytes], channel_count: int) -> AudioHeader:
    """Return the tags, the cover art and the channel layout."""
    header = AudioHeader(speakers=speakers.DEFAULT_LAYOUTS.get(channel_count))
    for block_type, body in _read_blocks(file):
        if block_type == _COMMENT_BLOCK:
            header.tags += parse_comments(body)
        elif block_type == _PICTURE_BLOCK:
            header.tags.append((PICTURE_TAG, base64.b64encode(body).decode()))
        elif block_type in _OTHER_BLOCKS:
            header.other_fields.append(_OTHER_BLOCKS[block_type])
    if mask := dict(header.tags).get(_MASK_TAG):
        header.speakers = speakers.decode_mask(int(mask, 16))
        header.tags = [tag for tag in header.tags if tag[0] != _MASK_TAG]
    return header


def copy_metadata(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy all metadata, byte for byte, to `target`."""
    _replace_blocks(target, [block for block in _read_blocks(source) if block[0] in _METADATA_BLOCKS])
    id3.copy_tags(source, target)


def write_header(file: IO[bytes], header: AudioHeader) -> None:
    """Store the tags and the layout of `header`, for channels in mask order."""
    tags = [tag for tag in header.tags if tag[0] != PICTURE_TAG]
    if header.speakers and len(header.speakers) > 2:
        tags.append((_MASK_TAG, f"0x{speakers.encode_mask(header.speakers):X}"))
    pictures = [(_PICTURE_BLOCK, base64.b64decode(text)) for name, text in header.tags if name == PICTURE_TAG]
    _replace_blocks(file, [(_COMMENT_BLOCK, encode_comments(tags)), *pictures])


def _read_blocks(file: IO[bytes]) -> list[Block]:
    """Return the metadata blocks, and position the file at the first frame."""
    id3.read_leading_tag(file)
    file.seek(4, 1)
    blocks = []
    while header := file.read(4):
        blocks.append((header[0] & ~_LAST_BLOCK_FLAG, file.read(int.from_bytes(header[1:]))))
        if header[0] & _LAST_BLOCK_FLAG:
            break
    return blocks


def _replace_blocks(file: IO[bytes], new_blocks: list[Block]) -> None:
    blocks = [block for block in _read_blocks(file) if block[0] not in _METADATA_BLOCKS] + new_blocks
    prefix = b"fLaC"
    for number, (block_type, body) in enumerate(blocks, 1):
        prefix += bytes([block_type | _LAST_BLOCK_FLAG * (number == len(blocks))]) + len(body).to_bytes(3) + body
    replace_prefix(file, file.tell(), prefix)
