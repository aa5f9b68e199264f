"""The source separation plan: supervised non-negative matrix factorization (NMF) with soft masks.

A frame is explained as a sum of the components of all sources' mixtures, with free activations. The sources may
therefore have other levels than in training, and the cost grows with the sum of the models' sizes, not their product.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from circlet.dsp.stft import STFT, compute_power
from circlet.priors.audio_mixture import check_mixture, interpolate_powers, make_model_stft
from circlet.priors.options import TaskOptions, check_model_compatibility
from circlet.tiling.audio import check_source, make_audio_plan, measure_peak, scale_to_float32
from circlet.tiling.plan import TilePlan
from circlet.utils.types import ArraySource, FloatArray

COMPRESSION_EXPONENT = 0.25  # of the powers, so that the strongest bins do not dominate
MASK_EXPONENT = 2  # of a source's compressed spectrum
N_ITERATIONS = {"best": 60, "fast": 20}
SPARSITY_EXPONENT = 1.015  # of the activations, in each iteration
SMOOTHING_WEIGHT = 0.15  # of the activations of each adjacent frame, in each iteration
TILE_FRAMES = 512
HALO_FRAMES = 24
EPSILON = 1e-12


def plan_separate(
    source: ArraySource, sample_rate: float | None, options: TaskOptions, models: Sequence[object]
) -> TilePlan:
    """Return the plan whose output, of shape (n_models, n_samples, n_channels), sums to `source`.

    Parameters
    ----------
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    options : TaskOptions
        Its `model` is not used.
    models : sequence of Mixture
        One for each source.
    """
    check_source(source, sample_rate)
    if len(models) < 2:
        raise ValueError(f"models must have one mixture for each of two or more sources, got {len(models)}")
    mixtures = [check_mixture(model, "separate") for model in models]
    for mixture in mixtures:
        check_model_compatibility(mixture, source.shape, sample_rate)
    if sample_rate is None and len({mixture.origin.sample_rate for mixture in mixtures} - {None}) > 1:
        raise ValueError("the models were learned at different sample rates; pass the recording's sample_rate")
    stft = max((make_model_stft(mixture, sample_rate) for mixture in mixtures), key=lambda candidate: candidate.hop)
    spectra = [interpolate_powers(mixture, stft, sample_rate) ** COMPRESSION_EXPONENT for mixture in mixtures]
    bases = [(rows / (rows.sum(axis=1, keepdims=True) + 1e-300)).astype(np.float32) for rows in spectra]
    return make_audio_plan(
        partial(_separate_rows, stft, bases, N_ITERATIONS[options.preset]),
        source,
        tile_length=TILE_FRAMES * stft.hop,
        halo=HALO_FRAMES * stft.hop,
        alignment=stft.hop,
        n_outputs=len(mixtures),
        n_jobs=options.n_jobs,
        label="separating",
    )


def _separate_rows(
    stft: STFT, bases: list[FloatArray], n_iterations: int, rows: FloatArray, region: slice
) -> FloatArray:
    """Return the sources in `region`. All channels have the same masks, which preserves each source's panning."""
    peak = rows.dtype.type(measure_peak(rows))
    signal = scale_to_float32(rows, float(peak))
    spectra = stft.compute_spectra(signal)
    target = compute_power(spectra).mean(axis=0) ** COMPRESSION_EXPONENT
    activations = _fit_activations(target, np.vstack(bases), n_iterations)
    groups = np.split(activations, np.cumsum([len(basis) for basis in bases])[:-1], axis=1)
    weights = np.array([(group @ basis + EPSILON) ** MASK_EXPONENT for group, basis in zip(groups, bases, strict=True)])
    masks = weights[:-1] / weights.sum(axis=0)
    sources = [stft.overlap_add(spectra * mask, np.zeros_like(signal))[:, region] * peak for mask in masks]
    return np.stack([*sources, rows[:, region] - sum(sources)])


def _fit_activations(target: FloatArray, basis: FloatArray, n_iterations: int) -> FloatArray:
    """Return activations, (n_frames, n_components), that reduce the KL divergence of ``activations @ basis``.

    The multiplicative update is that of Lee and Seung (2001), squared to double its step.
    """
    totals = target.sum(axis=1, keepdims=True) + EPSILON
    target = target / totals + EPSILON
    fractions = np.full((len(target), len(basis)), 1 / len(basis), np.float32)
    for iteration in range(n_iterations):
        update = (target / (fractions @ basis + EPSILON)) @ basis.T
        fractions = (fractions * update**2) ** SPARSITY_EXPONENT + EPSILON
        if iteration < n_iterations - 2:
            padded = np.pad(fractions * (totals / fractions.sum(axis=1, keepdims=True)), ((1, 1), (0, 0)), mode="edge")
            fractions = (1 - 2 * SMOOTHING_WEIGHT) * padded[1:-1] + SMOOTHING_WEIGHT * (padded[:-2] + padded[2:])
        fractions /= fractions.sum(axis=1, keepdims=True)
    return fractions * totals
