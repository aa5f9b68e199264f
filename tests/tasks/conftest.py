import numpy as np
import pytest
from sklearn.datasets import load_sample_image

from circlet.utils import metrics


@pytest.fixture(scope="session")
def photo():
    """A 160x192 color crop with sky, edges and texture, in 0..255."""
    large = load_sample_image("china.jpg")[20:340, 100:484].astype(np.float64)
    small = large.reshape(160, 2, 192, 2, 3).mean(axis=(1, 3))
    small.flags.writeable = False
    return small


@pytest.fixture(scope="session")
def gray_image(photo):
    return photo[..., 1]


@pytest.fixture(scope="session")
def compute_psnr():
    return metrics.compute_psnr
