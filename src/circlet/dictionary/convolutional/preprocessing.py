"""Baselines, training crops and the default penalty. Signals are canonical, with NaN at missing samples."""

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from scipy.ndimage import uniform_filter

from circlet.tiling.plan import choose_tile_shape, split_into_tiles
from circlet.utils.types import FloatArray, Shape

BASELINE_WIDTH = 3  # in atom lengths
MIN_CROP_WIDTH = 8  # in atom lengths
PENALTY_FRACTIONS = (0.1, 0.5)  # the bounds of the default penalty, as fractions of a large window's norm
PENALTY_SIGMAS = 3
MEDIAN_ABSOLUTE_NORMAL = 0.6745


def estimate_baseline(signal: FloatArray, atom_shape: Shape) -> FloatArray:
    """Return the moving average of the observed samples of each channel, or their mean where a window has none."""
    size = (*(BASELINE_WIDTH * n | 1 for n in atom_shape), 1)
    is_observed = ~np.isnan(signal)
    signal_axes = tuple(range(len(atom_shape)))
    samples = np.where(is_observed, signal, 0)
    means = samples.sum(signal_axes, np.float64) / np.maximum(is_observed.sum(signal_axes), 1)
    sums = uniform_filter(samples, size)
    fractions = uniform_filter(is_observed, size, output=signal.dtype)
    baseline = np.broadcast_to(means, signal.shape).astype(signal.dtype)
    return np.divide(sums, fractions, out=baseline, where=fractions > 0.5 / math.prod(size))


def count_samples(signals: Iterable[FloatArray]) -> int:
    """Return the total number of samples per channel."""
    return sum(math.prod(signal.shape[:-1]) for signal in signals)


def draw_crops(
    signals: Iterable[FloatArray], atom_shape: Shape, crop_size: int, max_samples: int, rng: np.random.Generator
) -> list[FloatArray]:
    """Split `signals` into crops of about `crop_size` samples, and return a random subset of `max_samples` at most.

    The signals are read once, and one crop is kept whatever its size.
    """
    reservoir: list[tuple[float, int, FloatArray]] = []
    n_samples = 0
    indices = count()
    for signal in signals:
        shape = signal.shape[:-1]
        crop_shape = np.maximum(choose_tile_shape(shape, crop_size, atom_shape), MIN_CROP_WIDTH * np.array(atom_shape))
        for tile in split_into_tiles(shape, crop_shape.tolist(), [0] * len(shape)):
            crop = signal[tile.core].copy()
            heapq.heappush(reservoir, (rng.random(), next(indices), crop))
            n_samples += count_samples([crop])
            while n_samples > max_samples and len(reservoir) > 1:
                n_samples -= count_samples([heapq.heappop(reservoir)[2]])
    return [crop for _, _, crop in sorted(reservoir, key=lambda entry: entry[1])]


def compute_window_energies(signal: FloatArray, atom_shape: Shape) -> FloatArray:
    """Return the energy of the window that is centered on each sample, summed over channels, in float64."""
    power = np.square(np.nan_to_num(signal), dtype=np.float64).sum(-1)
    origin = [n % 2 - 1 for n in atom_shape]
    return np.maximum(uniform_filter(power, atom_shape, mode="constant", origin=origin), 0) * math.prod(atom_shape)


def estimate_penalty(signals: Sequence[FloatArray], atom_shape: Shape) -> float:
    """Return `PENALTY_SIGMAS` times the noise level, within `PENALTY_FRACTIONS` of a large window's norm.

    The noise level comes from the median absolute second difference. A large window is at the 99.9th percentile.
    """
    energies = np.concatenate([compute_window_energies(signal, atom_shape).ravel() for signal in signals])
    if not energies.any():
        return 1.0
    window_norm = math.sqrt(np.quantile(energies[energies > 1e-12 * energies.max()], 0.999))
    differences = np.abs(np.concatenate([np.diff(signal, 2, axis=-2).ravel() for signal in signals]))
    differences = differences[~np.isnan(differences)]
    sigma = float(np.median(differences)) / MEDIAN_ABSOLUTE_NORMAL / math.sqrt(6) if len(differences) else 0.0
    return min(max(PENALTY_SIGMAS * sigma, PENALTY_FRACTIONS[0] * window_norm), PENALTY_FRACTIONS[1] * window_norm)
