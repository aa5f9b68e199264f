"""Denoising."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlet.noise.model import (
    Noise,
    NoiseLike,
    ParsedNoise,
    compute_residual_gain,
    parse_batch_noise,
    parse_noise,
    parse_sigma_array,
)
from circlet.priors.factory import get_blind_model, is_dictionary, is_joint_dictionary
from circlet.priors.options import TaskOptions
from circlet.priors.sigma_map import get_whitening_halo, subtract_noise, whiten_signal
from circlet.tasks.blind import plan_blind_denoise
from circlet.tasks.estimate_noise import estimate_noise
from circlet.tasks.known_noise import copy_tile, plan_identity, plan_known_noise
from circlet.tasks.request import TaskInput
from circlet.tiling.plan import TilePlan
from circlet.utils.axes import Axes
from circlet.utils.backend import (
    is_complex,
    join_complex,
    split_complex,
)
from circlet.utils.types import (
    AnyArray,
    Array,
    ArraySource,
    EagerArray,
    ModelLike,
    Preset,
    RandomState,
    SignalLike,
    overload_array_types,
)


@overload_array_types
def denoise(
    signal: SignalLike,
    sigma: SignalLike | None = None,
    noise: NoiseLike | None = None,
    max_attenuation_db: float | None = None,
    *,
    strength: float = 1.0,
    model: ModelLike | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Remove the noise from an image, a volume, audio or a time series.

    Parameters
    ----------
    signal : array
        NumPy, Dask or PyTorch, real or complex, with one to three signal axes. It is never modified or rescaled.
    sigma : float or array, optional
        The standard deviation of white noise, in the signal's units: one number, one per channel, or an array that
        broadcasts to `signal`, such as one per batch item or one per sample. For a complex signal it is that of the
        real part, and of the imaginary part.
    noise : Noise, array or (start, stop), optional
        A description of the noise, or a clip of pure noise; for audio also a time range in seconds. A clip with the
        signal's batch axes has one clip per batch item. With neither `sigma` nor `noise`, the noise is estimated.
    max_attenuation_db : float, optional
        The limit of the noise reduction.
    strength : float
        Below 1, the fraction of the estimated noise that is removed; 0 changes nothing. Above 1, the factor by which
        the noise level is overestimated, which gives a smoother result.
    model : fitted model, path, name of a pretrained model or "self", optional
        By default the pretrained model for this kind of signal. "self" learns a model from the signal itself.
    channel_axis : int or False, optional
        The axis of colors or channels. False declares that a short first or last axis is a signal axis.
    batch_axes : int or sequence of int
        Axes whose items are independent, such as time points.
    sample_rate : float, optional
        In Hz. From 2,000 up the signal is audio; below that it is a time series whose times are in seconds.
    preset : {"best", "fast"}
        Which pretrained model to use.
    random_state : int or None
        The seed of "self".
    n_jobs : int, optional
        The thread count; by default one per core. The result does not depend on it.

    Returns
    -------
    array
        With the signal's array type, shape and units: float32 if that represents the signal's dtype, else float64.
        Complex input gives complex64 or complex128.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> clean = np.kron(np.eye(4), np.full((32, 32), 100.0))
    >>> noisy = clean + np.random.default_rng(0).normal(0, 20, clean.shape)
    >>> bool(np.std(circlet.denoise(noisy) - clean) < 4)
    True
    """
    has_complex_input = is_complex(signal)
    if has_complex_input:
        signal = split_complex(signal)
        axes = Axes.from_shape(tuple(signal.shape[1:]), channel_axis, batch_axes, sample_rate)
        sigma = None if sigma is None else parse_sigma_array(sigma, tuple(signal.shape[1:]), axes)
        if is_complex(noise):
            noise_parts = split_complex(noise)
            noise = noise_parts if noise_parts.ndim == signal.ndim else noise_parts[0]
        channel_axis = False if axes.channel is None else axes.channel + 1
        batch_axes = (0, *(axis + 1 for axis in axes.batch))
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(model, preset, random_state, n_jobs)
    compute_residual_gain(max_attenuation_db, strength)
    sigma = None if sigma is None else parse_sigma_array(sigma, tuple(task.signal.shape), task.axes)
    if sigma is not None and any(sigma.shape[axis] > 1 for axis in task.axes.signal):
        result = _denoise_with_sigma_map(task, options, sigma, noise, max_attenuation_db, strength)
    else:
        result = _denoise_items(task, options, sigma, noise, max_attenuation_db, strength)
    return join_complex(result) if has_complex_input else result


def plan_denoise(
    source: ArraySource,
    sample_rate: float | None,
    options: TaskOptions,
    *,
    sigma: ArrayLike | None = None,
    noise: NoiseLike | None = None,
    max_attenuation_db: float | None = None,
    strength: float = 1.0,
) -> TilePlan:
    """Return the plan that denoises one batch item.

    Parameters
    ----------
    source : ArraySource of shape (*signal_shape, n_channels)
        With one signal axis it may be a file, but not a tensor.
    sample_rate : float or None
    options : TaskOptions
    sigma, noise
        As for `circlet.noise.model.parse_noise`.
    max_attenuation_db, strength
        As for `denoise`.
    """
    n_axes = len(source.shape) - 1
    parsed = parse_noise(sigma, noise, tuple(source.shape))
    residual_gain = compute_residual_gain(max_attenuation_db, strength)
    noise_scale = max(1.0, float(strength))
    if residual_gain == 1:
        return plan_identity(n_axes)
    if n_axes == 1 and not is_dictionary(options.model):
        from circlet.tasks.audio.denoise import plan_audio_denoise
        from circlet.tasks.audio.interference import plan_with_interference_removal

        return plan_with_interference_removal(
            lambda signal, known: plan_audio_denoise(signal, sample_rate, options, known, residual_gain, noise_scale),
            source,
            sample_rate,
            parsed,
            residual_gain,
        )
    if parsed is None:
        return plan_blind_denoise(source, sample_rate, options, residual_gain, noise_scale)
    if isinstance(parsed, tuple):
        raise ValueError(f"noise={parsed!r} is a time range, which a dictionary does not support; pass an array")
    if not isinstance(parsed, Noise):
        parsed = estimate_noise(parsed, channel_axis=-1, sample_rate=sample_rate).for_channels(source.shape[-1])
    return plan_known_noise(source, options, parsed, residual_gain, noise_scale)


def _denoise_items(
    task: TaskInput,
    options: TaskOptions,
    sigma: Array | None,
    noise: NoiseLike | None,
    max_attenuation_db: float | None,
    strength: float,
) -> AnyArray:
    """Denoise each batch item, for a `sigma` that is constant along the signal axes."""
    has_one_axis = len(task.shape) == 1
    if sigma is None and noise is None and task.batch_shape and _needs_noise_estimate(options, len(task.shape)):
        batch_axes = range(len(task.batch_shape))  # the items share one estimate, which is more precise
        noise = estimate_noise(task.array, channel_axis=-1, batch_axes=batch_axes, sample_rate=task.sample_rate)

    def plan_item(item: AnyArray, item_noise: ParsedNoise) -> TilePlan:
        return plan_denoise(
            item, task.sample_rate, options, noise=item_noise, max_attenuation_db=max_attenuation_db, strength=strength
        )

    noise_by_item = parse_batch_noise(sigma, noise, tuple(task.signal.shape), task.axes)
    return task.run(plan_item, noise_by_item, on_host=has_one_axis or is_joint_dictionary(options.model))


def _needs_noise_estimate(options: TaskOptions, n_axes: int) -> bool:
    """Return whether unknown noise is estimated first, since the model cannot find it by itself."""
    return is_dictionary(options.model) if n_axes == 1 else get_blind_model(options, n_axes) is None


def _denoise_with_sigma_map(
    task: TaskInput,
    options: TaskOptions,
    sigma: Array,
    noise: NoiseLike | None,
    max_attenuation_db: float | None,
    strength: float,
) -> AnyArray:
    """Denoise with a `sigma` that varies along the signal axes. See `circlet.priors.sigma_map`."""
    peak = sigma.max(axis=task.axes.signal, keepdims=True).astype(np.float64)
    normalized = sigma / np.where(peak > 0, peak, 1)  # the squares of sigma itself could overflow
    normalized_rms = np.sqrt(np.mean(normalized**2, axis=task.axes.signal, keepdims=True))
    relative_sigma = task.arrange_auxiliary((normalized / np.where(peak > 0, normalized_rms, 1)).astype(np.float32))
    halo = [get_whitening_halo(len(task.shape))] * len(task.shape)
    whitened = task.run(lambda *_: TilePlan(_whiten_tile, halo), relative_sigma)
    whitened_task = task.replace_signal(whitened)
    estimate = _denoise_items(whitened_task, options, peak * normalized_rms, noise, None, max(1.0, strength))
    removed = task.axes.arrange(whitened - estimate)
    subtract = partial(_subtract_from_tile, compute_residual_gain(max_attenuation_db, strength))
    return task.run(lambda *_: TilePlan(subtract, halo), relative_sigma, removed)


def _whiten_tile(tile: EagerArray, relative_sigma: EagerArray) -> EagerArray:
    return whiten_signal(copy_tile(tile), relative_sigma)


def _subtract_from_tile(gain: float, tile: EagerArray, relative_sigma: EagerArray, removed: EagerArray) -> EagerArray:
    return subtract_noise(copy_tile(tile), relative_sigma, removed, gain)
