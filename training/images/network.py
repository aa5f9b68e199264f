"""A context cascade with trainable parameters."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from circlet.cascade.context_model import (
    CONDITIONER_SHAPES,
    EMBEDDING_SIZE,
    EXPERT_COUNT,
    Conditioning,
    ContextArchitecture,
    ContextCascade,
    Layer,
    compute_conditioning,
)
from circlet.cascade.context_reference import run_context_block, run_context_cascade, run_wiener_pass

ARCHITECTURES = {
    "picture-blind": ContextArchitecture(
        "PDCPBBDCBBBBUBCPUPBPCP", (24, 48, 96), ((6, 48, 32), (12, 64, 64)), ((4, 32, 32), (8, 64, 48), (16, 48, 48))
    ),
    "picture-blind-fast": ContextArchitecture(
        "DCPBDCBBUBPUPCP", (8, 24, 48), ((6, 24, 16), (8, 48, 32)), ((4, 24, 16), (8, 32, 24), (16, 32, 32))
    ),
}
# Each expert is a shared matrix plus its own difference. These factors lower the differences' learning rates.
EXPERT_FACTOR = 0.5
EMBEDDING_FACTOR = 0.3
INITIAL_VECTORS = {"slopes": 1.0, "retention": 0.8}


def _make_dct_filters(side: int, plane_count: int, count: int) -> Tensor:
    """Return the lowest nonconstant DCT filters of each plane, shape (count, side, side, plane_count)."""
    index = torch.arange(side)
    basis = functional.normalize(torch.cos(math.pi * (index + 0.5) * index[:, None] / side), dim=1)
    frequencies = sorted(np.ndindex(side, side), key=lambda pair: math.hypot(*pair))[1 : count // plane_count + 1]
    filters = torch.stack([torch.outer(basis[i], basis[j]).flatten() for i, j in frequencies])
    extra = torch.randn(count // plane_count - len(filters), len(filters[:20])) @ filters[:20]
    filters = torch.cat([filters, functional.normalize(extra, dim=1)])
    return (filters[:, None, :, None] * torch.eye(plane_count)[:, None]).reshape(count, side, side, plane_count)


def _initialize_matrix(layer: Layer, name: str, shape: tuple[int, int]) -> Tensor:
    if name in ("filters", "synthesis"):
        count = layer.matrix_shapes["filters"][0]
        overlap = layer.side // layer.stride
        filters = _make_dct_filters(layer.side, 1 if layer.code == "P" else 2, count)
        filters = filters.reshape(count, overlap, layer.stride, overlap, layer.stride, -1).transpose(2, 3).flatten(1)
        return filters if name == "filters" else 0.5 * filters.T
    matrix = torch.randn(shape) / math.sqrt(3 * shape[1])
    if name == "output":
        count = layer.matrix_shapes["filters"][0]
        matrix[count : 2 * count] *= 0.03
        matrix[2 * count :] *= 0.3
    return matrix * {"project": 0.3, "depthwise": 1.7, "error": 0.1}.get(name, 1)


class TrainableCascade(nn.Module):
    """The parameters of a `ContextCascade`. `run_pass` and `run_block` may be replaced by compiled versions."""

    def __init__(self, architecture: ContextArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.run_pass: Callable[..., tuple[Tensor, Tensor]] = run_wiener_pass
        self.run_block: Callable[..., Tensor] = run_context_block
        self.conditioner = nn.ParameterList(
            torch.randn(shape) * 1.3 / math.sqrt(shape[1]) for shape in CONDITIONER_SHAPES
        )
        self.matrices = nn.ParameterList(
            torch.cat([_initialize_matrix(layer, name, shape)[None], torch.zeros(EXPERT_COUNT, *shape)])
            for layer in architecture.layers
            for name, shape in layer.matrix_shapes.items()
        )
        constants = [
            torch.full((size,), INITIAL_VECTORS.get(name, 0.0))
            for layer in architecture.layers
            for name, size in layer.vector_sizes.items()
        ]
        self.vectors = nn.Parameter(functional.pad(torch.cat(constants)[None], (0, 0, EMBEDDING_SIZE, 0)))

    def combine_experts(self) -> Tensor:
        """Return `ContextCascade.matrices`."""
        stacked = torch.cat([matrix.flatten(1) for matrix in self.matrices], 1)
        return stacked[:1] + EXPERT_FACTOR * stacked[1:]

    def forward(self, noisy: Tensor, descriptors: Tensor) -> tuple[Tensor, Tensor, Conditioning]:
        """Return the noise and the log squared error, both in the units of `noisy`, and the conditioning."""
        conditioning = compute_conditioning(list(self.conditioner), descriptors, torch)
        matrices = conditioning.log_probabilities.exp() @ self.combine_experts()
        vectors = EMBEDDING_FACTOR * conditioning.embedding @ self.vectors[:-1] + self.vectors[-1]
        weights = self.architecture.group_weights(
            matrices.split(self.architecture.matrix_sizes, 1), vectors.split(self.architecture.vector_sizes, 1)
        )
        log_sigma = conditioning.log_sigma.detach()[:, None, None, None]
        noise, log_error = run_context_cascade(
            self.architecture,
            weights,
            noisy / log_sigma.exp(),
            is_color=descriptors[:, -1].contiguous(),
            state_dtype=torch.bfloat16 if noisy.is_cuda else None,
            run_pass=self.run_pass,
            run_block=self.run_block,
        )
        return noise * log_sigma.exp(), log_error + 2 * log_sigma, conditioning

    @torch.no_grad()
    def export_model(self) -> ContextCascade:
        """Return the model, with float16 weights."""
        vectors = torch.cat([EMBEDDING_FACTOR * self.vectors[:-1], self.vectors[-1:]])
        *conditioner, matrices, vector_basis = (
            tensor.half().cpu().numpy() for tensor in (*self.conditioner, self.combine_experts(), vectors)
        )
        return ContextCascade(self.architecture, tuple(conditioner), matrices, vector_basis)
