"""Per-sample anomaly scores for textures and time series."""

import os
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlet.data.sampling import iter_signals
from circlet.mixture.anomaly import AnomalyDetector
from circlet.mixture.model import Mixture
from circlet.priors.mixture import estimate_unit_ratio
from circlet.priors.options import TaskOptions
from circlet.tasks.request import TaskInput, sample_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import validate_array
from circlet.utils.parallel import resolve_thread_count
from circlet.utils.types import AnyArray, Array, ModelLike, RandomState, Shape, SignalLike, overload_array_types
from circlet.utils.validation import check_finite, check_shape

TILE_SIZE = 1 << 20


@overload_array_types
def score_anomalies(
    signal: SignalLike,
    model: ModelLike | ArrayLike | Iterable[ArrayLike] = "self",
    *,
    patch_shape: int | Sequence[int] | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Score how unusual the neighborhood of each sample is.

    Local means and spectra at several scales are compared with those of normal data, so added structure (scratches,
    spikes) and lost structure (blur, missing threads, a stuck sensor) score high.

    Parameters
    ----------
    signal : array
        A time series, an image or a volume; NumPy, Dask or PyTorch. NaN marks a missing sample.
    model : "self", array, list of arrays, CirculantMixture or path, default="self"
        What is normal. With "self", it is whatever recurs throughout each batch item. Arrays are examples without
        defects, of any size, with the axes and units of one batch item. A mixture fitted to such examples adds its
        likelihood to the scores of "self".
    patch_shape : int or sequence of int, optional
        Analyze only this scale. By default the lengths are 8 to 512 for time series, 4 to 32 for images, and 4 and 8
        for volumes.
    channel_axis, batch_axes, sample_rate, random_state, n_jobs
        As for `denoise`. Channels are scored jointly.

    Returns
    -------
    array
        float32, in the shape of `signal` without its channel axis. The unit is a robust standard deviation of normal
        data: most normal samples score under 3, sharp recurring transients up to about 7, and clear defects higher. A
        sample scores NaN if it is missing, or if no patch near it is complete.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> signal = np.sin(np.arange(8000) / 5) + 0.1 * np.random.default_rng(0).normal(size=8000)
    >>> signal[5000:5100] = signal[4999]  # a stuck sensor
    >>> bool(5000 <= circlet.score_anomalies(signal).argmax() < 5100)
    True
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    resolve_thread_count(n_jobs)
    lengths = None if patch_shape is None else _validate_patch_shape(patch_shape, task.shape)
    fit_detector = partial(AnomalyDetector.from_signals, target_shape=task.shape, patch_shape=lengths)
    shared_detector = None
    mixture = None
    if isinstance(model, str | os.PathLike) or hasattr(model, "fit") or hasattr(model, "origin"):
        mixture = _resolve_mixture(model, task)  # type: ignore[arg-type]
    else:
        examples = _sample_examples(model, task)  # type: ignore[arg-type]
        shared_detector = fit_detector(examples, rng=np.random.default_rng(random_state), is_clean=True)

    def plan_item(item: AnyArray) -> TilePlan:
        detector = shared_detector
        if detector is None:
            windows = sample_windows(item)
            check_finite(windows, allow_nan=True)
            rescaled = None if mixture is None else mixture.rescale(1 / estimate_unit_ratio(mixture.origin, windows))
            rng = np.random.default_rng(random_state)
            detector = fit_detector(list(windows), rng=rng, is_clean=False, mixture=rescaled)
        return TilePlan(
            partial(_score_tile, detector),
            detector.halo,
            detector.alignment,
            (*task.shape, 1),
            np.dtype(np.float32),
            tile_size=TILE_SIZE,
            n_jobs=n_jobs,
        )

    return task.run(plan_item, on_host=True, drop_channel_axis=True)


def _score_tile(detector: AnomalyDetector, tile: Array) -> Array:
    check_finite(tile, allow_nan=True)
    return detector.compute_scores(tile)


def _validate_patch_shape(patch_shape: int | Sequence[int], signal_shape: Shape) -> Shape:
    lengths = check_shape(patch_shape, "patch_shape")
    lengths = lengths * len(signal_shape) if len(lengths) == 1 else lengths
    if len(lengths) != len(signal_shape) or any(np.greater(lengths, signal_shape)):
        raise ValueError(f"patch_shape must fit in the signal's shape {signal_shape}, got {patch_shape}")
    return lengths


def _resolve_mixture(model: ModelLike, task: TaskInput) -> Mixture | None:
    """Return the mixture that `model` names, or None for "self"."""
    resolved = TaskOptions.for_signal((*task.shape, task.n_channels), task.sample_rate, model).model
    if isinstance(resolved, str):
        return None
    if not isinstance(resolved, Mixture):
        raise ValueError(f"model must be 'self', examples or a CirculantMixture, got a {type(resolved).__name__}")
    training_rate = resolved.origin.sample_rate
    if training_rate and task.sample_rate and training_rate != task.sample_rate:
        raise ValueError(f"model was fitted at {training_rate:g} Hz, but sample_rate is {task.sample_rate:g} Hz")
    _validate_patch_shape(resolved.patch_shape, task.shape)
    return resolved


def _sample_examples(examples: ArrayLike | Iterable[ArrayLike], task: TaskInput) -> list[Array]:
    """Return windows of shape (*window_shape, n_channels) from `examples`, which have the axes of one batch item."""
    item_axes = [axis for axis in range(task.signal.ndim) if axis not in task.axes.batch]
    if not hasattr(examples, "shape") and not isinstance(examples, Iterable):
        raise ValueError(f"model must be 'self', examples or a CirculantMixture, got {examples!r}")
    windows: list[Array] = []
    for values in iter_signals(examples):
        example = validate_array(values, "model")
        if example.ndim != len(item_axes):
            raise ValueError(
                f"an example in model must have {len(item_axes)} axes, like one item of signal, got shape "
                f"{tuple(example.shape)}; pass several examples as a list"
            )
        example = task.axes.arrange(
            example[tuple(slice(None) if i in item_axes else None for i in range(task.signal.ndim))]
        )
        if example.shape[-1] != task.n_channels:
            raise ValueError(f"an example in model has {example.shape[-1]} channels, expected {task.n_channels}")
        sampled = sample_windows(example, len(task.batch_shape))
        check_finite(sampled, "model", allow_nan=True)
        windows += list(sampled.copy())
    if not windows:
        raise ValueError("model is an empty list; pass at least one example, or 'self'")
    return windows
