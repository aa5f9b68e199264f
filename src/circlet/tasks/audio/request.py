"""The input of the tasks that apply to audio and time series only."""

from collections.abc import Sequence

from circlet.tasks.request import TaskInput
from circlet.utils.types import SignalLike


def parse_series_input(
    task_name: str,
    signal: SignalLike,
    channel_axis: int | None,
    batch_axes: int | Sequence[int],
    sample_rate: float | None,
) -> TaskInput:
    """Return the `TaskInput` of these arguments. Raise ValueError unless it has one signal axis."""
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    if len(task.shape) > 1:
        raise ValueError(
            f"{task_name} is for signals of one axis, got the shape {task.shape}; "
            "name the other axes with channel_axis or batch_axes"
        )
    return task
