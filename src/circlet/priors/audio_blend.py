"""The default denoiser of audio files: the speech model where there is speech, and a cascade elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from circlet.cascade.speech_model import SpeechModel
from circlet.priors.speech import extract_speech, make_speech_stft
from circlet.priors.speech_selection import compute_content_weights
from circlet.utils.parallel import thread_map
from circlet.utils.types import FloatArray

MIN_VOTING_POWER = 3e-3  # relative to the strongest component; a weaker one may hold only coding artifacts

RowFunction = Callable[[FloatArray, slice], FloatArray]


@dataclass(frozen=True)
class BlendedDenoiser:
    """The denoiser of the components of one group of related channels, which share the choice of model.

    Attributes
    ----------
    model : SpeechModel
    base_hop : int
    noise_scale : float
    gains : ndarray of shape (n_components,)
        The amplitude that a unit of each component has in the channels.
    music_denoiser : callable
        ``music_denoiser(row, region)`` estimates ``row[region]`` where there is music.
    other_denoisers : sequence of callable
        The same for each component, where there is neither music nor speech.
    n_jobs : int or None
    """

    model: SpeechModel
    base_hop: int
    noise_scale: float
    gains: FloatArray
    music_denoiser: RowFunction
    other_denoisers: Sequence[RowFunction]
    n_jobs: int | None

    def denoise_rows(self, rows: FloatArray, region: slice) -> FloatArray:
        """Return the estimate of ``rows[:, region]``, for float32 components of shape (n_components, n_samples)."""
        speech, speech_weights, clean_weights, music_weights = self._analyze_rows(rows)
        is_clean = (1 - speech_weights) * clean_weights
        is_music = (1 - speech_weights) * (1 - clean_weights) * music_weights
        is_other = (1 - speech_weights) * (1 - clean_weights) * (1 - music_weights)

        def denoise_component(index: int) -> FloatArray:
            out = np.zeros(region.stop - region.start, np.float32)
            self._add_estimate(out, region, speech_weights, lambda _, span: speech[index][span], rows[index])
            self._add_estimate(out, region, is_clean, lambda row, span: row[span], rows[index])
            self._add_estimate(out, region, is_music, self.music_denoiser, rows[index])
            self._add_estimate(out, region, is_other, self.other_denoisers[index], rows[index])
            return out

        return np.array(list(thread_map(denoise_component, range(len(rows)), self.n_jobs)))

    def _analyze_rows(self, rows: FloatArray) -> tuple[list[FloatArray], FloatArray, FloatArray, FloatArray]:
        """Return the speech in each component, and the results of `compute_content_weights`."""
        estimates = list(
            thread_map(lambda row: extract_speech(self.model, row, self.base_hop, self.noise_scale), rows, self.n_jobs)
        )
        n_frames = len(estimates[0].logits)
        starts = np.arange(0, rows.shape[1], make_speech_stft(self.base_hop).hop)
        energies = np.zeros((2, len(rows), n_frames))
        for index, (row, estimate) in enumerate(zip(rows, estimates, strict=True)):
            for energy, samples in zip(energies, (row - estimate.samples, row), strict=True):
                energy[index, : len(starts)] = np.add.reduceat(samples**2, starts)
        gains = self.gains / self.gains.max()
        energies *= gains[:, None] ** 2
        powers = energies[1].sum(axis=1)
        logits = [estimates[index].logits for index in np.flatnonzero(powers >= MIN_VOTING_POWER * powers.max())]
        tones = np.tensordot(gains, [estimate.tones for estimate in estimates], 1)
        weights = compute_content_weights(logits, tones, *energies.sum(axis=1))
        return [estimate.samples for estimate in estimates], *weights

    def _add_estimate(
        self, out: FloatArray, region: slice, weights: FloatArray, denoiser: RowFunction, row: FloatArray
    ) -> None:
        """Add the estimate of `denoiser` times the interpolated `weights`, over the span where they are not 0."""
        hop = make_speech_stft(self.base_hop).hop  # frame i is centered on sample i * hop
        first = region.start // hop
        active = first + np.flatnonzero(weights[first : region.stop // hop + 2])
        if not len(active):
            return
        start = max(region.start, (int(active[0]) - 1) * hop)
        stop = min(region.stop, (int(active[-1]) + 1) * hop)
        if start >= stop:
            return
        estimate = denoiser(row, slice(start, stop))
        if weights[max(0, active[0] - 1) : active[-1] + 2].min() < 1:
            estimate = estimate * np.interp(np.arange(start, stop) / hop, np.arange(len(weights)), weights)
        out[start - region.start : stop - region.start] += estimate
