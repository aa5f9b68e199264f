from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import circlet
from circlet.operators.psf import make_gaussian_kernel
from circlet.tasks import request

TASKS = {
    "inpaint": lambda x, **options: circlet.inpaint(x, np.indices(x.shape).sum(axis=0) % 3 == 1, **options),
    "deblur": lambda x, **options: circlet.deblur(x, make_gaussian_kernel(0.7, x.ndim), nonnegative=False, **options),
    "upscale": lambda x, **options: circlet.upscale(x, 2, **options),
}
IMAGE_TASKS = TASKS | {"demosaic": lambda x, **options: circlet.demosaic(x, sigma=0, **options)}


@pytest.fixture(name="image")
def get_image(gray_image):
    return ndimage.gaussian_filter(gray_image, 0.7)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (30,), (6, 7, 8), (32, 32)])
def test_task_accepts_constant_and_small_signals(task, shape):
    np.testing.assert_allclose(TASKS[task](np.full(shape, 7.0)), 7, atol=1e-3)


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_task_is_equivariant_to_scale_and_offset(image, task):
    crop = image[40:100, 40:100]
    np.testing.assert_allclose(IMAGE_TASKS[task](1e-9 * (crop + 1e4)) * 1e9 - 1e4, IMAGE_TASKS[task](crop), atol=0.05)


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_tiled_result_matches_untiled(image, compute_psnr, monkeypatch, task):
    expected = IMAGE_TASKS[task](image, preset="fast")
    collect_tiles = request.collect_tiles
    monkeypatch.setattr(
        request, "collect_tiles", lambda plan, *sources: collect_tiles(replace(plan, tile_shape=(80, 96)), *sources)
    )
    assert 42 < compute_psnr(expected, IMAGE_TASKS[task](image, preset="fast") + 1e-9) < 200


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_tensor_result_matches_numpy_under_autocast(image, task):
    torch = pytest.importorskip("torch")
    crop = image[40:88, 40:88].astype(np.float32)
    with torch.autocast("cpu"):
        actual = IMAGE_TASKS[task](torch.from_numpy(crop), preset="fast")
    np.testing.assert_allclose(actual.numpy(), IMAGE_TASKS[task](crop, preset="fast"), atol=0.1)


@pytest.mark.parametrize(
    ("call", "fragment"),
    [
        (lambda x: circlet.inpaint(x, np.ones(x.shape, bool)), "every sample"),
        (lambda x: circlet.inpaint(x, np.zeros((9, 8), bool)), "missing has shape"),
        (lambda x: circlet.inpaint(x + np.inf, np.eye(9)), "infinity"),
        (lambda x: circlet.deblur(x, [[1, -1]]), "sums to zero"),
        (lambda x: circlet.deblur(x, [1, 1]), "signal axes"),
        (lambda x: circlet.deblur(x, [[1]], boundary="wrap"), "boundary"),
        (lambda x: circlet.deblur(x[0]), "kernel"),
        (lambda x: circlet.upscale(x, 0.5), "factor"),
    ],
)
def test_task_rejects_invalid_arguments(call, fragment):
    with pytest.raises(ValueError, match=fragment):
        call(np.zeros((9, 9)))


def test_multichannel_dictionary_deblurs_and_upscales(rng, color_image, compute_psnr):
    model = circlet.PhaseInvariantDictionary(12, (6, 6), n_channels=3, random_state=0)
    options = {"model": model.fit_signals(color_image, channel_axis=-1, n_patches=8000), "channel_axis": -1}
    clean = color_image[:64, :64]
    kernel = make_gaussian_kernel(1.2, 2)
    blurred = ndimage.convolve(clean, kernel[..., None]) + rng.normal(0, 1, clean.shape)
    assert compute_psnr(clean, circlet.deblur(blurred, kernel, 1, **options)) > compute_psnr(clean, blurred) + 2
    small = clean.reshape(32, 2, 32, 2, 3).mean(axis=(1, 3))
    nearest = small.repeat(2, 0).repeat(2, 1)
    assert compute_psnr(clean, circlet.upscale(small, 2, **options)) > compute_psnr(clean, nearest) + 0.3
