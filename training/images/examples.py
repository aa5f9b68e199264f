"""Training examples: a scene, a kind of noise, and the descriptor that the model will see."""

from typing import NamedTuple

import cv2
import numpy as np

from circlet.cascade.context_descriptor import OPPONENT_AXES, describe_image
from circlet.cascade.context_model import Expert
from circlet.utils.types import Array
from training.images import degradation, scenes
from training.images.camera import add_camera_noise
from training.images.filters import (
    Generator,
    blur_image,
    compress_image,
    crop_image,
    draw_log_uniform,
    draw_normal,
    draw_smooth_field,
    normalize_rms,
    quantize_image,
    resize_image,
    sharpen_image,
)
from training.images.scenes import SIZE, Photos

KINDS = ("none", "white", "uneven", "correlated", "camera", "photon", "jpeg", "speckle")
# Each scene's weight, and the weights of KINDS within it.
SCENES = {
    scenes.render_photo: (70, [17, 3, 3, 4, 34, 5, 12, 1]),
    scenes.render_shapes: (3, [5, 20, 3, 4, 14, 2, 12, 1]),
    scenes.render_texture: (4.5, [60, 10, 3, 3, 14, 3, 5, 0]),
    scenes.render_text: (4, [36, 10, 3, 5, 16, 2, 14, 0]),
    scenes.render_dither: (0.6, [70, 5, 0, 0, 15, 0, 0, 0]),
    scenes.render_cells: (7.5, [3, 4, 3, 12, 2, 66, 0, 2]),
    scenes.render_stars: (10, [12, 28, 3, 22, 0, 30, 0, 0]),
    scenes.render_background: (1, [5, 15, 5, 20, 15, 20, 2, 3]),
}
COLOR_PROBABILITIES = {"white": 0.3, "camera": 0.9, "photon": 0.12, "speckle": 0.1, "jpeg": 0.4}
SOFT_PROBABILITIES = {"white": 0.15, "camera": 0.75, "photon": 0.6, "correlated": 0.55, "jpeg": 0.3}
MAX_VALUE = 3e3  # in units of the scale; float16 resolves the noise up to here
NEGLIGIBLE_VARIANCE = 0.4  # on the 0..255 scale


EXPERT_BY_KIND = {
    "white": Expert.WHITE,
    "correlated": Expert.CORRELATED,
    "camera": Expert.CORRELATED,
    "none": Expert.NOISELESS,
    "jpeg": Expert.NOISELESS,
}


class Example(NamedTuple):
    """`planes` (6, SIZE, SIZE) holds three clean planes and their noise, in units of the scale; gray ones use one each.

    `labels` holds the expert, the log of the noise's level, and the error variance that is too small to matter.
    """

    planes: Array
    descriptor: Array
    labels: Array


def draw_example(photos: Photos, rng: Generator) -> Example:
    """Draw one example."""
    scene_weights = np.array([weight for weight, _ in SCENES.values()])
    render_scene = list(SCENES)[rng.choice(len(SCENES), p=scene_weights / scene_weights.sum())]
    kind_weights = np.array(SCENES[render_scene][1])
    kind = KINDS[rng.choice(len(KINDS), p=kind_weights / kind_weights.sum())]
    clean = render_scene(photos, rng)
    is_photo = render_scene is scenes.render_photo
    if is_photo or (kind == "camera" and render_scene is not scenes.render_background):
        clean = _vary_sharpness(clean, kind, rng)
    if rng.random() >= COLOR_PROBABILITIES.get(kind, 0.45):
        clean = _convert_to_gray(clean, is_photo and kind in ("none", "uneven", "photon"), rng)
    if is_photo:
        clean = _vary_exposure(clean, kind, rng)
    clean, noisy = _add_noise(clean, kind, rng)
    expert = EXPERT_BY_KIND.get(kind, Expert.SIGNAL_DEPENDENT)
    if render_scene is scenes.render_stars:
        noisy = clean + (noisy - clean) * rng.uniform(0.1, 1)
    if kind != "jpeg" and render_scene not in (scenes.render_text, scenes.render_dither):
        if rng.random() < {"none": 0.1, "camera": 0.02, "white": 0.04}.get(kind, 0.08):
            noisy = degradation.add_impulses(noisy, rng)
            expert = Expert.SIGNAL_DEPENDENT
        if rng.random() < {"none": 0.02, "camera": 0.015, "white": 0.04}.get(kind, 0.07):
            noisy = degradation.add_stripes(noisy, float((noisy - clean).std()), rng)
            expert = Expert.SIGNAL_DEPENDENT
    if kind not in ("jpeg", "none", "photon") and clean.max() <= 255:
        if rng.random() < {"camera": 0.7, "correlated": 0.25}.get(kind, 0.06):
            noisy = compress_image(noisy, 100 - draw_log_uniform(rng, 1, 40), rng)
            expert = Expert.CORRELATED
        elif rng.random() < (0.25 if kind == "white" else 0.5):
            noisy = quantize_image(noisy)
    if rng.random() < 0.04:
        mask = degradation.draw_mask(SIZE, rng)
        fill = np.float32(rng.choice([0, 255, rng.uniform(0, 255), -9999], p=[0.45, 0.2, 0.2, 0.15]))
        clean = np.where(mask, fill, clean)
        noisy = np.where(mask, fill, noisy)
    return _describe_blind_pair(clean, noisy, expert, rng)


def _vary_sharpness(image: Array, kind: str, rng: Generator) -> Array:
    """Reduced photographs are sharp; cameras and microscopes oversample their optics, and editors sharpen."""
    if rng.random() < SOFT_PROBABILITIES.get(kind, 0.25):
        window = crop_image(image, int(SIZE / draw_log_uniform(rng, 1.1, 3.5)), rng)
        soft = resize_image(window, SIZE, cv2.INTER_CUBIC)
        if rng.random() < 0.3:  # depth of field
            focus = (0.5 + 2 * draw_smooth_field(rng, 3, SIZE)).clip(0, 1)
            soft = soft + focus * (blur_image(soft, rng.uniform(1.5, 5)) - soft)
        if kind == "camera" and rng.random() < 0.5:
            soft = sharpen_image(soft, rng.uniform(0.3, 1.5), rng.uniform(0.8, 2))
        return soft.clip(0, 255)
    if rng.random() < {"none": 0.5, "jpeg": 0.2}.get(kind, 0.1):
        return sharpen_image(image, rng.uniform(0.2, 1.5), rng.uniform(0.6, 1.5)).clip(0, 255)
    return image


def _convert_to_gray(image: Array, may_be_mosaic: bool, rng: Generator) -> Array:
    if may_be_mosaic and rng.random() < 0.07:
        channels = np.tile([[0, 1], [1, 2]], (SIZE // 2, SIZE // 2))[..., None]
        gains = np.array([rng.uniform(0.35, 1), 1, rng.uniform(0.35, 1)], np.float32)
        return np.take_along_axis(image * gains, channels, -1)
    return image @ rng.dirichlet([3, 6, 1.5])[:, None].astype(np.float32)


def _vary_exposure(image: Array, kind: str, rng: Generator) -> Array:
    if kind == "photon" and rng.random() < 0.6:  # a dark field
        image = image if rng.random() < 0.5 else 255 - image
        threshold = float(np.quantile(image[::4, ::4], rng.uniform(0.1, 0.7)))
        return (image - threshold).clip(0) * rng.uniform(0.5, 1.5) + rng.uniform(0.1, 8)
    if kind == "camera" and rng.random() < 0.3:
        return image * rng.uniform(0.4, 1)
    if rng.random() < {"none": 0.6, "jpeg": 0.3}.get(kind, 0):
        # Photographs that count as clean have faint grain, which is part of their look.
        grain = draw_normal(rng, image.shape if rng.random() < 0.3 else (SIZE, SIZE, 1))
        grain = normalize_rms(blur_image(grain, rng.uniform(0.2, 0.55)))
        return (image + rng.uniform(0.5, 4.5) * grain).clip(0, 255)
    return image


def _add_noise(clean: Array, kind: str, rng: Generator) -> tuple[Array, Array]:
    """Return the target and the noisy image."""
    if kind == "none":
        clean = clean.round() if rng.random() < 0.8 else clean
        return clean, clean
    if kind == "photon":
        clean, noisy = degradation.add_photon_noise(clean, rng)
        return (255 - clean, 255 - noisy) if rng.random() < 0.05 else (clean, noisy)
    if kind == "jpeg":
        return clean, compress_image(clean, draw_log_uniform(rng, 6, 30 if rng.random() < 0.4 else 92), rng)
    add_noise = {
        "white": degradation.add_white_noise,
        "uneven": degradation.add_uneven_noise,
        "correlated": degradation.add_correlated_noise,
        "camera": add_camera_noise,
        "speckle": degradation.add_speckle,
    }[kind]
    return clean, add_noise(clean, rng)


def _convert_to_planes(image: Array, axes: Array) -> Array:
    planes = image @ axes.astype(np.float32) if image.shape[-1] == 3 else image
    return np.ascontiguousarray(np.moveaxis(planes, -1, 0), np.float32)


def _pack_example(clean: Array, noise: Array, descriptor: Array, labels: list[float]) -> Example:
    planes = np.zeros((2, 3, SIZE, SIZE), np.float16)
    planes[0, : len(clean)] = clean.clip(-MAX_VALUE, MAX_VALUE)
    planes[1, : len(clean)] = noise.clip(-MAX_VALUE, MAX_VALUE)
    return Example(planes.reshape(6, SIZE, SIZE), descriptor, np.array(labels, np.float32))


def _describe_blind_pair(clean: Array, noisy: Array, expert: Expert, rng: Generator) -> Example:
    axes = OPPONENT_AXES[::-1] if rng.random() < 0.15 else OPPONENT_AXES  # OpenCV's users pass blue first
    clean = _convert_to_planes(clean, axes)
    noisy = _convert_to_planes(noisy, axes)
    if rng.random() < 0.5:
        clean = clean.mT
        noisy = noisy.mT
    side = int(rng.integers(32, 160)) if rng.random() < 0.05 else SIZE  # a small image's descriptor is imprecise
    descriptor, scale, centers = describe_image(noisy[:, None, :side, :side])
    if not scale:
        descriptor, scale, centers = describe_image(noisy[:, None])
    scale = max(scale, 0.02)
    noise = (noisy - clean) / np.float32(scale)
    log_sigma = np.log(np.clip(np.sqrt(np.mean(noise[0] ** 2)), 0.35, 4))
    clean = (clean - centers[:, None, None]) / np.float32(scale)
    return _pack_example(clean, noise, descriptor, [expert, log_sigma, NEGLIGIBLE_VARIANCE / scale**2])
