"""A GRU whose time loop runs in Numba on the CPU, where PyTorch's is bound by the overhead of small operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from circlet.cascade.audio_kernel import compute_sigmoid
from circlet.simd.jit import jit_kernel
from circlet.simd.matmul import matmul, matmul_add
from circlet.simd.vector import LANES, load, store
from circlet.utils.types import FloatArray


@jit_kernel
def _run_forward(
    input_gates: FloatArray, weights: FloatArray, bias: FloatArray, states: FloatArray, saved: FloatArray
) -> None:
    width = states.shape[2]
    products = np.empty_like(input_gates[0])
    for t in range(len(input_gates)):
        matmul(states[t], weights, products)
        for row in range(len(products)):
            for i in range(0, width, LANES):
                j = width + i
                k = width + j
                reset = compute_sigmoid(load(input_gates, (t, row, i)) + load(products, (row, i)) + load(bias, i))
                update = compute_sigmoid(load(input_gates, (t, row, j)) + load(products, (row, j)) + load(bias, j))
                recurrent = load(products, (row, k)) + load(bias, k)
                candidate = 2 * compute_sigmoid(2 * (load(input_gates, (t, row, k)) + reset * recurrent)) - 1
                store(states, (t + 1, row, i), candidate + update * (load(states, (t, row, i)) - candidate))
                store(saved, (0, t, row, i), reset)
                store(saved, (0, t, row, j), update)
                store(saved, (0, t, row, k), candidate)
                store(saved, (1, t, row, k), recurrent)


@jit_kernel
def _run_backward(output_gradients: FloatArray, weights: FloatArray, states: FloatArray, saved: FloatArray) -> None:
    """Overwrite `saved` with the gradients of the input gates and of the state gates."""
    width = states.shape[2]
    state_gradient = np.zeros_like(states[0])
    for t in range(len(output_gradients) - 1, -1, -1):
        for row in range(len(state_gradient)):
            for i in range(0, width, LANES):
                j = width + i
                k = width + j
                reset = load(saved, (0, t, row, i))
                update = load(saved, (0, t, row, j))
                candidate = load(saved, (0, t, row, k))
                gradient = load(state_gradient, (row, i)) + load(output_gradients, (t, row, i))
                candidate_gradient = gradient * (1 - update) * (1 - candidate * candidate)
                update_gradient = gradient * (load(states, (t, row, i)) - candidate) * update * (1 - update)
                reset_gradient = candidate_gradient * load(saved, (1, t, row, k)) * reset * (1 - reset)
                for side in range(2):
                    store(saved, (side, t, row, i), reset_gradient)
                    store(saved, (side, t, row, j), update_gradient)
                store(saved, (0, t, row, k), candidate_gradient)
                store(saved, (1, t, row, k), candidate_gradient * reset)
                store(state_gradient, (row, i), gradient * update)
        matmul_add(saved[1, t], weights, state_gradient)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input_gates: Tensor, weights: Tensor, bias: Tensor, initial_state: Tensor) -> Tensor:
        states = input_gates.new_empty(len(input_gates) + 1, *initial_state.shape[1:])
        states[:1] = initial_state
        saved = input_gates.new_empty(2, *input_gates.shape)
        _run_forward(
            *(tensor.detach().contiguous().numpy() for tensor in (input_gates, weights.T, bias, states, saved))
        )
        context.tensors = weights.detach(), states, saved
        return states[1:].clone()

    @staticmethod
    def backward(context: Any, output_gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        _, states, saved = context.tensors
        _run_backward(output_gradients.contiguous().numpy(), *(tensor.numpy() for tensor in context.tensors))
        state_gates = saved[1].flatten(0, 1)
        return saved[0], state_gates.T @ states[:-1].flatten(0, 1), state_gates.sum(0), None


def run_gru(gru: nn.GRU, inputs: Tensor, initial_state: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``gru(inputs, initial_state)``, without a gradient for `initial_state`."""
    input_gates = functional.linear(inputs, gru.weight_ih_l0, gru.bias_ih_l0)
    states = _Recurrence.apply(input_gates, gru.weight_hh_l0, gru.bias_hh_l0, initial_state)
    return states, states[-1:]
