import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_sample_image

import circlet
from circlet.noise.vst import VarianceStabilizer

TEXTURE_IS_REMOVED = pytest.mark.xfail(reason="the blind model removes foliage with this noise, and gains 0.4 dB")
ONLY_TEXTURE_REMAINS = pytest.mark.xfail(reason="with the sky saturated, foliage raises the estimate to 14")


@pytest.mark.parametrize("sigma", [5, 25, 50])
def test_estimate_noise_measures_white_noise(rng, gray_image, sigma):
    noise = circlet.estimate_noise(gray_image + rng.normal(0, sigma, gray_image.shape))
    assert noise.level == pytest.approx([sigma], rel=0.07)
    assert (noise.spectrum, noise.growth) == (None, None)


def test_estimate_noise_measures_each_channel(rng, photo):
    noise = circlet.estimate_noise(photo + rng.normal(0, [8, 15, 30], photo.shape), channel_axis=-1)
    assert noise.level == pytest.approx([8, 15, 30], rel=0.1)


@pytest.mark.parametrize(
    "defect", ["padded", "flat", pytest.param("saturated", marks=ONLY_TEXTURE_REMAINS), "hot pixel"]
)
def test_estimate_noise_ignores_constant_regions(rng, gray_image, defect):
    noisy = (gray_image + rng.normal(0, 10, gray_image.shape)).round()
    if defect == "padded":
        noisy = np.pad(noisy, 100)
    elif defect == "flat":
        noisy[40:, 60:] = 128
    elif defect == "hot pixel":
        noisy[70, 70] = 1e9
    else:
        noisy = noisy.clip(None, 200)
    assert circlet.estimate_noise(noisy).level == pytest.approx([10], rel=0.15)


@pytest.fixture
def correlated_image(rng, gray_image):
    noise = ndimage.gaussian_filter(rng.normal(size=gray_image.shape), 0.9)
    return gray_image + 15 * noise / noise.std()


def test_estimate_noise_measures_correlated_noise(correlated_image):
    estimate = circlet.estimate_noise(correlated_image)
    assert estimate.level == pytest.approx([15], rel=0.2)
    assert estimate.spectrum[0, 2, 2] > 30 * estimate.spectrum[0, 14, 14]


@pytest.mark.parametrize("min_gain", [0.3, pytest.param(1.5, marks=TEXTURE_IS_REMOVED)])
def test_denoise_beats_white_noise_model_on_correlated_noise(correlated_image, gray_image, compute_psnr, min_gain):
    baseline = compute_psnr(gray_image, circlet.denoise(correlated_image, 15))
    assert compute_psnr(gray_image, circlet.denoise(correlated_image)) > baseline + min_gain


def test_photon_noise_is_measured_and_removed_without_bias(rng):
    clean = 3 + 150 * ndimage.gaussian_filter(np.kron(rng.random((6, 6)) ** 3, np.ones((40, 40))), 2)
    noisy = 4.0 * rng.poisson(clean) + 100
    assert circlet.estimate_noise(noisy).growth == pytest.approx([4], rel=0.15)
    error, stationary_error = (
        circlet.denoise(noisy, sigma) - 100 - 4 * clean for sigma in (None, 4 * clean.mean() ** 0.5)
    )
    assert error.std() < 0.7 * stationary_error.std()
    assert abs(error.mean()) < 0.4


def test_denoise_accepts_noise_clip(rng, gray_image, compute_psnr):
    noisy = gray_image + rng.normal(0, 20, gray_image.shape)
    assert compute_psnr(circlet.denoise(noisy, 20), circlet.denoise(noisy, noise=rng.normal(0, 20, (100, 100)))) > 45


@pytest.mark.parametrize("slope", [0, 0.02, -0.004])
def test_variance_stabilizer_round_trips(slope):
    stabilizer = VarianceStabilizer(50, 3, slope)
    values = np.linspace(-200, 600, 99)
    np.testing.assert_allclose(stabilizer.backward(stabilizer.forward(values)), values, atol=1e-3)


def test_estimate_noise_finds_no_growth_in_texture(rng):
    textured = 40 + 0.7 * load_sample_image("flower.jpg")[120:312:2, 230:422:2].mean(axis=-1)
    assert circlet.estimate_noise(textured + rng.normal(0, 15, textured.shape)).growth is None


def test_estimate_noise_finds_none_in_binary_image(gray_image):
    assert circlet.estimate_noise(gray_image > 128).level < 0.05
