import numpy as np
import pytest
from sklearn.base import clone

from circlet import KSVD
from circlet.dictionary.ksvd import iter_ksvd_updates
from circlet.dictionary.learning import LearningState
from circlet.dictionary.model import DenseDictionary, normalize_atoms


@pytest.mark.parametrize("update", ["exact", "approximate"])
def test_ksvd_pass_matches_reference_algorithm(rng, update):
    model = DenseDictionary(normalize_atoms(rng.normal(size=(12, 10, 1))), n_nonzero=3)
    X = rng.normal(size=(300, 10)) + 0.3
    estimator = KSVD.from_model(model)
    codes = estimator.transform(X).toarray()
    atoms = estimator.components_
    for k in range(12):
        uses_atom = codes[:, k] != 0
        target = (X - codes @ atoms)[uses_atom] + np.outer(codes[uses_atom, k], atoms[k])
        atom = np.linalg.svd(target)[2][0] if update == "exact" else codes[uses_atom, k] @ target
        atoms[k] = atom / np.linalg.norm(atom) * np.sign(atom @ atoms[k])
        codes[uses_atom, k] = target @ atoms[k]
    learned = next(iter_ksvd_updates(LearningState(model, 0), X, update, 1, 0.0, 1)).model
    np.testing.assert_allclose(learned.generators[..., 0], atoms[:-1], atol=1e-7)


@pytest.mark.parametrize("update", ["exact", "approximate"])
def test_ksvd_recovers_planted_atoms(rng, update):
    atoms = normalize_atoms(rng.normal(size=(30, 20)))
    X = np.einsum("ns,nsm->nm", rng.normal(size=(2000, 3)), atoms[rng.integers(30, size=(2000, 3))]).astype(np.float32)
    learned = KSVD(30, n_nonzero=3, update=update, max_iter=40, random_state=0).fit(X)
    assert (np.abs(atoms @ learned.components_.T).max(1) > 0.99).mean() >= 0.9


def test_circularized_contains_all_shifts_of_all_atoms(rng):
    dense = KSVD(3, (2, 5), 2, selection="classic", max_iter=2, random_state=0).fit(rng.normal(size=(50, 10)))
    circular = dense.circularized()
    shifts = [np.roll(a.reshape(2, 5), s, (0, 1)).ravel() for a in dense.components_[:-1] for s in np.ndindex(2, 5)]
    np.testing.assert_allclose(circular.components_[:-1], shifts)
    assert (circular.n_nonzero, circular.selection) == (2, "classic")
    np.testing.assert_allclose(clone(circular).fit(rng.normal(size=(50, 10))).generators_, circular.generators_)


@pytest.mark.parametrize("positive", [False, True])
def test_ksvd_with_penalty_lowers_lasso_objective(rng, positive):
    atoms = normalize_atoms(rng.normal(size=(8, 16)))
    X = rng.uniform(1, 2, (400, 1)) * atoms[rng.integers(8, size=400)] + 0.05 * rng.normal(size=(400, 16))
    learned = KSVD(12, penalty=0.3, positive=positive, max_iter=10, random_state=0).fit(X)
    codes = learned.transform(X).toarray()
    objective = ((X - codes @ learned.components_) ** 2).sum() / 2 + 0.3 * np.abs(codes).sum()
    assert objective / 400 <= learned.objective_history_[-1] < learned.objective_history_[0]
    assert (np.abs(atoms @ learned.components_.T).max(1) > 0.99).all()
