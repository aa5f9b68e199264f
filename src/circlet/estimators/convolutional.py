"""The convolutional dictionary as a scikit-learn estimator."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, Self, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import Signals, iter_signals
from circlet.dictionary.convolutional.coding import (
    decode_codes,
    encode_signal,
    find_convolutional_events,
    reconstruct_signal,
)
from circlet.dictionary.convolutional.learning import LearningOptions, learn_atoms
from circlet.dictionary.convolutional.model import ConvolutionalModel
from circlet.dictionary.convolutional.preprocessing import draw_crops, estimate_baseline, estimate_penalty
from circlet.dictionary.energy import compute_energies, to_decibels
from circlet.dictionary.events import Events
from circlet.dictionary.model import normalize_atoms
from circlet.estimators.base import ModelEstimator, RandomStateLike
from circlet.estimators.dictionary import validate_atoms
from circlet.estimators.sparse import view_read_only
from circlet.utils.axes import Axes
from circlet.utils.types import Array, FloatArray, Shape
from circlet.utils.validation import (
    as_real_array,
    check_count,
    check_finite,
    check_positive,
    check_shape,
    get_float_dtype,
)

CROP_SIZE = 2**16  # samples; larger training signals are split, so that `max_samples` can select among the parts
MAX_SHORT_ROWS = 400  # a longer matrix whose rows are shorter than an atom is probably one signal with channels


class ConvolutionalDictionary(TransformerMixin, ModelEstimator):
    """Convolutional sparse coding and dictionary learning on whole signals with one to three axes.

    It minimizes ``½‖x - Σ d_k * z_k‖² + penalty · Σ‖z_k‖₁`` over the codes z_k and over atoms with ``‖d_k‖ ≤ 1``, where
    ``*`` is ``scipy.signal.convolve(z_k, d_k, mode="same")``. The channels of a signal share one code.

    Every method takes one signal, an array of signals along axis 0, or a list of signals of any sizes, and returns the
    same arrangement. NaN or a masked array marks missing samples, which do not enter the error.

    Parameters
    ----------
    n_atoms : int, default=8
    atom_shape : int or tuple of int, default=(64,)
        One length per signal axis.
    penalty : float, optional
        In the units of the signals: an isolated waveform with a smaller norm gets no code. The default is three times
        the noise level, within 10 to 50% of the norm of the largest windows. It may be changed after `fit`.
    positive : bool, default=False
        Constrain codes to be non-negative.
    remove_baseline : bool, default=False
        Subtract a moving average of three atom lengths before coding; `reconstruct` adds it back. Use it for images,
        and for signals with an offset or drift that you have not filtered.
    channel_axis : int, optional
        The axis of one signal that holds channels.
    atoms : array of shape (n_atoms, *atom_shape), optional
        Given atoms, with a last axis of channels if `channel_axis` is set. They are scaled to unit norm, and take
        precedence over `n_atoms` and `atom_shape`.
    learn : bool, optional
        True starts learning from the given `atoms`. By default they stay fixed.
    n_init : int, default=1
        The number of runs from different initializations. The one with the lowest objective is kept.
    max_iter : int, default=120
        Iterations per run.
    tol : float, default=1e-6
        Learning and coding stop once an iteration changes the objective by at most this fraction.
    max_samples : int, default=2**21
        Learning uses random crops with at most this many samples per channel in total.
    n_jobs : int, optional
        Threads; by default one per core. Results do not depend on it.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    atoms_ : ndarray of shape (n_atoms, *atom_shape), with a last axis of channels if there are several
    penalty_ : float or None
        None, after `from_atoms` without a penalty, means that it is estimated from each signal.
    n_iter_ : int
    objective_history_ : ndarray of shape (n_iter_,)
        The objective on the training samples at each iteration. ``atoms_`` are those of its minimum.

    References
    ----------
    Grosse, Raina, Kwong and Ng, "Shift-invariant sparse coding for audio classification", UAI, 2007.

    Examples
    --------
    >>> import numpy as np
    >>> signal = np.zeros(40)
    >>> signal[10:13] += [1, 2, -1]
    >>> signal[12:15] += [3, 6, -3]
    >>> events = ConvolutionalDictionary.from_atoms([[1, 2, -1]], penalty=0.1).events(signal)
    >>> events.position.tolist(), (events.amplitude / np.sqrt(6)).round(2).tolist()
    ([11, 13], [1.0, 3.0])
    """

    _model: ConvolutionalModel

    def __init__(
        self,
        n_atoms: int = 8,
        atom_shape: int | Shape = (64,),
        penalty: float | None = None,
        *,
        positive: bool = False,
        remove_baseline: bool = False,
        channel_axis: int | None = None,
        atoms: ArrayLike | None = None,
        learn: bool | None = None,
        n_init: int = 1,
        max_iter: int = 120,
        tol: float = 1e-6,
        max_samples: int = 2**21,
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_atoms = n_atoms
        self.atom_shape = atom_shape
        self.penalty = penalty
        self.positive = positive
        self.remove_baseline = remove_baseline
        self.channel_axis = channel_axis
        self.atoms = atoms
        self.learn = learn
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.max_samples = max_samples
        self.n_jobs = n_jobs
        self.random_state = random_state

    @classmethod
    def from_atoms(cls, atoms: ArrayLike, penalty: float | None = None, **options: Any) -> Self:
        """Return a fitted dictionary. Its atoms survive `clone` and `fit`.

        Parameters
        ----------
        atoms : array of shape (n_atoms, *atom_shape)
            With a last axis of channels if `channel_axis` is set. They are scaled to unit norm.
        penalty : float, optional
            By default it is estimated from each signal.
        **options
            Other parameters of the estimator.
        """
        estimator = cls(atoms=np.array(atoms), penalty=penalty, **options)
        stack = estimator._validate_atoms(estimator.channel_axis)
        estimator.set_params(n_atoms=len(stack), atom_shape=stack.shape[1:-1])
        metadata = TrainingMetadata(n_channels=stack.shape[-1], mean_removed=bool(estimator.remove_baseline))
        estimator._model = ConvolutionalModel(stack, origin=metadata)
        return estimator

    @classmethod
    def from_model(cls, model: ConvolutionalModel) -> Self:
        """Return a fitted estimator whose ``model_`` is `model`."""
        options = {"positive": model.positive, "remove_baseline": model.origin.mean_removed}
        estimator = cls(model.n_atoms, model.atom_shape, model.penalty, **options)
        estimator._model = model
        return estimator

    def fit(self, X: Signals, y: ArrayLike | None = None) -> Self:
        """Learn the atoms.

        Parameters
        ----------
        X : one signal, an array of signals, or an iterable of signals
            After a fit to a matrix with one signal per row, matrices must have as many columns, as elsewhere in
            scikit-learn. Single signals and lists may have any size.
        y : ignored

        Returns
        -------
        self
        """
        n_axes = len(self._get_atom_shape(self.channel_axis)) + _has_channels(self.channel_axis)
        return self._fit_signals(self._split_signals(X, n_axes, reset=True)[0], self.channel_axis, None)

    def fit_signals(
        self, signals: Signals, channel_axis: int | None = None, *, sample_rate: float | None = None
    ) -> Self:
        """Learn the atoms, with the arguments of `PhaseInvariantDictionary.fit_signals`.

        Parameters
        ----------
        signals : array or iterable of arrays
            An array is one signal. An iterable is read once, one signal at a time.
        channel_axis : int, optional
            Overrides the parameter for these signals.
        sample_rate : float, optional
            In Hz. It marks the signals as audio, and is recorded in the model.

        Returns
        -------
        self
        """
        self.__dict__.pop("n_features_in_", None)
        sample_rate = None if sample_rate is None else check_positive(sample_rate, "sample_rate")
        return self._fit_signals(
            iter_signals(signals), self.channel_axis if channel_axis is None else channel_axis, sample_rate
        )

    def transform(self, X: Signals) -> FloatArray | list[FloatArray]:
        """Return the codes, shape (n_atoms, *signal_shape) per signal. A nonzero lies at the center of its atom."""
        model = self.model_
        return self._map_signals(X, lambda signal, _: encode_signal(signal, model, self.tol, self.n_jobs))

    def inverse_transform(self, codes: Signals) -> FloatArray | list[FloatArray]:
        """Return ``Σ d_k * z_k`` for `codes` of shape (n_atoms, *signal_shape) per signal, without any baseline."""
        model = self.model_
        channel_axis = self._get_fitted_channel_axis()

        def decode_item(item: ArrayLike) -> FloatArray:
            array = as_real_array(item, "codes")
            check_finite(array, "codes")
            if array.ndim != model.atoms.ndim - 1 or len(array) != model.n_atoms:
                raise ValueError(
                    f"codes must have n_atoms={model.n_atoms} maps with {len(model.atom_shape)} axes per signal, "
                    f"got shape {array.shape}"
                )
            signal = decode_codes(array.astype(get_float_dtype(array.dtype), copy=False), model)
            return np.moveaxis(signal, -1, channel_axis) if _has_channels(channel_axis) else signal[..., 0]

        items, join = self._split_signals(codes, model.atoms.ndim - 1, reset=None)
        return join([decode_item(item) for item in items])

    def reconstruct(self, X: Signals) -> FloatArray | list[FloatArray]:
        """Return the approximation of each signal, with its baseline and at its missing samples too."""
        model = self.model_
        return self._map_signals(
            X, lambda signal, axes: axes.restore(reconstruct_signal(signal, model, self.tol, self.n_jobs))
        )

    def compute_residual(self, X: Signals) -> FloatArray | list[FloatArray]:
        """Return each signal minus its approximation, with NaN at missing samples."""
        model = self.model_
        return self._map_signals(
            X, lambda signal, axes: axes.restore(signal - reconstruct_signal(signal, model, self.tol, self.n_jobs))
        )

    def score(self, X: Signals, y: ArrayLike | None = None) -> float:
        """Return the approximation SNR in dB: the total energy over the total error, on the observed samples of `X`."""
        model = self.model_

        def sum_energy_and_error(signal: FloatArray, _: Axes) -> FloatArray:
            residual = signal - reconstruct_signal(signal, model, self.tol, self.n_jobs)
            return compute_energies(np.stack([signal.ravel(), residual.ravel()]))

        return to_decibels(*np.reshape(self._map_signals(X, sum_energy_and_error), (-1, 2)).sum(0))

    def events(self, signal: ArrayLike, channel_axis: int | None = None, *, threshold: float = 0.0) -> Events:
        """Find the occurrences of the atoms in one signal, including those that overlap.

        Parameters
        ----------
        signal : array
        channel_axis : int, optional
            Overrides the parameter for this signal.
        threshold : float, default=0
            Omit events whose absolute amplitude is below this. Those below ``penalty_`` are not detected.

        Returns
        -------
        Events
            A named tuple of arrays in order of position. ``position`` is the sample on which the atom's largest sample
            lies, shape (n_events,) or (n_events, n_axes). ``generator`` is the atom's index, and ``amplitude`` its
            least-squares factor in the signal's units.
        """
        model = self.model_
        channel_axis = self._get_fitted_channel_axis() if channel_axis is None else channel_axis
        samples = _arrange_signal(signal, model.atom_shape, channel_axis, model.n_channels)[0]
        return find_convolutional_events(samples, model, threshold, self.tol, self.n_jobs)

    @property
    def model_(self) -> ConvolutionalModel:
        """The dictionary as a dataclass. `penalty` and `positive` follow the estimator's."""
        check_is_fitted(self)
        penalty = self._model.penalty if self.penalty is None else check_positive(self.penalty, "penalty")
        return replace(self._model, penalty=penalty, positive=bool(self.positive))

    @property
    def atoms_(self) -> FloatArray:
        return view_read_only(self.model_.atoms)

    @property
    def penalty_(self) -> float | None:
        return self.model_.penalty

    def _fit_signals(self, signals: Iterable[ArrayLike], channel_axis: int | None, sample_rate: float | None) -> Self:
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise ValueError(f"tol must be a number >= 0, got {self.tol!r}")
        if self.atoms is None and self.learn is not None and not self.learn:
            raise ValueError("learn=False requires atoms, got atoms=None")
        atom_shape = self._get_atom_shape(channel_axis)
        atoms = None if self.atoms is None else self._validate_atoms(channel_axis)
        n_atoms = check_count(self.n_atoms, "n_atoms") if atoms is None else len(atoms)
        n_init = check_count(self.n_init, "n_init")
        max_iter = check_count(self.max_iter, "max_iter")
        max_samples = check_count(self.max_samples, "max_samples")
        rng = self._create_rng()

        def iter_training_signals() -> Iterator[FloatArray]:
            n_channels = None if atoms is None else atoms.shape[-1]
            for signal in signals:
                samples = _arrange_signal(signal, atom_shape, channel_axis, n_channels)[0]
                n_channels = samples.shape[-1]
                yield samples - estimate_baseline(samples, atom_shape) if self.remove_baseline else samples

        crops = draw_crops(iter_training_signals(), atom_shape, min(CROP_SIZE, max_samples), max_samples, rng)
        if not crops:
            raise ValueError("signals is empty; pass at least one signal")
        penalty = (
            estimate_penalty(crops, atom_shape) if self.penalty is None else check_positive(self.penalty, "penalty")
        )
        self.objective_history_ = np.empty(0)
        if atoms is None or self.learn:
            options = LearningOptions(penalty, bool(self.positive), n_init, max_iter, float(self.tol), self.n_jobs)
            atoms, self.objective_history_ = learn_atoms(crops, n_atoms, atom_shape, atoms, options, rng)
            atoms = atoms.astype(crops[0].dtype, order="C")
        self.n_iter_ = len(self.objective_history_)
        metadata = TrainingMetadata(
            n_channels=atoms.shape[-1], sample_rate=sample_rate, mean_removed=bool(self.remove_baseline)
        )
        self._model = ConvolutionalModel(atoms, penalty=penalty, positive=bool(self.positive), origin=metadata)
        return self

    def _get_atom_shape(self, channel_axis: int | None) -> Shape:
        if self.atoms is None:
            return check_shape(self.atom_shape, "atom_shape")
        return self._validate_atoms(channel_axis).shape[1:-1]

    def _validate_atoms(self, channel_axis: int | None) -> FloatArray:
        """Return the `atoms` parameter at unit norm, with shape (n_atoms, *atom_shape, n_channels)."""
        array = as_real_array(np.asanyarray(self.atoms), "atoms")
        n_channels = array.shape[-1] if _has_channels(channel_axis) else 1
        if _has_channels(channel_axis) and n_channels == 1:
            array = array[..., 0]
        stack = validate_atoms(array, "atoms", n_channels, allow_complex=False)
        return normalize_atoms(stack).astype(get_float_dtype(stack.dtype))

    def _get_fitted_channel_axis(self) -> int | None:
        return -1 if self.channel_axis is None and self._model.n_channels > 1 else self.channel_axis

    def _split_signals(
        self, X: Any, n_axes: int, reset: bool | None
    ) -> tuple[Iterable[ArrayLike], Callable[[list[Array]], Array | list[Array]]]:
        """Return the items of `X`, which have `n_axes` axes, and a function that arranges their results like `X`.

        `reset` is that of scikit-learn's `validate_data` for a matrix of signals; None skips it.
        """
        if reset:
            self.__dict__.pop("n_features_in_", None)
        is_array_like = hasattr(X, "shape") or hasattr(X, "__array__")
        if not is_array_like and not (isinstance(X, list | tuple) and X and not getattr(X[0], "ndim", 0)):
            return X, list
        array = as_real_array(X, "X") if isinstance(X, np.ma.MaskedArray) else X
        array = check_array(array, ensure_2d=False, allow_nd=True, ensure_all_finite="allow-nan", input_name="X")
        if array.ndim != n_axes + 1:
            return [array], lambda results: results[0]
        if reset is not None:
            atom_shape = self._get_atom_shape(self.channel_axis) if reset else self._model.atom_shape
            is_short = n_axes == len(atom_shape) and array.shape[-1] < atom_shape[-1]
            if is_short and (n_axes > 1 or len(array) > MAX_SHORT_ROWS):
                raise ValueError(
                    f"X has shape {array.shape}, which would be {len(array)} signals that are shorter than "
                    f"atom_shape={atom_shape}; set channel_axis=-1 if the last axis is channels"
                )
            if array.ndim == 2:
                validate_data(self, X, reset=reset, skip_check_array=True)
        return array, np.stack

    def _map_signals(self, X: Signals, function: Callable[[FloatArray, Axes], Array]) -> Array | list[Array]:
        """Apply `function` to each canonical signal of `X` and its axes."""
        model = self._model
        channel_axis = self._get_fitted_channel_axis()
        signals, join = self._split_signals(X, len(model.atom_shape) + _has_channels(channel_axis), reset=False)
        return join(
            [function(*_arrange_signal(signal, model.atom_shape, channel_axis, model.n_channels)) for signal in signals]
        )

    def _get_model_params(self) -> dict[str, Any]:
        atoms = None if self.atoms is None else np.asarray(self.atoms)
        return super()._get_model_params() | {"atoms": atoms}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _has_channels(channel_axis: int | None) -> TypeGuard[int]:
    return channel_axis is not None and channel_axis is not False


def _arrange_signal(
    signal: ArrayLike, atom_shape: Shape, channel_axis: int | None, n_channels: int | None
) -> tuple[FloatArray, Axes]:
    """Validate one signal, and return it as canonical floats, with its axes."""
    array = as_real_array(signal)
    check_finite(array, allow_nan=True)
    if array.ndim != len(atom_shape) + _has_channels(channel_axis):
        raise ValueError(
            f"a signal has shape {array.shape}, but atom_shape={atom_shape} with channel_axis={channel_axis} requires "
            f"{len(atom_shape) + _has_channels(channel_axis)} axes; change atom_shape or channel_axis"
        )
    axes = Axes.from_shape(array.shape, False if channel_axis is None else channel_axis)
    samples = axes.arrange(array.astype(get_float_dtype(array.dtype), copy=False))
    if n_channels not in (None, samples.shape[-1]):
        raise ValueError(
            f"a signal has {samples.shape[-1]} channels but the atoms have {n_channels}; check channel_axis"
        )
    return samples, axes
