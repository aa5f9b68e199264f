"""Locate defects in a texture and in a vibration signal, with no examples of normal data.

Run ``python examples/anomalies.py [OUTPUT.png]``.
"""

import sys

import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure

import circlet


def simulate_fabric(rng: np.random.Generator) -> np.ndarray:
    """Return a weave with a scratch, a spot and a blurred region."""
    y, x = np.indices((192, 192))
    fabric = 120 + 30 * np.sin(0.9 * y) + 30 * np.sin(1.1 * x) + rng.normal(0, 8, y.shape)
    fabric[(np.abs(y - x / 2 - 15) < 1) & (x > 20) & (x < 90)] += 70
    fabric[np.hypot(y - 60, x - 150) < 5] -= 60
    return np.where(np.hypot(y - 140, x - 80) < 18, scipy.ndimage.gaussian_filter(fabric, 1), fabric)


def simulate_vibration(rng: np.random.Generator) -> np.ndarray:
    """Return periodic impacts in noise, with an interval in which the sensor is stuck."""
    time = np.arange(8000)
    vibration = np.exp(-(time % 200) / 25) * np.sin(0.6 * time) + rng.normal(0, 0.05, len(time))
    vibration[5050:5150] = vibration[5050]
    return vibration


def main(output_path: str = "anomalies.png") -> None:
    """Plot both signals with their scores."""
    rng = np.random.default_rng(0)
    fabric = simulate_fabric(rng)
    vibration = simulate_vibration(rng)
    figure = Figure((10, 2.9), layout="constrained")
    axes = figure.subplot_mosaic("ABC;ABD", width_ratios=(1, 1, 1.5))
    axes["A"].imshow(fabric, cmap="gray")
    figure.colorbar(axes["B"].imshow(circlet.score_anomalies(fabric), vmin=0, vmax=12), label="score")
    axes["C"].plot(vibration, linewidth=0.4)
    axes["D"].plot(circlet.score_anomalies(vibration), "C3")
    axes["D"].set(xlabel="sample", ylabel="score")
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
