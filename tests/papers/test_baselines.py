"""Each baseline solves the problem that it was designed for."""

import numpy as np
import pytest

from benchmarks.common import compute_snr
from benchmarks.papers.baselines.amp import solve_amp
from benchmarks.papers.baselines.motif import learn_motif
from benchmarks.papers.baselines.si_dl import learn_si_dl, run_matching_pursuit
from benchmarks.papers.learners import build_sliding_dictionary
from circlet import PhaseInvariantDictionary

LENGTH = 24
INITIALIZATION_SEEDS = range(
    6
)  # both learners have local optima, in which a generator extends past the end of its window


def make_generators(rng, count):
    """Return tapered generators, so that a learned one loses little if it is offset by a few samples."""
    generators = rng.normal(size=(count, LENGTH)) * np.hanning(LENGTH) ** 2
    return (generators / np.linalg.norm(generators, axis=1, keepdims=True)).astype(np.float32)


def make_signal(rng, generators, n_samples, density):
    spikes = rng.normal(size=(len(generators), n_samples)) * (rng.random((len(generators), n_samples)) < density)
    return sum(map(np.convolve, spikes, generators)).astype(np.float32)


def compute_min_correlation(expected_generators, learned):
    return min(max(np.abs(np.correlate(a, b, "full")).max() for b in learned) for a in expected_generators)


def test_matching_pursuit_matches_dense_algorithm(rng):
    generators = make_generators(rng, 19)
    signal = rng.normal(size=(2, 90)).astype(np.float32)
    atoms = np.array(
        [np.pad(p, (offset, 90 - LENGTH - offset)) for offset in range(90 - LENGTH + 1) for p in generators]
    )
    expected = signal.astype(float)
    for row in [*expected] * 20:
        best = atoms[np.abs(atoms @ row).argmax()]
        row -= (best @ row) * best
    residual, positions, generator_indices, amplitudes = run_matching_pursuit(signal, generators, 20)
    np.testing.assert_allclose(residual, expected, atol=1e-4)
    for position, k, amplitude in zip(positions, generator_indices, amplitudes, strict=True):
        residual.reshape(-1)[position : position + LENGTH] += amplitude * generators[k]
    np.testing.assert_allclose(residual, signal, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_si_dl_recovers_overlapping_generators(seed):
    rng = np.random.default_rng(seed)
    generators = make_generators(rng, 3)
    signal = make_signal(rng, generators, 30_000, 0.01)
    assert any(
        compute_min_correlation(generators, learn_si_dl(signal, 5, 32, 0.02, 40, 16, initialization_seed)) > 0.99
        for initialization_seed in INITIALIZATION_SEEDS
    )


@pytest.mark.parametrize("seed", range(3))
def test_motif_recovers_true_generator(seed):
    rng = np.random.default_rng(seed)
    generators = make_generators(rng, 1)
    excerpts = rng.normal(0, 0.1, (900, 63))
    for row in excerpts:
        row[(offset := rng.integers(8, 32)) : offset + LENGTH] += rng.normal() * generators[0]
    assert any(
        compute_min_correlation(generators, learn_motif(excerpts, 1, 32, 20, initialization_seed)) > 0.99
        for initialization_seed in INITIALIZATION_SEEDS
    )


def test_motif_penalizes_correlation_with_previous_generators(rng):
    phases = rng.uniform(0, 2 * np.pi, (2, 500, 1))
    times = np.arange(63)
    excerpts = 3 * np.sin(2 * np.pi * times / 8 + phases[0]) + np.sin(2 * np.pi * times * 11 / 32 + phases[1])
    peaks = np.abs(np.fft.rfft(learn_motif(excerpts, 2, 32, 5, 0))).argmax(axis=1)
    np.testing.assert_allclose(
        peaks, [4, 11], atol=1
    )  # the penalty biases later generators away from the earlier bands


@pytest.fixture
def sparse_problem(rng):
    operator = PhaseInvariantDictionary.from_generators(rng.normal(size=(4, 128))).as_operator()
    code = np.zeros(operator.shape[1])
    code[rng.choice(len(code), 10, replace=False)] = 50 * rng.normal(size=10)
    return operator, code


def test_amp_recovers_true_code(sparse_problem):
    operator, code = sparse_problem
    assert compute_snr(code, solve_amp(operator, operator @ code, 200)) > 60


def test_basis_pursuit_recovers_true_code(sparse_problem):
    pytest.importorskip("spgl1")
    from benchmarks.papers.baselines.basis_pursuit import solve_basis_pursuit

    operator, code = sparse_problem
    assert compute_snr(code, solve_basis_pursuit(operator, operator @ code, 1e-3, 1000)) > 50


def test_sliding_dictionary_truncates_generators_at_patch_ends(rng):
    generator = rng.normal(size=16)
    truncated = np.lib.stride_tricks.sliding_window_view(np.pad(generator, 15), 16)
    matches = (
        build_sliding_dictionary(generator[None]).components_[:-1]
        @ (truncated / np.linalg.norm(truncated, axis=1, keepdims=True)).T
    )
    assert matches.shape == (31, 31)
    np.testing.assert_allclose(matches.max(axis=0), 1)
