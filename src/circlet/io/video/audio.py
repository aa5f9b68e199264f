"""Decode and encode the audio stream of a container."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from circlet.io.audio.encoding import SUBTYPE_BY_DTYPE
from circlet.io.audio.metadata import BIT_DEPTHS, FLOAT_SUBTYPES, AudioHeader, AudioMetadata, Speakers
from circlet.io.audio.source import BLOCK_SIZE, AudioSource, iter_blocks, limit_peak, quantize_blocks
from circlet.io.audio.speakers import DEFAULT_LAYOUTS, SPEAKER_NAMES, compute_channel_order, parse_speakers
from circlet.io.signal_file import FileFormatError, SignalFile, WriteOptions, report_note
from circlet.io.video.demux import (
    describe_stream,
    iter_frames,
    iter_packets,
    list_audio_streams,
    open_input,
    to_fraction,
)
from circlet.io.video.formats import OutputFormat
from circlet.io.video.tags import read_tags
from circlet.utils.types import Array, DType

_MAX_TIMESTAMP_ERROR = 0.04  # seconds; a larger jump is a gap or an overlap, not rounding
_MAX_GAP = 3600  # seconds
_MIN_CHANNEL_BITRATE = 96_000
_ENCODER_BY_CODEC = {"aac": "aac", "opus": "libopus", "mp3": "libmp3lame", "ac3": "ac3", "eac3": "eac3"}
_ENCODER_BY_CODEC |= {"alac": "alac", "flac": "flac"}
_PCM_ENCODERS = {"PCM_16": "pcm_s16le", "PCM_24": "pcm_s24le", "PCM_32": "pcm_s32le"}
_PCM_ENCODERS |= {"FLOAT": "pcm_f32le", "DOUBLE": "pcm_f64le"}
_SUBTYPE_BY_SAMPLE_FORMAT = {"u8": "PCM_U8", "s16": "PCM_16", "s32": "PCM_24", "flt": "FLOAT", "dbl": "DOUBLE"}


@dataclass(frozen=True, kw_only=True)
class ContainerAudioMetadata(AudioMetadata):
    """The audio of a container: its stream, FFmpeg's name of its codec, and the time of its first sample in seconds."""

    stream_index: int
    codec_name: str
    start_time: Fraction


class _StreamDecoder:
    """The `Decoder` of an audio stream. It fills gaps in the timestamps with silence, which keeps it in sync."""

    def __init__(self, path: Path, stream_index: int, dtype: DType) -> None:
        self._container = open_input(path)
        stream = cast(av.AudioStream, self._container.streams[stream_index])
        self.start_time = Fraction(0)
        self.gap_count = 0
        self._buffer = np.empty((0, stream.codec_context.layout.nb_channels), dtype)
        self._blocks = self._iter_blocks(iter_frames(path, self._container, stream))

    def read(self, count: int) -> Array:
        parts = [self._buffer]
        available = len(self._buffer)
        while available < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            available += len(block)
        samples = np.concatenate([part for part in parts if len(part)] or parts)
        self._buffer = samples[count:]
        return samples[:count]

    def seek(self, position: int) -> bool:
        return False

    def close(self) -> None:
        self._container.close()

    def _iter_blocks(self, frames: Iterator[av.AudioFrame]) -> Iterator[Array]:
        first = next(frames, None)
        if first is None:
            return
        self.start_time = (first.pts or 0) * to_fraction(first.time_base)
        resampler = av.AudioResampler("dblp" if self._buffer.dtype == np.float64 else "fltp")
        position = 0
        for frame in itertools.chain([first], frames):
            if (frame.sample_rate, frame.layout.nb_channels) != (first.sample_rate, first.layout.nb_channels):
                raise FileFormatError("its audio changes sample rate or channel count; convert it with ffmpeg first")
            error = 0 if frame.time is None else frame.time - float(self.start_time) - position / frame.sample_rate
            if abs(error) > _MAX_GAP:
                raise FileFormatError(f"its audio timestamps jump by {error:.0f} s; convert it with ffmpeg first")
            gap = round(error * frame.sample_rate) if abs(error) > _MAX_TIMESTAMP_ERROR else 0
            self.gap_count += bool(gap)
            block = np.concatenate([part.to_ndarray().T for part in resampler.resample(frame)])
            for start in range(0, gap, BLOCK_SIZE):
                yield np.zeros((min(BLOCK_SIZE, gap - start), block.shape[1]), block.dtype)
            block = block[max(0, -gap) :]
            position += max(0, gap) + len(block)
            yield block


def read_audio(path: Path) -> SignalFile:
    """Open the default audio stream as a source of samples. It is decoded once to count them."""
    with open_input(path) as container:
        streams = list_audio_streams(container)
        if not streams:
            raise FileFormatError("has no audio stream; to restore its frames, write .mp4, .mov, .mkv or .webm")
        stream = streams[0]
        context = stream.codec_context
        codec_name = context.codec.canonical_name
        if context.format is None:
            raise FileFormatError(f"its {codec_name} audio stream is empty or cannot be decoded")
        is_lossless = context.codec.lossless and not context.codec.lossy
        subtype = (
            _SUBTYPE_BY_SAMPLE_FORMAT.get(context.format.packed.name, "DOUBLE") if is_lossless else codec_name.upper()
        )
        subtype = "PCM_32" if codec_name.startswith("pcm_s32") else subtype
        sample_rate = context.sample_rate
        channel_count = context.layout.nb_channels
        header = _read_header(container, stream)
        stream_index = stream.index
        byte_count = sum(packet.size for packet in iter_packets(path, container, [stream]))
    dtype = np.dtype(np.float64 if subtype in ("PCM_32", "DOUBLE") else np.float32)
    open_decoder = partial(_StreamDecoder, path, stream_index, dtype)
    decoder = open_decoder()
    try:
        sample_count = sum(iter(lambda: len(decoder.read(BLOCK_SIZE)), 0))
    finally:
        decoder.close()
    if decoder.gap_count:
        report_note(f"its audio timestamps jump {decoder.gap_count} times; silence was inserted or overlaps removed")
    source = AudioSource(path, open_decoder, (sample_count, channel_count), dtype)
    bitrate = None if is_lossless else round(8 * byte_count * sample_rate / max(1, sample_count))
    metadata = ContainerAudioMetadata(
        source,
        "container",
        subtype,
        header,
        bitrate,
        stream_index=stream_index,
        codec_name=codec_name,
        start_time=decoder.start_time,
    )
    return SignalFile(source, "XC", dtype, metadata, sample_rate)


def _read_header(container: InputContainer, stream: av.AudioStream) -> AudioHeader:
    names = [channel.name for channel in stream.codec_context.layout.channels]
    speakers = parse_speakers(" ".join(names)) if set(names) <= set(SPEAKER_NAMES) else None
    other_fields = [describe_stream(other) for other in container.streams if other is not stream]
    other_fields += ["chapters"] if container.chapters() else []
    return AudioHeader(read_tags(container), speakers, other_fields)


@dataclass(frozen=True)
class AudioEncoder:
    """An encoder's name and parameters. `bit_depth` is None for float or lossy samples, `bitrate` for lossless ones."""

    name: str
    sample_rate: int
    layout: str
    bit_depth: int | None
    bitrate: int | None

    @classmethod
    def from_signal(cls, signal: SignalFile, output_format: OutputFormat, options: WriteOptions) -> "AudioEncoder":
        """Select the input's codec if the container stores it, and raise FileFormatError if it rejects the signal."""
        audio = signal.metadata
        assert isinstance(audio, AudioMetadata)
        assert signal.sample_rate
        channel_count = audio.source.shape[1]
        name = _select_encoder_name(audio, output_format, options)
        is_lossy = name not in ("alac", "flac") and not name.startswith("pcm_")
        if options.bitrate and not is_lossy:
            raise FileFormatError(f"--bitrate applies to lossy audio, but the output is {name}")
        rates = av.Codec(name, "w").audio_rates or [signal.sample_rate]
        sample_rate = min((rate for rate in rates if rate >= signal.sample_rate), default=max(rates))
        bit_depth = None
        if name in ("alac", "flac"):
            bit_depth = 16 if BIT_DEPTHS.get(audio.subtype, 16) <= 16 else 24
        elif name.startswith("pcm_s"):
            bit_depth = int(name[5:7])
        bitrate = None
        if is_lossy:
            default_bitrate = min(_MIN_CHANNEL_BITRATE, 4 * sample_rate) * channel_count
            bitrate = options.bitrate or max(audio.bitrate or 0, default_bitrate)
            if name == "libopus" and not options.bitrate:
                bitrate = min(bitrate, 256_000 * channel_count)
        encoder = cls(name, sample_rate, _format_layout(audio.header.speakers, channel_count, name), bit_depth, bitrate)
        try:
            encoder._configure(cast(av.AudioCodecContext, av.CodecContext.create(name, "w"))).open()
        except (av.FFmpegError, ValueError):
            bitrate_text = f" and {bitrate / 1000:.0f} kbit/s" if bitrate else ""
            raise FileFormatError(
                f"{name} cannot encode {encoder.layout} at {sample_rate} Hz{bitrate_text}; write .wav"
            ) from None
        return encoder

    def add_stream(self, container: OutputContainer) -> av.AudioStream:
        """Add a stream that this encoder writes."""
        stream = cast(av.AudioStream, container.add_stream(self.name, self.sample_rate))
        self._configure(stream.codec_context)
        return stream

    def iter_packets(self, stream: av.AudioStream, signal: SignalFile, directory: Path) -> Iterator[av.Packet]:
        """Encode the samples of `signal` from the input's start time. `directory` is for temporary files."""
        audio = signal.metadata
        assert isinstance(audio, AudioMetadata)
        assert signal.sample_rate
        if self.sample_rate != signal.sample_rate:
            report_note(f"its audio was resampled from {signal.sample_rate} to {self.sample_rate} Hz for {self.name}")
        codec_name = getattr(audio, "codec_name", audio.subtype)
        new_codec_name = av.Codec(self.name, "w").canonical_name
        if codec_name.lower() != new_codec_name:
            report_note(f"its audio was {codec_name}, and was written as {new_codec_name}")
        order = compute_channel_order(audio.header.speakers, audio.source.shape[1], is_ogg=False)
        blocks: Iterable[Array] = (block[:, order] for block in iter_blocks(signal.samples))
        if audio.fit_peak and (self.bit_depth or self.bitrate):
            blocks = limit_peak(blocks, self.bitrate is not None, directory)
        if self.bit_depth:
            blocks = quantize_blocks(blocks, self.bit_depth)
        position = round(getattr(audio, "start_time", 0) * signal.sample_rate)
        for block in blocks:
            sample_format = {"int16": "s16", "int32": "s32", "float32": "flt", "float64": "dbl"}[block.dtype.name]
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block).reshape(1, -1), sample_format, self.layout)
            frame.sample_rate = signal.sample_rate
            frame.time_base = Fraction(1, signal.sample_rate)
            frame.pts = position
            position += len(block)
            yield from stream.encode(frame)
        yield from stream.encode(None)

    def _configure(self, context: av.AudioCodecContext) -> av.AudioCodecContext:
        formats = context.codec.audio_formats or []
        packed_name = {None: "flt", 16: "s16"}.get(self.bit_depth, "s32")
        context.format = next((item for item in formats if item.packed.name == packed_name), formats[0])
        context.sample_rate = self.sample_rate
        context.time_base = Fraction(1, self.sample_rate)
        context.layout = self.layout
        context.bit_rate = self.bitrate or 0
        return context


def _select_encoder_name(audio: AudioMetadata, output_format: OutputFormat, options: WriteOptions) -> str:
    if options.dtype is not None:
        name = _PCM_ENCODERS.get(SUBTYPE_BY_DTYPE.get(options.dtype.name, ""))
        if name is None or not output_format.supports_codec(name):
            raise FileFormatError(f"this container cannot store {options.dtype.name} audio; write .mkv, .mov or .wav")
        return name
    codec_name = getattr(audio, "codec_name", audio.subtype.lower())
    # AVI cannot signal an encoder's delay, which would put the audio out of sync.
    candidates = [] if output_format.muxer == "avi" else [_ENCODER_BY_CODEC.get(codec_name)]
    if audio.bitrate is None and not options.bitrate:
        is_pcm = codec_name.startswith("pcm_") or audio.subtype in FLOAT_SUBTYPES
        # Lossless audio from a container stays lossless, but a WAV file is converted to the usual codec of MP4.
        if isinstance(audio, ContainerAudioMetadata) or not output_format.is_mp4:
            candidates += [_PCM_ENCODERS.get(audio.subtype, "pcm_s16le") if is_pcm else None, "flac", "alac"]
    if output_format.audio_encoder is None:
        raise FileFormatError("this container cannot store audio; write .mkv")
    return next(
        (name for name in candidates if name and output_format.supports_codec(name)), output_format.audio_encoder
    )


def _format_layout(speakers: Speakers | None, channel_count: int, encoder_name: str) -> str:
    """Return FFmpeg's name for the layout, with the channels in mask order."""
    speakers = speakers or DEFAULT_LAYOUTS.get(channel_count)
    if speakers is None or channel_count <= 2:
        return f"{channel_count}c" if channel_count <= 2 else f"{channel_count} channels"
    layout = av.AudioLayout("+".join(SPEAKER_NAMES[bit] for bit in sorted(speakers))).name
    return layout.removesuffix("(side)") if encoder_name in ("aac", "libopus", "alac") else layout
