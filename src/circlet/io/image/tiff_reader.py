"""Reading TIFF: single images, documents, and plain, ImageJ, OME and vendor stacks."""

import itertools
import json
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from circlet.io import registry
from circlet.io.encoding import SampleEncoding
from circlet.io.image import exif, geotiff, imagej, ome, tiff_tags
from circlet.io.image.ifd import Buffer, Directory, IfdCodec
from circlet.io.image.metadata import ImageMetadata, build_image_signal
from circlet.io.image.tiff_tags import PageTags, TiffLayout
from circlet.io.signal_file import FileFormatError, ReadOptions, SignalFile, check_size
from circlet.utils.axes import CHANNEL_COUNT_RANGE
from circlet.utils.types import Array

_LOSSLESS_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.ZSTD,
    COMPRESSION.LZMA,
    COMPRESSION.ADOBE_DEFLATE,
}
_JPEG_CODECS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_PAGE_KINDS = ("generic", "uniform")  # tifffile's kinds of series without a description of the stack
_OPEN_KINDS = (*_PAGE_KINDS, "shaped", "imagej", "ome")
_DATA_LOCATION_TAGS = (273, 279, 324, 325)  # the offsets and sizes of strips and tiles
_DOCUMENT_DPI = (100, 1200)
_MIN_DOCUMENT_INCHES = 5


@dataclass(frozen=True)
class _Stack:
    """Consecutive parts of a file, pages or series, that have one shape and are read as one signal."""

    parts: Sequence[TiffPage | TiffPageSeries]
    kind: str
    image_index: int = 0  # of the first OME Image

    @property
    def keyframe(self) -> TiffPage:
        return self.parts[0].keyframe

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape if len(self.parts) == 1 else (len(self.parts), *self.parts[0].shape)

    @property
    def axes(self) -> str:
        return self.parts[0].axes if len(self.parts) == 1 else ("R" if self.kind == "ome" else "I") + self.parts[0].axes


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Read all full-resolution pages. The file's own metadata distinguishes depth, channels and time."""
    with TiffFile(path) as file:
        is_raw = file.is_dng
        xml = file.ome_metadata and ome.select_local_images(file.ome_metadata, path.name)
    if is_raw:
        return registry.get_format_by_suffix(".dng").read_signal(path, options)
    # tifffile prefers Micro-Manager's index, whose axis order differs from the OME-XML that is written back.
    flags = {"omexml": xml, "is_mmstack": False, "is_shaped": False} if xml else {"is_ome": False}
    with (
        TiffFile(path, **flags) as file,
        path.open("rb") as handle,
        mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        dropped: list[str] = []
        stacks = _find_stacks(file, data, xml, dropped)
        check_size(stacks[0].shape if len(stacks) == 1 else (sum(math.prod(stack.shape) for stack in stacks),))
        _check_complete(file)
        first, *others = (
            _read_stack(stack, data, xml, options.axes if len(stack.shape) == len(stacks[0].shape) else None, dropped)
            for stack in stacks
        )
    return replace(first, extra_signals=tuple(others))


def _find_stacks(file: TiffFile, data: Buffer, xml: str | None, dropped: list[str]) -> list[_Stack]:
    """Return the stacks of `file` in page order, and append the images that are not read to `dropped`."""
    all_series = file.series
    kind = all_series[0].kind
    if kind == "uniform" and _has_identical_pages(data, len(all_series[0])):  # ten times faster than page by page
        return [_Stack(all_series, kind)]
    if kind in _PAGE_KINDS or (kind == "shaped" and len(all_series) > 1 and all(len(one) == 1 for one in all_series)):
        return _group_pages(all_series, dropped)
    if any(series.is_multifile for series in all_series):
        raise FileFormatError("is one part of a stack that spans several files; export the stack as one TIFF")
    if kind == "ome" and xml and len(all_series) != ome.count_images(xml):
        raise FileFormatError("has OME metadata that does not match its pages; export it again")
    retained = [series for series in all_series if kind == "ome" or not _is_auxiliary(series.keyframe)]
    if kind not in _OPEN_KINDS:  # the others are labels, overviews and thumbnails
        retained = [series for series in retained if series.shape == retained[0].shape]
    if len(retained) < len(all_series) or any(series.is_pyramidal for series in all_series):
        dropped.append("previews and lower resolutions")
    if kind != "ome":
        return [_Stack([series], kind) for series in retained]
    stacks: list[_Stack] = []
    for _, group in itertools.groupby(retained, lambda one: (one.shape, one.axes, _describe_page(one.keyframe))):
        stacks.append(_Stack(list(group), kind, sum(len(stack.parts) for stack in stacks)))
    return stacks


def _has_identical_pages(data: Buffer, page_count: int) -> bool:
    """Return whether all pages but the first have the same tags, and the first has those too."""
    codec, offset = IfdCodec.from_header(data)
    contents = []
    for _ in range(page_count):
        directory, offset = codec.read_directory(data, offset, [])
        contents.append({(tag, entry.value) for tag, entry in directory.items() if tag not in _DATA_LOCATION_TAGS})
    return contents[-1] <= contents[0] and all(content == contents[-1] for content in contents[1:])


def _group_pages(all_series: list[TiffPageSeries], dropped: list[str]) -> list[_Stack]:
    """Return runs of similar pages. tifffile's series would reorder pages that differ only in their compression."""
    pages = []
    for series in all_series:
        # tifffile also takes a document's page of lower resolution for a level of a pyramid.
        levels = series.levels[:1] if series.keyframe.is_tiled else series.levels
        pages += [page.aspage() for level in levels for page in level if page is not None]
        if len(levels) < len(series.levels):
            dropped.append("previews and lower resolutions")
    dropped += ["transparency mask" for page in pages if page.is_mask]
    dropped += ["previews and lower resolutions" for page in pages if page.is_reduced]
    pages = sorted([page for page in pages if not _is_auxiliary(page)] or pages[:1], key=lambda page: page.treeindex)
    return [_Stack(list(group), "generic") for _, group in itertools.groupby(pages, _describe_page)]


def _is_auxiliary(page: TiffPage) -> bool:
    return page.is_reduced or page.is_mask


def _describe_page(page: TiffPage) -> tuple[object, ...]:
    """Return what pages must share to form one signal."""
    palette = page.colormap.tobytes() if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None else None
    orientation = page.tags.valueof(exif.ORIENTATION, 1)
    return (
        page.shape,
        page.axes,
        page.dtype,
        page.bitspersample,
        page.photometric,
        page.extrasamples,
        palette,
        orientation,
    )


def _check_complete(file: TiffFile) -> None:
    """Raise if pages are missing. tifffile returns the pages that it can reach, or zeros."""
    series = file.series[0]
    if series.kind == "ome" and any(page is None for one in file.series for page in one):
        raise EOFError("it has fewer pages than its OME metadata describes")
    last_page = file.pages[-1]
    handle = file.filehandle
    data_end = max(map(sum, zip(last_page.dataoffsets, last_page.databytecounts, strict=False)))
    handle.seek(file.pages.next_page_offset or 0)
    lacks_planes = (file.imagej_metadata or {}).get("images", 1) > 1 and series.ndim == series.keyframe.ndim
    if (lacks_planes and series.kind != "ome") or data_end > handle.size or any(handle.read(file.tiff.offsetsize)):
        raise EOFError("pages are missing")


def _read_stack(stack: _Stack, data: Buffer, xml: str | None, user_axes: str | None, dropped: list[str]) -> SignalFile:
    """Read the samples and metadata of `stack` from the file contents `data`."""
    page = stack.keyframe
    dropped = list(dropped)
    # In microscopy a color map only displays the measurements, which are the samples themselves.
    has_palette = page.photometric == PHOTOMETRIC.PALETTE and stack.kind in (*_PAGE_KINDS, "shaped")
    color_model = _get_color_model(page, has_palette, "C" in stack.axes)
    layout, stack_exif = _read_layout(stack, data, xml, has_palette, dropped)
    pixels = _read_pixels(stack)
    axes = user_axes or _convert_axes(stack)
    if len(axes) != pixels.ndim:
        return SignalFile(pixels, axes, pixels.dtype)  # raises the error about the axes
    if layout.is_planar:
        sample_axis = stack.axes.index("S")
        pixels = np.moveaxis(pixels, sample_axis, -1)
        axes = axes[:sample_axis] + axes[sample_axis + 1 :] + axes[sample_axis]
    if has_palette and page.colormap is not None:
        dropped.append("palette (now RGB)")
        pixels = _convert_palette(page.colormap)[pixels]
        axes += "C"
    has_white_level = pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2
    fields = layout.pages[0].fields
    metadata = ImageMetadata(
        color_model,
        2 ** (layout.packed_bits or 8 * pixels.dtype.itemsize) - 1 if has_white_level else None,
        is_premultiplied=page.extrasamples[-1:] == (EXTRASAMPLE.ASSOCALPHA,),
        is_lossy=page.compression in _JPEG_CODECS,
        icc_profile=fields[tiff_tags.ICC_PROFILE].value if tiff_tags.ICC_PROFILE in fields else None,
        exif=stack_exif,
        xmp=fields[tiff_tags.XMP].value if tiff_tags.XMP in fields else None,
        dpi=exif.read_dpi(layout.codec, fields),
        native=replace(layout, shape=pixels.shape, encoding=replace(layout.encoding, dtype=pixels.dtype)),
        dropped=tuple(dropped),
    )
    has_alpha = axes.endswith("C") and page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    orientation = int(page.tags.valueof(exif.ORIENTATION, 1)) if _is_orientation_applied(stack) else 1
    signal = build_image_signal(pixels, metadata, has_alpha, axes, orientation)
    samples = replace(layout.encoding, dtype=pixels.dtype).decode(signal.samples)
    if layout.is_inverted:
        samples = metadata.white_level - samples
    return replace(signal, samples=samples, stored_dtype=samples.dtype)


def _read_pixels(stack: _Stack) -> Array:
    if len(stack.parts) == 1:
        pixels = stack.parts[0].asarray()
    else:
        pixels = np.empty(stack.shape, stack.keyframe.dtype)
        for index, part in enumerate(stack.parts):
            pixels[index] = part.asarray()
    return pixels.astype(np.uint8) if pixels.dtype == bool else pixels


def _is_orientation_applied(stack: _Stack) -> bool:
    """Return whether viewers honor the Orientation tag. ImageJ, Bio-Formats and GDAL ignore it."""
    return stack.kind in (*_PAGE_KINDS, "shaped") and not any(
        tag in stack.keyframe.tags for tag in geotiff.COORDINATE_TAGS
    )


def _convert_palette(colormap: Array) -> Array:
    """Return the colors as rows of RGB. An 8-bit palette is stored in 16 bits, multiplied by 1, 256 or 257."""
    high, low = np.divmod(colormap.T, 256)
    if not high.any():
        return low.astype(np.uint8)
    return high.astype(np.uint8) if ((low == 0) | (low == high)).all() else colormap.T


def _get_color_model(page: TiffPage, has_palette: bool, has_channel_axis: bool) -> str:
    is_decoded_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_CODECS
    if has_palette or is_decoded_to_rgb or page.photometric == PHOTOMETRIC.RGB:
        return "RGB"
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return "CMYK"
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE):
        raise FileFormatError(f"stores its colors as {PHOTOMETRIC(page.photometric).name}; export it as RGB or gray")
    alpha_count = sum(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples)
    return "" if has_channel_axis or page.samplesperpixel - alpha_count > 1 else "L"


def _convert_axes(stack: _Stack) -> str:
    """Return the `SignalFile` axes. Unlabeled pages are depth, unless they are few or belong to a document."""
    channel_letter = "S" if "S" in stack.axes else "C"
    letters = [{channel_letter: "C", "X": "X", "Y": "Y", "Z": "Z"}.get(letter, "T") for letter in stack.axes]
    unlabeled_axes = [
        axis
        for axis, letter in enumerate(stack.axes)
        if letter in "IQ" and stack.shape[axis] >= CHANNEL_COUNT_RANGE.stop
    ]
    if "Z" not in stack.axes and not _is_document(stack.keyframe):
        for axis in unlabeled_axes:
            letters[axis] = "Z" if len(unlabeled_axes) == 1 else "?"
    return "".join(
        "T" if (letter, length) == ("Z", 1) else letter for letter, length in zip(letters, stack.shape, strict=True)
    )


def _is_document(page: TiffPage) -> bool:
    """Return whether `page` is marked as a page, is bilevel, or has the resolution and size of a scanned sheet."""
    if page.subfiletype & FILETYPE.PAGE or tiff_tags.PAGE_NUMBER in page.tags or page.bitspersample == 1:
        return True
    if page.resolutionunit == tifffile.RESUNIT.NONE or min(page.resolution) <= 0:
        return False
    dpi = page.get_resolution(tifffile.RESUNIT.INCH)[0]
    return _DOCUMENT_DPI[0] <= round(dpi) <= _DOCUMENT_DPI[1] and max(page.shape) / dpi >= _MIN_DOCUMENT_INCHES


def _read_layout(
    stack: _Stack, data: Buffer, xml: str | None, has_palette: bool, dropped: list[str]
) -> tuple[TiffLayout, exif.Exif | None]:
    page = stack.keyframe
    codec = IfdCodec(page.parent.byteorder, page.parent.is_bigtiff)
    dtype = np.dtype(page.dtype)
    first_directory = _read_directory(data, codec, page.offset, dropped)
    pages = [_select_page_tags(page, first_directory, stack, dropped)]
    repeated_tags: set[int] = set()
    last_part = stack.parts[-1]
    if isinstance(last_part, TiffPageSeries):
        repeated_tags = _find_repeated_tags(stack, last_part, data, codec, pages[0].fields, dropped)
    for part in stack.parts[1:]:
        if isinstance(part, TiffPage):
            directory = _read_directory(data, codec, part.offset, dropped)
            pages.append(_select_page_tags(part, directory, stack, dropped))
            dropped += ["EXIF of later pages"] if directory.keys() & {exif.EXIF_IFD, exif.GPS_IFD} else []
    if stack.kind not in _OPEN_KINDS:
        pages = [replace(pages[0], shaped_metadata={"axes": stack.axes})]
    compression = page.compression if page.compression in _LOSSLESS_CODECS else COMPRESSION.ADOBE_DEFLATE
    is_rgb = has_palette or page.photometric == PHOTOMETRIC.YCBCR
    has_packed_bits = isinstance(page.bitspersample, int) and page.bitspersample % 8 and not has_palette
    is_planar = "S" in stack.axes[:-1]
    layout = TiffLayout(
        codec,
        stack.axes.replace("S", "") + "S" if has_palette or is_planar else stack.axes,
        stack.shape,
        SampleEncoding(dtype, nodata=None if has_palette else geotiff.read_nodata(pages[0].fields)),
        {
            "photometric": PHOTOMETRIC.RGB if is_rgb else page.photometric,
            "compression": compression,
            "predictor": page.predictor > 1 and compression != COMPRESSION.NONE and not has_palette,
            "extrasamples": page.extrasamples or None,
            "tile": page.tile if page.tile and len(page.tile) == 2 and not np.mod(page.tile, 16).any() else None,
        },
        tuple(pages),
        frozenset(repeated_tags),
        packed_bits=page.bitspersample if has_packed_bits else None,
        is_planar=is_planar,
        is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE and dtype.name in ("bool", "uint8", "uint16"),
        is_imagej=stack.kind == "imagej",
        ome_xml=xml if stack.kind == "ome" else None,
        voxel_size=_read_voxel_size(stack, xml, pages[0].fields),
    )
    if has_palette:
        layout = replace(layout, pages=tuple(_remove_palette_tags(page_tags) for page_tags in layout.pages))
    exif_fields = {
        tag: entry for tag, entry in pages[0].fields.items() if not (layout.is_imagej and tag == exif.DESCRIPTION)
    }
    return layout, _read_exif(data, codec, first_directory, exif_fields, dropped)


def _read_directory(data: Buffer, codec: IfdCodec, offset: int, dropped: list[str]) -> Directory:
    invalid_tags: list[int] = []
    directory, _ = codec.read_directory(data, offset, invalid_tags)
    dropped += [f"invalid {tiff_tags.format_tag(tag)}" for tag in invalid_tags]
    return directory


def _find_repeated_tags(
    stack: _Stack, series: TiffPageSeries, data: Buffer, codec: IfdCodec, first_fields: Directory, dropped: list[str]
) -> set[int]:
    """Return the tags in which the last page of `series` equals `first_fields`. Append its others to `dropped`."""
    last_page = series[len(series.pages) - 1]
    if last_page is None or last_page.offset in (0, stack.keyframe.offset):
        return set()
    directory = _read_directory(data, codec, last_page.offset, dropped)
    last_fields = _select_page_tags(stack.keyframe, directory, stack, dropped).fields
    repeated_tags = {tag for tag, entry in last_fields.items() if first_fields.get(tag) == entry}
    different_tags = last_fields.keys() - repeated_tags - {exif.DESCRIPTION}
    dropped += [f"{tiff_tags.format_tag(tag)} of later pages" for tag in sorted(different_tags)]
    return repeated_tags


def _select_page_tags(page: TiffPage, directory: Directory, stack: _Stack, dropped: list[str]) -> PageTags:
    """Return the tags to copy. The descriptions that the writer regenerates, OME-XML and tifffile's, are removed."""
    description = directory.get(exif.DESCRIPTION)
    if description and (stack.kind == "ome" or description.value.startswith((b'{"shape":', b"shape="))):
        directory = {tag: entry for tag, entry in directory.items() if tag != exif.DESCRIPTION}
    fields = tiff_tags.select_fields(directory, stack.kind not in _OPEN_KINDS, dropped)
    if _is_orientation_applied(stack):
        fields.pop(exif.ORIENTATION, None)
    shaped_metadata = None
    if stack.kind in ("generic", "shaped") and page.shaped_description:
        shaped_metadata = {}
        with suppress(ValueError):
            items = json.loads(page.shaped_description).items()
            shaped_metadata = {key: value for key, value in items if key not in ("shape", "truncated")}
    return PageTags(fields, shaped_metadata)


def _remove_palette_tags(page: PageTags) -> PageTags:
    """Return `page` without what refers to palette indices."""
    fields = {tag: entry for tag, entry in page.fields.items() if tag not in (tiff_tags.COLOR_MAP, geotiff.GDAL_NODATA)}
    return PageTags(
        fields, page.shaped_metadata and {key: value for key, value in page.shaped_metadata.items() if key != "axes"}
    )


def _read_voxel_size(stack: _Stack, xml: str | None, fields: Directory) -> dict[str, float]:
    if stack.kind == "ome" and xml:
        return ome.read_voxel_size(xml, stack.image_index)
    if stack.kind == "imagej" and exif.DESCRIPTION in fields and min(stack.keyframe.resolution) > 0:
        return imagej.read_voxel_size(fields[exif.DESCRIPTION].value, stack.keyframe.resolution)
    return {}


def _read_exif(
    data: Buffer, codec: IfdCodec, directory: Directory, fields: Directory, dropped: list[str]
) -> exif.Exif | None:
    """Return the text of the copied `fields`, and the directories that `directory` points to, as EXIF."""
    first_directory = {tag: fields[tag] for tag in fields.keys() & tiff_tags.EXIF_TEXT_TAGS}
    first_directory |= {tag: directory[tag] for tag in directory.keys() & {exif.EXIF_IFD, exif.GPS_IFD}}
    if not first_directory:
        return None
    first_directory |= {tag: fields[tag] for tag in fields.keys() & {tiff_tags.SOFTWARE, *tiff_tags.RESOLUTION_TAGS}}
    return exif.read_exif_tree(data, codec, first_directory, dropped).relocate(dropped)
