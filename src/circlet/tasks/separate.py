"""Source separation."""

import os
from collections.abc import Sequence
from typing import TypedDict, Unpack, overload

import numpy as np

from circlet.priors.options import resolve_model
from circlet.tasks.audio.request import parse_series_input
from circlet.tasks.audio.separate import plan_separate
from circlet.utils.types import AnyArray, Array, DaskArray, ModelLike, Preset, RandomState, SignalLike, Tensor


class _Keywords(TypedDict, total=False):
    channel_axis: int | None
    batch_axes: int | Sequence[int]
    sample_rate: float | None
    preset: Preset
    random_state: RandomState
    n_jobs: int | None


@overload
def separate(
    signal: Array | Sequence[float], models: Sequence[ModelLike], **keywords: Unpack[_Keywords]
) -> list[Array]: ...
@overload
def separate(signal: Tensor, models: Sequence[ModelLike], **keywords: Unpack[_Keywords]) -> list[Tensor]: ...
@overload
def separate(signal: DaskArray, models: Sequence[ModelLike], **keywords: Unpack[_Keywords]) -> list[DaskArray]: ...  # type: ignore[overload-cannot-match]
def separate(
    signal: SignalLike,
    models: Sequence[ModelLike],
    *,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> Sequence[AnyArray]:
    """Split audio or a time series into one source for each model.

    Parameters
    ----------
    signal : array of shape (n_samples,), or with channel and batch axes
    models : sequence of fitted mixtures or paths
        One for each source, learned from that source alone. For voices, 512 components on frames of 64 ms do well.
        Their units do not matter, and their sample rates are converted.
    channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`. "fast" runs a third of the iterations. The result does not depend on `random_state`.

    Returns
    -------
    list of arrays
        Floats in the signal's shape and units, which sum to it.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> t = np.arange(8000) / 8000
    >>> sources = [np.sin(2 * np.pi * 300 * t), np.sin(2 * np.pi * 2000 * t)]
    >>> models = [circlet.CirculantMixture(2, (256,)).fit_signals(x, sample_rate=8000) for x in sources]
    >>> low, high = separate(sources[0] + 3 * sources[1], models, sample_rate=8000)
    >>> print(f"{low.std():.1f} {high.std():.1f}")
    0.7 2.1
    """
    task = parse_series_input("separate", signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(None, preset, random_state, n_jobs)
    if isinstance(models, str | os.PathLike) or not np.iterable(models):
        raise ValueError(f"models must be a list with one model for each source, got a {type(models).__name__}")
    mixtures = [resolve_model(model) for model in models]
    return task.run_multi_output(lambda item: plan_separate(item, sample_rate, options, mixtures), on_host=True)
