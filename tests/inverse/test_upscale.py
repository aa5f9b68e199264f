import numpy as np
import pytest
from PIL import Image

import circlet


@pytest.mark.parametrize("factor", [2, 3, 1.5])
def test_upscale_beats_bicubic_interpolation(gray_image, compute_psnr, factor):
    clean = gray_image[:156].astype(np.float32)
    small = Image.fromarray(clean).resize((round(192 / factor), round(156 / factor)), Image.BICUBIC)
    bicubic = small.resize((192, 156), Image.BICUBIC)
    assert compute_psnr(clean, circlet.upscale(np.asarray(small), factor)) > compute_psnr(clean, bicubic) + 0.7


@pytest.mark.parametrize(("factor", "expected_length"), [(1.004, 301), (np.pi, 942), (1.005, 302)])
def test_upscale_applies_exact_factor(factor, expected_length):
    ramp = np.repeat(np.arange(300.0)[:, None] + 0.5, 8, axis=1)
    actual = circlet.upscale(ramp, factor, preset="fast")[:, 4]
    assert len(actual) == expected_length
    np.testing.assert_allclose(actual[30:-30], (np.arange(expected_length)[30:-30] + 0.5) / factor, atol=0.5)
