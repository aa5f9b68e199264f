"""The mixtures beside scikit-learn's `GaussianMixture`, cplx-gmm and each other."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.fft
from sklearn.mixture import GaussianMixture

import circlet
from benchmarks.common import measure_process, measure_time, print_table, read_images, sample_patches
from circlet.data.batches import PatchMatrix
from circlet.dsp.transforms import get_transform
from circlet.mixture.em import EMConfig, iter_em_steps
from circlet.mixture.likelihood import Likelihood
from circlet.utils.parallel import resolve_thread_count

N_COMPONENTS = 200
OPTIONS_BY_VARIANT = {
    "default": {},
    "reflect": {"boundary": "reflect"},
    "reflect, free means": {"boundary": "reflect", "mean": "free"},
}

LARGE_FIT_SCRIPT = """
import sys, circlet
from pathlib import Path
from benchmarks.common import read_images
data_directory, path, density, n_patches, max_iter = sys.argv[1:]
mixture = circlet.CirculantMixture(200, (64, 64), density=float(density), max_iter=int(max_iter), random_state=0)
circlet.save(mixture.fit_signals(read_images(Path(data_directory), "train400"), n_patches=int(n_patches)), path)
"""
FIRST_RUN_SCRIPT = """
import time, circlet, numpy as np
X = np.random.default_rng(0).standard_normal((2000, 64), np.float32)
mixture = circlet.CirculantMixture(8, (8, 8), max_iter=2)
start = time.process_time()
mixture.fit(X).score_samples(X)
print(time.process_time() - start)
"""


def run(data_directory: Path, quick: bool) -> None:
    """Print all tables."""
    n_patches = 10_000 if quick else 100_000
    X = load_patches(data_directory, "train400", (8, 8), n_patches)
    test_rows = load_patches(data_directory, "bsd68", (8, 8), n_patches)
    benchmark_iterations(X)
    benchmark_fits(X, test_rows)
    benchmark_baseline_fit(X, test_rows)
    benchmark_large_patches(data_directory, quick)
    benchmark_other_shapes(data_directory, quick)
    benchmark_missing_samples(test_rows[: max(n_patches // 50, N_COMPONENTS)])
    benchmark_channel_estimation(n_patches // 10)
    compare_covariance_structures(data_directory, n_patches // 5)
    benchmark_first_run()


def load_patches(data_directory: Path, name: str, shape: tuple[int, ...], n_patches: int) -> np.ndarray:
    """Return float32 patches in 0..1, with their means subtracted."""
    return sample_patches(read_images(data_directory, name), shape, n_patches) / 255


def compute_dct(X: np.ndarray) -> np.ndarray:
    """Drop frequency zero, which is always 0: scikit-learn would gain 6 nats from its regularized variance."""
    return np.ascontiguousarray(get_transform((8, 8), "reflect").apply_forward(X)[:, 1:])


def time_iteration(X: np.ndarray, shape: tuple[int, ...], n_components: int, n_threads: int, **options: str) -> float:
    """Return the seconds of circlet's fastest of five EM iterations."""
    config = EMConfig(n_components, shape, tol=0, **options)
    steps = iter_em_steps(PatchMatrix(X, n_threads), config, np.random.default_rng(0))
    next(steps)
    return measure_time(lambda: next(steps), 5, n_threads)[0]


def time_baseline_iteration(
    X: np.ndarray, n_components: int, covariance_type: str, n_threads: int
) -> tuple[float, GaussianMixture]:
    """Time scikit-learn's E and M steps, without the initialization and the final E step that `fit` adds.

    The fastest of three counts: a step that first touches its large temporaries can take five times as long.
    """
    baseline = GaussianMixture(n_components, covariance_type=covariance_type, max_iter=1, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        baseline.fit(X[: 25 * n_components])
    return measure_time(lambda: baseline._m_step(X, baseline._e_step(X)[1]), 3, n_threads, warm_up=False)[0], baseline


def measure_peak_megabytes(function: Callable[[], object]) -> float:
    """Return the peak memory that `function` allocates."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def benchmark_iterations(X: np.ndarray) -> None:
    """Time one EM iteration. The full-covariance baseline, which is linear in the rows, runs on a twentieth of them."""
    rows = []
    coefficients = compute_dct(X)
    for n_threads in sorted({1, resolve_thread_count(-1)}):
        diagonal = time_baseline_iteration(coefficients, N_COMPONENTS, "diag", n_threads)[0]
        full = 20 * time_baseline_iteration(coefficients[::20], N_COMPONENTS, "full", n_threads)[0]
        for name, options in OPTIONS_BY_VARIANT.items():
            seconds = time_iteration(X, (8, 8), N_COMPONENTS, n_threads, **options)
            rows.append([name, n_threads, 1e3 * seconds, diagonal, diagonal / seconds, full, full / seconds])
    header = ["mixture", "threads", "ms", "diagonal, s", "ratio", "full, s", "ratio"]
    print_table(f"One EM iteration, {len(X):,} 8x8 patches, {N_COMPONENTS} components", header, rows)


def benchmark_fits(X: np.ndarray, test_rows: np.ndarray) -> None:
    """Time complete default fits on one thread."""
    rows = []
    for name, options in OPTIONS_BY_VARIANT.items():
        mixture = circlet.CirculantMixture(N_COMPONENTS, (8, 8), random_state=0, n_jobs=1, max_iter=1, **options)
        megabytes = measure_peak_megabytes(partial(mixture.fit, X))
        seconds = measure_time(partial(mixture.set_params(max_iter=100).fit, X), 1, warm_up=False)[0]
        rows.append([name, seconds, mixture.n_iter_, f"{mixture.score(test_rows):.2f}", megabytes])
    print_table("A complete fit", ["mixture", "s", "iterations", "test nats per patch", "peak MB"], rows)


def benchmark_baseline_fit(X: np.ndarray, test_rows: np.ndarray) -> None:
    """Time scikit-learn's complete diagonal fit on one thread."""
    baseline = GaussianMixture(N_COMPONENTS, covariance_type="diag", random_state=0)
    with warnings.catch_warnings(action="ignore"):
        seconds = measure_time(partial(baseline.fit, compute_dct(X)), 1, warm_up=False)[0]
    row = [seconds, baseline.n_iter_, f"{baseline.score(compute_dct(test_rows)):.2f}"]
    print_table("scikit-learn's complete diagonal fit", ["s", "iterations", "test nats per patch"], [row])


def benchmark_large_patches(data_directory: Path, quick: bool) -> None:
    """Fit dense and sparse mixtures of 64x64 patches, each in its own process."""
    n_patches, max_iter = (4000, 3) if quick else (50_000, 100)
    test_rows = 255 * load_patches(data_directory, "bsd68", (64, 64), 4096)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.npz"
        for density in (1.0, 0.1):
            arguments = [data_directory, path, density, n_patches, max_iter]
            seconds, megabytes = measure_process([sys.executable, "-c", LARGE_FIT_SCRIPT, *arguments])
            mixture = circlet.load(path)
            likelihood = Likelihood(mixture.model_)
            features = likelihood.encoder.encode(test_rows, np.ones(len(test_rows))).features
            posterior_seconds = measure_time(partial(likelihood.components.compute_posterior, features), 5)[0]
            score = mixture.score(test_rows) / test_rows.shape[1]
            kilobytes = path.stat().st_size / 1e3
            rows.append([density, seconds, megabytes, kilobytes, 1e6 * posterior_seconds / len(test_rows), score])
    header = ["density", "process, s", "peak MB", "file, kB", "µs per periodogram", "test nats per pixel"]
    print_table(f"{n_patches:,} 64x64 patches by fit_signals, {N_COMPONENTS} components", header, rows)


def benchmark_other_shapes(data_directory: Path, quick: bool) -> None:
    """Time other shapes and sizes beside scikit-learn's diagonal mixture, on one thread."""
    import soundfile
    import tifffile

    audio = soundfile.read(data_directory / "audio/music/danzi_wind_quintet_op67_3.flac", dtype="float32")[0]
    volume = tifffile.imread(data_directory / "volumes/cells3d_nuclei.tif") / np.float32(65535)
    images = [image / 255 for image in read_images(data_directory, "bsd68")]
    cases = [
        (audio, (63,), 50_000, 32, np.float32),
        (audio, (1024,), 10_000, 64, np.float32),
        (images, (7, 7), 50_000, 64, np.float32),
        (images, (8, 8), 50_000, 64, np.float64),
        (images, (16, 16), 20_000, 64, np.float32),
        (volume, (4, 5, 5), 20_000, 64, np.float32),
        (images, (8, 8), 500_000, 8, np.float32),
    ]
    rows = []
    for signals, shape, n_patches, n_components, dtype in cases:
        X = sample_patches(signals, shape, n_patches // (10 if quick else 1), 1).astype(dtype)
        baseline_seconds, baseline = time_baseline_iteration(X, n_components, "diag", 1)
        seconds = time_iteration(X, shape, n_components, 1)
        mixture = circlet.CirculantMixture(n_components, shape, max_iter=3, random_state=0, n_jobs=1).fit(X)
        row = ["x".join(map(str, shape)), len(X), n_components, dtype.__name__, baseline_seconds / seconds]
        row += [measure_scoring_ratio(baseline, mixture, method, X) for method in ("score_samples", "predict_proba")]
        row.append(measure_scoring_ratio(baseline, mixture, "score_samples", X[:1]))
        rows.append([*row, 1e6 * measure_time(partial(mixture.denoise, X, float(X.var()) / 10), 1)[0] / len(X)])
    header = ["patch", "rows", "components", "dtype", "EM ratio", "score_samples ratio", "predict_proba ratio"]
    print_table("Other shapes", [*header, "one row ratio", "denoise, µs per row"], rows)


def measure_scoring_ratio(
    baseline: GaussianMixture, mixture: circlet.CirculantMixture, method: str, X: np.ndarray
) -> float:
    """Return the baseline's time over circlet's. Both start from patches, so the baseline's includes SciPy's DCT."""
    patches = X.reshape(len(X), *mixture.patch_shape)
    repeats = 2 if len(X) > 1 else 50

    def run_baseline() -> np.ndarray:
        coefficients = scipy.fft.dctn(patches, axes=range(1, patches.ndim), norm="ortho")
        return getattr(baseline, method)(coefficients.reshape(X.shape))

    baseline_seconds = measure_time(run_baseline, repeats, warm_up=False)[0]
    return baseline_seconds / measure_time(partial(getattr(mixture, method), X), repeats)[0]


def benchmark_missing_samples(X: np.ndarray) -> None:
    """Time EM on rows with randomly missing samples."""
    rows = []
    for fraction in (0.05, 0.3):
        missing = np.random.default_rng(0).random(X.shape) < fraction
        seconds = time_iteration(np.where(missing, np.nan, X), (8, 8), N_COMPONENTS, 1)
        m = missing.sum(axis=1)
        e_step_flops = 2 * N_COMPONENTS * np.sum((m > 0) * (m**3 / 6 + (m + 2) * X.shape[1]))
        rows.append([fraction, 1e6 * seconds / len(X), e_step_flops / seconds / 1e9])
    print_table("EM with missing samples, 8x8, 200 components", ["fraction", "µs per row", "E step GFLOP/s"], rows)


def simulate_channels(n_channels: int, rng: np.random.Generator, n_antennas: int = 64) -> np.ndarray:
    """Return unit-power channels of a half-wavelength linear array: one cluster of 20 rays with a 2° Laplace spread."""
    angles = rng.uniform(-60, 60, (n_channels, 1)) + rng.laplace(0, 2 / np.sqrt(2), (n_channels, 20))
    gains = rng.normal(size=(n_channels, 40)).view(complex) / np.sqrt(40)
    phase_steps = np.exp(1j * np.pi * np.sin(np.radians(angles)))
    channels = np.empty((n_channels, n_antennas), complex)
    for antenna in range(n_antennas):
        channels[:, antenna] = gains.sum(axis=1)
        gains *= phase_steps
    return channels


def benchmark_channel_estimation(n_channels: int, n_components: int = 32, noise_variance: float = 1.0) -> None:
    """Compare with cplx-gmm's circulant mixture. Both models' parameters go through the same Wiener filter."""
    rng = np.random.default_rng(0)
    training = simulate_channels(n_channels, rng)
    test = simulate_channels(5000, rng)
    observed = test + rng.normal(0, np.sqrt(noise_variance / 2), (len(test), 2 * test.shape[1])).view(complex)

    def compute_nmse(mixture: circlet.CirculantMixture) -> float:
        errors = mixture.denoise(observed, noise_variance) - test
        return float(10 * np.log10(np.mean(np.abs(errors) ** 2) / np.mean(np.abs(test) ** 2)))

    def fit_circlet(dtype: type, seed: int) -> tuple[float, int, float]:
        mixture = circlet.CirculantMixture(n_components, random_state=seed, n_jobs=1)
        seconds = measure_time(partial(mixture.fit, training.astype(dtype)), 1, warm_up=seed == 0)[0]
        return seconds, mixture.n_iter_, compute_nmse(mixture)

    def fit_baseline(seed: int) -> tuple[float, int, float]:
        from cplx_gmm import GaussianMixtureCplx

        baseline = GaussianMixtureCplx(n_components, covariance_type="circulant", zero_mean=True, random_state=seed)
        with warnings.catch_warnings(action="ignore"):
            seconds = measure_time(partial(baseline.fit, training), 1, warm_up=False)[0]
        dft = scipy.fft.fft(np.eye(test.shape[1]), norm="ortho")
        spectra = np.diagonal(dft @ baseline.covariances_ @ dft.conj().T, axis1=1, axis2=2).real
        converted = circlet.CirculantMixture.from_parameters(baseline.weights_, spectra, is_complex=True)
        return seconds, baseline.n_iter_, compute_nmse(converted)

    methods = {f"circlet, {dtype.__name__}": partial(fit_circlet, dtype) for dtype in (np.complex128, np.complex64)}
    if find_spec("cplx_gmm"):
        methods["cplx-gmm"] = fit_baseline
    rows = []
    for name, fit in methods.items():
        results = np.array([fit(seed) for seed in range(3)])
        rows.append([name, *results.mean(axis=0).tolist(), float(np.ptp(results[:, -1]))])
    title = f"Channel estimation at 0 dB, {n_channels:,} channels of 64 antennas, {n_components} components"
    print_table(title, ["model", "fit, s", "iterations", "NMSE, dB", "its range over 3 seeds"], rows)


def compare_covariance_structures(data_directory: Path, n_patches: int, n_components: int = 8) -> None:
    """Compare the circulant, Toeplitz and full mixtures on image patches and on a vibration signal."""
    vibration = np.load(data_directory / "signals/bearing_outer_race_48828hz.npy")
    image_sets = [read_images(data_directory, name) for name in ("train400", "bsd68")]
    for title, shape, signal_sets in ("Images", (8, 8), image_sets), ("Bearing", (32,), np.array_split(vibration, 2)):
        training, test = (sample_patches(signals, shape, n_patches) for signals in signal_sets)
        noise_sigma = 25.0 if len(shape) > 1 else float(test.std())
        noisy = test + np.random.default_rng(0).normal(0, noise_sigma, test.shape)
        noisy -= noisy.mean(axis=1, keepdims=True) * (len(shape) > 1)
        sigma = 0.03 * float(training.std())
        options = {"n_components": n_components, "patch_shape": shape, "random_state": 0, "n_jobs": 1}
        estimators = {
            "circulant, constrained": circlet.CirculantMixture(reconstruction_sigma=sigma, **options),
            "Toeplitz, constrained": circlet.ToeplitzMixture(reconstruction_sigma=sigma, **options),
            "reflect, constrained": circlet.CirculantMixture(boundary="reflect", reconstruction_sigma=sigma, **options),
            "full": circlet.FourierMixture(**options),
        }
        rows = []
        for name, estimator in estimators.items():
            start = time.process_time()
            estimator.fit(training)
            seconds = time.process_time() - start
            error = np.mean((estimator.denoise(noisy, noise_sigma**2) - test) ** 2)
            gain = float(10 * np.log10(np.mean((noisy - test) ** 2) / error))
            rows.append([name, estimator.model_.n_parameters, f"{estimator.score(test):.2f}", gain, seconds])
        header = ["covariance", "parameters", "test nats per patch", "denoising gain, dB", "fit, CPU s"]
        print_table(f"{title}: {n_patches:,} patches of {shape}, {n_components} components", header, rows)


def benchmark_first_run() -> None:
    """Time the first fit and score of a process whose Numba cache is empty."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_RUN_SCRIPT], env=environment))
    print_table("First fit and score", ["CPU s"], [[seconds]])
