"""Read and write audio files of any length block by block, with full scale at 1."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from circlet.io.audio import chunks, id3, ogg, tags
from circlet.io.audio.decoder import Segment, SegmentDecoder
from circlet.io.audio.encoding import Encoding, select_encoding
from circlet.io.audio.metadata import BIT_DEPTHS, FLOAT_SUBTYPES, AudioMetadata, Tags
from circlet.io.audio.source import (
    BLOCK_SIZE,
    AudioSource,
    iter_blocks,
    limit_peak,
    make_truncation_error,
    quantize_blocks,
)
from circlet.io.audio.speakers import compute_channel_order
from circlet.io.output import check_free_space, open_output_path
from circlet.io.registry import format_ffmpeg_command
from circlet.io.signal_file import FileFormatError, ReadOptions, SignalFile, WriteOptions, report_note
from circlet.utils.types import Array

_UNKNOWN_LENGTH = 2**62
_OPUS_FRAMES_PER_SECOND = 50
_MAX_UNREAD_BYTES = 2048  # that an MP3 decoder or a chunk writer may leave at the end of a valid file


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Open an audio file as a source of shape (n_samples, n_channels), and check that it is complete."""
    try:
        segments = _list_segments(path)
        with segments[0].open_file() as file:
            header = tags.read_header(path, file)
            segments = _extend_to_undeclared_samples(path, file) or segments
        sample_count = sum(_count_samples(segment, file) for segment in segments)
    except soundfile.LibsndfileError:
        raise FileFormatError(
            f"file is corrupt or has an unsupported encoding; try to convert it with: {format_ffmpeg_command(path)}"
        ) from None
    if len(segments) > 1:
        report_note(f"its {len(segments)} chained streams were joined, and have the tags of the first")
    dtype = np.dtype(np.float64 if file.subtype in ("PCM_32", "ALAC_32", "DOUBLE") else np.float32)
    source = AudioSource(path, partial(SegmentDecoder, segments, dtype), (sample_count, file.channels), dtype)
    bitrate = _measure_bitrate(path, file.format, sample_count / file.samplerate)
    return SignalFile(
        source, "XC", dtype, AudioMetadata(source, file.format, file.subtype, header, bitrate), file.samplerate
    )


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError if the format cannot store the sample rate, the channels, the dtype or the bitrate."""
    assert isinstance(signal.metadata, AudioMetadata)
    assert signal.sample_rate
    select_encoding(signal.metadata, signal.sample_rate, suffix, options)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write `signal` with the input's sample rate, speakers and tags, and its sample type if the format has it."""
    audio = signal.metadata
    assert isinstance(audio, AudioMetadata)
    assert signal.sample_rate
    encoding = select_encoding(audio, signal.sample_rate, path.suffix.lower(), options)
    if encoding.subtype != audio.subtype and options.dtype is None:
        report_note(f"its samples were {audio.subtype}, and were written as {encoding.subtype}")
    is_same_format = tags.can_copy_metadata(audio, encoding.container, encoding.subtype)
    is_ogg = encoding.container == "OGG"

    with open_output_path(path) as temporary_path:
        blocks = iter_blocks(signal.samples)
        if encoding.channel_count > 2 and (is_ogg or not is_same_format):
            order = compute_channel_order(audio.header.speakers, encoding.channel_count, is_ogg)
            blocks = (block[:, order] for block in blocks)
        if audio.fit_peak and encoding.subtype not in FLOAT_SUBTYPES:
            blocks = limit_peak(blocks, encoding.is_lossy, temporary_path.parent)
        if encoding.subtype in BIT_DEPTHS.keys() - FLOAT_SUBTYPES:
            blocks = quantize_blocks(blocks, BIT_DEPTHS[encoding.subtype])  # libsndfile would round down
        duration = _encode_blocks(temporary_path, blocks, encoding, [] if is_same_format else audio.header.tags)
        audio.source.close()
        check_free_space(temporary_path)
        if is_same_format:
            tags.copy_metadata(audio, temporary_path)
        else:
            tags.write_header(temporary_path, encoding.container, audio.header)
            tags.report_lost_metadata(temporary_path, encoding.container, audio.header)
        bitrate = _measure_bitrate(temporary_path, encoding.container, duration)
    if bitrate and audio.bitrate and bitrate < 0.9 * audio.bitrate and not options.bitrate:
        report_note(f"its bitrate fell from {audio.bitrate / 1000:.0f} to {bitrate / 1000:.0f} kbit/s; see --bitrate")


def _encode_blocks(path: Path, blocks: Iterable[Array], encoding: Encoding, text_tags: Tags) -> float:
    """Write `blocks` to `path`, and return their duration in seconds."""
    sample_count = 0
    with encoding.open_file(path) as sound_file:
        tags.set_text_tags(sound_file, text_tags)
        for block in blocks:
            sound_file.write(block)
            sample_count += len(block)
        if encoding.subtype == "OPUS":  # libsndfile corrupts its last frame, so that frame is padding
            sound_file.write(np.zeros((encoding.sample_rate // _OPUS_FRAMES_PER_SECOND * 2, encoding.channel_count)))
    duration = sample_count / encoding.sample_rate
    if encoding.subtype == "OPUS":
        check_free_space(path)
        with path.open("rb+") as file:
            ogg.trim_opus(file, duration)
    return duration


def _list_segments(path: Path) -> list[Segment]:
    """Return the links of an Ogg file, or else the full file. Raise if it is truncated, which libsndfile accepts."""
    with path.open("rb") as file:
        if file.read(4) == b"OggS":
            links = ogg.list_links(file)
            if not links:
                raise make_truncation_error(path)
            return [Segment(path, link) for link in links] if len(links) > 1 else [Segment(path)]
        offset, size = chunks.locate_samples(file) or (0, None)
        if size is not None and offset + size > file.seek(0, 2) + 1:  # some writers count a pad byte that they omit
            raise make_truncation_error(path)
    return [Segment(path)]


def _extend_to_undeclared_samples(path: Path, sound_file: soundfile.SoundFile) -> list[Segment]:
    """Return the samples of a WAV file that does not declare its length as a headerless segment; otherwise none."""
    with path.open("rb") as file:
        is_little_endian = file.read(4) in (b"RIFF", b"RF64", b"riff")
        extent = chunks.locate_samples(file)
        if extent is None:
            return []
        offset, size = extent
        end = file.seek(0, 2) - sum(map(len, id3.read_trailing_tags(file).values()))
        if size is not None and offset + size <= end:
            unparsed_size = chunks.count_unparsed_bytes(file) - (file.seek(0, 2) - end)
            if unparsed_size > _MAX_UNREAD_BYTES:
                report_note(f"{unparsed_size:,} bytes after the end that its header declares were ignored")
    if size is not None or not is_little_endian or sound_file.subtype not in BIT_DEPTHS:
        return []
    return [Segment(path, (offset, end), (sound_file.samplerate, sound_file.channels, sound_file.subtype, "LITTLE"))]


def _count_samples(segment: Segment, first_file: soundfile.SoundFile) -> int:
    with segment.open_file() as file:
        if (file.samplerate, file.channels) != (first_file.samplerate, first_file.channels):
            raise FileFormatError(
                "chains streams that differ in sample rate or channel count; "
                f"convert it with: {format_ffmpeg_command(segment.path)}"
            )
        if file.format != "MP3" and file.frames < _UNKNOWN_LENGTH:
            return file.frames
    # The length of a FLAC file from a pipe is unknown, and that of an MP3 file may be an estimate.
    path = segment.path
    with path.open("rb") as raw_file:
        end = raw_file.seek(0, 2) - sum(map(len, id3.read_trailing_tags(raw_file).values()))
        has_length_frame = id3.has_length_frame(raw_file)
    with Segment(path, (0, end)).open_file() as counted_file:
        sample_count = sum(iter(lambda: len(counted_file.read(BLOCK_SIZE, "int16")), 0))
        unread = counted_file.name.read(_MAX_UNREAD_BYTES)
    if file.format == "MP3" and sample_count < file.frames and has_length_frame:
        raise make_truncation_error(path)
    # libsndfile stops at the estimated length, or at that of the first of several concatenated files.
    if file.format == "MP3" and len(unread) == _MAX_UNREAD_BYTES and unread.startswith((b"\xff", b"ID3", b"TAG")):
        raise FileFormatError(f"does not declare its true length; convert it with: {format_ffmpeg_command(path)}")
    return sample_count


def _measure_bitrate(path: Path, container: str, duration: float) -> int | None:
    """Return the mean bits per second of an MP3 or Ogg file, without its tags; None for other formats."""
    if container not in ("MP3", "OGG") or not duration:
        return None
    with path.open("rb") as file:
        if container == "OGG":
            tag_size = ogg.measure_header_size(file)
        else:
            tag_size = len(id3.read_leading_tag(file)) + sum(map(len, id3.read_trailing_tags(file).values()))
        return round(8 * (file.seek(0, 2) - tag_size) / duration)
