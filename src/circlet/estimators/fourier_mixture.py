"""The Fourier-domain Gaussian mixture with full covariances, fitted by scikit-learn."""

import math
import warnings
from typing import Self

import numpy as np
import scipy.fft
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.estimators.base import RandomStateLike
from circlet.estimators.base_mixture import MixtureEstimator
from circlet.estimators.mixture import CirculantMixture
from circlet.mixture.dense import DenseMixture, DenseWienerFilter, check_dense_size
from circlet.mixture.em import EMConfig, fit_mixture
from circlet.mixture.likelihood import Likelihood
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.types import Array, Shape
from circlet.utils.validation import check_positive


class FourierMixture(MixtureEstimator):
    """A Gaussian mixture over the Fourier coefficients of patches, with a full covariance per component.

    The transform is unitary, so this is the ordinary Gaussian mixture of the patches, and `CirculantMixture` is its
    restriction to diagonal covariances. `sklearn.mixture.GaussianMixture` fits it, starting from that restriction. A
    frequency that is zero in all training rows does not contribute to the likelihood, so the two models' scores are
    comparable.

    Parameters
    ----------
    n_components : int, default=1
    patch_shape : tuple of int, optional
        One to three lengths. By default a row is a 1-D patch.
    boundary : {"periodic", "reflect"}, default="periodic"
        The transform of `spectra_` and of the initialization: the DFT or the DCT.
    reg_covar : float, default=1e-6
        Added to the covariances' diagonals, relative to the variance of the data.
    max_iter : int, default=100
    tol : float, default=1e-3
        EM stops when the mean log likelihood of a row changes by less than this.
    random_state : int, RandomState or Generator, optional
    n_jobs : int, optional
        Threads for initialization and evaluation; by default one per core.
    verbose : bool, default=False

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_components, n_features)
    covariances_ : ndarray of shape (n_components, n_features, n_features)
        Of the samples.
    fourier_means_, fourier_covariances_ : complex ndarray
        The same under the unitary DFT over `patch_shape`, flattened: ``F @ mean`` and ``F @ covariance @ F.conj().T``.
    spectra_ : ndarray of shape (n_components, *patch_shape)
        The variance of each frequency.
    n_iter_, converged_, lower_bounds_, lower_bound_
        As in `CirculantMixture`.
    model_ : DenseMixture

    Examples
    --------
    >>> import circlet, numpy as np
    >>> X = np.random.default_rng(0).normal(size=(2000, 8)).cumsum(axis=1)
    >>> full = circlet.FourierMixture().fit(X)
    >>> full.fourier_covariances_.shape, bool(full.score(X) > full.to_circulant().score(X))
    ((1, 8, 8), True)
    """

    model_: DenseMixture

    def __init__(
        self,
        n_components: int = 1,
        patch_shape: Shape | None = None,
        *,
        boundary: str = "periodic",
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: RandomStateLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.patch_shape = patch_shape
        self.boundary = boundary
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    @classmethod
    def from_model(cls, model: DenseMixture) -> Self:
        """Return a fitted estimator for `model`."""
        return cls(len(model.weights), model.patch_shape, boundary=model.boundary)._set_model(model)

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Fit by EM to `X` of shape (n_patches, n_features), which is read into memory. `y` is ignored."""
        return self._fit_rows(self._validate_training_rows(X, y), TrainingMetadata(), Checkpoint())

    def to_circulant(self) -> CirculantMixture:
        """Return the `CirculantMixture` with these weights, means and spectra, without the other covariances."""
        model = self._fitted_model
        return CirculantMixture.from_parameters(
            model.weights, model.spectra, model.mean_patches, boundary=model.boundary
        )

    @property
    def covariances_(self) -> Array:
        return self._fitted_model.covariances

    @property
    def fourier_means_(self) -> Array:
        return self._apply_dft(self.means_)

    @property
    def fourier_covariances_(self) -> Array:
        return self._apply_dft(self._apply_dft(self.covariances_).conj().transpose(0, 2, 1)).conj()

    def _apply_dft(self, rows: Array) -> Array:
        shape = self.model_.patch_shape
        return scipy.fft.fftn(rows.reshape(-1, *shape), axes=range(-len(shape), 0), norm="ortho").reshape(rows.shape)

    def _fit_rows(self, rows: PatchMatrix, metadata: TrainingMetadata, checkpoint: Checkpoint) -> Self:
        if checkpoint.path is not None:
            raise ValueError("FourierMixture does not support checkpoint; omit it")
        patch_shape = self._resolve_patch_shape(rows.shape[1])
        config = EMConfig(self.n_components, patch_shape, self.boundary, "free", max_iter=self.max_iter, tol=self.tol)
        check_dense_size(config.n_components, math.prod(patch_shape))
        check_positive(self.reg_covar, "reg_covar")
        self._check_complete_rows(rows)
        initial = Likelihood(
            fit_mixture(rows, EMConfig(config.n_components, patch_shape, self.boundary, "free"), self._create_rng())
        )
        encoder = initial.encoder
        assert initial.means is not None
        variances = encoder.to_features(initial.variances)
        active = np.flatnonzero(variances[0])
        weights = initial.weights
        means = np.zeros_like(variances)
        covariances = np.zeros((*variances.shape, variances.shape[1]))
        history = np.zeros(1)
        if len(active):
            mixture = GaussianMixture(
                config.n_components,
                tol=config.tol,
                reg_covar=self.reg_covar,
                max_iter=config.max_iter,
                weights_init=weights,
                means_init=initial.means[:, active],
                precisions_init=np.eye(len(active)) / variances[:, active, None],
                verbose=2 * bool(self.verbose),
            )
            coefficients = encoder.compute_coefficients(rows.take(np.arange(rows.shape[0])).astype(np.float64))
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # see `converged_`
                mixture.fit(coefficients[:, active])
            weights = mixture.weights_
            means[:, active] = mixture.means_
            means[:, active] = encoder.transform.apply_forward(encoder.reconstruct_rows(means))[:, active]
            covariances[:, active[:, None], active] = mixture.covariances_ * encoder.scale**2
            history = np.array(mixture.lower_bounds_) - len(active) * math.log(encoder.scale)
        return self._set_result(
            DenseMixture(patch_shape, self.boundary, weights, means, covariances, metadata), history
        )

    def _get_density(self) -> DenseMixture:
        return self.model_

    def _build_wiener_filter(self, noise: ArrayLike) -> DenseWienerFilter:
        return DenseWienerFilter(self.model_, noise)
