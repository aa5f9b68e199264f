"""The M step: the constrained variances that maximize the likelihood, given each component's mean power."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from circlet.mixture.features import estimate_signal_variance
from circlet.utils.types import Array

RELATIVE_FLOOR = 1e-6  # the minimum variance of a bin, relative to that bin's variance over all data
ZERO_POWER = 1e-12  # relative to the signal's variance, a smaller power is float32 rounding error
ZERO_MEAN_POWER = 1e-7  # the same at frequency zero, where the residue of subtracting a mean grows with that mean
SPARSE_ITERATIONS = 2


@dataclass(frozen=True, eq=False)
class VarianceConstraints:
    """Constraints on the variances. Arrays have shape (n_bins,)."""

    has_variance: Array
    min_variances: Array
    noise: Array
    multiplicity: Array
    support_size: int | None

    @classmethod
    def from_moments(
        cls,
        data_variances: Array,
        data_powers: Array,
        noise: Array,
        multiplicity: Array,
        density: float,
        reconstruction_variance: float | None,
    ) -> Self:
        """Derive the constraints from the variance and the mean square of all data in each bin."""
        n_bins = len(data_powers)
        signal_variance = estimate_signal_variance(data_variances, data_powers.mean())
        has_variance = data_powers > signal_variance * np.r_[ZERO_MEAN_POWER, np.full(n_bins - 1, ZERO_POWER)]
        floors = RELATIVE_FLOOR * np.maximum(data_variances, RELATIVE_FLOOR * signal_variance)
        if has_variance.any() and (density < 1 or reconstruction_variance is not None):
            # A sparse spectrum needs one floor for all bins.
            floors = np.full(n_bins, max(floors[has_variance].min(), reconstruction_variance or 0))
        support_size = max(1, round(density * n_bins)) if density < 1 else None
        return cls(has_variance, floors, noise, multiplicity, support_size)

    def estimate_variances(self, powers: Array, previous_variances: Array | None = None) -> Array:
        """Return the maximum-likelihood variances for noisy rows of mean `powers`, shape (n_components, n_bins)."""
        variances = powers - self.noise
        bins = self.has_variance
        if self.support_size is not None and self.support_size < bins.sum():
            # A sparse spectrum plus noise is sparse only for white noise, so colored noise is replaced by its mean.
            white_noise = self.noise[bins].mean()
            noisy_powers = np.maximum(variances[:, bins] + white_noise, 0)
            min_floor = self.min_variances[0] + white_noise
            initial = noisy_powers if previous_variances is None else previous_variances[:, bins] + white_noise
            floors = np.maximum(initial.min(axis=1), min_floor)
            for _ in range(SPARSE_ITERATIONS):
                sparse_variances = _select_support(noisy_powers, self.multiplicity[bins], self.support_size, floors)
                floors = np.maximum(sparse_variances.min(axis=1), min_floor)
            variances[:, bins] = sparse_variances - white_noise
        return np.maximum(variances, self.min_variances) * bins


def _select_support(powers: Array, multiplicity: Array, support_size: int, floors: Array) -> Array:
    """Keep the bins that gain the most likelihood over `floors`, and give the others their maximum-likelihood floor.

    Each half is optimal given the other, so the likelihood never decreases.
    """
    ratios = np.maximum(powers / floors[:, None], 1)
    gains = multiplicity * (ratios - 1 - np.log(ratios))
    support, floor_bins = np.split(np.argpartition(-gains, support_size, axis=1), [support_size], axis=1)
    support = np.take_along_axis(support, np.take_along_axis(powers, support, axis=1).argsort(axis=1), axis=1)
    # A support bin under the floor bins' mean joins them, which lowers it: the floor is the minimum running mean.
    energies = powers * multiplicity
    floor_energy = np.take_along_axis(energies, floor_bins, axis=1).sum(axis=1)
    ordered_energies = np.c_[floor_energy, np.take_along_axis(energies, support, axis=1)]
    ordered_sizes = np.c_[multiplicity[floor_bins].sum(axis=1), multiplicity[support]]
    floor = (ordered_energies.cumsum(axis=1) / ordered_sizes.cumsum(axis=1)).min(axis=1, keepdims=True)
    variances = np.maximum(powers, floor)
    np.put_along_axis(variances, floor_bins, floor, axis=1)
    return variances
