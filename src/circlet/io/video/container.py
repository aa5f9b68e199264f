"""Read the audio of a container, and write a container in which the audio, the frames or both are replaced."""

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from circlet.io.audio.comments import PICTURE_TAG
from circlet.io.audio.metadata import AudioMetadata
from circlet.io.output import open_output_path
from circlet.io.signal_file import (
    FileFormatError,
    ReadOptions,
    SignalFile,
    WriteOptions,
    report_dropped,
    report_note,
)
from circlet.io.video.audio import AudioEncoder, ContainerAudioMetadata, read_audio
from circlet.io.video.demux import describe_stream, is_image, list_video_streams, open_input
from circlet.io.video.formats import OutputFormat, get_output_format
from circlet.io.video.stream_copy import (
    add_stream_copy,
    copy_stream_properties,
    is_regenerated,
    iter_copied_packets,
    should_copy,
)
from circlet.io.video.tags import collect_tags, list_lost_metadata, select_muxer_options
from circlet.io.video.video import FrameFilter, add_video_stream, iter_planar_frames, iter_video_packets


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Open the default audio stream as a source of shape (n_samples, n_channels)."""
    return read_audio(path)


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError unless `signal` is audio that the container can encode."""
    if signal.sample_rate is None:
        raise FileFormatError(f"is neither audio nor video, so {suffix} cannot store it; write .tif or .npy")
    AudioEncoder.from_signal(signal, get_output_format(suffix), options)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write the audio `signal`. If it was read from a container, copy the other streams of that."""
    audio = signal.metadata
    input_path = audio.source.path if isinstance(audio, ContainerAudioMetadata) else None
    write_container(path, input_path, signal, None, options)


def write_container(
    path: Path,
    input_path: Path | None,
    audio_signal: SignalFile | None,
    frame_filter: FrameFilter | None,
    options: WriteOptions,
    keeps_thumbnails: bool = True,
) -> None:
    """Write a container atomically and in flat memory, with the timestamps of the input.

    Parameters
    ----------
    path, input_path
        The output, and the container whose other streams, tags and chapters are copied.
    audio_signal
        The audio, which replaces the stream that it was read from; None copies all audio.
    frame_filter
        Maps the frames of the first video stream to new ones; None copies all video.
    options
        The bitrate and the sample type of `audio_signal`.
    keeps_thumbnails
        Whether to copy attached images, which may show the original frames.
    """
    output_format = get_output_format(path.suffix.lower())
    audio = audio_signal.metadata if audio_signal else None
    with open_output_path(path) as temporary_path:
        with ExitStack() as stack:
            source = stack.enter_context(open_input(input_path)) if input_path else None
            tags = collect_tags(source, audio)
            chapters = source.chapters() if source else []
            muxer_options = select_muxer_options(output_format, tags, source)
            output = stack.enter_context(av.open(str(temporary_path), "w", output_format.muxer, None, muxer_options))
            output.metadata.update(tags)
            output.set_chapters(chapters)
            muxer = _Muxer(temporary_path, output, output_format, options, stack)
            if input_path and source:
                muxer.add_streams(input_path, source, audio_signal, frame_filter, keeps_thumbnails)
            elif audio_signal:
                muxer.add_audio(audio_signal)
            muxer.write_packets()
        lost_fields = muxer.lost_fields + list_lost_metadata(temporary_path, tags, bool(chapters))
        if source is None and isinstance(audio, AudioMetadata):
            lost_fields += ["cover art"] if PICTURE_TAG in dict(audio.header.tags) else []
            lost_fields += audio.header.other_fields
    report_dropped(path.suffix, lost_fields)


@dataclass
class _Muxer:
    """The streams of an output, each with a lazy source of packets. `resources` closes their inputs."""

    path: Path
    output: OutputContainer
    output_format: OutputFormat
    options: WriteOptions
    resources: ExitStack
    packet_iterators: list[Iterator[av.Packet]] = field(default_factory=list)
    lost_fields: list[str] = field(default_factory=list)

    def add_streams(
        self,
        input_path: Path,
        source: InputContainer,
        audio_signal: SignalFile | None,
        frame_filter: FrameFilter | None,
        keeps_thumbnails: bool,
    ) -> None:
        """Add the streams of `source` in their order: encode the restored ones, and copy the others."""
        audio_index = getattr(audio_signal and audio_signal.metadata, "stream_index", None)
        copies: dict[int, Stream] = {}
        for template in source.streams:
            if audio_signal and template.index == audio_index:
                copy_stream_properties(template, self.add_audio(audio_signal), is_encoded=True)
            elif frame_filter and template is (video_stream := list_video_streams(source)[0]):
                copy_stream_properties(
                    template, self.add_video(input_path, video_stream, frame_filter), is_encoded=True
                )
            elif is_regenerated(template, source):
                continue
            elif should_copy(template, self.output_format, self.path.suffix, keeps_thumbnails):
                copies[template.index] = add_stream_copy(self.output, template)
                if {"audio": audio_signal, "video": frame_filter}.get(template.type) and not is_image(template):
                    report_note(f"{template.type} stream {template.index} was copied without restoration")
            else:
                self.lost_fields.append(describe_stream(template))
        self.packet_iterators.append(iter_copied_packets(input_path, source, copies))

    def add_audio(self, signal: SignalFile) -> Stream:
        assert isinstance(signal.metadata, AudioMetadata)
        self.resources.callback(signal.metadata.source.close)
        encoder = AudioEncoder.from_signal(signal, self.output_format, self.options)
        stream = encoder.add_stream(self.output)
        self.packet_iterators.append(encoder.iter_packets(stream, signal, self.path.parent))
        return stream

    def add_video(self, input_path: Path, template: av.VideoStream, frame_filter: FrameFilter) -> Stream:
        frames = frame_filter(self.resources.enter_context(closing(iter_planar_frames(input_path, template.index))))
        first_frame = next(frames, None)
        if first_frame is None:
            raise FileFormatError("its video stream has no frames")
        stream = add_video_stream(input_path, template, first_frame, self.output, self.output_format)
        self.packet_iterators.append(iter_video_packets(stream, itertools.chain([first_frame], frames)))
        return stream

    def write_packets(self) -> None:
        """Write all packets in order of time, so that the muxer buffers few."""
        for packet in heapq.merge(*self.packet_iterators, key=_get_decoding_time):
            self.output.mux(packet)


def _get_decoding_time(packet: av.Packet) -> float:
    return -math.inf if packet.dts is None else packet.dts * float(packet.time_base)
