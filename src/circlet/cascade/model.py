"""A cascade of trained Wiener passes, as frozen dataclasses."""

import math
from dataclasses import dataclass, field

import numpy as np

from circlet.data.metadata import TrainingMetadata
from circlet.utils.types import Array, Shape
from circlet.utils.validation import check_shape

MAX_PATCH_SIZE = 1024
WEIGHT_NAMES = ("blend", "filters", "gate", "gate_bias", "gate_noise_weights", "spectra", "bias", "slopes", "synthesis")


@dataclass(frozen=True, eq=False)
class CascadePass:
    """One pass over all patches. `circlet.cascade.reference` states its equations.

    Attributes
    ----------
    patch_shape, stride, shift : tuple of int
        Patches start at ``k * stride - shift`` along each axis. The stride divides the patch shape.
    blend : ndarray of shape (1,)
        The fraction of the noisy signal that is first blended back into the estimate.
    filters : ndarray of shape (n_filters, n_samples)
    gate : ndarray of shape (n_components, n_inputs * n_filters)
        The weights from the filters' amplitudes to the components' activations. A guided pass has two inputs.
    gate_bias : ndarray of shape (n_components,)
    gate_noise_weights : ndarray of shape (n_components, n_filters)
        The weights from the logarithm of each filter's noise level to that bias.
    spectra : ndarray of shape (n_filters, n_components)
        The components' log spectra, in units of the noise.
    bias : ndarray of shape (n_filters,)
    slopes : ndarray of shape (n_inputs, n_filters)
        The weight of a filter's own amplitude in its log spectrum.
    synthesis : ndarray of shape (n_samples, n_filters)
        The synthesis filters, window included.
    """

    patch_shape: Shape
    stride: Shape
    shift: Shape
    blend: Array
    filters: Array
    gate: Array
    gate_bias: Array
    gate_noise_weights: Array
    spectra: Array
    bias: Array
    slopes: Array
    synthesis: Array

    def __post_init__(self) -> None:
        n_samples = math.prod(check_shape(self.patch_shape, "patch_shape"))
        if n_samples > MAX_PATCH_SIZE:
            raise ValueError(f"patch_shape must have at most {MAX_PATCH_SIZE} samples, got {self.patch_shape}")
        for size, step, shift in zip(self.patch_shape, check_shape(self.stride, "stride"), self.shift, strict=True):
            if size % step or not isinstance(shift, int) or not 0 <= shift < step:
                raise ValueError(
                    f"stride={self.stride} must divide patch_shape={self.patch_shape} and exceed shift={self.shift}"
                )
        n_filters = len(self.bias)
        n_components = len(self.gate_bias)
        n_inputs = 2 if self.is_guided else 1
        shapes = [
            (1,),
            (n_filters, n_samples),
            (n_components, n_inputs * n_filters),
            (n_components,),
            (n_components, n_filters),
            (n_filters, n_components),
            (n_filters,),
            (n_inputs, n_filters),
            (n_samples, n_filters),
        ]
        for (name, array), shape in zip(self.weights.items(), shapes, strict=True):
            if array.dtype.kind != "f" or array.shape != shape or not array.size or not np.isfinite(array).all():
                raise ValueError(f"{name} must be a finite float array of shape {shape}")

    @property
    def weights(self) -> dict[str, Array]:
        """The trained arrays, by name."""
        return {name: getattr(self, name) for name in WEIGHT_NAMES}

    @property
    def is_guided(self) -> bool:
        """Whether the gate also reads a second, already denoised channel."""
        return len(self.slopes) > 1


@dataclass(frozen=True, eq=False)
class Cascade:
    """A trained denoiser of images or volumes, for any noise level. `circlet.tune` creates one.

    Pass it to a task as ``model=``, or write it with `circlet.save`.

    Attributes
    ----------
    passes : tuple of CascadePass
        For an independent channel, or the first principal component of correlated channels.
    guided : tuple of CascadePass
        For the other principal components, guided by the first. If it is empty, `passes` is used for all.
    origin : TrainingMetadata
    """

    passes: tuple[CascadePass, ...]
    guided: tuple[CascadePass, ...] = ()
    origin: TrainingMetadata = field(default_factory=TrainingMetadata)

    def __post_init__(self) -> None:
        all_passes = (*self.passes, *self.guided)
        if not self.passes or not all(isinstance(cascade_pass, CascadePass) for cascade_pass in all_passes):
            raise ValueError("passes and guided must contain CascadePass objects, and passes at least one")
        if not isinstance(self.origin, TrainingMetadata):
            raise ValueError(f"origin must be a TrainingMetadata, got a {type(self.origin).__name__}")
        if len({len(cascade_pass.patch_shape) for cascade_pass in all_passes}) > 1:
            raise ValueError("all passes must have the same number of axes")
        if any(cascade_pass.is_guided for cascade_pass in self.passes):
            raise ValueError("only the passes in guided may have two inputs")

    @property
    def patch_shape(self) -> Shape:
        """The patch shape of the first pass."""
        return self.passes[0].patch_shape

    @property
    def n_parameters(self) -> int:
        """The number of trained parameters."""
        all_passes = (*self.passes, *self.guided)
        return sum(array.size for cascade_pass in all_passes for array in cascade_pass.weights.values())


@dataclass(frozen=True, eq=False)
class TuningState:
    """The state in a checkpoint: `passes` after `n_steps`, and for guided passes the final passes of their guide."""

    passes: tuple[CascadePass, ...]
    n_steps: int
    guide_passes: tuple[CascadePass, ...] = ()
