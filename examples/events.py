"""Estimate a bearing's fault rate and detect an ECG's heartbeats from the events of a few learned generators.

Run ``python examples/events.py DATA [OUTPUT.png]``, where DATA is the directory that contains ``signals/``. Learning is
unsupervised: the dictionary finds the waveforms that recur, and `events` locates them.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import circlet

PATCH_LENGTH = 64
BEARING_SAMPLE_RATE = 48_828
ECG_SAMPLE_RATE = 360
NOMINAL_FAULT_RATES = {"outer": 81.125, "inner": 118.875}


def learn_events(signal):
    """Return a dictionary of three generators, each twice as long as a patch, and their events in `signal`."""
    dictionary = circlet.PhaseInvariantDictionary(3, PATCH_LENGTH, period=2 * PATCH_LENGTH, n_nonzero=3, random_state=0)
    dictionary.fit_signals(signal, n_patches=20_000)
    return dictionary, dictionary.events(signal)


def estimate_fault_rate(events, n_samples, sample_rate):
    """Return the frequency, between 50 and 150 Hz, of the peak in the spectrum of the event amplitudes."""
    impulses = np.bincount(events.position, np.abs(events.amplitude), n_samples)
    frequencies = np.fft.rfftfreq(16 * n_samples, 1 / sample_rate)
    spectrum = np.abs(np.fft.rfft(impulses - impulses.mean(), 16 * n_samples))
    return frequencies[np.argmax(spectrum * (frequencies > 50) * (frequencies < 150))]


def detect_heartbeats(events, sample_rate):
    """Return the positions of the large events; those within 0.2 s of each other are one beat."""
    magnitudes = np.abs(events.amplitude)
    positions = events.position[magnitudes > 0.5 * np.quantile(magnitudes, 0.995)]
    return positions[np.diff(positions, prepend=-sample_rate) > 0.2 * sample_rate]


def plot_events(axes, title, signal, sample_rate, seconds, dictionary, events):
    generator_axes, signal_axes = axes
    for index, generator in enumerate(dictionary.generators_):
        centered = np.roll(generator, len(generator) // 2 - np.abs(generator).argmax())
        milliseconds = 1000 * np.arange(len(centered)) / sample_rate
        generator_axes.plot(milliseconds, centered / np.abs(centered).max() - 2 * index, f"C{index}")
    generator_axes.set(xlabel="ms", yticks=[], title="generators")
    excerpt = signal[: int(seconds * sample_rate)]
    signal_axes.plot(np.arange(len(excerpt)) / sample_rate, excerpt, color="0.4", linewidth=0.6)
    positions, generators, amplitudes = (field[events.position < len(excerpt)] for field in events)
    heights = excerpt.min() - np.ptp(excerpt) * 0.12 * (1 + generators)
    marker_sizes = 80 * (amplitudes / np.abs(amplitudes).max()) ** 2
    signal_axes.scatter(positions / sample_rate, heights, marker_sizes, [f"C{index}" for index in generators])
    signal_axes.set(xlabel="s", title=title)


def main(data_directory, output_path="events.png"):
    figure = Figure((11, 8), layout="constrained")
    *bearing_axes, ecg_axes = figure.subplots(3, 2, width_ratios=(1, 3))
    signal_directory = Path(data_directory, "signals")
    for axes, (race, nominal_rate) in zip(bearing_axes, NOMINAL_FAULT_RATES.items(), strict=True):
        vibration = np.load(signal_directory / f"bearing_{race}_race_48828hz.npy")
        dictionary, events = learn_events(vibration)
        fault_rate = estimate_fault_rate(events, len(vibration), BEARING_SAMPLE_RATE)
        title = f"{race} race: impacts at {fault_rate:.1f} Hz (nominal {nominal_rate} Hz)"
        plot_events(axes, title, vibration, BEARING_SAMPLE_RATE, 0.1, dictionary, events)
        print(title)

    ecg = np.loadtxt(signal_directory / "ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, 0]
    ecg -= np.median(ecg)  # otherwise one generator would model the baseline
    dictionary, events = learn_events(ecg)
    beats = detect_heartbeats(events, ECG_SAMPLE_RATE)
    title = f"ECG: {len(beats)} beats, {60 * ECG_SAMPLE_RATE / np.diff(beats).mean():.1f} per minute"
    plot_events(ecg_axes, title, ecg, ECG_SAMPLE_RATE, 6, dictionary, events)
    print(title)
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
