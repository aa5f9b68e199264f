"""Training batches: random noisy crops of clean signals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from circlet.cascade.kernel import run_passes
from circlet.cascade.model import CascadePass
from circlet.dsp.spectrum import draw_correlated_noise
from circlet.utils.types import Array, Shape


class Batch(NamedTuple):
    """Crops of shape (*crop_shape, batch) in units of their noise. All share one `spectrum`; None means white."""

    clean: Array
    noisy: Array
    guide: Array | None
    spectrum: Array | None
    loss_weights: Array


@dataclass(frozen=True)
class CropDataset:
    """The source of training batches.

    Attributes
    ----------
    signals : sequence of ndarray of shape (*signal_shape, n_channels)
        Clean, with their channels rotated onto their principal axes.
    crop_shape : tuple of int
    batch_size : int
    sigma_range : (float, float)
    guide_passes : tuple of CascadePass
        If not empty, crops are of the later channels, and their guide is the first channel as these passes denoise it.
    correlated_fraction : float
        The fraction of batches whose noise is spatially correlated.
    """

    signals: Sequence[Array]
    crop_shape: Shape
    batch_size: int
    sigma_range: tuple[float, float]
    guide_passes: tuple[CascadePass, ...] = ()
    correlated_fraction: float = 0.2

    def compute_sampling_probabilities(self) -> Array:
        """Return one probability per signal, increasing with its size and mean absolute gradient."""
        planes = [signal[..., 1:] if self.guide_passes else signal[..., 0] for signal in self.signals]
        gradients = np.array([np.abs(np.diff(plane, axis=len(self.crop_shape) - 1)).mean() for plane in planes])
        weights = [plane.size for plane in planes] * (gradients + 0.2 * gradients.mean()) ** 0.7
        return weights / weights.sum()

    def draw_batch(self, probabilities: Array, rng: np.random.Generator) -> Batch:
        """Draw one batch, choosing signals with `probabilities`."""
        indices = rng.choice(len(probabilities), self.batch_size, p=probabilities)
        crops = [self._draw_crop(self.signals[index], rng) for index in indices]
        min_sigma, max_sigma = self.sigma_range
        sigmas = min_sigma * (max_sigma / min_sigma) ** rng.triangular(0, 0.75, 1, len(crops))
        is_correlated = rng.random() < self.correlated_fraction
        planes = [crop[..., rng.integers(1, crop.shape[-1]) if self.guide_passes else 0] for crop in crops]
        max_width = 3.5 if self.guide_passes else 1.6
        spectrum = draw_noise_spectrum(self.crop_shape, rng, max_width) if is_correlated else None
        clean, noisy = _add_noise(planes, sigmas, spectrum, rng)
        guide = self._compute_guide(crops, sigmas, is_correlated, rng) if self.guide_passes else None
        # With these weights, each noise level counts about as much as it would in a mean of PSNRs.
        return Batch(clean, noisy, guide, spectrum, (sigmas * 3 / max_sigma).astype(np.float32) ** 0.8)

    def _compute_guide(self, crops: list[Array], sigmas: Array, is_correlated: bool, rng: np.random.Generator) -> Array:
        spectrum = draw_noise_spectrum(self.crop_shape, rng, 1.2) if is_correlated else None
        sigmas = sigmas * np.exp(rng.uniform(-0.3, 1.2)) if is_correlated else sigmas
        noisy = _add_noise([crop[..., 0] for crop in crops], sigmas, spectrum, rng)[1]
        concatenated = np.concatenate(np.unstack(noisy, axis=-1))  # one kernel call for the whole batch
        guide = run_passes(self.guide_passes, concatenated, spectrum, None, 1)
        return np.stack(np.split(guide, len(crops)), axis=-1)

    def _draw_crop(self, signal: Array, rng: np.random.Generator) -> Array:
        corner = rng.integers(0, np.subtract(signal.shape[:-1], self.crop_shape) + 1)
        crop = signal[tuple(slice(start, start + n) for start, n in zip(corner, self.crop_shape, strict=True))]
        crop = np.flip(crop, tuple(np.flatnonzero(rng.random(len(corner)) < 0.5).tolist()))
        return crop.swapaxes(-2, -3) if self.crop_shape[-1] == self.crop_shape[-2] and rng.random() < 0.5 else crop


def _add_noise(
    planes: list[Array], sigmas: Array, spectrum: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the clean and the noisy planes, centered and in units of `sigmas`."""
    clean = np.stack([plane - plane.mean(dtype=np.float64) for plane in planes], axis=-1) / sigmas
    noise = np.stack([draw_correlated_noise(plane.shape, spectrum, rng) for plane in planes], axis=-1)
    return clean.astype(np.float32), (clean + noise).astype(np.float32)


def draw_noise_spectrum(shape: Shape, rng: np.random.Generator, max_width: float, min_floor: float = 0.01) -> Array:
    """Draw a power spectrum of mean 1 like a camera's or a codec's: two Gaussian low-passes on a white floor."""
    frequencies = np.meshgrid(*(2 * math.pi * np.fft.fftfreq(n) for n in shape), indexing="ij")
    spectrum = np.full(shape, min_floor ** rng.random())
    for weight, width in [(1, rng.uniform(0.2, max_width)), (rng.uniform(0, 0.6) ** 2, rng.uniform(1, 2 * max_width))]:
        widths = width * np.exp(rng.normal(0, rng.choice([0.1, 0.1, 0.7]), len(frequencies)))
        widths[:-2] *= rng.random() < 0.5  # slices are often exposed independently
        low_pass = np.exp(-sum((scale * frequency) ** 2 for scale, frequency in zip(widths, frequencies, strict=True)))
        spectrum += weight * low_pass / low_pass.mean()
    return spectrum / spectrum.mean()
