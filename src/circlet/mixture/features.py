"""Conversion of rows to the features that a mixture scores, in units in which float32 is precise enough."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from circlet.data.sampling import compute_observed_mean
from circlet.dsp.transforms import Transform, view_as_complex, view_as_real
from circlet.mixture.model import Mixture
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import aligned_zeros, count_lanes, get_pointer, load, round_up_to_lanes, sqrt, store
from circlet.utils.types import Array

CHUNK_VALUES = 1 << 17  # rows are transformed in chunks that stay in cache
SCALE_SAMPLE_VALUES = 1 << 20  # the scale is estimated from at most about this many samples
MAX_MAGNITUDE = {4: 1e10, 8: 1e100}  # by item size: scaled samples are clipped here, so that no score overflows
ROUNDING_POWER = 1e-26  # relative to the total power, anything smaller is float64 rounding error


class EncodedBatch(NamedTuple):
    """Encoded rows. In `features` and `coefficients`, missing samples are filled with their row's observed mean."""

    features: Array  # (n_rows, width): coefficients or, for zero means, the square root of the periodogram
    weights: Array  # (n_rows,)
    incomplete_rows: Array  # (n_incomplete,): the indices of rows with missing samples
    coefficients: Array  # (n_incomplete, transform.size)
    missing: Array  # (n_incomplete, transform.size)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Maps a row to ``transform((row - center) / scale)``. Zero-mean models have no center.

    Rows are complex if the transform is. `center` and all coefficients are real, with interleaved parts.
    """

    transform: Transform
    center: Array | None
    scale: float

    @classmethod
    def from_rows(cls, transform: Transform, rows: Array, weights: Array, has_means: bool) -> Self:
        """Choose the center and the scale from weighted rows."""
        rows = view_as_real(_fill_missing(rows))
        center = np.einsum("n,nf->f", weights / weights.sum(), rows) if has_means else None
        subsample = rows[:: 1 + rows.size // SCALE_SAMPLE_VALUES].astype(np.float64)
        variances = np.mean(transform.apply_forward(subsample if center is None else subsample - center) ** 2, axis=0)
        variance = estimate_signal_variance(variances[transform.n_parts - 1 :], float(np.mean(subsample**2)))
        return cls(transform, center, math.sqrt(variance) or 1.0)

    @classmethod
    def from_model(cls, model: Mixture) -> Self:
        """Choose the center and the scale for the rows that `model` describes."""
        variances = model.weights @ model.variances
        center = None if model.means is None else (model.weights @ model.means).astype(np.float64)
        return cls(model.transform, center, math.sqrt(estimate_signal_variance(variances, variances.mean())) or 1.0)

    @property
    def multiplicity(self) -> Array:
        """The number of coefficients that each feature represents."""
        return self.transform.multiplicity if self.center is None else np.ones(self.transform.size)

    def to_bins(self, powers: Array) -> Array:
        """Convert `powers` of features to those of bins."""
        return powers if self.center is None else self.transform.average_bins(powers)

    def to_features(self, variances: Array) -> Array:
        """Convert `variances` of bins to those of features."""
        return variances if self.center is None else variances[..., self.transform.bin_indices]

    def compute_coefficients(self, rows: Array) -> Array:
        """Return the coefficients of C-contiguous `rows`, in their precision. Frequency zero is NaN if a sample is."""
        rows = view_as_real(rows)
        limit = MAX_MAGNITUDE[rows.itemsize]
        if self.transform.is_complex:
            centered = rows if self.center is None else rows - self.center
            scaled = np.clip(centered * np.float64(1 / self.scale), -limit, limit)
            return self.transform.apply_forward(scaled.astype(rows.dtype))
        center = np.zeros(self.transform.size) if self.center is None else self.center
        residuals = np.empty(rows.shape, rows.dtype)
        row_means = np.empty(len(rows))
        read_only_rows = rows.view()
        read_only_rows.flags.writeable = False  # Numba would otherwise compile once for each value of this flag
        _split_row_means(read_only_rows, center, 1 / self.scale, limit, residuals, row_means)
        coefficients = self.transform.apply_forward(residuals)
        coefficients[:, 0] = row_means * math.sqrt(self.transform.size)
        return coefficients

    def reconstruct_rows(self, coefficients: Array) -> Array:
        """Invert `compute_coefficients`."""
        rows = self.transform.apply_inverse(coefficients) * self.scale
        if self.center is not None:
            rows = (rows + self.center).astype(rows.dtype, copy=False)
        return view_as_complex(rows) if self.transform.is_complex else rows

    def compute_features(self, coefficients: Array, out: Array | None = None) -> Array:
        """Return the features of `coefficients`, with rows padded to the vector width."""
        out = self._allocate_features(coefficients) if out is None else out
        if self.center is not None:
            out[:, : self.transform.size] = coefficients
        elif self.transform.n_bins < self.transform.size:
            _compute_bin_magnitudes(coefficients, self.transform.bin_members, out)
        else:
            np.abs(coefficients, out=out[:, : self.transform.size])
        return out

    def encode(self, rows: Array, weights: Array) -> EncodedBatch:
        """Encode `rows`, which may contain NaN. A row with no observed sample gets weight 0."""
        features = self._allocate_features(rows)
        step = max(1, CHUNK_VALUES // self.transform.size)
        for start in range(0, len(rows), step):
            self.compute_features(self.compute_coefficients(rows[start : start + step]), features[start : start + step])
        incomplete_rows = np.flatnonzero(np.isnan(features[:, 0]))
        if not len(incomplete_rows):
            shape = 0, self.transform.size
            return EncodedBatch(
                features, weights, incomplete_rows, np.empty(shape, features.dtype), np.empty(shape, bool)
            )
        missing = np.isnan(rows[incomplete_rows]).repeat(self.transform.n_parts, axis=1)
        coefficients = self.compute_coefficients(_fill_missing(rows[incomplete_rows]))
        features[incomplete_rows] = self.compute_features(coefficients)
        weights = weights.copy()
        weights[incomplete_rows[missing.all(axis=1)]] = 0
        return EncodedBatch(features, weights, incomplete_rows, coefficients, missing)

    def _allocate_features(self, rows: Array) -> Array:
        dtype = rows.real.dtype
        return aligned_zeros((len(rows), round_up_to_lanes(len(self.multiplicity), dtype)), dtype)


def estimate_signal_variance(variances: Array, power: float) -> float:
    """Return the mean of `variances` away from frequency zero; if that is negligible, at zero; otherwise `power`."""
    mean_variance = float(variances[1:].mean()) if len(variances) > 1 else 0.0
    candidates = mean_variance, float(variances[0])
    return next((value for value in candidates if value > ROUNDING_POWER * power), float(power))


def _fill_missing(rows: Array) -> Array:
    """Return `rows` with each NaN replaced by the mean of its row's observed samples."""
    missing = np.isnan(rows)
    return np.where(missing, compute_observed_mean(rows).astype(rows.dtype), rows) if missing.any() else rows


@jit_kernel_no_alloc
def _split_row_means(rows: Array, center: Array, gain: float, limit: float, residuals: Array, row_means: Array) -> None:
    """Split ``(row - center) * gain`` into its mean and the residual in float64, so that an offset costs no digits.

    Both are clipped to `limit` by comparisons that preserve NaN.
    """
    for i in range(len(rows)):
        mean = 0.0
        for j in range(len(center)):
            mean += rows[i, j] - center[j]
        mean /= len(center)
        for j in range(len(center)):
            value = (rows[i, j] - center[j] - mean) * gain
            residuals[i, j] = math.copysign(limit, value) if abs(value) > limit else value
        mean *= gain
        row_means[i] = math.copysign(limit, mean) if abs(mean) > limit else mean


@jit_kernel_no_alloc
def _compute_bin_magnitudes(coefficients: Array, bin_members: Array, out: Array) -> None:
    """Fill `out` with the root mean square of each bin's two coefficients."""
    members = get_pointer(bin_members, 0)
    for i in range(len(coefficients)):
        row = get_pointer(coefficients, (i, 0))
        for k in range(len(bin_members)):
            first = row[members[2 * k]]
            second = row[members[2 * k + 1]]
            out[i, k] = first * first + second * second
    for offset in range(0, out.size, count_lanes(out)):
        store(out, offset, sqrt(load(out, offset) * 0.5))
