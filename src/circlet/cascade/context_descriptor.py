"""The descriptor that selects a context cascade's weights: statistics of a whole image.

The flattest patches bound the noise from above at every frequency, which tells fine texture from noise where a local
view cannot. Every statistic is invariant to the image's scale and offset.
"""

import math

import numpy as np

from circlet.cascade.context_model import DESCRIPTOR_SIZE
from circlet.utils.types import Array
from circlet.utils.validation import get_float_dtype

OPPONENT_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]).T / np.sqrt([3, 2, 6])  # columns: luma, two chromas
SIDE = 8  # of the sampled patches, and of a JPEG block
PATCH_COUNT = 2600
COARSE_ENERGY_INDICES = [140, 152]  # the coarse band at the first and last of ENERGY_QUANTILES
MAX_STATIONARY_RATIO = 6  # between those; 3 for white noise, and more if it is correlated
HIGHLIGHT_FLOOR_INDEX = 161  # the fine band's floor in the fourth of BRIGHTNESS_RANGES
MAX_CLEAN_POWER = 0.01  # relative to the squared scale
MIN_BLOCKINESS = 0.6  # steps about 16% larger on the grid
LAPLACIAN_PER_SIGMA = 3.57  # the mean absolute Laplacian of unit white Gaussian noise
ENERGY_QUANTILES = np.array([0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98])
FLATNESS_RANGES = ((0, 0.06), (0, 0.3), (0.3, 0.7))  # as fractions of the patches, from the flattest
BRIGHTNESS_RANGES = ((0, 0.25), (0.25, 0.5), (0.5, 0.75), (0.75, 0.95), (0.95, 1))

_INDEX = np.arange(SIDE)
_DCT = np.cos(np.pi * _INDEX[:, None] * (_INDEX + 0.5) / SIDE) * np.sqrt((2 - (_INDEX == 0)) / SIDE)[:, None]
_DCT_2D = np.kron(_DCT, _DCT).T.astype(np.float32)
_IN_BAND = np.array([0, 1, 2, 3, 3, 4, 4, 5])[:, None] == np.arange(6)
_BAND_MEANS = np.kron(*[_IN_BAND / _IN_BAND.sum(0)] * 2)[1:, 1:].astype(np.float32)
_IS_FINE = (np.add.outer(_INDEX, _INDEX) >= 7).ravel()[1:]
_COARSE_AND_FINE_MEANS = np.stack([~_IS_FINE / (~_IS_FINE).sum(), _IS_FINE / _IS_FINE.sum()], 1).astype(np.float32)
_SECOND_DIFFERENCE = np.diff(np.eye(SIDE), 2)
_INTERIOR = np.eye(SIDE)[:, 1:-1]
_LAPLACIAN = (np.kron(_SECOND_DIFFERENCE, _INTERIOR) + np.kron(_INTERIOR, _SECOND_DIFFERENCE)).astype(np.float32)


def describe_image(windows: Array) -> tuple[Array, float, Array]:
    """Describe an image whose noise is unknown.

    Parameters
    ----------
    windows : ndarray of shape (n_planes, n_windows, height, width)
        One gray plane or three opponent planes, with sides of at least `SIDE`. Windows start at multiples of `SIDE`.

    Returns
    -------
    descriptor : ndarray of shape (DESCRIPTOR_SIZE,)
    scale : float
        The mean absolute Laplacian, scaled to equal sigma for white Gaussian noise; 0 if there are under 3 values.
    centers : ndarray of shape (n_planes,)
        A typical value of each plane.
    """
    patches, corners = _sample_patches(windows)
    if not patches.size or ((patches[0] == patches[0].min()) | (patches[0] == patches[0].max())).all():
        return np.zeros(DESCRIPTOR_SIZE, np.float32), 0.0, np.zeros(len(windows))
    brightness = patches[0].mean(1)
    by_brightness = np.argsort(brightness)
    centers = np.median(patches[:, :, 0], axis=1)
    patches = patches - patches[:, :, :1]
    # A first unit brings any data into float32's range, and bounds outliers.
    unit = float(np.quantile(np.abs(patches[0, :, 1 :: SIDE + 1]).max(1), 0.9)) or float(np.abs(patches[0]).max())
    patches = (patches / unit).clip(-1e4, 1e4).astype(np.float32)
    laplacian = patches[0] @ _LAPLACIAN
    roughness = np.abs(laplacian).mean(1)
    scale = max(float(np.minimum(roughness, np.quantile(roughness, 0.95)).mean()) / LAPLACIAN_PER_SIGMA, 1e-4)

    power = np.square(patches @ (_DCT_2D[:, 1:] / np.float32(scale)))
    energies = power[0] @ _COARSE_AND_FINE_MEANS
    by_flatness = np.argsort(energies.sum(1))
    flat = _slice_fraction(by_flatness, *FLATNESS_RANGES[1])
    is_color = len(windows) > 1
    spectra = [power[0, _slice_fraction(by_flatness, *bounds)].mean(0) for bounds in FLATNESS_RANGES]
    spectra.append(power[1:, flat].mean((0, 1)) if is_color else np.ones(SIDE**2 - 1))
    floors = [
        _take_quantiles(energies[_slice_fraction(by_brightness, *bounds)], np.array([0.25]))
        for bounds in BRIGHTNESS_RANGES
    ]
    dark, middle, bright = _take_quantiles(brightness, np.array([0.05, 0.5, 0.95])) / (unit * scale)
    flat_laplacian = laplacian[_slice_fraction(by_flatness, 0, 0.5)] / np.float32(scale)
    rms = math.sqrt(np.square(flat_laplacian).mean()) + 1e-3
    standardized = flat_laplacian / np.float32(rms)
    features: list[Array | list[float]] = [
        _compress_power(np.array(spectra) @ _BAND_MEANS),
        _compress_power(_take_quantiles(energies, ENERGY_QUANTILES)),
        _compress_power(np.array(floors)),
        np.log1p(np.minimum([middle - dark, bright - middle], 1e3)) / 2,
        [3 * (0.8 - np.abs(standardized).mean()), np.arcsinh((standardized * np.square(standardized)).mean()) / 2],
        [(np.abs(standardized) < 1e-3).mean()],
        _measure_blockiness(patches[0], corners),
        [is_color],
    ]
    return np.concatenate([np.ravel(feature) for feature in features]).astype(np.float32), unit * scale, centers


def has_codec_blocks(descriptor: Array) -> bool:
    """Return whether the image that `descriptor` describes shows the block grid of a codec along both axes."""
    return bool(descriptor[-3:-1].min() > MIN_BLOCKINESS)


def has_clean_highlights(descriptor: Array) -> bool:
    """Return whether the flat, bright patches of the image that `descriptor` describes are nearly free of noise."""
    return bool(descriptor[HIGHLIGHT_FLOOR_INDEX] < _compress_power(np.array(MAX_CLEAN_POWER)))


def is_stationary(descriptor: Array) -> bool:
    """Return whether the patches' energies vary about as little as those of pure Gaussian noise."""
    lowest, highest = descriptor[COARSE_ENERGY_INDICES]
    return bool(highest - lowest < _compress_power(np.array(MAX_STATIONARY_RATIO)))


def _sample_patches(windows: Array) -> tuple[Array, Array]:
    """Return informative patches, shape (n_planes, n_patches, SIDE**2), and their corners, shape (2, n_patches)."""
    step = max(3, round(math.sqrt(windows[0].size / PATCH_COUNT))) | 1  # odd, so that every phase of a codec occurs
    grid = np.lib.stride_tricks.sliding_window_view(windows, (SIDE, SIDE), (2, 3))[:, :, ::step, ::step]
    patches = grid.astype(get_float_dtype(grid.dtype), order="C").reshape(len(windows), -1, SIDE**2)
    corners = step * np.indices(grid.shape[1:4])[1:].reshape(2, -1)
    is_varied = (patches[0] != patches[0, :, :1]).any(1)
    if not is_varied.all():
        # The edge of a border or mask says nothing of the noise, unless the image is mostly such edges, as text is.
        values, counts = np.unique(patches[0, ~is_varied, 0], return_counts=True)
        is_fill = (patches[0] == values[counts.argmax()]).reshape(-1, SIDE, SIDE)
        is_edge = is_fill.all(1).any(1) | is_fill.all(2).any(1)
        is_edge |= (is_fill[:, 1:, 1:] & is_fill[:, 1:, :-1] & is_fill[:, :-1, 1:] & is_fill[:, :-1, :-1]).any((1, 2))
        if (is_varied & ~is_edge).sum() > 0.6 * is_varied.sum():
            is_varied &= ~is_edge
        return patches[:, is_varied], corners[:, is_varied]
    return patches, corners


def _measure_blockiness(patches: Array, corners: Array) -> Array:
    """Return, for each axis, how far the largest mean step of the `SIDE` phases exceeds the median one."""
    squares = patches.reshape(-1, SIDE, SIDE)
    ratios = []
    for axis in (1, 2):
        steps = np.abs(np.diff(squares, axis=axis))
        steps = np.einsum("nij->ni" if axis == 1 else "nij->nj", steps)
        steps = steps / (steps.mean(1, keepdims=True) + 1e-6)
        phases = ((corners[axis - 1, :, None] + _INDEX[:-1]) % SIDE).ravel()
        means = (np.bincount(phases, steps.ravel(), SIDE) + 10) / (np.bincount(phases, minlength=SIDE) + 10)
        ratios.append(means.max() / np.median(means))
    return np.arcsinh(10 * np.log(ratios)) / 2


def _slice_fraction(order: Array, start: float, stop: float) -> Array:
    return order[int(start * len(order)) : math.ceil(stop * len(order))]


def _take_quantiles(values: Array, fractions: Array) -> Array:
    return np.sort(values, axis=0)[(fractions * len(values)).astype(int)]


def _compress_power(power: Array) -> Array:
    return np.log((np.minimum(power, 1e4) + 0.003) / 1.003) / 3
