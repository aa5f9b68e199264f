"""Declipping."""

from collections.abc import Sequence

from circlet.operators.clipping import ClipLevels, Clipping
from circlet.tasks.audio.declip import plan_declip
from circlet.tasks.audio.request import parse_series_input
from circlet.utils.types import AnyArray, ModelLike, Preset, RandomState, SignalLike, overload_array_types


@overload_array_types
def declip(
    signal: SignalLike,
    clip_levels: ClipLevels | None = None,
    *,
    model: ModelLike | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Restore the peaks of clipped audio, or of a saturated time series.

    Parameters
    ----------
    signal : array of shape (n_samples,), or with channel and batch axes
    clip_levels : float or (low, high), optional
        In the signal's units: one magnitude for both sides, or the two levels, of which either may be None. By default
        they are detected for each channel and side, even if noise, a codec or a change of gain came after the clipping.
    model : fitted mixture or path, optional
        The prior. By default it is estimated from the signal itself, which is nearly always best.
    channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`. The result does not depend on `random_state`.

    Returns
    -------
    array
        Floats in the signal's shape and units. Unclipped samples are unchanged, and restored ones lie beyond the clip
        levels, so lower the gain before converting to integers.

    Examples
    --------
    >>> import numpy as np
    >>> t = np.arange(8000) / 8000
    >>> chord = np.sin(2 * np.pi * 220 * t) + np.sin(2 * np.pi * 331 * t)
    >>> restored = declip(chord.clip(-1.2, 1.2), sample_rate=8000)
    >>> print(f"{restored[1000:-1000].max():.1f}")
    2.0
    """
    task = parse_series_input("declip", signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(model, preset, random_state, n_jobs)
    clipping = None if clip_levels is None else Clipping.from_levels(clip_levels, task.n_channels)
    return task.run(lambda item: plan_declip(item, sample_rate, options, clipping), on_host=True)
