"""A parametric model of the power spectrum of a blurred image, which tests and estimates blur kernels.

The model is ``S(f) * (|K(f)|**2 * exp(-4 π² fᵀ C f) + leakage) + noise``. The spectrum ``S`` of the sharp image is a
power law whose amplitude depends on the direction, ``K`` is a candidate kernel and ``C`` the covariance of a further
Gaussian blur. `leakage` is power in the kernel's stop band, from compression or errors of the kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, combinations_with_replacement

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from circlet.operators.psf import compute_transfer_function
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array

MAX_SEGMENT_SAMPLES = 1 << 21
MAX_BINS = 1000
N_ITERATIONS = 12
RESIDUAL_SCALE = 0.35  # of the log spectrum of natural images about the model
EFFECTIVE_BIN_COUNT = 60  # residuals are correlated; this weighs them against the priors
# Gaussian priors, as (mean, standard deviation).
EXPONENT_PRIOR = (2.4, 0.35)
DIRECTION_PRIOR = (0.0, 1.0)
OPTICAL_VARIANCE_PRIOR = (0.1, 0.12)  # of the blur that a sharp photograph has, in squared samples
LOG_LEAKAGE_PRIOR = (-11.0, 4.0)
MAX_LOG_LEAKAGE = -2.3
FLAT_PRIOR = (0.0, 100.0)


@dataclass(frozen=True, eq=False)
class Periodogram:
    """Welch's estimate of a power spectrum, in which white noise has its variance at every frequency.

    Attributes
    ----------
    power : ndarray
        On the grid of the real DFT of `segment_shape`.
    segment_shape : tuple of int
    """

    power: Array
    segment_shape: tuple[int, ...]

    @classmethod
    def from_planes(cls, planes: Array, side: int, is_excluded: Array | None = None) -> "Periodogram":
        """Average over Hann-windowed segments of `planes`, of shape (n_planes, *signal_shape), at most `side` wide.

        Segments with a sample for which `is_excluded` is true are skipped, as long as a tenth of them remains.
        """
        shape = tuple(min(side, length // 2 * 2) for length in planes.shape[1:])
        axes = tuple(range(1, planes.ndim))
        strides = (slice(None), *(slice(None, None, length // 3) for length in shape))
        segments = sliding_window_view(planes, shape, axes)[strides]
        is_used = np.ones(segments.shape[: planes.ndim], bool)
        if is_excluded is not None:
            is_clean = ~sliding_window_view(is_excluded, shape, axes)[strides].any(axis=tuple(-axis for axis in axes))
            is_used = is_clean if is_clean.mean() >= 0.1 else is_used  # type: ignore[assignment]
        indices = np.argwhere(is_used)
        count = min(len(indices), max(1, MAX_SEGMENT_SAMPLES // math.prod(shape)))
        segments = segments[tuple(indices[np.linspace(0, len(indices) - 1, count).astype(int)].T)]
        window = reduce(np.multiply.outer, map(_make_hann_window, shape)).astype(np.float32)
        segments = segments - (segments * window).sum(axis=axes, keepdims=True) / window.sum()
        spectra = scipy.fft.rfftn(segments * window, axes=axes)
        return cls(np.mean(np.abs(spectra) ** 2, axis=0, dtype=np.float64) / np.sum(window**2), shape)  # type: ignore[arg-type]

    def get_frequencies(self) -> Array:
        """Return each bin's frequency in cycles per sample, with shape (n_axes, *power.shape)."""
        axes = [*map(np.fft.fftfreq, self.segment_shape[:-1]), np.fft.rfftfreq(self.segment_shape[-1])]
        return np.array(np.meshgrid(*axes, indexing="ij"))

    def compute_power_response(self, kernel: Array) -> Array:
        """Return ``|K(f)|**2`` at the resolution of this estimate."""
        lag_shape = [2 * length - 1 for length in kernel.shape]
        autocorrelation = np.fft.fftshift(scipy.fft.irfftn(np.abs(scipy.fft.rfftn(kernel, lag_shape)) ** 2, lag_shape))
        lag_windows = []
        for length, side in zip(kernel.shape, self.segment_shape, strict=True):
            window = _make_hann_window(side)
            lags = np.correlate(np.pad(window, length - 1), window)
            lag_windows.append(lags / lags.max())
        autocorrelation *= reduce(np.multiply.outer, lag_windows)
        return compute_transfer_function(autocorrelation, self.segment_shape).real.clip(1e-12)


def _make_hann_window(length: int) -> Array:
    return np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2


@dataclass(frozen=True, eq=False)
class SpectrumFit:
    """The model for one candidate kernel. Spectra are on the periodogram's grid.

    Attributes
    ----------
    loss : float
        The negative log posterior, up to a constant.
    blurred_power, leaked_power : ndarray
        The terms of the model other than white noise.
    noise_variance : float
    covariance : ndarray of shape (n_axes, n_axes)
    """

    loss: float
    blurred_power: Array
    leaked_power: Array
    noise_variance: float
    covariance: Array


def fit_blur_spectrum(
    periodogram: Periodogram, kernels: Sequence[Array], initial_variance: float | None = None
) -> list[SpectrumFit]:
    """Fit the model to `periodogram` for each of `kernels`, by robust Gauss-Newton steps on the log spectrum.

    If `initial_variance` is None, the Gaussian blur is isotropic and as small as that of a sharp photograph. Otherwise
    its covariance is unconstrained, and starts at this multiple of the identity.
    """
    n_axes = periodogram.power.ndim
    frequencies = periodogram.get_frequencies().reshape(n_axes, -1)
    sharp_features, sharp_priors = _build_power_law_features(frequencies)
    if initial_variance is None:
        bases = np.eye(n_axes)[None]
        blur_priors = [OPTICAL_VARIANCE_PRIOR]
    else:
        units = np.eye(n_axes)
        pairs = combinations_with_replacement(units, 2)
        bases = np.array([np.maximum(np.outer(first, second), np.outer(second, first)) for first, second in pairs])
        blur_priors = [FLAT_PRIOR] * len(bases)
    blur_features = -4 * np.pi**2 * np.einsum("kij,if,jf->kf", bases, frequencies, frequencies)
    means, deviations = np.transpose([*sharp_priors, *blur_priors, LOG_LEAKAGE_PRIOR, FLAT_PRIOR])
    sharp_part = slice(len(sharp_priors))
    blur_part = slice(len(sharp_priors), -2)
    responses = np.array([periodogram.compute_power_response(kernel).ravel() for kernel in kernels])

    def evaluate_terms(parameters: Array, bins: Array | slice) -> tuple[Array, Array, Array]:
        sharp = np.exp(parameters[:, sharp_part] @ sharp_features[:, bins])
        attenuation = np.exp((parameters[:, blur_part] @ blur_features[:, bins]).clip(-40, 5))
        return (
            sharp * attenuation * responses[:, bins],
            sharp * np.exp(parameters[:, -2:-1]),
            np.exp(parameters[:, -1:]),
        )

    bins, weights = _select_bins(frequencies, periodogram.segment_shape)
    log_power = np.log(periodogram.power.ravel()[bins] + 1e-12 * periodogram.power.max() + 1e-30)
    parameters = np.tile(means, (len(kernels), 1))
    lowest_bins = np.argsort(-sharp_features[1, bins])[: len(bins) // 50 + 1]
    parameters[:, 0] = np.median((log_power - means[1] * sharp_features[1, bins])[lowest_bins])
    parameters[:, -2] = -7
    parameters[:, -1] = np.quantile(log_power, 0.1)
    if initial_variance is not None:
        parameters[:, blur_part] = initial_variance * np.trace(bases, axis1=1, axis2=2)
    jacobians = np.empty((len(kernels), len(means), len(bins)))
    with limit_blas_threads():
        for _ in range(N_ITERATIONS):
            blurred, leaked, noise = evaluate_terms(parameters, bins)
            total = blurred + leaked + noise
            residuals = log_power - np.log(total)
            jacobians[:, sharp_part] = ((blurred + leaked) / total)[:, None] * sharp_features[:, bins]
            jacobians[:, blur_part] = (blurred / total)[:, None] * blur_features[:, bins]
            jacobians[:, -2] = leaked / total
            jacobians[:, -1] = noise / total
            weighted = jacobians * (weights / RESIDUAL_SCALE / np.hypot(RESIDUAL_SCALE, residuals))[:, None]
            hessians = weighted @ jacobians.swapaxes(1, 2) + np.diag(deviations**-2 + 0.05)
            gradients = weighted @ residuals[..., None] + ((means - parameters) / deviations**2)[..., None]
            steps = np.linalg.solve(hessians, gradients)[..., 0]
            parameters += steps / np.maximum(1, np.abs(steps).max(axis=1, keepdims=True) / 2)
            parameters[:, -2] = np.minimum(parameters[:, -2], MAX_LOG_LEAKAGE)
    blurred, leaked, noise = evaluate_terms(parameters, slice(None))
    residuals = log_power - np.log(blurred + leaked + noise)[:, bins]
    losses = (np.hypot(1, residuals / RESIDUAL_SCALE) - 1) @ weights
    losses += np.sum(((parameters - means) / deviations) ** 2, axis=1) / 2
    return [
        SpectrumFit(
            float(losses[index]),
            blurred[index].reshape(periodogram.power.shape),
            leaked[index].reshape(periodogram.power.shape),
            float(noise[index, 0]),
            np.tensordot(parameters[index, blur_part], bases, 1),
        )
        for index in range(len(kernels))
    ]


def _build_power_law_features(frequencies: Array) -> tuple[Array, list[tuple[float, float]]]:
    """Return the features of ``log S``, with shape (n_features, n_bins), and the prior of each coefficient."""
    chords = np.sin(np.pi * frequencies)  # aliasing flattens a sampled power law near the Nyquist frequency
    radii = np.linalg.norm(chords, axis=0).clip(0.01)
    directions = chords / radii
    harmonics = []
    for first, second in combinations(directions, 2):
        harmonics += [first**2 - second**2, 2 * first * second, 1 - 8 * (first * second) ** 2]
    features = np.array([np.ones_like(radii), -np.log(2 * radii), *harmonics])
    return features, [FLAT_PRIOR, EXPONENT_PRIOR, *[DIRECTION_PRIOR] * len(harmonics)]


def _select_bins(frequencies: Array, segment_shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return at most `MAX_BINS` bin indices, and weights that give each radial frequency the same influence."""
    candidates = np.flatnonzero(np.linalg.norm(frequencies.T * segment_shape, axis=1) > 2.5)
    density = np.linalg.norm(frequencies[:, candidates], axis=0) ** (1 - len(frequencies))
    quantiles = (np.arange(MAX_BINS) + 0.5) / MAX_BINS
    indices, counts = np.unique(np.searchsorted(density.cumsum(), quantiles * density.sum()), return_counts=True)
    return candidates[indices], counts * EFFECTIVE_BIN_COUNT / MAX_BINS
