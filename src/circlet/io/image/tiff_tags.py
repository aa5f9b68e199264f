"""Which tags of a TIFF page are copied, and how a TIFF input was stored."""

from dataclasses import dataclass, field, replace
from typing import Any

import tifffile

from circlet.io.encoding import SampleEncoding
from circlet.io.image import exif, geotiff, ifd, imagej
from circlet.io.image.ifd import Directory, Field, IfdCodec
from circlet.io.image.previews import sanitize_binary, sanitize_photoshop_resources, sanitize_text, sanitize_xmp
from circlet.io.signal_file import FileMetadata, report_dropped

SUBFILE_TYPE, PAGE_NUMBER, COLOR_MAP, XMP, ICC_PROFILE = 254, 297, 320, 700, 34675
RESOLUTION_TAGS = (exif.X_RESOLUTION, exif.Y_RESOLUTION, exif.RESOLUTION_UNIT)
# Describe the stored samples; the writer generates them.
STRUCTURE_TAGS = {
    *range(255, 267),
    *(273, 277, 278, 279, 280, 281, 284, *range(288, 294), 317, *range(322, 326), 330, *range(338, 342), 347),
    *(*range(512, 522), *range(529, 533), *range(32995, 32999), 50674, exif.EXIF_IFD, exif.GPS_IFD),
}
# Text that EXIF shares with TIFF: document, description, make, model, page, date, artist, host, copyright, Windows'.
EXIF_TEXT_TAGS = {269, 270, 271, 272, 285, 306, 315, 316, 33432, 18246, 18249, *range(0x9C9B, 0x9CA0)}
SOFTWARE = 305
_FIRST_PRIVATE_TAG = 32768
_IPTC = 33723
_IMAGEJ_TAGS = {imagej.BYTE_COUNTS_TAG, imagej.METADATA_TAG}
_GDAL_TAGS = {geotiff.GDAL_METADATA, geotiff.GDAL_NODATA}
_KNOWN_PRIVATE_TAGS = {
    *(_IPTC, ICC_PROFILE, exif.PHOTOSHOP_RESOURCES),
    *(EXIF_TEXT_TAGS | geotiff.COORDINATE_TAGS | _IMAGEJ_TAGS | _GDAL_TAGS),
}
# The first points to a directory; readers that see the second expect Micro-Manager's file header and index.
_UNCOPYABLE_TAGS = {400, 51123}
_OPAQUE_TYPES = {ifd.BYTE, ifd.LONG, ifd.UNDEFINED, 13, ifd.LONG8, 18}  # can be offsets, or contain them
_MAX_PRIVATE_NUMBERS = 256


@dataclass(frozen=True)
class PageTags:
    """The fields of a page, and tifffile's JSON metadata, whose shape is regenerated."""

    fields: Directory
    shaped_metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class TiffLayout(FileMetadata):
    """How a stack of TIFF pages was stored.

    Attributes
    ----------
    axes, shape
        tifffile's axis letters and their lengths, with the samples of a pixel, S, last.
    options
        Keywords of `tifffile.TiffWriter.write`.
    pages
        The tags of each page or, if the stack is written in one call, of the first.
    repeated_tags
        The tags of the first page that every page has.
    packed_bits
        The bit depth, if it is not a multiple of 8.
    is_inverted
        Whether 0 is stored for white.
    ome_xml
        The OME-XML of the whole file.
    """

    codec: IfdCodec
    axes: str
    shape: tuple[int, ...]
    encoding: SampleEncoding
    options: dict[str, Any]
    pages: tuple[PageTags, ...]
    repeated_tags: frozenset[int] = frozenset()
    packed_bits: int | None = None
    is_planar: bool = False
    is_inverted: bool = False
    is_imagej: bool = False
    ome_xml: str | None = None
    voxel_size: dict[str, float] = field(default_factory=dict)

    def get_voxel_size(self) -> dict[str, float]:
        """Return `voxel_size`."""
        return self.voxel_size

    def redact(self) -> "TiffLayout":
        """Return the layout without ImageJ's overlays."""
        fields = imagej.remove_blocks(self.pages[0].fields, self.codec, imagej.OVERLAY_BLOCKS)
        report_dropped(".tif", ["ImageJ overlays"] if fields != self.pages[0].fields else [])
        return replace(self, pages=(replace(self.pages[0], fields=fields), *self.pages[1:]))

    def list_fields(self) -> list[str]:
        """Return the names of what `ImageMetadata` does not represent."""
        tags = set(self.pages[0].fields)
        is_present = {
            "voxel size": self.voxel_size,
            "ImageJ metadata": self.is_imagej,
            "OME metadata": self.ome_xml,
            "map coordinates": tags & geotiff.COORDINATE_TAGS,
            "tifffile metadata": (self.pages[0].shaped_metadata or {}).keys() - {"axes"},
        }
        tags -= {SUBFILE_TYPE, SOFTWARE, exif.ORIENTATION, XMP, ICC_PROFILE, *RESOLUTION_TAGS}
        tags -= EXIF_TEXT_TAGS | geotiff.COORDINATE_TAGS | _IMAGEJ_TAGS
        return [name for name, value in is_present.items() if value] + [format_tag(tag) for tag in sorted(tags)]


def select_fields(directory: Directory, is_vendor_format: bool, dropped: list[str]) -> Directory:
    """Return the fields of a page that remain valid in a new file, without previews. Append the rest to `dropped`.

    If `is_vendor_format`, unknown private tags are dropped too, since readers derive the vendor's layout from them.
    """
    selected = {}
    for tag, entry in directory.items():
        if tag in STRUCTURE_TAGS:
            continue
        is_opaque = entry.type in _OPAQUE_TYPES or (entry.type != ifd.ASCII and entry.count > _MAX_PRIVATE_NUMBERS)
        if tag in _UNCOPYABLE_TAGS or (is_unknown_private(tag) and (is_opaque or is_vendor_format)):
            dropped.append(format_tag(tag))
        else:
            selected[tag] = _sanitize_field(tag, entry, dropped)
    return {tag: entry for tag, entry in selected.items() if entry.value}


def is_unknown_private(tag: int) -> bool:
    """Return whether `tag` is a private tag whose meaning circlet does not know."""
    return tag >= _FIRST_PRIVATE_TAG and tag not in _KNOWN_PRIVATE_TAGS


def format_tag(tag: int) -> str:
    """Return the name of `tag` for a message."""
    return f"TIFF tag {tifffile.TIFF.TAGS.get(tag, str(tag))}"


def _sanitize_field(tag: int, entry: Field, dropped: list[str]) -> Field:
    if tag == XMP:
        return Field(entry.type, sanitize_xmp(entry.value, dropped) or b"")
    if tag == exif.PHOTOSHOP_RESOURCES:
        return Field(entry.type, sanitize_photoshop_resources(entry.value, dropped))
    if tag == geotiff.GDAL_METADATA:
        return geotiff.remove_statistics(entry, dropped)
    if tag == _IPTC:
        return Field(entry.type, sanitize_binary(entry.value, "IPTC", dropped))
    return Field(
        entry.type, sanitize_text(entry.value, format_tag(tag), dropped) if entry.type == ifd.ASCII else entry.value
    )
