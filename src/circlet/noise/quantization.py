"""The quantization error of block-DCT compression (JPEG), estimated from the decoded samples."""

import math

import numpy as np
import scipy.fft

from circlet.utils.types import Array

BLOCK_SIDE = 8
MIN_BLOCK_COUNT = 6  # per axis
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
QUANTILES = np.linspace(0.02, 0.8, 40)  # the tails have too much sampling error
MIN_DISTANCE_RATIO = 3.0
IS_MID_BAND = np.isin(np.add.outer(np.arange(BLOCK_SIDE), np.arange(BLOCK_SIDE)), range(2, 7))


def estimate_quantization_error(image: Array) -> float:
    """Return the RMS error of the middle DCT frequencies of `image`, of shape (height, width, n_channels), or 0.

    Blocks off the codec's grid have about the distribution of the unquantized coefficients. A quantizer is monotone,
    so its error is the Wasserstein distance between that distribution and the one on the grid.
    """
    if min(image.shape[:2]) < BLOCK_SIDE * (MIN_BLOCK_COUNT + 2):
        return 0.0
    n_channels = image.shape[-1]
    luma = image @ np.array(LUMA_WEIGHTS) if n_channels == len(LUMA_WEIGHTS) else image.mean(axis=-1, dtype=float)
    luma = luma[_find_grid_offset(luma) :, _find_grid_offset(luma.T) :]
    aligned, shifted, other_shifted = (_compute_quantiles(luma, shift) for shift in (0, 3, 5))
    distance = np.mean((aligned - shifted) * (aligned - other_shifted))
    sampling_error = np.mean((shifted - other_shifted) ** 2) / 2
    return math.sqrt(distance - sampling_error) if distance > MIN_DISTANCE_RATIO * sampling_error else 0.0


def _find_grid_offset(luma: Array) -> int:
    """Return the first row of a block: the phase with the largest third differences across it."""
    magnitudes = np.sqrt(np.abs(np.diff(luma, 3, axis=0))).mean(axis=1)
    phases = (np.arange(len(magnitudes)) + 2) % BLOCK_SIDE
    return int(np.argmax(np.bincount(phases, magnitudes) / np.bincount(phases)))


def _compute_quantiles(luma: Array, shift: int) -> Array:
    n_rows, n_columns = (length // BLOCK_SIDE - 1 for length in luma.shape)
    blocks = luma[shift:, shift:][: n_rows * BLOCK_SIDE, : n_columns * BLOCK_SIDE]
    blocks = blocks.reshape(n_rows, BLOCK_SIDE, n_columns, BLOCK_SIDE).swapaxes(1, 2)
    coefficients = scipy.fft.dctn(blocks, axes=(2, 3), norm="ortho")[..., IS_MID_BAND].reshape(n_rows * n_columns, -1)
    return np.sort(np.abs(coefficients), axis=0)[(QUANTILES * len(coefficients)).astype(int)]
