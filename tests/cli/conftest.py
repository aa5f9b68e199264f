import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image
from sklearn.datasets import load_sample_image
from typer.testing import CliRunner

from circlet.cli.app import build_app


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli():
    """Return a function that runs a command in this process. With --json, `fields` is its last result."""

    def run_command(command, *extra_arguments, status=0, stdin=None):
        arguments = [*command.split(), *map(str, extra_arguments)]
        result = CliRunner().invoke(build_app(arguments), arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        stderr = "\n".join(line for line in result.stderr.splitlines() if not line.startswith("Compiling"))
        results = json.loads(result.stdout)["results"] if "--json" in arguments else [None]
        return SimpleNamespace(
            stdout=result.stdout, stdout_bytes=result.stdout_bytes, stderr=stderr, results=results, fields=results[-1]
        )

    return run_command


@pytest.fixture(scope="session", name="photograph")
def load_photograph():
    return load_sample_image("flower.jpg")[120:312:2, 230:422:2]


@pytest.fixture(name="clean_image")
def write_image_pair(photograph, rng):
    """Write the gray images clean.png and noisy.png (sigma 15), and return the clean one."""
    clean = (40 + 0.7 * photograph.mean(axis=-1)).astype(np.uint8)
    Image.fromarray(clean).save("clean.png")
    Image.fromarray(np.clip(clean + 15 * rng.normal(size=clean.shape), 0, 255).astype(np.uint8)).save("noisy.png")
    return clean


@pytest.fixture(name="melody")
def write_melody():
    """Write two seconds of decaying notes at 16 kHz to clean.wav, and return them."""
    time = np.arange(4000) / 16000
    envelope = np.exp(-14 * time) * np.minimum(1, 200 * time)
    notes = [
        envelope * sum(np.sin(2 * np.pi * pitch * harmonic * time) / harmonic for harmonic in (1, 2, 3))
        for pitch in (220, 277, 330, 440, 392, 294, 247, 196)
    ]
    samples = 0.4 * np.concatenate(notes)
    soundfile.write("clean.wav", samples, 16000)
    return samples
