import numpy as np
import pytest

import circlet

SAMPLE_RATE = 8000
PITCHES = (100, 130), (520, 640)


@pytest.fixture(scope="module")
def models(synthesize_tune):
    return [
        circlet.CirculantMixture(16, (length,), max_iter=8, random_state=0).fit_signals(
            scale * synthesize_tune(8, SAMPLE_RATE, 5, pitches), sample_rate=SAMPLE_RATE, n_patches=1500
        )
        for pitches, length, scale in zip(PITCHES, (512, 400), (1, 1e4), strict=True)
    ]


@pytest.mark.parametrize("rate", [SAMPLE_RATE, 22050])
def test_separate_recovers_sources_at_any_rate(models, synthesize_tune, compute_snr, rate):
    sources = [synthesize_tune(3, rate, seed, pitches) for seed, pitches in enumerate(PITCHES)]
    estimates = circlet.separate(sum(sources), models, sample_rate=rate)
    np.testing.assert_allclose(sum(estimates), sum(sources), atol=1e-12)
    assert min(map(compute_snr, sources, estimates)) > 10


def test_separate_preserves_panning_and_scale(models, synthesize_tune, compute_snr):
    sources = [
        np.outer(pan, synthesize_tune(2, SAMPLE_RATE, 0, pitches))
        for pan, pitches in zip([(1, 0.3), (0.2, 1)], PITCHES, strict=True)
    ]
    estimates = circlet.separate(sum(sources), models, channel_axis=0, sample_rate=SAMPLE_RATE)
    assert min(map(compute_snr, sources, estimates)) > 10
    quiet = circlet.separate(sum(sources) * 1e-30, models, channel_axis=0, sample_rate=SAMPLE_RATE)
    assert compute_snr(estimates[0], quiet[0] * 1e30) > 60


@pytest.mark.parametrize("signal", [np.zeros(3000), np.ones(1), np.full(40, -32768, np.int16)])
def test_separate_accepts_zero_and_short_inputs(models, signal):
    np.testing.assert_allclose(sum(circlet.separate(signal, models, sample_rate=SAMPLE_RATE)), signal, rtol=1e-6)


def test_separate_rejects_invalid_models(models):
    for invalid_models, message in (models[:1], "two or more"), (models[0], "list"), ([models[0], "self"], "mixture"):
        with pytest.raises(ValueError, match=message):
            circlet.separate(np.zeros(100), invalid_models, sample_rate=SAMPLE_RATE)
