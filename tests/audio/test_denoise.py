import tracemalloc

import numpy as np
import pytest
import soundfile
from scipy.signal import lfilter

import circlet
from circlet.priors.options import TaskOptions
from circlet.tasks.audio import denoise as audio_denoise
from circlet.tiling.execute import iter_tiles

SAMPLE_RATE = 8000


def compute_band_power(x, low, high, rate=SAMPLE_RATE):
    frequency = np.fft.rfftfreq(len(x), 1 / rate)
    return np.sum(np.abs(np.fft.rfft(x * np.hanning(len(x)))[(frequency >= low) & (frequency < high)]) ** 2)


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 96000])
@pytest.mark.parametrize("preset", ["best", "fast"])
def test_denoise_removes_white_noise_at_any_rate(rng, synthesize_tune, compute_snr, rate, preset):
    clean = synthesize_tune(3, rate)
    assert (
        compute_snr(clean, circlet.denoise(clean + rng.normal(0, 0.5, len(clean)), sample_rate=rate, preset=preset))
        > 17
    )


def test_denoise_tracks_drifting_colored_noise(rng, synthesize_tune, compute_snr):
    clean = synthesize_tune(30, SAMPLE_RATE)
    noise = lfilter([1], [1, -0.8], rng.normal(size=len(clean))) * np.geomspace(0.03, 0.5, len(clean))
    result = circlet.denoise(clean + noise, sample_rate=SAMPLE_RATE)
    for part in np.split(np.arange(len(clean)), 3):
        assert compute_snr(clean[part], result[part]) > compute_snr(clean[part], (clean + noise)[part]) + 6


@pytest.mark.parametrize("frequency", [70, 440, 1000])
def test_denoise_keeps_steady_tone(rng, compute_snr, frequency):
    tone = np.sin(2 * np.pi * frequency * np.arange(6 * SAMPLE_RATE) / SAMPLE_RATE)
    assert compute_snr(tone, circlet.denoise(tone + rng.normal(0, 0.2, len(tone)), sample_rate=SAMPLE_RATE)) > 20


@pytest.mark.parametrize("as_range", [False, True])
def test_denoise_with_noise_clip_removes_hum(rng, synthesize_tune, as_range):
    clean = np.r_[np.zeros(SAMPLE_RATE), synthesize_tune(4, SAMPLE_RATE, pitches=(300, 500))]
    noisy = (
        clean + 0.5 * np.sin(2 * np.pi * 100 * np.arange(len(clean)) / SAMPLE_RATE) + rng.normal(0, 0.05, len(clean))
    )
    result = circlet.denoise(noisy, noise=(0, 1) if as_range else noisy[:SAMPLE_RATE], sample_rate=SAMPLE_RATE)
    assert compute_band_power(result, 90, 110) < 0.03 * compute_band_power(noisy, 90, 110)
    assert compute_band_power(result, 280, 3000) == pytest.approx(compute_band_power(clean, 280, 3000), rel=0.1)


def test_denoise_respects_max_attenuation(rng):
    noise = rng.normal(size=3 * SAMPLE_RATE)
    assert circlet.denoise(noise, max_attenuation_db=6, sample_rate=SAMPLE_RATE).std() == pytest.approx(0.52, abs=0.03)


def test_denoise_keeps_stereo_position_and_combines_channels(rng, synthesize_tune, compute_snr):
    clean = np.outer(synthesize_tune(4, SAMPLE_RATE), [1, 0.5])
    noisy = clean + rng.normal(0, 0.5, clean.shape)
    result = circlet.denoise(noisy, channel_axis=-1, sample_rate=SAMPLE_RATE)
    assert result[:, 1] @ result[:, 0] / (result[:, 0] @ result[:, 0]) == pytest.approx(0.5, abs=0.02)
    assert (
        compute_snr(clean, result)
        > compute_snr(clean, circlet.denoise(noisy.T, batch_axes=0, sample_rate=SAMPLE_RATE).T) + 1
    )


def test_denoise_does_not_mix_unrelated_channels(rng, synthesize_tune):
    noisy = np.stack([synthesize_tune(3, SAMPLE_RATE, 1), synthesize_tune(3, SAMPLE_RATE, 2)]) + rng.normal(
        0, 0.3, (2, 3 * SAMPLE_RATE)
    )
    joint = circlet.denoise(noisy, channel_axis=0, sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(joint[1], circlet.denoise(noisy[1], sample_rate=SAMPLE_RATE), atol=1e-4)


def test_denoise_treats_equal_channels_as_mono(rng, synthesize_tune):
    noisy = synthesize_tune(3, SAMPLE_RATE) + rng.normal(0, 0.3, 3 * SAMPLE_RATE)
    stereo = circlet.denoise(np.c_[noisy, noisy], channel_axis=-1, sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(stereo, np.tile(circlet.denoise(noisy, sample_rate=SAMPLE_RATE), (2, 1)).T, atol=1e-3)


def test_denoise_keeps_full_bandwidth(rng, synthesize_tune):
    clean = synthesize_tune(2, 48000, pitches=(3200, 3600))
    result = circlet.denoise(clean + rng.normal(0, 0.1, len(clean)), sample_rate=48000)
    assert compute_band_power(result, 18e3, 23e3, 48000) == pytest.approx(
        compute_band_power(clean, 18e3, 23e3, 48000), rel=0.1
    )


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
@pytest.mark.parametrize("scale", [1e-25, 32768.0, 1e25])
def test_denoise_is_scale_equivariant(rng, synthesize_tune, compute_snr, scale, sample_rate):
    noisy = (synthesize_tune(1, SAMPLE_RATE) + rng.normal(0, 0.3, SAMPLE_RATE)).astype(np.float32)
    scaled = circlet.denoise(noisy * np.float32(scale), sample_rate=sample_rate)
    assert compute_snr(circlet.denoise(noisy, sample_rate=sample_rate), scaled / scale) > 60


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
def test_denoise_with_zero_sigma_returns_input(rng, sample_rate):
    noisy = rng.normal(size=(SAMPLE_RATE, 2)) + rng.normal(size=(SAMPLE_RATE, 1))
    np.testing.assert_array_equal(circlet.denoise(noisy, 0, channel_axis=-1, sample_rate=sample_rate), noisy)
    partial = circlet.denoise(noisy, [0, 1.4], channel_axis=-1, sample_rate=sample_rate)
    np.testing.assert_array_equal(partial[:, 0], noisy[:, 0])
    assert partial[:, 1].std() < 0.5


@pytest.mark.parametrize("options", [{"sample_rate": SAMPLE_RATE}, {"sample_rate": SAMPLE_RATE, "model": "self"}, {}])
@pytest.mark.parametrize("sigma", [None, 0.1])
def test_denoise_accepts_zero_and_short_inputs(rng, options, sigma):
    assert not circlet.denoise(np.zeros(SAMPLE_RATE), sigma, **options).any()
    for n in 1, 2, 9, 100, 1500:
        result = circlet.denoise(rng.normal(size=n), sigma, **options)
        assert result.shape == (n,)
        assert np.abs(result).max() < 6


def test_denoise_ignores_leading_silence(rng):
    noise = np.r_[np.zeros(SAMPLE_RATE), rng.normal(size=2 * SAMPLE_RATE)]
    assert circlet.denoise(noise, sample_rate=SAMPLE_RATE).std() < 0.2


def test_denoise_does_not_overflow_int16(compute_snr):
    tone = np.round(32767.5 * np.sin(np.arange(2 * SAMPLE_RATE) * 0.31) - 0.5).astype(np.int16)
    result = circlet.denoise(tone, sample_rate=SAMPLE_RATE)
    assert (tone.min(), result.dtype) == (-32768, np.float32)
    assert compute_snr(tone, result) > 30


def test_denoise_keeps_offset(rng, synthesize_tune):
    noisy = synthesize_tune(3, SAMPLE_RATE) + rng.normal(0, 0.3, 3 * SAMPLE_RATE)
    assert circlet.denoise(noisy + 128, sample_rate=SAMPLE_RATE).mean() == pytest.approx(128, abs=0.02)


def test_denoise_warns_of_clipping(synthesize_tune):
    with pytest.warns(UserWarning, match="declip it first"):
        circlet.denoise(synthesize_tune(1, SAMPLE_RATE).clip(-1, 1), sample_rate=SAMPLE_RATE)


@pytest.mark.parametrize("task", [circlet.denoise, circlet.declip, lambda x, **k: circlet.separate(x, [], **k)])
def test_audio_tasks_reject_stereo_without_channel_axis(task):
    with pytest.raises(ValueError, match="channel_axis"):
        task(np.broadcast_to(np.float32(0), (10**9, 2)), sample_rate=48000)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"noise": (2, 3)}, "range"), ({"noise": np.ones(5)}, "only 5"), ({"sigma": -1}, "negative")],
)
def test_denoise_names_invalid_option(rng, options, message):
    with pytest.raises(ValueError, match=message):
        circlet.denoise(rng.normal(size=SAMPLE_RATE), sample_rate=SAMPLE_RATE, **options)


def test_denoise_tiled_result_matches_untiled(rng, synthesize_tune, monkeypatch):
    noisy = synthesize_tune(24, SAMPLE_RATE) + rng.normal(size=24 * SAMPLE_RATE) * np.linspace(
        0.1, 0.6, 24 * SAMPLE_RATE
    )
    untiled = circlet.denoise(noisy, sample_rate=SAMPLE_RATE, n_jobs=1)
    monkeypatch.setattr(audio_denoise, "TILE_BASE_HOPS", 1500)
    monkeypatch.setattr(audio_denoise, "MIN_TILE_LENGTH", 1)
    np.testing.assert_allclose(circlet.denoise(noisy, sample_rate=SAMPLE_RATE, n_jobs=2), untiled, atol=1e-4)


def test_plan_audio_denoise_memory_is_independent_of_length():
    class NoiseSource:
        def __init__(self, seconds):
            self.shape = (seconds * 2000, 1)
            self.dtype = np.dtype("f")

        def __getitem__(self, index):
            index = index[0] if isinstance(index, tuple) else index
            return np.random.default_rng(index.start).standard_normal((index.stop - index.start, 1), "f")

    peaks = []
    for seconds in 1, 500, 1500:
        tracemalloc.start()
        plan = audio_denoise.plan_audio_denoise(NoiseSource(seconds), 2000, TaskOptions(n_jobs=1))
        assert sum(len(values) for _, values in iter_tiles(plan, NoiseSource(seconds))) == seconds * 2000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.parametrize("sample_rate", [SAMPLE_RATE, None])
def test_estimate_noise_measures_each_channel(rng, synthesize_tune, sample_rate):
    noisy = np.outer(synthesize_tune(2, SAMPLE_RATE), [1, 1]) + rng.normal(size=(2 * SAMPLE_RATE, 2)) * [0.2, 0.5]
    noise = circlet.estimate_noise(noisy, channel_axis=-1, sample_rate=sample_rate)
    np.testing.assert_allclose(noise.level, [0.2, 0.5], rtol=0.12)
    explicit = circlet.denoise(noisy, noise=noise, channel_axis=-1, sample_rate=sample_rate)
    blind = circlet.denoise(noisy, channel_axis=-1, sample_rate=sample_rate)
    assert np.std(explicit - blind) < 0.05


def test_denoise_adapts_mixture_to_scale_and_lower_rate(rng, synthesize_tune, compute_snr):
    model = circlet.CirculantMixture(24, (512,), max_iter=10, random_state=0)
    model.fit_signals(synthesize_tune(15, 2 * SAMPLE_RATE, seed=1) * 3000, sample_rate=2 * SAMPLE_RATE, n_patches=2000)
    clean = synthesize_tune(3, SAMPLE_RATE)
    noisy = clean + rng.normal(0, 0.7, len(clean))
    assert compute_snr(clean, circlet.denoise(noisy, model=model, sample_rate=SAMPLE_RATE)) > 8
    with pytest.raises(ValueError, match="upper band"):
        circlet.denoise(noisy, model=model, sample_rate=48000)


def test_denoise_audio_self_model_improves_snr(rng, synthesize_tune, compute_snr):
    clean = synthesize_tune(5, SAMPLE_RATE)
    assert (
        compute_snr(
            clean, circlet.denoise(clean + rng.normal(0, 0.7, len(clean)), model="self", sample_rate=SAMPLE_RATE)
        )
        > 12
    )


def test_denoise_time_series_keeps_baseline(rng, compute_snr):
    pulses = np.convolve(rng.random(8000) < 0.01, np.hanning(15), "same")
    clean = 1000 + np.linspace(0, 3, 8000) + pulses
    noisy = clean + rng.normal(0, 0.1, 8000)
    assert (
        compute_snr(pulses, pulses + circlet.denoise(noisy) - clean) > compute_snr(pulses, pulses + noisy - clean) + 6
    )


def test_denoise_treats_low_rate_as_time_series(rng):
    noisy = np.sin(np.arange(1000) / 9) + rng.normal(0, 0.1, 1000)
    np.testing.assert_array_equal(circlet.denoise(noisy, sample_rate=360), circlet.denoise(noisy))


def test_denoise_keeps_drone(rng, compute_snr):
    t = np.arange(8 * SAMPLE_RATE) / SAMPLE_RATE
    chord = sum(np.sin(2 * np.pi * k * pitch * t + k) / k for pitch in (55, 82.4, 138.6) for k in range(1, 12))
    assert compute_snr(chord, circlet.denoise(chord * (1 + 0.01 * np.sin(t)), sample_rate=SAMPLE_RATE)) > 30


def test_denoise_improves_noisy_speech_and_keeps_clean_recordings(rng, data_directory, compute_snr):
    speech, rate = soundfile.read(data_directory / "audio/speech/test/1553-140047-0000.flac")
    assert (
        compute_snr(speech, circlet.denoise(speech + rng.normal(0, speech.std(), len(speech)), sample_rate=rate)) > 9.5
    )
    assert compute_snr(speech, circlet.denoise(speech, sample_rate=rate)) > 30
    music, rate = soundfile.read(data_directory / "audio/music/macleod_vibe_ace_jazz.ogg", frames=400_000)
    assert compute_snr(music, circlet.denoise(music, channel_axis=-1, sample_rate=rate)) > 30


@pytest.mark.parametrize(("glide", "name"), [(0, "music"), (1, "sound")])
def test_denoise_selects_cascade_by_tonality(rng, glide, name):
    t = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    phases = [2 * np.pi * pitch * (t + glide * 0.2 * t**2) for pitch in rng.uniform(150, 300, 5)]
    notes = [np.sin(np.pi * t) * sum(np.sin(k * phase) / k**0.5 for k in range(1, 9)) for phase in phases]
    noisy = np.concatenate(notes) + rng.normal(0, 0.2, 5 * SAMPLE_RATE)
    automatic, explicit = (circlet.denoise(noisy, 0.2, sample_rate=SAMPLE_RATE, model=model) for model in (None, name))
    np.testing.assert_array_equal(automatic, explicit)
