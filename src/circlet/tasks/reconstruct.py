"""Reconstruction from any linear measurement."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse.linalg
from numpy.typing import ArrayLike

from circlet.noise.vst import ChannelScaler, VarianceStabilizer
from circlet.operators.base import LeastSquares, LinearOperator
from circlet.operators.matrix import MatrixOperator, measure_gain, multiply_vector
from circlet.optim.hqs import extrapolate_update
from circlet.priors.options import TaskOptions
from circlet.tasks.inverse import InversePrior, Schedule, denoise_reflected
from circlet.tasks.request import sample_windows
from circlet.utils.axes import Axes
from circlet.utils.backend import to_numpy
from circlet.utils.progress import track_progress
from circlet.utils.types import Array, ModelLike, Preset, RandomState
from circlet.utils.validation import broadcast_per_channel, check_count

# Noise levels are in standard deviations of the signal, for an operator whose singular values are near 1.
CONTINUATION_NOISE = {"best": np.geomspace(1.5, 0.004, 30), "fast": np.geomspace(1.5, 0.004, 20)}
CONTINUATION_MOMENTUM = 0.6
# `initial_sigma` is in units of the final level, and `final_sigma` is that level without noise.
SCHEDULES = {"best": Schedule(2.0, 0.04, 16, 8, (0.6, 0.6)), "fast": Schedule(2.0, 0.04, 6, 0, (0.6, 0.6))}
NOISE_FACTOR = 1.5  # the denoiser's level in units of the noise
PRIOR_WEIGHT = 0.2
CONTINUATION_WEIGHT = 0.05
MIN_NOISE = 0.002  # keeps the proximal step well conditioned
RESIDUAL_SIGMA = 0.025  # the detail that the last denoiser removes
HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_MAGNITUDE = 3.0  # of the measurement's RMS; larger values, such as the center of k-space, are essential
MAX_ERROR_GROWTH = 1.15  # over the least holdout error, before the search stops
MIN_NOISE_RATIO = 0.15  # of the assumed level to a given one


def reconstruct(
    measurement: ArrayLike,
    operator: scipy.sparse.linalg.LinearOperator | ArrayLike,
    shape: tuple[int, ...],
    sigma: float | None = None,
    *,
    real: bool = False,
    channel_axis: int | None = None,
    model: ModelLike | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> Array:
    """Recover a signal from ``measurement = operator @ signal.ravel() + noise``.

    Parameters
    ----------
    measurement : array
        Real or complex, with one value for each row of `operator`, in any shape.
    operator : SciPy or PyLops LinearOperator, or dense or sparse matrix
        Real or complex, and of any scale. It needs an exact adjoint (``rmatvec``).
    shape : tuple of int
        The shape of the signal.
    sigma : float, optional
        The standard deviation of the white noise in `measurement`; if that is complex, of each of its two parts.
        It bounds the strength of the prior, which is chosen by cross-validation on a tenth of the values.
    real : bool
        Whether the signal is known to be real, although `operator` or `measurement` is complex.
    channel_axis, model, preset, random_state, n_jobs
        As for `denoise`.

    Returns
    -------
    ndarray of shape `shape`
        Complex if the adjoint of `operator` maps `measurement` to complex values, unless `real` is true.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> image = np.kron([[0, 100], [50, 0]], np.ones((16, 16)))
    >>> matrix = np.random.default_rng(0).normal(size=(300, image.size))
    >>> bool(np.std(circlet.reconstruct(matrix @ image.ravel(), matrix, image.shape) - image) < 1)
    True
    """
    shape = tuple(check_count(length, "each length in shape") for length in np.atleast_1d(shape).tolist())
    axes = Axes.from_shape(shape, channel_axis)
    n_channels = 1 if axes.channel is None else shape[axes.channel]
    options = TaskOptions.for_signal(
        (*(shape[axis] for axis in axes.signal), n_channels), None, model, preset, random_state, n_jobs
    )
    matrix = scipy.sparse.linalg.aslinearoperator(operator if hasattr(operator, "shape") else np.asarray(operator))
    values = _validate_measurement(measurement, matrix.shape, shape)
    noise = None if sigma is None else float(broadcast_per_channel(sigma, 1)[0])
    rng = np.random.default_rng(random_state)
    gain = measure_gain(matrix, rng)
    peak = float(np.abs(values).max()) or 1.0
    is_complex = not real and np.iscomplexobj(multiply_vector(matrix, values / peak, adjoint=True))
    linear_operator = MatrixOperator(matrix, shape, axes.channel, is_complex, 1 / gain)
    planes = _solve_planes(options, linear_operator, values / peak, None if noise is None else noise / peak, rng)
    is_single = np.finfo(np.result_type(np.asarray(measurement).dtype, np.float32)).bits == 32
    return linear_operator.join_planes(planes.astype(np.float32 if is_single else np.float64) * (peak / gain)).reshape(  # type: ignore[operator]
        shape
    )


def _validate_measurement(measurement: ArrayLike, matrix_shape: tuple[int, int], shape: tuple[int, ...]) -> Array:
    if np.ma.is_masked(measurement):
        raise ValueError("measurement has masked values; remove them, and their rows of operator")
    values = to_numpy(measurement).ravel()
    if values.dtype.kind not in "biufc":
        raise ValueError(f"measurement must hold real or complex numbers, got dtype {values.dtype}")
    if tuple(matrix_shape) != (values.size, math.prod(shape)) or not values.size:
        raise ValueError(
            f"operator has shape {tuple(matrix_shape)}, expected ({values.size}, {math.prod(shape)}): "
            f"the size of measurement, and that of shape={shape}"
        )
    if not np.isfinite(values).all():
        raise ValueError("measurement contains NaN or infinity; remove those values, and their rows of operator")
    return values.astype(np.result_type(values.dtype, np.float64))


def _solve_planes(
    options: TaskOptions, operator: MatrixOperator, measurement: Array, noise: float | None, rng: np.random.Generator
) -> Array:
    """Return the planes of the signal, for an operator whose singular values are near 1."""
    means = _fit_constant_planes(operator, measurement)
    measurement = measurement - operator.apply_forward(np.broadcast_to(means, operator.input_shape))
    planes = operator.apply_prox(np.zeros(operator.input_shape, np.float32), measurement, 0.01)
    std = float(planes.std()) * (math.sqrt(2) if operator.is_complex else 1)
    if std <= 1e-6 * np.abs(means).max():
        return planes + means
    measurement = measurement / std
    planes, noise = _select_noise(options, operator, measurement, None if noise is None else noise / std, rng)
    noise = max(noise, MIN_NOISE)
    schedule = SCHEDULES[options.preset]
    final_sigma = math.hypot(schedule.final_sigma, NOISE_FACTOR * noise)
    schedule = replace(schedule, initial_sigma=schedule.initial_sigma * final_sigma, final_sigma=final_sigma)
    variance = PRIOR_WEIGHT * noise**2
    planes = operator.apply_prox(planes, measurement, variance / schedule.initial_sigma**2)
    prior = _build_prior(options, planes)
    planes = prior.solve(LeastSquares(operator, measurement, variance, planes), schedule, end_with_denoiser=True)
    return operator.apply_prox(planes, measurement, (noise / RESIDUAL_SIGMA) ** 2).astype(np.float64) * std + means


def _build_prior(options: TaskOptions, planes: Array) -> InversePrior:
    scaler = ChannelScaler([VarianceStabilizer(0.0, 1.0)] * len(planes))
    return InversePrior.from_windows(options, sample_windows(np.moveaxis(planes, 0, -1)), scaler)


def _fit_constant_planes(operator: MatrixOperator, measurement: Array) -> Array:
    """Return the constant of each plane that fits `measurement` best, with shape (n_planes, 1, ..., 1)."""
    n_planes, *signal_shape = operator.input_shape
    units = np.eye(n_planes, dtype=np.float32).reshape(n_planes, n_planes, *[1] * len(signal_shape))
    responses = np.array(
        [operator.apply_forward(np.broadcast_to(unit, operator.input_shape)) for unit in units], complex
    )
    # The ridge leaves a constant at zero if the operator does not measure it.
    gram = (responses.conj() @ responses.T).real + 1e-6 * measurement.size * np.eye(n_planes)
    return np.linalg.solve(gram, (responses.conj() @ measurement).real).reshape(units.shape[1:])


def _iter_continuation(
    options: TaskOptions, operator: LinearOperator, measurement: Array
) -> Iterator[tuple[Array, float]]:
    """Yield (estimate, noise level) for one HQS iteration at each of a decreasing sequence of assumed noise levels."""
    estimate = operator.apply_prox(np.zeros(operator.input_shape, np.float32), measurement, 0.01)
    extrapolated = estimate
    levels = CONTINUATION_NOISE[options.preset].tolist()
    for iteration, noise in enumerate(track_progress(levels, len(levels), "continuation")):
        sigma = math.hypot(SCHEDULES[options.preset].final_sigma, NOISE_FACTOR * noise)
        if iteration in (0, len(levels) // 4):  # the first estimate says little about the signal
            denoiser = _build_prior(options, estimate).fast_denoiser
        denoised = denoise_reflected(denoiser, extrapolated, sigma, iteration)
        yield denoised, noise
        previous = estimate
        estimate = operator.apply_prox(denoised, measurement, CONTINUATION_WEIGHT * (noise / sigma) ** 2)
        extrapolated = extrapolate_update(previous, estimate, 1 + CONTINUATION_MOMENTUM)


def _select_noise(
    options: TaskOptions,
    operator: MatrixOperator,
    measurement: Array,
    true_noise: float | None,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """Return the estimate and the assumed noise level of the continuation that best predict held-out measurements.

    The best level is below the true one by a factor that depends on the operator, so `true_noise` only bounds it.
    """
    max_noise = math.inf if true_noise is None else true_noise
    magnitudes = np.abs(measurement)
    is_held_out = rng.random(measurement.size) < (HOLDOUT_FRACTION if max_noise else 0)
    is_held_out &= magnitudes < MAX_HOLDOUT_MAGNITUDE * math.sqrt(np.mean(magnitudes**2))
    training_operator = operator.select_rows(~is_held_out)
    min_error = math.inf
    for planes, noise in _iter_continuation(options, training_operator, measurement * ~is_held_out):
        error = float(np.abs(measurement - operator.apply_forward(planes))[is_held_out].sum())
        if error <= min_error or noise > max_noise:
            min_error = error
            best_planes = planes
            best_noise = min(noise, max_noise)
        elif error > MAX_ERROR_GROWTH * min_error and noise < best_noise / 3:
            break
        if true_noise is not None and noise < MIN_NOISE_RATIO * true_noise:
            break
    return best_planes, best_noise
