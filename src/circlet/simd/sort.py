"""Sorting many short columns at once, one per vector lane."""

import numpy as np

from circlet.simd.jit import jit_kernel_no_alloc
from circlet.simd.vector import aligned_zeros, count_lanes, load, maximum, minimum, round_up_to_lanes, store
from circlet.utils.types import FloatArray


def sort_columns(values: FloatArray) -> FloatArray:
    """Return ``np.sort(values, axis=0)`` as float32. `values` has no NaN, and a first axis of some tens at most."""
    n_columns = values[0].size
    table = aligned_zeros((len(values), round_up_to_lanes(n_columns, np.float32)), np.float32)
    out = table[:, :n_columns].reshape(values.shape)
    out[:] = values
    _run_insertion_sort(table)
    return out


@jit_kernel_no_alloc
def _run_insertion_sort(table: FloatArray) -> None:
    for column in range(0, table.shape[1], count_lanes(table)):
        for n_sorted in range(1, len(table)):
            inserted = load(table, (n_sorted, column))
            for row in range(n_sorted):
                current = load(table, (row, column))
                store(table, (row, column), minimum(current, inserted))
                inserted = maximum(current, inserted)
            store(table, (n_sorted, column), inserted)
