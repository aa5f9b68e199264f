"""The reference implementation of a cascade pass, in the Python array API: it is differentiable and runs on GPUs.

Signals are in units of their noise. With the noisy signal `y` and the current estimate `x`, for each patch of
``u = x + blend * (y - x)``::

    c = filters @ patch                          each filter has zero mean, and unit response to the noise
    r = max(0, gate @ |c| + gate_bias)           the components' activations
    log v = spectra @ r + slopes * |c| + bias    the patch's spectrum: a geometric mixture of the components'
    noise = synthesis @ (clip(c) / (1 + v))      what the Wiener gain v / (v + 1) removes

The new estimate is `u` minus the overlap-add of the patches' noise. `circlet.cascade.kernel` is the CPU kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from circlet.cascade.model import CascadePass
from circlet.utils.backend import apply_relu, apply_sigmoid, clip, get_namespace, to_device_of
from circlet.utils.types import Array, EagerArray, Shape, Slices

COEFFICIENT_LIMIT = 5.0  # no coefficient contains more noise; it also bounds the change in units of the noise


class NoiseAdaptedWeights(NamedTuple):
    """The weights of a pass for one noise spectrum. See `CascadePass`."""

    blend: EagerArray
    filters: EagerArray
    gate: EagerArray
    gate_bias: EagerArray
    spectra: EagerArray
    bias: EagerArray
    slopes: EagerArray
    synthesis: EagerArray


def adapt_weights(weights: Mapping[str, EagerArray], covariance: EagerArray | None) -> NoiseAdaptedWeights:
    """Adapt `CascadePass.weights` to noise with this covariance between a patch's samples; None means white."""
    xp = get_namespace(weights["filters"])
    filters = weights["filters"] - xp.mean(weights["filters"], axis=1, keepdims=True)
    filters = filters / xp.sqrt(xp.sum(filters * filters, axis=1, keepdims=True) + 1e-12)
    adapted = NoiseAdaptedWeights(*(weights[name] for name in NoiseAdaptedWeights._fields))
    if covariance is None:
        return adapted._replace(filters=filters)
    filter_sigmas = xp.sqrt(xp.sum((filters @ covariance) * filters, axis=1) + 1e-4)
    return adapted._replace(
        filters=filters / filter_sigmas[:, None],
        gate_bias=weights["gate_bias"] + weights["gate_noise_weights"] @ xp.log(filter_sigmas),
        synthesis=weights["synthesis"] * filter_sigmas,
    )


def compute_patch_covariance(spectrum: Array, patch_shape: Shape) -> Array:
    """Return the covariance, (n_samples, n_samples), of a patch of noise with this power spectrum on any DFT grid."""
    autocorrelation = np.fft.ifftn(spectrum).real
    positions = np.indices(patch_shape).reshape(len(patch_shape), -1)
    lags = positions[:, :, None] - positions[:, None, :]
    grid_shape = np.reshape(spectrum.shape, (-1, 1, 1))
    return autocorrelation[tuple(lags % grid_shape)] * (2 * np.abs(lags) <= grid_shape).all(axis=0)


def mirror_indices(indices: Array, length: int) -> Array:
    """Fold any indices into ``range(length)``, as symmetric padding does."""
    indices = indices % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)


@dataclass(frozen=True)
class PatchLattice:
    """The positions of a pass's patches. A block is one stride along each axis, and a patch is a box of blocks.

    Signals have a last axis that is a batch.
    """

    patch_shape: Shape
    stride: Shape
    shift: Shape

    @property
    def blocks_per_patch(self) -> Shape:
        """The patch shape, in blocks."""
        return tuple(size // step for size, step in zip(self.patch_shape, self.stride, strict=True))

    @property
    def sample_order(self) -> Array:
        """The C-order indices of a patch's samples in the order of `extract_patches`, which is block by block."""
        indices = np.arange(math.prod(self.patch_shape)).reshape(*self.patch_shape, 1)
        return np.moveaxis(self._split_into_blocks(indices), 0, -1).ravel()

    def get_span(self, axis: int, start: int, stop: int) -> range:
        """Return the positions along `axis` of all patches that overlap ``range(start, stop)``."""
        size = self.patch_shape[axis]
        step = self.stride[axis]
        shift = self.shift[axis]
        return range(start - (start + shift) % step - (size - step), stop - 1 - (stop - 1 + shift) % step + size)

    def count_patches(self, shape: Sequence[int]) -> list[int]:
        """Return the patch count along each axis of a signal of full blocks."""
        return [n // step - count + 1 for n, step, count in zip(shape, self.stride, self.blocks_per_patch, strict=True)]

    def extract_patches(self, signal: EagerArray) -> EagerArray:
        """Return the patches of a signal of full blocks, with shape (n_samples, *grid_shape, batch)."""
        blocks = self._split_into_blocks(signal)
        selections = self._list_block_selections(self.count_patches(signal.shape[:-1]))
        return get_namespace(signal).concat([blocks[selection] for selection in selections])

    def overlap_add(self, patches: EagerArray) -> EagerArray:
        """Apply the adjoint of `extract_patches`."""
        xp = get_namespace(patches)
        grid_shape = patches.shape[1:-1]
        n_axes = len(self.stride)
        block_counts = [n + count - 1 for n, count in zip(grid_shape, self.blocks_per_patch, strict=True)]
        block_size = math.prod(self.stride)
        blocks = xp.zeros((block_size, *block_counts, patches.shape[-1]), dtype=patches.dtype, device=patches.device)
        for index, selection in enumerate(self._list_block_selections(grid_shape)):
            target = blocks[selection]
            target += patches[index * block_size : (index + 1) * block_size]
        order = [axis for i in range(n_axes) for axis in (n_axes + i, i)]
        signal = xp.permute_dims(xp.reshape(blocks, (*self.stride, *block_counts, -1)), (*order, 2 * n_axes))
        return xp.reshape(signal, (*(n * step for n, step in zip(block_counts, self.stride, strict=True)), -1))

    def _list_block_selections(self, grid_shape: Sequence[int]) -> list[Slices]:
        """Return, for each block of a patch, the slices that select that block of all patches."""
        return [
            (slice(None), *(slice(start, start + n) for start, n in zip(corner, grid_shape, strict=True)))
            for corner in product(*map(range, self.blocks_per_patch))
        ]

    def _split_into_blocks(self, signal: EagerArray) -> EagerArray:
        """Return the polyphase decomposition, with shape (block_size, *block_counts, batch)."""
        xp = get_namespace(signal)
        n_axes = len(self.stride)
        block_counts = [n // step for n, step in zip(signal.shape, self.stride, strict=False)]
        split = xp.reshape(signal, (*(n for pair in zip(block_counts, self.stride, strict=True) for n in pair), -1))
        order = (*range(1, 2 * n_axes, 2), *range(0, 2 * n_axes, 2), 2 * n_axes)
        return xp.reshape(xp.permute_dims(split, order), (math.prod(self.stride), *block_counts, -1))


def get_lattice(cascade_pass: CascadePass) -> PatchLattice:
    """Return the patch lattice of a pass."""
    return PatchLattice(cascade_pass.patch_shape, cascade_pass.stride, cascade_pass.shift)


@lru_cache(maxsize=64)
def compute_halo(passes: tuple[CascadePass, ...], axis: int, alignment: int) -> int:
    """Return the radius of the receptive field along `axis`. The lattices of `passes` have the period `alignment`."""
    halo = 0
    for position in range(alignment):
        span = range(position, position + 1)
        for cascade_pass in reversed(passes):
            span = get_lattice(cascade_pass).get_span(axis, span.start, span.stop)
        halo = max(halo, position - span.start, span.stop - 1 - position)
    return halo


def run_pass(
    lattice: PatchLattice,
    weights: NoiseAdaptedWeights,
    estimate: EagerArray,
    noisy: EagerArray,
    guide: EagerArray | None = None,
) -> EagerArray:
    """Return the next estimate. Signals have shape (*signal_shape, batch); patches have the dtype of the weights."""
    xp = get_namespace(noisy)
    spans = [lattice.get_span(axis, 0, length) for axis, length in enumerate(noisy.shape[:-1])]
    order = to_device_of(noisy, lattice.sample_order)

    def apply_filters(signal: EagerArray) -> EagerArray:
        for axis, span in enumerate(spans):
            indices = mirror_indices(np.array(span), noisy.shape[axis])
            signal = xp.take(signal, to_device_of(noisy, indices), axis=axis)
        patches = lattice.extract_patches(xp.astype(signal, weights.filters.dtype, copy=False))
        return xp.take(weights.filters, order, axis=1) @ xp.reshape(patches, (len(order), -1))

    blended = estimate + weights.blend * (noisy - estimate)
    coefficients = apply_filters(blended)
    amplitudes = [xp.abs(coefficients)]
    if len(weights.slopes) > 1:
        amplitudes.append(xp.abs(apply_filters(noisy if guide is None else guide)))
    gate_inputs = xp.concat(amplitudes) if len(amplitudes) > 1 else amplitudes[0]
    activations = apply_relu(weights.gate @ gate_inputs + weights.gate_bias[:, None])
    log_noise_to_signal = -weights.spectra @ activations - weights.bias[:, None]
    for index, amplitude in enumerate(amplitudes):
        log_noise_to_signal += -weights.slopes[index][:, None] * amplitude
    noise_coefficients = apply_sigmoid(log_noise_to_signal) * clip(coefficients, -COEFFICIENT_LIMIT, COEFFICIENT_LIMIT)
    noise_patches = xp.take(weights.synthesis, order, axis=0) @ noise_coefficients
    grid_shape = lattice.count_patches([len(span) for span in spans])
    noise = lattice.overlap_add(xp.reshape(noise_patches, (len(order), *grid_shape, -1)))
    interior = tuple(slice(-span.start, n - span.start) for span, n in zip(spans, noisy.shape, strict=False))
    return blended - noise[interior] / math.prod(lattice.blocks_per_patch)
