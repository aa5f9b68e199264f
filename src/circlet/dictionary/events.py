"""Events: the positions in a signal at which the generators occur.

Each nonzero in the code of each overlapping patch is a vote for a generator at a position. Votes for one position are
averaged, with most weight on the patches that contain the full generator. Non-maximum suppression then merges each
vote, in order of magnitude, with its neighbors of similar shape, and drops what few patches support.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.fft

from circlet.dictionary.coder import get_coder
from circlet.dictionary.model import SparseModel, compute_norms, normalize_atoms
from circlet.dictionary.signals import subtract_means
from circlet.dsp.patches import TILE_VALUES, PatchGrid, choose_stride, compute_flat_offsets
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.tiling.plan import Tile, choose_tile_shape, split_into_tiles
from circlet.utils.parallel import thread_map
from circlet.utils.progress import track_progress
from circlet.utils.types import Array, FloatArray, IntArray, Shape
from circlet.utils.validation import get_float_dtype

MIN_CORRELATION = 0.3  # shifted generators with a higher correlation describe one event
MIN_SUPPORT = 0.25  # the fraction of the votes at its position that an event needs
WEIGHT_EXPONENT = 8  # a vote's weight is this power of the generator's energy inside the patch
MAX_OVERLAP = 128  # patches per sample


class Events(NamedTuple):
    """Occurrences of generators, or of convolutional atoms, in order of position."""

    position: IntArray  # (n_events,), or (n_events, n_axes) for more than one axis
    generator: IntArray
    amplitude: FloatArray

    @classmethod
    def from_unsorted(cls, positions: IntArray, generators: IntArray, amplitudes: FloatArray) -> "Events":
        """Sort events whose `positions` have shape (n_events, n_axes)."""
        order = np.lexsort((generators, *positions.T[::-1]))
        positions = positions[order].astype(np.intp)
        return cls(
            positions[:, 0] if positions.shape[1] == 1 else positions,
            generators[order].astype(np.intp),
            amplitudes[order],
        )


class SimilarPairs(NamedTuple):
    """Generator ``second[i]``, placed ``lags[i]`` after generator ``first[i]``, has ``correlations[i]`` with it."""

    first: IntArray  # sorted
    second: IntArray
    lags: IntArray  # (n_pairs, n_axes)
    correlations: FloatArray


def find_events(signal: Array, model: SparseModel, threshold: float, n_jobs: int | None) -> Events:
    """Return the events with an absolute amplitude of at least `threshold` in a canonical `signal`."""
    if model.is_complex:
        raise ValueError("events requires a real dictionary, but the generators are complex")
    if signal.ndim - 1 != len(model.patch_shape):
        raise ValueError(
            f"the dictionary has patch_shape={model.patch_shape} but signal has {signal.ndim - 1} signal axes; "
            "use a dictionary learned from this kind of signal, or name the channels with channel_axis"
        )
    if signal.shape[-1] != model.n_channels:
        raise ValueError(
            f"the dictionary has n_channels={model.n_channels} but signal has {signal.shape[-1]}; check channel_axis, "
            "or pass the channels one at a time to a single-channel dictionary"
        )
    shape = signal.shape[:-1]
    period = np.array(model.period)
    stride = choose_stride(model.patch_shape, MAX_OVERLAP)
    centered, peaks = _center_generators(model.generators)
    peak_offsets, weights = _compute_vote_weights(model, centered, peaks, stride)
    pairs = find_similar_pairs(normalize_atoms(centered), MIN_CORRELATION)
    coder = get_coder(model, get_float_dtype(signal.dtype))
    n_shifted = len(weights)
    factors = weights * coder.table.scales[:n_shifted] * np.repeat(compute_norms(centered), model.n_shifts)

    def find_tile_events(tile: Tile) -> tuple[IntArray, IntArray, FloatArray]:
        samples = signal[tile.outer].astype(coder.dtype)
        grid = PatchGrid(samples.shape[:-1], model.patch_shape, stride)
        rows = grid.cut(samples)
        subtract_means(model, rows)
        codes = coder.encode(rows).to_csr(model.n_atoms)[:, :n_shifted].tocoo()
        padding = 2 * period  # holds every vote, and every neighbor of one
        padded_shape = (*(grid.shape + 2 * padding), len(centered))
        strides = np.cumprod(padded_shape[:0:-1])[::-1]
        corners = (
            compute_flat_offsets(grid.counts, strides * stride) + (padding - np.array(grid.padding)[:, 0]) @ strides
        )
        indices = corners[codes.row] + (peak_offsets @ strides + np.arange(n_shifted) // model.n_shifts)[codes.col]
        votes = np.bincount(indices, codes.data * factors[codes.col], math.prod(padded_shape))
        support = np.bincount(indices, weights[codes.col], len(votes))
        amplitudes = merge_votes(votes.reshape(padded_shape), pairs, support, MIN_SUPPORT)
        core = amplitudes[
            tuple(slice(n + span.start, n + span.stop) for n, span in zip(padding, tile.inner, strict=True))
        ]
        *coordinates, generators = np.nonzero((core != 0) & (np.abs(core) >= threshold))
        positions = np.column_stack(coordinates) + np.array([span.start for span in tile.core])
        return positions, generators, core[*coordinates, generators].astype(coder.dtype)

    tile_shape = choose_tile_shape(shape, TILE_VALUES * math.prod(stride) // model.n_features)
    tiles = split_into_tiles(shape, np.maximum(tile_shape, 8 * period).tolist(), (2 * period).tolist(), stride)
    parts = track_progress(thread_map(find_tile_events, tiles, n_jobs), len(tiles), "events")
    return Events.from_unsorted(*map(np.concatenate, zip(*parts, strict=True)))


def locate_peaks(generators: Array) -> IntArray:
    """Return the index of each generator's sample of most energy, shape (n_generators, n_axes)."""
    flat_indices = np.square(generators).sum(-1).reshape(len(generators), -1).argmax(1)
    return np.column_stack(np.unravel_index(flat_indices, generators.shape[1:-1]))


def find_similar_pairs(generators: FloatArray, min_correlation: float) -> SimilarPairs:
    """Return the linear shifts at which unit-norm `generators` have an absolute correlation over `min_correlation`."""
    fft_shape = 2 * np.array(generators.shape[1:-1])
    axes = tuple(range(1, len(fft_shape) + 1))
    spectra = scipy.fft.rfftn(generators, fft_shape, axes)
    parts = []
    for first, spectrum in enumerate(spectra):
        correlations = scipy.fft.irfftn((spectrum * spectra.conj()).sum(-1), fft_shape, axes)
        second, *lags = np.nonzero(np.abs(correlations) > min_correlation)
        signed_lags = (np.column_stack(lags) + fft_shape // 2) % fft_shape - fft_shape // 2
        parts.append((np.full(len(second), first), second, signed_lags, correlations[second, *lags]))
    return SimilarPairs(*map(np.concatenate, zip(*parts, strict=True)))


def merge_votes(votes: FloatArray, pairs: SimilarPairs, support: Array, min_support: float) -> FloatArray:
    """Return the event amplitudes for `votes`, shape (*padded_shape, n_generators), by non-maximum suppression.

    The padding must hold every lag of `pairs`. An event is dropped if the sum of the flat array `support` over its
    votes is below `min_support`. `votes` and `support` are overwritten.
    """
    flat_votes = votes.reshape(-1)
    nonzero = np.flatnonzero(flat_votes)
    amplitudes = np.zeros(votes.shape)
    if len(nonzero):
        order = nonzero[np.argsort(-np.abs(flat_votes[nonzero]), kind="stable")]
        indptr = np.searchsorted(pairs.first, np.arange(votes.shape[-1] + 1))
        distances = pairs.lags @ np.cumprod(votes.shape[:0:-1])[::-1] + pairs.second - pairs.first
        _suppress_neighbors(
            flat_votes, support, min_support, order, indptr, distances, pairs.correlations, amplitudes.ravel()
        )
    return amplitudes


def _center_generators(generators: Array) -> tuple[FloatArray, IntArray]:
    """Return the generators, rolled so that their peak is in the middle, and the original indices of the peaks."""
    peaks = locate_peaks(generators)
    shifts = np.array(generators.shape[1:-1]) // 2 - peaks
    axes = tuple(range(peaks.shape[1]))
    rolled = [np.roll(generator, shift, axes) for generator, shift in zip(generators, shifts, strict=True)]
    return np.array(rolled, np.float64), peaks


def _compute_vote_weights(
    model: SparseModel, centered: FloatArray, peaks: IntArray, stride: Shape
) -> tuple[IntArray, FloatArray]:
    """Return each atom's peak offset from the patch's corner, and its weight among the votes for one position."""
    period = np.array(model.period)
    shifts = np.indices(model.period).reshape(len(period), -1).T
    min_offset = (model.patch_shape - period) // 2  # of a long generator's repetitions, the one nearest the patch
    offsets = ((peaks[:, None] + shifts - min_offset) % period + min_offset).reshape(-1, len(period))
    inside_energy = np.square(centered).sum(-1)
    for axis, (n, m, start) in enumerate(zip(period, model.patch_shape, min_offset, strict=True), 1):
        cumulative = np.insert(inside_energy.cumsum(axis), 0, 0, axis)
        low = n // 2 - np.arange(start, start + n)
        inside_energy = cumulative.take(low + m, axis, mode="clip") - cumulative.take(low, axis, mode="clip")
    generators = np.repeat(np.arange(len(centered)), len(shifts))
    weights = inside_energy[generators, *(offsets - min_offset).T] ** WEIGHT_EXPONENT
    phases = np.ravel_multi_index((generators, *offsets.T), (len(centered), *stride), mode="wrap")
    return offsets, weights / np.maximum(np.bincount(phases, weights), np.finfo(float).tiny)[phases]


@jit_kernel_no_alloc
def _suppress_neighbors(
    votes: Array, support: Array, min_support: float, order: Array, indptr: Array, distances: Array,
    correlations: Array, amplitudes: Array,
) -> None:  # fmt: skip
    """Merge each vote with its neighbors, which include itself: a generator is similar to itself at lag 0."""
    for index in order:
        if votes[index] != 0:
            generator = index % (len(indptr) - 1)
            amplitude = 0.0
            total_support = 0.0
            for i in range(indptr[generator], indptr[generator + 1]):
                neighbor = index + distances[i]
                amplitude += correlations[i] * votes[neighbor]
                total_support += support[neighbor]
                votes[neighbor] = 0
                support[neighbor] = 0
            amplitudes[index] = amplitude if total_support >= min_support else 0
