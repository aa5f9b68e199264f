import numpy as np
import pytest

from circlet.optim.sure import estimate_sure
from circlet.utils.metrics import compute_psnr, compute_snr


def test_metrics_match_closed_forms():
    assert compute_snr([3 + 4j], [3.5 + 4j]) == pytest.approx(20)
    assert compute_psnr(np.uint8([255]), np.uint8([0])) == pytest.approx(0)
    assert compute_psnr([0.5], [0.51], data_range=1) == pytest.approx(40)
    assert (compute_snr([1], [1]), compute_snr([0], [1])) == (np.inf, -np.inf)


def test_estimate_sure_matches_error_of_soft_thresholding(rng):
    def apply_threshold(values):
        return values - values.clip(-1, 1)

    clean = rng.laplace(size=200_000)
    noisy = clean + rng.normal(0, 2, clean.shape)
    probe = rng.normal(0, 2, clean.shape)
    estimate = apply_threshold(noisy)
    risk = estimate_sure(noisy, estimate, apply_threshold(noisy + 0.01 * probe), probe, 0.01)
    assert risk - 2**2 == pytest.approx(np.mean((estimate - clean) ** 2), rel=0.05)
