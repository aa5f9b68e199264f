"""The scikit-learn estimator of the reconstruction-constrained Toeplitz mixture."""

from dataclasses import replace
from typing import Self

from numpy.typing import ArrayLike

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.estimators.base import RandomStateLike
from circlet.estimators.base_mixture import MixtureEstimator
from circlet.mixture.dense import DenseMixture, DenseWienerFilter
from circlet.mixture.em import EMConfig, fit_mixture
from circlet.mixture.features import Encoder
from circlet.mixture.toeplitz import FilterMixture, check_filter_shape, initialize_filters, iter_filter_em_steps
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.types import Array, Shape
from circlet.utils.validation import check_shape

DEFAULT_FILTER_LENGTH_BY_AXIS_COUNT = {1: 32, 2: 8, 3: 4}
DEFAULT_RELATIVE_SIGMA = 0.03  # times the standard deviation of the rows


class ToeplitzMixture(MixtureEstimator):
    """A zero-mean Gaussian mixture whose filters reconstruct a patch by non-circular convolution.

    Component c has the density ``exp(-|x - correlate(convolve(x, f_c), f_c)|**2 / (2 sigma**2))``, exactly normalized,
    where the patch is zero-padded for the convolution and the correlation is cropped to it. `CirculantMixture` with
    `reconstruction_sigma` is the same model with circular convolution. If all training rows have mean zero, a patch's
    mean is integrated out, so the two models' scores are comparable.

    Parameters
    ----------
    n_components : int, default=1
    patch_shape : tuple of int, optional
        One to three lengths, with at most 1,024 samples. By default a row is a 1-D patch.
    filter_shape : tuple of int, optional
        At most `patch_shape`. By default `patch_shape`, limited to 32, 8x8 or 4x4x4 taps.
    reconstruction_sigma : float, optional
        The standard deviation of the reconstruction error per sample, in the units of X. No component has a smaller
        one in any direction. By default 3% of the rows' standard deviation.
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
    filters_ : ndarray of shape (n_components, *filter_shape)
        The likelihood depends only on a filter's autocorrelation, so its sign and phase are arbitrary.
    reconstruction_sigma_ : float
    covariances_ : ndarray of shape (n_components, n_features, n_features)
    spectra_ : ndarray of shape (n_components, *patch_shape)
        The variance of each DCT coefficient.
    n_iter_, converged_, lower_bounds_, lower_bound_
        As in `CirculantMixture`.
    model_ : FilterMixture

    Examples
    --------
    >>> import circlet, numpy as np, scipy.signal
    >>> signal = scipy.signal.lfilter([1], [1, -1.6, 0.8], np.random.default_rng(0).normal(size=32_000))
    >>> X = signal.reshape(-1, 16)
    >>> toeplitz = circlet.ToeplitzMixture(filter_shape=(8,), random_state=0).fit(X)
    >>> circulant = circlet.CirculantMixture(reconstruction_sigma=toeplitz.reconstruction_sigma_).fit(X)
    >>> toeplitz.filters_.shape, bool(toeplitz.score(X) > circulant.score(X))
    ((1, 8), True)
    """

    model_: FilterMixture

    def __init__(
        self,
        n_components: int = 1,
        patch_shape: Shape | None = None,
        *,
        filter_shape: Shape | None = None,
        reconstruction_sigma: float | None = None,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.patch_shape = patch_shape
        self.filter_shape = filter_shape
        self.reconstruction_sigma = reconstruction_sigma
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    @classmethod
    def from_model(cls, model: FilterMixture) -> Self:
        """Return a fitted estimator for `model`."""
        estimator = cls(
            len(model.weights),
            model.patch_shape,
            filter_shape=model.filters.shape[1:],
            reconstruction_sigma=model.reconstruction_sigma,
        )
        return estimator._set_model(model)

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit by generalized EM to `X` of shape (n_patches, n_features), NumPy or Dask. `y` is ignored."""
        return self._fit_rows(self._validate_training_rows(X, y), TrainingMetadata(), Checkpoint())

    @property
    def filters_(self) -> Array:
        return self._fitted_model.filters.copy()

    @property
    def reconstruction_sigma_(self) -> float:
        return self._fitted_model.reconstruction_sigma

    @property
    def covariances_(self) -> Array:
        return self._fitted_model.dense_model.covariances

    def _fit_rows(self, rows: PatchMatrix, metadata: TrainingMetadata, checkpoint: Checkpoint) -> Self:
        patch_shape = self._resolve_patch_shape(rows.shape[1])
        sigma = self.reconstruction_sigma
        config = EMConfig(
            self.n_components, patch_shape, "reflect", reconstruction_sigma=sigma, max_iter=self.max_iter, tol=self.tol
        )
        max_length = DEFAULT_FILTER_LENGTH_BY_AXIS_COUNT[len(patch_shape)]
        filter_shape = tuple(min(length, max_length) for length in patch_shape)
        if self.filter_shape is not None:
            filter_shape = check_shape(self.filter_shape, "filter_shape")
        check_filter_shape(filter_shape, patch_shape, config.n_components)
        self._check_complete_rows(rows)
        state = checkpoint.state
        if state is None:
            rng = self._create_rng()
            if sigma is None:
                single_gaussian = fit_mixture(rows, replace(config, n_components=1), rng)
                sigma = DEFAULT_RELATIVE_SIGMA * Encoder.from_model(single_gaussian).scale
            circulant = fit_mixture(rows, replace(config, reconstruction_sigma=sigma), rng)
            state = initialize_filters(rows, circulant, filter_shape, float(sigma), rng)
        return self._run_em(iter_filter_em_steps(rows, state, config.max_iter, config.tol), metadata, checkpoint)

    def _get_density(self) -> DenseMixture:
        return self.model_.dense_model

    def _build_wiener_filter(self, noise: ArrayLike) -> DenseWienerFilter:
        return DenseWienerFilter(self.model_.dense_model, noise)
