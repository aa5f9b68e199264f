"""The methods that all Gaussian mixture estimators share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from circlet.data.batches import PatchMatrix, choose_batch_size
from circlet.data.metadata import TrainingMetadata
from circlet.estimators.base import PatchEstimator
from circlet.mixture.em import EMState, has_converged
from circlet.mixture.toeplitz import FilterEMState
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.parallel import thread_map
from circlet.utils.progress import track_progress
from circlet.utils.types import Array, Shape
from circlet.utils.validation import as_real_array, check_count, check_shape

RowFunction = Callable[[Array], Array]


class Density(Protocol):
    """A mixture that is ready to be evaluated."""

    def compute_posterior(self, rows: Array, with_responsibilities: bool = True) -> tuple[Array, Array]: ...


class MixtureEstimator(DensityMixin, PatchEstimator):
    """A Gaussian mixture over flattened patches."""

    _accepts_nan: ClassVar[bool] = False

    n_components: int
    max_iter: int
    tol: float
    verbose: bool

    def score_samples(self, X: ArrayLike) -> Array:
        """Return the log density of each row of `X` in nats, shape (n_patches,)."""
        rows = self._validate_rows(X)
        density = self._get_density()
        return self._map_rows(lambda batch: density.compute_posterior(batch, with_responsibilities=False)[0], rows)

    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean log density of the rows of `X`."""
        log_density = self.score_samples(X)
        return float(np.average(log_density, weights=validate_sample_weight(sample_weight, len(log_density))))

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return each component's responsibility for each row of `X`, shape (n_patches, n_components)."""
        rows = self._validate_rows(X)
        density = self._get_density()
        return self._map_rows(lambda batch: density.compute_posterior(batch)[1], rows)

    def predict(self, X: ArrayLike) -> Array:
        """Return the most probable component of each row of `X`, shape (n_patches,)."""
        rows = self._validate_rows(X)
        density = self._get_density()
        return self._map_rows(lambda batch: density.compute_posterior(batch)[1].argmax(axis=1), rows)

    def fit_predict(self, X: ArrayLike, y: None = None, **fit_params: ArrayLike | None) -> Array:
        """Call `fit`, then `predict`."""
        return self.fit(X, y, **fit_params).predict(X)

    def denoise(self, X: ArrayLike, noise: ArrayLike) -> Array:
        """Estimate clean rows by their posterior mean, which minimizes the mean squared error.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)
            Rows plus independent Gaussian noise, without NaN.
        noise : float or array of shape patch_shape
            The *variance* of the noise: ``sigma**2``, or a spectrum in the layout of `spectra_`.

        Returns
        -------
        ndarray of shape (n_patches, n_features)
            If the model's patches had their mean subtracted, each row keeps its mean.
        """
        rows = self._validate_rows(X)
        if np.isnan(rows).any():
            raise ValueError("X contains NaN; denoise requires complete rows")
        return self._map_rows(self._build_wiener_filter(noise), rows)

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Return random rows, shape (n_samples, n_features), and the component of each."""
        return self._fitted_model.draw_samples(check_count(n_samples, "n_samples"), self._create_rng())

    def bic(self, X: ArrayLike) -> float:
        """Return the Bayesian information criterion on `X`; lower is better."""
        log_density = self.score_samples(X)
        return float(-2 * log_density.sum() + self._fitted_model.n_parameters * math.log(len(log_density)))

    def aic(self, X: ArrayLike) -> float:
        """Return the Akaike information criterion on `X`; lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self._fitted_model.n_parameters)

    @property
    def weights_(self) -> Array:
        return self._fitted_model.weights.copy()

    @property
    def means_(self) -> Array:
        return self._fitted_model.mean_patches

    @property
    def spectra_(self) -> Array:
        return self._fitted_model.spectra

    @property
    def _fitted_model(self) -> Any:
        check_is_fitted(self)
        return self.model_

    def _get_density(self) -> Density:
        raise NotImplementedError

    def _build_wiener_filter(self, noise: ArrayLike) -> RowFunction:
        raise NotImplementedError

    def _resolve_patch_shape(self, n_features: int) -> Shape:
        return (n_features,) if self.patch_shape is None else check_shape(self.patch_shape, "patch_shape")

    def _get_default_patch_count(self) -> int:
        n_features = math.prod(check_shape(self.patch_shape, "patch_shape"))
        n_components = check_count(self.n_components, "n_components")
        return max(min(max(100_000, 500 * n_components), (1 << 26) // n_features), 10 * n_components)

    def _set_model(self, model: Any) -> Self:
        self.model_ = model
        self.n_features_in_ = math.prod(model.patch_shape)
        return self

    def _run_em(
        self, states: Iterable[EMState | FilterEMState], metadata: TrainingMetadata, checkpoint: Checkpoint
    ) -> Self:
        """Consume `states`, with progress reports and checkpoints, and keep the last one."""
        for state in track_progress(states, self.max_iter + 1, "learning"):
            checkpoint.save(state)
            if self.verbose and len(state.history):
                print(f"iteration {len(state.history)}: mean log likelihood {state.history[-1]:.4f}")
        return self._set_result(replace(state.model, origin=metadata), state.history)

    def _set_result(self, model: object, history: Array) -> Self:
        self.lower_bounds_ = history
        self.lower_bound_ = float(history[-1])
        self.n_iter_ = len(history)
        self.converged_ = has_converged(history, self.tol)
        return self._set_model(model)

    def _validate_rows(self, X: Any) -> Array:
        rows = super()._validate_rows(X)
        if not self._accepts_nan:
            self._reject_nan(np.isnan(rows).any())
        return rows

    def _check_complete_rows(self, rows: PatchMatrix) -> None:
        self._reject_nan(rows.sum_statistics(_count_nan)[0] > 0)

    def _reject_nan(self, has_nan: bool | np.bool_) -> None:
        if has_nan:
            raise ValueError(f"X contains NaN, which {type(self).__name__} does not support; use CirculantMixture")

    def _map_rows(self, function: RowFunction, rows: Array) -> Array:
        step = choose_batch_size(rows.shape[1])
        if len(rows) <= step:
            return function(rows)
        batches = (rows[start : start + step] for start in range(0, len(rows), step))
        return np.concatenate(list(thread_map(function, batches, self.n_jobs)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._accepts_nan
        return tags


def validate_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """Return `sample_weight` as float64 of shape (n_rows,), or None."""
    if sample_weight is None:
        return None
    weights = as_real_array(sample_weight, "sample_weight").astype(np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},), one weight per row, got {weights.shape}")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError("sample_weight must be finite and >= 0, and the weights cannot all be zero")
    return weights


def _count_nan(rows: Array) -> tuple[int]:
    return (int(np.isnan(rows).sum()),)
