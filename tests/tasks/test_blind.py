"""`denoise` with no options on images whose noise is not stationary white Gaussian noise, or that have none."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import circlet
from circlet.priors.options import TaskOptions
from circlet.tasks.denoise import plan_denoise
from circlet.tiling.execute import collect_tiles
from circlet.utils.metrics import compute_psnr

PRESETS = ["best", "fast"]


def compute_rmse(estimate, reference):
    return np.sqrt(np.mean((estimate - reference) ** 2))


def draw_cells(rng, shape):
    return 5 + 100 * ndimage.gaussian_filter(1.0 * (ndimage.gaussian_filter(rng.normal(size=shape), 4) > 0.01), 1.2)


def add_low_count_noise(clean, rng):
    return 20.0 * rng.poisson(clean / 20) + rng.normal(0, 0.7, clean.shape)


def add_speckle(clean, rng):
    return clean * rng.exponential(1, clean.shape)


def add_correlated_noise(clean, rng):
    noise = ndimage.gaussian_filter(rng.normal(size=clean.shape), 0.8)
    return clean + 15 * noise / noise.std()


def add_uneven_noise(clean, rng):
    return clean + rng.normal(size=clean.shape) * np.linspace(2, 30, clean.shape[1])


def add_row_stripes(clean, rng):
    return clean + rng.normal(0, 8, (len(clean), 1)) + rng.normal(0, 6, clean.shape)


def add_column_stripes(clean, rng):
    return add_row_stripes(clean.T, rng).T


def add_impulses(clean, rng):
    return np.where(rng.random(clean.shape) < 0.05, 255.0 * rng.integers(0, 2, clean.shape), clean)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "add_noise",
    [
        add_low_count_noise,
        add_speckle,
        add_correlated_noise,
        add_uneven_noise,
        add_row_stripes,
        add_column_stripes,
        add_impulses,
    ],
)
def test_denoise_beats_best_gaussian_and_median_filter(rng, gray_image, add_noise, preset, request):
    if preset == "fast" and add_noise in (add_correlated_noise, add_row_stripes, add_column_stripes):
        request.applymarker(pytest.mark.xfail(reason="the fast model removes fine foliage along with this noise"))
    for clean in (gray_image, draw_cells(rng, (160, 160))):
        noisy = add_noise(clean, rng)
        baselines = [ndimage.gaussian_filter(noisy, width) for width in (0.5, 0.7, 1, 1.5, 2, 3)]
        expected = min(compute_rmse(baseline, clean) for baseline in [*baselines, ndimage.median_filter(noisy, 3)])
        assert compute_rmse(circlet.denoise(noisy, preset=preset), clean) < expected


@pytest.mark.parametrize("preset", PRESETS)
def test_denoise_reduces_jpeg_artifacts(gray_image, preset):
    file = io.BytesIO()
    Image.fromarray(gray_image.round().astype(np.uint8)).save(file, "JPEG", quality=10)
    compressed = np.asarray(Image.open(file))
    assert (
        compute_psnr(gray_image, circlet.denoise(compressed, preset=preset))
        > compute_psnr(gray_image, compressed) + 0.3
    )


@pytest.mark.parametrize("height", [200, 3000, 1e12])
def test_denoise_removes_hot_pixels(rng, height):
    clean = draw_cells(rng, (128, 128))
    noisy = clean + rng.normal(0, 5, clean.shape)
    positions = (slice(0, None, 29), slice(7, None, 30))
    noisy[positions] += height
    assert compute_rmse(circlet.denoise(noisy)[positions], clean[positions]) < (50 if height < 1000 else 20)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("count", "width"), [(7000, 0.7), (40, 0.6), (40, 2)])
def test_denoise_preserves_point_sources(rng, count, width, preset):
    sources = np.zeros((240, 240))
    np.add.at(sources, tuple(rng.integers(4, 236, (2, count))), 300 * width**2 * (1 + rng.pareto(1.5, count)))
    stars = ndimage.gaussian_filter(sources, width)
    noisy = 500 + stars + rng.normal(0, 3, stars.shape)
    result = circlet.denoise(noisy, preset=preset)
    assert compute_rmse(result, 500 + stars) < 1.05 * 3
    is_near_brightest = ndimage.maximum_filter(sources == sources.max(), 9)
    assert abs((result - noisy)[is_near_brightest].sum()) < 0.01 * sources.max() + 3 * 27


@pytest.mark.parametrize("preset", PRESETS)
def test_denoise_preserves_screenshot(preset):
    canvas = Image.new("RGB", (256, 192), (240, 240, 244))
    draw = ImageDraw.Draw(canvas)
    for row in range(12):
        draw.text((4, 15 * row), f"{row}. File: signal_{row**3}.tif, 12.5 MB; modified", (20, 20, 10 * row))
    pixels = np.array(canvas)
    pixels[100:, 200:] = 90 + 100 * (np.indices((92, 56)).sum(0) % 2)[..., None]
    assert compute_psnr(pixels, circlet.denoise(pixels, channel_axis=-1, preset=preset)) > 42


def test_denoise_improves_bayer_mosaic(rng, photo):
    clean = photo[..., 1].copy()
    clean[::2, ::2] = 0.5 * photo[::2, ::2, 0]
    clean[1::2, 1::2] = 0.6 * photo[1::2, 1::2, 2]
    noisy = 2.0 * rng.poisson(clean / 2)
    assert compute_rmse(circlet.denoise(noisy), clean) < 0.85 * compute_rmse(noisy, clean)


@pytest.mark.parametrize("add_noise", [add_low_count_noise, add_correlated_noise])
@pytest.mark.parametrize("preset", PRESETS)
def test_denoise_invents_nothing_in_empty_field_and_preserves_mean(rng, add_noise, preset):
    noisy = add_noise(np.full((200, 200), 30.0), rng)
    result = circlet.denoise(noisy, preset=preset)
    assert result.std() < (0.2 if preset == "best" else 0.6) * noisy.std()
    assert result.mean() == pytest.approx(noisy.mean(), rel=0.01)


@pytest.mark.parametrize("fill", [0, -9999, 3e38])
def test_denoise_is_unaffected_by_constant_border(rng, photo, fill):
    noisy = add_low_count_noise(photo, rng)
    expected = circlet.denoise(noisy, channel_axis=-1)
    padded = np.pad(noisy, ((48, 48), (32, 32), (0, 0)), constant_values=fill)
    result = circlet.denoise(padded, channel_axis=-1)
    inner = np.s_[16:-16, 16:-16]
    assert compute_rmse(result[48:-48, 32:-32][inner], expected[inner]) < 0.05 * compute_rmse(noisy, photo)
    np.testing.assert_array_equal(result[:48], padded[:48])


def test_denoise_is_unaffected_by_distant_outlier(rng, photo):
    noisy = photo + rng.normal(0, 15, photo.shape)
    expected = circlet.denoise(noisy, channel_axis=-1)
    noisy[:3, :2, 0] = 1e9
    assert compute_rmse(circlet.denoise(noisy, channel_axis=-1)[32:], expected[32:]) < 0.02 * 15


def test_denoise_keeps_unrelated_channels_separate(rng):
    noisy = add_low_count_noise(np.stack([draw_cells(rng, (128, 128)) for _ in range(3)]), rng)
    expected = circlet.denoise(noisy, batch_axes=0)
    np.testing.assert_allclose(circlet.denoise(noisy, channel_axis=0), expected, atol=1e-3)


@pytest.mark.parametrize("gains", [[1, 0.8], [1, 1, 100], [1, 0.5, 2, 1, 1]])
def test_denoise_gains_from_any_number_of_related_channels(rng, gray_image, gains):
    noisy = (gray_image[..., None] + rng.normal(0, 20, (*gray_image.shape, len(gains)))) * gains
    joint, separate = (circlet.denoise(noisy, **{name: -1}) / gains for name in ("channel_axis", "batch_axes"))
    assert compute_rmse(joint, gray_image[..., None]) < 0.9 * compute_rmse(separate, gray_image[..., None])


@pytest.mark.parametrize(("shape", "tile_shape"), [((150, 333, 3), (64, 96)), ((40, 24, 200, 1), (12, 24, 72))])
def test_tiled_result_matches_untiled(rng, shape, tile_shape):
    noisy = add_low_count_noise(np.repeat(draw_cells(rng, shape[:-1])[..., None], shape[-1], -1), rng)
    plan = plan_denoise(noisy, None, TaskOptions(preset="fast"))
    tiled = replace(plan, tile_shape=tile_shape)
    assert len(tiled.list_tiles(noisy)) > len(plan.list_tiles(noisy)) == 1
    np.testing.assert_allclose(collect_tiles(tiled, noisy), collect_tiles(plan, noisy), atol=5e-3)


@pytest.mark.parametrize("add_noise", [add_low_count_noise, add_impulses, add_row_stripes])
def test_volume_gains_at_least_what_its_slices_do(rng, add_noise):
    clean = draw_cells(rng, (12, 64, 64))
    noisy = np.stack([add_noise(plane, rng) for plane in clean])
    by_slice = compute_rmse(circlet.denoise(noisy, batch_axes=0), clean)
    assert compute_rmse(circlet.denoise(noisy), clean) < (0.9 if add_noise is add_low_count_noise else 1.03) * by_slice


def test_strength_above_one_smooths_more(rng, gray_image):
    noisy = add_correlated_noise(gray_image, rng)
    roughness = [np.abs(np.diff(circlet.denoise(noisy, strength=strength))).mean() for strength in (0.5, 1, 2, 4)]
    assert roughness == sorted(roughness, reverse=True)


@pytest.mark.parametrize(("name", "min_gain"), [("camera_noise", 4), ("fluorescence_noise", 6)])
def test_denoise_improves_real_pairs(data_directory, name, min_gain):
    gains = []
    for path in sorted((data_directory / "images" / name).glob("*_noisy.png")):
        noisy, clean = (np.atleast_3d(Image.open(str(path).replace("_noisy", kind))) for kind in ("_noisy", "_mean"))
        gains.append(compute_psnr(clean, circlet.denoise(noisy, channel_axis=-1)) - compute_psnr(clean, noisy))
    assert np.mean(gains) > min_gain
    assert min(gains) > 1
