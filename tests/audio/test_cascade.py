from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import ShortTimeFFT

from circlet.cascade.audio_kernel import compute_pass_gains
from circlet.cascade.audio_model import (
    BAND_BINS,
    NOISE_FEATURE_COUNT,
    AudioCascade,
    AudioPass,
    BandGate,
    compute_gate_logits,
    compute_log_snr,
    get_weight_shapes,
)
from circlet.dsp.stft import STFT, compute_power, make_unit_window
from circlet.noise.tracking import convolve_with_window, track_floor
from circlet.serialization.archive import read_model, write_model
from circlet.serialization.pretrained import WEIGHTS_DIRECTORY
from circlet.simd.sort import sort_columns


def make_random_pass(rng, n_inputs):
    def make_gate(taps, *sizes):
        shapes = get_weight_shapes(taps.shape, n_inputs, *sizes)
        return BandGate(taps, **{name: rng.normal(0, 0.15, shape).astype(np.float16) for name, shape in shapes.items()})

    return AudioPass(
        2, 3, make_gate(np.array([[-1, 0, 1], [-4, -2, 0]]), 3, 64, 0), make_gate(np.array([[-2, 0, 2]]), 2, 32, 64)
    )


@pytest.mark.parametrize("first_frame", [0, 3])
@pytest.mark.parametrize("n_inputs", [1, 2])
@pytest.mark.parametrize(("n_frames", "n_bins"), [(41, 130), (1, 100), (3, 20)])
def test_compute_pass_gains_matches_reference(rng, n_inputs, n_frames, n_bins, first_frame):
    audio_pass = make_random_pass(rng, n_inputs)
    n_bands = -(-n_bins // BAND_BINS)
    inputs = (rng.normal(size=(n_inputs, n_frames, 2 * n_bins)) * 3).astype(np.float32).view(np.complex64)
    noise = rng.uniform(0.1, 9, (4, n_bins)).astype("f")
    features = rng.normal(size=(4, n_bands, NOISE_FEATURE_COUNT)).astype("f")
    rows = np.sort(rng.integers(4, size=n_frames))

    log_snr = np.zeros((n_frames, n_inputs, (n_bands + 1) * BAND_BINS))
    log_snr[..., BAND_BINS // 2 :][..., :n_bins] = compute_log_snr(np, np.abs(inputs) ** 2 / noise[rows]).swapaxes(0, 1)
    logits = []
    lower_state = None
    for gate, first, stop in (audio_pass.low, 0, min(3, n_bands)), (audio_pass.high, 3, n_bands):
        if first < stop:
            weights = {name: values.astype(float) for name, values in gate.weights.items()}
            part = log_snr[..., first * BAND_BINS : (stop + 1) * BAND_BINS]
            gate_logits, lower_state = compute_gate_logits(
                np, weights, gate.taps, part, features[rows, first:stop], lower_state
            )
            logits.append(gate_logits)
    logits = np.hstack(logits).reshape(n_frames, n_bands, n_inputs, BAND_BINS).transpose(2, 0, 1, 3)
    expected = 1 / (1 + np.exp(-logits.reshape(n_inputs, n_frames, -1)))

    gains = compute_pass_gains(audio_pass, list(inputs), noise, features, rows, first_frame)
    np.testing.assert_allclose(gains[..., :n_bins], expected[..., [*range(n_bins - 1), n_bins - 2]], atol=1e-4)


def test_cascade_round_trips_through_file(rng, tmp_path):
    model = AudioCascade((make_random_pass(rng, 1), make_random_pass(rng, 2)))
    write_model(model, tmp_path / "model.npz")
    np.testing.assert_array_equal(
        read_model(tmp_path / "model.npz").passes[1].high.temporal_weights, model.passes[1].high.temporal_weights
    )


def test_cascade_rejects_first_pass_with_two_inputs(rng):
    with pytest.raises(ValueError, match="first pass"):
        AudioCascade((make_random_pass(rng, 2),))


@pytest.mark.parametrize("taps", [[-1, 0, 2], [1, 0, -1], [0, 0, 0], [0, 1]])
def test_band_gate_rejects_unequal_tap_steps(rng, taps):
    with pytest.raises(ValueError, match="equal steps"):
        replace(make_random_pass(rng, 1).high, taps=np.array([taps]))


def test_bundled_cascades_are_small():
    assert 0 < sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("sound*.npz")) < 500_000


@pytest.mark.parametrize(("hop", "overlap", "n"), [(8, 2, 100), (5, 3, 7), (16, 4, 1), (1, 3, 20)])
def test_stft_overlap_add_inverts_compute_spectra(rng, hop, overlap, n):
    stft = STFT(hop, overlap)
    signal = rng.normal(size=(2, n))
    np.testing.assert_allclose(
        stft.overlap_add(stft.compute_spectra(signal), np.zeros_like(signal)), signal, atol=1e-12
    )


def test_stft_matches_scipy(rng):
    stft = STFT(8, 4)
    signal = rng.normal(size=200)
    expected = ShortTimeFFT(make_unit_window(32, np.dtype(float)), 8, 1, phase_shift=None).stft(signal).T
    np.testing.assert_allclose(stft.compute_spectra(signal), expected, atol=1e-12)


def test_convolve_with_window_matches_measured_tone():
    stft = STFT(32, 4)
    tone = np.cos(2 * np.pi * 301 / 4096 * np.arange(40960))
    measured = compute_power(stft.compute_spectra(tone)[4:-4]).mean(axis=0)
    predicted = convolve_with_window(np.abs(np.fft.fft(tone[:4096], norm="ortho")) ** 2, stft)
    np.testing.assert_allclose(predicted, measured, atol=1e-3 * measured.max())


@pytest.mark.parametrize("shape", [(1, 5), (40, 33), (11, 3, 4, 9), (2, 16)])
def test_sort_columns_matches_numpy(rng, shape):
    values = np.where(rng.random(shape) < 0.2, np.inf, rng.integers(20, size=shape)).astype("f")
    np.testing.assert_array_equal(sort_columns(values), np.sort(values, axis=0))


def test_track_floor_follows_step_without_lag(rng):
    levels = np.repeat([1.0, 5.0, 1.0], 8 * 8000)
    floor = track_floor((levels * rng.normal(size=len(levels))).astype("f"), 32)
    estimated = np.exp(floor.log_power.mean(axis=1) / 2)
    for second, level in (1, 1), (6, 1), (9, 5), (15, 5), (18, 1), (23, 1):
        assert estimated[second * 8000 // floor.step] == pytest.approx(level, rel=0.2)
