"""OME-XML. It is edited with minidom, which is slower than ElementTree but keeps namespace prefixes and comments."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from xml.dom import minidom
from xml.etree import ElementTree

from circlet.io.image.previews import remove_encoded_images
from circlet.io.signal_file import SPATIAL_AXES, FileFormatError, SignalFile, report_dropped
from circlet.io.units import convert_to_micrometers
from circlet.utils.types import DType

PIXEL_TYPES = {
    **{name: name for name in ("int8", "int16", "int32", "uint8", "uint16", "uint32")},
    **{"float32": "float", "float64": "double", "complex64": "complex", "complex128": "double-complex"},
}
_PIXELS_PATH = "{*}Image/{*}Pixels"
_MULTIFILE_MESSAGE = "is one part of an OME-TIFF image that spans several files; export the image as one TIFF"


@dataclass(frozen=True)
class ImageUpdate:
    """The state of one Image after restoration.

    Attributes
    ----------
    length_ratios
        The new length divided by the old, by letter, for each axis that was upscaled by `scale_factor`.
    plane_count
        The number of TIFF pages of the image, or None if it is not stored in TIFF.
    dtype
        The new sample type, or None if it is unchanged.
    """

    length_ratios: dict[str, float]
    scale_factor: float
    plane_count: int | None = None
    dtype: DType | None = None


def select_local_images(xml: str, file_name: str) -> str | None:
    """Return `xml` with only the Images whose planes are in the file `file_name`, or None if it is malformed.

    Micro-Manager writes one file per stage position, and describes all positions in each.
    """
    try:
        all_pixels = ElementTree.fromstring(xml).findall(_PIXELS_PATH)
    except ElementTree.ParseError:
        return None
    is_self_contained = all(
        pixels.find("{*}TiffData") is not None and pixels.find("{*}TiffData/{*}UUID") is None for pixels in all_pixels
    )
    if all_pixels and is_self_contained:
        return xml
    root = minidom.parseString(xml).documentElement
    assert root is not None
    if _find_elements(root, "BinaryOnly"):
        raise FileFormatError(_MULTIFILE_MESSAGE)
    references = _find_elements(root, "UUID")
    local_ids = {root.getAttribute("UUID")} & set(map(_get_text, references))
    local_ids = local_ids or {_get_text(item) for item in references if item.getAttribute("FileName") == file_name}
    if not local_ids and len(set(map(_get_text, references))) > 1:
        raise FileFormatError("belongs to a set of OME-TIFF files that does not list it; restore its original name")
    for image in _find_elements(root, "Image"):
        is_local = {
            not local_ids or all(_get_text(item) in local_ids for item in _find_elements(planes, "UUID"))
            for planes in _find_elements(image, "TiffData")
        }
        if len(is_local) > 1:
            raise FileFormatError(_MULTIFILE_MESSAGE)
        if True not in is_local:
            image_references = _find_elements(root, "ImageRef")
            _remove_elements([image, *(item for item in image_references if _has_same_id(item, image))])
    _remove_elements(references)
    return root.toxml() if _find_elements(root, "Image") else None


def read_voxel_size(xml: str, image_index: int) -> dict[str, float]:
    """Return the physical pixel size of the Image at `image_index`, in micrometers by axis letter."""
    pixels = ElementTree.fromstring(xml).findall(_PIXELS_PATH)[image_index]
    return convert_to_micrometers(
        {
            letter: (float(size), pixels.get(f"PhysicalSize{letter}Unit", "µm"))
            for letter in SPATIAL_AXES
            if (size := pixels.get(f"PhysicalSize{letter}"))
        }
    )


def count_images(xml: str) -> int:
    """Return the number of Images in `xml`."""
    return len(ElementTree.fromstring(xml).findall(_PIXELS_PATH))


def update_images(xml: str | bytes, updates: Sequence[ImageUpdate], suffix: str) -> bytes:
    """Return `xml` with one of `updates` applied to each Image. In TIFF, the planes are in their dimension order."""
    document = minidom.parseString(xml)
    root = document.documentElement
    assert root is not None
    if root.hasAttribute("UUID"):
        root.setAttribute("UUID", uuid.uuid4().urn)
    dropped = []
    first_page = 0
    for pixels, update in zip(_find_elements(root, "Pixels"), updates, strict=False):
        for letter, ratio in update.length_ratios.items():
            if not pixels.hasAttribute(f"Size{letter}"):
                raise FileFormatError(f"OME cannot describe an upscaled {letter} axis; mark it as T with --axes")
            pixels.setAttribute(f"Size{letter}", str(round(int(pixels.getAttribute(f"Size{letter}")) * ratio)))
            if size := pixels.getAttribute(f"PhysicalSize{letter}"):
                pixels.setAttribute(f"PhysicalSize{letter}", str(float(size) / update.scale_factor))
        if set(update.length_ratios) - set("XY") and _remove_elements(_find_elements(pixels, "Plane")):
            dropped.append("OME plane positions and times")
        if update.length_ratios and _remove_elements(_find_elements(root, "ROI") + _find_elements(root, "ROIRef")):
            dropped.append("OME regions of interest")
        if update.dtype is not None:
            pixels.setAttribute("Type", PIXEL_TYPES[update.dtype.name])
            if pixels.hasAttribute("SignificantBits"):
                pixels.removeAttribute("SignificantBits")
        if update.plane_count is not None:
            planes = _find_elements(pixels, "TiffData")
            _remove_elements(planes[1:])
            for name in list(planes[0].attributes.keys()):
                planes[0].removeAttribute(name)
            planes[0].setAttribute("IFD", str(first_page))
            planes[0].setAttribute("PlaneCount", str(update.plane_count))
            first_page += update.plane_count
    encoded = document.toxml("UTF-8")
    sanitized = remove_encoded_images(encoded)
    report_dropped(suffix, dropped if sanitized == encoded else [*dropped, "preview in OME-XML"])
    return sanitized


def resize_companion(xml: bytes, signals: Sequence[SignalFile], dtype: DType | None) -> bytes:
    """Return the OME-XML of a Zarr store, updated for one of `signals` per Image and for the sample type `dtype`."""
    updates = []
    for pixels, signal in zip(_find_elements(minidom.parseString(xml), "Pixels"), signals, strict=False):
        ratios = {
            letter: length / int(pixels.getAttribute(f"Size{letter}"))
            for letter, length in zip(signal.axes, signal.samples.shape, strict=True)
            if letter in SPATIAL_AXES and signal.scale_factor != 1
        }
        updates.append(ImageUpdate(ratios, signal.scale_factor, dtype=dtype))
    return update_images(xml, updates, ".zarr")


def _find_elements(parent: minidom.Element | minidom.Document, name: str) -> list[minidom.Element]:
    return list(parent.getElementsByTagNameNS("*", name))


def _remove_elements(elements: list[minidom.Element]) -> bool:
    """Remove `elements` from their parents, and return whether there were any."""
    for element in elements:
        if element.parentNode is not None:
            element.parentNode.removeChild(element)  # type: ignore[arg-type]
    return bool(elements)


def _get_text(element: minidom.Element) -> str:
    return "".join(node.data for node in element.childNodes if isinstance(node, minidom.Text)).strip()


def _has_same_id(first: minidom.Element, second: minidom.Element) -> bool:
    return first.getAttribute("ID") == second.getAttribute("ID")
