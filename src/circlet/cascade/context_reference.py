"""The reference implementation of the context cascade, in PyTorch: it trains the model and restores tensors.

Planes are in units of the noise, and channels-last. With `y` the noisy planes and `n` the noise found so far, a Wiener
pass computes, for each patch of ``y - retention * n``::

    c = input_scale * (filters @ (patch - mean(patch)))
    a = log(1 + |c|)
    r = max(0, gate @ [a, a * sign(c), state])                  the components' activations
    log_variance, mean, state_change = output @ r
    noise = synthesis @ (output_scale * (sigmoid(-log_variance - slopes * a) * clip(c) + mean))

It adds the average of the overlapping patches' noise to ``retention * n``. `context_kernel` is the same on the CPU.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from circlet.cascade.context_model import COEFFICIENT_LIMIT, ContextArchitecture

TensorWeights = Mapping[str, Tensor]


def _space_to_depth(x: Tensor, stride: int) -> Tensor:
    batch_size, height, width, channel_count = x.shape
    return (
        x.reshape(batch_size, height // stride, stride, width // stride, stride, channel_count)
        .transpose(2, 3)
        .flatten(3)
    )


def _depth_to_space(x: Tensor, stride: int) -> Tensor:
    batch_size, height, width, _ = x.shape
    blocks = x.reshape(batch_size, height, width, stride, stride, -1)
    return blocks.transpose(2, 3).reshape(batch_size, height * stride, width * stride, -1)


def _replicate_edges(x: Tensor, count: int) -> Tensor:
    """Pad as ``mode="replicate"`` does, whose gradient `torch.compile` fails on for channels-last tensors."""
    x = torch.cat([x[:, :1].expand(-1, count, -1, -1), x, x[:, -1:].expand(-1, count, -1, -1)], 1)
    return torch.cat([x[:, :, :1].expand(-1, -1, count, -1), x, x[:, :, -1:].expand(-1, -1, count, -1)], 2)


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply each batch item's own `matrix` to the channels of `x`, in the dtype of `x`."""
    return torch.bmm(x.flatten(1, 2), matrix.to(x.dtype).mT).unflatten(1, x.shape[1:3])


def _normalize(state: Tensor) -> Tensor:
    return state * torch.rsqrt(state.float().square().mean(-1, keepdim=True) + 1)


def run_wiener_pass(
    weights: TensorWeights, side: int, stride: int, noisy: Tensor, noise: Tensor, state: Tensor, is_enabled: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the next `noise` and `state`; they do not change in the batch items where `is_enabled` is 0."""
    vectors = {name: vector[:, None, None] for name, vector in weights.items() if vector.ndim == 2}
    _, height, width, plane_count = noisy.shape
    _, row_count, column_count, state_width = state.shape
    filter_count = weights["filters"].shape[1]
    signed_count = weights["gate"].shape[2] - filter_count - state_width
    overhang = (side - stride) // 2
    overlap = side // stride
    corners = [(i, j) for i in range(overlap) for j in range(overlap)]

    noise = vectors["retention"] * noise
    padded = _replicate_edges(noisy - noise, overhang)
    blocks = _space_to_depth(padded, stride)
    patches = torch.cat([blocks[:, i : i + row_count, j : j + column_count] for i, j in corners], -1)
    patches = patches.unflatten(-1, (-1, plane_count))
    patches = (patches - patches.mean(-2, keepdim=True)).flatten(-2)
    coefficients = _multiply(weights["filters"], patches) * vectors["log_input_scale"].exp()

    amplitudes = coefficients.abs().log1p()
    signed = amplitudes[..., :signed_count] * coefficients[..., :signed_count].sign()
    features = torch.cat([part.to(state.dtype) for part in (amplitudes, signed, _normalize(state))], -1)
    activations = (_multiply(weights["gate"], features) + vectors["gate_bias"]).relu().to(state.dtype)
    output = _multiply(weights["output"], activations) + vectors["output_bias"]
    log_variance, mean, state_change = output.split([filter_count, filter_count, state_width], -1)
    noise_fraction = torch.sigmoid(-log_variance - vectors["slopes"] * amplitudes)
    coefficient_noise = noise_fraction * coefficients.clamp(-COEFFICIENT_LIMIT, COEFFICIENT_LIMIT) + mean
    coefficient_noise = (coefficient_noise * vectors["log_output_scale"].exp()).to(state.dtype)

    block_noise = _multiply(weights["synthesis"], coefficient_noise).chunk(len(corners), -1)
    shifted = [
        functional.pad(block.to(noisy.dtype), (0, 0, j, overlap - 1 - j, i, overlap - 1 - i))
        for block, (i, j) in zip(block_noise, corners, strict=True)
    ]
    total = _depth_to_space(sum(shifted[1:], shifted[0]), stride)
    total = total[:, overhang : overhang + height, overhang : overhang + width]
    return noise + total * (is_enabled / len(corners)), (state + state_change * is_enabled).to(state.dtype)


def run_context_block(weights: TensorWeights, state: Tensor) -> Tensor:
    """Return `state` plus a gated function of its 3x3 neighborhood."""
    _, row_count, column_count, _ = state.shape
    padded = functional.pad(_normalize(state).to(state.dtype), (0, 0, 1, 1, 1, 1))
    mixed = weights["depthwise_bias"][:, None, None]
    for index, tap in enumerate(weights["depthwise"].unbind(-1)):
        i, j = divmod(index, 3)
        mixed = mixed + tap[:, None, None] * padded[:, i : i + row_count, j : j + column_count]
    expanded = _multiply(weights["expand"], mixed.to(state.dtype)) + weights["expand_bias"][:, None, None]
    gate, value = expanded.chunk(2, -1)
    return state + _multiply(weights["project"], (gate.relu() * value).to(state.dtype))


def run_context_cascade(
    architecture: ContextArchitecture,
    weights: Sequence[TensorWeights],
    planes: Tensor,
    *,
    is_color: Tensor | None = None,
    state_dtype: torch.dtype | None = None,
    run_pass: Callable[..., tuple[Tensor, Tensor]] = run_wiener_pass,
    run_block: Callable[..., Tensor] = run_context_block,
) -> tuple[Tensor, Tensor]:
    """Estimate the noise in a batch of images.

    Parameters
    ----------
    architecture : ContextArchitecture
    weights : sequence of mapping
        Each layer's weights, with one set per batch item.
    planes : Tensor of shape (batch, 1 or 3, height, width)
        Height and width are multiples of ``architecture.alignment``.
    is_color : Tensor of shape (batch,), optional
        0 for the items of a batch of three planes that are gray.
    state_dtype : dtype, optional
        The dtype of the state and of most products; by default that of `planes`.
    run_pass, run_block : callable
        The layers, for a caller that compiles them.

    Returns
    -------
    noise : Tensor of the shape of `planes`
    log_error : Tensor of shape (batch, 2, height // 2, width // 2)
        The predicted log squared error of ``planes - noise``, in the first plane and in the others.
    """
    batch_size, plane_count, height, width = planes.shape
    channels_last = planes.permute(0, 2, 3, 1)
    noisy = {"P": channels_last[..., :1].contiguous(), "C": channels_last[..., 1:].contiguous()}
    # In training, zeros that require a gradient let the first pass share compiled code with the later ones.
    is_training = weights[-1]["error"].requires_grad
    noise = {code: torch.zeros_like(part, requires_grad=is_training) for code, part in noisy.items()}
    is_enabled = dict.fromkeys("PC", planes.new_ones(batch_size, 1, 1, 1))
    if is_color is not None:
        is_enabled["C"] = is_color.reshape(-1, 1, 1, 1)
    state_shape = (batch_size, height // 2, width // 2, architecture.widths[0])
    state = planes.new_zeros(state_shape, dtype=state_dtype, requires_grad=is_training)
    skips = []
    for layer, layer_weights in zip(architecture.layers, weights, strict=True):
        code = layer.code
        if code == "D":
            skips.append(state)
            state = _multiply(layer_weights["matrix"], _space_to_depth(state, 2))
        elif code == "U":
            state = skips.pop() + _depth_to_space(_multiply(layer_weights["matrix"], state), 2)
        elif code == "B":
            state = run_block(layer_weights, state)
        elif code == "P" or (code == "C" and plane_count > 1):
            noise[code], state = run_pass(
                layer_weights, layer.side, layer.stride, noisy[code], noise[code], state, is_enabled[code]
            )
    log_error = _multiply(weights[-1]["error"], state) + weights[-1]["error_bias"][:, None, None]
    return torch.cat([noise["P"], noise["C"]], -1).permute(0, 3, 1, 2), log_error.permute(0, 3, 1, 2)
