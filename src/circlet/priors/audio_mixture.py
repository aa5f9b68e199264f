"""A mixture as the prior of one recording or time series, adapted to its sample rate and scale."""

import math
from dataclasses import dataclass

import numpy as np

from circlet.dsp.patches import map_patches
from circlet.dsp.stft import STFT, round_to_fft_length
from circlet.dsp.transforms import Transform
from circlet.mixture.gaussians import DiagonalGaussians
from circlet.mixture.model import Mixture
from circlet.mixture.wiener import WienerFilter, compute_wiener_gains
from circlet.noise.tracking import NoiseFloor, convolve_with_window
from circlet.simd.vector import pad_to_vector_width
from circlet.utils.types import FloatArray

FRAME_OVERLAP = 4
PATCH_OVERLAP = 16  # the patches of a time series are short and not tapered, so a higher overlap helps
MAX_RATE_RATIO = 1.1


def check_mixture(model: object, task: str) -> Mixture:
    """Return `model` if it is a mixture over one axis. Otherwise raise ValueError that names the `task`."""
    if not isinstance(model, Mixture):
        raise ValueError(f"to {task} a signal of one axis, model must be a mixture, got {type(model).__name__}")
    if len(model.patch_shape) != 1:
        raise ValueError(f"model has patch_shape {model.patch_shape}; use one learned from signals of one axis")
    return model


def make_model_stft(model: Mixture, sample_rate: float | None) -> STFT:
    """Return frames at `sample_rate` that have the duration of the patches of `model`."""
    length = model.patch_shape[0] * _get_rate_ratio(model, sample_rate)
    return STFT(round_to_fft_length(length / FRAME_OVERLAP), FRAME_OVERLAP)


def _get_rate_ratio(model: Mixture, sample_rate: float | None) -> float:
    return sample_rate / model.origin.sample_rate if sample_rate and model.origin.sample_rate else 1.0


def compute_mean_powers(model: Mixture) -> FloatArray:
    """Return each component's expected power per bin, including that of its mean: (n_components, n_bins)."""
    if model.means is None:
        return model.variances
    coefficients = model.transform.apply_forward(model.means)
    return model.variances + np.array([model.transform.average_bins(row**2) for row in coefficients])


def interpolate_powers(model: Mixture, stft: STFT, sample_rate: float | None) -> FloatArray:
    """Return `compute_mean_powers` on the bins of `stft`, (n_components, n_bins), constant above the model's band."""
    period = model.patch_shape[0] * (2 if model.boundary == "reflect" else 1)
    ratio = _get_rate_ratio(model, sample_rate)
    positions = np.arange(stft.n_bins) * period * ratio / stft.length
    return ratio * np.array([np.interp(positions, np.arange(len(row)), row) for row in compute_mean_powers(model)])


def compute_patch_noise(transform: Transform, spectrum: FloatArray) -> FloatArray:
    """Return the variance of each coefficient of `transform`, for noise with this `spectrum` on a full Fourier grid."""
    power = convolve_with_window(spectrum, STFT(transform.size, 1))
    frequencies = np.arange(transform.size) / (2 if transform.boundary == "reflect" else 1)
    return np.interp(np.minimum(frequencies, transform.size - frequencies), np.arange(len(power)), power)


@dataclass(frozen=True, eq=False)
class FrameModel:
    """A mixture over windowed audio frames: `weights`, and `powers` of shape (n_components, stft.n_bins)."""

    stft: STFT
    weights: FloatArray
    powers: FloatArray

    @classmethod
    def from_mixture(cls, model: Mixture, sample_rate: float | None, scale: float) -> "FrameModel":
        """Resample `model` to `sample_rate`, whose band it must cover, and multiply its amplitude by `scale`."""
        if _get_rate_ratio(model, sample_rate) > MAX_RATE_RATIO:
            raise ValueError(
                f"model was learned at {model.origin.sample_rate:g} Hz and does not cover the upper band of a "
                f"recording at {sample_rate:g} Hz; learn it at that rate, or omit model"
            )
        stft = make_model_stft(model, sample_rate)
        return cls(stft, model.weights, interpolate_powers(model, stft, sample_rate) * scale**2)

    @property
    def length(self) -> int:
        """The number of samples in a frame."""
        return self.stft.length

    @property
    def stride(self) -> int:
        """The number of samples from one frame to the next."""
        return self.stft.hop

    def denoise(self, signal: FloatArray, noise: NoiseFloor | FloatArray) -> FloatArray:
        """Return the MMSE estimate of one float32 channel, given its floor or a spectrum on a full Fourier grid."""
        spectra = self.stft.compute_spectra(signal)
        if isinstance(noise, NoiseFloor):
            floors, _ = noise.interpolate_to_bins(self.stft)
            row_indices = noise.get_row_indices(self.stft, 0, len(spectra))
        else:
            floors = convolve_with_window(noise, self.stft)[None]
            row_indices = np.zeros(len(spectra), int)
        multiplicity = np.r_[1, np.full(self.stft.n_bins - 2, 2), 1]
        for row in np.unique(row_indices):
            floor = floors[row].clip(1e-14)
            frames = spectra[slice(*np.searchsorted(row_indices, [row, row + 1]))]
            gains = pad_to_vector_width(compute_wiener_gains(self.powers, floor), signal.dtype)
            components = DiagonalGaussians(self.weights, self.powers + floor, multiplicity)
            frames *= components.compute_expectation(np.abs(frames), gains)[:, : self.stft.n_bins]
        return self.stft.overlap_add(spectra, np.zeros_like(signal))


@dataclass(frozen=True, eq=False)
class PatchModel:
    """A mixture over the untapered patches of a time series."""

    mixture: Mixture

    @property
    def length(self) -> int:
        """The number of samples in a patch."""
        return self.mixture.patch_shape[0]

    @property
    def stride(self) -> int:
        """The number of samples from one patch to the next."""
        return max(1, self.length // PATCH_OVERLAP)

    def denoise(self, signal: FloatArray, noise: NoiseFloor | FloatArray) -> FloatArray:
        """Return the estimate as `FrameModel.denoise` does, but average a floor over time."""
        spectrum = noise.compute_mean_spectrum() if isinstance(noise, NoiseFloor) else noise
        estimator = WienerFilter(self.mixture, compute_patch_noise(self.mixture.transform, spectrum))
        shape = self.mixture.patch_shape
        return map_patches(estimator, signal[:, None], patch_shape=shape, stride=(self.stride,), n_jobs=1)[:, 0]


def adapt_mixture(
    model: Mixture, sample_rate: float | None, mean_square: float, gain: float
) -> FrameModel | PatchModel:
    """Return `model` as the prior of a signal that has this `mean_square`, and is `gain` times the user's signal.

    A model learned from signals is scaled to that power, so units do not matter. One fitted to plain rows has no
    recorded scale, and is assumed to be in the user's units.
    """
    scale = math.sqrt(mean_square) / model.origin.scale if model.origin.scale else gain
    if model.origin.sample_rate:
        return FrameModel.from_mixture(model, sample_rate, scale)
    return PatchModel(model.rescale(scale))
