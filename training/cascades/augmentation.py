"""Data augmentation: random scales, rotations, tone curves and collages."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

SIDE = 128


def read_photos(directory: Path) -> list[np.ndarray]:
    """Return the PNG files in `directory` as uint8 RGB."""
    return [np.asarray(Image.open(path).convert("RGB")) for path in sorted(directory.glob("*.png"))]


def _draw_crop(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a square of `photo` at a random scale and aspect ratio, sometimes rotated."""
    if rng.random() < 0.4:
        rotated = Image.fromarray(photo).rotate(rng.uniform(0, 90), Image.Resampling.BICUBIC)
        inset = round(min(rotated.size) * 0.15)
        photo = np.asarray(rotated)[inset:-inset, inset:-inset]
    extent = np.full(2, SIDE) if rng.random() < 0.25 else SIDE * np.exp(rng.uniform(-0.3, 0.7) + rng.normal(0, 0.12, 2))
    height, width = np.minimum(extent.astype(int), photo.shape[:2])
    top = rng.integers(photo.shape[0] - height + 1)
    left = rng.integers(photo.shape[1] - width + 1)
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in np.unstack(photo, axis=-1)]
    box = (left, top, left + width, top + height)
    resampling = rng.choice([Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
    return np.stack([np.asarray(plane.resize((SIDE, SIDE), int(resampling), box)) for plane in planes], axis=-1)


def _adjust_tone(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gamma, saturation and contrast."""
    image = 255 * (image.clip(0, 255) / 255) ** np.exp(rng.normal(0, 0.25))
    gray = image.mean(axis=-1, keepdims=True)
    image = gray + (image - gray) * rng.uniform(0.5, 1.3)
    gain = np.clip(50 / (gray.std() + 1), 1, 2.5) ** rng.random()
    return (image.mean() + gain * (image - image.mean())).clip(-30, 285)


def _draw_mask(rng: np.random.Generator) -> np.ndarray:
    """Draw a few random polygons, ellipses or bars, with blurred edges."""
    canvas = Image.new("F", (4 * SIDE, 4 * SIDE))
    draw = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(1, 5)):
        points = rng.uniform(-SIDE, 5 * SIDE, (rng.integers(3, 6), 2))
        box = np.sort(points[:2], axis=0).ravel().tolist()
        match rng.integers(4):
            case 0:
                draw.polygon(points.ravel().tolist(), fill=1)
            case 1:
                draw.ellipse(box, fill=1)
            case 2:
                draw.rectangle(box, fill=1)
            case _:
                draw.line(points.ravel().tolist(), fill=1, width=int(rng.integers(3, 30)))
    return ndimage.gaussian_filter(np.asarray(canvas), rng.uniform(1, 4))[2::4, 2::4, None]


def draw_augmented_images(photos: list[np.ndarray], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `count` float32 RGB squares from uint8 RGB `photos`."""

    def draw_image() -> np.ndarray:
        return _adjust_tone(_draw_crop(photos[rng.integers(len(photos))], rng), rng)

    def draw_collage() -> np.ndarray:
        mask = _draw_mask(rng)
        return mask * draw_image() + (1 - mask) * draw_image()

    return [(draw_collage() if rng.random() < 0.2 else draw_image()).astype(np.float32) for _ in range(count)]
