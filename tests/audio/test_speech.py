"""The behavior of the speech model and of its selection, in files and in streams."""

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, resample_poly, sosfilt

import circlet
from circlet.cascade.speech_model import CLASS_COUNT, HAS_MUSIC, HAS_NOISE, HAS_SPEECH
from circlet.priors.speech_selection import FADE_FRAMES, HOLD_FRAMES, StreamSelector, compute_content_weights
from circlet.tasks.audio import denoise as audio_denoise

SAMPLE_RATE = 16_000


def denoise_file(signal, sample_rate=SAMPLE_RATE):
    return circlet.denoise(signal, sample_rate=sample_rate, channel_axis=-1 if signal.ndim > 1 else None)


def denoise_stream(signal, sample_rate=SAMPLE_RATE):
    stream = circlet.StreamDenoiser(sample_rate, signal[0].size)
    return np.concatenate([stream.process(signal), stream.flush()])[stream.delay :]


both_modes = pytest.mark.parametrize("denoise", [denoise_file, denoise_stream])


def read_audio(path, seconds):
    samples, rate = soundfile.read(path, frames=seconds * soundfile.info(path).samplerate, always_2d=True)
    samples = resample_poly(samples.mean(axis=1), SAMPLE_RATE, rate)
    return samples / samples.std()


@pytest.fixture
def speech(data_directory):
    return read_audio(data_directory / "audio/speech/test/1553-140047-0000.flac", 5)


@pytest.fixture
def keyboard(data_directory):
    """Return five seconds of typing, a class that the model was not trained on, at 5 dB below unit power."""
    return 0.56 * read_audio(min((data_directory / "audio/open_train/noise").glob("keyboard*")), 5)


@pytest.mark.parametrize(("denoise", "min_gain"), [(denoise_file, 4), (denoise_stream, 2)])
@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 96_000])
def test_denoise_removes_events_from_speech_at_any_rate(speech, keyboard, compute_snr, denoise, min_gain, rate):
    clean = resample_poly(speech, rate, SAMPLE_RATE)
    noisy = resample_poly(speech + keyboard, rate, SAMPLE_RATE)
    assert compute_snr(clean, denoise(noisy, rate)) > compute_snr(clean, noisy) + min_gain


@both_modes
def test_denoise_keeps_events_without_speech(keyboard, compute_snr, denoise):
    assert compute_snr(keyboard, denoise(keyboard)) > 15


@both_modes
def test_denoise_keeps_clean_speech(speech, compute_snr, denoise):
    assert compute_snr(speech, denoise(speech)) > 40


@both_modes
def test_denoise_switches_between_song_and_speech(data_directory, speech, keyboard, compute_snr, denoise):
    song = read_audio(data_directory / "audio/music/hobbs_lets_go_fishin_song.ogg", 16)[-6 * SAMPLE_RATE :]
    before, middle, after = np.split(denoise(np.r_[song, speech + keyboard, song]), [len(song), -len(song)])
    assert compute_snr(song[:-SAMPLE_RATE], before[:-SAMPLE_RATE]) > 35
    assert compute_snr(speech[SAMPLE_RATE:], middle[SAMPLE_RATE:]) > 8
    assert compute_snr(song[2 * SAMPLE_RATE :], after[2 * SAMPLE_RATE :]) > 35


@both_modes
def test_denoise_keeps_top_octave_of_speech(rng, speech, compute_snr, denoise):
    high_pass = butter(12, 11_000, "high", fs=48_000, output="sos")
    fricatives = sosfilt(butter(8, 4000, "high", fs=48_000, output="sos"), resample_poly(speech, 3, 1))
    top_octave = fricatives * np.cos(2 * np.pi * 21_000 / 48_000 * np.arange(len(fricatives)))
    clean = resample_poly(speech, 3, 1) + top_octave
    noisy = clean + rng.normal(0, 0.15, len(clean))
    expected = sosfilt(high_pass, clean)
    actual = sosfilt(high_pass, denoise(noisy, 48_000))
    assert actual @ expected / (expected @ expected) > 0.8
    assert compute_snr(expected, actual) > compute_snr(expected, sosfilt(high_pass, noisy)) + 3


def test_denoise_removes_events_from_every_component_of_stereo_speech(speech, keyboard, compute_snr):
    clean = np.outer(speech, [1, 1])
    noisy = clean + np.outer(keyboard, [1.3, -0.3])
    assert compute_snr(clean, denoise_file(noisy)) > compute_snr(clean, noisy) + 6


def test_denoise_tiled_speech_is_close_to_untiled(speech, keyboard, compute_snr, monkeypatch):
    noisy = np.tile(speech + keyboard, 5)
    untiled = denoise_file(noisy)
    monkeypatch.setattr(audio_denoise, "TILE_BASE_HOPS", 1)
    assert 35 < compute_snr(untiled, denoise_file(noisy)) < 300


def test_denoise_with_speech_model_removes_everything_else(rng):
    clicks = np.convolve(rng.random(2 * SAMPLE_RATE) < 3e-4, rng.normal(size=200) * np.hanning(200), "same")
    assert circlet.denoise(clicks, sample_rate=SAMPLE_RATE, model="speech").std() < 0.3 * clicks.std()


def test_denoise_with_speech_model_rejects_sigma(rng):
    with pytest.raises(ValueError, match="sigma"):
        circlet.denoise(rng.normal(size=1000), 1.0, sample_rate=SAMPLE_RATE, model="speech")


def make_logits():
    """Return noisy audio with speech in frames 500 to 700 and 1500 to 1700, and music from frame 1200."""
    logits = np.full((2000, CLASS_COUNT), -5.0, np.float32)
    logits[:, HAS_NOISE] = 5
    logits[500:700, HAS_SPEECH] = 5
    logits[1500:1700, HAS_SPEECH] = 5
    logits[1200:, HAS_MUSIC] = 5
    return logits


@pytest.mark.parametrize("is_causal", [False, True])
def test_speech_weight_covers_pauses_excludes_music_and_fades(rng, is_causal):
    if is_causal:
        selector = StreamSelector()
        weights = np.array([selector.update_weights(frame, [0, 1], 1, 5)[0] for frame in make_logits().tolist()])
    else:
        weights, *_ = compute_content_weights(
            [make_logits()], np.zeros((2000, 2)), rng.lognormal(size=2000), np.full(2000, 5.0)
        )
    np.testing.assert_allclose(weights[530 : 700 + HOLD_FRAMES // 2], 1)
    assert not weights[: 480 - HOLD_FRAMES].any()
    assert not weights[800 + HOLD_FRAMES :].any()
    assert np.abs(np.diff(weights)).max() <= 1.01 / FADE_FRAMES


def test_speech_weight_is_zero_for_steady_tones(rng):
    weights, *_ = compute_content_weights([make_logits()], np.ones((2000, 2)), rng.lognormal(size=2000), np.ones(2000))
    assert not weights.any()


def test_speech_weight_is_zero_if_little_is_removed(rng):
    weights, *_ = compute_content_weights(
        [make_logits()], np.zeros((2000, 2)), 1e-5 * rng.lognormal(size=2000), np.ones(2000)
    )
    assert not weights.any()
