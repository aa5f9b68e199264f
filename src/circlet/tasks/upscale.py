"""Super-resolution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlet.operators.base import LeastSquares
from circlet.operators.downsampling import Downsampling
from circlet.priors.options import TaskOptions
from circlet.tasks.inverse import InversePrior, Schedule, has_tuned_prior
from circlet.tasks.request import TaskInput, sample_finite_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import get_result_dtype, reject_non_finite
from circlet.utils.types import (
    AnyArray,
    EagerArray,
    ModelLike,
    Preset,
    RandomState,
    Shape,
    SignalLike,
    overload_array_types,
)

MAX_FACTOR = 16
MAX_SIGMA_FACTOR = 4.0
# Noise levels are per unit of the factor.
TUNED_SCHEDULE = Schedule(0.114, 0.079, 4, 1, (0.28, -0.6), (1.37, 1.36), (4.76, 1.11))
GENERAL_SCHEDULES = {"best": Schedule(0.25, 0.04, 10, 3, (0.6, 0.6)), "fast": Schedule(0.25, 0.04, 5, 0, (0.6, 0.6))}
# In input samples, by the number of signal axes.
TILE_SIDES = {1: 512, 2: 512, 3: 96}
HALOS = {1: 24, 2: 10, 3: 6}


@overload_array_types
def upscale(
    signal: SignalLike,
    factor: ArrayLike,
    *,
    model: ModelLike | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Enlarge a signal: find the most probable signal whose bicubic downsampling it is.

    Parameters
    ----------
    signal : array
        Its samples are taken as exact, so denoise it first if it is noisy.
    factor : float or sequence of float
        From 1 to 16; one for all signal axes, or one for each.
    model, channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`.

    Returns
    -------
    array
        Floats in the units of `signal`. Each signal axis is `factor` times as long, rounded.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> circlet.upscale(np.eye(20), 3).shape
    (60, 60)
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(model, preset, random_state, n_jobs)
    factors = np.asarray(factor, float)
    if factors.shape not in ((), (len(task.shape),)) or not ((factors >= 1) & (factors <= MAX_FACTOR)).all():
        raise ValueError(f"factor must be a number from 1 to {MAX_FACTOR}, or one per signal axis, got {factor!r}")
    ratios = list(map(_approximate_factor, np.broadcast_to(factors, len(task.shape)).tolist(), task.shape))
    return task.run(partial(plan_upscale, options, ratios), on_host=len(task.shape) == 1)


def _approximate_factor(factor: float, length: int) -> Fraction:
    """Return a simple fraction that scales `length` as `factor` does. Its denominator is the alignment of tiles."""
    expected = _scale_shape([length], [Fraction(str(factor))])
    for exponent in range(4, 53):
        ratio = Fraction(factor).limit_denominator(1 << exponent)
        if abs(ratio - factor) * length < 0.05 and _scale_shape([length], [ratio]) == expected:
            break
    return ratio


def _scale_shape(shape: Sequence[int], ratios: Sequence[Fraction]) -> Shape:
    return tuple(math.floor(length * ratio + Fraction(1, 2)) for length, ratio in zip(shape, ratios, strict=True))


def plan_upscale(options: TaskOptions, ratios: Sequence[Fraction], signal: AnyArray) -> TilePlan:
    """Plan the enlargement of `signal`, of shape (*signal_shape, n_channels), by one ratio per signal axis."""
    prior = InversePrior.from_windows(options, sample_finite_windows(signal))
    max_factor = float(max(ratios))
    schedule = TUNED_SCHEDULE if has_tuned_prior(options, len(ratios)) else GENERAL_SCHEDULES[options.preset]
    scale = min(max_factor, MAX_SIGMA_FACTOR)
    schedule = replace(schedule, initial_sigma=scale * schedule.initial_sigma, final_sigma=scale * schedule.final_sigma)
    n_axes = len(ratios)
    return TilePlan(
        partial(_upscale_tile, prior, schedule, ratios),
        halo=[HALOS[n_axes]] * n_axes,
        alignment=[ratio.denominator for ratio in ratios],
        output_shape=(*_scale_shape(signal.shape[:-1], ratios), signal.shape[-1]),
        tile_size=int((TILE_SIDES[n_axes] * 2 / max(2.0, max_factor)) ** n_axes),
    )


def _upscale_tile(prior: InversePrior, schedule: Schedule, ratios: Sequence[Fraction], tile: EagerArray) -> EagerArray:
    reject_non_finite(tile)
    measurement = prior.scaler.to_planes(tile)
    shape = tuple(measurement.shape)
    operator = Downsampling((shape[0], *_scale_shape(shape[1:], ratios)), shape, [float(ratio) for ratio in ratios])
    initial_estimate = operator.apply_prox(operator.interpolate(measurement), measurement, 0.0)
    planes = prior.solve(LeastSquares(operator, measurement, 0.0, initial_estimate), schedule)
    return prior.scaler.to_signal(planes, get_result_dtype(tile))
