"""Convolution with a known kernel, by FFT."""

import math
from functools import partial

import numpy as np
import scipy.fft

from circlet.operators.base import LinearOperator
from circlet.operators.masking import cover_with_boxes
from circlet.operators.psf import compute_transfer_function
from circlet.optim.cg import solve_cg
from circlet.utils.backend import get_fft_module, get_namespace, to_device_of
from circlet.utils.types import Array, EagerArray

EXTRA_PADDING = 7  # keeps the prior from coupling opposite edges
MAX_BOUNDARY_ITERATIONS = 30
MAX_SATURATION_ITERATIONS = 8
MIN_SUBGRID_MARGIN = 16


class Convolution(LinearOperator):
    """A convolution on a periodic grid, cropped to the measurement.

    Unless the boundary is periodic, the grid is larger than the measurement, so that the samples beyond the edges are
    unknowns like all others.

    Parameters
    ----------
    kernel : ndarray
        With its origin at index ``n // 2``.
    measurement : array of shape (n_channels, *signal_shape)
        It determines the shape and the device.
    is_periodic : bool
    tolerance : float, or array of shape (n_channels, 1, ..., 1)
        The mean squared error to which `apply_prox` extrapolates the measurement.
    is_saturated : boolean array shaped like `measurement`, optional
        Where `apply_prox` takes the measurement as a lower bound.

    Attributes
    ----------
    interior : tuple of slice
        The position of the measurement in planes of shape `input_shape`.

    References
    ----------
    Reeves, "Fast image restoration without boundary artifacts", 2005.
    """

    def __init__(
        self,
        kernel: Array,
        measurement: EagerArray,
        is_periodic: bool,
        tolerance: float | EagerArray = 0.0,
        is_saturated: EagerArray | None = None,
    ) -> None:
        n_channels, *lengths = measurement.shape
        periods = [
            length if is_periodic else scipy.fft.next_fast_len(length + side + EXTRA_PADDING, real=True)
            for length, side in zip(lengths, kernel.shape, strict=True)
        ]
        spans = [
            slice((period - length) // 2, (period + length) // 2)
            for period, length in zip(periods, lengths, strict=True)
        ]
        self.input_shape = (n_channels, *periods)
        self.interior = (slice(None), *spans)
        self.halo = None if is_periodic else tuple(side // 2 for side in kernel.shape)
        self._kernel = kernel.astype(np.float32)
        self._tolerance = tolerance
        self._is_saturated = is_saturated
        self._axes = tuple(range(1, measurement.ndim))
        self._xp = get_namespace(measurement)
        self._fft = get_fft_module(measurement)
        self._to_device = partial(to_device_of, measurement)
        self._transfer = self._to_device(compute_transfer_function(self._kernel, periods))
        self._power = self._xp.abs(self._transfer) ** 2
        self._subgrids = self._build_subgrids(is_periodic)

    def apply_forward(self, planes: EagerArray) -> EagerArray:
        """Convolve and crop."""
        return self._filter(self._transfer, planes)[self.interior]

    def apply_adjoint(self, measurement: EagerArray) -> EagerArray:
        """Pad with zeros and correlate."""
        return self._filter(self._xp.conj(self._transfer), self._pad_with_zeros(measurement))

    def pad_with_edges(self, measurement: EagerArray) -> EagerArray:
        """Extend `measurement` to `input_shape` by repeating its edges."""
        for axis in self._axes:
            indices = np.clip(
                np.arange(self.input_shape[axis]) - self.interior[axis].start, 0, measurement.shape[axis] - 1
            )
            measurement = self._xp.take(measurement, self._to_device(indices), axis=axis)
        return measurement

    def apply_prox(self, estimate: EagerArray, measurement: EagerArray, weight: float | EagerArray) -> EagerArray:
        """Apply the Wiener filter to the residual, extended optimally to the samples that were not measured."""
        xp = self._xp
        residual = self._pad_with_zeros(measurement - self.apply_forward(estimate))
        is_free = self._pad_with_zeros(xp.ones_like(measurement, dtype=xp.bool)) == 0
        if self._is_saturated is not None:
            is_free[self.interior] = self._is_saturated
            lower_bounds = residual[self.interior][self._is_saturated]
            residual[is_free & (residual < 0)] = 0
        for index, power, max_iterations in self._subgrids:
            residual[index] += self._extend_residual(residual[index], is_free[index], power + weight, max_iterations)
        if self._is_saturated is not None:
            measured = residual[self.interior]
            measured[self._is_saturated] = xp.maximum(measured[self._is_saturated], lower_bounds)
        result = self._filter(xp.conj(self._transfer) * (1 / (self._power + weight)), residual)
        result += estimate
        return result

    def _build_subgrids(self, is_periodic: bool) -> list[tuple[tuple[slice | EagerArray, ...], EagerArray, int]]:
        """Return the index, the power response and the iteration limit of each grid on which the residual is extended.

        The Wiener filter is local, so a periodic strip around the padding of each axis and a box around each saturated
        region suffice. If they would cover more, the full grid is the only one.
        """
        periods = self.input_shape[1:]
        spans = self.interior[1:]
        margins = [max(MIN_SUBGRID_MARGIN, side) for side in self._kernel.shape]
        boxes = []
        for axis in range(0 if is_periodic else len(periods)):
            box = [(0, period) for period in periods]
            box[axis] = (spans[axis].stop - margins[axis], periods[axis] + spans[axis].start + margins[axis])
            boxes.append((box, MAX_BOUNDARY_ITERATIONS))
        if self._is_saturated is not None:
            for _, outer in cover_with_boxes(
                self._xp.any(self._is_saturated, axis=0), max(margins), math.prod(periods)
            ):
                box = [
                    (span.start + part.start, span.start + part.stop) for span, part in zip(spans, outer, strict=True)
                ]
                boxes.append((box, MAX_SATURATION_ITERATIONS))
        if sum(math.prod(stop - start for start, stop in box) for box, _ in boxes) >= math.prod(periods):
            return [((slice(None),), self._power, boxes[-1][1])]
        subgrids = []
        for box, max_iterations in boxes:
            starts, stops = np.transpose(box)
            shape = np.minimum([scipy.fft.next_fast_len(side, real=True) for side in stops - starts], periods).tolist()
            positions = np.ix_(
                *(
                    (start + np.arange(side)) % period
                    for start, side, period in zip(starts, shape, periods, strict=True)
                )
            )
            power = self._to_device(np.abs(compute_transfer_function(self._kernel, shape)) ** 2)
            subgrids.append(((slice(None), *map(self._to_device, positions)), power, max_iterations))
        return subgrids

    def _extend_residual(
        self, residual: EagerArray, is_free: EagerArray, variance: EagerArray, max_iterations: int
    ) -> EagerArray:
        """Return the change of the free samples that minimizes the residual's norm, for a spectrum of `variance`."""
        mask = self._xp.astype(is_free, residual.dtype)
        precision = 1 / variance
        return solve_cg(
            lambda change: mask * self._filter(precision, change),
            -mask * self._filter(precision, residual),
            max_iterations=max_iterations,
            squared_tolerance=self._tolerance * self._xp.sum(mask, axis=self._axes, keepdims=True),
            apply_preconditioner=lambda change: mask * self._filter(variance, change),
            n_batch_axes=1,
        )

    def _pad_with_zeros(self, measurement: EagerArray) -> EagerArray:
        padded = self._xp.zeros(self.input_shape, dtype=measurement.dtype, device=measurement.device)
        padded[self.interior] = measurement
        return padded

    def _filter(self, response: EagerArray, planes: EagerArray) -> EagerArray:
        spectra = self._fft.rfftn(planes, axes=self._axes)
        spectra *= response
        return self._fft.irfftn(spectra, s=tuple(planes.shape[1:]), axes=self._axes)
