"""Small image operations and random draws that the simulations share. Images are float32 (height, width, channels)."""

import cv2
import numpy as np

from circlet.utils.types import Array

Generator = np.random.Generator


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_normal(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Draw unit white Gaussian noise as float32."""
    return rng.standard_normal(shape, np.float32)


def draw_smooth_field(rng: Generator, knot_count: int, side: int) -> Array:
    """Draw a field of about unit variance, shape (side, side, 1), that interpolates a square grid of knots."""
    return resize_image(draw_normal(rng, (knot_count, knot_count, 1)), side, cv2.INTER_CUBIC)


def draw_power_law_field(rng: Generator, slope: float, side: int) -> Array:
    """Draw a Gaussian field of unit variance, shape (side, side, 1), whose amplitude falls as frequency**-slope."""
    skew = np.eye(2) + rng.normal(0, rng.choice([0.05, 0.4]), (2, 2))
    rows = np.fft.fftfreq(side)[:, None]
    columns = np.fft.rfftfreq(side)
    radius = np.hypot(skew[0, 0] * rows + skew[0, 1] * columns, skew[1, 0] * rows + skew[1, 1] * columns)
    return normalize_rms(filter_image(draw_normal(rng, (side, side, 1)), (radius + 0.01) ** -slope * (radius > 0)))


def filter_image(image: Array, response: Array) -> Array:
    """Multiply the real DFT of `image` by `response`, of shape (height, width // 2 + 1)."""
    spectrum = np.fft.rfft2(image, axes=(0, 1)) * response[..., None].astype(np.float32)
    return np.fft.irfft2(spectrum, image.shape[:2], axes=(0, 1))


def blur_image(image: Array, sigma_x: float, sigma_y: float | None = None) -> Array:
    """Apply a Gaussian filter."""
    return cv2.GaussianBlur(image, (0, 0), sigma_x, sigmaY=sigma_y or sigma_x).reshape(image.shape)


def sharpen_image(image: Array, amount: float, sigma: float) -> Array:
    """Apply an unsharp mask."""
    return image + np.float32(amount) * (image - blur_image(image, sigma))


def resize_image(image: Array, side: int, interpolation: int) -> Array:
    """Resample a square image to `side` pixels."""
    return cv2.resize(image, (side, side), interpolation=interpolation).reshape(side, side, -1)


def crop_image(image: Array, side: int, rng: Generator) -> Array:
    """Cut a random square from a square image."""
    top, left = rng.integers(0, len(image) - side + 1, 2)
    return np.ascontiguousarray(image[top : top + side, left : left + side])


def normalize_rms(values: Array) -> Array:
    """Scale `values` to a root mean square of 1."""
    return values / np.float32(np.sqrt(np.mean(np.square(values))) + 1e-9)


def quantize_image(image: Array) -> Array:
    """Round and clip to the values of 8 bits."""
    return image.round().clip(0, 255)


def compress_image(image: Array, quality: float, rng: Generator) -> Array:
    """Encode and decode with JPEG, at a random chroma subsampling; sometimes with WebP instead."""
    pixels = quantize_image(image[..., ::-1]).astype(np.uint8)
    if rng.random() < 0.04:
        encoded = cv2.imencode(".webp", pixels, [cv2.IMWRITE_WEBP_QUALITY, int(quality)])[1]
    else:
        samplings = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{name}") for name in (420, 422, 444)]
        sampling = int(rng.choice(samplings, p=[0.45, 0.35, 0.2]))
        options = [cv2.IMWRITE_JPEG_QUALITY, int(quality), cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
        encoded = cv2.imencode(".jpg", pixels, options)[1]
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR if image.shape[-1] == 3 else cv2.IMREAD_GRAYSCALE)
    return np.asarray(decoded).reshape(image.shape)[..., ::-1].astype(np.float32)
