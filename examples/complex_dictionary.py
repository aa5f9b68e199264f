"""Learn two complex chirps from their mixtures at random delays and phases, and plot the learning curve.

Run ``python examples/complex_dictionary.py``; it writes complex_dictionary.png to the current directory.
"""

import numpy as np
from matplotlib.figure import Figure

import circlet


def main() -> None:
    rng = np.random.default_rng(0)
    time = np.arange(-24, 24)
    chirps = np.exp(-(time**2) / 120 + 1j * np.outer([0.02, -0.04], time**2))
    atoms = np.array([np.roll(chirp, shift) for chirp in chirps for shift in range(48)])
    gains = rng.normal(size=(1000, 2)) + 1j * rng.normal(size=(1000, 2))
    X = np.einsum("ns,nsm->nm", gains, atoms[rng.integers(len(atoms), size=(1000, 2))])
    X += 0.1 * (rng.normal(size=X.shape) + 1j * rng.normal(size=X.shape))

    dictionary = circlet.PhaseInvariantDictionary(2, n_nonzero=2, n_init=2, max_iter=40, random_state=0).fit(X)

    figure = Figure((11, 3), layout="constrained")
    *generator_axes, history_axes = figure.subplots(1, 3)
    for axes, generator in zip(generator_axes, dictionary.generators_, strict=True):
        peak = np.abs(generator).argmax()
        aligned = np.roll(generator, 24 - peak) / generator[peak]  # learning cannot determine the shift or the phase
        axes.plot(time, aligned.real, label="real")
        axes.plot(time, aligned.imag, label="imaginary")
        axes.set(title="learned generator", xlabel="sample")
    axes.legend()
    history_axes.semilogy(dictionary.objective_history_)
    history_axes.set(title="objective of the best run", xlabel="iteration")
    figure.savefig("complex_dictionary.png")


if __name__ == "__main__":
    main()
