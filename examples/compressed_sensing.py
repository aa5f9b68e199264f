"""Compressed sensing: recover a photograph from 20% as many random projections as it has pixels.

Run ``python examples/compressed_sensing.py``; it writes compressed_sensing.png to the current directory.
"""

import numpy as np
import scipy.fft
from PIL import Image
from scipy.sparse.linalg import LinearOperator
from sklearn.datasets import load_sample_image

import circlet


def build_operator(shape: tuple[int, int], fraction: float = 0.2, seed: int = 0) -> LinearOperator:
    """Return random rows of the DCT of the pixels with random signs: a fast stand-in for a Gaussian matrix."""
    rng = np.random.default_rng(seed)
    size = shape[0] * shape[1]
    signs = rng.choice([-1.0, 1.0], size)
    rows = rng.permutation(size)[: round(fraction * size)]

    def apply_forward(image: np.ndarray) -> np.ndarray:
        return scipy.fft.dct(signs * image, norm="ortho")[rows]

    def apply_adjoint(measurement: np.ndarray) -> np.ndarray:
        coefficients = np.zeros(size)
        coefficients[rows] = measurement
        return signs * scipy.fft.idct(coefficients, norm="ortho")

    return LinearOperator((len(rows), size), apply_forward, apply_adjoint, dtype=float)


def load_photograph() -> np.ndarray:
    """Return a gray crop of scikit-learn's sample photograph."""
    return load_sample_image("flower.jpg")[100:356, 190:446].mean(axis=-1)


if __name__ == "__main__":
    image = load_photograph()
    operator = build_operator(image.shape)
    measurement = operator @ image.ravel() + np.random.default_rng(0).normal(0, 2, operator.shape[0])
    estimate = circlet.reconstruct(measurement, operator, image.shape)
    print(f"PSNR {10 * np.log10(255**2 / np.mean((estimate - image) ** 2)):.1f} dB")
    Image.fromarray(np.hstack([image, estimate]).clip(0, 255).astype(np.uint8)).save("compressed_sensing.png")
