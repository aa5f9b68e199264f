"""Schemas of the dictionaries."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema(
        "dictionary",
        "circlet.dictionary.model:Dictionary",
        estimator_path="circlet.estimators.dictionary:PhaseInvariantDictionary",
    ),
    ModelSchema(
        "dense dictionary",
        "circlet.dictionary.model:DenseDictionary",
        attribute_by_key={"atoms": "generators"},
        estimator_path="circlet.estimators.ksvd:KSVD",
    ),
    ModelSchema(
        "dictionary progress", "circlet.dictionary.learning:LearningState", attribute_by_key={"idle": "unused_counts"}
    ),
    ModelSchema(
        "convolutional dictionary",
        "circlet.dictionary.convolutional.model:ConvolutionalModel",
        estimator_path="circlet.estimators.convolutional:ConvolutionalDictionary",
    ),
)
