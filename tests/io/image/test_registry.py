"""Identification, limits and errors, for every image and array format."""

import io
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from circlet.io import registry
from circlet.io.signal_file import FileFormatError, infer_axes, quantize_samples
from circlet.io.stdio import spool_stdin, spool_stdout
from circlet.utils.shell import format_command

SUFFIXES = [".png", ".jpg", ".webp", ".bmp", ".tif", ".avif", ".jxl", ".jp2", ".j2k", ".pgm", ".pfm", ".npy"]
MODULE_BY_SUFFIX = {".fits": "astropy", ".fits.gz": "astropy", ".nii": "nibabel", ".nii.gz": "nibabel"}


@pytest.fixture(name="image_path", params=[*SUFFIXES, *MODULE_BY_SUFFIX])
def create_image_file(request, copy_file, rng):
    pytest.importorskip(MODULE_BY_SUFFIX.get(request.param, "numpy"))
    np.save("source.npy", rng.integers(0, 256, (96, 90), np.uint8))
    copy_file("source.npy", f"a{request.param}")
    return Path(f"a{request.param}")


def test_read_rejects_truncated_file(image_path):
    data = image_path.read_bytes()
    for fraction in (0.02, 0.3, 0.6, 0.95):
        image_path.write_bytes(data[: int(fraction * len(data))])
        with pytest.raises(FileFormatError, match="truncated"):
            registry.read_signal(image_path)


@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("kind", ["imagej", "ome", "pages"])
def test_read_rejects_truncated_stack(rng, kind, fraction):
    path = Path("a.tif")
    stack = rng.integers(0, 256, (6, 60, 70), np.uint8)
    if kind == "pages":
        Image.fromarray(stack[0]).save(path, save_all=True, append_images=list(map(Image.fromarray, stack)))
    else:
        tifffile.imwrite(path, stack, metadata={"axes": "ZYX"}, **{kind: True})
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(FileFormatError, match="truncated"):
        registry.read_signal(path)


def test_spool_stdin_identifies_format(image_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(image_path.read_bytes())))
    with spool_stdin() as path:
        assert registry.get_suffix(path) == registry.get_suffix(image_path)
        assert path.read_bytes() == image_path.read_bytes()
    assert not path.exists()


def test_spool_stdout_copies_file(capsysbinary):
    with spool_stdout(".npy") as path:
        path.write_bytes(b"\0data")
    assert capsysbinary.readouterr().out == b"\0data"


def test_read_rejects_oversized_image_from_header():
    with Path("a.png").open("wb") as file:
        png.write_chunks(file, [(b"IHDR", (10**5).to_bytes(4) * 2 + b"\x08\0\0\0\0"), (b"IEND", b"")])
    Path("a.pgm").write_bytes(b"P5 100000 100000 255\n")
    for name in ("a.png", "a.pgm"):
        with pytest.raises(FileFormatError, match="exceeds the limit"):
            registry.read_signal(Path(name))


def test_read_identifies_contents_under_wrong_suffix(copy_file, pixels):
    Image.fromarray(pixels).save("a.jpg", "PNG")
    assert "is a .png file" in copy_file("a.jpg", "b.png")
    with pytest.raises(FileFormatError, match=r"change its extension to \.png"):
        registry.read_signal(Path("a.jpg").rename("a.wav"))


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [(".fits", "astropy", "astro"), (".nii", "nibabel", "medical"), (".nef", "rawpy", "raw")],
)
def test_missing_extra_gives_install_command(monkeypatch, suffix, module, extra):
    monkeypatch.delitem(sys.modules, f"circlet.io.{registry.get_format_by_suffix(suffix).module_name}", raising=False)
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    Path(f"a{suffix}").write_bytes(b"data")
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .circlet\[{extra}\]"):
        registry.read_signal(Path(f"a{suffix}"))


@pytest.mark.parametrize(
    ("name", "expected"), [("a.NII.GZ", ".NII.GZ"), ("a.b.png", ".png"), ("a.CR2", ".tif"), ("IM0001", "")]
)
def test_get_output_suffix_keeps_writable_suffix(name, expected):
    assert registry.get_output_suffix(Path(name)) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX quoting")
@pytest.mark.parametrize(("name", "prefix"), [("it's $HOME", ""), ("-y", "./"), ("10:30", "./")])
def test_ffmpeg_command_passes_names_literally(name, prefix):
    arguments = shlex.split(registry.format_ffmpeg_command(Path(f"{name}.amr")))
    assert arguments == ["ffmpeg", "-i", f"{prefix}{name}.amr", f"{prefix}{name}.wav"]


def test_format_command_quotes_for_windows():
    assert format_command(["ffmpeg", r"C:\a.m4a", "R&B mix.wav"], windows=True) == r'ffmpeg C:\a.m4a "R&B mix.wav"'


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u2", "i4", "i8", "u8"])
def test_quantize_samples_rounds_and_saturates(dtype):
    limits = np.iinfo(dtype)
    low, middle, high = quantize_samples(np.array([-1e30, 2.6, 1e30], np.float32), dtype).tolist()
    assert (low, middle) == (limits.min, 3)
    assert limits.max * (1 - 1e-15) <= high <= limits.max


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((99,), "X"), ((99, 2), "XC"), ((12, 5000), "CX"), ((64, 64), "YX"), ((64, 64, 3), "YXC"), ((9, 64, 64), "ZYX")],
)
def test_infer_axes_takes_short_outer_axis_for_channels(shape, axes):
    assert infer_axes(shape) == axes


@pytest.mark.skipif(sys.platform != "linux", reason="requires file names that are arbitrary bytes")
def test_round_trip_accepts_non_utf8_file_name(copy_file, read_file, image_path):
    path = image_path.rename(os.fsdecode(b"caf\xe9") + image_path.name)
    copy_file(path, f"b{path}")
    assert read_file(f"b{path}").samples.shape[:2] == (96, 90)
