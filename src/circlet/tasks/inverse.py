"""The prior and the schedule that the inverse problems share."""

import math
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from circlet.noise.vst import ChannelScaler, VarianceStabilizer
from circlet.optim.hqs import DataFidelity, extrapolate_update, solve_hqs
from circlet.priors.base import Denoiser, PlaneNoise
from circlet.priors.factory import build_denoiser
from circlet.priors.mixed import mix_denoisers
from circlet.priors.options import TaskOptions
from circlet.tiling.plan import choose_tile_shape
from circlet.utils.backend import get_namespace, to_device_of, to_numpy
from circlet.utils.types import AnyArray, Array, EagerArray
from circlet.utils.validation import check_finite


@dataclass(frozen=True)
class Schedule:
    """The iterations of HQS.

    Attributes
    ----------
    initial_sigma, final_sigma : float
        The ends of the geometric sequence of noise levels, in standard deviations of the signal.
    n_iterations : int
    n_accurate : int
        The number of final iterations that use the requested prior. The others use the fast pretrained one.
    momentum, relaxation : pair of float
        As for `solve_hqs`. Each pair holds the values of the first and the last iteration.
    denoiser_gain : pair of float
        The factor on the denoiser's update. The tuned schedules take few, long steps.
    """

    initial_sigma: float
    final_sigma: float
    n_iterations: int
    n_accurate: int
    momentum: tuple[float, float] = (0.0, 0.0)
    relaxation: tuple[float, float] = (1.0, 1.0)
    denoiser_gain: tuple[float, float] = (1.0, 1.0)


@dataclass(frozen=True, eq=False)
class InversePrior:
    """The denoisers for one signal. They work on planes in which each channel has zero mean and unit variance."""

    scaler: ChannelScaler
    denoiser: Denoiser
    fast_denoiser: Denoiser

    @classmethod
    def from_windows(cls, options: TaskOptions, windows: Array, scaler: ChannelScaler | None = None) -> "InversePrior":
        """Build the prior from an initial estimate of shape (n_windows, *window_shape, n_channels).

        A `scaler` replaces the standardization of each channel.
        """
        channels = np.unstack(windows, axis=-1)
        scaler = scaler or ChannelScaler(
            [VarianceStabilizer(float(values.mean(dtype=float)), compute_signal_std(values)) for values in channels]
        )
        denoiser = build_denoiser(options, windows, scaler)
        if options.model is not None or options.preset == "fast" or windows.ndim == 3:
            return cls(scaler, denoiser, denoiser)
        fast_denoiser = build_denoiser(replace(options, preset="fast"), windows, scaler)
        return cls(scaler, mix_denoisers(denoiser, fast_denoiser), fast_denoiser)

    def get_moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of each channel, in the units of the signal."""
        means, stds = np.transpose([(stabilizer.center, stabilizer.sigma) for stabilizer in self.scaler.stabilizers])
        return means, stds

    def solve(self, fidelity: DataFidelity, schedule: Schedule, end_with_denoiser: bool = False) -> EagerArray:
        """Run HQS. With `end_with_denoiser` the last iteration has no proximal step, which would add noise back."""
        sigmas = np.geomspace(schedule.initial_sigma, schedule.final_sigma, schedule.n_iterations)
        momenta, relaxations, gains = (
            np.linspace(*ends, schedule.n_iterations)
            for ends in (schedule.momentum, schedule.relaxation, schedule.denoiser_gain)
        )
        iterations = count()

        def denoise(planes: EagerArray, sigma: float) -> EagerArray:
            iteration = next(iterations)
            is_accurate = iteration >= schedule.n_iterations - schedule.n_accurate
            denoised = denoise_reflected(self.denoiser if is_accurate else self.fast_denoiser, planes, sigma, iteration)
            return extrapolate_update(planes, denoised, float(gains[iteration]))

        if end_with_denoiser:
            fidelity = _SkipLastProx(fidelity, schedule.n_iterations)
        return solve_hqs(fidelity, denoise, sigmas, momenta, relaxations)


@dataclass(eq=False)
class _SkipLastProx:
    """`fidelity`, except that the last of `remaining_count` proximal steps is the identity."""

    fidelity: DataFidelity
    remaining_count: int

    def build_initial_estimate(self) -> EagerArray:
        return self.fidelity.build_initial_estimate()

    def apply_prox(self, estimate: EagerArray, sigma: float) -> EagerArray:
        self.remaining_count -= 1
        return self.fidelity.apply_prox(estimate, sigma) if self.remaining_count else estimate


def has_tuned_prior(options: TaskOptions, n_axes: int) -> bool:
    """Return whether the prior is the default one for images, for which the short schedules were fitted."""
    return options.model is None and n_axes == 2


def denoise_reflected(denoiser: Denoiser, planes: EagerArray, sigma: float, iteration: int) -> EagerArray:
    """Denoise a reflection of `planes` that cycles with `iteration`, so that directional errors average out."""
    axes = tuple(axis for axis in range(1, planes.ndim) if iteration >> (axis - 1) & 1)
    return _flip_axes(denoiser.denoise_planes(_flip_axes(planes, axes), PlaneNoise(sigma)), axes)


def _flip_axes(planes: EagerArray, axes: tuple[int, ...]) -> EagerArray:
    return get_namespace(planes).flip(planes, axis=axes) if axes else planes


def read_center(signal: AnyArray, max_size: int) -> Array:
    """Return about `max_size` finite samples per channel from the center of (*signal_shape, n_channels)."""
    sides = choose_tile_shape(signal.shape[:-1], max_size)
    spans = (
        slice((length - side) // 2, (length + side) // 2) for length, side in zip(signal.shape, sides, strict=False)
    )
    center = to_numpy(signal[*spans])
    check_finite(center)
    return center


def broadcast_to_planes(values: Array, planes: EagerArray) -> EagerArray:
    """Convert one value per channel to float32 of shape (n_channels, 1, ..., 1), on the device of `planes`."""
    return to_device_of(planes, values.astype(np.float32).reshape(-1, *[1] * (planes.ndim - 1)))


def compute_signal_std(values: Array) -> float:
    """Return the standard deviation of `values`, or 1 if they are constant."""
    std = float(values.std(dtype=np.float64))
    return std if 0 < std < math.inf else 1.0
