"""Color filter arrays, and the interpolation from which demosaicing starts."""

import math

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import ndimage

from circlet.operators.masking import interpolate_smoothly
from circlet.utils.types import Array, BoolArray, IntArray, Shape

BAYER_PATTERNS = ("RGGB", "BGGR", "GRBG", "GBRG")
GREEN = 1
MAX_PERIOD = 16
PATCH_SIDE = 16
FLOOR_CORRECTION = 1.15  # for the selection of the lowest values


def parse_pattern(pattern: str | ArrayLike) -> IntArray:
    """Return one period of a color filter array as indices of RGB. Index 3 is LibRaw's second green."""
    if isinstance(pattern, str) and pattern.upper() in BAYER_PATTERNS:
        return np.reshape(["RGB".index(letter) for letter in pattern.upper()], (2, 2))
    indices = np.asarray(pattern)
    if indices.ndim == 2 and indices.dtype.kind in "iu" and max(indices.shape) <= MAX_PERIOD:
        indices = np.where(indices == 3, GREEN, indices).astype(int)
        if set(indices.flat) == {0, 1, 2}:
            return indices
    raise ValueError(
        f"pattern must be one of {', '.join(BAYER_PATTERNS)}, or a 2-D array of 0, 1 and 2 for red, green and blue "
        f"with at most {MAX_PERIOD} rows and columns, got {pattern!r}"
    )


def is_bayer(pattern: IntArray) -> bool:
    """Return whether `pattern` is 2x2 with green on one diagonal."""
    return pattern.shape == (2, 2) and bool(
        pattern[0, 0] == pattern[1, 1] == GREEN or pattern[0, 1] == pattern[1, 0] == GREEN
    )


def build_color_masks(pattern: IntArray, shape: Shape) -> BoolArray:
    """Return where each color is sampled in a mosaic of `shape`, as an array of shape (3, *shape)."""
    repeats = [-(-length // period) for length, period in zip(shape, pattern.shape, strict=True)]
    return np.tile(pattern == np.arange(3)[:, None, None], (1, *repeats))[:, : shape[0], : shape[1]]


def measure_spectral_floor(mosaic: Array) -> float:
    """Return an upper bound on the variance of white noise: the power of smooth patches between the color carriers."""
    if min(mosaic.shape) < 2 * PATCH_SIDE:
        return math.inf
    patches = sliding_window_view(mosaic, (PATCH_SIDE, PATCH_SIDE))[::PATCH_SIDE, ::PATCH_SIDE]
    patches = patches.reshape(-1, PATCH_SIDE, PATCH_SIDE)
    taper = np.hanning(PATCH_SIDE + 2)[1:-1].astype(np.float32)
    window = np.outer(taper, taper)
    patches = patches[patches.std(axis=(1, 2)) > 0]  # saturation has no noise
    if len(patches) < 4:
        return math.inf
    power = np.abs(scipy.fft.rfft2((patches - patches.mean(axis=(1, 2), keepdims=True)) * window)) ** 2
    order = np.argsort(np.log(power + 1e-12).mean(axis=(1, 2)))
    return float(np.quantile(power[order[: len(order) // 2]].mean(axis=0), 0.2) / np.sum(window**2)) * FLOOR_CORRECTION


def interpolate_mosaic(mosaic: Array, pattern: IntArray) -> Array:
    """Interpolate a float32 mosaic to planes of shape (3, height, width): first green, then the color differences."""
    masks = build_color_masks(pattern, mosaic.shape)
    if not is_bayer(pattern):
        green = interpolate_smoothly(mosaic[None], masks[GREEN][None])
        return green + interpolate_smoothly((mosaic - green) * masks, masks)
    green = _interpolate_bayer_green(mosaic, masks[GREEN])
    differences = (mosaic - green) * masks[::2]
    for axis in (1, 2):
        differences = ndimage.correlate1d(differences, [0.5, 1, 0.5], axis, mode="mirror")
    return np.stack([green + differences[0], green, green + differences[1]])


def _interpolate_bayer_green(mosaic: Array, is_green: BoolArray) -> Array:
    """Average the color difference over four directions, each weighted by its smoothness.

    References
    ----------
    Pekkucuksen and Altunbasak, "Gradient based threshold free color filter array interpolation", 2010.
    """
    margin = 2
    padded = np.pad(mosaic, margin, "reflect")
    signs = np.where(np.pad(is_green, margin, "reflect"), np.float32(1), np.float32(-1))
    weighted_sum = np.zeros_like(mosaic)
    total_weight = np.zeros_like(mosaic)
    for axis in range(2):
        differences = signs * ndimage.correlate1d(padded, [0.25, -0.5, 0.5, -0.5, 0.25], axis, mode="mirror")
        gradients = np.abs(ndimage.correlate1d(differences, [-1, 0, 1], axis, mode="mirror"))
        weights = 1 / (ndimage.uniform_filter(gradients, 5, mode="mirror") ** 2 + 1e-8)
        means = ndimage.uniform_filter1d(differences, 3, axis, mode="mirror")
        for direction in (-1, 1):
            shift = direction * (np.arange(2) == axis)
            near, far = (tuple(map(slice, margin + n * shift, margin + n * shift + mosaic.shape)) for n in (1, 2))
            weighted_sum += weights[far] * means[near]
            total_weight += weights[far]
    return mosaic + ~is_green * weighted_sum / total_weight
