"""The scikit-learn estimator of circulant Gaussian mixtures."""

from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from circlet.data.batches import PatchMatrix, RowSource
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import as_numeric_array
from circlet.dsp.transforms import get_transform, make_sine_window, view_as_real
from circlet.estimators.base import RandomStateLike
from circlet.estimators.base_mixture import MixtureEstimator, validate_sample_weight
from circlet.mixture.em import EMConfig, iter_em_steps, update_online
from circlet.mixture.likelihood import Likelihood
from circlet.mixture.model import (
    Mixture,
    check_float_array,
    check_size,
    check_zero_variances,
    convert_spectra_to_bins,
    pack_spectra,
)
from circlet.mixture.wiener import WienerFilter
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.types import Array, Shape
from circlet.utils.validation import as_real_array

if TYPE_CHECKING:
    from sklearn.mixture import GaussianMixture

FIRST_BATCH_ITERATIONS = 5
MAX_DENSE_VALUES = 1 << 27
SYMMETRY_TOLERANCE = 1e-4  # relative

# Cached outside the estimators, so that scoring changes neither their attributes nor their pickles.
_LIKELIHOOD_BY_MODEL: WeakKeyDictionary[Mixture, Likelihood] = WeakKeyDictionary()


class CirculantMixture(MixtureEstimator):
    """A Gaussian mixture over patches in which every covariance is a convolution: one variance per frequency.

    Rows of X are patches flattened in C order, and NaN marks a missing sample. Complex rows give a mixture of
    circularly symmetric complex Gaussians. A frequency that is zero in all training rows, such as frequency zero after
    subtracting the means, gets variance 0 and does not contribute to the likelihood.

    Parameters
    ----------
    n_components : int, default=1
    patch_shape : tuple of int, optional
        One to three lengths. By default a row is a 1-D patch.
    boundary : {"periodic", "reflect"}, default="periodic"
        The extension of a patch: periodic (the DFT) or mirrored (the DCT).
    mean : {"zero", "free"}, default="zero"
        Whether each component learns a mean patch.
    density : float, default=1.0
        The fraction of frequency bins in each component's support. Its other bins share one floor.
    reconstruction_sigma : float, optional
        Fit the reconstruction-constrained mixture, whose filters reconstruct a patch with this standard deviation per
        sample, in the units of X.
    max_iter : int, default=100
    tol : float, default=1e-3
        EM stops when the mean log likelihood of a row changes by less than this.
    random_state : int, RandomState or Generator, optional
    n_jobs : int, optional
        Threads; by default one per core. The result does not depend on it.
    verbose : bool, default=False
        Print each iteration's mean log likelihood.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_components, n_features)
    spectra_ : ndarray of shape (n_components, *patch_shape)
        Variances under the unitary transform, with frequency zero first.
    filters_ : ndarray of shape (n_components, *patch_shape)
        The whitening filters or, with `reconstruction_sigma`, the band-pass filters, with lag zero first.
    n_iter_ : int
    converged_ : bool
    lower_bounds_ : ndarray of shape (n_iter_,)
        The training rows' mean log likelihood at the start of each iteration. `lower_bound_` is the last.
    model_ : Mixture
        The fitted model as a frozen dataclass.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(1000, 16)) * np.repeat([1, 10], [900, 100])[:, None]
    >>> mixture = circlet.CirculantMixture(2, patch_shape=(4, 4), random_state=0).fit(X)
    >>> np.sort(mixture.weights_).round(2), mixture.spectra_.shape
    (array([0.1, 0.9]), (2, 4, 4))
    """

    _accepts_complex = True
    _accepts_nan = True

    model_: Mixture

    def __init__(
        self,
        n_components: int = 1,
        patch_shape: Shape | None = None,
        *,
        boundary: str = "periodic",
        mean: str = "zero",
        density: float = 1.0,
        reconstruction_sigma: float | None = None,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.patch_shape = patch_shape
        self.boundary = boundary
        self.mean = mean
        self.density = density
        self.reconstruction_sigma = reconstruction_sigma
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    @classmethod
    def from_model(cls, model: Mixture) -> Self:
        """Return a fitted estimator for `model`."""
        has_density = model.is_sparse and model.reconstruction_sigma is None
        estimator = cls(
            len(model.weights),
            model.patch_shape,
            boundary=model.boundary,
            mean="zero" if model.means is None else "free",
            density=max(1, model.stored_variances.shape[1]) / model.transform.n_bins if has_density else 1.0,
            reconstruction_sigma=model.reconstruction_sigma,
        )
        return estimator._set_model(model)

    @classmethod
    def from_parameters(
        cls,
        weights: ArrayLike,
        spectra: ArrayLike,
        means: ArrayLike | None = None,
        *,
        boundary: str = "periodic",
        is_complex: bool = False,
    ) -> Self:
        """Return a fitted estimator with the given parameters. `fit` and `sklearn.base.clone` discard them.

        Parameters
        ----------
        weights : array of shape (n_components,)
            Positive; they are normalized to sum to 1.
        spectra : array of shape (n_components, *patch_shape)
            Variances in the layout of `spectra_`. A real periodic model has equal variances at a frequency and at its
            negative. A variance may be 0 only where it is 0 in all components.
        means : array of shape (n_components, *patch_shape) or (n_components, n_features), optional
        boundary : {"periodic", "reflect"}, default="periodic"
        is_complex : bool, default=False
            Whether the rows are complex. Complex `means` imply it.

        Examples
        --------
        >>> import circlet, numpy as np
        >>> mixture = circlet.CirculantMixture.from_parameters([3, 1], np.repeat([[1.0], [9.0]], 8, axis=1))
        >>> mixture.weights_, mixture.predict([np.full(8, 0.5), np.full(8, 4.0)])
        (array([0.75, 0.25]), array([0, 1]))
        """
        weights = as_real_array(weights, "weights").astype(np.float64)
        spectra = as_real_array(spectra, "spectra").astype(np.float64)
        if weights.ndim != 1 or not 2 <= spectra.ndim <= 4 or len(spectra) != len(weights):
            raise ValueError(
                "weights must have shape (n_components,) and spectra (n_components, *patch_shape) with 1 to 3 patch "
                f"axes, got {weights.shape} and {spectra.shape}"
            )
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError(f"weights must be finite and > 0, got {weights}")
        check_size(len(spectra), spectra[0].size)
        check_float_array(spectra, "spectra", spectra.shape, minimum=0)
        check_zero_variances(spectra)
        flat_spectra = spectra.reshape(len(weights), -1)
        if means is not None:
            means = as_numeric_array(means, "means", allow_complex=True)
            if means.shape not in (spectra.shape, flat_spectra.shape):
                raise ValueError(f"means must have shape {spectra.shape} or {flat_spectra.shape}, got {means.shape}")
            is_complex = is_complex or means.dtype.kind == "c"
            means = view_as_real(means.reshape(flat_spectra.shape).astype(complex if is_complex else float))
        transform = get_transform(spectra.shape[1:], boundary, bool(is_complex))
        model = Mixture(
            transform.patch_shape,
            boundary,
            weights / weights.sum(),
            means=means,
            is_complex=transform.is_complex,
            **pack_spectra(convert_spectra_to_bins(flat_spectra, transform)),
        )
        if not np.allclose(model.spectra, spectra, rtol=SYMMETRY_TOLERANCE, atol=0):
            raise ValueError(
                "spectra of real periodic patches must be equal at each frequency and its negative, in the order of "
                "numpy.fft.fftn; otherwise pass is_complex=True, or boundary='reflect' for DCT variances"
            )
        return cls.from_model(model).set_params(density=1.0)

    def fit(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None, noise: ArrayLike | None = None
    ) -> Self:
        """Fit by EM.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)
            NumPy or Dask; real or complex.
        y : ignored
        sample_weight : array of shape (n_patches,), optional
            A weight of 2 is equivalent to repeating the row.
        noise : float or array of shape patch_shape, optional
            The *variance* of the noise in X: ``sigma**2``, or a spectrum in the layout of `spectra_`. The model then
            describes the rows without it.
        """
        rows = self._validate_training_rows(X, y)
        return self._fit_rows(rows, TrainingMetadata(), Checkpoint(), sample_weight, noise)

    def partial_fit(
        self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None, noise: ArrayLike | None = None
    ) -> Self:
        """Update the model with one more batch of rows, by online EM. The first batch needs a row per component.

        The arguments are those of `fit`. A loaded model continues from its saved state.
        """
        is_fitted = hasattr(self, "model_")
        rows = self._validate_training_rows(X, y, reset=not is_fitted)
        config = self._build_em_config(rows.shape[1])
        weights = validate_sample_weight(sample_weight, rows.shape[0])
        if not is_fitted or not self.model_.variances.any():  # all-zero rows cannot initialize distinct components
            config = replace(config, max_iter=min(config.max_iter, FIRST_BATCH_ITERATIONS))
            state = deque(iter_em_steps(rows, config, self._create_rng(), noise, weights), maxlen=1)[0]
            metadata = self.model_.origin if is_fitted else TrainingMetadata()
            return self._set_result(replace(state.model, origin=metadata), state.history)
        fitted_config = self.from_model(self.model_)._build_em_config(rows.shape[1])
        for name in ("n_components", "patch_shape", "boundary", "mean"):
            if getattr(config, name) != getattr(fitted_config, name):
                raise ValueError(f"{name} has changed since the model was fitted; restore it, or call fit")
        if (rows.dtype.kind == "c") != self.model_.is_complex:
            raise ValueError(f"X has dtype {rows.dtype}, but the model has is_complex={self.model_.is_complex}")
        state = update_online(self.model_, rows, config, noise, weights)
        return self._set_result(state.model, np.append(getattr(self, "lower_bounds_", []), state.history))

    def to_sklearn(self) -> "GaussianMixture":
        """Return the equivalent `sklearn.mixture.GaussianMixture`, with full covariances.

        A frequency of variance 0 gets the variance ``1 / (2 pi)``, at which a zero has density 1. For a complex model
        the features are interleaved real and imaginary parts, as in ``X.view(float)``.
        """
        from sklearn.mixture import GaussianMixture

        model = self._fitted_model
        if len(model.weights) * model.transform.size**2 > MAX_DENSE_VALUES:
            raise ValueError(
                f"{len(model.weights)} full covariances of {model.transform.size} samples exceed the limit of "
                f"{MAX_DENSE_VALUES >> 27} GB; use spectra_ instead"
            )
        variances = model.variances[:, model.transform.bin_indices, None]
        variances = np.where(variances > 0, variances, 1 / (2 * np.pi))
        basis = model.transform.matrix
        # Factoring the square root of the precision, not the precision, preserves the digits of steep spectra.
        factors = np.array([scipy.linalg.rq((basis / np.sqrt(v)).T, mode="r") for v in variances])
        dense = GaussianMixture(len(model.weights), random_state=self._get_model_params()["random_state"])
        dense.weights_ = model.weights / model.weights.sum()
        dense.means_ = view_as_real(self.means_)
        dense.covariances_ = basis.T @ (basis * variances)
        dense.precisions_ = basis.T @ (basis / variances)
        dense.precisions_cholesky_ = factors * np.sign(np.diagonal(factors, axis1=1, axis2=2))[:, None]
        dense.n_features_in_ = model.transform.size
        return dense

    @property
    def filters_(self) -> Array:
        return self._fitted_model.filters

    def _build_em_config(self, n_features: int) -> EMConfig:
        params = self._get_model_params()
        params["patch_shape"] = self._resolve_patch_shape(n_features)
        del params["random_state"]
        return EMConfig(**params)

    def _get_default_patch_count(self) -> int:
        self._build_em_config(1)  # rejects invalid parameters before the signals are read
        return super()._get_default_patch_count()

    def _preprocess_patches(self, patches: RowSource, metadata: TrainingMetadata) -> RowSource:
        return patches if metadata.sample_rate is None else _WindowedFrames(patches)

    def _fit_rows(
        self,
        rows: PatchMatrix,
        metadata: TrainingMetadata,
        checkpoint: Checkpoint,
        sample_weight: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> Self:
        config = self._build_em_config(rows.shape[1])
        weights = validate_sample_weight(sample_weight, rows.shape[0])
        states = iter_em_steps(rows, config, self._create_rng(), noise, weights, checkpoint.state)
        return self._run_em(states, metadata, checkpoint)

    def _validate_rows(self, X: Any) -> Array:
        rows = super()._validate_rows(X)
        if self.model_.is_complex:
            return rows.astype(np.result_type(rows, np.complex64), copy=False)
        if rows.dtype.kind == "c":
            raise ValueError(f"X has dtype {rows.dtype}, but the model was fitted to real rows; fit it to complex rows")
        return rows

    def _get_density(self) -> Likelihood:
        if self.model_ not in _LIKELIHOOD_BY_MODEL:
            _LIKELIHOOD_BY_MODEL[self.model_] = Likelihood(self.model_)
        return _LIKELIHOOD_BY_MODEL[self.model_]

    def _build_wiener_filter(self, noise: ArrayLike) -> WienerFilter:
        return WienerFilter(self.model_, noise)


class _WindowedFrames:
    """Audio frames under the window that the tasks apply. Without one, frames leak about 30 dB under their peaks."""

    def __init__(self, frames: RowSource) -> None:
        self.frames = frames
        self.shape = frames.shape
        self.dtype = frames.dtype

    def __getitem__(self, index: slice | Array) -> Array:
        return self.frames[index] * make_sine_window(self.shape[1]).astype(self.dtype)
