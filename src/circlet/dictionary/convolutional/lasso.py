"""The convolutional lasso, ``min ½‖x - Σ d_k * z_k‖² + penalty · Σ‖z_k‖₁``, by coordinate descent on a working set.

Each round correlates the residual with all atoms, adds the local maxima that violate the optimality conditions to the
working set, and runs coordinate descent on that set. Only the residual and the nonzeros are stored.

References
----------
Moreau and Gramfort, "DiCoDiLe: distributed convolutional dictionary learning", 2020.
Massias, Gramfort and Salmon, "Celer: a fast solver for the lasso with dual extrapolation", 2018.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circlet.dictionary.convolutional.kernels import add_windows, find_best_atoms, run_coordinate_descent
from circlet.dictionary.convolutional.stack import CHUNK_LENGTH, SignalStack
from circlet.simd.vector import VECTOR_BYTES, aligned_zeros
from circlet.utils.parallel import thread_map
from circlet.utils.types import Array

SEGMENT_LENGTH = 2**16  # positions in one thread's task
RELAXATION = 1.7
MAX_ROUNDS = 300
EPOCHS_PER_ROUND = 30


class ConvolutionalLasso:
    """The state of the solver: a sparse code of a `SignalStack`, and its residual.

    Attributes
    ----------
    penalty : float
        Like `values` and `residual`, divided by the stack's `scale`.
    packed_atoms : ndarray of shape (n_atoms, packed_length)
    positions, atom_indices, values : ndarray of shape (n_entries,)
        The working set, sorted by flat position and then by atom. Some values may be zero.
    residual : ndarray
        Laid out like the stack's `samples`.
    """

    def __init__(self, stack: SignalStack, atoms: Array, penalty: float, positive: bool, n_jobs: int | None) -> None:
        self.stack = stack
        self.penalty = penalty / stack.scale
        self.positive = bool(positive)
        self.n_jobs = n_jobs
        self.packed_atoms = stack.pack_atoms(atoms)
        self.positions = np.empty(0, np.int64)
        self.atom_indices = np.empty(0, np.int64)
        self.values = np.empty(0, stack.dtype)
        self.residual = stack.samples.copy()
        self._packed_offsets = np.arange(0, self.packed_atoms.shape[1], VECTOR_BYTES // stack.dtype.itemsize)
        n_positions = len(stack.is_position)
        segment_length = CHUNK_LENGTH * math.ceil(max(SEGMENT_LENGTH, stack.window_extent) / CHUNK_LENGTH)
        self._segment_bounds = [*range(0, n_positions, segment_length), n_positions]

    def solve(self, tolerance: float) -> None:
        """Run rounds until one lowers the objective by at most `tolerance` times its value."""
        objective = self.compute_objective()
        for _ in range(MAX_ROUNDS):
            self.extend_working_set()
            self.descend(EPOCHS_PER_ROUND, tolerance * objective / EPOCHS_PER_ROUND)
            previous_objective = objective
            objective = self.compute_objective()
            if previous_objective - objective <= tolerance * objective:
                break
        self.select_entries(self.values != 0)

    def compute_objective(self) -> float:
        """Return the objective, divided by the square of the stack's `scale`."""
        squared_error = np.square(self.residual).sum(dtype=np.float64)
        return float(squared_error / 2 + self.penalty * np.abs(self.values).sum(dtype=np.float64))

    def extend_working_set(self) -> None:
        """Drop the zeros from the working set, and add the local maxima of correlation that exceed the penalty."""
        scores, best_atoms = self._find_best_atoms()
        candidates = np.flatnonzero((scores > self.penalty) & self.stack.is_position)
        candidate_scores = scores[candidates]
        is_maximum = np.ones(len(candidates), bool)
        for stride in self.stack.strides:
            for neighbors in (candidates - stride, candidates + stride):
                is_smaller = candidate_scores < scores.take(neighbors, mode="clip")
                is_maximum &= ~(is_smaller & self.stack.is_position.take(neighbors, mode="clip"))
        candidates = candidates[is_maximum]
        self.select_entries(self.values != 0)
        self.positions = np.concatenate([self.positions, candidates])
        self.atom_indices = np.concatenate([self.atom_indices, best_atoms[candidates].astype(np.int64)])
        self.values = np.concatenate([self.values, np.zeros(len(candidates), self.stack.dtype)])
        self.sort_entries()

    def select_entries(self, selection: Array) -> None:
        """Index the working set by `selection`. The residual is not updated."""
        self.positions = self.positions[selection]
        self.atom_indices = self.atom_indices[selection]
        self.values = self.values[selection]

    def sort_entries(self) -> None:
        """Sort the working set, and keep the first of any duplicates."""
        keys = self.positions * len(self.packed_atoms) + self.atom_indices
        order = np.argsort(keys, kind="stable")
        self.select_entries(order[np.diff(keys[order], prepend=-1) != 0])

    def descend(
        self, max_epochs: int, min_decrease: float = 0.0, penalties: Array | None = None, relaxation: float = RELAXATION
    ) -> None:
        """Run coordinate descent on the working set. `penalties`, one per entry, replace `penalty`."""
        penalties = np.full(len(self.values), self.penalty) if penalties is None else penalties.astype(np.float64)
        bounds = np.searchsorted(self.positions, self._segment_bounds)
        segments = [slice(start, stop) for start, stop in pairwise(bounds)]

        def descend_segment(entries: slice) -> None:
            run_coordinate_descent(
                self.residual, self.stack.observed, self.packed_atoms, self.stack.vector_offsets,
                self.positions[entries], self.atom_indices[entries], self.values[entries], penalties[entries],
                self.positive, relaxation, max_epochs, min_decrease / len(segments),
            )  # fmt: skip

        # Windows overlap only between adjacent segments. The last one also overlaps the first one's next channel.
        for group in (segments[:-1:2], segments[1:-1:2], segments[-1:]):
            self._run_tasks(descend_segment, group)

    def convolve(self, packed_atoms: Array, out: Array) -> Array:
        """Add the convolution of the code with `packed_atoms` to the flat signal `out`, and return it."""
        starts = self.atom_indices * packed_atoms.shape[1]
        offsets = self.stack.vector_offsets
        add_windows(out, self.positions, offsets, packed_atoms.ravel(), starts, self._packed_offsets, self.values)
        return out

    def correlate(self, flat_signal: Array) -> Array:
        """Apply the adjoint of `convolve` in its atoms to `flat_signal`, and return packed atoms."""
        sums = np.zeros_like(self.packed_atoms)
        starts = self.atom_indices * sums.shape[1]
        offsets = self.stack.vector_offsets
        add_windows(sums.ravel(), starts, self._packed_offsets, flat_signal, self.positions, offsets, self.values)
        sums.reshape(len(sums), len(self.stack.row_offsets), -1)[..., self.stack.atom_shape[-1] :] = 0
        return sums

    def recompute_residual(self) -> None:
        """Bring the residual up to date after a change of the atoms or of the code."""
        self.residual = self.convolve(-self.packed_atoms, self.stack.samples.copy())
        self.residual *= self.stack.observed

    def _find_best_atoms(self) -> tuple[Array, Array]:
        stack = self.stack
        scores, best_atoms = np.empty((2, len(stack.is_position)), stack.dtype)
        atom_rows = stack.view_atom_rows(self.packed_atoms).swapaxes(0, 1).copy()

        def search_segment(span: slice) -> None:
            hankel = sliding_window_view(self.residual[span.start :], stack.atom_shape[-1]).T
            scratch = aligned_zeros((len(self.packed_atoms), CHUNK_LENGTH), stack.dtype)
            find_best_atoms(
                hankel, atom_rows, stack.row_offsets, self.positive, scratch, scores[span], best_atoms[span]
            )

        self._run_tasks(search_segment, [slice(start, stop) for start, stop in pairwise(self._segment_bounds)])
        return scores, best_atoms

    def _run_tasks(self, function: Callable[[slice], None], spans: list[slice]) -> None:
        # A single task skips the BLAS thread limit of `thread_map`, which costs as much as a small task.
        list(thread_map(function, spans, self.n_jobs) if len(spans) > 1 else map(function, spans))
