"""Fitting a circulant mixture by expectation-maximization (EM), in batch or online.

References
----------
Dempster, Laird and Rubin, "Maximum likelihood from incomplete data via the EM algorithm", 1977.
Cappé and Moulines, "On-line expectation-maximization algorithm for latent data models", 2009.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from circlet.data.batches import PatchMatrix
from circlet.dsp.transforms import BOUNDARIES, Transform, get_transform, view_as_real
from circlet.mixture.features import CHUNK_VALUES, EncodedBatch, Encoder
from circlet.mixture.init import initialize_components
from circlet.mixture.likelihood import Likelihood, Statistics
from circlet.mixture.m_step import VarianceConstraints
from circlet.mixture.model import Mixture, check_size, pack_spectra, parse_noise_variance
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array, Shape
from circlet.utils.validation import check_choice, check_count, check_positive, check_shape

INIT_MIN_ROWS = 4096
INIT_ROWS_PER_COMPONENT = 64
INIT_MAX_VALUES = 1 << 23  # approximate limit on the samples that initialization reads
PSEUDOCOUNT = 1e-15  # relative to the total weight; a component without rows keeps its parameters
STEP_SIZE_EXPONENT = 0.6  # the online step size is the batch's fraction of the total weight, to this power


@dataclass(frozen=True)
class EMConfig:
    """The validated parameters of `circlet.CirculantMixture`. The rows' dtype decides whether the model is complex."""

    n_components: int
    patch_shape: Shape
    boundary: str = "periodic"
    mean: str = "zero"
    density: float = 1.0
    reconstruction_sigma: float | None = None
    max_iter: int = 100
    tol: float = 1e-3

    def __post_init__(self) -> None:
        object.__setattr__(self, "patch_shape", check_shape(self.patch_shape, "patch_shape"))
        check_choice(self.boundary, "boundary", BOUNDARIES)
        check_choice(self.mean, "mean", ("zero", "free"))
        check_size(check_count(self.n_components, "n_components"), math.prod(self.patch_shape))
        check_count(self.max_iter, "max_iter")
        if check_positive(self.density, "density") > 1:
            raise ValueError(f"density must be a fraction <= 1, got {self.density!r}")
        if self.reconstruction_sigma is not None:
            check_positive(self.reconstruction_sigma, "reconstruction_sigma")
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise ValueError(f"tol must be a number >= 0, got {self.tol!r}")

    @property
    def transform(self) -> Transform:
        """The transform in which the covariances of real rows are diagonal."""
        return get_transform(self.patch_shape, self.boundary, False)

    def check_row_length(self, n_features: int) -> None:
        """Raise ValueError unless a row of `n_features` samples is one patch."""
        if n_features != math.prod(self.patch_shape):
            raise ValueError(
                f"X has {n_features} features but a patch of shape {self.patch_shape} has "
                f"{math.prod(self.patch_shape)} samples; change patch_shape, or pass one flattened patch in each row"
            )


@dataclass(frozen=True, eq=False)
class EMState:
    """A model, and the mean log likelihood at each E step that led to it."""

    model: Mixture
    history: Array


def has_converged(history: Array, tol: float) -> bool:
    """Return whether the last two mean log likelihoods in `history` differ by less than `tol`."""
    return len(history) > 1 and bool(abs(history[-1] - history[-2]) < tol)


def fit_mixture(
    rows: PatchMatrix,
    config: EMConfig,
    rng: np.random.Generator,
    noise: ArrayLike | None = None,
    weights: Array | None = None,
) -> Mixture:
    """Run EM to completion and return the model.

    Parameters
    ----------
    rows : PatchMatrix of shape (n_rows, prod(config.patch_shape))
    config : EMConfig
    rng : Generator
    noise : float or array of shape config.patch_shape, optional
        The variance of the noise in the rows: one number, or one per frequency.
    weights : array of shape (n_rows,), optional
    """
    return deque(iter_em_steps(rows, config, rng, noise, weights), maxlen=1)[0].model


def iter_em_steps(
    rows: PatchMatrix,
    config: EMConfig,
    rng: np.random.Generator,
    noise: ArrayLike | None = None,
    weights: Array | None = None,
    initial_state: EMState | None = None,
) -> Iterator[EMState]:
    """Yield the initial state, and then the state after each iteration. The arguments are those of `fit_mixture`."""
    config.check_row_length(rows.shape[1])
    transform = get_transform(config.patch_shape, config.boundary, rows.dtype.kind == "c")
    noise = parse_noise_variance(noise, transform)
    with limit_blas_threads():
        subsample, subsample_weights = _draw_initialization_rows(rows, weights, config.n_components, rng)
        encoder = Encoder.from_rows(transform, subsample, subsample_weights, config.mean == "free")
        batch = encoder.encode(subsample, subsample_weights)
        del subsample
        problem = _EMProblem(rows, weights, encoder, noise, config)
        state = initial_state or EMState(problem.initialize_model(batch, rng), np.empty(0))
        del batch
    yield state
    while len(state.history) < config.max_iter and not has_converged(state.history, config.tol):
        model, log_likelihood = problem.update_model(state.model, 1.0)
        state = EMState(model, np.append(state.history, log_likelihood))
        yield state


def update_online(
    model: Mixture, rows: PatchMatrix, config: EMConfig, noise: ArrayLike | None = None, weights: Array | None = None
) -> EMState:
    """Run one step of online EM: `model` summarizes all previous rows, and moves partway toward `rows`."""
    config.check_row_length(rows.shape[1])
    encoder = Encoder.from_model(model)
    problem = _EMProblem(rows, weights, encoder, parse_noise_variance(noise, model.transform), config, model)
    if not problem.batch_weight:
        return EMState(model, np.zeros(1))
    is_newly_nonzero = problem.constraints.has_variance & (model.variances[0] == 0)
    if is_newly_nonzero.any():
        initial_variances = np.maximum(problem.data_variances, problem.constraints.min_variances) * encoder.scale**2
        model = model.replace_variances(model.variances + is_newly_nonzero * initial_variances)
    step_size = (problem.batch_weight / problem.total_weight) ** STEP_SIZE_EXPONENT
    updated_model, log_likelihood = problem.update_model(model, step_size)
    return EMState(replace(updated_model, origin=model.origin), np.array([log_likelihood]))


class _EMProblem:
    """Encoded rows, and the variance constraints that follow from them and any previous model, in encoder units."""

    def __init__(
        self,
        rows: PatchMatrix,
        weights: Array | None,
        encoder: Encoder,
        noise: Array,
        config: EMConfig,
        previous_model: Mixture | None = None,
    ) -> None:
        self.encoder = encoder
        self.noise = noise
        self.config = config
        max_weight = 1.0 if weights is None else float(weights.max()) or 1.0  # float32 sums need weights near 1
        self.batches = rows.map_batches(
            _encode_sorted, encoder, weights=None if weights is None else weights / max_weight
        )
        self._normalized_weight, means, powers = self.batches.sum_statistics(_sum_moments, len(encoder.multiplicity))
        self.batch_weight = float(self._normalized_weight * max_weight)
        self.total_weight = self.batch_weight + (previous_model.total_weight if previous_model else 0)
        means = means * max_weight / self.total_weight
        powers = powers * max_weight / self.total_weight
        if previous_model is not None:
            previous = Likelihood(previous_model, noise, encoder)
            fractions = previous_model.weights * previous_model.total_weight / self.total_weight
            powers += fractions @ encoder.to_features(previous.variances)
            if previous.means is not None:
                means += fractions @ previous.means
                powers += fractions @ previous.means**2
        self.data_variances = powers
        if encoder.center is not None:
            self.data_variances = encoder.to_bins(np.maximum(powers - means**2, 0))
            means += encoder.transform.apply_forward(encoder.center[None])[0] / encoder.scale
            powers = self.data_variances + encoder.to_bins(means**2)
        sigma = config.reconstruction_sigma
        self.constraints = VarianceConstraints.from_moments(
            self.data_variances,
            powers,
            noise / encoder.scale**2,
            encoder.transform.multiplicity,
            config.density,
            None if sigma is None else (sigma / encoder.scale) ** 2 / encoder.transform.n_parts,
        )
        if previous_model is not None:
            self.constraints.has_variance[previous_model.variances[0] > 0] = True

    def initialize_model(self, batch: EncodedBatch, rng: np.random.Generator) -> Mixture:
        """Return the initial model from a subsample of the rows."""
        encoder = self.encoder
        constraints = self.constraints
        # In a bin without variance, a floor far above its rounding errors masks them.
        min_variances = encoder.to_features(np.where(constraints.has_variance, constraints.min_variances, 1))
        weights, means, powers = initialize_components(
            batch.features[:, : len(min_variances)],
            batch.weights,
            encoder.multiplicity,
            min_variances,
            self.config.n_components,
            encoder.center is not None,
            encoder.transform.is_complex,
            rng,
        )
        return self._build_model(weights, means, constraints.estimate_variances(encoder.to_bins(powers)))

    def update_model(self, model: Mixture, step_size: float) -> tuple[Mixture, float]:
        """Return the next model, and the rows' mean log likelihood under `model`. A `step_size` of 1 is batch EM."""
        with limit_blas_threads():
            likelihood = Likelihood(model, self.noise, self.encoder)
            statistics = self.batches.sum_statistics(_compute_statistics, likelihood)
            retained_counts = (1 - step_size) * likelihood.weights + PSEUDOCOUNT
            gain = step_size / self._normalized_weight
            counts = (retained_counts + gain * statistics.counts)[:, None]
            powers = (retained_counts[:, None] * likelihood.variances + gain * statistics.second_moments) / counts
            means = likelihood.means
            if means is not None:
                mean_updates = gain * statistics.first_moments / counts
                means = means + mean_updates
                powers -= self.encoder.to_bins(mean_updates**2)
            variances = self.constraints.estimate_variances(powers, likelihood.variances - self.constraints.noise)
            updated_model = self._build_model(counts[:, 0] / counts.sum(), means, variances)
            return updated_model, statistics.log_likelihood / self._normalized_weight

    def _build_model(self, weights: Array, means: Array | None, variances: Array) -> Mixture:
        encoder = self.encoder
        sigma = self.config.reconstruction_sigma
        return Mixture(
            self.config.patch_shape,
            self.config.boundary,
            weights,
            means=None if means is None or encoder.center is None else view_as_real(encoder.reconstruct_rows(means)),
            reconstruction_sigma=None if sigma is None else float(sigma),
            total_weight=self.total_weight,
            is_complex=encoder.transform.is_complex,
            **pack_spectra(variances * encoder.scale**2),
        )


def _draw_initialization_rows(
    rows: PatchMatrix, weights: Array | None, n_components: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return at least `n_components` random rows with an observed sample and positive weight, and their weights."""
    candidates = None if weights is None else np.flatnonzero(weights)
    n_rows = rows.shape[0] if candidates is None else len(candidates)
    n_requested = min(max(INIT_MIN_ROWS, INIT_ROWS_PER_COMPONENT * n_components), INIT_MAX_VALUES // rows.shape[1])
    n_requested = max(n_requested, 4 * n_components)
    while True:
        indices = np.sort(rng.choice(n_rows, n_requested, replace=False)) if n_requested < n_rows else np.arange(n_rows)
        indices = indices if candidates is None else candidates[indices]
        subsample = rows.take(indices)
        is_observed = ~np.isnan(subsample).all(axis=1)
        n_observed = is_observed.sum()
        if n_observed >= n_components:
            return subsample[is_observed], np.ones(n_observed) if weights is None else weights[indices[is_observed]]
        if n_requested >= n_rows:
            raise ValueError(
                f"n_components is {n_components} but there are only {n_observed} patches (n_samples={n_observed}) "
                "with an observed sample and a weight > 0; use fewer components or more patches"
            )
        n_requested *= 8


def _encode_sorted(rows: Array, weights: Array, encoder: Encoder) -> EncodedBatch:
    """Encode `rows` and sort them by norm. A tile then has few probable components, and the kernel skips the others."""
    batch = encoder.encode(rows, weights)
    magnitudes = np.abs(batch.features[:, 1 :: 1 + batch.features.shape[1] // 128])
    typical_magnitudes = np.sqrt(magnitudes).mean(axis=0) ** 2 + 1e-6
    order = np.argsort(magnitudes @ (1 / typical_magnitudes))
    batch.features[:] = batch.features[order]
    return batch._replace(weights=batch.weights[order], incomplete_rows=np.argsort(order)[batch.incomplete_rows])


def _sum_moments(batch: EncodedBatch, n_features: int) -> tuple[float, Array, Array]:
    first_moments = np.zeros(n_features)
    second_moments = np.zeros(n_features)
    step = max(1, CHUNK_VALUES // n_features)
    for start in range(0, len(batch.weights), step):
        features = batch.features[start : start + step, :n_features].astype(np.float64)
        first_moments += batch.weights[start : start + step] @ features
        second_moments += batch.weights[start : start + step] @ features**2
    return batch.weights.sum(), first_moments, second_moments


def _compute_statistics(batch: EncodedBatch, likelihood: Likelihood) -> Statistics:
    return likelihood.compute_statistics(batch)
