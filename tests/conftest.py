import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of real recordings and images, or skip the test if it is absent."""
    directory = Path(os.environ.get("CIRCLET_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the data directory; set CIRCLET_DATA")
    return directory


@pytest.fixture
def rng():
    return np.random.default_rng(0)
