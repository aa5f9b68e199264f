from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import circlet
from circlet.noise.hum import estimate_mains_hum
from circlet.priors.options import TaskOptions
from circlet.tasks.audio.declick import plan_declick
from circlet.tasks.audio.interference import plan_with_interference_removal
from circlet.tiling.execute import collect_tiles
from circlet.tiling.plan import TilePlan

SAMPLE_RATE = 16_000


def synthesize_harmonics(seconds, frequency, drift=0.0, n_harmonics=8, sample_rate=SAMPLE_RATE):
    time = np.arange(round(seconds * sample_rate)) / sample_rate
    phase = 2 * np.pi * np.cumsum(frequency + drift * np.sin(time)) / sample_rate
    return sum(np.sin(order * phase + order**2) / order for order in range(1, n_harmonics + 1))


def draw_clicks(rng, n_samples, n_clicks):
    clicks = np.zeros(n_samples)
    for start in np.linspace(500, n_samples - 500, n_clicks).astype(int) + rng.integers(-100, 100, n_clicks):
        time = np.arange(rng.integers(1, 16))
        shape = np.exp(-4 * time / len(time)) * np.cos(rng.uniform(0.3, 1.5) * time)
        clicks[start : start + len(time)] = rng.choice([-1, 1]) * rng.uniform(1, 3) * shape
    return clicks


def remove_interference(samples, sample_rate=SAMPLE_RATE, noise=None, residual_gain=0.0, tile_length=1 << 20):
    """Run the stage before a denoiser that changes nothing."""
    columns = samples.reshape(len(samples), -1)
    identity = TilePlan(lambda tile, region: tile[region], [0], tile_shape=[tile_length], accepts_region=True)
    plan = plan_with_interference_removal(lambda *_: identity, columns, sample_rate, noise, residual_gain)
    return collect_tiles(plan, columns).reshape(samples.shape)


@pytest.fixture
def recording(synthesize_tune, rng):
    return synthesize_tune(6, SAMPLE_RATE) + rng.normal(0, 0.003, 6 * SAMPLE_RATE)


@pytest.mark.parametrize(("frequency", "drift"), [(50, 0), (60, 0), (49.8, 0.1), (60.1, 0.2)])
@pytest.mark.parametrize("tile_length", [1 << 20, 30_000])
def test_hum_is_removed_despite_drift(recording, compute_snr, frequency, drift, tile_length):
    hum = 0.2 * synthesize_harmonics(6, frequency, drift, 20)
    result = remove_interference(recording + hum, tile_length=tile_length)
    assert compute_snr(hum, recording + hum - result) > 20


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_hum_removal_follows_scale_and_residual_gain_in_each_channel(recording, compute_snr, scale):
    hum = 0.2 * synthesize_harmonics(6, 50)
    noisy = np.c_[recording + hum, recording[::-1], 0 * hum] * scale
    removed = (noisy - remove_interference(noisy, residual_gain=0.25)) / scale
    assert compute_snr(np.outer(hum, [0.75, 0, 0]), removed) > 20


def test_hum_removal_preserves_digital_silence(recording):
    noisy = recording + 0.2 * synthesize_harmonics(6, 50)
    noisy[:SAMPLE_RATE] = 0
    assert abs(remove_interference(noisy)[: SAMPLE_RATE * 3 // 4]).max() < 0.01


@pytest.mark.parametrize(("frequency", "seconds"), [(49, 6), (55, 6), (58.27, 6), (61.74, 6), (200, 6), (50, 3)])
def test_hum_detection_ignores_held_note(recording, frequency, seconds):
    recording[: seconds * SAMPLE_RATE] += synthesize_harmonics(seconds, frequency, n_harmonics=4)
    assert estimate_mains_hum(recording[None].astype(np.float32), SAMPLE_RATE) is None


def test_hum_is_removed_next_to_held_note(recording, compute_snr):
    clean = recording + synthesize_harmonics(6, 55, n_harmonics=3)
    hum = 0.3 * synthesize_harmonics(6, 50, 0.05)
    assert compute_snr(hum, clean + hum - remove_interference(clean + hum)) > 15


@pytest.mark.parametrize("clip_seconds", [0.5, 3])
def test_lines_of_noise_clip_are_removed(recording, compute_snr, rng, clip_seconds):
    lines = 0.2 * (synthesize_harmonics(6, 733, 0.3, 2) + synthesize_harmonics(6, 87, n_harmonics=1))
    clip = (lines + rng.normal(0, 0.003, len(lines)))[-round(clip_seconds * SAMPLE_RATE) :]
    assert compute_snr(lines, recording + lines - remove_interference(recording + lines, noise=clip)) > 20


def test_denoise_removes_lines_from_time_series(compute_snr, rng):
    clean = 1000 + np.convolve(rng.random(6000) < 0.01, np.hanning(25), "same")
    lines = synthesize_harmonics(20, 50, 0.02, 2, sample_rate=360)
    result = circlet.denoise(clean + lines[:6000], noise=lines[6000:])
    assert compute_snr(lines[:6000], clean + lines[:6000] - result) > 30


def test_denoise_removes_hum_and_clicks(recording, compute_snr, rng):
    noisy = recording + 0.3 * synthesize_harmonics(6, 60) + draw_clicks(rng, len(recording), 100)
    assert compute_snr(recording, circlet.denoise(noisy, sample_rate=SAMPLE_RATE, preset="fast")) > 25


@pytest.mark.parametrize("scale", [1, 1e-20])
def test_declick_removes_clicks_and_preserves_other_samples(recording, compute_snr, rng, scale):
    clean = recording[: 2 * SAMPLE_RATE]
    clicks = draw_clicks(rng, len(clean), 30)
    noisy = (clean + clicks) * scale
    result = circlet.declick(noisy, sample_rate=SAMPLE_RATE)
    assert compute_snr(clicks, (noisy - result) / scale) > 20
    is_far = np.convolve(clicks != 0, np.ones(101), "same") == 0
    np.testing.assert_array_equal(result[is_far], noisy[is_far])


def test_declick_tiled_result_matches_untiled(recording, rng):
    noisy = (recording[:SAMPLE_RATE] + draw_clicks(rng, SAMPLE_RATE, 20))[:, None]
    plan = plan_declick(noisy, SAMPLE_RATE, TaskOptions())
    tiled_plan = replace(plan, tile_shape=[4000])
    assert len(tiled_plan.list_tiles(noisy)) > 1
    np.testing.assert_allclose(collect_tiles(tiled_plan, noisy), collect_tiles(plan, noisy), atol=0.01)


@pytest.mark.parametrize("sound", ["snare", "kick", "mallet", "vowel", "sawtooth"])
def test_declick_preserves_transients(compute_snr, rng, sound):
    time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    since_stroke = (time + 0.1) % 0.25
    clean = {
        "snare": rng.normal(size=len(time)) * np.exp(-since_stroke / 0.008),
        "kick": np.cos(2 * np.pi * 70 * since_stroke) * np.exp(-since_stroke / 0.04),
        "mallet": np.sin(6000 * time)
        + rng.normal(size=len(time)) * (np.exp(-since_stroke / 0.0005) + 0.01 * np.exp(-since_stroke / 0.02)),
        "vowel": signal.lfilter([1], [1, -1.85, 0.95], np.arange(len(time)) % 160 == 0),
        "sawtooth": signal.sawtooth(2 * np.pi * 82.4 * time),
    }[sound] + rng.normal(0, 0.001, len(time))
    assert compute_snr(clean, circlet.declick(clean, sample_rate=SAMPLE_RATE)) > 40


def test_declick_removes_spikes_from_time_series(rng):
    clean = 20 + np.sin(np.arange(3000) / 30) + rng.normal(0, 0.02, 3000)
    noisy = clean.copy()
    noisy[[400, 1500, 1501, 2200]] += [3, -2, -2, 1]
    np.testing.assert_allclose(circlet.declick(noisy), clean, atol=0.1)


@pytest.mark.parametrize("samples", [np.zeros(40_000), np.ones(1), np.full(700, -32768, np.int16), np.arange(300.0)])
def test_interference_removal_accepts_constant_and_short_inputs(samples):
    np.testing.assert_array_equal(circlet.declick(samples, sample_rate=SAMPLE_RATE), samples)
    np.testing.assert_array_equal(remove_interference(samples), samples)
    np.testing.assert_array_equal(remove_interference(samples, noise=np.sin(np.arange(4000))), samples)
