"""Conversion to units of the noise, with a variance-stabilizing transform (VST) where noise grows with the signal.

References
----------
Starck, Murtagh and Bijaoui, "Image processing and data analysis", 1998: the generalized Anscombe transform.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circlet.utils.backend import as_float32, as_float64, clip, get_namespace, get_result_dtype
from circlet.utils.types import Array, BackendDType, EagerArray

MIN_RELATIVE_VARIANCE = 0.05  # a linear model would become negative
MAX_MAGNITUDE = 1e12  # in units of the noise; keeps float32 sums finite for any sigma
SLAB_SIZE = 1 << 16  # samples whose temporaries stay in cache


def compute_relative_variance(values: EagerArray, slope: Array | float, brightness: Array | float) -> EagerArray:
    """Return the noise variance at `values`, relative to that at `brightness`."""
    return clip(1 + slope * (values - brightness), MIN_RELATIVE_VARIANCE, math.inf)


@dataclass(frozen=True)
class VarianceStabilizer:
    """The VST of one channel whose noise variance is ``sigma**2 * (1 + slope * (x - center))``.

    An infinite `sigma` maps the channel to zero, which excludes a noise-free channel.
    """

    center: float
    sigma: float
    slope: float = 0.0

    def forward(self, values: EagerArray) -> EagerArray:
        """Return float32 values with noise of unit variance: the integral of the reciprocal standard deviation."""
        centered = (as_float32 if self._fits_float32(values) else as_float64)(values) - self.center
        if self.slope:
            root = get_namespace(values).sqrt(compute_relative_variance(centered, self.slope, 0))
            clipped = (root * root - 1) / self.slope
            centered = 2 * clipped / (1 + root) + (centered - clipped) / root
        return as_float32(clip(centered / self.sigma, -MAX_MAGNITUDE, MAX_MAGNITUDE))

    def backward(self, values: EagerArray) -> EagerArray:
        """Invert `forward`, in float64."""
        scaled = as_float64(values) * self.sigma
        if not self.slope:
            return scaled + self.center
        root = clip(1 + self.slope * scaled / 2, math.sqrt(MIN_RELATIVE_VARIANCE), math.inf)
        return (root * root - 1) / self.slope + (scaled - 2 * (root - 1) / self.slope) * root + self.center

    def compute_correction(self, noisy: EagerArray, estimate: EagerArray) -> EagerArray:
        """Return the unbiased change from `noisy` to `estimate`, both stabilized, in the signal's units as float64."""
        if not self.slope:
            return as_float64(estimate - noisy) * self.sigma
        bias = self.slope * self.sigma**2 / 4  # the transform is concave, so it lowers the mean of noisy values
        return self.backward(estimate) - self.backward(noisy) + bias

    def _fits_float32(self, values: EagerArray) -> bool:
        is_float32 = get_result_dtype(values) == get_namespace(values).float32
        return is_float32 and not self.slope and 1e-20 < self.sigma < 1e20


@dataclass(frozen=True)
class ChannelScaler:
    """Converts between a signal, (*signal_shape, n_channels), and planes, (n_channels, *signal_shape)."""

    stabilizers: Sequence[VarianceStabilizer]

    def to_planes(self, signal: EagerArray) -> EagerArray:
        """Return the stabilized channels as float32 planes."""
        xp = get_namespace(signal)
        planes = xp.empty((len(self.stabilizers), *signal.shape[:-1]), dtype=xp.float32, device=signal.device)
        for channel, stabilizer in enumerate(self.stabilizers):
            for slab in _split_into_slabs(planes[channel]):
                planes[channel, slab] = stabilizer.forward(signal[slab, ..., channel])
        return planes

    def to_signal(self, planes: EagerArray, dtype: BackendDType) -> EagerArray:
        """Invert `to_planes`."""
        xp = get_namespace(planes)
        channels = zip(self.stabilizers, planes, strict=True)
        return xp.stack([xp.astype(stabilizer.backward(plane), dtype) for stabilizer, plane in channels], axis=-1)

    def add_correction(self, signal: EagerArray, noisy: EagerArray, estimate: EagerArray, gain: float) -> None:
        """Add ``gain * (estimate - noisy)``, converted from planes, to a float `signal`, which keeps its precision."""
        for channel, stabilizer in enumerate(self.stabilizers):
            if stabilizer.sigma == math.inf:
                continue
            for slab in _split_into_slabs(noisy[channel]):
                correction = stabilizer.compute_correction(noisy[channel, slab], estimate[channel, slab])
                signal[slab, ..., channel] += gain * correction


def _split_into_slabs(plane: EagerArray) -> list[slice]:
    """Return cache-sized slices of the first axis, for element-wise work. A device is fastest with a single one."""
    if not isinstance(plane, np.ndarray):
        return [slice(None)]
    step = max(1, SLAB_SIZE // math.prod(plane.shape[1:]))
    return [slice(start, start + step) for start in range(0, len(plane), step)]
