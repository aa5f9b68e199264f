"""The roles of the axes of a user's array: signal, channel and batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from circlet.utils.backend import is_tensor
from circlet.utils.types import AnyArray, Shape

CHANNEL_COUNT_RANGE = range(2, 5)  # a first or last axis of this length is probably a channel axis
MIN_SIGNAL_TO_CHANNEL_RATIO = 4


@dataclass(frozen=True)
class Axes:
    """Transposes NumPy, Dask and PyTorch arrays to and from the canonical order ``(*batch, *signal, n_channels)``."""

    batch: tuple[int, ...]
    signal: tuple[int, ...]
    channel: int | None

    @classmethod
    def from_shape(
        cls,
        shape: Shape,
        channel_axis: int | None = None,
        batch_axes: int | Sequence[int] = (),
        sample_rate: float | None = None,
    ) -> "Axes":
        """Parse the axis keywords of a task for an array of `shape`. ``channel_axis=False`` declares no channels."""
        has_channels = channel_axis is not None and channel_axis is not False
        channel = [_normalize_axis(channel_axis, shape, "channel_axis")] if has_channels else []
        batch = tuple(_normalize_axis(axis, shape, "batch_axes") for axis in np.atleast_1d(batch_axes).tolist())
        if len({*channel, *batch}) < len(channel) + len(batch):
            raise ValueError(f"channel_axis={channel_axis} and batch_axes={batch_axes} name one axis twice")
        signal = tuple(axis for axis in range(len(shape)) if axis not in (*channel, *batch))
        if sample_rate is not None and len(signal) > 1:
            shortest_axis = min(signal, key=lambda axis: shape[axis])
            raise ValueError(
                f"signal has shape {shape}, but sample_rate implies one time axis; "
                f"{_get_channel_hint(shortest_axis, shape)}"
            )
        if not 1 <= len(signal) <= 3:
            raise ValueError(
                f"signal has shape {shape} with {len(signal)} signal axes, expected 1 to 3; "
                "name exactly the other axes with channel_axis and batch_axes"
            )
        if channel_axis is None:
            max_length = max(shape[axis] for axis in signal)
            for axis in (signal[-1], signal[0]):
                if shape[axis] in CHANNEL_COUNT_RANGE and max_length > MIN_SIGNAL_TO_CHANNEL_RATIO * shape[axis]:
                    raise ValueError(
                        f"signal has shape {shape}, which suggests a channel axis; {_get_channel_hint(axis, shape)}, "
                        "or channel_axis=False if there are none"
                    )
        return cls(batch, signal, channel[0] if channel else None)

    def arrange(self, array: AnyArray) -> AnyArray:
        """Return a view of `array` in the canonical order, with a channel axis of length 1 if it has none."""
        order = (*self.batch, *self.signal)
        return _permute(array, order)[..., None] if self.channel is None else _permute(array, (*order, self.channel))

    def restore(self, array: AnyArray) -> AnyArray:
        """Invert `arrange`. If there was no channel axis and `array` has several channels, they come last."""
        if self.channel is not None:
            return _permute(array, np.argsort([*self.batch, *self.signal, self.channel]).tolist())
        order = np.argsort([*self.batch, *self.signal]).tolist()
        return _permute(array[..., 0], order) if array.shape[-1] == 1 else _permute(array, [*order, len(order)])

    def remove_channel_axis(self) -> "Axes":
        """Return the axes of the same array without its channel axis."""
        remaining = sorted((*self.batch, *self.signal))
        return Axes(tuple(map(remaining.index, self.batch)), tuple(map(remaining.index, self.signal)), None)


def _permute(array: AnyArray, order: Sequence[int]) -> AnyArray:
    return array.permute(*order) if is_tensor(array) else array.transpose(*order)  # type: ignore[union-attr]


def _normalize_axis(axis: object, shape: Shape, name: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, Integral) or not -len(shape) <= int(axis) < len(shape):
        raise ValueError(f"{name} must be an axis of a signal of shape {shape}, got {axis!r}")
    return int(axis) % len(shape)


def _get_channel_hint(axis: int, shape: Shape) -> str:
    if axis == len(shape) - 1:
        return "pass channel_axis=-1 if the last axis is channels"
    return f"pass channel_axis={axis} if axis {axis} is channels"
