"""Numba kernels for `compute_gate_logits`, and for the element-wise operations before and after it."""

from functools import lru_cache

import numpy as np

from circlet.cascade.audio_model import BAND_BINS, LOG_SNR_SCALE, MAX_SNR, SNR_OFFSET, AudioPass, BandGate, count_bands
from circlet.simd.jit import jit_inline, jit_kernel_no_alloc
from circlet.simd.matmul import matmul
from circlet.simd.vector import LANES, VectorValue, aligned_zeros, exp, load, maximum, minimum, splat, store
from circlet.utils.types import Array, FloatArray, IntArray

BATCH_FRAMES = 32  # their products stay in the L1 cache
WINOGRAD_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])  # of the filter, in F(2, 3)


def allocate_floats(*shape: int) -> FloatArray:
    """Return aligned float32 zeros of `shape`."""
    return aligned_zeros(shape, np.float32)


def copy_aligned(values: FloatArray) -> FloatArray:
    """Return an aligned, contiguous float32 copy of `values`."""
    copy = allocate_floats(*values.shape)
    copy[:] = values
    return copy


@lru_cache(maxsize=16)
def _prepare_weights(gate: BandGate) -> dict[str, FloatArray]:
    by_tap = gate.temporal_weights.reshape(len(gate.taps), gate.width, 3, gate.width)
    weights = gate.weights | {"temporal_weights": np.einsum("pt,litj->lpij", WINOGRAD_TRANSFORM, by_tap)}
    weights = {name: copy_aligned(values) for name, values in weights.items()}
    weights["snr_weights"] *= LOG_SNR_SCALE
    return weights


def compute_pass_gains(
    audio_pass: AudioPass,
    inputs: list[Array],
    noise_power: FloatArray,
    noise_features: FloatArray,
    row_indices: IntArray,
    first_frame: int,
) -> FloatArray:
    """Return each bin's gain and, for a later pass, the weight of the noisy input: (n_inputs, n_frames, >= n_bins).

    Parameters
    ----------
    audio_pass : AudioPass
    inputs : list of complex64 ndarray of shape (n_frames, n_bins)
    noise_power : ndarray of shape (n_rows, n_bins)
    noise_features : ndarray of shape (n_rows, n_bands, NOISE_FEATURE_COUNT)
    row_indices : ndarray of shape (n_frames,)
        Each frame's row of the noise, in nondecreasing order.
    first_frame : int
        The index of the first frame in the full recording.
    """
    n_frames, n_bins = inputs[0].shape
    n_bands = count_bands(n_bins - 1)
    n_low_bands = len(audio_pass.low.band_bias)
    snr = np.empty((len(inputs), n_frames, (n_bands + 1) * BAND_BINS), np.float32)
    for spectra, out in zip(inputs, snr, strict=True):
        _compute_snr(spectra.view(np.float32), noise_power, row_indices, out)
    used_features = noise_features[row_indices[0] : row_indices[-1] + 1]
    gate_inputs = np.log(snr, out=snr), used_features, row_indices - row_indices[0]
    gains = np.empty_like(snr)
    low_bands = range(min(n_low_bands, n_bands))
    states = _run_gate(audio_pass.low, low_bands, first_frame, gate_inputs, allocate_floats(n_frames, 0), gains)
    if n_bands > n_low_bands:
        lower_state = allocate_floats(*states.shape[1:])
        _average_bands(states, lower_state)
        _run_gate(audio_pass.high, range(n_low_bands, n_bands), first_frame, gate_inputs, lower_state, gains)
    gains[..., n_bins - 1] = gains[..., n_bins - 2]  # the Nyquist bin would often need a band of its own
    return gains


def _run_gate(
    gate: BandGate,
    bands: range,
    first_frame: int,
    gate_inputs: tuple[FloatArray, FloatArray, IntArray],
    lower_state: FloatArray,
    gains: FloatArray,
) -> FloatArray:
    """Fill these `bands` of `gains`, and return their states."""
    weights = _prepare_weights(gate)
    n_inputs, n_frames, _ = gains.shape
    states = allocate_floats(len(bands), n_frames, gate.width)
    shared = allocate_floats(n_frames, gate.width)
    mean = allocate_floats(n_frames, gate.width)
    input_weights = [
        weights[name] for name in ("snr_weights", "noise_feature_weights", "band_bias", "lower_gate_weights")
    ]
    products = allocate_floats(n_inputs + 1, max(BATCH_FRAMES, len(gate_inputs[1])), gate.band_bias.shape[1])
    _embed_inputs(bands.start, *gate_inputs, lower_state, *input_weights, products, shared, states, gains)
    scratch = allocate_floats(5, n_frames // 2 + int(np.ptp(gate.taps)), gate.width)
    for layer in zip(gate.taps, weights["temporal_weights"], weights["mean_weights"], weights["biases"], strict=True):
        _average_bands(states[: len(gate.band_bias)], mean)
        _apply_layer(first_frame, states, mean, *layer, scratch, shared)
    _apply_readout(bands.start, states, weights["readout"], allocate_floats(n_frames, n_inputs * BAND_BINS), gains)
    return states


@jit_inline
def compute_sigmoid(logits: VectorValue) -> VectorValue:
    """Return the logistic function of a vector."""
    return 1 / (1 + exp(minimum(0 - logits, 20)))


@jit_kernel_no_alloc
def _average_bands(states: FloatArray, out: FloatArray) -> None:
    for t in range(len(out)):
        for i in range(0, out.shape[1], LANES):
            total = load(states, (0, t, i))
            for band in range(1, len(states)):
                total += load(states, (band, t, i))
            store(out, (t, i), total * np.float32(1 / len(states)))


@jit_kernel_no_alloc
def _compute_snr(interleaved: FloatArray, noise_power: FloatArray, row_indices: IntArray, out: FloatArray) -> None:
    """Compute the argument of the logarithm in `compute_log_snr`, after half a band of padding."""
    for t in range(len(interleaved)):
        source = interleaved[t]
        floor = noise_power[row_indices[t]]
        target = out[t, BAND_BINS // 2 :]
        out[t, : BAND_BINS // 2] = 1
        target[len(floor) :] = 1
        for k in range(len(floor)):
            snr = (source[2 * k] ** 2 + source[2 * k + 1] ** 2) / floor[k]
            target[k] = min(snr, np.float32(MAX_SNR)) + np.float32(SNR_OFFSET)


@jit_kernel_no_alloc
def _embed_inputs(
    first_band: int,
    log_snr: FloatArray,
    noise_features: FloatArray,
    row_indices: IntArray,
    lower_state: FloatArray,
    snr_weights: FloatArray,
    noise_feature_weights: FloatArray,
    band_bias: FloatArray,
    lower_gate_weights: FloatArray,
    products: FloatArray,
    shared: FloatArray,
    states: FloatArray,
    direct_logits: FloatArray,
) -> None:
    n_inputs = len(log_snr)
    width = states.shape[2]
    matmul(lower_state, lower_gate_weights, shared)
    for index in range(len(states)):
        band = first_band + index
        bias_row = min(index, len(band_bias) - 1)
        matmul(noise_features[:, band, :], noise_feature_weights, products[n_inputs])
        for t in range(len(row_indices)):
            row = row_indices[t]
            offset = t % BATCH_FRAMES
            if offset == 0:
                for source in range(n_inputs):
                    windows = log_snr[source, t : t + BATCH_FRAMES, band * BAND_BINS : (band + 2) * BAND_BINS]
                    matmul(windows, snr_weights[source], products[source])
            for i in range(0, products.shape[2], LANES):
                value = load(band_bias, (bias_row, i)) + load(products, (n_inputs, row, i))
                value += load(products, (0, offset, i))
                if n_inputs > 1:
                    value += load(products, (1, offset, i))
                if i < width:
                    store(states, (index, t, i), maximum(value + load(shared, (t, i)), 0))
                else:
                    store(direct_logits, ((i - width) // BAND_BINS, t, band * BAND_BINS), value)


@jit_kernel_no_alloc
def _apply_layer(
    first_frame: int,
    states: FloatArray,
    mean: FloatArray,
    taps: IntArray,
    winograd_weights: FloatArray,
    mean_weights: FloatArray,
    bias: FloatArray,
    scratch: FloatArray,
    shared: FloatArray,
) -> None:
    """Apply Winograd's F(2, 3): two frames that are one dilation apart take four products instead of six.

    Frames are paired by their index in the full recording, so the rounding does not depend on `first_frame`.
    """
    n_bands, n_frames, width = states.shape
    dilation = taps[1] - taps[0]
    starts = range(-(first_frame % (2 * dilation)), n_frames, 2 * dilation)
    matmul(mean, mean_weights, shared)
    for band in range(n_bands):
        band_states = states[band]
        pair = 0
        for start in starts:
            for t in range(start + taps[0], start + taps[1]):
                for i in range(0, width, LANES):
                    a = _load_padded(band_states, t, i)
                    b = _load_padded(band_states, t + dilation, i)
                    c = _load_padded(band_states, t + 2 * dilation, i)
                    d = _load_padded(band_states, t + 3 * dilation, i)
                    store(scratch, (1, pair, i), a - c)
                    store(scratch, (2, pair, i), b + c)
                    store(scratch, (3, pair, i), c - b)
                    store(scratch, (4, pair, i), b - d)
                pair += 1
        for term in range(4):
            matmul(scratch[term + 1, :pair], winograd_weights[term], scratch[term])
        pair = 0
        for start in starts:
            for t in range(start, start + dilation):
                for i in range(0, width, LANES):
                    even = load(scratch, (1, pair, i)) + load(bias, i)
                    odd = load(scratch, (2, pair, i))
                    _add_residual(band_states, shared, t, i, even + odd + load(scratch, (0, pair, i)))
                    _add_residual(band_states, shared, t + dilation, i, even - odd - load(scratch, (3, pair, i)))
                pair += 1


@jit_inline
def _load_padded(states: FloatArray, t: int, i: int) -> VectorValue:
    return load(states, (t, i)) if 0 <= t < len(states) else splat(states, 0)


@jit_inline
def _add_residual(states: FloatArray, shared: FloatArray, t: int, i: int, filtered: VectorValue) -> None:
    if 0 <= t < len(states):
        store(states, (t, i), load(states, (t, i)) + maximum(filtered + load(shared, (t, i)), 0))


@jit_kernel_no_alloc
def _apply_readout(
    first_band: int, states: FloatArray, readout: FloatArray, products: FloatArray, gains: FloatArray
) -> None:
    """Add the readout to the direct logits that `gains` holds on entry, and apply the sigmoid."""
    for index in range(len(states)):
        start = (first_band + index) * BAND_BINS
        matmul(states[index], readout, products)
        for source in range(len(gains)):
            for t in range(len(products)):
                logits = load(gains, (source, t, start)) + load(products, (t, source * BAND_BINS))
                store(gains, (source, t, start), compute_sigmoid(logits))


@jit_kernel_no_alloc
def apply_gains(gains: FloatArray, noisy: FloatArray, previous: FloatArray) -> None:
    """Set ``noisy = gain * (previous + weight * (noisy - previous))``, for `gains` from `compute_pass_gains`.

    Both spectra have interleaved real and imaginary parts, (n_frames, 2 * n_bins). In a first pass they are the same.
    """
    for t in range(len(noisy)):
        gain = gains[0, t]
        weight = gains[-1, t]
        target = noisy[t]
        source = previous[t]
        for k in range(len(target) // 2):
            real = source[2 * k] + weight[k] * (target[2 * k] - source[2 * k])
            imaginary = source[2 * k + 1] + weight[k] * (target[2 * k + 1] - source[2 * k + 1])
            target[2 * k] = gain[k] * real
            target[2 * k + 1] = gain[k] * imaginary
