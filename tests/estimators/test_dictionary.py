import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import circlet
from circlet import KSVD, PhaseInvariantDictionary
from circlet.utils.progress import use_progress_reporter


def plant_generators(rng, shape, patch_shape=None, n_nonzero=2, n_rows=2000, **options):
    truth = PhaseInvariantDictionary.from_generators(rng.normal(size=shape), patch_shape, **options)
    atoms = truth.components_[:-1]
    selected = atoms[rng.integers(len(atoms), size=(n_rows, n_nonzero))]
    return truth, np.einsum("ns,nsm->nm", rng.normal(size=(n_rows, n_nonzero)), selected)


def compute_min_correlation(truth, learned):
    """Return the lowest, over the true generators, of the highest correlation with a learned atom."""
    return np.abs(truth.generators_.reshape(truth.n_generators, -1).conj() @ learned.components_.T).max(1).min()


@parametrize_with_checks(
    [
        PhaseInvariantDictionary(2, max_iter=3),
        PhaseInvariantDictionary(2, penalty=0.1, positive=True, pooling="max", n_init=2, max_iter=2),
        KSVD(3, max_iter=2),
    ]
)
def test_dictionary_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("update", ["joint", "sequential"])
@pytest.mark.parametrize("selection", ["recursive", "classic"])
@pytest.mark.parametrize("shape", [(3, 31), (3, 5, 6), (2, 3, 3, 4)])
def test_fit_recovers_planted_generators(rng, shape, selection, update):
    truth, X = plant_generators(rng, shape)
    options = {"selection": selection, "update": update, "max_iter": 60, "random_state": 1}
    assert compute_min_correlation(truth, PhaseInvariantDictionary(shape[0], shape[1:], 2, **options).fit(X)) > 0.999


@pytest.mark.parametrize("seed", range(8))
def test_fit_replaces_duplicate_and_unused_generators(seed):
    truth, X = plant_generators(np.random.default_rng(seed), (3, 16), n_nonzero=1, n_rows=500)
    assert compute_min_correlation(truth, PhaseInvariantDictionary(3, 16, 1, random_state=seed + 9).fit(X)) > 0.999


def test_fit_recovers_multichannel_generators(rng):
    truth, X = plant_generators(rng, (2, 16, 3), n_channels=3)
    learned = PhaseInvariantDictionary(2, n_nonzero=2, n_channels=3, max_iter=60, random_state=0).fit(X)
    assert learned.generators_.shape == (2, 16, 3)
    assert compute_min_correlation(truth, learned) > 0.999


def test_fit_recovers_generators_with_missing_samples(rng):
    truth, X = plant_generators(rng, (2, 32))
    masked = np.where(rng.random(X.shape) < 0.3, np.nan, X)
    learned = PhaseInvariantDictionary(2, n_nonzero=2, max_iter=60, random_state=0).fit(masked)
    assert compute_min_correlation(truth, learned) > 0.999
    assert np.median(np.abs(learned.inverse_transform(learned.transform(masked)) - X)) < 0.01


def test_batch_fit_and_partial_fit_recover_generators(rng):
    truth, X = plant_generators(rng, (2, 24), n_rows=6000)
    batch = PhaseInvariantDictionary(2, n_nonzero=2, batch_size=None, random_state=0).fit(X[:1500])
    stream = PhaseInvariantDictionary(2, n_nonzero=2, random_state=0)
    for rows in np.split(X, 60):
        stream.partial_fit(rows)
    assert min(compute_min_correlation(truth, batch), compute_min_correlation(truth, stream)) > 0.999


def test_partial_fit_on_few_rows_preserves_fit(rng):
    truth, X = plant_generators(rng, (2, 24))
    learned = PhaseInvariantDictionary(2, n_nonzero=2, max_iter=40, random_state=0).fit(X)
    assert compute_min_correlation(truth, learned.partial_fit(rng.normal(size=(2, 24)) / 5)) > 0.99


def test_long_period_improves_snr_on_tones(rng):
    X = np.sin(rng.choice([0.31, 0.93], (2000, 1)) * np.arange(16) + rng.uniform(0, 7, (2000, 1)))
    options = {"n_nonzero": 2, "max_iter": 60, "random_state": 0}
    windowed = PhaseInvariantDictionary(1, period=64, **options)
    circulant = PhaseInvariantDictionary(4, **options)
    assert windowed.fit(X).score(X) > circulant.fit(X).score(X) + 3
    assert windowed.generators_.shape == (1, 64)


def test_fit_codes_periodic_signal_with_one_nonzero():
    signal = np.tile([3.0, -1, 4, 1.5], 20)
    learned = PhaseInvariantDictionary(1, 4, 1, random_state=0).fit_signals(signal)
    patches = np.lib.stride_tricks.sliding_window_view(signal, 4)
    assert learned.transform(patches).nnz == len(patches)
    assert learned.score(patches) > 100


MODES = [{}, {"batch_size": None, "max_iter": 3}, {"period": 40}, {"period": 40, "batch_size": None, "max_iter": 2}]


@pytest.mark.parametrize("options", MODES)
def test_fit_is_independent_of_thread_count(rng, options):
    X = rng.normal(size=(9000, 32)).astype(np.float32)
    single_threaded = PhaseInvariantDictionary(
        n_jobs=1, random_state=0, **{"max_iter": 5, "batch_size": 2000} | options
    )
    np.testing.assert_array_equal(
        single_threaded.fit(X).generators_, clone(single_threaded).set_params(n_jobs=3).fit(X).generators_
    )


@pytest.mark.parametrize("options", MODES)
def test_fit_is_scale_invariant(rng, options):
    X = rng.normal(size=(1000, 32)).cumsum(1)
    volts = PhaseInvariantDictionary(3, random_state=0, **{"max_iter": 100} | options)
    np.testing.assert_allclose(volts.fit(X * 1e-6).generators_, clone(volts).fit(X).generators_, atol=1e-8)


@pytest.mark.parametrize("options", MODES)
def test_fit_on_dask_array_matches_local_fit(rng, options):
    dask_array = pytest.importorskip("dask.array")
    X = rng.normal(size=(1500, 32))
    local = PhaseInvariantDictionary(2, random_state=0, **{"max_iter": 5} | options).fit(X)
    remote = clone(local).fit(dask_array.from_array(X, chunks=(400, 32)))
    np.testing.assert_allclose(remote.generators_, local.generators_, atol=1e-8)


@pytest.mark.parametrize(
    "estimator",
    [PhaseInvariantDictionary(2, 16, max_iter=8), PhaseInvariantDictionary(2, 16, batch_size=None, max_iter=6),
     KSVD(20, 16, max_iter=6)],
)  # fmt: skip
def test_fit_resumes_from_checkpoint(rng, tmp_path, estimator):
    def interrupt(items, total, label):
        for count, item in enumerate(items):
            if label == "learning" and count == 3:
                raise KeyboardInterrupt
            yield item

    signal = rng.normal(size=2000)
    path = tmp_path / "run.npz"
    estimator = clone(estimator).set_params(random_state=0)
    with use_progress_reporter(interrupt), pytest.raises(KeyboardInterrupt):
        clone(estimator).fit_signals(signal, checkpoint=path)
    totals = []
    with use_progress_reporter(lambda items, total, label: totals.append(total) or items):
        resumed = clone(estimator).fit_signals(signal, checkpoint=path)
    assert totals[-1] == estimator.max_iter - 3
    np.testing.assert_array_equal(resumed.components_, estimator.fit_signals(signal).components_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", [np.zeros(32), np.full(32, 7), np.sin(np.pi * np.arange(32) / 4), np.full(32, np.nan)])
@pytest.mark.parametrize(
    "estimator", [PhaseInvariantDictionary(2, **{"max_iter": 8} | mode) for mode in MODES] + [KSVD(10, max_iter=3)]
)
def test_fit_accepts_degenerate_rows_without_warnings(estimator, row, dtype):
    X = np.array([np.roll(row, shift) for shift in range(20)], dtype)
    fitted = clone(estimator).set_params(random_state=0).fit(X)
    codes = fitted.transform(X)
    assert codes.dtype == dtype
    assert np.isfinite([*codes.data, fitted.score(X)]).all()
    np.testing.assert_allclose(np.linalg.norm(fitted.components_, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "X", "parameter"),
    [
        ({"patch_shape": (8, 8)}, np.ones((9, 60)), "patch_shape"),
        ({}, np.ones((9, 8, 8)), "flattened"),
        ({}, np.full((9, 16), np.inf), "infinity"),
        ({}, np.ones((0, 16)), "0 sample"),
        ({"n_nonzero": 17}, np.ones((9, 16)), "n_nonzero"),
        ({"n_nonzero": 0}, np.ones((9, 16)), "n_nonzero"),
        ({"n_generators": 0}, np.ones((9, 16)), "n_generators"),
        ({"period": 8}, np.ones((9, 16)), "period"),
        ({"period": (16, 16)}, np.ones((9, 16)), "period"),
        ({"selection": "best"}, np.ones((9, 16)), "selection"),
        ({"update": "svd"}, np.ones((9, 16)), "update"),
        ({"max_error": -1}, np.ones((9, 16)), "max_error"),
        ({"n_channels": 3}, np.ones((9, 16)), "n_channels"),
        ({"tol": -1}, np.ones((9, 16)), "tol"),
        ({"penalty": 0}, np.ones((9, 16)), "penalty"),
        ({"penalty": 1, "max_error": 1}, np.ones((9, 16)), "penalty"),
        ({"positive": True}, np.ones((9, 16), complex), "positive"),
        ({"pooling": "mean"}, np.ones((9, 16)), "pooling"),
        ({"n_init": 0}, np.ones((9, 16)), "n_init"),
        ({"learn": False}, np.ones((9, 16)), "generators"),
        ({"generators": np.ones((2, 8))}, np.ones((9, 16)), "patch_shape"),
    ],
)
def test_fit_error_names_invalid_parameter(options, X, parameter):
    with pytest.raises(ValueError, match=parameter):
        PhaseInvariantDictionary(**options).fit(X)


@pytest.mark.parametrize("generators", [np.ones(4), np.zeros((2, 4)), np.full((2, 4), np.nan), np.ones((0, 4))])
def test_from_generators_rejects_invalid_generators(generators):
    with pytest.raises(ValueError, match="generator"):
        PhaseInvariantDictionary.from_generators(generators)


def test_transform_follows_settings_changed_after_fit(rng):
    dictionary, X = plant_generators(rng, (2, 4, 6), n_nonzero=5, n_rows=50)
    codes = dictionary.set_params(n_nonzero=3).transform(X)
    reconstructed = dictionary.inverse_transform(codes)
    assert isinstance(codes, csr_array)
    assert codes.nnz == 150
    np.testing.assert_allclose(reconstructed, codes @ dictionary.components_, atol=1e-12)
    np.testing.assert_allclose(reconstructed, dictionary.inverse_transform(codes.toarray()))
    assert dictionary.score(X) == pytest.approx(10 * np.log10((X**2).sum() / ((X - reconstructed) ** 2).sum()))
    codes = dictionary.set_params(n_nonzero=None, max_error=0.01).transform(X)
    assert ((X - dictionary.inverse_transform(codes)) ** 2).sum(1).max() <= 0.01
    with pytest.raises(ValueError, match="atoms"):
        dictionary.inverse_transform(codes[:, 1:])


def test_dictionary_works_in_pipeline_and_grid_search(rng):
    X = np.vstack([plant_generators(rng, (1, 16), n_nonzero=1, n_rows=100)[1] for _ in range(2)])
    y = np.repeat([0, 1], 100)
    dictionary = PhaseInvariantDictionary(2, n_nonzero=1, max_iter=20, random_state=0)
    assert make_pipeline(dictionary, FunctionTransformer(abs), LogisticRegression()).fit(X, y).score(X, y) > 0.9
    search = GridSearchCV(dictionary, {"n_generators": [1, 2]}, cv=2).fit(rng.permutation(X))
    assert search.best_params_ == {"n_generators": 2}


@pytest.mark.parametrize("estimator", [PhaseInvariantDictionary(2, (3, 4), period=(4, 6), max_iter=2), KSVD(9, (3, 4))])
def test_saved_model_gives_equal_codes(rng, tmp_path, estimator):
    X = rng.normal(size=(50, 12)).astype(np.float32)
    fitted = clone(estimator).set_params(selection="classic").fit(X)
    circlet.save(fitted, tmp_path / "model.npz")
    loaded = circlet.load(tmp_path / "model.npz")
    assert loaded.get_params() == fitted.get_params()
    assert (loaded.transform(X) != fitted.transform(X)).nnz == 0


def test_default_fit_recovers_45_generators(rng):
    truth, X = plant_generators(rng, (45, 20), n_nonzero=3)
    learned = PhaseInvariantDictionary(45, n_nonzero=3, random_state=0).fit(X.astype(np.float32))
    assert (np.abs(truth.generators_ @ learned.components_.T).max(1) > 0.99).sum() >= 44


@pytest.mark.parametrize(
    "options", [{"penalty": 0.3}, {"penalty": 0.3, "positive": True}, {"positive": True, "n_nonzero": 1}]
)
def test_fit_recovers_generators_with_lasso_and_nonnegative_codes(rng, options):
    truth = PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 16)))
    X = rng.uniform(1, 2, (500, 1)) * truth.components_[rng.integers(32, size=500)]
    learned = PhaseInvariantDictionary(2, max_iter=40, random_state=0, **options).fit(X)
    assert compute_min_correlation(truth, learned) > 0.999
    assert not options.get("positive") or learned.transform(X).data.min() > 0


def test_fit_recovers_complex_generators(rng, tmp_path):
    truth = PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 16)) + 1j * rng.normal(size=(2, 16)))
    amplitudes = rng.normal(size=(400, 2)) + 1j * rng.normal(size=(400, 2))
    X = np.einsum("ns,nsm->nm", amplitudes, truth.components_[rng.integers(32, size=(400, 2))]).astype(np.complex64)
    learned = PhaseInvariantDictionary(2, n_nonzero=2, max_iter=40, random_state=0).fit(X)
    assert compute_min_correlation(truth, learned) > 0.999
    circlet.save(learned, tmp_path / "model.npz")
    reconstructed = learned.inverse_transform(circlet.load(tmp_path / "model.npz").transform(X))
    assert reconstructed.dtype == np.complex64
    assert np.median(np.abs(reconstructed - X)) < 0.01
    assert learned.score(X) == pytest.approx(
        20 * np.log10(np.linalg.norm(X) / np.linalg.norm(X - reconstructed)), abs=0.01
    )
    assert learned.set_params(patch_shape=16, max_iter=2).fit_signals(X.ravel()).generators_.dtype == np.complex64


def test_n_init_keeps_run_with_lowest_objective(rng):
    X = plant_generators(rng, (4, 16), n_rows=300)[1]
    scores = [
        PhaseInvariantDictionary(4, n_nonzero=2, max_iter=3, n_init=n, random_state=1).fit(X).score(X)
        for n in range(1, 7)
    ]
    assert scores == sorted(scores)
    assert scores[-1] > scores[0]


def test_objective_history_holds_mean_objective_before_each_update(rng):
    X = plant_generators(rng, (2, 16), n_rows=200)[1]
    start = PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 16)), penalty=0.2, batch_size=None, max_iter=8)
    codes = start.transform(X)
    expected = (((X - start.inverse_transform(codes)) ** 2).sum() / 2 + 0.2 * np.abs(codes.data).sum()) / 200
    history = clone(start).set_params(learn=True).fit(X).objective_history_
    assert history.shape == (8,)
    assert history[0] == pytest.approx(expected)
    assert (np.diff(history) < 0).all()


def test_given_generators_survive_clone_fit_and_save(rng, tmp_path):
    given = PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 3, 6)), (3, 4), n_nonzero=2)
    X = rng.normal(size=(40, 12))
    circlet.save(given, tmp_path / "model.npz")
    search = GridSearchCV(circlet.load(tmp_path / "model.npz"), {"n_nonzero": [1, 3]}, cv=2).fit(X)
    np.testing.assert_allclose(search.best_estimator_.generators_, given.generators_)
    np.testing.assert_allclose(clone(given).set_params(learn=False).partial_fit(X).generators_, given.generators_)
    assert not np.allclose(clone(given).partial_fit(X).generators_, given.generators_)


@pytest.mark.parametrize("pooling", ["max", "energy"])
def test_pooling_reduces_codes_over_shifts(rng, pooling):
    dictionary, X = plant_generators(rng, (2, 16), n_rows=30)
    magnitudes = np.abs(dictionary.transform(X).toarray())
    groups = np.split(magnitudes, [16, 32], axis=1)
    expected = np.column_stack([group.max(1) if pooling == "max" else (group**2).sum(1) for group in groups])
    features = dictionary.set_params(pooling=pooling).transform(X)
    np.testing.assert_allclose(features, expected)
    np.testing.assert_allclose(dictionary.transform(np.roll(X, 5, axis=1)), features, atol=1e-9)
    assert len(dictionary.get_feature_names_out()) == 3


def test_fit_resumes_from_checkpoint_of_later_run(rng, tmp_path):
    labels = []

    def interrupt_second_run(items, total, label):
        labels.append(label)
        for count, item in enumerate(items):
            if labels.count("learning") == 2 and count == 2:
                raise KeyboardInterrupt
            yield item

    signal = rng.normal(size=1000)
    estimator = PhaseInvariantDictionary(2, 16, n_init=3, max_iter=4, random_state=0)
    with use_progress_reporter(interrupt_second_run), pytest.raises(KeyboardInterrupt):
        clone(estimator).fit_signals(signal, checkpoint=tmp_path / "run.npz")
    resumed = clone(estimator).fit_signals(signal, checkpoint=tmp_path / "run.npz")
    np.testing.assert_array_equal(resumed.generators_, estimator.fit_signals(signal).generators_)
    np.testing.assert_array_equal(resumed.objective_history_, estimator.objective_history_)


@pytest.mark.parametrize("generators", [np.eye(4)[:1], 1j * np.eye(4)[:1]])
def test_transform_rejects_infinity(generators):
    with pytest.raises(ValueError, match="infinity"):
        PhaseInvariantDictionary.from_generators(generators).transform(np.array([[1, np.nan, -np.inf, 0]]))
