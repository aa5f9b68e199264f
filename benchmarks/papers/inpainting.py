"""Figs. 2 and 3 of the dictionary paper: learn from one photograph, and fill 30% of the pixels of another."""

from collections import defaultdict
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.base import clone

import circlet
from benchmarks.common import compute_snr, print_table, sample_patches
from benchmarks.papers.learners import CODER_OPTIONS, PAPER_OPTIONS, build_dct_dictionary, get_pass_count
from benchmarks.papers.study import SKLEARN_IMAGES, Study, format_mean_and_range, time_once

PATCH_SHAPE = (8, 8)
MISSING_FRACTION = 0.3
IMAGE_PAIRS = {  # the first is plotted
    "temple, flower": SKLEARN_IMAGES,
    "birds": ("budgie_canyon_wren", "budgie_perched_osprey"),
    "buildings": ("budgie_roman_colosseum", "budgie_casa_mila"),
}


def run(study: Study) -> None:
    rows = []
    for index, (subject, names) in enumerate(list(IMAGE_PAIRS.items())[: 1 if study.quick else None]):
        source, clean = map(study.load_photograph, names)
        seconds = defaultdict(list)
        scores = defaultdict(list)
        for seed in study.seeds:
            models = build_estimators(study, seed)
            X = sample_patches(source, PATCH_SHAPE, 5000 if study.quick else 20_000, seed)
            for name, estimator in models.items():
                clone(estimator).set_params(max_iter=2).fit(X[:1000])
                seconds[name].append(time_once(partial(estimator.fit, X))[0])
            missing = np.random.default_rng(seed).random(clean.shape) < MISSING_FRACTION
            results = {"damaged": clean * ~missing}
            for name, model in (models | {"DCT": build_dct_dictionary(PATCH_SHAPE), "pretrained model": None}).items():
                results[name] = circlet.inpaint(results["damaged"], missing, model=model)
            for name, result in results.items():
                scores[name].append(compute_snr(clean, result.clip(0, 255)))
            if not index and not seed:
                study.save_figure(plot_results(source, clean, results, models["PI-DL"].generators_), "inpainting", "L")
        for name, snrs in scores.items():
            cost = (
                [models[name].model_.generators.size, format_mean_and_range(seconds[name], 2)]
                if name in models
                else ["", ""]
            )
            rows.append([subject, name, *cost, format_mean_and_range(snrs, 2)])
    print_table(
        f"Filling {MISSING_FRACTION:.0%} of the pixels",
        ["pair", "method", "parameters", "learning, s", "SNR, dB"],
        rows,
    )


def build_estimators(study: Study, seed: int) -> dict:
    shared = {"max_iter": get_pass_count(study), "random_state": seed}
    return {
        "K-SVD": circlet.KSVD(256, PATCH_SHAPE, **CODER_OPTIONS, **shared),
        "PI-DL": circlet.PhaseInvariantDictionary(12, PATCH_SHAPE, **PAPER_OPTIONS, **shared),
        "circlet": circlet.PhaseInvariantDictionary(12, PATCH_SHAPE, n_jobs=1, random_state=seed),
    }


def plot_results(
    source: np.ndarray, clean: np.ndarray, results: dict[str, np.ndarray], generators: np.ndarray
) -> Figure:
    figure = Figure((8.1, 5.9), layout="constrained")
    panels = {"training": source, "original": clean}
    for name in "damaged", "PI-DL", "K-SVD":
        panels[f"{name}, {compute_snr(clean, results[name].clip(0, 255)):.1f} dB"] = results[name]
    # Each generator is scaled to its own peak, and framed in white.
    tiles = 127.5 * (1 + generators / np.abs(generators).max(axis=(1, 2), keepdims=True))
    tiles = np.pad(tiles, ((0, 0), (0, 1), (0, 1)), constant_values=255)
    panels["PI-DL's generators"] = np.block([list(row) for row in np.split(tiles, 3)])
    for axes, (title, image) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure
