"""FITS. Each science image is a signal; every other header and data unit (HDU) is copied byte for byte."""

import gzip
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

import circlet
from circlet.io.encoding import SampleEncoding
from circlet.io.image.fits_wcs import scale_wcs
from circlet.io.output import open_output_file
from circlet.io.signal_file import (
    SPATIAL_AXES,
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
    report_dropped,
    report_note,
    sort_axes,
)
from circlet.utils.axes import CHANNEL_COUNT_RANGE
from circlet.utils.types import Array, DType

ImageHDU: TypeAlias = fits.PrimaryHDU | fits.ImageHDU

_BLOCK_SIZE = 2880
_GZIP_SIGNATURE = b"\x1f\x8b"
# Uncertainties, weights, flags and calibration maps that accompany a science image.
_AUXILIARY_NAME = re.compile(
    r"(?<![A-Z])(ERR(OR|S)?|UNC(ERT\w*)?|I?VAR(IANCE)?|INVVAR|STAT|SIG(MA)?|STD(DEV)?|RMS|NOISE|WHT|WEIGHTS?|WT|DQ|QUAL"
    r"(ITY)?|FLAGS?|MASK|MSK|BPM|CON|CTX|AREA|SAMP|TIME|EXP(MAP|OSURE|TIME)?|COV(ERAGE)?|SEG\w*|PSF|WAVE\w*|WCSDVARR"
    r"|D2IMARR|ICCPROFILE)(?![A-Z])"
)
_PREVIEW_NAME = re.compile(r"THUMB|PREVIEW")
_BATCH_AXIS_TYPE = re.compile(r"TIME|UTC|TAI|TDB|TT|MJD|STOKES")
_TRUNCATION_MESSAGE = "a header or data unit is incomplete"


@dataclass(frozen=True)
class FitsUnit:
    """The name and the bytes of an HDU, which are None for a signal."""

    name: str
    data: bytes | None


@dataclass(frozen=True)
class FitsMetadata(FileMetadata):
    """The header of the HDU at `index` among `units`, and for tile compression its algorithm and tile shape."""

    header: fits.Header
    encoding: SampleEncoding
    index: int = 0
    units: tuple[FitsUnit, ...] = (FitsUnit("PRIMARY", None),)
    compression: tuple[str, tuple[int, ...] | None] | None = None

    def list_fields(self) -> list[str]:
        """Return the header, and the names of the extensions that are not signals."""
        return ["FITS header and WCS", *(f"HDU {unit.name}" for unit in self.units[1:] if unit.data)]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read the science images in physical units, with NaN for blank pixels, and with the last FITS axis first."""
    with _open_units(path) as hdus:
        indices = _select_images(hdus)
        shapes = [hdus[index].shape for index in indices]
        check_size(shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),))
        locations = [hdus.fileinfo(index) for index in range(len(hdus))]
        check_size((sum(location["datSpan"] for location in locations) // 8,))
    data = path.read_bytes()
    if data.startswith(_GZIP_SIGNATURE):
        data = gzip.decompress(data)
    ends = [location["datLoc"] + location["datSpan"] for location in locations]
    with _open_units(io.BytesIO(data), disable_image_compression=True) as stored:
        data_end = locations[-1]["datLoc"] + stored[-1].size  # some programs omit the final padding
    if data_end > len(data) or data[ends[-1] :].startswith(b"XT"):
        raise EOFError(_TRUNCATION_MESSAGE)
    data = data.ljust(ends[-1], b"\0")
    with _open_units(io.BytesIO(data)) as hdus:
        units = tuple(
            FitsUnit(hdu.name or str(index), None if index in indices else data[location["hdrLoc"] : end])
            for index, (hdu, location, end) in enumerate(zip(hdus, locations, ends, strict=True))
        )
        first, *others = (
            _read_image(hdus[index], index, units, options.axes if len(shape) == len(shapes[0]) else None)
            for index, shape in zip(indices, shapes, strict=True)
        )
    return replace(first, extra_signals=tuple(others))


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError for complex samples and for too many samples."""
    if signal.stored_dtype.kind == "c":
        raise FileFormatError(f"{suffix} cannot store complex samples; write .npy or .tif")
    check_size(signal.samples.shape)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write the images with their headers, scaling and compression, and a HISTORY card."""
    suffix = path.suffix.lower()
    if not isinstance(signal.metadata, FitsMetadata):
        signal = _convert_foreign_signal(signal)
    assert isinstance(signal.metadata, FitsMetadata)
    units = signal.metadata.units
    encoded = {
        part.metadata.index: _encode_image(part, part.metadata, options, is_compressed=suffix == ".fz")
        for part in (signal, *signal.extra_signals)
        if isinstance(part.metadata, FitsMetadata)
    }
    previews = [index for index, unit in enumerate(units) if unit.data and index and _PREVIEW_NAME.search(unit.name)]
    report_dropped(".fits", [f"HDU {units[index].name}" for index in previews])
    if names := [unit.name for index, unit in enumerate(units) if index and unit.data and index not in previews]:
        report_note(f"HDUs that are not science images were copied unchanged: {', '.join(dict.fromkeys(names))}")
    with open_output_file(path) as file:
        file.writelines(
            encoded.get(index) or unit.data or b"" for index, unit in enumerate(units) if index not in previews
        )


@contextmanager
def _open_units(source: Path | io.BytesIO, **options: bool) -> Iterator[fits.HDUList]:
    with _ignore_verification(), fits.open(source, memmap=False, do_not_scale_image_data=True, **options) as hdus:
        yield hdus


@contextmanager
def _ignore_verification() -> Iterator[None]:
    """Ignore Astropy's warnings about nonstandard cards, which are copied as they are."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        yield


def _select_images(hdus: fits.HDUList) -> list[int]:
    """Return the indices of the science images, or else of the spectra, or else of the first auxiliary image."""
    images = [
        index
        for index, hdu in enumerate(hdus)
        if isinstance(hdu, ImageHDU) and not isinstance(hdu, fits.GroupsHDU) and hdu.shape and math.prod(hdu.shape)
    ]
    if not images:
        raise FileFormatError("contains no image HDU; export a table as CSV")
    science = [
        index
        for index in images
        if not (_AUXILIARY_NAME.search(hdus[index].name.upper()) or _PREVIEW_NAME.search(hdus[index].name.upper()))
    ]
    return [index for index in science if len(hdus[index].shape) > 1] or science or images[:1]


def _read_image(hdu: ImageHDU, index: int, units: tuple[FitsUnit, ...], user_axes: str | None) -> SignalFile:
    header = hdu.header.copy()
    stored = np.asarray(hdu.data)
    stored = stored.astype(stored.dtype.newbyteorder("="))
    blank = header.get("BLANK") if header["BITPIX"] > 0 else None
    encoding = SampleEncoding(
        stored.dtype, header.get("BSCALE", 1), header.get("BZERO", 0), blank if isinstance(blank, int) else None
    )
    shifted_dtype = _flip_signedness(stored.dtype)
    if stored.dtype.kind in "iu" and (encoding.slope, encoding.intercept) == (1, _get_zero(shifted_dtype)):
        stored = _flip_sign_bit(stored)
        nodata = None if encoding.nodata is None else int(encoding.nodata) + _get_zero(shifted_dtype)
        encoding = SampleEncoding(stored.dtype, nodata=nodata)
    compression = (hdu.compression_type, hdu.tile_shape) if isinstance(hdu, fits.CompImageHDU) else None
    samples = encoding.decode(stored)
    metadata = FitsMetadata(header, encoding, index, units, compression)
    return SignalFile(samples, user_axes or _infer_axes(header, samples.shape), samples.dtype, metadata)


def _infer_axes(header: fits.Header, shape: tuple[int, ...]) -> str:
    """Return the axis letters. The first long axis after X and Y is Z, unless it is time or polarization."""
    letters = ""
    for number, length in enumerate(reversed(shape), 1):
        if length == 1 or (number > 2 and _BATCH_AXIS_TYPE.match(str(header.get(f"CTYPE{number}", "")))):
            letters += "T"
        elif number <= 2 or not set(letters) & set(SPATIAL_AXES):
            letters += "Y" if "X" in letters else "X"
        elif length < CHANNEL_COUNT_RANGE.stop:
            letters += "T" if "C" in letters else "C"
        else:
            letters += "T" if "Z" in letters else "Z"
    return letters[::-1] if "X" in letters else letters[1:] + "X"


def _flip_signedness(dtype: DType) -> DType:
    return np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")


def _flip_sign_bit(values: Array) -> Array:
    """Return integer `values` in the type of the other signedness, shifted by half the range."""
    unsigned = values.view(f"u{values.itemsize}")
    return (unsigned ^ unsigned.dtype.type(1 << (8 * values.itemsize - 1))).view(_flip_signedness(values.dtype))


def _get_zero(dtype: DType) -> int:
    """Return the BZERO with which FITS stores `dtype`: it has only unsigned bytes and signed wider integers."""
    if dtype == np.int8:
        return -128
    return 1 << (8 * dtype.itemsize - 1) if dtype.kind == "u" and dtype.itemsize > 1 else 0


def _convert_foreign_signal(signal: SignalFile) -> SignalFile:
    """Return a signal from another format with the axis order and metadata of a plain FITS image."""
    samples = signal.load_samples()
    axes = signal.axes
    if signal.metadata is not None:
        report_dropped(".fits", signal.metadata.list_fields())
        samples, axes = sort_axes(samples, axes, "TCZYX")
    metadata = FitsMetadata(fits.PrimaryHDU().header, SampleEncoding(signal.stored_dtype))
    return SignalFile(samples, axes, signal.stored_dtype, metadata)


def _encode_image(signal: SignalFile, metadata: FitsMetadata, options: WriteOptions, is_compressed: bool) -> bytes:
    """Return the HDU of `signal`, preceded by an empty primary HDU if the primary one becomes compressed."""
    values = signal.load_samples()
    encoding = metadata.encoding
    if options.dtype is not None:
        encoding = SampleEncoding(options.dtype, nodata=encoding.nodata if options.dtype.kind != "f" else None)
    dtype = {"bool": np.uint8, "float16": np.float32}.get(encoding.dtype.name, encoding.dtype.name)
    encoding = replace(encoding, dtype=np.dtype(dtype)).fit_range(values)
    stored = encoding.encode(values)
    zero = _get_zero(stored.dtype)
    stored = _flip_sign_bit(stored) if zero else stored
    header = metadata.header.copy()
    if signal.scale_factor != 1:
        factors = [signal.scale_factor if letter in SPATIAL_AXES else 1 for letter in reversed(signal.axes)]
        scale_wcs(header, factors)
    scaling = {
        "BSCALE": encoding.slope if encoding.slope != 1 else None,
        "BZERO": encoding.intercept + zero * encoding.slope or None,
        "BLANK": int(encoding.nodata or 0) - zero if encoding.can_store_nodata() else None,
    }
    _update_header(header, stored, values, scaling)
    with _ignore_verification():
        if metadata.compression or is_compressed:
            encoded = _compress_image(header, stored, metadata.compression or ("RICE_1", None))
            return encoded if metadata.index == 0 else encoded[_BLOCK_SIZE:]
        return _serialize_image(header, stored)


def _update_header(header: fits.Header, stored: Array, values: Array, scaling: dict[str, float | None]) -> None:
    """Make `header` describe the array `stored`. Cards that keep their value keep their text."""
    cards: dict[str, float | None] = {
        "BITPIX": stored.itemsize * (-8 if stored.dtype.kind == "f" else 8),
        "NAXIS": stored.ndim,
    }
    previous_key = "NAXIS"
    for number, length in enumerate(reversed(stored.shape), 1):
        if f"NAXIS{number}" not in header:
            header.set(f"NAXIS{number}", length, after=previous_key)
        previous_key = f"NAXIS{number}"
        cards[previous_key] = length
    if np.isfinite(values).any():
        reductions = {"DATAMIN": np.min, "DATAMAX": np.max}
        cards |= {
            key: float(reduce(values[np.isfinite(values)])) for key, reduce in reductions.items() if key in header
        }
    defaults = {"BSCALE": 1, "BZERO": 0}
    for key, value in (cards | scaling).items():
        if value is None and header.get(key) != defaults.get(key):
            header.remove(key, ignore_missing=True)
        elif value is not None and header.get(key) != value:
            header[key] = value
    header.add_history(f"Processed with circlet {circlet.__version__}")


def _serialize_image(header: fits.Header, stored: Array) -> bytes:
    data = stored.astype(stored.dtype.newbyteorder(">")).tobytes()
    data += bytes(-len(data) % _BLOCK_SIZE)
    if "CHECKSUM" in header or "DATASUM" in header:
        hdu_type = fits.PrimaryHDU if "SIMPLE" in header else fits.ImageHDU
        hdu = hdu_type.fromstring(header.tostring().encode("ascii", "replace") + data, do_not_scale_image_data=True)
        hdu.add_checksum()
        header = hdu.header
    return header.tostring().encode("ascii", "replace") + data


def _compress_image(header: fits.Header, stored: Array, compression: tuple[str, tuple[int, ...] | None]) -> bytes:
    """Return an empty primary HDU and a losslessly tile-compressed image."""
    algorithm, tile_shape = compression
    is_gzip_required = stored.dtype.kind == "f" or stored.itemsize == 8
    if (is_gzip_required and not algorithm.startswith("GZIP")) or algorithm == "PLIO_1":
        if tile_shape is not None:
            report_note(f"{algorithm} was replaced by GZIP_2 compression, which is lossless for these samples")
        algorithm = "GZIP_2"
    hdu = fits.CompImageHDU(stored, header.copy(), compression_type=algorithm, tile_shape=tile_shape, quantize_level=0)
    for key in set(header) & {"BSCALE", "BZERO", "BLANK"}:
        hdu.header[key] = header[key]
    file = io.BytesIO()
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(file, output_verify="ignore", checksum="CHECKSUM" in header)
    return file.getvalue()
