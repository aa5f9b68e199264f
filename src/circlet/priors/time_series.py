"""Mixtures that are learned from the noisy time series or recording itself."""

import math
from dataclasses import replace

import numpy as np
from scipy import fft

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import draw_patches
from circlet.dsp.stft import compute_power
from circlet.dsp.transforms import make_sine_window
from circlet.mixture.em import EMConfig, EMState, fit_mixture, iter_em_steps
from circlet.mixture.model import Mixture, pack_spectra
from circlet.optim.sure import estimate_sure
from circlet.priors.audio_mixture import FrameModel, PatchModel, compute_patch_noise
from circlet.utils.types import FloatArray

PATCH_LENGTHS = (16, 48, 128, 384)
MAX_COMPONENTS = 32
TRAINING_VALUES = 1 << 19
N_ITERATIONS = 12
VALIDATION_SAMPLES = 1 << 14
FRAMES_PER_COMPONENT = 32
N_FRAME_ITERATIONS = 3
LEVEL_QUANTILE_EXPONENT = 0.6  # below 1, more components start from loud frames


def fit_frame_model(
    signal: FloatArray, length: int, spectrum: FloatArray, rng: np.random.Generator, sample_rate: float
) -> FrameModel:
    """Fit a mixture of the clean frames of one noisy audio channel.

    Each component starts as the periodogram of one frame. That is much quicker than the default initialization, and a
    few iterations suffice, since a component stands for few frames.

    Parameters
    ----------
    signal : float32 ndarray of shape (n_samples,)
    length : int
        Of a frame.
    spectrum : ndarray
        Of the noise, on a full Fourier grid.
    rng : Generator
    sample_rate : float
    """
    n_components = _count_components(len(signal), length)
    frames, _ = draw_patches(signal, (length,), FRAMES_PER_COMPONENT * n_components, rng)
    frames *= make_sine_window(length)
    config = EMConfig(n_components, (length,), "periodic", max_iter=N_FRAME_ITERATIONS)
    noise = compute_patch_noise(config.transform, spectrum)
    powers = compute_power(fft.rfft(frames, norm="ortho"))
    floor = noise[: powers.shape[1]]
    order = np.argsort(np.log1p(powers / floor.astype(np.float32)).sum(axis=1))
    quantiles = ((np.arange(n_components) + 0.5) / n_components) ** LEVEL_QUANTILE_EXPONENT
    initial_powers = np.pad(powers[order[(quantiles * len(order)).astype(int)]], ((0, 0), (1, 1)), mode="edge")
    initial_powers = (initial_powers[:, :-2] + 2 * initial_powers[:, 1:-1] + initial_powers[:, 2:]) / 4
    variances = np.maximum(initial_powers - floor, 0.1 * floor)
    initial = Mixture((length,), "periodic", np.full(n_components, 1 / n_components), **pack_spectra(variances))
    *_, state = iter_em_steps(PatchMatrix(frames, 1), config, rng, noise, None, EMState(initial, np.empty(0)))
    model = replace(state.model, origin=TrainingMetadata(sample_rate=sample_rate))
    return FrameModel.from_mixture(model, sample_rate, 1.0)


def _count_components(n_samples: int, length: int) -> int:
    return int(np.clip(n_samples // (4 * length), 1, MAX_COMPONENTS))


def _fit_patch_model(series: FloatArray, length: int, spectrum: FloatArray, rng: np.random.Generator) -> PatchModel:
    n_components = _count_components(len(series), length)
    patches, _ = draw_patches(series, (length,), max(TRAINING_VALUES // length, 64 * n_components), rng)
    patches -= patches.mean(axis=1, keepdims=True)
    config = EMConfig(n_components, (length,), "reflect", max_iter=N_ITERATIONS)
    return PatchModel(
        fit_mixture(PatchMatrix(patches, 1), config, rng, compute_patch_noise(config.transform, spectrum))
    )


def fit_series_model(series: FloatArray, spectrum: FloatArray, rng: np.random.Generator) -> PatchModel:
    """Fit mixtures with several patch lengths to `series`, and return the one with the lowest Monte Carlo SURE.

    `spectrum` is that of the noise, on a full Fourier grid.
    """
    excerpt = series[:VALIDATION_SAMPLES]
    probe = rng.standard_normal(len(excerpt), np.float32)
    response = np.interp(np.fft.rfftfreq(len(excerpt)), np.arange(len(spectrum)) / len(spectrum), spectrum, period=1)
    covariance_probe = np.fft.irfft(np.fft.rfft(probe) * response, len(excerpt))
    epsilon = 0.05 * math.sqrt(spectrum.mean())

    def estimate_risk(model: PatchModel) -> float:
        estimate = model.denoise(excerpt, spectrum)
        perturbed = model.denoise(excerpt + np.float32(epsilon) * probe, spectrum)
        return estimate_sure(excerpt, estimate, perturbed, covariance_probe, epsilon)

    lengths = [length for length in PATCH_LENGTHS if 4 * length <= len(series)] or [len(series) // 2]
    return min((_fit_patch_model(series, length, spectrum, rng) for length in lengths), key=estimate_risk)
