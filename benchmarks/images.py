"""Denoising of images and volumes: quality on real and synthetic noise, and speed beside the peers."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage

import circlet
from benchmarks.common import add_noise, compute_psnr, measure_process, measure_time, print_table, read_images

PRESETS = ("best", "fast")
THREAD_COUNTS = sorted({1, os.cpu_count() or 1})
DNCNN_WIDTHS = [1, *[64] * 16, 1]
PHOTOGRAPH_SCRIPT = """
import sys, numpy as np, circlet
from PIL import Image
tile = np.asarray(Image.open(sys.argv[1]))
height = int(sys.argv[2])
circlet.denoise(np.tile(tile, (height // 512 + 1, height // 341 + 1, 1))[:height, : height * 3 // 2], channel_axis=-1)
"""

Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # clean, noisy


def run(data_directory: Path, quick: bool) -> None:
    """Print every table. A quick run takes two images of each set."""
    limit = 2 if quick else None
    for report in (report_real_noise, report_white_noise, report_clean_images, report_noise_estimates):
        report(data_directory, limit)
    report_stars(data_directory)
    report_volumes(data_directory)
    report_speed(data_directory)
    report_large_images(data_directory, quick)


def denoise_image(image: np.ndarray, **options: object) -> np.ndarray:
    """Denoise a gray or RGB image."""
    return circlet.denoise(image, channel_axis=-1 if image.ndim == 3 else None, **options)


def compute_mean_psnr(method: Callable[[np.ndarray], np.ndarray], pairs: Pairs) -> float:
    return float(np.mean([compute_psnr(clean, method(noisy)) for clean, noisy in pairs]))


def read_pairs(data_directory: Path, name: str) -> Pairs:
    directory = data_directory / "images" / name
    paths = zip(sorted(directory.glob("*_mean.png")), sorted(directory.glob("*_noisy.png")), strict=True)
    return [
        (np.asarray(Image.open(mean), np.float32), np.asarray(Image.open(noisy), np.float32)) for mean, noisy in paths
    ]


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), np.float32)


def apply_nonlocal_means(image: np.ndarray, strength: float, *window_sizes: int) -> np.ndarray:
    pixels = image.round().clip(0, 255).astype(np.uint8)
    if image.ndim == 3:
        return cv2.fastNlMeansDenoisingColored(pixels[..., ::-1], None, strength, strength, *window_sizes)[..., ::-1]
    return cv2.fastNlMeansDenoising(pixels, None, strength, *window_sizes)


def report_real_noise(data_directory: Path, limit: int | None) -> None:
    jpeg_pairs = [(clean, compress_jpeg(clean, 10)) for clean in read_images(data_directory, "classic5")]
    cases = {
        "camera_noise": (read_pairs(data_directory, "camera_noise"), partial(apply_nonlocal_means, strength=5)),
        "fluorescence_noise": (
            read_pairs(data_directory, "fluorescence_noise"),
            partial(ndimage.gaussian_filter, sigma=1.5),
        ),
        "classic5, JPEG quality 10": (jpeg_pairs, partial(apply_nonlocal_means, strength=9)),
    }
    rows = []
    for name, (pairs, peer) in cases.items():
        methods = [np.asarray, *(partial(denoise_image, preset=preset) for preset in PRESETS), peer]
        rows.append([name, *(compute_mean_psnr(method, pairs[:limit]) for method in methods)])
    print_table("Real noise, no options, PSNR in dB", ["Set", "Input", *PRESETS, "Peer"], rows)


def report_white_noise(data_directory: Path, limit: int | None, sigmas: Sequence[int] = (15, 25, 50)) -> None:
    rows = []
    for name in ("set12", "bsd68", "colour"):
        images = read_images(data_directory, name)[:limit]
        for sigma in sigmas:
            pairs = [(clean, add_noise(clean, sigma, index)) for index, clean in enumerate(images)]
            cases = [{"sigma": sigma}, {}, {"sigma": sigma, "preset": "fast"}]
            rows.append([name, sigma, *(compute_mean_psnr(partial(denoise_image, **case), pairs) for case in cases)])
    print_table("White noise, PSNR in dB", ["Set", "Sigma", "best", "best, blind", "fast"], rows)


def report_clean_images(data_directory: Path, limit: int | None) -> None:
    rows = []
    for name in ("set12", "bsd68", "set5", "colour", "classic5", "train400"):
        scores = [
            compute_psnr(image, denoise_image(image) + 1e-3) for image in read_images(data_directory, name)[:limit]
        ]
        rows.append([name, len(scores), min(scores), float(np.median(scores)), sum(score < 42 for score in scores)])
    print_table("Clean images, no options, PSNR in dB", ["Set", "Images", "Lowest", "Median", "Under 42"], rows)


def report_noise_estimates(data_directory: Path, limit: int | None) -> None:
    rows = []
    for name in ("camera_noise", "fluorescence_noise"):
        ratios = []
        for clean, noisy in read_pairs(data_directory, name)[:limit]:
            level = circlet.estimate_noise(noisy, channel_axis=-1 if noisy.ndim == 3 else None).level
            ratios.append(float(np.sqrt(np.mean(level**2)) / np.std(noisy - clean)))
        rows.append([name, float(np.mean(ratios)), min(ratios), max(ratios)])
    print_table("estimate_noise over the true level", ["Set", "Mean", "Lowest", "Highest"], rows)


def report_stars(data_directory: Path) -> None:
    from astropy.io import fits

    def subtract_background(image: np.ndarray) -> np.ndarray:
        return image - ndimage.percentile_filter(image, 25, 11)

    k_band, h_band = (fits.getdata(data_directory / f"astronomy/gc_2mass_{band}.fits").astype(float) for band in "kh")
    heights = subtract_background(k_band)
    is_confirmed = (h_band == ndimage.maximum_filter(h_band, 3)) & (subtract_background(h_band) > 15)
    is_star = (k_band == ndimage.maximum_filter(k_band, 3)) & (heights > 30) & ndimage.maximum_filter(is_confirmed, 3)
    is_bright = is_star & (heights > 500)
    rows = []
    for preset in PRESETS:
        result = circlet.denoise(k_band, preset=preset)
        retained = (heights + result - k_band)[is_star] / heights[is_star]
        flux_changes = (
            ndimage.uniform_filter(result - k_band, 5)[is_bright] / ndimage.uniform_filter(heights, 5)[is_bright]
        )
        mean_change = result.mean() / k_band.mean() - 1
        rows.append(
            [preset, is_star.sum(), 100 * np.mean(retained < 0.5), 100 * np.abs(flux_changes).max(), 100 * mean_change]
        )
    header = ["Preset", "Stars", "Lose half their peak, %", "Largest flux change of a bright star, %", "Mean, % change"]
    print_table("The Galactic center in 2MASS, no options", header, rows)


def report_volumes(data_directory: Path) -> None:
    stack = tifffile.imread(data_directory / "volumes/cells3d_nuclei.tif").astype(np.float32)
    binned = stack.reshape(16, 2, 64, 2, 64, 2).mean(axis=(1, 3, 5))
    binned *= 255 / binned.max()
    unrelated = np.stack([image[96:160, 96:160] for image in read_images(data_directory, "set12")])
    rows = []
    for name, clean in (("all slices", binned), ("every third slice", binned[::3]), ("unrelated slices", unrelated)):
        inputs = {
            "sigma 25, given": (add_noise(clean, 25, 0), 25),
            "sigma 25, blind": (add_noise(clean, 25, 0), None),
            "Poisson, gain 20, blind": (20.0 * np.random.default_rng(0).poisson(clean / 20), None),
        }
        for noise_name, (noisy, sigma) in inputs.items():
            cases = [{}, {"preset": "fast"}, {"batch_axes": 0}]
            rows.append(
                [name, noise_name, *(compute_psnr(clean, circlet.denoise(noisy, sigma, **case)) for case in cases)]
            )
    print_table(
        "The microscope stack on a 0..255 scale, PSNR in dB", ["Volume", "Noise", *PRESETS, "Slice by slice"], rows
    )


def build_dncnn(thread_count: int) -> Callable[[np.ndarray], object]:
    """Return DnCNN's layers with random weights, on ONNX Runtime. Its time does not depend on the weights."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rng = np.random.default_rng(0)
    nodes = []
    weights = []
    for index, (inputs, outputs) in enumerate(pairwise(DNCNN_WIDTHS)):
        values = rng.normal(0, np.sqrt(2 / (9 * inputs)), (outputs, inputs, 3, 3)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{index}"))
        nodes.append(helper.make_node("Conv", [f"x{index}", f"w{index}"], [f"c{index}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [f"x{index + 1}"]))
    ends = [
        [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [1, 1, 512, 512])] for index in (0, len(weights))
    ]
    graph = helper.make_graph(nodes, "dncnn", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda image: session.run(None, {"x0": image[None, None]})


def report_speed(data_directory: Path) -> None:
    noisy = read_pairs(data_directory, "fluorescence_noise")[0][1]
    rows = []
    for thread_count in THREAD_COUNTS:
        cv2.setNumThreads(thread_count)
        dncnn_seconds, _ = measure_time(partial(build_dncnn(thread_count), noisy), 1, thread_count)
        rows.append(["DnCNN's layers, ONNX Runtime", thread_count, 1e3 * dncnn_seconds, 1.0])
        denoise = partial(circlet.denoise, noisy, n_jobs=thread_count)
        methods = {preset: partial(denoise, preset=preset) for preset in PRESETS}
        methods |= {f"{preset}, sigma given": partial(denoise, 25, preset=preset) for preset in PRESETS}
        methods["OpenCV non-local means, windows 5 and 11"] = partial(apply_nonlocal_means, noisy, 28, 5, 11)
        for name, method in methods.items():
            seconds, _ = measure_time(method, 5, thread_count)
            rows.append([name, thread_count, 1e3 * seconds, dncnn_seconds / seconds])
    print_table("A 512x512 micrograph", ["Method", "Threads", "Milliseconds", "Times DnCNN's speed"], rows)


def report_large_images(data_directory: Path, quick: bool) -> None:
    path = min((data_directory / "images/real_noise").glob("*noisy.png"))
    rows = [
        [1.5 * height**2 / 1e6, *measure_process([sys.executable, "-c", PHOTOGRAPH_SCRIPT, path, height])]
        for height in ((1024,) if quick else (1024, 4000))
    ]
    print_table("A color photograph, no options, as a whole process", ["Megapixels", "Seconds", "Peak MB"], rows)
    volume = np.tile(tifffile.imread(data_directory / "volumes/cells3d_nuclei.tif"), (2, 2, 2))
    rows = [
        [preset, volume.size / 1e6 / measure_time(partial(circlet.denoise, volume, preset=preset), 1)[0]]
        for preset in PRESETS
    ]
    print_table("The stack tiled to 64x256x256, no options, all threads", ["Preset", "Million voxels per second"], rows)
