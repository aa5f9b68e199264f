"""Clean scenes of shape (SIZE, SIZE, 3) on the 0..255 scale: augmented photographs and synthetic content."""

import string
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from circlet.utils.types import Array
from training.images.filters import (
    Generator,
    blur_image,
    crop_image,
    draw_log_uniform,
    draw_power_law_field,
    draw_smooth_field,
    normalize_rms,
    resize_image,
)

SIZE = 256
FONT_PATHS = [
    path
    for pattern in ("DejaVuSans*.ttf", "DejaVuSerif*.ttf", "STIXGeneral*.ttf", "cmr10.ttf", "cmss10.ttf")
    for path in sorted(Path(matplotlib.get_data_path(), "fonts/ttf").glob(pattern))
    if "Display" not in path.name
]
ALPHABET = list(4 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ".,-():_|" + 25 * " ")


class Photos:
    """The training photographs, of SIZE x SIZE pixels. Detailed ones are drawn more often."""

    def __init__(self, directory: Path) -> None:
        paths = sorted(path for path in directory.iterdir() if path.suffix in (".png", ".webp"))
        self.images = [np.array(Image.open(path).convert("RGB")) for path in paths]
        detail = np.array([np.abs(np.diff(image[::4, :, 1].astype(np.float32))).mean() for image in self.images])
        self.probabilities = np.sqrt(detail + 0.5) / np.sqrt(detail + 0.5).sum()

    def draw(self, rng: Generator) -> Array:
        """Return a random photograph as uint8, in a random orientation."""
        return np.rot90(self.images[rng.choice(len(self.images), p=self.probabilities)], int(rng.integers(4)))


def render_photo(photos: Photos, rng: Generator) -> Array:
    """Draw a photograph at a random scale, rotation, tone curve and saturation."""
    image: Array = photos.draw(rng).astype(np.float32)
    choice = rng.random()
    if choice < 0.3:
        mosaic = np.vstack([np.hstack([photos.draw(rng) for _ in range(2)]) for _ in range(2)])
        window = crop_image(mosaic, int(SIZE * rng.uniform(1.05, 1.6)), rng).astype(np.float32)
        image = resize_image(window, SIZE, int(rng.choice([cv2.INTER_AREA, cv2.INTER_CUBIC], p=[0.6, 0.4])))
    elif choice < 0.5:
        rotation = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), rng.uniform(-45, 45), rng.uniform(0.95, 1.4))
        image = cv2.warpAffine(image, rotation, (SIZE, SIZE), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    image = image.clip(0, 255)
    if rng.random() < 0.4:
        image = 255 * (image / 255) ** np.float32(np.exp(rng.normal(0, 0.3)))
    if rng.random() < 0.25:
        image = image[..., rng.permutation(3)]
    if rng.random() < 0.3:
        gray = image.mean(-1, keepdims=True)
        image = (gray + (image - gray) * rng.uniform(0.4, 1.8)).clip(0, 255)
    if rng.random() < 0.25:
        contrast = rng.uniform(0.45, 1)
        image = image * contrast + rng.uniform(0, 255 * (1 - contrast))
    return np.ascontiguousarray(image)


def _render_grating(rows: Array, columns: Array, max_frequency: float, rng: Generator) -> Array:
    """Return stripes or a weave with values from -1 to 1, bent as on cloth."""
    angle = rng.uniform(0, np.pi) if rng.random() < 0.8 else rng.normal(0, 0.03)
    frequency = draw_log_uniform(rng, max_frequency / 10, max_frequency)
    along = columns * float(np.cos(angle)) + rows * float(np.sin(angle))
    across = rows * float(np.cos(angle)) - columns * float(np.sin(angle))
    wave = np.sin(frequency * (along + rng.uniform(0, 14) * np.sin((across + 0.4 * along) / rng.uniform(30, 150))))
    if rng.random() < 0.35:
        wave = wave + np.sin(frequency * rng.uniform(0.4, 1.2) * across)
    return np.tanh(rng.uniform(0.7, 4) * wave)[..., None]


def render_shapes(photos: Photos, rng: Generator) -> Array:
    """Draw occluding disks and polygons, filled with flat color, gratings or photographs (a dead-leaves scene)."""
    side = 2 * SIZE
    canvas = resize_image(photos.draw(rng), side, cv2.INTER_CUBIC).astype(np.float32)
    palette = photos.draw(rng).reshape(-1, 3)
    grid = np.arange(side, dtype=np.float32)
    for radius in np.sort(1 / rng.uniform(1 / 300, 1 / rng.uniform(15, 90), rng.integers(6, 70)))[::-1]:
        angles = np.sort(rng.uniform(0, 2 * np.pi, 4)) if rng.random() < 0.6 else np.linspace(0, 2 * np.pi, 48)
        points = (rng.uniform(0, side, 2) + radius * np.c_[np.cos(angles), np.sin(angles)]).astype(np.int32)
        left, top = points.min(0).clip(0, side - 1)
        right, bottom = points.max(0).clip(0, side - 1) + 1
        region = canvas[top:bottom, left:right]
        mask = cv2.fillPoly(np.zeros(region.shape[:2], np.uint8), [points - [left, top]], (1,))
        fill = palette[rng.integers(len(palette))].astype(np.float32)
        if rng.random() < 0.5:
            fill = fill + rng.uniform(5, 60) * _render_grating(grid[top:bottom, None], grid[left:right], 1.3, rng)
        np.copyto(region, fill, where=mask[..., None] > 0)
    return resize_image(blur_image(canvas, rng.uniform(0.3, 1.3)), SIZE, cv2.INTER_AREA).clip(0, 255)


def render_texture(photos: Photos, rng: Generator) -> Array:
    """Draw a fine, even texture that fills the frame, as gravel, grass, cloth or stone does."""
    choice = rng.random()
    if choice < 0.45:  # photographs with their local contrast equalized
        image = render_photo(photos, rng)
        detail = image - blur_image(image, rng.uniform(2, 10))
        local_rms = np.sqrt(blur_image(np.square(detail[..., 1:2]), rng.uniform(3, 8)) + 20)
        texture = detail / local_rms + rng.uniform(0.2, 0.6) * draw_power_law_field(rng, rng.uniform(0.9, 1.4), SIZE)
    elif choice < 0.7:  # grains or fibers
        canvas = np.zeros((2 * SIZE, 2 * SIZE, 1), np.float32)
        length = draw_log_uniform(rng, 1, 30)
        thickness = int(draw_log_uniform(rng, 2, 12))
        count = min(5000, int(2 * canvas.size / (thickness * (thickness + length))))
        starts = rng.uniform(0, 2 * SIZE, (count, 2))
        ends = starts + length * rng.normal(size=(count, 2)) * [1, rng.uniform(0.1, 1)]
        for segments in np.array_split(np.stack([starts, ends], 1).astype(np.int32), 100):
            cv2.polylines(canvas, list(segments), False, (rng.normal(),), thickness)
        texture = resize_image(blur_image(canvas, rng.uniform(0.4, 1.2)), SIZE, cv2.INTER_AREA)
    elif choice < 0.85:
        grid = np.arange(SIZE, dtype=np.float32)
        texture = _render_grating(grid[:, None], grid, 2.6, rng) * (1 + 0.3 * draw_power_law_field(rng, 1.2, SIZE))
    else:
        field = draw_power_law_field(rng, rng.uniform(0.9, 1.6), SIZE)
        texture = np.abs(field) - 0.8 if rng.random() < 0.5 else np.sinh(0.7 * field)
    texture = normalize_rms(texture) + rng.uniform(0, 0.5) * draw_power_law_field(rng, rng.uniform(1, 2), SIZE)
    color = rng.uniform(70, 180) + rng.normal(0, 20, 3)
    return (color + rng.uniform(10, 50) * texture * rng.uniform(0.8, 1, 3)).clip(0, 255).astype(np.float32)


@cache
def _load_font(index: int, height: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_PATHS[index], height, layout_engine=ImageFont.Layout.BASIC)


def render_text(photos: Photos, rng: Generator) -> Array:
    """Draw text, rules and plots: scanned on paper, or as a screenshot with panels and thumbnails."""
    is_screenshot = rng.random() < 0.65
    background = rng.integers(180, 256, 3) if rng.random() < 0.7 else rng.integers(0, 70, 3)
    image = np.full((SIZE, SIZE, 3), background, np.uint8)
    for _ in range(rng.integers(0, 14) if is_screenshot else 0):
        top, left = rng.integers(0, SIZE, 2)
        panel = image[top : top + rng.integers(8, 180), left : left + rng.integers(8, 180)]
        rows, columns = np.indices(panel.shape[:2])
        colors = rng.integers(0, 256, 3) + rng.integers(-1, 2, (2, 1)) * rng.integers(0, 128)
        period = rng.choice([1, 1, 2, 3, 4, 8])
        patterns = [
            colors[0],
            colors[(rows // period + columns // period) % 2],
            colors[np.minimum(rows % (period + 1), columns % (period + 1)).clip(max=1)],
            colors[0] + np.expand_dims(rows, -1) * rng.normal(0, 0.7),
            photos.draw(rng)[rows // period * rng.integers(1, 3) % SIZE, columns // period],
        ]
        panel[:] = np.clip(patterns[rng.choice(5, p=[0.35, 0.15, 0.1, 0.15, 0.25])], 0, 255)
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    draw.fontmode = "1" if is_screenshot and rng.random() < 0.2 else "L"
    top = -4
    while top < SIZE:
        height = int(draw_log_uniform(rng, 8, 36))
        font = _load_font(rng.integers(len(FONT_PATHS)), height)
        ink = 255 - background + rng.integers(-60, 60, 3)
        color = tuple(
            (background + (ink - background) * min(1, rng.uniform(0.15, 2))).clip(0, 255).astype(int).tolist()
        )
        for _ in range(rng.integers(1, 7)):
            characters = "".join(rng.choice(ALPHABET, min(int(rng.integers(5, 120)), 560 // height)))
            draw.text((int(rng.integers(-9, 20)), top), characters, color, font)
            top += int(1.25 * height)
        top += int(rng.exponential(15))
        draw.line([tuple(point) for point in rng.integers(0, SIZE, (2, 2)).tolist()], color)
        draw.rectangle(np.sort(rng.integers(0, SIZE, (2, 2)), 0).ravel().tolist(), outline=color)
        draw.point(rng.integers(0, SIZE, 2 * rng.integers(0, 4)).tolist(), color)
    image = np.array(canvas, np.float32)
    if is_screenshot:
        return image
    paper = 1 + rng.uniform(0, 0.03) * draw_power_law_field(rng, rng.uniform(0.9, 1.8), SIZE)
    return (blur_image(image, rng.uniform(0.3, 1.1)) * paper).clip(0, 255)


def render_dither(photos: Photos, rng: Generator) -> Array:
    """Draw a photograph with few colors: error diffusion, an ordered dither or a printer's halftone screen."""
    image = render_photo(photos, rng)
    choice = rng.random()
    if choice < 0.35:
        picture = Image.fromarray(image.astype(np.uint8))
        if rng.random() < 0.5:
            return np.array(picture.convert("1").convert("RGB"), np.float32)
        return np.array(picture.quantize(int(draw_log_uniform(rng, 2, 64))).convert("RGB"), np.float32)
    if choice < 0.65:
        matrix = np.kron(np.ones((2, 2)), [[0, 8], [12, 4]]) + np.kron([[0, 2], [3, 1]], np.ones((2, 2)))
        step = 255 / rng.integers(1, 8)
        return (np.floor(image / step + np.tile(matrix / 16, (SIZE // 4,) * 2)[..., None]) * step).astype(np.float32)
    rows, columns = np.indices((SIZE, SIZE))[..., None] * rng.uniform(0.7, 2.2)
    angles = rng.uniform(0, np.pi, rng.choice([1, 3]))
    screen = np.cos(rows * np.cos(angles) + columns * np.sin(angles)) + np.cos(
        rows * np.sin(angles) - columns * np.cos(angles)
    )
    return (blur_image(image, 1) + rng.uniform(5, 50) * screen).clip(0, 255).astype(np.float32)


def render_cells(photos: Photos, rng: Generator) -> Array:
    """Draw filaments, vesicles, membranes and textured bodies on a dark field, under a microscope's PSF."""
    side = 2 * SIZE
    canvas = np.zeros((side, side, 1), np.float32)
    direction = rng.uniform(0, 7)
    disorder = draw_log_uniform(rng, 0.1, 3)
    length = int(draw_log_uniform(rng, 3, 90))
    thickness = rng.integers(1, 6)
    for _ in range(int(draw_log_uniform(rng, 100, 7000) / length) if rng.random() < 0.7 else 0):
        angles = rng.normal(direction, disorder) + np.cumsum(
            rng.normal(0, rng.uniform(0.01, 2.5 / length + 0.05), length)
        )
        path = rng.uniform(0, side, 2) + np.cumsum(5 * np.c_[np.cos(angles), np.sin(angles)], 0)
        cv2.polylines(
            canvas, [path.astype(np.int32)], False, (rng.lognormal(0, 0.6),), int(thickness + rng.integers(2))
        )
    for _ in range(int(draw_log_uniform(rng, 3, 500)) if rng.random() < 0.6 else 0):
        radius = int(rng.integers(0, 4) if rng.random() < 0.93 else rng.integers(4, 20))
        center = rng.integers(0, side, 2).tolist()
        cv2.circle(canvas, center, radius, (rng.exponential(3 / (1 + radius) + 0.3),), -1)
    image = resize_image(canvas, SIZE, cv2.INTER_AREA)
    texture = np.exp(rng.uniform(0.05, 0.5) * draw_power_law_field(rng, rng.uniform(0.8, 1.7), SIZE))
    field = draw_smooth_field(rng, int(draw_log_uniform(rng, 3, 22)), SIZE) - rng.uniform(-0.5, 1.2)
    bodies = np.clip(0.5 + field * draw_log_uniform(rng, 2, 30), 0, 1)
    if rng.random() < 0.5:
        image = image * (bodies + 0.1 * rng.random())
    if rng.random() < 0.25:
        image = image + 4 * rng.random() * bodies * (1 - bodies)
    image = (image + draw_log_uniform(rng, 0.02, 1.5) * bodies) * texture
    haze = draw_log_uniform(rng, 0.03, 1.5) * blur_image(image, rng.uniform(3, 10))
    image = blur_image(image, draw_log_uniform(rng, 0.6, 2.6)) + haze
    image = image * (rng.uniform(60, 300) / (np.quantile(image[::2, ::2], 0.998) + 1e-6)) + draw_log_uniform(
        rng, 0.1, 25
    )
    return (image * rng.uniform(0.5, 1, 3)).astype(np.float32)


def render_stars(photos: Photos, rng: Generator) -> Array:
    """Draw stars or beads with power-law fluxes: sparse to confusion-limited, often undersampled, far above 255."""
    side = 2 * SIZE
    is_crowded = rng.random() < 0.7
    count = int(draw_log_uniform(rng, *((3000, 120_000) if is_crowded else (10, 3000))))
    fluxes = (1 + rng.pareto(rng.uniform(0.9, 2), count)).clip(max=np.exp(rng.uniform(3, 6)))
    positions = rng.integers(0, side, (2, count))
    canvas = np.bincount(positions[0] * side + positions[1], fluxes, side**2).astype(np.float32).reshape(side, side, 1)
    cloud = draw_smooth_field(rng, int(rng.integers(3, 20)), side)
    canvas *= np.exp(0.5 * rng.random() * cloud)
    width = draw_log_uniform(rng, 0.55, 3.5 if is_crowded else 5.5)
    blurred = blur_image(canvas, width) + rng.uniform(0, 0.5) * blur_image(canvas, 2.5 * width)
    blurred = blurred * (2 * np.pi * width**2 * draw_log_uniform(rng, 7, 400)) + 8 * rng.random() ** 2 * np.exp(
        0.6 * cloud
    )
    gray = resize_image(blurred, SIZE, cv2.INTER_AREA)
    return (gray * rng.uniform(0.8, 1, 3) + rng.uniform(0, 20)).astype(np.float32)


def render_background(photos: Photos, rng: Generator) -> Array:
    """Draw an empty or smoothly shaded field, in which anything that a model outputs is invented."""
    shading = draw_smooth_field(rng, int(rng.integers(2, 7)), SIZE) * (
        draw_log_uniform(rng, 1, 50) * (rng.random() < 0.7)
    )
    return (rng.uniform(20, 200, 3) + shading).clip(0, 255).astype(np.float32)
