"""The metadata of a camera RAW file, importable without rawpy."""

from dataclasses import dataclass

from circlet.io.image.metadata import ImageMetadata
from circlet.io.signal_file import FileMetadata
from circlet.utils.types import FloatArray, IntArray


@dataclass(frozen=True)
class RawMetadata(FileMetadata):
    """What is required to develop the samples.

    Attributes
    ----------
    pattern : ndarray of shape (size, size), or None
        The color filter at the upright mosaic's top left corner, as 0, 1 and 2 for red, green and blue. None if the
        samples are not a mosaic: they are then monochrome, or camera RGB with a channel axis.
    black_levels : ndarray of shape (4,)
        The stored value of black for each of LibRaw's color indices. It is already subtracted.
    white_level
        The value of the samples at which the sensor saturates.
    white_balance : ndarray of shape (3,)
        The gains that make the scene's white neutral. The smallest is 1.
    color_matrix : ndarray of shape (3, 3)
        From white-balanced camera RGB to linear sRGB.
    image
        The EXIF and XMP of the developed image.
    """

    pattern: IntArray | None
    black_levels: FloatArray
    white_level: float
    white_balance: FloatArray
    color_matrix: FloatArray
    image: ImageMetadata

    def get_white_level(self) -> float:
        """Return `white_level`."""
        return self.white_level

    def list_fields(self) -> list[str]:
        """Return the names of what an undeveloped output loses."""
        return ["color filter pattern, white balance and color matrix", *self.image.list_fields()]
