"""Point spread functions (blur kernels): construction, rescaling and transfer functions."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.fft

from circlet.utils.types import Array
from circlet.utils.validation import check_positive

MAX_KERNEL_SIZE = 1 << 24


def make_gaussian_kernel(sigma: float, n_axes: int = 2) -> Array:
    """Return a Gaussian with a standard deviation of `sigma` samples, truncated at ``4 * sigma``, with a sum of 1."""
    distances = np.linalg.norm(_make_offsets(4 * check_positive(sigma, "the Gaussian's sigma"), n_axes), axis=0)
    kernel = np.exp(-((distances / sigma) ** 2) / 2)
    return kernel / kernel.sum()


def make_anisotropic_kernel(covariance: Array) -> Array:
    """Return a Gaussian with a positive definite `covariance` of shape (n_axes, n_axes), with a sum of 1."""
    offsets = _make_offsets(3.5 * math.sqrt(covariance.diagonal().max()), len(covariance))
    kernel = np.exp(-np.einsum("i...,ij,j...->...", offsets, np.linalg.inv(covariance), offsets) / 2)
    return kernel / kernel.sum()


def make_disk_kernel(radius: float, n_axes: int = 2) -> Array:
    """Return the antialiased disk of a defocused lens, with `radius` in samples and a sum of 1."""
    distances = np.linalg.norm(_make_offsets(check_positive(radius, "the disk's radius"), n_axes), axis=0)
    kernel = np.clip(radius + 0.5 - distances, 0, 1)
    return kernel / kernel.sum()


def _make_offsets(radius: float, n_axes: int) -> Array:
    """Return the coordinates of a centered grid that covers `radius`, with shape (n_axes, side, ..., side)."""
    half_side = math.ceil(radius)
    side = 2 * half_side + 1
    if side**n_axes > MAX_KERNEL_SIZE:
        raise ValueError(f"a kernel with {side} samples per axis exceeds the limit of {MAX_KERNEL_SIZE:,} samples")
    return np.indices((side,) * n_axes) - half_side


def compute_centroid(kernel: Array) -> Array:
    """Return the center of mass of ``abs(kernel)`` as one fractional index per axis."""
    weights = np.abs(kernel).ravel()
    return np.indices(kernel.shape).reshape(kernel.ndim, -1) @ weights / weights.sum()


def shrink_kernel(kernel: Array, scale: float) -> Array:
    """Scale `kernel` about its centroid by `scale` in (0, 1], keeping its shape and sum. Samples are unit boxes."""
    for length, center in zip(kernel.shape, compute_centroid(kernel), strict=True):
        edges = np.arange(length + 1) - 0.5
        scaled_edges = center + scale * (edges - center)
        overlaps = np.minimum.outer(scaled_edges[1:], edges[1:]) - np.maximum.outer(scaled_edges[:-1], edges[:-1])
        kernel = np.tensordot(kernel, overlaps.clip(0) / scale, (0, 0))
    return kernel


def compute_transfer_function(kernel: Array, shape: Sequence[int]) -> Array:
    """Return the real DFT of `kernel` on a periodic grid of `shape`, with index ``n // 2`` at the origin."""
    indices = [(np.arange(length) - length // 2) % period for length, period in zip(kernel.shape, shape, strict=True)]
    embedded = np.zeros(shape, kernel.dtype)
    np.add.at(embedded, np.ix_(*indices), kernel)
    return scipy.fft.rfftn(embedded)
