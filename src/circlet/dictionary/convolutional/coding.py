"""Codes, reconstructions and events of one canonical signal, ``(*signal_shape, n_channels)`` with NaN where missing."""

import numpy as np

from circlet.dictionary.convolutional.lasso import ConvolutionalLasso
from circlet.dictionary.convolutional.local_search import EventSearch
from circlet.dictionary.convolutional.model import ConvolutionalModel
from circlet.dictionary.convolutional.preprocessing import estimate_baseline, estimate_penalty
from circlet.dictionary.convolutional.stack import SignalStack
from circlet.dictionary.events import Events, SimilarPairs, find_similar_pairs, locate_peaks, merge_votes
from circlet.utils.types import FloatArray, IntArray

N_REWEIGHTINGS = 4
MIN_EVENT_CORRELATION = 0.9  # nonzeros whose shifted atoms have a higher correlation are one event
MIN_ADJACENT_CORRELATION = 0.5  # the same for one atom at adjacent positions: an event between two samples
REFIT_EPOCHS = 100
# An event must explain the energy of this many sigmas of the residual, and of this fraction of the penalty.
EVENT_SIGMAS = 3.5
MIN_PENALTY_FRACTION = 0.25


def encode_signal(signal: FloatArray, model: ConvolutionalModel, tolerance: float, n_jobs: int | None) -> FloatArray:
    """Return the code maps of `signal`, shape (n_atoms, *signal_shape)."""
    lasso = _solve_lasso(_subtract_baseline(signal, model), model, tolerance, n_jobs)
    codes = np.zeros((model.n_atoms, *signal.shape[:-1]), signal.dtype)
    codes[lasso.atom_indices, *_get_coordinates(lasso).T] = lasso.values * lasso.stack.scale
    return codes


def decode_codes(codes: FloatArray, model: ConvolutionalModel) -> FloatArray:
    """Return the sum of the convolutions of `codes`, shape (n_atoms, *signal_shape), with the atoms."""
    zeros = np.broadcast_to(codes.dtype.type(0), (*codes.shape[1:], model.n_channels))
    lasso = ConvolutionalLasso(SignalStack([zeros], model.atom_shape, codes.dtype), model.atoms, 0.0, False, 1)
    _set_code_maps(lasso, np.moveaxis(codes, 0, -1))
    return _synthesize_signal(lasso)


def reconstruct_signal(
    signal: FloatArray, model: ConvolutionalModel, tolerance: float, n_jobs: int | None
) -> FloatArray:
    """Return the approximation of `signal`, with its baseline and at its missing samples too."""
    baseline = estimate_baseline(signal, model.atom_shape) if model.origin.mean_removed else 0
    return _synthesize_signal(_solve_lasso(signal - baseline, model, tolerance, n_jobs)) + baseline


def find_convolutional_events(
    signal: FloatArray, model: ConvolutionalModel, threshold: float, tolerance: float, n_jobs: int | None
) -> Events:
    """Return the events in `signal` with an absolute amplitude of at least `threshold`.

    The lasso shrinks amplitudes, and spreads an event over similar shifts. Reweighting concentrates it again, a
    local search corrects the support where events overlap, and least squares gives the amplitudes.

    References
    ----------
    Candès, Wakin and Boyd, "Enhancing sparsity by reweighted L1 minimization", 2008.
    """
    lasso = _solve_lasso(_subtract_baseline(signal, model), model, tolerance, n_jobs)
    min_decrease = tolerance * lasso.compute_objective() / REFIT_EPOCHS
    for _ in range(N_REWEIGHTINGS):
        lasso.descend(REFIT_EPOCHS, min_decrease, lasso.penalty / (1 + np.abs(lasso.values) / lasso.penalty))
    _merge_similar_entries(lasso, model)
    lasso.descend(REFIT_EPOCHS, min_decrease, np.zeros(len(lasso.values)))
    # An isolated waveform needs an amplitude above the penalty to enter the code; a smaller one is a fitting artifact.
    lasso.select_entries(np.abs(lasso.values) > lasso.penalty)
    lasso.recompute_residual()
    lasso.descend(REFIT_EPOCHS, min_decrease, np.zeros(len(lasso.values)))
    _search_support(lasso, model)
    _merge_similar_entries(lasso, model)
    lasso.descend(REFIT_EPOCHS, min_decrease, np.zeros(len(lasso.values)))

    amplitudes = lasso.values * lasso.stack.scale
    peak_offsets = locate_peaks(model.atoms) - (np.array(model.atom_shape) - 1) // 2
    positions = _get_coordinates(lasso) + peak_offsets[lasso.atom_indices]
    is_inside = ((positions >= 0) & (positions < signal.shape[:-1])).all(1)
    is_event = is_inside & (amplitudes != 0) & (np.abs(amplitudes) >= threshold)
    return Events.from_unsorted(positions[is_event], lasso.atom_indices[is_event], amplitudes[is_event])


def _subtract_baseline(signal: FloatArray, model: ConvolutionalModel) -> FloatArray:
    return signal - estimate_baseline(signal, model.atom_shape) if model.origin.mean_removed else signal


def _solve_lasso(
    signal: FloatArray, model: ConvolutionalModel, tolerance: float, n_jobs: int | None
) -> ConvolutionalLasso:
    penalty = model.penalty or estimate_penalty([signal], model.atom_shape)
    stack = SignalStack([signal], model.atom_shape, signal.dtype)
    lasso = ConvolutionalLasso(stack, model.atoms, penalty, model.positive, n_jobs)
    lasso.solve(tolerance)
    return lasso


def _synthesize_signal(lasso: ConvolutionalLasso) -> FloatArray:
    flat_signal = lasso.convolve(lasso.packed_atoms, np.zeros_like(lasso.residual))
    return lasso.stack.view_signal(flat_signal, 0) * lasso.stack.scale


def _get_coordinates(lasso: ConvolutionalLasso) -> IntArray:
    """Return the code index of each entry of a single signal's working set, shape (n_entries, n_axes)."""
    return np.column_stack(np.unravel_index(lasso.positions, lasso.stack.padded_shape))


def _merge_similar_entries(lasso: ConvolutionalLasso, model: ConvolutionalModel) -> None:
    """Replace each cluster of nonzeros with nearly equal shifted atoms by its largest member."""
    pairs = find_similar_pairs(model.atoms.astype(np.float64), MIN_ADJACENT_CORRELATION)
    is_adjacent = (pairs.first == pairs.second) & (np.abs(pairs.lags).max(1) <= 1) & (pairs.correlations > 0)
    pairs = SimilarPairs(
        *(field[is_adjacent | (np.abs(pairs.correlations) > MIN_EVENT_CORRELATION)] for field in pairs)
    )
    padding = np.abs(pairs.lags).max(0, initial=0)
    votes = np.zeros((*(lasso.stack.shapes[0] + 2 * padding), model.n_atoms))
    indices = (*(_get_coordinates(lasso) + padding).T, lasso.atom_indices)
    votes[indices] = lasso.values
    lasso.values = merge_votes(votes, pairs, np.zeros(votes.size), 0.0)[indices].astype(lasso.stack.dtype)
    lasso.select_entries(lasso.values != 0)
    lasso.recompute_residual()


def _set_code_maps(lasso: ConvolutionalLasso, codes: FloatArray) -> None:
    """Set the working set to the nonzeros of `codes`, shape (*signal_shape, n_atoms). The residual is not updated."""
    *coordinates, atom_indices = np.nonzero(codes)
    lasso.atom_indices = atom_indices.copy()  # the kernels take contiguous arrays
    lasso.positions = np.ravel_multi_index(coordinates, lasso.stack.padded_shape)
    lasso.values = codes[*coordinates, atom_indices]


def _search_support(lasso: ConvolutionalLasso, model: ConvolutionalModel) -> None:
    """Run `EventSearch`, in which an event must lower the error by more than noise would."""
    stack = lasso.stack
    residual = stack.view_signal(lasso.residual, 0)
    observed = stack.view_signal(stack.observed, 0)
    sigma = np.sqrt(np.square(residual).sum(dtype=np.float64) / max(observed.sum(dtype=np.float64), 1))
    cost = max(EVENT_SIGMAS * sigma, MIN_PENALTY_FRACTION * lasso.penalty) ** 2 / 2
    codes = np.zeros((*stack.shapes[0], model.n_atoms), stack.dtype)
    codes[*_get_coordinates(lasso).T, lasso.atom_indices] = lasso.values
    search = EventSearch(
        residual, observed, model.atoms.astype(stack.dtype), codes, cost, lasso.penalty, model.positive
    )
    _set_code_maps(lasso, search.improve_codes())
    lasso.recompute_residual()
