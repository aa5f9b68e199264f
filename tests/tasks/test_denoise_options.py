"""`strength`, arrays as `sigma`, noise clips and complex input."""

import numpy as np
import pytest

import circlet
from circlet.noise.model import parse_batch_noise, parse_sigma_array
from circlet.utils.axes import Axes
from circlet.utils.metrics import compute_psnr, compute_snr

SIGNAL_KINDS = [((48, 48), None), ((8000,), 8000)]


@pytest.mark.parametrize(("shape", "sample_rate"), SIGNAL_KINDS)
@pytest.mark.parametrize("sigma", [None, 1])
def test_strength_below_one_scales_removed_noise(rng, shape, sample_rate, sigma):
    noisy = rng.normal(size=shape)
    full, half, none = (circlet.denoise(noisy, sigma, sample_rate=sample_rate, strength=s) for s in (1, 0.5, 0))
    np.testing.assert_array_equal(none, noisy)
    assert not np.shares_memory(none, noisy)
    np.testing.assert_allclose(half, (noisy + full) / 2, atol=1e-5)


def test_strength_above_one_scales_sigma(rng, gray_image):
    noisy = gray_image + rng.normal(0, 10, gray_image.shape)
    np.testing.assert_allclose(circlet.denoise(noisy, 10, strength=2), circlet.denoise(noisy, 20), atol=1e-2)


def test_sigma_per_item_and_channel_matches_separate_calls(rng):
    noisy = rng.normal(size=(2, 30, 3, 32)).cumsum(axis=1)
    sigma = np.array([[0.5, 1, 0], [2, 3, 4]])
    actual = circlet.denoise(noisy, sigma[:, None, :, None], channel_axis=0, batch_axes=2)
    for item in range(3):
        np.testing.assert_array_equal(
            actual[:, :, item], circlet.denoise(noisy[:, :, item], sigma[:, item], channel_axis=0)
        )


def test_sigma_vector_means_channels_before_last_axis():
    axes = Axes.from_shape((3, 5, 3), channel_axis=0)
    assert parse_sigma_array([1, 2, 3], (3, 5, 3), axes).shape == (3, 1, 1)
    assert parse_sigma_array([1, 2, 3, 4], (3, 5, 4), axes).shape == (1, 1, 4)


def test_constant_sigma_map_matches_scalar(rng, photo):
    noisy = photo[:60, :70] + rng.normal(0, 10, (60, 70, 3))
    actual = circlet.denoise(noisy, np.full((60, 70, 1), 10), channel_axis=-1)
    np.testing.assert_allclose(actual, circlet.denoise(noisy, 10, channel_axis=-1), atol=1e-2)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(("pattern", "min_gain"), [("ramp", 1), ("step", 1), ("outliers", 1), ("random", 0)])
def test_sigma_map_beats_scalar(rng, gray_image, pattern, min_gain, offset):
    sigma = {
        "ramp": np.linspace(2, 50, gray_image.shape[1]),
        "step": np.where(np.arange(gray_image.shape[1]) < 90, 0.0, 30.0),
        "outliers": np.where(rng.random(gray_image.shape) < 0.05, 100.0, 10.0),
        "random": rng.uniform(5, 40, gray_image.shape),
    }[pattern]
    noisy = gray_image + offset + sigma * rng.normal(size=gray_image.shape)
    actual = circlet.denoise(noisy, sigma)
    baseline = circlet.denoise(noisy, np.sqrt(np.mean(sigma**2)))
    assert compute_psnr(gray_image + offset, actual) > compute_psnr(gray_image + offset, baseline) + min_gain
    is_clean = np.broadcast_to(sigma == 0, gray_image.shape)
    np.testing.assert_array_equal(actual[is_clean], noisy[is_clean])


def test_sigma_map_denoises_audio(rng):
    clean = np.sin(np.arange(16000) / 5)
    sigma = np.linspace(0.01, 0.5, len(clean))
    noisy = clean + sigma * rng.normal(size=len(clean))
    assert compute_snr(clean, circlet.denoise(noisy, sigma, sample_rate=8000)) > compute_snr(clean, noisy) + 8


@pytest.mark.parametrize(("shape", "sample_rate"), SIGNAL_KINDS)
def test_noise_clip_per_item_matches_separate_calls(rng, shape, sample_rate):
    noisy, clips = np.stack([sigma * rng.normal(size=(2, *shape)) for sigma in (0.01, 1)], axis=1)
    actual = circlet.denoise(noisy, noise=clips, batch_axes=0, sample_rate=sample_rate)
    for item in range(2):
        np.testing.assert_array_equal(
            actual[item], circlet.denoise(noisy[item], noise=clips[item], sample_rate=sample_rate)
        )
        assert actual[item].std() < 0.3 * noisy[item].std()


@pytest.mark.parametrize(
    ("clip_shape", "expected_shape"),
    [((50,), (50, 1)), ((2, 50), (50, 2)), ((1, 2, 50), (50, 2)), ((3, 1, 50), (50, 1)), ((4, 2, 50), (200, 2))],
)
def test_parse_batch_noise_shares_clip_without_batch_axes(clip_shape, expected_shape):
    axes = Axes.from_shape((3, 2, 100), channel_axis=1, batch_axes=0)
    clips = parse_batch_noise(None, np.ones(clip_shape), (3, 2, 100), axes)
    assert [clip.shape for clip in clips] == [expected_shape] * 3


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_input_matches_real_and_imaginary_parts(rng, dtype):
    noisy = (rng.normal(size=(2, 30, 32)) + 1j * rng.normal(size=(2, 30, 32))).cumsum(axis=1).astype(dtype)
    real, imaginary = (circlet.denoise(part, [1, 2], channel_axis=-3) for part in (noisy.real, noisy.imag))
    actual = circlet.denoise(noisy, [1, 2], channel_axis=-3)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, real + 1j * imaginary)
