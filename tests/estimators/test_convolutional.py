import tracemalloc

import numpy as np
import pytest
from scipy.signal import convolve
from sklearn.base import clone
from sklearn.linear_model import Lasso
from sklearn.utils.estimator_checks import parametrize_with_checks

import circlet
from circlet import ConvolutionalDictionary
from circlet.dictionary.convolutional import lasso, learning

ONE_SIGNAL_CHECKS = dict.fromkeys(["check_fit1d", "check_fit2d_predict1d"], "a 1-D array is valid: it is one signal")


def synthesize(codes, atoms):
    """Return the signal for atoms with a channel axis, by the definition."""
    channels = np.moveaxis(atoms, -1, 0)
    return np.stack([sum(convolve(z, d, "same") for z, d in zip(codes, plane, strict=True)) for plane in channels], -1)


def build_waveforms():
    time = np.arange(32) - 15
    waveforms = np.array(
        [
            np.exp(-(time**2) / 8),
            np.exp(-(time**2) / 40) * np.cos(time),
            np.exp(-(time**2) / 30) * np.sin(0.5 * time + 0.4),
        ]
    )
    return waveforms / np.linalg.norm(waveforms, axis=1, keepdims=True)


def plant_events(rng, atoms, shape, density, signs=(-1, 1)):
    size = (len(atoms), *shape)
    codes = (rng.random(size) < density) * rng.uniform(1, 3, size) * rng.choice(signs, size)
    return codes, synthesize(codes, atoms[..., None])[..., 0]


def compute_min_correlation(true_atoms, learned_atoms):
    """Return the lowest, over the true atoms, of the highest correlation with a shifted learned atom."""
    return min(
        max(np.abs(convolve(true, np.flip(atom))).max() for atom in learned_atoms) / np.linalg.norm(true)
        for true in true_atoms
    )


@parametrize_with_checks(
    [ConvolutionalDictionary(2, 3, max_iter=2, tol=1e-4, n_jobs=1)], expected_failed_checks=lambda _: ONE_SIGNAL_CHECKS
)
def test_convolutional_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(
    ("shape", "atom_shape", "n_channels"),
    [((70,), (19,), 1), ((40,), (6,), 3), ((5,), (8,), 1), ((9, 11), (3, 4), 2), ((4, 5, 6), (2, 3, 2), 1)],
)
def test_transform_matches_dense_lasso(rng, shape, atom_shape, n_channels, positive):
    options = {"positive": positive, "channel_axis": -1, "tol": 1e-13}
    dictionary = ConvolutionalDictionary.from_atoms(rng.normal(size=(3, *atom_shape, n_channels)), 0.4, **options)
    atoms = dictionary.model_.atoms
    signal = np.where(rng.random((*shape, n_channels)) < 0.1, np.nan, rng.normal(size=(*shape, n_channels)))
    is_observed = ~np.isnan(signal)
    units = np.eye(3 * np.prod(shape)).reshape(-1, 3, *shape)
    design = np.array([synthesize(unit, atoms)[is_observed] for unit in units]).T
    solver = Lasso(0.4 / len(design), fit_intercept=False, positive=positive, tol=1e-12, max_iter=100_000)
    expected = solver.fit(design, signal[is_observed]).coef_.reshape(3, *shape)
    codes = dictionary.transform(signal)
    np.testing.assert_allclose(codes, expected, atol=1e-4)
    np.testing.assert_allclose(dictionary.inverse_transform(codes), synthesize(codes, atoms), atol=1e-12)
    np.testing.assert_allclose(dictionary.reconstruct(signal), synthesize(codes, atoms), atol=1e-12)
    np.testing.assert_allclose(dictionary.compute_residual(signal), signal - synthesize(codes, atoms), atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("positive", [False, True])
def test_fit_recovers_planted_waveforms(seed, positive):
    rng = np.random.default_rng(seed)
    signal = plant_events(rng, build_waveforms(), (8000,), 0.004, signs=(1,) if positive else (-1, 1))[1]
    signal += 0.02 * rng.normal(size=8000)
    signal[rng.random(8000) < 0.1] = np.nan
    learned = ConvolutionalDictionary(3, 32, positive=positive, random_state=seed).fit(signal)
    assert compute_min_correlation(build_waveforms(), learned.atoms_) > 0.98
    np.testing.assert_allclose(np.linalg.norm(learned.atoms_, axis=1), 1)
    codes = learned.transform(signal)
    objective = np.nansum(learned.compute_residual(signal) ** 2) / 2 + learned.penalty_ * np.abs(codes).sum()
    assert learned.objective_history_.min() == pytest.approx(objective, rel=1e-3)


def test_fit_recovers_image_atoms_from_signals_of_different_sizes(rng, monkeypatch):
    monkeypatch.setattr(learning, "SUBSET_SIZE", 4000)
    atoms = rng.normal(size=(2, 5, 5)) / 5
    images = (plant_events(rng, atoms, shape, 0.004)[1] for shape in [(90, 60), (40, 120), (3, 3)])
    learned = ConvolutionalDictionary(2, (7, 7), random_state=0).fit(images)
    assert compute_min_correlation(atoms, learned.atoms_) > 0.99


def test_fit_converges_to_stationary_atoms(rng):
    signal = rng.normal(size=(300, 2))
    learned = ConvolutionalDictionary(2, 5, 1.0, channel_axis=1, max_iter=400, tol=1e-9, random_state=0).fit(signal)
    codes = learned.transform(signal)
    residual = learned.compute_residual(signal)
    gradient = np.array(
        [np.vdot(synthesize(codes, unit), residual) for unit in np.eye(20).reshape(20, 2, 5, 2)]
    ).reshape(2, 10)
    np.testing.assert_allclose(
        gradient / np.linalg.norm(gradient, axis=1, keepdims=True), learned.atoms_.reshape(2, 10), atol=3e-3
    )


def test_events_resolves_overlapping_waveforms(rng):
    atoms = build_waveforms()
    codes = plant_events(rng, atoms, (6000,), 0.006)[0]
    codes[:, 2:] *= (codes[:, 1:-1] == 0) & (codes[:, :-2] == 0)  # closer events of one atom are not identifiable
    signal = synthesize(codes, atoms[..., None])[..., 0]
    events = ConvolutionalDictionary.from_atoms(atoms).events(signal + 0.03 * rng.normal(size=6000), threshold=0.5)
    indices, centers = np.nonzero(codes)
    positions = centers + np.abs(atoms).argmax(1)[indices] - 15
    is_match = (np.abs(events.position[:, None] - positions) <= 1) & (events.generator[:, None] == indices)
    assert 2 * min(is_match.any(0).sum(), is_match.any(1).sum()) / sum(is_match.shape) >= 0.97
    detected, planted = np.nonzero(is_match)
    assert np.median(np.abs(events.amplitude[detected] - codes[indices, centers][planted])) < 0.05
    assert (np.diff(events.position) >= 0).all()


def test_events_reports_waveform_between_samples_once():
    centers = 20 + 30.125 * np.arange(8)
    signal = np.exp(-((np.arange(260) - centers[:, None]) ** 2) / 3).sum(0)
    events = ConvolutionalDictionary.from_atoms([np.exp(-(np.arange(-7, 8) ** 2) / 3)]).events(signal)
    np.testing.assert_allclose(events.position, centers, atol=0.5)


def test_events_returns_two_coordinates_for_image():
    spot = np.outer(*[np.exp(-((np.arange(8) - 2) ** 2))] * 2)
    image = np.zeros((40, 50))
    image[7:15, 27:35] = 2 * spot
    image[9:17, 30:38] -= spot
    events = ConvolutionalDictionary.from_atoms([spot]).events(image)
    assert events.position.tolist() == [[9, 29], [11, 32]]
    np.testing.assert_allclose(events.amplitude / np.linalg.norm(spot), [2, -1], rtol=1e-3)


def test_fit_and_transform_are_independent_of_thread_count(rng, monkeypatch):
    signal = rng.normal(size=(3000, 2)).astype(np.float32)
    estimator = ConvolutionalDictionary(2, 8, 1.5, channel_axis=-1, max_iter=12, n_jobs=1, random_state=0)
    unsegmented = clone(estimator).fit(signal)
    expected = unsegmented.score(signal)
    monkeypatch.setattr(lasso, "SEGMENT_LENGTH", 256)
    assert unsegmented.score(signal) == pytest.approx(expected, abs=0.01)
    np.testing.assert_array_equal(
        clone(estimator).set_params(n_jobs=3).fit_transform(signal), estimator.fit_transform(signal)
    )


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_fit_is_scale_invariant(rng, scale):
    signal = rng.normal(size=500).cumsum().astype(np.float32)
    estimator = ConvolutionalDictionary(2, 8, max_iter=15, random_state=0)
    np.testing.assert_allclose(
        clone(estimator).fit_transform(signal * scale) / scale, estimator.fit_transform(signal), atol=1e-3
    )


def test_remove_baseline_makes_codes_independent_of_offset(rng):
    signal = plant_events(rng, build_waveforms(), (1000,), 0.004)[1]
    signal[400:600] = np.nan
    dictionary = ConvolutionalDictionary.from_atoms(build_waveforms(), 0.1, remove_baseline=True, tol=1e-10)
    np.testing.assert_allclose(dictionary.transform(signal + 100), dictionary.transform(signal), atol=1e-3)
    np.testing.assert_allclose(dictionary.reconstruct(signal + 100), dictionary.reconstruct(signal) + 100, atol=1e-3)


def test_transform_preserves_arrangement_of_signals(rng):
    signals = rng.normal(size=(3, 2, 50))
    dictionary = ConvolutionalDictionary(4, 6, channel_axis=0, max_iter=3, random_state=0).fit(signals)
    codes = dictionary.transform(signals)
    assert (dictionary.atoms_.shape, codes.shape) == ((4, 6, 2), (3, 4, 50))
    assert dictionary.inverse_transform(codes).shape == signals.shape
    listed = dictionary.transform([signals[0], signals[1, :, :20]])
    np.testing.assert_array_equal(listed[0], codes[0])
    assert [signal.shape for signal in dictionary.inverse_transform(listed)] == [(2, 50), (2, 20)]


def test_saved_model_gives_equal_codes(rng, tmp_path):
    signal = rng.normal(size=(200, 2))
    fitted = ConvolutionalDictionary(2, 6, positive=True, remove_baseline=True, n_init=2, max_iter=3)
    circlet.save(fitted.fit_signals(signal, -1, sample_rate=8000), tmp_path / "model.npz")
    loaded = circlet.load(tmp_path / "model.npz")
    assert loaded.get_params() == fitted.get_params()
    np.testing.assert_array_equal(loaded.transform(signal), fitted.transform(signal))
    with pytest.raises(ValueError, match="Convolutional"):
        circlet.denoise(signal[:, 0], 0.1, model=tmp_path / "model.npz")


def test_given_atoms_survive_clone_and_fit(rng):
    given = ConvolutionalDictionary.from_atoms(build_waveforms())
    signal = rng.normal(size=300)
    np.testing.assert_allclose(clone(given).fit(signal).atoms_, build_waveforms())
    assert not np.allclose(clone(given).set_params(learn=True, max_iter=5).fit(signal).atoms_, build_waveforms())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("signal", [np.zeros(50), np.full(50, 7), np.full(50, np.nan), np.ones(1), np.eye(50)[9]])
def test_fit_accepts_degenerate_signals_without_warnings(signal):
    fitted = ConvolutionalDictionary(2, 8, max_iter=25, random_state=0).fit(signal)
    np.testing.assert_allclose(np.linalg.norm(fitted.atoms_, axis=1), 1)
    assert np.isfinite([*fitted.reconstruct(signal), *fitted.events(signal).amplitude, fitted.score(signal)]).all()


def test_transform_memory_is_linear_in_signal_length(rng):
    dictionary = ConvolutionalDictionary.from_atoms(rng.normal(size=(2, 16)), 3.5, n_jobs=1)
    signal = rng.standard_normal(300_000, np.float32)
    dictionary.transform(signal[:100])
    tracemalloc.start()
    dictionary.transform(signal)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * signal.nbytes


@pytest.mark.parametrize(
    ("options", "X", "parameter"),
    [
        ({"n_atoms": 0}, np.ones(99), "n_atoms"),
        ({"atom_shape": (4, 4)}, np.ones(99), "atom_shape"),
        ({"penalty": -1}, np.ones(99), "penalty"),
        ({"learn": False}, np.ones(99), "atoms"),
        ({"atoms": np.zeros((1, 4))}, np.ones(99), "atoms"),
        ({}, np.ones((999, 2)), "channel_axis"),
        ({"atom_shape": (8, 8)}, np.ones((20, 20, 3)), "channel_axis"),
        ({"channel_axis": -1}, [np.ones((99, 2)), np.ones((99, 3))], "channels"),
        ({}, np.full(99, np.inf), "infinity"),
        ({}, [], "empty"),
    ],
)
def test_fit_error_names_invalid_parameter(options, X, parameter):
    with pytest.raises(ValueError, match=parameter):
        ConvolutionalDictionary(**options).fit(X)
