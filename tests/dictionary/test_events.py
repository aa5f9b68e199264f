import numpy as np
import pytest
from scipy.signal import find_peaks

from circlet import PhaseInvariantDictionary
from circlet.dictionary import events as events_module


def build_pulses(length):
    """Return two dissimilar pulses of unit norm that peak at sample 10."""
    t = np.arange(length) - 10
    shapes = np.array([np.exp(-(t**2) / 4), np.exp(-(t**2) / 16) * np.cos(2.2 * t)])
    return shapes / np.linalg.norm(shapes, axis=1, keepdims=True)


@pytest.mark.parametrize("patch", [32, 24])
def test_events_finds_each_planted_event_once(rng, monkeypatch, patch):
    monkeypatch.setattr(events_module, "TILE_VALUES", 1)  # many tiles
    positions = np.arange(40, 3000, 50) + rng.integers(-10, 10, 60)
    generator_indices = rng.integers(2, size=60)
    amplitudes = rng.choice([-1, 1], 60) * rng.uniform(1, 3, 60)
    signal = np.full(3050, 5.0)
    for position, generator_index, amplitude in zip(positions, generator_indices, amplitudes, strict=True):
        signal[position - 10 : position + 22] += amplitude * build_pulses(32)[generator_index]
    events = PhaseInvariantDictionary.from_generators(build_pulses(32), patch, n_nonzero=3).events(
        signal, threshold=0.2
    )
    np.testing.assert_array_equal(events.position, positions)
    np.testing.assert_array_equal(events.generator, generator_indices)
    np.testing.assert_allclose(events.amplitude, amplitudes, rtol=0.1)


def test_events_returns_two_coordinates_for_image():
    spot = np.outer(*[np.exp(-((np.arange(8) - 3) ** 2))] * 2)
    image = np.zeros((40, 50))
    image[7:15, 27:35] = 2 * spot
    image[22:30, 2:10] = -spot
    events = PhaseInvariantDictionary.from_generators([spot - spot.mean()], n_nonzero=1).events(image, threshold=0.1)
    assert events.position.tolist() == [[10, 30], [25, 5]]
    assert events.amplitude[0] == pytest.approx(-2 * events.amplitude[1], rel=1e-3)


def test_events_accepts_zeros_and_rejects_mismatched_signal():
    dictionary = PhaseInvariantDictionary.from_generators(build_pulses(32))
    assert len(dictionary.events(np.zeros(5)).position) == 0
    with pytest.raises(ValueError, match="signal axes"):
        dictionary.events(np.zeros((50, 50)))
    with pytest.raises(ValueError, match="one at a time"):
        dictionary.events(np.zeros((50, 2)), channel_axis=-1)


def test_events_finds_ecg_beats(data_directory):
    series = np.loadtxt(data_directory / "signals" / "ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, 1]
    events = PhaseInvariantDictionary(2, 128, 3, random_state=0).fit_signals(series).events(series)
    beats = events.position[np.abs(events.amplitude) > np.abs(events.amplitude).max() * 0.45]
    np.testing.assert_allclose(beats, find_peaks(series, prominence=0.4, distance=150)[0], atol=4)


@pytest.mark.parametrize(("race", "fault_rate"), [("outer", 81.125), ("inner", 118.875)])
def test_events_repeat_at_bearing_fault_rate(data_directory, race, fault_rate):
    series = np.load(data_directory / "signals" / f"bearing_{race}_race_48828hz.npy")
    events = PhaseInvariantDictionary(2, 128, 3, random_state=0).fit_signals(series).events(series)
    rates = np.arange(60, 150, 0.25)
    strength = np.abs(np.exp(2j * np.pi * np.outer(rates, events.position / 48828)) @ np.abs(events.amplitude))
    assert rates[strength.argmax()] == pytest.approx(fault_rate, rel=0.015)
