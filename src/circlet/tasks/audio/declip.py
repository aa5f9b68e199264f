"""The declipping plan."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from circlet.dsp.stft import compute_base_hop
from circlet.operators.clipping import Clipping, ClippingConstraint, find_clipping
from circlet.optim.hqs import DenoiseFunction
from circlet.priors.adaptive_wiener import (
    HOPS,
    MOMENTUM,
    TILT_EXPONENT,
    AdaptiveWienerDenoiser,
    build_mixture_denoiser,
    get_context_length,
    iter_damaged_spans,
    select_repair_model,
    solve_span,
)
from circlet.priors.options import TaskOptions
from circlet.tiling.audio import check_source, get_audio_rate, make_audio_plan, scale_to_float32
from circlet.tiling.plan import TilePlan
from circlet.utils.parallel import thread_map
from circlet.utils.types import ArraySource, FloatArray

TILE_BASE_HOPS = 1200
SERIES_BASE_HOP = 8


@dataclass(frozen=True)
class DeclipConfig:
    """The settings of the solver, of `ClippingConstraint` and of `AdaptiveWienerDenoiser`.

    `sigma_range` is in clipping thresholds, times the square root of the base hop.
    """

    n_iterations: int
    sigma_range: tuple[float, float] = (0.15, 0.0011)
    momentum: float = MOMENTUM
    softness: float = 0.4
    hops: tuple[int, ...] = HOPS
    tilt_exponent: float = TILT_EXPONENT
    uses_nmf: bool = False


CONFIGS = {"best": DeclipConfig(108), "fast": DeclipConfig(45)}  # for a time series, or with a mixture
AUDIO_CONFIGS = CONFIGS | {"best": DeclipConfig(320, (0.06, 0.0001), 0.96, 0.6, (32, 8, 16, 4), 0.2, uses_nmf=True)}


def plan_declip(
    source: ArraySource, sample_rate: float | None, options: TaskOptions, clipping: Clipping | None = None
) -> TilePlan:
    """Return the plan that restores clipped samples. See `circlet.declip`.

    Parameters
    ----------
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    options : TaskOptions
    clipping : Clipping, optional
        By default it is detected, which reads `source` twice.
    """
    check_source(source, sample_rate)
    mixture = select_repair_model(options.model, "declip")
    thresholds = find_clipping(source) if clipping is None else clipping
    audio_rate = get_audio_rate(sample_rate)
    base_hop = compute_base_hop(audio_rate) if audio_rate else SERIES_BASE_HOP
    context_length = get_context_length(base_hop)
    config = (AUDIO_CONFIGS if audio_rate and mixture is None else CONFIGS)[options.preset]
    sigmas = np.geomspace(*config.sigma_range, config.n_iterations) * math.sqrt(base_hop)

    def declip_row(rows: FloatArray, region: slice, channel: int) -> None:
        signs = thresholds.compute_signs(rows[channel], channel)
        for span in iter_damaged_spans(signs, context_length, region):
            samples = rows[channel, span]
            is_clipped = signs[span] != 0
            mean = float(samples.mean())
            samples[is_clipped] = samples[is_clipped].clip(thresholds.low[channel], thresholds.high[channel])
            scale = float(np.abs(samples[is_clipped] - mean).mean())
            if scale == 0 or is_clipped.all():
                continue
            if mixture is None:
                signal = scale_to_float32(samples - mean, scale)
                denoise: DenoiseFunction = AdaptiveWienerDenoiser(
                    base_hop, config.hops, config.tilt_exponent, config.uses_nmf
                ).denoise
            else:
                signal = scale_to_float32(samples, scale)  # the mixture models the offset
                denoise = build_mixture_denoiser(mixture, sample_rate, signal, 1 / scale)
            estimate = solve_span(
                ClippingConstraint(signal, signs[span], config.softness), denoise, sigmas, config.momentum
            )
            samples[is_clipped] += (estimate - signal)[is_clipped] * rows.dtype.type(scale)

    def declip_rows(rows: FloatArray, region: slice) -> FloatArray:
        list(thread_map(partial(declip_row, rows, region), range(len(rows)), options.n_jobs))
        return rows[:, region]

    return make_audio_plan(
        declip_rows,
        source,
        tile_length=TILE_BASE_HOPS * base_hop,
        halo=2 * context_length,
        alignment=context_length,
        n_jobs=options.n_jobs,
        label="declipping",
    )
