"""Generators as integers, for hardware."""

import numpy as np

from circlet.utils.numeric import invert_positive
from circlet.utils.types import FloatArray, IntArray
from circlet.utils.validation import check_count


def to_fixed_point(generators: FloatArray, bits: int) -> tuple[IntArray, FloatArray]:
    """Quantize each generator to signed integers: ``generators[k] ≈ integers[k] * scales[k]``.

    Parameters
    ----------
    generators : ndarray of shape (n_generators, ...)
        Real.
    bits : int
        From 2 to 32. Each generator's largest sample becomes ``±(2**(bits - 1) - 1)``, so negation never overflows.

    Returns
    -------
    integers : int32 ndarray with the shape of `generators`
    scales : ndarray of shape (n_generators,)
    """
    if check_count(bits, "bits", 2) > 32:
        raise ValueError(f"bits must be from 2 to 32, got {bits}")
    if np.iscomplexobj(generators):
        raise ValueError("generators must be real for fixed-point export, got complex ones")
    rows = generators.reshape(len(generators), -1).astype(np.float64)
    scales = np.abs(rows).max(1) / (2 ** (bits - 1) - 1)
    return np.rint(rows * invert_positive(scales)[:, None]).astype(np.int32).reshape(generators.shape), scales
