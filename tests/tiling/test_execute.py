from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from circlet.tasks.request import TaskInput
from circlet.tiling.execute import collect_tiles, iter_tiles
from circlet.tiling.plan import TilePlan


def smooth_and_resample(tile, region=None):
    """Return two outputs: a box filter of radius 2, resampled by 3/2 along the first axis, in two channels."""
    smoothed = ndimage.uniform_filter(tile, (5, 5, 1), mode="nearest").sum(axis=-1, keepdims=True)
    resampled = smoothed.repeat(3, axis=0)[::2] * [1, -1]
    outputs = np.stack([resampled, 2 * resampled])
    if region is None:
        return outputs
    assert region[0].start % 3 == 0
    return outputs[:, *region]


def draw_case(seed):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(*rng.integers(9, 40, 2), 3))
    expected = smooth_and_resample(signal)
    tile_shape = rng.integers(1, 8, 2).tolist()
    plan = TilePlan(smooth_and_resample, (2, 2), (2, 1), expected.shape, tile_shape=tile_shape, n_jobs=2)
    return signal, replace(plan, accepts_region=bool(seed % 2)), expected


@pytest.mark.parametrize("seed", range(12))
def test_collect_tiles_matches_untiled_result(seed):
    signal, plan, expected = draw_case(seed)
    assert len(plan.list_tiles(signal)) > 1
    np.testing.assert_allclose(collect_tiles(plan, signal), expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_dask_graph_matches_untiled_result(seed):
    dask_array = pytest.importorskip("dask.array")
    from circlet.tiling.dask import build_dask_graph

    signal, plan, expected = draw_case(seed)
    result = build_dask_graph(plan, dask_array.from_array(signal, chunks=(5 + seed, 7, 2)))
    assert result.npartitions > 1
    np.testing.assert_allclose(result.compute(), expected, atol=1e-12)


def test_dask_graph_reads_zarr_per_tile_and_follows_chunks(rng):
    dask_array = pytest.importorskip("dask.array")
    zarr = pytest.importorskip("zarr")
    signal = rng.normal(size=(2, 48, 3, 40))
    mask = rng.random((48, 1, 40))
    stored = dask_array.from_zarr(zarr.create_array({}, data=signal, chunks=(1, 8, 1, 8)))
    task = TaskInput(stored, 0, 2, None)
    plan = TilePlan(np.multiply, (2, 2), (3, 3), tile_shape=(17, 17))
    result = task.run(lambda *_: plan, task.arrange_auxiliary(mask))
    assert stored.name not in result.dask.layers
    assert (result.chunks[1], result.chunks[3]) == ((16, 16, 16), (16, 16, 8))
    np.testing.assert_array_equal(result.compute(), signal * mask)


def test_iter_tiles_reads_forward_with_bounded_lookahead():
    class ForwardOnlySource:
        shape = (10_000, 2)
        dtype = np.dtype(np.int16)
        start = 0

        def __getitem__(self, span):
            assert span.start >= self.start
            self.start = span.start
            return np.arange(span.start, span.stop, dtype=self.dtype)[:, None].repeat(2, axis=1)

    source = ForwardOnlySource()
    position = 0
    for (core,), values in iter_tiles(TilePlan(np.negative, [10], tile_shape=[100], n_jobs=2), source):
        assert core.start == position
        assert source.start <= position + 500
        assert values.dtype == np.float32
        np.testing.assert_array_equal(values[:, 1], -np.arange(core.start, core.stop))
        position = core.stop
    assert position == 10_000


def test_task_input_places_output_channels(rng):
    signal = rng.normal(size=(6, 2, 7))
    with_channels = TaskInput(signal, 1, (), None)
    plan = TilePlan(lambda tile: tile.sum(axis=-1, keepdims=True), None, output_shape=(6, 7, 1))
    np.testing.assert_allclose(with_channels.run(lambda _: plan, drop_channel_axis=True), signal.sum(axis=1))
    with_batch = TaskInput(signal, None, 1, None)
    expanding_plan = TilePlan(lambda tile: tile * [1, 2, 3], None, output_shape=(6, 7, 3))
    np.testing.assert_allclose(with_batch.run(lambda _: expanding_plan), signal[..., None] * [1, 2, 3])
    splitting_plan = TilePlan(lambda tile: np.stack([tile, -tile]), None, output_shape=(2, 6, 7, 1))
    np.testing.assert_allclose(with_batch.run_multi_output(lambda _: splitting_plan), [signal, -signal])
