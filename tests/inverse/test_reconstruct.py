import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

import circlet
from examples import compressed_sensing, mri, tomography


@pytest.fixture(name="image")
def get_image(gray_image):
    return gray_image[16:80, 10:74]


@pytest.mark.parametrize(
    ("operator", "min_gain_db", "sigma"),
    [(compressed_sensing.build_operator((64, 64), 0.3), 12, None), (tomography.build_operator((64, 64), 16), 1.5, 2)],
)
def test_reconstruct_beats_least_squares(rng, image, compute_psnr, operator, min_gain_db, sigma):
    measurement = operator @ image.ravel() + rng.normal(0, 2, operator.shape[0])
    residual = measurement - operator @ np.full(image.size, image.mean())
    baseline = image.mean() + scipy.sparse.linalg.lsqr(operator, residual, iter_lim=30)[0].reshape(image.shape)
    actual = circlet.reconstruct(measurement, operator, image.shape, sigma, preset="fast")
    assert actual.dtype == np.float64
    assert compute_psnr(image, actual) > compute_psnr(image, baseline) + min_gain_db


@pytest.mark.parametrize("real", [False, True])
def test_reconstruct_accepts_complex_operator(image, compute_psnr, real):
    signal = image if real else mri.add_phase(image)
    operator = mri.build_operator(image.shape, 0.3)
    measurement = operator @ signal.ravel()
    actual = circlet.reconstruct(measurement, operator, image.shape, real=real, preset="fast")
    assert np.iscomplexobj(actual) != real
    assert compute_psnr(signal, actual) > compute_psnr(signal, operator.rmatvec(measurement).reshape(image.shape)) + 2


def test_reconstruct_selects_noise_level(rng, image, compute_psnr):
    noisy = image + rng.normal(0, 25, image.shape)
    actual = circlet.reconstruct(noisy, scipy.sparse.eye_array(image.size), image.shape, preset="fast")
    assert compute_psnr(image, actual) > compute_psnr(image, circlet.denoise(noisy, 25, preset="fast")) - 1.5


def test_reconstruct_is_invariant_to_scales(image):
    operator = compressed_sensing.build_operator(image.shape, 0.5)
    expected = circlet.reconstruct(operator @ image.ravel(), operator, image.shape, preset="fast")
    actual = circlet.reconstruct(1e-20 * (operator @ image.ravel()), 1e10 * operator, image.shape, preset="fast")
    np.testing.assert_allclose(1e30 * actual, expected, atol=0.5)


def test_reconstruct_accepts_pylops_operator_and_channels(rng, color_image, compute_psnr):
    pylops = pytest.importorskip("pylops")
    image = color_image[16:64, 10:74]
    operator = pylops.Restriction(image.size, np.flatnonzero(rng.random(image.size) < 0.5))
    actual = circlet.reconstruct(operator @ image.ravel(), operator, image.shape, channel_axis=-1, preset="fast")
    missing = operator.rmatvec(np.ones(operator.shape[0])).reshape(image.shape) == 0
    expected = circlet.inpaint(image, missing, channel_axis=-1, preset="fast")
    assert compute_psnr(image, actual) > compute_psnr(image, expected) - 1


@pytest.mark.parametrize("value", [0.0, 7.0])
@pytest.mark.parametrize("shape", [(1,), (40,), (4, 5), (3, 4, 5)])
def test_reconstruct_recovers_constant(rng, shape, value):
    matrix = rng.normal(size=(10, np.prod(shape)))
    actual = circlet.reconstruct(value * matrix.sum(axis=1), matrix, shape, channel_axis=False)
    np.testing.assert_allclose(actual, np.full(shape, value), atol=1e-3)


@pytest.mark.parametrize(
    ("measurement", "operator", "fragment"),
    [
        (np.ones(5), np.ones((4, 9)), "operator has shape"),
        (np.full(9, np.nan), np.eye(9), "measurement contains NaN"),
        (np.ones(9), np.zeros((9, 9)), "operator maps"),
        (np.ones(9), LinearOperator((9, 9), lambda x: x, dtype=float), "rmatvec"),
        (np.ones(9), LinearOperator((9, 9), lambda x: x, lambda x: 2 * x, dtype=float), "adjoint"),
    ],
)
def test_reconstruct_rejects_invalid_arguments(measurement, operator, fragment):
    with pytest.raises(ValueError, match=fragment):
        circlet.reconstruct(measurement, operator, (3, 3))
