"""What the audio readers pass to the audio writers."""

from dataclasses import dataclass, field

from circlet.io.audio.source import AudioSource
from circlet.io.signal_file import FileMetadata

FLOAT_SUBTYPES = frozenset({"FLOAT", "DOUBLE"})
BIT_DEPTHS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 64}
BIT_DEPTHS |= {"ALAC_16": 16, "ALAC_20": 20, "ALAC_24": 24, "ALAC_32": 32, "ULAW": 16, "ALAW": 16}

Tags = list[tuple[str, str]]  # (name, text), with the lowercase names of Vorbis comments; a name may repeat
Speakers = tuple[int, ...]  # for each channel, its bit in the channel mask of WAVE_FORMAT_EXTENSIBLE


@dataclass
class AudioHeader:
    """The metadata of an audio file, in a form that is independent of its format.

    Attributes
    ----------
    tags
        The text tags, and cover art as base64 in "metadata_block_picture".
    speakers
        The channel layout, or None if the file specifies none.
    other_fields
        The names of the remaining metadata, which only a file of the same format can store.
    """

    tags: Tags = field(default_factory=list)
    speakers: Speakers | None = None
    other_fields: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class AudioMetadata(FileMetadata):
    """How an audio stream was stored.

    Attributes
    ----------
    source
        The input's samples.
    container, subtype
        The format and the encoding, by libsndfile's names where it has one.
    header
        Tags and channel layout.
    bitrate
        Bits per second of a lossy input, otherwise None.
    fit_peak
        Whether the writer lowers the gain instead of saturating.
    """

    source: AudioSource
    container: str
    subtype: str
    header: AudioHeader
    bitrate: int | None = None
    fit_peak: bool = False

    def list_fields(self) -> list[str]:
        """Return the names of the tags and other metadata."""
        return [name for name, _ in self.header.tags] + self.header.other_fields
