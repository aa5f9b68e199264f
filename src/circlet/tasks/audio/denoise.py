"""The denoising plan for audio and time series."""

import math
import warnings
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike

from circlet.cascade.audio_model import AudioCascade
from circlet.cascade.speech_model import SpeechModel
from circlet.dsp.stft import compute_base_hop, round_to_fft_length
from circlet.mixture.model import Mixture
from circlet.noise.audio import (
    MIN_SERIES_LENGTH,
    ChannelTransform,
    estimate_noise_spectrum,
    project_noise_spectra,
    read_noise_clip,
    read_noise_excerpts,
)
from circlet.noise.model import Noise
from circlet.noise.tonality import is_music
from circlet.noise.tracking import (
    SILENT_POWER,
    STEP_SEGMENTS,
    compute_segment_powers,
    get_floor_halo,
    get_segment_length,
    track_floor,
)
from circlet.operators.clipping import find_clipping
from circlet.priors.audio_blend import BlendedDenoiser, RowFunction
from circlet.priors.audio_cascade import get_cascade_halo, run_cascade
from circlet.priors.audio_mixture import FrameModel, PatchModel, adapt_mixture, check_mixture
from circlet.priors.options import TaskOptions
from circlet.priors.speech import HALO_FRAMES, extract_speech, make_speech_stft
from circlet.priors.time_series import fit_frame_model, fit_series_model
from circlet.serialization.pretrained import load_pretrained
from circlet.tiling.audio import check_source, get_audio_rate, make_audio_plan
from circlet.tiling.plan import TilePlan
from circlet.utils.parallel import thread_map
from circlet.utils.types import ArraySource, FloatArray, IntArray, Preset, ResolvedModel

MIN_SPEECH_RATE = 7000
TILE_BASE_HOPS = 12_000
MAX_TILE_VALUES = 1 << 22
MIN_TILE_LENGTH = 1 << 18
SELF_FRAME_BASE_HOPS = 12
MAX_CLIPPED_FRACTION = 2e-3
NEAR_PEAK_FRACTION = 0.75  # clipping puts many samples beyond this fraction of the peak, which is quick to count


@dataclass(frozen=True)
class RowDenoiser:
    """A denoiser: ``run(rows, region)`` estimates ``rows[..., region]`` from `halo` samples of context."""

    run: RowFunction
    halo: int = 0
    alignment: int = 1


IDENTITY = RowDenoiser(lambda row, region: row[region])


def plan_audio_denoise(
    source: ArraySource,
    sample_rate: float | None,
    options: TaskOptions,
    noise: Noise | ArrayLike | None = None,
    residual_gain: float = 0.0,
    noise_scale: float = 1.0,
) -> TilePlan:
    """Return the plan that denoises audio or a time series. See `circlet.denoise`.

    Parameters
    ----------
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    options : TaskOptions
    noise : Noise, array of shape (n, 1 or n_channels), or tuple (start, stop), optional
        By default the noise is estimated.
    residual_gain : float
        The fraction of the noise amplitude that remains.
    noise_scale : float
        Multiplies the noise amplitude that the prior assumes.
    """
    check_source(source, sample_rate)
    known_noise: Noise | FloatArray | None
    if noise is None:
        known_noise = None
    elif isinstance(noise, Noise):
        known_noise = noise.for_channels(source.shape[1])
    else:
        known_noise = read_noise_clip(source, sample_rate, noise)
    model, sample_rate = _select_model(options.model, sample_rate)
    if isinstance(model, SpeechModel) and known_noise is not None:
        raise ValueError("the speech model estimates the noise itself; omit sigma and noise, or omit model")
    base_hop = compute_base_hop(sample_rate or 0)
    excerpts = read_noise_excerpts(source, sample_rate)
    is_noisy = known_noise.level > 0 if isinstance(known_noise, Noise) else np.ones(len(excerpts), bool)
    if sample_rate is not None and is_noisy.any():
        _warn_if_clipped(excerpts)

    if isinstance(model, Mixture):
        transform = ChannelTransform.from_peaks(excerpts)
    else:
        transform = ChannelTransform.from_principal_axes(excerpts, sample_rate, is_noisy)
    components = transform.apply_forward(excerpts)
    denoisers: list[tuple[int | IntArray, RowDenoiser]]
    if known_noise is None and model is None and options.preset == "best" and (sample_rate or 0) >= MIN_SPEECH_RATE:
        gains = np.abs(np.linalg.inv(transform.matrix)).max(axis=0)
        denoisers = [
            (group, _build_blended_denoiser(components[group], gains[group], base_hop, noise_scale, options.n_jobs))
            for group in transform.list_groups()
        ]
    else:
        spectra = repeat(None) if known_noise is None else project_noise_spectra(transform, known_noise, sample_rate)
        rng = np.random.default_rng(options.random_state)
        build = partial(_build_row_denoiser, model, options.preset, sample_rate, noise_scale, rng)
        denoisers = list(enumerate(map(build, components, spectra, transform.matrix.diagonal())))

    def denoise_tile(rows: FloatArray, region: slice) -> FloatArray:
        noisy = transform.apply_forward(rows)
        removed = noisy[:, region].copy()
        estimates = thread_map(lambda item: item[1].run(noisy[item[0]], region), denoisers, options.n_jobs)
        for (index, _), estimate in zip(denoisers, estimates, strict=True):
            removed[index] -= estimate
        removed *= 1 - residual_gain
        return rows[:, region] - transform.invert_difference(removed, rows.dtype)

    halo = max(denoiser.halo for _, denoiser in denoisers)
    return make_audio_plan(
        denoise_tile,
        source,
        tile_length=max(MIN_TILE_LENGTH, 2 * halo, min(TILE_BASE_HOPS * base_hop, MAX_TILE_VALUES // len(excerpts))),
        halo=halo,
        alignment=math.lcm(*(denoiser.alignment for _, denoiser in denoisers)),
        n_jobs=options.n_jobs,
        label="denoising",
    )


def _select_model(model: ResolvedModel, sample_rate: float | None) -> tuple[ResolvedModel, float | None]:
    """Return the model, or None for the bundled ones, and the audio rate, which a mixture may supply."""
    if (model is None and get_audio_rate(sample_rate)) or isinstance(model, AudioCascade | SpeechModel):
        return model, sample_rate
    if model is None or model == "self":
        return "self", get_audio_rate(sample_rate)
    mixture = check_mixture(model, "denoise")
    return mixture, sample_rate or mixture.origin.sample_rate


def _warn_if_clipped(excerpts: FloatArray) -> None:
    is_high = excerpts > NEAR_PEAK_FRACTION * excerpts.max(axis=1)[:, None]
    is_low = excerpts < NEAR_PEAK_FRACTION * excerpts.min(axis=1)[:, None]
    if np.count_nonzero(is_high | is_low) <= MAX_CLIPPED_FRACTION * excerpts.size:
        return
    fraction = find_clipping(excerpts.T).fraction
    if fraction > MAX_CLIPPED_FRACTION:
        message = (
            f"about {100 * fraction:.2g}% of the samples are clipped, which denoising cannot repair; declip it first"
        )
        warnings.warn(message, UserWarning, stacklevel=3)


def _build_row_denoiser(
    model: ResolvedModel,
    preset: Preset,
    sample_rate: float | None,
    noise_scale: float,
    rng: np.random.Generator,
    excerpt: FloatArray,
    known_spectrum: FloatArray | None,
    gain: float,
) -> RowDenoiser:
    """Return the denoiser of the component that has this `excerpt`, and is `gain` times the user's signal."""
    if known_spectrum is not None and known_spectrum.max() <= SILENT_POWER:
        return IDENTITY
    base_hop = compute_base_hop(sample_rate or 0)
    if isinstance(model, SpeechModel):
        return _build_speech_denoiser(model, base_hop, noise_scale)
    if model is None:
        model = load_pretrained("music" if is_music(compute_segment_powers(excerpt, base_hop)) else "sound")
    if isinstance(model, AudioCascade):
        cascade = AudioCascade(model.passes[:1]) if preset == "fast" else model
        return _build_cascade_denoiser(cascade, base_hop, known_spectrum, noise_scale)
    spectrum = estimate_noise_spectrum(excerpt, sample_rate) if known_spectrum is None else known_spectrum
    if spectrum.max() <= 100 * SILENT_POWER:
        return IDENTITY
    if isinstance(model, Mixture):
        clean_power = max(np.mean(excerpt**2, dtype=float) - spectrum.mean(), 0.01 * spectrum.mean())
        prior = adapt_mixture(model, sample_rate, float(clean_power), gain)
    elif len(excerpt) < MIN_SERIES_LENGTH:
        return IDENTITY
    elif sample_rate is None or len(excerpt) < 4 * SELF_FRAME_BASE_HOPS * base_hop:
        prior = fit_series_model(excerpt, spectrum, rng)
    else:
        length = round_to_fft_length(SELF_FRAME_BASE_HOPS * base_hop)
        prior = fit_frame_model(excerpt, length, spectrum, rng, sample_rate)
    return _build_mixture_denoiser(prior, sample_rate if known_spectrum is None else None, spectrum, noise_scale)


def _build_speech_denoiser(model: SpeechModel, base_hop: int, noise_scale: float) -> RowDenoiser:
    def denoise_row(row: FloatArray, region: slice) -> FloatArray:
        return extract_speech(model, row, base_hop, noise_scale).samples[region]

    hop = make_speech_stft(base_hop).hop
    return RowDenoiser(denoise_row, HALO_FRAMES * hop, hop)


def _build_blended_denoiser(
    excerpts: FloatArray, gains: FloatArray, base_hop: int, noise_scale: float, n_jobs: int | None
) -> RowDenoiser:
    """Return the default denoiser of the related components that have these `excerpts`."""
    music, sound = (
        _build_cascade_denoiser(load_pretrained(name), base_hop, None, noise_scale) for name in ("music", "sound")
    )

    @cache
    def is_tonal(index: int) -> bool:
        return is_music(compute_segment_powers(excerpts[index], base_hop))

    def denoise_other(index: int, row: FloatArray, region: slice) -> FloatArray:
        return (music if is_tonal(index) else sound).run(row, region)

    other = [partial(denoise_other, index) for index in range(len(excerpts))]
    blend = BlendedDenoiser(load_pretrained("speech"), base_hop, noise_scale, gains, music.run, other, n_jobs)
    hop = make_speech_stft(base_hop).hop
    halo = max(music.halo, sound.halo, HALO_FRAMES * hop)
    return RowDenoiser(blend.denoise_rows, halo, math.lcm(music.alignment, sound.alignment, hop))


def _build_cascade_denoiser(
    model: AudioCascade, base_hop: int, known_spectrum: FloatArray | None, noise_scale: float
) -> RowDenoiser:
    def denoise_row(row: FloatArray, region: slice) -> FloatArray:
        floor = track_floor(row, base_hop).replace_spectrum(known_spectrum).rescale(noise_scale)
        return run_cascade(model.passes, row, floor, base_hop, region)

    hops = (audio_pass.hop * base_hop for audio_pass in model.passes)
    alignment = math.lcm(STEP_SEGMENTS * get_segment_length(base_hop), *hops)
    return RowDenoiser(denoise_row, get_floor_halo(base_hop) + get_cascade_halo(model.passes, base_hop), alignment)


def _build_mixture_denoiser(
    prior: FrameModel | PatchModel, tracking_rate: float | None, spectrum: FloatArray, noise_scale: float
) -> RowDenoiser:
    """Return the denoiser for noise of this `spectrum` or, with a `tracking_rate`, for each tile's own floor."""
    if tracking_rate is None:
        spectrum = spectrum * noise_scale**2
        return RowDenoiser(lambda row, region: prior.denoise(row, spectrum)[region], prior.length, prior.stride)
    base_hop = compute_base_hop(tracking_rate)

    def denoise_row(row: FloatArray, region: slice) -> FloatArray:
        return prior.denoise(row, track_floor(row, base_hop).rescale(noise_scale))[region]

    return RowDenoiser(denoise_row, prior.length + get_floor_halo(base_hop), prior.stride)
