"""Commands lose no data, and report each error on one line."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import png
import pytest
import soundfile
import tifffile
from PIL import Image, ImageOps

import circlet


def list_files():
    return sorted(path.as_posix() for path in Path().rglob("*"))


def test_denoise_sigma_zero_preserves_every_format(run_cli, data_directory):
    results = run_cli("denoise --sigma 0 --json -o out", data_directory / "formats").results
    assert len(results) == len(list((data_directory / "formats").glob("*/*")))
    for result in results:
        before, after = (decode_independently(Path(result[side])) for side in ("input", "output"))
        assert before.shape == after.shape, result
        if result["input"].endswith((".jpg", ".mp3", ".ogg")):
            assert np.std(before - after) < 0.1 * np.std(before), result
        else:
            np.testing.assert_array_equal(before, after, str(result))


def decode_independently(path):
    """Decode `path` with a library that circlet does not use for its format, if one is installed."""
    if path.suffix == ".png":
        *_, rows, info = png.Reader(bytes=path.read_bytes()).asRGBA()
        return np.array([list(row) for row in rows]) * 65535 // (2 ** info["bitdepth"] - 1)
    if path.suffix == ".jpg" or "palette" in path.name:
        return np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), float)
    if not shutil.which("ffmpeg") or "float" in path.name.split("_") or path.suffix in (".mp3", ".ogg"):
        return tifffile.imread(path) if path.suffix == ".tif" else soundfile.read(path)[0]
    if path.suffix == ".tif":
        return tifffile.imread(path)
    decoded = subprocess.run(["ffmpeg", "-i", path, "-f", "f64le", "-"], capture_output=True, check=True).stdout
    return np.frombuffer(decoded)


def test_batch_continues_after_invalid_file(run_cli, clean_image):
    Path("in/day 2").mkdir(parents=True)
    for name in ("in/Été à Kyōto.PNG", "in/day 2/z.png"):
        shutil.copy("noisy.png", name)
    Path("in/broken.png").write_bytes(Path("noisy.png").read_bytes()[:500])
    Path("in/._z.png").write_bytes(b"Finder")
    run = run_cli("denoise in -o out --format tif", status=1)
    assert [name for name in list_files() if name.startswith("out/")] == [
        "out/day 2",
        "out/day 2/z.tif",
        "out/Été à Kyōto.tif",
    ]
    assert "error: in/broken.png: file is truncated" in run.stderr
    assert "1 of 3 files failed" in run.stderr


def test_batch_excludes_output_directory_from_search(run_cli, clean_image):
    for _ in range(2):
        run_cli("denoise . -o out --sigma 0 --force")
    assert list_files() == ["clean.png", "noisy.png", "out", "out/clean.png", "out/noisy.png"]


def test_existing_output_requires_force(run_cli, clean_image):
    before = Path("noisy.png").read_bytes()
    assert "--force" in run_cli("denoise noisy.png -o noisy.png", status=1).stderr
    assert Path("noisy.png").read_bytes() == before
    run_cli("denoise noisy.png -o noisy.png --force")
    assert Path("noisy.png").read_bytes() != before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("denoise noisy.png other/NOISY.png -o out", "both be written"),
        ("denoise noisy.png noisy.jpg -o out --format png", "both be written"),
        ("denoise noisy.png noisy.jpg -o . --format jpg --force", "is an input"),
        ("denoise noisy.png clean.png -o out.png", "pass a directory to -o"),
        ("denoise noisy.png -o nowhere/out.png", "no directory nowhere"),
        ("denoise noisy.png -o clean.png/out.png", "no directory clean.png"),
        ("denoise noisy.png -o out.gif", "does not write .gif"),
        ("denoise noisy.png -o out.wav", "not audio"),
        ("denoise noisy.png -o out.csv", "stores time series"),
        ("denoise absent.png -o out.png", "absent.png: no such file"),
        ("denoise empty.png -o out.png", "empty.png: is empty"),
        ("denoise text.png -o out.png", "not a valid PNG"),
        ("denoise text.wav -o out.wav", "ffmpeg -i text.wav"),
        ("denoise noisy.png -o out.png --model text.png", "text.png"),
        ("denoise noisy.png -o out.png --model absent.npz", "absent.npz"),
        ("denoise noisy.png -o out.png --model sound", "noisy.png: the model is for audio"),
        ("denoise clean.wav -o out.wav --model picture", "clean.wav: the model is for images"),
        ("denoise noisy.png -o out.png --sigma much", "--sigma"),
        ("denoise noisy.png -o out.png --sigma -1", "not negative"),
        ("denoise noisy.png -o out.png --reference clean.wav", "reference must match"),
        ("denoise noisy.png -o out.png --noise 0-1", "no time axis"),
        ("denoise clean.wav -o out.wav --noise 50-51", "no samples in the range"),
        ("inpaint noisy.png -o out.png", "--mask"),
        ("inpaint noisy.png -o out.png --mask small.png", "the mask has (9, 9)"),
        ("inpaint clean.wav -o out.wav", "--range"),
        ("inpaint clean.wav -o out.wav --range soon", "START-STOP"),
        ("deblur noisy.png -o out.png --gaussian 1 --disc 2", "--kernel"),
        ("demosaic clean.wav -o out.wav", "one channel"),
        ("anomalies clean.wav -o out.wav", "heat map"),
        ("deblur noisy.png -o out.png --kernel small.png", "small.png: sums to zero"),
        ("upscale wide.png -o out.webp --factor 16", "at most 16,383"),
        ("upscale clean.wav -o out.wav", "images"),
        ("declip noisy.png -o out.png", "audio or a time series"),
        ("separate clean.wav -o out.wav -m sound", "two or more"),
        ("learn mixture noisy.png -o clean.png --force", ".npz"),
        ("learn dictionary small.png -o m.npz --patch 16", "patch_shape"),
        ("export picture -o out.h", "no generators"),
        ("denoise noisy.png -o out.png --dtype float32", "float32"),
        ("denoise noisy.png -o out.png --bitrate 128k", "--bitrate"),
        ("denoise clean.wav -o out.wav --bitrate 128k", "--bitrate"),
        ("denoise clean.wav -o out.mp3 --bitrate high", "--bitrate"),
        ("denoise noisy.png -o out.png --skip-existing --force", "mutually exclusive"),
        ("denoise noisy.png -o out.png --residual out.png", "both the output and the residual"),
        ("denoise noisy.png -o out.png --residual noisy.png --force", "is an input"),
        ("denoise noisy.png -o out.png --residual out.wav", "out.wav"),
        ("denoise noisy.png -o out.png --read-noise 2", "--gain"),
        ("denoise noisy.png -o out.png --gain 2 --sigma 3", "pass one of them"),
        ("denoise noisy.png --preview noisy.png --force", "is the input"),
        ("denoise noisy.png --preview clean.png", "--force"),
        ("denoise noisy.png --preview out.png --preview-at 5,500", "X=500"),
        ("denoise clean.wav --preview out.png --preview-at 1:00", "--preview-at"),
        ("denoise noisy.png clean.png --preview out.png", "one input"),
        ("denoise noisy.png clean.png -o -", "one output"),
        ("denoise - -o out.png", "standard input is empty"),
        ("inpaint noisy.png -o out.png --invert-mask", "--mask"),
        ("show self", "not a stored model"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(run_cli, clean_image, melody, command, cause):
    Path("other").mkdir()
    shutil.copy("noisy.png", "other/NOISY.png")
    Image.open("noisy.png").save("noisy.jpg")
    Image.new("L", (9, 9)).save("small.png")
    Image.new("L", (2000, 9)).save("wide.png")
    Path("empty.png").touch()
    for name in ("text.png", "text.wav"):
        Path(name).write_text("neither an image nor audio")
    before = list_files()
    run = run_cli(command, status=1)
    assert cause in run.stderr
    assert run.stderr.startswith("error: ")
    assert "\n" not in run.stderr
    assert "bug in circlet" not in run.stderr
    assert list_files() == before


def test_json_report_contains_errors(run_cli):
    run = run_cli("denoise absent.png -o out.png --json", status=1)
    assert json.loads(run.stdout) == {"ok": False, "results": [{"input": "absent.png", "error": run.fields["error"]}]}


@pytest.mark.skipif(os.name != "posix", reason="other systems forbid such names")
def test_reporter_escapes_control_characters(run_cli, clean_image):
    shutil.copy("noisy.png", "[red]\x1b[2J\n.png")
    assert run_cli("denoise --sigma 0 -o out.png", "[red]\x1b[2J\n.png").stdout == "[red]\\x1b[2J\\n.png -> out.png\n"


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("name", ["noisy.png", "clean.wav"])
def test_interrupted_write_keeps_existing_file(run_cli, clean_image, melody, monkeypatch, failure, name):
    def raise_failure(_):
        raise failure

    before = list_files(), Path(name).read_bytes()
    monkeypatch.setattr(os, "fsync", raise_failure)
    run = run_cli(f"denoise {name} -o {name} --force", status=1 if isinstance(failure, OSError) else 130)
    assert (list_files(), Path(name).read_bytes()) == before
    assert "free some space" in run.stderr or isinstance(failure, KeyboardInterrupt)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "tif", "npy", "csv", "wav", "flac", "ogg", "mp3"])
def test_full_disk_leaves_no_output(run_cli, clean_image, melody, suffix):
    resource = pytest.importorskip("resource")
    np.save("trace.npy", melody[:3000])
    tifffile.imwrite("noisy.tif", clean_image)
    sources = {"csv": "trace.npy"} | dict.fromkeys(["wav", "flac", "ogg", "mp3"], "clean.wav")
    command = f"denoise {sources.get(suffix, 'noisy.tif')} --sigma 0 -o"
    run_cli(f"{command} complete.{suffix}")
    size = Path(f"complete.{suffix}").stat().st_size
    before = list_files()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size_limit in (size // 2, size - 20):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        try:
            message = run_cli(f"{command} out.{suffix}", status=1).stderr
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "free some space" in message
        assert list_files() == before


def test_truncated_model_prints_error(run_cli, clean_image, rng):
    circlet.save(circlet.CirculantMixture(2, (4, 4), max_iter=1).fit_signals(clean_image), "model.npz")
    complete = Path("model.npz").read_bytes()
    for length in rng.integers(0, len(complete), 10):
        Path("model.npz").write_bytes(complete[:length])
        assert run_cli("denoise noisy.png -o out.png -m model.npz", status=1).stderr.startswith("error: model.npz")


@pytest.mark.parametrize(
    ("command", "excluded_modules"),
    [("--help", "numpy rich"), ("denoise noisy.png -o out.png", "sklearn torch matplotlib dask rich scipy.signal")],
)
def test_command_imports_no_unneeded_modules(clean_image, command, excluded_modules):
    script = "import atexit, sys, circlet.__main__ as m; atexit.register(lambda: print(*sys.modules)); m.main()"
    run = subprocess.run([sys.executable, "-c", script, *command.split()], capture_output=True, text=True, check=True)
    assert not set(excluded_modules.split()) & set(run.stdout.splitlines()[-1].split())
