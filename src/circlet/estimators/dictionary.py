"""The phase-invariant dictionary as a scikit-learn estimator."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from circlet.data.batches import PatchMatrix, get_row_dtype
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import as_numeric_array
from circlet.dictionary.codes import Codes
from circlet.dictionary.events import Events, find_events
from circlet.dictionary.learning import (
    LearningState,
    iter_batch_updates,
    iter_minibatch_updates,
    restart_learning,
    select_best_run,
    update_online,
)
from circlet.dictionary.model import (
    Dictionary,
    SparseModel,
    check_period,
    compute_norms,
    draw_random_generators,
    normalize_atoms,
)
from circlet.dictionary.operator import build_linear_operator
from circlet.dictionary.update import UPDATES
from circlet.dsp.transforms import view_as_real
from circlet.estimators.base import RandomStateLike
from circlet.estimators.sparse import SparseEstimator, view_read_only
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.axes import Axes
from circlet.utils.types import Array, FloatArray, Shape
from circlet.utils.validation import as_real_array, check_choice, check_count, check_finite, check_shape

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

POOLINGS = ("max", "energy")
DEFAULT_BATCH_SIZE = 512
DEFAULT_PASSES = 30  # with batch_size=None
MIN_NONZEROS_PER_GENERATOR = 2**14  # over a default fit; with fewer, many generators do not leave local minima
MAX_DEFAULT_ITERATIONS = 2000


class PhaseInvariantDictionary(SparseEstimator):
    """A sparse dictionary of all circular shifts of a few generators, for real or complex patches.

    Parameters
    ----------
    n_generators : int, default=12
    patch_shape : int or tuple of int, optional
        One to three axes. By default a row is one 1-D patch, or has the shape of the given `generators`.
    n_nonzero : int, optional
        The maximum number of atoms in a code, the constant atom included. The default is 8, or half the patch size if
        that is less; with `max_error` or `penalty` there is no default limit.
    period : int or tuple of int, optional
        The shape of a generator, if larger than a patch; atoms are then its patch-sized windows. It suits audio.
    constant_atom : bool, default=True
        Whether a constant atom follows the others.
    selection : {"recursive", "classic"}, default="recursive"
        OMP adds the atom that lowers the error most, or the one that correlates best with the residual.
    update : {"joint", "sequential"}, default="joint"
        Refit all generators at once, or one after another.
    n_channels : int, default=1
        Channels are the last axis of a patch, and shift together.
    max_error : float, optional
        Stop coding a patch once its sum of squared errors is at most this.
    penalty : float, optional
        Code by the lasso, ``min ½‖x - Dz‖² + penalty · ‖z‖₁``, instead of OMP. In the units of the data.
    positive : bool, default=False
        Constrain codes to be non-negative: the non-negative lasso with `penalty`, else non-negative OMP.
    pooling : {"max", "energy"}, optional
        Make `transform` return shift-invariant features: per generator, the largest magnitude or the sum of the
        squared magnitudes of its amplitudes.
    generators : array of shape (n_generators, *period), optional
        Given generators, with a last axis of channels if `n_channels` > 1. They are scaled to unit norm, and take
        precedence over `n_generators` and `period`.
    learn : bool, optional
        False keeps the given `generators` fixed; True starts learning from them. By default `fit` keeps them fixed,
        and only `partial_fit` updates them.
    n_init : int, default=1
        The number of runs from different initializations. The one with the lowest objective is kept.
    batch_size : int or None, default=512
        Rows per iteration, sampled in proportion to their energy. None is plain alternating minimization: code all
        rows by `selection`, and take the exact least-squares step.
    max_iter : int, optional
        Iterations per run. The default grows with the data and with the number of generators.
    tol : float, default=1e-4
        Stop early once least squares would move the generators, which have unit norm, by at most this.
    n_jobs : int, optional
        Threads; by default one per core. Results do not depend on it.
    verbose : int, default=0
        If not zero, print each iteration's SNR.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    generators_ : ndarray of shape (n_generators, *period), with a last axis of channels if there are several
    components_ : ndarray of shape (n_atoms, n_features)
        Row ``k * prod(period) + s`` is the start of ``np.roll(generators_[k], np.unravel_index(s, period))``, at unit
        norm. The constant atom is last.
    n_iter_ : int
    objective_history_ : ndarray of shape (n_iter_,)
        The mean over rows of ``½‖x - Dz‖² + penalty · ‖z‖₁`` before each update, estimated from that update's batch.

    References
    ----------
    Pope, Aubel and Studer, "Learning phase-invariant dictionaries", ICASSP, 2013.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.array([np.roll([4.0, 1, -2, -3], shift) for shift in range(4)])
    >>> dictionary = PhaseInvariantDictionary(n_generators=1, n_nonzero=1, random_state=0).fit(X)
    >>> np.allclose(dictionary.inverse_transform(dictionary.transform(X)), X)
    True
    """

    _accepts_complex = True
    _unhashed_defaults: ClassVar[dict[str, object]] = SparseEstimator._unhashed_defaults | {
        "pooling": None,
        "generators": None,
        "learn": None,
        "n_init": 1,
    }

    def __init__(
        self,
        n_generators: int = 12,
        patch_shape: int | Shape | None = None,
        n_nonzero: int | None = None,
        *,
        period: int | Shape | None = None,
        constant_atom: bool = True,
        selection: str = "recursive",
        update: str = "joint",
        n_channels: int = 1,
        max_error: float | None = None,
        penalty: float | None = None,
        positive: bool = False,
        pooling: str | None = None,
        generators: ArrayLike | None = None,
        learn: bool | None = None,
        n_init: int = 1,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        max_iter: int | None = None,
        tol: float = 1e-4,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_generators = n_generators
        self.patch_shape = patch_shape
        self.n_nonzero = n_nonzero
        self.period = period
        self.constant_atom = constant_atom
        self.selection = selection
        self.update = update
        self.n_channels = n_channels
        self.max_error = max_error
        self.penalty = penalty
        self.positive = positive
        self.pooling = pooling
        self.generators = generators
        self.learn = learn
        self.n_init = n_init
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    @classmethod
    def from_generators(cls, generators: ArrayLike, patch_shape: int | Shape | None = None, **options: Any) -> Self:
        """Return a fitted dictionary. Its generators survive `clone` and `fit`; `partial_fit` updates them.

        Parameters
        ----------
        generators : array of shape (n_generators, *period)
            With a last axis of channels if `n_channels` > 1. They are scaled to unit norm.
        patch_shape : int or tuple of int, optional
            By default the shape of a generator.
        **options
            Other parameters of the estimator.
        """
        estimator = cls(generators=np.array(generators), **options)
        stack = estimator._validate_generators()
        period = stack.shape[1:-1]
        shape = period if patch_shape is None else check_shape(patch_shape, "patch_shape")
        estimator.set_params(n_generators=len(stack), patch_shape=shape, period=None if period == shape else period)
        model = estimator._build_model(normalize_atoms(stack), shape, TrainingMetadata(n_channels=stack.shape[-1]))
        return estimator._set_fitted_state(LearningState(model, 0), get_row_dtype(stack.dtype))

    @classmethod
    def from_model(cls, model: Dictionary) -> Self:
        """Return a fitted estimator whose ``model_`` is `model`."""
        period = None if model.is_circulant else model.period
        return cls._wrap_model(model, n_generators=len(model.generators), period=period)

    @property
    def generators_(self) -> Array:
        return view_read_only(self.model_.generators)

    def partial_fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Update the generators with one batch of rows, unless `learn` is False. Earlier batches keep an influence.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)
        y : ignored

        Returns
        -------
        self
        """
        self._check_parameters()
        if self.learn is not None and not self.learn:
            return self.fit(X, y)
        is_fitted = self.__sklearn_is_fitted__()
        rows = self._validate_training_rows(X, y, reset=not is_fitted)
        if is_fitted:
            model = _promote_model(self.model_, rows)
            state = replace(getattr(self, "_state", LearningState(model, 0)), model=model)
        else:
            state = self._initialize_state(rows, TrainingMetadata(n_channels=self._get_row_channel_count()))
        self._state = update_online(state, rows, self.update)
        return self._set_fitted_state(self._state, rows.dtype)

    def transform(self, X: ArrayLike) -> csr_array | FloatArray:
        """Encode each row, on its observed samples if it has NaN: by the lasso if `penalty` is set, else by OMP.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)

        Returns
        -------
        scipy.sparse.csr_array of shape (n_patches, n_atoms)
            Amplitudes of the rows of ``components_``, in the units of `X`. With `pooling` the result is instead an
            ndarray of shape (n_patches, n_generators + constant_atom).
        """
        codes = self._encode(X)
        return codes.to_csr(self._model.n_atoms) if self.pooling is None else self._pool_codes(codes)

    def as_operator(self) -> "LinearOperator":
        """Return the map from a code to a patch, computed by FFT.

        Returns
        -------
        scipy.sparse.linalg.LinearOperator of shape (n_features, n_atoms)
            Equal to ``components_.T``, which it never builds.
        """
        return build_linear_operator(self.model_)

    def events(self, signal: ArrayLike, channel_axis: int | None = None, *, threshold: float = 0.0) -> Events:
        """Find the occurrences of the generators in a real signal.

        Overlapping patches are coded, and atoms that describe the same waveform are merged into one event. For events
        that overlap each other, use `ConvolutionalDictionary`.

        Parameters
        ----------
        signal : array
            With the axes of a patch, and the model's channels. NaN marks a missing sample.
        channel_axis : int, optional
        threshold : float, default=0
            Omit events whose absolute amplitude is below this.

        Returns
        -------
        Events
            A named tuple of arrays in order of position. ``position`` is the sample on which the generator's largest
            sample lies, shape (n_events,) or (n_events, n_axes). ``generator`` is its index, and ``amplitude`` its
            signed factor in the signal's units.
        """
        model = self.model_
        array = as_real_array(signal)
        check_finite(array, allow_nan=True)
        return find_events(Axes.from_shape(array.shape, channel_axis).arrange(array), model, threshold, self.n_jobs)

    @property
    def _n_features_out(self) -> int:
        model = self._model
        return model.n_atoms if self.pooling is None else len(model.generators) + model.constant_atom

    def _pool_codes(self, codes: Codes) -> FloatArray:
        check_choice(self.pooling, "pooling", POOLINGS)
        magnitudes = np.abs(codes.values)
        features = np.zeros((codes.n_rows, self._n_features_out), magnitudes.dtype)
        indices = (np.repeat(np.arange(codes.n_rows), np.diff(codes.indptr)), codes.indices // self._model.n_shifts)
        if self.pooling == "max":
            np.maximum.at(features, indices, magnitudes)
        else:
            np.add.at(features, indices, magnitudes**2)
        return features

    def _fit_rows(self, rows: PatchMatrix, metadata: TrainingMetadata, checkpoint: Checkpoint) -> Self:
        self._check_parameters()
        state = checkpoint.state or self._initialize_state(rows, metadata)
        if self.generators is not None and not self.learn:
            self._state = state
            generators = self._validate_generators()
            model = replace(state.model, generators=normalize_atoms(generators))
            return self._set_fitted_state(replace(state, model=model), get_row_dtype(generators.dtype))
        if self.max_iter is None:
            max_iter = _choose_iteration_count(state.model, rows, self.batch_size)
        else:
            max_iter = check_count(self.max_iter, "max_iter")
        while True:
            if self.batch_size is None:
                states = iter_batch_updates(state, rows, self.update, max_iter, self.tol)
            else:
                states = iter_minibatch_updates(state, rows, int(self.batch_size), self.update, max_iter, self.tol)
            state = self._run_learner(state, states, max_iter, checkpoint)
            if state.run_index + 1 >= self.n_init:
                break
            state = restart_learning(state, rows)
        self._state = select_best_run(state, rows)
        return self._set_fitted_state(self._state, rows.dtype)

    def _check_parameters(self) -> None:
        check_choice(self.update, "update", UPDATES)
        check_count(self.n_init, "n_init")
        if self.batch_size is not None:
            check_count(self.batch_size, "batch_size")
        if self.pooling is not None:
            check_choice(self.pooling, "pooling", POOLINGS)
        if self.learn not in (None, True, False):
            raise ValueError(f"learn must be True, False or None, got {self.learn!r}")
        if self.generators is None and self.learn is not None and not self.learn:
            raise ValueError("learn=False requires generators, got generators=None")

    def _validate_generators(self) -> Array:
        """Return the `generators` parameter with shape (n_generators, *period, n_channels)."""
        return validate_atoms(self.generators, "generators", self._get_row_channel_count(), allow_complex=True)

    def _initialize_state(self, rows: PatchMatrix, metadata: TrainingMetadata) -> LearningState:
        rng = self._create_rng()
        if self.generators is None:
            patch_shape = self._resolve_patch_shape(rows.shape[1])
            period = patch_shape if self.period is None else check_shape(self.period, "period")
            check_period(period, patch_shape)
            n_generators = check_count(self.n_generators, "n_generators")
            n_channels = self._get_row_channel_count()
            generators = draw_random_generators(
                n_generators, period, n_channels, rng, is_complex=rows.dtype.kind == "c"
            )
        else:
            generators = normalize_atoms(self._validate_generators())
            patch_shape = self._resolve_patch_shape(rows.shape[1], default=generators.shape[1:-1])
        model = _promote_model(self._build_model(generators, patch_shape, metadata), rows)
        return LearningState(model, int(rng.integers(2**32)))

    def _build_model(self, generators: Array, patch_shape: Shape, metadata: TrainingMetadata) -> Dictionary:
        n_features = math.prod(patch_shape) * generators.shape[-1]
        return Dictionary(
            generators, patch_shape, **self._resolve_settings(n_features, generators[..., 0].size, metadata)
        )

    def _get_model_params(self) -> dict[str, Any]:
        generators = None if self.generators is None else np.asarray(self.generators)
        return super()._get_model_params() | {"generators": generators}

    def _get_default_patch_count(self) -> int:
        n_features = math.prod(check_shape(self.patch_shape, "patch_shape")) * self._get_row_channel_count()
        return max(8192, min(2**18, 2**24 // n_features))


def validate_atoms(values: ArrayLike | None, name: str, n_channels: int, *, allow_complex: bool) -> Array:
    """Return a user's atoms or generators with shape (count, *shape, n_channels). `name` is their parameter."""
    array = as_numeric_array(np.asanyarray(values), name, allow_complex=allow_complex)
    check_finite(view_as_real(array), name)
    stack = array[..., None] if n_channels == 1 else array
    if not 3 <= stack.ndim <= 5 or stack.shape[-1] != n_channels:
        raise ValueError(
            f"{name} must have shape (count, *shape) with one to three axes in shape, and a last axis of channels if "
            f"there are several (n_channels={n_channels}), got {array.shape}"
        )
    norms = compute_norms(stack)
    if not norms.all():
        raise ValueError(f"{name}[{norms.argmin()}] is all zeros; remove it")
    return stack


def _promote_model(model: SparseModel, rows: PatchMatrix) -> SparseModel:
    """Return `model` with complex generators if `rows` are complex."""
    return replace(model, generators=model.generators + 0j) if rows.dtype.kind == "c" else model


def _choose_iteration_count(model: SparseModel, rows: PatchMatrix, batch_size: int | None) -> int:
    """Return enough iterations to draw half of the rows, within bounds.

    Small models are cheap, long generators converge slowly, and many generators each get few nonzeros per batch.
    """
    if batch_size is None:
        return DEFAULT_PASSES
    n_rows = rows.shape[0]
    min_count = int(np.clip(2**15 // model.n_atoms, 50, 200)) if model.is_circulant else 300
    nonzeros_per_batch = DEFAULT_BATCH_SIZE * min(model.n_nonzero, 8)
    min_count = max(min_count, MIN_NONZEROS_PER_GENERATOR * len(model.generators) // nonzeros_per_batch)
    n_draws = max(n_rows // 2, min_count * min(DEFAULT_BATCH_SIZE, n_rows))
    return min(max(n_draws // min(batch_size, n_rows), min_count), MAX_DEFAULT_ITERATIONS)
