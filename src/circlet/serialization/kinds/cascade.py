"""Schemas of the cascades for images and volumes."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema("cascade", "circlet.cascade.model:Cascade"),
    ModelSchema("cascade pass", "circlet.cascade.model:CascadePass", {"gate_colour": "gate_noise_weights"}),
    ModelSchema("cascade tuning", "circlet.cascade.model:TuningState"),
)
