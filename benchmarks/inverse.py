"""Inverse problems: each task's quality and speed beside its peers."""

import io
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image
from scipy import ndimage, signal
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg
from skimage import restoration

import circlet
from benchmarks.common import add_noise, compute_psnr, compute_snr, print_table, read_images
from circlet.operators.psf import compute_centroid, make_anisotropic_kernel, make_disk_kernel, make_gaussian_kernel
from examples import compressed_sensing, mri, tomography

PRESETS = ("best", "fast")
Images = list[np.ndarray]


def run(data_directory: Path, quick: bool) -> None:
    """Print every table. A quick run takes two images of each set, and smaller large inputs."""
    warnings.filterwarnings("ignore", "kernel does not match")
    for report in (
        report_inpainting, report_exact_kernels, report_model_errors, report_photon_noise, report_blind_deblurring,
        report_upscaling, report_demosaicing, report_reconstruction, report_speed,
    ):  # fmt: skip
        report(data_directory, 2 if quick else None)


def compute_mean_psnr(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    return float(np.mean([compute_psnr(*pair) for pair in zip(expected, actual, strict=True)]))


def read_levin_kernels(data_directory: Path) -> Images:
    return [np.load(path) for path in sorted((data_directory / "kernels").glob("*.npy"))]


def blur_image(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolve with a kernel of odd sides, reflecting at the edges. Trailing axes are channels."""
    kernel = kernel.reshape(kernel.shape + (1,) * (image.ndim - kernel.ndim))
    return signal.fftconvolve(np.pad(image, [(side // 2,) * 2 for side in kernel.shape], "symmetric"), kernel, "valid")


def iter_richardson_lucy(blurred: np.ndarray, kernel: np.ndarray, estimate: np.ndarray) -> Iterator[np.ndarray]:
    while True:
        estimate = estimate * blur_image(blurred / blur_image(estimate, kernel).clip(1e-9), np.flip(kernel))
        yield estimate


def inpaint_with_fsr(image: np.ndarray, missing: np.ndarray) -> np.ndarray:
    result = np.zeros(image.shape, np.uint8)
    cv2.xphoto.inpaint(image.astype(np.uint8), 255 * (~missing).astype(np.uint8), result, cv2.xphoto.INPAINT_FSR_FAST)
    return result


def draw_text_mask(shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape[:2], np.uint8)
    for row in range(24, shape[0], 40):
        cv2.putText(mask, "The quick brown fox " * (1 + shape[1] // 250), (2, row), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 1, 2)
    return mask > 0


def draw_scratch_mask(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    mask = np.zeros(shape[:2], np.uint8)
    for start, stop in np.random.default_rng(seed).integers(0, shape[1::-1], (8, 2, 2)).tolist():
        cv2.line(mask, start, stop, 1, 3)
    return mask > 0


def report_inpainting(data_directory: Path, count: int | None) -> None:
    images = read_images(data_directory, "set12")[:3][:count]
    methods = [partial(circlet.inpaint, preset=preset) for preset in PRESETS]
    methods += [inpaint_with_fsr, restoration.inpaint_biharmonic]
    damages = {
        "30% of pixels": lambda shape, seed: np.random.default_rng(seed).random(shape) < 0.3,
        "80% of pixels": lambda shape, seed: np.random.default_rng(seed).random(shape) < 0.8,
        "Text": lambda shape, _: draw_text_mask(shape),
        "Scratches": draw_scratch_mask,
    }
    rows = []
    for name, draw_mask in damages.items():
        masks = [draw_mask(image.shape, index) for index, image in enumerate(images)]
        damaged = [image * ~mask for image, mask in zip(images, masks, strict=True)]
        rows.append([name, *(compute_mean_psnr(images, list(map(method, damaged, masks))) for method in methods)])
    print_table("Inpainting set12 01-03", ["Missing", *PRESETS, "OpenCV FSR_FAST", "scikit-image biharmonic"], rows)
    volume = tifffile.imread(data_directory / "volumes" / "cells3d_nuclei.tif")[8:24, 64:, 64:].astype(float)
    damaged_volume = np.where(np.arange(len(volume))[:, None, None] == 8, np.nan, volume)
    estimates = (circlet.inpaint(damaged_volume)[8], (volume[7] + volume[9]) / 2)
    print_table("A missing slice, SNR", ["best", "Adjacent slices"], [[compute_snr(volume[8], x) for x in estimates]])


def report_exact_kernels(data_directory: Path, count: int | None) -> None:
    images = read_images(data_directory, "set12")[:7][:count]
    inner = np.s_[16:-16, 16:-16]
    rows = []
    for name, kernels, sigma in (
        ("9x9 box, sigma 2", [np.ones((9, 9)) / 81] * 7, 2),
        ("Levin, sigma 2.55", read_levin_kernels(data_directory), 2.55),
    ):
        blurred = [ndimage.convolve(image, kernel, mode="wrap") for image, kernel in zip(images, kernels, strict=False)]
        noisy = [add_noise(image, sigma, index) for index, image in enumerate(blurred)]
        methods = [partial(circlet.deblur, sigma=sigma, boundary="periodic", preset=preset) for preset in PRESETS]
        methods.append(lambda image, kernel: 255 * restoration.wiener(image / 255, kernel, 0.004))
        scores = [compute_mean_psnr(images, list(map(method, noisy, kernels))) for method in methods]
        crops = [add_noise(image[inner], sigma, index) for index, image in enumerate(blurred)]
        estimates = list(map(partial(circlet.deblur, sigma=sigma), crops, kernels))
        rows.append([name, *scores, compute_mean_psnr([image[inner] for image in images], estimates)])
    print_table("Deblurring set12 01-07", ["Blur", *PRESETS, "scikit-image Wiener", "best, unknown boundary"], rows)


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), float)


def add_highlights(image: np.ndarray) -> np.ndarray:
    scene = image.copy()
    for row, column in np.random.default_rng(0).integers(10, 240, (8, 2)):
        scene[row : row + 3, column : column + 3] = 3000
    return scene


def report_model_errors(data_directory: Path, count: int | None) -> None:
    images = [image[128:384, 128:384] for image in read_images(data_directory, "colour")[:count]]
    gaussian = make_gaussian_kernel(1.5)
    disk = make_disk_kernel(3)
    shake = read_levin_kernels(data_directory)[1]
    cases = [  # the name, the scene, the true kernel, the given kernel and the JPEG quality
        ("Gaussian 50% too wide", np.copy, make_gaussian_kernel(1), gaussian, None),
        ("Disk 50% too wide", np.copy, make_disk_kernel(2), disk, None),
        ("Gaussian for a disk", np.copy, disk, gaussian, None),
        ("Sharp input", np.copy, np.ones((1, 1)), gaussian, None),
        ("Gaussian, JPEG 75", np.copy, gaussian, gaussian, 75),
        ("Shake, JPEG 90", np.copy, shake, shake, 90),
        ("Gaussian, overexposed 1.6 times", lambda image: 1.6 * image, gaussian, gaussian, None),
        ("Shake, point lights", add_highlights, shake, shake, None),
    ]
    rows = []
    for name, build_scene, true_kernel, kernel, quality in cases:
        scores = []
        for index, scene in enumerate(map(build_scene, images)):
            blurred = add_noise(blur_image(scene, true_kernel), 1, index).clip(0, 255).round()
            blurred = blurred if quality is None else compress_jpeg(blurred, quality)
            baseline = next(islice(iter_richardson_lucy(blurred, kernel, blurred), 9, None))
            estimates = (blurred, baseline, circlet.deblur(blurred, kernel, channel_axis=-1))
            scores.append([compute_psnr(scene.clip(0, 255), estimate) for estimate in estimates])
        rows.append([name, *np.mean(scores, axis=0).tolist(), float(np.diff(scores)[:, 1].min())])
    print_table("Deblurring with model errors", ["Case", "Input", "Richardson-Lucy", "deblur", "Least lead"], rows)


def report_photon_noise(data_directory: Path, count: int | None) -> None:
    means = read_images(data_directory, "fluorescence_noise")[::2]
    images = [image[160:352, 160:352] for image in means[:count]]
    # A section that drifts through each scene gives a volume with structure along all axes.
    volumes = [np.stack([image[200 + z : 264 + z, 224:288] for z in range(24)]) for image in means[::3][:count]]
    rows = []
    for name, scenes in (("2-D", images), ("3-D", volumes)):
        kernel = make_gaussian_kernel(1.5, scenes[0].ndim)
        for peak in (30, 300):
            scores = []
            for index, scene in enumerate(255 * scene / scene.max() for scene in scenes):
                rates = blur_image(scene, kernel).clip(0) * peak / 255
                noisy = np.random.default_rng(index).poisson(rates) * 255 / peak
                iterates = (islice(iter_richardson_lucy(noisy, kernel, start), 50) for start in (noisy, 0 * noisy + 1))
                baselines = [max(compute_psnr(scene, estimate) for estimate in estimates) for estimates in iterates]
                scores.append([*baselines, compute_psnr(scene, circlet.deblur(noisy, kernel))])
            rows.append([name, peak, *np.mean(scores, axis=0).tolist()])
    print_table("Photon noise", ["Data", "Peak photons", "RL from the input", "RL from a constant", "deblur"], rows)


def center_kernel(kernel: np.ndarray) -> np.ndarray:
    """Move the centroid to the center, to the nearest sample: a blind method cannot know the shift."""
    return ndimage.shift(np.pad(kernel, 4), np.round(np.array(kernel.shape) // 2 - compute_centroid(kernel)), order=0)


def report_blind_deblurring(data_directory: Path, count: int | None) -> None:
    images = read_images(data_directory, "set12")[:8][:count]
    covariances = [[[4, 0], [0, 1]], [[4, 2], [2, 3]], [[2, -1], [-1, 2]], [[1, 0], [0, 9]]]
    kernel_sets = {
        "Defocus, radius 2 to 5": [make_disk_kernel(radius) for radius in (2, 3, 4, 5)] * 2,
        "Anisotropic Gaussian": [make_anisotropic_kernel(np.array(covariance)) for covariance in covariances] * 2,
        "Levin camera shake": list(map(center_kernel, read_levin_kernels(data_directory))),
    }
    rows = []
    for name, kernels in kernel_sets.items():
        blurred = [add_noise(image, 2, index) for index, image in enumerate(map(blur_image, images, kernels))]
        before = np.array(list(map(compute_psnr, images, blurred)))
        after = np.array(list(map(compute_psnr, images, map(circlet.deblur, blurred))))
        rows.append([name, float(before.mean()), float(after.mean()), float(np.min(after - before))])
    print_table("Blind deblurring of set12 01-08", ["Blur", "Input", "deblur", "Least gain"], rows)
    sharp = read_images(data_directory, "set12")[:count] + read_images(data_directory, "bsd68")[::4][:count]
    unchanged_count = sum(circlet.estimate_blur(image).size == 1 for image in sharp)
    print_table("Sharp images", ["Images", "Unchanged"], [[len(sharp), unchanged_count]])


def resize_plane(plane: np.ndarray, factor: float) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize([round(n * factor) for n in plane.shape[::-1]], Image.BICUBIC))


def report_upscaling(data_directory: Path, count: int | None) -> None:
    weights = np.float32([65.481, 128.553, 24.966]) / 255
    planes = [(16 + image @ weights).round() for image in read_images(data_directory, "set5")[:count]]
    rows = []
    for factor in (2, 3):
        clean = [plane[: len(plane) // factor * factor, : plane.shape[1] // factor * factor] for plane in planes]
        small = [resize_plane(plane, 1 / factor) for plane in clean]
        inner = np.s_[factor:-factor, factor:-factor]
        methods = [*(partial(circlet.upscale, preset=preset) for preset in PRESETS), resize_plane]
        results = [[method(plane, factor)[inner] for plane in small] for method in methods]
        rows.append([factor, *(compute_mean_psnr([plane[inner] for plane in clean], result) for result in results)])
    print_table("Upscaling set5's luminance", ["Factor", *PRESETS, "Pillow bicubic"], rows)


def sample_bayer(image: np.ndarray) -> np.ndarray:
    rows, columns = np.indices(image.shape[:2])
    return image[rows, columns, rows % 2 + columns % 2]


def demosaic_with_vng(mosaic: np.ndarray) -> np.ndarray:
    padded = np.pad(mosaic.round().clip(0, 255).astype(np.uint8), 8, "reflect")
    return cv2.cvtColor(padded, cv2.COLOR_BayerBG2RGB_VNG)[8:-8, 8:-8]


def report_demosaicing(data_directory: Path, count: int | None) -> None:
    images = read_images(data_directory, "colour")[:count]
    methods = [*(partial(circlet.demosaic, preset=preset) for preset in PRESETS), demosaic_with_vng]
    rows = []
    for sigma in (0, 10):
        mosaics = [add_noise(sample_bayer(image), sigma, index) for index, image in enumerate(images)]
        rows.append([sigma, *(compute_mean_psnr(images, list(map(method, mosaics))) for method in methods)])
    print_table("Demosaicing the color set, no options", ["Sigma", *PRESETS, "OpenCV VNG"], rows)


def iter_total_variation(
    measurement: np.ndarray, operator: LinearOperator, shape: tuple[int, int], weights: Sequence[float]
) -> Iterator[np.ndarray]:
    """Yield the minimizer of ``|A x - y|**2 / 2 + weight * TV(x)`` for each weight, by warm-started ADMM."""

    def differentiate(image: np.ndarray) -> np.ndarray:
        return np.array([np.diff(image, axis=axis, append=image.take([-1], axis)) for axis in range(2)])

    def apply_transpose(gradients: np.ndarray) -> np.ndarray:
        return -sum(np.diff(gradients[axis], axis=axis, prepend=0) for axis in range(2)).ravel()

    back_projection = operator.rmatvec(measurement)
    estimate = np.zeros_like(back_projection)
    split, dual = np.zeros((2, 2, *shape), estimate.dtype)
    for index, weight in enumerate(weights):
        penalty = weight / 8

        def apply_normal(x: np.ndarray, penalty: float = penalty) -> np.ndarray:
            return operator.rmatvec(operator.matvec(x)) + penalty * apply_transpose(differentiate(x.reshape(shape)))

        normal_operator = LinearOperator((estimate.size,) * 2, apply_normal, dtype=estimate.dtype)
        for _ in range(25 if index else 50):
            rhs = back_projection + penalty * apply_transpose(split - dual)
            estimate = cg(normal_operator, rhs, estimate, rtol=1e-9, maxiter=5)[0]
            shifted = differentiate(estimate.reshape(shape)) + dual
            split = shifted * (1 - weight / penalty / np.linalg.norm(shifted, axis=0).clip(1e-9)).clip(0)
            dual = shifted - split
        yield estimate.reshape(shape)


def report_reconstruction(data_directory: Path, count: int | None) -> None:
    shape = (256, 256)
    cameraman = read_images(data_directory, "set12")[0].astype(float)
    brain = mri.load_brain_slice()
    problems = [  # the name, the operator, the example's image and set12 01, sigma, and the largest weight of TV
        ("Compressed sensing", compressed_sensing, [compressed_sensing.load_photograph(), cameraman], 2, 1.6),
        ("MRI", mri, [mri.add_phase(brain), mri.add_phase(cameraman)], 2, 3.2),
        ("CT", tomography, [brain, cameraman], 20, 320),
    ]
    rows = []
    for name, example, images, sigma, max_weight in problems:
        operator = aslinearoperator(example.build_operator(shape))
        for label, image in zip(("example", "set12 01"), images[: 1 if count else None], strict=False):
            noise = np.random.default_rng(0).normal(0, sigma, (operator.shape[0], 2))
            measurement = operator @ image.ravel() + noise @ [1, 1j if np.iscomplexobj(image) else 0]
            estimates = [circlet.reconstruct(measurement, operator, shape, preset=preset) for preset in PRESETS]
            estimates += iter_total_variation(measurement, operator, shape, (max_weight / 2 ** np.arange(5)).tolist())
            scores = [float(10 * np.log10(255**2 / np.mean(np.abs(estimate - image) ** 2))) for estimate in estimates]
            rows.append([name, label, *scores[:2], max(scores[2:]), max_weight / 2 ** int(np.argmax(scores[2:]))])
    print_table("Reconstruction, no options", ["Problem", "Image", *PRESETS, "Tuned TV", "Its weight"], rows)


def list_speed_cases(image: np.ndarray) -> dict[str, Callable[..., np.ndarray]]:
    """Return a call of each task on a color `image`."""
    kernel = make_gaussian_kernel(1.5)
    blurred = add_noise(blur_image(image, kernel), 2, 0)
    scattered = np.random.default_rng(0).random(image.shape[:2]) < 0.3
    return {
        "inpaint, 30% of pixels": partial(circlet.inpaint, image, scattered, channel_axis=-1),
        "inpaint, scratches": partial(circlet.inpaint, image, draw_scratch_mask(image.shape), channel_axis=-1),
        "deblur": partial(circlet.deblur, blurred, kernel, channel_axis=-1),
        "upscale by 2": partial(circlet.upscale, image, 2, channel_axis=-1),
        "demosaic": partial(circlet.demosaic, sample_bayer(image)),
    }


def measure_cpu_seconds(call: Callable[..., np.ndarray], preset: str = "best") -> float:
    start = time.process_time()
    call(preset=preset, n_jobs=1)
    return time.process_time() - start


def report_speed(data_directory: Path, count: int | None) -> None:
    photograph = np.tile(read_images(data_directory, "colour")[1], (3, 3, 1))
    for call in list_speed_cases(photograph[:128, :128]).values():
        call()
    shapes = [(400, 624)] if count else [(400, 624), (1280, 1952)]
    cases = [list_speed_cases(photograph[:height, :width]) for height, width in shapes]
    rows = [[name, *(measure_cpu_seconds(calls[name]) for calls in cases), measure_cpu_seconds(call, "fast")]
            for name, call in cases[-1].items()]  # fmt: skip
    sizes = [f"{height * width / 1e6:.2f} megapixels" for height, width in shapes]
    print_table("CPU seconds on a color image", ["Task", *sizes, f"fast, {sizes[-1]}"], rows)
    stack = np.tile(tifffile.imread(data_directory / "volumes" / "cells3d_nuclei.tif"), (3, 2, 2))
    rows = []
    for volume in (stack[:32, :128, :128], stack[:80])[: 1 if count else None]:
        missing = np.random.default_rng(0).random(volume.shape) < 0.3
        rows.append([volume.size / 1e6, measure_cpu_seconds(partial(circlet.inpaint, volume, missing))])
    print_table("Inpainting 30% of a volume", ["Megavoxels", "CPU seconds"], rows)
