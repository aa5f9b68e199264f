"""Synthetic music and noise at 16 kHz."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.random import Generator
from scipy import fft
from scipy.interpolate import make_interp_spline
from scipy.signal import butter, fftconvolve, lfilter, resample_poly

from circlet.utils.types import FloatArray

SAMPLE_RATE = 16_000
PIECE_LENGTH = 12 * SAMPLE_RATE


def read_mono(path: Path) -> FloatArray:
    """Return a file as mono float32 at `SAMPLE_RATE`."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(axis=1), SAMPLE_RATE, rate)


def normalize_rms(samples: FloatArray) -> FloatArray:
    """Return float32 samples of unit standard deviation."""
    return (samples / (samples.std() + 1e-12)).astype(np.float32)


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a variate whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_polyline(rng: Generator, length: int, n_knots: int) -> FloatArray:
    """Return `length` samples of a polyline through standard normal knots."""
    positions = np.linspace(0, n_knots - 1, length)
    return np.interp(positions, np.arange(n_knots), rng.normal(size=n_knots)).astype(np.float32)


def draw_envelope(rng: Generator, length: int, depth: float, knot_seconds: float) -> FloatArray:
    """Return a positive factor whose logarithm is a polyline with a deviation of `depth`."""
    return np.exp(depth * draw_polyline(rng, length, 2 + int(length / SAMPLE_RATE / knot_seconds)))


def draw_white_noise(rng: Generator, length: int) -> FloatArray:
    """Return standard normal float32 samples."""
    return rng.standard_normal(length, np.float32)


def equalize_randomly(rng: Generator, samples: FloatArray, slope: float, ripple: float) -> FloatArray:
    """Multiply the amplitude spectrum by ``frequency ** slope`` and by a smooth ripple, in nepers. Normalize."""
    length = fft.next_fast_len(len(samples), real=True)
    octaves = np.log2(np.fft.rfftfreq(length, 1 / SAMPLE_RATE) + draw_log_uniform(rng, 5, 300))
    n_knots = rng.integers(4, 16)
    deviations = np.interp(octaves, np.linspace(4, 13, n_knots), rng.normal(size=n_knots))
    response = np.exp(slope * np.log(2) * octaves + ripple * deviations).astype(np.float32)
    return normalize_rms(fft.irfft(fft.rfft(samples, length) * response, length)[: len(samples)])


def add_reverberation(rng: Generator, samples: FloatArray, decay_seconds: float, wet_gain: float) -> FloatArray:
    """Add reverberation that decays by 60 dB in `decay_seconds`, at `wet_gain` times the RMS. Normalize."""
    length = int(decay_seconds * SAMPLE_RATE)
    response = equalize_randomly(rng, draw_white_noise(rng, length), rng.uniform(-0.4, 0), 0.1)
    response *= np.exp(-6.9 * np.arange(length, dtype=np.float32) / length)
    wet = fftconvolve(samples, response)[: len(samples)]
    return normalize_rms(normalize_rms(samples) + wet_gain * normalize_rms(wet))


def add_at_offset(out: FloatArray, samples: FloatArray, offset: int) -> None:
    """Add as many `samples` as fit to `out`, from `offset` on."""
    out[offset : offset + len(samples)] += samples[: max(0, len(out) - offset)]


def draw_instrument(rng: Generator) -> Callable[[float, float], FloatArray]:
    """Return a function that synthesizes one note of a random instrument, given its frequency and duration."""
    is_struck = rng.random() < 0.45
    is_inharmonic = rng.random() < 0.15
    n_players = 1 if is_struck else rng.choice([1, 1, 3, 5])
    orders = np.arange(1, 41)
    timbre = orders ** -rng.uniform(0.5, 2.2) * np.exp(rng.normal(0, rng.uniform(0.2, 1), len(orders)))
    ratios = orders ** (rng.uniform(1.2, 1.8) if is_inharmonic else 1 + is_struck * rng.uniform(0, 0.004))
    attack = draw_log_uniform(rng, 0.001, 0.01) if is_struck else draw_log_uniform(rng, 0.01, 0.15)
    decay = draw_log_uniform(rng, 0.8, 10) * is_struck
    release = draw_log_uniform(rng, 0.02, 0.2)
    vibrato = (not is_struck) * draw_log_uniform(rng, 0.0003, 0.012)
    noise_gain = draw_log_uniform(rng, 0.002, 0.12)
    modulation_depth = draw_log_uniform(rng, 0.03, 0.7)  # of each partial's amplitude
    modulation_rate = draw_log_uniform(rng, 2, 25)

    def synthesize_note(frequency: float, seconds: float) -> FloatArray:
        time = np.arange(int((seconds + 4 * release) * SAMPLE_RATE), dtype=np.float32) / SAMPLE_RATE
        partials = ratios[ratios * frequency < 0.49 * SAMPLE_RATE].astype(np.float32)[:, None]
        amplitudes = timbre[: len(partials), None].astype(np.float32)
        amplitudes = amplitudes * np.exp(-decay * partials**0.6 * time if is_struck else 0)
        knots = rng.standard_normal((len(partials), 2 + int(time[-1] * modulation_rate)), np.float32)
        modulation = make_interp_spline(range(knots.shape[1]), knots, 1, axis=1)(time * modulation_rate)
        amplitudes = (amplitudes * np.exp(modulation_depth * modulation)).astype(np.float32)
        tone = np.zeros_like(time)
        for _ in range(n_players):
            deviation = np.sin(rng.uniform(28, 42) * time + rng.uniform(0, 7)) + 0.6 * draw_polyline(rng, len(time), 5)
            cycles = np.cumsum(frequency / SAMPLE_RATE * (1 + vibrato * deviation), dtype=float).astype(np.float32)
            phases = np.float32(2 * np.pi) * (partials * cycles + rng.random(partials.shape, np.float32))
            tone += (amplitudes * np.sin(phases)).sum(axis=0)
        noise = noise_gain * draw_white_noise(rng, len(time)) * (6 * np.exp(-60 * time) if is_struck else 1)
        envelope = (1 - np.exp(-time / attack)) * np.exp(-np.maximum(time - seconds, 0) / release)
        return (normalize_rms(tone) + noise) * envelope

    return synthesize_note


def synthesize_melody(rng: Generator, beat_seconds: float, scale: FloatArray, center: float) -> FloatArray:
    """Return notes of `scale` around `center`, both in semitones above 440 Hz."""
    out = np.zeros(PIECE_LENGTH, np.float32)
    synthesize_note = draw_instrument(rng)
    n_voices = rng.choice([1, 1, 2, 3])
    legato = rng.uniform(0.4, 1.1)
    rest_probability = rng.uniform(0, 0.4)
    note_beats = rng.choice([0.25, 0.5, 0.5, 1, 2, 4])
    time = 0.0
    while time * SAMPLE_RATE < PIECE_LENGTH:
        seconds = beat_seconds * note_beats * rng.choice([1, 1, 1, 2, 3])
        for _ in range(n_voices * (rng.random() > rest_probability)):
            semitones = scale[np.abs(scale - rng.normal(center, 5)).argmin()]
            note = synthesize_note(440 * 2 ** (semitones / 12), seconds * legato)
            add_at_offset(out, note * rng.lognormal(0, 0.3), int(time * SAMPLE_RATE))
        time += seconds
    return normalize_rms(out)


def synthesize_drums(rng: Generator, beat_seconds: float) -> FloatArray:
    """Return a few drums, each with its own pattern of eight steps."""
    out = np.zeros(PIECE_LENGTH, np.float32)
    time = np.arange(SAMPLE_RATE, dtype=np.float32) / SAMPLE_RATE
    for _ in range(rng.integers(2, 5)):
        tone = np.sin(2 * np.pi * draw_log_uniform(rng, 45, 250) * (time - 0.02 * np.exp(-40 * time)))
        tone *= rng.random() < 0.5
        noise = equalize_randomly(rng, draw_white_noise(rng, 2 * SAMPLE_RATE), rng.uniform(-0.8, 1), 0.5)
        noise *= draw_log_uniform(rng, 0.03, 1)
        envelope = np.exp(-draw_log_uniform(rng, 5, 60) * time)
        pattern = rng.random(8) < rng.uniform(0.2, 0.9)
        for step, start in enumerate(np.arange(0, PIECE_LENGTH, beat_seconds * SAMPLE_RATE / 2).astype(int)):
            if pattern[step % 8]:
                hit = (tone + noise[rng.integers(SAMPLE_RATE) :][:SAMPLE_RATE]) * envelope
                add_at_offset(out, hit * rng.lognormal(0, 0.3), start)
    return normalize_rms(out)


def synthesize_music(rng: Generator) -> FloatArray:
    """Return `PIECE_LENGTH` samples of a few random parts in one key, with reverberation."""
    beat_seconds = rng.uniform(0.3, 0.8)
    scale = (np.arange(-48, 48, 12)[:, None] + [0, 2, 4, 5, 7, 9, 11]).ravel() + rng.uniform(0, 12)
    parts = [
        synthesize_melody(rng, beat_seconds, scale, rng.uniform(-30, 20)) * rng.lognormal(0, 0.6)
        for _ in range(rng.integers(1, 6))
    ]
    if rng.random() < 0.5:  # a bass line, which must not be classified as an engine
        bass = synthesize_melody(rng, beat_seconds * rng.uniform(0.3, 1), scale, rng.uniform(-40, -26))
        parts.append(equalize_randomly(rng, bass, rng.uniform(-1.5, 0), 0.3) * draw_log_uniform(rng, 1, 10))
    if rng.random() < 0.45:
        parts.append(synthesize_drums(rng, beat_seconds) * draw_log_uniform(rng, 0.2, 1.5))
    return add_reverberation(rng, np.sum(parts, axis=0), rng.uniform(0.4, 2.5), draw_log_uniform(rng, 0.1, 2))


def synthesize_engine(rng: Generator, length: int) -> FloatArray:
    """Return the low harmonics of a varying firing rate, and their broadband noise, at a varying level."""
    speed = draw_envelope(rng, length, draw_log_uniform(rng, 0.03, 0.35), draw_log_uniform(rng, 0.6, 5))
    frequency = draw_log_uniform(rng, 18, 110) * speed
    frequency *= draw_envelope(rng, length, draw_log_uniform(rng, 0.005, 0.05), 0.04)
    harmonics = np.r_[0, rng.lognormal(0, 0.9, 24) * np.exp(2j * np.pi * rng.random(24))]
    cycle = normalize_rms(fft.irfft(harmonics, 4096))
    samples = cycle[(np.cumsum(frequency, dtype=float) * (len(cycle) / SAMPLE_RATE)).astype(int) % len(cycle)]
    samples *= draw_envelope(rng, length, rng.uniform(0.05, 0.4), 0.06)
    samples += draw_white_noise(rng, length) * draw_log_uniform(rng, 0.3, 6)
    order = rng.integers(1, 3)
    exhaust = butter(order, [rng.uniform(25, 60), draw_log_uniform(rng, 80, 350)], "band", fs=SAMPLE_RATE)
    envelope = draw_envelope(rng, length, rng.uniform(0.3, 1.2), draw_log_uniform(rng, 0.7, 4))
    return normalize_rms(lfilter(*exhaust, samples) * envelope)


def synthesize_tones(rng: Generator, length: int, max_frequency: float = 1200) -> FloatArray:
    """Return one steady tone, or a few harmonics."""
    cycles = np.arange(length) * draw_log_uniform(rng, 45, max_frequency) / SAMPLE_RATE % 1
    harmonics = [
        rng.lognormal() * np.sin(2 * np.pi * (order * cycles + rng.random()), dtype=np.float32)
        for order in range(1, rng.choice([2, 4, 7]))
    ]
    return normalize_rms(np.sum(harmonics, axis=0))
