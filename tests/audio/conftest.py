import numpy as np
import pytest


@pytest.fixture(scope="session")
def compute_snr():
    def compute(clean, estimate):
        clean = np.asarray(clean, float)
        return 10 * np.log10(np.sum(clean**2) / (np.sum((clean - estimate) ** 2) + 1e-200))

    return compute


@pytest.fixture(scope="session")
def synthesize_tune():
    """Return a function that synthesizes plucked notes with pauses between them, at unit power."""

    def synthesize(seconds, sample_rate, seed=0, pitches=(150, 500)):
        rng = np.random.default_rng(seed)
        time = np.arange(sample_rate // 2) / sample_rate
        envelope = (1 - np.exp(-200 * time)) * np.exp(-12 * time) * (0.5 - time)
        notes = [
            envelope * sum(np.sin(2 * np.pi * order * pitch * time + order) / order for order in range(1, 7))
            for pitch in rng.uniform(*pitches, int(2 * seconds))
        ]
        return np.concatenate(notes) / np.std(notes)

    return synthesize
