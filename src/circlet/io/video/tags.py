"""The tags of a container."""

import re
from pathlib import Path

from av.container import InputContainer

from circlet.io.audio.comments import PICTURE_TAG
from circlet.io.audio.metadata import AudioMetadata, Tags
from circlet.io.signal_file import FileMetadata
from circlet.io.video.demux import is_image, list_video_streams, open_input
from circlet.io.video.formats import OutputFormat

_VORBIS_NAMES = {"track": "tracknumber", "disc": "discnumber", "album_artist": "albumartist"}
# The tags that FFmpeg stores as standard MP4 atoms. Any other requires QuickTime keys, which music players ignore.
_MP4_TAGS = frozenset(
    "title artist album_artist album date composer comment genre copyright grouping lyrics description synopsis show "  # noqa: SIM905
    "episode_id network keywords media_type hd_video gapless_playback compilation track disc creation_time location "
    "location-eng timecode tmpo".split()
)
_STALE_TAG_PATTERN = re.compile(
    r"major_brand|minor_version|compatible_brands|encoder|itunsmpb|(bps|duration)(-.*)?|(_statistics|number_of)_.*"
)


def read_tags(source: InputContainer) -> Tags:
    """Return the tags of `source` under the names of Vorbis comments."""
    return [(_VORBIS_NAMES.get(name.lower(), name.lower()), text) for name, text in collect_tags(source, None).items()]


def collect_tags(source: InputContainer | None, audio: FileMetadata | None) -> dict[str, str]:
    """Return the tags to write, under FFmpeg's names: those of `source`, or else those of `audio`."""
    if source is not None:
        tags = source.metadata
    else:
        assert isinstance(audio, AudioMetadata)
        ffmpeg_names = {name: ffmpeg_name for ffmpeg_name, name in _VORBIS_NAMES.items()}
        tags = {
            ffmpeg_names.get(name, name): "; ".join(text for key, text in audio.header.tags if key == name)
            for name, _ in audio.header.tags
            if name != PICTURE_TAG
        }
    return {name: text for name, text in tags.items() if not is_stale_tag(name)}


def is_stale_tag(tag_name: str) -> bool:
    """Return whether a tag describes the encoded data of the input."""
    return bool(_STALE_TAG_PATTERN.fullmatch(tag_name.lower()))


def select_muxer_options(
    output_format: OutputFormat, tags: dict[str, str], source: InputContainer | None
) -> dict[str, str]:
    """Return the options with which the muxer stores the most metadata."""
    if not output_format.is_mp4:
        return {"strict": "unofficial"} if output_format.muxer == "yuv4mpegpipe" else {}
    has_video = output_format.video_encoder and source and list_video_streams(source)
    has_custom_tags = any(name.lower() not in _MP4_TAGS for name in tags)
    uses_keys = has_video and has_custom_tags and source and not any(map(is_image, source.streams))
    # Without "unofficial", the muxer omits the Dolby Vision and 360-degree boxes of a copied stream.
    options = {"movflags": "+faststart+use_metadata_tags" if uses_keys else "+faststart", "strict": "unofficial"}
    return options | ({"brand": output_format.brand} if output_format.brand else {})


def list_lost_metadata(path: Path, tags: dict[str, str], has_chapters: bool) -> list[str]:
    """Return the names of `tags`, and "chapters", that the written file at `path` lacks."""
    with open_input(path) as container:
        written_names = {name.lower() for name in container.metadata}
        lost_chapters = ["chapters"] if has_chapters and not container.chapters() else []
    return [name for name in tags if name.lower() not in written_names] + lost_chapters
