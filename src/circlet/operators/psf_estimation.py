"""Testing a blur kernel against a blurred signal, and estimating it from the signal."""

import math

import numpy as np
from scipy import ndimage

from circlet.operators.blur_spectrum import OPTICAL_VARIANCE_PRIOR, Periodogram, SpectrumFit, fit_blur_spectrum
from circlet.operators.convolution import Convolution
from circlet.operators.motion_blur import estimate_motion_kernel
from circlet.operators.psf import compute_centroid, make_anisotropic_kernel, make_disk_kernel, shrink_kernel
from circlet.utils.types import Array

MIN_SIDE = 32  # on two axes; a smaller signal has no usable spectrum
SEGMENT_SIDE = 64  # for images; half of it for volumes
SCALES = (0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.38, 0.25, 0.01)
LEAKAGE_BAND = (0.12, 0.2)  # cycles per sample at which the model error is taken as white noise
DISK_RADII = np.geomspace(1.4, 20, 55)
MIN_BLUR_STD = 0.8  # samples; an image with less blur is sharp
MOTION_KERNEL_SIDES = (21, 35)
MIN_CROP_RATIO = 5  # of the image's side to that of a camera-shake kernel
MAX_CROP_SIDE = 384
MAX_OVERSHOOT = 0.08  # RMS beyond the range of the blurred image, in its standard deviations


def _normalize_windows(windows: Array) -> Array:
    """Convert (n_windows, *window_shape, n_channels) to float32 with channels first, each of unit variance."""
    axes = tuple(range(1, windows.ndim))
    channels = np.moveaxis(windows, -1, 0).astype(np.float64, order="C")
    channels -= channels.mean(axis=axes, keepdims=True)
    stds = channels.std(axis=axes, keepdims=True)
    return (channels / np.where(stds > 0, stds, 1)).astype(np.float32)


def _compute_periodogram(channels: Array, is_saturated: Array, blur_std: float) -> Periodogram | None:
    """Return a periodogram that resolves a kernel of `blur_std`, or None if the signal is too small or constant."""
    planes = channels.reshape(-1, *channels.shape[2:])
    if sorted(planes.shape[1:])[-2] < MIN_SIDE or min(planes.shape[1:]) < 4 or not planes.any():
        return None
    side = SEGMENT_SIDE * (1 if blur_std < 7 else 2) // (planes.ndim - 2)
    return Periodogram.from_planes(planes, side, np.moveaxis(is_saturated, -1, 0).reshape(planes.shape))


def _measure_kernel_std(kernel: Array) -> float:
    """Return the standard deviation of `kernel` along its widest direction."""
    offsets = np.indices(kernel.shape).reshape(kernel.ndim, -1) - compute_centroid(kernel)[:, None]
    return math.sqrt(np.linalg.eigvalsh(offsets * np.abs(kernel).ravel() @ offsets.T)[-1])


def _is_better(fit: SpectrumFit, reference: SpectrumFit, factor: float = 1.0) -> bool:
    """Return whether `fit` is significantly better. Images that the model suits less need a larger difference."""
    return reference.loss - fit.loss > factor * (1.5 + 0.05 * fit.loss)


def _select_kernel(periodogram: Periodogram, kernels: list[Array]) -> tuple[int, SpectrumFit]:
    return min(enumerate(fit_blur_spectrum(periodogram, kernels)), key=lambda item: item[1].loss)


def verify_kernel(kernel: Array, windows: Array, is_saturated: Array) -> tuple[Array, str | None, float]:
    """Test `kernel` against the spectrum of `windows`, of shape (n_windows, *window_shape, n_channels).

    Returns
    -------
    kernel : ndarray
        The same kernel, unless a narrower copy, a disk or a Gaussian explains the spectrum significantly better.
    correction : str or None
        A description of that change.
    model_error : float
        The power that neither the kernel nor white noise explains, as the standard deviation of white noise relative
        to that of the signal.
    """
    std = _measure_kernel_std(kernel)
    channels = _normalize_windows(windows)
    periodogram = _compute_periodogram(channels, is_saturated, std)
    if periodogram is None:
        return kernel, None, 0.0
    fit = fit_blur_spectrum(periodogram, [kernel])[0]
    corrected = kernel
    correction = None
    narrower = [shrink_kernel(kernel, scale) for scale in SCALES]
    index, narrower_fit = _select_kernel(periodogram, narrower)
    if _is_better(narrower_fit, fit):
        fit = narrower_fit
        corrected = narrower[index]
        correction = f"shrunk to {SCALES[index]:.0%} of its width"
    # Users describe an unknown round blur as a Gaussian or a disk, and often take one for the other.
    if kernel.ndim == 2 and kernel.shape == kernel.T.shape and np.allclose(kernel, np.rot90(kernel)):
        radii = DISK_RADII[(0.9 * std < DISK_RADII) & (2.8 * std > DISK_RADII)]
        alternatives = {f"a disk of radius {radius:.1f}": make_disk_kernel(radius) for radius in radii}
        for width in np.geomspace(0.6, 1.1, 5) * max(std, 0.5):
            alternatives[f"a Gaussian of sigma {width:.1f}"] = make_anisotropic_kernel(width**2 * np.eye(2))
        index, alternative_fit = _select_kernel(periodogram, list(alternatives.values()))
        name, alternative = list(alternatives.items())[index]
        if _is_better(alternative_fit, fit, 1.5) and not _is_ringing(_select_detailed_crop(channels), alternative):
            fit = alternative_fit
            corrected = alternative
            correction = f"replaced by {name}"
    radii = np.linalg.norm(periodogram.get_frequencies(), axis=0)
    model_error = math.sqrt(np.mean(fit.leaked_power[(radii > LEAKAGE_BAND[0]) & (radii < LEAKAGE_BAND[1])]))
    return corrected, correction, model_error


def estimate_kernel(windows: Array, is_saturated: Array) -> Array:
    """Return the Gaussian, disk or camera-shake kernel that best explains the spectrum, or a single 1 for none.

    `windows` and `is_saturated` have shape (n_windows, *window_shape, n_channels).
    """
    n_axes = windows.ndim - 2
    identity = np.ones((1,) * n_axes)
    channels = _normalize_windows(windows)
    periodogram = _compute_periodogram(channels, is_saturated, 0)
    if periodogram is None:
        return identity
    starts = [fit_blur_spectrum(periodogram, [identity], variance)[0] for variance in (0.3, 2.0, 10.0)]
    fit = min(starts, key=lambda start: start.loss)
    variances, directions = np.linalg.eigh(fit.covariance)
    variances = (variances - OPTICAL_VARIANCE_PRIOR[0]).clip(0.02, (min(windows.shape[1:-1]) / 8) ** 2)
    kernel = make_anisotropic_kernel(directions * variances @ directions.T)
    sharp_fit = fit_blur_spectrum(periodogram, [identity])[0]
    if n_axes == 2:
        radii = DISK_RADII[min(windows.shape[1:-1]) / 6 > DISK_RADII]
        index, disk_fit = _select_kernel(periodogram, list(map(make_disk_kernel, radii)))
        if disk_fit.loss < fit.loss:
            fit = disk_fit
            kernel = make_disk_kernel(radii[index])
        crop = _select_detailed_crop(channels)
        for side in MOTION_KERNEL_SIDES:
            if min(crop.shape) >= MIN_CROP_RATIO * side:
                motion_kernel = estimate_motion_kernel(crop, side)
                motion_fit = fit_blur_spectrum(periodogram, [motion_kernel])[0]
                if _is_better(motion_fit, fit, 0.5) and not _is_ringing(crop, motion_kernel):
                    fit = motion_fit
                    kernel = motion_kernel
    if _measure_kernel_std(kernel) < MIN_BLUR_STD or not _is_better(fit, sharp_fit, 2.0):
        return identity
    return kernel


def _is_ringing(image: Array, kernel: Array) -> bool:
    """Return whether a Wiener filter for `kernel` drives `image`, of unit variance, far out of its range."""
    planes = image[None]
    operator = Convolution(kernel, planes, False, 1e-4)
    filtered = operator.apply_prox(operator.pad_with_edges(planes), planes, 0.01)[operator.interior]
    return bool(np.mean((filtered - filtered.clip(image.min(), image.max())) ** 2) > MAX_OVERSHOOT**2)


def _select_detailed_crop(channels: Array) -> Array:
    """Return the gray crop of (n_channels, n_windows, height, width) that has the most edges, with unit variance."""
    images = channels.mean(axis=0)
    sides = np.minimum(images.shape[1:], MAX_CROP_SIDE)
    step = 4
    coarse = ndimage.uniform_filter(images, step, axes=(1, 2))[:, ::step, ::step]
    scores = ndimage.uniform_filter(
        np.hypot(*np.gradient(coarse, axis=(1, 2))), sides // step, mode="constant", axes=(1, 2)
    )
    index, *center = np.unravel_index(scores.argmax(), scores.shape)
    starts = np.clip(step * np.array(center) - sides // 2, 0, images.shape[1:] - sides)
    crop = images[index][tuple(map(slice, starts, starts + sides))]
    return crop / (crop.std() or 1)
