"""Extraction of overlapping patches, and overlap-add.

Signals have shape ``(*signal_shape, n_channels)``. A patch is one row: ``(*patch_shape, n_channels)`` in C order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from circlet.simd.jit import jit_kernel_no_alloc
from circlet.tiling.execute import collect_tiles
from circlet.tiling.plan import TilePlan, choose_tile_shape
from circlet.utils.types import Array, Shape
from circlet.utils.validation import get_float_dtype

TILE_VALUES = 1 << 21  # the approximate size of one tile's patch matrix


def view_patches(signal: Array, patch_shape: Sequence[int], stride: Sequence[int] | None = None) -> Array:
    """Return the patches that lie fully inside `signal`, as a view of shape ``(*grid, *patch_shape, n_channels)``."""
    n_axes = len(patch_shape)
    windows = sliding_window_view(signal, tuple(patch_shape), axis=tuple(range(n_axes)))  # type: ignore[call-overload]
    return np.moveaxis(windows, n_axes, -1)[tuple(slice(None, None, step) for step in stride or ())]


def make_patch_window(patch_shape: Sequence[int]) -> Array:
    """Return the separable sine window. It is positive, and small at the edges, where estimates are worst."""
    return reduce(np.multiply.outer, [np.sin(np.pi * (np.arange(n) + 0.5) / n) for n in patch_shape])


def sum_outer(terms: Sequence[Array]) -> Array:
    """Return every sum of one entry of each integer vector, in C order; ``[0]`` if there are no vectors."""
    return np.asarray(sum(np.ix_(*terms)), np.intp).ravel()


def compute_flat_offsets(counts: Sequence[int], steps: Sequence[int]) -> Array:
    """Return ``sum(index * steps)`` for each index of an array of shape `counts`, in C order."""
    return sum_outer([np.arange(count) * step for count, step in zip(counts, steps, strict=True)])


@jit_kernel_no_alloc
def _add_rows(rows: Array, window: Array, corners: Array, run_offsets: Array, out: Array) -> None:
    """Add each windowed row at its corner. A row is one contiguous run of `out` per entry of `run_offsets`."""
    run_length = rows.shape[1] // len(run_offsets)
    for i in range(len(corners)):
        for j in range(len(run_offsets)):
            target = out[corners[i] + run_offsets[j] :]
            source = rows[i, j * run_length :]
            weights = window[j * run_length :]
            for k in range(run_length):
                target[k] += weights[k] * source[k]


@dataclass(frozen=True)
class PatchGrid:
    """Patches at every multiple of `stride` on a signal of `shape`, including those that extend into mirror padding."""

    shape: Shape
    patch_shape: Shape
    stride: Shape

    def __post_init__(self) -> None:
        if not all(1 <= step <= size for _, size, step in self._axes):
            raise ValueError(f"stride must be between 1 and the patch shape {self.patch_shape}, got {self.stride}")

    @cached_property
    def counts(self) -> Shape:
        """The patch count along each axis."""
        return tuple((n - 1) // step + (size - 1) // step + 1 for n, size, step in self._axes)

    @cached_property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """The padding before and after each axis."""
        return tuple(((size - 1) // step * step, size - 1 - (n - 1) % step) for n, size, step in self._axes)

    @property
    def _axes(self) -> list[tuple[int, int, int]]:
        return list(zip(self.shape, self.patch_shape, self.stride, strict=True))

    def cut(self, signal: Array) -> Array:
        """Return all patches of `signal`, as a new array of shape (n_patches, n_features)."""
        padded = np.pad(signal, (*self.padding, (0, 0)), mode="symmetric")
        return view_patches(padded, self.patch_shape, self.stride).copy().reshape(math.prod(self.counts), -1)

    def add(self, rows: Array, window: Array | None = None) -> Array:
        """Invert `cut`: set each sample to the `window`-weighted mean of the patches that contain it."""
        n_channels = rows.shape[1] // math.prod(self.patch_shape)
        weights = self._normalize_window(make_patch_window(self.patch_shape) if window is None else window)
        padded_shape = [before + n + after for n, (before, after) in zip(self.shape, self.padding, strict=True)]
        out = np.zeros((*padded_shape, n_channels), rows.dtype)
        steps = np.array(out.strides[:-1]) // out.itemsize
        _add_rows(
            np.ascontiguousarray(rows),
            np.repeat(weights.ravel(), n_channels).astype(rows.dtype),
            compute_flat_offsets(self.counts, (steps * self.stride).tolist()),
            compute_flat_offsets((*self.patch_shape[:-1], 1), steps.tolist()),
            out.ravel(),
        )
        return out[tuple(slice(before, before + n) for n, (before, _) in zip(self.shape, self.padding, strict=True))]

    def _normalize_window(self, window: Array) -> Array:
        """Scale `window` so that the weights of each sample sum to 1."""
        phases = np.ravel_multi_index(tuple(np.indices(self.patch_shape)), self.stride, mode="wrap")
        return window / np.bincount(phases.ravel(), window.ravel())[phases]


def map_patches(
    estimate: Callable[..., Array],
    signal: Array,
    *auxiliaries: Array,
    patch_shape: Shape,
    stride: Shape,
    window: Array | None = None,
    n_jobs: int | None = None,
    label: str = "patches",
) -> Array:
    """Replace each patch of `signal` by its estimate, and average where patches overlap.

    Tiles run on threads, and the result does not depend on them.

    Parameters
    ----------
    estimate : callable
        ``estimate(rows, *auxiliary_rows)`` maps float rows of shape (n_patches, n_features), which it may overwrite, to
        rows of the same shape.
    signal : ndarray of shape (*signal_shape, n_channels)
    *auxiliaries : ndarray of shape (*signal_shape, n)
        For example a mask.
    patch_shape, stride : tuple of int
    window : ndarray of shape patch_shape, optional
        The averaging weights; by default `make_patch_window`.
    n_jobs : int, optional
    label : str
        The label of the progress report.
    """
    dtype = get_float_dtype(signal.dtype)

    def estimate_tile(tile: Array, *auxiliary_tiles: Array) -> Array:
        grid = PatchGrid(tile.shape[:-1], patch_shape, stride)
        rows = grid.cut(tile.astype(dtype, copy=False))
        return grid.add(estimate(rows, *map(grid.cut, auxiliary_tiles)), window)

    tile_size = TILE_VALUES * math.prod(stride) // (math.prod(patch_shape) * signal.shape[-1])
    sides = choose_tile_shape(signal.shape[:-1], tile_size)
    tile_shape = [max(side, 8 * size) for side, size in zip(sides, patch_shape, strict=True)]
    halo = [size - 1 for size in patch_shape]
    plan = TilePlan(estimate_tile, halo, stride, tile_shape=tile_shape, n_jobs=n_jobs, label=label)
    return collect_tiles(plan, signal, *auxiliaries)


def choose_stride(patch_shape: Shape, overlap: int) -> Shape:
    """Return the smallest stride at which at most `overlap` patches cover a sample on average."""
    stride = [1] * len(patch_shape)
    while math.prod(patch_shape) > overlap * math.prod(stride):
        stride[int(np.argmax(np.divide(patch_shape, stride)))] += 1
    return tuple(stride)
