"""Simulated noise. Images have the shape (height, width, 1 or 3) and the 0..255 scale."""

import cv2
import numpy as np
from scipy.special import ndtr

from circlet.utils.types import Array
from training.images.filters import (
    Generator,
    blur_image,
    crop_image,
    draw_log_uniform,
    draw_normal,
    draw_smooth_field,
    filter_image,
    normalize_rms,
    resize_image,
)


def draw_sigma(rng: Generator) -> float:
    """Draw a level of Gaussian noise, from 2 to 90 and mostly from 10 to 50."""
    return float(rng.triangular(1.4, 4.5, 9.5) ** 2)


def _draw_level_map(clean: Array, rng: Generator) -> Array:
    """Return a relative noise level that varies with position and brightness."""
    field = draw_smooth_field(rng, int(rng.integers(2, 5)), len(clean))
    brightness = np.tanh((clean.mean(-1, keepdims=True) - clean.mean()) / 80)
    return normalize_rms(np.exp(0.9 * rng.random() ** 2 * field + rng.uniform(-0.7, 0.7) * brightness))


def _correlate_noise(noise: Array, rng: Generator) -> Array:
    """Correlate neighbors by a blur, by interpolation as in a resized image, or by a tomographic ramp filter."""
    choice = rng.random()
    if choice < 0.6:
        width = draw_log_uniform(rng, 0.35, 1.5)
        aspect = np.exp(rng.normal(0, 0.6 if rng.random() < 0.3 else 0.05))
        return blur_image(noise, width * aspect, width / aspect)
    if choice < 0.9:
        side = int(len(noise) / rng.choice([2, rng.uniform(1.02, 2.6)]))
        interpolation = int(rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST], p=[0.45, 0.45, 0.1]))
        return resize_image(resize_image(noise, side, cv2.INTER_NEAREST), len(noise), interpolation)
    radius = np.hypot(np.fft.fftfreq(len(noise))[:, None], np.fft.rfftfreq(len(noise)))
    return filter_image(noise, np.sqrt(2 * radius) * np.exp(-((radius / rng.uniform(0.15, 0.6)) ** 2)))


def _draw_correlated_noise(shape: tuple[int, ...], rng: Generator) -> Array:
    white = draw_normal(rng, shape)
    if shape[-1] == 3 and rng.random() < 0.6:
        white = white * rng.random() + draw_normal(rng, (*shape[:2], 1))
    noise = normalize_rms(_correlate_noise(white, rng))
    if rng.random() < 0.5:
        noise = noise + 1.5 * rng.random() ** 2 * draw_normal(rng, shape)
    return normalize_rms(noise)


def add_white_noise(clean: Array, rng: Generator) -> Array:
    """Add white Gaussian noise of one level."""
    return clean + draw_sigma(rng) * draw_normal(rng, clean.shape)


def add_uneven_noise(clean: Array, rng: Generator) -> Array:
    """Add white noise whose level varies with position, brightness and channel, and which need not be Gaussian."""
    noise = draw_normal(rng, clean.shape)
    choice = rng.random()
    if choice < 0.1:
        noise = normalize_rms(rng.random(clean.shape, np.float32) - 0.5)
    elif choice < 0.2:
        noise = normalize_rms(noise * (1 + rng.uniform(0, 0.5) * noise**2))
    if rng.random() < 0.12:
        noise = noise[..., :1]
    noise = noise * _draw_level_map(clean, rng) * np.exp(0.3 * rng.random() * draw_normal(rng, clean.shape[-1:]))
    return clean + 0.8 * draw_sigma(rng) * noise


def add_correlated_noise(clean: Array, rng: Generator) -> Array:
    """Add spatially correlated Gaussian noise."""
    level = draw_log_uniform(rng, 2.5, 40) * (_draw_level_map(clean, rng) if rng.random() < 0.6 else 1)
    return clean + level * _draw_correlated_noise(clean.shape, rng)


def add_photon_noise(clean: Array, rng: Generator) -> tuple[Array, Array]:
    """Count photons, from under 1 to hundreds at white, with gain noise, read noise and detector correlation.

    Returns the expected image, which differs from `clean` where the converter clips, and the noisy one.
    """
    gain = 255 / draw_log_uniform(rng, 2, 600)
    expected = (clean - (clean.min() * rng.random() if rng.random() < 0.6 else 0)).clip(0) / gain
    counts = rng.poisson(expected).astype(np.float32)
    noise = counts - expected
    if rng.random() < 0.55:  # the gain of a photomultiplier varies from photon to photon
        shape = draw_log_uniform(rng, 1.5, 30)
        noise = rng.standard_gamma(counts * shape, dtype=np.float32) / shape - expected
    choice = rng.random()
    if choice < 0.2:  # a scanning detector's bandwidth
        noise = blur_image(noise, rng.uniform(0.3, 0.9), 0.1)
    elif choice < 0.42:
        noise = _correlate_noise(noise, rng)
    read_noise = _draw_correlated_noise(clean.shape, rng) if rng.random() < 0.3 else draw_normal(rng, clean.shape)
    noise = gain * (noise + draw_log_uniform(rng, 0.02, 3) * min(1, 10 / gain) * read_noise)
    if clean.max() > 500 or rng.random() < 0.4:
        return clean, clean + noise
    noisy = (clean + noise).clip(0, 255).round()
    sigma = np.sqrt((expected + 0.05) * float(np.mean(noise**2) / np.mean(expected + 0.05)))
    excess = (clean - 255) / sigma
    saturation_loss = sigma * (excess * ndtr(excess) + np.exp(-np.square(excess.clip(-9, 9)) / 2) * 0.3989)
    return clean - saturation_loss + np.mean((-clean - noise).clip(0)), noisy


def add_speckle(clean: Array, rng: Generator) -> Array:
    """Multiply by the intensity or the amplitude of 1 to 30 looks of coherent imaging."""
    looks = max(1, draw_log_uniform(rng, 0.6, 30))
    speckle = rng.standard_gamma(looks, clean.shape, np.float32) ** float(rng.choice([1, 0.5], p=[0.7, 0.3]))
    if rng.random() < 0.4:
        speckle = blur_image(speckle, rng.uniform(0.4, 1.3), rng.uniform(0.4, 1))
    return clean * (speckle / speckle.mean())


def add_impulses(image: Array, rng: Generator) -> Array:
    """Add salt-and-pepper noise, random-valued impulses, or hot and dead pixels."""
    shape = image.shape if rng.random() < 0.5 else (*image.shape[:2], 1)
    uniform = rng.random(shape, np.float32)
    choice = rng.random()
    if choice < 0.55:
        values = 255 * rng.integers(0, 2, shape) if choice < 0.45 else rng.integers(0, 256, shape)
        return np.where(uniform < draw_log_uniform(rng, 0.003, 0.25), values.astype(np.float32), image)
    density = draw_log_uniform(rng, 2e-4, 0.01)
    image = image + (uniform < density) * (rng.uniform(0.2, 1, shape) * draw_log_uniform(rng, 80, 500)).astype(
        np.float32
    )
    return image * (uniform < 1 - density * (rng.random() < 0.3))


def add_stripes(image: Array, sigma: float, rng: Generator) -> Array:
    """Add the offsets of row amplifiers, and sometimes of column amplifiers, in proportion to the noise's `sigma`."""
    channel_count = 1 if rng.random() < 0.7 else image.shape[-1]
    offsets = draw_normal(rng, (len(image), 1, channel_count))
    if rng.random() < 0.2:
        offsets = normalize_rms(offsets * (rng.random(offsets.shape) < rng.uniform(0.03, 0.3))) / 2
    if rng.random() < 0.2:
        offsets = offsets + rng.random() * draw_normal(rng, (1, len(image), channel_count))
    return image + min(20, max(sigma, 3) * draw_log_uniform(rng, 0.15, 3)) * offsets


def draw_mask(side: int, rng: Generator) -> Array:
    """Return where a border, a field stop or a painted rectangle covers the image, shape (side, side, 1)."""
    rows, columns = np.indices((side, side, 1))[:2] - rng.uniform(0, side, (2, 1, 1, 1))
    choice = rng.random()
    if choice < 0.3:
        return np.hypot(rows, columns) > side * rng.uniform(0.6, 0.9)
    if choice < 0.6:
        return (np.abs(rows) < rng.uniform(8, 70)) & (np.abs(columns) < rng.uniform(8, 70))
    mask = np.pad(np.zeros((side, side, 1), bool), ((80, 80), (80, 80), (0, 0)), constant_values=True)
    return crop_image(mask, side, rng)
