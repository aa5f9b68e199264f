"""The reconstruction-constrained mixture with a Toeplitz (non-circular) convolution.

Component c has one filter f. Convolving a zero-padded patch with f and then correlating with f is the Toeplitz matrix R
of f's autocorrelation. With ``A = I - R``, the density is

    p(x | c) = det(A) (2 pi sigma**2)**(-n / 2) exp(-|A x|**2 / (2 sigma**2)).

The M step has no closed form, so it takes damped Newton steps on the filter, which makes this a generalized EM.

References
----------
Dempster, Laird and Rubin, "Maximum likelihood from incomplete data via the EM algorithm", 1977.
Dauphin et al., "Identifying and attacking the saddle point problem in high-dimensional non-convex optimization", 2014.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.dsp.transforms import get_transform
from circlet.mixture.dense import DenseMixture, check_dense_size
from circlet.mixture.em import PSEUDOCOUNT, has_converged
from circlet.mixture.likelihood import Likelihood
from circlet.mixture.model import Mixture, check_common_fields, check_float_array
from circlet.utils.parallel import limit_blas_threads, thread_map
from circlet.utils.types import Array, Shape
from circlet.utils.validation import check_positive

MAX_FEATURES = 1024  # a Newton step costs about 6 * n_taps * n_features**3 operations
MAX_DERIVATIVE_VALUES = 1 << 26  # n_taps * n_features**2
INITIAL_NEWTON_STEPS = 30
NEWTON_STEPS = 2  # per M step
NEWTON_TOLERANCE = 1e-4  # nats per row
DAMPING_FACTORS = 0.1 ** np.arange(12, -3, -1)  # relative to the largest curvature
MIN_RESPONSIBILITY = 1e-12  # smaller ones are omitted from the second moments
MIN_EIGENVALUE = 1e-6  # of A; its square limits the condition number of a covariance


@dataclass(frozen=True, eq=False)
class FilterMixture:
    """Zero-mean Gaussians over patches, each defined by one filter.

    Attributes
    ----------
    patch_shape : tuple of int
    weights : ndarray of shape (n_components,)
    filters : ndarray of shape (n_components, *filter_shape)
    reconstruction_sigma : float
    marginalizes_mean : bool
        Whether the training patches had their mean subtracted. A patch's mean is then integrated out.
    origin : TrainingMetadata
    """

    patch_shape: Shape
    weights: Array
    filters: Array
    reconstruction_sigma: float
    marginalizes_mean: bool = False
    origin: TrainingMetadata = field(default_factory=TrainingMetadata)

    def __post_init__(self) -> None:
        check_common_fields(self.patch_shape, self.weights, self.origin)
        check_float_array(self.filters, "filters", (len(self.weights), *np.shape(self.filters)[1:]))
        check_filter_shape(self.filters.shape[1:], self.patch_shape, len(self.weights))
        check_positive(self.reconstruction_sigma, "reconstruction_sigma")
        self.dense_model  # noqa: B018  # validates the filters

    @property
    def n_parameters(self) -> int:
        """The number of free weights and filter taps."""
        return len(self.weights) - 1 + self.filters.size

    @property
    def mean_patches(self) -> Array:
        """Zeros of shape (n_components, n_features)."""
        return np.zeros((len(self.weights), math.prod(self.patch_shape)))

    @property
    def spectra(self) -> Array:
        """The variance of each DCT coefficient, shape (n_components, *patch_shape)."""
        return self.dense_model.spectra

    @cached_property
    def dense_model(self) -> DenseMixture:
        """The same distribution, as full covariances of the DCT coefficients."""
        lags = _LagTables(self.patch_shape, self.filters.shape[1:])
        basis = get_transform(self.patch_shape, "reflect").matrix
        residual_matrices = np.array([lags.build_residual_matrix(taps.ravel()) for taps in self.filters])
        if np.linalg.eigvalsh(residual_matrices).min() < MIN_EIGENVALUE / 2:
            raise ValueError("filters must have a gain < 1 on every patch")
        roots = self.reconstruction_sigma * np.linalg.solve(residual_matrices, basis.T[None])
        if self.marginalizes_mean:
            roots[..., 0] = 0
        covariances = roots.transpose(0, 2, 1) @ roots
        return DenseMixture(self.patch_shape, "reflect", self.weights, self.mean_patches, covariances)

    def draw_samples(self, n_samples: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return random rows, shape (n_samples, n_features), and the component of each."""
        return self.dense_model.draw_samples(n_samples, rng)


@dataclass(frozen=True, eq=False)
class FilterEMState:
    """A model, and the mean log likelihood at each E step that led to it."""

    model: FilterMixture
    history: Array


def check_filter_shape(filter_shape: Shape, patch_shape: Shape, n_components: int) -> None:
    """Raise ValueError unless filters of `filter_shape` fit in a patch and the model is within the limits."""
    if len(filter_shape) != len(patch_shape) or not all(
        0 < m <= n for m, n in zip(filter_shape, patch_shape, strict=True)
    ):
        raise ValueError(f"filter_shape must fit in patch_shape={patch_shape}, got {filter_shape}")
    n_features = math.prod(patch_shape)
    if n_features > MAX_FEATURES or math.prod(filter_shape) * n_features**2 > MAX_DERIVATIVE_VALUES:
        raise ValueError(
            f"patch_shape={patch_shape} with filter_shape={filter_shape} exceeds the limits of {MAX_FEATURES} samples, "
            f"and {MAX_DERIVATIVE_VALUES:,} for taps times samples squared; use smaller shapes or a CirculantMixture"
        )
    check_dense_size(n_components, n_features)


def initialize_filters(
    rows: PatchMatrix, circulant: Mixture, filter_shape: Shape, reconstruction_sigma: float, rng: np.random.Generator
) -> FilterEMState:
    """Return the state after one M step on the responsibilities of the `circulant` mixture."""
    n_components = len(circulant.weights)
    # The noise breaks the symmetry of the impulse, which Newton steps would preserve.
    filters = rng.normal(0, 0.02 / math.prod(filter_shape), (n_components, *filter_shape))
    filters[:, *(length // 2 for length in filter_shape)] = 0.8  # type: ignore[index]
    marginalizes_mean = bool(circulant.variances[0, 0] == 0)
    model = FilterMixture(circulant.patch_shape, circulant.weights, filters, reconstruction_sigma, marginalizes_mean)
    return FilterEMState(_update_model(model, rows, Likelihood(circulant), INITIAL_NEWTON_STEPS)[0], np.empty(0))


def iter_filter_em_steps(rows: PatchMatrix, state: FilterEMState, max_iter: int, tol: float) -> Iterator[FilterEMState]:
    """Yield `state`, and then the state after each iteration."""
    yield state
    while len(state.history) < max_iter and not has_converged(state.history, tol):
        model, log_likelihood = _update_model(state.model, rows, state.model.dense_model, NEWTON_STEPS)
        state = FilterEMState(model, np.append(state.history, log_likelihood))
        yield state


def _update_model(
    model: FilterMixture, rows: PatchMatrix, likelihood: Likelihood | DenseMixture, n_steps: int
) -> tuple[FilterMixture, float]:
    """Return the next model, and the rows' mean log likelihood under `likelihood`."""
    with limit_blas_threads():
        log_likelihood, counts, moments = rows.sum_statistics(_sum_moments, likelihood, model.reconstruction_sigma)
        counts = counts + PSEUDOCOUNT * rows.shape[0]
        lags = _LagTables(model.patch_shape, model.filters.shape[1:])

        def update_filter(c: int) -> Array:
            problem = _FilterProblem(lags, moments[c] / counts[c], model.marginalizes_mean)
            return problem.minimize_cost(model.filters[c].ravel(), n_steps).reshape(model.filters.shape[1:])

        filters = np.array(list(thread_map(update_filter, range(len(counts)), rows.n_jobs)))
        return replace(model, weights=counts / counts.sum(), filters=filters), log_likelihood / rows.shape[0]


def _sum_moments(rows: Array, likelihood: Likelihood | DenseMixture, sigma: float) -> tuple[float, Array, Array]:
    """Return the log likelihood and, per component, the count and the second moments of ``rows / sigma``."""
    log_density, responsibilities = likelihood.compute_posterior(rows)
    scaled_rows = rows / np.float64(sigma)
    moments = []
    for column in responsibilities.T:
        indices = np.flatnonzero(column > MIN_RESPONSIBILITY)
        weighted_rows = scaled_rows[indices] * np.sqrt(column[indices, None])
        moments.append(weighted_rows.T @ weighted_rows)
    return float(log_density.sum()), responsibilities.sum(axis=0, dtype=np.float64), np.array(moments)


class _LagTables:
    """The flat lag between each two samples of a patch, and each two taps. Lags beyond the filter share one index."""

    def __init__(self, patch_shape: Shape, filter_shape: Shape) -> None:
        self.filter_shape = filter_shape
        self.n_lags = math.prod(2 * length - 1 for length in filter_shape) + 1
        self.sample_lags = self._compute_lags(patch_shape)
        self.tap_lags = self._compute_lags(filter_shape)

    def _compute_lags(self, shape: Shape) -> Array:
        coordinates = np.indices(shape).reshape(len(shape), -1)
        max_lags = np.array(self.filter_shape)[:, None, None] - 1
        lags = coordinates[:, :, None] - coordinates[:, None]
        indices = np.ravel_multi_index(tuple(lags + max_lags), 2 * max_lags.ravel() + 1, mode="clip")
        return np.where((np.abs(lags) <= max_lags).all(axis=0), indices, self.n_lags - 1)

    def build_residual_matrix(self, taps: Array) -> Array:
        """Return A for the flattened filter `taps`."""
        autocorrelation = np.bincount(self.tap_lags.ravel(), np.outer(taps, taps).ravel(), self.n_lags)
        return np.eye(len(self.sample_lags)) - autocorrelation[self.sample_lags]

    def differentiate_autocorrelation(self, taps: Array) -> Array:
        """Return the derivative of the autocorrelation by each tap, shape (n_taps, n_lags)."""
        jacobian = np.zeros((len(taps), self.n_lags))
        for lags in self.tap_lags, self.tap_lags.T:
            jacobian[np.arange(len(taps))[:, None], lags] += taps
        return jacobian


@dataclass(frozen=True, eq=False)
class _FilterProblem:
    """The M step of one component: minimize ``trace(A S A) / 2 - log det A`` for second moments S in units of sigma."""

    lags: _LagTables
    moments: Array
    marginalizes_mean: bool

    def minimize_cost(self, taps: Array, n_steps: int) -> Array:
        """Take up to `n_steps` saddle-free Newton steps from `taps`, each with the damping of lowest cost."""
        cost = self._compute_cost(taps)
        for _ in range(n_steps):
            gradient, hessian = self._compute_derivatives(taps)
            curvatures, directions = np.linalg.eigh(hessian)
            damped_curvatures = np.abs(curvatures) + np.abs(curvatures).max() * DAMPING_FACTORS[:, None]
            candidates = [taps, *(taps - (gradient @ directions / damped_curvatures) @ directions.T)]
            costs = [cost, *map(self._compute_cost, candidates[1:])]
            taps = candidates[np.argmin(costs)]
            if cost - min(costs) < NEWTON_TOLERANCE:
                break
            cost = min(costs)
        return taps

    def _compute_cost(self, taps: Array) -> float:
        """Return the negative log likelihood per row up to a constant, or infinity outside the feasible set."""
        residual_matrix = self.lags.build_residual_matrix(taps)
        shifted_matrix = residual_matrix - MIN_EIGENVALUE * np.eye(len(residual_matrix))
        if not np.isfinite(taps).all() or scipy.linalg.lapack.dpotrf(shifted_matrix)[1]:
            return math.inf
        log_determinant = 2 * np.log(np.diagonal(np.linalg.cholesky(residual_matrix))).sum()
        cost = np.vdot(residual_matrix @ self.moments, residual_matrix) / 2 - log_determinant
        if self.marginalizes_mean:
            coupling = residual_matrix @ residual_matrix.sum(axis=1)  # the precision matrix times a constant patch
            cost += (math.log(coupling.sum()) - coupling @ self.moments @ coupling / coupling.sum()) / 2
        return float(cost)

    def _compute_derivatives(self, taps: Array) -> tuple[Array, Array]:
        """Return the gradient of the cost, and the Hessian of its EM majorizer, which treats the mean as latent."""
        residual_matrix = self.lags.build_residual_matrix(taps)
        moments = self.moments
        if self.marginalizes_mean:
            coupling = residual_matrix @ residual_matrix.sum(axis=1)
            completion = np.eye(len(moments)) - coupling / coupling.sum()  # adds the conditional mean to a row
            moments = completion @ moments @ completion.T + 1 / coupling.sum()
        inverse = np.linalg.inv(residual_matrix)
        product = moments @ residual_matrix
        matrix_gradient = inverse - (product + product.T) / 2  # with respect to R
        lag_gradient = np.bincount(self.lags.sample_lags.ravel(), matrix_gradient.ravel(), self.lags.n_lags)
        jacobian = self.lags.differentiate_autocorrelation(taps)
        derivatives = jacobian.take(self.lags.sample_lags, axis=1)  # of R, shape (n_taps, n_features, n_features)
        images = inverse @ derivatives @ inverse + derivatives @ moments
        hessian = images.reshape(len(taps), -1) @ derivatives.reshape(len(taps), -1).T
        return jacobian @ lag_gradient, hessian + 2 * lag_gradient[self.lags.tap_lags]
