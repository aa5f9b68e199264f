"""Synthetic singing and sound events at 16 kHz, for what the recordings lack."""

import numpy as np
from scipy import fft, signal

from circlet.utils.types import FloatArray
from training.audio.synthesis import (
    PIECE_LENGTH,
    SAMPLE_RATE,
    add_at_offset,
    add_reverberation,
    draw_envelope,
    draw_log_uniform,
    draw_polyline,
    draw_white_noise,
    equalize_randomly,
    normalize_rms,
    synthesize_engine,
)

EVENT_LENGTH = 6 * SAMPLE_RATE


def synthesize_singing(rng: np.random.Generator, speech: FloatArray) -> FloatArray:
    """Return a vocoder's rendering of `speech`: its spectral envelope, slowed down, on a melody with vibrato."""
    length = PIECE_LENGTH
    durations = rng.choice([1, 1, 2, 2, 3, 6], 120) * draw_log_uniform(rng, 0.13, 0.4) * SAMPLE_RATE
    notes = np.clip(np.cumsum(rng.integers(-3, 4, len(durations))), -8, 8)
    semitones = np.repeat(notes, durations.astype(int))[:length].astype(float)
    glide = np.exp(-1 / (SAMPLE_RATE * draw_log_uniform(rng, 0.01, 0.07)))
    semitones = signal.lfilter([1 - glide], [1, -glide], semitones)
    vibrato = np.sin(2 * np.pi * rng.uniform(4.5, 7) / SAMPLE_RATE * np.arange(length)) * draw_envelope(
        rng, length, 0.6, 0.7
    )
    semitones += draw_log_uniform(rng, 0.05, 0.7) * vibrato + rng.uniform(0.03, 0.25) * draw_polyline(rng, length, 120)
    pitch = draw_log_uniform(rng, 130, 520) * 2 ** (semitones / 12)
    phase = (2 * np.pi * (np.cumsum(pitch / SAMPLE_RATE) % 1)).astype(np.float32)
    source = sum(np.cos(order * phase) * (order * pitch < SAMPLE_RATE / 2) for order in range(1, 50))
    source = normalize_rms(np.asarray(source)) + draw_white_noise(rng, length) * draw_log_uniform(rng, 0.02, 0.3)

    excerpt = speech.take(rng.integers(len(speech)) + np.arange(length), mode="wrap")
    cepstra = fft.irfft(np.log(np.abs(signal.stft(excerpt, nperseg=512)[2]) + 1e-5), axis=0)
    cepstra[28:-27] = 0
    envelopes = np.exp(fft.rfft(cepstra, axis=0).real)
    loudness = np.linalg.norm(envelopes, axis=0)
    dwell = np.cumsum(1 + rng.uniform(1, 6) * (loudness > np.median(loudness)))  # vowels are prolonged
    envelopes = (envelopes / loudness ** rng.uniform(0, 0.5))[:, np.searchsorted(dwell, np.arange(len(dwell)))]
    voice = signal.istft(signal.stft(source, nperseg=512)[2] * envelopes, nperseg=512)[1][:length]
    return add_reverberation(rng, voice, rng.uniform(0.3, 2), draw_log_uniform(rng, 0.03, 0.6))


def synthesize_impacts(rng: np.random.Generator) -> FloatArray:
    """Return a sequence of strikes on one object: damped modes and a noise burst."""
    time = np.arange(SAMPLE_RATE // 2, dtype=np.float32) / SAMPLE_RATE
    frequencies = draw_log_uniform(rng, 60, 2500) * np.exp(rng.uniform(0, 2.2, (rng.integers(2, 14), 1)))
    decay_rates = draw_log_uniform(rng, 12, 300) * rng.lognormal(0, 0.5, frequencies.shape)
    modes = np.sin(2 * np.pi * frequencies * time) * np.exp(-decay_rates * time) * (frequencies < SAMPLE_RATE / 2)
    burst = equalize_randomly(rng, draw_white_noise(rng, 2 * SAMPLE_RATE), rng.uniform(-1.2, 0.6), 0.9)
    burst_envelope = np.exp(-draw_log_uniform(rng, 20, 500) * time) * draw_log_uniform(rng, 0.2, 6)
    interval = draw_log_uniform(rng, 0.06, 0.9)
    output = np.zeros(EVENT_LENGTH, np.float32)
    for start in np.cumsum(interval * SAMPLE_RATE * rng.lognormal(0, rng.uniform(0.05, 0.9), 120)).astype(int):
        if start < EVENT_LENGTH:
            strike = rng.lognormal(0, 0.6, len(modes)) @ modes / len(modes) ** 0.5
            strike += burst[rng.integers(SAMPLE_RATE) :][: len(time)] * burst_envelope
            add_at_offset(output, strike * rng.lognormal(0, 0.5), start)
    return add_reverberation(rng, output, draw_log_uniform(rng, 0.05, 0.8), draw_log_uniform(rng, 0.05, 1))


def synthesize_calls(rng: np.random.Generator) -> FloatArray:
    """Return animal-like calls: short, rough harmonic glides under one fixed resonance."""
    pitch = draw_log_uniform(rng, 220, 1100) if rng.random() < 0.75 else draw_log_uniform(rng, 1100, 5000)
    duration = draw_log_uniform(rng, 0.08, 0.45)
    roughness = draw_log_uniform(rng, 0.005, 0.15)
    breathiness = draw_log_uniform(rng, 0.03, 1.5)
    arch, slope = rng.normal([0.35, -0.1], 0.25)
    output = np.zeros(EVENT_LENGTH, np.float32)
    start = 0
    while start < EVENT_LENGTH:
        length = int(duration * rng.lognormal(0, 0.2) * SAMPLE_RATE)
        progress = np.linspace(0, 1, length)
        contour = arch * (np.sin(np.pi * progress) - 1) + slope * progress + rng.normal(0, 0.06)
        frequency = pitch * np.exp(contour + roughness * draw_polyline(rng, length, length // 50))
        orders = np.arange(1, 14)[:, None]
        harmonics = np.sin(2 * np.pi * orders * np.cumsum(frequency / SAMPLE_RATE)) * (
            orders * frequency < SAMPLE_RATE / 2
        )
        call = (harmonics / orders**0.5).sum(0) + breathiness * draw_white_noise(rng, length)
        add_at_offset(output, call * np.sin(np.pi * progress**0.6).clip(0) ** 1.5 * rng.lognormal(0, 0.3), start)
        start += length + int(draw_log_uniform(rng, 0.04, 1.2) * SAMPLE_RATE)
    center = min(max(pitch, draw_log_uniform(rng, 450, 1800)), 5000)
    output = signal.lfilter(
        *signal.butter(rng.integers(1, 3), [center / 1.5, center * 1.5], "band", fs=SAMPLE_RATE), output
    )
    output = equalize_randomly(rng, output, 0, 0.7)
    return add_reverberation(rng, output, draw_log_uniform(rng, 0.1, 1.2), draw_log_uniform(rng, 0.05, 1))


def synthesize_turbulence(rng: np.random.Generator) -> FloatArray:
    """Return layers of colored noise with independent, fluctuating levels."""
    layers = [
        equalize_randomly(rng, draw_white_noise(rng, EVENT_LENGTH), rng.uniform(-2, 0.2), 0.9)
        * draw_envelope(rng, EVENT_LENGTH, rng.uniform(0.2, 1.1), draw_log_uniform(rng, 0.05, 2))
        for _ in range(rng.integers(1, 4))
    ]
    return normalize_rms(np.sum(layers, axis=0))


def synthesize_machine(rng: np.random.Generator) -> FloatArray:
    """Return an engine, or the steady harmonics of a motor."""
    if rng.random() < 0.65:
        return synthesize_engine(rng, EVENT_LENGTH)
    phase = 2 * np.pi * draw_log_uniform(rng, 45, 400) / SAMPLE_RATE * np.arange(EVENT_LENGTH)
    orders = range(1, rng.integers(2, 19))
    harmonics = [rng.lognormal() / order * np.sin(order * phase + rng.uniform(0, 7)) for order in orders]
    return normalize_rms(np.sum(harmonics, axis=0))


def synthesize_event(rng: np.random.Generator) -> FloatArray:
    """Return a random kind of event."""
    kinds = [synthesize_impacts, synthesize_calls, synthesize_turbulence, synthesize_machine]
    return kinds[rng.choice(len(kinds), p=[0.38, 0.25, 0.2, 0.17])](rng)
