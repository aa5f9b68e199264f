"""Application of a `SpeechModel` to one channel of a file."""

from dataclasses import dataclass

import numpy as np

from circlet.cascade.audio_kernel import allocate_floats
from circlet.cascade.speech_kernel import BATCH_FRAMES, HeadRunner, TrunkRunner
from circlet.cascade.speech_model import (
    CLASS_COUNT,
    FILE_LAG,
    FULL_BAND_WIDTH,
    HOP_MULTIPLE,
    TOKEN_COUNT,
    WIDTH,
    SpeechModel,
)
from circlet.cascade.speech_spectra import HISTORY_FRAMES, FeatureExtractor, apply_filter
from circlet.dsp.stft import STFT
from circlet.priors.speech_high_band import WINDOW_FRAMES, HighBandFilter
from circlet.priors.speech_selection import measure_tones
from circlet.utils.types import FloatArray

HALO_FRAMES = 320  # 5 s, after which the recurrent states hardly depend on their start


def make_speech_stft(base_hop: int) -> STFT:
    """Return the frames of the speech model at the sample rate that has this `base_hop`."""
    return STFT(HOP_MULTIPLE * base_hop, 2)


@dataclass(frozen=True)
class SpeechEstimate:
    """The speech in one channel, and the evidence that it is speech.

    Attributes
    ----------
    samples : ndarray of shape (n_samples,)
    logits : ndarray of shape (n_frames, CLASS_COUNT)
    tones : ndarray of shape (n_frames, 2)
        From `measure_tones`.
    """

    samples: FloatArray
    logits: FloatArray
    tones: FloatArray


def extract_speech(model: SpeechModel, signal: FloatArray, base_hop: int, noise_scale: float = 1.0) -> SpeechEstimate:
    """Return the speech in one channel, without any other sound.

    Parameters
    ----------
    model : SpeechModel
    signal : float32 ndarray of shape (n_samples,)
    base_hop : int
    noise_scale : float
        Above 1, the gains are raised to this power.
    """
    stft = make_speech_stft(base_hop)
    n_frames = stft.count_frames(len(signal))
    spectra = stft.compute_spectra(signal[None], -HISTORY_FRAMES, n_frames - FILE_LAG)
    batches = [slice(start, start + BATCH_FRAMES) for start in range(0, n_frames, BATCH_FRAMES)]
    features, tokens = allocate_floats(2, n_frames, TOKEN_COUNT, WIDTH)
    summaries = allocate_floats(n_frames, FULL_BAND_WIDTH)
    extractor = FeatureExtractor()
    trunk = TrunkRunner(model)
    for batch in batches:
        extractor.extract_features(spectra, batch.start, features[batch])
        trunk.encode_frames(features[batch], tokens[batch], summaries[batch])

    head = HeadRunner(model.file_head)
    speech = np.empty((1, n_frames, stft.n_bins), spectra.dtype)
    logits = np.empty((n_frames, CLASS_COUNT), np.float32)
    for batch in reversed(batches):
        reversed_inputs = (values[batch][::-1].copy() for values in (features, tokens, summaries))
        coefficients, logits[batch][::-1] = head.decode_frames(*reversed_inputs)
        apply_filter(coefficients[::-1].copy(), 0, FILE_LAG, noise_scale, spectra, batch.start, speech)

    high_band = HighBandFilter(stft.n_bins)
    for frames in speech[:, :WINDOW_FRAMES], speech:  # the first pass initializes the floor
        high_band.filter_frames(spectra, frames, frames, noise_scale)
    return SpeechEstimate(stft.overlap_add(speech[0], np.zeros_like(signal)), logits, measure_tones(spectra, speech))
