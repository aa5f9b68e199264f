"""Gradient descent on the denoising error. Importing this module requires PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.cascade.model import CascadePass, TuningState
from circlet.cascade.reference import (
    NoiseAdaptedWeights,
    PatchLattice,
    adapt_weights,
    compute_patch_covariance,
    run_pass,
)
from circlet.serialization.checkpoint import Checkpoint
from circlet.simd.target import CPU_FEATURES
from circlet.tuning.dataset import Batch, CropDataset
from circlet.tuning.soap import Soap, compute_rate_factor, torch
from circlet.utils.progress import track_progress

# On a CPU that supports it, bfloat16 makes the products four times as fast, and its rounding is far below the noise.
PATCH_DTYPE = torch.bfloat16 if "+avx512bf16" in CPU_FEATURES else torch.float32
WARMUP_STEPS = 30
CHECKPOINT_STEPS = 20

LinearFunction = Callable[[torch.Tensor], torch.Tensor]


class _LinearMap(torch.autograd.Function):
    """A linear map with a known adjoint, which is far cheaper than backpropagation through each of its slices."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, function: LinearFunction, adjoint: LinearFunction) -> torch.Tensor:
        context.adjoint = adjoint
        return function(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.adjoint(gradient), None, None


class _AutogradLattice(PatchLattice):
    def extract_patches(self, signal: torch.Tensor) -> torch.Tensor:
        return _LinearMap.apply(signal, super().extract_patches, super().overlap_add)

    def overlap_add(self, patches: torch.Tensor) -> torch.Tensor:
        return _LinearMap.apply(patches, super().overlap_add, super().extract_patches)


def train_passes(
    passes: Sequence[CascadePass],
    dataset: CropDataset,
    n_steps: int,
    seed: int,
    checkpoint: Checkpoint,
    learning_rate: float = 0.01,
) -> tuple[CascadePass, ...]:
    """Train `passes` for `n_steps` batches, resuming from `checkpoint`, and return them with float16 weights."""
    state: TuningState = checkpoint.state or TuningState(tuple(passes), 0)
    if state.guide_passes and not dataset.guide_passes:  # the checkpoint is of the next stage
        return state.guide_passes
    if dataset.guide_passes and not state.guide_passes:  # the checkpoint is of the previous stage
        state = TuningState(tuple(passes), 0)
    weights_by_pass = [
        {name: torch.tensor(array, dtype=torch.float32, requires_grad=True) for name, array in initial.weights.items()}
        for initial in state.passes
    ]
    parameters = [tensor for weights in weights_by_pass for tensor in weights.values()]
    optimizer = Soap(parameters, learning_rate)
    probabilities = dataset.compute_sampling_probabilities()

    def export_passes(dtype: type) -> tuple[CascadePass, ...]:
        return tuple(
            replace(initial, **{name: tensor.detach().numpy().astype(dtype) for name, tensor in weights.items()})
            for initial, weights in zip(state.passes, weights_by_pass, strict=True)
        )

    for step in track_progress(range(state.n_steps, n_steps), n_steps - state.n_steps, "tuning"):
        warmup = min(1, (step - state.n_steps + 1) / WARMUP_STEPS)  # a checkpoint holds no optimizer state
        optimizer.param_groups[0]["lr"] = learning_rate * warmup * compute_rate_factor(step / n_steps)
        optimizer.zero_grad()
        batch = dataset.draw_batch(probabilities, np.random.default_rng([seed, step]))
        _compute_loss(state.passes, weights_by_pass, batch).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        if (step + 1) % CHECKPOINT_STEPS == 0:
            checkpoint.save(TuningState(export_passes(np.float32), step + 1, dataset.guide_passes))
    return export_passes(np.float16)


def _compute_loss(
    passes: Sequence[CascadePass], weights_by_pass: list[dict[str, torch.Tensor]], batch: Batch
) -> torch.Tensor:
    noisy = torch.from_numpy(batch.noisy)
    guide = None if batch.guide is None else torch.from_numpy(batch.guide)
    estimate = noisy
    for cascade_pass, weights in zip(passes, weights_by_pass, strict=True):
        covariance = None
        if batch.spectrum is not None:
            covariance = torch.from_numpy(compute_patch_covariance(batch.spectrum, cascade_pass.patch_shape)).float()
        blend, *patch_weights = adapt_weights(weights, covariance)
        adapted = NoiseAdaptedWeights(blend, *(tensor.to(PATCH_DTYPE) for tensor in patch_weights))  # type: ignore[union-attr]
        lattice = _AutogradLattice(cascade_pass.patch_shape, cascade_pass.stride, cascade_pass.shift)
        estimate = run_pass(lattice, adapted, estimate, noisy, guide)
    loss = ((estimate - torch.from_numpy(batch.clean)).square() * torch.from_numpy(batch.loss_weights)).mean()
    return loss if batch.spectrum is None else loss / 3  # the errors for correlated noise are that much larger
