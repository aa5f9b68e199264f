"""The options that all tasks share, and the resolution of their `model` argument."""

import os
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from circlet.cascade.context_model import ContextCascade
from circlet.dictionary.model import SparseModel
from circlet.serialization.archive import read_model
from circlet.serialization.pretrained import list_pretrained_names, load_pretrained
from circlet.utils.parallel import resolve_thread_count
from circlet.utils.types import Model, ModelLike, Preset, RandomState, ResolvedModel, Shape
from circlet.utils.validation import check_choice

PRESETS = get_args(Preset)
ESTIMATOR_ONLY_MODELS = ("ConvolutionalModel", "DenseMixture", "FilterMixture")  # by name, to avoid their imports
SIGNAL_KIND_BY_AXIS_COUNT = {1: "audio or time series", 2: "images", 3: "volumes"}


def resolve_model(model: ModelLike | None) -> ResolvedModel:
    """Return the model dataclass of a fitted estimator, a file or a pretrained name. None and "self" pass through."""
    if model is None:
        return None
    if isinstance(model, str) and model == "self":
        return "self"
    if isinstance(model, str) and model in list_pretrained_names():
        return load_pretrained(model)
    resolved: Any = model
    if isinstance(model, str | os.PathLike):
        if not os.path.lexists(model):
            names = ", ".join(map(repr, ["self", *list_pretrained_names()]))
            raise FileNotFoundError(f"there is no model file {os.fspath(model)!r}; name a file, or one of {names}")
        resolved = read_model(model)
    elif hasattr(model, "fit"):
        if not hasattr(model, "model_"):
            raise ValueError(
                f"model is a {type(model).__name__} that is not a fitted circlet model; call its fit first"
            )
        resolved = resolved.model_
    if not hasattr(resolved, "origin"):
        raise ValueError(
            f"model must be a fitted model, a file, a pretrained name or 'self', got a {type(resolved).__name__}"
        )
    return resolved


def load_default_model(n_axes: int, preset: Preset) -> ResolvedModel:
    """Return the pretrained model for images or volumes, or "self" for a time series."""
    if n_axes == 1:
        return "self"
    name = "picture" if n_axes == 2 else "volume"
    return load_pretrained(f"{name}-fast" if preset == "fast" else name)


def load_blind_model(preset: Preset) -> ContextCascade:
    """Return the pretrained model for images whose noise is unknown."""
    return load_pretrained("picture-blind-fast" if preset == "fast" else "picture-blind")


def check_model_compatibility(model: ResolvedModel, shape: Shape, sample_rate: float | None = None) -> None:
    """Raise ValueError if `model` does not apply to a signal.

    Parameters
    ----------
    model : model dataclass, "self" or None
        Its axis count is its `n_axes`, or the length of its `patch_shape`. A model with neither is an audio model.
    shape : tuple of int
        ``(*signal_shape, n_channels)``.
    sample_rate : float, optional
    """
    if model is None or isinstance(model, str):
        return
    if type(model).__name__ in ESTIMATOR_ONLY_MODELS:
        raise ValueError(f"model is a {type(model).__name__}, which no task takes; use the methods of its estimator")
    if getattr(model, "is_complex", False) or np.iscomplexobj(getattr(model, "generators", 0)):
        raise ValueError("model is complex, but the tasks apply models to real signals; learn it from real patches")
    n_axes = _get_axis_count(model)
    if (n_axes or 1) != len(shape) - 1:
        raise ValueError(
            f"the model is for {SIGNAL_KIND_BY_AXIS_COUNT[n_axes] if n_axes else 'audio'}, but the signal has "
            f"{len(shape) - 1} signal axes; use a model learned from this kind of signal, or name other axes with "
            "channel_axis and batch_axes"
        )
    if n_axes is None and sample_rate is None:
        raise ValueError("the model is for audio, but the signal has no sample rate; pass sample_rate")
    if not isinstance(model, SparseModel):
        return
    if model.n_channels not in (1, shape[-1]):
        raise ValueError(
            f"the dictionary has {model.n_channels} channels but the signal has {shape[-1]}; "
            "check channel_axis, or use a single-channel dictionary, which applies to any channel count"
        )
    training_rate = model.origin.sample_rate
    if sample_rate is not None and training_rate is not None and sample_rate != training_rate:
        raise ValueError(
            f"the dictionary was learned at {training_rate:g} Hz but the signal is at {sample_rate:g} Hz; "
            "resample the signal, or learn a dictionary at its rate"
        )


def _get_axis_count(model: Model) -> int | None:
    if hasattr(model, "n_axes"):
        return model.n_axes
    patch_shape = getattr(model, "patch_shape", None)
    return None if patch_shape is None else len(patch_shape)


@dataclass(frozen=True)
class TaskOptions:
    """The validated keywords that all tasks share. See `circlet.denoise`."""

    model: ResolvedModel = None
    preset: Preset = "best"
    random_state: RandomState = 0
    n_jobs: int | None = None

    @classmethod
    def for_signal(
        cls,
        shape: Shape,
        sample_rate: float | None,
        model: ModelLike | None = None,
        preset: Preset = "best",
        random_state: RandomState = 0,
        n_jobs: int | None = None,
    ) -> "TaskOptions":
        """Validate the keywords, load the model, and check it against a signal of ``(*signal_shape, n_channels)``."""
        check_choice(preset, "preset", PRESETS)
        resolve_thread_count(n_jobs)
        resolved = resolve_model(model)
        check_model_compatibility(resolved, shape, sample_rate)
        return cls(resolved, preset, random_state, n_jobs)
