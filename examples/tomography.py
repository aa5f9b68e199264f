"""Sparse-view CT: recover a slice from 40 parallel projections.

Run ``python examples/tomography.py``; it writes tomography.png to the current directory.
"""

import gzip

import numpy as np
import scipy.sparse
from matplotlib import cbook
from PIL import Image

import circlet


def build_operator(shape: tuple[int, int], n_views: int = 40) -> scipy.sparse.csr_array:
    """Return the Radon transform as a sparse matrix. Each pixel is split between its two nearest detector bins."""
    rows, columns = np.indices(shape).reshape(2, -1) - (np.array(shape)[:, None] - 1) / 2
    n_bins = int(np.hypot(*shape)) + 2
    pixels = np.tile(np.arange(rows.size), 2)
    views = []
    for angle in np.arange(n_views) * np.pi / n_views:
        bins, fractions = np.divmod(rows * np.sin(angle) + columns * np.cos(angle) + (n_bins - 1) / 2, 1)
        entries = (np.r_[1 - fractions, fractions], (np.r_[bins, bins + 1].astype(int), pixels))
        views.append(scipy.sparse.csr_array(entries, shape=(n_bins, rows.size), dtype=np.float32))
    return scipy.sparse.vstack(views, format="csr")


if __name__ == "__main__":
    with gzip.open(cbook.get_sample_data("s1045.ima.gz", asfileobj=False)) as file:
        image = np.frombuffer(file.read(), ">u2").reshape(256, 256)
    image = image * (255 / image.max())
    operator = build_operator(image.shape)
    sinogram = operator @ image.ravel() + np.random.default_rng(0).normal(0, 20, operator.shape[0])
    estimate = circlet.reconstruct(sinogram, operator, image.shape)
    print(f"PSNR {10 * np.log10(255**2 / np.mean((estimate - image) ** 2)):.1f} dB")
    Image.fromarray(np.hstack([image, estimate]).clip(0, 255).astype(np.uint8)).save("tomography.png")
