"""Every kind of record that a model file may hold."""

from circlet.serialization.kinds import audio, cascade, common, context, dictionary, mixture
from circlet.serialization.schema import ModelSchema

SCHEMA_BY_KIND = {
    schema.kind: schema
    for module in (common, dictionary, mixture, cascade, context, audio)
    for schema in module.SCHEMAS
}


def find_schema(model: object) -> ModelSchema | None:
    """Return the schema of `model`'s class, or None if a model file cannot hold it."""
    class_path = f"{type(model).__module__}:{type(model).__name__}"
    return next((schema for schema in SCHEMA_BY_KIND.values() if schema.class_path == class_path), None)
