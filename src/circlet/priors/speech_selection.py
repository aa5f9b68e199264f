"""The choice, frame by frame, of how far to apply the speech model, from its own class logits.

It applies around confident speech, unless music is playing or the speech is already clean. In steady broadband
noise, a cascade's longer frames resolve the harmonics better, so there the two are averaged.
"""

import math
from collections.abc import Sequence

import numpy as np

from circlet.cascade.speech_model import HAS_MUSIC, HAS_NOISE, HAS_SPEECH, HAS_STEADY_NOISE
from circlet.cascade.speech_spectra import HISTORY_FRAMES, MIN_LEVEL
from circlet.noise.tonality import compute_ramp
from circlet.simd.jit import jit_kernel_no_alloc
from circlet.utils.types import Array, FloatArray

# Durations are in frames of 16 ms. For files they are the radii of centered windows.
HOLD_FRAMES = 190  # pauses within this distance of speech count as speech
MUSIC_FRAMES = 60
NOISE_FRAMES = 120
TONE_FRAMES = 120
HISS_FRAMES = 30
FADE_FRAMES = 8

MAX_LOGIT = 5.0  # limits the influence of single frames on a mean
SPEECH_LOGIT = 2.0
SPEECH_FRAME_RAMP = 8, 24  # from no speech to speech, in confident frames
MUSIC_LOGIT_RAMP = -0.5, 0.5
CLEAN_LOGIT_RAMP = 1.3, 0.7
NOISE_LOGIT_RAMP = 0.7, 2.0
REMOVED_DB_RAMP = -33, -27
HISS_FLUCTUATION_RAMP = 0.37, 0.3  # the mean absolute deviation of the log energy that is removed per frame
HISS_CASCADE_WEIGHT = 0.8
EVENT_LOG_ENERGY = 1.2  # above that of the hiss; the speech model alone removes such events

TONE_BINS = 10, 96  # 300 Hz to 3 kHz: below, the pitch of speech changes too little from frame to frame
TONE_PHASE_TOLERANCE = 0.25  # in radians
TONAL_FRACTION_RAMP = 0.22, 0.28  # from speech to an instrument

STREAM_DECAY = 0.97  # per frame
SLOW_DECAY = 0.99
PRIOR_FRAMES = 6  # the means start as if from this many logits of 0
STREAM_SPEECH_FRAMES = 3.5
STREAM_NOISE_LOGIT_RAMP = 0.5, 1.3
STREAM_REMOVED_RAMP = 0.005, 0.011  # of the energy
GENERAL_LOGIT_RAMP = 0.7, 1.5
CASCADE_LOGIT_RAMP = 0.4, 1.2
FLOOR_FRAME_RAMP = 72, 80  # until the floor is reliable, the network's general filter removes steady noise


def measure_tones(spectra: Array, speech: Array) -> FloatArray:
    """Return each frame's sum of the magnitudes of `speech` that belong to steady tones, and of all: (n_frames, 2).

    The phase of a steady tone advances equally from frame to frame, whereas the pitch of speech keeps changing. This
    detects instruments that the network takes for speech. The arguments are those of `HighBandFilter.filter_frames`.
    """
    sums = np.zeros((speech.shape[1], 2))
    _sum_tones(spectra, speech, min(TONE_BINS[1], speech.shape[2]), sums)
    return sums


@jit_kernel_no_alloc
def _sum_tones(spectra: Array, speech: Array, stop: int, sums: FloatArray) -> None:
    for t in range(len(sums)):
        row = HISTORY_FRAMES + t
        for channel in range(len(speech)):
            for k in range(TONE_BINS[0], stop):
                middle = np.complex128(spectra[channel, row - 1, k]).conjugate()
                scale = 1 / (middle.real**2 + middle.imag**2 + MIN_LEVEL)
                curvature = (spectra[channel, row, k] * middle * scale) * (
                    spectra[channel, row - 2, k] * middle * scale
                )
                value = speech[channel, t, k]
                magnitude = np.sqrt(value.real**2 + value.imag**2)
                sums[t, 0] += magnitude * (abs(curvature.imag) < TONE_PHASE_TOLERANCE * curvature.real)
                sums[t, 1] += magnitude


def compute_content_weights(
    logits: Sequence[FloatArray], tones: FloatArray, removed_energy: FloatArray, total_energy: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return, for each frame of a file, the weights of the speech model, of clean speech and of music, from 0 to 1.

    Each weight applies to what the previous ones leave.

    Parameters
    ----------
    logits : sequence of ndarray of shape (n_frames, CLASS_COUNT)
        One array per component of a group of related channels.
    tones : ndarray of shape (n_frames, 2)
        From `measure_tones`.
    removed_energy, total_energy : ndarray of shape (n_frames,)
        Of what the speech model removes, and of its input.
    """
    clipped = np.max(logits, axis=0).clip(-MAX_LOGIT, MAX_LOGIT)
    music = compute_ramp(_average_window(clipped[:, HAS_MUSIC], MUSIC_FRAMES), *MUSIC_LOGIT_RAMP)
    tonal_fraction = _sum_window(tones[:, 0], TONE_FRAMES) / (_sum_window(tones[:, 1], TONE_FRAMES) + MIN_LEVEL)
    is_speech = (clipped[:, HAS_SPEECH] > SPEECH_LOGIT) * (1 - music)
    is_speech *= 1 - compute_ramp(tonal_fraction, *TONAL_FRACTION_RAMP)
    speech = compute_ramp(_sum_window(is_speech, HOLD_FRAMES), *SPEECH_FRAME_RAMP) * (1 - music)
    noise_logit = _average_window(clipped[:, HAS_NOISE], NOISE_FRAMES)
    clean = speech * compute_ramp(noise_logit, *CLEAN_LOGIT_RAMP)
    speech *= compute_ramp(noise_logit, *NOISE_LOGIT_RAMP)
    ratio = _sum_window(removed_energy, NOISE_FRAMES) / (_sum_window(total_energy, NOISE_FRAMES) + 1e-30)
    speech *= compute_ramp(10 * np.log10(ratio + 1e-30), *REMOVED_DB_RAMP)
    log_energy = np.log(removed_energy + 1e-30)
    fluctuation = np.minimum(np.abs(log_energy - _average_window(log_energy, HISS_FRAMES)), 1)
    hiss = compute_ramp(_average_window(fluctuation, NOISE_FRAMES), *HISS_FLUCTUATION_RAMP)
    is_event = log_energy - _average_window(log_energy, NOISE_FRAMES) > EVENT_LOG_ENERGY
    speech *= 1 - HISS_CASCADE_WEIGHT * hiss * (_sum_window(is_event, FADE_FRAMES) == 0)
    return (
        _average_window(speech, FADE_FRAMES),
        _average_window(clean, FADE_FRAMES),
        _average_window(music, FADE_FRAMES),
    )


def _sum_window(values: Array, radius: int) -> FloatArray:
    return np.convolve(values, np.ones(2 * radius + 1))[radius:-radius]


def _average_window(values: FloatArray, radius: int) -> FloatArray:
    return _sum_window(values, radius) / _sum_window(np.ones(len(values)), radius)


class StreamSelector:
    """The causal counterpart of `compute_content_weights`. It also chooses whether to remove steady noise."""

    def __init__(self) -> None:
        self._music_logit = 0.0
        self._steady_noise_logit = 0.0
        self._noise_logit = 0.0
        self._removed_energy = 0.0
        self._total_energy = 0.0
        self._tonal_sum = 0.0
        self._magnitude_sum = 0.0
        self._speech_count = 0.0
        self._hold_count = 0
        self._frame_count = 0
        self._noise_count = 0
        self._speech_weight = 0.0

    def update_weights(
        self, logits: list[float], tones: list[float], removed_energy: float, total_energy: float
    ) -> tuple[float, float, float]:
        """Return the weights of the speech filter, of the general filter and of the cascade in the next frame."""
        self._frame_count += 1
        step = max(1 - STREAM_DECAY, 1 / (self._frame_count + PRIOR_FRAMES))
        self._music_logit = _update_mean(self._music_logit, logits[HAS_MUSIC], step)
        self._steady_noise_logit = _update_mean(self._steady_noise_logit, logits[HAS_STEADY_NOISE], step)
        if logits[HAS_SPEECH] > 0:  # without speech, there is no level to compare the noise with
            self._noise_count += 1
            step = max(1 - STREAM_DECAY, 1 / (self._noise_count + PRIOR_FRAMES))
            self._noise_logit = _update_mean(self._noise_logit, logits[HAS_NOISE], step)
        music = _apply_ramp(self._music_logit, *MUSIC_LOGIT_RAMP)
        self._tonal_sum = SLOW_DECAY * self._tonal_sum + tones[0]
        self._magnitude_sum = SLOW_DECAY * self._magnitude_sum + tones[1] + MIN_LEVEL
        instrument = max(music, _apply_ramp(self._tonal_sum / self._magnitude_sum, *TONAL_FRACTION_RAMP))
        self._speech_count = STREAM_DECAY * self._speech_count + (logits[HAS_SPEECH] > SPEECH_LOGIT) * (1 - instrument)
        self._hold_count = HOLD_FRAMES if self._speech_count > STREAM_SPEECH_FRAMES else self._hold_count - 1
        change = (self._hold_count > 0) * (1 - music) - self._speech_weight
        self._speech_weight += math.copysign(min(abs(change), 1 / FADE_FRAMES), change)
        speech = self._speech_weight * _apply_ramp(self._noise_logit, *STREAM_NOISE_LOGIT_RAMP)
        self._removed_energy = SLOW_DECAY * self._removed_energy + removed_energy
        self._total_energy = SLOW_DECAY * self._total_energy + total_energy + MIN_LEVEL
        speech *= _apply_ramp(self._removed_energy / self._total_energy, *STREAM_REMOVED_RAMP)
        has_floor = _apply_ramp(self._frame_count, *FLOOR_FRAME_RAMP)
        general = (1 - has_floor) * _apply_ramp(self._steady_noise_logit, *GENERAL_LOGIT_RAMP)
        cascade = has_floor * _apply_ramp(self._steady_noise_logit, *CASCADE_LOGIT_RAMP)
        return speech, (1 - speech) * general, (1 - speech) * cascade


def _update_mean(mean: float, logit: float, step: float) -> float:
    return mean + step * (max(-MAX_LOGIT, min(logit, MAX_LOGIT)) - mean)


def _apply_ramp(value: float, start: float, stop: float) -> float:
    """Apply `compute_ramp` to a scalar, without the overhead of NumPy."""
    if value <= start:
        return 0.0
    return 1.0 if value >= stop else (value - start) / (stop - start)
