"""The audio cascade: passes of spectral gains whose gates are shared between bands, and so apply at any sample rate.

A mixture over full frames recognizes only the pitches that it was trained on. A gate reads one band's SNR over a few
neighboring frames, so it stores a pattern once for all its shifts in time and frequency.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any

import numpy as np

from circlet.data.metadata import TrainingMetadata
from circlet.utils.types import FloatArray, IntArray, Shape

BAND_BINS = 16  # a gate also reads half a band on either side
NOISE_FEATURE_COUNT = 10  # see `circlet.noise.tracking`
SNR_OFFSET = 0.2
MAX_SNR = 1e5
LOG_SNR_SCALE = 0.4
MAX_TAP = 64
MAX_FRAME_MULTIPLE = 32

NamespaceArray = Any  # an array of the library that `xp` names


@dataclass(frozen=True, eq=False)
class BandGate:
    """A small network from consecutive bands to their logits. Each band of each frame has a state of `width` values.

    With ``n_out = width + n_inputs * BAND_BINS``, the first three weight arrays feed both the state and the logits.

    Attributes
    ----------
    taps : ndarray of int, shape (n_layers, 3)
        The frame offsets that each layer reads. They increase in equal steps.
    snr_weights : ndarray, shape (n_inputs, 2 * BAND_BINS, n_out)
    noise_feature_weights : ndarray, shape (NOISE_FEATURE_COUNT, n_out)
    band_bias : ndarray, shape (n_biased_bands, n_out)
        Higher bands share the last row, and are excluded from the mean state.
    lower_gate_weights : ndarray, shape (width of the lower gate, width)
        Applied to the mean state of the lower gate.
    temporal_weights : ndarray, shape (n_layers, width, 3 * width)
    mean_weights : ndarray, shape (n_layers, width, width)
        Applied to the mean state of this gate's bands.
    biases : ndarray, shape (n_layers, width)
    readout : ndarray, shape (width, n_inputs * BAND_BINS)
    """

    taps: IntArray
    snr_weights: FloatArray
    noise_feature_weights: FloatArray
    band_bias: FloatArray
    lower_gate_weights: FloatArray
    temporal_weights: FloatArray
    mean_weights: FloatArray
    biases: FloatArray
    readout: FloatArray

    def __post_init__(self) -> None:
        taps = self.taps
        if taps.ndim != 2 or taps.dtype.kind != "i" or not taps.size or np.abs(taps).max() > MAX_TAP:
            raise ValueError(f"taps must be a 2-D array of integers of magnitude <= {MAX_TAP}")
        if taps.shape[1] != 3 or np.diff(taps, 2).any() or np.diff(taps).min() < 1:
            raise ValueError("each row of taps must have three offsets that increase in equal steps")
        if not self.width or self.width % BAND_BINS or not len(self.band_bias):
            raise ValueError(f"band_bias must have a row, and width must be a multiple of {BAND_BINS}")
        sizes = len(self.snr_weights), len(self.band_bias), self.width, len(self.lower_gate_weights)
        check_weights(self.weights, get_weight_shapes(taps.shape, *sizes))

    @property
    def width(self) -> int:
        """The number of values in a state."""
        return len(self.readout)

    @property
    def weights(self) -> dict[str, FloatArray]:
        """The trained arrays, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}


@dataclass(frozen=True, eq=False)
class AudioPass:
    """One pass over frames of ``overlap * hop`` base hops of about 4 ms.

    The `low` gate serves the lowest bands, one per row of its `band_bias`, and the smaller `high` gate the rest. Both
    read `n_inputs` spectra: that of the noisy signal and, in later passes, that of the previous estimate.
    """

    hop: int
    overlap: int
    low: BandGate
    high: BandGate

    def __post_init__(self) -> None:
        for name, value, minimum in (("hop", self.hop, 1), ("overlap", self.overlap, 2)):
            if not isinstance(value, int) or not minimum <= value <= MAX_FRAME_MULTIPLE:
                raise ValueError(f"{name} must be an integer from {minimum} to {MAX_FRAME_MULTIPLE}, got {value!r}")
        row_counts = len(self.low.lower_gate_weights), len(self.high.lower_gate_weights)
        if row_counts != (0, self.low.width):
            raise ValueError(f"the gates' lower_gate_weights have {row_counts} rows, expected (0, {self.low.width})")
        if len(self.high.snr_weights) != self.n_inputs:
            raise ValueError(f"high has {len(self.high.snr_weights)} inputs, expected {self.n_inputs} like low")

    @property
    def n_inputs(self) -> int:
        """1 for a first pass, 2 for a later one."""
        return len(self.low.snr_weights)

    @property
    def receptive_field(self) -> tuple[int, int]:
        """The numbers of earlier and of later frames that a gain depends on."""
        layers = [*self.low.taps.tolist(), *self.high.taps.tolist()]
        return -sum(min(0, *taps) for taps in layers), sum(max(0, *taps) for taps in layers)


@dataclass(frozen=True, eq=False)
class AudioCascade:
    """Passes with different frame lengths. Each later one blends the previous estimate with the input, per bin."""

    passes: tuple[AudioPass, ...]

    def __post_init__(self) -> None:
        input_counts = [audio_pass.n_inputs for audio_pass in self.passes]
        if input_counts != [1] + [2] * (len(self.passes) - 1):
            raise ValueError(f"the first pass must have one input and later passes two, got {input_counts}")

    @property
    def origin(self) -> TrainingMetadata:
        """Empty metadata: the model applies at any sample rate, scale and channel count."""
        return TrainingMetadata()


def check_weights(weights: Mapping[str, FloatArray], shapes: Mapping[str, Shape]) -> None:
    """Raise ValueError unless each of `weights` is finite, and has the shape of its name in `shapes`."""
    for name, shape in shapes.items():
        if weights[name].shape != shape or not np.isfinite(weights[name]).all():
            raise ValueError(f"{name} must be finite and have shape {shape}, got shape {weights[name].shape}")


def get_weight_shapes(
    taps_shape: Shape, n_inputs: int, n_biased_bands: int, width: int, lower_width: int
) -> dict[str, Shape]:
    """Return the shape of each trained array of a `BandGate`."""
    n_layers, n_taps = taps_shape
    n_out = width + n_inputs * BAND_BINS
    return {
        "snr_weights": (n_inputs, 2 * BAND_BINS, n_out),
        "noise_feature_weights": (NOISE_FEATURE_COUNT, n_out),
        "band_bias": (n_biased_bands, n_out),
        "lower_gate_weights": (lower_width, width),
        "temporal_weights": (n_layers, width, n_taps * width),
        "mean_weights": (n_layers, width, width),
        "biases": (n_layers, width),
        "readout": (width, n_inputs * BAND_BINS),
    }


def count_bands(n_bins: int) -> int:
    """Return the number of bands that cover `n_bins`."""
    return -(-n_bins // BAND_BINS)


def compute_log_snr(xp: ModuleType, snr: NamespaceArray) -> NamespaceArray:
    """Return a gate's input for a ratio of power to noise power: about 0 for noise, and bounded on both sides."""
    return xp.log(xp.clip(snr, None, MAX_SNR) + SNR_OFFSET) * LOG_SNR_SCALE


def compute_gate_logits(
    xp: ModuleType,
    weights: Mapping[str, NamespaceArray],
    taps: IntArray,
    log_snr: NamespaceArray,
    noise_features: NamespaceArray,
    lower_state: NamespaceArray | None,
) -> tuple[NamespaceArray, NamespaceArray]:
    """Evaluate a gate. This is the reference implementation of `circlet.cascade.audio_kernel`.

    Parameters
    ----------
    xp : module
        NumPy or PyTorch.
    weights, taps
        Those of a `BandGate`.
    log_snr : array of shape (n_frames, ..., n_inputs, (n_bands + 1) * BAND_BINS)
        With half a band of context at each end.
    noise_features : array of shape (n_frames, ..., n_bands, NOISE_FEATURE_COUNT)
    lower_state : array or None
        The mean state of the lower gate.

    Returns
    -------
    logits : array of shape (n_frames, ..., n_bands, n_inputs * BAND_BINS)
    mean_state : array of shape (n_frames, ..., 1, width)
    """
    n_bands = noise_features.shape[-2]
    n_biased_bands = weights["band_bias"].shape[0]
    width = weights["readout"].shape[0]
    halves = xp.reshape(log_snr, (*log_snr.shape[:-1], n_bands + 1, BAND_BINS))
    windows = [halves[..., index, edge : edge + n_bands, :] for index in range(log_snr.shape[-2]) for edge in (0, 1)]
    inputs = xp.concat([*windows, noise_features], axis=-1)
    snr_weights = xp.reshape(weights["snr_weights"], (len(windows) * BAND_BINS, -1))
    input_weights = xp.concat([snr_weights, weights["noise_feature_weights"]], axis=0)
    band_bias = weights["band_bias"][[min(band, n_biased_bands - 1) for band in range(n_bands)], :]

    def average_bands(state: NamespaceArray) -> NamespaceArray:
        return xp.mean(state[..., :n_biased_bands, :] if n_biased_bands < n_bands else state, axis=-2, keepdims=True)

    state = inputs @ input_weights[:, :width] + band_bias[:, :width]
    if lower_state is not None:
        state = state + lower_state @ weights["lower_gate_weights"]
    state = xp.clip(state, 0, None)
    layers = zip(taps.tolist(), weights["temporal_weights"], weights["mean_weights"], weights["biases"], strict=True)
    for offsets, temporal_weights, mean_weights, bias in layers:
        neighbors = xp.concat([_shift_frames(xp, state, offset) for offset in offsets], axis=-1)
        stacked = xp.concat([temporal_weights[:, i * width : (i + 1) * width] for i in range(len(offsets))], axis=0)
        state = state + xp.clip(neighbors @ stacked + (average_bands(state) @ mean_weights + bias), 0, None)
    return state @ weights["readout"] + inputs @ input_weights[:, width:] + band_bias[:, width:], average_bands(state)


def _shift_frames(xp: ModuleType, state: NamespaceArray, offset: int) -> NamespaceArray:
    """Return ``state[t + offset]`` for each frame t, with zero padding."""
    if offset == 0:
        return state
    padding = xp.zeros_like(state[: abs(offset)])
    return xp.concat([state[offset:], padding] if offset > 0 else [padding, state[:offset]], axis=0)
