"""Video denoising against `circlet.denoise` on each frame: quality, flicker, ghosts, time and memory."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image
from scipy import ndimage

import circlet
from benchmarks.common import add_noise, compute_psnr, measure_process, measure_time, print_table
from circlet.pipeline.video import build_temporal_denoiser

SIZE = 192
FRAME_COUNT = 10
OBJECT_SIZE = 32


def run(data_directory: Path, quick: bool) -> None:
    """Print the tables. `quick` uses one image instead of three, and smaller frames for time and memory."""
    paths = sorted((data_directory / "images" / "colour").glob("*.png"))[: 2 if quick else 4]
    images = [np.asarray(Image.open(path).convert("L"), np.float32) for path in paths]
    print_quality(images)
    print_time(images[0], (180, 320) if quick else (360, 640))
    print_memory("160x90" if quick else "320x180")


def iter_scenes(background: np.ndarray, foreground: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name, the clean frames and the scored pixels of each scene."""
    crop = np.s_[160 : 160 + SIZE, 160 : 160 + SIZE]
    static = np.array([background[crop]] * FRAME_COUNT)
    all_pixels = np.ones(static.shape, bool)
    yield "static", static, all_pixels
    shifted = [ndimage.shift(background[:400, :400], (0.7 * index, -2.3 * index)) for index in range(FRAME_COUNT)]
    yield "subpixel pan", np.array([frame[crop] for frame in shifted]), all_pixels
    is_object = np.zeros(static.shape, bool)
    for index in range(FRAME_COUNT):
        is_object[index, 80 : 80 + OBJECT_SIZE, 16 * index : 16 * index + OBJECT_SIZE] = True
    moving = static.copy()
    moving[is_object] = np.tile(foreground[240 : 240 + OBJECT_SIZE, 240 : 240 + OBJECT_SIZE].ravel(), FRAME_COUNT)
    yield "moving object", moving, is_object
    yield "its trail", moving, is_object.any(axis=0) & ~is_object
    yield (
        "a cut at every frame",
        np.array([np.roll(foreground, 97 * i, 1)[crop] for i in range(FRAME_COUNT)]),
        all_pixels,
    )


def compress_frames(frames: np.ndarray, crf: int) -> np.ndarray:
    """Return gray `frames` after H.264 encoding at the quality `crf`."""
    with tempfile.TemporaryFile() as file:
        with av.open(file, "w", "matroska") as container:
            stream = container.add_stream("libx264", 25, {"crf": str(crf), "threads": "1"})
            stream.codec_context.pix_fmt = "gray"
            stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
            for frame in frames.round().clip(0, 255).astype(np.uint8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
            container.mux(stream.encode(None))
        file.seek(0)
        with av.open(file, "r") as container:
            return np.array([frame.to_ndarray()[: frame.height] for frame in container.decode(video=0)], np.float32)


def denoise_temporally(frames: np.ndarray) -> np.ndarray:
    denoiser = build_temporal_denoiser(n_jobs=1)
    return np.array([groups[0][0] for groups in denoiser.denoise_frames([frame[None]] for frame in frames)])


def denoise_separately(frames: np.ndarray) -> np.ndarray:
    return np.array([circlet.denoise(frame, n_jobs=1) for frame in frames])


def print_quality(images: list[np.ndarray]) -> None:
    scores: dict[tuple[str, str], list[list[float]]] = {}
    for seed, (background, foreground) in enumerate(itertools.pairwise(images)):
        for name, clean, is_scored in iter_scenes(background, foreground):
            inputs = {"sigma 20": add_noise(clean, 20, seed)}
            if name in ("static", "subpixel pan"):
                inputs["sigma 10, H.264 at CRF 23"] = compress_frames(add_noise(clean, 10, seed), 23)
            for noise_name, noisy in inputs.items():
                results = [noisy, denoise_separately(noisy), denoise_temporally(noisy)]
                psnrs = [compute_psnr(clean[is_scored], result[is_scored]) for result in results]
                flickers = [float(np.diff(result - clean, axis=0).std()) for result in results[1:]]
                scores.setdefault((name, noise_name), []).append(psnrs + flickers)
    header = ["Scene", "Noise", "Input", "Frame by frame", "Video", "Flicker, frame by frame", "Flicker, video"]
    rows = [[*key, *np.mean(values, axis=0).round(2).tolist()] for key, values in scores.items()]
    print_table("PSNR in dB, and flicker, which is meaningful for a static scene", header, rows)


def print_time(image: np.ndarray, shape: tuple[int, int]) -> None:
    clean = np.array([image[index:, 2 * index :][: shape[0], : shape[1]] for index in range(2 * FRAME_COUNT)])
    noisy = add_noise(clean, 20, 0)
    denoise_temporally(noisy[:2, :64, :64].copy())
    rows = []
    for name, function in (("Frame by frame", denoise_separately), ("Video", denoise_temporally)):
        seconds, _ = measure_time(lambda function=function: function(noisy), repeats=1, warm_up=False)
        rows.append([name, seconds / noisy.size * 1e6])
    print_table(f"Panning {shape[1]}x{shape[0]} gray frames, one thread", ["Method", "Seconds per megapixel"], rows)


def print_memory(size: str) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for duration in (2, 8):
            path = Path(directory, f"{duration}.mp4")
            inputs = f"-f lavfi -i testsrc2=s={size}:r=25,noise=alls=15:allf=t -f lavfi -i anoisesrc -t {duration}"
            subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *inputs.split(), "-crf", "18", path], check=True)
            command = [sys.executable, "-m", "circlet", "denoise", path, "-o", path.with_stem(f"clean{duration}")]
            rows.append([25 * duration, *measure_process(command)])
    print_table(f"circlet denoise, {size} H.264 with AAC", ["Frames", "Seconds", "Peak MB"], rows)
