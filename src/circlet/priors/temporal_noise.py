"""Measure the noise of video from the difference between aligned frames, in which texture cancels.

A codec leaves noise that varies from block to block. An image estimator would take the quietest blocks for all of it,
so this one selects blocks by the flatness of the scene, and averages their noise.
"""

import numpy as np

from circlet.noise.model import Noise
from circlet.utils.types import Array, FloatArray

_BLOCK_SIZE = 16
_CELL_SIZE = 4
_FILTER_SUPPORT = np.isin(np.add.outer(*[np.abs(np.arange(-2, 3))] * 2), (1, 2))  # 12 neighbors
_MAX_BLOCKS = 2048
_MIN_BLOCKS = 4
_MIN_MATCHED_FRACTION = 0.6
_MAX_STRUCTURE_RATIO = 0.25  # on training images: over 0.45 across a cut, under 0.03 otherwise
_BLOCKS_PER_BIN = 24
_MAX_BRIGHTNESS_BINS = 8
_FLAT_FRACTION = 0.4
_OUTLIER_RATIO = 3.0  # of a block's variance to the median of its bin
_SIGNIFICANCE = 4.0  # standard errors


def estimate_difference_noise(planes: FloatArray, aligned: FloatArray) -> Noise | None:
    """Return the noise of one frame, or None if the frames are too small or share no structure.

    Parameters
    ----------
    planes, aligned
        A frame and a neighbor that is warped onto it by whole pixels, with shape (channels, height, width).
    """
    first = _extract_blocks(planes)
    second = _extract_blocks(aligned)
    if len(first) < _MIN_BLOCKS:
        return None
    means = (first + second) / 2
    differences = (first - second) / np.sqrt(2)
    offsets = differences.mean(axis=(2, 3), keepdims=True)
    differences = _remove_subpixel_motion(differences - offsets, means)
    variances = np.mean(differences**2, axis=(2, 3))
    has_noise = variances.sum(axis=1) > 0  # unlike borders, saturated regions and repeated blocks
    if np.count_nonzero(has_noise) < _MIN_BLOCKS:
        return Noise(np.zeros(len(planes)))
    offsets = (offsets - np.median(offsets[has_noise], axis=0))[..., 0, 0]  # a change of exposure is no mismatch
    is_matched = has_noise & (np.sum(offsets**2, axis=1) < 0.5 * variances.sum(axis=1))
    if np.count_nonzero(is_matched) < max(_MIN_BLOCKS, _MIN_MATCHED_FRACTION * np.count_nonzero(has_noise)):
        return None
    activity = _measure_structure(means)
    is_active = has_noise & (activity >= np.quantile(activity[has_noise], 2 / 3))
    if np.mean(_measure_structure(differences[is_active]) > _MAX_STRUCTURE_RATIO * activity[is_active]) > 0.5:
        return None
    indices = _select_flat_blocks(means, activity, variances.sum(axis=1), np.flatnonzero(is_matched))
    brightness = means[indices].mean(axis=(2, 3))
    growth = np.array(list(map(_fit_growth, brightness.T, variances[indices].T)))
    spectrum, correlation = _estimate_spectra(differences[indices])
    level = np.sqrt(variances[indices].mean(axis=0))
    if spectrum is not None:
        retained_fraction = spectrum.mean(axis=(1, 2))
        level *= np.sqrt(retained_fraction)
        growth *= retained_fraction
        spectrum /= retained_fraction[:, None, None]
    return Noise(level, spectrum, growth if growth.any() else None, brightness.mean(axis=0), correlation)


def _extract_blocks(planes: FloatArray) -> Array:
    """Return at most `_MAX_BLOCKS` evenly spread blocks, with shape (blocks, channels, size, size)."""
    if min(planes.shape[1:]) < _BLOCK_SIZE:
        return np.empty((0, len(planes), _BLOCK_SIZE, _BLOCK_SIZE))
    stride = max(_BLOCK_SIZE // 2, int(np.sqrt(planes[0].size / _MAX_BLOCKS)) + 1)
    windows = np.lib.stride_tricks.sliding_window_view(planes, (_BLOCK_SIZE, _BLOCK_SIZE), axis=(1, 2))
    return (
        windows[:, ::stride, ::stride].reshape(len(planes), -1, _BLOCK_SIZE, _BLOCK_SIZE).swapaxes(0, 1).astype(float)
    )


def _remove_subpixel_motion(differences: Array, means: Array) -> Array:
    """Subtract from each difference its best prediction by a filter of the mean, which models a small shift or blur.

    The noise of the mean is independent of that of the difference, so only the fitted degrees of freedom are lost.
    """
    padded = np.pad(means, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect", reflect_type="odd")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(2, 3))[..., _FILTER_SUPPORT]
    features = (windows - means[..., None]).reshape(len(means), -1, windows.shape[-1])
    basis = np.linalg.qr(features).Q
    projections = basis @ (basis.mT @ differences.reshape(len(means), -1, 1))
    return (differences - projections.reshape(differences.shape)) / np.sqrt(1 - windows.shape[-1] / means[0].size)


def _measure_structure(blocks: Array) -> Array:
    """Return the variance between the cells of each block, to which noise adds little."""
    cell_count = _BLOCK_SIZE // _CELL_SIZE
    cells = blocks.reshape(*blocks.shape[:2], cell_count, _CELL_SIZE, cell_count, _CELL_SIZE).mean(axis=(3, 5))
    return cells.var(axis=(2, 3)).sum(axis=1)


def _select_flat_blocks(means: Array, activity: Array, variances: Array, candidates: Array) -> Array:
    """Return the flattest of `candidates` at each brightness, where a motion error changes least, without outliers."""
    by_brightness = candidates[np.argsort(means[candidates].mean(axis=(1, 2, 3)))]
    selected = []
    for indices in np.array_split(by_brightness, np.clip(len(candidates) // _BLOCKS_PER_BIN, 1, _MAX_BRIGHTNESS_BINS)):
        flattest = indices[np.argsort(activity[indices])[: max(_MIN_BLOCKS, round(_FLAT_FRACTION * len(indices)))]]
        selected.append(flattest[variances[flattest] <= _OUTLIER_RATIO * np.median(variances[flattest])])
    return np.concatenate(selected)


def _fit_growth(brightness: Array, variances: Array) -> float:
    """Return the slope of variance over brightness if it is significantly positive, as for photon noise, else 0."""
    centered = brightness - brightness.mean()
    energy = np.dot(centered, centered)
    if not energy:
        return 0.0
    slope = np.dot(centered, variances) / energy
    standard_error = np.std(variances - slope * centered) / np.sqrt(energy)
    return float(slope) if slope > 2 * _SIGNIFICANCE * standard_error else 0.0  # the blocks overlap fourfold


def _estimate_spectra(differences: Array) -> tuple[Array | None, Array | None]:
    """Return each channel's spectrum, relative to its variance, and their correlation; None where insignificant."""
    scales = np.sqrt(np.mean(differences**2, axis=(0, 2, 3), keepdims=True))
    normalized = differences / np.where(scales > 0, scales, 1)
    tolerance = max(0.05, 2 * _SIGNIFICANCE / np.sqrt(normalized[:, 0].size))
    correlation = np.einsum("bcyx,bdyx->cd", normalized, normalized) / normalized[:, 0].size
    np.fill_diagonal(correlation, 1)
    is_independent = np.abs(correlation - np.eye(len(correlation))).max() < tolerance

    power = np.mean(np.abs(np.fft.fft2(normalized, (2 * _BLOCK_SIZE,) * 2)) ** 2, axis=0)
    lags = np.r_[0 : _BLOCK_SIZE // 2, -_BLOCK_SIZE // 2 : 0]
    autocorrelation = np.fft.ifft2(power).real[:, lags[:, None], lags] / _BLOCK_SIZE**2
    if np.abs(autocorrelation.reshape(len(power), -1)[:, 1:]).max() < tolerance:
        return None, None if is_independent else correlation
    taper = np.cos(np.pi * lags / _BLOCK_SIZE) ** 2  # a Blackman-Tukey estimate
    spectrum = np.maximum(np.fft.fft2(autocorrelation * np.outer(taper, taper)).real, 1e-3)
    # Camera noise is white or low-pass. An excess at high frequencies is aliased texture, which no shift aligns.
    is_low = np.maximum.outer(*[np.abs(lags)] * 2) <= _BLOCK_SIZE // 4
    ceiling = spectrum[:, is_low].mean(axis=1)[:, None, None]
    return np.where(is_low, spectrum, np.minimum(spectrum, ceiling)), None if is_independent else correlation
