"""Schemas of the records that all models share."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema("origin", "circlet.data.metadata:TrainingMetadata"),
    ModelSchema("checkpoint", "circlet.serialization.checkpoint:CheckpointRecord"),
)
