"""Exact likelihoods and expected sums for rows with missing samples.

Let Q be a component's precision matrix, m the missing samples, and r a row's distance from the mean, with arbitrary
fill values at m. With ``g = (Q r)[m]``, the missing samples have the conditional covariance ``C = inv(Q[m, m])``, and
their conditional mean is the fill values minus ``C g``. The observed samples have the log density

    log N(r) + (g' C g + log det(2 pi C)) / 2.

Q is never formed, since its entries depend only on lags. The kernel processes one vector of components at a time.

References
----------
Ghahramani and Jordan, "Supervised learning from incomplete data via an EM approach", 1993.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.fft

from circlet.dsp.transforms import Transform
from circlet.mixture.gaussians import SUM_THRESHOLD, compute_log_normalizers
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.matmul import matmul
from circlet.simd.vector import (
    VECTOR_BYTES,
    VectorValue,
    aligned_zeros,
    exp,
    fma,
    load,
    log,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    sqrt,
    store,
)
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array

MAX_MISSING = 128  # real numbers per row; the cost is cubic in their count
GROUP_SIZE = VECTOR_BYTES // 8  # components per float64 vector
MAX_FACTORS_PER_LOG = 24  # a product of this many Cholesky pivots cannot overflow


class _Groups(NamedTuple):
    """Arrays of shape (n_groups, n, GROUP_SIZE), with one component per lane."""

    constants: Array
    precisions: Array  # by coefficient
    means: Array
    by_lag: Array  # Q[i, j] is the sum of this over the lags from i to the mirror images of j


class _Workspace(NamedTuple):
    """Buffers for one row with m missing samples."""

    positions: Array  # (m,)
    basis: Array  # (m, size): the transform of each missing sample
    lags: Array  # (m, m, n_images)
    factor: Array  # (m * m, GROUP_SIZE): the Cholesky factor L of Q[m, m], with its diagonal inverted
    solution: Array  # (m, GROUP_SIZE)
    coefficients: Array  # (size, GROUP_SIZE)
    scores: Array  # (n_groups, GROUP_SIZE)


class Marginals:
    """A mixture over the coefficients of `transform`, for partially observed rows."""

    def __init__(self, transform: Transform, weights: Array, variances: Array, means: Array | None) -> None:
        self.transform = transform
        self.n_components = len(weights)
        self.has_means = means is not None
        shape = transform.patch_shape
        is_reflected = transform.boundary == "reflect"
        self.periods = tuple(2 * n for n in shape) if is_reflected else shape
        self.mirror_signs = np.array(list(product((1, -1) if is_reflected else (1,), repeat=len(shape))))
        # The product of two samples of one basis patch is this factor times a sum of cosines of their lags.
        n_zero_frequencies = (np.indices(shape) == 0).sum(axis=0) if is_reflected else np.zeros(shape)
        self.factors = (0.5**n_zero_frequencies / math.prod(shape))[..., None]
        if transform.is_complex:
            # The imaginary part lags by a quarter turn: one more axis, of period 4, with all power at frequency 1.
            self.periods += (4,)
            self.mirror_signs = np.c_[self.mirror_signs, np.ones(len(self.mirror_signs), int)]
            self.factors = (self.factors * [0, 1])[..., None]
        self.grid_shape = self.factors.shape[:-1]
        precisions = invert_positive(variances)[:, transform.bin_indices]
        grouped_precisions = self._group_components(precisions)
        by_lag = self._sum_cosines(grouped_precisions.reshape(-1, *self.grid_shape, GROUP_SIZE) * self.factors)
        constants = self._group_components(compute_log_normalizers(weights, precisions, 1.0)[:, None])
        constants.ravel()[self.n_components :] = -np.inf
        self.groups = _Groups(
            constants,
            grouped_precisions,
            self._group_components(np.zeros_like(precisions) if means is None else means),
            by_lag.reshape(len(by_lag), -1, GROUP_SIZE),
        )

    def compute_posterior(self, coefficients: Array, missing: Array) -> tuple[Array, Array]:
        """Return the log density of each row's observed samples, and the responsibilities."""
        return self._run_kernel(coefficients, missing, np.zeros(len(missing)))[:2]

    def compute_sums(self, coefficients: Array, missing: Array, weights: Array) -> tuple[float, Array, Array, Array]:
        """Return the expected values of the `Statistics` of the complete rows."""
        log_density, responsibilities, sums = self._run_kernel(coefficients, missing, weights)
        cosine_sums = self._sum_cosines(sums.by_lag.reshape(-1, *self.periods, GROUP_SIZE))
        conditional_variances = cosine_sums[:, *map(slice, self.grid_shape)] * self.factors
        second_moments = self._ungroup_components(sums.precisions + conditional_variances.reshape(sums.means.shape))
        first_moments = self._ungroup_components(sums.means)[:, : None if self.has_means else 0]
        log_likelihood = float(weights @ log_density)
        return log_likelihood, weights @ responsibilities, first_moments, self.transform.average_bins(second_moments)

    def _run_kernel(self, coefficients: Array, missing: Array, weights: Array) -> tuple[Array, Array, _Groups]:
        size = self.transform.size
        max_missing = int(missing.sum(axis=1).max())
        n_groups = len(self.groups.means)
        log_density = np.empty(len(missing))
        responsibilities = np.empty((len(missing), n_groups * GROUP_SIZE))
        sums = _Groups(*(aligned_zeros(array.shape, np.float64) for array in self.groups))
        workspace = _Workspace(
            np.empty(max_missing, np.intp),
            np.empty((max_missing, size)),
            np.empty((max_missing, max_missing, len(self.mirror_signs)), np.uint32),
            *(aligned_zeros((n, GROUP_SIZE), np.float64) for n in (max_missing**2, max_missing, size, n_groups)),
        )
        step = len(missing) if size <= 1024 else 1 + 1024 // max_missing  # limits the memory of the basis
        for start in range(0, len(missing), step):
            span = slice(start, start + step)
            positions = np.flatnonzero(missing[span].any(axis=0))
            _marginalize_rows(
                coefficients[span].astype(np.float64, order="C"),
                np.ascontiguousarray(missing[span][:, positions]),
                weights[span].astype(np.float64),
                self.transform.apply_forward((positions[:, None] == np.arange(size)).astype(np.float64)),
                self._compute_lags(positions),
                self.groups,
                workspace,
                log_density[span],
                responsibilities[span],
                SUM_THRESHOLD[coefficients.itemsize],
                sums,
            )
        return log_density, responsibilities[:, : self.n_components], sums

    def _compute_lags(self, positions: Array) -> Array:
        """Return the flat lag from each position to each mirror image of each other, shape (n, n, n_images)."""
        coordinates = list(np.unravel_index(positions, self.grid_shape))
        if self.transform.is_complex:
            coordinates[-1] = -coordinates[-1]
        lags = [
            coordinate[:, None, None] - (coordinate[:, None] * signs - (signs < 0))
            for coordinate, signs in zip(coordinates, self.mirror_signs.T, strict=True)
        ]
        return np.ravel_multi_index(lags, self.periods, mode="wrap").astype(np.uint32, order="C")

    def _sum_cosines(self, values: Array) -> Array:
        """Convert frequencies to lags, or back. A product of cosines is the mean of one cosine over mirror images."""
        sums = scipy.fft.fftn(values, self.periods, range(1, 1 + len(self.periods))).real
        for axis in 1 + np.flatnonzero((self.mirror_signs < 0).any(axis=0)):
            sums = (sums + np.roll(np.flip(sums, int(axis)), 1, axis)) / 2
        return np.ascontiguousarray(sums)

    def _group_components(self, values: Array) -> Array:
        padded = np.pad(values, ((0, -len(values) % GROUP_SIZE), (0, 0)), mode="edge")
        grouped = aligned_zeros((len(padded) // GROUP_SIZE, values.shape[1], GROUP_SIZE), np.float64)
        grouped[:] = padded.reshape(-1, GROUP_SIZE, values.shape[1]).transpose(0, 2, 1)
        return grouped

    def _ungroup_components(self, values: Array) -> Array:
        return values.transpose(0, 2, 1).reshape(-1, values.shape[1])[: self.n_components]


@jit_subroutine
def _compute_dot(a: Array, a_start: int, a_step: int, b: Array, b_start: int, b_step: int, n: int) -> VectorValue:
    """Return the lane-wise dot product of `n` strided rows of `a` and of `b`."""
    total = splat(a, 0)
    for k in range(n):
        left = load(a, (a_start + k * a_step) * GROUP_SIZE)
        total = fma(left, load(b, (b_start + k * b_step) * GROUP_SIZE), total)
    return total


@jit_subroutine
def _factorize(row: Array, m: int, groups: _Groups, group: int, workspace: _Workspace) -> VectorValue:
    """Fill ``workspace.factor`` with L and ``workspace.solution`` with ``inv(L) g``.

    Returns ``(g' C g - r' Q r + log det C) / 2``.
    """
    factor = workspace.factor
    solution = workspace.solution
    energy = splat(row, 0)
    for k in range(len(row)):
        distance = row[k] - load(groups.means, (group, k, 0))
        weighted = distance * load(groups.precisions, (group, k, 0))
        store(workspace.coefficients, (k, 0), weighted)
        energy = fma(distance, weighted, energy)
    matmul(workspace.basis[:m], workspace.coefficients, solution)
    pivot_product = splat(row, 1)
    for j in range(m):
        inverse_pivot = splat(row, 0)
        for i in range(j, m):
            precision = splat(row, 0)
            for image in range(workspace.lags.shape[2]):
                precision += load(groups.by_lag, (group, workspace.lags[i, j, image], 0))
            entry = precision - _compute_dot(factor, i * m, 1, factor, j * m, 1, j)
            if i == j:  # Q is singular if the missing samples span a frequency that has no variance
                inverse_pivot = 1 / sqrt(maximum(entry, precision * 1e-13 + 1e-20))
            store(factor, (i * m + j, 0), inverse_pivot if i == j else entry * inverse_pivot)
        value = (load(solution, (j, 0)) - _compute_dot(factor, j * m, 1, solution, 0, 1, j)) * inverse_pivot
        store(solution, (j, 0), value)
        energy -= value * value
        pivot_product *= inverse_pivot
        if j == m - 1 or (j + 1) % MAX_FACTORS_PER_LOG == 0:
            energy -= 2 * log(pivot_product)
            pivot_product = splat(row, 1)
    return energy * -0.5


@jit_subroutine
def _add_expectations(
    row: Array, m: int, groups: _Groups, group: int, workspace: _Workspace, weights: VectorValue, sums: _Groups
) -> None:
    """Add the completed row's distance to ``sums.means``, its square to ``sums.precisions``, and C to the lags."""
    factor = workspace.factor
    solution = workspace.solution
    for i in range(m):  # inv(L), in place
        for j in range(i):
            entry = _compute_dot(factor, i * m + j, 1, factor, j * m + j, m, i - j) * load(factor, (i * m + i, 0))
            store(factor, (i * m + j, 0), 0.0 - entry)
    for i in range(m):
        store(solution, (i, 0), _compute_dot(factor, i * m + i, m, solution, i, 1, m - i))
        for j in range(i + 1):
            covariance = _compute_dot(factor, i * m + i, m, factor, i * m + j, m, m - i)
            entry = covariance * weights * (1.0 if i == j else 2.0)
            for image in range(workspace.lags.shape[2]):
                lag_index = (group, workspace.lags[i, j, image], 0)
                store(sums.by_lag, lag_index, load(sums.by_lag, lag_index) + entry)
    matmul(workspace.basis[:m].T, solution, workspace.coefficients)
    for k in range(len(row)):
        index = (group, k, 0)
        distance = row[k] - load(groups.means, index) - load(workspace.coefficients, (k, 0))
        store(sums.means, index, fma(distance, weights, load(sums.means, index)))
        store(sums.precisions, index, fma(distance * distance, weights, load(sums.precisions, index)))


@jit_subroutine
def _gather_missing(missing: Array, basis: Array, lags: Array, workspace: _Workspace) -> int:
    """Copy one row's part of `basis` and `lags` to `workspace`, and return the number of missing samples."""
    m = 0
    for position in range(len(missing)):
        if missing[position]:
            workspace.positions[m] = position
            for k in range(basis.shape[1]):
                workspace.basis[m, k] = basis[position, k]
            for j in range(m + 1):
                for image in range(lags.shape[2]):
                    workspace.lags[m, j, image] = lags[position, workspace.positions[j], image]
            m += 1
    return m


@jit_kernel_no_alloc
def _marginalize_rows(
    rows: Array,
    missing: Array,
    weights: Array,
    basis: Array,
    lags: Array,
    groups: _Groups,
    workspace: _Workspace,
    log_density: Array,
    responsibilities: Array,
    threshold: float,
    sums: _Groups,
) -> None:
    """Fill `log_density` and `responsibilities`, and add the rows of positive weight to `sums`."""
    scores = workspace.scores
    n_groups = len(scores)
    for i in range(len(rows)):
        m = _gather_missing(missing[i], basis, lags, workspace)
        peaks = splat(rows, -math.inf)
        for group in range(n_groups):
            score = load(groups.constants, (group, 0, 0)) + _factorize(rows[i], m, groups, group, workspace)
            store(scores, (group, 0), score)
            peaks = maximum(score, peaks)
        peak = reduce_max(peaks)
        total = 0.0
        for group in range(n_groups):
            exponentials = exp(load(scores, (group, 0)) - peak)
            store(scores, (group, 0), exponentials)
            total += reduce_sum(exponentials)
        log_density[i] = peak + math.log(total) + m * math.log(2 * math.pi) / 2
        for group in range(n_groups):
            posterior = load(scores, (group, 0)) / total
            store(responsibilities, (i, group * GROUP_SIZE), posterior)
            if weights[i] > 0 and reduce_max(posterior) > threshold:
                _factorize(rows[i], m, groups, group, workspace)
                _add_expectations(rows[i], m, groups, group, workspace, posterior * weights[i], sums)
