import numpy as np
import pytest

from circlet import StreamDenoiser

SAMPLE_RATE = 8000


def run_stream(stream, chunks):
    outputs = [stream.process(chunk) for chunk in chunks]
    assert [output.shape for output in outputs] == [chunk.shape for chunk in chunks]
    return np.concatenate([*outputs, stream.flush()])[stream.delay :]


@pytest.mark.parametrize("rate", [2000, 2700, 8000, 11025, 16000, 22050, 32000, 44100, 48000, 88200, 192000])
def test_stream_delay_is_exact_and_at_most_40_ms(rng, rate):
    stream = StreamDenoiser(rate, max_attenuation_db=0)
    signal = rng.normal(size=rate // 4)
    assert stream.delay <= 0.04 * rate
    np.testing.assert_allclose(run_stream(stream, [signal]), signal, atol=1e-5)


@pytest.mark.parametrize(("seed", "rate"), [(0, 8000), (1, 16_000), (2, 22_050)])
def test_stream_output_is_independent_of_chunk_sizes(synthesize_tune, seed, rate):
    rng = np.random.default_rng(seed)
    clean = np.outer(synthesize_tune(6, rate), [1, 0.5])
    noisy = clean + rng.normal(0, 0.3, clean.shape)
    boundaries = np.sort(np.r_[0, 0, np.arange(1100, 1400), rng.integers(len(noisy), size=3 * 7**seed)])
    stream = StreamDenoiser(rate, 2)
    np.testing.assert_array_equal(run_stream(stream, np.split(noisy, boundaries)), run_stream(stream, [noisy]))


def test_stream_removes_noise_and_keeps_stereo_position(rng, synthesize_tune, compute_snr):
    clean = np.outer(synthesize_tune(6, SAMPLE_RATE), [1, 0.3])
    noisy = clean + rng.normal(0, 0.3, clean.shape)
    result = run_stream(StreamDenoiser(SAMPLE_RATE, 2), [noisy])
    assert compute_snr(clean[SAMPLE_RATE:], result[SAMPLE_RATE:]) > compute_snr(clean, noisy) + 8
    assert (result[:, 1] @ clean[:, 0]) / (result[:, 0] @ clean[:, 0]) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(("scale", "dtype"), [(32768, "d"), (1e-30, "f"), (1e30, "f"), (1e-100, "d"), (1e100, "d")])
def test_stream_is_scale_equivariant(rng, synthesize_tune, compute_snr, scale, dtype):
    noisy = synthesize_tune(2, 32_000) + rng.normal(0, 0.3, 64_000)
    expected = run_stream(StreamDenoiser(32_000), [noisy])
    result = run_stream(StreamDenoiser(32_000), [(noisy * scale).astype(dtype)])
    assert result.dtype == dtype
    assert compute_snr(expected, result.astype(float) / scale) > 70


def test_stream_accepts_zeros_and_short_int16_input(compute_snr):
    stream = StreamDenoiser(SAMPLE_RATE)
    assert not run_stream(stream, [np.zeros(SAMPLE_RATE)]).any()
    samples = np.array([-32768, 32767, 5], np.int16)
    assert compute_snr(samples, run_stream(stream, [samples])) > 30


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (np.zeros((50, 2)), "n_channels"),
        (np.full(5, np.nan), "NaN"),
        (np.full(5, 1e200), "magnitudes"),
        (np.ma.masked_greater([0.0, 1000.0], 999), "masked"),
    ],
)
def test_stream_rejects_invalid_chunk_without_changing_state(rng, chunk, message):
    stream = StreamDenoiser(SAMPLE_RATE)
    noise = rng.normal(size=3000)
    with pytest.raises(ValueError, match=message):
        stream.process(chunk)
    np.testing.assert_array_equal(run_stream(stream, [noise]), run_stream(StreamDenoiser(SAMPLE_RATE), [noise]))
