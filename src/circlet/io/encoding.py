"""Stored integers to physical values and back: nodata markers, and a linear scale with a slope and an intercept."""

from dataclasses import dataclass, replace

import numpy as np

from circlet.io.signal_file import quantize_samples, report_note
from circlet.utils.types import Array, DType


@dataclass(frozen=True)
class SampleEncoding:
    """The mapping ``value = slope * stored + intercept``, where the stored value `nodata` means NaN.

    `stored_range` is the smallest and largest stored integer, by default those of `dtype`.
    """

    dtype: DType
    slope: float = 1
    intercept: float = 0
    nodata: float | None = None
    stored_range: tuple[int, int] | None = None

    @property
    def is_scaled(self) -> bool:
        """Return whether stored and physical values differ."""
        return (self.slope, self.intercept) != (1, 0)

    @property
    def float_dtype(self) -> DType:
        """Return the smallest floating-point type that distinguishes all stored values."""
        if self.dtype.kind in "iu" and abs(self.intercept) > 2**20 * abs(self.slope):
            return np.dtype(np.float64)
        return np.result_type(self.dtype, np.float32)

    def decode(self, stored: Array) -> Array:
        """Return the physical values of `stored`: the array itself if it is unscaled and has no missing sample."""
        is_missing = stored == self._cast_nodata() if self.can_store_nodata() else np.False_
        if not self.is_scaled and not is_missing.any():
            return stored
        values = stored.astype(self.float_dtype)
        values[is_missing] = np.nan
        values *= self.slope
        values += self.intercept
        return values

    def encode(self, values: Array) -> Array:
        """Return the stored samples for `values`. No valid sample is rounded to `nodata`."""
        if self.is_scaled:
            values = (values - np.float64(self.intercept)) / self.slope
        if self.dtype.kind in "iu" and self.stored_range:
            values = np.clip(values, *self.stored_range)
        if not self.can_store_nodata():
            return quantize_samples(values, self.dtype)
        nodata = self._cast_nodata()
        is_missing = np.isnan(values)
        stored = np.array(quantize_samples(np.where(is_missing, 0, values), self.dtype))
        collides = (stored == nodata) & ~is_missing
        if self.dtype.kind in "iu":
            low, high = self._get_stored_range()
            below = int(nodata) - 1 if nodata > low else int(nodata) + 1
            above = int(nodata) + 1 if nodata < high else int(nodata) - 1
            stored[collides] = np.where(values[collides] < nodata, below, above)
        else:
            stored[collides] = np.nextafter(nodata, self.dtype.type(nodata == 0))
        stored[is_missing] = nodata
        return stored

    def can_store_nodata(self) -> bool:
        """Return whether `nodata` is a value of `dtype` other than NaN."""
        if self.nodata is None or np.isnan(self.nodata) or self.dtype.kind not in "iuf":
            return False
        if self.dtype.kind == "f":  # the decimal form of the largest float32 can exceed it
            return abs(self.nodata) <= float(np.finfo(self.dtype).max) * (1 + 1e-5) or bool(np.isinf(self.nodata))
        limits = np.iinfo(self.dtype.name)
        return limits.min <= self.nodata <= limits.max and self.nodata == int(self.nodata)

    def fit_range(self, values: Array) -> "SampleEncoding":
        """Return an encoding in which `values` do not saturate, or report the saturation.

        Only a slope other than 1 is widened. It means that the writer mapped the original values to the full stored
        range, which deblurring exceeds; with a slope of 1, the stored integers are counts.
        """
        if self.dtype.kind not in "iu":
            return self
        low, high = self._get_stored_range()
        minimum, maximum = sorted(self.slope * limit + self.intercept for limit in (low, high))
        tolerance = abs(self.slope) / 2
        is_below = values < minimum - tolerance
        is_above = values > maximum + tolerance
        if self.slope == 1 or self.slope < 0:
            if saturated_count := np.count_nonzero(is_above) + np.count_nonzero(is_below & (minimum != 0)):
                report_note(f"{saturated_count:,} samples saturated in {self.dtype.name}; a float output keeps them")
            return self
        if not is_above.any() and not (minimum != 0 and is_below.any()):
            return self
        if minimum != 0:
            minimum = min(minimum, float(np.nanmin(values)))
        slope = (max(maximum, float(np.nanmax(values))) - minimum) / (high - low)
        return replace(self, slope=slope, intercept=minimum - slope * low)

    def _get_stored_range(self) -> tuple[int, int]:
        limits = np.iinfo(self.dtype.name)
        return self.stored_range or (limits.min, limits.max)

    def _cast_nodata(self) -> np.number:
        nodata = self.nodata or 0
        if self.dtype.kind == "f" and np.isfinite(nodata):
            limit = float(np.finfo(self.dtype).max)
            nodata = np.copysign(limit, nodata) if abs(nodata) > limit * (1 - 1e-5) else nodata
        return self.dtype.type(nodata)
