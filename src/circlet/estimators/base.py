"""The estimators' base classes: row validation, patch sampling and checkpoints."""

import hashlib
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from circlet.data.batches import PatchMatrix, RowSource, get_row_dtype, send_to_cluster
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import Signals, as_numeric_array, draw_patches
from circlet.dsp.transforms import view_as_real
from circlet.serialization.archive import PathLike
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.backend import is_dask_array
from circlet.utils.validation import Array, check_count, check_finite, check_positive, check_real, check_shape

MAX_PATCH_BYTES = 1 << 27  # a larger sample of patches is extracted from the signals on demand

RandomStateLike = int | np.random.RandomState | np.random.Generator | None


class ModelEstimator(BaseEstimator):
    """An estimator whose fitted state is the frozen dataclass ``model_``."""

    random_state: RandomStateLike
    n_jobs: int | None
    model_: Any

    def _get_model_params(self) -> dict[str, Any]:
        """Return the parameters that determine the model, without those that only affect how it is computed."""
        params = {name: value for name, value in self.get_params().items() if name not in ("n_jobs", "verbose")}
        if isinstance(self.random_state, np.random.RandomState | np.random.Generator):
            params["random_state"] = None
        return params

    def _create_rng(self) -> np.random.Generator:
        if isinstance(self.random_state, np.random.Generator):
            return self.random_state
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31, size=4))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")


class PatchEstimator(ModelEstimator):
    """An estimator whose rows are flattened patches.

    Attributes
    ----------
    _accepts_complex : bool
        Whether rows and signals may be complex. They then reach the subclass as complex64 or complex128.
    _unhashed_defaults : dict
        Parameters that a checkpoint's fingerprint omits while they have this value. List each parameter that is newer
        than checkpoint format 1 here, so that existing checkpoints still match.
    """

    _accepts_complex: ClassVar[bool] = False
    _unhashed_defaults: ClassVar[dict[str, object]] = {}

    patch_shape: Any

    def fit_signals(
        self,
        signals: Signals,
        channel_axis: int | None = None,
        *,
        sample_rate: float | None = None,
        n_patches: int | None = None,
        checkpoint: PathLike | None = None,
        distribute: bool = False,
    ) -> Self:
        """Fit to patches drawn uniformly from signals.

        Parameters
        ----------
        signals : array or iterable of arrays
            An array is one signal. Sizes may differ, and NaN marks a missing sample. An iterable is read once, one
            signal at a time. Patches of images and volumes have their mean subtracted.
        channel_axis : int, optional
            The channel axis of each signal; False states that there is none.
        sample_rate : float, optional
            In Hz. It marks the signals as audio, and is recorded in the model.
        n_patches : int, optional
            The maximum number of patches. The default grows with the size of the model.
        checkpoint : path, optional
            A file in which progress is saved every ten seconds and on interruption. The same call resumes from it,
            and removes it on completion.
        distribute : bool, default=False
            Send the patches to the workers of the current Dask client, and fit there.

        Returns
        -------
        self
        """
        if self.patch_shape is None:
            raise ValueError("fit_signals requires patch_shape, such as (8, 8) for images or (64,) for a time series")
        # A resumed run must draw the same patches as the interrupted one.
        rng = np.random.default_rng(0) if checkpoint is not None and self.random_state is None else self._create_rng()
        patches, metadata = draw_patches(
            signals,
            check_shape(self.patch_shape, "patch_shape"),
            self._get_default_patch_count() if n_patches is None else check_count(n_patches, "n_patches"),
            rng,
            n_channels=self._get_row_channel_count(),
            channel_axis=channel_axis,
            sample_rate=None if sample_rate is None else check_positive(sample_rate, "sample_rate"),
            max_bytes=MAX_PATCH_BYTES,
            allow_complex=self._accepts_complex,
        )
        patches = self._preprocess_patches(patches, metadata)
        rows = PatchMatrix(send_to_cluster(patches) if distribute else patches, self.n_jobs)
        validate_data(self, rows.take(np.arange(1)), skip_check_array=True)
        fingerprint = "" if checkpoint is None else self._compute_fingerprint(rows, metadata)
        with Checkpoint(checkpoint, fingerprint) as open_checkpoint:
            return self._fit_rows(rows, metadata, open_checkpoint)

    def _fit_rows(self, rows: PatchMatrix, metadata: TrainingMetadata, checkpoint: Checkpoint) -> Self:
        """Set ``model_`` from validated `rows`, resuming from ``checkpoint.state`` if there is one."""
        raise NotImplementedError

    def _get_default_patch_count(self) -> int:
        """Return the number of patches that `fit_signals` draws by default."""
        raise NotImplementedError

    def _preprocess_patches(self, patches: RowSource, metadata: TrainingMetadata) -> RowSource:
        """Return the training rows for the `patches` that `fit_signals` drew."""
        return patches

    def _get_row_channel_count(self) -> int:
        """Return the number of channels in one row."""
        return 1

    def _compute_fingerprint(self, rows: PatchMatrix, metadata: TrainingMetadata) -> str:
        """Hash the parameters and the data of a run. The hashed text is part of the checkpoint format."""
        params = {}
        for name, value in self._get_model_params().items():
            if isinstance(value, np.ndarray):  # repr abbreviates and rounds
                params[name] = (value.shape, hashlib.sha256(value.tobytes()).hexdigest())
            elif name not in self._unhashed_defaults or value != self._unhashed_defaults[name]:
                params[name] = value
        description = repr((params, metadata, rows.shape)).replace("TrainingMetadata(", "Origin(")
        subsample = rows.take(np.arange(0, rows.shape[0], 1 + rows.shape[0] // 1000))
        return hashlib.sha256(description.encode() + subsample.tobytes()).hexdigest()

    def _validate_training_rows(self, X: Any, y: ArrayLike | None = None, *, reset: bool = True) -> PatchMatrix:
        """Wrap `X` without copying or converting it. A Dask array stays on its workers.

        `y` is otherwise ignored, but as everywhere in scikit-learn it must not be complex.
        """
        if getattr(getattr(y, "dtype", None), "kind", None) == "c":
            raise ValueError("Complex data not supported in y; pass complex samples in X")
        if not is_dask_array(X):
            return PatchMatrix(self._validate_array(X, reset), self.n_jobs)
        _check_matrix_shape(X.shape, min_ndim=2)
        rows = PatchMatrix(X, self.n_jobs)
        check_real(X.real if self._accepts_complex else X, "X")
        validate_data(self, np.empty((0, rows.shape[1])), reset=reset, skip_check_array=True)
        return rows

    def _validate_rows(self, X: Any) -> Array:
        """Return rows for the fitted model as a C-contiguous array of dtype ``get_row_dtype(X.dtype)``."""
        if self._can_skip_validation(X):  # scikit-learn's checks take longer than the computation on a few rows
            check_finite(view_as_real(X), "X", allow_nan=True)
        else:
            check_is_fitted(self)
            X = self._validate_array(X, reset=False)
        return np.ascontiguousarray(X, get_row_dtype(X.dtype))

    def _can_skip_validation(self, X: object) -> bool:
        return (
            type(X) is np.ndarray
            and X.dtype.kind in ("fc" if self._accepts_complex else "f")
            and X.size > 0
            and not hasattr(self, "feature_names_in_")
            and self.__sklearn_is_fitted__()
            and X.shape[1:] == (self.n_features_in_,)
        )

    def _validate_array(self, X: Any, reset: bool) -> Array:
        if isinstance(X, np.ma.MaskedArray):
            X = as_numeric_array(X, "X", allow_complex=self._accepts_complex)
        _check_matrix_shape(getattr(X, "shape", ()), min_ndim=0)
        if not (self._accepts_complex and np.asarray(X).dtype.kind == "c"):
            return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")
        rows = as_numeric_array(X, "X", allow_complex=True)  # scikit-learn's check_array rejects complex data
        _check_matrix_shape(rows.shape, min_ndim=2)
        check_finite(view_as_real(rows), "X", allow_nan=True)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return rows

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _check_matrix_shape(shape: tuple[int, ...], min_ndim: int) -> None:
    if not min_ndim <= len(shape) <= 2:
        raise ValueError(f"X has shape {shape}; pass one flattened patch in each row, or use fit_signals")
