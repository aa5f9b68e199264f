"""Building the dataset of a derived DICOM image (PS3.3, C.7.6.1.1.2 and C.12.4)."""

import copy
import functools
from collections.abc import Iterator

import numpy as np
from pydicom import DataElement, Dataset, uid
from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.tag import BaseTag
from pydicom.valuerep import format_number_as_ds

import circlet
from circlet.io.image.dicom_geometry import Frame
from circlet.io.image.previews import erase_binary_images
from circlet.utils.types import Array, FloatArray

_STALE_KEYWORDS = (
    *("SmallestImagePixelValue", "LargestImagePixelValue", "SmallestPixelValueInSeries", "LargestPixelValueInSeries"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", "DataSetTrailingPadding", "InstanceCreatorUID"),
)
_SPACING_KEYWORDS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing")
_PIXEL_GRID_KEYWORDS = ("SequenceOfUltrasoundRegions", "ShutterShape", "CollimatorShape")
_OVERLAY_GROUPS = range(0x6000, 0x6020)
_PALETTE_TAGS = range(0x00281100, 0x00281230)
_PIXEL_DATA = 0x7FE00010
_PIXEL_DATA_TAG_BYTES = b"\xe0\x7f\x10\x00"
_ITEM_TAG_BYTES = b"\xfe\xff\x00\xe0"
_MAX_TRANSPARENT_SIZE = 1024  # bytes; a longer private value could be an uncompressed preview
_REFERENCE_CODE = ("121322", "DCM", "Source image for image processing operation")


def derive_dataset(source: Dataset, dropped: list[str]) -> Dataset:
    """Return a copy of `source` that is marked as derived from it, with new UIDs and without previews."""
    dataset = copy.deepcopy(source)
    image_type = dataset.get("ImageType") or []
    dataset.ImageType = ["DERIVED", "SECONDARY", *([] if isinstance(image_type, str) else image_type[2:])]
    for item in _iter_items(dataset):
        if "FrameType" in item:  # an enhanced image's second value must be PRIMARY
            item.FrameType = ["DERIVED", *item.FrameType[1:]]
            dataset.ImageType[1] = "PRIMARY"
    dataset.SOPInstanceUID = uid.generate_uid(prefix=None)
    dataset.SeriesInstanceUID = _derive_series_uid(str(source.get("SeriesInstanceUID")))
    descriptions = [source.get("DerivationDescription"), f"Processed with circlet {circlet.__version__}"]
    dataset.DerivationDescription = "; ".join(filter(None, descriptions))[-1024:]
    if source.get("SOPClassUID") and source.get("SOPInstanceUID"):
        purpose = Dataset()
        purpose.CodeValue, purpose.CodingSchemeDesignator, purpose.CodeMeaning = _REFERENCE_CODE
        reference = Dataset()
        reference.ReferencedSOPClassUID = source.SOPClassUID
        reference.ReferencedSOPInstanceUID = source.SOPInstanceUID
        reference.PurposeOfReferenceCodeSequence = [purpose]
        dataset.SourceImageSequence = [reference]
    for keyword in _STALE_KEYWORDS:
        dataset.pop(keyword, None)
    if _remove_keywords(dataset, ("DigitalSignaturesSequence", "MACParametersSequence")):
        dropped.append("digital signatures")
    if _remove_previews(dataset):
        dropped.append("icon image")
    syntax = source.file_meta.get("TransferSyntaxUID")
    if syntax and syntax.is_compressed:
        dropped.append(f"compression ({syntax.name})")
    dataset.preamble = bytes(128)  # it can hold a TIFF header with offsets into the old file
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.MediaStorageSOPClassUID = dataset.get("SOPClassUID") or uid.SecondaryCaptureImageStorage
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    # Elements that were stored without a type keep that encoding, even if the source declared another.
    is_implicit = syntax == uid.ImplicitVRLittleEndian or any(element.VR is None for element in source.elements())
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return dataset


def set_pixels(dataset: Dataset, stored: Array, is_color: bool) -> None:
    """Store `stored`, of shape (n_frames, height, width[, 3]), in `dataset` without compression."""
    dataset.Rows, dataset.Columns = stored.shape[1:3]
    if is_color:
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            dataset.BitsAllocated = dataset.BitsStored = 8 * stored.itemsize
            dataset.PixelRepresentation = 0
            del dataset[_PALETTE_TAGS.start : _PALETTE_TAGS.stop]
        dataset.PhotometricInterpretation = "RGB"
        dataset.SamplesPerPixel = 3
        dataset.PlanarConfiguration = 0
    data = stored.astype(stored.dtype.newbyteorder("<")).tobytes()
    if stored.dtype.kind == "f":
        setattr(dataset, "FloatPixelData" if stored.itemsize == 4 else "DoubleFloatPixelData", data)
        return
    dataset.BitsAllocated = 8 * stored.itemsize
    dataset.HighBit = dataset.BitsStored - 1
    dataset.add_new(_PIXEL_DATA, "OB" if stored.itemsize == 1 else "OW", data + bytes(len(data) % 2))


def scale_geometry(dataset: Dataset, scale_factor: float, displacement: FloatArray | None, dropped: list[str]) -> None:
    """Update `dataset` for pixels that are `scale_factor` times denser and, if given, moved by `displacement`."""
    pixel_steps = Frame(dataset).get_pixel_steps()
    shift = np.zeros(3) if displacement is None else displacement
    if pixel_steps is not None:  # positions are pixel centers
        shift = shift + pixel_steps.sum(axis=0) * (1 / scale_factor - 1) / 2
    directions = Frame(dataset).get_directions()
    spacing_keywords = (
        _SPACING_KEYWORDS if displacement is None else (*_SPACING_KEYWORDS, "SliceThickness", "SpacingBetweenSlices")
    )
    for item in _iter_items(dataset):
        for keyword in spacing_keywords:
            if item.get(keyword):
                set_numbers(item, keyword, np.array(item.get(keyword), float) / scale_factor)
        if item.get("ImagePositionPatient"):
            set_numbers(item, "ImagePositionPatient", np.array(item.ImagePositionPatient, float) + shift)
    if displacement is not None and directions is not None and "SliceLocation" in dataset:
        set_numbers(dataset, "SliceLocation", np.array(dataset.ImagePositionPatient, float) @ np.cross(*directions))
    overlay_tags = [tag for tag in dataset.keys() if tag.group in _OVERLAY_GROUPS]  # noqa: SIM118
    for tag in overlay_tags:
        del dataset[tag]
    if _remove_keywords(dataset, _PIXEL_GRID_KEYWORDS) or overlay_tags:
        dropped.append("overlays, shutters and ultrasound regions")


def set_numbers(dataset: Dataset, keyword: str, numbers: Array | float) -> None:
    """Set a decimal string attribute, whose values are limited to 16 characters."""
    setattr(dataset, keyword, [format_number_as_ds(float(number)) for number in np.atleast_1d(numbers)])


def redact_dataset(source: Dataset, dropped: list[str]) -> Dataset:
    """Return a copy of `source` without long private values, and append their description to `dropped`."""
    dataset = copy.deepcopy(source)
    for item in _iter_items(dataset):
        for tag, value in _list_private_values(item):
            if len(value) > _MAX_TRANSPARENT_SIZE:
                dropped.append("long private attributes")
                del item[tag]
    return dataset


@functools.cache
def _derive_series_uid(source_uid: str) -> uid.UID:
    """Return one new UID per source series, so that files that are processed separately stay in one series."""
    return uid.generate_uid(prefix=None)


def _iter_items(dataset: Dataset) -> Iterator[Dataset]:
    """Yield `dataset` and the items of all its nested sequences."""
    yield dataset
    for sequence in _list_sequences(dataset):
        for item in sequence.value:
            yield from _iter_items(item)


def _list_sequences(dataset: Dataset) -> list[DataElement]:
    """Return the sequence elements. Others stay undecoded, so that text in a wrong character set is copied as it is."""
    return [
        dataset[element.tag]
        for element in list(dataset.elements())
        if (element.VR or (dictionary_has_tag(element.tag) and dictionary_VR(element.tag))) == "SQ"
    ]


def _list_private_values(dataset: Dataset) -> list[tuple[BaseTag, bytes]]:
    """Return the tags and the undecoded values of the private elements that are not known to be sequences."""
    elements = [element for element in dataset.elements() if element.tag.is_private and element.VR != "SQ"]
    return [(element.tag, element.value) for element in elements if isinstance(element.value, bytes)]


def _remove_keywords(dataset: Dataset, keywords: tuple[str, ...]) -> bool:
    return any([dataset.pop(keyword, None) is not None for keyword in keywords])  # noqa: C419


def _remove_previews(dataset: Dataset) -> bool:
    """Remove icon sequences, standard or private, and private image files. Return whether there were any."""
    is_changed = False
    for item in _iter_items(dataset):
        tags = [
            element.tag for element in _list_sequences(item) if any(_PIXEL_DATA in child for child in element.value)
        ]
        for tag, value in _list_private_values(item):
            is_icon_sequence = value.startswith(_ITEM_TAG_BYTES) and _PIXEL_DATA_TAG_BYTES in value  # in implicit VR
            if is_icon_sequence or erase_binary_images(value) != value:
                tags.append(tag)
        for tag in tags:
            is_changed = True
            del item[tag]
    return is_changed
