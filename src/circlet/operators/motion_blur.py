"""Blind estimation of a camera-shake kernel, by alternating between the image's salient edges and the kernel.

References
----------
Cho and Lee, "Fast motion deblurring", 2009.
Xu, Zheng and Jia, "Unnatural L0 sparse representation for natural image deblurring", 2013.
"""

import math

import numpy as np
import scipy.fft
from scipy import ndimage

from circlet.operators.psf import compute_centroid, compute_transfer_function
from circlet.utils.types import Array

MIN_KERNEL_SIDE = 5
ITERATIONS_PER_LEVEL = 6
INITIAL_SPARSITY = 0.12  # the L0 weight, for an image of unit variance
FINAL_SPARSITY = 0.012
KERNEL_ITERATIONS = 40
KERNEL_RIDGE = 0.003  # relative to the energy of the edges
MIN_RELATIVE_VALUE = 0.04  # of the kernel's maximum
MIN_COMPONENT_MASS = 0.05


def estimate_motion_kernel(image: Array, max_side: int) -> Array:
    """Return a kernel with a sum of 1 and a centered centroid, from a 2-D float32 `image` of unit variance.

    `max_side` is the odd side of the kernel.
    """
    n_levels = max(1, math.ceil(2 * math.log2(max_side / MIN_KERNEL_SIDE)) + 1)
    sparsities = np.geomspace(INITIAL_SPARSITY, FINAL_SPARSITY, n_levels * ITERATIONS_PER_LEVEL).reshape(n_levels, -1)
    kernel = np.ones((1, 1), np.float32)
    for level in range(n_levels):
        scale = 2 ** ((level + 1 - n_levels) / 2)
        kernel = _resample_kernel(kernel, math.ceil(max_side * scale) | 1, math.sqrt(2))
        blurred = image
        if scale < 1:
            blurred = ndimage.zoom(ndimage.gaussian_filter(image, 0.45 * math.sqrt(scale**-2 - 1)), scale, order=1)
        periods = [scipy.fft.next_fast_len(length + len(kernel) + 3, real=True) for length in blurred.shape]
        padding = [(0, period - length) for period, length in zip(periods, blurred.shape, strict=True)]
        blurred_spectrum = scipy.fft.rfft2(_pad_periodically(blurred, periods))
        # Edges near the border are blurred partly out of the image.
        margin = len(kernel) // 2
        is_interior = np.pad(np.pad(np.ones(np.subtract(blurred.shape, 2 * margin), bool), margin), padding)
        for sparsity in sparsities[level].tolist():
            edges = _estimate_edges(blurred_spectrum, periods, kernel, sparsity) * is_interior
            kernel = _refine_kernel(kernel, edges, blurred_spectrum)
    return kernel.astype(np.float64)


def _resample_kernel(kernel: Array, side: int, zoom: float) -> Array:
    coordinates = (np.indices((side, side)) - side // 2) / zoom + compute_centroid(kernel)[:, None, None]
    resampled = ndimage.map_coordinates(kernel, coordinates, order=1, mode="grid-constant")
    return resampled / resampled.sum()


def _pad_periodically(image: Array, periods: list[int]) -> Array:
    """Pad at the end of each axis with a smooth transition to its start."""
    for axis, period in enumerate(periods):
        padding = [(0, 0), (0, 0)]
        padding[axis] = (0, period - image.shape[axis])
        ramp = np.linspace(0, 1, padding[axis][1] + 2, dtype=np.float32)[1:-1]
        ramp = np.expand_dims(ramp, 1 - axis)
        image = np.concatenate([image, image.take([-1], axis) * (1 - ramp) + image.take([0], axis) * ramp], axis)
    return image


def _compute_difference_responses(periods: list[int] | tuple[int, ...]) -> Array:
    """Return the transfer functions of the forward differences along both axes."""
    frequencies = np.meshgrid(np.fft.fftfreq(periods[0]), np.fft.rfftfreq(periods[1]), indexing="ij", sparse=True)
    return np.array(
        np.broadcast_arrays(*((np.exp(2j * np.pi * axis) - 1).astype(np.complex64) for axis in frequencies))
    )


def _estimate_edges(blurred_spectrum: Array, periods: list[int], kernel: Array, sparsity: float) -> Array:
    """Return the gradients, shape (2, *periods), of the deconvolution with an L0 penalty on them, by HQS."""
    transfer = compute_transfer_function(kernel, periods)
    numerator = transfer.conj() * blurred_spectrum
    power = np.abs(transfer) ** 2
    laplacian = np.sum(np.abs(_compute_difference_responses(periods)) ** 2, axis=0)
    edges = np.zeros((2, *periods), np.float32)
    for weight in np.geomspace(0.01, 10, 9).tolist():
        divergence = np.roll(edges[0], 1, 0) - edges[0] + np.roll(edges[1], 1, 1) - edges[1]
        spectrum = (numerator + weight * scipy.fft.rfft2(divergence)) * (1 / (power + weight * laplacian))
        latent = scipy.fft.irfft2(spectrum, periods)
        edges = np.array([np.roll(latent, -1, axis) - latent for axis in range(2)])
        edges *= edges[0] ** 2 + edges[1] ** 2 > sparsity / weight
    return edges


def _refine_kernel(kernel: Array, edges: Array, blurred_spectrum: Array) -> Array:
    """Fit the blurred gradients by non-negative least squares (FISTA), and remove the faint parts of the result."""
    periods = edges.shape[1:]
    side = len(kernel)
    spectra = scipy.fft.rfft2(edges)

    def crop_lags(spectrum: Array, radius: int) -> Array:
        lags = np.arange(-radius, radius + 1)
        return scipy.fft.irfft2(spectrum, periods)[np.ix_(lags, lags)]

    autocorrelation = crop_lags(np.sum(np.abs(spectra) ** 2, axis=0), side - 1)
    if autocorrelation.max() <= 0:
        return kernel
    rhs = crop_lags(
        np.sum(spectra.conj() * _compute_difference_responses(periods), axis=0) * blurred_spectrum, side // 2
    )
    grid = (scipy.fft.next_fast_len(2 * side - 1, real=True),) * 2
    response = compute_transfer_function(autocorrelation, grid).real + KERNEL_RIDGE * autocorrelation.max()
    solution = kernel
    extrapolated = kernel
    for iteration in range(KERNEL_ITERATIONS):
        gradient = scipy.fft.irfft2(response * scipy.fft.rfft2(extrapolated, grid), grid)[:side, :side] - rhs
        previous = solution
        solution = (extrapolated - gradient / response.max()).clip(0)
        extrapolated = solution + iteration / (iteration + 3) * (solution - previous)
    solution *= solution > MIN_RELATIVE_VALUE * solution.max()
    labels = ndimage.label(solution, np.ones((3, 3)))[0]
    solution *= np.bincount(labels.ravel(), solution.ravel())[labels] > MIN_COMPONENT_MASS * solution.sum()
    if not solution.any():
        return kernel
    solution = ndimage.shift(solution, np.round(side // 2 - compute_centroid(solution)), order=0)
    return solution / solution.sum()
