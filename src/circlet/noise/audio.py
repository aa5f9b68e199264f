"""Statistics of a full recording or time series: its offsets, the principal axes of its channels, and its noise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from circlet.dsp.channels import group_channels
from circlet.dsp.stft import compute_base_hop
from circlet.dsp.transforms import get_transform
from circlet.noise.model import Noise
from circlet.noise.tracking import (
    SILENT_POWER,
    compute_segment_powers,
    estimate_clip_spectrum,
    estimate_latest_floor,
    get_segment_length,
    track_floor,
)
from circlet.tiling.audio import (
    check_source,
    get_audio_rate,
    measure_peak,
    parse_time_range,
    read_excerpts,
    read_rows,
    scale_to_float32,
)
from circlet.utils.types import ArraySource, BoolArray, DType, FloatArray, IntArray
from circlet.utils.validation import as_real_array, check_finite

SERIES_EXCERPT_LENGTH = 1 << 13
AUDIO_EXCERPT_SEGMENTS = 16
MIN_RELATIVE_OFFSET = 0.01  # of the RMS; a smaller offset is harmless, and digital silence stays exactly zero
COARSE_BASE_HOP = 8  # channels are compared at a rate of about 2 kHz, where both speech and music are strong
MIN_CLIP_LENGTH = 32
MAX_CLIP_LENGTH = 1 << 21
MIN_SERIES_LENGTH = 8
NOISE_PATCH_LENGTH = 32
NORMAL_MEDIAN_MAGNITUDE = 0.6745


@dataclass(frozen=True, eq=False)
class ChannelTransform:
    """The map ``matrix @ (rows - offsets)`` from channels to components, each with a peak of about 1."""

    offsets: FloatArray
    matrix: FloatArray

    @classmethod
    def from_peaks(cls, excerpts: FloatArray) -> "ChannelTransform":
        """Scale each channel of `excerpts`, (n_channels, n), by its peak, and keep its offset."""
        return cls(np.zeros((len(excerpts), 1)), np.diag([1 / measure_peak(row) for row in excerpts]))

    @classmethod
    def from_principal_axes(
        cls, excerpts: FloatArray, sample_rate: float | None, is_noisy: BoolArray
    ) -> "ChannelTransform":
        """Rotate correlated channels onto their principal axes, after scaling each by its noise.

        Parameters
        ----------
        excerpts : ndarray of shape (n_channels, n)
        sample_rate : float or None
            None for a time series.
        is_noisy : ndarray of shape (n_channels,)
            The other channels are not mixed.
        """
        matrix = cls.from_peaks(excerpts).matrix
        rows = _mix_rows(matrix, excerpts)
        means = rows.mean(axis=1, keepdims=True).astype(float)
        means *= means**2 > MIN_RELATIVE_OFFSET**2 * np.vecdot(rows, rows)[:, None] / rows.shape[1]
        offsets = means / matrix.diagonal()[:, None]
        if is_noisy.sum() > 1:
            rotation = _compute_rotation((rows - means).astype(np.float32), sample_rate, is_noisy)
            matrix = cls.from_peaks(rotation @ rows).matrix @ rotation @ matrix
        return cls(offsets, matrix)

    def list_groups(self) -> list[IntArray]:
        """Return the indices of each set of components that mix the same channels."""
        first_channels = (self.matrix != 0).argmax(axis=1)
        return [np.flatnonzero(first_channels == channel) for channel in np.unique(first_channels)]

    def apply_forward(self, rows: FloatArray) -> FloatArray:
        """Return the float32 components of `rows`, (n_channels, n)."""
        centered = rows - self.offsets.astype(rows.dtype) if self.offsets.any() else rows
        return _mix_rows(self.matrix, centered).astype(np.float32, copy=False)

    def invert_difference(self, components: FloatArray, dtype: DType) -> FloatArray:
        """Map a difference of components, (n_channels, n), to one of channels in `dtype`."""
        return _mix_rows(np.linalg.inv(self.matrix), components.astype(dtype, copy=False))


def _mix_rows(matrix: FloatArray, rows: FloatArray) -> FloatArray:
    matrix = matrix.astype(rows.dtype)
    return matrix @ rows if np.count_nonzero(matrix) > len(matrix) else matrix.sum(axis=1, keepdims=True) * rows


def _compute_rotation(rows: FloatArray, sample_rate: float | None, is_noisy: BoolArray) -> FloatArray:
    if sample_rate is None:
        sigmas = np.array([estimate_white_sigma(row) for row in rows])
    else:
        factor = max(1, compute_base_hop(sample_rate) // COARSE_BASE_HOP)
        blocks = rows[:, : rows.shape[1] // factor * factor].reshape(len(rows), -1, factor)
        rows = (blocks @ np.ones(factor)).astype(np.float32)
        floors = [estimate_latest_floor(compute_segment_powers(row, COARSE_BASE_HOP), COARSE_BASE_HOP) for row in rows]
        log_power = np.array([floor.log_power[0, 2:10] for floor in floors], float)  # 125 to 600 Hz
        sigmas = np.exp(log_power.mean(axis=1) / 2)
    channels = np.flatnonzero(is_noisy & (sigmas**2 > 100 * SILENT_POWER))
    rotation = np.eye(len(rows))
    if len(channels) > 1:
        for group in group_channels((rows[channels] / sigmas[channels, None])[:, None], np.eye(len(channels))):
            members = channels[group.channels]
            rotation[np.ix_(members, members)] = group.axes.T * sigmas[members].min() / sigmas[members]
    return rotation


def estimate_white_sigma(series: FloatArray) -> float:
    """Return the standard deviation of white noise in a 1-D `series`, from the quietest quarter of its spectrum."""
    if len(series) < MIN_SERIES_LENGTH:
        return 0.0
    length = min(NOISE_PATCH_LENGTH, len(series) // 2)
    patches = sliding_window_view(series, length)[:: max(length // 2, len(series) // 4096)]
    patches = patches[np.ptp(patches, axis=1) > 0].astype(float)  # a stuck sensor has no noise
    if not len(patches):
        return 0.0
    coefficients = get_transform((length,), "reflect").apply_forward(patches)[:, 1:]
    sigmas = np.median(np.abs(coefficients), axis=0) / NORMAL_MEDIAN_MAGNITUDE
    return float(np.median(sigmas[sigmas <= np.quantile(sigmas, 0.25) * (1 + 4 / math.sqrt(len(patches)))]))


def read_noise_excerpts(source: ArraySource, sample_rate: float | None) -> FloatArray:
    """Return joined excerpts of `source`, (n_channels, n), each long enough for a noise estimate. Reject NaN."""
    if sample_rate is None:
        length = SERIES_EXCERPT_LENGTH
    else:
        length = AUDIO_EXCERPT_SEGMENTS * get_segment_length(compute_base_hop(sample_rate))
    excerpts = read_excerpts(source, length)
    check_finite(excerpts)
    return excerpts


def estimate_noise_spectrum(row: FloatArray, sample_rate: float | None) -> FloatArray:
    """Return the noise spectrum of one channel on a full Fourier grid: smooth for audio, white for a time series."""
    if sample_rate is None:
        return np.array([estimate_white_sigma(row) ** 2])
    return track_floor(row, compute_base_hop(sample_rate)).compute_mean_spectrum()


def estimate_audio_noise(source: ArraySource, sample_rate: float | None) -> Noise:
    """Return the noise floor of `source`, (n_samples, n_channels), averaged over time."""
    check_source(source, sample_rate)
    sample_rate = get_audio_rate(sample_rate)
    excerpts = read_noise_excerpts(source, sample_rate)
    transform = ChannelTransform.from_principal_axes(excerpts, sample_rate, np.ones(len(excerpts), bool))
    spectra = np.array([estimate_noise_spectrum(row, sample_rate) for row in transform.apply_forward(excerpts)])
    spectra = np.where(spectra > 100 * SILENT_POWER, spectra, 0)
    inverse = np.linalg.inv(transform.matrix)
    scales = np.abs(inverse).max(axis=1, keepdims=True)
    weights = inverse / scales
    channel_spectra = weights**2 @ spectra
    variances = channel_spectra.mean(axis=1, keepdims=True)
    sigmas = (np.sqrt(variances) * scales)[:, 0]
    if sample_rate is None:
        return Noise(sigmas)
    correlation = None
    if np.count_nonzero(inverse) > len(inverse):
        deviations = np.sqrt(channel_spectra + SILENT_POWER)
        correlation = np.einsum("ca,da,af->cdf", weights, weights, spectra) / (deviations[:, None] * deviations)
        correlation[np.diag_indices(len(inverse))] = 1
    return Noise(sigmas, (channel_spectra + SILENT_POWER) / (variances + SILENT_POWER), correlation=correlation)


def read_noise_clip(source: ArraySource, sample_rate: float | None, noise: ArrayLike) -> FloatArray:
    """Return the user's clip of pure noise, of shape (1 or n_channels, n).

    Parameters
    ----------
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    noise : array of shape (n,), (n, 1) or (n, n_channels), or a tuple (start, stop) in `source`
    """
    n_samples, n_channels = source.shape
    if isinstance(noise, tuple):
        start, stop = parse_time_range(noise, sample_rate, n_samples, "noise")
        clip = read_rows(source, start, min(stop, start + MAX_CLIP_LENGTH))
    else:
        samples = as_real_array(noise, "noise")
        if samples.shape[1:] not in ((), (1,), (n_channels,)):
            raise ValueError(f"noise has shape {samples.shape}; pass (n_samples,) or (n_samples, {n_channels})")
        clip = read_rows(samples.reshape(len(samples), -1), 0, MAX_CLIP_LENGTH)
    if clip.shape[1] < MIN_CLIP_LENGTH:
        raise ValueError(
            f"noise has only {clip.shape[1]} samples; pass at least {MIN_CLIP_LENGTH}, or a tuple (start, stop)"
        )
    return clip


def project_noise_spectra(
    transform: ChannelTransform, noise: Noise | FloatArray, sample_rate: float | None
) -> list[FloatArray]:
    """Return the spectrum of known noise in each component of `transform`, on a full Fourier grid.

    `noise` is a description, or a clip from `read_noise_clip`. One channel stands for independent noise in all.
    """
    if isinstance(noise, Noise):
        weights = transform.matrix * noise.level
        return list(np.einsum("ac,ad,cdf->af", weights, weights, noise.cross_spectrum(1)).real.clip(0))
    base_hop = COARSE_BASE_HOP if sample_rate is None else compute_base_hop(sample_rate)
    clip = noise - noise.mean(axis=1, keepdims=True)
    if len(clip) == len(transform.matrix):
        return [estimate_clip_spectrum(row, base_hop) for row in _mix_rows(transform.matrix, clip).astype(np.float32)]
    peak = measure_peak(clip)
    spectrum = estimate_clip_spectrum(scale_to_float32(clip[0], peak), base_hop)
    return [spectrum * np.sum((row * peak) ** 2) for row in transform.matrix]
