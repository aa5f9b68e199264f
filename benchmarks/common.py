"""What the benchmarks share: timing, metrics, data and tables."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
from PIL import Image
from threadpoolctl import threadpool_limits

from circlet.data.sampling import draw_patches
from circlet.utils import metrics
from circlet.utils.metrics import compute_snr as compute_snr

Result = TypeVar("Result")

# A child inherits its parent's peak memory, so a small process stands between the benchmark and the command.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_time(
    function: Callable[[], Result], repeats: int = 3, threads: int = 1, warm_up: bool = True
) -> tuple[float, Result]:
    """Return the shortest wall time of `function` in seconds, and its result. BLAS and OpenMP get `threads`."""
    durations = []
    with threadpool_limits(threads):
        if warm_up:
            function()
        for _ in range(repeats):
            start = time.perf_counter()
            result = function()
            durations.append(time.perf_counter() - start)
    return min(durations), result


def measure_process(command: Sequence[object]) -> tuple[float, float]:
    """Return the wall time in seconds and the peak resident memory in MB of a process."""
    arguments = [sys.executable, "-S", "-c", MEASURE_SCRIPT, *map(str, command)]
    seconds, peak = map(float, subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout.split())
    return seconds, peak / 1e6 * (1 if sys.platform == "darwin" else 1024)


def compute_psnr(clean: np.ndarray, estimate: np.ndarray) -> float:
    """Return the PSNR in dB of `estimate`, clipped to 0..255."""
    return metrics.compute_psnr(clean, np.clip(estimate, 0, 255))


def read_images(data_directory: Path, name: str) -> list[np.ndarray]:
    """Return the images of one set, in sorted order, as float32 in 0..255."""
    return [
        np.asarray(Image.open(path), np.float32) for path in sorted((data_directory / "images" / name).glob("*.png"))
    ]


def sample_patches(signals: object, patch_shape: tuple[int, ...], count: int, seed: int = 0) -> np.ndarray:
    """Return `count` random patches as rows; those of images have their mean removed."""
    return draw_patches(signals, patch_shape, count, np.random.default_rng(seed))[0]


def read_music(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the first ten seconds of a piece in mono, and the rest."""
    path = next((data_directory / "audio/music").glob(f"{name}*"))
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return samples[: 10 * sample_rate].mean(1), samples[10 * sample_rate :].mean(1)


def add_noise(clean: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    """Add unclipped Gaussian noise; `seed` is the image's index in its set."""
    return (clean + sigma * np.random.default_rng(seed).normal(size=clean.shape)).astype(np.float32)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to four significant digits."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row), "|", flush=True)
