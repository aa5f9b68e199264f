"""Causal application of a `SpeechModel` to consecutive spectra."""

import numpy as np

from circlet.cascade.audio_kernel import allocate_floats
from circlet.cascade.speech_kernel import BATCH_FRAMES, HeadRunner, TrunkRunner
from circlet.cascade.speech_model import FULL_BAND_WIDTH, STREAM_LAG, TOKEN_COUNT, WIDTH, SpeechModel
from circlet.cascade.speech_spectra import HISTORY_FRAMES, FeatureExtractor, apply_filter
from circlet.priors.cascade_stream import CascadeStream
from circlet.priors.speech import make_speech_stft
from circlet.priors.speech_high_band import HighBandFilter
from circlet.priors.speech_selection import StreamSelector, measure_tones
from circlet.utils.types import Array, FloatArray


class SpectrumStream:
    """The state of one stream in the frames of `make_speech_stft`. `residual_gain` of the noise remains."""

    def __init__(self, model: SpeechModel, n_channels: int, base_hop: int, residual_gain: float) -> None:
        n_bins = make_speech_stft(base_hop).n_bins
        self._cascade = CascadeStream(base_hop)
        self._extractor = FeatureExtractor()
        self._trunk = TrunkRunner(model)
        self._head = HeadRunner(model.stream_head)
        self._high_band = HighBandFilter(n_bins)
        self._selector = StreamSelector()
        self._depth = 1 - residual_gain
        self._history = np.zeros((n_channels, HISTORY_FRAMES, n_bins), np.complex128)
        self._features, self._tokens = allocate_floats(2, BATCH_FRAMES, TOKEN_COUNT, WIDTH)
        self._summaries = allocate_floats(BATCH_FRAMES, FULL_BAND_WIDTH)

    def filter_spectra(self, noisy: Array, hops: FloatArray) -> Array:
        """Denoise the next spectra in place, and return them.

        Parameters
        ----------
        noisy : complex128 ndarray of shape (n_channels, n_frames, n_bins)
            At most `BATCH_FRAMES` frames.
        hops : ndarray of shape (n_channels, n_frames, hop)
            The last samples of each frame. They are kept without a copy.
        """
        n_frames = noisy.shape[1]
        spectra = np.concatenate([self._history, noisy], axis=1)
        self._history = spectra[:, -HISTORY_FRAMES:]
        inputs = self._features[:n_frames], self._tokens[:n_frames], self._summaries[:n_frames]
        self._extractor.extract_features(spectra, 0, inputs[0])
        self._trunk.encode_frames(*inputs)
        coefficients, logits = self._head.decode_frames(*inputs)
        speech = np.empty_like(noisy)
        general = np.empty_like(noisy)
        apply_filter(coefficients, 0, STREAM_LAG, 1.0, spectra, 0, speech)
        apply_filter(coefficients, 1, STREAM_LAG, 1.0, spectra, 0, general)
        self._high_band.filter_frames(spectra, speech, general)
        tones = measure_tones(spectra, speech).tolist()
        for t, frame_logits in enumerate(logits.tolist()):
            frame = noisy[:, t]
            self._cascade.append_frame(spectra[:, HISTORY_FRAMES + t], hops[:, t])
            removed = frame - speech[:, t]
            energies = float(np.vdot(removed, removed).real), float(np.vdot(frame, frame).real)
            weights = self._selector.update_weights(frame_logits, tones[t], *energies)
            speech_weight, general_weight, cascade_weight = (self._depth * weight for weight in weights)
            remainder = 1 - speech_weight - general_weight - cascade_weight
            frame *= remainder + cascade_weight * self._cascade.compute_gains() if cascade_weight else remainder
            if speech_weight:
                frame += speech_weight * speech[:, t]
            if general_weight:
                frame += general_weight * general[:, t]
        return noisy
