"""Noise estimation."""

from collections.abc import Sequence

import numpy as np

from circlet.noise.image import estimate_image_noise
from circlet.noise.model import Noise
from circlet.priors.options import load_blind_model
from circlet.tasks.request import TaskInput
from circlet.utils.backend import to_numpy
from circlet.utils.types import SignalLike


def estimate_noise(
    signal: SignalLike,
    *,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
) -> Noise:
    """Estimate the level and spectrum of a signal's noise, and its growth with brightness.

    Parameters
    ----------
    signal : array
        NumPy, Dask or PyTorch, with one to three signal axes. A large image or volume is sampled.
    channel_axis, batch_axes, sample_rate
        As for `denoise`. One estimate serves all batch items.

    Returns
    -------
    Noise
        For each channel, in the signal's units. Print it, or pass it to `denoise` as ``noise=``.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> ramp = np.linspace(0, 200, 256) + np.random.default_rng(0).normal(0, 10, (256, 256))
    >>> circlet.estimate_noise(ramp).level.round()
    array([10.])
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    if len(task.shape) > 1:
        return estimate_image_noise(task.sample(), load_blind_model("best"))
    from circlet.noise.audio import estimate_audio_noise

    return estimate_audio_noise(np.reshape(to_numpy(task.array), (-1, task.n_channels)), sample_rate)
