"""The table of file formats, and reading and writing by suffix and signature."""

import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Literal, Protocol, cast

import numpy as np

from circlet.io.signal_file import (
    FileFormatError,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
    report_dropped,
    report_note,
)
from circlet.utils.shell import format_command, import_extra

SIGNATURE_SIZE = 2048  # bytes at the start of a file that identify its format
FormatKind = Literal["image", "array", "audio", "video", "table"]


class FormatModule(Protocol):
    """The functions of a module that implements a format. A read-only format has only `read_signal`."""

    def read_signal(self, path: Path, options: ReadOptions) -> SignalFile:
        """Read the file at `path`. Raise FileFormatError for a cause that the user can act on."""

    def check_writable(self, signal: SignalFile, suffix: str, options: WriteOptions) -> None:
        """Raise FileFormatError if a file with `suffix` cannot store `signal`. Do not read the samples."""

    def write_signal(self, path: Path, signal: SignalFile, options: WriteOptions) -> None:
        """Write `signal` to `path` atomically, and report the metadata that is not preserved."""


@dataclass(frozen=True)
class FileFormat:
    """A file format, whose module is imported on first use.

    Attributes
    ----------
    name
        The name in messages.
    kind
        What the format stores. A "video" format is any container of audio and video streams.
    module_name
        The `FormatModule`, relative to `circlet.io`.
    suffixes
        Lowercase suffixes, with the default first.
    signatures
        By suffix, a regular expression that matches the start of a file.
    extra
        The extra that installs the module's dependencies.
    is_writable
        Whether the module writes the format.
    """

    name: str
    kind: FormatKind
    module_name: str
    suffixes: tuple[str, ...]
    signatures: dict[str, bytes]
    extra: str | None = None
    is_writable: bool = True

    def read_signal(self, path: Path, options: ReadOptions) -> SignalFile:
        """Read `path`, and raise FileFormatError if the decoder fails."""
        module = self._load_module()
        try:
            return module.read_signal(path, options)
        except (FileFormatError, MemoryError, PermissionError, ImportError):
            raise
        except Exception as error:  # decoders raise many exception types on invalid input
            raise FileFormatError(
                f"file is truncated or is not a valid {self.name} file ({error or type(error).__name__}); "
                "copy or export it again, or correct its extension"
            ) from error

    def check_writable(self, signal: SignalFile, suffix: str, options: WriteOptions) -> None:
        """Raise FileFormatError if a file of this format with `suffix` cannot store `signal`."""
        is_audio = signal.sample_rate is not None
        if is_audio and self.kind not in ("audio", "video"):
            raise FileFormatError(f"is audio, which {suffix} cannot store; write .wav or .flac")
        if not is_audio and self.kind == "audio":
            raise FileFormatError(f"is not audio, so {suffix} cannot store it; give the output the input's extension")
        self._load_module().check_writable(_apply_dtype(signal, options), suffix, options)

    def write_signal(self, path: Path, signal: SignalFile, options: WriteOptions) -> None:
        """Write `signal` to `path` atomically."""
        self._load_module().write_signal(path, _apply_dtype(signal, options), options)

    def _load_module(self) -> FormatModule:
        name = f"circlet.io.{self.module_name}"
        return cast(FormatModule, import_extra(name, self.extra, self.name) if self.extra else import_module(name))


def _apply_dtype(signal: SignalFile, options: WriteOptions) -> SignalFile:
    if options.dtype is None:
        return signal
    if signal.stored_dtype.kind == "c" and options.dtype.kind != "c":
        raise FileFormatError(f"has complex samples, which {options.dtype} cannot store; omit --dtype")
    extra_signals = tuple(_apply_dtype(extra, options) for extra in signal.extra_signals)
    return replace(signal, stored_dtype=options.dtype, extra_signals=extra_signals)


def _split_suffixes(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_DICOM = FileFormat("DICOM", "image", "image.dicom", (".dcm", ".dicom", ".ima"), {".dcm": rb".{128}DICM"}, "medical")
_PNM_SIZE = rb"((\s|#[^\r\n]*+)++\d++){2}\s"

# The first matching signature identifies a file: DICOM may start with a TIFF header, and AVIF with that of MP4.
FORMATS = (
    _DICOM,
    FileFormat(
        "camera RAW",
        "image",
        "image.raw",
        _split_suffixes(
            ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .raf .orf .rw2 .rwl .pef .srw .iiq .3fr .erf .mrw .x3f"
        ),
        {
            ".cr2": rb"II\*\0....CR\x02",
            ".cr3": rb"....ftypcrx ",
            ".raf": rb"FUJIFILMCCD-RAW",
            ".orf": rb"IIR[OS]|MMOR",
            ".rw2": rb"IIU\0",
        },
        extra="raw",
        is_writable=False,
    ),
    FileFormat(
        "FITS",
        "image",
        "image.fits",
        _split_suffixes(".fits .fit .fts .fits.gz .fit.gz .fts.gz .fits.fz .fit.fz .fz"),
        {".fits": rb"SIMPLE  = "},
        extra="astro",
    ),
    FileFormat(
        "NIfTI",
        "image",
        "image.nifti",
        (".nii", ".nii.gz"),
        {".nii": rb"(\x5c\x01\0\0|\0\0\x01\x5c).{340}n\+1\0|....n\+2\0\r\n"},
        extra="medical",
    ),
    FileFormat("AVIF", "image", "image.avif", (".avif",), {".avif": rb"....ftyp(mif1.{4}(....){,6})?avi[fs]"}),
    FileFormat("JPEG XL", "image", "image.jpeg_xl", (".jxl",), {".jxl": rb"\xff\x0a|\0\0\0\x0cJXL "}),
    FileFormat(
        "JPEG 2000",
        "image",
        "image.jpeg2000",
        _split_suffixes(".jp2 .jpx .jpf .j2k .j2c"),
        {".jp2": rb"\0\0\0\x0cjP  ", ".j2k": rb"\xff\x4f\xff\x51"},
    ),
    FileFormat(
        "PNM",
        "image",
        "image.pnm",
        _split_suffixes(".pnm .pbm .pgm .ppm .pfm"),
        {
            ".pbm": rb"P[14]" + _PNM_SIZE,
            ".pgm": rb"P[25]" + _PNM_SIZE,
            ".ppm": rb"P[36]" + _PNM_SIZE,
            ".pfm": rb"P[Ff]" + _PNM_SIZE,
        },
    ),
    FileFormat("PNG", "image", "image.png", (".png",), {".png": rb"\x89PNG"}),
    FileFormat("JPEG", "image", "image.jpeg", (".jpg", ".jpeg", ".jpe", ".jfif"), {".jpg": rb"\xff\xd8\xff"}),
    FileFormat("WebP", "image", "image.webp", (".webp",), {".webp": rb"RIFF....WEBP"}),
    FileFormat("BMP", "image", "image.bmp", (".bmp",), {".bmp": rb"BM....\0\0\0\0"}),
    FileFormat("TIFF", "image", "image.tiff", (".tif", ".tiff", ".btf"), {".tif": rb"II[*+]\0|MM\0[*+]"}),
    FileFormat("NumPy", "array", "npy", (".npy",), {".npy": rb"\x93NUMPY"}),
    FileFormat("Zarr", "array", "zarr", (".zarr",), {}, extra="dask"),
    FileFormat(
        "audio",
        "audio",
        "audio.sndfile",
        _split_suffixes(".wav .wave .flac .ogg .oga .opus .mp3 .aiff .aif .aifc .w64 .rf64 .caf .au"),
        {
            ".wav": rb"(RIFF|RF64)....WAVE",
            ".w64": rb"riff\x2e\x91\xcf\x11",
            ".aiff": rb"FORM....AIF",
            ".flac": rb"fLaC",
            ".opus": rb"OggS.{24}OpusHead",
            ".ogg": rb"OggS",
            ".mp3": rb"ID3[\x02-\x04]",
            ".caf": rb"caff\0\x01",
            ".au": rb"\.snd\0\0",
        },
    ),
    FileFormat(
        "MP4, Matroska or other container",
        "video",
        "video.container",
        _split_suffixes(".mp4 .m4a .m4b .m4v .mov .3gp .mkv .mka .webm .avi .nut .y4m .aac .wma .amr .ac3 .ape .wv"),
        {
            ".m4a": rb"....ftypM4[AB] ",
            ".mov": rb"....ftypqt  ",
            ".mp4": rb"....ftyp(?!hei[cx]|mif1|avi[fs]|crx )",
            ".webm": rb"\x1a\x45\xdf\xa3.{,40}webm",
            ".mkv": rb"\x1a\x45\xdf\xa3",
            ".avi": rb"RIFF....AVI ",
            ".nut": rb"nut/multimedia container",
            ".y4m": rb"YUV4MPEG2 ",
        },
        extra="video",
    ),
    FileFormat("table", "table", "table.delimited", (".csv", ".tsv", ".txt"), {}),
)

_FORMAT_BY_SUFFIX = {suffix: file_format for file_format in FORMATS for suffix in file_format.suffixes}
_COMMON_SUFFIXES = ".png .jpg .tif .webp .fits .nii .dcm .npy .zarr .wav .flac .ogg .mp3 .m4a .mp4 .mkv .csv .tsv"
_CONVERSION_HINTS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save the sheet as CSV"),
    **dict.fromkeys((".gif", ".heic", ".heif", ".psd", ".exr", ".czi", ".nd2", ".lif"), "export it as TIFF or PNG"),
}
_SIGNATURES = {
    **{suffix: pattern for file_format in FORMATS for suffix, pattern in file_format.signatures.items()},
    ".gif": rb"GIF8[79]a",
    ".heic": rb"....ftyp(hei[cx]|mif1)",
    ".xlsx": rb"PK\x03\x04.{26}(\[Content_Types|xl/|_rels/|docProps/)",
}


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, with both parts of a suffix such as ``.nii.gz``."""
    compound_suffix = "".join(path.suffixes[-2:]).lower()
    return compound_suffix if compound_suffix in _FORMAT_BY_SUFFIX else path.suffix.lower()


def get_format(path: Path) -> FileFormat | None:
    """Return the format that the suffix of `path` names, or None."""
    return _FORMAT_BY_SUFFIX.get(get_suffix(path))


def get_format_by_suffix(suffix: str) -> FileFormat:
    """Return the format that has the lowercase `suffix`."""
    return _FORMAT_BY_SUFFIX[suffix]


def get_output_suffix(path: Path) -> str:
    """Return the default output suffix for the input `path`: its own, or ``.tif`` if its format is read-only."""
    file_format = get_format(path)
    if file_format is None:
        return path.suffix
    return path.name[-len(get_suffix(path)) :] if file_format.is_writable else ".tif"


def is_signal_file(path: Path) -> bool:
    """Return whether `path` names a signal, even in a format that must be converted first, or is a DICOM file."""
    return _has_signal_suffix(path) or is_dicom_file(path)


def is_signal_directory(path: Path) -> bool:
    """Return whether `path` is a directory that stores one signal: a Zarr store or a DICOM series."""
    return path.is_dir() and (get_suffix(path) == ".zarr" or _is_dicom_series(path))


def match_signature(header: bytes) -> str | None:
    """Return the suffix that `header`, the first `SIGNATURE_SIZE` bytes of a file, identifies, or None."""
    if header.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):
            inner_suffix = match_signature(zlib.decompressobj(wbits=31).decompress(header, 512))
            return f"{inner_suffix}.gz" if f"{inner_suffix}.gz" in _FORMAT_BY_SUFFIX else None
    return next((suffix for suffix, pattern in _SIGNATURES.items() if re.match(pattern, header, re.DOTALL)), None)


def read_signal(path: Path, options: ReadOptions | None = None) -> SignalFile:
    """Read the file or signal directory at `path`.

    Raises
    ------
    FileFormatError
        If the file is invalid, too large or of an unsupported format. The message does not name the file.
    ModuleNotFoundError
        If the format requires an extra that is not installed.
    """
    suffix = _identify_suffix(path)
    if suffix not in _FORMAT_BY_SUFFIX:
        hint = _CONVERSION_HINTS.get(suffix, f"it reads {_COMMON_SUFFIXES} and more")
        raise FileFormatError(f"circlet does not read {suffix or 'such'} files; {hint}")
    return replace(_FORMAT_BY_SUFFIX[suffix].read_signal(path, options or ReadOptions()), source_suffix=suffix)


def check_output_suffix(path: Path) -> None:
    """Raise FileFormatError unless the suffix of `path` names a writable format."""
    _get_writable_format(get_suffix(path))


def check_writable(signal: SignalFile, path: Path, options: WriteOptions | None = None) -> None:
    """Raise FileFormatError if `write_signal` would reject `signal` once it is upscaled by its `scale_factor`."""
    if signal.scale_factor != 1 and isinstance(signal.samples, np.ndarray):
        shape = signal.compute_scaled_shape(signal.scale_factor)
        check_size(shape)
        signal = replace(signal, samples=np.broadcast_to(signal.samples.dtype.type(0), shape))
    suffix = _select_output_suffix(signal, path)
    _get_writable_format(suffix).check_writable(signal, suffix, options or WriteOptions())


def write_signal(path: Path, signal: SignalFile, options: WriteOptions | None = None) -> None:
    """Write `signal` atomically, in the format that the suffix of `path` names."""
    suffix = _select_output_suffix(signal, path)
    file_format = _get_writable_format(suffix)
    file_format.check_writable(signal, suffix, options or WriteOptions())
    if signal.extra_signals and file_format is not _FORMAT_BY_SUFFIX.get(signal.source_suffix):
        report_dropped(suffix, [f"all but the first of its {len(signal.extra_signals) + 1} images"])
        signal = replace(signal, extra_signals=())
    file_format.write_signal(path, signal, options or WriteOptions())


def format_ffmpeg_command(path: Path) -> str:
    """Return the command that converts the recording at `path` to WAV."""
    output_name = "converted.wav" if get_suffix(path) == ".wav" else path.with_suffix(".wav").name
    # Without a directory, ffmpeg parses "-a.wav" as an option and "10:30.wav" as a URL.
    names = [
        f"{os.curdir}{os.sep}{name}" if re.match(r"-|[\w+.-]{2,}:", name) else name for name in (str(path), output_name)
    ]
    return format_command(["ffmpeg", "-i", *names])


def _has_signal_suffix(path: Path) -> bool:
    return get_suffix(path) in _FORMAT_BY_SUFFIX or get_suffix(path) in _CONVERSION_HINTS


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` is a file with the DICOM signature, other than a media index."""
    if not path.is_file() or path.name.upper() == "DICOMDIR" or path.name.startswith("."):
        return False
    with suppress(OSError), path.open("rb") as file:
        return match_signature(file.read(SIGNATURE_SIZE)) == ".dcm"
    return False


def _is_dicom_series(directory: Path) -> bool:
    """Return whether `directory` has no subdirectory, and its signal files are the slices of one DICOM series."""
    paths = []
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir() or (_has_signal_suffix(path) and get_suffix(path) not in (*_DICOM.suffixes, ".txt")):
            return False
        if is_dicom_file(path):
            paths.append(path)
    if len(paths) < 2:
        return False
    try:
        module = import_module("circlet.io.image.dicom")
    except ModuleNotFoundError:
        return True  # reading it gives the install command, once
    return bool(module.is_series(paths))


def _get_writable_format(suffix: str) -> FileFormat:
    file_format = _FORMAT_BY_SUFFIX.get(suffix)
    if file_format is None or not file_format.is_writable:
        raise FileFormatError(f"circlet does not write {suffix or 'such'} files; use one of {_COMMON_SUFFIXES}")
    return file_format


def _select_output_suffix(signal: SignalFile, path: Path) -> str:
    """Return the suffix of `path`, except for DICOM, whose files and directories have arbitrary names."""
    return ".dcm" if signal.source_suffix == ".dcm" and not _has_signal_suffix(path) else get_suffix(path)


def _identify_suffix(path: Path) -> str:
    """Return the suffix that matches the contents. Browsers often save images under another image suffix."""
    suffix = get_suffix(path)
    if path.is_dir():
        return ".dcm" if suffix != ".zarr" and _is_dicom_series(path) else suffix
    with path.open("rb") as file:
        header = file.read(SIGNATURE_SIZE)
    if not header:
        raise FileFormatError("is empty (0 bytes); copy or export it again")
    detected_suffix = match_signature(header) or suffix
    named_format = _FORMAT_BY_SUFFIX.get(suffix)
    detected_format = _FORMAT_BY_SUFFIX.get(detected_suffix)
    if suffix in _CONVERSION_HINTS or detected_format is named_format:
        return suffix
    message = f"is a {detected_suffix} file despite its name"
    if detected_format is None:
        raise FileFormatError(f"{message}; {_CONVERSION_HINTS[detected_suffix]}")
    if named_format is None:
        return detected_suffix
    if named_format.kind == "video" and detected_format.kind == "audio":  # an ID3 tag precedes ADTS too
        return suffix
    if not named_format.is_writable and detected_suffix == ".tif":  # most RAW formats are based on TIFF
        return suffix
    if named_format.kind == detected_format.kind == "image":
        report_note(message)
        return detected_suffix
    raise FileFormatError(f"{message}; change its extension to {detected_suffix}")
