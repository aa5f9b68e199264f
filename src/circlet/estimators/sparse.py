"""The base class of the patch dictionary estimators: coding settings, coding and scoring."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse, sparray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from circlet.data.batches import get_row_dtype
from circlet.data.metadata import TrainingMetadata
from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.coder import get_coder
from circlet.dictionary.codes import Codes
from circlet.dictionary.energy import compute_energies, to_decibels
from circlet.dictionary.learning import LearningState
from circlet.dictionary.model import SparseModel
from circlet.estimators.base import PatchEstimator
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.progress import track_progress
from circlet.utils.types import Array, DType, Shape
from circlet.utils.validation import check_count, check_shape

DEFAULT_NONZERO = 8
CODING_PARAMETERS = ("n_nonzero", "max_error", "selection", "penalty", "positive")


class SparseEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PatchEstimator):
    """An estimator whose ``model_`` is a `SparseModel`."""

    _unhashed_defaults: ClassVar[dict[str, object]] = {"penalty": None, "positive": False}

    n_nonzero: int | None
    max_error: float | None
    selection: str
    penalty: float | None
    positive: bool
    constant_atom: bool
    n_channels: int
    tol: float
    verbose: int
    _model: SparseModel
    _applied_parameters: tuple[object, ...]

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Learn the dictionary from rows.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)
            One patch per row, flattened in C order. NaN marks a missing sample. It may be a Dask array.
        y : ignored

        Returns
        -------
        self
        """
        metadata = TrainingMetadata(n_channels=self._get_row_channel_count())
        return self._fit_rows(self._validate_training_rows(X, y), metadata, Checkpoint())

    def transform(self, X: ArrayLike) -> csr_array:
        """Encode each row, on its observed samples if it has NaN: by the lasso if `penalty` is set, else by OMP.

        Parameters
        ----------
        X : array of shape (n_patches, n_features)

        Returns
        -------
        scipy.sparse.csr_array of shape (n_patches, n_atoms)
            Amplitudes of the rows of ``components_``, in the units of `X`.
        """
        return self._encode(X).to_csr(self._model.n_atoms)

    def inverse_transform(self, codes: ArrayLike | sparray) -> Array:
        """Reconstruct patches as ``codes @ components_``.

        Parameters
        ----------
        codes : sparse or dense array of shape (n_patches, n_atoms)

        Returns
        -------
        ndarray of shape (n_patches, n_features)
        """
        model = self.model_
        array = csr_array(codes) if issparse(codes) else np.asarray(codes)
        check_array(array.real, accept_sparse="csr", input_name="codes")  # scikit-learn rejects complex data
        matrix = csr_array(array, dtype=get_row_dtype(array.dtype))
        if matrix.shape[1] != model.n_atoms:
            raise ValueError(f"codes has {matrix.shape[1]} columns but the dictionary has {model.n_atoms} atoms")
        matrix.check_format()  # the kernel does not check the indices
        return get_coder(model, matrix.dtype).decode(Codes.from_csr(matrix))

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """Return the approximation SNR in dB: the total energy over the total error, on the observed samples of `X`."""
        check_is_fitted(self)
        rows = self._validate_training_rows(X, reset=False)
        return to_decibels(*rows.sum_statistics(_sum_energy_and_error, self.model_))

    @property
    def model_(self) -> SparseModel:
        """The dictionary as a dataclass. Its coding settings follow the estimator's, so they may change after `fit`."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._applied_parameters != self._get_coding_parameters():
            self.model_ = replace(self._model, **self._resolve_coding(self._model.n_features, self._model.n_atoms))
        return self._model

    @model_.setter
    def model_(self, model: SparseModel) -> None:
        self._model = model
        self._applied_parameters = self._get_coding_parameters()
        self.n_features_in_ = model.n_features

    @property
    def components_(self) -> Array:
        """The atoms as rows of unit norm, shape (n_atoms, n_features), the constant atom last. Built on access."""
        return AtomTable(self.model_, self._model.generators.dtype).get_atoms()

    @property
    def _n_features_out(self) -> int:
        return self._model.n_atoms

    @classmethod
    def _wrap_model(cls, model: SparseModel, **parameters: object) -> Self:
        """Return a fitted estimator with the settings of `model`."""
        shared = ("patch_shape", "n_channels", "constant_atom", *CODING_PARAMETERS)
        estimator = cls(**{name: getattr(model, name) for name in shared}, **parameters)
        estimator.model_ = model
        return estimator

    def _encode(self, X: ArrayLike) -> Codes:
        # The coder itself rejects infinity in real rows, in a pass that it needs anyway.
        is_ready = isinstance(X, np.ndarray) and X.dtype.char in "fd" and self._can_skip_validation(X)
        patches = np.asarray(X) if is_ready and not self._model.is_complex else self._validate_rows(X)
        return get_coder(self.model_, patches.dtype).encode(patches, self.n_jobs)

    def _get_coding_parameters(self) -> tuple[object, ...]:
        return self.n_nonzero, self.max_error, self.selection, self.penalty, self.positive

    def _resolve_coding(self, n_features: int, n_atoms: int) -> dict[str, Any]:
        """Return the model's coding settings for a dictionary of this size."""
        n_nonzero = min(n_features, n_atoms)
        if self.n_nonzero is not None:
            n_nonzero = check_count(self.n_nonzero, "n_nonzero")
        elif self.max_error is None and self.penalty is None:
            n_nonzero = min(DEFAULT_NONZERO, max(1, n_features // 2), n_atoms)
        return {
            "n_nonzero": n_nonzero,
            "max_error": float(self.max_error) if isinstance(self.max_error, Real) else self.max_error,
            "selection": self.selection,
            "penalty": float(self.penalty) if isinstance(self.penalty, Real) else self.penalty,
            "positive": bool(self.positive),
        }

    def _resolve_settings(self, n_features: int, n_shifted: int, metadata: TrainingMetadata) -> dict[str, Any]:
        """Return the keywords of a new model that has `n_shifted` atoms besides the constant one."""
        if not isinstance(self.tol, Real) or not self.tol >= 0:
            raise ValueError(f"tol must be a number >= 0, got {self.tol!r}")
        has_constant = bool(self.constant_atom)
        coding = self._resolve_coding(n_features, n_shifted + has_constant)
        return coding | {"constant_atom": has_constant, "origin": metadata}

    def _resolve_patch_shape(self, n_features: int, default: Shape | None = None) -> Shape:
        n_channels = self._get_row_channel_count()
        if self.patch_shape is None:
            shape = default or (max(1, n_features // n_channels),)
        else:
            shape = check_shape(self.patch_shape, "patch_shape")
        if math.prod(shape) * n_channels != n_features:
            raise ValueError(
                f"X has n_features={n_features}, but patch_shape={shape} with n_channels={n_channels} "
                f"requires {math.prod(shape) * n_channels}; pass one flattened patch in each row"
            )
        return shape

    def _run_learner(
        self, state: LearningState, states: Iterator[LearningState], max_iter: int, checkpoint: Checkpoint
    ) -> LearningState:
        """Consume `states`, which continue from `state`, and return the last one."""
        first_iteration = state.iteration
        for state in track_progress(states, max_iter - first_iteration, "learning"):
            checkpoint.save(state)
            if self.verbose:
                print(f"iteration {state.iteration}: {state.snr:.2f} dB")
        return state

    def _set_fitted_state(self, state: LearningState, dtype: DType) -> Self:
        """Set the fitted attributes from `state`, with generators in the precision of `dtype`."""
        generator_dtype = np.result_type(dtype, np.complex64) if state.model.is_complex else np.finfo(dtype).dtype
        self.model_ = replace(state.model, generators=state.model.generators.astype(generator_dtype))
        self.n_iter_ = state.iteration
        self.objective_history_ = np.empty(0) if state.objectives is None else state.objectives
        return self

    def _get_row_channel_count(self) -> int:
        return check_count(self.n_channels, "n_channels")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def view_read_only(generators: Array) -> Array:
    """Return a read-only view of `generators`, without the channel axis if it has length 1."""
    view = generators[..., 0] if generators.shape[-1] == 1 else generators[...]
    view.flags.writeable = False  # the model is frozen, and coders cache tables of these values
    return view


def _sum_energy_and_error(patches: Array, model: SparseModel) -> tuple[float, float]:
    return compute_energies(patches).sum(), get_coder(model, patches.dtype).compute_errors(patches).sum()
