"""Figures of signals: before and after a task, and with anomaly scores.

They are drawn with Pillow: importing Matplotlib takes longer than restoring a preview, and it resamples the pixels.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from circlet.io.output import open_output_path
from circlet.utils.types import Array

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")
_MARGIN = 8
_TITLE_HEIGHT = 24
_FONT_SIZE = 14
_MIN_PANEL_SIDE = 384
_PLOT_WIDTH = 1024
_CURVE_HEIGHT = 120
_SPECTROGRAM_HEIGHT = 200
_FRAME_SECONDS = 0.032
_DYNAMIC_RANGE_DB = 90
_MAX_DISPLAYED_FREQUENCY = 16_000
_BACKGROUND_BRIGHTNESS = 0.7
_MAX_OPACITY = 0.8
_HEAT_COLORS = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)])


def draw_images(before: Array, after: Array, caption: str, value_range: tuple[float, float] | None) -> Image.Image:
    """Draw two (height, width, n_channels) images and their difference side by side, enlarged by an integer factor.

    `value_range` is mapped to black and white. By default it is each channel's range in `after`, without outliers.
    """
    low, high = value_range or np.percentile(_replace_nan(after), [0.1, 99.9], axis=(0, 1))
    residual = np.nan_to_num(before - after)
    changes = np.abs(residual[residual != 0])
    limit = float(np.percentile(changes, 99.5)) if changes.size else 1.0
    panels = {
        f"before: {caption}": _render_image(before, low, high),
        "after": _render_image(after, low, high),
        f"residual: RMS {_compute_rms(residual):.3g}, white is +{limit:.3g}": _render_image(residual, -limit, limit),
    }
    zoom = -(-_MIN_PANEL_SIDE // max(before.shape[:2]))
    size = (before.shape[1] * zoom, before.shape[0] * zoom)
    return _arrange_panels({title: panel.resize(size, Image.Resampling.NEAREST) for title, panel in panels.items()}, 3)


def draw_spectrograms(before: Array, after: Array, sample_rate: int, caption: str) -> Image.Image:
    """Draw the spectrograms of two (n_samples, n_channels) excerpts and of their difference, on one color scale."""
    signals = [np.nan_to_num(samples) for samples in (before, after, before - after)]
    levels = [_compute_spectrogram(samples, sample_rate) for samples in signals]
    floor = max(level.max() for level in levels) - _DYNAMIC_RANGE_DB
    max_frequency = min(sample_rate / 2, _MAX_DISPLAYED_FREQUENCY)
    panels = {}
    for name, samples, level in zip(("before", "after", "residual"), signals, levels, strict=True):
        rms_db = 20 * np.log10(max(_compute_rms(samples), 1e-10))
        title = f"{name}: {caption}, 0-{max_frequency / 1000:g} kHz, RMS {rms_db:.1f} dBFS"
        panel = Image.fromarray(_apply_heat_colors((level - floor) / _DYNAMIC_RANGE_DB))
        panels[title] = panel.resize((_PLOT_WIDTH, _SPECTROGRAM_HEIGHT), Image.Resampling.BILINEAR)
    return _arrange_panels(panels, 1)


def draw_curves(before: Array, after: Array, caption: str) -> Image.Image:
    """Plot each channel of two (n_samples, n_channels) series and of their difference, on one scale per channel."""
    panels = {}
    for channel, (original, restored) in enumerate(zip(before.T, after.T, strict=True)):
        values = _replace_nan(np.concatenate([original, restored]))
        low = values.min()
        high = values.max()
        half_range = (high - low) / 2
        residual = original - restored
        prefix = f"channel {channel + 1}, " if before.shape[1] > 1 else ""
        panels[f"{prefix}before: {caption}, values {low:.4g} to {high:.4g}"] = _render_curve(original, low, high)
        panels[f"{prefix}after"] = _render_curve(restored, low, high)
        title = f"{prefix}residual: RMS {_compute_rms(np.nan_to_num(residual)):.3g}"
        panels[title] = _render_curve(residual, -half_range, half_range)
    return _arrange_panels(panels, 1)


def draw_heat_map(gray: Array, scores: Array, threshold: float) -> Image.Image:
    """Blend the (height, width) `scores` over `gray`. Scores below half of `threshold` leave the image visible."""
    low, high = np.percentile(_replace_nan(gray), [0.1, 99.9])
    background = _render_image(_BACKGROUND_BRIGHTNESS * _normalize_range(gray, low, high)[..., None].clip(0, 1), 0, 1)
    relative_scores = np.nan_to_num(scores / threshold)
    opacity = np.rint(255 * _MAX_OPACITY * (2 * relative_scores - 1).clip(0, 1)).astype(np.uint8)
    return Image.composite(
        Image.fromarray(_apply_heat_colors(relative_scores / 2)), background, Image.fromarray(opacity)
    )


def draw_score_curve(samples: Array, scores: Array, threshold: float) -> Image.Image:
    """Plot a series above its scores, with a line at `threshold`."""
    values = _replace_nan(samples)
    max_score = max(2 * threshold, float(np.nanmax(scores)))
    score_panel = _render_curve(scores, 0, max_score)
    height = (1 - threshold / max_score) * (_CURVE_HEIGHT - 1)
    ImageDraw.Draw(score_panel).line([0, height, _PLOT_WIDTH, height], fill=(214, 39, 40))
    panels = {
        f"signal: {len(samples):,} samples": _render_curve(samples, values.min(), values.max()),
        f"score: 0 to {max_score:.3g}, with a line at {threshold:g}": score_panel,
    }
    return _arrange_panels(panels, 1)


def _apply_heat_colors(values: Array) -> Array:
    """Map `values` from 0 to 1 onto uint8 RGB colors of increasing lightness, on a new last axis."""
    positions = np.linspace(0, 1, len(_HEAT_COLORS))
    return np.stack([np.interp(values, positions, ramp).astype(np.uint8) for ramp in _HEAT_COLORS.T], axis=-1)


def save_figure(figure: Image.Image, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with open_output_path(path) as temporary_path:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            figure.save(temporary_path, quality=95, subsampling=0)
        else:
            figure.save(temporary_path, compress_level=1, lossless=True)


def _replace_nan(samples: Array) -> Array:
    is_finite = np.isfinite(samples)
    return np.where(is_finite, samples, np.median(samples[is_finite]) if is_finite.any() else 0)


def _compute_rms(samples: Array) -> float:
    return float(np.sqrt(np.mean(samples**2)))


def _normalize_range(samples: Array, low: Array | float, high: Array | float) -> Array:
    return (samples - low) / np.where(high > low, high - low, 1)


def _render_image(samples: Array, low: Array | float, high: Array | float) -> Image.Image:
    """Return one channel as gray, two as magenta and green, and three as RGB. NaN is black."""
    pixels = np.rint(255 * np.nan_to_num(_normalize_range(samples, low, high)).clip(0, 1)).astype(np.uint8)
    return Image.fromarray(pixels[..., np.arange(3) % pixels.shape[-1]])


def _render_curve(samples: Array, low: float, high: float) -> Image.Image:
    panel = Image.new("RGB", (_PLOT_WIDTH, _CURVE_HEIGHT), (244, 244, 244))
    canvas = ImageDraw.Draw(panel)
    if len(samples) > 4 * _PLOT_WIDTH:  # each pixel column shows only its extremes
        starts = np.linspace(0, len(samples), _PLOT_WIDTH, endpoint=False).astype(int)
        samples = np.column_stack([np.fmin.reduceat(samples, starts), np.fmax.reduceat(samples, starts)]).ravel()
    heights = (1 - _normalize_range(samples, low, high)) * (_CURVE_HEIGHT - 1)
    points = np.column_stack([np.linspace(0, _PLOT_WIDTH - 1, len(samples)), heights])
    for run in np.ma.clump_unmasked(np.ma.masked_invalid(heights)):
        canvas.line(points[run].ravel().tolist(), fill=(31, 119, 180))
    return panel


def _compute_spectrogram(samples: Array, sample_rate: int) -> Array:
    """Return the power in dB, averaged over channels, as (n_frequencies, n_frames) with the highest frequency first."""
    frame_length = round(_FRAME_SECONDS * sample_rate)
    padded = np.pad(samples.T, ((0, 0), (frame_length // 2, frame_length))).astype(np.float32)
    starts = np.linspace(0, len(samples), _PLOT_WIDTH // 2).astype(int)
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_length, axis=1)[:, starts]
    power = np.mean(np.abs(np.fft.rfft(frames * np.hanning(frame_length).astype(np.float32))) ** 2, axis=0)
    return 10 * np.log10(power[:, : round(_MAX_DISPLAYED_FREQUENCY * _FRAME_SECONDS) + 1].T[::-1] + 1e-20)


def _arrange_panels(panels: dict[str, Image.Image], column_count: int) -> Image.Image:
    """Return a grid of equally sized `panels`, each under its title."""
    width, height = next(iter(panels.values())).size
    column_pitch = max(width, _MIN_PANEL_SIDE) + _MARGIN
    row_pitch = height + _TITLE_HEIGHT
    size = (_MARGIN + column_count * column_pitch, _MARGIN + len(panels) // column_count * row_pitch)
    figure = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(figure)
    font = ImageFont.load_default(_FONT_SIZE)
    for index, (title, panel) in enumerate(panels.items()):
        row, column = divmod(index, column_count)
        left = _MARGIN + column * column_pitch
        canvas.text((left, row * row_pitch + (_TITLE_HEIGHT - _FONT_SIZE) // 2), title, "black", font)
        figure.paste(panel, (left, row * row_pitch + _TITLE_HEIGHT))
    return figure
