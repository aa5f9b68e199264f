"""Elementwise arithmetic that is defined where the plain operation is not."""

import numpy as np

from circlet.utils.validation import Array


def invert_positive(values: Array) -> Array:
    """Return ``1 / values`` where `values` is positive and zero elsewhere, in the shape and float dtype of `values`."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
