"""The initialization of cascade passes from a mixture."""

import math

import numpy as np

from circlet.cascade.model import CascadePass
from circlet.dsp.patches import make_patch_window
from circlet.mixture.model import Mixture
from circlet.utils.types import Shape


def initialize_pass(
    mixture: Mixture, index: int, stride: Shape, n_filters: int, rng: np.random.Generator, is_guided: bool = False
) -> CascadePass:
    """Return pass number `index` of a cascade, from the mixture's transform and the shapes of its spectra.

    The filters are the basis functions with the most power, repeated if `n_filters` exceeds their count. A component is
    activated by the frequencies at which it exceeds the others, and raises the spectrum there.
    """
    spectra = mixture.spectra.reshape(len(mixture.weights), -1)
    frequencies = np.resize(1 + np.argsort(-(mixture.weights @ spectra)[1:], kind="stable"), n_filters)
    filters = mixture.transform.matrix[frequencies] + rng.normal(0, 0.01, (n_filters, spectra.shape[1]))
    log_spectra = np.log(spectra[:, frequencies] + 1e-6 * spectra.mean() + 1e-300)
    log_spectra -= log_spectra.mean(axis=0) + log_spectra.mean(axis=1, keepdims=True) - log_spectra.mean()
    log_spectra /= log_spectra.std(axis=1, keepdims=True) + 1e-6
    log_spectra = 0.07 * (log_spectra + rng.normal(size=log_spectra.shape))
    window = make_patch_window(mixture.patch_shape).ravel()
    gains = (0.3 if index else 1) / np.bincount(frequencies)[frequencies]  # later passes have less noise to remove
    n_inputs = 2 if is_guided else 1
    weights = {
        "blend": np.array([0.15]),
        "filters": filters,
        "gate": np.tile(log_spectra, n_inputs) / math.sqrt(n_inputs),
        "gate_bias": np.zeros(len(log_spectra)),
        "gate_noise_weights": np.zeros(log_spectra.shape),
        "spectra": log_spectra.T / 2,
        "bias": np.full(n_filters, -1.5),
        "slopes": np.repeat([[0.5], [0.05]], n_filters, axis=1)[:n_inputs],
        "synthesis": filters.T * gains * window[:, None] / window.mean(),
    }
    # Successive passes have shifted lattices, so that their patch boundaries do not coincide.
    shift = tuple((index * max(1, step // 2) + index // 2 * (step > 2)) % step for step in stride)
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in weights.items()}
    return CascadePass(mixture.patch_shape, stride, shift, **arrays)
