"""The context cascade as plain data: Wiener passes that share a multiscale state.

A descriptor of the image's noise selects the weights. A small network maps it to probabilities over `EXPERT_COUNT`
sets of matrices, and to an embedding that generates the biases and scales. The selection is made once per image, so
the experts add capacity at no cost per pixel (Yang et al., "CondConv", NeurIPS 2019).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from circlet.data.metadata import TrainingMetadata
from circlet.utils.types import Array

DESCRIPTOR_SIZE = 172
HIDDEN_SIZE = 128
EXPERT_COUNT = 4
EMBEDDING_SIZE = 24
BORDER = 4  # mirrored pixels around an image
COEFFICIENT_LIMIT = 30.0  # the most noise that one coefficient can hold, in units of the noise
MAX_LEVEL_COUNT = 4
MAX_LAYER_COUNT = 100
MAX_WIDTH = 512
CONDITIONER_SHAPES = (
    (HIDDEN_SIZE, DESCRIPTOR_SIZE + 1),
    (HIDDEN_SIZE, HIDDEN_SIZE + 1),
    (EXPERT_COUNT + 1 + EMBEDDING_SIZE, HIDDEN_SIZE + 1),
)

FilterBank = tuple[int, int, int]  # patch side, filter count, component count
Weights = Mapping[str, Any]  # NumPy arrays or tensors with a leading batch axis


class Expert(IntEnum):
    """The kind of image for which the conditioner is trained to select each set of matrices."""

    WHITE = 0
    CORRELATED = 1
    SIGNAL_DEPENDENT = 2
    NOISELESS = 3  # clean or compressed


class Layer(NamedTuple):
    """One step of the program. `level` is that of the state it reads, which has a stride of ``2 << level``."""

    code: str
    level: int
    side: int
    matrix_shapes: dict[str, tuple[int, int]]
    vector_sizes: dict[str, int]

    @property
    def stride(self) -> int:
        """The distance between patches, in pixels."""
        return 2 << self.level


@dataclass(frozen=True)
class ContextArchitecture:
    """The layers of a context cascade.

    Attributes
    ----------
    program : str
        One letter per layer. P is a Wiener pass on the first plane and C on the two others; B mixes the state of 3x3
        neighboring patches; D and U double and halve the stride, with a skip connection.
    widths : tuple of int
        The state's channel count at strides 2, 4, 8 and so on.
    luma_banks, chroma_banks : tuple of (int, int, int)
        For each stride, the patch side (two or three strides), filter count and component count of P and C.
    """

    program: str
    widths: tuple[int, ...]
    luma_banks: tuple[FilterBank, ...]
    chroma_banks: tuple[FilterBank, ...]

    def __post_init__(self) -> None:
        sizes = [*self.widths, *(size for bank in (*self.luma_banks, *self.chroma_banks) for size in bank)]
        if not all(isinstance(size, int) and 0 < size <= MAX_WIDTH for size in sizes):
            raise ValueError(f"widths and filter banks must be integers from 1 to {MAX_WIDTH}, got {sizes}")
        if len(self.widths) > MAX_LEVEL_COUNT or len(self.program) > MAX_LAYER_COUNT or set(self.program) - {*"PCBDU"}:
            raise ValueError(f"program must have at most {MAX_LAYER_COUNT} of the letters PCBDU, got {self.program!r}")
        for layer in self.layers:
            if layer.code in "PC" and layer.side not in (2 * layer.stride, 3 * layer.stride):
                raise ValueError(f"the patch side must be 2 or 3 times the stride {layer.stride}, got {layer.side}")

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The program's layers, then the head E, which predicts the log squared error of luma and chroma."""
        layers = []
        level = 0
        for code in self.program:
            next_level = level + (code == "D") - (code == "U")
            if not 0 <= next_level < len(self.widths):
                raise ValueError(f"program {self.program!r} leaves the {len(self.widths)} levels of widths")
            layers.append(self._describe_layer(code, level, next_level))
            level = next_level
        if level:
            raise ValueError(f"program {self.program!r} must have as many U as D")
        return (*layers, Layer("E", 0, 0, {"error": (2, self.widths[0])}, {"error_bias": 2}))

    def _describe_layer(self, code: str, level: int, next_level: int) -> Layer:
        width = self.widths[level]
        if code == "D":
            return Layer(code, level, 0, {"matrix": (self.widths[next_level], 4 * width)}, {})
        if code == "U":
            return Layer(code, level, 0, {"matrix": (4 * self.widths[next_level], width)}, {})
        if code == "B":
            shapes = {"depthwise": (width, 9), "expand": (2 * width, width), "project": (width, width)}
            return Layer(code, level, 0, shapes, {"depthwise_bias": width, "expand_bias": 2 * width})
        side, filter_count, component_count = (self.luma_banks if code == "P" else self.chroma_banks)[level]
        sample_count = side * side * (1 if code == "P" else 2)
        signed_count = filter_count // 24 * 8
        shapes = {
            "filters": (filter_count, sample_count),
            "gate": (component_count, filter_count + signed_count + width),
            "output": (2 * filter_count + width, component_count),
            "synthesis": (sample_count, filter_count),
        }
        sizes = dict.fromkeys(("log_input_scale", "log_output_scale", "slopes"), filter_count)
        sizes |= {"gate_bias": component_count, "output_bias": 2 * filter_count + width, "retention": 1}
        return Layer(code, level, side, shapes, sizes)

    @cached_property
    def matrix_sizes(self) -> list[int]:
        """The element count of each matrix, in storage order."""
        return [math.prod(shape) for layer in self.layers for shape in layer.matrix_shapes.values()]

    @cached_property
    def vector_sizes(self) -> list[int]:
        """The element count of each vector, in storage order."""
        return [size for layer in self.layers for size in layer.vector_sizes.values()]

    @property
    def alignment(self) -> int:
        """The coarsest stride; plane sides and tile offsets are multiples of it."""
        return 1 << len(self.widths)

    def compute_halo(self, is_color: bool) -> int:
        """Return the distance in pixels beyond which the input cannot change an aligned region's result."""
        # Backwards through the layers: how far outside the region the planes and each state must still be exact.
        plane_halos = {"P": 0, "C": 0}
        state_halo = 0
        skip_halos = []
        for layer in reversed(self.layers):
            if layer.code == "P" or (layer.code == "C" and is_color):
                overhang = (layer.side - layer.stride) // 2
                state_halo = max(
                    state_halo, math.ceil((plane_halos[layer.code] + overhang) / layer.stride) * layer.stride
                )
                plane_halos[layer.code] = state_halo + overhang
            elif layer.code == "B":
                state_halo += layer.stride
            elif layer.code == "U":
                skip_halos.append(state_halo)
                state_halo = math.ceil(state_halo / layer.stride) * layer.stride
            elif layer.code == "D":
                state_halo = max(state_halo, skip_halos.pop())
        return max(state_halo, *plane_halos.values()) + max(BORDER, -BORDER % self.alignment)  # BORDER shifts the grid

    def group_weights(self, matrices: Sequence[Any], vectors: Sequence[Any]) -> list[Weights]:
        """Return each layer's weights by name, from flat arrays of shape (batch, size) in storage order."""
        matrix_iterator = iter(matrices)
        vector_iterator = iter(vectors)
        return [
            {name: next(matrix_iterator).reshape(-1, *shape) for name, shape in layer.matrix_shapes.items()}
            | {name: next(vector_iterator) for name in layer.vector_sizes}
            for layer in self.layers
        ]


class Conditioning(NamedTuple):
    """What a batch of descriptors selects.

    `log_probabilities` (batch, EXPERT_COUNT) weight the experts, and `embedding` (batch, EMBEDDING_SIZE) the vectors.
    `log_sigma` (batch,) refines the descriptor's scale: planes are divided by its exponential.
    """

    log_probabilities: Any
    log_sigma: Any
    embedding: Any


def compute_conditioning(conditioner: Sequence[Any], descriptors: Any, xp: ModuleType) -> Conditioning:
    """Map `descriptors` of shape (batch, DESCRIPTOR_SIZE) through the conditioner; `xp` is NumPy or PyTorch."""
    hidden = descriptors
    for matrix in conditioner[:-1]:
        hidden = hidden @ matrix[:, :-1].T + matrix[:, -1]
        hidden = hidden * (1 + xp.tanh(hidden / 2)) / 2
    output = hidden @ conditioner[-1][:, :-1].T + conditioner[-1][:, -1]
    logits = 6 * xp.tanh(output[:, :EXPERT_COUNT] / 6)
    return Conditioning(
        logits - xp.log(xp.exp(logits).sum(1))[:, None],
        2 * xp.tanh(output[:, EXPERT_COUNT] / 2),
        xp.tanh(output[:, EXPERT_COUNT + 1 :] / 4),
    )


@dataclass(frozen=True, eq=False)
class ContextCascade:
    """A denoiser for gray and color images whose noise is unknown.

    Attributes
    ----------
    architecture : ContextArchitecture
    conditioner : tuple of ndarray
        The matrices of `compute_conditioning`, each with its bias as the last column.
    matrices : ndarray of shape (EXPERT_COUNT, sum(architecture.matrix_sizes))
    vectors : ndarray of shape (EMBEDDING_SIZE + 1, sum(architecture.vector_sizes))
        The last row is the constant term.
    origin : TrainingMetadata
    """

    architecture: ContextArchitecture
    conditioner: tuple[Array, ...]
    matrices: Array
    vectors: Array
    origin: TrainingMetadata = field(default_factory=TrainingMetadata)

    def __post_init__(self) -> None:
        matrix_shape = (EXPERT_COUNT, sum(self.architecture.matrix_sizes))
        vector_shape = (EMBEDDING_SIZE + 1, sum(self.architecture.vector_sizes))
        for array, shape in zip(self._list_arrays(), (*CONDITIONER_SHAPES, matrix_shape, vector_shape), strict=True):
            if array.dtype.kind != "f" or array.shape != shape or not np.isfinite(array).all():
                raise ValueError(f"expected finite float weights of shape {shape}, got {array.dtype} {array.shape}")

    @property
    def patch_shape(self) -> tuple[int, int]:
        """The patch shape of the finest passes."""
        side = self.architecture.luma_banks[0][0]
        return side, side

    @property
    def n_parameters(self) -> int:
        """The number of trained values."""
        return sum(array.size for array in self._list_arrays())

    def _list_arrays(self) -> list[Array]:
        return [*self.conditioner, self.matrices, self.vectors]

    @cached_property
    def _float32_arrays(self) -> list[Array]:
        return [array.astype(np.float32) for array in self._list_arrays()]

    def select_weights(self, descriptor: Array) -> tuple[list[Weights], Conditioning]:
        """Return each layer's weights, with a batch axis of 1, and the conditioning that selected them."""
        *conditioner, expert_matrices, vector_basis = self._float32_arrays
        conditioning = compute_conditioning(conditioner, descriptor[None].astype(np.float32), np)
        matrices = np.exp(conditioning.log_probabilities) @ expert_matrices
        vectors = conditioning.embedding @ vector_basis[:-1] + vector_basis[-1]
        weights = self.architecture.group_weights(
            np.split(matrices, np.cumsum(self.architecture.matrix_sizes[:-1]), axis=1),
            np.split(vectors, np.cumsum(self.architecture.vector_sizes[:-1]), axis=1),
        )
        return weights, conditioning
