"""The containers that circlet writes, and their default encoders."""

import io
from dataclasses import dataclass
from functools import cache

import av

from circlet.io.signal_file import FileFormatError


@dataclass(frozen=True)
class OutputFormat:
    """A container: FFmpeg's muxer, and the encoders used if it cannot store the input's codec."""

    muxer: str
    audio_encoder: str | None
    video_encoder: str | None
    brand: str | None = None  # of an audio-only MP4 file. PyAV cannot add PNG cover art with their own muxer, "ipod".

    @property
    def is_mp4(self) -> bool:
        """Return whether the container is derived from QuickTime."""
        return self.muxer in ("mp4", "mov", "3gp")

    def supports_codec(self, name: str) -> bool:
        """Return whether the container stores the codec or encoder `name`."""
        return name in _list_supported_codecs("ipod" if self.brand else self.muxer)


_OUTPUT_FORMATS = {
    **dict.fromkeys((".mp4", ".m4v"), OutputFormat("mp4", "aac", "libx264")),
    ".m4a": OutputFormat("mp4", "aac", None, "M4A "),
    ".m4b": OutputFormat("mp4", "aac", None, "M4B "),
    ".mov": OutputFormat("mov", "aac", "libx264"),
    ".3gp": OutputFormat("3gp", "aac", "libx264"),
    ".mkv": OutputFormat("matroska", "libopus", "libx264"),
    ".mka": OutputFormat("matroska", "libopus", None),
    ".webm": OutputFormat("webm", "libopus", "libvpx-vp9"),
    ".avi": OutputFormat("avi", "pcm_s16le", "ffv1"),
    ".nut": OutputFormat("nut", "pcm_f32le", "ffv1"),
    ".y4m": OutputFormat("yuv4mpegpipe", None, "wrapped_avframe"),
    ".aac": OutputFormat("adts", "aac", None),
}


def get_output_format(suffix: str) -> OutputFormat:
    """Return the container with `suffix`, or raise FileFormatError if it is only read."""
    if suffix not in _OUTPUT_FORMATS:
        raise FileFormatError(f"circlet reads but does not write {suffix} files; write .m4a, .flac or .wav")
    return _OUTPUT_FORMATS[suffix]


def stores_video(suffix: str) -> bool:
    """Return whether circlet writes frames to files with `suffix`."""
    return suffix in _OUTPUT_FORMATS and _OUTPUT_FORMATS[suffix].video_encoder is not None


@cache
def _list_supported_codecs(muxer: str) -> set[str]:
    with av.open(io.BytesIO(), "w", muxer) as container:
        # FFmpeg lists these for QuickTime, and rejects them when it writes the header.
        return container.supported_codecs - (
            {"libopus", "flac", "libvpx-vp9", "libsvtav1"} if muxer == "mov" else set()
        )
