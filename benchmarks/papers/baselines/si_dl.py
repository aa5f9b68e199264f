"""SI-DL: K-SVD for generators that may lie anywhere in a long signal (Mailhé, Lesage, Gribonval, Bimbot and
Vandergheynst, 2008). It alternates matching pursuit with a rank-one fit of each generator to its occurrences."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circlet.data.sampling import draw_patches
from circlet.dictionary.model import normalize_atoms
from circlet.simd.jit import jit_inline, jit_kernel
from circlet.simd.vector import absolute, count_lanes, fma, load, maximum, reduce_max, round_up_to_lanes, splat, store

EXCERPT_LENGTH = 16  # in generator lengths
POWER_ITERATIONS = 5


def learn_si_dl(
    signal: np.ndarray, n_generators: int, length: int, density: float, n_passes: int, n_excerpts: int, seed: int
) -> np.ndarray:
    """Return unit-norm generators of shape (n_generators, length), learned with `density` occurrences per sample.

    Each pass reads new random excerpts: a table of all the correlations of a full recording takes gigabytes.
    """
    rng = np.random.default_rng(seed)
    taper = np.pad(np.ones((EXCERPT_LENGTH - 2) * length), length, "linear_ramp")  # a cut would be learned as an edge
    generators = np.empty((n_generators, length), np.float32)
    unused = np.ones(n_generators, bool)
    for _ in range(n_passes):
        generators[unused] = normalize_atoms(draw_patches(signal, (length,), n_generators, rng)[0])[unused]
        excerpts = (draw_patches(signal, taper.shape, n_excerpts, rng)[0] * taper).astype(np.float32)
        residual, positions, generator_indices, amplitudes = run_matching_pursuit(
            excerpts, generators, round(density * len(taper))
        )
        for k in range(n_generators):
            occurrences = np.flatnonzero(generator_indices == k)
            unused[k] = not len(occurrences)
            if len(occurrences):
                _refit_generator(generators[k], residual.reshape(-1), positions[occurrences], amplitudes[occurrences])
    return generators


def run_matching_pursuit(excerpts: np.ndarray, generators: np.ndarray, n_steps: int) -> tuple[np.ndarray, ...]:
    """Subtract `n_steps` generators from each float32 row.

    Returns the residual, and each distinct occurrence's position in the flattened residual, generator and amplitude.
    """
    n_generators, length = generators.shape
    columns = np.zeros((length, round_up_to_lanes(n_generators, np.float32)), np.float32)
    columns[:, :n_generators] = generators.T

    def correlate(signal: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(sliding_window_view(signal, length, axis=-1)) @ columns

    gram = correlate(np.pad(generators, ((0, 0), (length - 1, length - 1))))
    residual = excerpts.copy()
    steps = np.zeros((len(excerpts), n_steps, 3))
    for row, row_steps in zip(residual, steps, strict=True):
        _pursue_row(row, generators, correlate(row), gram, row_steps)
    steps[..., 0] += excerpts.shape[1] * np.arange(len(excerpts))[:, None]
    positions, generator_indices, amplitudes = steps.reshape(-1, 3).T
    keys, inverse = np.unique((positions * n_generators + generator_indices).astype(int), return_inverse=True)
    return residual, *np.divmod(keys, n_generators), np.bincount(inverse, amplitudes)


@jit_kernel
def _pursue_row(residual, generators, correlations, gram, row_steps):
    """Write (position, generator, amplitude) for each step, and update only the correlations that it overlaps."""
    n_positions = len(correlations)
    length = generators.shape[1]
    peaks = np.zeros(n_positions + -n_positions % count_lanes(residual), np.float32)
    for position in range(n_positions):
        peaks[position] = _update_correlations(correlations, position, gram, 0, 0, np.float32(0))
    for step in range(len(row_steps)):
        position = _find_argmax(peaks)
        k = np.abs(correlations[position]).argmax()
        amplitude = correlations[position, k]
        row_steps[step, 0] = position
        row_steps[step, 1] = k
        row_steps[step, 2] = amplitude
        for j in range(length):
            residual[position + j] -= amplitude * generators[k, j]
        for neighbor in range(max(0, position - length + 1), min(n_positions, position + length)):
            peaks[neighbor] = _update_correlations(
                correlations, neighbor, gram, k, neighbor - position + length - 1, amplitude
            )


@jit_inline
def _update_correlations(correlations, position, gram, k, lag, amplitude):
    """Apply ``correlations[position] -= amplitude * gram[k, lag]``, and return the maximum magnitude."""
    peak = splat(gram, 0)
    for offset in range(0, gram.shape[2], count_lanes(gram)):
        updated = fma(-amplitude, load(gram, (k, lag, offset)), load(correlations, (position, offset)))
        store(correlations, (position, offset), updated)
        peak = maximum(peak, absolute(updated))
    return reduce_max(peak)


@jit_inline
def _find_argmax(values):
    """Return ``argmax(values)``, searching one vector at a time."""
    peak = splat(values, 0)
    for offset in range(0, len(values), count_lanes(values)):
        peak = maximum(peak, load(values, offset))
    max_value = reduce_max(peak)
    position = 0
    while reduce_max(load(values, position)) < max_value:
        position += count_lanes(values)
    while values[position] < max_value:
        position += 1
    return position


@jit_kernel
def _refit_generator(generator, residual, positions, amplitudes):
    """Replace `generator` by the best rank-one fit to its occurrences. `positions` are increasing.

    Occurrences that overlap share the residual between them. An exact generator is then a fixed point, and no sample's
    error is corrected twice.
    """
    length = len(generator)
    targets = np.empty((len(positions), length), np.float32)
    first = 0
    for i, position in enumerate(positions):
        while positions[first] <= position - length:
            first += 1
        overlap_count = np.zeros(length, np.float32)
        for neighbor in positions[first:]:
            if neighbor >= position + length:
                break
            overlap_count[max(0, neighbor - position) : length + neighbor - position] += 1
        targets[i] = amplitudes[i] * generator + residual[position : position + length] / overlap_count
    updated = generator.copy()
    for _ in range(POWER_ITERATIONS):
        direction = (targets @ updated) @ targets
        if not direction.any():
            return
        updated = direction / np.linalg.norm(direction)
    for i, fitted in enumerate(targets @ updated):
        residual[positions[i] : positions[i] + length] += amplitudes[i] * generator - fitted * updated
    generator[:] = updated
