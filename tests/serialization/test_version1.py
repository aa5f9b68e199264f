"""Files that release 0.1.0 wrote must always open, with the same meaning. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.utils.progress import use_progress_reporter

FIXTURE_DIRECTORY = Path(__file__).with_name("version1")
EXPECTED_SCORES = {
    "mixture": -39.422112,
    "mixture-sparse": -19.846539,
    "mixture-free": -24.805923,
    "dictionary": 2.667455,
    "dictionary-period": 2.008492,
    "ksvd": 0.842429,
}
PROBE_ROWS = np.sin(np.arange(64.0).reshape(4, 16) ** 2 / 7)
# Small integers with a mean of exactly 0, so that the checkpoints' fingerprints do not depend on rounding.
HALF_IMAGE = (np.arange(24 * 12).reshape(24, 12) ** 2 // 29 % 17).astype(float)
IMAGE = np.hstack([HALF_IMAGE, -HALF_IMAGE])

# Each checkpoint is of one of these runs, interrupted by 0.1.0.
ESTIMATOR_FACTORIES = {
    "mixture": lambda: circlet.CirculantMixture(3, (4, 4), max_iter=6, tol=0, random_state=0),
    "dictionary": lambda: circlet.PhaseInvariantDictionary(
        2, patch_shape=(4, 4), n_nonzero=3, max_iter=6, batch_size=None, tol=0, random_state=0
    ),
    "dictionary-minibatch": lambda: circlet.PhaseInvariantDictionary(
        2, patch_shape=(4, 4), n_nonzero=3, max_iter=6, batch_size=64, tol=0, random_state=0
    ),
}


def run_tuning(checkpoint):
    mixture = FIXTURE_DIRECTORY / "mixture.npz"
    return circlet.tune(mixture, IMAGE, sigma=(1.0, 4.0), n_passes=1, n_steps=24, checkpoint=checkpoint)


@pytest.mark.parametrize("name", EXPECTED_SCORES)
def test_load_preserves_estimator_score(name):
    score = circlet.load(FIXTURE_DIRECTORY / f"{name}.npz").score(PROBE_ROWS)
    assert score == pytest.approx(EXPECTED_SCORES[name], abs=1e-5)


def test_load_cascade_denoises(rng):
    clean = np.kron(np.eye(2)[..., None], np.full((12, 12, 24), 10.0))
    restored = circlet.denoise(clean + rng.normal(size=clean.shape), 1.0, model=FIXTURE_DIRECTORY / "cascade.npz")
    assert np.std(restored - clean) < 0.5


def test_save_cascade_keeps_file_keys(tmp_path):
    circlet.save(circlet.load(FIXTURE_DIRECTORY / "cascade.npz"), tmp_path / "cascade.npz")
    with np.load(FIXTURE_DIRECTORY / "cascade.npz") as expected, np.load(tmp_path / "cascade.npz") as actual:
        assert set(actual) == set(expected)


def test_load_audio_cascade_preserves_output():
    chirp = np.sin(np.arange(4000.0) ** 2 / 7000)
    filtered = circlet.denoise(chirp, 0.5, sample_rate=8000, model=FIXTURE_DIRECTORY / "sound-cascade.npz")
    assert np.std(filtered) == pytest.approx(0.3253, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "expected_score"), [("mixture", -38.02334), ("dictionary", 4.64228), ("dictionary-minibatch", 4.45975)]
)
def test_fit_resumes_from_checkpoint(tmp_path, name, expected_score):
    """`expected_score` is that of the same run in 0.1.0, without an interruption."""
    checkpoint = Path(shutil.copy(FIXTURE_DIRECTORY / f"checkpoint-{name}.npz", tmp_path))
    estimator = ESTIMATOR_FACTORIES[name]().fit_signals(IMAGE, n_patches=256, checkpoint=checkpoint)
    assert estimator.score(PROBE_ROWS) == pytest.approx(expected_score, rel=1e-3)
    assert not checkpoint.exists()


def test_tune_resumes_from_checkpoint(tmp_path):
    pytest.importorskip("torch")
    steps = []

    def record_steps(items, total, label):
        items = list(items)
        steps.extend(items if label == "tuning" else [])
        return items

    checkpoint = Path(shutil.copy(FIXTURE_DIRECTORY / "checkpoint-tuning.npz", tmp_path))
    with use_progress_reporter(record_steps):
        cascade = run_tuning(checkpoint)
    assert steps == [20, 21, 22, 23]
    assert len(cascade.passes) == 1
