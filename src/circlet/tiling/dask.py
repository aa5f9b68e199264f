"""A tile plan as a Dask graph. Importing this module requires Dask."""

from dataclasses import dataclass
from uuid import uuid4

import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from circlet.tiling.execute import read_region
from circlet.tiling.plan import Tile, TileFunction, TilePlan
from circlet.utils.axes import Axes
from circlet.utils.backend import is_dask_array
from circlet.utils.types import Array, ArraySource, DaskArray, DType, Shape, Slices

MAX_DECODE_RATIO = 16  # decoded samples per tile sample; above this, tiles share the decoded chunks


@dataclass(frozen=True)
class ZarrSource:
    """One batch item of a Zarr array, in the canonical axis order.

    Each tile reads it directly. Dask would hold a chunk until the last tile that overlaps it is done, which is a full
    layer of a large volume.
    """

    store: ArraySource
    axes: Axes
    batch_index: Shape

    @classmethod
    def from_dask(cls, array: DaskArray, axes: Axes, batch_index: Shape) -> "ZarrSource | None":
        """Return the source if `array` is the unmodified result of `dask.array.from_zarr`, else None."""
        key = f"original-{array.name}"
        if not array.name.startswith("from-zarr") or key not in array.dask.layers:
            return None
        return cls(array.dask.layers[key][key], axes, batch_index)

    @property
    def shape(self) -> Shape:
        n_channels = 1 if self.axes.channel is None else self.store.shape[self.axes.channel]
        return (*(self.store.shape[axis] for axis in self.axes.signal), n_channels)

    @property
    def dtype(self) -> DType:
        return self.store.dtype

    def __getitem__(self, region: Slices | slice) -> Array:
        selection = self._select(region if isinstance(region, tuple) else (region,))
        return self.axes.arrange(self.store[selection])[(0,) * len(self.batch_index)]

    def estimate_decode_ratio(self, region: Slices) -> float:
        """Return an upper bound on the samples that are decoded per sample of `region`."""
        shape = np.array([span.stop - span.start for span in self._select(region)])
        chunks = self.store.chunks  # type: ignore[attr-defined]
        return float(np.prod((shape + chunks - 1).clip(max=self.store.shape) / shape))

    def _select(self, region: Slices) -> Slices:
        spans = (*(slice(index, index + 1) for index in self.batch_index), *region)
        span_by_axis = dict(zip((*self.axes.batch, *self.axes.signal), spans, strict=True))
        return tuple(span_by_axis.get(axis, slice(0, length)) for axis, length in enumerate(self.store.shape))


def build_dask_graph(
    plan: TilePlan, source: DaskArray, *auxiliaries: ArraySource, store: ZarrSource | None = None
) -> DaskArray:
    """Return the output of `plan` as a Dask array with one chunk per tile.

    Parameters
    ----------
    plan : TilePlan
    source : Dask array of shape (*signal_shape, n_channels)
        Tiles follow its chunks, so that each result can be written to a store with the same chunks at once.
    *auxiliaries : ArraySource of shape (*signal_shape, n)
    store : ZarrSource, optional
        The same samples as `source`, for tiles to read directly.
    """
    n_axes = source.ndim - 1
    tiles = plan.list_tiles(source, source.chunksize[:-1])
    spans = [sorted({(tile.core[axis].start, tile.core[axis].stop) for tile in tiles}) for axis in range(n_axes)]
    output_shape = plan.get_output_shape(source)
    chunks = (
        *((length,) for length in output_shape[: -n_axes - 1]),
        *(tuple(stop - start for start, stop in axis_spans) for axis_spans in spans),
        output_shape[-1:],
    )
    function = TileFunction.from_plan(plan, source)
    name = f"circlet-{plan.label}-{uuid4().hex}"
    layer = {}
    dependencies = []
    for index, tile in zip(np.ndindex(*map(len, chunks)), tiles, strict=True):
        is_direct = store is not None and store.estimate_decode_ratio(tile.outer) <= MAX_DECODE_RATIO
        sources = (store if store is not None and is_direct else source, *auxiliaries)
        inputs = [_defer_read(array, tile.outer) for array in sources]
        lazy_inputs: list[DaskArray] = [array for array in inputs if is_dask_array(array)]
        dependencies += lazy_inputs
        task = _TileTask(function, tile, [None if is_dask_array(array) else array for array in inputs])
        layer[name, *index] = (task, *((array.name, *[0] * array.ndim) for array in lazy_inputs))
    graph = HighLevelGraph.from_collections(name, layer, dependencies)
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), function.dtype))


def _defer_read(source: ArraySource, region: Slices) -> DaskArray | Array | ZarrSource:
    """Return `region` of a Dask array as one chunk, that of a NumPy array as a view, and a store as it is."""
    if isinstance(source, ZarrSource):
        return source
    values = source[region]
    return values.rechunk(-1) if is_dask_array(values) else values  # type: ignore[union-attr]


@dataclass(frozen=True, eq=False)
class _TileTask:
    """The task of one tile. Each None in `inputs` stands for the next chunk that the scheduler passes."""

    function: TileFunction
    tile: Tile
    inputs: list[Array | ZarrSource | None]

    def __call__(self, *chunks: Array) -> Array:
        remaining_chunks = iter(chunks)
        arrays = [next(remaining_chunks) if array is None else array for array in self.inputs]
        loaded = [read_region(array, self.tile.outer) if isinstance(array, ZarrSource) else array for array in arrays]
        return np.array(self.function(self.tile, *loaded), order="C")  # a view would keep the halo in memory
