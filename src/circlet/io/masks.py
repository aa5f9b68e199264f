"""Reading masks and blur kernels from files."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.io import registry
from circlet.io.image.metadata import ImageMetadata
from circlet.io.signal_file import FileFormatError, SignalFile, sort_axes
from circlet.utils.types import BoolArray, FloatArray


def read_mask(path: Path, signal: SignalFile | None = None) -> BoolArray:
    """Return True for missing samples: where the mask file is nonzero, or where its alpha marks them.

    Alpha marks the transparent pixels, unless the mask is strokes of one color on a mostly transparent layer.
    If `signal` is given, a mask with labeled axes is transposed to the axis order of `signal`.
    """
    mask = _read_in_axis_order(path, signal)
    values = mask.load_samples()
    metadata = mask.metadata
    if metadata is not None:
        values = np.nan_to_num(values)  # GIS programs declare the background of a mask as nodata
    if not isinstance(metadata, ImageMetadata):
        return values != 0
    if metadata.alpha is not None and np.ptp(metadata.alpha):
        is_opaque = metadata.alpha == metadata.alpha.max()
        is_strokes = is_opaque.mean() < 0.5 and not np.ptp(values[is_opaque], axis=0).any()
        return metadata.alpha > 0 if is_strokes else ~is_opaque
    if metadata.color_model == "CMYK":  # ink is dark, and missing samples are bright
        values = (1 - values[..., :3] / metadata.white_level) * (1 - values[..., 3:] / metadata.white_level)
    if "C" in mask.axes:
        values = values.max(axis=mask.channel_axis)
    return values > values.max() / 2 if metadata.is_lossy else values != 0  # lossy codecs ring around strokes


def broadcast_mask(mask: BoolArray, signal: SignalFile) -> BoolArray:
    """Return `mask` with the axes of `signal`.

    The mask may omit the channel and batch axes, which get length 1, and the Z axis, along which it is repeated.
    """
    shape = signal.samples.shape
    for omitted_axes in ("", "C", "T", "CT", "CZ", "CTZ"):
        lengths = [1 if letter in omitted_axes else length for letter, length in zip(signal.axes, shape, strict=True)]
        if [length for length in lengths if length > 1] == [length for length in mask.shape if length > 1]:
            repeated = [shape[axis] if letter == "Z" else lengths[axis] for axis, letter in enumerate(signal.axes)]
            return np.broadcast_to(mask.reshape(lengths), repeated)
    raise FileFormatError(f"has shape {shape} but the mask has {mask.shape}; draw the mask at the same size")


def extract_alpha_mask(signal: SignalFile, invert: bool = False) -> tuple[BoolArray | None, SignalFile]:
    """Return the mask that the alpha channel of `signal` marks, and the signal to write after inpainting.

    The mask is True for pixels that are not opaque or, if `invert`, for opaque pixels. It is None, and the signal is
    unchanged, if alpha is absent or constant. Otherwise the returned signal is opaque.
    """
    metadata = signal.metadata
    if not isinstance(metadata, ImageMetadata) or metadata.alpha is None or not np.ptp(metadata.alpha):
        return None, signal
    opaque_value = metadata.alpha.max()
    mask = broadcast_mask((metadata.alpha < opaque_value) ^ invert, signal)
    return mask, replace(signal, metadata=replace(metadata, alpha=np.full_like(metadata.alpha, opaque_value)))


def read_kernel(path: Path, signal: SignalFile | None = None) -> FloatArray:
    """Return the blur kernel in an array, an image or a text file, normalized to a sum of 1.

    If `signal` is given, a kernel with labeled axes is transposed to the axis order of `signal`.
    """
    file_format = registry.get_format(path)
    if file_format and file_format.kind == "table":
        from circlet.io.table.delimited import read_matrix

        kernel = read_matrix(path).squeeze()
    else:
        kernel_file = _read_in_axis_order(path, signal)
        kernel = kernel_file.load_samples().astype(float)
        if isinstance(kernel_file.metadata, ImageMetadata) and "C" in kernel_file.axes:
            kernel = kernel.mean(axis=kernel_file.channel_axis)
        if kernel_file.metadata is not None:
            kernel = kernel.squeeze(tuple(axis for axis in kernel_file.batch_axes if kernel.shape[axis] == 1))
    if not abs(kernel.sum()) > 1e-6 * np.abs(kernel).sum():
        raise FileFormatError("sums to zero or has missing values, so it is not a blur; pass the point spread function")
    return kernel / kernel.sum()


def _read_in_axis_order(path: Path, signal: SignalFile | None) -> SignalFile:
    """Read `path`. NIfTI lists its axes as XYZ and other formats as ZYX, so reorder where only one file is NIfTI."""
    paired = registry.read_signal(path)
    if signal is None or paired.metadata is None or signal.metadata is None:
        return paired
    if paired.source_suffix.startswith(".nii") == signal.source_suffix.startswith(".nii"):
        return paired
    order = signal.axes + "TZYXC"
    samples, axes = sort_axes(paired.load_samples(), paired.axes, order)
    metadata = paired.metadata
    if isinstance(metadata, ImageMetadata) and metadata.alpha is not None:
        metadata = replace(metadata, alpha=sort_axes(metadata.alpha, paired.axes[: metadata.alpha.ndim], order)[0])
    return replace(paired, samples=samples, axes=axes, metadata=metadata)
