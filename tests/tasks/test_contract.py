"""The contract of every public task: any array type gives that type back, and batch items are independent.

A new task is one more entry of `CASES`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import circlet

SAMPLE_RATE = 8000
IMAGE_SHAPE = (32, 38, 3)


def draw_image(rng, shape=IMAGE_SHAPE):
    texture = 10 * rng.normal(size=shape[:2]).cumsum(axis=0)
    return texture.reshape(shape[:2] + (1,) * (len(shape) - 2)) + rng.normal(0, 9, shape)


def draw_gray_image(rng):
    return draw_image(rng, IMAGE_SHAPE[:2])


def draw_audio(rng):
    return np.sin(np.arange(3000) / 5) + np.sin(np.arange(3000) / 8.3) + rng.normal(0, 0.05, 3000)


@cache
def fit_source_models():
    sources = (draw_audio(np.random.default_rng(1)), np.random.default_rng(1).normal(size=3000))
    mixtures = [circlet.CirculantMixture(2, (128,), max_iter=2, random_state=0) for _ in sources]
    return [
        mixture.fit_signals(source, sample_rate=SAMPLE_RATE, n_patches=200)
        for mixture, source in zip(mixtures, sources, strict=True)
    ]


@cache
def fit_image_dictionary():
    dictionary = circlet.PhaseInvariantDictionary(2, patch_shape=(4, 4), n_nonzero=2, max_iter=2, random_state=0)
    return dictionary.fit_signals(draw_gray_image(np.random.default_rng(1)), n_patches=200)


@dataclass(frozen=True)
class Case:
    """``run(signal, **keywords)`` calls a task on a signal from ``draw(rng)``, or on a batch of them."""

    draw: Callable
    run: Callable
    tolerance: float = 0.1  # between array types; tensors run through the reference implementation


COLOR = {"channel_axis": -1, "preset": "fast"}
AUDIO = {"sample_rate": SAMPLE_RATE, "preset": "fast"}
MISSING = np.indices(IMAGE_SHAPE[:2]).sum(axis=0) % 3 == 1
SIGMA_MAP = np.linspace(5, 15, IMAGE_SHAPE[1])[:, None]
CASES = {
    "denoise": Case(draw_image, lambda x, **kw: circlet.denoise(x, 9, channel_axis=-1, **kw)),
    "denoise-sigma-map": Case(draw_image, lambda x, **kw: circlet.denoise(x, SIGMA_MAP, **COLOR, **kw)),
    "denoise-complex": Case(draw_image, lambda x, **kw: circlet.denoise(x * (1 + 2j), 9, **COLOR, **kw)),
    "denoise-volume": Case(draw_image, lambda x, **kw: circlet.denoise(x, 9, channel_axis=False, **kw)),
    "denoise-audio": Case(draw_audio, lambda x, **kw: circlet.denoise(x, **AUDIO, **kw), 1e-4),
    "denoise-time-series": Case(draw_audio, lambda x, **kw: circlet.denoise(x[..., :200], 0.05, **kw), 1e-4),
    "inpaint": Case(draw_image, lambda x, **kw: circlet.inpaint(x, MISSING, **COLOR, **kw)),
    "inpaint-audio": Case(draw_audio, lambda x, **kw: circlet.inpaint(x, [(0.1, 0.105)], **AUDIO, **kw), 1e-4),
    "deblur": Case(draw_image, lambda x, **kw: circlet.deblur(x, np.ones((3, 3)), 9, **COLOR, **kw)),
    "upscale": Case(draw_image, lambda x, **kw: circlet.upscale(x, 2, **COLOR, **kw)),
    "demosaic": Case(draw_gray_image, lambda x, **kw: circlet.demosaic(x, "RGGB", 9, preset="fast", **kw)),
    "declip": Case(draw_audio, lambda x, **kw: circlet.declip(x.clip(-1.5, 1.5), 1.5, **AUDIO, **kw), 1e-4),
    "declick": Case(draw_audio, lambda x, **kw: circlet.declick(x + x * (x > 2.05), **AUDIO, **kw), 1e-4),
    "separate": Case(draw_audio, lambda x, **kw: circlet.separate(x, fit_source_models(), **AUDIO, **kw)[1], 1e-4),
    "approximate": Case(draw_gray_image, lambda x, **kw: circlet.approximate(x, fit_image_dictionary(), **kw), 1e-4),
}
UNSUPPORTED = {("approximate", "torch")}


@cache
def compute_expected(name):
    """Return a read-only batch of two signals, and the results of a separate call for each."""
    rng = np.random.default_rng(0)
    batch = np.array([CASES[name].draw(rng) for _ in range(2)], np.float32)
    batch.flags.writeable = False
    return batch, np.array([CASES[name].run(item) for item in batch])


def convert_array(array, array_type):
    if array_type == "torch":
        return pytest.importorskip("torch").from_numpy(array.copy())
    if array_type == "dask":
        return pytest.importorskip("dask.array").from_array(array, chunks=[2 * n // 3 + 1 for n in array.shape])
    return array


@pytest.mark.parametrize("is_batch", [False, True], ids=["single", "batch"])
@pytest.mark.parametrize("array_type", ["numpy", "dask", "torch"])
@pytest.mark.parametrize("name", CASES)
def test_task_preserves_array_type_and_values(name, array_type, is_batch):
    if (name, array_type) in UNSUPPORTED:
        pytest.xfail(f"{name} does not return {array_type} arrays")
    batch, expected = compute_expected(name)
    signal = convert_array(batch if is_batch else batch[0], array_type)
    result = CASES[name].run(signal, batch_axes=0) if is_batch else CASES[name].run(signal)
    assert type(result) is type(signal)
    actual = np.asarray(result)
    assert actual.dtype in (np.float32, np.complex64)
    tolerance = CASES[name].tolerance if array_type == "torch" else 1e-3
    np.testing.assert_allclose(actual, expected if is_batch else expected[0], rtol=0, atol=tolerance)
    np.testing.assert_array_equal(np.asarray(signal), batch if is_batch else batch[0])


@pytest.mark.parametrize("array_type", ["dask", "torch"])
@pytest.mark.parametrize("axis_keyword", ["channel_axis", "batch_axes"])
def test_blind_denoise_is_independent_of_array_type(rng, photo, array_type, axis_keyword):
    noisy = (photo[20:84, 20:90] + rng.normal(0, 9, (64, 70, 3))).astype(np.float32)
    actual = circlet.denoise(convert_array(noisy, array_type), **{axis_keyword: 2})
    np.testing.assert_allclose(np.asarray(actual), circlet.denoise(noisy, **{axis_keyword: 2}), atol=0.1)


@pytest.mark.parametrize("name", ["denoise", "deblur", "upscale", "inpaint"])
def test_task_is_independent_of_autocast(name):
    torch = pytest.importorskip("torch")
    batch, expected = compute_expected(name)
    with torch.autocast("cpu"):
        actual = CASES[name].run(torch.tensor(batch[0], requires_grad=True))
    np.testing.assert_allclose(actual.numpy(), expected[0], rtol=0, atol=CASES[name].tolerance)
