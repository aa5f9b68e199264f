"""GeoTIFF and GDAL tags: the nodata value, and the map coordinates of an upscaled raster (OGC GeoTIFF 1.1)."""

import re

import numpy as np

from circlet.io.image import ifd
from circlet.io.image.ifd import Directory, Field, IfdCodec

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, KEY_DIRECTORY = 33550, 33922, 34264, 34735
GDAL_METADATA, GDAL_NODATA, RPC_COEFFICIENTS = 42112, 42113, 50844
COORDINATE_TAGS = {PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, KEY_DIRECTORY, 34736, 34737, RPC_COEFFICIENTS}
_RASTER_TYPE_KEY, _PIXEL_IS_POINT = 1025, 2
_STATISTICS = re.compile(rb'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>')


def read_nodata(directory: Directory) -> float | None:
    """Return GDAL's nodata value, or None."""
    try:
        return float(directory[GDAL_NODATA].value.strip(b"\0").replace(b",", b"."))
    except (KeyError, ValueError):
        return None


def remove_statistics(field: Field, dropped: list[str]) -> Field:
    """Return GDAL's metadata without the cached band statistics, which describe the original samples."""
    value = _STATISTICS.sub(b"", field.value)
    if value != field.value:
        dropped.append("GDAL band statistics")
    return Field(field.type, value)


def scale_coordinates(directory: Directory, codec: IfdCodec, scale_factor: float) -> Directory:
    """Return `directory` for a raster that covers the same area with `scale_factor` times as many rows and columns."""
    keys = codec.unpack_numbers(directory.get(KEY_DIRECTORY))
    is_point = [_RASTER_TYPE_KEY, 0, 1, _PIXEL_IS_POINT] in [
        keys[index : index + 4] for index in range(4, len(keys), 4)
    ]
    center_shift = (scale_factor - 1) / 2  # the new index of the center of the old pixel 0
    shift = center_shift if is_point else 0
    scaled = dict(directory)
    for tag in directory.keys() & {PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, RPC_COEFFICIENTS}:
        values = np.array(codec.unpack_numbers(directory[tag]), float)
        if tag == PIXEL_SCALE:
            values[:2] /= scale_factor
        elif tag == TIE_POINTS:
            indices = values.reshape(-1, 6)[:, :2]
            indices[...] = indices * scale_factor + shift
        elif tag == TRANSFORMATION:
            matrix = values.reshape(4, 4)
            matrix[:, :2] /= scale_factor
            matrix[:, 3] -= shift * matrix[:, :2].sum(axis=1)
        else:  # the line and sample offsets, which refer to pixel centers, and their scales
            values[2:4] = values[2:4] * scale_factor + center_shift
            values[7:9] *= scale_factor
        scaled[tag] = codec.pack_numbers(ifd.DOUBLE, *values)
    return scaled
