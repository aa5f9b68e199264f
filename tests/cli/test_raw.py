"""The commands on camera RAW."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.io.image import test_raw


@pytest.fixture(name="expected")
def write_raw_files(rng):
    """Write noisy.dng, and return the noise-free image as LibRaw develops it."""
    scene = np.broadcast_to(np.linspace(1000, 3000, 96)[:, None] * [0.5, 1, 0.6], (72, 96, 3))
    test_raw.write_dng("clean.dng", scene, test_raw.BAYER)
    test_raw.write_dng("noisy.dng", rng.poisson(scene / 20) * 20.0, test_raw.BAYER)
    return test_raw.develop_with_libraw("clean.dng")


def test_denoise_develops_raw_to_tiff(run_cli, expected):
    run_cli("denoise noisy.dng -o out/ --residual removed.tif --preset fast")
    developed = tifffile.imread("out/noisy.tif")
    assert developed.dtype == np.uint16
    assert np.std(developed - expected) < 0.5 * np.std(developed + tifffile.imread("removed.tif") - expected)
    run_cli("denoise noisy.dng --preview figure.png --preset fast")
    assert np.asarray(Image.open("figure.png")).std() > 5


def test_upscale_develops_raw_first(run_cli, expected):
    run_cli("upscale noisy.dng -o out.tif --factor 1.5 --preset fast")
    assert tifffile.imread("out.tif").shape == (108, 144, 3)
    np.testing.assert_allclose(tifffile.imread("out.tif").mean(axis=(0, 1)), expected.mean(axis=(0, 1)), rtol=0.02)
