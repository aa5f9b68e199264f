"""Fig. 1 of the dictionary paper: the SNR of 8-sparse approximation against the size of the dictionary."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import print_table
from benchmarks.papers.learners import METHODS, PATCH_LENGTH, PIECES, Trial, build_dct_dictionary
from benchmarks.papers.study import Study, format_mean_and_range

# For each piece and method, an array of shape (n_sizes, n_seeds, 2): the SNR on training and on held-out patches.
Scores = dict[str, dict[str, np.ndarray]]

SMALL_PATCH_COUNT = 2000
COLOR_BY_FAMILY = {"K-SVD": "C0", "SI-DL": "C1", "MoTIF": "C4", "PI-DL": "C3", "circlet": "C2", "DCT": "black"}
LINE_STYLE_BY_FORM = {"": "o-", "circularized": "s--", "sliding": "^:", "period": "D:", "one pass": "x-."}


def run(study: Study) -> None:
    scores = measure_scores(study)
    for piece in PIECES:
        rows = [
            [name, *(format_mean_and_range(size_snrs[:, 1]) for size_snrs in snrs)]
            for name, snrs in scores[piece].items()
        ]
        header = ["method", *(f"p = {p}" for p in get_sizes(study))]
        print_table(f"{piece}: held-out SNR in dB", header, [row + [""] * (len(header) - len(row)) for row in rows])
    report_overfitting(study, scores)
    study.save_figure(plot_scores(study, scores), "sizes")


def get_sizes(study: Study) -> tuple[int, ...]:
    """Return the values of p."""
    return (1, 2, 5) if study.quick else (1, 2, 3, 5, 8, 12, 16)


def measure_scores(study: Study) -> Scores:
    """Learn and score every dictionary, and save the scores to a file."""
    scores: dict[str, dict[str, list]] = {piece: {} for piece in PIECES}
    for piece in PIECES:
        trials = [Trial(study, piece, seed) for seed in study.seeds]
        scores[piece]["DCT"] = [
            [_score_training_and_test(build_dct_dictionary((PATCH_LENGTH,)), trial) for trial in trials]
        ]
        for name, method in METHODS.items():
            method_sizes = [p for p in get_sizes(study) if p <= method.max_size]
            scores[piece][name] = [
                [_score_training_and_test(method.learn(trial, p), trial) for trial in trials] for p in method_sizes
            ]
    _get_scores_path(study).write_text(json.dumps(scores))
    return load_scores(study)


def load_scores(study: Study) -> Scores:
    """Return the scores of the latest run, or of a new one if there is none."""
    if not _get_scores_path(study).exists():
        return measure_scores(study)
    scores = json.loads(_get_scores_path(study).read_text())
    return {piece: {name: np.array(snrs) for name, snrs in scores[piece].items()} for piece in scores}


def _get_scores_path(study: Study) -> Path:
    return study.output_directory / ("sizes-quick.json" if study.quick else "sizes.json")


def _score_training_and_test(estimator, trial: Trial) -> tuple[float, float]:
    return estimator.score(trial.training_patches), estimator.score(trial.test_patches)


def report_overfitting(study: Study, scores: Scores) -> None:
    """Print the gaps between training and test SNR. The passages differ, so only an excess over the DCT's counts."""
    rows = []
    p = get_sizes(study)[-1]
    for piece, name in product(PIECES, ("DCT", "K-SVD", "PI-DL")):
        trials = [Trial(study, piece, seed) for seed in study.seeds]
        snrs = {trials[0].n_patches: scores[piece][name][-1]}
        if name in METHODS:
            small_trials = [replace(trial, n_patches=SMALL_PATCH_COUNT) for trial in trials]
            snrs[SMALL_PATCH_COUNT] = np.array(
                [_score_training_and_test(METHODS[name].learn(trial, p), trial) for trial in small_trials]
            )
        for n_patches, snr_pairs in snrs.items():
            rows.append(
                [
                    piece,
                    name,
                    n_patches,
                    *map(format_mean_and_range, snr_pairs.T),
                    format_mean_and_range(snr_pairs[:, 0] - snr_pairs[:, 1]),
                ]
            )
    print_table(f"Overfitting at p = {p}", ["piece", "method", "patches", "training dB", "held-out dB", "gap"], rows)


def plot_scores(study: Study, scores: Scores) -> Figure:
    figure = Figure((9, 7.5), layout="constrained")
    atoms = PATCH_LENGTH * np.array(get_sizes(study)) + 1
    grid = figure.subplots(len(PIECES), 2, sharex=True, sharey="row")
    for (row, piece), (column, split) in product(enumerate(PIECES), enumerate((1, 0))):
        axes = grid[row, column]
        for name, snrs in scores[piece].items():
            family, _, form = name.partition(", ")
            values = snrs[..., split]
            style = {"color": COLOR_BY_FAMILY[family], "label": name, "linewidth": 1.2}
            if name in METHODS:
                axes.plot_scores(
                    atoms[: len(values)], values.mean(1), LINE_STYLE_BY_FORM[form], markersize=3.5, **style
                )
                axes.vlines(atoms[: len(values)], values.min(1), values.max(1), COLOR_BY_FAMILY[family], linewidth=0.7)
            else:
                axes.axhline(values.mean(), **style)
        axes.set(
            title=f"{piece.title()}, {('training_patches', 'held-out')[split]} patches", xscale="log", ylabel="SNR, dB"
        )
        axes.set(xlabel="atoms (sliding forms: about twice as many)")
        axes.set_xticks(atoms, map(str, atoms), fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
