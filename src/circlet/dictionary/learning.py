"""Learning generators: encode patches, move the generators toward their least-squares fit, and repeat.

The codes are fitted to the current generators, so the least-squares update is far too short. `iter_minibatch_updates`
therefore takes long steps with momentum that decay to zero; `iter_batch_updates` is plain alternating minimization;
`update_online` serves a stream of unknown length.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from circlet.data.batches import PatchMatrix
from circlet.dictionary.atoms import AtomTable
from circlet.dictionary.coder import Coder, get_coder
from circlet.dictionary.energy import compute_energies, to_decibels
from circlet.dictionary.model import SparseModel, draw_random_generators, normalize_atoms
from circlet.dictionary.update import (
    APPROXIMATE,
    EXACT,
    Statistics,
    compute_batch_statistics,
    compute_statistics,
    solve_update,
)
from circlet.utils.types import Array, FloatArray, IntArray

INITIAL_STEP_LENGTH = 0.8  # for generators of unit norm
MIN_INITIAL_GAIN = 3  # bounds on a step, as multiples of the least-squares update
MAX_GAIN = 30
MOMENTUM = 0.5
OVERSAMPLING = 4  # rows drawn for each row that importance sampling keeps
FETCH_VALUES = 2**22  # samples of the rows that are held at once
QUANTUM = 2.0**-20  # long steps amplify rounding, such as that of a change of units; quantizing them removes it
N_CANDIDATE_ROWS = 512  # from which generators are reinitialized
N_VALIDATION_ROWS = 8192  # on which restarts are compared
MAX_COHERENCE = 0.98  # generators with a higher correlation at some shift are duplicates
MAX_UNUSED_COUNT = 50  # a generator is unused after missing this many nonzeros of its expected share
REINITIALIZATION_END = 0.7  # the fraction of a run after which a new generator would not converge


@dataclass(frozen=True, eq=False)
class LearningState:
    """Everything that a learner needs to resume."""

    model: SparseModel
    seed: int
    iteration: int = 0
    snr: float = 0.0  # in dB, of the latest batch before its update
    converged: bool = False
    unused_counts: FloatArray | None = None  # per generator, its expected share of the nonzeros since it was last used
    velocity: Array | None = None
    lags: Array | None = None  # the curvature of past batches
    objectives: FloatArray | None = None  # per iteration, the mean over rows before the update
    run_index: int = 0  # the number of completed restarts
    best_run: "LearningState | None" = None  # the best of those

    def record_iteration(self, model: SparseModel, snr: float, objective: float) -> "LearningState":
        """Return the state after one more iteration, which gave `model`."""
        objectives = np.append(() if self.objectives is None else self.objectives, objective)
        return replace(self, model=model, iteration=self.iteration + 1, snr=snr, objectives=objectives)


def iter_minibatch_updates(
    state: LearningState, rows: PatchMatrix, batch_size: int, update: str, max_iter: int, tol: float
) -> Iterator[LearningState]:
    """Learn from random batches of `rows`, and yield the state after each."""
    pool_size = min(OVERSAMPLING * batch_size, rows.shape[0])
    for batch, weights in _iter_weighted_batches(
        rows, batch_size, pool_size, state.seed, range(state.iteration, max_iter)
    ):
        if state.converged:
            return
        model = state.model
        remaining = 1 - state.iteration / max_iter
        # Early updates need few atoms per code. The order-recursive rule learns better generators for either rule.
        is_early = remaining > 0.75 and model.penalty is None
        n_nonzero = max(model.n_nonzero // 2, min(model.n_nonzero, 4)) if is_early else model.n_nonzero
        coder = Coder(model if model.selection == "recursive" else replace(model, selection="recursive"), rows.dtype)
        codes = coder.encode(batch, rows.n_jobs, n_nonzero=n_nonzero).scale_rows(weights)
        table = AtomTable(model, np.result_type(coder.dtype, np.float64))
        statistics = compute_statistics(batch * weights[:, None], codes, model, table, weights)
        delta = solve_update(model, table, statistics, update, APPROXIMATE, codes=codes)
        length = _compute_rms_norm(delta)
        if length > tol:
            gain = max(MIN_INITIAL_GAIN * remaining, min(INITIAL_STEP_LENGTH * remaining**2 / length, MAX_GAIN))
            delta = gain * delta + (0 if state.velocity is None else MOMENTUM * state.velocity)
            delta = np.rint(delta / QUANTUM) * QUANTUM
        # If `update_online` follows, this batch represents the curvature of those before it.
        lags = statistics.lags * (1 + state.iteration // 4)
        state = replace(
            _apply_update(state, delta, statistics, pool_size), converged=length <= tol, velocity=delta, lags=lags
        )
        if 1 - remaining < REINITIALIZATION_END:
            n_rows = len(batch) if batch_size < rows.shape[0] else math.inf
            state = _reinitialize_generators(state, statistics, coder, batch, n_rows)
        yield state


def iter_batch_updates(
    state: LearningState, rows: PatchMatrix, update: str, max_iter: int, tol: float
) -> Iterator[LearningState]:
    """Encode all `rows` and apply the exact least-squares update; yield the state after each pass."""
    candidates = rows.take(_draw_indices(rows.shape[0], N_CANDIDATE_ROWS, state.seed, 0))
    while state.iteration < max_iter and not state.converged:
        model = state.model
        statistics = rows.sum_statistics(compute_batch_statistics, model)
        delta = solve_update(model, get_coder(model, np.float64).table, statistics, update, EXACT)
        state = _apply_update(state, delta, statistics, rows.shape[0])
        state = replace(state, converged=_compute_rms_norm(delta) <= tol, lags=statistics.lags)
        if state.iteration < REINITIALIZATION_END * max_iter:
            state = _reinitialize_generators(state, statistics, get_coder(model, rows.dtype), candidates, math.inf)
        yield state


def update_online(state: LearningState, rows: PatchMatrix, update: str) -> LearningState:
    """Take one step of over-relaxed recursive least squares, whose memory is about the last tenth of the stream."""
    model = state.model
    n_rows = rows.shape[0]
    statistics = rows.sum_statistics(compute_batch_statistics, model)
    past_lags = None if state.lags is None else state.lags * max(0.5, 1 - 10 / state.iteration)
    delta = solve_update(model, get_coder(model, np.float64).table, statistics, update, EXACT, past_lags=past_lags)
    state = _apply_update(state, delta if past_lags is None else 1.9 * delta, statistics, n_rows)
    state = replace(state, lags=statistics.lags if past_lags is None else statistics.lags + past_lags)
    candidates = rows.take(np.arange(0, n_rows, 1 + n_rows // N_CANDIDATE_ROWS))
    return _reinitialize_generators(state, statistics, get_coder(model, rows.dtype), candidates, n_rows)


def select_best_run(state: LearningState, rows: PatchMatrix) -> LearningState:
    """Return the completed run `state`, or its `best_run` if that has a lower objective on a subsample of `rows`."""
    if state.best_run is None:
        return state
    patches = rows.take(np.arange(0, rows.shape[0], 1 + rows.shape[0] // N_VALIDATION_ROWS))
    runs = (state.best_run, replace(state, best_run=None))
    return min(runs, key=lambda run: compute_batch_statistics(patches, run.model).objective)


def restart_learning(state: LearningState, rows: PatchMatrix) -> LearningState:
    """Return the initial state of the run that follows the completed run `state`, with new random generators."""
    rng = np.random.default_rng([state.seed, 0, 1])  # a stream that no batch uses
    model = state.model
    generators = draw_random_generators(
        len(model.generators), model.period, model.n_channels, rng, is_complex=model.is_complex
    )
    seed = int(rng.integers(2**32))
    return LearningState(
        replace(model, generators=generators),
        seed,
        run_index=state.run_index + 1,
        best_run=select_best_run(state, rows),
    )


def _draw_indices(n_rows: int, size: int, seed: int, iteration: int) -> IntArray:
    """Return `size` row indices that depend only on `seed` and `iteration`, or all indices if there are no more."""
    return np.random.default_rng([seed, iteration]).integers(n_rows, size=size) if size < n_rows else np.arange(n_rows)


def _iter_weighted_batches(
    rows: PatchMatrix, batch_size: int, pool_size: int, seed: int, iterations: range
) -> Iterator[tuple[Array, FloatArray]]:
    """Yield a batch and its weights per iteration, importance-sampled from a uniformly drawn pool.

    The rows of many pools are fetched at once, so that remote rows need few requests, and a row that recurs is read
    and measured once.
    """
    n_rows, n_features = rows.shape
    max_values = FETCH_VALUES * (4 if rows.is_remote else 1)
    pools_per_fetch = max(
        1, len(iterations) if n_rows * n_features <= max_values else max_values // (pool_size * n_features)
    )
    for start in range(0, len(iterations), pools_per_fetch):
        span = iterations[start : start + pools_per_fetch]
        pools: Iterable[IntArray] = (_draw_indices(n_rows, pool_size, seed, iteration) for iteration in span)
        if n_rows <= len(span) * pool_size:
            fetched = rows.take(np.arange(n_rows))
        else:
            fetched = rows.take(np.concatenate(list(pools)))
            pools = np.arange(len(fetched)).reshape(len(span), pool_size)
        energies = compute_energies(fetched)
        for iteration, pool in zip(span, pools, strict=True):
            selected, weights = _sample_by_energy(energies[pool], batch_size, iteration)
            yield fetched.take(pool[selected], axis=0), weights


def _sample_by_energy(energies: FloatArray, size: int, iteration: int) -> tuple[IntArray, FloatArray]:
    """Return about `size` indices, sampled in proportion to `energies`, and factors that keep sums of squares unbiased.

    The error is a sum of squares, to which flat image patches and pauses in speech add almost nothing.
    """
    if len(energies) <= size or not energies.any():
        count = min(size, len(energies))
        return np.arange(count), np.ones(count)
    probabilities = energies
    for _ in range(3):  # a row is sampled at most once, so its excess probability goes to the others
        probabilities = np.minimum(probabilities * (size / probabilities.sum()), 1)
    phase = iteration * (math.sqrt(5) - 1) / 2 % 1  # varies the systematic sample if the pool is all the data
    counts = (probabilities.cumsum() + phase).astype(np.intp)
    counts[1:] -= counts[:-1]
    selected = np.flatnonzero(counts)
    return selected, probabilities[selected] ** -0.5


def _apply_update(state: LearningState, delta: Array, statistics: Statistics, n_rows: int) -> LearningState:
    model = replace(state.model, generators=normalize_atoms(state.model.generators + delta))
    return state.record_iteration(
        model, to_decibels(statistics.energy, statistics.error), statistics.objective / n_rows
    )


def _reinitialize_generators(
    state: LearningState, statistics: Statistics, coder: Coder, candidates: Array, n_rows: float
) -> LearningState:
    """Replace unused and duplicate generators by the `candidates` with the largest errors.

    `n_rows` is the number of rows in `statistics`, or infinity if they are all the data.
    """
    model = state.model
    n_generators = len(model.generators)
    nonzeros_per_row = model.n_nonzero if model.penalty is None else 1
    expected_count = min(n_rows * nonzeros_per_row / n_generators, MAX_UNUSED_COUNT)
    previous_counts = 0 if state.unused_counts is None else state.unused_counts
    unused_counts = np.where(statistics.usage > 0, 0.0, previous_counts + expected_count)
    is_degenerate = unused_counts >= MAX_UNUSED_COUNT
    if model.is_circulant:  # longer generators may legitimately share a window
        is_degenerate |= np.tril(coder.compute_coherence() > MAX_COHERENCE, -1).any(1)
    if not is_degenerate.any():
        return replace(state, unused_counts=unused_counts, converged=state.converged and not unused_counts.any())
    patches = _find_worst_patches(coder, candidates, int(is_degenerate.sum()))
    replaced = np.flatnonzero(is_degenerate)[: len(patches)]
    padding = [(0, n - m) for n, m in zip(model.period, model.patch_shape, strict=True)]
    patches = patches.reshape(len(patches), *model.patch_shape, model.n_channels)
    generators = model.generators.copy()
    generators[replaced] = normalize_atoms(np.pad(patches, [(0, 0), *padding, (0, 0)], "reflect"))
    unused_counts[replaced] = 0
    converged = state.converged and not len(patches)
    return replace(state, model=replace(model, generators=generators), unused_counts=unused_counts, converged=converged)


def _find_worst_patches(coder: Coder, patches: Array, count: int) -> Array:
    """Return up to `count` patches with the largest errors, omitting those whose error is only rounding."""
    errors = coder.compute_errors(patches)
    worst = np.argsort(-errors, kind="stable")[:count]
    return np.nan_to_num(patches[worst[errors[worst] > 1e-8 * compute_energies(patches[worst])]])


def _compute_rms_norm(delta: Array) -> float:
    """Return the root mean square, over generators, of the norm of `delta`."""
    return math.sqrt(np.vdot(delta, delta).real / len(delta))
