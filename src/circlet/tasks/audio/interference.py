"""The removal of hum, spectral lines and clicks, as a stage before the broadband denoiser of audio or a time series."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlet.noise.audio import MIN_RELATIVE_OFFSET, read_noise_clip
from circlet.noise.clicks import ClickConfig, remove_evident_clicks
from circlet.noise.hum import ClipLine, estimate_mains_hum, find_clip_lines, subtract_lines
from circlet.noise.model import Noise
from circlet.tasks.audio.declick import declick_rows
from circlet.tiling.audio import check_source, get_audio_rate, measure_peak, read_rows, scale_to_float32
from circlet.tiling.plan import TilePlan
from circlet.utils.types import Array, ArraySource, DType, FloatArray, Shape, Slices
from circlet.utils.validation import get_float_dtype

HUM_HALO_SECONDS = 2
LINE_HALO_FRAMES = 64

NoiseArgument = Noise | ArrayLike | None


@dataclass(frozen=True)
class InterferenceRemover:
    """Removes clicks and mains hum where it detects them in audio, and the `lines` of a noise clip.

    Attributes
    ----------
    sample_rate : float or None
        None for a time series.
    lines : sequence of ClipLine
    clip_peak : float
        The unit of the lines' amplitudes.
    """

    sample_rate: float | None
    lines: Sequence[ClipLine] = ()
    clip_peak: float = 1.0

    @property
    def halo(self) -> int:
        """The number of samples of context that a tile requires."""
        line_halos = (LINE_HALO_FRAMES * line.bank.hop for line in self.lines)
        return max([round(HUM_HALO_SECONDS * (self.sample_rate or 0)), *line_halos])

    def clean_tile(self, tile: Array) -> Array:
        """Return `tile`, of shape (n, n_channels), without interference; `tile` itself if there is none."""
        rows = read_rows(tile, 0, len(tile))
        has_clicks = False
        if self.sample_rate is not None:
            config = ClickConfig.from_sample_rate(self.sample_rate)
            has_clicks = declick_rows(rows, partial(remove_evident_clicks, config=config))
        has_lines = self.subtract_lines(rows, self.sample_rate is not None)
        return rows.T if has_clicks or has_lines else tile

    def subtract_lines(self, rows: FloatArray, detects_mains: bool) -> bool:
        """Subtract the lines from `rows`, (n_channels, n), in place. Return False if there is none."""
        means = rows.mean(axis=1, keepdims=True)
        has_offset = abs(means) > MIN_RELATIVE_OFFSET * measure_peak(rows)  # otherwise digital silence stays zero
        centered = rows - means * has_offset if has_offset.any() else rows
        peak = measure_peak(centered)
        signal = scale_to_float32(centered, peak)
        hum = estimate_mains_hum(signal, self.sample_rate) if self.sample_rate and detects_mains else None
        if hum is None and not self.lines:
            return False
        residual = signal.copy() if hum is None else signal - hum.rows
        lines = [line for line in self.lines if hum is None or not line.matches(hum.frequencies)]
        subtract_lines(residual, lines, self.clip_peak / peak)
        rows -= (signal - residual) * rows.dtype.type(peak)
        return True


@dataclass(frozen=True)
class _CleanedSource:
    """The `ArraySource` of `source` without interference, from which the denoiser learns its prior."""

    source: ArraySource
    remover: InterferenceRemover

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> DType:
        return get_float_dtype(self.source.dtype)

    def __getitem__(self, span: slice) -> Array:
        return self.remover.clean_tile(np.asarray(self.source[span], self.dtype))


def plan_with_interference_removal(
    build_plan: Callable[[ArraySource, NoiseArgument], TilePlan],
    source: ArraySource,
    sample_rate: float | None,
    noise: NoiseArgument,
    residual_gain: float,
) -> TilePlan:
    """Return the plan that removes interference from each tile, and then runs the plan of a broadband denoiser.

    Parameters
    ----------
    build_plan : callable
        ``build_plan(source, noise)`` returns a plan that accepts a region.
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    noise : Noise, array of shape (n, 1 or n_channels), or tuple (start, stop), optional
        A `Noise` describes all of the noise, so nothing else is removed. The lines of a clip are removed from the clip
        as well as from `source`.
    residual_gain : float
        The fraction of the interference's amplitude that remains.
    """
    check_source(source, sample_rate)
    remover = InterferenceRemover(get_audio_rate(sample_rate))
    if isinstance(noise, Noise):
        return build_plan(source, noise)
    if noise is not None:
        clip = read_noise_clip(source, sample_rate, noise)
        centered = clip - clip.mean(axis=1, keepdims=True)
        peak = measure_peak(centered)
        lines = find_clip_lines(scale_to_float32(centered, peak), remover.sample_rate)
        if lines:
            remover = replace(remover, lines=lines, clip_peak=peak)
            remover.subtract_lines(clip, detects_mains=False)
            noise = clip.T
    if remover.sample_rate is None and not remover.lines:
        return build_plan(source, noise)
    plan = build_plan(source if remover.sample_rate else _CleanedSource(source, remover), noise)

    def denoise_tile(tile: Array, *, region: Slices) -> Array:
        cleaned = remover.clean_tile(tile)
        result = plan.function(cleaned, region=region)
        return result if cleaned is tile or not residual_gain else result + residual_gain * (tile - cleaned)[region]

    return replace(plan, function=denoise_tile, halo=[max([remover.halo, *(plan.halo or ())])])
