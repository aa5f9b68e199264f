"""Learn two waveforms from a noisy recording with gaps, and locate their occurrences, which may overlap.

Run ``python examples/convolutional.py``; it writes convolutional.png to the current directory.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.signal import convolve

import circlet


def main() -> None:
    rng = np.random.default_rng(0)
    time = np.arange(-15, 17)
    waveforms = [np.exp(-(time**2) / 6) - 0.5 * np.exp(-((time - 6) ** 2) / 20), np.exp(-(time**2) / 40) * np.cos(time)]
    spikes = (rng.random((2, 20_000)) < 0.008) * rng.uniform(1, 2, (2, 20_000))
    signal = sum(convolve(train, waveform, "same") for train, waveform in zip(spikes, waveforms, strict=True))
    signal += 0.1 * rng.normal(size=signal.shape)
    signal[rng.random(signal.shape) < 0.1] = np.nan

    dictionary = circlet.ConvolutionalDictionary(n_atoms=2, atom_shape=40, positive=True, random_state=0).fit(signal)
    excerpt = signal[:800]
    events = dictionary.events(excerpt)

    figure = Figure((11, 3.5), layout="constrained")
    atom_axes, signal_axes = figure.subplots(1, 2, width_ratios=(1, 4))
    atom_axes.plot(dictionary.atoms_.T)
    atom_axes.set(title="learned atoms", xlabel="sample")
    signal_axes.plot(excerpt, color="0.7", label="signal")
    signal_axes.plot(dictionary.reconstruct(excerpt), "k", linewidth=0.8, label="reconstruction")
    signal_axes.scatter(
        events.position, -1.8 - 0.2 * events.generator, c=[f"C{k}" for k in events.generator], marker="^"
    )
    signal_axes.set(
        title=f"{len(events.position)} events, of {np.count_nonzero(spikes[:, :800])} planted", xlabel="sample"
    )
    signal_axes.legend()
    figure.savefig("convolutional.png")


if __name__ == "__main__":
    main()
