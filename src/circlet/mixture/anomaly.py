"""Anomaly scores from local spectra at several scales.

At each scale a patch is described by its mean and the logarithms of its band energies, so lost detail is as
visible as added detail. References are sampled from disjoint spatial blocks. A patch's distance to a block is that to
the block's nearest reference, and its score is a low order statistic of these distances: a pattern is normal if it
recurs in several blocks, however rare it is within each, and a defect cannot serve as its own reference.

References
----------
Keogh, Lin and Fu, "HOT SAX: efficiently finding the most unusual time series subsequence", 2005.
Roth et al., "Towards total recall in industrial anomaly detection", 2022.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import scipy.ndimage
from scipy.stats import median_abs_deviation

from circlet.dsp.patches import view_patches
from circlet.dsp.transforms import get_transform, make_sine_window
from circlet.mixture.likelihood import Likelihood
from circlet.mixture.model import Mixture
from circlet.tiling.plan import choose_tile_shape
from circlet.utils.types import Array, Shape

PATCH_LENGTHS_BY_AXIS_COUNT = {1: (8, 32, 128, 512), 2: (4, 8, 16, 32), 3: (4, 8)}
BANDS_PER_OCTAVE_BY_AXIS_COUNT = {1: 2, 2: 1, 3: 1}
MIN_PATCH_COUNT = 64  # a scale with fewer complete patches is dropped
BLOCK_COUNT = 25
RANDOM_REFERENCES = 40  # per block
CORESET_REFERENCES = 24  # per block; they cover rare patterns, such as the peak of a heartbeat
MAX_CANDIDATES = 1024  # per block
RECURRENCE = 0.3  # in a signal that is its own reference, a normal pattern occurs in this fraction of the blocks
CLEAN_RECURRENCE = 0.1  # the same in examples without defects
POOLING_SIGMA = 0.5  # of the Gaussian that averages descriptors, in patch strides
SMOOTHING_SIGMA = 1.2  # the same for scores
KERNEL_RADIUS = 2  # of both, in patch strides
RELATIVE_ENERGY_FLOOR = 1e-3  # times a band's median energy
MIN_LOG_ENERGY_STD = 0.05
MIN_MEAN_STD = 0.3  # in standard deviations of the signal
MEAN_KNEE = 2.0  # in the same unit; larger patch means are compressed logarithmically
MEAN_WEIGHT = 4.0  # extra weight of the patch mean in the metric, where it competes with many bands
INLIER_FRACTION = 0.9  # of the references, from which the metric is re-estimated
METRIC_ITERATIONS = 3
MIN_DISTANCE_STD = 0.1
CHUNK_VALUES = 1 << 18
MODEL_SAMPLE_VALUES = 1 << 18


@dataclass(frozen=True)
class _Scale:
    """A grid of half-overlapping patches. Signals have shape (*signal_shape, n_channels)."""

    patch_shape: Shape

    @property
    def stride(self) -> Shape:
        """Powers of two, so that one tile alignment suits all scales."""
        return tuple(1 << max(0, length.bit_length() - 2) for length in self.patch_shape)

    def select_signals(self, signals: Sequence[Array]) -> list[Array]:
        """Return the `signals` that contain a patch."""
        return [signal for signal in signals if all(np.less_equal(self.patch_shape, signal.shape[:-1]))]

    def split_patches(self, signal: Array) -> tuple[Shape, list[Array]]:
        """Return the grid's shape, and views of shape (n, *grid_shape[1:], n_channels, *patch_shape) that cover it."""
        n_axes = len(self.patch_shape)
        patches = np.moveaxis(view_patches(signal, self.patch_shape, self.stride), -1, n_axes)
        return patches.shape[:n_axes], np.array_split(patches, min(len(patches), 1 + patches.size // CHUNK_VALUES))

    def measure_patches(self, signal: Array) -> Array:
        """Return each patch's mean and band energies, shape (*grid_shape, n_channels, 1 + n_bands)."""
        transform = get_transform(self.patch_shape)
        grid_shape, chunks = self.split_patches(signal)
        window = reduce(np.multiply.outer, map(make_sine_window, self.patch_shape)).ravel().astype(signal.dtype)
        measurements = []
        for chunk in chunks:
            rows = chunk.reshape(-1, transform.size)
            means = rows @ (window / window.sum())[:, None]
            energies = transform.apply_forward((rows - means) * window) ** 2 @ self._band_weights
            measurements.append(np.hstack([means, energies]))
        return np.concatenate(measurements).reshape(*grid_shape, signal.shape[-1], -1)

    def interpolate_to_samples(self, values: Array, signal_shape: Shape) -> Array:
        """Interpolate `values` linearly from the patches' centers to all samples."""
        for axis, (length, side, step) in enumerate(zip(signal_shape, self.patch_shape, self.stride, strict=True)):
            positions = np.clip((np.arange(length) - (side - 1) / 2) / step, 0, values.shape[axis] - 1)
            fractions = (positions % 1).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
            lower = values.take(np.floor(positions).astype(int), axis)
            values = lower + fractions * (values.take(np.ceil(positions).astype(int), axis) - lower)
        return values

    @cached_property
    def _band_weights(self) -> Array:
        """The matrix that averages squared coefficients over bands of logarithmic width along each axis."""
        bands_per_octave = BANDS_PER_OCTAVE_BY_AXIS_COUNT[len(self.patch_shape)]
        indices = np.indices(self.patch_shape).reshape(len(self.patch_shape), -1)
        frequencies = np.minimum(indices, np.array(self.patch_shape)[:, None] - indices)
        axis_bands = np.ceil(bands_per_octave * np.log2(np.maximum(frequencies, 0.5)))
        bands = np.unique(axis_bands, axis=1, return_inverse=True)[1].ravel()
        is_member = bands[:, None] == np.arange(1, bands.max() + 1)  # band 0 is the mean
        return (is_member / is_member.sum(axis=0)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class _NeighborScorer:
    """A standardized distance from descriptors to the references.

    Attributes
    ----------
    references : array of shape (n_blocks, n_per_block, n_descriptors)
    whitening : array of shape (n_descriptors, n_descriptors + n_channels)
        Distances are Euclidean after this matrix. Its last columns repeat the patch means.
    rank : int
        The distance is that to the block of this rank, where 0 is the nearest.
    """

    references: Array
    whitening: Array
    rank: int
    median: float = 0.0
    deviation: float = 1.0

    @classmethod
    def from_descriptors(
        cls, grids: Sequence[Array], n_channels: int, is_clean: bool, rng: np.random.Generator
    ) -> Self | None:
        """Sample references from `grids` of shape (*grid_shape, n_descriptors). Return None if there are too few."""
        blocks = _split_into_blocks(grids)
        if len(blocks) < 2 or sum(map(len, blocks)) < MIN_PATCH_COUNT:
            return None
        n_candidates = min(MAX_CANDIDATES, max(map(len, blocks)))
        candidates = np.array([block[np.resize(rng.permutation(len(block)), n_candidates)] for block in blocks])
        references = candidates[:, :RANDOM_REFERENCES]
        # A reference's nearest block is its own, so its rank is one higher than that of an unseen patch.
        rank = max(1, round((CLEAN_RECURRENCE if is_clean else RECURRENCE) * len(blocks)))
        samples = references.reshape(-1, references.shape[-1])
        is_mean = np.arange(samples.shape[1]) % (samples.shape[1] // n_channels) == 0
        min_variances = np.where(is_mean, MIN_MEAN_STD, MIN_LOG_ENERGY_STD) ** 2
        inliers = samples
        for _ in range(METRIC_ITERATIONS):  # defects would inflate the covariance in their own direction
            covariance = np.cov(inliers.T, bias=True) + np.diag(min_variances)
            mean_columns = np.diag(MEAN_WEIGHT / np.sqrt(np.diag(covariance)))[:, is_mean]
            scorer = cls(references, np.c_[np.linalg.inv(np.linalg.cholesky(covariance)).T, mean_columns], rank)
            if is_clean:
                break
            distances = scorer.compute_scores(samples)
            inliers = samples[distances <= np.quantile(distances, INLIER_FRACTION)]
        scorer = replace(scorer, references=_select_coreset(candidates, scorer.whitening))
        distances = scorer.compute_scores(samples)
        deviation = max(float(median_abs_deviation(distances, scale="normal")), MIN_DISTANCE_STD)
        return replace(scorer, rank=rank - is_clean, median=float(np.median(distances)), deviation=deviation)

    def compute_scores(self, descriptors: Array) -> Array:
        """Return the score of each of `descriptors`, from (..., n_descriptors) to (...)."""
        n_blocks, n_per_block, n_descriptors = self.references.shape
        center = np.median(self.references, axis=(0, 1))
        references = (self.references - center).reshape(-1, n_descriptors) @ self.whitening
        # With a 1 appended to each query q, this matrix gives |r - q|**2 - |q|**2.
        matrix = np.c_[-2 * references, (references**2).sum(axis=1)].astype(np.float32)
        rows = descriptors.reshape(-1, n_descriptors)
        squared_distances = []
        for chunk in np.array_split(rows, 1 + len(rows) * len(matrix) // CHUNK_VALUES):
            queries = (chunk - center) @ self.whitening
            partial = matrix @ np.r_[queries.T, np.ones((1, len(queries)))].astype(np.float32)
            block_minima = partial.reshape(n_blocks, n_per_block, -1).min(axis=1)
            squared_distances.append(np.sort(block_minima.T)[:, self.rank] + (queries**2).sum(axis=1))
        distances = np.sqrt(np.maximum(np.concatenate(squared_distances), 0))
        return ((distances - self.median) / self.deviation).reshape(descriptors.shape[:-1])


@dataclass(frozen=True, eq=False)
class _SpectralTerm:
    """The score of the band energies at one scale."""

    scale: _Scale
    energy_floors: Array  # (n_channels, n_bands)
    scorer: _NeighborScorer

    @classmethod
    def from_signals(
        cls, scale: _Scale, signals: Sequence[Array], is_clean: bool, rng: np.random.Generator
    ) -> Self | None:
        measurements = [scale.measure_patches(signal) for signal in scale.select_signals(signals)]
        if not measurements:
            return None
        energies = np.concatenate([grid.reshape(-1, *grid.shape[-2:])[..., 1:] for grid in measurements])
        energies = energies[~np.isnan(energies).any(axis=(1, 2))]
        if len(energies) < MIN_PATCH_COUNT:
            return None
        # The other terms cover bands that hold only rounding error, and signals that are mostly constant.
        mean_energies = energies.mean(axis=(0, 2))[:, None] if energies.size else 0
        floors = RELATIVE_ENERGY_FLOOR * (np.median(energies, axis=0) + 1e-4 * mean_energies) + 1e-12
        scorer = _NeighborScorer.from_descriptors(
            [_describe_patches(m, floors) for m in measurements], len(floors), is_clean, rng
        )
        return None if scorer is None else cls(scale, floors, scorer)

    def compute_scores(self, signal: Array) -> Array:
        return self.scorer.compute_scores(_describe_patches(self.scale.measure_patches(signal), self.energy_floors))


@dataclass(frozen=True, eq=False)
class _TypicalityTerm:
    """The deviation of the local log likelihood, in either direction, from that of a given mixture's own samples."""

    scale: _Scale
    model: Mixture
    mean: float
    deviation: float

    @classmethod
    def from_model(cls, model: Mixture, rng: np.random.Generator) -> Self:
        rows = model.draw_samples(max(256, MODEL_SAMPLE_VALUES // model.transform.size), rng)[0]
        log_density = Likelihood(model).compute_posterior(rows, with_responsibilities=False)[0]
        return cls(_Scale(model.patch_shape), model, float(log_density.mean()), float(log_density.std()) or 1.0)

    def compute_scores(self, signal: Array) -> Array:
        return np.abs(_compute_local_likelihood(self.model, signal) - self.mean).max(axis=-1) / self.deviation


_Term = _SpectralTerm | _TypicalityTerm


@dataclass(frozen=True, eq=False)
class AnomalyDetector:
    """A model of normal signals of shape (*signal_shape, n_channels), in which NaN marks a missing sample."""

    offsets: Array  # (n_channels,)
    deviations: Array  # (n_channels,)
    terms: tuple[_Term, ...]

    @classmethod
    def from_signals(
        cls,
        signals: Sequence[Array],
        target_shape: Shape,
        rng: np.random.Generator,
        *,
        is_clean: bool,
        patch_shape: Shape | None = None,
        mixture: Mixture | None = None,
    ) -> Self:
        """Fit a detector.

        Parameters
        ----------
        signals : sequence of arrays of shape (*signal_shape, n_channels)
        target_shape : tuple of int
            The signal shape that will be scored; no patch is larger.
        rng : Generator
        is_clean : bool
            Whether `signals` are free of defects. Otherwise only patterns that recur throughout them are normal.
        patch_shape : tuple of int, optional
            The only scale. By default there are several.
        mixture : Mixture, optional
            A model of normal patches in the signals' units, whose likelihood is one more term.
        """
        samples = np.ma.masked_invalid(np.concatenate([s.reshape(-1, s.shape[-1]) for s in signals], dtype=np.float64))
        deviations = samples.std(axis=0).filled(0)
        detector = cls(samples.mean(axis=0).filled(0), np.where(deviations > 0, deviations, 1), ())
        standardized = [detector._standardize(signal) for signal in signals]
        max_shape = np.minimum(target_shape, np.max([signal.shape[:-1] for signal in signals], axis=0))
        patch_shapes = [tuple(np.minimum(n, max_shape).tolist()) for n in PATCH_LENGTHS_BY_AXIS_COUNT[len(max_shape)]]
        scales = map(_Scale, dict.fromkeys(patch_shapes) if patch_shape is None else [patch_shape])
        terms: list[_Term] = [
            term for scale in scales if (term := _SpectralTerm.from_signals(scale, standardized, is_clean, rng))
        ]
        if mixture is not None:
            terms.append(_TypicalityTerm.from_model(mixture, rng))
        if not terms:
            raise ValueError(
                f"the normal data has fewer than {MIN_PATCH_COUNT} patches of shape {patch_shape or patch_shapes[0]} "
                "without NaN; pass more samples, or a smaller patch_shape"
            )
        return replace(detector, terms=tuple(terms))

    @property
    def alignment(self) -> Shape:
        """Scores do not depend on tiling if tiles start at multiples of this, and overlap by `halo`."""
        return tuple(np.max([term.scale.stride for term in self.terms], axis=0).tolist())

    @property
    def halo(self) -> Shape:
        """The receptive field along each axis."""
        patch_shape = np.max([term.scale.patch_shape for term in self.terms], axis=0)
        return tuple((patch_shape + (2 * KERNEL_RADIUS + 1) * np.array(self.alignment)).tolist())

    def compute_scores(self, signal: Array) -> Array:
        """Return float32 scores of shape (*signal_shape, 1): the root mean square of the terms' positive parts."""
        standardized = self._standardize(signal)
        total = np.zeros(signal.shape[:-1], np.float32)
        count = np.zeros(signal.shape[:-1], np.float32)
        for term in self.terms:
            scores = term.compute_scores(
                signal.astype(np.float64) if isinstance(term, _TypicalityTerm) else standardized
            )
            scores = _smooth_grid(np.clip(scores, 0, 1e15).astype(np.float32)[..., None], SMOOTHING_SIGMA)[..., 0]
            scores = term.scale.interpolate_to_samples(scores, signal.shape[:-1])
            total += np.nan_to_num(scores) ** 2
            count += ~np.isnan(scores)
        is_observed = (count > 0) & ~np.isnan(signal).any(axis=-1)
        return np.where(is_observed, np.sqrt(total / np.maximum(count, 1)), np.float32(np.nan))[..., None]

    def _standardize(self, signal: Array) -> Array:
        return np.clip((signal - self.offsets) / self.deviations, -1e12, 1e12).astype(np.float32)


def _compute_local_likelihood(model: Mixture, signal: Array) -> Array:
    """Return the pooled log density of the patches of `signal`, shape (*grid_shape, n_channels)."""
    likelihood = Likelihood(model)
    grid_shape, chunks = _Scale(model.patch_shape).split_patches(signal)
    window = make_sine_window(model.transform.size) if model.origin.sample_rate else 1
    log_densities = []
    for chunk in chunks:
        rows = np.ascontiguousarray(chunk.reshape(-1, model.transform.size) * window)
        log_density = likelihood.compute_posterior(np.nan_to_num(rows), with_responsibilities=False)[0]
        log_densities.append(np.where(np.isnan(rows).any(axis=1), np.nan, log_density))
    return _smooth_grid(np.concatenate(log_densities).reshape(*grid_shape, -1), POOLING_SIGMA)


def _describe_patches(measurements: Array, energy_floors: Array) -> Array:
    """Return the pooled descriptors of `_Scale.measure_patches`, shape (*grid_shape, n_descriptors)."""
    means = MEAN_KNEE * np.arcsinh(measurements[..., :1] / MEAN_KNEE)
    descriptors = np.concatenate([means, np.log(measurements[..., 1:] + energy_floors)], axis=-1)
    return _smooth_grid(descriptors.reshape(*descriptors.shape[:-2], -1), POOLING_SIGMA)


def _smooth_grid(values: Array, sigma: float) -> Array:
    """Smooth `values` of shape (*grid_shape, n) by a Gaussian, ignoring NaN wherever a neighbor is valid."""
    is_valid = ~np.isnan(values).any(axis=-1, keepdims=True)
    stacked = np.concatenate([np.where(is_valid, values, 0), is_valid], axis=-1)
    sums = scipy.ndimage.gaussian_filter(stacked, sigma, radius=KERNEL_RADIUS, axes=range(values.ndim - 1))
    return np.divide(sums[..., :-1], sums[..., -1:], out=np.full_like(values, np.nan), where=sums[..., -1:] > 0)


def _select_coreset(candidates: Array, whitening: Array) -> Array:
    """Keep each block's first `candidates` (axis 1), then repeatedly add the one that is farthest from those kept."""
    n_blocks, n_candidates, _ = candidates.shape
    points = ((candidates - candidates[0, 0]) @ whitening).astype(np.float32)
    squared_norms = (points**2).sum(axis=2)
    block_indices = np.arange(n_blocks)
    min_distances = np.full((n_blocks, n_candidates), np.inf, np.float32)
    references = []
    for step in range(min(RANDOM_REFERENCES + CORESET_REFERENCES, n_candidates)):
        selected = block_indices, step if step < RANDOM_REFERENCES else min_distances.argmax(axis=1)
        references.append(candidates[selected])
        products = (points @ points[selected][..., None])[..., 0]
        min_distances = np.minimum(min_distances, squared_norms - 2 * products + squared_norms[selected][:, None])
    return np.stack(references, axis=1)


def _split_into_blocks(grids: Sequence[Array]) -> list[Array]:
    """Partition the complete descriptors into about `BLOCK_COUNT` compact blocks of shape (n, n_descriptors)."""
    n_positions = sum(math.prod(grid.shape[:-1]) for grid in grids)
    blocks = []
    for grid in grids:
        block_shape = choose_tile_shape(grid.shape[:-1], max(1, n_positions // BLOCK_COUNT))
        parts = [grid]
        for axis, side in enumerate(block_shape):
            parts = [piece for part in parts for piece in np.array_split(part, round(grid.shape[axis] / side), axis)]
        blocks += [part[~np.isnan(part).any(axis=-1)] for part in parts]
    blocks = [block for block in blocks if len(block)]
    group_size = max(1, len(blocks) // BLOCK_COUNT)  # many small signals share a block
    return [np.concatenate(blocks[start : start + group_size]) for start in range(0, len(blocks), group_size)]
