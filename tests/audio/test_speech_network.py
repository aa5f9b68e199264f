"""The kernels of the speech model against the PyTorch network that trains it."""

from dataclasses import replace

import numpy as np
import pytest

from circlet.cascade.speech_model import AffineLayer
from circlet.priors.speech import extract_speech, make_speech_stft
from circlet.priors.speech_selection import StreamSelector
from circlet.priors.speech_stream import SpectrumStream
from circlet.serialization.archive import read_model, write_model
from circlet.serialization.pretrained import load_pretrained

BASE_HOP = 64
N_FRAMES = 60


@pytest.fixture(scope="module")
def reference():
    """Return a random model, a signal, and the PyTorch network's spectra and logits for it."""
    torch = pytest.importorskip("torch")
    network_module = pytest.importorskip("training.speech.network")
    from training.speech.export import convert_weights

    torch.manual_seed(0)
    network = network_module.SpeechNetwork().eval()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    length = (N_FRAMES - 1) * 256
    noise = np.convolve(np.random.default_rng(0).normal(size=length), [0.1, 0.3, 0.3, 0.1], "same")  # zero at Nyquist
    signal = (noise * np.hanning(length)).astype(np.float32)
    with torch.no_grad():
        outputs = network(network_module.compute_stft(torch.from_numpy(signal)[None]), slice(1), slice(1))
    model = convert_weights({name: value.numpy() for name, value in network.state_dict().items()})
    return model, signal, *(output.numpy() for output in outputs)


def test_extract_speech_matches_pytorch(reference):
    model, signal, speech, _, logits = reference
    estimate = extract_speech(model, signal, BASE_HOP)
    expected = make_speech_stft(BASE_HOP).overlap_add(np.pad(speech[:, 0], ((0, 0), (0, 1))), np.zeros_like(signal))
    np.testing.assert_allclose(estimate.samples, expected, atol=1e-4)
    np.testing.assert_allclose(estimate.logits, logits[0, :, 0], atol=1e-4)


@pytest.mark.parametrize("weights", [(1, 0, 0), (0, 1, 0)])
def test_spectrum_stream_matches_pytorch(reference, monkeypatch, weights):
    model, signal, speech, general, _ = reference
    monkeypatch.setattr(StreamSelector, "update_weights", lambda *_: weights)
    stream = SpectrumStream(model, 1, BASE_HOP, 0.0)
    spectra = make_speech_stft(BASE_HOP).compute_spectra(signal.astype(float)[None])
    parts = np.split(spectra, [1, 13], axis=1)
    actual = np.hstack([stream.filter_spectra(part.copy(), np.zeros((1, part.shape[1], 256))) for part in parts])
    np.testing.assert_allclose(actual[0, :, :256], speech[:, 1] if weights[0] else general[:, 0], atol=2e-4)


def test_speech_model_round_trips_through_file(rng, tmp_path):
    model = load_pretrained("speech")
    write_model(model, tmp_path / "model.npz")
    signal = rng.normal(size=4000).astype(np.float32)
    actual = extract_speech(read_model(tmp_path / "model.npz"), signal, BASE_HOP)
    np.testing.assert_array_equal(actual.samples, extract_speech(model, signal, BASE_HOP).samples)


@pytest.mark.parametrize("weights", [np.zeros((96, 16)), np.full((96, 32), np.nan)])
def test_speech_model_rejects_invalid_weights(weights):
    model = load_pretrained("speech")
    with pytest.raises(ValueError, match=r"embedding\.weights"):
        replace(model, embedding=AffineLayer(weights, model.embedding.bias))
