"""Separate three overlapping peaks by OMP, by the lasso and by the non-negative lasso.

Run ``python examples/lasso.py``; it writes lasso.png to the current directory.
"""

import numpy as np
from matplotlib.figure import Figure

import circlet

CODERS = {
    "OMP": {"n_nonzero": 3},
    "lasso": {"penalty": 0.02},
    "non-negative lasso": {"penalty": 0.02, "positive": True},
}


def main() -> None:
    peak = np.exp(-((np.arange(64) - 32) ** 2) / 18)
    peak = np.fft.ifftshift(peak / np.linalg.norm(peak))  # atom s is then centered on sample s
    centers = [22, 29, 36]
    amplitudes = [1.0, 1.2, 0.8]
    patch = sum(amplitude * np.roll(peak, center) for center, amplitude in zip(centers, amplitudes, strict=True))
    patch += 0.01 * np.random.default_rng(0).normal(size=64)

    figure = Figure((11, 3), layout="constrained")
    for axes, (name, options) in zip(figure.subplots(1, 3, sharey=True), CODERS.items(), strict=True):
        dictionary = circlet.PhaseInvariantDictionary.from_generators([peak], constant_atom=False, **options)
        code = dictionary.transform(patch[None])
        axes.plot(patch, color="0.6", label="patch")
        axes.plot(centers, amplitudes, "kx", label="true peaks")
        axes.stem(code.indices, code.data, basefmt=" ", label="code")
        axes.set(title=name, xlabel="shift")
    axes.legend()
    figure.savefig("lasso.png")


if __name__ == "__main__":
    main()
