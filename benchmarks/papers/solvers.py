"""Section 3.2 of the dictionary paper: basis pursuit and AMP on `as_operator()`, against the dense matrix."""

from functools import partial

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from benchmarks.common import compute_snr, measure_time, print_table, read_images, sample_patches
from benchmarks.papers.baselines.amp import solve_amp
from benchmarks.papers.baselines.basis_pursuit import solve_basis_pursuit
from benchmarks.papers.learners import Trial
from benchmarks.papers.products import N_GENERATORS
from benchmarks.papers.study import Study, format_mean_and_range
from circlet import PhaseInvariantDictionary

AMP_STEPS = 100
DAMPINGS = (1, 0.5, 0.2, 0.05)
N_PATCHES = 20
SOLVERS = {
    "basis pursuit": partial(solve_basis_pursuit, relative_error=1e-3, max_iter=1000),
    "AMP": partial(solve_amp, n_steps=AMP_STEPS),
}


def run(study: Study) -> None:
    benchmark_speed(study)
    benchmark_damping(study)


def make_sparse_problem(length: int, seed: int) -> tuple[PhaseInvariantDictionary, np.ndarray]:
    """Return a dictionary of white generators, and a code with one nonzero per 16 samples."""
    rng = np.random.default_rng(seed)
    dictionary = PhaseInvariantDictionary.from_generators(rng.normal(size=(N_GENERATORS, length)))
    code = np.zeros(dictionary.model_.n_atoms)
    code[rng.choice(len(code), length // 16, replace=False)] = rng.normal(size=length // 16)
    return dictionary, code


def benchmark_speed(study: Study) -> None:
    rows = []
    for length in (64, 512) if study.quick else (64, 256, 512, 1024, 2048):
        runs_by_solver: dict[str, list] = {name: [] for name in SOLVERS}
        for seed in study.seeds:
            dictionary, code = make_sparse_problem(length, seed)
            operators = aslinearoperator(dictionary.components_.T), dictionary.as_operator()
            for name, solve in SOLVERS.items():
                functions = (partial(solve, operator, operator @ code) for operator in operators)
                (dense, _), (fft, result) = (
                    measure_time(function, 3 if length < 1024 else 1, warm_up=False) for function in functions
                )
                runs_by_solver[name].append((1e3 * dense, 1e3 * fft, compute_snr(code, result)))
        for name, runs in runs_by_solver.items():
            dense, fft, scores = np.transpose(runs)
            rows.append(
                [
                    name,
                    length,
                    float(dense.mean()),
                    float(fft.mean()),
                    format_mean_and_range(dense / fft, 2),
                    format_mean_and_range(scores),
                ]
            )
    header = ["solver", "samples", "dense, ms", "FFT, ms", "ratio", "SNR of the code, dB"]
    print_table("Recovering a known code, float64", header, sorted(rows))


def benchmark_damping(study: Study) -> None:
    """Print AMP's success rate. It assumes independent columns, which shifts of learned generators are not."""
    photographs = read_images(study.data_directory, "train400")[::4]
    cases = {"white": [], "images": [], "brahms": []}
    for seed in study.seeds:
        white = make_sparse_problem(64, seed)[0]
        trial = Trial(study, "brahms", seed)
        learned = PhaseInvariantDictionary(12, (8, 8), random_state=seed).fit_signals(photographs, n_patches=20_000)
        codes = np.array([make_sparse_problem(64, [seed, index])[1] for index in range(N_PATCHES)])
        cases["white"].append((white, white.inverse_transform(codes)))
        cases["images"].append(
            (learned, sample_patches(read_images(study.data_directory, "set12"), (8, 8), N_PATCHES, seed))
        )
        cases["brahms"].append((trial.fit_default(5), trial.test_patches[:N_PATCHES]))
    rows = [
        [name, *(f"{_compute_success_rate(runs, damping):.0%}" for damping in DAMPINGS)] for name, runs in cases.items()
    ]
    header = ["generators", *(f"damping {damping}" for damping in DAMPINGS)]
    print_table("Patches of 64 samples whose AMP code has a positive SNR", header, rows)


def _compute_success_rate(runs: list[tuple[PhaseInvariantDictionary, np.ndarray]], damping: float) -> float:
    successes = []
    for dictionary, X in runs:
        matrix = aslinearoperator(dictionary.components_.T.astype(float))
        with np.errstate(all="ignore"):  # divergence is an expected outcome
            successes += [compute_snr(patch, matrix @ solve_amp(matrix, patch, AMP_STEPS, damping)) > 0 for patch in X]
    return float(np.mean(successes))
