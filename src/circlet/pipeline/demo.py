"""The demonstration, on the two photographs that scikit-learn bundles."""

import itertools
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_sample_image

import circlet
from circlet.pipeline import plotting
from circlet.pipeline.result import FileResult
from circlet.utils.metrics import compute_snr

_MISSING_FRACTION = 0.3
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_CREDIT = "Photographs from Flickr by danielbuechele and vultilion, CC BY 2.0, as bundled with scikit-learn"


def choose_demo_path(force: bool) -> Path:
    """Return circlet-demo.png or, if that exists and `force` is not set, the first unused numbered name."""
    names = itertools.chain(["circlet-demo.png"], (f"circlet-demo-{number}.png" for number in itertools.count(2)))
    return next(path for path in map(Path, names) if force or not path.exists())


def run_demo(output_path: Path, result: FileResult) -> None:
    """Learn generators from one photograph, inpaint another with them, and save a figure at `output_path`."""
    training_image, clean = (load_sample_image(name) @ _LUMA_WEIGHTS for name in ("china.jpg", "flower.jpg"))
    missing = np.random.default_rng(0).random(clean.shape) < _MISSING_FRACTION
    damaged = np.where(missing, 0, clean)
    start_time = time.monotonic()
    model = circlet.PhaseInvariantDictionary(12, patch_shape=(8, 8), random_state=0).fit_signals(training_image)
    filled = circlet.inpaint(damaged, missing, model=model)
    snr_before = compute_snr(clean, damaged)
    snr = compute_snr(clean, filled)
    generators = model.generators_
    images = {f"{_MISSING_FRACTION:.0%} missing: {snr_before:.1f} dB": damaged, f"filled: {snr:.1f} dB": filled}
    plotting.save_figure(plotting.plot_demo(images, generators, _CREDIT), output_path)
    result.add(f"Learned {len(generators)} generators of 8x8 ({generators.size} numbers) from one photograph.")
    result.add(f"Filled {_MISSING_FRACTION:.0%} missing pixels in another: SNR {snr_before:.1f} dB -> {snr:.1f} dB.")
    result.add(f"Saved {output_path}.", output=output_path)
    result.add(snr_before=snr_before, snr=snr, seconds=time.monotonic() - start_time)
