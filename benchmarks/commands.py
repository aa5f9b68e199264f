"""Measure the commands as whole processes: start-up, previews, and each command's time and peak memory."""

import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image
from scipy.signal import resample_poly

from benchmarks.common import measure_process, print_table

CIRCLET = [sys.executable, "-m", "circlet"]
SMALL_FILE_COMMANDS = [
    "demo",
    "learn dictionary images -o dictionary.npz",
    "learn convolutional ecg.csv -o convolutional.npz",
    "learn mixture images -o mixture.npz",
    "learn mixture speaker0.flac -o speaker0.npz",
    "learn mixture speaker1.flac -o speaker1.npz",
    "show mixture.npz -o mixture.png",
    "export dictionary.npz -o dictionary.h",
    "approximate clean.png -m dictionary.npz -o out.png",
    "anomalies clean.png -o out.png",
    "denoise bsd68 -o denoised",
    "inpaint clean.png --mask mask.png -o out.png",
    "deblur clean.png --gaussian 1.5 -o out.png",
    "upscale clean.png -o out.png",
    "denoise stack.tif -o out.tif",
    "denoise ecg.csv -o out.csv",
    "denoise speech.wav -o out.wav",
    "inpaint speech.wav --range 1-1.01 -o out.wav",
    "declip clipped.wav -o out.wav",
    "declick speech.wav -o out.wav",
    "separate speech.wav -m speaker0.npz -m speaker1.npz -o out.wav",
]
PREVIEW_COMMANDS = [
    "denoise noisy.png --preview figure.png",
    "denoise large.jpg --preview figure.png",
    "deblur large.jpg --gaussian 1.5 --preview figure.png",
    "upscale large.jpg --preview figure.png",
    "denoise stack.tif --preview figure.png",
    "denoise long.wav --preview figure.png",
    "denoise ecg.csv --preview figure.png",
]
LARGE_FILE_COMMANDS = [
    "denoise large.jpg -o out.jpg",
    "denoise long.wav -o out.wav",
    "inpaint long.wav --range 10-10.01 -o out.wav",
    "declip long.wav --clip-levels 0.33 -o out.wav",
    "learn mixture many -o mixture.npz",
]


def run(data_directory: Path, quick: bool) -> None:
    """Print all tables. `quick` omits the empty cache, and uses 1 minute and 2 megapixels instead of 60 and 24."""
    data_directory = data_directory.resolve()
    image_shape = (1200, 1700) if quick else (4000, 6000)
    minutes = 1 if quick else 60
    sizes = f"{image_shape[0]}x{image_shape[1]} color, {minutes} min of 48 kHz stereo"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        create_small_inputs(data_directory)
        create_large_inputs(data_directory, image_shape, minutes)
        measure_startup(quick)
        measure_commands(f"Previews: {sizes}", PREVIEW_COMMANDS, repeats=2)
        measure_commands("Small files", SMALL_FILE_COMMANDS, repeats=2)
        measure_commands(f"Large files: {sizes}, 4,000 images", LARGE_FILE_COMMANDS, repeats=1)


def create_small_inputs(data_directory: Path) -> None:
    speakers = sorted((data_directory / "audio/speech/separation").glob("*train*"))
    target_by_name = {
        "clean.png": data_directory / "images/set12/08.png",
        "stack.tif": data_directory / "volumes/cells3d_nuclei.tif",
        "ecg.csv": data_directory / "signals/ecg_mitdb100_360hz.csv",
        "images": data_directory / "images/train400",
        "bsd68": data_directory / "images/bsd68",
        "speaker0.flac": speakers[0],
        "speaker1.flac": speakers[1],
    }
    for name, target in target_by_name.items():
        Path(name).symlink_to(target)
    save_noisy_image(np.asarray(Image.open("clean.png")), "noisy.png")
    Image.fromarray(np.random.default_rng(0).random((512, 512)) < 0.3).save("mask.png")
    speech, sample_rate = soundfile.read(min((data_directory / "audio/speech/test").glob("*.flac")))
    soundfile.write("speech.wav", speech + 0.01 * np.random.default_rng(0).normal(size=len(speech)), sample_rate)
    soundfile.write("clipped.wav", speech.clip(*np.quantile(speech, [0.02, 0.98])), sample_rate)


def create_large_inputs(data_directory: Path, image_shape: tuple[int, int], minutes: int) -> None:
    photograph = np.asarray(Image.open(min((data_directory / "images/colour").glob("*.png"))))
    padding = [(0, image_shape[0] - photograph.shape[0]), (0, image_shape[1] - photograph.shape[1]), (0, 0)]
    save_noisy_image(np.pad(photograph, padding, "symmetric"), "large.jpg")
    music, _ = soundfile.read(data_directory / "audio/music/macleod_vibe_ace_jazz.ogg")
    half_minute = resample_poly(music, 160, 147)[: 30 * 48000]
    rng = np.random.default_rng(0)
    with soundfile.SoundFile("long.wav", "w", 48000, 2) as file:
        for _ in range(2 * minutes):
            file.write(0.5 * half_minute + 0.01 * rng.standard_normal(half_minute.shape, np.float32))
    for index in range(10):
        shutil.copytree(data_directory / "images/train400", f"many/{index}", copy_function=os.symlink)


def save_noisy_image(pixels: np.ndarray, name: str) -> None:
    noise = 10 * np.random.default_rng(0).standard_normal(pixels.shape, np.float32)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(name, quality=98)


def measure_min_seconds(command: list[str], repeats: int) -> float:
    return min(measure_process(command)[0] for _ in range(repeats))


def measure_startup(quick: bool) -> None:
    denoise_command = [*CIRCLET, "denoise", "noisy.png", "-o", "out.png", "--force"]
    rows = []
    for name, command, statement in (
        ("circlet --help", [*CIRCLET, "--help"], "import numpy"),
        ("circlet denoise, 512x512", denoise_command, "import numba, scipy.fft"),
    ):
        circlet_seconds = measure_min_seconds(command, 5)
        baseline_seconds = measure_min_seconds([sys.executable, "-c", statement], 5)
        rows.append((name, circlet_seconds, statement, baseline_seconds, circlet_seconds / baseline_seconds))
    print_table("Start-up", ("Command", "Seconds", "Baseline", "Seconds", "Ratio"), rows)
    if not quick:
        with tempfile.TemporaryDirectory() as cache_directory:
            command = ["env", f"NUMBA_CACHE_DIR={cache_directory}", *denoise_command]
            seconds = [measure_min_seconds(command, 1) for _ in range(2)]
        print_table("With an empty cache", ("First run, s", "Second run, s"), [seconds])


def measure_commands(title: str, commands: list[str], repeats: int) -> None:
    """Print the cost of the last of `repeats` runs of each command; an earlier run may compile."""
    rows = []
    for command in commands:
        costs = [measure_process([*CIRCLET, *command.split(), "--force"]) for _ in range(repeats)]
        rows.append((command, *costs[-1]))
    print_table(title, ("Command", "Seconds", "Peak MB"), rows)
