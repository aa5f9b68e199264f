"""Schemas of the context cascade."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema("context cascade", "circlet.cascade.context_model:ContextCascade"),
    ModelSchema("context architecture", "circlet.cascade.context_model:ContextArchitecture"),
)
