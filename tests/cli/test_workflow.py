"""Previews, residuals, output types, resumed batches, pipes and paths."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tifffile
from PIL import Image
from scipy import ndimage

import circlet
from circlet.pipeline.missing import fill_by_reflection
from circlet.utils.axes import Axes


def crop_panels(path, side):
    """Return the three gray panels of an image preview, without their integer enlargement."""
    figure = np.asarray(Image.open(path).convert("L"), float)
    zoom = -(-384 // side)
    return [figure[24::zoom, 8 + index * (side * zoom + 8) :: zoom][:side, :side] for index in range(3)]


def correlate(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_preview_draws_input_output_and_residual(run_cli, clean_image):
    run = run_cli("denoise noisy.png -o out.png --preview figure.png")
    assert "only the preview" in run.stderr
    assert not Path("out.png").exists()
    noisy = np.asarray(Image.open("noisy.png"))
    denoised = circlet.denoise(noisy)
    for panel, expected in zip(crop_panels("figure.png", 96), (noisy, denoised, noisy - denoised), strict=True):
        assert correlate(panel, expected) > 0.99


def test_preview_crops_at_position(run_cli, rng):
    tifffile.imwrite("in.tif", rng.integers(0, 999, (3, 500, 700), np.uint16), imagej=True, metadata={"axes": "TYX"})
    fields = run_cli("denoise in.tif --sigma 0 --preview figure.png --preview-at 2,0,400 --json").fields
    assert fields["preview_region"] == [[2, 3], [0, 384], [208, 592]]
    assert correlate(crop_panels("figure.png", 384)[0], tifffile.imread("in.tif")[2, :384, 208:592]) > 0.999


def test_preview_of_inpaint_centers_on_mask(run_cli):
    mask = np.zeros((600, 800), bool)
    mask[500:503, 100:110] = True
    np.save("in.npy", np.where(mask, 9999, np.add.outer(np.arange(600.0), np.arange(800.0))))
    np.save("mask.npy", mask)
    assert run_cli("inpaint in.npy --mask mask.npy --preset fast --preview a.png --json").fields["n_missing"] == 30
    before, after, _ = crop_panels("a.png", 192)
    assert np.abs(np.diff(after, axis=0)).max() < 5 < np.abs(np.diff(before, axis=0)).max()


@pytest.mark.parametrize(
    ("command", "expected_region"),
    [
        ("denoise long.wav --noise 0-1 --preview-at 0:07", [5 * 16000, 9 * 16000]),
        ("inpaint long.wav --range 8-8.005 --range 1-1.005 --preset fast", [96040, 160040]),
        ("denoise long.npy --preview-at 5000", [3976, 6024]),
    ],
)
def test_preview_takes_excerpt_of_long_signal(run_cli, melody, rng, command, expected_region):
    samples = np.tile(melody, 6) + 0.02 * rng.normal(size=6 * len(melody))
    soundfile.write("long.wav", samples, 16000)
    np.save("long.npy", samples)
    fields = run_cli(f"{command} --preview figure.png --json").fields
    assert fields["preview_region"][0] == expected_region
    assert fields.get("n_missing", 80) == 80
    assert np.asarray(Image.open("figure.png")).std() > 5


def test_missing_output_is_usage_error(run_cli, clean_image):
    assert "--output" in run_cli("denoise noisy.png", status=2).stderr


def test_residual_and_float_output_sum_to_input(run_cli, clean_image):
    noisy = np.asarray(Image.open("noisy.png"))
    run_cli("denoise noisy.png -o out.tif --dtype float32 --residual removed.tif")
    denoised = tifffile.imread("out.tif")
    assert denoised.dtype == np.float32
    np.testing.assert_array_equal(denoised, circlet.denoise(noisy))
    np.testing.assert_allclose(denoised + tifffile.imread("removed.tif"), noisy, atol=1e-4)
    assert "128 was added" in run_cli("denoise noisy.png -o out.png --residual removed.png").stderr
    np.testing.assert_allclose(np.asarray(Image.open("removed.png")), noisy - denoised + 128, atol=0.501)


def test_residual_of_audio_survives_replacing_input(run_cli, melody, rng):
    soundfile.write("in.wav", melody + 0.03 * rng.normal(size=len(melody)), 16000)
    noisy, _ = soundfile.read("in.wav")
    run_cli("denoise in.wav -o in.wav --force --dtype float32 --residual removed.wav --reference clean.wav")
    assert soundfile.info("in.wav").subtype == "FLOAT"
    residual, _ = soundfile.read("removed.wav")
    assert 0.02 < residual.std() < 0.04
    np.testing.assert_allclose(soundfile.read("in.wav")[0] + residual, noisy, atol=1e-6)


def test_bitrate_sets_size_of_lossy_audio(run_cli, rng):
    soundfile.write("in.wav", 0.1 * rng.normal(size=(3 * 44100, 2)), 44100)
    for kilobits in (64, 192):
        run_cli(f"denoise in.wav -o {kilobits}.mp3 --sigma 0 --bitrate {kilobits}k")
        assert 8 * Path(f"{kilobits}.mp3").stat().st_size / 3000 == pytest.approx(kilobits, rel=0.15)


def test_skip_existing_writes_only_missing_files(run_cli, clean_image):
    Path("in").mkdir()
    for name in "abc":
        shutil.copy("noisy.png", f"in/{name}.png")
    command = "denoise in -o out --residual removed --skip-existing --sigma 15 --json"
    run_cli(command)
    Path("out/a.png").write_text("finished")
    Path("removed/b.png").write_text("finished")
    Path("out/b.png").unlink()
    assert [fields.get("skipped", False) for fields in run_cli(command).results] == [True, False, True]
    assert Path("out/a.png").read_text() == Path("removed/b.png").read_text() == "finished"
    assert Path("out/b.png").read_bytes() == Path("out/c.png").read_bytes()


@pytest.mark.parametrize("name", ["noisy.png", "clean.wav", "table.csv"])
def test_pipe_gives_same_bytes_as_files(run_cli, clean_image, melody, name):
    np.savetxt("table.csv", melody[:500], header="volts", comments="")
    run_cli(f"denoise {name} -o out/")
    run = run_cli("denoise - -o -", stdin=Path(name).read_bytes())
    assert run.stdout_bytes == Path("out", name).read_bytes()
    assert run.stderr.startswith("- -> -")


def test_pipe_converts_format(run_cli, clean_image):
    run = run_cli("denoise noisy.png -o - --format npy --sigma 0")
    np.testing.assert_array_equal(np.load(io.BytesIO(run.stdout_bytes)), Image.open("noisy.png"))


@pytest.mark.parametrize(
    ("producer", "consumer"),
    [
        ("ffmpeg -v error -i clean.wav -f wav -", "ffmpeg -v error -i - out.flac"),
        ("sox clean.wav -t wav - trim 0", "sox -t wav - out.flac"),
    ],
)
def test_pipe_works_between_other_programs(melody, producer, consumer):
    if not shutil.which(producer.split()[0]):
        pytest.skip(f"needs {producer.split()[0]}")
    stream = None
    for command in (
        producer.split(),
        [sys.executable, *["-m", "circlet", "denoise", "-", "-o", "-", "--sigma", "0"]],
        consumer.split(),
    ):
        stream = subprocess.run(command, input=stream, stdout=subprocess.PIPE, check=True).stdout
    np.testing.assert_array_equal(soundfile.read("out.flac")[0], soundfile.read("clean.wav")[0])


def test_trailing_separator_names_directory(run_cli, clean_image):
    run_cli("denoise noisy.png -o v1.2/ --sigma 0")
    assert Path("v1.2/noisy.png").is_file()


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are arbitrary bytes")
@pytest.mark.parametrize("suffix", [".png", ".tif", ".wav", ".npy", ".csv"])
def test_non_utf8_names_are_read_and_written(run_cli, clean_image, melody, suffix):
    np.savetxt("clean.csv", melody[:500], header="volts", comments="")
    np.save("clean.npy", clean_image)
    tifffile.imwrite("clean.tif", clean_image)
    name = os.fsdecode(b"caf\xe9") + suffix
    Path("clean" + suffix).rename(name)
    assert run_cli(f"denoise {name} -o {name[:4]}/ --sigma 0 --json").fields["input"] == name
    assert Path(name[:4], name).is_file()


@pytest.mark.parametrize("command", ["denoise", "deblur --gaussian 1 --preset fast", "upscale --preset fast"])
def test_missing_pixels_stay_missing(run_cli, clean_image, command):
    missing = np.add.outer(np.arange(48), np.arange(48)) < 20
    blurred = ndimage.gaussian_filter(clean_image[:48, :48].astype(float), 1)
    np.save("in.npy", np.where(missing, np.nan, blurred))
    assert "210 missing" in run_cli(f"{command} in.npy -o out.npy").stderr
    result = np.load("out.npy")
    factor = len(result) // 48
    np.testing.assert_array_equal(np.isnan(result), missing.repeat(factor, 0).repeat(factor, 1))
    assert np.nanmean(np.abs(result[::factor, ::factor] - blurred)) < 10


def test_fill_by_reflection_matches_reflect_padding(rng):
    known = rng.normal(size=(2, 12, 9))
    samples = np.pad(known, [(0, 0), (0, 0), (5, 3)], constant_values=np.nan)
    filled = fill_by_reflection(samples, Axes.from_shape(samples.shape, 0))
    np.testing.assert_array_equal(filled, np.pad(known, [(0, 0), (0, 0), (5, 3)], "reflect"))


def test_further_signals_of_file_are_restored(run_cli, clean_image):
    noisy = np.asarray(Image.open("noisy.png"))
    with tifffile.TiffWriter("in.tif") as writer:
        for page in (noisy, noisy[:40, :50]):
            writer.write(page, metadata=None)
    run_cli("denoise in.tif -o out.tif --sigma 15 --residual removed.tif")
    for index, page in enumerate((noisy, noisy[:40, :50])):
        expected = circlet.denoise(page, 15)
        np.testing.assert_allclose(tifffile.imread("out.tif", key=index), expected.clip(0, 255), atol=0.501)
        np.testing.assert_allclose(tifffile.imread("removed.tif", key=index), page - expected, atol=1e-4)
