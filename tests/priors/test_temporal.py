import numpy as np
import pytest
from scipy import ndimage

import circlet
from circlet.pipeline.video import build_temporal_denoiser
from circlet.priors.temporal import NOISE_LAG
from circlet.priors.temporal_motion import build_pyramid, estimate_motion, warp_planes
from circlet.priors.temporal_noise import estimate_difference_noise

SIGMA = 15
FRAME_COUNT = 7


def make_texture(seed, size=96):
    white = np.random.default_rng(seed).normal(size=(2, size, size))
    blobs = 80 * (ndimage.gaussian_filter(white[0], 4) > 0)
    return (80 + blobs + 50 * ndimage.gaussian_filter(white[1], 1.5)).astype(np.float32)


def compute_errors(clean, rng, sigma=None):
    """Return the errors of temporal and of frame-by-frame denoising."""
    noisy = (clean + rng.normal(0, SIGMA, clean.shape)).astype(np.float32)
    frames = build_temporal_denoiser(sigma).denoise_frames([frame[None]] for frame in noisy)
    temporal = np.array([frame[0][0] for frame in frames])
    return temporal - clean, np.array([circlet.denoise(frame, sigma) for frame in noisy]) - clean


def compute_gain_db(temporal_error, spatial_error):
    return 10 * np.log10(np.mean(spatial_error**2) / np.mean(temporal_error**2))


@pytest.mark.parametrize("shift", [(0, 0), (0.4, -1.3), (-9.5, 13.25)])
def test_estimate_motion_recovers_translation(shift):
    reference = ndimage.gaussian_filter(make_texture(0, 128), 1)
    neighbor = ndimage.shift(reference, shift, mode="reflect")
    vectors = estimate_motion(build_pyramid(reference), build_pyramid(neighbor), 0.1)
    np.testing.assert_allclose(np.median(vectors, axis=(0, 1)), shift, atol=0.15)
    assert np.abs(warp_planes(neighbor[None], vectors, 1, 1)[0] - reference)[24:-24, 24:-24].mean() < 1


def test_warp_planes_matches_integer_shift_of_subsampled_planes(rng):
    planes = rng.normal(size=(2, 13, 11)).astype(np.float32)
    vectors = np.full((4, 3, 2), (4, -2), np.float32)
    expected = ndimage.shift(planes, (0, -2, 1), order=0, mode="nearest")
    np.testing.assert_allclose(warp_planes(planes, vectors, 2, 2), expected, atol=1e-6)


def test_estimate_difference_noise_recovers_photon_noise(rng):
    clean = np.linspace(10, 200, 192) + 0.1 * make_texture(0, 192)[None]
    noise = estimate_difference_noise(*(0.5 * rng.poisson(2 * clean, (2, *clean.shape))))
    assert noise.growth[0] == pytest.approx(0.5, rel=0.15)
    assert noise.level[0] ** 2 == pytest.approx(0.5 * noise.brightness[0], rel=0.1)
    assert noise.spectrum is None


def test_estimate_difference_noise_recovers_correlations(rng):
    white = rng.normal(size=(2, 2, 192, 192))
    samples = 4 * (white + np.roll(white, 1, axis=-1))
    samples[:, 1] = 0.6 * samples[:, 0] + 0.8 * samples[:, 1]
    noise = estimate_difference_noise(*(make_texture(0, 192) + samples))
    np.testing.assert_allclose(noise.level, 4 * np.sqrt(2), rtol=0.08)
    assert noise.correlation[0, 1] == pytest.approx(0.6, abs=0.05)
    expected = 1 + np.cos(2 * np.pi * np.fft.fftfreq(noise.spectrum.shape[-1]))
    np.testing.assert_allclose(noise.spectrum.mean(axis=(0, 1)), expected, atol=0.4)  # block means are removed


def test_estimate_difference_noise_averages_uneven_noise_and_ignores_borders(rng):
    sigmas = np.kron(rng.choice([3, 9], (24, 24)), np.ones((8, 8)))
    frames = make_texture(0, 192) + sigmas * rng.normal(size=(2, 1, 192, 192))
    frames[..., :64, :] = 16
    assert estimate_difference_noise(*frames).level[0] == pytest.approx(np.sqrt(45), rel=0.15)


def test_estimate_difference_noise_rejects_different_scenes():
    assert estimate_difference_noise(make_texture(0)[None], make_texture(1)[None]) is None
    assert estimate_difference_noise(make_texture(0)[None], make_texture(0)[None]).level[0] == 0


@pytest.mark.parametrize("sigma", [None, SIGMA])
def test_denoise_frames_gains_on_static_scene_without_flicker(rng, sigma):
    temporal, spatial = compute_errors(np.array([make_texture(0)] * FRAME_COUNT), rng, sigma)
    assert compute_gain_db(temporal, spatial) > 2
    assert np.diff(temporal, axis=0).std() < 0.5 * np.diff(spatial, axis=0).std()


def test_denoise_frames_gains_on_pan(rng):
    clean = np.array([make_texture(0, 128)[index : index + 96, 3 * index :][:, :96] for index in range(FRAME_COUNT)])
    assert compute_gain_db(*compute_errors(clean, rng)) > 2


@pytest.mark.parametrize("contrast", [SIGMA, 100])
def test_denoise_frames_leaves_no_ghost(rng, contrast):
    is_object = np.zeros((FRAME_COUNT, 96, 96), bool)
    for index in range(FRAME_COUNT):
        is_object[index, 40:52, 12 * index + 4 : 12 * index + 16] = True
    temporal, spatial = compute_errors(make_texture(0) + contrast * is_object, rng)
    is_trail = is_object.any(axis=0) & ~is_object
    assert abs(temporal[is_trail].mean()) < 1  # a plain average would add a seventh of the contrast
    assert abs(temporal[is_object].mean()) < abs(spatial[is_object].mean()) + 2


def test_denoise_frames_does_not_mix_scenes(rng):
    temporal, spatial = compute_errors(np.array([make_texture(seed) for seed in range(4)]), rng)
    assert compute_gain_db(temporal, spatial) > -1


@pytest.mark.parametrize("frame_count", [0, 1, 12])
def test_denoise_frames_streams_with_bounded_lookahead(frame_count):
    consumed = []

    def iter_frames():
        for index in range(frame_count):
            consumed.append(index)
            yield [np.full((1, 17, 19), index, np.float32), np.full((2, 9, 10), 128, np.float32)]

    denoiser = build_temporal_denoiser()
    means = []
    for index, frame in enumerate(denoiser.denoise_frames(iter_frames())):
        assert len(consumed) <= index + 1 + denoiser.radius + NOISE_LAG
        means.append(frame[0].mean())
    np.testing.assert_allclose(means, range(frame_count), atol=0.05)
