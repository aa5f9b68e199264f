from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.data.metadata import TrainingMetadata
from circlet.dsp.patches import PatchGrid
from circlet.priors.dictionary import denoise_with_dictionary, inpaint_with_dictionary


def build_stripes(shape):
    """Return a canonical signal that repeats every 8 samples along each axis."""
    return (10 + np.sin(np.pi / 4 * np.indices(shape).sum(0)))[..., None]


def fit_dictionary(shape):
    patch_shape = (16,) if len(shape) == 1 else (8,) * len(shape)
    return circlet.PhaseInvariantDictionary(2, patch_shape, 3, max_iter=20, random_state=0).fit_signals(
        build_stripes(shape)[..., 0], n_patches=200
    )


@pytest.mark.parametrize("shape", [(300,), (30, 41), (12, 13, 14)])
def test_denoise_recovers_representable_signal(rng, shape):
    clean = build_stripes(shape)
    result = denoise_with_dictionary(
        clean + 0.3 * rng.normal(size=clean.shape), fit_dictionary(shape).model_, np.array([0.3]), None
    )
    interior = (slice(4, -4),) * len(shape)
    assert np.std((result - clean)[interior]) < 0.2


def test_denoise_uses_sigma_of_each_channel(rng):
    noisy = build_stripes((30, 30)) + rng.normal(size=(30, 30, 2))
    model = fit_dictionary((30, 30)).model_
    result = denoise_with_dictionary(noisy, model, np.array([0.0, 1.0]), 1)
    np.testing.assert_array_equal(result[..., 0], noisy[..., 0])
    np.testing.assert_array_equal(result[..., 1:], denoise_with_dictionary(noisy[..., 1:], model, np.array([1.0]), 1))


@pytest.mark.parametrize("shape", [(300,), (40, 41)])
def test_inpaint_keeps_observed_and_fills_scattered_samples(rng, shape):
    clean = build_stripes(shape)
    missing = rng.random(clean.shape) < 0.3
    result = inpaint_with_dictionary(np.where(missing, 1e6, clean), missing, fit_dictionary(shape).model_, None)
    np.testing.assert_array_equal(result[~missing], clean[~missing])
    assert np.median(np.abs(result - clean)[missing]) < 0.02


def test_inpaint_fills_hole_wider_than_patch():
    clean = build_stripes((50, 50))
    model = fit_dictionary((50, 50)).model_
    missing = np.pad(np.ones((24, 24, 1), bool), [(13, 13), (13, 13), (0, 0)])
    assert np.abs(inpaint_with_dictionary(clean, missing, model, 1) - 10).max() <= 2
    missing[:] = True
    with pytest.raises(ValueError, match="every sample"):
        inpaint_with_dictionary(clean, missing, model, 1)
    missing[20, 20] = False
    np.testing.assert_allclose(inpaint_with_dictionary(clean, missing, model, 1), clean[20, 20, 0])


def test_inpaint_fades_long_gap_to_series_mean(rng):
    series = 3 + np.convolve(rng.normal(size=2000), np.hanning(9), "same")
    model = circlet.PhaseInvariantDictionary(4, 32, max_iter=20, random_state=0).fit_signals(series).model_
    missing = (np.abs(np.arange(2000) - 1000) < 200)[:, None]
    assert np.std(inpaint_with_dictionary(series[:, None], missing, model, 1)[900:1100] - 3) < np.std(series) / 3


def test_approximate_codes_mean_subtracted_patches(rng):
    dictionary = fit_dictionary((30, 30))
    image = rng.normal(size=(16, 24)) + 100
    patches = image.reshape(2, 8, 3, 8).swapaxes(1, 2).reshape(6, 64)
    means = patches.mean(1, keepdims=True)
    expected = dictionary.inverse_transform(dictionary.transform(patches - means)) + means
    result = circlet.approximate(image, dictionary)
    np.testing.assert_allclose(result, expected.reshape(2, 3, 8, 8).swapaxes(1, 2).reshape(16, 24), atol=1e-6)


@pytest.mark.parametrize("stride", [None, 3])
def test_approximate_codes_and_means_reconstruct_result(rng, stride):
    dictionary = circlet.PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 4, 5)), n_nonzero=3)
    image = rng.integers(256, size=(2, 19, 22), dtype=np.uint8)
    result, codes, means = circlet.approximate(image, dictionary, stride=stride, return_codes=True, channel_axis=0)
    grid = PatchGrid((19, 22), (4, 5), (3, 3) if stride else (4, 5))
    reconstructed = [grid.add(rows)[..., 0] for rows in np.split(dictionary.inverse_transform(codes) + means, 2)]
    np.testing.assert_allclose(result, reconstructed, atol=1e-3)


def test_approximate_accepts_dask_array(rng):
    dask_array = pytest.importorskip("dask.array")
    dictionary = fit_dictionary((30, 30))
    image = rng.normal(size=(50, 60))
    lazy = circlet.approximate(dask_array.from_array(image, chunks=20), dictionary, stride=3)
    np.testing.assert_allclose(lazy.compute(), circlet.approximate(image, dictionary, stride=3))


@pytest.mark.parametrize("options", [{"max_error": 2e4}, {"penalty": 50.0}])
def test_approximate_scales_settings_with_bit_depth(rng, options):
    model = circlet.PhaseInvariantDictionary.from_generators(rng.normal(size=(2, 4, 4)), **options).model_
    model = replace(model, origin=TrainingMetadata(full_scale=255.0))
    image = rng.integers(256, size=(12, 12), dtype=np.uint8)
    result_16_bit = circlet.approximate(image.astype(np.uint16) * 257, model)
    np.testing.assert_allclose(result_16_bit / 257, circlet.approximate(image, model), atol=1e-2)


def test_approximate_rejects_incompatible_signal(rng):
    audio_model = circlet.PhaseInvariantDictionary(1, 8, n_channels=2, max_iter=1)
    audio_model.fit_signals(rng.normal(size=(99, 2)), channel_axis=-1, sample_rate=8000)
    with pytest.raises(ValueError, match="8000 Hz"):
        circlet.approximate(np.ones((99, 2)), audio_model, channel_axis=-1, sample_rate=16000)
    with pytest.raises(ValueError, match="2 channels"):
        circlet.approximate(np.ones(99), audio_model)
    with pytest.raises(ValueError, match="signal axes"):
        circlet.approximate(np.ones((20, 20)), audio_model)
    with pytest.raises(ValueError, match="needs a dictionary"):
        circlet.approximate(np.ones(99), "self")
