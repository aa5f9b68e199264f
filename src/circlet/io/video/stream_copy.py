"""Copy the streams that are not restored, without decoding them."""

import io
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from circlet.io.signal_file import (
    FileFormatError,
)
from circlet.io.video.demux import is_image, iter_packets
from circlet.io.video.formats import OutputFormat
from circlet.io.video.tags import is_stale_tag


def is_regenerated(stream: Stream, source: InputContainer) -> bool:
    """Return whether `stream` is the timecode or the chapter track of MP4, which the muxer writes from metadata."""
    if stream.type != "data":
        return False
    return "timecode" in stream.metadata or (stream.name == "bin_data" and bool(source.chapters()))


def should_copy(stream: Stream, output_format: OutputFormat, suffix: str, keeps_thumbnails: bool) -> bool:
    """Return whether the container can store `stream`. Raise FileFormatError rather than lose its audio or video."""
    if is_image(stream):
        return keeps_thumbnails and _can_mux(stream, output_format)
    if stream.type not in ("audio", "video"):
        return _can_mux(stream, output_format)
    if (output_format.video_encoder if stream.type == "video" else output_format.audio_encoder) is None:
        return False
    if _can_mux(stream, output_format):
        return True
    if stream.codec_context is None:  # such as the spatial audio that a phone records besides stereo
        return False
    raise FileFormatError(
        f"{suffix} cannot store its {stream.codec_context.codec.canonical_name} {stream.type} stream, which is to be "
        "copied; write .mkv, or keep the input's extension"
    )


def _can_mux(stream: Stream, output_format: OutputFormat) -> bool:
    """Return whether the muxer accepts a header with a copy of `stream`."""
    try:
        with av.open(io.BytesIO(), "w", output_format.muxer) as trial:
            if output_format.audio_encoder and (is_image(stream) or stream.type not in ("audio", "video")):
                trial.add_stream(output_format.audio_encoder, 48000)
            add_stream_copy(trial, stream)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def add_stream_copy(container: OutputContainer, template: Stream) -> Stream:
    """Add a stream that takes the packets of `template`."""
    stream = container.add_stream_from_template(template, opaque=True)
    copy_stream_properties(template, stream, is_encoded=False)
    return stream


def copy_stream_properties(template: Stream, stream: Stream, is_encoded: bool) -> None:
    """Give `stream` the disposition and the tags of `template`, and its time base unless it is encoded again."""
    stream.disposition = template.disposition
    stream.metadata.update(
        {name: text for name, text in template.metadata.items() if not (is_encoded and is_stale_tag(name))}
    )
    if not is_encoded and template.time_base:
        stream.time_base = template.time_base


def iter_copied_packets(path: Path, source: InputContainer, copies: dict[int, Stream]) -> Iterator[av.Packet]:
    """Yield the packets of the streams whose indices are in `copies`, assigned to their copies."""
    templates = [source.streams[index] for index in copies]
    for packet in iter_packets(path, source, templates) if templates else ():
        if packet.size:
            packet.stream = copies[packet.stream_index]
            yield packet
