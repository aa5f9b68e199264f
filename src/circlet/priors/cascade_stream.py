"""Causal gains against a tracked noise floor, for the frames of a stream that hold no speech."""

from collections import deque
from dataclasses import replace
from functools import cache

import numpy as np

from circlet.cascade.audio_kernel import compute_pass_gains
from circlet.cascade.audio_model import AudioPass
from circlet.dsp.stft import compute_power
from circlet.noise import tracking
from circlet.priors.speech import make_speech_stft
from circlet.serialization.pretrained import load_pretrained
from circlet.tiling.audio import measure_peak, scale_to_float32
from circlet.utils.types import Array, FloatArray

MAX_MAGNITUDE = 1e6  # relative to the peak of the floor's segments


@cache
def _load_causal_pass() -> AudioPass:
    """Return the pass of "sound-stream" without its look-ahead: the current frame stands in for the next one."""
    audio_pass = load_pretrained("sound-stream").passes[0]
    taps = audio_pass.low.taps.copy()
    taps[0] -= 1
    weights = audio_pass.low.temporal_weights.astype(np.float32)
    previous, current, following = np.split(weights[0], 3, axis=1)
    weights[0] = np.hstack([np.zeros_like(previous), previous, current + following])
    return replace(audio_pass, low=replace(audio_pass.low, taps=taps, temporal_weights=weights))


class CascadeStream:
    """The gains for the frames of `make_speech_stft`. All channels share them, and they are computed on demand."""

    def __init__(self, base_hop: int) -> None:
        self._base_hop = base_hop
        self._stft = make_speech_stft(base_hop)
        self._pass = _load_causal_pass()
        self._spectra: deque[Array] = deque(maxlen=self._pass.receptive_field[0] + 1)
        self._frame_count = 0
        self._hops: list[FloatArray] = []
        self._segments: deque[FloatArray] = deque(maxlen=tracking.WINDOW_SEGMENTS)
        self._floor: tuple[float, FloatArray, FloatArray] | None = None

    def append_frame(self, spectrum: Array, samples: FloatArray) -> None:
        """Store the next `spectrum`, (n_channels, n_bins), and its new `samples`, (n_channels, hop), without a copy."""
        self._spectra.append(spectrum)
        self._frame_count += 1
        self._hops.append(samples)
        n_overlapping = tracking.HOP_MULTIPLE * self._base_hop // self._stft.hop
        if len(self._hops) == (tracking.SEGMENT_FRAMES + 1) * n_overlapping:
            self._segments.append(self._measure_segment(np.hstack(self._hops)))
            self._hops = self._hops[-n_overlapping:]
            self._floor = None

    def compute_gains(self) -> FloatArray:
        """Return the gains of the last frame, (n_bins,). One segment of the floor must be complete."""
        if self._floor is None:
            segments = np.array(self._segments)
            scale = float(segments.max()) or 1.0
            segments = scale_to_float32(segments, scale)
            segments[~segments.any(axis=1)] = np.inf  # digital silence
            self._floor = (
                scale,
                *tracking.estimate_latest_floor(segments, self._base_hop).interpolate_to_bins(self._stft),
            )
        scale, noise_power, noise_features = self._floor
        power = compute_power(np.array(self._spectra)).sum(axis=1)
        magnitudes = np.minimum(np.sqrt(power) / np.sqrt(scale), MAX_MAGNITUDE).astype(np.complex64)
        rows = np.zeros(len(power), int)
        gains = compute_pass_gains(
            self._pass, [magnitudes], noise_power, noise_features, rows, self._frame_count - len(rows)
        )
        return gains[0, -1, : self._stft.n_bins]

    def _measure_segment(self, rows: FloatArray) -> FloatArray:
        """Return the float64 power of one segment, summed over the channels that are not digitally silent."""
        peak = measure_peak(rows)
        powers = np.vstack(
            [tracking.compute_segment_powers(row, self._base_hop) for row in scale_to_float32(rows, peak)]
        )
        return powers[np.isfinite(powers[:, 0])].sum(axis=0, dtype=float) * peak**2
