"""Declicking."""

from collections.abc import Sequence

from circlet.tasks.audio.declick import plan_declick
from circlet.tasks.audio.request import parse_series_input
from circlet.utils.types import AnyArray, Preset, RandomState, SignalLike, overload_array_types


@overload_array_types
def declick(
    signal: SignalLike,
    *,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Detect and remove clicks and crackle in audio, or spikes in a time series.

    A click lasts up to 3 ms in audio, and up to 10 samples in a time series. Drums, plosives and other onsets stay.

    Parameters
    ----------
    signal : array of shape (n_samples,), or with channel and batch axes
    channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`. The result does not depend on `preset` or `random_state`.

    Returns
    -------
    array
        Floats in the signal's shape and units. Samples outside the clicks are unchanged.

    References
    ----------
    Godsill and Rayner, "Digital Audio Restoration", 1998, chapter 5.

    Examples
    --------
    >>> import numpy as np
    >>> tone = np.sin(2 * np.pi * 220 * np.arange(8000) / 8000)
    >>> clicked = tone.copy()
    >>> clicked[3000:3003] += [0.8, -0.5, 0.2]
    >>> bool(np.abs(declick(clicked, sample_rate=8000) - tone).max() < 0.01)
    True
    """
    task = parse_series_input("declick", signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(None, preset, random_state, n_jobs)
    return task.run(lambda item: plan_declick(item, sample_rate, options), on_host=True)
