"""The world coordinate system (WCS) of an upscaled FITS image.

References
----------
Greisen and Calabretta (2002), Representations of world coordinates in FITS. Shupe et al. (2005), The SIP convention.
"""

import re
from collections.abc import Sequence

from astropy.io import fits

from circlet.io.signal_file import report_dropped

_DETECTOR_KEY = re.compile(
    r"(CPDIS|CQDIS|D2IMDIS|D2IMERR|D2IMEXT|CPERR|DP|DQ|D2IM|LTV|LTM|CNPIX|AMD[XY]|PPO)[\d_]*(\..*)?"
    r"|PLTRAH|(DATA|BIAS|TRIM)SEC"
)
_PIXEL_SIZE_KEY = re.compile(r"[XY]PIXSZ|PIXSCALE|SECPIX[12]?")


def scale_wcs(header: fits.Header, factors: Sequence[float]) -> None:
    """Update `header` in place for the same field of view with `factors[i]` times the pixels on axis i + 1."""

    def get_factor(axis_number: str) -> float:
        return factors[int(axis_number) - 1] if 0 < int(axis_number) <= len(factors) else 1

    for key in list(header):  # absent keywords default to CRPIX = 0 and CDELT = 1
        if (match := re.fullmatch(r"CRVAL(\d+)([A-Z]?)", key)) and get_factor(match[1]) != 1:
            header.setdefault(f"CRPIX{match[1]}{match[2]}", 0.0)
            if not header[f"CD{match[1]}_?{match[2]}"]:
                header.setdefault(f"CDELT{match[1]}{match[2]}", 1.0)
    dropped = []
    for key in dict.fromkeys(header):
        if _DETECTOR_KEY.fullmatch(key):
            dropped.append("detector sections and distortion tables")
            header.remove(key, ignore_missing=True, remove_all=True)
        elif match := re.fullmatch(r"CRPIX(\d+)[A-Z]?", key):  # pixel 1 extends from 0.5 to 1.5
            header[key] = (float(header[key]) - 0.5) * get_factor(match[1]) + 0.5
        elif match := re.fullmatch(r"CDELT(\d+)[A-Z]?|CD\d+_(\d+)[A-Z]?", key):
            header[key] = float(header[key]) / get_factor(match[1] or match[2])
        elif match := re.fullmatch(r"PC(\d+)_(\d+)[A-Z]?", key):
            header[key] = float(header[key]) * get_factor(match[1]) / get_factor(match[2])
        elif match := re.fullmatch(r"([AB])P?_(\d+)_(\d+)", key):
            gain = factors[match[1] == "B"] / (factors[0] ** int(match[2]) * factors[1] ** int(match[3]))
            header[key] = float(header[key]) * gain
        elif _PIXEL_SIZE_KEY.fullmatch(key) and isinstance(header[key], int | float):
            header[key] /= factors[0]
    report_dropped(".fits", dropped)
