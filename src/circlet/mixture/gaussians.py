"""Evaluation of a mixture of Gaussians with diagonal covariances."""

import math
from typing import NamedTuple

import numpy as np

from circlet.mixture.kernels import SLOTS, SUM_VECTORS, ScoreTables, Sums, Workspace, run_e_step
from circlet.mixture.scoring import TILE_VECTORS, SparseSlopes
from circlet.simd.vector import VECTOR_BYTES, aligned_empty, aligned_zeros, pad_to_vector_width, round_up_to_lanes
from circlet.tiling.plan import round_up
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array, DType

# By item size: a component whose linear form cancels more nats per coefficient than this is evaluated directly.
MAX_CANCELLATION = {4: 256, 8: 1e5}
MAX_SPARSE_DENSITY = 0.3  # a sparse term costs about three dense ones
SUM_THRESHOLD = {4: 1e-5, 8: 1e-14}  # by item size: smaller responsibilities are omitted from sums
POSTERIOR_THRESHOLD = 1e-22  # outside sums, only responsibilities under this may be returned as 0
MAX_TILE_SIZE = TILE_VECTORS * VECTOR_BYTES // 4  # rows


class _KernelModel(NamedTuple):
    """The model's arguments of `run_e_step`, for one dtype."""

    tables: ScoreTables
    means: Array | None
    sparse: SparseSlopes | None
    initial_indices: Array


def compute_log_normalizers(weights: Array, precisions: Array, multiplicity: Array | float) -> Array:
    """Return each component's log weight plus its log density at its mean."""
    logarithms = np.log(precisions / (2 * np.pi), out=np.zeros(precisions.shape), where=precisions > 0)
    return np.log(weights) + (logarithms * multiplicity).sum(axis=1) / 2


class DiagonalGaussians:
    """``log p(z, c) = log weight_c - sum_f multiplicity_f * ((z_f - mean_cf)**2 / v_cf + log(2 pi v_cf)) / 2``.

    The methods take `features` z of shape (n_rows, n_features), optionally padded to the vector width. They are float32
    or float64, and their squares and the variances must lie well inside that dtype's range.

    Parameters
    ----------
    weights : array of shape (n_components,)
    variances : array of shape (n_components, n_features)
        Features of variance 0 are ignored.
    multiplicity : array of shape (n_features,)
    means : array of shape (n_components, n_features), optional
        Without means, the features are the square roots of a periodogram.
    """

    def __init__(self, weights: Array, variances: Array, multiplicity: Array, means: Array | None = None) -> None:
        self.weights = weights
        self.variances = variances
        self.multiplicity = multiplicity
        self.means = means
        self._kernel_models: dict[DType, _KernelModel] = {}

    def compute_log_density(self, features: Array) -> Array:
        """Return the mixture's log density at each row, shape (n_rows,)."""
        return self._run_kernel(features)

    def compute_posterior(self, features: Array) -> tuple[Array, Array]:
        """Return the log density, shape (n_rows,), and the responsibilities, shape (n_rows, n_components)."""
        responsibilities = np.zeros((len(features), len(self.weights)), features.dtype)
        return self._run_kernel(features, out=responsibilities), responsibilities

    def compute_expectation(self, features: Array, table: Array) -> Array:
        """Return ``responsibilities @ table`` without storing the responsibilities.

        `table` has one row per component, and comes from `pad_to_vector_width` with the dtype of `features`.
        """
        expectation = np.empty((len(features), table.shape[1]), features.dtype)
        self._run_kernel(features, table, expectation)
        return expectation

    def compute_sums(self, features: Array, row_weights: Array) -> tuple[float, Array, Array, Array]:
        """Return weighted sums over rows: of the log density and, per component, of 1, ``z - mean`` and its square."""
        n_components, n_features = self.variances.shape
        n_first_moments = 0 if self.means is None else n_features
        sums = Sums(
            np.zeros(round_up(len(row_weights), MAX_TILE_SIZE), features.dtype),
            np.zeros(n_components),
            aligned_zeros((n_components, _round_up_to_sum_width(n_first_moments, features.dtype)), features.dtype),
            aligned_zeros((n_components, _round_up_to_sum_width(n_features, features.dtype)), features.dtype),
        )
        sums.row_weights[: len(row_weights)] = row_weights
        log_likelihood = float(self._run_kernel(features, sums=sums) @ row_weights)
        first_moments = sums.first_moments[:, :n_first_moments].astype(float)
        return log_likelihood, sums.counts, first_moments, sums.second_moments[:, :n_features].astype(float)

    def get_kernel_model(self, dtype: DType) -> _KernelModel:
        """Return the kernel's tables for features of `dtype`, building them on first use."""
        if dtype not in self._kernel_models:
            self._kernel_models[dtype] = self._build_kernel_model(dtype)
        return self._kernel_models[dtype]

    def _run_kernel(
        self, features: Array, table: Array | None = None, out: Array | None = None, sums: Sums | None = None
    ) -> Array:
        n_rows = len(features)
        n_features = self.variances.shape[1]
        dtype = features.dtype
        width = round_up_to_lanes(n_features, dtype)
        if features.shape[1] not in (n_features, width):
            raise ValueError(f"the components have {n_features} features but the rows have {features.shape[1]}")
        if features.shape[1] != width or not features.flags.carray:
            features = pad_to_vector_width(features, dtype)
        model = self.get_kernel_model(dtype)
        empty = np.empty((0, 0), dtype)
        table = empty if table is None else table
        peaks, totals = aligned_empty((2, round_up(n_rows, MAX_TILE_SIZE)), dtype)
        run_e_step(
            features,
            n_features,
            model.tables,
            model.means,
            model.sparse,
            _allocate_workspace(model, width, table.shape),
            POSTERIOR_THRESHOLD if sums is None else SUM_THRESHOLD[dtype.itemsize],
            peaks,
            totals,
            table,
            empty if out is None else out,
            sums or Sums(empty.ravel(), np.empty(0), empty, empty),
        )
        return peaks[:n_rows].astype(np.float64) + np.log(totals[:n_rows])

    def _build_kernel_model(self, dtype: DType) -> _KernelModel:
        n_components, n_features = self.variances.shape
        precisions = invert_positive(self.variances.astype(np.float64))
        quadratic_slopes = -precisions * self.multiplicity / 2
        constants = compute_log_normalizers(self.weights, precisions, self.multiplicity)
        max_cancellation = MAX_CANCELLATION[dtype.itemsize] * self.multiplicity.sum()
        slopes = np.column_stack([quadratic_slopes, constants])
        feature_weights, bounds = self._compute_bounds(constants)
        is_direct = np.zeros(n_components, bool)
        means = None
        sparse = None
        if self.means is not None:
            cancellation = -(quadratic_slopes * self.means**2).sum(axis=1)
            is_direct = cancellation > max_cancellation
            slopes[:, -1] -= np.where(is_direct, 0, cancellation)
            slopes = np.hstack([slopes, -2 * quadratic_slopes * self.means * ~is_direct[:, None]])
            means = aligned_zeros((n_components, _round_up_to_sum_width(n_features, dtype)), dtype)
            means[:, :n_features] = self.means
        elif sparse_form := self._compute_sparse_form(precisions, constants, max_cancellation):
            sparse_slopes, feature_weights, is_direct = sparse_form
            sparse = _pack_slope_pairs(sparse_slopes[~is_direct], dtype)
        direct_components = np.flatnonzero(is_direct)
        fixed_components = direct_components if sparse is None else np.argsort(~is_direct, kind="stable")
        indices = np.tile(np.arange(n_components, dtype=np.int64), (4, 1))
        indices[SLOTS] = -1
        indices[SLOTS, fixed_components] = np.arange(len(fixed_components))
        tables = ScoreTables(
            pad_to_vector_width(slopes, dtype), direct_components, feature_weights.astype(dtype), bounds
        )
        return _KernelModel(tables, means, sparse, indices)

    def _compute_bounds(self, constants: Array) -> tuple[Array, Array]:
        """Return weights g and `ScoreTables.bounds`: ``sum(m d**2 / v) >= sum(g |d|)**2 / sum(g**2 v / m)``.

        This is the Cauchy-Schwarz inequality, which holds for any g.
        """
        has_variance = self.variances[0] > 0
        norm_weights = (
            has_variance * self.multiplicity * np.exp(-np.log(self.variances + ~has_variance).mean(axis=0) / 2)
        )
        curvatures = 0.5 * invert_positive(self.variances @ (norm_weights**2 / self.multiplicity))
        # The factor allows for the rounding error of a row's norm.
        offsets = np.zeros(len(curvatures)) if self.means is None else np.abs(self.means) @ norm_weights * 1.001
        return norm_weights, np.column_stack([constants, curvatures, offsets])

    def _compute_sparse_form(
        self, precisions: Array, constants: Array, max_cancellation: float
    ) -> tuple[Array, Array, Array] | None:
        """Score all features at the floor through one sum, and correct the others. Return None if that is not faster.

        Returns the slopes, most of which are zero; the weights of the sum; and which components would cancel too much.
        """
        floor_precisions = precisions.max(axis=1, keepdims=True)
        # A feature that is above the floor in all components is often the largest, so it is left out of the sum.
        is_summed = (precisions == floor_precisions).any(axis=0) & (precisions[0] > 0)
        corrections = (floor_precisions * is_summed - precisions) * self.multiplicity / 2
        sum_weights = self.multiplicity * is_summed
        is_direct = floor_precisions[:, 0] * (self.variances @ sum_weights) / 2 > max_cancellation
        if np.count_nonzero(corrections) / corrections.size + is_direct.mean() >= MAX_SPARSE_DENSITY:
            return None
        return np.column_stack([corrections, constants, -floor_precisions / 2]), sum_weights, is_direct


def _pack_slope_pairs(slopes: Array, dtype: DType) -> SparseSlopes:
    pairs = np.pad(slopes, ((0, len(slopes) % 2), (0, 0))).reshape(-1, 2, slopes.shape[1]).transpose(0, 2, 1)
    is_used = (pairs[..., 0] != 0) | (pairs[..., 1] != 0)
    n_terms = is_used.sum(axis=1)
    terms = np.argsort(~is_used, axis=1, kind="stable")[:, : n_terms.max()]
    packed_slopes = np.take_along_axis(pairs, terms[..., None], axis=1)
    return SparseSlopes(packed_slopes.astype(dtype, order="C"), terms.astype(np.int32, order="C"), n_terms)


def _round_up_to_sum_width(n_features: int, dtype: DType) -> int:
    return round_up(n_features, SUM_VECTORS * VECTOR_BYTES // dtype.itemsize)


def _allocate_workspace(model: _KernelModel, width: int, table_shape: tuple[int, ...]) -> Workspace:
    """Carve the buffers out of one allocation, whose cost would otherwise dominate on a few rows."""
    slopes = model.tables.slopes
    lanes = VECTOR_BYTES // slopes.itemsize
    tile_size = TILE_VECTORS * lanes
    shapes = (
        (tile_size * width + SUM_VECTORS * lanes,),
        (slopes.shape[1] + lanes, tile_size),  # the transposition writes up to 3 rows past the last term
        slopes.shape if model.sparse is None else (0, 0),
        (len(slopes) + 1, tile_size),
        (len(slopes), tile_size),
        table_shape,
    )
    remaining = aligned_empty((sum(map(math.prod, shapes)),), slopes.dtype)
    buffers = []
    for shape in shapes:
        buffers.append(remaining[: math.prod(shape)].reshape(shape))
        remaining = remaining[buffers[-1].size :]
    buffers[0].fill(0)  # the rows past the end of a short batch
    return Workspace._make([*buffers, model.initial_indices.copy()])
