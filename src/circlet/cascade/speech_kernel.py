"""Numba kernels for the layers of a `SpeechModel`. `training.speech.network` is their reference implementation.

Tokens have the shape (n_frames, TOKEN_COUNT, WIDTH). No result depends on how many frames a call processes.
"""

from dataclasses import fields
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from circlet.cascade.audio_kernel import allocate_floats, compute_sigmoid, copy_aligned
from circlet.cascade.speech_model import (
    CLASS_COUNT,
    FULL_BAND_INPUTS,
    FULL_BAND_OUTPUTS,
    FULL_BAND_WIDTH,
    TOKEN_COUNT,
    WIDTH,
    AffineLayer,
    RecurrentBlock,
    SpeechHead,
    SpeechModel,
)
from circlet.simd.jit import jit_kernel_no_alloc, jit_subroutine
from circlet.simd.matmul import matmul, matmul_add
from circlet.simd.vector import LANES, load, maximum, store
from circlet.utils.types import FloatArray

BATCH_FRAMES = 48  # the full-band weights are read once per batch, whose tokens stay in the L2 cache


@lru_cache(maxsize=16)
def _prepare_weights(module: AffineLayer | RecurrentBlock | SpeechHead) -> tuple[FloatArray, ...]:
    """Return aligned float32 copies of the arrays of `module` in field order, without those of a nested block."""
    arrays: list[FloatArray] = []
    for field in fields(module):
        value = getattr(module, field.name)
        if isinstance(value, AffineLayer):
            arrays += _prepare_weights.__wrapped__(value)
        elif isinstance(value, np.ndarray):
            arrays.append(copy_aligned(value))
    return tuple(arrays)


def _allocate_convolution_buffers() -> tuple[FloatArray, FloatArray]:
    """Return one frame's tokens with a zero token at each end, and a view of each token with its two neighbors."""
    padded = allocate_floats(TOKEN_COUNT + 2, WIDTH)
    return padded, as_strided(padded, (TOKEN_COUNT, 3 * WIDTH), padded.strides)


class _BlockRunner:
    """The state and the scratch arrays of a `RecurrentBlock`."""

    def __init__(self, block: RecurrentBlock) -> None:
        self.weights = _prepare_weights(block)
        self.states = allocate_floats(1, FULL_BAND_WIDTH), allocate_floats(TOKEN_COUNT, WIDTH)
        self.buffers = _allocate_convolution_buffers()
        self.scratch = (
            allocate_floats(BATCH_FRAMES, TOKEN_COUNT * FULL_BAND_OUTPUTS),
            allocate_floats(BATCH_FRAMES, 3 * FULL_BAND_WIDTH),
            allocate_floats(1, 3 * FULL_BAND_WIDTH),
            allocate_floats(TOKEN_COUNT, WIDTH),
            allocate_floats(TOKEN_COUNT, 3 * WIDTH),
            allocate_floats(TOKEN_COUNT, 3 * WIDTH),
        )

    def update_tokens(self, tokens: FloatArray, summaries: FloatArray) -> None:
        _run_block(tokens, summaries, *self.weights, *self.states, *self.buffers, *self.scratch)


class TrunkRunner:
    """The embedding and the trunk of `model`, with a state that persists from call to call."""

    def __init__(self, model: SpeechModel) -> None:
        self._weights = _prepare_weights(model.embedding)
        self._block = _BlockRunner(model.trunk)

    def encode_frames(self, features: FloatArray, tokens: FloatArray, summaries: FloatArray) -> None:
        """Fill `tokens`, and `summaries` of shape (n_frames, FULL_BAND_WIDTH), for at most `BATCH_FRAMES` frames."""
        _embed_features(features, tokens, *self._weights, *self._block.buffers)
        self._block.update_tokens(tokens, summaries)


class HeadRunner:
    """One `head`, with a state that persists from call to call."""

    def __init__(self, head: SpeechHead) -> None:
        self._weights = _prepare_weights(head)
        self._block = _BlockRunner(head.block)
        self._summaries = allocate_floats(BATCH_FRAMES, FULL_BAND_WIDTH)
        self._coefficients = allocate_floats(BATCH_FRAMES, TOKEN_COUNT, len(head.output.bias))
        self._logits = allocate_floats(BATCH_FRAMES, CLASS_COUNT)
        self._scratch = *self._block.buffers, allocate_floats(TOKEN_COUNT, WIDTH), allocate_floats(WIDTH)

    def decode_frames(
        self, features: FloatArray, tokens: FloatArray, trunk_summaries: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients, (n_frames, TOKEN_COUNT, n_filters * WIDTH), and the logits, (n_frames, CLASS_COUNT).

        The arguments are contiguous arrays from `TrunkRunner.encode_frames`; `tokens` is overwritten. The results are
        valid until the next call.
        """
        self._block.update_tokens(tokens, self._summaries)
        outputs = self._coefficients, self._logits
        _decode_tokens(features, tokens, trunk_summaries, self._summaries, *outputs, *self._weights, *self._scratch)
        return self._coefficients[: len(tokens)], self._logits[: len(tokens)]


@jit_subroutine
def _convolve_tokens(
    tokens: FloatArray, weights: FloatArray, bias: FloatArray, padded: FloatArray, windows: FloatArray, out: FloatArray
) -> None:
    for i in range(0, TOKEN_COUNT * WIDTH, LANES):
        store(padded, WIDTH + i, load(tokens, i))
        store(out, i, load(bias, i))
    matmul_add(windows, weights, out)


@jit_subroutine
def _update_gru_state(
    state: FloatArray, input_gates: FloatArray, input_bias: FloatArray, state_gates: FloatArray, state_bias: FloatArray
) -> None:
    """Update each row of `state`, given the products of the input and of the state with their weights."""
    width = state.shape[1]
    for i in range(0, width, LANES):
        reset_bias = load(input_bias, i) + load(state_bias, i)
        update_bias = load(input_bias, width + i) + load(state_bias, width + i)
        for row in range(len(state)):  # a loop of its own keeps the dependency chains short
            offset = 3 * width * row + i
            reset = compute_sigmoid(load(input_gates, offset) + load(state_gates, offset) + reset_bias)
            offset += 2 * width
            candidate = load(input_gates, offset) + load(input_bias, 2 * width + i)
            store(
                state_gates, offset, candidate + reset * (load(state_gates, offset) + load(state_bias, 2 * width + i))
            )
        for row in range(len(state)):
            offset = 3 * width * row + width + i
            update = compute_sigmoid(load(input_gates, offset) + load(state_gates, offset) + update_bias)
            candidate = 2 * compute_sigmoid(2 * load(state_gates, offset + width)) - 1
            store(state, (row, i), candidate + update * (load(state, (row, i)) - candidate))


@jit_kernel_no_alloc
def _embed_features(
    features: FloatArray,
    tokens: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    padded: FloatArray,
    windows: FloatArray,
) -> None:
    for t in range(len(features)):
        frame = tokens[t]
        _convolve_tokens(features[t], weights, bias, padded, windows, frame)
        for i in range(0, TOKEN_COUNT * WIDTH, LANES):
            store(frame, i, maximum(load(frame, i), 0))


@jit_kernel_no_alloc
def _run_block(
    tokens: FloatArray,
    summaries: FloatArray,
    convolution_weights: FloatArray,
    convolution_bias: FloatArray,
    full_input_weights: FloatArray,
    full_input_bias: FloatArray,
    full_state_weights: FloatArray,
    full_state_bias: FloatArray,
    expansion_weights: FloatArray,
    expansion_bias: FloatArray,
    sub_input_weights: FloatArray,
    sub_input_bias: FloatArray,
    sub_state_weights: FloatArray,
    sub_state_bias: FloatArray,
    projection: FloatArray,
    full_state: FloatArray,
    sub_state: FloatArray,
    padded: FloatArray,
    windows: FloatArray,
    flattened: FloatArray,
    full_input_gates: FloatArray,
    full_state_gates: FloatArray,
    convolved: FloatArray,
    sub_input_gates: FloatArray,
    sub_state_gates: FloatArray,
) -> None:
    n_frames = len(tokens)
    for t in range(n_frames):
        frame = tokens[t]
        _convolve_tokens(frame, convolution_weights, convolution_bias, padded, windows, convolved)
        for i in range(0, TOKEN_COUNT * WIDTH, LANES):
            store(frame, i, load(frame, i) + maximum(load(convolved, i), 0))
        for token in range(TOKEN_COUNT):  # each store overwrites the excess lanes of the previous one
            store(flattened, (t, token * FULL_BAND_INPUTS), load(frame, (token, 0)))

    matmul(flattened[:n_frames, : TOKEN_COUNT * FULL_BAND_INPUTS], full_input_weights, full_input_gates)
    for t in range(n_frames):
        matmul(full_state, full_state_weights, full_state_gates)
        _update_gru_state(full_state, full_input_gates[t : t + 1], full_input_bias, full_state_gates, full_state_bias)
        for i in range(0, FULL_BAND_WIDTH, LANES):
            store(summaries, (t, i), load(full_state, i))
    matmul(summaries[:n_frames], expansion_weights, flattened)

    for t in range(n_frames):
        frame = tokens[t]
        for token in range(TOKEN_COUNT):
            context = load(flattened, (t, token * FULL_BAND_OUTPUTS)) + load(expansion_bias, token * FULL_BAND_OUTPUTS)
            index = token, WIDTH - FULL_BAND_OUTPUTS
            store(frame, index, load(frame, index) + context)
        matmul(frame, sub_input_weights, sub_input_gates)
        matmul(sub_state, sub_state_weights, sub_state_gates)
        _update_gru_state(sub_state, sub_input_gates, sub_input_bias, sub_state_gates, sub_state_bias)
        matmul_add(sub_state, projection, frame)


@jit_kernel_no_alloc
def _decode_tokens(
    features: FloatArray,
    tokens: FloatArray,
    trunk_summaries: FloatArray,
    head_summaries: FloatArray,
    coefficients: FloatArray,
    logits: FloatArray,
    decoder_weights: FloatArray,
    decoder_bias: FloatArray,
    skip: FloatArray,
    output_weights: FloatArray,
    output_bias: FloatArray,
    classifier_weights: FloatArray,
    classifier_bias: FloatArray,
    padded: FloatArray,
    windows: FloatArray,
    hidden: FloatArray,
    hidden_mean: FloatArray,
) -> None:
    for t in range(len(tokens)):
        _convolve_tokens(tokens[t], decoder_weights, decoder_bias, padded, windows, hidden)
        matmul_add(features[t], skip, hidden)
        for i in range(0, WIDTH, LANES):
            total = load(hidden_mean, i) * 0
            for token in range(TOKEN_COUNT):
                activation = maximum(load(hidden, (token, i)), 0)
                store(hidden, (token, i), activation)
                total += activation
            store(hidden_mean, i, total / TOKEN_COUNT)
        for token in range(TOKEN_COUNT):
            for i in range(0, len(output_bias), LANES):
                store(coefficients, (t, token, i), load(output_bias, i))
        matmul_add(hidden, output_weights, coefficients[t])
        for label in range(CLASS_COUNT):
            logit = classifier_bias[label]
            for i in range(FULL_BAND_WIDTH):
                logit += trunk_summaries[t, i] * classifier_weights[i, label]
                logit += head_summaries[t, i] * classifier_weights[FULL_BAND_WIDTH + i, label]
            for i in range(WIDTH):
                logit += hidden_mean[i] * classifier_weights[2 * FULL_BAND_WIDTH + i, label]
            logits[t, label] = logit
