"""Learning convolutional atoms by alternating minimization with momentum, from the phase-invariant learner's result.

An iteration extends the working set, runs a few epochs of coordinate descent on the codes, and takes one step on the
atoms along their unit spheres. Its cost is one correlation of the residual with the atoms, plus work per nonzero.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from circlet.data.batches import PatchMatrix
from circlet.data.sampling import draw_patches
from circlet.dictionary.coder import Coder
from circlet.dictionary.convolutional.lasso import ConvolutionalLasso
from circlet.dictionary.convolutional.preprocessing import compute_window_energies, count_samples, draw_crops
from circlet.dictionary.convolutional.stack import SignalStack
from circlet.dictionary.learning import LearningState, iter_minibatch_updates
from circlet.dictionary.model import Dictionary, compute_norms, draw_random_generators, normalize_atoms
from circlet.utils.numeric import invert_positive
from circlet.utils.progress import track_progress
from circlet.utils.types import FloatArray, Shape

# The phase-invariant initialization.
N_PATCHES = 8192
PATCH_BATCH_SIZE = 256
PATCH_ITERATIONS = 20
PATCH_NONZERO = 4

EPOCHS_PER_ITERATION = 4
RELAXATION = 1.4  # lower than for coding, since the atoms move after a few epochs
MOMENTUM = 0.9
REPAIR_INTERVAL = 10  # iterations between the replacement of unused atoms and the centering of truncated ones
REPAIR_END = 0.6  # the fraction of a run after which a changed atom would not converge
MIN_USAGE = 1e-3  # an atom is unused if its code has less than this times the mean energy
MAX_EDGE_RATIO = 0.3  # an atom is truncated if one edge has less than this times the energy of the other

# Large training sets: all runs use a subset, and the best one is refined on the full set.
SUBSET_SIZE = 2**17
SUBSET_CROP_SIZE = 2**12
REFINEMENT_FRACTION = 0.2  # of max_iter


class LearningOptions(NamedTuple):
    """See `circlet.ConvolutionalDictionary`."""

    penalty: float
    positive: bool
    n_init: int
    max_iter: int
    tol: float
    n_jobs: int | None


class LearningResult(NamedTuple):
    atoms: FloatArray  # those with the lowest objective, shape (n_atoms, *atom_shape, n_channels)
    objectives: FloatArray  # per iteration


def learn_atoms(
    signals: Sequence[FloatArray],
    n_atoms: int,
    atom_shape: Shape,
    initial_atoms: FloatArray | None,
    options: LearningOptions,
    rng: np.random.Generator,
) -> LearningResult:
    """Learn from canonical `signals`. The first run starts from `initial_atoms`, if they are given."""
    is_large = count_samples(signals) > 2 * SUBSET_SIZE
    subset = draw_crops(signals, atom_shape, SUBSET_CROP_SIZE, SUBSET_SIZE, rng) if is_large else signals
    stack = SignalStack(subset, atom_shape, np.float32)
    results = []
    for run in range(options.n_init):
        atoms = (
            _initialize_atoms(stack, n_atoms, options.n_jobs, rng) if run or initial_atoms is None else initial_atoms
        )
        results.append(_alternate_updates(stack, atoms, options, int(REPAIR_END * options.max_iter)))
    best = min(results, key=lambda result: result.objectives.min())
    if not is_large:
        return best
    options = options._replace(max_iter=math.ceil(REFINEMENT_FRACTION * options.max_iter))
    return _alternate_updates(SignalStack(signals, atom_shape, np.float32), best.atoms, options, repair_end=0)


def _initialize_atoms(stack: SignalStack, n_atoms: int, n_jobs: int | None, rng: np.random.Generator) -> FloatArray:
    """Learn circular generators from patches, center their energy, and give them mostly positive amplitudes."""
    atom_shape = stack.atom_shape
    generators = draw_random_generators(n_atoms, atom_shape, stack.n_channels, rng)
    signals = [stack.view_signal(stack.samples, index) for index in range(len(stack.shapes))]
    if not np.greater_equal(stack.shapes, atom_shape).all(1).any():
        return generators
    n_patches = min(N_PATCHES, max(PATCH_BATCH_SIZE, 2**24 // generators[0].size))
    patches = draw_patches(signals, atom_shape, n_patches, rng, n_channels=stack.n_channels, channel_axis=-1)[0]
    n_nonzero = min(PATCH_NONZERO, max(1, math.prod(atom_shape) // 2))
    state = LearningState(
        Dictionary(generators, atom_shape, n_nonzero=n_nonzero, constant_atom=False), int(rng.integers(2**32))
    )
    rows = PatchMatrix(patches, n_jobs)
    model = deque(iter_minibatch_updates(state, rows, PATCH_BATCH_SIZE, "joint", PATCH_ITERATIONS, 0.0), 1)[0].model

    codes = Coder(model, np.float32).encode(patches[: 4 * PATCH_BATCH_SIZE], n_jobs)
    third_moments = np.bincount(codes.indices // model.n_shifts, codes.values.astype(np.float64) ** 3, n_atoms)
    atoms = model.generators.copy()
    for atom, third_moment in zip(atoms, third_moments, strict=True):
        atom *= math.copysign(1, third_moment)
        for axis, length in enumerate(atom_shape):
            phasor = _compute_energy_profile(atom, axis) @ np.exp(2j * np.pi * np.arange(length) / length)
            atom[...] = np.roll(atom, round((length - 1) / 2 - float(np.angle(phasor)) * length / (2 * np.pi)), axis)
    return atoms


def _alternate_updates(
    stack: SignalStack, atoms: FloatArray, options: LearningOptions, repair_end: int
) -> LearningResult:
    lasso = ConvolutionalLasso(stack, atoms, options.penalty, options.positive, options.n_jobs)
    objectives: list[float] = []
    best_atoms = lasso.packed_atoms
    previous_atoms = None  # the last update without its momentum
    last_repair = 0
    for iteration in track_progress(range(options.max_iter), options.max_iter, "learning"):
        lasso.extend_working_set()
        lasso.descend(EPOCHS_PER_ITERATION, relaxation=RELAXATION)
        objective = lasso.compute_objective()
        if objective < min(objectives, default=math.inf):
            best_atoms = lasso.packed_atoms
        if objectives and objective > objectives[-1]:
            previous_atoms = None
        objectives.append(objective)
        if iteration % REPAIR_INTERVAL == REPAIR_INTERVAL - 1 or not lasso.values.any():
            if iteration < repair_end and _repair_atoms(lasso):
                previous_atoms = None
                last_repair = iteration
                continue
            window = objectives[-REPAIR_INTERVAL:]
            if iteration - last_repair >= len(window) - 1 and np.ptp(window) <= options.tol * len(window) * objective:
                break
        updated = _step_atoms(lasso)
        extrapolated = updated if previous_atoms is None else updated + MOMENTUM * (updated - previous_atoms)
        previous_atoms = updated
        lasso.packed_atoms = normalize_atoms(extrapolated).astype(stack.dtype)
        lasso.recompute_residual()
    return LearningResult(normalize_atoms(stack.unpack_atoms(best_atoms)), np.array(objectives) * stack.scale**2)


def _step_atoms(lasso: ConvolutionalLasso) -> FloatArray:
    """Return the packed atoms after a Jacobi-preconditioned gradient step with an exact line search.

    The step is tangent to the unit spheres. The Lagrange multiplier of an atom's norm constraint is its share of the
    penalty, and adds to its curvature.
    """
    atoms = lasso.packed_atoms
    multipliers = lasso.penalty * np.bincount(lasso.atom_indices, np.abs(lasso.values), len(atoms))
    gradient = lasso.correlate(lasso.residual)
    gradient -= np.vecdot(gradient, atoms)[:, None] * atoms
    direction = (gradient * invert_positive(_compute_code_energies(lasso) + multipliers)[:, None]).astype(atoms.dtype)
    change = lasso.convolve(direction, np.zeros_like(lasso.residual)) * lasso.stack.observed
    curvature = np.square(change).sum(dtype=np.float64) + multipliers @ compute_norms(direction) ** 2
    return normalize_atoms(atoms + (np.vdot(gradient, direction) / curvature if curvature else 0) * direction)


def _compute_code_energies(lasso: ConvolutionalLasso) -> FloatArray:
    return np.bincount(lasso.atom_indices, np.square(lasso.values), len(lasso.packed_atoms)).astype(np.float64)


def _compute_energy_profile(atom: FloatArray, axis: int) -> FloatArray:
    return np.square(np.moveaxis(atom, axis, 0)).reshape(atom.shape[axis], -1).sum(1)


def _repair_atoms(lasso: ConvolutionalLasso) -> bool:
    """Replace unused atoms and shift truncated ones, with their codes. Return whether any atom changed."""
    stack = lasso.stack
    original = stack.unpack_atoms(lasso.packed_atoms)
    atoms = original.copy()
    for index, atom in enumerate(atoms):
        for axis, length in enumerate(stack.atom_shape):
            width = max(1, length // 8)
            profile = _compute_energy_profile(atom, axis)
            first, last = profile[:width].sum(), profile[-width:].sum()
            if length > 2 and min(first, last) < MAX_EDGE_RATIO * max(first, last) and max(first, last) > 0.01:
                shift = width if last < first else -width
                atom[...] = scipy.ndimage.shift(atom, shift * (np.arange(atom.ndim) == axis), order=0)
                lasso.positions[lasso.atom_indices == index] -= shift * stack.strides[axis]
    energies = _compute_code_energies(lasso)
    unused = np.flatnonzero(energies <= MIN_USAGE * energies.mean())
    windows = _find_largest_residuals(lasso, len(unused))
    replaced = unused[: len(windows)]
    for index, window in zip(replaced, windows, strict=True):
        atoms[index] = window
    if np.array_equal(atoms, original):
        return False
    is_valid = (lasso.positions >= 0) & stack.is_position.take(lasso.positions, mode="clip")
    lasso.select_entries(is_valid & (lasso.positions < len(stack.is_position)) & ~np.isin(lasso.atom_indices, replaced))
    lasso.sort_entries()
    lasso.packed_atoms = stack.pack_atoms(normalize_atoms(atoms))
    lasso.recompute_residual()
    return True


def _find_largest_residuals(lasso: ConvolutionalLasso, count: int) -> list[FloatArray]:
    """Return up to `count` disjoint windows of the residual, of the largest norms above the penalty."""
    if not count:
        return []
    stack = lasso.stack
    residual = stack.view_padded(lasso.residual)
    energies = compute_window_energies(residual, stack.atom_shape)
    padded = np.pad(residual, [*(((n - 1) // 2, n // 2) for n in stack.atom_shape), (0, 0)])
    windows: list[FloatArray] = []
    while len(windows) < count and energies.max() > lasso.penalty**2:
        center = np.unravel_index(energies.argmax(), energies.shape)
        windows.append(padded[tuple(slice(i, i + n) for i, n in zip(center, stack.atom_shape, strict=True))])
        energies[tuple(slice(max(i - n + 1, 0), i + n) for i, n in zip(center, stack.atom_shape, strict=True))] = 0
    return windows
