"""Real-time denoising of audio."""

import numpy as np
from numpy.typing import ArrayLike

from circlet.cascade.speech_kernel import BATCH_FRAMES
from circlet.dsp.stft import compute_base_hop, make_unit_window
from circlet.noise.model import compute_residual_gain
from circlet.priors.speech import make_speech_stft
from circlet.priors.speech_stream import SpectrumStream
from circlet.serialization.pretrained import load_pretrained
from circlet.tiling.audio import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_AUDIO_RATE
from circlet.utils.types import FloatArray
from circlet.utils.validation import check_count, check_finite, check_positive, get_float_dtype

MAX_MAGNITUDE = 1e140  # sums of squares stay finite in float64


class StreamDenoiser:
    """Denoise live audio, chunk by chunk, with a fixed delay of about 32 ms.

    Around speech it removes every other sound. From music, and from audio without speech, it removes steady noise
    only. The output does not depend on the sizes of the chunks. All channels share their filters, which preserves the
    position of each source.

    Parameters
    ----------
    sample_rate : float
        In Hz.
    n_channels : int
    max_attenuation_db : float, optional
        The limit on the attenuation of the noise.

    Attributes
    ----------
    delay : int
        In samples. Output sample ``i + delay`` is the estimate of input sample ``i``; the first `delay` are zero.

    Examples
    --------
    >>> import numpy as np
    >>> noise = np.random.default_rng(0).normal(size=32_000)
    >>> stream = StreamDenoiser(16_000)
    >>> chunks = [stream.process(chunk) for chunk in np.split(noise, 100)] + [stream.flush()]
    >>> denoised = np.concatenate(chunks)[stream.delay :]
    >>> len(denoised), bool(denoised[16_000:].std() < 0.2)
    (32000, True)
    """

    def __init__(self, sample_rate: float, n_channels: int = 1, *, max_attenuation_db: float | None = None) -> None:
        if not MIN_AUDIO_RATE <= check_positive(sample_rate, "sample_rate") <= MAX_SAMPLE_RATE:
            raise ValueError(f"sample_rate must be from {MIN_AUDIO_RATE} to {MAX_SAMPLE_RATE} Hz, got {sample_rate}")
        if check_count(n_channels, "n_channels") > MAX_CHANNELS:
            raise ValueError(f"n_channels is {n_channels}, which exceeds the limit of {MAX_CHANNELS}")
        self.sample_rate = sample_rate
        self.n_channels = int(n_channels)
        self._residual_gain = compute_residual_gain(max_attenuation_db)
        self._base_hop = compute_base_hop(sample_rate)
        self._stft = make_speech_stft(self._base_hop)
        self._window = make_unit_window(self._stft.length, np.dtype(np.float64))
        self._synthesis_window = self._window * self._stft.hop
        self.delay = self._stft.length - 1
        self._sample_shapes = [(), (1,)] if self.n_channels == 1 else [(self.n_channels,)]
        self._sample_shape = self._sample_shapes[0]  # of the last chunk, like the dtype
        self._dtype = np.dtype(np.float32)
        self._reset_state()

    def process(self, chunk: ArrayLike) -> FloatArray:
        """Return the next samples of output, in the shape of `chunk`: (n, n_channels), or (n,) for one channel."""
        samples = self._validate_chunk(chunk)
        self._sample_shape = samples.shape[1:]
        self._dtype = get_float_dtype(samples.dtype)
        rows = samples.reshape(-1, self.n_channels).T
        out = np.empty(samples.shape, self._dtype)
        out_rows = out.reshape(-1, self.n_channels).T
        step = BATCH_FRAMES * self._stft.hop
        for start in range(0, len(out), step):
            out_rows[:, start : start + step] = self._process_rows(rows[:, start : start + step])
        return out

    def flush(self) -> FloatArray:
        """Return the last `delay` samples of output, and reset the denoiser for a new stream."""
        out = self.process(np.zeros((self.delay, *self._sample_shape), self._dtype))
        self._reset_state()
        return out

    def _reset_state(self) -> None:
        hop = self._stft.hop
        self._spectrum_stream = SpectrumStream(
            load_pretrained("speech"), self.n_channels, self._base_hop, self._residual_gain
        )
        self._input = np.zeros((self.n_channels, hop))  # from the start of the next frame
        self._output = np.zeros((self.n_channels, self.delay))
        self._overlap: FloatArray | None = None  # the second half of the previous frame

    def _validate_chunk(self, chunk: ArrayLike) -> FloatArray:
        if np.ma.is_masked(chunk):
            raise ValueError("chunk has masked samples, which a stream cannot fill; pass chunk.filled(0)")
        samples = np.asarray(chunk)
        if samples.dtype.kind not in "iuf" or samples.ndim == 0 or samples.shape[1:] not in self._sample_shapes:
            raise ValueError(
                f"chunk has shape {samples.shape} and dtype {samples.dtype}; pass real numbers of shape "
                f"(n_samples, {self.n_channels}), or create the StreamDenoiser with another n_channels"
            )
        if samples.size and not float(np.abs(samples).max()) <= MAX_MAGNITUDE:
            check_finite(samples, "chunk")
            raise ValueError(f"chunk has magnitudes above {MAX_MAGNITUDE:g}; scale it down")
        return samples

    def _process_rows(self, rows: FloatArray) -> FloatArray:
        hop = self._stft.hop
        self._input = np.concatenate([self._input, rows], axis=1, dtype=np.float64)
        if self._input.shape[1] >= 2 * hop:
            length = self._input.shape[1] // hop * hop
            samples = self._process_hops(self._input[:, :length].reshape(self.n_channels, -1, hop))
            self._input = self._input[:, length - hop :]
            self._output = np.concatenate([self._output, samples.reshape(self.n_channels, -1)], axis=1)
        out = self._output[:, : rows.shape[1]]
        self._output = self._output[:, rows.shape[1] :]
        return out

    def _process_hops(self, hops: FloatArray) -> FloatArray:
        """Return the hops of output that the frames over `hops`, (n_channels, n_frames + 1, hop), complete.

        This is `STFT` for an overlap of 2. On a single frame, its general methods cost more than the network.
        """
        hop = self._stft.hop
        spectra = np.fft.rfft(np.concatenate([hops[:, :-1], hops[:, 1:]], axis=2) * self._window)
        frames = np.fft.irfft(self._spectrum_stream.filter_spectra(spectra, hops[:, 1:]))
        frames *= self._synthesis_window
        if self._overlap is None:  # the first half frame precedes the signal
            out = frames[:, 1:, :hop] + frames[:, :-1, hop:]
        else:
            out = frames[:, :, :hop] + np.concatenate([self._overlap, frames[:, :-1, hop:]], axis=1)
        self._overlap = frames[:, -1:, hop:]
        return out
