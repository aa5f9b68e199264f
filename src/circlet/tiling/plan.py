"""Tile plans: how a local operation is split into tiles with halos, without changing its result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from types import EllipsisType

import numpy as np

from circlet.utils.backend import get_namespace, get_result_dtype
from circlet.utils.types import ArraySource, BackendDType, EagerArray, Shape, Slices

DEFAULT_TILE_SIZE = 4_200_000


@dataclass(frozen=True)
class Tile:
    """Slices over the signal axes.

    Attributes
    ----------
    outer : tuple of slice
        The part of the source to read, halo included.
    inner : tuple of slice
        The valid part of the result for `outer`.
    core : tuple of slice
        The position of `inner` in the output.
    """

    outer: Slices
    inner: Slices
    core: Slices


@dataclass(frozen=True)
class TilePlan:
    """A local operation on a source of shape ``(*signal_shape, n_channels)``. `circlet.tiling.execute` runs it.

    Attributes
    ----------
    function : callable
        ``function(tile, *auxiliary_tiles)`` returns the result for a tile, halo included. The tile has the dtype of
        the source, and must not be modified.
    halo : sequence of int, or None
        The receptive field along each signal axis, in source samples. None means global: there is one tile.
    alignment : sequence of int, optional
        Tiles start at multiples of this. If the output has other lengths than the source, one alignment step must
        correspond to an integer number of output samples.
    output_shape : tuple of int, optional
        ``(*leading_shape, *output_signal_shape, n_output_channels)``; by default the shape of the source. Leading axes
        hold several outputs, such as separated sources.
    output_dtype : dtype, optional
        By default `get_result_dtype` of the source.
    tile_size : int
        The approximate sample count of a tile's core, per channel. It is reduced for more than three channels.
    tile_shape : sequence of int, optional
        The maximum shape of a tile's core. It takes precedence over `tile_size`.
    accepts_region : bool
        If true, the call is ``function(tile, *auxiliary_tiles, region=slices)``, and returns only that region of its
        result. The region has one slice per signal axis, and starts at a multiple of `alignment`.
    n_jobs : int or None
        The number of tiles that run concurrently, as far as memory allows; None means one per core. Leave it at 1 if
        `function` uses threads itself.
    label : str
        The label of the progress report.
    """

    function: Callable[..., EagerArray]
    halo: Sequence[int] | None
    alignment: Sequence[int] | None = None
    output_shape: Shape | None = None
    output_dtype: BackendDType | None = None
    tile_size: int = DEFAULT_TILE_SIZE
    tile_shape: Sequence[int] | None = None
    accepts_region: bool = False
    n_jobs: int | None = 1
    label: str = "tiles"

    def get_output_shape(self, source: ArraySource) -> Shape:
        """Return the shape of the output for `source`."""
        return tuple(source.shape if self.output_shape is None else self.output_shape)

    def get_output_dtype(self, source: ArraySource) -> BackendDType:
        """Return the dtype of the output for `source`."""
        return get_result_dtype(source) if self.output_dtype is None else self.output_dtype

    def select_tile_shape(self, source_shape: Shape) -> Shape:
        """Return the maximum shape of a tile's core, in source samples."""
        *signal_shape, n_channels = source_shape
        if self.halo is None:
            return tuple(signal_shape)
        if self.tile_shape is not None:
            return tuple(self.tile_shape)
        sides = choose_tile_shape(signal_shape, self.tile_size * 3 // max(3, n_channels), self.halo)
        return tuple(max(side, 3 * halo) for side, halo in zip(sides, self.halo, strict=True))

    def list_tiles(self, source: ArraySource, chunk_shape: Sequence[int] | None = None) -> list[Tile]:
        """Return the tiles that cover the output for `source`, in C order.

        With `chunk_shape`, the cores are unions or equal parts of output chunks of that shape wherever possible. They
        are then not aligned, but `outer` is, and it includes the halo of the enclosing aligned region.
        """
        n_axes = len(source.shape) - 1
        tile_shape = self.select_tile_shape(tuple(source.shape))
        spans = []
        for axis, mapping in enumerate(self._map_axes(source)):
            width = _balance_width(mapping.length, tile_shape[axis], mapping.step) // mapping.step * mapping.output_step
            if tile_shape[axis] >= mapping.length:
                width = mapping.output_length
            elif chunk_shape is not None:
                width = _fit_width_to_chunks(tile_shape[axis] * mapping.output_step / mapping.step, chunk_shape[axis])
            spans.append(mapping.split(width, (self.halo or [0] * n_axes)[axis]))
        return [Tile(*zip(*axes, strict=True)) for axes in product(*spans)]

    def get_output_steps(self, source: ArraySource) -> Shape:
        """Return the alignment along each signal axis, in output samples."""
        return tuple(mapping.output_step for mapping in self._map_axes(source))

    def _map_axes(self, source: ArraySource) -> list["_AxisMapping"]:
        n_axes = len(source.shape) - 1
        output_lengths = self.get_output_shape(source)[-n_axes - 1 : -1]
        steps = self.alignment or [1] * n_axes
        return [_AxisMapping(*axis) for axis in zip(source.shape[:-1], output_lengths, steps, strict=True)]


@dataclass(frozen=True)
class TileFunction:
    """The function of a plan, bound to the geometry and the dtype of one output. It holds no samples."""

    plan: TilePlan
    output_steps: Shape
    output_lengths: Shape
    dtype: BackendDType

    @classmethod
    def from_plan(cls, plan: TilePlan, source: ArraySource) -> "TileFunction":
        """Bind `plan` to the shape and dtype of `source`."""
        output_lengths = plan.get_output_shape(source)[-len(source.shape) : -1]
        return cls(plan, plan.get_output_steps(source), output_lengths, plan.get_output_dtype(source))

    def __call__(self, tile: Tile, *arrays: EagerArray) -> EagerArray:
        """Return the output at ``tile.core``, given the source and the auxiliary sources at ``tile.outer``."""
        crop = tile.inner
        if self.plan.accepts_region:
            region, crop = zip(
                *map(_align_region, tile.inner, tile.core, self.output_steps, self.output_lengths), strict=True
            )
            result = self.plan.function(*arrays, region=region)
        else:
            result = self.plan.function(*arrays)
        return get_namespace(result).astype(result[get_output_index(crop)], self.dtype, copy=False)


def get_output_index(region: Slices) -> tuple[EllipsisType | slice, ...]:
    """Return the index of a region of the signal axes in an array of shape (*leading_shape, *shape, n_channels)."""
    return (..., *region, slice(None))


def _align_region(inner: slice, core: slice, step: int, length: int) -> tuple[slice, slice]:
    """Return the aligned region that encloses `inner`, and the position of `inner` in it."""
    before = core.start % step
    after = min(round_up(core.stop, step), length) - core.stop
    return slice(inner.start - before, inner.stop + after), slice(before, before + core.stop - core.start)


@dataclass(frozen=True)
class _AxisMapping:
    """One axis of a source and its output: `step` source samples correspond to `output_step` output samples."""

    length: int
    output_length: int
    step: int

    @property
    def output_step(self) -> int:
        return max(1, round(self.step * self.output_length / self.length))

    def split(self, width: int, halo: int) -> list[tuple[slice, slice, slice]]:
        """Return (outer, inner, core) for cores of `width` output samples."""
        spans = []
        halo = round_up(halo, self.step)
        for start in range(0, self.output_length, width):
            stop = min(start + width, self.output_length)
            first = max(start // self.output_step * self.step - halo, 0)
            last = min(math.ceil(stop / self.output_step) * self.step + halo, self.length)
            offset = first // self.step * self.output_step
            spans.append((slice(first, last), slice(start - offset, stop - offset), slice(start, stop)))
        return spans


def _balance_width(length: int, max_width: int, step: int) -> int:
    """Return the multiple of `step` that splits `length` into near-equal parts of about `max_width` at most."""
    return round_up(math.ceil(length / math.ceil(length / max_width)), step)


def _fit_width_to_chunks(target: float, chunk: int) -> int:
    """Return the multiple or divisor of `chunk` that is nearest to `target`, or `target` if none is near."""
    candidates = [chunk // n for n in range(1, int(2 * chunk / target) + 1) if chunk % n == 0]
    candidates.append(chunk * max(1, round(target / chunk)))
    width = min(candidates, key=lambda candidate: abs(math.log(candidate / target)))
    return width if target / 2 <= width <= target * 1.5 else math.ceil(target)


def round_up(n: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `n`."""
    return n + -n % multiple


def split_into_tiles(
    shape: Sequence[int], tile_shape: Sequence[int], halo: Sequence[int], alignment: Sequence[int] | None = None
) -> list[Tile]:
    """Cover `shape`, in C order, with near-equal cores of about `tile_shape` at most.

    Halos stop at the edges. Each tile and its core start at a multiple of `alignment`, so that a patch lattice has the
    same phase on the tile as on the full signal.
    """
    spans = [
        _AxisMapping(length, length, step).split(_balance_width(length, side, step), axis_halo)
        for length, side, axis_halo, step in zip(shape, tile_shape, halo, alignment or [1] * len(shape), strict=True)
    ]
    return [Tile(*zip(*axes, strict=True)) for axes in product(*spans)]


def choose_tile_shape(shape: Sequence[int], n_samples: int, halo: Sequence[int] | int = 1) -> Shape:
    """Return a shape within `shape` of about `n_samples`, with sides proportional to `halo` to minimize the overlap."""
    tile_shape = [0] * len(shape)
    remaining_samples = float(n_samples)
    units = np.maximum(np.broadcast_to(halo, len(shape)), 1)
    order = np.argsort(np.divide(shape, units))
    for rank, axis in enumerate(order):
        side = units[axis] * (remaining_samples / units[order[rank:]].prod()) ** (1 / (len(shape) - rank))
        tile_shape[axis] = max(1, min(shape[axis], round(side)))
        remaining_samples /= tile_shape[axis]
    return tuple(tile_shape)
