"""Joint demosaicing and denoising."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlet.noise.image import estimate_image_noise
from circlet.noise.vst import ChannelScaler, VarianceStabilizer
from circlet.operators.base import LeastSquares
from circlet.operators.masking import Masking
from circlet.operators.mosaic import (
    build_color_masks,
    interpolate_mosaic,
    is_bayer,
    measure_spectral_floor,
    parse_pattern,
)
from circlet.priors.options import TaskOptions, load_blind_model
from circlet.tasks.inverse import InversePrior, Schedule, broadcast_to_planes, compute_signal_std
from circlet.tasks.request import TaskInput, sample_finite_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import get_namespace, get_result_dtype, reject_non_finite, to_device_of, to_numpy
from circlet.utils.types import (
    AnyArray,
    Array,
    EagerArray,
    IntArray,
    ModelLike,
    Preset,
    RandomState,
    SignalLike,
    overload_array_types,
)
from circlet.utils.validation import broadcast_per_channel

BAYER_SCHEDULES = {"best": Schedule(0.2, 0.06, 4, 1, (0.3, 0.3), (1.2, 1.2)), "fast": Schedule(0.15, 0.08, 2, 0)}
GENERAL_SCHEDULES = {
    "best": Schedule(0.5, 0.06, 8, 1, (0.4, 0.4), (1.2, 1.2)),
    "fast": Schedule(0.4, 0.08, 4, 0, (0.4, 0.4), (1.2, 1.2)),
}
PRIOR_WEIGHT = 0.1
NOISE_FACTOR = 1.0  # the final level in units of the noise, which interpolation spreads to the other colors
RESIDUAL_SIGMA = 0.04  # the detail that the last denoiser removes, in standard deviations of the signal
INTERPOLATION_WEIGHT = 0.3  # averaging with the initial estimate cancels part of the errors of both
MIN_NOISE = 1e-4  # of the signal's standard deviation
SAMPLE_SIZE = 1 << 20
TILE_SIZE = 1 << 19
HALO = 18


@overload_array_types
def demosaic(
    mosaic: SignalLike,
    pattern: str | ArrayLike = "RGGB",
    sigma: ArrayLike | None = None,
    *,
    model: ModelLike | None = None,
    batch_axes: int | Sequence[int] = (),
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Reconstruct an RGB image from the samples of a color filter array, and remove their noise.

    Parameters
    ----------
    mosaic : array of shape (height, width)
        Linear or gamma-encoded, with or without white balance.
    pattern : {"RGGB", "BGGR", "GRBG", "GBRG"} or 2-D array of int
        The colors of the top left 2x2 samples, row by row. An array holds one period of any pattern, such as X-Trans,
        with 0, 1 and 2 for red, green and blue; 3 is green too.
    sigma : float or sequence of three floats, optional
        The standard deviation of the noise. By default it is estimated, and may grow with the brightness. With 0 the
        measured samples are kept.
    model, batch_axes, preset, random_state, n_jobs
        As for `denoise`.

    Returns
    -------
    array of shape (*mosaic.shape, 3)
        Floats in the units of `mosaic`.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> mosaic = np.tile([[200, 100], [100, 50]], (8, 8))
    >>> circlet.demosaic(mosaic, "RGGB")[3, 4].round()
    array([200., 100.,  50.])
    """
    task = TaskInput(mosaic, False, batch_axes, None)
    indices = parse_pattern(pattern)
    if len(task.shape) != 2 or np.any(np.less(task.shape, indices.shape)):
        raise ValueError(
            f"mosaic must have two signal axes no shorter than the pattern's {indices.shape}, got shape {task.shape}"
        )
    options = TaskOptions.for_signal((*task.shape, 3), None, model, preset, random_state, n_jobs)
    sigmas = None if sigma is None else broadcast_per_channel(to_numpy(sigma), 3)
    return task.run(lambda item: plan_demosaic(options, item, indices, sigmas))


def plan_demosaic(options: TaskOptions, mosaic: AnyArray, pattern: IntArray, sigmas: Array | None = None) -> TilePlan:
    """Plan `demosaic` for `mosaic` of shape (height, width, 1), with the result of `parse_pattern`."""
    phases = _sample_phases(mosaic, pattern)
    colors = [np.concatenate(phases[pattern == color]) for color in range(3)]
    if sigmas is None:
        stabilizers = [_estimate_stabilizer(windows) for windows in colors]
    else:
        stabilizers = [_build_stabilizer(windows, sigma) for windows, sigma in zip(colors, sigmas, strict=True)]
    stabilized = [stabilizer.forward(windows) for stabilizer, windows in zip(stabilizers, colors, strict=True)]
    # Color differences are smooth once the detail has the same amplitude in all colors.
    amplitudes = np.array([_measure_detail(windows) for windows in stabilized])
    scales = amplitudes * np.mean([compute_signal_std(windows) for windows in stabilized] / amplitudes)
    means = [float(windows.mean(dtype=float)) for windows in stabilized]
    scaler = ChannelScaler(list(map(VarianceStabilizer, means, scales.tolist())))
    converter = _MosaicConverter(pattern, ChannelScaler(stabilizers), scaler)
    n_windows, height = phases.shape[2:4]
    windows = phases.transpose(2, 3, 0, 4, 1).reshape(n_windows * height * pattern.shape[0], -1)
    windows = converter.normalize(windows)
    estimate = scaler.to_signal(interpolate_mosaic(windows, pattern), np.float32)
    prior = InversePrior.from_windows(options, estimate.reshape(n_windows, -1, *estimate.shape[1:]), scaler)
    noise = (1 if sigmas is None else sigmas > 0) / scales
    if sigmas is None:  # in a single color, aliased texture is white like noise; in the full mosaic it is not
        noise *= min(1.0, math.sqrt(measure_spectral_floor(windows) / np.mean(noise[pattern] ** 2)))
    schedule = (BAYER_SCHEDULES if is_bayer(pattern) else GENERAL_SCHEDULES)[options.preset]
    return TilePlan(
        partial(_demosaic_tile, converter, prior, schedule, noise),
        halo=[HALO, HALO],
        alignment=pattern.shape,
        output_shape=(*mosaic.shape[:2], 3),
        tile_size=TILE_SIZE,
    )


def _sample_phases(mosaic: AnyArray, pattern: IntArray) -> Array:
    """Return windows of the samples at each position of the pattern: (*pattern.shape, n_windows, height, width)."""
    periods = pattern.shape
    stops = [length // period * period for length, period in zip(mosaic.shape, periods, strict=False)]
    phases = []
    for corner in np.ndindex(periods):
        windows = sample_finite_windows(mosaic[tuple(map(slice, corner, stops, periods))])[..., 0]
        side = math.isqrt(SAMPLE_SIZE // (pattern.size * len(windows)))
        center = (slice(max(0, length - side) // 2, (length + side) // 2) for length in windows.shape[1:])
        phases.append(windows[:, *center])
    return np.reshape(phases, (*periods, *phases[0].shape))


def _build_stabilizer(windows: Array, sigma: float) -> VarianceStabilizer:
    return VarianceStabilizer(float(windows.mean(dtype=float)), max(sigma, MIN_NOISE * compute_signal_std(windows)))


def _estimate_stabilizer(windows: Array) -> VarianceStabilizer:
    noise = estimate_image_noise(windows[..., None], load_blind_model("best"))
    stabilizer = _build_stabilizer(windows, float(noise.level[0]))
    if noise.growth is None or noise.brightness is None:
        return stabilizer
    slope = float(noise.growth[0]) / stabilizer.sigma**2
    return replace(stabilizer, center=float(noise.brightness[0]), slope=slope)


def _measure_detail(windows: Array) -> float:
    """Return the mean absolute difference between neighbors, or 1 if there is none."""
    return sum(float(np.abs(np.diff(windows, axis=axis)).sum()) for axis in (1, 2)) / (2 * windows.size) or 1.0


@dataclass(frozen=True, eq=False)
class _MosaicConverter:
    """Converts a mosaic to the units of the prior: `stabilizer` gives unit noise, and `scaler` equal detail."""

    pattern: IntArray
    stabilizer: ChannelScaler
    scaler: ChannelScaler

    def normalize(self, mosaic: Array) -> Array:
        result = np.empty(mosaic.shape, np.float32)
        for (row, column), color in np.ndenumerate(self.pattern):
            phase = np.s_[row :: self.pattern.shape[0], column :: self.pattern.shape[1]]
            result[phase] = self.scaler.stabilizers[int(color)].forward(
                self.stabilizer.stabilizers[int(color)].forward(mosaic[phase])
            )
        return result


def _demosaic_tile(
    converter: _MosaicConverter, prior: InversePrior, schedule: Schedule, noise: Array, tile: EagerArray
) -> EagerArray:
    reject_non_finite(tile, "mosaic")
    xp = get_namespace(tile)
    mosaic = converter.normalize(to_numpy(tile[..., 0]))
    operator = Masking(to_device_of(tile, build_color_masks(converter.pattern, mosaic.shape)))
    planes = to_device_of(tile, interpolate_mosaic(mosaic, converter.pattern))
    measurement = operator.apply_forward(planes)
    noise_sigma = NOISE_FACTOR * math.sqrt(np.mean(noise**2))
    schedule = replace(
        schedule,
        initial_sigma=math.hypot(schedule.initial_sigma, 1.5 * noise_sigma),
        final_sigma=math.hypot(schedule.final_sigma, noise_sigma),
    )
    variance = broadcast_to_planes(noise**2, planes)
    fidelity = LeastSquares(operator, measurement, PRIOR_WEIGHT * variance, planes)
    estimate = prior.solve(fidelity, schedule, end_with_denoiser=True)
    # The denoiser removed fine detail with the noise. The weaker the noise, the more of it is restored.
    weight = variance / RESIDUAL_SIGMA**2
    estimate += INTERPOLATION_WEIGHT / (1 + weight) * (planes - estimate)
    planes = operator.apply_prox(estimate, measurement, weight)
    stabilized = xp.moveaxis(prior.scaler.to_signal(planes, xp.float32), -1, 0)
    return converter.stabilizer.to_signal(stabilized, get_result_dtype(tile))
