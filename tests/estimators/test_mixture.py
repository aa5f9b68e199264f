import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import circlet
from circlet import CirculantMixture, FourierMixture, ToeplitzMixture
from circlet.dsp.transforms import make_sine_window
from circlet.estimators import base


@parametrize_with_checks(
    [
        CirculantMixture(),
        CirculantMixture(2, boundary="reflect", mean="free", max_iter=5),
        FourierMixture(2, max_iter=3),
        ToeplitzMixture(2, max_iter=3),
    ]
)
def test_mixture_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_grid_search_selects_true_component_count(rng):
    X = rng.normal(size=(300, 8)) * rng.choice([1, 10], (300, 1))
    search = GridSearchCV(CirculantMixture(random_state=0), {"n_components": [1, 2, 30]}, cv=2).fit(X)
    assert search.best_params_ == {"n_components": 2}


@pytest.mark.parametrize(
    ("options", "fit_params", "message"),
    [
        ({"n_components": 11}, {}, "n_components is 11 but there are only 10 patches"),
        ({"n_components": 3}, {"sample_weight": np.arange(10) < 2}, "only 2 patches"),
        ({"n_components": 0}, {}, "n_components"),
        ({"patch_shape": (4, 4)}, {}, r"6 features but a patch of shape \(4, 4\) has 16"),
        ({"patch_shape": (10**5, 10**5)}, {}, "smaller patches"),
        ({"boundary": "wrap"}, {}, "boundary"),
        ({"mean": None}, {}, "mean"),
        ({"density": 1.5}, {}, "density"),
        ({"reconstruction_sigma": 0}, {}, "reconstruction_sigma"),
        ({"tol": -1}, {}, "tol"),
        ({}, {"noise": np.ones(4)}, r"noise has shape \(4,\)"),
        ({}, {"noise": -1}, "noise is a variance"),
        ({}, {"sample_weight": -np.ones(10)}, "sample_weight"),
        ({}, {"X": np.ones((10, 2, 3))}, "one flattened patch in each row"),
        ({}, {"X": np.full((10, 6), np.inf)}, "infinity"),
        ({}, {"X": np.full((10, 6), np.nan)}, "observed sample"),
    ],
)
def test_fit_error_names_invalid_parameter(options, fit_params, message):
    with pytest.raises(ValueError, match=message):
        CirculantMixture(**options).fit(**{"X": np.ones((10, 6))} | fit_params)


def test_partial_fit_rejects_changed_structure(rng):
    mixture = CirculantMixture(2).fit(X := rng.normal(size=(20, 4)))
    with pytest.raises(ValueError, match="boundary has changed"):
        mixture.set_params(boundary="reflect").partial_fit(X)


def test_fit_treats_masked_samples_as_missing(rng):
    X = np.ma.masked_greater(rng.normal(size=(50, 6)), 1.5)
    np.testing.assert_array_equal(CirculantMixture().fit(X).spectra_, CirculantMixture().fit(X.filled(np.nan)).spectra_)


def test_fit_signals_removes_patch_means_of_incomplete_images(rng):
    images = [100 + 3 * rng.normal(size=shape) for shape in [(40, 50), (2, 2), (60, 30)]]
    images[0][rng.random((40, 50)) < 0.1] = np.nan
    mixture = CirculantMixture(1, (4, 4), random_state=0).fit_signals(iter(images))
    assert mixture.model_.origin.mean_removed
    np.testing.assert_allclose(mixture.spectra_.ravel(), [0] + 15 * [9], rtol=0.2)


def test_fit_signals_windows_audio_frames(rng):
    audio = rng.normal(size=200)
    frames = np.lib.stride_tricks.sliding_window_view(audio, 16) * make_sine_window(16)
    mixture = CirculantMixture(1, (16,)).fit_signals(audio, sample_rate=8000)
    np.testing.assert_allclose(mixture.spectra_, CirculantMixture().fit(frames).spectra_)


@pytest.mark.parametrize("n_images", [3, 40])
def test_fit_signals_with_lazy_patches_matches_eager(rng, monkeypatch, n_images):
    images = rng.normal(size=(n_images, 20, 20)).cumsum(axis=1)
    buffer = np.empty((20, 20))
    mixture = CirculantMixture(3, (6, 6), max_iter=3, random_state=0)
    expected = mixture.fit_signals(list(images), n_patches=500).spectra_
    monkeypatch.setattr(base, "MAX_PATCH_BYTES", 0)
    reused = (np.positive(image, out=buffer) for image in images)
    np.testing.assert_array_equal(mixture.fit_signals(reused, n_patches=500).spectra_, expected)


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
def test_from_parameters_reproduces_fitted_mixture(rng, boundary):
    X = rng.normal(size=(300, 12)).cumsum(axis=1)
    fitted = CirculantMixture(3, (3, 4), boundary=boundary, mean="free", random_state=0).fit(X)
    means = fitted.means_.reshape(3, 3, 4)
    rebuilt = CirculantMixture.from_parameters(7 * fitted.weights_, fitted.spectra_, means, boundary=boundary)
    np.testing.assert_allclose(rebuilt.score_samples(X), fitted.score_samples(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], np.ones((3, 4))), "n_components"),
        (([1], np.ones(4)), "patch_shape"),
        (([1, 0], np.ones((2, 4))), "weights"),
        (([1], [[1, -1]]), "spectra"),
        (([1], [[1, np.nan]]), "spectra"),
        (([1], [[1, 2, 3, 4]]), "is_complex"),
        (([1, 1], [[0, 1], [1, 1]]), "all components"),
        (([1], np.ones((1, 4)), np.ones((1, 5))), "means"),
    ],
)
def test_from_parameters_error_names_invalid_parameter(arguments, message):
    with pytest.raises(ValueError, match=message):
        CirculantMixture.from_parameters(*arguments)


def test_complex_rows_are_rejected_where_unsupported(rng):
    X = rng.normal(size=(50, 4)) + 1j * rng.normal(size=(50, 4))
    real_mixture = CirculantMixture().fit(X.real)
    for method in real_mixture.score_samples, real_mixture.partial_fit, FourierMixture().fit, ToeplitzMixture().fit:
        with pytest.raises(ValueError, match=r"(?i)complex"):
            method(X)
    with pytest.raises(ValueError, match="infinity"):
        CirculantMixture().fit(np.where(X.real > 1, complex(0, np.inf), X))
    with pytest.raises(ValueError, match="complex"):
        CirculantMixture(1, (4,)).fit_signals([X.real.ravel(), X.ravel()])


def test_fit_signals_accepts_complex_signals(rng):
    tone = np.exp(2j * np.pi * np.arange(500) * 3 / 16) + 0.01 * rng.normal(size=500)
    mixture = CirculantMixture(1, (16,)).fit_signals(tone)
    assert mixture.spectra_[0, 3] == pytest.approx(16, rel=0.01)
    assert mixture.spectra_[0, -3] < 0.001


@pytest.mark.parametrize(
    ("estimator", "factor"),
    [(CirculantMixture(2, mean="free"), 1 + 2j), (FourierMixture(2), 1), (ToeplitzMixture(2, filter_shape=(2, 2)), 1)],
)
def test_save_and_load_preserve_mixture(rng, tmp_path, estimator, factor):
    X = factor * rng.normal(size=(200, 6)).cumsum(axis=1)
    estimator.set_params(patch_shape=(2, 3), max_iter=3, random_state=0).fit(X)
    circlet.save(estimator, tmp_path / "model.npz")
    loaded = circlet.load(tmp_path / "model.npz")
    assert type(loaded) is type(estimator)
    assert loaded.get_params() == estimator.get_params()
    np.testing.assert_allclose(loaded.score_samples(X), estimator.score_samples(X), rtol=1e-12)
