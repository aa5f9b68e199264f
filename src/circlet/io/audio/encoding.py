"""Select the container, the sample type and the bitrate that libsndfile writes."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np
import soundfile

from circlet.io.audio import ogg
from circlet.io.audio.decoder import encode_path
from circlet.io.audio.metadata import BIT_DEPTHS, AudioMetadata
from circlet.io.signal_file import FileFormatError, WriteOptions

_CONTAINER_BY_SUFFIX = {".wave": "WAV", ".aif": "AIFF", ".aifc": "AIFF", ".oga": "OGG", ".opus": "OGG"}
SUBTYPE_BY_DTYPE = {"float32": "FLOAT", "float64": "DOUBLE", "int16": "PCM_16", "int32": "PCM_32"}
_MAX_32_BIT_SIZE = 2**32 - 2**24
_MAX_VORBIS_RATE = 200_000  # above it, libsndfile ignores the encoder's error and crashes
_MAX_OGG_CHANNELS = 255
_DEFAULT_LEVELS = {"VORBIS": 0.2, "OPUS": 0.65, "MPEG_LAYER_III": 0.1}  # libsndfile's compression level; 0 is the best
_OPUS_CHANNEL_BITRATES = (6000, 256_000)  # at the compression levels 1 and 0
_MIN_MP3_CHANNEL_BITRATE = 96_000  # when re-encoding: a second generation at a low bitrate is audible
_MP3_KILOBIT_RATES = {  # by the minimum sample rate of MPEG-1, MPEG-2 and MPEG-2.5
    32000: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    16000: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    0: (8, 16, 24, 32, 40, 48, 56, 64),
}


@dataclass(frozen=True)
class Encoding:
    """The arguments of libsndfile's encoder."""

    container: str
    subtype: str
    sample_rate: int
    channel_count: int
    compression_level: float | None = None
    bitrate_mode: Literal["CONSTANT"] | None = None

    @property
    def is_lossy(self) -> bool:
        """Return whether the subtype is a perceptual codec."""
        return self.subtype in _DEFAULT_LEVELS

    def open_file(self, file: Path | IO[bytes]) -> soundfile.SoundFile:
        """Open `file` for writing."""
        return soundfile.SoundFile(
            encode_path(file) if isinstance(file, Path) else file,
            "w",
            self.sample_rate,
            self.channel_count,
            self.subtype,
            format=self.container,
            compression_level=self.compression_level,
            bitrate_mode=self.bitrate_mode,
        )


def select_encoding(audio: AudioMetadata, sample_rate: int, suffix: str, options: WriteOptions) -> Encoding:
    """Return the encoding of an output with `suffix` that is closest to that of the input, or raise FileFormatError."""
    channel_count = audio.source.shape[1]
    container = _CONTAINER_BY_SUFFIX.get(suffix, suffix[1:].upper())
    if container == "WAV" and audio.container in ("WAVEX", "RF64"):
        container = audio.container
    elif container == "WAV" and audio.header.speakers and channel_count > 2:
        container = "WAVEX"
    subtype = _select_subtype(audio, container, suffix, options)
    if math.prod(audio.source.shape) * BIT_DEPTHS.get(subtype, 0) // 8 > _MAX_32_BIT_SIZE:
        if container == "AIFF":
            raise FileFormatError("exceeds the limit of 4 GB for AIFF; write .wav or .flac")
        container = "RF64" if container in ("WAV", "WAVEX") else container
    encoding = Encoding(container, subtype, sample_rate, channel_count, _DEFAULT_LEVELS.get(subtype))
    if not _is_supported(encoding):
        raise FileFormatError(f"{suffix} cannot store {channel_count} channels at {sample_rate} Hz; write .wav")
    if options.bitrate and not encoding.is_lossy:
        raise FileFormatError(f"--bitrate applies to lossy audio, but {suffix} is lossless")
    bitrate = options.bitrate or audio.bitrate
    return _apply_bitrate(encoding, bitrate, bool(options.bitrate)) if encoding.is_lossy and bitrate else encoding


def _select_subtype(audio: AudioMetadata, container: str, suffix: str, options: WriteOptions) -> str:
    if options.dtype is not None:
        subtype = SUBTYPE_BY_DTYPE.get(options.dtype.name)
        if subtype is None or not soundfile.check_format(container, subtype):
            raise FileFormatError(f"{suffix} cannot store {options.dtype.name} samples; write a float32 .wav")
        return subtype
    if container == "MP3":
        return "MPEG_LAYER_III"
    if container == "OGG":
        return "OPUS" if suffix == ".opus" or audio.subtype == "OPUS" else "VORBIS"
    bit_depth = BIT_DEPTHS.get(audio.subtype, 16)
    candidates = [audio.subtype] if audio.subtype in BIT_DEPTHS else []  # ADPCM and GSM blocks would pad the end
    candidates += ["PCM_S8", "PCM_U8"] if bit_depth == 8 else ["PCM_24" if bit_depth > 16 else "PCM_16"]
    return next(subtype for subtype in candidates if soundfile.check_format(container, subtype))


def _is_supported(encoding: Encoding) -> bool:
    if encoding.container == "OGG" and (
        encoding.sample_rate > _MAX_VORBIS_RATE or encoding.channel_count > _MAX_OGG_CHANNELS
    ):
        return False
    try:
        _encode_one_sample(encoding)
    except soundfile.LibsndfileError:
        return False
    return True


def _encode_one_sample(encoding: Encoding) -> IO[bytes]:
    buffer = io.BytesIO()
    with encoding.open_file(buffer) as file:
        file.write(np.zeros((1, encoding.channel_count)))
    return buffer


def _apply_bitrate(encoding: Encoding, bitrate: int, is_explicit: bool) -> Encoding:
    """Return `encoding` at `bitrate` if the user chose it; otherwise at least at that bitrate and the default one."""
    if encoding.subtype == "MPEG_LAYER_III":
        rates = 1000 * np.array(next(v for k, v in _MP3_KILOBIT_RATES.items() if encoding.sample_rate >= k))
        if is_explicit and bitrate not in rates:
            choices = ", ".join(f"{rate // 1000}k" for rate in rates)
            raise FileFormatError(f"--bitrate of MP3 at {encoding.sample_rate} Hz must be one of {choices}")
        if not is_explicit:  # a measured bitrate includes the padding and the length frame
            bitrate = max(round(0.97 * bitrate), _MIN_MP3_CHANNEL_BITRATE * encoding.channel_count)
        rate = rates[min(np.searchsorted(rates, bitrate), len(rates) - 1)]
        level = min(0.999, (rates[-1] - rate) / (rates[-1] - rates[0]))
        return replace(encoding, compression_level=float(level), bitrate_mode="CONSTANT")

    levels = np.linspace(1, 0, 11)
    if encoding.subtype == "OPUS":
        rates = np.linspace(*_OPUS_CHANNEL_BITRATES, len(levels)) * encoding.channel_count
    else:  # libsndfile sets only the quality of Vorbis, from which the encoder derives a nominal bitrate
        trials = (_encode_one_sample(replace(encoding, compression_level=level)) for level in levels.tolist())
        rates = np.array(list(map(ogg.read_nominal_bitrate, trials)))
    if not rates.all():
        if is_explicit:
            raise FileFormatError(f"Vorbis has no nominal bitrate at {encoding.sample_rate} Hz; omit --bitrate")
        return replace(encoding, compression_level=0.0)
    if is_explicit and not 0.95 * rates[0] <= bitrate <= 1.05 * rates[-1]:
        raise FileFormatError(
            f"--bitrate of {encoding.subtype.title()} with {encoding.channel_count} channels at {encoding.sample_rate} "
            f"Hz must be from {rates[0] / 1000:.0f}k to {rates[-1] / 1000:.0f}k, got {bitrate / 1000:g}k"
        )
    level = float(np.interp(bitrate, rates, levels))
    return replace(encoding, compression_level=level if is_explicit else min(level, _DEFAULT_LEVELS[encoding.subtype]))
