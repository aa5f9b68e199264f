import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import joblib
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import circlet
from circlet.priors.options import TaskOptions
from circlet.tasks.denoise import plan_denoise
from circlet.tiling.execute import collect_tiles


def draw_blobs(rng, shape, width):
    return 100.0 * (ndimage.gaussian_filter(rng.normal(size=shape), width) > 0)


@pytest.mark.parametrize(("model", "min_gain"), [(None, 6), ("picture-fast", 5.7), ("self", 4.5)])
def test_denoise_improves_psnr(rng, gray_image, compute_psnr, model, min_gain):
    noisy = gray_image + rng.normal(0, 25, gray_image.shape)
    assert (
        compute_psnr(gray_image, circlet.denoise(noisy, 25, model=model)) > compute_psnr(gray_image, noisy) + min_gain
    )


@pytest.mark.parametrize("model", [None, "self"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e6), (65535, -40)])
def test_denoise_is_equivariant_to_scale_and_offset(rng, photo, model, scale, offset):
    noisy = photo[:64, :64] + rng.normal(0, 10, (64, 64, 3))
    expected = circlet.denoise(noisy, 10, model=model, channel_axis=-1)
    result = circlet.denoise(scale * (noisy + offset), scale * 10, model=model, channel_axis=-1)
    np.testing.assert_allclose(result / scale - offset, expected, atol=2e-3, rtol=0)


def test_denoise_blind_is_equivariant_to_scale(rng, gray_image):
    noisy = gray_image + rng.normal(0, 10, gray_image.shape)
    np.testing.assert_allclose(circlet.denoise(1e-9 * (noisy + 7)) * 1e9 - 7, circlet.denoise(noisy), atol=1e-2)


def test_denoise_exploits_color_correlation(rng, photo, compute_psnr):
    noisy = photo + rng.normal(0, 25, photo.shape)
    joint = circlet.denoise(noisy, 25, channel_axis=-1)
    independent = circlet.denoise(noisy, 25, batch_axes=-1)
    assert compute_psnr(photo, joint) > compute_psnr(photo, independent) + 1.5


def test_denoise_keeps_uncorrelated_channels_independent(rng):
    clean = np.stack([draw_blobs(rng, (96, 96), 4), draw_blobs(rng, (96, 96), 4), np.zeros((96, 96))])
    noisy = clean + rng.normal(0, 15, clean.shape)
    np.testing.assert_allclose(
        circlet.denoise(noisy, 15, channel_axis=0), circlet.denoise(noisy, 15, batch_axes=0), atol=1e-3
    )


@pytest.mark.parametrize("sigma", [None, 20])
def test_denoise_gray_stored_as_color_matches_gray(rng, gray_image, compute_psnr, sigma):
    noisy = gray_image + rng.normal(0, 20, gray_image.shape)
    result = circlet.denoise(np.dstack([noisy] * 3), sigma, channel_axis=-1)
    assert compute_psnr(circlet.denoise(noisy, sigma)[..., None], result) > 50


def test_denoise_zero_sigma_is_identity(rng, photo):
    np.testing.assert_array_equal(circlet.denoise(photo, 0, channel_axis=-1), photo)
    result = circlet.denoise(photo, [5, 0, 1e-30], channel_axis=-1)
    np.testing.assert_array_equal(result[..., 1:], photo[..., 1:])
    assert np.abs(circlet.denoise(photo, 1e-3, channel_axis=-1) - photo).max() < 0.05


def test_denoise_preserves_clean_photograph(photo, gray_image, compute_psnr):
    assert compute_psnr(photo, circlet.denoise(photo, channel_axis=-1)) > 40
    assert compute_psnr(gray_image, circlet.denoise(gray_image)) > 40


def test_denoise_limits_attenuation(rng):
    noise = rng.normal(0, 1, (64, 64))
    assert circlet.denoise(noise, 1, max_attenuation_db=6).std() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (5, 3), (30, 30), (1, 1, 1), (5, 20, 20)])
@pytest.mark.parametrize("model", [None, "self"])
@pytest.mark.parametrize("sigma", [None, 2])
def test_denoise_accepts_constant_and_tiny_signals(rng, shape, model, sigma):
    np.testing.assert_allclose(circlet.denoise(np.full(shape, 7), sigma, model=model), 7, atol=1e-3)
    assert np.abs(circlet.denoise(rng.normal(0, 2, shape), sigma, model=model)).max() < 10


def test_denoise_volume_beats_slices_unless_uncorrelated(rng, compute_psnr):
    gains = []
    for width in [(3, 3, 3), (0, 3, 3)]:
        clean = ndimage.gaussian_filter(draw_blobs(rng, (20, 48, 48), width), np.divide(width, 3))
        noisy = clean + rng.normal(0, 20, clean.shape)
        gains.append(
            compute_psnr(clean, circlet.denoise(noisy, 20))
            - compute_psnr(clean, circlet.denoise(noisy, 20, batch_axes=0))
        )
    assert gains[0] > 1
    assert gains[1] > -0.001


@pytest.mark.parametrize("shape", [(700, 650, 3), (100, 60, 110, 1)])
def test_denoise_is_independent_of_tiles_and_threads(rng, shape):
    noisy = draw_blobs(rng, (*shape[:-1], 1), 3).astype(np.float32) + rng.normal(0, 20, shape).astype(np.float32)
    expected = circlet.denoise(noisy, 20, channel_axis=-1, preset="fast", n_jobs=1)
    plan = replace(plan_denoise(noisy, None, TaskOptions(preset="fast", n_jobs=2), sigma=20), tile_size=42_000)
    assert len(plan.list_tiles(noisy)) > 1
    np.testing.assert_allclose(collect_tiles(plan, noisy), expected, atol=1e-3)


def test_denoise_accepts_user_models_in_any_units(rng, gray_image, compute_psnr):
    stored = gray_image.round().astype(np.uint8)
    mixture = circlet.CirculantMixture(16, patch_shape=(6, 6), boundary="reflect", random_state=0).fit_signals(stored)
    dictionary = circlet.PhaseInvariantDictionary(4, patch_shape=(6, 6), random_state=0).fit_signals(stored)
    noisy = gray_image + rng.normal(0, 20, gray_image.shape)
    for model in (mixture, dictionary):
        for unit in (1, 255):
            assert (
                compute_psnr(gray_image, unit * circlet.denoise(noisy / unit, 20 / unit, model=model))
                > compute_psnr(gray_image, noisy) + 3.5
            )
    with pytest.raises(ValueError, match="model is for images"):
        circlet.denoise(np.zeros((9, 9, 9)), 1, model=mixture)


def test_denoise_is_independent_of_memory_layout(rng, tmp_path):
    noisy = rng.integers(0, 1000, (40, 50, 3)).astype(np.uint16)
    np.save(tmp_path / "x.npy", noisy)
    original = noisy.copy()
    expected = circlet.denoise(noisy, channel_axis=-1)
    assert expected.dtype == np.float32
    strided = np.repeat(noisy, 2, axis=1)[:, ::2]
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for array in (np.asfortranarray(noisy), noisy.astype(">u2"), strided, mapped):
        np.testing.assert_allclose(circlet.denoise(array, channel_axis=-1), expected, atol=1e-2)
    np.testing.assert_array_equal(noisy, original)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_denoise_agrees_across_threads_and_processes(rng):
    images = list(rng.normal(size=(4, 200, 200)))
    expected = [circlet.denoise(image, 1) for image in images]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(circlet.denoise, images, [1] * 4)), expected)
    np.testing.assert_array_equal(joblib.Parallel(2)(joblib.delayed(circlet.denoise)(x, 1) for x in images), expected)
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            np.testing.assert_array_equal(pool.apply_async(circlet.denoise, (images[0], 1)).get(60), expected[0])


@pytest.mark.parametrize(
    ("signal", "keywords", "message"),
    [
        (np.zeros((50, 50, 3)), {}, "channel_axis"),
        (np.zeros((0, 5)), {}, "empty"),
        (np.full((9, 9), np.nan), {"sigma": 1}, "NaN"),
        (np.full((9, 9), np.inf), {}, "infinity"),
        (np.full((9, 9), "a"), {}, "real numbers"),
        (np.zeros((9, 9)), {"sigma": -1}, "not negative"),
        (np.zeros((9, 9)), {"sigma": [1, 2]}, "one for each"),
        (np.zeros((9, 9)), {"sigma": 1, "noise": circlet.Noise([1])}, "pass one"),
        (np.zeros((9, 9)), {"preset": "good"}, "preset"),
        (np.zeros((9, 9)), {"strength": -1}, "strength"),
        (np.zeros((9, 9)), {"strength": np.nan}, "strength"),
        (np.zeros((9, 9)), {"sigma": np.ones((2, 9, 9))}, "sigma has shape"),
        (np.zeros((9, 9)), {"sigma": np.full((9, 9), np.nan)}, "sigma must be finite"),
        (np.zeros((9, 9)), {"sigma": np.ones((9, 9)), "noise": np.ones((9, 9))}, "pass one"),
        (np.zeros((9, 9)), {"noise": (0, 1)}, "time range"),
        (np.zeros((9, 9)), {"noise": np.ones(9)}, "noise has shape"),
        (np.zeros((9, 9)), {"model": "volume"}, "model is for volumes"),
        (np.zeros((9, 9)), {"model": 3}, "fitted model"),
    ],
)
def test_denoise_rejects_invalid_arguments(signal, keywords, message):
    with pytest.raises(ValueError, match=message):
        circlet.denoise(signal, **keywords)


def test_denoise_improves_real_photograph(data_directory, compute_psnr):
    mean, noisy = (
        np.asarray(Image.open(path), float) for path in sorted((data_directory / "images/real_noise").glob("*.png"))
    )
    assert compute_psnr(mean, circlet.denoise(noisy, channel_axis=-1)) > compute_psnr(mean, noisy) + 5
