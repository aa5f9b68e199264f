"""Compare circulant, Toeplitz and full covariances on frames of a signal with two resonances.

Run ``python examples/mixtures.py [OUTPUT.png]``. The circulant covariance wraps around a frame's ends, which the signal
does not; the Toeplitz mixture avoids that with fewer parameters than the full one.
"""

import sys

import numpy as np
import scipy.signal
from matplotlib.figure import Figure

import circlet


def simulate_frames(n_frames: int, rng: np.random.Generator) -> np.ndarray:
    """Return frames of 32 samples, each from one of two autoregressive processes."""
    denominators = [1, -1.6, 0.8], [1, 0.5, 0.7]
    signals = [scipy.signal.lfilter([1], a, rng.normal(size=16 * n_frames)) for a in denominators]
    return np.concatenate(signals).reshape(n_frames, 32)


def main(output_path: str = "mixtures.png") -> None:
    """Fit the three mixtures, and plot the covariance of each one's strongest component."""
    rng = np.random.default_rng(0)
    training = simulate_frames(2000, rng)
    test = simulate_frames(2000, rng)
    circulant = circlet.CirculantMixture(2, reconstruction_sigma=0.2, random_state=0).fit(training)
    toeplitz = circlet.ToeplitzMixture(2, filter_shape=(12,), reconstruction_sigma=0.2, random_state=0).fit(training)
    full = circlet.FourierMixture(2, random_state=0).fit(training)

    figure = Figure((9, 3.4), layout="constrained")
    for axes, mixture in zip(figure.subplots(1, 3), (circulant, toeplitz, full), strict=True):
        covariances = (mixture.to_sklearn() if mixture is circulant else mixture).covariances_
        axes.imshow(max(covariances, key=np.trace), cmap="RdBu_r", vmin=-14, vmax=14)
        summary = f"{mixture.model_.n_parameters} parameters, {mixture.score(test):.1f} nats"
        axes.set_title(f"{type(mixture).__name__}\n{summary}", fontsize=10)
        print(f"{type(mixture).__name__}: {summary}")
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
