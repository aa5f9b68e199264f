"""The input of a task: validation, axes and batches, for NumPy, PyTorch and Dask arrays."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from circlet.priors.options import TaskOptions
from circlet.tiling.execute import collect_tiles
from circlet.tiling.plan import TilePlan, choose_tile_shape
from circlet.utils.axes import Axes
from circlet.utils.backend import (
    disable_autocast,
    get_namespace,
    get_result_dtype,
    is_dask_array,
    is_tensor,
    to_device_of,
    to_numpy,
    validate_array,
)
from circlet.utils.progress import track_progress
from circlet.utils.types import AnyArray, Array, ArraySource, ModelLike, Preset, RandomState, Shape, SignalLike
from circlet.utils.validation import check_finite, check_positive

# Statistics of a full signal are estimated from this many samples per channel, in this many windows.
SAMPLE_SIZE = 1 << 20
WINDOW_COUNT = 27
CODEC_BLOCK_SIDE = 8  # windows start on this grid, so that they show JPEG blocks in the same phase

PlanBuilder = Callable[..., TilePlan]


class TaskInput:
    """A user's array, validated and viewed in the canonical order ``(*batch_shape, *shape, n_channels)``.

    Parameters
    ----------
    signal, channel_axis, batch_axes, sample_rate
        As for `circlet.denoise`.

    Attributes
    ----------
    signal : array
        The validated array, in the user's axis order.
    array : array
        Its canonical view.
    batch_shape, shape : tuple of int
        The lengths of the batch axes and of the signal axes.
    n_channels : int
    dtype : dtype
        The default dtype of results.
    """

    def __init__(
        self, signal: SignalLike, channel_axis: int | None, batch_axes: int | Sequence[int], sample_rate: float | None
    ) -> None:
        if sample_rate is not None:
            check_positive(sample_rate, "sample_rate")
        self.signal = validate_array(signal, "signal")
        self.sample_rate = sample_rate
        self.axes = Axes.from_shape(tuple(self.signal.shape), channel_axis, batch_axes, sample_rate)
        self.array = self.axes.arrange(self.signal)
        self.batch_shape: Shape = tuple(self.array.shape[: len(self.axes.batch)])
        self.shape: Shape = tuple(self.array.shape[len(self.batch_shape) : -1])
        self.n_channels: int = self.array.shape[-1]
        self.dtype = get_result_dtype(self.signal)

    def resolve_options(
        self, model: ModelLike | None, preset: Preset, random_state: RandomState, n_jobs: int | None
    ) -> TaskOptions:
        """Validate the keywords that all tasks share, load the model, and check it against the signal."""
        shape = (*self.shape, self.n_channels)
        return TaskOptions.for_signal(shape, self.sample_rate, model, preset, random_state, n_jobs)

    def replace_signal(self, signal: AnyArray) -> "TaskInput":
        """Return the input for another array with the same axes."""
        channel_axis = False if self.axes.channel is None else self.axes.channel
        return TaskInput(signal, channel_axis, self.axes.batch, self.sample_rate)

    def sample(self) -> Array:
        """Return `sample_finite_windows` over all batch items."""
        return sample_finite_windows(self.array, len(self.batch_shape))

    def arrange_auxiliary(self, array: AnyArray) -> AnyArray:
        """Broadcast `array`, in the axis order of `signal`, to a view of ``(*batch_shape, *shape, 1 or n_channels)``.

        A tensor signal gives a tensor on its device. Only a Dask signal can give a Dask array.
        """
        if not (is_dask_array(array) and is_dask_array(self.signal)) and not (
            is_tensor(array) and is_tensor(self.signal)
        ):
            array = to_numpy(array)
        if is_tensor(self.signal):
            array = to_device_of(self.signal, array)
        array = self.axes.arrange(array[(None,) * (self.signal.ndim - array.ndim)])
        xp = np if is_dask_array(array) else get_namespace(array)
        return xp.broadcast_to(array, (*self.batch_shape, *self.shape, array.shape[-1]))

    def run(
        self, build_plan: PlanBuilder, *auxiliaries: AnyArray, on_host: bool = False, drop_channel_axis: bool = False
    ) -> AnyArray:
        """Run a tile plan on each batch item, and return the result in the array type and axis order of `signal`.

        Parameters
        ----------
        build_plan : callable
            ``build_plan(item, *auxiliary_items)`` returns the `TilePlan` for an item of shape ``(*shape, n_channels)``.
            The item of a Dask signal is a Dask array, and the result stays lazy.
        *auxiliaries : array of shape (*batch_shape, *shape, n)
            Tiled like the signal. An object array of shape `batch_shape` instead gives one more argument of
            `build_plan` per item, which is not passed to the plan's function.
        on_host : bool
            The plan requires NumPy arrays: copy tensors to the host, and the result back to their device.
        drop_channel_axis : bool
            The plan has one output channel, and the result has no channel axis.
        """
        axes = self.axes.remove_channel_axis() if drop_channel_axis else self.axes
        return axes.restore(self._run_batch(build_plan, auxiliaries, on_host))

    def run_multi_output(
        self, build_plan: PlanBuilder, *auxiliaries: AnyArray, on_host: bool = False
    ) -> list[AnyArray]:
        """Like `run`, for plans whose output has one leading axis. Return one array per index of that axis."""
        outputs = self._run_batch(build_plan, auxiliaries, on_host)
        xp = np if is_dask_array(outputs) else get_namespace(outputs)
        return [self.axes.restore(output) for output in xp.moveaxis(outputs, len(self.batch_shape), 0)]

    def run_untiled(self, function: Callable[..., Array], *auxiliaries: AnyArray) -> AnyArray:
        """Like `run`, for ``function(item, *auxiliary_items)`` on full batch items as NumPy arrays."""
        return self.run(lambda *_: TilePlan(function, None), *auxiliaries, on_host=True)

    def _run_batch(self, build_plan: PlanBuilder, auxiliaries: Sequence[AnyArray], on_host: bool) -> AnyArray:
        """Return the outputs of all items, with shape ``(*batch_shape, *output_shape)``."""
        indices = list(np.ndindex(self.batch_shape))
        if is_dask_array(self.signal) or len(indices) == 1:
            outputs = [self._run_item(build_plan, auxiliaries, on_host, index) for index in indices]
            stacked = outputs[0] if len(outputs) == 1 else np.stack(outputs)
            return stacked.reshape((*self.batch_shape, *outputs[0].shape))
        for index in track_progress(indices, len(indices), "batch"):
            output = self._run_item(build_plan, auxiliaries, on_host, index)
            if index == indices[0]:
                shape = (*self.batch_shape, *output.shape)
                stacked = get_namespace(output).empty(shape, dtype=output.dtype, device=output.device)
            stacked[index] = output
        return stacked

    def _run_item(
        self, build_plan: PlanBuilder, auxiliaries: Sequence[AnyArray], on_host: bool, index: Shape
    ) -> AnyArray:
        arguments = [array[index] for array in (self.array, *auxiliaries)]
        if on_host:
            arguments = [to_numpy(argument) if is_tensor(argument) else argument for argument in arguments]
        sources = [
            argument
            for argument, array in zip(arguments, (self.array, *auxiliaries), strict=True)
            if array.dtype != object
        ]
        with disable_autocast(self.signal):
            plan = build_plan(*arguments)
            if is_dask_array(self.signal):
                from circlet.tiling.dask import ZarrSource, build_dask_graph

                return build_dask_graph(plan, *sources, store=ZarrSource.from_dask(self.signal, self.axes, index))
            return to_device_of(self.signal, collect_tiles(plan, *sources))


def sample_finite_windows(array: ArraySource, n_batch_axes: int = 0) -> Array:
    """Return `sample_windows`, and raise ValueError if they contain NaN or infinity."""
    windows = sample_windows(array, n_batch_axes)
    check_finite(windows)
    return windows


def sample_windows(array: ArraySource, n_batch_axes: int = 0) -> Array:
    """Return all of a small canonical array, or evenly spaced windows of a large one.

    Parameters
    ----------
    array : array of shape (*batch_shape, *signal_shape, n_channels)
    n_batch_axes : int

    Returns
    -------
    ndarray of shape (n_windows, *window_shape, n_channels)
    """
    batch_shape = tuple(array.shape[:n_batch_axes])
    shape = tuple(array.shape[n_batch_axes:-1])
    max_samples = SAMPLE_SIZE * 3 // max(3, array.shape[-1])
    if math.prod((*batch_shape, *shape)) <= max_samples:
        return to_numpy(array).reshape(-1, *shape, array.shape[-1])
    window_shape = choose_tile_shape(shape, max(max_samples // WINDOW_COUNT, 1 << 12))
    grid_shape = (*batch_shape, *(length // side for length, side in zip(shape, window_shape, strict=True)))
    counts = choose_tile_shape(grid_shape, WINDOW_COUNT)
    starts = [
        ((np.arange(count) + 0.5) * length / count - side / 2).clip(0, length - side).astype(int)
        for length, side, count in zip((*batch_shape, *shape), (1,) * n_batch_axes + window_shape, counts, strict=True)
    ]
    if len(shape) > 1:
        starts[-2:] = [axis_starts // CODEC_BLOCK_SIDE * CODEC_BLOCK_SIDE for axis_starts in starts[-2:]]
    windows = []
    for corner in product(*(axis_starts.tolist() for axis_starts in starts)):
        spans = (slice(start, start + side) for start, side in zip(corner[n_batch_axes:], window_shape, strict=True))
        windows.append(array[*corner[:n_batch_axes], *spans])
    return to_numpy((np if is_dask_array(array) else get_namespace(array)).stack(windows))
