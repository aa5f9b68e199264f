"""The chunks of WAV, RF64, Wave64, AIFF and CAF files, and the header of AU files."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Literal

from circlet.io.audio import speakers
from circlet.io.audio.metadata import AudioHeader, Speakers
from circlet.io.audio.splice import replace_prefix

_SAMPLE_CHUNKS = {b"data", b"SSND"}
# These describe the old samples or their encoding, or are padding.
_DERIVED_CHUNKS = {b"fmt ", b"fact", b"ds64", b"COMM", b"FVER", b"desc", b"kuki", b"pakt", b"MD5 ", *_SAMPLE_CHUNKS}
_DERIVED_CHUNKS |= {b"PEAK", b"peak", b"levl", b"ovwf", b"ovvw", b"JUNK", b"junk", b"PAD ", b"FLLR", b"free"}
_LAYOUT_CHUNKS = {b"CHAN", b"chan"}
_TAG_BY_CHUNK = {b"NAME": "title", b"AUTH": "artist", b"ANNO": "comment", b"(c) ": "copyright"}
_TAG_BY_CHUNK |= {b"INAM": "title", b"IART": "artist", b"ICMT": "comment", b"ICOP": "copyright", b"IPRD": "album"}
_TAG_BY_CHUNK |= {b"ICRD": "date", b"IGNR": "genre", b"ITRK": "tracknumber", b"IPRT": "tracknumber", b"ISFT": "encoder"}
_EXTENSIBLE_SIZE = 40
_MASK_OFFSET = 20
_AMBISONIC_GUID_TAIL = bytes.fromhex("2107d3118644c8c1ca000000")
_AU_HEADER_SIZE = 24


@dataclass(frozen=True)
class _ChunkSyntax:
    """The offset of the first chunk, the sizes of a chunk's two header fields, and its alignment."""

    first_offset: int
    name_size: int
    length_size: int
    alignment: int
    byte_order: Literal["little", "big"]
    length_includes_header: bool = False


_SYNTAX_BY_MAGIC = {
    b"RIFF": _ChunkSyntax(12, 4, 4, 2, "little"),
    b"RF64": _ChunkSyntax(12, 4, 4, 2, "little"),
    b"RIFX": _ChunkSyntax(12, 4, 4, 2, "big"),
    b"FORM": _ChunkSyntax(12, 4, 4, 2, "big"),
    b"riff": _ChunkSyntax(40, 16, 8, 8, "little", length_includes_header=True),
    b"caff": _ChunkSyntax(8, 4, 8, 1, "big"),
}


@dataclass(frozen=True)
class Chunk:
    """A chunk: its first four name bytes, the offsets of its header and body, and the declared size of its body."""

    name: bytes
    header_offset: int
    offset: int
    size: int

    def read(self, file: IO[bytes]) -> bytes:
        """Return the body."""
        file.seek(self.offset)
        return file.read(self.size)


def locate_samples(file: IO[bytes]) -> tuple[int, int | None] | None:
    """Return the offset and declared size of the samples, or None for another format.

    The size is None if it is a placeholder, which a program that writes to a pipe or crashes leaves in the header.
    """
    file_size = file.seek(0, 2)
    magic = _read_magic(file)
    if magic == b".snd":
        offset, size = struct.unpack(">II", file.read(8))
        return offset, None if size == 0xFFFFFFFF else size
    chunks = list(_iter_chunks(file)) if magic in _SYNTAX_BY_MAGIC else []
    data = next((chunk for chunk in chunks if chunk.name in _SAMPLE_CHUNKS), None)
    if data is None:
        return None
    if magic in (b"riff", b"caff", b"RF64"):
        return data.offset, None if data.size >= 2**62 or (data.size == 0 and data is chunks[-1]) else data.size
    # ffmpeg writes 0xFFFFFFFF or 0; sox and arecord write values near 2**31, and sox 0x7F000000 for AIFF.
    is_placeholder = any(abs(data.size - value) <= 0x10000 for value in (0x7F000000, 2**31, 2**32))
    is_placeholder &= data is chunks[-1]
    has_wrapped = file_size - data.offset - data.size >= 2**32
    return data.offset, None if is_placeholder or has_wrapped or (data.size == 0 and data is chunks[-1]) else data.size


def count_unparsed_bytes(file: IO[bytes]) -> int:
    """Return the number of bytes after the last complete chunk."""
    file_size = file.seek(0, 2)
    if _read_magic(file) not in _SYNTAX_BY_MAGIC:
        return 0
    return file_size - max(chunk.offset + chunk.size for chunk in _list_complete_chunks(file))


def read_header(file: IO[bytes]) -> AudioHeader:
    """Return the tags and the channel layout."""
    header = AudioHeader()
    if _read_magic(file) == b".snd":
        text = _decode_text(_read_au_annotation(file))
        return AudioHeader([("comment", text)] if text else [])
    for chunk in _list_complete_chunks(file) if _read_magic(file) in _SYNTAX_BY_MAGIC else []:
        name = chunk.name.decode().strip()
        if chunk.name == b"fmt " and chunk.size >= _EXTENSIBLE_SIZE and chunk.read(file)[:2] == b"\xfe\xff":
            body = chunk.read(file)
            header.speakers = speakers.decode_mask(int.from_bytes(body[_MASK_OFFSET : _MASK_OFFSET + 4], "little"))
            if _AMBISONIC_GUID_TAIL in body:
                header.other_fields.append("the ambisonic B-format marker")
        elif chunk.name in _LAYOUT_CHUNKS:
            body = chunk.read(file)
            header.speakers = speakers.decode_core_audio_layout(body)
            if header.speakers is None and int.from_bytes(body[2:4]) > 2:
                header.other_fields.append("the channel layout")
        elif chunk.name in _TAG_BY_CHUNK:
            header.tags.append((_TAG_BY_CHUNK[chunk.name], _decode_text(chunk.read(file))))
        elif chunk.name == b"LIST" and (body := chunk.read(file)).startswith(b"INFO"):
            header.tags += _parse_info_list(body)
        elif chunk.name == b"info":
            texts = list(map(_decode_text, chunk.read(file)[4:].split(b"\0")))
            header.tags += zip(texts[::2], texts[1::2], strict=False)
        elif chunk.name not in _DERIVED_CHUNKS:
            header.other_fields.append(f"the {name} chunk")
    return header


def has_default_byte_order(file: IO[bytes]) -> bool:
    """Return whether `file` has the byte order in which libsndfile writes its format, as `copy_metadata` requires."""
    return _read_magic(file) in {*_SYNTAX_BY_MAGIC, b".snd"} - {b"RIFX"}


def copy_metadata(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy all metadata, byte for byte, to a `target` of the same format that has none."""
    if _read_magic(source) == b".snd":
        write_au_annotation(target, _read_au_annotation(source))
        return
    for chunk in _list_complete_chunks(source):
        if chunk.name == b"fmt " and chunk.size >= _EXTENSIBLE_SIZE:
            body = chunk.read(source)
            # The first two bytes of the GUID are the sample type, which may have changed.
            _patch_extensible_format(target, _MASK_OFFSET, body[_MASK_OFFSET : _MASK_OFFSET + 4])
            _patch_extensible_format(target, _MASK_OFFSET + 6, body[_MASK_OFFSET + 6 : _EXTENSIBLE_SIZE])
        elif chunk.name not in _DERIVED_CHUNKS:
            source.seek(chunk.header_offset)
            _append_chunk(target, source.read(chunk.offset + chunk.size - chunk.header_offset))


def write_speakers(file: IO[bytes], layout: Speakers | None) -> None:
    """Store `layout`, for channels in mask order, where the format has a field for it."""
    magic = _read_magic(file)
    if magic in (b"FORM", b"caff") and layout:
        body = speakers.encode_core_audio_layout(layout)
        name = b"CHAN" if magic == b"FORM" else b"chan"
        _append_chunk(file, name + len(body).to_bytes(_SYNTAX_BY_MAGIC[magic].length_size) + body)
    elif magic in (b"RIFF", b"RF64"):
        _patch_extensible_format(file, _MASK_OFFSET, speakers.encode_mask(layout).to_bytes(4, "little"))


def write_au_annotation(file: IO[bytes], annotation: bytes) -> None:
    """Insert `annotation` after the header of an AU file that has none."""
    if annotation:
        annotation += bytes(-len(annotation) % 8)
        file.seek(0)
        header = file.read(_AU_HEADER_SIZE)
        offset = (_AU_HEADER_SIZE + len(annotation)).to_bytes(4)
        replace_prefix(file, _AU_HEADER_SIZE, header[:4] + offset + header[8:] + annotation)


def _read_magic(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(4)


def _read_au_annotation(file: IO[bytes]) -> bytes:
    file.seek(4)
    offset = int.from_bytes(file.read(4))
    file.seek(_AU_HEADER_SIZE)
    return file.read(max(0, offset - _AU_HEADER_SIZE))


def _iter_chunks(file: IO[bytes]) -> Iterator[Chunk]:
    """Yield the chunks whose headers are valid. The last one may extend beyond the end of the file."""
    syntax = _SYNTAX_BY_MAGIC[_read_magic(file)]
    header_size = syntax.name_size + syntax.length_size
    file_size = file.seek(0, 2)
    position = syntax.first_offset
    long_data_size = None
    while position + header_size <= file_size:
        file.seek(position)
        name = file.read(syntax.name_size)[:4]
        size = int.from_bytes(file.read(syntax.length_size), syntax.byte_order)
        size -= header_size * syntax.length_includes_header
        if not name.isascii() or not name.decode().isprintable() or size < 0:
            return
        if name == b"ds64":
            long_data_size = int.from_bytes(file.read(16)[8:], "little")
        elif name == b"data" and long_data_size is not None:
            size = long_data_size
        yield Chunk(name, position, position + header_size, size)
        position += header_size + size + -size % syntax.alignment


def _list_complete_chunks(file: IO[bytes]) -> list[Chunk]:
    file_size = file.seek(0, 2)
    return [chunk for chunk in _iter_chunks(file) if chunk.offset + chunk.size <= file_size]


def _append_chunk(file: IO[bytes], chunk: bytes) -> None:
    """Append a chunk with its header, and update the size of the file in the file's header."""
    magic = _read_magic(file)
    syntax = _SYNTAX_BY_MAGIC[magic]
    last = _list_complete_chunks(file)[-1]
    end = file.truncate(last.offset + last.size + -last.size % syntax.alignment)
    file.seek(end)
    end += file.write(chunk + bytes(-len(chunk) % syntax.alignment))
    if magic == b"RF64":
        file.seek(20)
        file.write((end - 8).to_bytes(8, "little"))
    elif magic != b"caff":
        file.seek(syntax.name_size)
        file.write((end if syntax.length_includes_header else end - 8).to_bytes(syntax.length_size, syntax.byte_order))


def _patch_extensible_format(file: IO[bytes], offset: int, data: bytes) -> None:
    chunk = next(chunk for chunk in _iter_chunks(file) if chunk.name == b"fmt ")
    if chunk.size >= _EXTENSIBLE_SIZE and chunk.read(file)[:2] == b"\xfe\xff":
        file.seek(chunk.offset + offset)
        file.write(data)


def _parse_info_list(body: bytes) -> Iterator[tuple[str, str]]:
    position = 4
    while position + 8 <= len(body):
        name, size = struct.unpack_from("<4sI", body, position)
        yield _TAG_BY_CHUNK.get(name, _decode_text(name).lower()), _decode_text(body[position + 8 :][:size])
        position += 8 + size + size % 2


def _decode_text(data: bytes) -> str:
    """Decode a text field. These formats declare no encoding: Windows programs write Latin-1, and others UTF-8."""
    try:
        return data.strip(b"\0").decode()
    except UnicodeDecodeError:
        return data.strip(b"\0").decode("cp1252", "replace")
