"""Estimate radio channels from noisy pilots with a complex circulant mixture.

Run ``python examples/channel_estimation.py [OUTPUT.png]``. The true model is built by `from_parameters`; a second
mixture learns it from noisy observations alone.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import circlet

N_ANTENNAS = 32
NOISE_VARIANCE = 1.0


def main(output_path: str = "channel_estimation.png") -> None:
    """Plot the learned angular spectra, and one channel with its estimate."""
    beams = np.arange(N_ANTENNAS)
    spectra = 0.01 + 10 * np.exp(-(((beams - np.array([[4], [11], [17], [27]])) / 1.8) ** 2))
    true_model = circlet.CirculantMixture.from_parameters([4, 3, 2, 1], spectra, is_complex=True)
    channels = true_model.set_params(random_state=0).sample(5000)[0]
    noise = np.random.default_rng(0).normal(0, np.sqrt(NOISE_VARIANCE / 2), (len(channels), 2 * N_ANTENNAS))
    observed = channels + noise.view(complex)

    mixture = circlet.CirculantMixture(4, random_state=0).fit(observed, noise=NOISE_VARIANCE)
    estimates = mixture.denoise(observed, NOISE_VARIANCE)
    nmse = 10 * np.log10(np.mean(np.abs(estimates - channels) ** 2) / np.mean(np.abs(channels) ** 2))
    print(f"NMSE: {nmse:.1f} dB")

    figure = Figure((9, 3), layout="constrained")
    spectrum_axes, channel_axes = figure.subplots(1, 2)
    spectrum_axes.plot(spectra.T, color="0.8", linewidth=4)
    spectrum_axes.plot(mixture.spectra_.T)
    spectrum_axes.set(xlabel="DFT bin", title="learned spectra, over the true ones")
    channel_axes.plot(channels[0].real, color="0.8", linewidth=4, label="channel")
    channel_axes.plot(observed[0].real, ".", label="observed")
    channel_axes.plot(estimates[0].real, label="estimate")
    channel_axes.set(xlabel="antenna", title=f"real part; NMSE {nmse:.1f} dB")
    channel_axes.legend(fontsize=8)
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
