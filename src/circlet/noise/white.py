"""A test for white Gaussian noise of one level, which also measures that level.

Blocks are ranked by their coarse DCT band, and measured in the two finer ones, whose noise is independent of it.
Texture raises the middle band more than the fine one; stronger noise raises both alike.
"""

import math

import numpy as np

from circlet.dsp.transforms import get_transform
from circlet.noise.blocks import SIDE, find_usable_blocks, split_into_blocks
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array

MAX_BLOCK_COUNT = 800
MIN_BLOCK_COUNT = 8
FLAT_FRACTION = 0.25
MEAN_PER_MEDIAN = 1.006  # of the power in a band of about 100 coefficients
MAX_MIDDLE_RATIO = 1.5  # of the middle band's power to the fine band's, in flat blocks
MAX_DIRECTION_RATIO = 1.5  # of the power along each axis (stripes) or near the Nyquist corner (mosaics)
MAX_KURTOSIS = 3.5
MAX_UNEVEN_FRACTION = 0.05  # of the blocks whose noise is evidently weaker or stronger
MAX_CHANNEL_CORRELATION = 0.25

_ROWS, _COLUMNS = np.indices((SIDE, SIDE)).reshape(2, -1)
_ORDER = _ROWS + _COLUMNS
_IS_FINE = _ORDER >= SIDE
_BANDS = np.stack(
    [
        (_ORDER > 0) & (_ORDER < 9),
        (_ORDER >= 9) & ~_IS_FINE,
        _IS_FINE,
        (_ROWS == 0) & (_ORDER >= 9),
        (_COLUMNS == 0) & (_ORDER >= 9),
        _ORDER >= 2 * SIDE - 5,
    ],
    axis=1,
)


def measure_white_noise(windows: Array) -> Array | None:
    """Return each channel's sigma if the noise is white, Gaussian, even and independent between channels; else None.

    `windows` has the shape (n_windows, height, width, n_channels). Identical channels count as one.
    """
    if min(windows.shape[1:3]) < SIDE:
        return None
    blocks = split_into_blocks(np.moveaxis(windows, -1, 0), MAX_BLOCK_COUNT).astype(np.float64)
    sigmas = []
    fine_details = []
    with limit_blas_threads():
        for channel_blocks in blocks:
            sigma = _measure_channel(channel_blocks[find_usable_blocks(channel_blocks)])
            if sigma is None:
                return None
            sigmas.append(sigma)
            fine_details.append((np.diff(np.diff(channel_blocks[:, :6], 3, axis=1), 3, axis=2) / sigma).clip(-60, 60))
    if len(blocks) > 1 and not (blocks == blocks[0]).all():
        details = np.reshape(fine_details, (len(blocks), blocks.shape[1], -1))
        energies = np.square(details).sum((0, 2))
        flat_details = details[:, energies <= np.median(energies[energies > 0])].reshape(len(blocks), -1)
        if np.abs(np.triu(np.corrcoef(flat_details), 1)).max() > MAX_CHANNEL_CORRELATION:
            return None
    return np.array(sigmas)


def _measure_channel(blocks: Array) -> float | None:
    """Return the sigma of one channel's `blocks`, or None if their noise fails the test."""
    means = blocks.mean((1, 2))
    blocks = blocks - blocks[:, :1, :1]
    unit = float(np.median(np.abs(blocks[:, 1, 1])))
    if len(blocks) < MIN_BLOCK_COUNT or not unit:
        return None
    blocks = (blocks / unit).clip(-1e6, 1e6)
    dct = get_transform((SIDE,), "reflect").matrix
    powers = np.square(dct @ blocks @ dct.T).reshape(len(blocks), -1) @ (_BANDS / _BANDS.sum(0))
    flat = np.argsort(powers[:, 0])[: max(MIN_BLOCK_COUNT, int(FLAT_FRACTION * len(blocks)))]
    _, middle, variance, *_ = np.median(powers[flat], axis=0) * MEAN_PER_MEDIAN
    directions = powers[flat, 3:].mean(0)
    flattest_middle = powers[flat[: max(MIN_BLOCK_COUNT, len(flat) // 4)], 1].mean()
    margin = 1 + 1 / math.sqrt(len(flat))  # for the sampling error
    if 1.1 * margin * middle <= variance or min(middle, flattest_middle) >= MAX_MIDDLE_RATIO * variance:
        return None
    if max(directions) > MAX_DIRECTION_RATIO * margin * middle:
        return None
    squares = np.square(np.diff(np.diff(blocks[flat], axis=1), axis=2))
    if np.square(squares).mean() > MAX_KURTOSIS * squares.mean() ** 2:
        return None
    is_weaker = powers[:, 2] < 0.55 * variance
    is_stronger = (powers[:, 2] > 1.5 * variance) & (powers[:, 1] < 1.3 * powers[:, 2])
    # Texture can be white too, but it has a coarse structure; so has a scene whose photon noise grows with brightness.
    brightness = means - np.median(means[flat])
    is_stronger &= (powers[:, 0] < 2 * powers[:, 2]) | (brightness > 0)
    if np.mean(is_weaker | is_stronger) > MAX_UNEVEN_FRACTION:
        return None
    # Texture in the flat blocks adds to the fine band about a third of what it adds to the middle one beyond that.
    return unit * math.sqrt(variance - np.clip(middle - variance, 0, variance) / 3)
