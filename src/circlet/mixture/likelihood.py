"""The E step: a mixture's density at rows, and the sums that the M step needs."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circlet.data.batches import add_statistics
from circlet.mixture.features import EncodedBatch, Encoder
from circlet.mixture.gaussians import DiagonalGaussians
from circlet.mixture.imputation import impute_missing
from circlet.mixture.marginal import MAX_MISSING, Marginals
from circlet.mixture.model import Mixture
from circlet.utils.types import Array


class Statistics(NamedTuple):
    """Sums over rows, weighted by responsibility, in the encoder's units. They are additive over batches."""

    log_likelihood: float
    counts: Array  # (n_components,)
    first_moments: Array  # (n_components, transform.size), of the distance from the mean; no columns for zero means
    second_moments: Array  # (n_components, n_bins), of its square


class Likelihood:
    """A model in an encoder's units.

    Parameters
    ----------
    model : Mixture
    noise : float or array of shape (n_bins,)
        The variance of the noise in the rows, in the layout of `Mixture.variances`.
    encoder : Encoder, optional
        By default ``Encoder.from_model(model)``.
    """

    def __init__(self, model: Mixture, noise: Array | float = 0.0, encoder: Encoder | None = None) -> None:
        self.encoder = encoder or Encoder.from_model(model)
        self.weights = model.weights.astype(np.float64)
        variances = model.variances
        self.variances = (variances + noise) * (variances > 0) / self.encoder.scale**2
        self.means = None
        if model.means is not None:
            self.means = self.encoder.compute_coefficients(model.means.astype(np.float64, order="C"))

    @cached_property
    def components(self) -> DiagonalGaussians:
        """The Gaussians over the encoder's features."""
        variances = self.encoder.to_features(self.variances)
        return DiagonalGaussians(self.weights, variances, self.encoder.multiplicity, self.means)

    @cached_property
    def _marginals(self) -> Marginals:
        return Marginals(self.encoder.transform, self.weights, self.variances, self.means)

    @cached_property
    def _n_dimensions(self) -> float:
        """The number of coefficients that have variance."""
        return float(self.encoder.transform.multiplicity @ (self.variances[0] > 0))

    def compute_posterior(self, rows: Array, with_responsibilities: bool = True) -> tuple[Array, Array]:
        """Return the log density of each row's observed samples, in the rows' units, and the responsibilities.

        The shapes are (n_rows,) and (n_rows, n_components), or (n_rows, 0) if not `with_responsibilities`.
        """
        batch = self.encoder.encode(rows, np.ones(len(rows)))
        features, n_missing = self._impute_features(batch)
        if with_responsibilities:
            log_density, responsibilities = self.components.compute_posterior(features)
        else:
            log_density = self.components.compute_log_density(features)
            responsibilities = np.empty((len(rows), 0), features.dtype)
        log_scale = math.log(self.encoder.scale)
        log_density -= self._n_dimensions * log_scale
        if not len(n_missing):
            return log_density, responsibilities
        n_columns = responsibilities.shape[1]
        log_density[batch.incomplete_rows] *= 1 - n_missing / self.encoder.transform.size
        is_exact = n_missing <= MAX_MISSING
        if is_exact.any():
            exact_rows = batch.incomplete_rows[is_exact]
            marginal, posterior = self._marginals.compute_posterior(
                batch.coefficients[is_exact], batch.missing[is_exact]
            )
            log_density[exact_rows] = marginal - (self._n_dimensions - n_missing[is_exact]) * log_scale
            responsibilities[exact_rows] = posterior[:, :n_columns]
        is_unobserved = batch.weights == 0
        log_density[is_unobserved] = 0
        responsibilities[is_unobserved] = self.weights[:n_columns]
        return log_density, responsibilities

    def compute_statistics(self, batch: EncodedBatch) -> Statistics:
        """Return the sums over one batch. Their log likelihood is in the rows' units."""
        if not len(batch.incomplete_rows):
            return self._sum_complete_rows(batch.features, batch.weights)
        features, n_missing = self._impute_features(batch)
        is_exact = n_missing <= MAX_MISSING
        exact_rows = batch.incomplete_rows[is_exact]
        exact_weights = batch.weights[exact_rows]
        weights = batch.weights.copy()
        weights[exact_rows] = 0
        statistics = self._sum_complete_rows(features, weights)
        if not len(exact_rows):
            return statistics
        log_likelihood, *sums = self._marginals.compute_sums(
            batch.coefficients[is_exact], batch.missing[is_exact], exact_weights
        )
        log_likelihood -= float((self._n_dimensions - n_missing[is_exact]) @ exact_weights) * math.log(
            self.encoder.scale
        )
        return add_statistics(statistics, Statistics(log_likelihood, *sums))

    def _sum_complete_rows(self, features: Array, weights: Array) -> Statistics:
        log_likelihood, counts, first_moments, second_moments = self.components.compute_sums(features, weights)
        log_likelihood -= self._n_dimensions * weights.sum() * math.log(self.encoder.scale)
        return Statistics(log_likelihood, counts, first_moments, self.encoder.to_bins(second_moments))

    def _impute_features(self, batch: EncodedBatch) -> tuple[Array, Array]:
        """Return the features, imputed in rows with over `MAX_MISSING` missing, and each incomplete row's count."""
        n_missing = batch.missing.sum(axis=1)
        is_imputed = (n_missing > MAX_MISSING) & (batch.weights[batch.incomplete_rows] > 0)
        if not is_imputed.any():
            return batch.features, n_missing
        features = batch.features.copy()
        imputed = impute_missing(
            batch.coefficients[is_imputed], batch.missing[is_imputed], self.encoder, self.components
        )
        features[batch.incomplete_rows[is_imputed]] = self.encoder.compute_features(imputed)
        return features, n_missing
