"""Channel layouts, and the channel order that each format requires.

References
----------
Microsoft, "Multiple channel audio data and WAVE files"; Vorbis I specification, section 4.3.9; RFC 9639 (FLAC),
section 9.1.3; Apple, "Core Audio Format Specification", channel layout chunk.
"""

import struct

from circlet.io.audio.metadata import Speakers
from circlet.io.signal_file import report_note

SPEAKER_NAMES = ("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR")
SPEAKER_NAMES += ("TC", "TFL", "TFC", "TFR", "TBL", "TBC", "TBR")  # type: ignore[assignment]


def parse_speakers(names: str) -> Speakers:
    """Return the layout with the space-separated `names`."""
    return tuple(map(SPEAKER_NAMES.index, names.split()))


def _index_by_count(*layouts: str) -> dict[int, Speakers]:
    return {len(speakers): speakers for speakers in map(parse_speakers, layouts)}


VORBIS_LAYOUTS = _index_by_count(
    "FL FC FR",
    "FL FR BL BR",
    "FL FC FR BL BR",
    "FL FC FR BL BR LFE",
    "FL FC FR SL SR BC LFE",
    "FL FC FR SL SR BL BR LFE",
)
DEFAULT_LAYOUTS = {count: tuple(sorted(speakers)) for count, speakers in VORBIS_LAYOUTS.items()}  # as in FLAC
_CORE_AUDIO_DESCRIPTIONS = 0
_CORE_AUDIO_BITMAP = 1
_CORE_AUDIO_LAYOUTS = {
    108: "FL FR BL BR",
    113: "FL FR FC",
    114: "FC FL FR",
    115: "FL FR FC BC",
    116: "FC FL FR BC",
    117: "FL FR FC BL BR",
    118: "FL FR BL BR FC",
    119: "FL FC FR BL BR",
    120: "FC FL FR BL BR",
    121: "FL FR FC LFE BL BR",
    122: "FL FR BL BR FC LFE",
    123: "FL FC FR BL BR LFE",
    124: "FC FL FR BL BR LFE",
    125: "FL FR FC LFE SL SR BC",
    126: "FL FR FC LFE BL BR FLC FRC",
    128: "FL FR FC LFE SL SR BL BR",
    133: "FL FR LFE",
}


def decode_mask(mask: int) -> Speakers | None:
    """Return the layout of a WAVE channel mask."""
    return tuple(bit for bit in range(len(SPEAKER_NAMES)) if mask >> bit & 1) or None


def encode_mask(speakers: Speakers | None) -> int:
    """Return the WAVE channel mask of `speakers`; 0 means unspecified."""
    return sum(1 << bit for bit in speakers or ())


def decode_core_audio_layout(data: bytes) -> Speakers | None:
    """Return the layout in the channel chunk of a CAF or AIFF file, or None if it is of an unknown type."""
    tag, _, bitmap, count = struct.unpack_from(">HHII", data)
    if tag == _CORE_AUDIO_BITMAP:
        return decode_mask(bitmap)
    if tag == _CORE_AUDIO_DESCRIPTIONS:
        labels = [int.from_bytes(data[offset : offset + 4]) for offset in range(12, len(data), 20)][:count]
        is_valid = len(set(labels)) == count and all(1 <= label <= len(SPEAKER_NAMES) for label in labels)
        return tuple(label - 1 for label in labels) if is_valid else None
    return parse_speakers(_CORE_AUDIO_LAYOUTS.get(tag, "")) or None


def encode_core_audio_layout(speakers: Speakers) -> bytes:
    """Return the body of a channel chunk for `speakers`, which are in mask order."""
    return struct.pack(">HHII", _CORE_AUDIO_BITMAP, 0, encode_mask(speakers), 0)


def compute_channel_order(speakers: Speakers | None, channel_count: int, is_ogg: bool) -> list[int]:
    """Return the input channel for each output channel: in Vorbis order for Ogg, otherwise in mask order."""
    order = sorted(range(channel_count), key=speakers.__getitem__) if speakers else list(range(channel_count))
    if not is_ogg or channel_count not in VORBIS_LAYOUTS:
        return order
    required = DEFAULT_LAYOUTS[channel_count]
    if speakers is None or _merge_surrounds(speakers) != _merge_surrounds(required):
        names = " ".join(SPEAKER_NAMES[bit] for bit in required)
        report_note(f"Ogg has one layout for {channel_count} channels, so they are now the speakers {names}")
    return [order[required.index(bit)] for bit in VORBIS_LAYOUTS[channel_count]]


def _merge_surrounds(speakers: Speakers) -> set[int]:
    """Return the set of `speakers`, with a single surround pair at the back whether it is labeled side or back."""
    side_pair = set(parse_speakers("SL SR"))
    back_pair = set(parse_speakers("BL BR"))
    speaker_set = set(speakers)
    is_side_only = side_pair <= speaker_set and not back_pair & speaker_set
    return speaker_set - side_pair | back_pair if is_side_only else speaker_set
