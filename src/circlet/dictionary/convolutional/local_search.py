"""Local search on the support of a sparse code, for events that overlap too much for the lasso to separate them.

The objective is ``½‖residual‖² + cost · n_events``. A move removes one event and its closest neighbors, and inserts the
best zero to three shifted atoms nearby: one or two by exhaustive search, the third greedily. The amplitudes of all
neighbors are refitted by least squares.

References
----------
Soussen, Idier, Brie and Duan, "From Bernoulli-Gaussian deconvolution to sparse signal restoration", 2011.
"""

from collections import deque

import numpy as np
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view

from circlet.utils.types import BoolArray, FloatArray, IntArray

N_CANDIDATES = 64  # shifted atoms, those whose envelopes overlap the event's most
REMOVAL_COUNTS = (2, 4, 7, 12)  # of events in one move
MAX_NEIGHBORS = 11  # a denser code is a texture rather than separate events, and is left as it is
MIN_INDEPENDENT_ENERGY = 0.05  # the energy that an inserted atom must have outside the span of the others
MAX_MOVES_PER_EVENT = 10


class EventSearch:
    """A code whose support is being improved.

    Parameters
    ----------
    residual, observed : ndarray of shape (*signal_shape, n_channels)
        `observed` is 1 at observed samples and 0 at the others, where `residual` is 0.
    atoms : ndarray of shape (n_atoms, *atom_shape, n_channels)
    codes : ndarray of shape (*signal_shape, n_atoms)
    cost : float
        Of one event, in the units of the squared error.
    min_amplitude : float
        Of an inserted event.
    positive : bool
    """

    def __init__(
        self, residual: FloatArray, observed: FloatArray, atoms: FloatArray, codes: FloatArray, cost: float,
        min_amplitude: float, positive: bool,
    ) -> None:  # fmt: skip
        self._cost = cost
        self._min_amplitude = min_amplitude
        self._positive = positive
        self._signal_shape = np.array(codes.shape[:-1])
        # Neighbors lie within `radius` of an event, so their atoms lie in a window of 3 * radius + 1 samples.
        radius = self._radius = np.array(atoms.shape[1:-1]) - 1
        signal_padding = [*((n + n // 2, 2 * n - n // 2) for n in radius), (0, 0)]
        self._residual = np.pad(residual, signal_padding)
        self._observed = np.pad(observed, signal_padding)
        self._codes = np.pad(codes, [*((n, n) for n in radius), (0, 0)])
        padded_atoms = np.pad(atoms, [(0, 0), *((2 * n, 2 * n) for n in radius), (0, 0)])
        windows = sliding_window_view(padded_atoms, (1, *(3 * radius + 1), atoms.shape[-1]))
        # Indexed like a neighborhood of the codes, by shift and atom.
        self._shifted_atoms = np.moveaxis(np.flip(windows, tuple(range(1, len(radius) + 1))), 0, len(radius))
        self._envelopes = np.sqrt(np.square(atoms).sum(-1))
        self._rankings: dict[int, tuple[FloatArray, IntArray]] = {}

    def improve_codes(self) -> FloatArray:
        """Apply moves until none lowers the objective, and return the codes."""
        codes = self._codes[tuple(slice(n, n + m) for n, m in zip(self._radius, self._signal_shape, strict=True))]
        queue = deque(map(tuple, np.argwhere(codes).tolist()))
        queued = set(queue)
        for _ in range(MAX_MOVES_PER_EVENT * len(queue)):
            if not queue:
                break
            event = queue.popleft()
            queued.remove(event)
            if codes[event]:
                changed = [other for other in self._apply_best_move(event) if other not in queued]
                queue.extend(changed)
                queued.update(changed)
        return codes

    def _rank_overlaps(self, atom: int) -> tuple[FloatArray, IntArray]:
        """Return the envelope overlap of `atom` with each entry of a flat neighborhood, and the largest's indices."""
        if atom not in self._rankings:
            envelope = self._envelopes[atom]
            overlaps = np.stack([scipy.signal.correlate(envelope, other) for other in self._envelopes], -1).ravel()
            self._rankings[atom] = overlaps, np.argsort(-overlaps, kind="stable")[:N_CANDIDATES]
        return self._rankings[atom]

    def _apply_best_move(self, event: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Apply the best move around `event` if it lowers the objective. Return the events that it may affect."""
        corner = np.array(event[:-1])
        neighborhood = self._codes[tuple(map(slice, corner, corner + 2 * self._radius + 1))]
        current = np.flatnonzero(neighborhood)
        if len(current) > MAX_NEIGHBORS + 1:
            return []
        overlaps, candidates = self._rank_overlaps(event[-1])
        current = current[np.argsort(overlaps[current])]  # the event comes last, after its closest neighbors
        indices = np.unravel_index(np.concatenate([current, candidates]), neighborhood.shape)
        positions = np.column_stack(indices[:-1]) + corner - self._radius
        is_inside = ((positions >= 0) & (positions < self._signal_shape)).all(1)
        window = tuple(map(slice, corner, corner + 3 * self._radius + 1))
        rows = self._shifted_atoms[indices].reshape(len(positions), -1) * self._observed[window].ravel()
        rows *= is_inside[:, None]
        residual = self._residual[window].ravel()
        amplitudes = neighborhood[indices][: len(current)]
        target = residual + amplitudes @ rows[: len(current)]
        support, values = self._choose_support((rows @ rows.T).astype(np.float64), rows @ target, len(current))
        updated = target - values @ rows[support]
        gain = (residual @ residual - updated @ updated) / 2 + self._cost * (len(current) - len(support))
        if gain <= 0.01 * self._cost or not self._is_large(values).all():
            return []
        self._residual[window] = updated.reshape(self._residual[window].shape)
        neighborhood[...] = 0
        neighborhood[tuple(axis_indices[support] for axis_indices in indices)] = values
        return list(map(tuple, np.column_stack([positions, indices[-1]])[support].tolist()))

    def _choose_support(
        self, gram: FloatArray, correlations: FloatArray, n_current: int
    ) -> tuple[list[int], FloatArray]:
        """Return the best support and its amplitudes. The first `n_current` rows are the present events."""
        supports = []
        for n_fixed in {max(n_current - n_removed, 0) for n_removed in REMOVAL_COUNTS}:
            fixed = list(range(n_fixed))
            reduced_gram, reduced = _project_out(gram, correlations, fixed)
            supports += [fixed, fixed + self._select_one(np.diagonal(reduced_gram), reduced)]
            support = fixed + self._select_pair(reduced_gram, reduced)
            reduced_gram, reduced = _project_out(gram, correlations, support)
            supports += [support, support + self._select_one(np.diagonal(reduced_gram), reduced)]

        def compute_objective(solution: tuple[list[int], FloatArray]) -> float:
            support, values = solution
            objective = self._cost * len(support) - values @ correlations[support] / 2
            return float(objective) if self._is_large(values).all() else np.inf

        return min(
            ((support, _solve_on_support(gram, support, correlations)) for support in supports), key=compute_objective
        )

    def _select_pair(self, gram: FloatArray, correlations: FloatArray) -> list[int]:
        norms = np.diagonal(gram)
        norms = norms * (norms > MIN_INDEPENDENT_ENERGY)
        determinants = norms[:, None] * norms - gram**2
        determinants[determinants <= MIN_INDEPENDENT_ENERGY * np.maximum(norms[:, None], norms)] = np.inf
        values = (correlations[:, None] * norms - gram * correlations) / determinants  # of atom i in the pair (i, j)
        gains = np.where(self._is_large(values), values * correlations[:, None], -np.inf)
        return _find_positive_maximum(gains + gains.T)

    def _select_one(self, norms: FloatArray, correlations: FloatArray) -> list[int]:
        values = correlations / np.where(norms > MIN_INDEPENDENT_ENERGY, norms, np.inf)
        return _find_positive_maximum(values * correlations * self._is_large(values))

    def _is_large(self, values: FloatArray) -> BoolArray:
        return (values if self._positive else np.abs(values)) > self._min_amplitude


def _find_positive_maximum(gains: FloatArray) -> list[int]:
    """Return the index of the largest of `gains` along each axis, or no index if none is positive."""
    index = np.unravel_index(gains.argmax(), gains.shape)
    return list(map(int, index)) if gains[index] > 0 else []


def _solve_on_support(gram: FloatArray, support: list[int], right_side: FloatArray) -> FloatArray:
    return np.linalg.solve(gram[support][:, support] + 1e-9 * np.eye(len(support)), right_side[support])


def _project_out(gram: FloatArray, correlations: FloatArray, support: list[int]) -> tuple[FloatArray, FloatArray]:
    """Return the Gram matrix and the correlations in the orthogonal complement of the atoms in `support`."""
    weights = _solve_on_support(gram, support, gram)
    return gram - gram[:, support] @ weights, correlations - correlations[support] @ weights
