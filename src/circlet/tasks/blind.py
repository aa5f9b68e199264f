"""Tile plans that remove unknown noise from images and volumes."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from circlet.cascade.context_descriptor import SIDE
from circlet.cascade.context_model import ContextCascade
from circlet.dsp.mosaic import is_mosaic, merge_phases, split_phases
from circlet.dsp.spectrum import draw_correlated_noise
from circlet.noise.blind import BlindDenoiser
from circlet.noise.image import estimate_image_noise
from circlet.noise.model import Noise
from circlet.noise.outliers import replace_outliers
from circlet.noise.vst import compute_relative_variance
from circlet.noise.white import measure_white_noise
from circlet.optim.sure import fit_blend_weight
from circlet.priors.factory import get_blind_model
from circlet.priors.options import TaskOptions, load_default_model
from circlet.priors.volume import SURE_EPSILON, round_blend_weight, select_sure_windows
from circlet.tasks.estimate_noise import estimate_noise
from circlet.tasks.known_noise import TILE_SIZES, copy_tile, plan_known_noise
from circlet.tasks.request import sample_finite_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import get_namespace
from circlet.utils.types import Array, ArraySource, EagerArray

MIN_IMPULSE = 10  # in units of the noise
MAX_GAUSSIAN_DEVIATION = 6  # in units of the noise; the volume model would take a larger impulse for signal


def plan_blind_denoise(
    source: ArraySource, sample_rate: float | None, options: TaskOptions, residual_gain: float, noise_scale: float
) -> TilePlan:
    """Return the plan for an image, a volume or a dictionary's signal whose noise is unknown.

    The arguments are those of `circlet.tasks.known_noise.plan_known_noise`.
    """
    n_axes = len(source.shape) - 1
    model = get_blind_model(options, n_axes)
    default_options = replace(options, model=None)
    if model is None or min(source.shape[-3:-1]) < SIDE:
        noise = estimate_noise(source[:], channel_axis=-1, sample_rate=sample_rate)
        return plan_known_noise(
            source, options if model is None else default_options, noise, residual_gain, noise_scale
        )
    windows = sample_finite_windows(source)
    if n_axes == 2 and is_mosaic(windows):
        phases = np.concatenate(split_phases(windows))
        plan = plan_blind_denoise(phases, None, options, residual_gain, noise_scale)
        halo, alignment = (np.multiply(2, sizes or (1, 1)).tolist() for sizes in (plan.halo, plan.alignment))
        return TilePlan(partial(_denoise_mosaic, plan), halo, alignment)
    slices = windows.reshape(-1, *windows.shape[-3:])
    if (
        options.model is None
        and (sigmas := measure_white_noise(slices)) is not None
        and not _has_impulses(slices, sigmas)
    ):
        return plan_known_noise(source, options, Noise(sigmas), residual_gain, noise_scale)  # its models specialize
    denoiser = BlindDenoiser.from_windows(model, slices, options.n_jobs)
    halo = (0, *denoiser.halo)[-n_axes:]
    alignment = (1, *denoiser.alignment)[-n_axes:]
    plan = TilePlan(partial(_denoise_slices, denoiser), halo, alignment, tile_size=TILE_SIZES[n_axes])
    if n_axes == 3:
        plan = _add_volume_prior(plan, source, options, model, denoiser, windows)
    if noise_scale > 1:
        smoothing = plan_known_noise(source, default_options, Noise((noise_scale - 1) * denoiser.scales), 0, 1)
        plan = _extend_plan(plan, smoothing, partial(_smooth_estimate, smoothing))
    return _extend_plan(plan, None, partial(_retain_noise, residual_gain)) if residual_gain else plan


def _denoise_mosaic(plan: TilePlan, tile: EagerArray) -> EagerArray:
    return merge_phases(_run_plan(plan, split_phases(tile)), *tile.shape[:2])


def _has_impulses(slices: Array, sigmas: Array) -> bool:
    """Return whether `slices` have hot pixels that are too sparse to fail the test for white noise."""
    planes = np.moveaxis(slices, -1, 0).astype(np.float64, order="C").reshape(len(sigmas), -1, slices.shape[2])
    return any(replace_outliers(plane, sigma, MIN_IMPULSE * sigma) for plane, sigma in zip(planes, sigmas, strict=True))


def _denoise_slices(denoiser: BlindDenoiser, tile: EagerArray, error: Array | None = None) -> EagerArray:
    """Denoise an image, or each slice of a volume. `error` has the shape (n_slices, n_channels, height, width)."""
    result = copy_tile(tile)
    for index, image in enumerate(result if tile.ndim == 4 else result[None]):
        denoiser.denoise_in_place(image, None if error is None else error[index])
    return result


def _extend_plan(plan: TilePlan, inner_plan: TilePlan | None, refine: partial[EagerArray]) -> TilePlan:
    """Return the plan for ``refine(tile, plan.function(tile))``, where `refine` runs `inner_plan` if there is one."""
    plan = replace(plan, function=partial(_refine_estimate, plan, refine))
    if inner_plan is None:
        return plan
    alignment = np.lcm(plan.alignment or 1, inner_plan.alignment or 1)
    return replace(plan, halo=np.add(plan.halo or 0, inner_plan.halo or 0).tolist(), alignment=alignment.tolist())


def _refine_estimate(plan: TilePlan, refine: partial[EagerArray], tile: EagerArray) -> EagerArray:
    return refine(tile, plan.function(tile))


def _run_plan(plan: TilePlan, tile: EagerArray) -> EagerArray:
    region = tuple(slice(0, length) for length in tile.shape[:-1])
    return plan.function(tile, region=region) if plan.accepts_region else plan.function(tile)


def _smooth_estimate(smoothing: TilePlan, tile: EagerArray, estimate: EagerArray) -> EagerArray:
    return _run_plan(smoothing, estimate)


def _retain_noise(residual_gain: float, tile: EagerArray, estimate: EagerArray) -> EagerArray:
    return estimate + residual_gain * (tile - estimate)


@dataclass(frozen=True, eq=False)
class _VolumePrior:
    """The volume model, for Gaussian `noise`, on a tile whose impulses the slices' estimate has replaced."""

    plan: TilePlan
    noise: Noise

    def compute_sigma(self, estimate: EagerArray) -> EagerArray:
        """Return the noise's standard deviation at each sample of `estimate`."""
        level = self.noise.level
        growth = np.zeros_like(level) if self.noise.growth is None else self.noise.growth
        brightness = np.zeros_like(level) if self.noise.brightness is None else self.noise.brightness
        xp = get_namespace(estimate)
        level, slope, brightness = (
            xp.asarray(values, dtype=estimate.dtype, device=estimate.device)
            for values in (level, growth / np.where(level > 0, level, 1) ** 2, brightness)
        )
        return level * xp.sqrt(compute_relative_variance(estimate, slope, brightness))

    def denoise_tile(self, tile: EagerArray, estimate: EagerArray) -> EagerArray:
        """Return the volume model's estimate of `tile`, given the slices' `estimate`."""
        xp = get_namespace(estimate)
        level = xp.asarray(self.noise.level, dtype=estimate.dtype, device=estimate.device)
        limit = MAX_GAUSSIAN_DEVIATION * xp.maximum(self.compute_sigma(estimate), level)
        return _run_plan(self.plan, xp.where(xp.abs(tile - estimate) > limit, estimate, tile))

    def blend_estimates(self, weight: float, tile: EagerArray, estimate: EagerArray) -> EagerArray:
        """Move the slices' `estimate` by the fraction `weight` towards the volume model's."""
        return estimate + weight * (self.denoise_tile(tile, estimate) - estimate)


def _add_volume_prior(
    plan: TilePlan,
    source: ArraySource,
    options: TaskOptions,
    model: ContextCascade,
    denoiser: BlindDenoiser,
    windows: Array,
) -> TilePlan:
    """Blend the slices' result with the volume model's, by the weight that has the lowest SURE on `windows`."""
    noise = estimate_image_noise(windows, model, options.n_jobs)
    volume_options = replace(options, model=load_default_model(3, options.preset))
    prior = _VolumePrior(plan_known_noise(source, volume_options, noise, 0, 1), noise)
    spectra = [None] * len(noise.level) if noise.spectrum is None else noise.spectrum
    rng = np.random.default_rng(0)
    samples = []
    errors = []
    for window in select_sure_windows(windows).astype(np.float64):
        errors.append(np.zeros(np.moveaxis(window, -1, 1).shape, np.float32))
        by_slice = _denoise_slices(denoiser, window, errors[-1])
        probe = np.stack([draw_correlated_noise(window.shape[:-1], spectrum, rng) for spectrum in spectra], axis=-1)
        probe = probe * prior.compute_sigma(by_slice)
        perturbed = window + SURE_EPSILON * probe
        perturbed_by_slice = _denoise_slices(denoiser, perturbed)
        by_volume = prior.denoise_tile(window, by_slice)
        samples.append(
            [window, probe, by_slice, perturbed_by_slice, by_volume, prior.denoise_tile(perturbed, perturbed_by_slice)]
        )
    values = np.swapaxes(samples, 0, 1) / np.where(denoiser.scales > 0, denoiser.scales, np.inf)
    weight = fit_blend_weight(values[0], values[2:4], values[4:], values[1], SURE_EPSILON)
    # SURE assumes Gaussian noise. For any noise, a better estimate differs from the slices' by at most their error.
    distance = float(np.mean((values[4] - values[2]) ** 2))
    weight = round_blend_weight(min(weight, float(np.mean(errors)) / distance) if distance else 0.0)
    return _extend_plan(plan, prior.plan, partial(prior.blend_estimates, weight)) if weight else plan
