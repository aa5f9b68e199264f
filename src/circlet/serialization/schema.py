"""The mapping between a model file's frozen kinds and keys, and the classes and attributes that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pkgutil import resolve_name


@dataclass(frozen=True)
class ModelSchema:
    """How one frozen dataclass is stored.

    Attributes
    ----------
    kind : str
        The name in the file. It never changes.
    class_path : str
        The dataclass as ``"module:name"``; imported on first use.
    attribute_by_key : mapping of str to str
        File key to attribute name, for each attribute whose name is not its key. Keys never change.
    estimator_path : str, optional
        The estimator that `circlet.load` wraps the dataclass in, as ``"module:name"``.
    """

    kind: str
    class_path: str
    attribute_by_key: Mapping[str, str] = field(default_factory=dict)
    estimator_path: str | None = None

    def load_class(self) -> type:
        """Import and return the dataclass."""
        return resolve_name(self.class_path)

    def list_fields(self) -> dict[str, str]:
        """Return the attribute name of every file key."""
        key_by_attribute = {attribute: key for key, attribute in self.attribute_by_key.items()}
        attributes = [model_field.name for model_field in fields(self.load_class()) if model_field.init]
        return {key_by_attribute.get(attribute, attribute): attribute for attribute in attributes}
