"""The description of noise, and the parser of the arguments that give one."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circlet.utils.axes import Axes
from circlet.utils.backend import to_numpy
from circlet.utils.types import Array, Shape, SignalLike
from circlet.utils.validation import as_real_array, broadcast_per_channel, check_sigma


@dataclass(frozen=True, eq=False)
class Noise:
    """Noise as `circlet.estimate_noise` returns it and `circlet.denoise` takes it.

    Attributes
    ----------
    level : ndarray of shape (n_channels,)
        The standard deviation of one sample, in the signal's units; with `growth`, that at `brightness`.
    spectrum : ndarray of shape (n_channels, *grid), or None
        The variance at each DFT frequency of a grid with one axis per signal axis, relative to their mean.
        None means white.
    growth : ndarray of shape (n_channels,), or None
        At the value x, the variance is ``level**2 + growth * (x - brightness)``. For photon noise it is the gain.
    brightness : ndarray of shape (n_channels,), or None
        Zero if not given.
    correlation : ndarray of shape (n_channels, n_channels, *grid), or None
        Between the channels' noise, at each frequency. None means that they are independent.

    Examples
    --------
    >>> print(Noise(level=[4.0], growth=[0.5], brightness=[30.0]))
    sigma 4, white, variance grows by 0.5 for each unit of brightness
    """

    level: Array
    spectrum: Array | None = None
    growth: Array | None = None
    brightness: Array | None = None
    correlation: Array | None = None

    def __post_init__(self) -> None:
        n_channels = np.size(self.level)
        object.__setattr__(self, "level", broadcast_per_channel(self.level, n_channels, "level"))
        for name in ("spectrum", "growth", "brightness", "correlation"):
            if getattr(self, name) is not None:
                values = np.atleast_1d(np.asarray(getattr(self, name), np.float64))
                if len(values) != n_channels or not np.isfinite(values).all():
                    raise ValueError(f"{name} must be finite, with a first axis as long as level: {n_channels}")
                object.__setattr__(self, name, values)
        if self.spectrum is not None and (self.spectrum.ndim < 2 or (self.spectrum < 0).any()):
            raise ValueError("spectrum must have shape (n_channels, *grid), and no negative variance")

    def __str__(self) -> str:
        text = f"sigma {_format_values(self.level)}, {'white' if self.spectrum is None else 'correlated'}"
        if self.growth is not None:
            text += f", variance grows by {_format_values(self.growth)} for each unit of brightness"
        return text

    def for_channels(self, n_channels: int) -> "Noise":
        """Return this noise for `n_channels`. A single-channel description applies to each channel independently."""
        if len(self.level) == n_channels:
            return self
        if len(self.level) > 1:
            raise ValueError(f"noise has {len(self.level)} channels but the signal has {n_channels}")
        fields = (self.spectrum, self.growth, self.brightness)
        spectrum, growth, brightness = (None if field is None else field.repeat(n_channels, axis=0) for field in fields)
        return Noise(self.level.repeat(n_channels), spectrum, growth, brightness)

    def cross_spectrum(self, n_axes: int) -> Array:
        """Return the channels' covariance per frequency, in units of their levels: (n_channels, n_channels, *grid)."""
        n_channels = len(self.level)
        spectrum = np.ones((n_channels, *[1] * n_axes)) if self.spectrum is None else self.spectrum
        if spectrum.ndim != n_axes + 1:
            raise ValueError(f"noise.spectrum has shape {spectrum.shape}, but the signal has {n_axes} signal axes")
        correlation = np.eye(n_channels) if self.correlation is None else self.correlation
        correlation = correlation.reshape(correlation.shape + (1,) * (n_axes + 2 - correlation.ndim))
        return np.sqrt(spectrum[:, None] * spectrum) * correlation


TimeRange: TypeAlias = tuple[float, float]
NoiseLike: TypeAlias = Noise | TimeRange | SignalLike
ParsedNoise: TypeAlias = Noise | TimeRange | Array | None


def parse_noise(sigma: ArrayLike | None, noise: NoiseLike | None, shape: Shape) -> ParsedNoise:
    """Validate the `sigma` and `noise` arguments for one batch item.

    Parameters
    ----------
    sigma : float or array of shape (n_channels,), optional
    noise : Noise, (start, stop) or array, optional
        An array is a clip of pure noise, with the item's signal axes and optionally a last axis of channels.
    shape : tuple of int
        The item's ``(*signal_shape, n_channels)``.

    Returns
    -------
    Noise, (start, stop), ndarray or None
        A `Noise` has `n_channels`, and a clip has shape ``(*clip_shape, 1 or n_channels)``. None means blind.
    """
    _check_exclusive(sigma, noise)
    n_axes = len(shape) - 1
    if sigma is not None:
        return Noise(broadcast_per_channel(sigma, shape[-1]))
    if noise is None:
        return None
    if isinstance(noise, Noise):
        return noise.for_channels(shape[-1])
    if isinstance(noise, tuple):
        if n_axes > 1:
            raise ValueError(f"noise={noise!r} is a time range, but the signal has {n_axes} signal axes; pass an array")
        return noise
    clip = _read_clip(noise)
    if clip.ndim == n_axes:
        return clip[..., None]
    if clip.ndim != n_axes + 1 or clip.shape[-1] not in (1, shape[-1]):
        raise ValueError(
            f"noise has shape {clip.shape}, expected {n_axes} signal axes and 1 or {shape[-1]} channels; "
            "pass a clip with the signal's axes, or a Noise, or use sigma"
        )
    return clip


def parse_sigma_array(sigma: SignalLike, signal_shape: Shape, axes: Axes) -> Array:
    """Return `sigma` as a float array that has the signal's axes, each of length 1 or that of the signal.

    A vector with one entry per channel means those, wherever the channel axis is. Anything else broadcasts as in NumPy.
    """
    values = check_sigma(to_numpy(sigma))
    n_channels = 1 if axes.channel is None else signal_shape[axes.channel]
    if values.ndim == 1 and len(values) == n_channels:
        return values.reshape([n_channels if axis == axes.channel else 1 for axis in range(len(signal_shape))])
    lengths = zip(reversed(values.shape), reversed(signal_shape), strict=False)
    if values.ndim > len(signal_shape) or any(length not in (1, signal_length) for length, signal_length in lengths):
        raise ValueError(
            f"sigma has shape {values.shape}; pass one number, one for each of {n_channels} channels, or an array "
            f"that broadcasts to the signal's shape {signal_shape}"
        )
    return values[(None,) * (len(signal_shape) - values.ndim)]


def parse_batch_noise(sigma: Array | None, noise: NoiseLike | None, signal_shape: Shape, axes: Axes) -> Array:
    """Return the `parse_noise` of each batch item, as an object array with the lengths of the batch axes.

    Parameters
    ----------
    sigma : ndarray, optional
        From `parse_sigma_array`, and constant along the signal axes.
    noise : Noise, (start, stop) or array, optional
        A clip with the signal's batch axes gives each item its own clip. If the batch lengths differ, its items are
        concatenated into one clip for all.
    signal_shape : tuple of int
        In the user's axis order.
    axes : Axes
    """
    _check_exclusive(sigma, noise)
    canonical_shape = axes.arrange(np.broadcast_to(0, signal_shape)).shape
    batch_shape = canonical_shape[: len(axes.batch)]
    item_shape = canonical_shape[len(axes.batch) :]
    per_item = None if sigma is None else axes.arrange(sigma)
    if noise is not None and not isinstance(noise, Noise | tuple):
        noise = _read_clip(noise)
        if noise.ndim == len(signal_shape):
            per_item = axes.arrange(noise)
        elif noise.ndim == len(signal_shape) - len(axes.batch):
            per_item = axes.arrange(np.expand_dims(noise, axes.batch))
    if per_item is not None:
        clip_shape = per_item.shape[len(batch_shape) :]
        if any(length not in (1, n) for length, n in zip(per_item.shape, batch_shape, strict=False)):
            per_item = per_item.reshape(-1, *clip_shape[1:])
            clip_shape = per_item.shape
        per_item = np.broadcast_to(per_item, (*batch_shape, *clip_shape))
    parsed = np.empty(batch_shape, object)
    for index in np.ndindex(batch_shape):
        if per_item is None:
            parsed[index] = parse_noise(None, noise, item_shape)
        elif sigma is None:
            parsed[index] = parse_noise(None, per_item[index], item_shape)
        else:
            parsed[index] = parse_noise(per_item[index].ravel(), None, item_shape)
    return parsed


def compute_residual_gain(max_attenuation_db: float | None, strength: float = 1.0) -> float:
    """Validate these arguments of `circlet.denoise`, and return the fraction of the noise's amplitude that remains."""
    if max_attenuation_db is not None and not max_attenuation_db >= 0:
        raise ValueError(f"max_attenuation_db must be a number of dB >= 0, got {max_attenuation_db}")
    if not isinstance(strength, Real) or not 0 <= strength < math.inf:
        raise ValueError(f"strength must be a finite number >= 0, got {strength!r}")
    attenuation_limit = 0.0 if max_attenuation_db is None else 10 ** (-max_attenuation_db / 20)
    return max(attenuation_limit, 1.0 - strength)


def _check_exclusive(sigma: object, noise: object) -> None:
    if sigma is not None and noise is not None:
        raise ValueError("sigma and noise both describe the noise; pass one of them")


def _read_clip(noise: SignalLike) -> Array:
    return as_real_array(noise if isinstance(noise, np.ndarray) else to_numpy(noise), "noise")


def _format_values(values: Array) -> str:
    return " / ".join(np.format_float_positional(value, 3, fractional=False, trim="-") for value in values)
