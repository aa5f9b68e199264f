import numpy as np
import pytest
import scipy.fft
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from circlet import CirculantMixture
from circlet.dsp.transforms import get_transform
from circlet.mixture.gaussians import DiagonalGaussians
from circlet.mixture.likelihood import Likelihood
from circlet.mixture.model import Mixture, pack_spectra
from circlet.mixture.wiener import WienerFilter

SHAPES = [(1,), (7,), (8,), (4, 5), (6, 6), (2, 3, 4)]
VARIANTS = pytest.mark.parametrize(
    ("boundary", "has_means"), [("periodic", False), ("periodic", True), ("reflect", False), ("reflect", True)]
)


def make_random_model(rng, shape, boundary, has_means, n_components=3):
    transform = get_transform(shape, boundary)
    variances = 5 * np.exp(rng.normal(size=(n_components, transform.n_bins)))
    means = 2 * rng.normal(size=(n_components, transform.size)) + 3 if has_means else None
    return Mixture(shape, boundary, rng.dirichlet(np.full(n_components, 5)), variances, means=means)


def build_unitary_matrix(shape, boundary):
    """Return the DFT or DCT matrix from SciPy."""
    size = np.prod(shape)
    transform = scipy.fft.fftn if boundary == "periodic" else scipy.fft.dctn
    return (
        transform(np.eye(size).reshape(size, *shape), axes=range(1, len(shape) + 1), norm="ortho").reshape(size, -1).T
    )


def compute_dense_moments(model):
    F = build_unitary_matrix(model.patch_shape, model.boundary)
    covariances = np.array([(F.conj().T * v.ravel() @ F).real for v in model.spectra])
    return np.zeros(covariances.shape[:2]) if model.means is None else model.means, covariances


def compute_log_joint(model, X, observed=slice(None), noise=0):
    gaussians = [
        multivariate_normal(m[observed], (S + noise)[observed][:, observed])
        for m, S in zip(*compute_dense_moments(model), strict=True)
    ]
    return np.log(model.weights) + np.stack([np.atleast_1d(g.logpdf(X[:, observed])) for g in gaussians], axis=1)


@VARIANTS
@pytest.mark.parametrize("shape", [*SHAPES, (17, 18)])
def test_log_density_matches_dense_gaussian(rng, shape, boundary, has_means):
    model = make_random_model(rng, shape, boundary, has_means)
    X = model.draw_samples(70, rng)[0]
    mixture = CirculantMixture.from_model(model)
    expected = compute_log_joint(model, X)
    np.testing.assert_allclose(mixture.score_samples(X), logsumexp(expected, axis=1), rtol=1e-10)
    np.testing.assert_allclose(mixture.predict_proba(X), softmax(expected, axis=1), atol=1e-9)
    np.testing.assert_allclose(mixture.score_samples(X.astype(np.float32)), logsumexp(expected, axis=1), rtol=1e-5)
    np.testing.assert_allclose(mixture.to_sklearn().score_samples(X), logsumexp(expected, axis=1), rtol=1e-10)
    np.testing.assert_allclose(mixture.to_sklearn().covariances_, compute_dense_moments(model)[1], atol=1e-10)


@pytest.mark.parametrize("shape", [(5,), (2, 4)])
def test_transform_preserves_dense_gaussian_density(rng, shape):
    size = np.prod(shape)
    F = build_unitary_matrix(shape, "periodic")
    H = get_transform(shape).matrix
    root = rng.normal(size=(size, 2 * size))
    mean, x = rng.normal(size=(2, size))
    covariance = root @ root.T
    covariance_dft = F @ covariance @ F.conj().T
    distance_dft = F @ (x - mean)
    energy = (distance_dft.conj() @ np.linalg.solve(covariance_dft, distance_dft)).real
    in_space = multivariate_normal(mean, covariance).logpdf(x)
    assert -(energy + np.linalg.slogdet(2 * np.pi * covariance_dft)[1]) / 2 == pytest.approx(in_space)
    assert multivariate_normal(H @ mean, H @ covariance @ H.T).logpdf(H @ x) == pytest.approx(in_space)
    np.testing.assert_allclose(F.conj().T @ covariance_dft @ F, covariance, atol=1e-10)


@pytest.mark.parametrize("peak", [30, 1e9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_density_of_sparse_spectra_matches_dense(rng, peak, dtype):
    variances = np.repeat(rng.uniform(1, 2, (8, 1)), 65, axis=1)
    for row in variances:
        row[rng.choice(65, 4)] *= 10
    variances[:, 0] = 1e8
    variances[3, 20] = peak
    model = Mixture((128,), "periodic", np.full(8, 1 / 8), **pack_spectra(variances))
    X = model.draw_samples(100, rng)[0].astype(dtype)
    powers = np.abs(np.fft.fft(X.astype(float), norm="ortho"))[:, None] ** 2
    expected = logsumexp(-(powers / model.spectra + np.log(2 * np.pi * model.spectra)).sum(axis=2) / 2, axis=1, b=1 / 8)
    likelihood = Likelihood(model)
    np.testing.assert_allclose(likelihood.compute_posterior(X)[0], expected, rtol=1e-4 if dtype == np.float32 else 1e-9)
    assert model.support.dtype == np.uint16
    assert likelihood.components.get_kernel_model(np.dtype(dtype)).sparse is not None


def test_log_density_is_accurate_for_narrow_distant_components(rng):
    means = 1000 * rng.normal(size=(3, 16))
    model = Mixture((16,), "reflect", np.full(3, 1 / 3), np.ones((3, 16)), means=means)
    X = model.draw_samples(100, rng)[0].astype(np.float32)
    expected = logsumexp(compute_log_joint(model, X.astype(float)), axis=1)
    np.testing.assert_allclose(CirculantMixture.from_model(model).score_samples(X), expected, atol=0.01)


@VARIANTS
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_marginals_match_dense_conditioning(rng, shape, boundary, has_means):
    model = make_random_model(rng, shape, boundary, has_means, n_components=11)
    X = model.draw_samples(4, rng)[0]
    weights = rng.uniform(0.5, 2, 4)
    missing = rng.random(X.shape) < 0.4
    missing[:, 1] = False
    missing[0] = False
    likelihood = Likelihood(model)
    F = build_unitary_matrix(shape, boundary)
    log_density, responsibilities = likelihood.compute_posterior(np.where(missing, np.nan, X))
    powers = np.zeros(model.spectra.shape).reshape(11, -1)
    for i, (x, observed) in enumerate(zip(X, ~missing, strict=True)):
        expected = compute_log_joint(model, x[None], observed)[0]
        assert log_density[i] == pytest.approx(logsumexp(expected))
        np.testing.assert_allclose(responsibilities[i], softmax(expected), atol=1e-9)
        for c, (mean, S) in enumerate(zip(*compute_dense_moments(model), strict=True)):
            regression = np.linalg.solve(S[observed][:, observed], S[observed]).T
            distance = regression @ (x - mean)[observed]
            second = np.outer(distance, distance) + S - regression @ S[observed]
            powers[c] += weights[i] * responsibilities[i, c] * np.diag(F @ second @ F.conj().T).real
    sums = likelihood.compute_statistics(likelihood.encoder.encode(np.where(missing, np.nan, X), weights))
    np.testing.assert_allclose(
        sums.second_moments[:, model.transform.bin_indices] * likelihood.encoder.scale**2, powers, atol=1e-6
    )
    assert sums.log_likelihood == pytest.approx(weights @ log_density)


def test_marginals_match_dense_gaussian_for_long_patch(rng):
    model = make_random_model(rng, (1030,), "periodic", False, n_components=1)
    X = model.draw_samples(1, rng)[0]
    X[0, [3, 4, 900]] = np.nan
    assert Likelihood(model).compute_posterior(X)[0] == pytest.approx(
        compute_log_joint(model, X, ~np.isnan(X[0]))[:, 0]
    )


def test_posterior_of_unobserved_row_is_the_prior(rng):
    mixture = CirculantMixture.from_model(make_random_model(rng, (6,), "periodic", True))
    assert mixture.score_samples(np.full((1, 6), np.nan)) == 0
    np.testing.assert_allclose(mixture.predict_proba(np.full((1, 6), np.nan))[0], mixture.weights_)


@VARIANTS
def test_wiener_filter_matches_dense_posterior_mean(rng, boundary, has_means):
    model = make_random_model(rng, (4, 5), boundary, has_means)
    noise = make_random_model(rng, (4, 5), boundary, False, n_components=1)
    X = model.draw_samples(300, rng)[0] + noise.draw_samples(300, rng)[0]
    N = compute_dense_moments(noise)[1][0]
    component_estimates = [
        mean + (X - mean) @ np.linalg.solve(S + N, S) for mean, S in zip(*compute_dense_moments(model), strict=True)
    ]
    expected = np.einsum("nc,cnf->nf", softmax(compute_log_joint(model, X, noise=N), axis=1), component_estimates)
    np.testing.assert_allclose(WienerFilter(model, noise.spectra[0])(X), expected, atol=1e-9)
    np.testing.assert_allclose(WienerFilter(model, 0)(X), X, atol=1e-9)


def test_wiener_filter_preserves_unmodeled_patch_mean(rng):
    X = rng.normal(size=(200, 8))
    estimate = WienerFilter(CirculantMixture(2).fit(X - X.mean(axis=1, keepdims=True)).model_, 1.0)
    np.testing.assert_allclose(estimate(X + 50), estimate(X) + 50)


@VARIANTS
def test_sample_matches_model_moments(rng, boundary, has_means):
    model = make_random_model(rng, (2, 3), boundary, has_means, n_components=2)
    X, labels = CirculantMixture.from_model(model).set_params(random_state=0).sample(40_000)
    np.testing.assert_allclose(np.bincount(labels) / len(X), model.weights, atol=0.01)
    for c, (mean, covariance) in enumerate(zip(*compute_dense_moments(model), strict=True)):
        np.testing.assert_allclose(X[labels == c].mean(axis=0), mean, atol=0.15)
        np.testing.assert_allclose(np.cov(X[labels == c].T), covariance, atol=0.06 * covariance.max())


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
def test_filters_whiten_their_component(rng, boundary):
    from scipy.ndimage import convolve

    model = make_random_model(rng, (5, 3), boundary, False, n_components=1)
    taps = model.filters[0]
    if boundary == "periodic":
        kernel = np.fft.fftshift(taps)
        mode = "wrap"
    else:
        kernel = np.pad(taps, ((4, 0), (2, 0)), mode="reflect")
        mode = "reflect"
    W = np.array([convolve(impulse.reshape(5, 3), kernel, mode=mode).ravel() for impulse in np.eye(15)]).T
    np.testing.assert_allclose(W @ compute_dense_moments(model)[1][0] @ W.T, np.eye(15), atol=1e-10)


@pytest.mark.parametrize("has_means", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_sums_are_unchanged_by_skipping_components(seed, has_means):
    rng = np.random.default_rng(seed)
    n_components = 37
    scales = np.exp(np.linspace(-8, 8, n_components))[:, None]
    variances = scales * np.exp(rng.normal(size=(n_components, 20)))
    means = rng.normal(size=(n_components, 20)) * np.sqrt(scales) * 3 if has_means else np.zeros_like(variances)
    labels = np.sort(rng.integers(n_components, size=1500))[:: rng.choice([-1, 1])]
    z = means[labels] + np.sqrt(variances[labels]) * rng.normal(size=(1500, 20))
    weights = rng.random(1500)
    squares = (z[:, None] - means) ** 2
    scores = -(squares / variances + np.log(2 * np.pi * variances)).sum(axis=2) / 2 - np.log(n_components)
    responsibilities = softmax(scores, axis=1) * weights[:, None]
    components = DiagonalGaussians(
        np.full(n_components, 1 / n_components), variances, np.ones(20), means if has_means else None
    )
    for dtype, rtol in ((np.float64, 1e-10), (np.float32, 1e-3)):
        log_likelihood, counts, _, powers = components.compute_sums(z.astype(dtype), weights)
        assert log_likelihood == pytest.approx(weights @ logsumexp(scores, axis=1), abs=1500 * rtol)
        np.testing.assert_allclose(counts, responsibilities.sum(axis=0), rtol=rtol)
        np.testing.assert_allclose(powers, np.einsum("nc,ncf->cf", responsibilities, squares), rtol=rtol)


def make_complex_mixture(rng, shape, boundary, has_means):
    """Return a complex mixture, and its means and covariance matrices."""
    spectra = 5 * np.exp(rng.normal(size=(3, *shape)))
    means = (rng.normal(size=(3, spectra[0].size)) + 1j * rng.normal(size=(3, spectra[0].size))) * has_means
    mixture = CirculantMixture.from_parameters(
        [0.2, 0.3, 0.5], spectra, means if has_means else None, boundary=boundary, is_complex=True
    )
    F = build_unitary_matrix(shape, boundary)
    return mixture.set_params(random_state=0), means, np.array([F.conj().T * v.ravel() @ F for v in spectra])


def compute_complex_log_joint(weights, means, covariances, x):
    distances = (x - means)[..., None]
    energies = (distances.conj() * np.linalg.solve(covariances, distances)).real.sum(axis=(1, 2))
    return np.log(weights) - energies - np.linalg.slogdet(np.pi * covariances)[1]


@VARIANTS
@pytest.mark.parametrize("shape", [(1,), (7,), (4, 5), (9, 10)])
def test_complex_mixture_matches_dense_gaussian(rng, shape, boundary, has_means):
    mixture, means, covariances = make_complex_mixture(rng, shape, boundary, has_means)
    X = mixture.sample(5)[0]
    expected = np.array([compute_complex_log_joint(mixture.weights_, means, covariances, x) for x in X])
    np.testing.assert_allclose(mixture.score_samples(X), logsumexp(expected, axis=1), rtol=1e-10)
    np.testing.assert_allclose(mixture.score_samples(X.astype(np.complex64)), logsumexp(expected, axis=1), rtol=1e-5)
    np.testing.assert_allclose(mixture.to_sklearn().score_samples(X.view(float)), logsumexp(expected, axis=1))
    noisy_covariances = covariances + 2 * np.eye(X.shape[1])
    for x, estimate in zip(X, mixture.denoise(X, 2.0), strict=True):
        posterior = softmax(compute_complex_log_joint(mixture.weights_, means, noisy_covariances, x))
        estimates = means + (covariances @ np.linalg.solve(noisy_covariances, (x - means)[..., None]))[..., 0]
        np.testing.assert_allclose(estimate, posterior @ estimates, atol=1e-9)


@VARIANTS
@pytest.mark.parametrize("shape", [(7,), (4, 5)])
def test_complex_marginals_match_dense_conditioning(rng, shape, boundary, has_means):
    mixture, means, covariances = make_complex_mixture(rng, shape, boundary, has_means)
    x = mixture.sample(1)[0][0]
    observed = np.arange(len(x)) % 3 == 1
    X = np.where(observed, x, np.nan)[None]
    observed_covariances = covariances[:, observed][:, :, observed]
    expected = compute_complex_log_joint(mixture.weights_, means[:, observed], observed_covariances, x[observed])
    assert mixture.score_samples(X)[0] == pytest.approx(logsumexp(expected))
    likelihood = Likelihood(mixture.model_)
    sums = likelihood.compute_statistics(likelihood.encoder.encode(X, np.ones(1)))
    F = build_unitary_matrix(shape, boundary)
    for c, S in enumerate(covariances):
        regression = S[:, observed] @ np.linalg.inv(observed_covariances[c])
        distance = regression @ (x - means[c])[observed]
        second_moment = np.outer(distance, distance.conj()) + S - regression @ S[observed]
        powers = softmax(expected)[c] * np.diag(F @ second_moment @ F.conj().T).real
        np.testing.assert_allclose(2 * sums.second_moments[c] * likelihood.encoder.scale**2, powers, atol=1e-6)


def test_complex_sample_is_circularly_symmetric(rng):
    mixture, _, covariances = make_complex_mixture(rng, (4,), "periodic", False)
    X, labels = mixture.sample(40_000)
    rows = X[labels == 2]
    tolerance = 0.05 * np.abs(covariances[2]).max()
    np.testing.assert_allclose(rows.T @ rows.conj() / len(rows), covariances[2], atol=tolerance)
    np.testing.assert_allclose(rows.T @ rows / len(rows), 0, atol=tolerance)


@pytest.mark.parametrize("n_rows", [1, 31, 64, 65, 200])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_posterior_of_a_row_is_independent_of_its_batch(rng, n_rows, dtype):
    variances = np.exp(np.linspace(-4, 4, 19))[:, None] * np.exp(rng.normal(size=(19, 21)))
    components = DiagonalGaussians(np.full(19, 1 / 19), variances, np.ones(21))
    features = (np.sqrt(variances[np.sort(rng.integers(19, size=200))]) * rng.normal(size=(200, 21))).astype(dtype)
    log_density, responsibilities = components.compute_posterior(features)
    tail_log_density, tail_responsibilities = components.compute_posterior(features[-n_rows:])
    np.testing.assert_allclose(tail_log_density, log_density[-n_rows:], rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_allclose(tail_responsibilities, responsibilities[-n_rows:], atol=4 * np.finfo(dtype).eps)
