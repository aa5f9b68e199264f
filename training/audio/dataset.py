"""Pairs of clean audio and noise for the cascades.

Speech comes from the training files of ``audio/speech``, and recorded noise from the start of each file in
``audio/noise``. All music is synthetic.
"""

from pathlib import Path

import numpy as np
from scipy.signal import resample_poly

from circlet.utils.types import FloatArray
from training.audio.synthesis import (
    PIECE_LENGTH,
    add_reverberation,
    draw_envelope,
    draw_log_uniform,
    draw_polyline,
    draw_white_noise,
    equalize_randomly,
    normalize_rms,
    read_mono,
    synthesize_engine,
    synthesize_music,
    synthesize_tones,
)

NOISE_FRACTION = 0.4  # of each recorded noise; the benchmark uses the rest
VALIDATION_READERS = slice(0, None, 16)
NOISE_SPEEDS = (10, 16, 18, 19, 20, 20, 21, 22, 24)  # in twentieths
PIECE_COUNT = 600  # for a model of music alone
OVERSAMPLING = 8  # of the stored speech, so that linear interpolation is accurate
NOISE_KINDS = ("white", "colored", "fluctuating", "babble", "recorded", "traffic")
SPEECH_NOISE_PROBABILITIES = (0.46, 0.08, 0.06, 0.03, 0.15, 0.22)
MUSIC_NOISE_PROBABILITIES = (0.6, 0.26, 0.05, 0, 0.09, 0)


class PairSampler:
    """Draw clean signals and noises of up to `PIECE_LENGTH` samples, of which `speech_fraction` are speech."""

    def __init__(self, data_directory: Path, rng: np.random.Generator, speech_fraction: float) -> None:
        self.rng = rng
        self.speech_fraction = speech_fraction
        paths = sorted((data_directory / "audio/speech/train").glob("*.flac"))
        self.validation_signals = [read_mono(path) for path in paths[VALIDATION_READERS]]
        readers = [read_mono(path) for path in paths if path not in paths[VALIDATION_READERS]]
        for path in sorted((data_directory / "audio/speech/separation").glob("*_train.flac")):
            readers += np.array_split(read_mono(path), 2)
        self.readers = [normalize_rms(resample_poly(reader, OVERSAMPLING, 1)) for reader in readers]
        noises = [read_mono(path) for path in sorted((data_directory / "audio/noise").glob("*.ogg"))]
        noises = [noise[: int(NOISE_FRACTION * len(noise))] for noise in noises]
        self.noises = [normalize_rms(resample_poly(noise, 20, speed)) for noise in noises for speed in NOISE_SPEEDS]
        self.pieces = [synthesize_music(rng) for _ in range(round(PIECE_COUNT * (1 - speech_fraction)))]
        if speech_fraction < 0.5:
            self.validation_signals = [synthesize_music(rng) for _ in range(6)]

    def draw_pair(self) -> tuple[FloatArray, FloatArray]:
        """Return a clean signal of unit power, and its noise, which may be zero."""
        rng = self.rng
        length = int(PIECE_LENGTH * (rng.uniform(0.55, 1) if rng.random() < 0.85 else rng.uniform(0.12, 0.55)))
        is_speech = rng.random() < self.speech_fraction
        clean = self._draw_clean(length, is_speech)
        if rng.random() < (0.35 if is_speech else 0.5):  # a room's rumble is part of the recording
            rumble = equalize_randomly(rng, draw_white_noise(rng, length), -2.5, 0.3)
            clean = clean + rumble * np.float32(draw_log_uniform(rng, 0.02, 0.2))
        if rng.random() > (0.06 if is_speech else 0.25):
            snr_db = rng.uniform(-4, 15) if rng.random() < 0.85 else rng.uniform(15, 30)
            snr_db += 0 if is_speech else 4  # music has higher sample rates, at which most white noise is above 8 kHz
        else:  # the faint hiss of a clean recording must not make its reverberation look like noise
            snr_db = rng.uniform(30, 60) if rng.random() < 0.7 else np.inf
        return clean, self._draw_noise(length, is_speech) * np.float32(10 ** (-snr_db / 20))

    def _draw_excerpt(self, recordings: list[FloatArray], length: int) -> FloatArray:
        recording = recordings[self.rng.integers(len(recordings))]
        return np.resize(np.roll(recording, self.rng.integers(len(recording))), length)

    def _draw_voice(self, length: int) -> FloatArray:
        """Return a looped reader at a varying speed, which gives each draw new pitch contours."""
        rng = self.rng
        reader = self.readers[rng.integers(len(self.readers))]
        speed = np.exp(rng.triangular(-0.3, 0, 0.3)) * draw_envelope(rng, length, rng.uniform(0, 0.06), 0.3)
        positions = rng.integers(len(reader)) + OVERSAMPLING * np.cumsum(speed, dtype=float)
        indices = positions.astype(int)
        left = reader.take(indices % len(reader))
        right = reader.take((indices + 1) % len(reader))
        return left + (right - left) * (positions - indices).astype(np.float32)

    def _draw_speech(self, length: int) -> FloatArray:
        rng = self.rng
        speech = self._draw_voice(length)
        if rng.random() < 0.5:  # timbre and level change from syllable to syllable
            equalized = equalize_randomly(rng, speech, rng.uniform(-0.3, 0.5), rng.uniform(0.3, 0.9))
            speech = speech * draw_envelope(rng, length, 0.25, 0.25)
            speech += 0.5 * equalized * draw_envelope(rng, length, 0.6, 0.25)
        if rng.random() < 0.25:
            speech[: rng.integers(length // 3)] = 0
            speech = np.roll(speech, rng.integers(length) * rng.integers(2))
        if rng.random() < 0.25:
            speech = add_reverberation(rng, speech, draw_log_uniform(rng, 0.02, 0.8), rng.uniform(0.1, 0.6))
        return speech

    def _draw_music(self, length: int) -> FloatArray:
        rng = self.rng
        music = self._draw_excerpt(self.pieces, length)
        if rng.random() < 0.4:
            music = music + self._draw_excerpt(self.pieces, length) * rng.uniform(0.3, 1)
        if rng.random() < 0.25:
            music = music + add_reverberation(rng, self._draw_speech(length), 1.0, 0.3) * rng.uniform(0.3, 1.2)
        if rng.random() < 0.2:  # without road noise, an engine may be the subject of the recording
            music = music + synthesize_engine(rng, length) * draw_log_uniform(rng, 0.3, 3)
        if rng.random() < 0.06:
            music = music * draw_log_uniform(rng, 0.01, 1) + synthesize_tones(rng, length)
        return music * np.exp(rng.uniform(0, 0.6) * draw_polyline(rng, length, int(rng.integers(2, 10))))

    def _draw_clean(self, length: int, is_speech: bool) -> FloatArray:
        rng = self.rng
        clean = self._draw_speech(length) if is_speech else self._draw_music(length)
        if is_speech and rng.random() < 0.2:  # steady tones are kept, even in the frequency range of an engine
            tones = synthesize_tones(rng, length, rng.choice([65, 65, 1200]))
            clean = normalize_rms(clean) + tones * draw_log_uniform(rng, 0.03, 0.6)
        if rng.random() < 0.6:
            return equalize_randomly(rng, clean, rng.uniform(-0.3, 0.3), rng.uniform(0, 0.4))
        return normalize_rms(clean)

    def _draw_noise(self, length: int, is_speech: bool) -> FloatArray:
        rng = self.rng
        kind = rng.choice(NOISE_KINDS, p=SPEECH_NOISE_PROBABILITIES if is_speech else MUSIC_NOISE_PROBABILITIES)
        if kind == "white":
            noise = draw_white_noise(rng, length)
        elif kind == "colored":
            noise = equalize_randomly(rng, draw_white_noise(rng, length), rng.uniform(-1.1, 0.3), rng.uniform(0, 0.7))
        elif kind == "fluctuating":
            layers = [equalize_randomly(rng, draw_white_noise(rng, length), rng.uniform(-1, 0), 0.7) for _ in range(2)]
            log_gain = rng.uniform(0.3, 1) * draw_polyline(rng, length, int(rng.integers(5, 150))) - 0.7
            noise = layers[0] + layers[1] * np.exp(log_gain)
        elif kind == "babble":
            voices = [self._draw_voice(length) for _ in range(rng.integers(6, 20))]
            noise = add_reverberation(rng, np.sum(voices, axis=0), 0.7, 2)
        elif kind == "traffic":
            noise = self._draw_traffic(length)
        else:
            excerpt = self._draw_excerpt(self.noises, length)
            noise = equalize_randomly(rng, excerpt, rng.uniform(-0.3, 0.3), rng.uniform(0, 0.6))
        if rng.random() < 0.2:
            noise = noise * np.exp(rng.uniform(0, 0.6) * draw_polyline(rng, length, int(rng.integers(2, 4))))
        return normalize_rms(noise)

    def _draw_traffic(self, length: int) -> FloatArray:
        rng = self.rng
        if rng.random() < 0.4:
            road = self._draw_excerpt(self.noises, length)
        else:
            road = equalize_randomly(rng, draw_white_noise(rng, length), -0.7, 0.4)
        road = road * draw_envelope(rng, length, rng.uniform(0, 0.3), 2)
        engines = [synthesize_engine(rng, length) * draw_log_uniform(rng, 0.3, 2) for _ in range(rng.integers(1, 3))]
        return road + np.sum(engines, axis=0)
