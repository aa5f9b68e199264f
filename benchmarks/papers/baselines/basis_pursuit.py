"""Basis pursuit, by the SPGL1 solver of van den Berg and Friedlander."""

import numpy as np
from scipy.sparse.linalg import LinearOperator
from spgl1 import spg_bpdn


def solve_basis_pursuit(
    dictionary: LinearOperator, patch: np.ndarray, relative_error: float, max_iter: int
) -> np.ndarray:
    """Return the code of minimum l1 norm whose residual norm is at most `relative_error` times that of `patch`."""
    norm = np.linalg.norm(patch)  # SPGL1's tolerances assume data of unit norm
    return norm * spg_bpdn(dictionary, patch / norm, relative_error, iter_lim=max_iter)[0]
