"""Initialization by divisive clustering: repeatedly split the cluster whose halves gain the most likelihood.

A split may cut through a true cluster, so a few more clusters than requested are made, and the closest are then merged.
Every component therefore starts with rows of its own, which k-means++ does not guarantee for spectra.

References
----------
Boley, "Principal direction divisive partitioning", 1998.
"""

from dataclasses import dataclass, replace

import numpy as np

from circlet.utils.types import Array

PRIOR_ROW_COUNT = 2.0  # a cluster's spectrum is shrunk toward its parent's with the weight of this many rows
POWER_ITERATIONS = 4
DUPLICATE_SPLIT_GAIN = np.finfo(float).min  # identical rows are split only if nothing else can be
MAX_EXTRA_CLUSTERS = 16
MAX_PAIR_VALUES = 1 << 22  # above this many cluster pairs times features, merging is not worth its cost
LOG_OFFSET = 0.2  # relative to a row's mean power; keeps near-zero powers from dominating the logarithms


@dataclass(frozen=True, eq=False)
class _Cluster:
    row_indices: Array
    weight: float
    mean: Array
    variances: Array
    cost: float  # the negative log likelihood of its rows


@dataclass(frozen=True, eq=False)
class _Splitter:
    features: Array
    weights: Array
    multiplicity: Array
    min_variances: Array
    has_means: bool
    is_complex: bool
    initial_direction: Array

    def fit_cluster(self, row_indices: Array, parent: _Cluster | None) -> _Cluster:
        features = self.features[row_indices]
        weight = float(self.weights[row_indices].sum())
        fractions = self.weights[row_indices] / weight
        mean = fractions @ features if self.has_means else np.zeros(features.shape[1], features.dtype)
        powers = fractions @ (features - mean) ** 2 + self.min_variances
        variances = powers
        if parent is not None:
            n_rows = max(weight, 1) - self.has_means
            n_values = n_rows * self.multiplicity.sum()
            gain = (n_rows * (powers / parent.variances) @ self.multiplicity + 1) / (n_values + 1)
            variances = (n_rows * powers + PRIOR_ROW_COUNT * gain * parent.variances) / (n_rows + PRIOR_ROW_COUNT)
        cost = weight * ((np.log(variances) + powers / variances) @ self.multiplicity / 2 - np.log(weight))
        return _Cluster(row_indices, weight, mean, variances, cost)

    def split_cluster(self, parent: _Cluster) -> tuple[float, list[_Cluster]]:
        """Return the likelihood gain and the halves of the best split: by log spectrum, shape or mean."""
        row_indices = parent.row_indices
        if len(row_indices) < 2:
            return -np.inf, []
        distances = self.features[row_indices] - parent.mean
        if (distances == distances[0]).all():  # the halves must be identical, or one would take every row
            sides = np.array_split(row_indices, 2)
            return DUPLICATE_SPLIT_GAIN, [replace(parent, row_indices=i, weight=self.weights[i].sum()) for i in sides]
        powers = distances**2 / parent.variances.astype(distances.dtype)
        embeddings = [np.log(powers + (LOG_OFFSET * powers.mean(axis=1, keepdims=True) + 1e-6))]
        if self.is_complex:  # fading changes a row's level, but not the bins that hold its power
            magnitudes = np.abs(distances)
            embeddings.append(magnitudes / (np.linalg.norm(magnitudes, axis=1, keepdims=True) + 1e-12))
        if self.has_means:
            embeddings.append(distances)
        candidates = [
            [self.fit_cluster(row_indices[side], parent) for side in self._bisect_points(points, row_indices)]
            for points in embeddings
        ]
        halves = min(candidates, key=lambda pair: pair[0].cost + pair[1].cost)
        return parent.cost - halves[0].cost - halves[1].cost, halves

    def _bisect_points(self, points: Array, row_indices: Array) -> tuple[Array, Array]:
        """Split `points` along their principal axis, at the threshold that minimizes the within-class variance."""
        fractions = self.weights[row_indices] / self.weights[row_indices].sum()
        points = points - fractions @ points
        projections = points @ self.initial_direction
        for _ in range(POWER_ITERATIONS):
            direction = (fractions * projections) @ points
            projections = points @ (direction / (np.abs(direction).max() or 1))
            projections /= np.abs(projections).max() or 1
        order = np.argsort(projections)
        masses = np.cumsum(fractions[order], dtype=float)
        moments = np.cumsum((fractions * projections)[order], dtype=float)
        between_class_variance = moments[:-1] ** 2 / (masses[:-1] * (masses[-1] - masses[:-1]) + 1e-30)
        split = 1 + between_class_variance.argmax() if between_class_variance.any() else len(order) // 2
        return order[:split], order[split:]


def initialize_components(
    features: Array,
    weights: Array,
    multiplicity: Array,
    min_variances: Array,
    n_components: int,
    has_means: bool,
    is_complex: bool,
    rng: np.random.Generator,
) -> tuple[Array, Array, Array]:
    """Return the weights, means and variances of `n_components` clusters, with similar clusters adjacent.

    `features` has at least `n_components` rows, and all `weights` are positive.
    """
    n_features = len(min_variances)
    unit_weight = max(weights.min(), weights.mean() / 10)  # integer weights then act as repeats, at any scale
    weights = np.maximum(weights / unit_weight, 1e-12).astype(features.dtype)
    initial_direction = rng.normal(1, 1, n_features).astype(features.dtype)
    splitter = _Splitter(features, weights, multiplicity, min_variances, has_means, is_complex, initial_direction)
    n_extra = min(2 * (n_components - 1), MAX_EXTRA_CLUSTERS) if n_components**2 * n_features <= MAX_PAIR_VALUES else 0
    clusters = [splitter.fit_cluster(np.arange(len(features)), None)]
    splits = [splitter.split_cluster(clusters[0])] if n_components > 1 else []
    while len(clusters) < n_components + n_extra:
        best_index = max(range(len(splits)), key=lambda index: splits[index][0])
        gain, halves = splits[best_index]
        if len(clusters) >= n_components and gain <= DUPLICATE_SPLIT_GAIN:
            break
        clusters[best_index : best_index + 1] = halves
        splits[best_index : best_index + 1] = map(splitter.split_cluster, halves)
    table = np.array([np.r_[cluster.weight, cluster.mean, cluster.variances] for cluster in clusters], np.float64)
    if len(table) > n_components:
        table = _merge_closest_clusters(table, n_components, multiplicity)
    return table[:, 0] / table[:, 0].sum(), table[:, 1 : 1 + n_features], table[:, 1 + n_features :]


def _merge_closest_clusters(table: Array, n_clusters: int, multiplicity: Array) -> Array:
    """Merge the pairs that lose the least likelihood. A row of `table` is a weight, means and variances."""
    means = slice(1, 1 + len(multiplicity))
    variances = slice(1 + len(multiplicity), None)

    def compute_costs(rows: Array) -> Array:
        return rows[..., 0] * (np.log(rows[..., variances]) @ multiplicity / 2 - np.log(rows[..., 0]))

    def merge_with_each(i: int) -> Array:
        fractions = table[:, :1] / (table[:, :1] + table[i, 0])
        merged = table[i] + fractions * (table - table[i])
        merged[:, 0] = table[:, 0] + table[i, 0]
        merged[:, variances] += fractions * (1 - fractions) * (table[:, means] - table[i, means]) ** 2
        return merged

    costs = compute_costs(table)
    losses = np.array([compute_costs(merge_with_each(i)) for i in range(len(table))]) - costs - costs[:, None]
    is_retained = np.ones(len(table), bool)
    while is_retained.sum() > n_clusters:
        is_candidate = np.triu(is_retained & is_retained[:, None], 1)
        i, j = divmod(int(np.where(is_candidate, losses, np.inf).argmin()), len(table))
        table[i] = merge_with_each(i)[j]
        is_retained[j] = False
        costs[i] = compute_costs(table[i])
        losses[i] = compute_costs(merge_with_each(i)) - costs - costs[i]
        losses[:, i] = losses[i]
    return table[is_retained]
