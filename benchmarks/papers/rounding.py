"""The SNR loss from quantizing the generators as `circlet export` does."""

import numpy as np

from benchmarks.common import print_table, read_images, sample_patches
from benchmarks.papers.learners import CODER_OPTIONS, PIECES, Trial
from benchmarks.papers.study import Study, format_mean_and_range
from circlet import PhaseInvariantDictionary
from circlet.dictionary.fixed_point import to_fixed_point

BITS = (16, 8, 4)


def run(study: Study) -> None:
    cases = {}
    for piece in PIECES:
        trials = [Trial(study, piece, seed) for seed in study.seeds]
        cases[f"{piece}, 5 generators"] = [(trial.fit_default(5), trial.test_patches) for trial in trials]
        cases[f"{piece}, 1 of period 320"] = [(trial.fit_default(1, 320), trial.test_patches) for trial in trials]
    training_images = read_images(study.data_directory, "train400")
    test_patches = sample_patches(read_images(study.data_directory, "set12"), (8, 8), 20_000)
    estimators = [PhaseInvariantDictionary(12, (8, 8), random_state=seed) for seed in study.seeds]
    cases["set12, 12 generators"] = [
        (item.fit_signals(training_images, n_patches=40_000), test_patches) for item in estimators
    ]
    rows = []
    for name, runs in cases.items():
        exact, *rounded = np.transpose([score_quantized(*item) for item in runs])
        rows.append(
            [
                name,
                format_mean_and_range(exact, 2),
                *(format_mean_and_range(exact - quantized_snrs, 2) for quantized_snrs in rounded),
            ]
        )
    print_table(
        "Rounded generators", ["dictionary", "float32, dB", *(f"dB lost at {bits} bits" for bits in BITS)], rows
    )


def score_quantized(estimator: PhaseInvariantDictionary, X: np.ndarray) -> list[float]:
    """Return the SNR of the exact generators and of each of `BITS`. Atoms have unit norm, so scales cancel."""
    exact = estimator.generators_
    versions = [exact, *(to_fixed_point(exact, bits)[0].astype(exact.dtype) for bits in BITS)]
    return [
        estimator.from_generators(item, estimator.model_.patch_shape, **CODER_OPTIONS).score(X) for item in versions
    ]
