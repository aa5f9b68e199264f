"""The mixture note: each kind of mixture's parameter count, likelihood, fitting time and denoising PSNR."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

import circlet
from benchmarks.common import add_noise, compute_psnr, print_table, read_images, sample_patches
from benchmarks.papers.study import SKLEARN_IMAGES, Study, format_mean_and_range, time_once
from circlet.dsp.patches import choose_stride, map_patches
from circlet.priors.mixture import OVERLAP

SIGMA = 25
N_COMPONENTS = 16
N_SHOWN = 8
OPTIONS_BY_KIND: dict[str, dict[str, str | float]] = {
    "circulant": {},
    "reflected": {"boundary": "reflect"},
    "sparse": {"density": 0.1},
    "constrained": {"reconstruction_sigma": 10.0},
}

Estimator = circlet.CirculantMixture | circlet.FourierMixture


def run(study: Study) -> None:
    print_parameter_counts()
    rng = np.random.default_rng(0)
    rows = []
    photographs = [add_dither(image, rng) for image in read_images(study.data_directory, "train400")]
    training = photographs[:320]
    test_images = photographs[320:]
    clean = read_images(study.data_directory, "set12")[: 1 if study.quick else 7]
    for side in (8, 16) if study.quick else (8, 16, 32, 64):
        shape = (side, side)
        results_by_name = {}
        n_patches = min(150_000, 2**25 // side**2) // (10 if study.quick else 1)
        test = sample_patches(test_images, shape, n_patches // 2)
        for seed in study.seeds:
            X = sample_patches(training, shape, n_patches, seed)
            for name, mixture in build_candidates(study, shape, seed).items():
                results_by_name.setdefault(name, []).append(evaluate_mixture(mixture, X, test, clean))
        for name, runs in results_by_name.items():
            rows.append(
                [f"{side}x{side}", n_patches, name, *map(format_mean_and_range, np.transpose(runs), (0, 3, 0, 2, 2))]
            )
    header = ["patch", "patches", "mixture", "parameters", "nats per pixel", "iterations", "fitting, s", "PSNR"]
    print_table(f"{N_COMPONENTS} components; held-out likelihood, and denoising at sigma {SIGMA}", header, rows)
    save_spectra_plot(study)


def save_spectra_plot(study: Study) -> None:
    rng = np.random.default_rng(0)
    mixtures = build_candidates(study, (16, 16), 0)
    X = sample_patches([add_dither(study.load_photograph(name), rng) for name in SKLEARN_IMAGES], (16, 16), 20_000)
    study.save_figure(
        plot_spectra({name: mixtures[name].fit(X) for name in ("circulant", "sparse", "constrained")}), "spectra"
    )


def print_parameter_counts() -> None:
    """Print the note's formulas for 200 components with free means."""
    rows = []
    for side in 8, 64:
        n = side**2
        full = 200 * n * (n / 2 + 1)
        circulant = 2.0 * 200 * n
        rows.append(
            [f"{side}x{side}", full, float(circulant), 0.1 * circulant, full / circulant, 10 * full / circulant]
        )
    print_table(
        "The note's counts", ["patch", "full", "circulant", "sparse", "full / circulant", "full / sparse"], rows
    )


def add_dither(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Undo the rounding to integers, or a patch that is exactly flat could be given unbounded density."""
    return image + rng.random(image.shape, np.float32) - 0.5


def build_candidates(study: Study, shape: tuple[int, int], seed: int) -> dict[str, Estimator]:
    build = partial(circlet.CirculantMixture, N_COMPONENTS, shape, random_state=seed, n_jobs=1)
    mixtures = {name: build(**options) for name, options in OPTIONS_BY_KIND.items()}
    for options in OPTIONS_BY_KIND.values():  # compiles the kernels before timing
        build(max_iter=2, **options).fit(np.random.default_rng(0).random((N_COMPONENTS, np.prod(shape)), np.float32))
    if shape != (8, 8):
        return mixtures
    full = circlet.FourierMixture(N_COMPONENTS, shape, max_iter=2 if study.quick else 10, random_state=seed, n_jobs=1)
    return {"full": full} | mixtures


def evaluate_mixture(mixture: Estimator, X: np.ndarray, test: np.ndarray, clean: list[np.ndarray]) -> tuple[float, ...]:
    seconds, _ = time_once(partial(mixture.fit, X))
    psnrs = [compute_psnr(image, denoise_image(add_noise(image, SIGMA, i), mixture)) for i, image in enumerate(clean)]
    nats_per_pixel = mixture.score(test) / (X.shape[1] - 1)
    return mixture.model_.n_parameters, nats_per_pixel, mixture.n_iter_, seconds, float(np.mean(psnrs))


def denoise_image(noisy: np.ndarray, mixture: Estimator) -> np.ndarray:
    """Run one Wiener pass. A full mixture gets the overlap and the window that `circlet.denoise` uses."""
    if isinstance(mixture, circlet.CirculantMixture):
        return circlet.denoise(noisy, SIGMA, model=mixture)
    stride = choose_stride(mixture.patch_shape, OVERLAP)
    denoise_rows = partial(mixture.denoise, noise=SIGMA**2)
    return map_patches(denoise_rows, noisy[..., None], patch_shape=mixture.patch_shape, stride=stride, n_jobs=1)[..., 0]


def plot_spectra(mixtures: dict[str, circlet.CirculantMixture]) -> Figure:
    """Plot log spectra with frequency zero at the center, in order of increasing power."""
    figure = Figure((7.2, 2.7), layout="constrained")
    for row, (name, mixture) in zip(figure.subplots(len(mixtures), N_SHOWN), mixtures.items(), strict=True):
        spectra = mixture.spectra_[np.argsort(mixture.spectra_.sum(axis=(1, 2)))]
        for axes, index in zip(row, np.linspace(0, len(spectra) - 1, N_SHOWN).astype(int), strict=True):
            axes.imshow(np.ma.log10(np.fft.fftshift(spectra[index])), cmap="viridis", vmin=-1, vmax=5)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(name, fontsize=9)
    figure.colorbar(axes.images[0], ax=figure.axes, label="log10 variance", aspect=25, pad=0.01)
    return figure
