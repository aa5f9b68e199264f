"""Describe a stored model. The field names and values are those of the JSON output."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from circlet.cascade.model import Cascade
from circlet.dictionary.model import Dictionary
from circlet.mixture.model import Mixture
from circlet.priors.options import resolve_model
from circlet.serialization.kinds import find_schema
from circlet.utils.types import Array, Model

_NAME_BY_SCHEMA_KIND = {"dense dictionary": "K-SVD dictionary", "sound cascade": "cascade"}
_SETTING_NAMES = (
    *("n_atoms", "n_channels", "n_nonzero", "max_error", "selection", "constant_atom", "penalty", "positive"),
    *("boundary", "reconstruction_sigma"),
)


def get_signal_kind(n_axes: int, sample_rate: float | None) -> str:
    """Return the value of the JSON field "signals"."""
    return "sound" if sample_rate else ("traces", "pictures", "volumes")[n_axes - 1]


def load_stored_model(name: str) -> Model:
    """Return the model in the file `name`, or the pretrained model of that name."""
    model = resolve_model(name)
    if model is None or isinstance(model, str):
        raise ValueError(f"{name} is not a stored model; pass a file that circlet learn wrote")
    return model


def describe_model(model: Any) -> dict[str, object]:
    """Return the kind, size and settings of a model of any kind that a file can hold."""
    schema = find_schema(model)
    assert schema is not None
    shapes = _get_attributes(model, "patch_shape", "atom_shape")
    n_axes = max(map(len, shapes.values()), default=None)  # the audio networks have neither
    fields: dict[str, object] = {
        "kind": _NAME_BY_SCHEMA_KIND.get(schema.kind, schema.kind),
        "signals": "sound" if n_axes is None else get_signal_kind(n_axes, model.origin.sample_rate),
        "numbers": sum(array.size for _, array in iter_weights(model)),
        **shapes,
    }
    if isinstance(model, Dictionary):
        fields |= {"n_generators": len(model.generators), "period": model.period}
    if schema.kind.endswith("mixture"):
        fields["n_components"] = len(model.weights)
    if isinstance(model, Mixture):
        fields |= {"mean": "zero" if model.means is None else "free", "sparse": model.is_sparse}
    if hasattr(model, "passes"):
        fields["n_passes"] = len(model.passes)
    if isinstance(model, Cascade):
        fields |= {"n_colour_passes": len(model.guided), "n_components": len(model.passes[0].gate_bias)}
    fields |= _get_attributes(model, *_SETTING_NAMES)
    if n_axes is not None:
        fields |= _get_attributes(model.origin, "sample_rate", "scale", "full_scale", "mean_removed")
    return fields


def iter_weights(value: object, name: str = "") -> Iterator[tuple[str, Array]]:
    """Yield the dotted name and the value of each floating-point array in a model, in the order of its fields."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        yield name.lstrip("."), value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from iter_weights(getattr(value, field.name), f"{name}.{field.name}")
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from iter_weights(item, f"{name}.{index}")


def _get_attributes(record: object, *names: str) -> dict[str, Any]:
    """Return those of the attributes `names` that `record` has and that are not None."""
    return {name: value for name in names if (value := getattr(record, name, None)) is not None}
