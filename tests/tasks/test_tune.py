import subprocess
import sys

import numpy as np
import pytest

import circlet
from circlet.utils.progress import use_progress_reporter


@pytest.fixture(scope="module")
def mixture(gray_image):
    return circlet.CirculantMixture(12, patch_shape=(6, 6), boundary="reflect", random_state=0).fit_signals(gray_image)


def test_tune_beats_mixture_and_round_trips_through_file(rng, gray_image, compute_psnr, mixture, tmp_path):
    pytest.importorskip("torch")
    cascade = circlet.tune(mixture, gray_image[:, :110], n_passes=2, n_steps=600, sigma=(15, 30))
    circlet.save(cascade, tmp_path / "cascade.npz")
    held_out = gray_image[:, 110:]
    noisy = held_out + rng.normal(0, 22, held_out.shape)
    result = circlet.denoise(noisy, 22, model=cascade)
    assert compute_psnr(held_out, result) > compute_psnr(held_out, circlet.denoise(noisy, 22, model=mixture))
    np.testing.assert_array_equal(circlet.denoise(noisy, 22, model=tmp_path / "cascade.npz"), result)


def test_tune_color_resumes_in_guided_stage(photo, mixture, tmp_path):
    pytest.importorskip("torch")
    steps = []

    def interrupt_once(items, total, label):
        for item in items:
            steps.extend([item] * (label == "tuning"))
            if len(steps) == 75:
                steps.append(None)
                raise KeyboardInterrupt
            yield item

    def run_tuning():
        return circlet.tune(mixture, photo, channel_axis=-1, n_passes=1, n_steps=50, checkpoint=tmp_path / "saved")

    with use_progress_reporter(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            run_tuning()
        assert len(run_tuning().guided) == 2
    assert steps[76:] == [20, 21, 22, 23, 24]
    assert not list(tmp_path.iterdir())


def test_denoise_imports_neither_torch_nor_sklearn():
    code = "import sys, circlet, numpy; circlet.denoise(numpy.eye(40), 1); print({'torch', 'sklearn'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
