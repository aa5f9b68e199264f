"""Approximate message passing with soft thresholds (Donoho, Maleki and Montanari, 2009)."""

import numpy as np
from scipy.sparse.linalg import LinearOperator

RELATIVE_THRESHOLD = 1.5  # in standard deviations of the residual


def solve_amp(dictionary: LinearOperator, patch: np.ndarray, n_steps: int, damping: float = 0.2) -> np.ndarray:
    """Return a sparse code of `patch`. `damping` is the relaxation factor; 1 is the undamped method."""
    n_samples, n_atoms = dictionary.shape
    code = np.zeros(n_atoms)
    residual = patch.astype(float)
    for _ in range(n_steps):
        pseudo_data = code + dictionary.rmatvec(residual)
        threshold = RELATIVE_THRESHOLD * np.linalg.norm(residual) / np.sqrt(n_samples)
        shrunk = pseudo_data - np.clip(pseudo_data, -threshold, threshold)
        code += damping * (shrunk - code)
        onsager = np.count_nonzero(shrunk) / n_samples * residual
        residual += damping * (patch - dictionary.matvec(code) + onsager - residual)
    return shrunk
