"""Losses on spectra of shape (n_frames, batch, n_bins). Each returns one value per example."""

import torch
from torch import Tensor
from torch.nn import functional

from training.speech.network import BIN_COUNT, SAMPLE_RATE, compute_power

BARK_BAND_COUNT = 42
THIRD_OCTAVE_COUNT = 15
SEGMENT_FRAMES = 24


def compute_signal_loss(estimate: Tensor, target: Tensor, error_floor: float) -> Tensor:
    """Return the log error power plus the log error of the spectra compressed with exponent 0.3.

    References
    ----------
    Braun and Tashev, "A consolidated view of loss functions for supervised deep learning-based speech
    enhancement", TSP 2021.
    """
    estimate_power = compute_power(estimate) + 1e-5
    target_power = compute_power(target) + 1e-5
    magnitude_error = (estimate_power**0.15 - target_power**0.15).square().mean((0, 2))
    difference = torch.view_as_real(estimate) * (estimate_power**-0.35)[..., None]
    difference = difference - torch.view_as_real(target) * (target_power**-0.35)[..., None]
    compressed_error = 0.7 * magnitude_error + 0.6 * difference.square().mean((0, 2, 3))
    error_power = compute_power(estimate - target).mean((0, 2))
    return (error_power + error_floor).log() + 0.6 * (compressed_error + 0.003).log()


class PerceptualLoss:
    """Differentiable simplifications of the disturbance of PESQ and of the envelope correlation of STOI.

    References
    ----------
    Martin-Donas, Gomez, Gonzalez and Peinado, "A deep learning loss function based on the perceptual evaluation of
    the speech quality", IEEE Signal Processing Letters, 2018.
    Taal, Hendriks, Heusdens and Jensen, "An algorithm for intelligibility prediction of time-frequency weighted noisy
    speech", IEEE TASLP, 2011.
    """

    def __init__(self, device: torch.device) -> None:
        frequency = torch.arange(BIN_COUNT, device=device) * (SAMPLE_RATE / 2 / BIN_COUNT)
        bark = 13 * torch.atan(0.00076 * frequency) + 3.5 * torch.atan((frequency / 7500) ** 2)
        bark_bands = functional.one_hot((bark / bark[-1] * (BARK_BAND_COUNT - 0.01)).long()).float()
        center_khz = (frequency @ bark_bands / bark_bands.sum(0) / 1000).clamp(min=0.02)
        self.threshold = 0.2 * 10 ** (0.364 * center_khz**-0.8).clamp(max=8)
        self.bark_bands = bark_bands * (frequency**4 / (frequency**4 + 100.0**4))[:, None]
        self.speech_band = ((frequency > 300) & (frequency < 3200)).float()
        third_octave = (3 * torch.log2(frequency.clamp(min=1) / 150)).round()
        self.third_octaves = (third_octave[:, None] == torch.arange(THIRD_OCTAVE_COUNT, device=device)).float()

    def __call__(self, estimate: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the disturbance, in PESQ's raw score units, and one minus the envelope correlation."""
        estimate_power = compute_power(estimate)
        target_power = compute_power(target)
        return (
            self._compute_disturbance(estimate_power, target_power),
            self._compute_decorrelation(estimate_power, target_power),
        )

    def _compute_loudness(self, density: Tensor) -> Tensor:
        return 0.1866 * (2 * self.threshold) ** 0.23 * ((0.5 + 0.5 * density / self.threshold) ** 0.23 - 1).relu()

    def _compute_disturbance(self, estimate_power: Tensor, target_power: Tensor) -> Tensor:
        scale = 1e9 / ((target_power @ self.speech_band).mean(0)[:, None] + 1)
        estimate = estimate_power @ self.bark_bands * scale
        target = target_power @ self.bark_bands * scale
        estimate_loudness = self._compute_loudness(estimate)
        target_loudness = self._compute_loudness(target)
        dead_zone = 0.25 * torch.minimum(estimate_loudness, target_loudness)
        disturbance = ((estimate_loudness - target_loudness).abs() - dead_zone).relu()
        ratio = (((estimate + 50) / (target + 50)) ** 1.2).clamp(max=12)
        asymmetry = ratio * (ratio / 2 - 1).clamp(0, 1)
        symmetric = (disturbance.square().mean(-1) + 1e-6).sqrt()
        frames = torch.stack([symmetric * 21 * 2**0.5, (disturbance * asymmetry).mean(-1) * 21])
        frames = frames / ((target.sum(-1) + 1e5) / 1e7) ** 0.04
        frames = 45 * torch.tanh(frames / 45)
        syllables = ((frames.unfold(1, 20, 10) ** 6).mean(-1) + 1e-6) ** (1 / 3)
        totals = syllables.mean(1).sqrt()
        return 0.1 * totals[0] + 0.0309 * totals[1]

    def _compute_decorrelation(self, estimate_power: Tensor, target_power: Tensor) -> Tensor:
        estimate, target = (
            (power @ self.third_octaves + 1e-4).sqrt().unfold(0, SEGMENT_FRAMES, 8)
            for power in (estimate_power, target_power)
        )
        is_active = (target.square().mean((2, 3)) > 0.3).float()
        estimate = estimate - estimate.mean(-1, keepdim=True)
        target = target - target.mean(-1, keepdim=True)
        norms = ((estimate.square().sum(-1) + 1e-4) * (target.square().sum(-1) + 1e-4)).rsqrt()
        correlation = ((estimate * target).sum(-1) * norms).mean(-1)
        return ((1 - correlation) * is_active).sum(0) / (is_active.sum(0) + 1)
