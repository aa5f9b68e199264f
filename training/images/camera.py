"""A camera's noise: shot and read noise on a Bayer sensor, through the image signal processor."""

from collections.abc import Callable

import cv2
import numpy as np

from circlet.cascade.context_descriptor import OPPONENT_AXES
from circlet.utils.types import Array
from training.images.filters import Generator, blur_image, draw_log_uniform, draw_normal, normalize_rms, sharpen_image

YCC_FROM_RGB = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)


def _draw_developed_noise(clean: Array, rng: Generator) -> Array:
    """Return sensor noise of unit RMS after demosaicing, white balance, the color matrix and the tone curve's slope."""
    linear = ((clean.clip(0) + 14) / 269) ** 2.2
    gains = np.array([rng.uniform(1.1, 2.5), 1, rng.uniform(1.1, 2.5)], np.float32)
    white = draw_normal(rng, (*clean.shape[:2], 1))
    if rng.random() < 0.25:  # read noise has heavy tails
        white = normalize_rms(white * (1 + rng.uniform(0, 0.15) * white**2))
    mosaic = (32768 + 3000 * white).clip(0, 65535).astype(np.uint16)
    method = cv2.COLOR_BayerBG2RGB if rng.random() < 0.3 else cv2.COLOR_BayerBG2RGB_EA
    noise = (cv2.cvtColor(mosaic, method).astype(np.float32) - 32768) / 3000
    if rng.random() < 0.7:  # gradient-corrected demosaicing shares the fine detail between the channels
        width = rng.uniform(0.7, 1.3)
        noise = blur_image(noise, width) + rng.uniform(0.4, 1.2) * (white - blur_image(white, width))
    noise = noise * np.sqrt(linear * gains + draw_log_uniform(rng, 1e-3, 0.1) * gains**2)
    mixing = rng.uniform(0, 0.9) * rng.dirichlet([2, 5, 2], 3) * (1 - np.eye(3))
    noise = cv2.transform(noise, np.diag(1 + mixing.sum(1)) - mixing)
    slope = (linear + draw_log_uniform(rng, 0.002, 0.05)) ** -rng.uniform(0.45, 0.8)
    shoulder = ((265 - clean) / rng.uniform(15, 120)).clip(0.15, 1)
    return normalize_rms(noise * slope * shoulder)


def _draw_noise_reduction(sigma: float, scale_count: int, rng: Generator) -> Callable[[Array], Array]:
    """Return a random edge-preserving filter for noise of about `sigma`: coring or local Wiener gains on a pyramid."""
    thresholds = sigma * draw_log_uniform(rng, 0.5, 3) * rng.uniform(0.25, 0.65) ** np.arange(scale_count)
    residual_gains = rng.uniform(0.05, 0.6) ** (rng.uniform(0.3, 1) ** np.arange(scale_count))
    is_coring = rng.random() < 0.5
    width = rng.uniform(0.7, 1.3)

    def reduce_noise(image: Array) -> Array:
        result = np.zeros_like(image)
        for index, (threshold, gain) in enumerate(zip(thresholds.tolist(), residual_gains.tolist(), strict=True)):
            coarse = blur_image(image, width * 1.8**index)
            detail = image - coarse
            energy = np.square(detail) if is_coring else blur_image(np.square(detail), 1.2 + index)
            result += detail * (gain + (1 - gain) * energy / (energy + threshold**2))
            image = coarse
        return result + image

    return reduce_noise


def add_camera_noise(clean: Array, rng: Generator) -> Array:
    """Add the noise that is left after in-camera noise reduction and sharpening.

    Noise reduction cleans flat regions and spares edges and texture, so what it leaves depends on the scene. The half
    difference of its results for opposite noise is that residue, without the filter's effect on the scene itself.
    """
    rgb = np.ascontiguousarray(np.broadcast_to(clean, (*clean.shape[:2], 3)))
    target_sigma = draw_log_uniform(rng, 2.2, 22) if rng.random() < 0.6 else rng.uniform(3, 10)
    to_ycc = YCC_FROM_RGB if rng.random() < 0.8 else (OPPONENT_AXES.T / np.sqrt(3)).astype(np.float32)
    scene = cv2.transform(rgb, to_ycc)
    noise = cv2.transform(_draw_developed_noise(rgb, rng), to_ycc) * (target_sigma * rng.uniform(1, 2.5))
    planes = []
    for channels, probability, max_scale_count in ((slice(0, 1), 0.65, 2), (slice(1, 3), 0.6, 4)):
        plane = np.ascontiguousarray(noise[..., channels])
        if rng.random() < probability:
            reduce_noise = _draw_noise_reduction(float(plane.std()), int(rng.integers(1, max_scale_count + 1)), rng)
            plane = (reduce_noise(scene[..., channels] + plane) - reduce_noise(scene[..., channels] - plane)) / 2
        planes.append(plane)
    luma, chroma = planes
    if rng.random() < 0.7:
        width = draw_log_uniform(rng, 0.6, 4)
        chroma = blur_image(chroma, width) * width ** rng.uniform(0, 0.9)
    if rng.random() < 0.6:
        luma = blur_image(luma, rng.uniform(0.4, 1.1))
    if rng.random() < 0.55:
        luma = sharpen_image(luma, rng.uniform(0.3, 2.5), rng.uniform(0.7, 2))
    noise = cv2.transform(np.concatenate([luma, chroma], -1), np.linalg.inv(to_ycc)) if clean.shape[-1] == 3 else luma  # type: ignore[assignment]
    return clean + target_sigma * normalize_rms(noise)
