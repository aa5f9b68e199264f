import numpy as np
import pytest
from scipy import ndimage

import circlet


@pytest.mark.parametrize("model", [None, "self"])
def test_inpaint_keeps_known_samples_and_ignores_masked_values(rng, color_image, compute_psnr, model):
    clean = color_image[:80, :80]
    missing = rng.random((80, 80)) < 0.4
    results = [
        circlet.inpaint(np.where(missing[..., None], fill_value, clean), missing, channel_axis=-1, model=model)
        for fill_value in (0, np.nan, np.inf)
    ]
    np.testing.assert_array_equal(results[0][~missing], clean[~missing])
    np.testing.assert_array_equal(results[1:], results[:1] * 2)
    nearest = clean[tuple(ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True))]
    assert compute_psnr(clean, results[0]) > compute_psnr(clean, nearest) + 2


@pytest.mark.parametrize("half_width", [12, 20])
def test_inpaint_continues_edge_through_large_hole(half_width):
    clean = np.where(np.add.outer(np.arange(128), -np.arange(128) / 3) > 43, 200.0, 50)
    missing = np.pad(np.ones((2 * half_width,) * 2, bool), 64 - half_width)
    assert np.abs(circlet.inpaint(clean, missing) - clean)[missing].mean() < 12


def test_inpaint_accepts_mask_per_channel(rng, color_image, compute_psnr):
    missing = rng.random(color_image.shape) < 0.5
    shared = circlet.inpaint(color_image, missing[..., 0], channel_axis=-1)
    actual = circlet.inpaint(color_image, missing, channel_axis=-1)
    assert compute_psnr(color_image, actual) > compute_psnr(color_image, shared) + 2


@pytest.mark.parametrize("hole", [np.s_[50:114, 50:114], np.s_[:40, 120:], np.s_[30:130, 55:155]])
def test_inpaint_continues_periodic_texture(rng, hole):
    clean = np.tile(ndimage.gaussian_filter(rng.normal(0, 100, (10, 14)), 1, mode="wrap"), (26, 19))[:, :260]
    clean = clean if hole[0].stop > 120 else clean[:160, :160]
    missing = np.zeros(clean.shape, bool)
    missing[hole] = True
    assert np.std((circlet.inpaint(clean, missing, preset="fast") - clean)[missing]) < 0.2 * clean.std()


def test_inpaint_preserves_variance_of_random_texture(rng):
    clean = ndimage.gaussian_filter(rng.normal(0, 100, (160, 160, 3)), (1.2, 1.2, 0))
    missing = np.pad(np.ones((64, 64), bool), 48)
    center = circlet.inpaint(clean, missing, channel_axis=-1, preset="fast")[60:100, 60:100]
    assert np.diff(center, axis=0).std() == pytest.approx(np.diff(clean, axis=0).std(), rel=0.3)


def test_inpaint_fills_slice_from_adjacent_slices(rng):
    volume = ndimage.gaussian_filter(rng.normal(0, 100, (12, 40, 40)), (1.5, 2, 2)) + rng.normal(0, 1.5, (12, 40, 40))
    damaged = volume.copy()
    damaged[6] = np.nan
    assert np.std(circlet.inpaint(damaged)[6] - volume[6]) < np.std((volume[5] + volume[7]) / 2 - volume[6])


def test_inpaint_result_near_damage_is_independent_of_distant_damage(gray_image):
    missing = np.zeros(gray_image.shape, bool)
    missing[20:23, 10:40] = True
    expected = circlet.inpaint(gray_image, missing)[:60, :60]
    missing[130:150, 170:173] = True
    np.testing.assert_allclose(circlet.inpaint(gray_image, missing)[:60, :60], expected, atol=0.5)
