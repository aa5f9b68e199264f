"""The executor of tile plans."""

import math
from collections.abc import Iterator

import numpy as np

from circlet.tiling.plan import Tile, TileFunction, TilePlan, get_output_index
from circlet.utils.backend import get_namespace, is_dask_array, to_numpy
from circlet.utils.parallel import resolve_thread_count, thread_map
from circlet.utils.progress import track_progress
from circlet.utils.types import ArraySource, EagerArray, Slices

MAX_CONCURRENT_VALUES = 5_500_000  # in the tiles that run at once, so that memory does not grow with the core count


def iter_tiles(plan: TilePlan, source: ArraySource, *auxiliaries: ArraySource) -> Iterator[tuple[Slices, EagerArray]]:
    """Run `plan` tile by tile, in memory that does not depend on the size of `source`.

    Sources are read on the calling thread and in C order, so a file that cannot seek is a valid source.

    Parameters
    ----------
    plan : TilePlan
    source : ArraySource of shape (*signal_shape, n_channels)
    *auxiliaries : ArraySource of shape (*signal_shape, n)
        Further arguments of ``plan.function``, such as a mask.

    Yields
    ------
    core : tuple of slice
        The position in the output, with one slice per signal axis. With one axis, tiles are consecutive.
    values : array of shape (*leading_shape, *core_shape, n_output_channels)
    """
    tiles = plan.list_tiles(source)
    function = TileFunction.from_plan(plan, source)

    def run_tile(arguments: tuple[Tile, list[EagerArray]]) -> tuple[Slices, EagerArray]:
        tile, arrays = arguments
        return tile.core, function(tile, *arrays)

    value_count = source.shape[-1] * max(math.prod(span.stop - span.start for span in tile.outer) for tile in tiles)
    thread_count = min(resolve_thread_count(plan.n_jobs), max(1, MAX_CONCURRENT_VALUES // value_count))
    inputs = ((tile, [read_region(array, tile.outer) for array in (source, *auxiliaries)]) for tile in tiles)
    results = thread_map(run_tile, inputs, thread_count)
    return iter(track_progress(results, len(tiles), plan.label)) if len(tiles) > 1 else results


def collect_tiles(plan: TilePlan, source: ArraySource, *auxiliaries: ArraySource) -> EagerArray:
    """Run `plan` as `iter_tiles` does, and return the output as one NumPy array or tensor."""
    output_shape = plan.get_output_shape(source)
    output: EagerArray | None = None
    for core, values in iter_tiles(plan, source, *auxiliaries):
        if tuple(values.shape) == output_shape:
            output = np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values
            continue
        if output is None:
            output = get_namespace(values).empty(output_shape, dtype=values.dtype, device=values.device)
        output[get_output_index(core)] = values
    assert output is not None
    return output


def read_region(source: ArraySource, region: Slices) -> EagerArray:
    """Read `region`, with one slice per signal axis, from `source` into memory."""
    values = source[region[0] if len(region) == 1 else region]
    return to_numpy(values) if is_dask_array(values) else values
