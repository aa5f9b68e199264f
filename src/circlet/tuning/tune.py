"""Training a cascade from a mixture and clean signals."""

import hashlib
import math
import os
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from circlet.cascade.model import Cascade, CascadePass
from circlet.data.sampling import iter_signals
from circlet.dsp.channels import group_channels, project_on_principal_axes
from circlet.mixture.model import Mixture
from circlet.priors.options import resolve_model
from circlet.serialization.checkpoint import Checkpoint
from circlet.tasks.request import TaskInput
from circlet.tuning.dataset import CropDataset
from circlet.tuning.init import initialize_pass
from circlet.utils.backend import to_numpy
from circlet.utils.types import Array, ModelLike, RandomState, Shape, SignalLike
from circlet.utils.validation import check_count, check_finite, check_positive

# By axis count.
CROP_SIDE = {2: 48, 3: 20}
BATCH_SAMPLES = {2: 18_000, 3: 32_000}
MIN_OVERLAP = {2: 3, 3: 2}  # patches over each sample, along each axis

MAX_FILTER_COUNT = 64
GUIDED_PASS_COUNT = 2
DEFAULT_SIGMA_RANGE = (0.1, 4.0)  # relative to the standard deviation of the signals' detail


def tune(
    mixture: ModelLike,
    clean_signals: SignalLike | Iterable[SignalLike],
    *,
    channel_axis: int | None = None,
    sigma: tuple[float, float] | None = None,
    n_passes: int = 3,
    n_steps: int = 2000,
    random_state: RandomState = 0,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Cascade:
    """Train a cascade that restores signals like these. Training requires PyTorch; using the cascade does not.

    Parameters
    ----------
    mixture : CirculantMixture or path
        Fitted to such signals. It initializes the patch shape, filters and components of each pass.
    clean_signals : array, or iterable of arrays
        Images or volumes. A bare array is one signal.
    channel_axis : int, optional
        If the channels are correlated, as colors are, two guided passes are trained for them too.
    sigma : (float, float), optional
        The range of noise levels to train for, in the signals' units. By default a wide one, set by their contrast.
    n_passes : int
    n_steps : int
        The number of gradient steps, each on a batch of noisy crops.
    random_state : int or None
    checkpoint : path, optional
        A file from which the same call resumes after an interruption.

    Returns
    -------
    Cascade
        To pass as ``model=``, or to `save`.

    Examples
    --------
    >>> import circlet, numpy as np, pytest
    >>> _ = pytest.importorskip("torch")
    >>> clean = np.kron(np.random.default_rng(0).random((8, 8)), np.ones((8, 8)))
    >>> mixture = circlet.CirculantMixture(4, patch_shape=(4, 4), random_state=0).fit_signals(clean)
    >>> len(circlet.tune(mixture, clean, n_passes=2, n_steps=5).passes)
    2
    """
    model = resolve_model(mixture)
    if not isinstance(model, Mixture) or len(model.patch_shape) == 1 or model.is_complex:
        raise ValueError(
            "mixture must be a CirculantMixture of real images or volumes; fit one with such a patch_shape"
        )
    n_passes = check_count(n_passes, "n_passes")
    n_steps = check_count(n_steps, "n_steps")
    from circlet.tuning.trainer import train_passes

    signals = [_read_signal(signal, channel_axis, model.patch_shape) for signal in iter_signals(clean_signals)]
    dataset = _build_dataset(signals, model.patch_shape, sigma)
    rng = np.random.default_rng(random_state)
    stride = _choose_stride(model.patch_shape)
    n_filters = min(MAX_FILTER_COUNT, math.ceil(math.prod(model.patch_shape) / 16) * 16)
    # The hashed bytes are part of the checkpoint format.
    digest = hashlib.sha256(repr(((n_passes, n_steps), dataset.sigma_range)).encode())
    digest.update(model.stored_variances.tobytes())
    for signal in signals:
        digest.update(signal.tobytes())
    with Checkpoint(checkpoint, digest.hexdigest()) as open_checkpoint:
        initial = [initialize_pass(model, index, stride, n_filters, rng) for index in range(n_passes)]
        initial_guided = [
            initialize_pass(model, index, stride, n_filters, rng, is_guided=True) for index in range(GUIDED_PASS_COUNT)
        ]
        seed = int(rng.integers(2**31))
        passes = train_passes(initial, dataset, n_steps, seed, open_checkpoint)
        guided: tuple[CascadePass, ...] = ()
        if color_signals := [signal for signal in dataset.signals if signal.shape[-1] > 1]:
            color_dataset = replace(dataset, signals=color_signals, guide_passes=passes)
            guided = train_passes(initial_guided, color_dataset, n_steps // 2, seed, open_checkpoint)
    return Cascade(passes, guided, model.origin)


def _choose_stride(patch_shape: Shape) -> Shape:
    """Return the largest stride that divides `patch_shape` and keeps `MIN_OVERLAP`."""
    max_steps = [max(1, size // MIN_OVERLAP[len(patch_shape)]) for size in patch_shape]
    return tuple(
        max(step for step in range(1, max_step + 1) if size % step == 0)
        for size, max_step in zip(patch_shape, max_steps, strict=True)
    )


def _read_signal(signal: SignalLike, channel_axis: int | None, patch_shape: Shape) -> Array:
    """Return a validated signal of shape (*signal_shape, n_channels)."""
    task = TaskInput(signal, channel_axis, (), None)
    if len(task.shape) != len(patch_shape) or any(np.less(task.shape, patch_shape)):
        raise ValueError(
            f"a signal of shape {tuple(task.signal.shape)} cannot hold the mixture's patches of shape {patch_shape}; "
            "name the channels with channel_axis, or pass several signals as a list"
        )
    array = to_numpy(task.array)
    check_finite(array)
    return array


def _build_dataset(signals: list[Array], patch_shape: Shape, sigma: tuple[float, float] | None) -> CropDataset:
    """Return the dataset in which each group of correlated channels is one signal, on its principal axes."""
    rotated = []
    for signal in signals:
        centered = (signal - signal.mean(axis=tuple(range(signal.ndim - 1)), dtype=np.float64)).astype(np.float32)
        groups = group_channels(np.moveaxis(centered, -1, 0)[:, None], np.zeros((1, 1)))
        rotated += [project_on_principal_axes(centered[..., group.channels]) for group in groups]
    lag = patch_shape[-1] // 2
    variances = [np.var(signal[..., lag:, 0] - signal[..., :-lag, 0], dtype=float) for signal in rotated]
    detail_std = math.sqrt(sum(variances) / max(1, 2 * len(rotated)))
    if not detail_std:
        raise ValueError("clean_signals is empty or constant, so there is nothing to tune on")
    min_sigma, max_sigma = np.multiply(DEFAULT_SIGMA_RANGE, detail_std) if sigma is None else np.broadcast_to(sigma, 2)
    if check_positive(min_sigma, "sigma[0]") > check_positive(max_sigma, "sigma[1]"):
        raise ValueError(f"sigma must be (lowest, highest), got {sigma}")
    n_axes = len(patch_shape)
    crop_shape = np.minimum(CROP_SIDE[n_axes], np.min([signal.shape[:-1] for signal in rotated], axis=0))
    batch_size = int(np.clip(BATCH_SAMPLES[n_axes] // crop_shape.prod(), 1, 32))
    return CropDataset(rotated, tuple(crop_shape.tolist()), batch_size, (float(min_sigma), float(max_sigma)))
