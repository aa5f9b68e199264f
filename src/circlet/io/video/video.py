"""Decode and encode the video stream of a container."""

import os
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
from av.container import OutputContainer
from av.video.frame import PictureType

from circlet.io.signal_file import FileFormatError, report_note
from circlet.io.video.demux import iter_frames, iter_packets, list_video_streams, open_input, to_fraction
from circlet.io.video.formats import OutputFormat
from circlet.io.video.frames import select_planar_format

FrameFilter = Callable[[Iterator[av.VideoFrame]], Iterator[av.VideoFrame]]

MAX_FRAME_PIXELS = 8192 * 4320
_ENCODER_BY_CODEC = {"h264": "libx264", "hevc": "libx265", "vp8": "libvpx", "vp9": "libvpx-vp9", "av1": "libsvtav1"}
_ENCODER_BY_CODEC |= {"prores": "prores_ks", "mjpeg": "mjpeg", "mpeg4": "mpeg4"}
_ENCODER_BY_CODEC |= {
    name: name for name in ("ffv1", "huffyuv", "ffvhuff", "utvideo", "png", "rawvideo", "qtrle", "v210")
}
_FIXED_QUANTIZER = {"qmin": "2", "qmax": "2"}
# The quality is visually lossless. The short look-ahead bounds the encoder's memory.
_ENCODER_OPTIONS = {
    "libx264": {"crf": "16", "rc-lookahead": "20"},
    "libx264rgb": {"crf": "16", "rc-lookahead": "20"},
    "libx265": {"crf": "16", "preset": "fast", "x265-params": "log-level=none"},
    "libvpx": {"crf": "6", "b": "200M"},
    "libvpx-vp9": {"crf": "16", "b": "0", "cpu-used": "4", "row-mt": "1"},
    "libsvtav1": {"crf": "18", "preset": "8"},
    "mjpeg": _FIXED_QUANTIZER,
    "mpeg4": _FIXED_QUANTIZER,
}
_LOSSLESS_OPTIONS = {"libx264": {"qp": "0"}, "libx264rgb": {"qp": "0"}, "libvpx-vp9": {"lossless": "1"}}
_COLOR_PROPERTIES = ("color_range", "color_primaries", "color_trc", "colorspace")
_MAX_MPEG4_TIME_BASE = 65535
_LOST_SIDE_DATA = {
    "dovi_conf": "Dolby Vision metadata",
    "spherical": "360-degree projection",
    "stereo_3d": "3-D layout",
    "icc_profile": "ICC profile",
    "frame_cropping": "display crop",
}


@dataclass(frozen=True)
class VideoInfo:
    """A video stream's index, its size as stored, and its frame count, which may be an estimate."""

    stream_index: int
    width: int
    height: int
    frame_count: int | None
    has_audio: bool


def read_video_info(path: Path) -> VideoInfo | None:
    """Describe the first video stream at `path`; return None if there is none."""
    with open_input(path) as container:
        streams = list_video_streams(container)
        if not streams:
            return None
        stream = streams[0]
        if stream.codec_context is None or stream.codec_context.format is None:
            raise FileFormatError("its video stream cannot be decoded; convert it with ffmpeg, or pass --streams audio")
        frame_count = stream.frames or round((container.duration or 0) / av.time_base * _get_frame_rate(stream))
        context = stream.codec_context
        return VideoInfo(
            stream.index, context.width, context.height, frame_count or None, bool(container.streams.audio)
        )


def check_frame_size(width: float, height: float) -> None:
    """Raise FileFormatError if frames of this size exceed `MAX_FRAME_PIXELS`."""
    if width * height > MAX_FRAME_PIXELS:
        raise FileFormatError(f"frames of {width:.0f} x {height:.0f} exceed the limit of {MAX_FRAME_PIXELS:,} pixels")


def iter_planar_frames(
    path: Path, stream_index: int, start_fraction: float = 0
) -> Generator[av.VideoFrame, None, None]:
    """Yield frames of one size in a planar format, with increasing timestamps.

    They start at the key frame before `start_fraction` of the duration.
    """
    with open_input(path) as container:
        stream = cast(av.VideoStream, container.streams[stream_index])
        stream.codec_context.thread_type = "SLICE"  # frame threads would hide decoding errors
        if start_fraction and container.duration:
            container.seek((container.start_time or 0) + round(start_fraction * container.duration))
        pixel_format = select_planar_format(cast(av.VideoFormat, stream.codec_context.format))
        size = (stream.codec_context.width, stream.codec_context.height)
        frame_duration = max(1, round(1 / (_get_frame_rate(stream) * to_fraction(stream.time_base))))
        previous_pts = None
        corrupt_count = 0
        for frame in iter_frames(path, container, stream):
            if (frame.width, frame.height) != size:
                report_note(f"its frame size changes; all frames were scaled to {size[0]} x {size[1]}")
            corrupt_count += frame.is_corrupt or bool(frame.decode_error_flags)
            pts = frame.best_effort_timestamp
            if pts is None:
                pts = 0 if previous_pts is None else previous_pts + frame_duration
            previous_pts = pts if previous_pts is None else max(pts, previous_pts + 1)
            planar_frame = frame.reformat(*size, pixel_format)
            planar_frame.pts = previous_pts
            planar_frame.time_base = stream.time_base
            planar_frame.duration = frame.duration or frame_duration
            yield planar_frame
    if corrupt_count:
        report_note(f"{corrupt_count} frames of its video are corrupt, and were concealed by the decoder")


def add_video_stream(
    path: Path,
    template: av.VideoStream,
    first_frame: av.VideoFrame,
    container: OutputContainer,
    output_format: OutputFormat,
) -> av.VideoStream:
    """Add a stream for frames like `first_frame`, with the codec and properties of `template`, a stream at `path`."""
    decoder = template.codec_context
    name = _select_encoder_name(decoder.codec.canonical_name, first_frame.format, output_format)
    options = dict(_ENCODER_OPTIONS.get(name, {}))
    if name in _LOSSLESS_OPTIONS and _is_lossless(path, template.index):
        options = dict(_LOSSLESS_OPTIONS[name])
    hdr_parameters = _format_hdr_parameters(first_frame)
    if name == "libx265":
        options["x265-params"] = ":".join([options["x265-params"], *hdr_parameters])
    elif hdr_parameters:
        report_note("its HDR mastering metadata was not kept")
    os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder's only setting that stops it printing its configuration
    stream = cast(av.VideoStream, container.add_stream(name, _get_frame_rate(template), options))
    encoder = stream.codec_context
    encoder.width = first_frame.width
    encoder.height = first_frame.height
    encoder.pix_fmt = _select_pixel_format(encoder.codec, decoder.format or first_frame.format, first_frame)
    time_base = to_fraction(template.time_base)
    if container.format.name in ("avi", "yuv4mpegpipe"):  # these have a constant frame rate
        time_base = 1 / _get_frame_rate(template)
    encoder.time_base = time_base if name != "mpeg4" else max(time_base, Fraction(1, _MAX_MPEG4_TIME_BASE))
    stream.time_base = time_base
    encoder.bit_rate = 0
    for attribute in _COLOR_PROPERTIES:
        setattr(encoder, attribute, getattr(first_frame, attribute))
    encoder.chroma_sample_location = decoder.chroma_sample_location
    encoder.field_order = decoder.field_order
    if first_frame.interlaced_frame and name in ("libx264", "mpeg4", "prores_ks"):
        encoder.flags |= av.codec.context.Flags.interlaced_dct
    if template.sample_aspect_ratio:
        encoder.sample_aspect_ratio = template.sample_aspect_ratio
    if name == "libx265" and output_format.is_mp4:
        encoder.codec_tag = "hvc1"  # Apple's players reject the default, hev1
    if name == "prores_ks" and decoder.profile:
        encoder.options["profile"] = {"XQ": "4444xq"}.get(decoder.profile, decoder.profile.lower())
    side_data = decoder.coded_side_data
    if "display_matrix" in side_data:
        stream.set_display_matrix(struct.unpack("=9i", side_data["display_matrix"]))
    for key in sorted(side_data.keys() & _LOST_SIDE_DATA.keys()):
        report_note(f"its {_LOST_SIDE_DATA[key]} was not kept")
    if encoder.codec.canonical_name not in (decoder.codec.canonical_name, "wrapped_avframe"):
        report_note(f"its video was {decoder.codec.canonical_name}, and was written as {encoder.codec.canonical_name}")
    try:
        encoder.open()
    except av.FFmpegError:
        raise FileFormatError(
            f"{name} cannot encode {encoder.width} x {encoder.height} frames in {encoder.pix_fmt}; "
            "use an even size, or write .avi or .nut"
        ) from None
    return stream


def iter_video_packets(stream: av.VideoStream, frames: Iterable[av.VideoFrame]) -> Iterator[av.Packet]:
    """Encode `frames`."""
    for frame in frames:
        frame.pict_type = PictureType.NONE  # the encoder chooses its own key frames
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _get_frame_rate(stream: av.VideoStream) -> Fraction:
    return to_fraction(stream.guessed_rate or stream.average_rate or Fraction(25))


def _format_hdr_parameters(frame: av.VideoFrame) -> list[str]:
    """Return x265's parameters for the mastering display (SMPTE ST 2086) and the content light level of `frame`."""
    parameters = []
    if data := frame.side_data.get("MASTERING_DISPLAY_METADATA"):
        fields = struct.unpack_from("=20i", data)  # AVMasteringDisplayMetadata starts with ten rationals
        values = [
            numerator / (denominator or 1) for numerator, denominator in zip(fields[::2], fields[1::2], strict=True)
        ]
        red, green, blue, white = (f"({50000 * values[i]:.0f},{50000 * values[i + 1]:.0f})" for i in range(0, 8, 2))
        luminance = f"({10000 * values[9]:.0f},{10000 * values[8]:.0f})"
        parameters.append(f"master-display=G{green}B{blue}R{red}WP{white}L{luminance}")
    if data := frame.side_data.get("CONTENT_LIGHT_LEVEL"):
        parameters.append("max-cll={},{}".format(*struct.unpack_from("=2I", data)))
    return parameters


def _is_lossless(path: Path, stream_index: int) -> bool:
    """Return whether the codec is lossless, or x264 recorded a quantizer of zero in the first packet."""
    with open_input(path) as container:
        stream = cast(av.VideoStream, container.streams[stream_index])
        codec = stream.codec_context.codec
        first_packet = bytes(next(iter_packets(path, container, [stream])))
        return (codec.lossless and not codec.lossy) or b" rc=cqp mbtree=0 qp=0" in first_packet


def _select_encoder_name(codec_name: str, pixel_format: av.VideoFormat, output_format: OutputFormat) -> str:
    name = _ENCODER_BY_CODEC.get(codec_name)
    if name is None or not output_format.supports_codec(name):
        assert output_format.video_encoder
        return output_format.video_encoder
    return "libx264rgb" if name == "libx264" and pixel_format.is_rgb else name


def _select_pixel_format(codec: av.Codec, input_format: av.VideoFormat, frame: av.VideoFrame) -> str:
    """Return the input's format if `codec` has it, else the one that loses least."""
    names = [item.name for item in codec.video_formats or [input_format]]
    if codec.name == "libx264rgb":
        return "bgr0"
    for name in (input_format.name, frame.format.name):
        if name in names and not av.VideoFormat(name).has_palette:
            return name
    best_format, _ = av.codec.find_best_pix_fmt_of_list(names, frame.format.name, len(frame.format.components) == 4)
    name = best_format.name if best_format else names[0]
    report_note(f"its pixels were {input_format.name}, and were written as {name}")
    return name
