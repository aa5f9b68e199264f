import csv
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import circlet
from circlet.serialization.checkpoint import Checkpoint
from circlet.serialization.pretrained import list_pretrained_names


def test_demo_fills_holes_and_keeps_existing_file(run_cli):
    Path("circlet-demo.png").write_text("existing")
    fields = run_cli("demo --json").fields
    assert fields["snr"] > 25 > 10 > fields["snr_before"]
    assert Path("circlet-demo.png").read_text() == "existing"
    assert np.asarray(Image.open(fields["output"])).std() > 20


def test_learn_skips_unreadable_files_and_converts_bit_depth(run_cli, clean_image, photograph):
    Path("in").mkdir()
    Image.fromarray(photograph[:50]).save("in/a color.png")
    Image.fromarray(clean_image.astype(np.uint16) * 257).save("in/deep.png")
    Path("in/broken.jpg").write_text("not an image")
    Path("in/credits.csv").write_text("file,author\n")
    run = run_cli("learn mixture in -o model.npz --components 4 --iterations 3 --patches 5000", status=1)
    assert "error: in/broken.jpg" in run.stderr
    assert "learned from 2 files" in run.stdout
    origin = circlet.load("model.npz").model_.origin
    assert origin.full_scale == 255
    assert 3 < origin.scale < 40


def test_learn_resamples_audio_to_first_rate(run_cli):
    for rate in (8000, 24000):
        soundfile.write(f"{rate}.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate), rate)
    run = run_cli(
        "learn mixture 8000.wav 24000.wav -o model.npz --components 2 --patch 64 --patches 999 --iterations 3"
    )
    assert "resampled" in run.stderr
    assert set(circlet.load("model.npz").spectra_[:, :33].argmax(axis=1)) == {8}


def test_learn_mixture_size_follows_audio_duration(run_cli, melody):
    fields = run_cli("learn mixture clean.wav -o model.npz --patches 500 --iterations 2 --json").fields
    assert (fields["n_components"], fields["patch_shape"]) == (26, [1024])


@pytest.mark.parametrize("kind", ["mixture --components 4", "dictionary --generators 2"])
def test_learn_resumes_to_identical_model(run_cli, clean_image, monkeypatch, kind):
    command = f"learn {kind} clean.png --iterations 8 --patches 2000 --json -o"
    save = Checkpoint.save
    calls = []

    def save_and_interrupt(self, state):
        save(self, state)
        calls.append(state)
        if len(calls) == 3:
            raise KeyboardInterrupt

    run_cli(f"{command} uninterrupted.npz")
    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    assert "Repeat the command" in run_cli(f"{command.replace('--json', '')} model.npz", status=130).stderr
    assert not Path("model.npz").exists()
    assert run_cli(f"{command} model.npz").fields["resumed"]
    assert not list(Path().glob("*checkpoint*"))
    with np.load("model.npz") as resumed, np.load("uninterrupted.npz") as uninterrupted:
        for name in uninterrupted:
            np.testing.assert_array_equal(resumed[name], uninterrupted[name])


def test_tune_writes_cascade_that_denoises(run_cli, clean_image):
    pytest.importorskip("torch")
    run_cli("learn mixture clean.png -o start.npz --components 8 --patch 4 --iterations 5")
    assert run_cli("tune clean.png -m start.npz -o tuned.npz --passes 1 --steps 3 --json").fields["kind"] == "cascade"
    fields = run_cli("denoise noisy.png -o out.png -m tuned.npz --reference clean.png --json").fields
    assert fields["psnr"] > fields["psnr_before"] + 3


@pytest.mark.parametrize(
    ("estimator", "shape", "expected"),
    [
        (lambda: circlet.PhaseInvariantDictionary(2, 8, period=20, max_iter=1), (99,), ("numbers", 40)),
        (lambda: circlet.PhaseInvariantDictionary(2, (3, 4), n_channels=3, max_iter=1), (20, 20, 3), ("n_atoms", 25)),
        (lambda: circlet.KSVD(n_atoms=9, patch_shape=(2, 3, 3), max_iter=1), (9, 9, 9), ("signals", "volumes")),
        (lambda: circlet.FourierMixture(2, (3, 3), max_iter=1), (30, 30), ("kind", "Fourier mixture")),
        (lambda: circlet.ToeplitzMixture(2, 8, max_iter=1), (99,), ("n_components", 2)),
        (lambda: circlet.CirculantMixture(3, 8, max_iter=1), (99,), ("n_components", 3)),
        (
            lambda: circlet.CirculantMixture(3, (4, 5), boundary="reflect", max_iter=1),
            (20, 20),
            ("patch_shape", [4, 5]),
        ),
    ],
)
def test_show_describes_and_plots_model(run_cli, rng, estimator, shape, expected):
    circlet.save(estimator().fit_signals(rng.normal(size=shape), -1 if shape[-1] == 3 else None), "model.npz")
    assert run_cli("show model.npz -o model.png --json").fields[expected[0]] == expected[1]
    assert np.asarray(Image.open("model.png")).std() > 5


@pytest.mark.parametrize("name", list_pretrained_names())
def test_show_accepts_pretrained_models(run_cli, name):
    fields = run_cli(f"show {name} -o model.svg --json").fields
    assert fields["signals"] == {"picture": "pictures", "volume": "volumes"}.get(name.partition("-")[0], "sound")
    assert fields["numbers"] > 1000
    assert "filters" in Path("model.svg").read_text() or "first layer" in Path("model.svg").read_text()


@pytest.fixture(name="dictionary")
def write_dictionary(rng):
    model = circlet.PhaseInvariantDictionary.from_generators(rng.normal(size=(3, 4, 6)), (3, 4), n_nonzero=3)
    circlet.save(model, "model.npz")
    return model


@pytest.mark.parametrize("bits", [4, 16])
def test_export_csv_reproduces_atoms_in_documented_order(run_cli, dictionary, bits):
    run_cli(f"export model.npz -o atoms.csv --bits {bits}")
    table = {}
    for name, *values in csv.reader(line for line in Path("atoms.csv").read_text().splitlines() if line[0] != "#"):
        table.setdefault(name, []).append(list(map(float, values)))
    integers = np.reshape(table["generators"], (3, 4, 6))
    assert np.abs(integers).max() == 2 ** (bits - 1) - 1
    step = np.reshape(table["scales"], (3, 1, 1))
    assert (np.abs(integers * step - dictionary.generators_) <= 0.5001 * step).all()
    rows, columns = np.indices((3, 4))
    windows = np.array([g[(rows - y) % 4, (columns - x) % 6].ravel() for g in integers for y, x in np.ndindex(4, 6)])
    np.testing.assert_array_equal(windows @ table["test_patch"][0], np.ravel(table["test_correlations"]))
    atoms = windows / np.linalg.norm(windows, axis=1, keepdims=True)
    np.testing.assert_allclose(atoms, dictionary.components_[:-1], atol=2.0 ** (2 - bits))
    support = np.vstack([atoms, np.full(12, 12**-0.5)])[np.array(table["test_atoms"][0], int)]
    fitted = np.linalg.lstsq(support.T, table["test_patch"][0])[0]
    np.testing.assert_allclose(fitted, table["test_coefficients"][0], rtol=1e-4)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_export_header_compiles_and_matches_test_vector(run_cli, dictionary):
    run_cli("export model.npz --bits 12 -o", "8 Atoms.h")
    Path("main.c").write_text("""
        #include "8 Atoms.h"
        int main(void) {
            for (int k = 0; k < CIRCLET_8_ATOMS_N_GENERATORS; k++)
                for (int s = 0; s < CIRCLET_8_ATOMS_N_SHIFTS; s++) {
                    int64_t sum = 0;
                    for (int i = 0; i < 12; i++)
                        sum += circlet_8_atoms_test_patch[i]
                            * circlet_8_atoms_generators[k][(i / 4 - s / 6 + 4) % 4 * 6 + (i % 4 - s % 6 + 6) % 6];
                    if (sum != circlet_8_atoms_test_correlations[k][s]) return 1;
                }
            return sizeof circlet_8_atoms_generators != 3 * 24 * 2;
        }
    """)
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c", "-o", "main"], check=True)
    assert subprocess.run(["./main"]).returncode == 0


def test_learn_convolutional_recovers_waveform(run_cli, rng):
    waveform = np.sin(np.arange(16) * 0.9) * np.hanning(16)
    spikes = (rng.random(4000) < 0.01) * rng.uniform(1, 2, 4000)
    np.save("in.npy", np.convolve(spikes, waveform) + 0.01 * rng.normal(size=4015))
    run_cli("learn convolutional in.npy -o model.npz --atoms 1 --patch 24 --positive")
    atom = circlet.load("model.npz").atoms_.ravel()
    assert np.correlate(atom, waveform, "full").max() > 0.9 * np.linalg.norm(atom) * np.linalg.norm(waveform)
    fields = run_cli("show model.npz -o model.png --json").fields
    assert (fields["n_atoms"], fields["atom_shape"], fields["positive"]) == (1, [24], True)
    assert np.asarray(Image.open("model.png")).std() > 5
