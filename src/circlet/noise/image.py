"""The noise of an image or a volume: its level, growth with brightness, and spectra within and between channels.

White Gaussian noise is measured directly. Any other is derived from what the blind denoiser removes. For an estimate
x of a noisy y that is the conditional mean, the noise's variance is ``E[(y - x)**2]`` plus the estimate's squared
error, which the model predicts. The error is also uncorrelated with y, so at each frequency the noise's power is
``E[(y - x) * y]``.
"""

import math

import numpy as np
import scipy.fft

from circlet.cascade.context_model import ContextCascade
from circlet.noise.blind import BlindDenoiser
from circlet.noise.blocks import SIDE, find_usable_blocks, split_into_blocks
from circlet.noise.mad import estimate_sigma_mad
from circlet.noise.model import Noise
from circlet.noise.vst import compute_relative_variance
from circlet.noise.white import measure_white_noise
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array

MAX_PIXELS = 1 << 19
MAX_CORRELATED_CHANNELS = 4  # the noise of more channels is taken as independent
BAND_BY_FREQUENCY = np.digitize(np.arange(SIDE), [2, 4, 6, 9, 12])
MIN_SPECTRAL_DEVIATION = 0.25  # RMS of the log spectrum; a flatter one is white
MIN_CORRELATION = 0.2
MAX_TOTAL_RATIO = 1.8
MIN_BLOCKS_FOR_FALLING = 300  # photon noise rises with brightness; in a small image, a fall is dark texture
MAX_TEXTURE_RATIO = 1.3  # of the variance in texture to that in flat blocks
MAX_ERROR_RATIO = 0.4  # of the predicted error to the removed power; in texture the prediction is unreliable
MIN_VARIANCE_CHANGE = 0.4  # over the central range of brightness, relative to the mean variance


def estimate_image_noise(windows: Array, model: ContextCascade, n_jobs: int | None = None) -> Noise:
    """Estimate the noise in `windows`, of shape (n_windows, *signal_shape, n_channels), with 2 or 3 signal axes.

    A volume's noise is estimated in its slices, and taken as independent between them.
    """
    slices = windows.reshape(-1, *windows.shape[-3:])
    if min(slices.shape[1:3]) < SIDE:
        return Noise(estimate_sigma_mad(windows))
    if (sigmas := measure_white_noise(slices)) is not None:
        return Noise(sigmas)
    denoiser = BlindDenoiser.from_windows(model, slices, n_jobs)
    count = min(len(slices), max(1, MAX_PIXELS * 3 // max(3, slices.shape[-1]) // math.prod(slices.shape[1:3])))
    images = slices[((np.arange(count) + 0.5) * len(slices) / count).astype(int)].astype(np.float64)
    for image in images:
        denoiser.replace_outliers(image)
    noisy = denoiser.scaler.to_planes(images)
    error = np.zeros_like(noisy)
    estimate = np.stack([denoiser.denoise_planes(noisy[:, index], error[:, index]) for index in range(count)], axis=1)
    with limit_blas_threads():
        noise = _summarize_noise(*map(split_into_blocks, (noisy, estimate, error)), n_axes=windows.ndim - 2)
    centers = np.array([stabilizer.center for stabilizer in denoiser.scaler.stabilizers])
    return Noise(
        noise.level * denoiser.scales,
        noise.spectrum,
        None if noise.growth is None else noise.growth * denoiser.scales,
        None if noise.brightness is None else noise.brightness * denoiser.scales + centers,
        noise.correlation,
    )


def _fit_variance(variances: Array, brightness: Array, roughness: Array, totals: Array) -> tuple[float, float]:
    """Return the blocks' mean variance, and its relative slope over their centered `brightness`.

    Some texture is removed along with the noise. The flatter half of the blocks therefore bounds the others, and
    the lowest of the noisy blocks' variances, `totals`, bound them all.
    """
    variance = variances.mean()
    if not variance:
        return 0.0, 0.0
    slope = _fit_variance_slope(variances / variance, brightness)
    expected = compute_relative_variance(brightness, slope, 0)
    is_flat = roughness / expected <= np.median(roughness / expected)
    limit = MAX_TEXTURE_RATIO * variances[is_flat].sum() / expected[is_flat].sum() * expected
    bounded = np.where(is_flat, variances, np.minimum(variances, limit))
    bounded = np.minimum(bounded, MAX_TOTAL_RATIO * np.quantile(totals / expected, 0.15) * expected)
    return bounded.mean(), _fit_variance_slope(bounded / (bounded.mean() or 1), brightness)


def _fit_variance_slope(variances: Array, brightness: Array) -> float:
    """Return the slope of relative `variances` over centered `brightness`, or 0 if none is evident."""
    low, high = np.quantile(brightness, [0.01, 0.99])
    if len(variances) < 30 or high - low < 1e-3:
        return 0.0
    design = np.stack([brightness, np.ones_like(brightness)], axis=1)
    fitted = np.ones_like(variances)
    for _ in range(4):  # iteratively reweighted: a variance's error is proportional to it
        (slope, intercept), *_ = np.linalg.lstsq(design / fitted[:, None], variances / fitted)
        fitted = np.maximum(slope * brightness + intercept, 0.05)
    log_variances = np.log(np.maximum(variances, 0.05))
    is_explained = np.var(log_variances - np.log(fitted)) < 0.6 * np.var(log_variances)
    is_explained &= slope > 0 or len(variances) >= MIN_BLOCKS_FOR_FALLING
    return float(slope) if is_explained and abs(slope) * (high - low) > MIN_VARIANCE_CHANGE else 0.0


def _summarize_noise(noisy: Array, estimate: Array, error: Array, *, n_axes: int) -> Noise:
    """Return the noise of blocks of shape (n_channels, n_blocks, SIDE, SIDE), in their units."""
    residual = noisy - estimate
    is_usable = np.array([find_usable_blocks(blocks) for blocks in noisy])
    variances = np.square(residual).mean((2, 3), dtype=np.float64)
    variances += np.minimum(error.mean((2, 3)), MAX_ERROR_RATIO * variances)
    means = estimate.mean((2, 3), dtype=np.float64)
    brightness = np.average(means, axis=1, weights=is_usable)
    roughness = estimate.var((2, 3))
    totals = noisy.var((2, 3))
    variance, slopes = np.transpose(
        [
            _fit_variance(
                variances[channel, rows],
                means[channel, rows] - brightness[channel],
                roughness[channel, rows],
                totals[channel, rows],
            )
            for channel, rows in enumerate(is_usable)
        ]
    )
    growth = (slopes * variance, brightness) if slopes.any() else (None, None)

    # Flat blocks show the spectrum best. They are ranked in units of their own noise, so that dark ones do not win.
    expected = compute_relative_variance(means, slopes[:, None], brightness[:, None]) * (variance[:, None] + 1e-12)
    detail = np.where(is_usable, roughness / expected, np.inf)
    weights = 1 / np.sqrt(np.maximum(variances, 0.3 * expected))[..., None, None]
    channel_count = len(noisy)
    is_joint = 1 < channel_count <= MAX_CORRELATED_CHANNELS and is_usable.all(0).sum() > is_usable.sum(1).max() / 4
    groups = [list(range(channel_count))] if is_joint else [[channel] for channel in range(channel_count)]
    spectra = []
    correlation = None
    for group in groups:
        group_detail = detail[group].sum(0)
        count = np.isfinite(group_detail).sum()
        rows = np.ix_(np.array(group), np.argsort(group_detail)[: max(min(count, 16), count // 3)])
        power = _compute_cross_power(residual[rows] * weights[rows], noisy[rows] * weights[rows])
        spectra += [_flatten_if_white(power[index, index], rows[1].size) for index in range(len(group))]
        correlation = _compute_correlation(power) if is_joint else None
    spectrum = None
    if any(np.ptp(channel_spectrum) for channel_spectrum in spectra):
        spectrum = _expand_bands(np.array(spectra), n_axes)
        spectrum /= spectrum.mean(axis=tuple(range(1, n_axes + 1)), keepdims=True)
    return Noise(
        np.sqrt(variance),
        spectrum,
        growth[0],
        growth[1],
        None if correlation is None else _expand_bands(correlation, n_axes),
    )


def _compute_cross_power(residual: Array, noisy: Array) -> Array:
    """Return the noise's covariance between channels in each pair of bands: (n_channels, n_channels, bands, bands)."""
    residual, noisy = (scipy.fft.dctn(blocks, axes=(2, 3), norm="ortho") for blocks in (residual, noisy))
    is_in_band = BAND_BY_FREQUENCY[:, None] == np.unique(BAND_BY_FREQUENCY)
    is_varying = np.arange(SIDE**2).reshape(SIDE, SIDE) > 0
    counts = is_in_band.T.astype(float) @ is_varying @ is_in_band * noisy.shape[1]

    def average_bands(other: Array) -> Array:
        products = np.einsum("inyx,jnyx->ijyx", residual, other, dtype=np.float64) * is_varying
        return is_in_band.T @ (products + products.swapaxes(0, 1)) @ is_in_band / (2 * counts)

    # Where the signal is strong, its product with the residual is imprecise; the residual's own power bounds it.
    lower_bound = average_bands(residual)
    ratio = np.einsum("ii...->...", average_bands(noisy)) / (np.einsum("ii...->...", lower_bound) + 1e-30)
    return lower_bound * ratio.clip(1, 3) + 1e-12 * np.eye(len(noisy))[..., None, None]


def _flatten_if_white(power: Array, block_count: int) -> Array:
    band_sizes = np.outer(*[np.bincount(BAND_BY_FREQUENCY)] * 2)
    relative = power / np.average(power, weights=band_sizes)
    deviation = np.average(np.log(relative) ** 2, weights=band_sizes)
    sampling_variance = 4 * power.size / (block_count * SIDE**2)
    return relative if deviation > MIN_SPECTRAL_DEVIATION**2 + sampling_variance else np.ones_like(power)


def _compute_correlation(power: Array) -> Array | None:
    """Return the channels' correlation in each pair of bands, or None if it is negligible."""
    deviations = np.sqrt(np.einsum("ii...->i...", power))
    correlation = power / (deviations[:, None] * deviations)
    mean_correlation = np.average(correlation, axis=(2, 3), weights=np.outer(*[np.bincount(BAND_BY_FREQUENCY)] * 2))
    return correlation if (np.abs(mean_correlation) > MIN_CORRELATION).sum() > len(power) else None


def _expand_bands(values: Array, n_axes: int) -> Array:
    """Return per-band `values` on a DFT grid of twice `SIDE`, where the DCT's frequencies lie."""
    bands = BAND_BY_FREQUENCY[np.r_[0:SIDE, SIDE - 1, SIDE - 1 : 0 : -1]]
    grid = values[..., bands[:, None], bands]
    return grid[..., None, :, :] if n_axes == 3 else grid
