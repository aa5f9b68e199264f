"""TIFF, including BigTIFF, ImageJ, OME-TIFF and GeoTIFF."""

from circlet.io.image.tiff_reader import read_signal
from circlet.io.image.tiff_writer import check_writable, write_signal

__all__ = ["check_writable", "read_signal", "write_signal"]
