"""NIfTI-1 and NIfTI-2 in a single file. The axes are in nibabel's order: X, Y, Z, T."""

import gzip
import io
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy as np
from numpy.lib import recfunctions

from circlet.io.encoding import SampleEncoding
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
    sort_axes,
)
from circlet.io.units import convert_to_micrometers
from circlet.utils.types import FloatArray

_NIFTI2_HEADER_SIZE = 540
_MAX_NIFTI1_LENGTH = 2**15 - 1
_MAX_AXIS_COUNT = 7
_CIFTI_INTENTS = range(3000, 3100)
_MICROMETERS_PER_MILLIMETER = 1000


@dataclass(frozen=True)
class NiftiMetadata(FileMetadata):
    """The header with its extensions, and the encoding of the samples."""

    header: nibabel.Nifti1Header
    encoding: SampleEncoding

    def get_voxel_size(self) -> dict[str, float]:
        """Return the voxel size. An unknown unit is millimeters, as all neuroimaging software assumes."""
        unit = {1: "meter", 3: "micron"}.get(int(self.header["xyzt_units"]) & 7, "mm")
        sizes = zip(SPATIAL_AXES, self.header.get_zooms(), strict=False)
        return convert_to_micrometers({letter: (float(str(size)), unit) for letter, size in sizes})

    def list_fields(self) -> list[str]:
        """Return the names of the header's contents."""
        return ["voxel size", "NIfTI orientation and header"]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read a volume in physical units. Axes after the third are batch axes, and RGB is a last channel axis."""
    with path.open("rb") as raw_file:
        is_compressed = raw_file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        size_field = file.read(4)
        file.seek(0)
        is_nifti2 = _NIFTI2_HEADER_SIZE in (int.from_bytes(size_field, "little"), int.from_bytes(size_field, "big"))
        header = (nibabel.Nifti2Header if is_nifti2 else nibabel.Nifti1Header).from_fileobj(file)
        if int(header["intent_code"]) in _CIFTI_INTENTS:
            raise FileFormatError("is CIFTI, whose axes are not spatial; export a volume with wb_command")
        check_size(header.get_data_shape())
        stored = nibabel.volumeutils.array_from_file(
            header.get_data_shape(), header.get_data_dtype(), file, header.get_data_offset(), mmap=False
        )
        file.read(1)  # gzip verifies its checksum on reaching the end
    axes = "".join(
        SPATIAL_AXES[axis] if axis < 3 and length > 1 else "T" for axis, length in enumerate(header.get_data_shape())
    )
    slope, intercept = header.get_slope_inter()
    if stored.dtype.names:
        stored = recfunctions.structured_to_unstructured(stored)
        axes += "C"
        slope = None
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    encoding = SampleEncoding(stored.dtype) if slope is None else SampleEncoding(stored.dtype, slope, intercept or 0)
    samples = encoding.decode(stored)
    return SignalFile(samples, options.axes or axes, samples.dtype, NiftiMetadata(header, encoding))


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError for time series, for too many axes or samples, and for RGB of another type."""
    is_nifti = isinstance(signal.metadata, NiftiMetadata)
    if not is_nifti and (signal.n_axes < 2 or len(signal.axes) - signal.n_axes + 3 > _MAX_AXIS_COUNT):
        raise FileFormatError(
            f"has shape {signal.samples.shape} ({signal.axes}), which {suffix} cannot store; write .npy"
        )
    if isinstance(signal.metadata, NiftiMetadata) and signal.metadata.header.get_data_dtype().names and options.dtype:
        raise FileFormatError("is an RGB volume, which NIfTI stores only in 8 bits; omit --dtype")
    check_size(signal.samples.shape)


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write a volume with the header, scaling and orientation of a NIfTI input, or the geometry of another input."""
    if not isinstance(signal.metadata, NiftiMetadata):
        signal = _convert_foreign_signal(signal)
    assert isinstance(signal.metadata, NiftiMetadata)
    header = signal.metadata.header.copy()
    values = signal.load_samples()
    encoding = signal.metadata.encoding if options.dtype is None else SampleEncoding(options.dtype)
    dtype = {"bool": np.uint8, "float16": np.float32}.get(encoding.dtype.name, encoding.dtype.name)
    encoding = replace(encoding, dtype=np.dtype(dtype)).fit_range(values)
    if encoding.is_scaled and not isinstance(header, nibabel.Nifti2Header):  # the header has single precision
        encoding = replace(
            encoding, slope=float(np.float32(encoding.slope)), intercept=float(np.float32(encoding.intercept))
        )
    stored = encoding.encode(values)
    if header.get_data_dtype().names:
        stored = recfunctions.unstructured_to_structured(stored, header.get_data_dtype())
    else:
        header.set_data_dtype(stored.dtype.name)
        if encoding != signal.metadata.encoding:
            header.set_slope_inter(encoding.slope, encoding.intercept)
    if signal.scale_factor != 1:
        _scale_geometry(
            header, [signal.scale_factor if letter in SPATIAL_AXES else 1 for letter in (signal.axes + "TT")[:3]]
        )
    if stored.shape != header.get_data_shape():
        header.set_data_shape(stored.shape)
    header_file = io.BytesIO()
    header.write_to(header_file)
    with open_output_file(path) as file:
        file.write(header_file.getvalue().ljust(header.get_data_offset(), b"\0"))
        file.write(stored.astype(header.get_data_dtype(), copy=False).tobytes("F"))


def _convert_foreign_signal(signal: SignalFile) -> SignalFile:
    """Return `signal` with a new header. An unlabeled array keeps its axis order, as nibabel would."""
    values = signal.load_samples()
    axes = signal.axes
    metadata = signal.metadata or FileMetadata()
    if signal.metadata is not None:
        values, axes = sort_axes(values, axes, "XYZTC")
        if "Z" not in axes and len(axes) > 2 and not (axes[2] == "T" and metadata.get_affine() is not None):
            values = values[:, :, None]
            axes = "XYT" + axes[2:]
    header = nibabel.Nifti1Header() if max(values.shape) <= _MAX_NIFTI1_LENGTH else nibabel.Nifti2Header()
    header.set_data_shape(values.shape)
    voxel_size = metadata.get_voxel_size()
    affine = metadata.get_affine()
    code = "aligned" if affine is None else "scanner"
    if affine is None and voxel_size:
        affine = np.diag([*(voxel_size.get(letter, 1000) / _MICROMETERS_PER_MILLIMETER for letter in SPATIAL_AXES), 1])
    if affine is not None:
        header.set_xyzt_units("mm")
        header.set_qform(affine, code)
        header.set_sform(affine, code)
    report_dropped(
        ".nii", [name for name in metadata.list_fields() if name not in ("voxel size", "patient orientation")]
    )
    return replace(
        signal, samples=values, axes=axes, metadata=NiftiMetadata(header, SampleEncoding(signal.stored_dtype))
    )


def _scale_geometry(header: nibabel.Nifti1Header, factors: list[float]) -> None:
    """Update both affines and the voxel size for a volume with the same extent and `factors` times the voxels."""
    steps = 1 / np.array(factors)
    index_map: FloatArray = nibabel.affines.from_matvec(np.diag(steps), (steps - 1) / 2)  # indices are voxel centers
    if header["sform_code"]:
        header.set_sform(header.get_sform() @ index_map, int(header["sform_code"]))
    if header["qform_code"]:
        header.set_qform(header.get_qform() @ index_map, int(header["qform_code"]))
    else:
        header["pixdim"][1:4] *= steps
    slice_axis = header.get_dim_info()[2]
    if header["slice_code"] and (slice_axis is None or factors[slice_axis] != 1):
        report_dropped(".nii", ["slice timing"])
        for key in ("slice_code", "slice_start", "slice_end", "slice_duration"):
            header[key] = 0
