"""Develop camera RAW: denoise and demosaic in the sensor's linear domain, then convert to 16-bit sRGB."""

from dataclasses import replace
from typing import cast

import numpy as np

import circlet
from circlet.io.image.metadata import encode_srgb
from circlet.io.image.raw_metadata import RawMetadata
from circlet.io.signal_file import SignalFile, check_size
from circlet.pipeline.backend import Backend
from circlet.utils.types import FloatArray, IntArray

PATTERN_PERIOD = 6  # a crop at multiples of this keeps both a Bayer and an X-Trans pattern
_OUTPUT_WHITE = 65535
_SLAB_ROWS = 64
_INTERPOLATION_WEIGHTS = (1, 2, 1)


def is_raw(signal: SignalFile) -> bool:
    """Return whether `signal` holds the undeveloped samples of a camera RAW file."""
    return isinstance(signal.metadata, RawMetadata)


def develop_raw(
    signal: SignalFile, backend: Backend, sigma: float | list[float] | None = None, strength: float = 1
) -> SignalFile:
    """Return the denoised and demosaicked image of a RAW `signal`, with shape (height, width, 3), for 16 bits.

    The colors are sRGB with the camera's white balance. No tone curve, exposure change or sharpening is applied.

    Parameters
    ----------
    signal
        A RAW signal, or a crop of one that starts at multiples of `PATTERN_PERIOD`.
    backend
        The model, preset and thread count.
    sigma
        The noise level in sensor units. None estimates signal-dependent noise, and 0 only demosaics.
    strength
        The fraction of the estimated noise to remove.
    """
    metadata = cast(RawMetadata, signal.metadata)
    check_size((*signal.samples.shape[:2], 3))

    def restore_linear(level: float | list[float] | None) -> FloatArray:
        if metadata.pattern is not None:
            return circlet.demosaic(signal.samples, metadata.pattern, level, **backend.get_keywords())
        return signal.samples if level == 0 else backend.run_task(circlet.denoise, signal, sigma=level)

    linear = restore_linear(sigma)
    if strength != 1:
        linear = strength * linear + (1 - strength) * restore_linear(0)
    return _render_srgb(signal, linear)


def interpolate_raw(signal: SignalFile) -> SignalFile:
    """Return the image of a RAW `signal` in the colors of `develop_raw`, by linear interpolation, with its noise."""
    pattern = cast(RawMetadata, signal.metadata).pattern
    return _render_srgb(signal, signal.samples if pattern is None else _interpolate_mosaic(signal.samples, pattern))


def _interpolate_mosaic(mosaic: FloatArray, pattern: IntArray) -> FloatArray:
    """Return, for each color, its samples, and elsewhere their weighted mean in a 3x3 neighborhood."""
    from scipy.ndimage import correlate

    kernel = np.outer(_INTERPOLATION_WEIGHTS, _INTERPOLATION_WEIGHTS)
    repeats = [-(-length // len(pattern)) for length in mosaic.shape]
    colors = np.tile(pattern.astype(np.uint8), repeats)[: mosaic.shape[0], : mosaic.shape[1]]
    planes = []
    for color in range(3):
        is_sampled = colors == color
        weights = correlate(is_sampled.astype(np.float32), kernel, mode="constant")
        means = correlate(mosaic * is_sampled, kernel, mode="constant") / np.maximum(weights, 1)
        planes.append(np.where(is_sampled, mosaic, means))
    return np.stack(planes, axis=-1)


def _render_srgb(signal: SignalFile, linear: FloatArray) -> SignalFile:
    """Return the signal for the camera RGB or monochrome values `linear`, in sensor units."""
    from PIL import ImageCms

    metadata = cast(RawMetadata, signal.metadata)
    is_color = linear.ndim == 3
    gains = ((metadata.white_balance if is_color else np.ones(1)) / metadata.white_level).astype(np.float32)
    color_matrix = metadata.color_matrix.T.astype(np.float32)
    samples = np.empty(linear.shape, np.float32)
    for start in range(0, len(linear), _SLAB_ROWS):
        # Clipping after the white balance keeps saturated highlights neutral instead of magenta.
        balanced = np.minimum(linear[start : start + _SLAB_ROWS] * gains, 1)
        rgb = balanced @ color_matrix if is_color else balanced
        samples[start : start + _SLAB_ROWS] = _OUTPUT_WHITE * encode_srgb(rgb.clip(0, 1))
    icc_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() if is_color else None
    image = replace(metadata.image, icc_profile=icc_profile)
    return replace(
        signal, samples=samples, axes="YXC"[: samples.ndim], stored_dtype=np.dtype(np.uint16), metadata=image
    )
