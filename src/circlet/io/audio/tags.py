"""Preserve the metadata of audio files: byte for byte within a format, and by tag name between formats."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import soundfile

from circlet.io.audio import chunks, flac, id3, ogg
from circlet.io.audio.comments import PICTURE_TAG
from circlet.io.audio.metadata import AudioHeader, AudioMetadata, Tags
from circlet.io.signal_file import report_dropped

_RIFF_CONTAINERS = {"WAV", "WAVEX", "RF64"}
_LIBSNDFILE_TAGS = {"title", "copyright", "artist", "comment", "date", "album", "license", "tracknumber", "genre"}
_ENCODER_TAGS = {"encoder", "software"}


def read_header(path: Path, sound_file: soundfile.SoundFile) -> AudioHeader:
    """Return the tags and the channel layout of the file at `path`, which is open as `sound_file`."""
    with path.open("rb") as file:
        if sound_file.format == "FLAC":
            header = flac.read_header(file, sound_file.channels)
        elif sound_file.format == "OGG":
            header = ogg.read_header(file, sound_file.channels)
        elif sound_file.format == "MP3":
            header = AudioHeader(list(sound_file.copy_metadata().items()))
        else:
            header = chunks.read_header(file)
        if id3.read_leading_tag(file):
            header.other_fields.append("any cover art and ID3v2 tags beyond the common ones")
        trailers = [name for name in id3.read_trailing_tags(file) if (name, sound_file.format) != ("ID3v1", "MP3")]
    header.other_fields += [f"the {name} tag" for name in trailers]
    header.tags = [(name, text) for name, text in header.tags if text and name not in _ENCODER_TAGS]
    if header.speakers and len(header.speakers) != sound_file.channels:
        header.speakers = None
    return header


def can_copy_metadata(audio: AudioMetadata, container: str, subtype: str) -> bool:
    """Return whether `copy_metadata` applies to an output in `container` with `subtype`."""
    if audio.container != container and not {audio.container, container} <= _RIFF_CONTAINERS:
        return False
    if container in ("MP3", "FLAC", "OGG"):
        return container != "OGG" or audio.subtype == subtype
    with audio.source.path.open("rb") as file:
        return chunks.has_default_byte_order(file)


def copy_metadata(audio: AudioMetadata, output_path: Path) -> None:
    """Copy all metadata of the input to an output of the same format."""
    modules = {"MP3": id3.copy_tags, "FLAC": flac.copy_metadata, "OGG": ogg.copy_metadata}
    with audio.source.path.open("rb") as source, output_path.open("rb+") as target:
        modules.get(audio.container, chunks.copy_metadata)(source, target)
        if audio.container not in ("MP3", "FLAC"):
            report_dropped(output_path.suffix, [f"the {name} tag" for name in id3.read_trailing_tags(source)])


def set_text_tags(sound_file: soundfile.SoundFile, tags: Tags) -> None:
    """Set the tags that libsndfile writes itself, before the samples. `write_header` adds the others."""
    if sound_file.format in ("MP3", "FLAC", "OGG"):
        return
    for name in sorted(_LIBSNDFILE_TAGS & dict(tags).keys()):
        with suppress(soundfile.LibsndfileError):  # the format has no such field; `report_lost_metadata` names it
            setattr(sound_file, name, "; ".join(text for key, text in tags if key == name))


def write_header(path: Path, container: str, header: AudioHeader) -> None:
    """Store as much of `header` as the new file at `path` can. Its channels are in the format's standard order."""
    header = replace(header, speakers=header.speakers and tuple(sorted(header.speakers)))
    with path.open("rb+") as file:
        if container == "MP3":
            id3.write_tags(file, [tag for tag in header.tags if tag[0] != PICTURE_TAG])
        elif container == "FLAC":
            flac.write_header(file, header)
        elif container == "OGG":
            ogg.write_tags(file, header.tags)
        elif container == "AU":
            chunks.write_au_annotation(file, dict(header.tags).get("comment", "").encode())
        else:
            chunks.write_speakers(file, header.speakers)


def report_lost_metadata(path: Path, container: str, header: AudioHeader) -> None:
    """Report the parts of `header` that `write_header` did not store in the file at `path`."""
    lost_names = []
    if container == "MP3":
        lost_names = [name for name, _ in header.tags if name == PICTURE_TAG]
    elif container not in ("FLAC", "OGG"):
        with path.open("rb") as file:
            written = chunks.read_header(file)
        lost_names = [name for name, text in header.tags if text not in dict(written.tags).get(name, "")]
        if header.speakers and len(header.speakers) > 2 and not written.speakers:
            lost_names.append("the channel layout")
    report_dropped(path.suffix, [name.replace(PICTURE_TAG, "cover art") for name in lost_names] + header.other_fields)
