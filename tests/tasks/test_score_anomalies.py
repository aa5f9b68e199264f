import numpy as np
import pytest
import scipy.ndimage
from sklearn.metrics import roc_auc_score

import circlet
from circlet.tiling import plan


def make_texture(rng, shape=(128, 128)):
    y, x = np.indices(shape)
    grain = scipy.ndimage.gaussian_filter(rng.normal(0, 20, shape), 0.7)
    return 120 + 30 * np.sin(y * 0.9) + 30 * np.sin(x * 1.1) + grain


def make_pulse_train(rng, n_samples=6000):
    impulses = np.zeros(n_samples)
    impulses[np.arange(50, n_samples - 50, 150) + rng.integers(-15, 15)] = 20
    return scipy.ndimage.gaussian_filter1d(impulses, 3) + rng.normal(0, 0.05, n_samples)


def add_defect(image, defect):
    y, x = np.indices(image.shape) - np.array([70, 50])[:, None, None]
    mask, replacement = {
        "scratch": ((np.abs(y - x) < 2) & (np.abs(x) < 25), image + 70),
        "spot": (np.hypot(y, x) < 6, image - 70),
        "missing thread": (np.abs(y) < 3, 120 + 30 * np.sin(x * 1.1)),
        "blur": (np.hypot(y, x) < 16, scipy.ndimage.gaussian_filter(image, 1.2)),
    }[defect]
    return np.where(mask, replacement, image), mask


@pytest.mark.parametrize("model_kind", ["self", "examples", "mixture"])
def test_score_anomalies_finds_texture_defects(rng, model_kind):
    model = "self" if model_kind == "self" else [make_texture(rng), make_texture(rng, (60, 90))]
    if model_kind == "mixture":
        model = circlet.CirculantMixture(4, (8, 8), random_state=0).fit_signals(model, n_patches=3000)
    texture = make_texture(rng)
    assert circlet.score_anomalies(texture, model).max() < 6
    for defect in "scratch", "spot", "missing thread", "blur":
        image, mask = add_defect(texture, defect)
        assert roc_auc_score(mask.ravel(), circlet.score_anomalies(image, model).ravel()) > 0.95, defect


def test_score_anomalies_treats_recurring_pulses_as_normal(rng):
    signal = make_pulse_train(rng)
    signal[3000:3150] *= -1
    scores = circlet.score_anomalies(signal)
    assert scores[3000:3150].max() > 6 > np.r_[scores[:2200], scores[4000:]].max()


def test_score_anomalies_flags_signal_that_differs_everywhere_from_model(rng):
    example = make_texture(rng)
    blurred = scipy.ndimage.gaussian_filter(make_texture(rng), 1)
    mixture = circlet.CirculantMixture(2, (8, 8), boundary="reflect", random_state=0).fit_signals(example)
    assert np.median(circlet.score_anomalies(blurred)) < 2
    assert np.median(circlet.score_anomalies(blurred, example)) > 6
    assert np.median(circlet.score_anomalies(blurred, mixture)) > 2


def test_score_anomalies_is_invariant_to_units_and_axis_order(rng):
    image = np.stack([add_defect(make_texture(rng), "spot")[0], make_texture(rng)], axis=-1)
    expected = circlet.score_anomalies(image, channel_axis=-1)
    assert (expected.shape, expected.dtype) == ((128, 128), np.float32)
    batch = np.moveaxis(np.stack([image * 1e-9, image + 1e6]), -1, 0)
    scores = circlet.score_anomalies(batch, channel_axis=0, batch_axes=1)
    np.testing.assert_allclose(scores, [expected, expected], atol=0.01)
    scores = circlet.score_anomalies(batch, batch[:, 1], channel_axis=0, batch_axes=1)
    assert scores[0].min() > 100 > scores[1].max()


@pytest.mark.parametrize("shape", [(20_001,), (500, 90)])
def test_score_anomalies_tiled_matches_untiled(rng, monkeypatch, shape):
    signal = rng.normal(size=shape)
    expected = circlet.score_anomalies(signal)
    tile_shapes = []
    monkeypatch.setattr(
        plan.TilePlan, "select_tile_shape", lambda *_: tile_shapes.append(1) or (shape[0] // 3, *shape[1:])
    )
    np.testing.assert_allclose(circlet.score_anomalies(signal), expected, atol=1e-3)
    assert tile_shapes


def test_score_anomalies_returns_the_input_array_type(rng):
    dask_array = pytest.importorskip("dask.array")
    torch = pytest.importorskip("torch")
    signal = make_pulse_train(rng)
    expected = circlet.score_anomalies(signal)
    np.testing.assert_allclose(
        circlet.score_anomalies(dask_array.from_array(signal, 1000)).compute(), expected, atol=1e-3
    )
    np.testing.assert_allclose(circlet.score_anomalies(torch.tensor(signal)).numpy(), expected, atol=1e-3)


def test_score_anomalies_ignores_missing_samples(rng):
    signal = make_pulse_train(rng)
    signal[1000:1300] = np.nan
    signal[rng.integers(6000, size=10)] = np.nan
    signal[4000:4100] = 0
    scores = circlet.score_anomalies(signal)
    np.testing.assert_array_equal(np.isnan(scores), np.isnan(signal))
    assert 4000 <= np.nanargmax(scores) < 4100
    assert np.nanmax(scores[:3000]) < 6


def test_score_anomalies_handles_volumes_and_constant_signals(rng):
    volume = rng.normal(size=(24, 24, 24))
    volume[10:14, 10:14, 10:14] += 4
    assert all(10 <= i < 14 for i in np.unravel_index(circlet.score_anomalies(volume).argmax(), volume.shape))
    constant = np.full(1000, 7, np.uint8)
    np.testing.assert_array_equal(circlet.score_anomalies(constant), 0)
    constant[500] = 8
    assert abs(circlet.score_anomalies(constant, patch_shape=4).argmax() - 500) <= 2


@pytest.mark.parametrize(
    ("signal", "options", "message"),
    [
        (np.ones(20), {}, "fewer than"),
        (np.full(1000, np.nan), {}, "NaN"),
        (np.r_[np.ones(1000), np.inf], {}, "infinity"),
        (np.ones(1000), {"patch_shape": (4, 4)}, "patch_shape"),
        (np.ones(1000), {"model": []}, "empty"),
        (np.ones(1000), {"model": None}, "model"),
        (np.ones(1000), {"model": np.ones((50, 50))}, "axes"),
        (np.ones((1000, 2)), {"model": np.ones((1000, 3)), "channel_axis": 1}, "channels"),
        (np.ones((50, 50)), {"model": "picture"}, "CirculantMixture"),
    ],
)
def test_score_anomalies_error_names_invalid_input(signal, options, message):
    with pytest.raises(ValueError, match=message):
        circlet.score_anomalies(signal, **options)
