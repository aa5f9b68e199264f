import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.signal
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from circlet import CirculantMixture, FourierMixture, ToeplitzMixture
from circlet.mixture.toeplitz import FilterMixture
from circlet.utils.progress import use_progress_reporter


def make_rows(rng, n_rows=600, n_features=12):
    return rng.normal(size=(n_rows, n_features)).cumsum(axis=1) * rng.choice([1, 6], (n_rows, 1))


def compute_log_joint(X, weights, means, covariances):
    densities = [multivariate_normal(mean, S).logpdf(X) for mean, S in zip(means, covariances, strict=True)]
    return np.log(weights) + np.stack(densities, axis=1)


def build_toeplitz_covariance(taps, patch_shape, sigma):
    """Return the covariance from the definition: convolve, correlate, and subtract from the patch."""
    impulses = np.eye(np.prod(patch_shape)).reshape(-1, *patch_shape)
    residuals = [x - scipy.signal.correlate(scipy.signal.convolve(x, taps), taps, mode="valid") for x in impulses]
    matrix = np.reshape(residuals, (len(impulses), -1))
    return sigma**2 * np.linalg.inv(matrix @ matrix.T)


def test_fourier_mixture_matches_sklearn_on_the_samples(rng):
    X = make_rows(rng) + 5
    mixture = FourierMixture(2, (3, 4), reg_covar=1e-12, tol=1e-10, random_state=0).fit(X)
    expected = GaussianMixture(2, reg_covar=0, tol=1e-10, means_init=mixture.means_, weights_init=mixture.weights_)
    expected.set_params(precisions_init=np.array([np.eye(12) / S.max() for S in mixture.covariances_])).fit(X)
    np.testing.assert_allclose(mixture.covariances_, expected.covariances_, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(mixture.score_samples(X), expected.score_samples(X), atol=1e-3)
    assert mixture.lower_bound_ == pytest.approx(expected.lower_bound_)
    assert mixture.bic(X) == pytest.approx(expected.bic(X))


def test_fourier_mixture_attributes_are_in_the_dft_basis(rng):
    X = make_rows(rng) + np.arange(12)
    mixture = FourierMixture(1, (3, 4), reg_covar=1e-12).fit(X)
    spectra = np.fft.fft2(X.reshape(-1, 3, 4), norm="ortho").reshape(-1, 12)
    np.testing.assert_allclose(mixture.fourier_means_[0], spectra.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(mixture.fourier_covariances_[0], np.cov(spectra.T, bias=True), atol=1e-7)
    circulant = CirculantMixture(1, (3, 4), mean="free").fit(X)
    np.testing.assert_allclose(mixture.to_circulant().score_samples(X), circulant.score_samples(X))


@pytest.mark.parametrize("estimator_class", [FourierMixture, ToeplitzMixture])
@pytest.mark.parametrize("remove_mean", [False, True])
def test_dense_mixture_matches_dense_gaussians(rng, estimator_class, remove_mean):
    basis = scipy.linalg.null_space(np.ones((1, 12))) if remove_mean else np.eye(12)
    X = make_rows(rng) @ basis @ basis.T
    mixture = estimator_class(2, (3, 4), max_iter=10, random_state=0).fit(X)
    assert np.diff(mixture.lower_bounds_).min() > -1e-6
    covariances = mixture.covariances_
    if estimator_class is ToeplitzMixture:
        covariances = [build_toeplitz_covariance(f, (3, 4), mixture.reconstruction_sigma_) for f in mixture.filters_]
    Y = X @ basis
    means = mixture.means_ @ basis
    covariances = basis.T @ np.array(covariances) @ basis
    expected = compute_log_joint(Y, mixture.weights_, means, covariances)
    np.testing.assert_allclose(mixture.score_samples(X), logsumexp(expected, axis=1), rtol=1e-7)
    np.testing.assert_allclose(mixture.predict_proba(X), softmax(expected, axis=1), atol=1e-6)
    noise = 2 * np.eye(basis.shape[1])
    posterior = softmax(compute_log_joint(Y, mixture.weights_, means, covariances + noise), axis=1)
    estimates = [m + (Y - m) @ np.linalg.solve(S + noise, S) for m, S in zip(means, covariances, strict=True)]
    offset = 3 * remove_mean
    expected_estimates = np.einsum("nc,cnf->nf", posterior, estimates) @ basis.T + offset
    np.testing.assert_allclose(mixture.denoise(X + offset, 2.0), expected_estimates, atol=1e-5)
    np.testing.assert_allclose(mixture.denoise(X, 0), X, atol=1e-9)
    rows, labels = mixture.sample(20_000)
    np.testing.assert_allclose(np.cov((rows[labels == 0] @ basis).T), covariances[0], atol=0.08 * covariances[0].max())


@pytest.mark.parametrize("remove_mean", [False, True])
def test_toeplitz_m_step_reaches_generic_optimizer(rng, remove_mean):
    basis = scipy.linalg.null_space(np.ones((1, 10))) if remove_mean else np.eye(10)
    X = scipy.signal.lfilter([1], [1, -1.2, 0.6], rng.normal(size=5000)).reshape(-1, 10) @ basis @ basis.T
    mixture = ToeplitzMixture(filter_shape=(3,), reconstruction_sigma=0.5, tol=1e-7, random_state=0).fit(X)

    def compute_cost(taps):
        covariance = basis.T @ build_toeplitz_covariance(taps, (10,), 0.5) @ basis
        return -multivariate_normal(cov=covariance).logpdf(X @ basis).mean()

    optimum = scipy.optimize.minimize(compute_cost, [0.5, 0.2, -0.1], method="Nelder-Mead")
    assert mixture.score(X) == pytest.approx(-optimum.fun, abs=1e-3)


def test_toeplitz_mixture_recovers_true_filters(rng):
    filters = np.array([[[0.6, 0.3], [0, 0]], [[0.5, 0], [-0.3, 0.15]]])
    true_mixture = ToeplitzMixture.from_model(FilterMixture((4, 4), np.array([0.7, 0.3]), filters, 1.0))
    X = true_mixture.set_params(random_state=0).sample(6000)[0]
    mixture = ToeplitzMixture(2, (4, 4), filter_shape=(2, 2), reconstruction_sigma=1.0, random_state=0).fit(X)
    for taps, expected in zip(mixture.filters_[np.argsort(-mixture.weights_)], filters, strict=True):
        autocorrelation = scipy.signal.correlate(taps, taps)
        np.testing.assert_allclose(autocorrelation, scipy.signal.correlate(expected, expected), atol=0.02)
    assert mixture.score(X) > CirculantMixture(2, (4, 4), reconstruction_sigma=1.0, random_state=0).fit(X).score(X)


def test_toeplitz_fit_signals_resumes_from_checkpoint(rng, tmp_path):
    def interrupt_learning(items, total, label):
        for index, item in enumerate(items):
            if index == 2:
                raise KeyboardInterrupt
            yield item

    signal = make_rows(rng, 40).ravel()
    mixture = ToeplitzMixture(2, (6,), max_iter=4, tol=0, random_state=0)
    expected = mixture.fit_signals(signal).filters_
    with use_progress_reporter(interrupt_learning), pytest.raises(KeyboardInterrupt):
        mixture.fit_signals(signal, checkpoint=tmp_path / "run.npz")
    assert (tmp_path / "run.npz").exists()
    np.testing.assert_allclose(mixture.fit_signals(signal, checkpoint=tmp_path / "run.npz").filters_, expected)


@pytest.mark.parametrize("estimator_class", [FourierMixture, ToeplitzMixture])
def test_dense_mixture_is_scale_equivariant_and_finite_on_degenerate_rows(rng, estimator_class):
    X = make_rows(rng, 200, 6)
    mixture = estimator_class(2, max_iter=2, random_state=0)
    expected = mixture.fit(X).score(X) - 6 * np.log(1e-12)
    assert mixture.fit(X * 1e-12).score(X * 1e-12) == pytest.approx(expected, abs=1e-3)
    for rows in np.zeros((20, 6)), np.full((20, 6), 0.7), np.tile(X[:2], (10, 1)), X[:20] + 1e7:
        assert np.isfinite(mixture.fit(rows).score_samples(X)).all()
        assert np.isfinite(mixture.denoise(X, 1.0)).all()


@pytest.mark.parametrize(
    ("estimator", "X", "message"),
    [
        (FourierMixture(), np.full((9, 4), np.nan), "NaN"),
        (FourierMixture(reg_covar=-1), np.ones((9, 4)), "reg_covar"),
        (FourierMixture(), np.ones((2, 10_000)), "limit"),
        (ToeplitzMixture(), np.full((9, 4), np.nan), "NaN"),
        (ToeplitzMixture(filter_shape=(5,)), np.ones((9, 4)), "filter_shape"),
        (ToeplitzMixture(filter_shape=(2, 2)), np.ones((9, 4)), "filter_shape"),
        (ToeplitzMixture(reconstruction_sigma=0), np.ones((9, 4)), "reconstruction_sigma"),
        (ToeplitzMixture(), np.ones((2, 2000)), "limit"),
    ],
)
def test_dense_mixture_error_names_invalid_input(estimator, X, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


def test_fourier_mixture_recovers_true_mixture_of_mean_free_patches(rng):
    centering = np.eye(9) - 1 / 9
    roots = [centering @ rng.normal(size=(9, 9)) * scale * 0.6 ** np.arange(9) for scale in (1, 3)]
    covariances = [root @ root.T for root in roots]
    X, clean = (np.vstack([rng.normal(size=(n, 9)) @ root.T for root in roots]) for n in (3000, 1000))
    mixture = FourierMixture(2, (3, 3), random_state=0).fit(X)
    expected = np.logaddexp(*(multivariate_normal(cov=S, allow_singular=True).logpdf(clean) for S in covariances))
    assert mixture.score(clean) == pytest.approx(expected.mean() - np.log(2), abs=0.05)
    assert mixture.score(clean) > CirculantMixture(2, (3, 3), random_state=0).fit(X).score(clean) + 1
    assert mixture.model_.n_parameters == 1 + 2 * (8 + 36)

    noisy = clean + rng.normal(size=clean.shape) @ centering
    posterior = softmax(compute_log_joint(noisy, [0.5, 0.5], np.zeros((2, 9)), covariances + np.eye(9)), axis=1)
    estimates = [noisy @ np.linalg.solve(S + np.eye(9), S) for S in covariances]
    optimum = np.einsum("nc,cnf->nf", posterior, estimates)
    assert np.sum((mixture.denoise(noisy + 7, 1.0) - 7 - optimum) ** 2) < 1e-3 * np.sum(optimum**2)
