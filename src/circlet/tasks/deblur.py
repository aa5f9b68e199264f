"""Deconvolution."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from circlet.noise.mad import estimate_sigma_mad
from circlet.noise.photon import estimate_photon_noise, find_saturation_threshold, measure_clipping_step
from circlet.noise.quantization import estimate_quantization_error
from circlet.operators.base import LeastSquares
from circlet.operators.convolution import Convolution
from circlet.operators.poisson import MIN_RATE, PoissonLikelihood, apply_anscombe, invert_anscombe
from circlet.operators.psf_estimation import verify_kernel
from circlet.optim.hqs import DataFidelity
from circlet.priors.options import TaskOptions
from circlet.tasks.estimate_blur import estimate_item_kernel
from circlet.tasks.inverse import (
    InversePrior,
    Schedule,
    broadcast_to_planes,
    compute_signal_std,
    has_tuned_prior,
    read_center,
)
from circlet.tasks.request import TaskInput, sample_finite_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import (
    as_float64,
    clip,
    get_namespace,
    get_result_dtype,
    reject_non_finite,
    to_numpy,
)
from circlet.utils.types import (
    AnyArray,
    Array,
    EagerArray,
    ModelLike,
    Preset,
    RandomState,
    SignalLike,
    overload_array_types,
)
from circlet.utils.validation import as_real_array, broadcast_per_channel, check_choice, check_finite

# `final_sigma` is in units of the noise.
SCHEDULES = {"best": Schedule(1.5, 2.0, 13, 4), "fast": Schedule(1.5, 2.0, 9, 0)}
PRIOR_WEIGHT = 0.35
MILD_BLUR_SCHEDULE = Schedule(0.4, 2.0, 7, 2)
MIN_MILD_BLUR_ENERGY = 0.075  # the kernel's sum of squares; a Gaussian of sigma 1 has 0.08
# For the default prior of images, a strong blur and moderate noise.
TUNED_SCHEDULE = Schedule(0.6, 4.2, 9, 2, (0.0, 0.6), (1.0, 1.5))
TUNED_PRIOR_WEIGHT = 0.46
MAX_TUNED_NOISE = 0.12  # of the signal's standard deviation
POISSON_SCHEDULES = {"best": Schedule(0.7, 0.6, 8, 3), "fast": Schedule(0.7, 0.6, 6, 0)}
POISSON_PRIOR_WEIGHT = 0.15
MIN_RELATIVE_NOISE = 0.006  # of the signal's standard deviation: no kernel is known more accurately
BOUNDARY_TOLERANCE = 0.1  # of the noise variance
MIN_NEGATIVE_FLUX = 0.002  # of the total; clipping less than this needs no correction
MIN_STEEPNESS = 0.02  # see `_measure_saturation_steepness`; less saturation is ignored
HIGHLIGHT_STEEPNESS = 1.05
MIN_HIGHLIGHT_NOISE = 0.05  # of the signal's standard deviation
QUANTIZATION_FACTOR = 2.0  # compression errors concentrate near edges, and come on top of the camera's noise
QUANTIZATION_SAMPLE_SIZE = 1 << 19
ESTIMATED_KERNEL_ERROR = 0.02

Boundary = Literal["unknown", "periodic"]


@overload_array_types
def deblur(
    signal: SignalLike,
    kernel: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    boundary: Boundary = "unknown",
    *,
    nonnegative: bool | None = None,
    trust_kernel: bool = False,
    model: ModelLike | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Invert a convolution, and remove the noise that was added after it.

    Saturated samples count as lower bounds, and photon noise gets a Poisson likelihood.

    Parameters
    ----------
    signal : array
    kernel : array, optional
        With one axis for each signal axis, and its origin at index ``n // 2``, as for `scipy.ndimage.convolve`.
        It is scaled to a sum of 1. By default it is that of `estimate_blur`, and a sharp signal is returned unchanged.
    sigma : float or sequence of float, optional
        The standard deviation of Gaussian noise in `signal`, or one per channel. By default the noise is estimated.
    boundary : {"unknown", "periodic"}
        Whether the blur mixed in samples beyond the edges, as in any photograph, or wrapped around.
    nonnegative : bool, optional
        Whether the result is bounded below by zero; by default, if `signal` is. False also rules out photon noise.
    trust_kernel : bool
        Take `kernel` as exact. By default it is tested against the spectrum of an image or volume: a kernel that is
        too wide or of the wrong shape is corrected, with a warning, and the remaining model error counts as noise.
    model, channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`.

    Returns
    -------
    array
        Floats, in the shape and units of `signal`.

    Examples
    --------
    >>> import circlet, numpy as np, scipy.ndimage
    >>> sharp, kernel = np.kron(np.eye(4), np.full((16, 16), 100.0)), np.ones((5, 5)) / 25
    >>> blurred = scipy.ndimage.convolve(sharp, kernel)
    >>> bool(np.std(circlet.deblur(blurred, kernel) - sharp) < np.std(blurred - sharp) / 4)
    True
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(model, preset, random_state, n_jobs)
    check_choice(boundary, "boundary", ("unknown", "periodic"))
    build_plan = partial(
        plan_deblur,
        options,
        kernel=None if kernel is None else _validate_kernel(kernel, task.shape),
        sigmas=None if sigma is None else broadcast_per_channel(to_numpy(sigma), task.n_channels),
        is_periodic=boundary == "periodic",
        nonnegative=nonnegative,
        trust_kernel=trust_kernel,
    )
    return task.run(build_plan, on_host=len(task.shape) == 1)


def _validate_kernel(user_kernel: ArrayLike, shape: tuple[int, ...]) -> Array:
    kernel = as_real_array(to_numpy(user_kernel), "kernel").astype(np.float64)
    check_finite(kernel, "kernel")
    if kernel.ndim != len(shape):
        raise ValueError(
            f"kernel must have {len(shape)} axes, one for each of the signal axes, got shape {kernel.shape}"
        )
    if abs(kernel.sum()) <= 1e-6 * np.abs(kernel).sum():
        raise ValueError("kernel sums to zero, so it removes the mean; pass the blurred image of a point")
    if any(side > max(2 * length, 32) for side, length in zip(kernel.shape, shape, strict=True)):
        raise ValueError(f"kernel has shape {kernel.shape}, over twice the signal's {shape}; check the argument order")
    return kernel / kernel.sum()


@dataclass(frozen=True, eq=False)
class _BlurModel:
    """The degradation of one signal. `saturation` has one threshold per channel, infinite if there is none."""

    kernel: Array
    is_periodic: bool
    is_nonnegative: bool
    saturation: Array

    def find_saturated(self, tile: EagerArray) -> EagerArray | None:
        """Return the planes of a mask of the saturated samples, or None if there are none."""
        xp = get_namespace(tile)
        if np.isinf(self.saturation).all():
            return None
        mask = xp.stack([tile[..., channel] >= value for channel, value in enumerate(self.saturation.tolist())])
        return mask if bool(xp.any(mask)) else None


def plan_deblur(
    options: TaskOptions,
    signal: AnyArray,
    *,
    kernel: Array | None = None,
    sigmas: Array | None = None,
    is_periodic: bool = False,
    nonnegative: bool | None = None,
    trust_kernel: bool = False,
) -> TilePlan:
    """Plan `deblur` for `signal` of shape (*signal_shape, n_channels). `kernel` must have a sum of 1."""
    windows = sample_finite_windows(signal)
    n_axes = signal.ndim - 1
    is_estimated = kernel is None
    if kernel is None:
        kernel = estimate_item_kernel(signal)
        if kernel.size == 1:
            return TilePlan(_copy_tile, [0] * n_axes)
    channels = np.unstack(windows, axis=-1)
    stds = np.array([compute_signal_std(values) for values in channels])
    noise = estimate_sigma_mad(windows) if sigmas is None else sigmas
    saturation = np.array(list(map(find_saturation_threshold, channels, noise)))
    model_error = 0.0
    if not trust_kernel and n_axes > 1:
        kernel, correction, model_error = verify_kernel(kernel, windows, windows >= saturation)
        if correction is not None and not is_estimated:
            warnings.warn(f"kernel does not match the blur in the signal, and was {correction}", stacklevel=2)
    if sigmas is None and n_axes == 2:
        quantization_error = estimate_quantization_error(read_center(signal, QUANTIZATION_SAMPLE_SIZE))
        model_error = max(model_error, QUANTIZATION_FACTOR * quantization_error / float(stds.mean()))
    if is_estimated:
        model_error = max(model_error, ESTIMATED_KERNEL_ERROR)
    relative_noise = np.maximum(noise / stds, max(model_error, MIN_RELATIVE_NOISE))
    steepness = _measure_saturation_steepness(channels, saturation, relative_noise * stds, kernel)
    is_nonnegative = bool(signal.min() >= 0) if nonnegative is None else nonnegative
    blur = _BlurModel(kernel, is_periodic, is_nonnegative, np.where(steepness > MIN_STEEPNESS, saturation, np.inf))
    halo = None if is_periodic else [16 + 2 * side for side in kernel.shape]
    noise_lines = None
    # Compression artifacts also vary with the brightness, but unlike photon noise they are not white.
    if sigmas is None and nonnegative is not False and model_error < max(2 * np.max(noise / stds), 0.02):
        noise_lines = _estimate_noise_lines(channels)
    if noise_lines is None and steepness.max() > HIGHLIGHT_STEEPNESS:
        # A linear filter rings around highlights far above the range; the positive EM updates do not.
        offsets = np.array([values.min() for values in channels]) - 0.2 * stds
        means = np.array([values.mean(dtype=float) for values in channels])
        noise_lines = (np.maximum(relative_noise, MIN_HIGHLIGHT_NOISE) * stds) ** 2 / (means - offsets), offsets
    if noise_lines is None or kernel.clip(max=0).sum() < -0.01:
        prior = InversePrior.from_windows(options, windows)
        schedule, prior_weight = _select_schedule(options, kernel, relative_noise)
        return TilePlan(partial(_deblur_gaussian, blur, prior, schedule, prior_weight, relative_noise), halo)
    gains, offsets = noise_lines
    prior = InversePrior.from_windows(options, apply_anscombe(((windows - offsets) / gains).clip(0)))
    return TilePlan(partial(_deblur_counts, blur, prior, options.preset, gains, offsets), halo)


def _estimate_noise_lines(channels: Sequence[Array]) -> tuple[Array, Array] | None:
    """Return the gain and the offset of each channel, or None unless all channels have photon noise."""
    lines = []
    for values in channels:
        if (line := estimate_photon_noise(values)) is None:
            return None
        lines.append(line)
    gains, offsets = np.transpose(lines)
    return gains, offsets


def _measure_saturation_steepness(channels: Sequence[Array], thresholds: Array, sigmas: Array, kernel: Array) -> Array:
    """Return each channel's step into saturation, over the largest step of a blurred signal that stays in range."""
    max_step = max(np.abs(np.diff(kernel, axis=axis, prepend=0, append=0)).sum() / 2 for axis in range(kernel.ndim))
    return np.array(
        [
            (measure_clipping_step(values, threshold) - 4 * sigma) / (max_step * (threshold - float(values.min())))
            for values, threshold, sigma in zip(channels, thresholds.tolist(), sigmas.tolist(), strict=True)
        ]
    )


def _copy_tile(tile: EagerArray) -> EagerArray:
    reject_non_finite(tile)
    return get_namespace(tile).asarray(tile, dtype=get_result_dtype(tile), copy=True)


def _select_schedule(options: TaskOptions, kernel: Array, noise: Array) -> tuple[Schedule, float]:
    """Return the schedule and the prior's weight for Gaussian noise."""
    if has_tuned_prior(options, kernel.ndim):
        if np.sum(kernel**2) > MIN_MILD_BLUR_ENERGY:
            return MILD_BLUR_SCHEDULE, PRIOR_WEIGHT
        if noise.mean() < MAX_TUNED_NOISE:
            return TUNED_SCHEDULE, TUNED_PRIOR_WEIGHT
    return SCHEDULES[options.preset], PRIOR_WEIGHT


def _scale_schedule(schedule: Schedule, noise: Array) -> Schedule:
    final_sigma = schedule.final_sigma * math.sqrt(np.mean(noise**2))
    return replace(schedule, initial_sigma=max(schedule.initial_sigma, 2 * final_sigma), final_sigma=final_sigma)


def _deblur_gaussian(
    blur: _BlurModel, prior: InversePrior, schedule: Schedule, prior_weight: float, noise: Array, tile: EagerArray
) -> EagerArray:
    reject_non_finite(tile)
    measurement = prior.scaler.to_planes(tile)
    variance = broadcast_to_planes(noise**2, measurement)
    tolerance = BOUNDARY_TOLERANCE * variance
    operator = Convolution(blur.kernel, measurement, blur.is_periodic, tolerance, blur.find_saturated(tile))
    schedule = _scale_schedule(schedule, noise)
    weight = prior_weight * variance
    initial_estimate = operator.apply_prox(
        operator.pad_with_edges(measurement), measurement, weight / schedule.initial_sigma**2
    )
    planes = prior.solve(
        LeastSquares(operator, measurement, weight, initial_estimate), schedule, end_with_denoiser=True
    )
    if not blur.is_nonnegative:
        return prior.scaler.to_signal(planes[operator.interior], get_result_dtype(tile))
    means, stds = prior.get_moments()
    planes += _compute_flux_correction(operator, planes + broadcast_to_planes(means / stds, planes))
    return clip(prior.scaler.to_signal(planes[operator.interior], get_result_dtype(tile)), 0, math.inf)


def _compute_flux_correction(operator: Convolution, planes: EagerArray) -> EagerArray | float:
    """Return the change after which clipping `planes` at zero adds no flux: one Richardson-Lucy update."""
    xp = get_namespace(planes)
    clipped = clip(planes, 0, math.inf)
    if float(xp.sum(clipped - planes)) <= MIN_NEGATIVE_FLUX * float(xp.sum(clipped)):
        return 0.0
    excess = operator.apply_forward(clipped - planes) / clip(operator.apply_forward(clipped), 1e-6, math.inf)
    return -clipped * operator.apply_adjoint(clip(excess, 0, 1))


@dataclass(frozen=True, eq=False)
class _NormalizedFidelity:
    """`fidelity` as a function of ``(x - means) / stds``. `unit` is the mean of `stds`."""

    fidelity: DataFidelity
    means: EagerArray
    stds: EagerArray
    unit: float

    def build_initial_estimate(self) -> EagerArray:
        return (self.fidelity.build_initial_estimate() - self.means) / self.stds

    def apply_prox(self, estimate: EagerArray, sigma: float) -> EagerArray:
        return (self.fidelity.apply_prox(estimate * self.stds + self.means, sigma * self.unit) - self.means) / self.stds


def _deblur_counts(
    blur: _BlurModel, prior: InversePrior, preset: str, gains: Array, offsets: Array, tile: EagerArray
) -> EagerArray:
    reject_non_finite(tile)
    xp = get_namespace(tile)
    lines = list(enumerate(zip(gains.tolist(), offsets.tolist(), strict=True)))
    counts = xp.stack([(as_float64(tile[..., channel]) - offset) / gain for channel, (gain, offset) in lines])
    counts = clip(xp.astype(counts, xp.float32), 0, math.inf)
    operator = Convolution(blur.kernel.clip(0), counts, blur.is_periodic)
    min_rates = broadcast_to_planes(np.maximum(-offsets / gains * blur.is_nonnegative, 0) + MIN_RATE, counts)
    smoothed = operator.apply_forward(operator.pad_with_edges(counts))
    rates = xp.maximum(operator.pad_with_edges(smoothed), min_rates)
    likelihood = PoissonLikelihood(operator, counts, rates, min_rates, POISSON_PRIOR_WEIGHT, blur.find_saturated(tile))
    means, stds = prior.get_moments()
    fidelity = _NormalizedFidelity(
        likelihood, broadcast_to_planes(means, counts), broadcast_to_planes(stds, counts), float(stds.mean())
    )
    schedule = _scale_schedule(POISSON_SCHEDULES[preset], 1 / stds)
    likelihood.apply_prox(likelihood.build_initial_estimate(), schedule.initial_sigma * fidelity.unit)
    planes = prior.solve(fidelity, schedule, end_with_denoiser=True)
    rates = as_float64(invert_anscombe(planes * fidelity.stds + fidelity.means)[operator.interior])
    result = xp.stack([rates[channel] * gain + offset for channel, (gain, offset) in lines], axis=-1)
    return clip(result, 0, math.inf) if blur.is_nonnegative else result
