"""Spectral lines: sinusoids whose amplitude and frequency change slowly. Tracking and subtraction.

Each line is demodulated to one complex value per frame. Its amplitude is modelled as a random walk, and the phase that
the harmonics of one fundamental share as an integrated random walk. Both are estimated by Whittaker smoothing, with
each frame weighted by the inverse of the other signal's local power. Pauses therefore decide the estimate, and the
equivalent notch is narrowest where the other signal is strongest.

Frequencies are in cycles per sample, offsets from them in cycles per frame, and durations in frames.

References
----------
Eilers, "A perfect smoother", 2003.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from circlet.dsp.stft import compute_power
from circlet.utils.types import Array, BoolArray, FloatArray, IntArray

OVERLAP = 3
FRAME_CORRELATION = 2  # frames per independent value, for the Hann window at this overlap
POWER_FRAMES = 7  # the duration of a local power
STEADY_POWER_FRAMES = 75
MIN_RELATIVE_POWER = 1e-5  # of a line's mean power; it bounds the weights
SEGMENT_FRAMES = 112  # the duration of a local frequency
N_OFFSETS = 71
MAX_OFFSET_STEP = 12  # of the N_OFFSETS, from one segment to the next
OFFSET_STEP_PENALTY = 0.05
AVERAGING_FRAMES = (75, 75, 75, 150, 300, 450)  # of the amplitudes, in each iteration of the phase estimate
MIN_LINE_EVIDENCE = 5.0  # in nats
# The candidates for the standard deviation of one step of each random walk; the marginal likelihood selects one.
PHASE_STEP_SIGMAS = (1e-4, 7e-4, 4e-3)  # in radians per frame
AMPLITUDE_STEP_SIGMAS = (1.5e-3, 7e-3, 2.5e-2)  # relative to the amplitude


@dataclass(frozen=True, eq=False)
class HarmonicBank:
    """The demodulators of the harmonics 1 to `n_harmonics` of `frequency`, on Hann frames of `OVERLAP` hops."""

    frequency: float
    n_harmonics: int
    hop: int

    @cached_property
    def harmonics(self) -> IntArray:
        """The harmonic numbers."""
        return np.arange(1, self.n_harmonics + 1)

    @cached_property
    def _basis(self) -> FloatArray:
        """The windowed conjugate exponentials, as interleaved float32 of shape (OVERLAP, hop, 2 * n_harmonics)."""
        times = np.arange(OVERLAP * self.hop)[:, None]
        window = np.sin(np.pi * (times + 0.5) / len(times)) ** 2 * (2 / OVERLAP)
        basis = window * np.exp(-2j * np.pi * self.frequency * times * self.harmonics)
        return basis.astype(np.complex64).view(np.float32).reshape(OVERLAP, self.hop, -1)

    def count_frames(self, n_samples: int) -> int:
        """Return the number of frames that lie entirely inside a signal."""
        return n_samples // self.hop - OVERLAP + 1

    def demodulate(self, rows: FloatArray) -> Array:
        """Return the complex amplitudes, (n_channels, n_harmonics, n_frames), in float32 `rows`, (n_channels, n)."""
        n_frames = self.count_frames(rows.shape[1])
        blocks = rows[:, : rows.shape[1] // self.hop * self.hop].reshape(len(rows), -1, self.hop)
        frames = blocks[:, :n_frames] @ self._basis[0]
        for index in range(1, OVERLAP):
            frames += blocks[:, index : index + n_frames] @ self._basis[index]
        carriers = self.compute_phasors(-2 * np.pi * self.frequency * self.hop * np.arange(n_frames))
        return frames.view(np.complex64).swapaxes(1, 2) * (carriers * (2 / self.hop))

    def synthesize(self, amplitudes: Array, phase: FloatArray, n_samples: int) -> FloatArray:
        """Return the rows whose frames are ``amplitudes * compute_phasors(phase)``, extrapolated to both ends."""
        padding = (OVERLAP - 1, OVERLAP)
        phase = np.pad(phase, padding, mode="reflect", reflect_type="odd")
        phase += 2 * np.pi * self.frequency * self.hop * (np.arange(len(phase)) - padding[0])
        frames = np.pad(amplitudes, ((0, 0), (0, 0), padding), mode="edge") * self.compute_phasors(phase)
        pairs = np.ascontiguousarray(frames.swapaxes(1, 2), np.complex64).view(np.float32)
        n_blocks = len(phase) - padding[0]
        blocks = np.zeros((len(pairs), n_blocks, self.hop), np.float32)
        for index in range(OVERLAP):
            blocks += pairs[:, padding[0] - index :][:, :n_blocks] @ self._basis[index].T
        return blocks.reshape(len(blocks), -1)[:, :n_samples]

    def compute_phasors(self, phase: FloatArray) -> Array:
        """Return ``exp(1j * k * phase)`` for each harmonic k, with shape (n_harmonics, n_frames)."""
        fundamental = np.exp(1j * phase).astype(np.complex64)
        return np.cumprod(np.broadcast_to(fundamental, (self.n_harmonics, len(phase))), axis=0)


@dataclass(frozen=True, eq=False)
class LineTrack:
    """The harmonics of one fundamental.

    Attributes
    ----------
    phase : ndarray of shape (n_frames,)
        Of the fundamental, relative to the bank's frequency.
    frames, amplitudes, weights : ndarray of shape (n_channels, n_harmonics, n_frames)
        The demodulated signal without `phase`, its local weighted mean, and the inverse variance of their difference.
    evidence : ndarray of shape (n_channels, n_harmonics)
        The penalized log likelihood ratio of each line against its absence, in nats.
    """

    phase: FloatArray
    frames: Array
    amplitudes: Array
    weights: FloatArray
    evidence: FloatArray

    @property
    def is_significant(self) -> BoolArray:
        """Whether each line is present, with shape (n_channels, n_harmonics)."""
        return self.evidence > MIN_LINE_EVIDENCE


def compute_weights(residual: Array, min_power: FloatArray) -> FloatArray:
    """Return the inverse of the local power of `residual` along its last axis, per independent value."""
    power = compute_power(residual)
    n_frames = power.shape[-1]
    padded = power[..., np.arange(-(POWER_FRAMES // 2), n_frames + POWER_FRAMES // 2).clip(0, n_frames - 1)]
    total = sum(padded[..., start : start + n_frames] for start in range(POWER_FRAMES))
    return (1 / FRAME_CORRELATION) / (total / POWER_FRAMES + min_power)


def compute_initial_weights(frames: Array) -> tuple[FloatArray, FloatArray]:
    """Return the weights if there is no line, which are 0 in digital silence, and the `min_power` of each line."""
    min_power = MIN_RELATIVE_POWER * compute_power(frames).mean(axis=-1, keepdims=True) + np.float32(1e-18)
    return compute_weights(frames, min_power) * (frames != 0), min_power


def score_offsets(frames: Array, max_offset: float) -> FloatArray:
    """Return the evidence for each frequency offset of the fundamental, in half-overlapping segments.

    Parameters
    ----------
    frames : ndarray of shape (n_channels, n_harmonics, n_frames)
    max_offset : float

    Returns
    -------
    ndarray of shape (n_segments, N_OFFSETS)
        The sum, over the lines, of the normalized weighted periodogram's excess over its noise level.
    """
    weighted = frames * compute_initial_weights(frames)[0]
    _, n_harmonics, n_frames = frames.shape
    length = min(SEGMENT_FRAMES, n_frames)
    segments = sliding_window_view(weighted, length, axis=-1)[:, :, _list_segment_starts(n_frames)]
    energies = FRAME_CORRELATION * np.vecdot(segments, segments).real[..., None] + np.float32(1e-20)
    periodograms = compute_power(segments @ _make_offset_basis(n_harmonics, max_offset)[:, :length]) / energies
    return np.maximum(periodograms - 2, 0).mean(axis=0).sum(axis=0)


def _list_segment_starts(n_frames: int) -> IntArray:
    last_start = max(0, n_frames - SEGMENT_FRAMES)
    return np.linspace(0, last_start, 1 + -(-2 * last_start // SEGMENT_FRAMES)).astype(int)


@lru_cache(maxsize=8)
def _make_offset_basis(n_harmonics: int, max_offset: float) -> Array:
    offsets = np.linspace(-max_offset, max_offset, N_OFFSETS, dtype=np.float32)
    angles = -2 * np.pi * np.outer(np.arange(1, n_harmonics + 1), np.arange(SEGMENT_FRAMES)).astype(np.float32)
    return np.cos(angles[..., None] * offsets) + 1j * np.sin(angles[..., None] * offsets)


def find_offset_path(scores: FloatArray, max_offset: float, n_frames: int) -> FloatArray:
    """Return the offset in each frame along the Viterbi path through the `scores` of `score_offsets`."""
    steps = np.subtract.outer(np.arange(N_OFFSETS), np.arange(N_OFFSETS))
    penalties = np.where(abs(steps) <= MAX_OFFSET_STEP, OFFSET_STEP_PENALTY * steps**2, np.inf)
    totals = scores[0]
    predecessors = []
    for segment_scores in scores[1:]:
        candidates = totals - penalties
        predecessors.append(candidates.argmax(axis=1))
        totals = candidates.max(axis=1) + segment_scores
    path = [totals.argmax()]
    for indices in reversed(predecessors):
        path.append(indices[path[-1]])
    offsets = (np.array(path[::-1]) / (N_OFFSETS // 2) - 1) * max_offset
    centers = _list_segment_starts(n_frames) + SEGMENT_FRAMES / 2
    return np.interp(np.arange(n_frames), centers, offsets)


def track_lines(
    bank: HarmonicBank,
    demodulated: Array,
    phase: FloatArray,
    averaging_frames: tuple[int, ...] = AVERAGING_FRAMES,
    max_harmonic: int = 1,
) -> LineTrack:
    """Refine `phase` by Gauss-Newton iterations, alternating with the amplitudes and the weights.

    Parameters
    ----------
    bank : HarmonicBank
    demodulated : ndarray of shape (n_channels, n_harmonics, n_frames)
    phase : ndarray of shape (n_frames,)
    averaging_frames : tuple of int
        The duration over which the amplitudes are constant, in each iteration.
    max_harmonic : int
        The highest harmonic for which the initial `phase` is accurate. It doubles in each iteration.
    """
    initial_weights, min_power = compute_initial_weights(demodulated)
    is_valid = initial_weights > 0
    initial_weights[~is_valid] = 1
    weights = initial_weights * is_valid
    # Next to a stronger tone, local weights would follow the beats and hide the line. Steady weights do not.
    mean_powers, _ = compute_local_means(compute_power(demodulated), is_valid, STEADY_POWER_FRAMES)  # type: ignore[arg-type]
    steady_weights = is_valid / (FRAME_CORRELATION * (abs(mean_powers) + min_power))
    track = None
    for index, duration in enumerate(averaging_frames):
        if index == 1 and track is not None and track.evidence.clip(0).sum() < MIN_LINE_EVIDENCE:
            break
        if track is not None and track.is_significant.any():
            phase = _update_phase(track, bank.harmonics, max_harmonic * 2**index)
        frames = demodulated * bank.compute_phasors(-phase)
        for _ in range(2):
            amplitudes, _ = compute_local_means(frames, weights, duration)
            weights = compute_weights(frames - amplitudes, min_power) * is_valid
        log_ratio = np.log(np.where(is_valid, weights / initial_weights, 1)).sum(axis=-1) / FRAME_CORRELATION
        steady_amplitudes, _ = compute_local_means(frames, steady_weights, duration)
        steady_log_ratio = (steady_weights * compute_power(steady_amplitudes)).sum(axis=-1)
        is_steady = steady_log_ratio > log_ratio
        amplitudes[is_steady] = steady_amplitudes[is_steady]
        weights[is_steady] = steady_weights[is_steady]
        evidence = np.maximum(log_ratio, steady_log_ratio) - 3 * max(1, len(phase) / duration)
        track = LineTrack(phase, frames, amplitudes, weights, evidence)
    assert track is not None
    return track


def compute_local_means(values: Array, weights: FloatArray, duration: int) -> tuple[Array, FloatArray]:
    """Return the weighted means of `values` under a Hann window of `duration` frames, and their inverse variances."""
    n_frames = values.shape[-1]
    duration = min(duration, 4 * n_frames)
    length = fft.next_fast_len(n_frames + duration // 2, real=True)
    lags = fft.fftfreq(length, 1 / length)
    response = fft.rfft(np.cos(np.pi * lags / duration) ** 2 * (abs(lags) < duration / 2)).real
    terms = np.stack([weights, weights * values.real, weights * values.imag], dtype=float)
    precisions, real, imaginary = fft.irfft(fft.rfft(terms, length) * response, length)[..., :n_frames]
    precisions = np.maximum(precisions, 1e-12 * precisions.max(axis=-1, keepdims=True) + 1e-30)
    return ((real + 1j * imaginary) / precisions).astype(np.complex64), precisions


def _update_phase(track: LineTrack, harmonics: IntArray, max_harmonic: int) -> FloatArray:
    """Return the phase that absorbs the common rotation of the significant lines' amplitudes and residuals.

    The phase of a high harmonic wraps while the error is large, so only those up to `max_harmonic` are used, or up to
    twice the lowest significant one.
    """
    lowest = harmonics[track.is_significant.any(axis=0)][0]
    selected = track.is_significant & (harmonics <= max(max_harmonic, 2 * lowest))
    orders = harmonics[np.nonzero(selected)[1], None].astype(float)
    amplitudes = track.amplitudes[selected]
    weights = track.weights[selected]
    information = 2 * orders**2 * weights * compute_power(amplitudes)
    total = information.sum(axis=0) + 1e-12
    errors = 2 * (orders * weights * (track.frames[selected] * amplitudes.conj()).imag).sum(axis=0) / total
    rotations = np.angle(amplitudes[:, 1:] * amplitudes[:, :-1].conj()) / orders
    rotation = np.r_[0, np.cumsum((information[:, 1:] * rotations).sum(axis=0) / total[1:])]
    measured = track.phase + rotation + errors
    return _smooth_adaptively(measured[None], total[None], 2, PHASE_STEP_SIGMAS)[0]


def estimate_amplitudes(track: LineTrack, scales: FloatArray) -> Array:
    """Return the smoothed amplitudes of the lines in `track`, whose typical magnitudes are `scales`.

    `scales` has the shape (n_channels, n_harmonics), and is 0 for the lines that are to be left out.
    """
    selected = scales > 0
    frames = track.frames[selected] / scales[selected, None]
    weights = track.weights[selected] * scales[selected, None] ** 2
    _, min_power = compute_initial_weights(frames)
    for _ in range(2):
        smoothed = _smooth_adaptively(frames, weights, 1, AMPLITUDE_STEP_SIGMAS)
        weights = compute_weights(frames - smoothed, min_power) * (weights > 0)  # type: ignore[assignment]
    amplitudes = np.zeros_like(track.frames)
    amplitudes[selected] = smoothed * scales[selected, None] * (frames != 0)
    return amplitudes


def _smooth_adaptively(values: Array, precisions: FloatArray, order: int, step_sigmas: tuple[float, ...]) -> Array:
    """Return the result of `_smooth` for the most likely of `step_sigmas`."""
    return max((_smooth(values, precisions, order, sigma) for sigma in step_sigmas), key=lambda fit: fit[1])[0]


def _smooth(values: Array, precisions: FloatArray, order: int, step_sigma: float) -> tuple[Array, float]:
    """Return the posterior mean of each row, whose differences of `order` have the deviation `step_sigma`.

    Also return the log marginal likelihood of all rows, up to a factor and a constant that do not depend on
    `step_sigma`.
    """
    from scipy.linalg import cho_solve_banded, cholesky_banded

    n_rows, n_frames = values.shape
    stencil = np.diff(np.eye(order + 1), order)[:, 0] / step_sigma
    bands = np.zeros((order + 1, n_rows, n_frames))
    for lag in range(order + 1):
        bands[lag, :, : n_frames - lag] = np.convolve(
            np.ones(n_frames - order), stencil[lag:] * stencil[: order + 1 - lag]
        )
    precisions = precisions.astype(float) + 1e-13 / step_sigma**2  # keeps the matrix positive definite
    bands[0] += precisions
    factor = cholesky_banded(bands.reshape(order + 1, -1), lower=True)
    smoothed = cho_solve_banded((factor, True), (precisions * values).ravel()).reshape(values.shape)
    misfit = np.sum(precisions * abs(values - smoothed) ** 2) + np.sum(abs(np.diff(smoothed, order) / step_sigma) ** 2)
    log_determinant = 2 * np.log(factor[0]).sum() + 2 * n_rows * (n_frames - order) * np.log(step_sigma)
    return smoothed, -float(misfit + log_determinant)


def synthesize_lines(bank: HarmonicBank, track: LineTrack, scales: FloatArray, n_samples: int) -> FloatArray:
    """Return the rows, (n_channels, n_samples), of the lines that `estimate_amplitudes` gives for `scales`."""
    # A line is attenuated by the window's response at its offset, once in the analysis and once in the synthesis.
    bins = np.outer(bank.harmonics, np.gradient(track.phase) * OVERLAP / (2 * np.pi)).clip(-0.9, 0.9)
    response = np.sinc(bins) / (1 - bins**2)
    return bank.synthesize(estimate_amplitudes(track, scales) / response**2, track.phase, n_samples)
