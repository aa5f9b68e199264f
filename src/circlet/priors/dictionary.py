"""Approximation, denoising and inpainting with a patch dictionary, on arrays of shape (*signal_shape, n_channels).

References
----------
Elad and Aharon, "Image denoising via sparse and redundant representations over learned dictionaries", 2006.
"""

import math
from dataclasses import replace

import numpy as np

from circlet.dictionary.coder import Coder
from circlet.dictionary.model import SparseModel
from circlet.dictionary.signals import add_means, list_channel_groups, subtract_means
from circlet.dsp.patches import choose_stride, map_patches
from circlet.utils.types import Array, BoolArray, FloatArray, Shape, Slices
from circlet.utils.validation import get_float_dtype

OVERLAP = 64  # patches per sample
MAX_DENOISING_ATOMS = 512
NOISE_MARGIN = 1.8  # in standard deviations of a noise patch's energy; on 8x8 it equals the customary 1.15 sigma

MAX_INPAINTING_ATOMS = 32
MIN_OBSERVED_FRACTION = 0.1  # a patch with fewer observed samples is filled in a later round
MIN_FULL_WEIGHT = 0.04  # with less weight, an estimate in a time series fades to the mean
# Per kind of signal: patches per sample, observed samples per atom, and the ridge on the amplitudes. More atoms would
# fit the observed samples better and the missing ones worse. On images the ridge replaces the averaging of more
# patches; time series have too high an SNR for it.
SERIES_INPAINTING = (64, 5, 0.0)
IMAGE_INPAINTING = (16, 4, 0.04)


def approximate_patches(
    signal: Array, coder: Coder, stride: Shape, n_jobs: int | None, max_error: float | None = None
) -> FloatArray:
    """Replace the patches of `signal` at multiples of `stride` by their sparse approximations, and average them."""
    model = coder.model
    out = np.empty(signal.shape, coder.dtype)

    def approximate_rows(rows: FloatArray) -> FloatArray:
        means = subtract_means(model, rows)
        return add_means(coder.approximate(rows, max_error=max_error), means)

    for channels in list_channel_groups(model, signal):
        out[..., channels] = map_patches(
            approximate_rows,
            signal[..., channels],
            patch_shape=model.patch_shape,
            stride=stride,
            n_jobs=n_jobs,
            label="coding",
        )
    return out


def denoise_with_dictionary(signal: Array, model: SparseModel, sigma: FloatArray, n_jobs: int | None) -> FloatArray:
    """Code each overlapping patch by OMP until its residual is at the noise level.

    Parameters
    ----------
    signal : ndarray of shape (*signal_shape, n_channels)
    model : SparseModel
        With one channel, or as many as `signal`.
    sigma : ndarray of shape (n_channels,)
    n_jobs : int or None
    """
    coder = _build_unconstrained_coder(model, signal)
    stride = choose_stride(model.patch_shape, OVERLAP)
    noise_energy = model.n_features + NOISE_MARGIN * math.sqrt(2 * model.n_features)
    out = signal.astype(coder.dtype)
    for channels in list_channel_groups(model, signal):
        if max_error := np.mean(np.square(sigma[channels])) * noise_energy:
            out[..., channels] = approximate_patches(signal[..., channels], coder, stride, n_jobs, max_error)
    return out


def inpaint_with_dictionary(signal: Array, missing: BoolArray, model: SparseModel, n_jobs: int | None) -> FloatArray:
    """Fill the missing samples by coding the observed ones around them. A hole wider than a patch fills from its edge.

    Parameters
    ----------
    signal : ndarray of shape (*signal_shape, n_channels)
    missing : ndarray of bool that broadcasts to `signal`
    model : SparseModel
        With one channel, or as many as `signal`.
    n_jobs : int or None
    """
    is_series = len(model.patch_shape) == 1
    overlap, samples_per_atom, ridge = SERIES_INPAINTING if is_series else IMAGE_INPAINTING
    coder = _build_unconstrained_coder(model, signal, ridge)
    stride = choose_stride(model.patch_shape, overlap)
    out = np.where(missing, np.nan, signal.astype(coder.dtype))
    for channels in list_channel_groups(model, signal):
        region = out[..., channels]
        if np.isnan(region).all():
            raise ValueError("every sample of a channel is missing; inpaint requires at least one observed sample")
        low = np.nanmin(region)
        high = np.nanmax(region)
        mean = np.nanmean(region)
        min_fraction = MIN_OBSERVED_FRACTION
        while (holes := np.isnan(region)).any():
            region = region[_find_bounding_box(holes, model.patch_shape)]
            holes = np.isnan(region)
            estimates, weights = _estimate_missing(region, coder, stride, samples_per_atom, min_fraction, n_jobs)
            if is_series:  # far from observed samples, the phase of a waveform is unknown
                estimates = mean + (estimates - mean) * np.minimum(weights / MIN_FULL_WEIGHT, 1)
            # Each round builds on the last, so without a bound an error could grow from round to round.
            region[holes] = np.clip(estimates[holes], low - (high - low) / 2, high + (high - low) / 2)
            min_fraction = min_fraction / 2 if np.isnan(region[holes]).all() else MIN_OBSERVED_FRACTION
    return out


def _build_unconstrained_coder(model: SparseModel, signal: Array, masked_ridge: float = 0.0) -> Coder:
    """Return an OMP coder whose caller, not the model's settings, decides the number of atoms."""
    n_nonzero = min(model.max_rank, MAX_DENOISING_ATOMS)
    unconstrained = replace(model, n_nonzero=n_nonzero, max_error=None, penalty=None, positive=False)
    return Coder(unconstrained, get_float_dtype(signal.dtype), masked_ridge=masked_ridge)


def _find_bounding_box(mask: BoolArray, margins: Shape) -> Slices:
    """Return slices over the signal axes that enclose the true samples of a canonical `mask`, plus `margins`."""
    box = []
    for axis, margin in enumerate(margins):
        indices = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        box.append(slice(max(indices[0] - margin, 0), indices[-1] + 1 + margin))
    return tuple(box)


def _estimate_missing(
    signal: FloatArray, coder: Coder, stride: Shape, samples_per_atom: int, min_fraction: float, n_jobs: int | None
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean of masked approximations, and its mean weight.

    The mean is NaN where no patch has `min_fraction` of its samples observed.
    """
    model = coder.model
    n_channels = signal.shape[-1]

    def estimate_rows(sums: FloatArray, rows: FloatArray) -> FloatArray:
        """Fill `sums`, which has one more channel than `rows`, with the weighted estimates and their weight."""
        n_observed = model.n_features - np.count_nonzero(np.isnan(rows), axis=1)
        is_usable = (n_observed < model.n_features) & (n_observed >= min_fraction * model.n_features)
        atom_counts = np.clip(n_observed // samples_per_atom, 1, min(model.n_nonzero, MAX_INPAINTING_ATOMS))
        out = sums.reshape(len(rows), -1, n_channels + 1)
        for atom_count in np.unique(atom_counts[is_usable]):
            selection = is_usable & (atom_counts == atom_count)
            patches = rows[selection]
            means = subtract_means(model, patches)
            estimates = add_means(coder.approximate(patches, n_nonzero=atom_count), means)
            weights = ((n_observed[selection] / model.n_features) ** 2).astype(coder.dtype)[:, None, None]
            out[selection, :, :-1] = estimates.reshape(len(patches), -1, n_channels) * weights
            out[selection, :, -1:] = weights
        return sums

    zeros = np.broadcast_to(coder.dtype.type(0), (*signal.shape[:-1], n_channels + 1))
    sums = map_patches(
        estimate_rows, zeros, signal, patch_shape=model.patch_shape, stride=stride, n_jobs=n_jobs, label="filling"
    )
    weights = sums[..., -1:]
    return np.divide(sums[..., :-1], weights, out=np.full_like(signal, np.nan), where=weights > 0), weights
