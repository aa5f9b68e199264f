"""The passes of an `AudioCascade` as PyTorch modules."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from circlet.cascade.audio_model import (
    BAND_BINS,
    AudioPass,
    BandGate,
    compute_gate_logits,
    compute_log_snr,
    get_weight_shapes,
)
from circlet.dsp.stft import STFT, compute_base_hop, make_unit_window
from training.audio.synthesis import SAMPLE_RATE

BASE_HOP = compute_base_hop(SAMPLE_RATE)
LOW_WIDTH = 64
HIGH_WIDTH = 32

Taps = list[list[int]]


class RealFFT(torch.autograd.Function):
    """`rfft` of rows of even length. PyTorch's own gradient uses a full complex transform, which is slower."""

    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        """Return the half spectra."""
        return torch.fft.rfft(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        """Apply the adjoint."""
        weights = torch.full(gradient.shape[-1:], 0.5)
        weights[[0, -1]] = 1
        return torch.fft.irfft(gradient * weights, norm="forward")


class TrainableGate(nn.Module):
    """A `BandGate` with gradients. `sizes` are the further arguments of `get_weight_shapes`."""

    def __init__(self, taps: Taps, *sizes: int) -> None:
        super().__init__()
        self.taps = np.array(taps)
        self.shapes = get_weight_shapes(self.taps.shape, *sizes)
        self.matrices: dict[str, nn.ParameterList] = {}  # the optimizer preconditions each layer's matrix separately
        for name, shape in self.shapes.items():
            n_matrices = shape[0] if name in ("temporal_weights", "mean_weights") else 1
            n_rows = math.prod(shape[:-1]) // n_matrices
            scale = 0 if name in ("band_bias", "biases") else 0.3 / max(n_rows, 32) ** 0.5
            self.matrices[name] = nn.ParameterList(torch.randn(n_rows, shape[-1]) * scale for _ in range(n_matrices))
            self.add_module(name, self.matrices[name])

    def get_weights(self) -> dict[str, Tensor]:
        """Return the weights in the shapes of a `BandGate`."""
        return {name: torch.cat(list(self.matrices[name])).reshape(shape) for name, shape in self.shapes.items()}

    def load_gate(self, gate: BandGate) -> None:
        """Copy the weights of `gate`."""
        for name, matrices in self.matrices.items():
            for matrix, values in zip(matrices, np.split(gate.weights[name], len(matrices)), strict=True):
                matrix.data = torch.tensor(values, dtype=torch.float32).reshape(matrix.shape)

    def forward(self, log_snr: Tensor, noise_features: Tensor, lower_state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Evaluate `compute_gate_logits` in bfloat16."""
        weights = {name: values.bfloat16() for name, values in self.get_weights().items()}
        return compute_gate_logits(torch, weights, self.taps, log_snr, noise_features, lower_state)

    def export_gate(self) -> BandGate:
        """Return the gate in float16."""
        return BandGate(
            self.taps, **{name: value.detach().half().numpy() for name, value in self.get_weights().items()}
        )


class TrainablePass(nn.Module):
    """An `AudioPass` with gradients. Its low gate covers up to 2 kHz, and its high gate has biases up to 8 kHz."""

    def __init__(self, hop: int, overlap: int, low_taps: Taps, high_taps: Taps, n_inputs: int) -> None:
        super().__init__()
        self.hop = hop
        self.stft = STFT(hop * BASE_HOP, overlap)
        n_bands = self.stft.n_bins // BAND_BINS
        self.n_low_bands = n_bands // 4
        self.low = TrainableGate(low_taps, n_inputs, self.n_low_bands, LOW_WIDTH, 0)
        self.high = TrainableGate(high_taps, n_inputs, n_bands - self.n_low_bands, HIGH_WIDTH, LOW_WIDTH)
        self.window = torch.from_numpy(make_unit_window(self.stft.length, np.dtype(np.float32)))

    def load_pass(self, audio_pass: AudioPass | None) -> None:
        """Copy a pass that has the same frames or, given None, start close to returning the previous estimate."""
        if audio_pass is not None:
            self.low.load_gate(audio_pass.low)
            self.high.load_gate(audio_pass.high)
            return
        for gate in self.low, self.high:
            gain_bias, blend_bias = gate.matrices["band_bias"][0].data[:, -2 * BAND_BINS :].split(BAND_BINS, dim=1)
            gain_bias += 3
            blend_bias -= 2

    def forward(self, noise_power: Tensor, noise_features: Tensor, *signals: Tensor) -> Tensor:
        """Return the estimate, (batch, n_samples). The Nyquist bin, which has no band, gets a gain of one half."""
        spectra = [self._compute_spectra(signal) for signal in signals]
        snrs = [(real * real + imaginary * imaginary) / noise_power for real, imaginary in spectra]
        log_snr = torch.stack([compute_log_snr(torch, snr).bfloat16() for snr in snrs], dim=2)
        log_snr = pad(log_snr, (BAND_BINS // 2, BAND_BINS // 2 - 1))
        features = noise_features.bfloat16()
        split = self.n_low_bands
        low, lower_state = self.low(log_snr[..., : (split + 1) * BAND_BINS], features[:, :, :split], None)
        high, _ = self.high(log_snr[..., split * BAND_BINS :], features[:, :, split:-1], lower_state)
        logits = torch.cat([low, high], dim=2).split(BAND_BINS, dim=3)
        gain, *blend = (pad(part.flatten(2), (0, 1)).float().sigmoid() for part in logits)
        parts = spectra[0]
        if blend:
            parts = tuple(torch.lerp(previous, noisy, blend[0]) for noisy, previous in zip(*spectra, strict=True))
        return self._overlap_add(torch.complex(gain * parts[0], gain * parts[1]))

    def export_pass(self) -> AudioPass:
        """Return the pass in float16."""
        return AudioPass(self.hop, self.stft.overlap, self.low.export_gate(), self.high.export_gate())

    def _compute_spectra(self, signals: Tensor) -> tuple[Tensor, ...]:
        padding = self.stft.length - self.stft.hop
        frames = pad(signals, (padding, padding)).unfold(1, self.stft.length, self.stft.hop)
        return torch.view_as_real(RealFFT.apply(frames.transpose(0, 1) * self.window)).unbind(-1)

    def _overlap_add(self, spectra: Tensor) -> Tensor:
        frames = torch.fft.irfft(spectra) * (self.window * self.stft.hop)
        hops = frames.split(self.stft.hop, dim=2)
        parts = [part[self.stft.overlap - 1 - i : len(frames) - i] for i, part in enumerate(hops)]
        return sum(parts[1:], parts[0]).transpose(0, 1).flatten(1)
