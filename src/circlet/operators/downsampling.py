"""Antialiased bicubic downsampling, as Pillow and MATLAB compute it."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from circlet.operators.base import LinearOperator
from circlet.utils.backend import get_namespace, to_device_of
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array, EagerArray, Shape

BLOCK_ROWS = 48
MIN_ENTRY = 1e-7  # smaller entries are dropped, which makes the pseudoinverse banded


class BandedMatrix:
    """A banded matrix, stored as dense float32 blocks of rows."""

    def __init__(self, matrix: Array) -> None:
        self.n_rows = len(matrix)
        self.blocks = []
        for start in range(0, self.n_rows, BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            is_kept = np.abs(matrix[rows]) > MIN_ENTRY
            indices = np.flatnonzero(is_kept.any(axis=0))
            columns = slice(indices[0], indices[-1] + 1)
            self.blocks.append((rows, columns, (matrix[rows] * is_kept)[:, columns].astype(np.float32)))

    def apply_along_axis(self, planes: EagerArray, axis: int) -> EagerArray:
        """Multiply each line of `planes` along `axis` by the matrix."""
        xp = get_namespace(planes)
        shape = (*planes.shape[:axis], self.n_rows, *planes.shape[axis + 1 :])
        result = xp.empty(shape, dtype=planes.dtype, device=planes.device)
        source, target = (xp.moveaxis(array, axis, -1 if axis == planes.ndim - 1 else -2) for array in (planes, result))
        for rows, columns, block in self.blocks:
            if axis == planes.ndim - 1:
                target[..., rows] = source[..., columns] @ to_device_of(planes, block).T
            else:
                target[..., rows, :] = to_device_of(planes, block) @ source[..., columns, :]
        return result


def _evaluate_cubic(offsets: Array) -> Array:
    """Evaluate Keys' kernel with a = -1/2."""
    distances = np.abs(offsets)
    near = (1.5 * distances - 2.5) * distances**2 + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    return np.select([distances < 1, distances < 2], [near, far])


@lru_cache(maxsize=16)
def _build_matrices(n_small: int, n_large: int, factor: float) -> dict[str, BandedMatrix]:
    weights = _evaluate_cubic(np.arange(n_small)[:, None] + 0.5 - (np.arange(n_large) + 0.5) / factor)
    forward = weights / weights.sum(axis=1, keepdims=True)
    with limit_blas_threads():
        pseudoinverse = np.linalg.solve(forward @ forward.T, forward).T
    return {
        "forward": BandedMatrix(forward),
        "adjoint": BandedMatrix(forward.T),
        "pseudoinverse": BandedMatrix(pseudoinverse),
        "interpolation": BandedMatrix((weights / weights.sum(axis=0)).T),
    }


class Downsampling(LinearOperator):
    """Bicubic downsampling from `input_shape` to `output_shape`, both (n_channels, *signal_shape), by `factors`."""

    def __init__(self, input_shape: Shape, output_shape: Shape, factors: Sequence[float]) -> None:
        self.input_shape = input_shape
        self.halo = tuple(int(2 * factor) + 1 for factor in factors)
        self._matrices = list(map(_build_matrices, output_shape[1:], input_shape[1:], factors))

    def apply_forward(self, planes: EagerArray) -> EagerArray:
        """Downsample."""
        return self._apply_matrices("forward", planes)

    def apply_adjoint(self, measurement: EagerArray) -> EagerArray:
        """Apply the transpose of the downsampling."""
        return self._apply_matrices("adjoint", measurement)

    def interpolate(self, measurement: EagerArray) -> EagerArray:
        """Return the bicubic interpolation of `measurement`."""
        return self._apply_matrices("interpolation", measurement)

    def apply_prox(self, estimate: EagerArray, measurement: EagerArray, weight: float | EagerArray) -> EagerArray:
        """For a `weight` of 0, project onto ``A x = measurement``: the pseudoinverse is separable like ``A``."""
        if not isinstance(weight, int | float) or weight > 0:
            return super().apply_prox(estimate, measurement, weight)
        result = self._apply_matrices("pseudoinverse", measurement - self.apply_forward(estimate))
        result += estimate
        return result

    def _apply_matrices(self, name: str, planes: EagerArray) -> EagerArray:
        axes = range(1, planes.ndim)
        with limit_blas_threads():
            for axis in axes if name == "forward" else reversed(axes):  # the strided last axis on the smaller array
                planes = self._matrices[axis - 1][name].apply_along_axis(planes, axis)
        return planes
