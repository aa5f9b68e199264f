"""The prior that repairs damaged samples of audio and time series: a Wiener filter estimated from its own input."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np

from circlet.dsp.stft import STFT, compute_power
from circlet.mixture.model import Mixture
from circlet.optim.hqs import DataFidelity, DenoiseFunction, solve_hqs
from circlet.priors.audio_mixture import adapt_mixture
from circlet.simd.jit import jit_kernel
from circlet.utils.progress import use_progress_reporter
from circlet.utils.types import Array, FloatArray, ResolvedModel

HOPS = (16, 8, 4)  # in base hops: frames of about 190, 100 and 50 ms
OVERLAP = 3
TILT_FREQUENCY = 2.0  # in cycles per base hop, which is 500 Hz; above it, the assumed noise power rises
TILT_EXPONENT = 0.4
MOMENTUM = 0.93
NMF_RANK = 16
NMF_INITIAL_UPDATES = 8
NMF_INTERVAL = 3  # in calls at one resolution
NMF_WEIGHT = 0.6


def get_context_length(base_hop: int) -> int:
    """Return the number of samples on either side of a damaged one that affect its repair."""
    return max(HOPS) * OVERLAP * base_hop


def iter_damaged_spans(is_damaged: Array, context_length: int, region: slice | None = None) -> Iterator[slice]:
    """Yield disjoint spans that hold the nonzero entries of `is_damaged`, with `context_length` more on either side.

    With a `region`, skip the spans whose damage is entirely before or after it.
    """
    indices = np.flatnonzero(is_damaged)
    for group in np.split(indices, np.flatnonzero(np.diff(indices) > 2 * context_length) + 1):
        if len(group) and (region is None or (group[0] < region.stop and group[-1] >= region.start)):
            yield slice(max(0, group[0] - context_length), group[-1] + 1 + context_length)


def select_repair_model(model: ResolvedModel, task: str) -> Mixture | None:
    """Return the user's mixture, or None for `AdaptiveWienerDenoiser`. Raise ValueError for a model of another type."""
    if model is None or model == "self":
        return None
    if not isinstance(model, Mixture):
        raise ValueError(
            f"to {task} a signal of one axis, model must be a mixture, got {type(model).__name__}; "
            "omit model to estimate the prior from the signal"
        )
    return model


def build_mixture_denoiser(
    model: Mixture, sample_rate: float | None, signal: FloatArray, gain: float
) -> DenoiseFunction:
    """Return the Wiener filter of a user's mixture for `signal`, which is `gain` times the user's signal."""
    prior = adapt_mixture(model, sample_rate, float(np.mean(signal**2)), gain)
    return lambda noisy, sigma: prior.denoise(noisy, np.array([sigma**2]))


class AdaptiveWienerDenoiser:
    """An empirical Wiener filter whose variances are local means of the spectrogram.

    Parameters
    ----------
    base_hop : int
        In samples.
    hops : sequence of int
        In base hops. Calls cycle through these resolutions.
    tilt_exponent : float
        How fast the assumed noise power rises above `TILT_FREQUENCY`.
    uses_nmf : bool
        Whether to average the local means with a low-rank model of the spectrogram, which pools all frames.

    References
    ----------
    Siedenburg, Kowalski and Dörfler, "Audio declipping with social sparsity", 2014.
    Bilen, Ozerov and Pérez, "Audio declipping via nonnegative matrix factorization", 2015.
    """

    def __init__(
        self, base_hop: int, hops: Sequence[int] = HOPS, tilt_exponent: float = TILT_EXPONENT, uses_nmf: bool = False
    ) -> None:
        resolutions = []
        for hop in hops:
            stft = STFT(hop * base_hop, OVERLAP)
            frequencies = np.arange(stft.n_bins, dtype=np.float32) * base_hop / stft.length
            tilt = (1 + frequencies / TILT_FREQUENCY) ** tilt_exponent
            resolutions.append((stft, tilt, _LowRankPower() if uses_nmf else None))
        self._resolutions = cycle(resolutions)

    def denoise(self, signal: FloatArray, sigma: float) -> FloatArray:
        """Remove noise of standard deviation `sigma` from a float32 `signal` of shape (n_samples,)."""
        stft, tilt, low_rank = next(self._resolutions)
        spectra = stft.compute_spectra(signal)
        noise = tilt * sigma**2
        powers = np.zeros((len(spectra) + 4, stft.n_bins + 2), np.float32)
        smoothed = np.zeros_like(powers[0])
        if low_rank is None:
            _apply_wiener_gains(spectra.view(np.float32), noise, powers[:1], 0.0, powers, smoothed)
        else:
            _apply_wiener_gains(
                spectra.view(np.float32), noise, low_rank.update(spectra, noise), NMF_WEIGHT, powers, smoothed
            )
        return stft.overlap_add(spectra, np.zeros_like(signal))


class _LowRankPower:
    """An NMF of the magnitudes of a changing spectrogram, under the Kullback-Leibler divergence."""

    def __init__(self) -> None:
        self._call_count = 0
        self._activations = self._basis = self._power = np.zeros((0, 0), np.float32)

    def update(self, spectra: Array, noise: FloatArray) -> FloatArray:
        """Return the model's power, (n_frames, n_bins), after refitting it in every `NMF_INTERVAL`-th call."""
        self._call_count += 1
        if (self._call_count - 1) % NMF_INTERVAL:
            return self._power
        target = np.sqrt(compute_power(spectra) + noise)
        if self._call_count == 1:
            self._basis = target[np.linspace(0, len(target) - 1, NMF_RANK).astype(int)] + 0.3 * target.mean(axis=0)
            self._activations = np.full((len(target), NMF_RANK), 1 / NMF_RANK, np.float32)
        for _ in range(NMF_INITIAL_UPDATES if self._call_count == 1 else 1):
            self._activations *= (target / (self._activations @ self._basis)) @ self._basis.T / self._basis.sum(axis=1)
            self._activations += 1e-6
            ratios = target / (self._activations @ self._basis)
            self._basis *= self._activations.T @ ratios / self._activations.sum(axis=0)[:, None]
            self._basis += 1e-9
        self._power = np.maximum(np.square(self._activations @ self._basis) - noise, 0.02 * noise)
        return self._power


@jit_kernel
def _apply_wiener_gains(
    spectra: FloatArray,
    noise: FloatArray,
    model: FloatArray,
    model_weight: float,
    powers: FloatArray,
    smoothed: FloatArray,
) -> None:
    """Multiply interleaved complex `spectra` by ``v / (v + noise)``.

    v is the mean power over 5 frames and 3 bins, averaged with `model`, which has one row per frame or one for all.
    """
    weight = np.float32(model_weight)
    outer_weight = np.float32(1 / 16)
    inner_weight = np.float32(4 / 16)
    center_weight = np.float32(6 / 16)
    bin_weight = np.float32(0.12)
    for t in range(len(spectra)):
        row = spectra[t]
        power = powers[t + 2, 1:]
        for k in range(len(noise)):
            power[k] = row[2 * k] ** 2 + row[2 * k + 1] ** 2
    for t in range(len(spectra)):
        row = spectra[t]
        for k in range(len(smoothed)):
            outer = powers[t, k] + powers[t + 4, k]
            inner = powers[t + 1, k] + powers[t + 3, k]
            smoothed[k] = outer_weight * outer + inner_weight * inner + center_weight * powers[t + 2, k]
        model_row = model[min(t, len(model) - 1)]
        for k in range(len(noise)):
            center = smoothed[k + 1]
            variance = center + bin_weight * (smoothed[k] + smoothed[k + 2] - center - center)
            variance += weight * (model_row[k] - variance)
            gain = variance / (variance + noise[k])
            row[2 * k] *= gain
            row[2 * k + 1] *= gain


def solve_span(
    fidelity: DataFidelity, denoise: DenoiseFunction, sigmas: FloatArray, momentum: float = MOMENTUM
) -> FloatArray:
    """Run `solve_hqs` without a progress report, since a signal has many spans."""
    with use_progress_reporter(None):
        return solve_hqs(fidelity, denoise, sigmas, momentum)
