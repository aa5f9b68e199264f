import numpy as np
import pytest
from scipy import ndimage

import circlet

X_TRANS = np.array(
    [[int(digit) for digit in row] for row in ("110112", "112110", "201021", "112110", "110112", "021201")]
)


def sample_mosaic(image, pattern):
    """Return the mosaic, and the mask of each color."""
    if isinstance(pattern, str):
        pattern = np.reshape(["RGB".index(letter) for letter in pattern], (2, 2))
    rows, columns = np.indices(image.shape[:2])
    masks = pattern[rows % len(pattern), columns % len(pattern)][..., None] == np.arange(3)
    return (image * masks).sum(axis=-1), masks


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG", X_TRANS])
def test_demosaic_keeps_samples_and_beats_linear_interpolation(color_image, compute_psnr, pattern):
    image = color_image[40:121, 20:103]
    mosaic, masks = sample_mosaic(image, pattern)
    linear = ndimage.gaussian_filter(image * masks, (0.6, 0.6, 0)) / ndimage.gaussian_filter(1.0 * masks, (0.6, 0.6, 0))
    actual = circlet.demosaic(mosaic, pattern, 0)
    np.testing.assert_allclose(actual[masks], image[masks], atol=0.01)
    assert compute_psnr(image, actual) > compute_psnr(image, linear) + 3


def test_demosaic_removes_photon_noise_without_white_balance(rng, color_image, compute_psnr):
    image = 255 * (color_image / 255) ** 2.2 * [0.5, 1, 0.7]
    mosaic = 4 * rng.poisson(sample_mosaic(image, "RGGB")[0] / 4)
    actual = circlet.demosaic(mosaic)
    assert compute_psnr(image, actual) > compute_psnr(image, circlet.demosaic(mosaic, sigma=0)) + 2
    np.testing.assert_allclose(actual.mean(axis=(0, 1)), image.mean(axis=(0, 1)), rtol=0.03)


def test_demosaic_accepts_libraw_pattern_and_batches(color_image):
    mosaic = sample_mosaic(color_image[:32, :32], "RGGB")[0]
    actual = circlet.demosaic(np.stack([mosaic, 2 * mosaic]), [[0, 1], [3, 2]], 0, batch_axes=0)
    np.testing.assert_allclose(actual, np.multiply.outer([1, 2], circlet.demosaic(mosaic, "RGGB", 0)), atol=0.01)


@pytest.mark.parametrize(
    ("shape", "pattern"), [((8, 8), "RGB"), ((8, 8), [[0, 1], [1, 1]]), ((8, 8, 3), "RGGB"), ((1, 8), "RGGB")]
)
def test_demosaic_rejects_invalid_pattern_or_shape(shape, pattern):
    with pytest.raises(ValueError, match="pattern"):
        circlet.demosaic(np.zeros(shape), pattern)
