"""A Gaussian mixture with full covariances over the transform coefficients of patches."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from circlet.data.metadata import TrainingMetadata
from circlet.dsp.transforms import Transform, get_transform
from circlet.mixture.model import check_common_fields, check_float_array, draw_labels, parse_noise_variance
from circlet.utils.types import Array, Shape

MAX_COVARIANCE_VALUES = 1 << 26  # 512 MB of float64


@dataclass(frozen=True, eq=False)
class DenseMixture:
    """Gaussians over the coefficients of real patches (see `circlet.dsp.transforms`).

    A coefficient of variance 0 was zero in all training data, and does not contribute to the likelihood.

    Attributes
    ----------
    patch_shape : tuple of int
    boundary : {"periodic", "reflect"}
    weights : ndarray of shape (n_components,)
    coefficient_means : ndarray of shape (n_components, n_features)
    coefficient_covariances : ndarray of shape (n_components, n_features, n_features)
    origin : TrainingMetadata
    """

    patch_shape: Shape
    boundary: str
    weights: Array
    coefficient_means: Array
    coefficient_covariances: Array
    origin: TrainingMetadata = field(default_factory=TrainingMetadata)

    def __post_init__(self) -> None:
        check_common_fields(self.patch_shape, self.weights, self.origin)
        shape = len(self.weights), self.transform.size
        check_dense_size(*shape)
        check_float_array(self.coefficient_means, "coefficient_means", shape)
        check_float_array(self.coefficient_covariances, "coefficient_covariances", (*shape, shape[1]))
        try:
            self._cholesky_factors  # noqa: B018
        except np.linalg.LinAlgError:
            raise ValueError("coefficient_covariances must be positive definite") from None

    @property
    def transform(self) -> Transform:
        """The transform of the patches."""
        return get_transform(self.patch_shape, self.boundary)

    @property
    def mean_patches(self) -> Array:
        """The flattened mean of each component, shape (n_components, n_features)."""
        return self.coefficient_means @ self.transform.matrix

    @property
    def covariances(self) -> Array:
        """The covariances of the samples, shape (n_components, n_features, n_features)."""
        return self.transform.matrix.T @ self.coefficient_covariances @ self.transform.matrix

    @property
    def spectra(self) -> Array:
        """The variance of each frequency, shape (n_components, *patch_shape), with frequency zero first."""
        variances = self.transform.average_bins(np.diagonal(self.coefficient_covariances, axis1=1, axis2=2))
        return variances[:, self.transform.bin_indices].reshape(-1, *self.patch_shape)

    @property
    def n_parameters(self) -> int:
        """The number of free weights, means and covariances."""
        n = len(self._active_indices)
        return len(self.weights) * (1 + n + n * (n + 1) // 2) - 1

    @cached_property
    def _active_indices(self) -> Array:
        return np.flatnonzero(np.diagonal(self.coefficient_covariances[0]))

    @cached_property
    def _cholesky_factors(self) -> Array:
        return np.linalg.cholesky(self.coefficient_covariances[:, self._active_indices[:, None], self._active_indices])

    @cached_property
    def _whitening_matrices(self) -> Array:
        identity = np.eye(len(self._active_indices))
        return np.array([scipy.linalg.solve_triangular(L, identity, lower=True).T for L in self._cholesky_factors])

    def compute_posterior(self, rows: Array, with_responsibilities: bool = True) -> tuple[Array, Array]:
        """Return the log density of `rows`, shape (n_rows,), and the responsibilities, (n_rows, n_components)."""
        coefficients = self.transform.apply_forward(rows.astype(np.float64))[:, self._active_indices]
        scores = np.empty((len(rows), len(self.weights)))
        for c, whitening in enumerate(self._whitening_matrices):
            whitened = (coefficients - self.coefficient_means[c, self._active_indices]) @ whitening
            scores[:, c] = np.log(np.diagonal(whitening)).sum() - np.einsum("nf,nf->n", whitened, whitened) / 2
        scores += np.log(self.weights) - len(self._active_indices) * math.log(2 * math.pi) / 2
        log_density = logsumexp(scores, axis=1)
        return log_density, np.exp(scores[:, : None if with_responsibilities else 0] - log_density[:, None])

    def draw_samples(self, n_samples: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return random rows, shape (n_samples, n_features), and the component of each."""
        labels = draw_labels(self.weights, n_samples, rng)
        deviations = rng.standard_normal((n_samples, len(self._active_indices)))
        for c, factor in enumerate(self._cholesky_factors):
            deviations[labels == c] @= factor.T
        coefficients = self.coefficient_means[labels].astype(np.float64)
        coefficients[:, self._active_indices] += deviations
        return self.transform.apply_inverse(coefficients), labels


class DenseWienerFilter:
    """The posterior mean of a clean patch: ``y - N sum_c r_c inv(S_c + N) (y - mean_c)``, for noise covariance N.

    The arguments and the treatment of frequency zero are those of `circlet.mixture.wiener.WienerFilter`.
    """

    def __init__(self, model: DenseMixture, noise: ArrayLike) -> None:
        self._noise = parse_noise_variance(noise, model.transform)[model.transform.bin_indices]
        is_active = np.diagonal(model.coefficient_covariances[0]) > 0
        noisy_covariances = model.coefficient_covariances + np.diag(self._noise * is_active)
        self._noisy_model = DenseMixture(
            model.patch_shape, model.boundary, model.weights, model.coefficient_means, noisy_covariances
        )
        # A coefficient without variance is all noise, except for the patch mean.
        inactive_variances = np.where(self._noise > 0, self._noise, 1) * ~is_active
        self._noise[0] *= is_active[0]
        self._noise_gains = np.linalg.inv(noisy_covariances + np.diag(inactive_variances)) * self._noise

    def __call__(self, rows: Array) -> Array:
        """Return the estimates of floating-point `rows` of shape (n_rows, n_features), in their dtype."""
        model = self._noisy_model
        responsibilities = model.compute_posterior(rows)[1]
        noisy = model.transform.apply_forward(rows.astype(np.float64))
        estimates = noisy.copy()
        for c, gains in enumerate(self._noise_gains):
            estimates -= responsibilities[:, c, None] * ((noisy - model.coefficient_means[c]) @ gains)
        return model.transform.apply_inverse(estimates).astype(rows.dtype)


def check_dense_size(n_components: int, n_features: int) -> None:
    """Raise ValueError if full covariances would exceed the memory limit."""
    if n_components * n_features**2 > MAX_COVARIANCE_VALUES:
        raise ValueError(
            f"{n_components} full covariances of {n_features} samples exceed the limit of {MAX_COVARIANCE_VALUES:,} "
            "values; use fewer components, smaller patches or a CirculantMixture"
        )
