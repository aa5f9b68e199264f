"""Table 1 of the dictionary paper: each method's smallest dictionary above 20 dB, and the time to learn it."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from benchmarks.common import print_table
from benchmarks.papers.learners import METHODS, PIECES, Trial
from benchmarks.papers.sizes import get_sizes, load_scores
from benchmarks.papers.study import Study, format_mean_and_range, time_once

TARGET_SNR = 20


def run(study: Study) -> None:
    scores = load_scores(study)
    rows = []
    for piece, (name, method) in product(PIECES, METHODS.items()):
        mean_snrs = scores[piece][name][..., 1].mean(axis=1)
        if mean_snrs.max() <= TARGET_SNR:
            rows.append([piece, name, f"none to p = {get_sizes(study)[len(mean_snrs) - 1]}", "", "", ""])
            continue
        p = get_sizes(study)[np.argmax(mean_snrs > TARGET_SNR)]
        method.learn(Trial(replace(study, quick=True), piece, 0, n_patches=100), p)
        seconds = []
        snrs = []
        for seed in study.seeds:
            trial = Trial(study, piece, seed)
            trial.training_patches  # noqa: B018  samples the patches before timing
            elapsed, estimator = time_once(partial(method.learn, trial, p))
            seconds.append(elapsed)
            snrs.append(estimator.score(trial.test_patches))
        rows.append(
            [
                piece,
                name,
                estimator.model_.n_atoms,
                p * method.n_parameters,
                format_mean_and_range(seconds, 2),
                format_mean_and_range(snrs),
            ]
        )
    header = ["piece", "method", "atoms", "parameters", "learning, s", "held-out dB"]
    print_table(f"The smallest dictionary whose mean SNR exceeds {TARGET_SNR} dB", header, rows)
