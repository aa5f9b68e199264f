"""Application of an `AudioCascade` to one channel."""

from itertools import pairwise

import numpy as np

from circlet.cascade.audio_kernel import apply_gains, compute_pass_gains
from circlet.cascade.audio_model import AudioPass
from circlet.dsp.stft import STFT
from circlet.noise.tracking import NoiseFloor
from circlet.utils.types import FloatArray

CHUNK_BINS = 1 << 17  # a chunk of frames with about this many bins stays in cache
MIN_CHUNK_FRAMES = 80  # each chunk also computes its halo


def make_pass_stft(audio_pass: AudioPass, base_hop: int) -> STFT:
    """Return the frames of `audio_pass` at the sample rate that has this `base_hop`."""
    return STFT(audio_pass.hop * base_hop, audio_pass.overlap)


def get_cascade_halo(passes: tuple[AudioPass, ...], base_hop: int) -> int:
    """Return the receptive field of `passes` to either side, in samples."""
    return base_hop * sum(item.hop * (max(item.receptive_field) + item.overlap) for item in passes)


def run_cascade(
    passes: tuple[AudioPass, ...], signal: FloatArray, floor: NoiseFloor, base_hop: int, region: slice
) -> FloatArray:
    """Return the estimate of ``signal[region]``.

    Parameters
    ----------
    passes : tuple of AudioPass
    signal : float32 ndarray of shape (n_samples,)
        The samples outside `region` are context.
    floor : NoiseFloor
        Of `signal`.
    base_hop : int
    region : slice
    """
    inputs = [signal]
    for index, audio_pass in enumerate(passes):
        halo = get_cascade_halo(passes[index + 1 :], base_hop)
        start = max(0, region.start - halo)
        stop = min(len(signal), region.stop + halo)
        inputs = [signal, _run_pass(audio_pass, inputs, floor, make_pass_stft(audio_pass, base_hop), start, stop)]
    return inputs[-1][region]


def _run_pass(
    audio_pass: AudioPass, inputs: list[FloatArray], floor: NoiseFloor, stft: STFT, start: int, stop: int
) -> FloatArray:
    """Return the estimate of one pass, which is valid between samples `start` and `stop`."""
    noise_power, noise_features = floor.interpolate_to_bins(stft)
    n_before, n_after = audio_pass.receptive_field
    n_frames = stft.count_frames(len(inputs[0]))
    first_frame = start // stft.hop
    stop_frame = stft.count_frames(stop)
    n_chunks = max(1, (stop_frame - first_frame) // max(MIN_CHUNK_FRAMES, CHUNK_BINS // stft.n_bins))
    out = np.zeros_like(inputs[0])
    for core_start, core_stop in pairwise(np.linspace(first_frame, stop_frame, n_chunks + 1).astype(int).tolist()):
        outer_start = max(0, core_start - n_before)
        outer_stop = min(n_frames, core_stop + n_after)
        spectra = [stft.compute_spectra(signal, outer_start, outer_stop) for signal in inputs]
        row_indices = floor.get_row_indices(stft, outer_start, outer_stop)
        gains = compute_pass_gains(audio_pass, spectra, noise_power, noise_features, row_indices, outer_start)
        apply_gains(gains, spectra[0].view(np.float32), spectra[-1].view(np.float32))
        stft.overlap_add(spectra[0][core_start - outer_start : core_stop - outer_start], out, core_start)
    return out
