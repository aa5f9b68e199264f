"""Synthetic training volumes: cells, fibers, grains and textures, at a random slice spacing."""

import numpy as np
import scipy.fft
from scipy import ndimage

SHAPE = (24, 48, 48)


def _draw_field(width: float, spacing: float, rng: np.random.Generator, slope: float = 0.0) -> np.ndarray:
    """Draw a Gaussian field of unit variance with grains of about `width`, in slices `spacing` pixels apart.

    With a `slope`, its spectrum falls as that power of frequency instead, as that of a rough texture does.
    """
    axes = np.fft.fftfreq(SHAPE[0]) / spacing, np.fft.fftfreq(SHAPE[1]), np.fft.rfftfreq(SHAPE[2])
    skew = np.eye(3) + rng.normal(0, rng.choice([0.05, 0.4]), (3, 3))
    radius = 2 * np.pi * width * np.linalg.norm(np.stack(np.meshgrid(*axes, indexing="ij"), -1) @ skew, axis=-1)
    response = (1 + radius**2) ** (-slope / 2) if slope else np.exp(-(radius**2) / 2)
    field = scipy.fft.irfftn(scipy.fft.rfftn(rng.standard_normal(SHAPE)) * response, SHAPE)
    return (field - field.mean()) / (field.std() + 1e-9)


def _draw_occupancy(spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Draw the occupancy, from 0 to 1, of blobs, membranes, fibers or spots."""
    width = np.exp(rng.uniform(np.log(2), np.log(9)))
    field = _draw_field(width, spacing, rng)
    match rng.choice(4, p=[0.55, 0.15, 0.15, 0.15]):
        case 0:
            signed_distance = width * (field - rng.uniform(-0.7, 1.2))
        case 1:
            signed_distance = rng.uniform(0.3, 1.5) - width * np.abs(field - rng.uniform(0, 1.5))
        case 2:
            signed_distance = rng.uniform(0.7, 2) - width * np.hypot(field, _draw_field(width, spacing, rng))
        case _:
            signed_distance = 2 * (_draw_field(width / 3, spacing, rng) - rng.uniform(1.8, 2.8))
    return np.clip(0.5 + signed_distance * rng.uniform(0.5, 1.5), 0, 1)


def render_volume(rng: np.random.Generator) -> np.ndarray:
    """Draw a float32 volume with values of about 0 to 255, shape (*SHAPE, 1)."""
    spacing = np.exp(rng.uniform(np.log(0.8), np.log(4))) if rng.random() < 0.6 else 1.0

    def draw_material() -> np.ndarray:
        texture = _draw_field(
            np.exp(rng.uniform(0, 2.3)), spacing, rng, rng.choice([0, rng.uniform(1.5, 3)], p=[0.2, 0.8])
        )
        return rng.uniform(10, 220) * np.exp(texture * rng.uniform(0, 0.55) ** 1.5).clip(0, 2.5)

    result = draw_material() * rng.uniform(0.1, 1)
    for _ in range(rng.integers(1, 5)):
        result += _draw_occupancy(spacing, rng) * (draw_material() - result)
    blur = rng.uniform(0.2, 1.2)
    result = ndimage.gaussian_filter(result, (blur * rng.uniform(1, 3) / spacing, blur, blur), mode="wrap")
    grain = rng.standard_normal(SHAPE) * rng.uniform(0, 1.7) ** 2  # real specimens have detail down to one voxel
    return (result + grain)[..., None].astype(np.float32)
