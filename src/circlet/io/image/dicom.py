"""DICOM files, and directories that hold one series. The output is a derived image with new UIDs."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, encaps, pixels, uid

from circlet.io import registry
from circlet.io.encoding import SampleEncoding
from circlet.io.image import dicom_derived
from circlet.io.image.dicom_geometry import Frame, arrange_frames, build_affine
from circlet.io.output import open_output_directory
from circlet.io.signal_file import (
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_size,
    report_dropped,
    report_note,
)
from circlet.io.units import convert_to_micrometers
from circlet.utils.axes import CHANNEL_COUNT_RANGE
from circlet.utils.files import write_atomically
from circlet.utils.types import Array, FloatArray

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SERIES_KEYWORDS = (
    "SeriesInstanceUID",
    "NumberOfFrames",
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "PhotometricInterpretation",
)
_MAX_LENGTH = 2**16 - 1
# pydicom decodes these only through plugins that are GPL or not dependencies.
_DECODERS = {
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit), imagecodecs.jpeg_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys((uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL), imagecodecs.jpeg2k_decode),
}


@dataclass(frozen=True)
class DicomMetadata(FileMetadata):
    """The attributes of a file or a series.

    Attributes
    ----------
    datasets
        The dataset of each file without its pixel data, in the order of the samples.
    file_names
        The name of each file of a series; empty for a single file.
    encodings
        The encoding of each frame.
    frame_shape
        The shape of the axes before the rows, as read.
    slice_step
        The displacement between slices, or None if the frames are not a volume.
    """

    datasets: tuple[Dataset, ...]
    file_names: tuple[str, ...]
    encodings: tuple[SampleEncoding, ...]
    frame_shape: tuple[int, ...]
    slice_step: FloatArray | None

    def get_white_level(self) -> float | None:
        """Return the largest stored value of a color image. Gray values are measurements."""
        stored_range = self.encodings[0].stored_range
        return stored_range[1] if stored_range and _is_color(self.datasets[0]) else None

    def get_voxel_size(self) -> dict[str, float]:
        """Return the pixel spacing and the distance between slices."""
        spacing = Frame(self.datasets[0]).get_spacing()
        sizes = {} if spacing is None else dict(zip("XY", spacing.tolist(), strict=True))
        if self.slice_step is not None:
            sizes["Z"] = float(np.linalg.norm(self.slice_step))
        return convert_to_micrometers({letter: (size, "mm") for letter, size in sizes.items()})

    def get_affine(self) -> FloatArray | None:
        """Return the affine of a single slice or a volume."""
        is_located = self.slice_step is not None or not self.frame_shape
        return build_affine(Frame(self.datasets[0]), self.slice_step) if is_located else None

    def redact(self) -> "DicomMetadata":
        """Return the metadata without long private values."""
        dropped: list[str] = []
        with _ignore_validation():
            datasets = tuple(dicom_derived.redact_dataset(dataset, dropped) for dataset in self.datasets)
        report_dropped(".dcm", dropped)
        return replace(self, datasets=datasets)

    def list_fields(self) -> list[str]:
        """Return the names of the kinds of attributes that are present."""
        is_present = {
            "voxel size": self.get_voxel_size(),
            "patient orientation": Frame(self.datasets[0]).get_directions() is not None,
            "inverted display (MONOCHROME1)": self.datasets[0].PhotometricInterpretation == "MONOCHROME1",
        }
        return [name for name, value in is_present.items() if value] + ["DICOM attributes"]


def is_series(paths: list[Path]) -> bool:
    """Return whether the DICOM files at `paths` are single frames of one series and size.

    Objects without an image do not count. Nor do unreadable files, so that reading the series reports them.
    """
    descriptions = set()
    for path in paths:
        header = _read_header(path)
        if "Columns" in header:
            descriptions.add(tuple(str(header.get(keyword) or "") for keyword in _SERIES_KEYWORDS))
        if len(descriptions) > 1:
            return False
    return any(series_uid and frame_count in ("", "1") for series_uid, frame_count, *_ in descriptions)


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a file or a series in rescaled units, such as Hounsfield units, with NaN for padding.

    Evenly spaced parallel slices are the Z axis. Other frames, and repeated volumes, are batch axes.
    """
    paths = _list_slices(path) if path.is_dir() else [path]
    with _ignore_validation():
        first_header = pydicom.dcmread(paths[0], stop_before_pixels=True, force=True)
        if "Rows" not in first_header:
            raise FileFormatError(f"{paths[0].name} is truncated or is a DICOM object without an image")
        check_size((len(paths) * _count_frames(first_header), first_header.Rows, first_header.Columns))
        files = sorted(((*_read_file(one), one.name) for one in paths), key=lambda file: _get_instance_number(file[0]))
        frames = [Frame(dataset, index) for dataset, stored, _ in files for index in range(len(stored))]
        order, volume_count, step = arrange_frames(frames)
        if len(files) > 1:
            files = [files[index] for index in order]
            frames = [frames[index] for index in order]
        elif order != sorted(order):  # the frames of one file keep their order
            is_reversed = order == sorted(order, reverse=True) and step is not None
            volume_count, step = (1, -step) if is_reversed and step is not None else (1, None)
        planes = [plane for _, stored, _ in files for plane in stored]
        encodings = tuple(_read_encoding(frame, plane) for frame, plane in zip(frames, planes, strict=True))
        samples = np.stack([_decode_plane(*items) for items in zip(frames, planes, encodings, strict=True)])
    lengths = [(volume_count, "T"), (len(frames) // volume_count, "Z")]
    if step is None or lengths[1][0] < CHANNEL_COUNT_RANGE.stop:
        lengths[1] = (lengths[1][0], "T")
    frame_shape = tuple(length for length, _ in lengths if length > 1)
    axes = "".join(letter for length, letter in lengths if length > 1) + "YXC"[: samples.ndim - 1]
    file_names = tuple(name for _, _, name in files) if path.is_dir() else ()
    metadata = DicomMetadata(tuple(dataset for dataset, _, _ in files), file_names, encodings, frame_shape, step)
    return SignalFile(samples.reshape(frame_shape + samples.shape[1:]), options.axes or axes, samples.dtype, metadata)


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError unless `signal` came from DICOM and its attributes can describe the output."""
    metadata = signal.metadata
    if not isinstance(metadata, DicomMetadata):
        raise FileFormatError("DICOM output requires a DICOM input, for its patient and study; write .nii or .tif")
    if options.dtype not in (None, metadata.encodings[0].dtype):
        raise FileFormatError(f"this DICOM image cannot store {options.dtype} samples; write .nii or .tif")
    shape = signal.samples.shape
    axis_count = len(metadata.frame_shape)
    if max(shape[axis_count:]) > _MAX_LENGTH:
        raise FileFormatError(f"DICOM stores at most {_MAX_LENGTH:,} pixels per side; write .nii or .tif")
    can_add_slices = (
        metadata.file_names and metadata.slice_step is not None and shape[: axis_count - 1] == metadata.frame_shape[:-1]
    )
    if shape[:axis_count] != metadata.frame_shape and not can_add_slices:
        raise FileFormatError("frames cannot be added to this DICOM image; pass --axes with T for Z, or write .nii")


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a derived, uncompressed file or, for a series, a directory with the input's file names."""
    metadata = signal.metadata
    assert isinstance(metadata, DicomMetadata)
    dropped: list[str] = []
    if not metadata.file_names:
        ((dataset, _),) = _iter_datasets(signal, metadata, dropped)
        with write_atomically(path) as temporary_path:
            _save_dataset(temporary_path, dataset)
    else:
        names = set()
        with open_output_directory(path) as directory:
            for dataset, name in _iter_datasets(signal, metadata, dropped):
                _save_dataset(directory / name, dataset)
                names.add(name)
            if path.is_file() or (path.exists() and {other.name for other in path.iterdir()} - names):
                raise FileFormatError(f"{path} holds other data than this series, so it is not replaced")
    report_dropped(".dcm", dropped)


@contextmanager
def _ignore_validation() -> Iterator[None]:
    """Ignore pydicom's warnings about nonconforming values, which are copied as they are."""
    with warnings.catch_warnings(), pydicom.config.disable_value_validation():
        warnings.filterwarnings("ignore", module="pydicom")
        yield


def _read_header(path: Path) -> Dataset:
    """Return the attributes that identify the series of a file; none if it is unreadable."""
    try:
        with _ignore_validation():
            header = pydicom.dcmread(path, specific_tags=list(_SERIES_KEYWORDS), stop_before_pixels=True)
            return Dataset({element.tag: element for element in header})
    except Exception:  # pydicom raises many exception types on invalid input
        return Dataset()


def _list_slices(directory: Path) -> list[Path]:
    """Return the DICOM files of `directory`, except reports, structure sets and the like of other series."""
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith(".")]
    headers = {
        path: _read_header(path)
        for path in paths
        if registry.is_dicom_file(path) or registry.get_suffix(path) == ".dcm"
    }
    series_uid = next(header.SeriesInstanceUID for header in headers.values() if "Columns" in header)
    slices = [path for path, header in headers.items() if header.get("SeriesInstanceUID", series_uid) == series_uid]
    if skipped := sorted(path.name for path in set(paths) - set(slices)):
        report_note(f"skipped files that are not slices of the series: {', '.join(skipped[:5])}")
    return slices


def _count_frames(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _get_instance_number(dataset: Dataset) -> int:
    return int(dataset.get("InstanceNumber") or 0)


def _is_color(dataset: Dataset) -> bool:
    return dataset.SamplesPerPixel == 3 or dataset.PhotometricInterpretation == "PALETTE COLOR"


def _read_file(path: Path) -> tuple[Dataset, Array]:
    """Return the dataset without its pixel data, and the stored samples with shape (n_frames, height, width[, 3])."""
    dataset = pydicom.dcmread(path, force=True)
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise EOFError(f"{path.name} has no pixel data")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    syntax = dataset.file_meta.TransferSyntaxUID
    shape = (_count_frames(dataset), dataset.Rows, dataset.Columns) + ((3,) if dataset.SamplesPerPixel == 3 else ())
    if syntax in _DECODERS:
        stored = _decode_frames(dataset).reshape(shape)
    elif syntax in uid.MPEGTransferSyntaxes or not syntax.is_transfer_syntax:
        raise FileFormatError(f"has the unsupported transfer syntax {syntax.name}; export it uncompressed")
    else:
        stored = pixels.pixel_array(dataset, allow_excess_frames=False).reshape(shape)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)[..., :3]
    for keyword in _PIXEL_KEYWORDS:
        dataset.pop(keyword, None)
    return dataset, stored.astype(stored.dtype.newbyteorder("="), copy=False)


def _decode_frames(dataset: Dataset) -> Array:
    decode = _DECODERS[dataset.file_meta.TransferSyntaxUID]
    frames = encaps.generate_frames(dataset.PixelData, number_of_frames=_count_frames(dataset))
    stored = np.stack([decode(frame) for frame in frames])
    stored = stored.astype(f"{'i' if dataset.PixelRepresentation else 'u'}{max(1, dataset.BitsAllocated // 8)}")
    unused_bits = 8 * stored.itemsize - dataset.BitsStored
    stored = (stored << unused_bits) >> unused_bits  # JPEG has no sign, so extend it
    if (
        dataset.PhotometricInterpretation == "YBR_FULL"
        and dataset.file_meta.TransferSyntaxUID in uid.JPEGLSTransferSyntaxes
    ):
        return pixels.convert_color_space(stored, "YBR_FULL", "RGB")
    return stored


def _read_encoding(frame: Frame, plane: Array) -> SampleEncoding:
    dataset = frame.dataset
    slope, intercept = (
        frame.get_numbers(keyword, "PixelValueTransformationSequence", 1)
        for keyword in ("RescaleSlope", "RescaleIntercept")
    )
    stored_range = None
    if plane.dtype.kind in "iu":
        bit_depth = 8 * plane.itemsize if dataset.PhotometricInterpretation == "PALETTE COLOR" else dataset.BitsStored
        low = -(2 ** (bit_depth - 1)) if plane.dtype.kind == "i" else 0
        stored_range = (low, low + 2**bit_depth - 1)
    if _is_color(dataset):
        return SampleEncoding(plane.dtype, stored_range=stored_range)
    return SampleEncoding(
        plane.dtype,
        1 if slope is None or not slope[0] else float(slope[0]),
        0 if intercept is None else float(intercept[0]),
        _read_stored_value(dataset, "PixelPaddingValue", plane),
        stored_range,
    )


def _read_stored_value(dataset: Dataset, keyword: str, plane: Array) -> int | None:
    """Return an attribute in the type of `plane`. Scanners confuse its signed and unsigned representations."""
    value = dataset.get(keyword)
    return int(np.array(value).astype(plane.dtype)) if isinstance(value, int) and plane.dtype.kind in "iu" else None


def _decode_plane(frame: Frame, plane: Array, encoding: SampleEncoding) -> Array:
    limit = _read_stored_value(frame.dataset, "PixelPaddingRangeLimit", plane)
    if limit is not None and encoding.nodata is not None:
        low, high = sorted((limit, encoding.nodata))
        plane = np.where((plane >= low) & (plane <= high), plane.dtype.type(encoding.nodata), plane)
    return encoding.decode(plane)


def _iter_datasets(signal: SignalFile, metadata: DicomMetadata, dropped: list[str]) -> Iterator[tuple[Dataset, str]]:
    """Yield the dataset of each output file, and its name within a series."""
    values = signal.load_samples()
    frame_shape = values.shape[: len(metadata.frame_shape)]
    files = values.reshape(math.prod(frame_shape) if metadata.file_names else 1, -1, *values.shape[len(frame_shape) :])
    has_new_slices = frame_shape != metadata.frame_shape
    for index, planes in enumerate(files):
        source_index = index
        displacement = None
        if has_new_slices and metadata.slice_step is not None:
            volume_index, slice_index = divmod(index, frame_shape[-1])
            position = (slice_index + 0.5) / signal.scale_factor - 0.5
            nearest_slice = min(max(round(position), 0), metadata.frame_shape[-1] - 1)
            source_index = volume_index * metadata.frame_shape[-1] + nearest_slice
            displacement = (position - nearest_slice) * metadata.slice_step
        encodings = list(metadata.encodings[source_index : source_index + len(planes)])
        with _ignore_validation():
            dataset = dicom_derived.derive_dataset(metadata.datasets[source_index], dropped)
            if signal.scale_factor != 1:
                dicom_derived.scale_geometry(dataset, signal.scale_factor, displacement, dropped)
        if (
            len(planes) == 1
            and "RescaleSlope" in dataset
            and (fitted := encodings[0].fit_range(planes)) != encodings[0]
        ):
            encodings = [fitted]
            dicom_derived.set_numbers(dataset, "RescaleSlope", fitted.slope)
            dicom_derived.set_numbers(dataset, "RescaleIntercept", fitted.intercept)
        stored = np.stack([encoding.encode(plane) for encoding, plane in zip(encodings, planes, strict=True)])
        dicom_derived.set_pixels(dataset, stored, _is_color(dataset))
        if has_new_slices:
            dataset.InstanceNumber = index + 1
            yield dataset, f"{index + 1:05}.dcm"
        else:
            yield dataset, metadata.file_names[index] if metadata.file_names else ""


def _save_dataset(path: Path, dataset: Dataset) -> None:
    with _ignore_validation():
        if dataset.original_encoding[1] is False:  # pydicom converts big-endian numbers, but not binary words
            for element in dataset.iterall():
                if element.VR == "OW" and element.value and element.keyword != "PixelData":
                    element.value = np.frombuffer(element.value, ">u2").astype("<u2").tobytes()
            dataset.set_original_encoding(False, True)
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
