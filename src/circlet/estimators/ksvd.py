"""K-SVD as a scikit-learn estimator."""

from dataclasses import fields, replace
from typing import Self

import numpy as np

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.dictionary.ksvd import UPDATES, initialize_atoms, iter_ksvd_updates
from circlet.dictionary.learning import LearningState
from circlet.dictionary.model import DenseDictionary, Dictionary, SparseModel, draw_random_generators
from circlet.estimators.base import RandomStateLike
from circlet.estimators.dictionary import PhaseInvariantDictionary
from circlet.estimators.sparse import SparseEstimator
from circlet.serialization.checkpoint import Checkpoint
from circlet.utils.types import Shape
from circlet.utils.validation import check_choice, check_count


class KSVD(SparseEstimator):
    """An unstructured sparse dictionary for real patches, learned by K-SVD. Learning holds all rows in memory.

    Parameters
    ----------
    n_atoms : int, default=256
        The number of learned atoms, without the constant atom.
    update : {"exact", "approximate"}, default="exact"
        Refit each atom as the leading singular vector, or by one step of power iteration toward it.
    max_iter : int, default=20
        The number of passes over the rows.
    tol : float, default=1e-4
        Stop early once no atom moves by more than this.
    patch_shape, n_nonzero, constant_atom, selection, n_channels, max_error, penalty, positive
        As for `PhaseInvariantDictionary`.
    n_jobs, verbose, random_state
        As for `PhaseInvariantDictionary`.

    Attributes
    ----------
    components_ : ndarray of shape (n_atoms + constant_atom, n_features)
    n_iter_ : int
    objective_history_ : ndarray of shape (n_iter_,)
        The mean objective of the rows before each update.

    References
    ----------
    Aharon, Elad and Bruckstein, "K-SVD: an algorithm for designing overcomplete dictionaries for sparse
    representation", IEEE Transactions on Signal Processing, 2006.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 16))
    >>> dense = KSVD(n_atoms=5, patch_shape=(4, 4), n_nonzero=2, random_state=0).fit(X)
    >>> dense.components_.shape, dense.circularized().components_.shape
    ((6, 16), (81, 16))
    """

    def __init__(
        self,
        n_atoms: int = 256,
        patch_shape: int | Shape | None = None,
        n_nonzero: int | None = None,
        *,
        constant_atom: bool = True,
        selection: str = "recursive",
        update: str = "exact",
        n_channels: int = 1,
        max_error: float | None = None,
        penalty: float | None = None,
        positive: bool = False,
        max_iter: int = 20,
        tol: float = 1e-4,
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_atoms = n_atoms
        self.patch_shape = patch_shape
        self.n_nonzero = n_nonzero
        self.constant_atom = constant_atom
        self.selection = selection
        self.update = update
        self.n_channels = n_channels
        self.max_error = max_error
        self.penalty = penalty
        self.positive = positive
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    @classmethod
    def from_model(cls, model: DenseDictionary) -> Self:
        """Return a fitted estimator whose ``model_`` is `model`."""
        return cls._wrap_model(model, n_atoms=len(model.generators))

    def circularized(self) -> PhaseInvariantDictionary:
        """Return the dictionary of all circular shifts of the learned atoms, with the same coding settings.

        Its generators stay fixed in `fit`.
        """
        model = Dictionary(**{field.name: getattr(self.model_, field.name) for field in fields(SparseModel)})
        dictionary = PhaseInvariantDictionary.from_model(model)
        dictionary.set_params(generators=dictionary.generators_, n_jobs=self.n_jobs)
        return dictionary

    def _fit_rows(self, rows: PatchMatrix, metadata: TrainingMetadata, checkpoint: Checkpoint) -> Self:
        check_choice(self.update, "update", UPDATES)
        n_atoms = check_count(self.n_atoms, "n_atoms")
        max_iter = check_count(self.max_iter, "max_iter")
        n_rows, n_features = rows.shape
        patch_shape = self._resolve_patch_shape(n_features)
        rng = self._create_rng()
        noise = draw_random_generators(n_atoms, patch_shape, self._get_row_channel_count(), rng)
        model = DenseDictionary(noise, **self._resolve_settings(n_features, n_atoms, metadata))
        patches = rows.take(np.arange(n_rows))
        state = checkpoint.state or LearningState(replace(model, generators=initialize_atoms(noise, patches, rng)), 0)
        states = iter_ksvd_updates(state, patches, self.update, max_iter, self.tol, self.n_jobs)
        return self._set_fitted_state(self._run_learner(state, states, max_iter, checkpoint), rows.dtype)

    def _get_default_patch_count(self) -> int:
        return max(10_000, 200 * check_count(self.n_atoms, "n_atoms"))
