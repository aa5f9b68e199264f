from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from circlet.io.masks import broadcast_mask, extract_alpha_mask, read_kernel, read_mask


@pytest.mark.parametrize("style", ["0/1", "0/255", "bits", "red", "erased", "cut-out", "strokes"])
def test_read_mask_accepts_common_styles(read_file, rng, pixels, style):
    missing = rng.random(pixels.shape[:2]) < 0.3
    on = missing * np.uint8(255)
    off = 255 - on
    masks = {
        "0/1": missing.astype(np.uint8),
        "0/255": on,
        "bits": missing,
        "red": np.dstack([on, 0 * on, 0 * on, on | off]),
        "erased": np.dstack([pixels[..., :3], off]),
        "cut-out": np.dstack([0 * on, off]),
        "strokes": np.dstack([0 * on, on]),
    }
    Image.fromarray(masks[style]).save("mask.png")
    Image.fromarray(pixels).save("a.png")
    np.testing.assert_array_equal(broadcast_mask(read_mask(Path("mask.png")), read_file("a.png")), missing[..., None])


@pytest.mark.parametrize("name", ["nodata.tif", "cmyk.tif", "mask.jpg"])
def test_read_mask_ignores_encoding_of_background(name):
    expected = np.zeros((20, 30), bool)
    expected[5:9, 7:21] = True
    image = Image.fromarray(expected * np.uint8(255))
    tifffile.imwrite("nodata.tif", np.asarray(image), extratags=[(42113, "s", 0, "0")])
    image.convert("CMYK").save("cmyk.tif")
    image.save("mask.jpg")
    np.testing.assert_array_equal(read_mask(Path(name)), expected)


@pytest.mark.parametrize("invert", [False, True])
def test_extract_alpha_mask_marks_one_side_and_makes_image_opaque(read_file, pixels, invert):
    is_transparent = pixels[..., 3] < 128
    pixels[..., 3] = np.where(is_transparent, 0, 255)
    Image.fromarray(pixels).save("a.png")
    mask, signal = extract_alpha_mask(read_file("a.png"), invert)
    np.testing.assert_array_equal(mask[..., 0], is_transparent != invert)
    assert (signal.metadata.alpha == 255).all()


def test_read_kernel_normalizes_any_format():
    kernel = np.array([[1, 2, 1], [2, 4, 2], [3, 9, 0], [4, 0, 0]], np.uint8)
    Image.fromarray(kernel).convert("RGB").save("k.png")
    np.save("k.npy", kernel)
    np.savetxt("k.txt", kernel)
    np.savetxt("k.csv", kernel, "%d", ",")
    for path in Path().iterdir():
        np.testing.assert_allclose(read_kernel(path), kernel / kernel.sum())
