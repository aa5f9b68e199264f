import numpy as np
import pytest
import scipy.fft
from scipy.optimize import linear_sum_assignment
from sklearn.mixture import GaussianMixture

from circlet import CirculantMixture
from circlet.dsp.transforms import get_transform
from circlet.mixture.model import Mixture, pack_spectra


def make_random_model(rng, shape=(16,), weights=(0.9, 0.1), boundary="periodic", has_means=False):
    transform = get_transform(shape, boundary)
    variances = np.exp(1.5 * rng.normal(size=(len(weights), transform.n_bins)))
    means = 2 * rng.normal(size=(len(weights), transform.size)) if has_means else None
    return Mixture(shape, boundary, np.array(weights), variances, means=means)


def build_estimator(model, **options):
    return CirculantMixture.from_model(model).set_params(random_state=0, **options)


def assert_recovered(mixture, model, rtol):
    distances = np.log(mixture.model_.variances[None] / model.variances[:, None]) ** 2
    order = linear_sum_assignment(distances.sum(axis=2))[1]
    np.testing.assert_allclose(mixture.weights_[order], model.weights, atol=0.02)
    np.testing.assert_allclose(mixture.spectra_[order], model.spectra, rtol=rtol)
    if model.means is not None:
        np.testing.assert_allclose(mixture.means_[order], model.means, atol=0.3)


def make_random_walks(rng, n_rows, n_features=12):
    return np.cumsum(rng.normal(size=(n_rows, n_features)), axis=1) * np.exp(rng.normal(size=(n_rows, 1)))


@pytest.mark.parametrize("has_means", [False, True])
@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
@pytest.mark.parametrize("shape", [(15,), (4, 4), (2, 3, 4)])
def test_fit_recovers_true_spectra_and_weights(rng, shape, boundary, has_means):
    model = make_random_model(rng, shape, boundary=boundary, has_means=has_means)
    assert_recovered(build_estimator(model).fit(model.draw_samples(10_000, rng)[0].astype(np.float32)), model, rtol=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_fit_reaches_true_likelihood_with_many_components(seed):
    rng = np.random.default_rng(seed)
    model = make_random_model(rng, (32,), rng.dirichlet(np.full(6, 3)), has_means=seed % 2)
    X = model.draw_samples(4000, rng)[0]
    assert build_estimator(model).fit(X).score(X) > build_estimator(model).score(X) - 0.02


def test_fit_recovers_sparse_pass_bands(rng):
    variances = np.full((3, 33), 0.1)
    for row, start in zip(variances, (2, 12, 25), strict=True):
        row[start : start + 5] = rng.uniform(2, 9, 5)
    model = Mixture((64,), "periodic", np.array([0.5, 0.3, 0.2]), **pack_spectra(variances))
    mixture = build_estimator(model).fit(model.draw_samples(6000, rng)[0])
    assert_recovered(mixture, model, rtol=0.12)
    assert sorted(mixture.model_.support.tolist()) == model.support.tolist()


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
@pytest.mark.parametrize("mean", ["zero", "free"])
@pytest.mark.parametrize(
    "variant", ["plain", "sparse", "reconstruction", "weights", "noise", "missing", "all", "complex"]
)
def test_em_likelihood_is_monotonic(rng, boundary, mean, variant):
    X = make_random_walks(rng, 400)
    options = {}
    fit_params = {}
    if variant in ("sparse", "all"):
        options["density"] = 0.3
    if variant in ("reconstruction", "all"):
        options["reconstruction_sigma"] = 0.7
    if variant in ("weights", "all"):
        fit_params["sample_weight"] = rng.exponential(size=len(X))
    if variant in ("noise", "all"):
        fit_params["noise"] = 0.3 if variant == "all" else rng.uniform(0.1, 0.5, 12)
    if variant == "complex":
        X = X + 1j * np.roll(X, 1, axis=1)
        options |= {"density": 0.5, "reconstruction_sigma": 0.7}
    if variant in ("missing", "all", "complex"):
        X[rng.random(X.shape) < 0.2] = np.nan
    mixture = CirculantMixture(5, (3, 4), boundary=boundary, mean=mean, max_iter=25, tol=0, random_state=0, **options)
    history = mixture.fit(X, **fit_params).lower_bounds_
    assert np.diff(history).min() > -1e-9
    assert history[-1] > history[0]


def test_em_iteration_matches_sklearn_on_dct_coefficients(rng):
    X = make_random_walks(rng, 500) + 3
    first, second = (
        CirculantMixture(4, boundary="reflect", mean="free", max_iter=n, random_state=0).fit(X) for n in (1, 2)
    )
    start = {"weights_init": first.weights_, "precisions_init": 1 / first.spectra_}
    start["means_init"] = scipy.fft.dct(first.means_, norm="ortho")
    with pytest.warns(UserWarning, match="converge"):
        baseline = GaussianMixture(4, covariance_type="diag", reg_covar=0, max_iter=1, **start).fit(
            coefficients := scipy.fft.dct(X, norm="ortho")
        )
    np.testing.assert_allclose(second.spectra_, baseline.covariances_, rtol=1e-8)
    assert second.lower_bound_ == pytest.approx(baseline.lower_bound_)
    assert second.bic(X) == pytest.approx(baseline.bic(coefficients))
    assert second.aic(X) == pytest.approx(baseline.aic(coefficients))


def test_filters_whiten_single_component(rng):
    patches = make_random_walks(rng, 300, 20).reshape(-1, 4, 5)
    mixture = CirculantMixture(1, (4, 5)).fit(patches.reshape(-1, 20))
    filtered = np.fft.fft2(patches, norm="ortho") * np.fft.fft2(mixture.filters_[0])
    np.testing.assert_allclose(np.mean(np.abs(filtered) ** 2, axis=0), 1)


def test_filters_are_band_pass_with_reconstruction_sigma(rng):
    X = np.cumsum(rng.normal(size=(500, 32)), axis=1)
    power = np.mean(np.abs(np.fft.fft(X, norm="ortho")) ** 2, axis=0)
    mixture = CirculantMixture(1, reconstruction_sigma=2.0).fit(X)
    gains = np.abs(np.fft.fft(mixture.filters_[0])) ** 2
    np.testing.assert_allclose(gains, np.maximum(0, 1 - 2 / np.sqrt(power)), atol=1e-8)
    np.testing.assert_allclose((1 - gains) ** 2 / 4, 1 / mixture.spectra_[0], rtol=1e-7)
    assert mixture.model_.support.shape[1] < 8


@pytest.mark.parametrize("mean", ["zero", "free"])
def test_sample_weight_equals_repeated_rows(rng, mean):
    X = make_random_walks(rng, 300)
    counts = rng.integers(0, 4, 300)
    weighted, repeated = (CirculantMixture(2, mean=mean, tol=1e-13, max_iter=500, random_state=0) for _ in range(2))
    weighted.fit(X, sample_weight=1e-50 * counts)
    assert_recovered(weighted, repeated.fit(np.repeat(X, counts, axis=0)).model_, rtol=1e-4)


def test_fit_subtracts_known_noise(rng):
    model = Mixture((16,), "periodic", np.array([0.6, 0.4]), np.stack([np.linspace(1, 9, 9), np.linspace(30, 1, 9)]))
    noise = Mixture((16,), "periodic", np.ones(1), np.linspace(2, 1, 9)[None])
    X = model.draw_samples(30_000, rng)[0] + noise.draw_samples(30_000, rng)[0]
    assert_recovered(build_estimator(model, tol=1e-5).fit(X, noise=noise.spectra[0]), model, rtol=0.15)


@pytest.mark.parametrize("has_means", [False, True])
def test_fit_recovers_spectra_from_incomplete_rows(rng, has_means):
    model = make_random_model(rng, (3, 4), (0.6, 0.4), has_means=has_means)
    X = model.draw_samples(6000, rng)[0]
    X[rng.random(X.shape) < 0.25] = np.nan
    X[0] = np.nan
    assert_recovered(build_estimator(model, tol=1e-5).fit(X), model, rtol=0.25)


@pytest.mark.parametrize("pattern", ["scattered", "gap"])
def test_fit_recovers_steep_spectra_by_imputation(rng, pattern):
    slope = 1 / (1 + (np.arange(257) / 20) ** 2)
    model = Mixture((512,), "periodic", np.array([0.5, 0.5]), np.stack([slope, 5 * slope[::-1]]))
    X = model.draw_samples(100, rng)[0]
    gaps = (np.arange(512) - rng.integers(512, size=(100, 1))) % 512 < 150
    X[rng.random(X.shape) < 0.32 if pattern == "scattered" else gaps] = np.nan
    mixture = build_estimator(model, max_iter=12).fit(X)
    learned = mixture.model_.variances[np.argsort(-mixture.model_.variances[:, 1])]
    np.testing.assert_allclose((learned / model.variances)[:, 1:].reshape(2, 4, 64).mean(axis=2), 1, atol=0.2)
    assert np.isfinite(mixture.score(X))


@pytest.mark.parametrize("options", [{}, {"mean": "free"}, {"density": 0.5}])
def test_partial_fit_approaches_batch_fit(rng, options):
    X = make_random_walks(rng, 8000)
    batch_fit, online_fit = (CirculantMixture(4, random_state=0, **options) for _ in range(2))
    for batch in [np.zeros((10, 12)), *np.split(X, 40), X[:1], np.full((2, 12), np.nan)]:
        online_fit.partial_fit(batch)
    assert online_fit.score(X) > batch_fit.fit(X).score(X) - 0.1


def test_partial_fit_adds_variance_at_previously_zero_frequency(rng):
    X = rng.normal(size=(200, 8))
    mixture = CirculantMixture(2, random_state=0).partial_fit(X - X.mean(axis=1, keepdims=True))
    assert not mixture.spectra_[:, 0].any()
    assert (mixture.partial_fit(X).spectra_[:, 0] > 0.1).all()


@pytest.mark.parametrize("mean", ["zero", "free"])
def test_score_float32_with_offset_matches_float64(rng, mean):
    X = (make_random_walks(rng, 2000, 16) + 1e4).astype(np.float32)
    single, double = (CirculantMixture(4, (4, 4), mean=mean, random_state=0).fit(x) for x in (X, X.astype(float)))
    np.testing.assert_allclose(single.score_samples(X), single.score_samples(X.astype(float)), atol=2e-3)
    assert single.score(X) == pytest.approx(double.score(X.astype(float)), abs=0.01)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("mean", ["zero", "free"])
def test_fit_is_scale_equivariant(rng, mean, scale):
    X = make_random_walks(rng, 500).astype(np.float32)
    plain, scaled = (CirculantMixture(3, mean=mean, random_state=0).fit(x) for x in (X, X * scale))
    np.testing.assert_allclose(scaled.spectra_, plain.spectra_ * scale**2, rtol=1e-3)
    assert scaled.score(X * scale) == pytest.approx(plain.score(X) - 12 * np.log(scale), abs=1e-3)


@pytest.mark.parametrize("mean", ["zero", "free"])
def test_score_ignores_frequency_without_variance(rng, mean):
    X = (make_random_walks(rng, 500) + 100).astype(np.float32)
    X -= X.mean(axis=1, keepdims=True)
    mixture = CirculantMixture(3, mean=mean, random_state=0).fit(X)
    assert not mixture.spectra_[:, 0].any()
    np.testing.assert_allclose(mixture.score_samples(X + 1.0), mixture.score_samples(X), atol=1e-3)
    np.testing.assert_allclose(mixture.to_sklearn().score_samples(X), mixture.score_samples(X), atol=1e-3)


def make_degenerate_inputs(rng):
    band_limited = np.fft.irfft(np.fft.rfft(rng.normal(size=(60, 16)))[:, :3], 16)
    half_zero = rng.normal(size=(60, 16)) * (np.arange(60) % 2)[:, None]
    tone = np.sin(2 * np.pi * np.arange(16) / 4 + rng.uniform(0, 6, (60, 1)))
    duplicates = np.tile(rng.normal(size=(2, 16)), (30, 1))
    return band_limited, half_zero, tone, duplicates, duplicates[::2], np.zeros((60, 16)), np.full((60, 16), 0.7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"mean": "free"}, {"density": 0.2}, {"reconstruction_sigma": 1e-30}])
def test_fit_stays_finite_on_degenerate_rows(rng, options, dtype):
    probe = np.vstack([rng.normal(size=(2, 16)) * 1e20, np.r_[np.nan, np.ones(15)]]).astype(dtype)
    for X in make_degenerate_inputs(rng):
        for missing_fraction in (0, 0.1):
            X = np.where(rng.random(X.shape) < missing_fraction, np.nan, X).astype(dtype)
            mixture = CirculantMixture(4, max_iter=10, random_state=0, **options).fit(X).partial_fit(X)
            for result in (mixture.score_samples(X), mixture.predict_proba(probe), mixture.filters_, mixture.bic(X)):
                assert np.isfinite(result).all()


@pytest.mark.parametrize("mean", ["zero", "free"])
def test_fit_leaves_no_empty_component(rng, mean):
    X = make_random_walks(rng, 3000, 64) * (rng.random((3000, 1)) < 0.9)
    assert CirculantMixture(60, (8, 8), mean=mean, random_state=0).fit(X).weights_.min() * len(X) > 0.9


def test_fit_is_independent_of_thread_count_and_memory_layout(rng):
    X = make_random_walks(rng, 9000).astype(np.float32)
    noncontiguous = np.asfortranarray(X).astype(">f4")
    noncontiguous.flags.writeable = False
    single_threaded, multithreaded = (
        CirculantMixture(5, max_iter=5, random_state=0, n_jobs=n).fit(x) for n, x in ((1, X), (3, noncontiguous))
    )
    np.testing.assert_array_equal(single_threaded.spectra_, multithreaded.spectra_)
    np.testing.assert_array_equal(single_threaded.score_samples(X), multithreaded.score_samples(noncontiguous))


@pytest.mark.parametrize("missing_fraction", [0, 0.15])
@pytest.mark.parametrize("has_means", [False, True])
def test_fit_recovers_asymmetric_spectra_of_complex_rows(rng, has_means, missing_fraction):
    spectra = np.exp(1.5 * rng.normal(size=(2, 3, 4)))
    means = (rng.normal(size=(2, 12)) + 1j * rng.normal(size=(2, 12))) * has_means
    labels = (rng.random(8000) < 0.3).astype(int)
    white = (rng.normal(size=(8000, 3, 4)) + 1j * rng.normal(size=(8000, 3, 4))) / np.sqrt(2)
    X = np.fft.ifft2(white * np.sqrt(spectra[labels]), norm="ortho").reshape(-1, 12) + means[labels]
    X[rng.random(X.shape) < missing_fraction] = np.nan
    mixture = CirculantMixture(2, (3, 4), mean="free" if has_means else "zero", tol=1e-5, random_state=0)
    order = np.argsort(-mixture.fit(X.astype(np.complex64)).weights_)
    np.testing.assert_allclose(mixture.spectra_[order], spectra, rtol=0.15)
    np.testing.assert_allclose(mixture.means_[order], means, atol=0.2)
    assert mixture.partial_fit(X).score(X) > mixture.lower_bounds_[-2] - 0.01


def test_fit_subtracts_known_noise_from_complex_rows(rng):
    X = rng.normal(size=(5000, 6)) + 1j * rng.normal(size=(5000, 6))
    np.testing.assert_allclose(CirculantMixture().fit(X, noise=0.5).spectra_, 1.5, rtol=0.08)


@pytest.mark.parametrize("seed", range(4))
def test_fit_separates_narrowband_complex_components_in_noise(seed):
    spectra = 1 + 10 * np.exp(-(((np.arange(32) - np.array([[4], [11], [17], [27]])) / 1.8) ** 2))
    true_mixture = CirculantMixture.from_parameters([4, 3, 2, 1], spectra, is_complex=True)
    X = true_mixture.set_params(random_state=seed).sample(3000)[0]
    assert CirculantMixture(4, random_state=seed).fit(X).score(X) > true_mixture.score(X) - 0.02
