import io
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import circlet
from circlet.operators.clipping import find_clipping
from circlet.priors.options import TaskOptions
from circlet.tasks.audio.declip import plan_declip
from circlet.tiling.execute import collect_tiles

SAMPLE_RATE = 8000


def round_trip_mp3(signal):
    file = io.BytesIO()
    soundfile.write(file, signal / 4, 32000, format="MP3", compression_level=0.3)
    file.seek(0)
    return 4 * soundfile.read(file)[0]


@pytest.mark.parametrize(("low", "high"), [(-2.0, 2.0), (-np.inf, 1.5), (-1.5, 2.5)])
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_declip_restores_peaks_and_preserves_reliable_samples(synthesize_tune, compute_snr, low, high, scale):
    clean = synthesize_tune(1, SAMPLE_RATE)
    clipped = clean.clip(low, high) * scale
    result = circlet.declip(clipped, sample_rate=SAMPLE_RATE)
    is_reliable = (clean > low) & (clean < high)
    np.testing.assert_array_equal(result[is_reliable], clipped[is_reliable])
    assert (np.abs(result) >= np.abs(clipped)).all()
    assert compute_snr(clean, result / scale) > compute_snr(clean, clipped / scale) + 7


@pytest.mark.parametrize("damage", [lambda x: x + np.random.default_rng(0).normal(0, 0.02, len(x)), round_trip_mp3])
def test_find_clipping_detects_thresholds_after_noise_or_coding(synthesize_tune, damage):
    clipping = find_clipping(0.3 * damage(synthesize_tune(4, SAMPLE_RATE).clip(-1.2, 1))[:, None])
    np.testing.assert_allclose([clipping.low[0], clipping.high[0]], [-0.36, 0.3], rtol=0.05)


@pytest.mark.parametrize("frequency", [50, 440, 1000])
@pytest.mark.parametrize("full_scale", [None, 127, 32767])
def test_find_clipping_ignores_sinusoid(frequency, full_scale):
    sine = np.sin(2 * np.pi * frequency * np.arange(48000) / 48000)
    assert not find_clipping((sine if full_scale is None else np.round(full_scale * sine))[:, None])


def test_declip_preserves_unclipped_input(rng, synthesize_tune):
    for signal in (
        synthesize_tune(2, SAMPLE_RATE),
        rng.normal(size=5000),
        rng.random(5000),
        np.zeros(100),
        np.ones(3),
        np.ones(1),
    ):
        np.testing.assert_array_equal(circlet.declip(signal, sample_rate=SAMPLE_RATE), signal)


def test_declip_exceeds_int16_range_in_clipped_channel_only(synthesize_tune):
    clipped = (np.outer(synthesize_tune(1, SAMPLE_RATE), [20000, 3000])).clip(-32768, 32767).astype(np.int16)
    result = circlet.declip(clipped, channel_axis=-1, sample_rate=SAMPLE_RATE, preset="fast")
    assert result[:, 0].max() > 50000
    np.testing.assert_array_equal(result[:, 1], clipped[:, 1])


def test_declip_explicit_levels_match_detected_levels(synthesize_tune):
    clipped = synthesize_tune(1, SAMPLE_RATE).astype("f").clip(-0.7, 0.7)
    detected = circlet.declip(clipped, sample_rate=SAMPLE_RATE, preset="fast")
    np.testing.assert_allclose(
        circlet.declip(clipped, 0.7, sample_rate=SAMPLE_RATE, preset="fast"), detected, atol=1e-2
    )
    assert circlet.declip(clipped, (None, 0.7), sample_rate=SAMPLE_RATE, preset="fast").min() == np.float32(-0.7)


@pytest.mark.parametrize("levels", [0, -1, (1, -1), "high", (1, 2, 3), np.nan])
def test_declip_rejects_invalid_levels(levels):
    with pytest.raises(ValueError, match="clip_levels"):
        circlet.declip(np.zeros(10), levels)


def test_declip_tiled_result_matches_untiled(synthesize_tune, compute_snr):
    clean = synthesize_tune(3, SAMPLE_RATE)[:, None]
    clipped = clean.clip(-1, 1)
    plan = plan_declip(clipped, SAMPLE_RATE, TaskOptions(preset="fast"))
    tiled_plan = replace(plan, tile_shape=[4160])
    assert len(tiled_plan.list_tiles(clipped)) > len(plan.list_tiles(clipped)) == 1
    assert compute_snr(clean, collect_tiles(tiled_plan, clipped)) > compute_snr(clean, collect_tiles(plan, clipped)) - 1


@pytest.mark.parametrize("task", [circlet.declip, circlet.inpaint])
def test_repair_rejects_denoising_model(task):
    with pytest.raises(ValueError, match="model"):
        task(np.zeros(100), model="music", sample_rate=SAMPLE_RATE)


def test_declip_restores_time_series_with_offset(compute_snr):
    t = np.arange(3000)
    wave = np.sin(t / 5) + np.sin(t / 8.3)
    assert compute_snr(wave, circlet.declip((wave + 50).clip(None, 51.2)) - 50) > 30


def test_inpaint_treats_mask_ranges_and_nan_equally(synthesize_tune, compute_snr):
    clean = synthesize_tune(2, SAMPLE_RATE)
    mask = np.zeros(2 * SAMPLE_RATE, bool)
    mask[800:880] = mask[9000:9004] = True
    expected = circlet.inpaint(np.where(mask, 1e6, clean), mask, sample_rate=SAMPLE_RATE)
    np.testing.assert_array_equal(expected[~mask], clean[~mask])
    assert compute_snr(clean[mask], expected[mask]) > 20
    np.testing.assert_array_equal(
        circlet.inpaint(clean, [(0.1, 0.11), (1.125, 1.1255)], sample_rate=SAMPLE_RATE), expected
    )
    np.testing.assert_array_equal(circlet.inpaint(np.where(mask, np.nan, clean), sample_rate=SAMPLE_RATE), expected)


@pytest.mark.parametrize("period", [12, 150])
def test_inpaint_time_series_outperforms_linear_interpolation(period):
    t = np.arange(12_000)
    clean = 300 + 0.01 * t + np.sin(2 * np.pi * t / period) + np.sin(2 * np.pi * t / (1.7 * period))
    gaps = (t + 500) % 1013 < period // 2
    linear = np.interp(t, t[~gaps], clean[~gaps])
    assert np.std(circlet.inpaint(np.where(gaps, np.nan, clean)) - clean) < 0.25 * np.std(linear - clean)


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
def test_inpaint_accepts_short_inputs_and_boundary_gaps(sample_rate):
    for values in [np.nan, 2.0], [2.0, np.nan, 2.0], [2.0] * 500 + [np.nan] * 9000, [0.0, np.nan] * 300:
        result = circlet.inpaint(np.array(values), sample_rate=sample_rate)
        np.testing.assert_allclose(result, np.nanmax(values), atol=1e-6)


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
@pytest.mark.parametrize("n_samples", [50, 600_000])
def test_inpaint_rejects_channel_without_known_samples(sample_rate, n_samples):
    with pytest.raises(ValueError, match="missing"):
        circlet.inpaint(np.full((n_samples, 2), [1, np.nan]), channel_axis=1, sample_rate=sample_rate)


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
def test_inpaint_bridges_gap_longer_than_tile(sample_rate):
    ramp = np.linspace(300, 400, 900_000)
    gap = (100_000 / (sample_rate or 1), 800_000 / (sample_rate or 1))
    damaged = ramp.copy()
    damaged[100_000:800_000] = np.inf
    np.testing.assert_allclose(circlet.inpaint(damaged, [gap], sample_rate=sample_rate, preset="fast"), ramp, atol=0.1)


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
def test_inpaint_accepts_mixture_model(synthesize_tune, compute_snr, sample_rate):
    clean = synthesize_tune(1, SAMPLE_RATE)
    mask = np.arange(SAMPLE_RATE) % 97 < 3
    model = circlet.CirculantMixture(8, (128,), max_iter=5, random_state=0)
    model.fit_signals(clean, sample_rate=sample_rate, n_patches=1000)
    result = circlet.inpaint(clean, mask, model=model, sample_rate=sample_rate, preset="fast")
    assert compute_snr(clean[mask], result[mask]) > 12
