"""Matplotlib figures of models, drawn without a display."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circlet.cascade.audio_model import AudioCascade
from circlet.cascade.model import Cascade
from circlet.dictionary.model import DenseDictionary, Dictionary
from circlet.io.output import open_output_path
from circlet.mixture.model import Mixture
from circlet.pipeline.summary import iter_weights
from circlet.utils.types import Array

FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
_MAX_TILES = 256
_MAX_CURVES = 16
_PANEL_INCHES = 5
_MIN_SPECTRUM_RATIO = 1e-11


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with open_output_path(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)


def plot_model(model: object) -> Figure:
    """Plot the atoms, spectra or filters of `model`."""
    panels = _collect_panels(model)
    width, height = (2, 1.6) if len(panels) == 1 else (len(panels), 1.1)
    figure = Figure((_PANEL_INCHES * width, _PANEL_INCHES * height), layout="constrained")
    for axes, (title, patterns) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        _plot_patterns(axes, title, patterns)
    return figure


def plot_demo(images: dict[str, Array], generators: Array, credit: str) -> Figure:
    """Plot 8-bit gray `images` side by side under their titles, above a row of `generators`."""
    figure = Figure((10, 4.8), layout="constrained")
    axes_by_name = figure.subplot_mosaic([list(images), ["generators"] * len(images)], height_ratios=[4, 1])
    for title, image in images.items():
        axes_by_name[title].imshow(image, cmap="gray", vmin=0, vmax=255)
        axes_by_name[title].set(title=title, xticks=[], yticks=[])
    title = "the generators: every shift of each is an atom"
    _plot_patterns(axes_by_name["generators"], title, generators[..., None], len(generators))
    figure.supxlabel(credit, fontsize="x-small")
    return figure


def _collect_panels(model: Any) -> dict[str, Array]:
    """Return, by title, arrays of shape (n_patterns, *pattern_shape, n_channels)."""
    if isinstance(model, Dictionary | DenseDictionary):
        return {"generators" if isinstance(model, Dictionary) else "atoms": model.generators}
    if hasattr(model, "atoms"):
        return {"atoms": model.atoms}
    if isinstance(model, Mixture):
        return _collect_mixture_panels(model)
    if isinstance(model, Cascade):
        return {
            f"filters of pass {number}": cascade_pass.filters.reshape(-1, *cascade_pass.patch_shape, 1)
            for number, cascade_pass in enumerate(model.passes, 1)
        }
    if isinstance(model, AudioCascade):
        return {
            f"band filters of pass {number}": audio_pass.low.snr_weights[0].T[..., None]
            for number, audio_pass in enumerate(model.passes, 1)
        }
    if hasattr(model, "draw_samples"):
        return {"random samples": _draw_patches(model)[..., None]}
    name, weights = next((name, array) for name, array in iter_weights(model) if array.ndim == 2)
    return {f"first layer ({name})": weights[None, ..., None]}


def _draw_patches(mixture: Any) -> Array:
    samples, _ = mixture.draw_samples(len(mixture.weights), np.random.default_rng(0))
    return samples.reshape(-1, *mixture.patch_shape)


def _collect_mixture_panels(model: Mixture) -> dict[str, Array]:
    order = np.argsort(-model.weights)
    axes = tuple(range(1, len(model.patch_shape) + 1))
    spectra = model.spectra[order]
    if model.boundary == "periodic":
        is_symmetric_curve = len(axes) == 1 and not model.is_complex
        spectra = spectra[:, : spectra.shape[1] // 2 + 1] if is_symmetric_curve else np.fft.fftshift(spectra, axes)
    filters = model.filters[order]
    for axis, length in zip(axes, model.patch_shape, strict=True):  # center lag 0; the filters are symmetric
        filters = filters.take(np.abs(np.arange(length) - length // 2), axis)
    floor = spectra[spectra > 0].min(initial=1).clip(_MIN_SPECTRUM_RATIO * spectra.max())
    log_spectra = np.log(np.where(spectra > 0, np.maximum(spectra, floor), np.nan))
    midranges = (
        np.fmax.reduce(log_spectra, axes, keepdims=True) + np.fmin.reduce(log_spectra, axes, keepdims=True)
    ) / 2
    panels = {
        "log spectra, by decreasing weight": np.nan_to_num(log_spectra - midranges),
        "filters": filters,
        "random samples": _draw_patches(model),
    }
    return {title: patterns[..., None] for title, patterns in panels.items()}


def _plot_patterns(axes: Axes, title: str, patterns: Array, column_count: int | None = None) -> None:
    """Plot 1-D patterns as curves and others as tiles, each normalized by its peak. Complex ones show the real part."""
    is_curve = patterns.ndim == 3
    shown = patterns[: _MAX_CURVES if is_curve else _MAX_TILES].real.astype(float)
    peaks = np.abs(shown).max(axis=tuple(range(1, shown.ndim)), keepdims=True)
    shown = shown / np.where(peaks > 0, peaks, 1)
    if is_curve:
        for index, pattern in enumerate(shown):
            axes.set_prop_cycle(None)
            axes.plot(0.45 * pattern - index, linewidth=0.8)
        axes.set_yticks(-np.arange(len(shown)), map(str, range(len(shown))))
    else:
        montage = _build_montage(shown / 2 + 0.5, column_count)
        axes.imshow(montage, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
    axes.set_title(title if len(shown) == len(patterns) else f"{title} ({len(shown)} of {len(patterns)})")


def _build_montage(tiles: Array, column_count: int | None) -> Array:
    """Return `tiles` on a grid. The slices of a volume, and channels other than RGB, are placed side by side."""
    if tiles.ndim == 5:
        tiles = np.concatenate(list(tiles.swapaxes(0, 1)), axis=2)
    if tiles.shape[-1] not in (1, 3):
        tiles = np.concatenate(list(np.moveaxis(tiles, -1, 0)), axis=2)[..., None]
    tile_count, height, width, n_channels = tiles.shape
    column_count = column_count or math.ceil(math.sqrt(tile_count * height / width))
    row_count = math.ceil(tile_count / column_count)
    padded = np.pad(tiles, [(0, row_count * column_count - tile_count), (0, 1), (0, 1), (0, 0)], constant_values=1)
    grid = padded.reshape(row_count, column_count, height + 1, width + 1, n_channels).swapaxes(1, 2)
    return grid.reshape(row_count * (height + 1), -1, n_channels)[:-1, :-1]
