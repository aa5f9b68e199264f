"""Open a container, find its streams, and decode them."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream

from circlet.io.audio.source import make_truncation_error
from circlet.io.signal_file import FileFormatError

# Playlists and concatenation scripts are excluded: under any file name, they would open other files or URLs.
_INPUT_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,nut,yuv4mpegpipe,mpegts,aac,mp3,asf,amr,ac3,eac3,ape,wv",
    "protocol_whitelist": "file",
}
_EBML_MAGIC = b"\x1a\x45\xdf\xa3"


def open_input(path: Path) -> InputContainer:
    """Open the container at `path`, or raise FileFormatError if it is invalid or truncated."""
    with path.open("rb") as file:
        if _read_declared_size(file) > file.seek(0, 2):
            raise make_truncation_error(path)
    try:
        return av.open(str(path.absolute()), "r", container_options=_INPUT_OPTIONS)
    except av.FFmpegError as error:
        raise FileFormatError(
            f"file is truncated or is not a valid {path.suffix} file ({error.strerror}); copy or export it again"
        ) from error


def list_audio_streams(container: InputContainer) -> list[av.AudioStream]:
    """Return the audio streams that can be decoded, with the default one first."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams, without cover art."""
    return [stream for stream in container.streams.video if not is_image(stream)]


def is_image(stream: Stream) -> bool:
    """Return whether `stream` is an attached image, such as cover art."""
    return bool(stream.disposition & Disposition.attached_pic)


def describe_stream(stream: Stream) -> str:
    """Return the name of `stream` for messages."""
    return "cover art" if is_image(stream) else f"{stream.type} stream {stream.index}"


def iter_packets(path: Path, container: InputContainer, streams: list[Stream]) -> Iterator[av.Packet]:
    """Yield the packets of `streams`, and skip the data of all others. Each stream ends with an empty packet."""
    for stream in container.streams:
        stream.discard = Discard.default if stream in streams else Discard.all
    try:
        for packet in container.demux(*streams):
            if packet.is_corrupt:
                raise make_truncation_error(path)
            yield packet
    except av.FFmpegError as error:
        raise make_truncation_error(path) from error


def iter_frames(path: Path, container: InputContainer, stream: Stream) -> Iterator[Any]:
    """Yield the decoded audio or video frames of `stream`."""
    try:
        for packet in iter_packets(path, container, [stream]):
            yield from packet.decode()
    except av.FFmpegError as error:
        raise make_truncation_error(path) from error


def to_fraction(rational: Any) -> Fraction:
    """Convert PyAV's rational type."""
    return Fraction(rational.numerator, rational.denominator)


def _read_declared_size(file: IO[bytes]) -> int:
    """Return the file size that the top-level structure declares, or 0. FFmpeg stops early without an error."""
    header = file.read(12)
    if header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:8], "little")
        return size + 8 if size < 0xFFFFFFFF else 0
    if header.startswith(_EBML_MAGIC):
        file.seek(len(_EBML_MAGIC))
        file.seek(_read_ebml_size(file) + 4, 1)  # to the size of the Segment element
        return _read_ebml_size(file) + file.tell()
    position = file.seek(0)
    while header[4:8] == b"ftyp" and len(box := file.read(16)) >= 8:
        size, name = struct.unpack(">I4s", box[:8])
        size = int.from_bytes(box[8:]) if size == 1 else size
        if size < 8 or not name.isalnum():
            break
        if name in (b"mdat", b"moov", b"moof") and position + size > file.seek(0, 2):
            return position + size
        position = file.seek(position + size)
    return 0


def _read_ebml_size(file: IO[bytes]) -> int:
    """Read a variable-length integer; return 0 for the unknown size of a live stream."""
    first_byte = file.read(1)
    length = 9 - int.from_bytes(first_byte).bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(first_byte + file.read(length - 1)) & mask
    return 0 if size == mask else size
