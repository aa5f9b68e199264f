"""Undersampled MRI: recover a complex image from 20% of its Fourier coefficients.

Run ``python examples/mri.py``; it writes mri.png to the current directory.
"""

import gzip

import numpy as np
import scipy.fft
from matplotlib import cbook
from PIL import Image
from scipy.sparse.linalg import LinearOperator

import circlet


def build_operator(shape: tuple[int, int], fraction: float = 0.2, seed: int = 0) -> LinearOperator:
    """Return the Fourier transform at random frequencies, whose density falls with the distance from the center."""
    radii = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij")).ravel()
    priorities = np.random.default_rng(seed).random(radii.size) * radii**2.5
    indices = np.argsort(priorities)[: round(fraction * radii.size)]

    def apply_forward(image: np.ndarray) -> np.ndarray:
        return scipy.fft.fft2(image.reshape(shape), norm="ortho").ravel()[indices]

    def apply_adjoint(measurement: np.ndarray) -> np.ndarray:
        spectrum = np.zeros(radii.size, complex)
        spectrum[indices] = measurement
        return scipy.fft.ifft2(spectrum.reshape(shape), norm="ortho").ravel()

    return LinearOperator((len(indices), radii.size), apply_forward, apply_adjoint, dtype=complex)


def add_phase(magnitude: np.ndarray) -> np.ndarray:
    """Multiply by a smooth phase, as an inhomogeneous magnetic field does."""
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, length) for length in magnitude.shape), indexing="ij")
    return magnitude * np.exp(1j * (rows + 1.5 * columns**2))


def load_brain_slice() -> np.ndarray:
    """Return Matplotlib's sample MR image, scaled to 0..255."""
    with gzip.open(cbook.get_sample_data("s1045.ima.gz", asfileobj=False)) as file:
        image = np.frombuffer(file.read(), ">u2").reshape(256, 256)
    return image * (255 / image.max())


if __name__ == "__main__":
    image = add_phase(load_brain_slice())
    operator = build_operator(image.shape)
    noise = np.random.default_rng(0).normal(0, 2, (operator.shape[0], 2)) @ [1, 1j]
    estimate = circlet.reconstruct(operator @ image.ravel() + noise, operator, image.shape)
    print(f"PSNR {10 * np.log10(255**2 / np.mean(np.abs(estimate - image) ** 2)):.1f} dB")
    Image.fromarray(np.abs(np.hstack([image, estimate])).clip(0, 255).astype(np.uint8)).save("mri.png")
