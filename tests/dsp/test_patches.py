import numpy as np
import pytest

from circlet.data.sampling import draw_patches
from circlet.dsp import patches
from circlet.dsp.patches import PatchGrid, map_patches
from circlet.utils.axes import Axes


@pytest.mark.parametrize("seed", range(20))
def test_patch_grid_add_inverts_cut(seed):
    rng = np.random.default_rng(seed)
    n_axes = rng.integers(1, 4)
    shape = tuple(rng.integers(1, 12, n_axes))
    patch_shape = tuple(rng.integers(1, 7, n_axes))
    grid = PatchGrid(shape, patch_shape, tuple(rng.integers(1, n + 1) for n in patch_shape))
    signal = rng.normal(size=(*shape, rng.integers(1, 4)))
    np.testing.assert_allclose(grid.add(grid.cut(signal)), signal, atol=1e-13)


def test_map_patches_is_independent_of_tiles_and_threads(rng, monkeypatch):
    signal = rng.normal(size=(101, 90, 2))

    def sort_patches(n_jobs):
        return map_patches(np.sort, signal, patch_shape=(5, 4), stride=(2, 3), n_jobs=n_jobs)

    expected = sort_patches(1)
    monkeypatch.setattr(patches, "TILE_VALUES", 100)
    np.testing.assert_array_equal(sort_patches(2), expected)


def test_draw_patches_is_uniform_without_replacement(rng):
    signals = (np.arange(start, stop, dtype=float) for start, stop in [(0, 1000), (1000, 1001), (2000, 11000)])
    rows, metadata = draw_patches(signals, (2,), 2000, rng)
    assert len(np.unique(rows[:, 0])) == 2000
    assert (np.diff(rows) == 1).all()
    assert np.mean(rows[:, 0] < 1000) == pytest.approx(0.1, abs=0.02)
    assert not metadata.mean_removed


def test_draw_patches_removes_image_means_and_keeps_nan(rng):
    image = rng.normal(5, 1, (20, 20, 3))
    image[3, 3] = np.nan
    rows, metadata = draw_patches(image, (4, 4), 10**4, rng, channel_axis=-1)
    assert rows.shape == (3 * 17 * 17, 16)
    assert np.isnan(rows).any()
    np.testing.assert_allclose(np.nanmean(rows, axis=1), 0, atol=1e-12)
    assert (metadata.n_channels, metadata.mean_removed) == (3, True)


def test_axes_restore_inverts_arrange(rng):
    array = rng.normal(size=(5, 3, 6, 7))
    axes = Axes.from_shape(array.shape, channel_axis=1, batch_axes=[-1])
    assert axes.arrange(array).shape == (7, 5, 6, 3)
    np.testing.assert_array_equal(axes.restore(axes.arrange(array)), array)


@pytest.mark.parametrize(("shape", "rate"), [((64, 64, 3), None), ((2, 1000), None), ((1000, 6), 8000)])
def test_axes_reject_undeclared_channels(shape, rate):
    with pytest.raises(ValueError, match="channel_axis"):
        Axes.from_shape(shape, sample_rate=rate)
