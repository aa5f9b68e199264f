import io
import warnings

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal

import circlet
from circlet.operators.psf import make_anisotropic_kernel, make_disk_kernel, make_gaussian_kernel

SHAKE = np.zeros((11, 11))
SHAKE[[1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 6, 5], [2, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 9]] = 1 / 12


def blur_image(image, kernel):
    return signal.fftconvolve(np.pad(image, [(side // 2,) * 2 for side in kernel.shape], "symmetric"), kernel, "valid")


def run_richardson_lucy(blurred, kernel, n_iterations=10):
    """Return all iterates."""
    iterates = [blurred.clip(0)]
    for _ in range(n_iterations):
        ratio = iterates[0] / blur_image(iterates[-1], kernel).clip(1e-9)
        iterates.append(iterates[-1] * blur_image(ratio, np.flip(kernel)))
    return iterates


@pytest.mark.parametrize("shape", [(3, 3), (4, 6), (1, 5)])
@pytest.mark.parametrize("boundary", ["periodic", "unknown"])
def test_deblur_follows_scipy_kernel_origin(rng, gray_image, compute_psnr, shape, boundary):
    kernel = rng.random(shape) ** 4
    kernel /= kernel.sum()
    blurred = ndimage.convolve(gray_image, kernel, mode="wrap") + rng.normal(0, 1, gray_image.shape)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = circlet.deblur(blurred, kernel, boundary=boundary)
    assert compute_psnr(gray_image[4:-4, 4:-4], result[4:-4, 4:-4]) > max(30, compute_psnr(gray_image, blurred) + 5)


def test_deblur_with_unknown_boundary_does_not_ring(rng, gray_image, compute_psnr):
    kernel = make_disk_kernel(3)
    crop = np.s_[16:-16, 16:-16]
    clean = gray_image[crop]
    noise = rng.normal(0, 2, clean.shape)
    unknown = circlet.deblur(ndimage.convolve(gray_image, kernel)[crop] + noise, kernel, 2)
    periodic = circlet.deblur(ndimage.convolve(clean, kernel, mode="wrap") + noise, kernel, 2, "periodic")
    assert compute_psnr(clean, unknown) > compute_psnr(clean, periodic) - 0.5


@pytest.mark.parametrize(
    ("true_kernel", "kernel"),
    [
        (make_gaussian_kernel(1), make_gaussian_kernel(1.5)),
        (make_disk_kernel(3), make_gaussian_kernel(1.5)),
        (np.ones((1, 1)), make_gaussian_kernel(1.5)),
    ],
)
def test_deblur_corrects_wrong_kernel(rng, gray_image, compute_psnr, true_kernel, kernel):
    blurred = blur_image(gray_image, true_kernel) + rng.normal(0, 1, gray_image.shape)
    with pytest.warns(UserWarning, match="kernel"):
        actual = compute_psnr(gray_image, circlet.deblur(blurred, kernel, preset="fast"))
    assert actual > compute_psnr(gray_image, run_richardson_lucy(blurred, kernel)[-1]) + 1
    assert actual > compute_psnr(gray_image, circlet.deblur(blurred, kernel, trust_kernel=True, preset="fast")) + 1


@pytest.mark.parametrize("quality", [75])
def test_deblur_treats_jpeg_artifacts_as_noise(gray_image, compute_psnr, quality):
    file = io.BytesIO()
    Image.fromarray(blur_image(gray_image, SHAKE).round().astype(np.uint8)).save(file, "JPEG", quality=quality)
    blurred = np.asarray(Image.open(file), float)
    expected = compute_psnr(gray_image, run_richardson_lucy(blurred, SHAKE)[-1])
    assert compute_psnr(gray_image, circlet.deblur(blurred, SHAKE, preset="fast")) > expected + 1


@pytest.mark.parametrize("kernel", [make_gaussian_kernel(1.5), SHAKE])
@pytest.mark.parametrize(("gain", "highlight"), [(1.5, 0), (0.8, 5000)])
def test_deblur_does_not_ring_around_saturation(rng, gray_image, compute_psnr, kernel, gain, highlight):
    scene = gain * gray_image[32:, :128]
    for row, column in rng.integers(10, 118, (4, 2)):
        scene[row : row + 3, column : column + 3] += highlight
    blurred = (blur_image(scene, kernel) + rng.normal(0, 1, scene.shape)).clip(0, 255).round()
    expected = compute_psnr(scene.clip(0, 255), run_richardson_lucy(blurred, kernel)[-1].clip(0, 255))
    assert compute_psnr(scene.clip(0, 255), circlet.deblur(blurred, kernel, preset="fast").clip(0, 255)) > expected


@pytest.mark.parametrize(("shape", "sigma"), [((96, 96), None), ((96, 96), 2), ((20, 40, 40), None)])
def test_deblur_preserves_flux_of_beads(rng, shape, sigma):
    beads = np.full(shape, 2.0)
    beads[tuple(rng.integers(6, length - 6, 10) for length in shape)] += rng.uniform(2000, 20000, 10)
    kernel = make_gaussian_kernel(1.5, len(shape))
    counts = rng.poisson(blur_image(beads, kernel))
    result = circlet.deblur(counts, kernel, sigma, preset="fast")
    assert result.min() >= 0
    assert result.sum() == pytest.approx(counts.sum(), rel=0.1)
    assert result.max() > 2 * counts.max()


def test_deblur_with_photon_noise_beats_best_richardson_lucy_iterate(rng, gray_image, compute_psnr):
    scene = 255 * (1 - gray_image / 255) ** 2
    kernel = make_gaussian_kernel(1.5)
    blurred = 4 * rng.poisson(blur_image(scene, kernel) / 4)
    expected = max(compute_psnr(scene, iterate) for iterate in run_richardson_lucy(blurred, kernel))
    actual = circlet.deblur(blurred + 100, kernel, preset="fast") - 100
    assert compute_psnr(scene, actual) > expected + 1


def test_deblur_nonnegative_overrides_sign_of_data():
    blurred = ndimage.gaussian_filter(np.pad(np.full((2, 2), 100.0), 15), 1.5)
    assert circlet.deblur(blurred, make_gaussian_kernel(1.5), 1, nonnegative=False).min() < 0
    assert circlet.deblur(blurred - 0.01, make_gaussian_kernel(1.5), 1, nonnegative=True).min() == 0


def test_deblur_accepts_kernel_that_requires_grad(gray_image):
    torch = pytest.importorskip("torch")
    image = ndimage.uniform_filter(gray_image[:32, :32], 3)
    actual = circlet.deblur(image, torch.ones((3, 3), requires_grad=True), 2, preset="fast")
    np.testing.assert_array_equal(actual, circlet.deblur(image, np.ones((3, 3)), 2, preset="fast"))


@pytest.mark.parametrize("kernel", [make_anisotropic_kernel(np.array([[4, 1.5], [1.5, 2]])), SHAKE])
def test_deblur_without_kernel_improves_psnr(rng, gray_image, compute_psnr, kernel):
    blurred = blur_image(gray_image, kernel) + rng.normal(0, 1, gray_image.shape)
    assert compute_psnr(gray_image, circlet.deblur(blurred, preset="fast")) > compute_psnr(gray_image, blurred) + 1.5


def test_deblur_without_kernel_keeps_sharp_image(color_image):
    np.testing.assert_array_equal(circlet.deblur(color_image[:110], channel_axis=-1), color_image[:110])


def test_estimate_blur_returns_kernel_per_batch_item(rng, gray_image):
    sharp = gray_image[70:, :90]
    blurred = blur_image(sharp, make_disk_kernel(3)) + rng.normal(0, 1, sharp.shape)
    kernels = circlet.estimate_blur(np.stack([sharp, blurred]), batch_axes=0)
    assert kernels[0, kernels.shape[1] // 2, kernels.shape[2] // 2] == 1
    assert kernels[1].max() == pytest.approx(1 / (9 * np.pi), rel=0.15)
