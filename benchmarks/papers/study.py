"""The settings and the report formatting that the experiments share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from benchmarks.common import measure_time

SKLEARN_IMAGES = ("china.jpg", "flower.jpg")  # scikit-learn's photographs, the only ones that plots are made from


@dataclass(frozen=True)
class Study:
    """The directories and the size of one run of the experiments."""

    data_directory: Path
    quick: bool
    output_directory: Path

    @property
    def seeds(self) -> range:
        return range(1 if self.quick else 3)

    def load_photograph(self, name: str) -> np.ndarray:
        """Return one of `SKLEARN_IMAGES` or of ``open_train`` as a 256x256 gray image."""
        if name in SKLEARN_IMAGES:
            image = Image.fromarray(load_sample_image(name))
        else:
            image = Image.open(self.data_directory / "images" / "open_train" / f"{name}.png")
        return np.asarray(ImageOps.fit(image.convert("L"), (256, 256), Image.Resampling.LANCZOS), np.float32)

    def save_figure(self, figure: Figure, name: str, mode: str = "P") -> None:
        """Write a small PNG: with a palette, or gray in mode "L"."""
        canvas = FigureCanvasAgg(figure)
        path = self.output_directory / f"papers-{name}.png"
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        image = image.quantize(method=Image.Quantize.FASTOCTREE) if mode == "P" else image.convert(mode)
        image.save_figure(path, optimize=True)
        print(f"\nPlot: {path}", flush=True)


def time_once(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that `function` takes on one thread, without a warm-up, and its result."""
    return measure_time(function, repeats=1, warm_up=False)


def format_mean_and_range(values: ArrayLike, digits: int = 1) -> str:
    """Format the mean of `values` and their maximum absolute deviation from it."""
    mean = np.mean(values)
    return f"{mean:z,.{digits}f} ± {np.abs(np.subtract(values, mean)).max():,.{digits}f}"
