"""Schemas of the mixtures."""

from circlet.serialization.schema import ModelSchema

SCHEMAS = (
    ModelSchema(
        "mixture",
        "circlet.mixture.model:Mixture",
        {"values": "stored_variances", "kept": "support", "silent": "zero_bins", "n_seen": "total_weight"},
        estimator_path="circlet.estimators.mixture:CirculantMixture",
    ),
    ModelSchema("mixture progress", "circlet.mixture.em:EMState"),
    ModelSchema(
        "Fourier mixture",
        "circlet.mixture.dense:DenseMixture",
        estimator_path="circlet.estimators.fourier_mixture:FourierMixture",
    ),
    ModelSchema(
        "Toeplitz mixture",
        "circlet.mixture.toeplitz:FilterMixture",
        estimator_path="circlet.estimators.toeplitz_mixture:ToeplitzMixture",
    ),
    ModelSchema("Toeplitz mixture progress", "circlet.mixture.toeplitz:FilterEMState"),
)
