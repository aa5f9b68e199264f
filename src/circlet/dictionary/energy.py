"""Sums of squares over the observed samples of rows, in float64 so that they neither overflow nor underflow."""

import math

import numpy as np

from circlet.dsp.transforms import view_as_real
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import get_pointer
from circlet.utils.metrics import compute_ratio_db
from circlet.utils.types import Array, FloatArray


def compute_energies(rows: Array) -> FloatArray:
    """Return the sum of squared magnitudes of each row of a real or complex matrix, ignoring NaN."""
    rows = view_as_real(rows if rows.flags.carray else rows.copy())  # other layouts would be compiled separately
    energies = np.empty(len(rows))
    normalize_rows(rows, np.empty((0, 0), rows.dtype), energies)
    return energies


def to_decibels(energy: float, error: float) -> float:
    """Return a finite SNR: 0 for a zero signal, and the resolution of float64 for an exact fit."""
    return compute_ratio_db(energy, max(error, energy * 2.0**-104)) if energy else 0.0


@jit_kernel_no_alloc
def normalize_rows(rows: Array, normalized: Array, energies: FloatArray) -> bool:
    """Store each row's energy and, unless `normalized` is empty, the row at unit norm with 0 for NaN.

    Return whether any sample is NaN or infinite.
    """
    n_rows, n_features = rows.shape
    has_non_finite = False
    for i in range(n_rows):
        row = get_pointer(rows, i * n_features)
        energy = 0.0
        for j in range(n_features):
            value = np.float64(row[j])
            energy += value * value if value == value else 0.0
            has_non_finite |= not abs(value) < math.inf
        energies[i] = energy
        if len(normalized):
            scale = 1 / math.sqrt(energy) if energy else 0.0
            out = get_pointer(normalized, i * n_features)
            for j in range(n_features):
                out[j] = row[j] * scale if row[j] == row[j] else 0.0
    return has_non_finite
