"""Denoise video by motion-compensated averaging of neighboring frames, followed by a spatial pass.

Each frame is first denoised alone. This pilot estimate guides the motion search, and replaces a warped neighbor
wherever that differs from the frame by more than noise explains. The average of n frames therefore has no ghosts, and
at most 1/n of the noise variance everywhere.

References
----------
Hasinoff et al., "Burst photography for high dynamic range and low-light imaging on mobile cameras", 2016.
Buades, Lisani and Miladinović, "Patch-based video denoising with optical flow estimation", 2016.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
from scipy import ndimage

from circlet.noise.model import Noise
from circlet.priors.temporal_motion import (
    CELL_SIZE,
    accumulate_planes,
    build_pyramid,
    compute_cell_moments,
    estimate_motion,
    warp_planes,
)
from circlet.priors.temporal_noise import estimate_difference_noise
from circlet.utils.parallel import thread_map
from circlet.utils.types import FloatArray

Frame = Sequence[FloatArray]  # groups of float32 planes, (channels, height, width): RGB, or luma and subsampled chroma

Item = TypeVar("Item")

TEMPORAL_RADIUS = 3
NOISE_LAG = 2  # adjacent frames share their noise where the codec skipped a block or repeated a frame
_NOISE_INTERVAL = 8  # frames that share a noise estimate
_ZERO_MOTION_BIAS = 0.02  # in units of the noise variance
_ENERGY_WINDOW = 3  # cells
_ENERGY_THRESHOLD = 2.5  # standard deviations of the statistic between frames that differ only in noise
_MEAN_WINDOWS = (3, 7)
_MEAN_THRESHOLD = 2.2
_MEAN_PENALTY = 10.0
_MIN_VARIANCE = 1e-3  # of integer samples


@dataclass(frozen=True)
class _MatchTest:
    """The distribution of the difference between two noisy copies of a group of planes.

    Attributes
    ----------
    precision
        The reciprocal of the variance of one difference, per channel and cell.
    energy_limit
        The largest normalized mean square, in a window, that noise explains.
    mean_limits
        For each of `_MEAN_WINDOWS`, the same for the squared mean of each channel.
    """

    precision: FloatArray
    energy_limit: float
    mean_limits: list[FloatArray]

    @classmethod
    def from_noise(cls, noise: Noise, pilot: FloatArray) -> "_MatchTest":
        cells = pilot[:, ::CELL_SIZE, ::CELL_SIZE]
        variance = noise.level[:, None, None].astype(np.float32) ** 2
        if noise.growth is not None:
            brightness = 0 if noise.brightness is None else noise.brightness[:, None, None].astype(np.float32)
            growth = noise.growth[:, None, None].astype(np.float32)
            variance = np.maximum(variance + growth * (cells - brightness), variance / 16)
        spectrum = np.ones((len(pilot), 1, 1)) if noise.spectrum is None else noise.spectrum
        sample_count = max(4.0, (CELL_SIZE * _ENERGY_WINDOW) ** 2 / float(np.mean(spectrum**2)))
        return cls(
            precision=0.5 / np.maximum(variance, _MIN_VARIANCE),
            energy_limit=1 + _ENERGY_THRESHOLD * math.sqrt(2 / sample_count),
            mean_limits=[_MEAN_THRESHOLD**2 * _compute_mean_variance(spectrum, CELL_SIZE * n) for n in _MEAN_WINDOWS],
        )

    def measure_mismatch(self, warped: FloatArray, reference: FloatArray) -> FloatArray:
        """Return, per cell, by how much the difference exceeds that of noise; 0 where it does not."""
        means, energies = compute_cell_moments(warped, reference)
        energy = ndimage.uniform_filter((energies * self.precision).mean(axis=0), _ENERGY_WINDOW)
        mismatch = np.maximum(energy - self.energy_limit, 0)
        for size, limit in zip(_MEAN_WINDOWS, self.mean_limits, strict=True):
            excess = ndimage.uniform_filter(means, size, axes=(1, 2)) ** 2 * self.precision - limit
            mismatch += _MEAN_PENALTY * size * np.maximum(excess, 0).mean(axis=0)
        return mismatch


def _compute_mean_variance(spectrum: FloatArray, size: int) -> FloatArray:
    """Return the variance of the mean of `size` x `size` samples of unit-variance noise: (channels, 1, 1)."""
    autocorrelation = np.fft.ifft2(spectrum).real
    lags = [np.abs(np.fft.fftfreq(length, 1 / length)) for length in spectrum.shape[1:]]
    overlap = np.outer(*(np.maximum(size - lag, 0) for lag in lags))
    variance = (autocorrelation * overlap).sum(axis=(1, 2), keepdims=True) / size**4
    return np.maximum(variance, 1 / size**2).astype(np.float32)


@dataclass(frozen=True)
class _AnalyzedFrame:
    noisy: Frame
    pilot: Frame
    pyramid: list[FloatArray]
    noises: list[Noise]


@dataclass(frozen=True)
class TemporalDenoiser:
    """A video denoiser built from an image denoiser. Each function takes one group of planes.

    Attributes
    ----------
    estimate_noise
        Returns the noise of a single frame, for those that no neighbor resembles.
    denoise_pilot, denoise_average
        Return a fast estimate of a frame, and the final estimate of an average of frames, given their noise.
    sigma
        The standard deviation of white noise in every plane, or None to measure the noise.
    radius
        The number of neighbors that are averaged on each side of a frame.
    """

    estimate_noise: Callable[[FloatArray], Noise]
    denoise_pilot: Callable[[FloatArray, Noise], FloatArray]
    denoise_average: Callable[[FloatArray, Noise], FloatArray]
    sigma: float | None = None
    radius: int = TEMPORAL_RADIUS
    n_jobs: int | None = None

    def denoise_frames(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield the estimate of each frame, reading at most ``radius + NOISE_LAG`` frames ahead."""
        for current, neighbors in _iter_neighborhoods(self._analyze_frames(frames), self.radius):
            tests = list(map(_MatchTest.from_noise, current.noises, current.pilot))
            totals = [group.copy() for group in current.noisy]
            for warped, weights in thread_map(partial(_align_neighbor, current, tests), neighbors, self.n_jobs):
                for total, group, pilot in zip(totals, warped, current.pilot, strict=True):
                    accumulate_planes(total, group, pilot, weights, *_get_subsampling(current.noisy, group))
            count = len(neighbors) + 1
            yield [
                self.denoise_average(total / count, _divide_variance(noise, count))
                for total, noise in zip(totals, current.noises, strict=True)
            ]

    def _analyze_frames(self, frames: Iterable[Frame]) -> Iterator[_AnalyzedFrame]:
        noises: list[Noise] = []
        for index, (frame, neighbors) in enumerate(_iter_neighborhoods(frames, NOISE_LAG)):
            if index % _NOISE_INTERVAL == 0 or not noises[0].level.any():  # a black frame has no noise to measure
                noises = self._find_noise(frame, neighbors)
            pilot = [np.ascontiguousarray(group, np.float32) for group in map(self.denoise_pilot, frame, noises)]
            yield _AnalyzedFrame(frame, pilot, build_pyramid(pilot[0].mean(axis=0)), noises)

    def _find_noise(self, frame: Frame, neighbors: list[Frame]) -> list[Noise]:
        if self.sigma is not None:
            return [Noise(np.full(len(group), self.sigma)) for group in frame]
        measured = _measure_noise(frame, neighbors)
        return [noise or self.estimate_noise(group) for noise, group in zip(measured, frame, strict=True)]


def _iter_neighborhoods(items: Iterable[Item], radius: int) -> Iterator[tuple[Item, list[Item]]]:
    """Yield each item with the up to `radius` items on either side of it, in order."""
    remaining = iter(items)
    past: deque[Item] = deque(maxlen=radius)
    future = deque(itertools.islice(remaining, radius + 1))
    while future:
        current = future.popleft()
        yield current, [*past, *future]
        past.append(current)
        future.extend(itertools.islice(remaining, 1))


def _measure_noise(frame: Frame, neighbors: list[Frame]) -> list[Noise | None]:
    """Return the noise of each group, from its motion-compensated difference to a neighbor, where that is possible.

    Of the first and the last neighbor, the more similar one is used, since the other may be from another scene.
    """
    if not neighbors:
        return [None] * len(frame)
    neighbor = min(neighbors[0], neighbors[-1], key=lambda other: float(np.abs(other[0] - frame[0]).mean()))
    # Without smoothing, the motion search would match the noise and so reduce it.
    pyramids = [build_pyramid(ndimage.uniform_filter(item[0].mean(axis=0), 5)) for item in (frame, neighbor)]
    # After the median, only coherent motion aligns the frames, not chance matches between different scenes.
    vectors = ndimage.median_filter(estimate_motion(pyramids[0], pyramids[1], 0), 7, axes=(0, 1))
    noises = []
    for group, neighbor_group in zip(frame, neighbor, strict=True):
        steps = _get_subsampling(frame, group)
        integer_vectors = (np.rint(vectors / steps) * steps).astype(np.float32)  # interpolation would filter the noise
        noises.append(estimate_difference_noise(group, warp_planes(neighbor_group, integer_vectors, *steps)))
    return noises


def _divide_variance(noise: Noise, divisor: float) -> Noise:
    growth = None if noise.growth is None else noise.growth / divisor
    return replace(noise, level=noise.level / math.sqrt(divisor), growth=growth)


def _align_neighbor(
    current: _AnalyzedFrame, tests: list[_MatchTest], neighbor: _AnalyzedFrame
) -> tuple[Frame, FloatArray]:
    """Return `neighbor` warped onto `current`, and its weight in each cell."""
    variance = float(np.mean(current.noises[0].level ** 2)) / len(current.noisy[0])
    vectors = estimate_motion(current.pyramid, neighbor.pyramid, _ZERO_MOTION_BIAS * variance)
    warped = [warp_planes(group, vectors, *_get_subsampling(current.noisy, group)) for group in neighbor.noisy]
    mismatch, *chroma_mismatches = map(_MatchTest.measure_mismatch, tests, warped, current.noisy)
    for group, chroma_mismatch in zip(warped[1:], chroma_mismatches, strict=True):
        y_step, x_step = _get_subsampling(current.noisy, group)
        mismatch += chroma_mismatch.repeat(y_step, 0).repeat(x_step, 1)[: mismatch.shape[0], : mismatch.shape[1]]
    return warped, 1 / (1 + mismatch**2)


def _get_subsampling(frame: Frame, group: FloatArray) -> tuple[int, int]:
    """Return the factors, powers of two, by which `group` is smaller than the first group of `frame`."""
    y_step, x_step = (
        1 << math.ceil(math.log2(n / m)) for n, m in zip(frame[0].shape[1:], group.shape[1:], strict=True)
    )
    return y_step, x_step
