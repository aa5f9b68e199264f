"""Per-sample AUC of `circlet.score_anomalies` on simulated defects, beside the plain likelihood of a mixture."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.metrics import roc_auc_score

import circlet
from benchmarks.common import print_table

IMAGE_DEFECTS = ("scratch", "spot", "missing thread", "blur")
SERIES_DEFECTS = ("spike", "stuck", "noise burst", "speed change", "low-pass")
SEED_OFFSET = 200  # the detector's constants were chosen on other seeds


def run(data_directory: Path, quick: bool) -> None:
    """Print the mean AUC of each defect, for textures and for time series."""
    seeds = range(SEED_OFFSET, SEED_OFFSET + (1 if quick else 2))
    compare_methods("Textures, 256x256", load_textures(), IMAGE_DEFECTS, add_image_defect, (8, 8), seeds)
    compare_methods("Time series", load_series(data_directory), SERIES_DEFECTS, add_series_defect, (64,), seeds)


def make_weave(rng: np.random.Generator, period: float = 7.3) -> np.ndarray:
    """Return a plain weave with uneven threads and sensor noise, in 0..255."""
    phases = [
        np.pi * (np.arange(512) + scipy.ndimage.gaussian_filter1d(rng.normal(0, 5, 512), 15)) / period for _ in "yx"
    ]
    rows, columns = np.meshgrid(*np.sin(phases), indexing="ij")
    weave = np.abs(rows) * (1 + 0.6 * np.sign(rows) * columns) + np.abs(columns) * (1 - 0.6 * np.sign(columns) * rows)
    fibers = scipy.ndimage.gaussian_filter(rng.normal(0, 30, weave.shape), 1)
    return 40 + 70 * weave + fibers + rng.normal(0, 3, weave.shape)


def load_textures() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return a training part and a disjoint test part of each texture."""
    import skimage.data

    images = {name: getattr(skimage.data, name)().astype(float) for name in ("brick", "gravel", "grass")}
    images["weave"] = make_weave(np.random.default_rng(0))
    return {name: (image[:256], image[256:, 128:384]) for name, image in images.items()}


def load_series(data_directory: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the two halves of each recording."""
    directory = data_directory / "signals"
    series = {"ECG": np.loadtxt(directory / "ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, -2]}
    for race in "outer", "inner":
        series[f"{race} race"] = np.load(directory / f"bearing_{race}_race_48828hz.npy").astype(float)
    return {name: (x[: len(x) // 2], x[len(x) // 2 :]) for name, x in series.items()}


def add_image_defect(image: np.ndarray, defect: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the image with one defect at a random position, and the defect's mask."""
    y, x = np.indices(image.shape) - rng.integers(40, len(image) - 40, (2, 1, 1))
    offset = rng.choice([-2, 2]) * image.std()
    if defect == "scratch":
        angle = rng.uniform(0, np.pi)
        mask = (np.abs(y * np.cos(angle) + x * np.sin(angle)) < 1) & (np.hypot(y, x) < 40)
        replacement = image + 1.5 * offset
    elif defect == "spot":
        mask = np.hypot(y, x) < 7
        replacement = (image + image.mean()) / 2 + offset
    elif defect == "missing thread":
        mask = (np.abs(y + 0.5) < 3) & (np.abs(x) < 60)
        replacement = np.quantile(image, 0.15) + rng.normal(0, 3, image.shape)
    else:
        mask = np.hypot(y, x) < 20
        replacement = scipy.ndimage.gaussian_filter(image, 1.5)
    return np.where(mask, replacement, image).round().clip(0, 255), mask


def add_series_defect(signal: np.ndarray, defect: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the series with one defect at a random position, and the defect's mask."""
    start = rng.integers(500, len(signal) - 1000)
    offsets = np.arange(len(signal)) - start
    mask = (offsets >= 0) & (offsets < (2 if defect == "spike" else 300))
    replacements = {
        "spike": signal + 6 * signal.std(),
        "stuck": signal[start],
        "noise burst": signal + rng.normal(0, signal.std(), len(signal)),
        "speed change": scipy.ndimage.map_coordinates(signal, [start + offsets / 1.5]),
        "low-pass": scipy.ndimage.gaussian_filter1d(signal, 1.5),
    }
    return np.where(mask, replacements[defect], signal), mask


def score_by_likelihood(signal: np.ndarray, mixture: circlet.CirculantMixture) -> np.ndarray:
    """Return the negative log likelihood of the patch that is centered on each sample."""
    shape = mixture.patch_shape
    patches = sliding_window_view(np.pad(signal, [(n // 2, n // 2 - 1) for n in shape], mode="reflect"), shape)
    return -mixture.score_samples(patches.reshape(signal.size, -1)).reshape(signal.shape)


def compare_methods(
    title: str,
    signals: dict[str, tuple[np.ndarray, np.ndarray]],
    defects: tuple[str, ...],
    add_defect: Callable[[np.ndarray, str, np.random.Generator], tuple[np.ndarray, np.ndarray]],
    patch_shape: tuple[int, ...],
    seeds: range,
) -> None:
    """Print one row per signal and method."""
    rows = []
    for name, (training, test) in signals.items():
        mixture = circlet.CirculantMixture(16, patch_shape, boundary="reflect", random_state=0)
        mixture.fit_signals(training, n_patches=20_000)
        for method, model in {"self": "self", "examples": training, "mixture": mixture, "likelihood": None}.items():
            aucs = np.zeros((len(defects), len(seeds)))
            start = time.process_time()
            for i, j in np.ndindex(aucs.shape):
                signal, mask = add_defect(test, defects[i], np.random.default_rng([seeds[j], i]))
                scores = (
                    score_by_likelihood(signal, mixture) if model is None else circlet.score_anomalies(signal, model)
                )
                aucs[i, j] = roc_auc_score(mask.ravel(), scores.ravel())
            seconds = (time.process_time() - start) / aucs.size
            clean_maximum = "" if model is None else float(circlet.score_anomalies(test, model).max())
            rows.append([name, method, *(f"{auc:.3f}" for auc in aucs.mean(axis=1)), clean_maximum, seconds])
    print_table(title, ["signal", "model", *defects, "maximum without defect", "CPU s"], rows)
