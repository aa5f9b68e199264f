"""Writing TIFF in the layout, byte order and lossless compression of the input."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from circlet.io.encoding import SampleEncoding
from circlet.io.image import exif, geotiff, ifd, imagej, ome, tiff_tags
from circlet.io.image import metadata as field_names
from circlet.io.image.ifd import Directory, Field, IfdCodec
from circlet.io.image.metadata import ImageMetadata, append_alpha, build_output_metadata
from circlet.io.image.tiff_tags import PageTags, TiffLayout
from circlet.io.output import open_output_path
from circlet.io.signal_file import (
    SPATIAL_AXES,
    FileFormatError,
    SignalFile,
    WriteOptions,
    check_size,
    quantize_samples,
    report_dropped,
    sort_axes,
)
from circlet.utils.types import Array

_PHOTOMETRIC_BY_COLOR_MODEL = {"RGB": PHOTOMETRIC.RGB, "CMYK": PHOTOMETRIC.SEPARATED}
_SUPPORTED_FIELDS = (
    field_names.ALPHA,
    field_names.ICC_PROFILE,
    field_names.EXIF,
    field_names.XMP,
    field_names.RESOLUTION,
)
_MAX_CLASSIC_BYTES = 2**32 - 2**26
_POINTER_NAMES = {exif.EXIF_IFD: "ExifTag", exif.GPS_IFD: "GPSTag"}  # tifffile rejects these tags by number
_MICROMETERS_PER_CENTIMETER = 1e4


@dataclass(frozen=True)
class _OutputStack:
    """The stored samples of one signal, with the samples of a pixel last, and its up-to-date tags."""

    pixels: Array
    layout: TiffLayout
    exif: exif.Exif | None
    ome_updates: list[ome.ImageUpdate]

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.pixels.shape[-3:] if self.layout.axes.endswith("S") else self.pixels.shape[-2:]

    @property
    def page_count(self) -> int:
        return self.pixels.size // math.prod(self.page_shape)


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Raise FileFormatError for time series, for too many samples, and for types that OME-TIFF lacks."""
    if signal.n_axes < 2 and not isinstance(signal.metadata, ImageMetadata):
        raise FileFormatError(f"is a time series, but {suffix} stores images; write .csv or .npy")
    check_size(signal.samples.shape)
    layout = signal.metadata.native if isinstance(signal.metadata, ImageMetadata) else None
    if (
        isinstance(layout, TiffLayout)
        and layout.ome_xml
        and options.dtype
        and options.dtype.name not in ome.PIXEL_TYPES
    ):
        raise FileFormatError(f"OME-TIFF cannot store {options.dtype} samples; pass --dtype float32")


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Write `signal` and its extra signals.

    A signal from another format becomes OME-TIFF if it has a voxel size or the name ends in ``.ome.tif``.
    """
    is_ome_requested = path.stem.lower().endswith(".ome") and not signal.extra_signals
    stacks = [_prepare_stack(part, path.suffix, options, is_ome_requested) for part in (signal, *signal.extra_signals)]
    layout = stacks[0].layout
    description = None
    if layout.ome_xml:
        description = ome.update_images(layout.ome_xml, [item for one in stacks for item in one.ome_updates], ".tif")
    is_bigtiff = layout.codec.is_bigtiff or sum(stack.pixels.nbytes for stack in stacks) > _MAX_CLASSIC_BYTES
    codec = IfdCodec(layout.codec.byte_order, is_bigtiff)
    with open_output_path(path) as temporary_path:
        with tifffile.TiffWriter(temporary_path, bigtiff=is_bigtiff, byteorder=codec.byte_order, ome=False) as writer:
            for stack in stacks:
                _write_stack(writer, stack, codec, description if stack is stacks[0] else None)
        _append_exif(temporary_path, stacks, codec)


def _prepare_stack(signal: SignalFile, suffix: str, options: WriteOptions, is_ome_requested: bool) -> _OutputStack:
    metadata = build_output_metadata(signal)
    values = signal.load_samples()
    layout = metadata.native
    if not isinstance(layout, TiffLayout) or (is_ome_requested and layout.is_imagej):
        return _prepare_foreign_stack(signal, metadata, suffix, is_ome_requested)
    metadata.report_unsupported(suffix, _SUPPORTED_FIELDS, TiffLayout)
    has_new_dtype = options.dtype is not None and options.dtype != layout.encoding.dtype
    if has_new_dtype:
        layout = _change_dtype(layout, signal)
    if layout.is_inverted:
        values = metadata.white_level - values
    stored_range = (0, 2**layout.packed_bits - 1) if layout.packed_bits and layout.encoding.dtype.kind == "u" else None
    pixels = _append_alpha(replace(layout.encoding, stored_range=stored_range).encode(values), metadata)
    scaled_axes = [
        axis for axis, letter in enumerate(signal.axes) if letter in SPATIAL_AXES and signal.scale_factor != 1
    ]
    lengths = {layout.axes[axis]: pixels.shape[axis] for axis in scaled_axes}
    stack = _OutputStack(pixels, layout, metadata.exif, [])
    pages = layout.pages if len(layout.pages) == stack.page_count else layout.pages[:1]
    dropped = ["tags of later pages"] if any(page != pages[0] for page in layout.pages[len(pages) :]) else []
    pages = tuple(
        replace(page, fields=_update_fields(page.fields, stack, metadata, lengths, signal.scale_factor, dropped))
        for page in pages
    )
    if metadata.xmp:
        pages[0].fields[tiff_tags.XMP] = replace(pages[0].fields[tiff_tags.XMP], value=metadata.xmp)
    report_dropped(suffix, dropped)
    image_count = pixels.shape[0] if layout.axes.startswith("R") else 1
    ratios = {layout.axes[axis]: pixels.shape[axis] / layout.shape[axis] for axis in scaled_axes}
    update = ome.ImageUpdate(ratios, signal.scale_factor, stack.page_count // image_count, options.dtype)
    return replace(stack, layout=replace(layout, pages=pages), ome_updates=[update] * image_count)


def _change_dtype(layout: TiffLayout, signal: SignalFile) -> TiffLayout:
    """Return `layout` for the type `signal.stored_dtype`. Palettes, packing and inversion depend on the old type."""
    options = dict(layout.options)
    if options["photometric"] in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE):
        options["photometric"] = PHOTOMETRIC.MINISBLACK
    encoding = replace(layout.encoding, dtype=signal.stored_dtype)
    return replace(layout, encoding=encoding, options=options, packed_bits=None, is_inverted=False)


def _append_alpha(pixels: Array, metadata: ImageMetadata) -> Array:
    """Append alpha, which is rescaled if the sample type is new, because opaque is 1 for floats."""
    alpha = metadata.alpha
    if alpha is not None and alpha.dtype != pixels.dtype and metadata.white_level:
        opaque_value = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype.name).max
        alpha = quantize_samples(alpha, pixels.dtype, opaque_value / metadata.white_level)
    return append_alpha(pixels, alpha)


def _update_fields(
    fields: Directory,
    stack: _OutputStack,
    metadata: ImageMetadata,
    lengths: dict[str, int],
    scale_factor: float,
    dropped: list[str],
) -> Directory:
    """Return the fields of a page after the axes in `lengths` were upscaled, and the orientation was applied."""
    codec = stack.layout.codec
    fields = dict(fields)
    if metadata.is_transposed and exif.X_RESOLUTION in fields and exif.Y_RESOLUTION in fields:
        fields |= {exif.X_RESOLUTION: fields[exif.Y_RESOLUTION], exif.Y_RESOLUTION: fields[exif.X_RESOLUTION]}
    if not lengths:
        return fields
    for tag in list(fields):
        if tag in (exif.X_RESOLUTION, exif.Y_RESOLUTION):
            fields[tag] = codec.pack_numbers(ifd.RATIONAL, codec.unpack_numbers(fields[tag])[0] * scale_factor)
        elif tiff_tags.is_unknown_private(tag):  # it may state the old pixel size
            dropped.append(tiff_tags.format_tag(tag))
            del fields[tag]
    if stack.layout.is_imagej:
        description = imagej.resize_description(fields[exif.DESCRIPTION].value, lengths, stack.page_count, scale_factor)
        fields[exif.DESCRIPTION] = Field(ifd.ASCII, description)
        stale_blocks = imagej.OVERLAY_BLOCKS + (imagej.LABEL_BLOCKS if set(lengths) - set("XY") else ())
        retained = imagej.remove_blocks(fields, codec, stale_blocks)
        dropped += ["ImageJ overlays or slice labels"] if retained != fields else []
        fields = retained
    return geotiff.scale_coordinates(fields, codec, scale_factor)


def _prepare_foreign_stack(signal: SignalFile, metadata: ImageMetadata, suffix: str, is_ome: bool) -> _OutputStack:
    """Return the stack for a signal that has no TIFF layout to reproduce."""
    values = signal.load_samples()
    axes = signal.axes
    voxel_size = signal.get_voxel_size()
    dtype = np.dtype(np.uint8) if signal.stored_dtype.kind == "b" else signal.stored_dtype.newbyteorder("=")
    is_ome = (is_ome or bool(voxel_size)) and dtype.name in ome.PIXEL_TYPES and {"X", "Y"} <= set(axes)
    is_color = metadata.color_model in _PHOTOMETRIC_BY_COLOR_MODEL and (axes.endswith("C") or not is_ome)
    if "C" in axes and values.shape[signal.channel_axis] == 1 and axes.endswith("C"):
        values = values[..., 0]
        axes = axes[:-1]
    elif "C" in axes and (is_color or (axes.endswith("C") and (not is_ome or metadata.alpha is not None))):
        values = np.moveaxis(values, signal.channel_axis, -1)
        axes = axes.replace("C", "") + "S"
    if signal.metadata is not None or is_ome:
        values, axes = sort_axes(values, axes, "TZCYXS")
    if is_ome and axes.count("T") > 1:
        values = values.reshape(-1, *values.shape[axes.count("T") :])
        axes = "T" + axes.replace("T", "")
    has_packed_bits = metadata.white_level in (1, 3, 15) and dtype == np.uint8 and axes == "YX" and not is_ome
    white_level = int(metadata.white_level or 0) if has_packed_bits else None
    pixels = _append_alpha(quantize_samples(values, dtype, max_value=white_level), metadata)
    axes += "S" if pixels.ndim > len(axes) else ""
    dropped = list(metadata.dropped)
    stack_exif = metadata.exif and metadata.exif.relocate(dropped)
    supported = (*_SUPPORTED_FIELDS, "voxel size") if is_ome else _SUPPORTED_FIELDS
    codec = IfdCodec(stack_exif.codec.byte_order if stack_exif else "<")
    fields = _build_foreign_fields(codec, metadata, voxel_size, dropped)
    if is_ome:
        dropped += ["EXIF description"] if exif.DESCRIPTION in fields else []
        fields[exif.DESCRIPTION] = Field(ifd.ASCII, _build_ome_xml(pixels, axes, voxel_size))
    replace(metadata, dropped=tuple(dropped)).report_unsupported(suffix, supported)
    photometric = _PHOTOMETRIC_BY_COLOR_MODEL[metadata.color_model] if is_color else PHOTOMETRIC.MINISBLACK
    extra_count = (pixels.shape[-1] if "S" in axes else 1) - (len(metadata.color_model) if is_color else 1)
    extra_samples = [EXTRASAMPLE.UNSPECIFIED] * extra_count
    if metadata.alpha is not None:
        extra_samples[-1] = EXTRASAMPLE.ASSOCALPHA if metadata.is_premultiplied else EXTRASAMPLE.UNASSALPHA
    options = {
        "photometric": photometric,
        "compression": COMPRESSION.ADOBE_DEFLATE,
        "extrasamples": extra_samples or None,
    }
    page = PageTags(fields, None if is_ome else {"axes": axes})
    packed_bits = white_level.bit_length() if white_level else None
    layout = TiffLayout(codec, axes, pixels.shape, SampleEncoding(dtype), options, (page,), packed_bits=packed_bits)
    return _OutputStack(pixels, layout, stack_exif, [])


def _build_foreign_fields(
    codec: IfdCodec, metadata: ImageMetadata, voxel_size: dict[str, float], dropped: list[str]
) -> Directory:
    fields = tiff_tags.select_fields(metadata.exif.directories[exif.IFD0], False, dropped) if metadata.exif else {}
    fields.pop(tiff_tags.SUBFILE_TYPE, None)
    resolution, unit = metadata.dpi, tifffile.RESUNIT.INCH
    if {"X", "Y"} <= voxel_size.keys():
        resolution = (_MICROMETERS_PER_CENTIMETER / voxel_size["X"], _MICROMETERS_PER_CENTIMETER / voxel_size["Y"])
        unit = tifffile.RESUNIT.CENTIMETER
    if resolution:
        fields[exif.X_RESOLUTION] = codec.pack_numbers(ifd.RATIONAL, resolution[0])
        fields[exif.Y_RESOLUTION] = codec.pack_numbers(ifd.RATIONAL, resolution[1])
        fields[exif.RESOLUTION_UNIT] = codec.pack_numbers(ifd.SHORT, unit)
    if metadata.icc_profile:
        fields[tiff_tags.ICC_PROFILE] = Field(ifd.UNDEFINED, metadata.icc_profile)
    if metadata.xmp:
        fields[tiff_tags.XMP] = Field(ifd.BYTE, metadata.xmp)
    return fields


def _build_ome_xml(pixels: Array, axes: str, voxel_size: dict[str, float]) -> bytes:
    height, width, sample_count = pixels.shape[-3:] if "S" in axes else (*pixels.shape[-2:], 1)
    stored_shape = (pixels.size // (height * width * sample_count), 1, 1, height, width, sample_count)
    document = tifffile.OmeXml()
    sizes = {f"PhysicalSize{letter}": size for letter, size in voxel_size.items()}
    document.addimage(pixels.dtype, pixels.shape, stored_shape, axes=axes, **sizes)
    return document.tostring(declaration=True).encode()


def _write_stack(writer: tifffile.TiffWriter, stack: _OutputStack, codec: IfdCodec, description: bytes | None) -> None:
    """Write the pages of `stack`: one by one if each has its own tags, and otherwise contiguously, as ImageJ needs."""
    layout = stack.layout
    pixels = stack.pixels if len(layout.pages) == 1 else stack.pixels.reshape(-1, *stack.page_shape)
    options = dict(layout.options)
    if layout.axes.endswith("S"):
        options["planarconfig"] = "separate" if layout.is_planar else "contig"
    if layout.is_planar:
        pixels = np.moveaxis(pixels, -1, -3)
    if layout.packed_bits == 1:
        pixels = pixels.astype(bool)
    elif layout.packed_bits:
        options |= {"bitspersample": layout.packed_bits, "compression": None, "predictor": None}
    pointers = [
        (name, codec.pointer_type, 1, 8, True)
        for tag, name in _POINTER_NAMES.items()
        if stack.exif and tag in stack.exif.directories
    ]
    for index, page in enumerate(layout.pages):
        page_options = _convert_page_tags(page, layout, options["photometric"] == PHOTOMETRIC.PALETTE)
        if index == 0:
            page_options["extratags"] += pointers
            page_options["description"] = description or page_options["description"]
        writer.write(pixels if len(layout.pages) == 1 else pixels[index], **options, **page_options)


def _convert_page_tags(page: PageTags, layout: TiffLayout, has_palette: bool) -> dict[str, Any]:
    """Return the keywords of `tifffile.TiffWriter.write` that write the tags of `page`."""
    fields = dict(page.fields)

    def pop_numbers(tag: int) -> list[float]:
        return layout.codec.unpack_numbers(fields.pop(tag, None))

    options: dict[str, Any] = {
        "description": fields.pop(exif.DESCRIPTION).value if exif.DESCRIPTION in fields else None,
        "metadata": page.shaped_metadata,
        "software": False,
        "subfiletype": int(sum(pop_numbers(tiff_tags.SUBFILE_TYPE))) & ~1 or None,  # bit 0 marks a preview
    }
    resolution = pop_numbers(exif.X_RESOLUTION)[:1] + pop_numbers(exif.Y_RESOLUTION)[:1]
    unit = pop_numbers(exif.RESOLUTION_UNIT)
    if len(resolution) == 2 and min(resolution) > 0:
        options["resolution"] = tuple(map(ifd.approximate_rational, resolution))
        options["resolutionunit"] = unit[0] if unit and unit[0] in tuple(tifffile.RESUNIT) else tifffile.RESUNIT.INCH
    if has_palette:
        options["colormap"] = np.reshape(pop_numbers(tiff_tags.COLOR_MAP), (3, -1))
    options["extratags"] = [_convert_field(tag, entry, layout) for tag, entry in fields.items()]
    return options


def _convert_field(tag: int, entry: Field, layout: TiffLayout) -> tuple[int, int, int, object, bool]:
    """Return one of tifffile's `extratags`: tag, type, count, value, and whether only the first page has it."""
    field_type = entry.type if entry.type in tifffile.TIFF.DATA_FORMATS else ifd.ASCII  # EXIF 3.0's UTF-8
    value: bytes | list[int] = entry.value
    if field_type in (ifd.RATIONAL, ifd.SRATIONAL):  # given bytes, tifffile counts the terms instead of the fractions
        value = np.frombuffer(
            entry.value, layout.codec.byte_order + ("u4" if field_type == ifd.RATIONAL else "i4")
        ).tolist()
    return tag, field_type, entry.count, value, tag not in layout.repeated_tags


def _append_exif(path: Path, stacks: list[_OutputStack], codec: IfdCodec) -> None:
    """Append the Exif and GPS directories, which tifffile does not write, and point the placeholder tags at them."""
    if not any(stack.exif and len(stack.exif.directories) > 1 for stack in stacks):
        return
    with tifffile.TiffFile(path, mode="r+") as file:
        handle = file.filehandle
        page_index = 0
        for stack in stacks:
            for tag in _POINTER_NAMES:
                if stack.exif and tag in stack.exif.directories:
                    entry_offset = file.pages[page_index].aspage().tags[tag].offset
                    offset = handle.seek(0, 2)
                    offset += handle.write(bytes(offset % 2))
                    handle.write(stack.exif.encode_tree(codec, tag, offset))
                    handle.seek(entry_offset + file.tiff.tagsize - file.tiff.offsetsize)
                    handle.write(codec.pack_numbers(codec.pointer_type, offset).value)
            page_index += stack.page_count
