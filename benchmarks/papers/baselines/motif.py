"""MoTIF (Jost, Vandergheynst, Lesage and Gribonval, 2006): generators learned one after another, each to match the
training signals well at its best position and to correlate little, at any shift, with the previous ones."""

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

RIDGE = 1e-6  # the penalty of narrowband generators is singular


def learn_motif(excerpts: np.ndarray, n_generators: int, length: int, n_passes: int, seed: int) -> np.ndarray:
    """Return unit-norm generators of shape (n_generators, length), from rows that are about twice as long.

    Generator g maximizes ``Σ_n max_p <f_n, T_p g>² / Σ_l Σ_p <g_l, T_p g>²``. With the positions p fixed, that is a
    generalized eigenproblem.
    """
    rng = np.random.default_rng(seed)
    generators = np.empty((n_generators, length), excerpts.dtype)
    windows = sliding_window_view(excerpts, length, axis=1)
    rows = np.arange(len(excerpts))
    autocorrelation = np.zeros(length)
    for k in range(n_generators):
        penalty = scipy.linalg.toeplitz(autocorrelation) + max(RIDGE * k, k == 0) * np.eye(length)
        generator = windows[rng.integers(len(rows)), 0]
        for _ in range(n_passes):
            shifts = scipy.linalg.convolution_matrix(generator.astype(excerpts.dtype), windows.shape[1])
            matched = windows[rows, np.abs(excerpts @ shifts).argmax(axis=1)]
            generator = scipy.linalg.eigh(matched.T @ matched, penalty, subset_by_index=[length - 1] * 2)[1][:, 0]
        generators[k] = generator / np.linalg.norm(generator)
        autocorrelation += np.correlate(generators[k], generators[k], "full")[length - 1 :]
    return generators
