"""Units of length as OME, OME-Zarr, ImageJ and NIfTI spell them."""

from collections.abc import Mapping

METERS_PER_INCH = 0.0254
_MICROMETERS_PER_UNIT = {
    **dict.fromkeys(("Å", "angstrom"), 1e-4),
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "\\u00B5m", "\\u00b5m", "micron", "microns", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("in", "inch"), 25400.0),
    **dict.fromkeys(("m", "meter"), 1e6),
}


def convert_to_micrometers(lengths: Mapping[str, tuple[float, object]]) -> dict[str, float]:
    """Convert `lengths`, a (value, unit name) pair by axis letter, omitting unknown units and nonpositive values."""
    return {
        letter: value * _MICROMETERS_PER_UNIT[str(unit)]
        for letter, (value, unit) in lengths.items()
        if str(unit) in _MICROMETERS_PER_UNIT and value > 0
    }
