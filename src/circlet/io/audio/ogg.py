"""The pages, links and header packets of Ogg Vorbis and Opus files (RFC 3533 and RFC 7845)."""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from circlet.io.audio import speakers
from circlet.io.audio.comments import encode_comments, parse_comments
from circlet.io.audio.metadata import AudioHeader, Tags
from circlet.io.audio.splice import replace_prefix
from circlet.io.signal_file import report_note

_PAGE_HEADER = struct.Struct("<5sBqIIIB")
_CAPTURE_PATTERN = b"OggS\0"
_CONTINUED = 1
_FIRST_PAGE = 2
_LAST_PAGE = 4
_SEGMENT_SIZE = 255
_MAX_BODY_SIZE = 255 * _SEGMENT_SIZE
_VORBIS_COMMENTS = b"\3vorbis"
_OPUS_COMMENTS = b"OpusTags"
_OPUS_MAPPING_OFFSET = 18
_OPUS_GRANULE_RATE = 48000
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    flags: int
    granule_position: int
    serial_number: int
    segment_sizes: bytes
    body: bytes

    def encode(self, sequence_number: int) -> bytes:
        fields = (self.flags, self.granule_position, self.serial_number, sequence_number, 0, len(self.segment_sizes))
        data = _PAGE_HEADER.pack(_CAPTURE_PATTERN, *fields) + self.segment_sizes + self.body
        # Ogg's CRC is zlib's with the bit order reversed, and without the initial and final inversion.
        checksum = zlib.crc32(data.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        return data[:22] + checksum.to_bytes(4).translate(_REVERSED_BITS) + data[26:]


def list_links(file: IO[bytes]) -> list[tuple[int, int]] | None:
    """Return the byte range of each link of a chained file, or None if a link is incomplete."""
    file.seek(0)
    links = []
    start = 0
    open_streams: set[int] = set()
    was_first_page = False
    for page in _iter_pages(file):
        is_first_page = bool(page.flags & _FIRST_PAGE)
        if is_first_page and was_first_page:
            report_note("only the first of its multiplexed streams is kept")
        elif (is_first_page and open_streams) or (not is_first_page and page.serial_number not in open_streams):
            return None
        was_first_page = is_first_page
        open_streams.add(page.serial_number)
        if page.flags & _LAST_PAGE:
            open_streams.remove(page.serial_number)
        if not open_streams:
            links.append((start, file.tell()))
            start = file.tell()
    file.seek(start)
    return None if open_streams or b"OggS" in file.read(_MAX_BODY_SIZE) else links


def read_header(file: IO[bytes], channel_count: int) -> AudioHeader:
    """Return the tags and the channel layout of the first link."""
    first_page, packets = _read_header_packets(file)
    is_opus = packets[0].startswith(_OPUS_COMMENTS)
    header = AudioHeader(parse_comments(packets[0].removeprefix(_VORBIS_COMMENTS).removeprefix(_OPUS_COMMENTS)))
    if not is_opus or first_page.body[_OPUS_MAPPING_OFFSET] <= 1:
        header.speakers = speakers.VORBIS_LAYOUTS.get(channel_count)
    return header


def measure_header_size(file: IO[bytes]) -> int:
    """Return the number of bytes before the first audio page."""
    _read_header_packets(file)
    return file.tell()


def read_nominal_bitrate(file: IO[bytes]) -> int:
    """Return the bits per second that a Vorbis header declares, or 0."""
    file.seek(0)
    body = next(_iter_pages(file)).body
    return max(0, int.from_bytes(body[20:24], "little", signed=True)) if body.startswith(b"\1vorbis") else 0


def copy_metadata(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy the comment packet, byte for byte, to a `target` of the same codec."""
    _replace_comments(target, _read_header_packets(source)[1][0])


def write_tags(file: IO[bytes], tags: Tags) -> None:
    """Replace the comments of `file` by `tags`."""
    is_opus = _read_header_packets(file)[1][0].startswith(_OPUS_COMMENTS)
    comments = encode_comments(tags)
    _replace_comments(file, _OPUS_COMMENTS + comments if is_opus else _VORBIS_COMMENTS + comments + b"\1")


def trim_opus(file: IO[bytes], duration: float) -> None:
    """End an Opus stream after `duration` seconds, through the granule position of its last page."""
    first_page, _ = _read_header_packets(file)
    pre_skip = int.from_bytes(first_page.body[10:12], "little")
    end_position = pre_skip + round(duration * _OPUS_GRANULE_RATE)
    file.seek(0)
    for number, page in enumerate(_iter_pages(file)):
        if page.granule_position >= end_position:
            data = page._replace(flags=page.flags | _LAST_PAGE, granule_position=end_position).encode(number)
            file.seek(-len(data), 1)
            file.write(data)
            file.truncate()
            return


def _iter_pages(file: IO[bytes]) -> Iterator[_Page]:
    """Yield the pages from the current position up to the first that is incomplete or invalid."""
    while len(header := file.read(_PAGE_HEADER.size)) == _PAGE_HEADER.size and header.startswith(_CAPTURE_PATTERN):
        _, flags, granule_position, serial_number, _, _, segment_count = _PAGE_HEADER.unpack(header)
        segment_sizes = file.read(segment_count)
        body = file.read(sum(segment_sizes))
        if len(segment_sizes) < segment_count or len(body) < sum(segment_sizes):
            return
        yield _Page(flags, granule_position, serial_number, segment_sizes, body)


def _read_header_packets(file: IO[bytes]) -> tuple[_Page, list[bytes]]:
    """Return the first page and the other header packets, comments first. Position the file at the first audio page."""
    file.seek(0)
    pages = _iter_pages(file)
    first_page = next(pages)
    packet_count = 2 if first_page.body.startswith(b"\1vorbis") else 1
    packets = [bytearray()]
    while len(packets) <= packet_count:
        page = next(page for page in pages if page.serial_number == first_page.serial_number)
        for size, stop in zip(page.segment_sizes, itertools.accumulate(page.segment_sizes), strict=True):
            packets[-1] += page.body[stop - size : stop]
            if size < _SEGMENT_SIZE:
                packets.append(bytearray())
    return first_page, list(map(bytes, packets[:-1]))


def _replace_comments(file: IO[bytes], comments: bytes) -> None:
    first_page, packets = _read_header_packets(file)
    pages = [first_page]
    for packet in (comments, *packets[1:]):
        for start in range(0, len(packet) + 1, _MAX_BODY_SIZE):
            body = packet[start : start + _MAX_BODY_SIZE]
            full_count, remainder = divmod(len(body), _SEGMENT_SIZE)
            sizes = bytes([_SEGMENT_SIZE] * full_count + [remainder])[:255]
            granule_position = -1 if sizes[-1] == _SEGMENT_SIZE else 0
            pages.append(_Page(_CONTINUED if start else 0, granule_position, first_page.serial_number, sizes, body))
    replace_prefix(file, file.tell(), b"".join(page.encode(number) for number, page in enumerate(pages)))
    position = file.tell()
    for number, page in enumerate(_iter_pages(file), len(pages)):  # the audio pages are renumbered in place
        file.seek(position)
        position += file.write(page.encode(number))
