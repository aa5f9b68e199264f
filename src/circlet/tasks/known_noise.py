"""Tile plans that remove noise of a known level and spectrum from images and volumes."""

import math
from functools import partial

import numpy as np

from circlet.noise.model import (
    Noise,
)
from circlet.noise.vst import ChannelScaler, VarianceStabilizer
from circlet.priors.base import Denoiser, PlaneNoise
from circlet.priors.factory import build_denoiser, is_joint_dictionary
from circlet.priors.options import TaskOptions
from circlet.tasks.request import sample_finite_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import (
    get_namespace,
    get_result_dtype,
    reject_non_finite,
)
from circlet.utils.types import (
    Array,
    ArraySource,
    EagerArray,
    Slices,
)

TILE_SIZES = {2: 1_100_000, 3: 4_200_000}  # by axis count; a context cascade holds about 160 bytes per pixel


def plan_known_noise(
    source: ArraySource, options: TaskOptions, noise: Noise, residual_gain: float, noise_scale: float
) -> TilePlan:
    """Return the plan that removes `noise` from an image, a volume or a dictionary's signal.

    Parameters
    ----------
    source : ArraySource of shape (*signal_shape, n_channels)
    options : TaskOptions
    noise : Noise
        With `n_channels`.
    residual_gain : float
        The fraction of the estimated noise that remains in the result.
    noise_scale : float
        The factor on the noise level that the prior assumes.
    """
    n_axes = len(source.shape) - 1
    if not noise.level.any():
        return plan_identity(n_axes)
    if n_axes == 1 or is_joint_dictionary(options.model):
        return TilePlan(partial(_denoise_with_dictionary, options, noise_scale * noise.level, residual_gain), None)
    windows = sample_finite_windows(source)
    scaler = _build_scaler(noise, windows)
    cross_spectrum = _compute_cross_spectrum(noise, windows)
    denoiser = build_denoiser(options, windows, scaler, PlaneNoise(1.0, cross_spectrum))
    function = partial(_denoise_tile, denoiser, scaler, PlaneNoise(noise_scale, cross_spectrum), residual_gain)
    return TilePlan(function, denoiser.halo, denoiser.alignment, tile_size=TILE_SIZES[n_axes], accepts_region=True)


def plan_identity(n_axes: int) -> TilePlan:
    """Return the plan that changes nothing."""
    return TilePlan(copy_tile, [0] * n_axes)


def copy_tile(tile: EagerArray) -> EagerArray:
    """Return a finite tile as a new float array."""
    reject_non_finite(tile)
    return get_namespace(tile).asarray(tile, dtype=get_result_dtype(tile), copy=True)


def _build_scaler(noise: Noise, windows: Array) -> ChannelScaler:
    """Return the conversion to planes whose noise has unit variance."""
    stabilizers = []
    for channel, sigma in enumerate(noise.level.tolist()):
        if sigma and noise.growth is not None and noise.growth[channel]:
            center = 0.0 if noise.brightness is None else float(noise.brightness[channel])
            stabilizers.append(VarianceStabilizer(center, sigma, float(noise.growth[channel] / sigma**2)))
        else:
            stabilizers.append(VarianceStabilizer(float(windows[..., channel].mean(dtype=float)), sigma or math.inf))
    return ChannelScaler(stabilizers)


def _compute_cross_spectrum(noise: Noise, windows: Array) -> Array:
    """Return the cross-spectrum of the noise on the stabilized planes."""
    n_axes = windows.ndim - 2
    is_noisy = noise.level > 0
    cross_spectrum = noise.cross_spectrum(n_axes) * np.outer(is_noisy, is_noisy)[..., *[None] * n_axes]
    if noise.correlation is None and len(noise.level) > 1 and (windows == windows[..., :1]).all():
        return np.broadcast_to(cross_spectrum[:1, :1], cross_spectrum.shape)  # gray stored as color has one noise
    return cross_spectrum


def _denoise_tile(
    denoiser: Denoiser,
    scaler: ChannelScaler,
    noise: PlaneNoise,
    residual_gain: float,
    tile: EagerArray,
    *,
    region: Slices,
) -> EagerArray:
    reject_non_finite(tile)
    noisy = scaler.to_planes(tile)
    estimate = denoiser.denoise_planes(noisy, noise, region=region)
    result = get_namespace(tile).asarray(tile[region], dtype=get_result_dtype(tile), copy=True)
    scaler.add_correction(result, noisy[:, *region], estimate[:, *region], 1 - residual_gain)
    return result


def _denoise_with_dictionary(options: TaskOptions, sigma: Array, residual_gain: float, signal: Array) -> Array:
    from circlet.priors.dictionary import denoise_with_dictionary

    reject_non_finite(signal)
    estimate = denoise_with_dictionary(signal, options.model, sigma, options.n_jobs)  # type: ignore[arg-type]
    return estimate + residual_gain * (signal - estimate) if residual_gain else estimate
