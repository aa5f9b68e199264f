import numpy as np
import pytest
from sklearn.datasets import load_sample_image


@pytest.fixture(scope="session", name="color_image")
def load_color_image():
    """Return a 160x192 color crop with sky, edges and texture, in 0..255."""
    image = load_sample_image("china.jpg")[20:340, 100:484].reshape(160, 2, 192, 2, 3).mean(axis=(1, 3))
    image.flags.writeable = False
    return image


@pytest.fixture(scope="session", name="gray_image")
def get_gray_image(color_image):
    return color_image[..., 1]


@pytest.fixture(scope="session")
def compute_psnr():
    return lambda expected, actual: 10 * np.log10(255**2 / np.mean(np.abs(np.asarray(actual) - expected) ** 2))
