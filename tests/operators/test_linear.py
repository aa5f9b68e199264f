import numpy as np
import pytest
import scipy.sparse.linalg
from PIL import Image
from scipy import ndimage

from circlet.operators.base import BoxConstraint, LeastSquares
from circlet.operators.convolution import Convolution
from circlet.operators.downsampling import Downsampling
from circlet.operators.masking import Masking, cover_with_boxes
from circlet.operators.matrix import MatrixOperator
from circlet.operators.psf import make_gaussian_kernel, shrink_kernel


def make_matrix_operator(rng, dtype, is_complex):
    matrix = rng.normal(size=(20, 36 * np.dtype(dtype).itemsize // 8)).view(dtype) / 6
    return MatrixOperator(scipy.sparse.linalg.aslinearoperator(matrix), (3, 4, 3), 2, is_complex)


OPERATORS = {
    "periodic": lambda rng: Convolution(rng.random((3, 4)) / 6, np.zeros((2, 7, 6), np.float32), True),
    "cropped": lambda rng: Convolution(rng.random((4, 3)) / 6, np.zeros((1, 6, 7), np.float32), False),
    "cropped_1d": lambda rng: Convolution(rng.random(5) / 3, np.zeros((1, 200), np.float32), False),
    "cropped_3d": lambda rng: Convolution(rng.random((1, 2, 1)), np.zeros((1, 2, 2, 2), np.float32), False),
    "downsampling": lambda rng: Downsampling((2, 12, 9), (2, 6, 6), (2.0, 1.5)),
    "downsampling_3d": lambda rng: Downsampling((1, 4, 6, 6), (1, 4, 3, 2), (1.0, 2.0, 3.0)),
    "masking": lambda rng: Masking(rng.random((2, 5, 6)) < 0.5),
    "real_matrix": lambda rng: make_matrix_operator(rng, float, False),
    "real_matrix_complex_signal": lambda rng: make_matrix_operator(rng, float, True),
    "complex_matrix": lambda rng: make_matrix_operator(rng, complex, True),
    "complex_matrix_real_signal": lambda rng: make_matrix_operator(rng, complex, False),
}


def draw_planes_and_measurement(rng, operator):
    planes, other = rng.standard_normal((2, *operator.input_shape), np.float32)
    measurement = operator.apply_forward(other)
    return planes, measurement + rng.standard_normal(measurement.shape, np.float32)


@pytest.mark.parametrize("name", OPERATORS)
def test_apply_adjoint_satisfies_inner_product_identity(rng, name):
    operator = OPERATORS[name](rng)
    planes, measurement = draw_planes_and_measurement(rng, operator)
    expected = np.vdot(operator.apply_forward(planes), measurement).real
    assert np.vdot(planes, operator.apply_adjoint(measurement)) == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", OPERATORS)
def test_least_squares_prox_matches_dense_solution(rng, name):
    operator = OPERATORS[name](rng)
    planes, measurement = draw_planes_and_measurement(rng, operator)
    units = np.eye(planes.size, dtype=np.float32).reshape(-1, *planes.shape)
    matrix = np.transpose([operator.apply_forward(unit).ravel() for unit in units])
    normal_matrix = (matrix.conj().T @ matrix).real + 0.5 * np.eye(planes.size)
    expected = np.linalg.solve(normal_matrix, (matrix.conj().T @ measurement.ravel()).real + 0.5 * planes.ravel())
    actual = LeastSquares(operator, measurement, 2.0, planes).apply_prox(planes, 2.0)
    assert np.linalg.norm(actual.ravel() - expected) < 0.06 * np.linalg.norm(expected - planes.ravel())


def test_convolution_matches_scipy(rng):
    kernel = rng.random((4, 5))
    image = rng.standard_normal((1, 9, 8), np.float32)
    actual = Convolution(kernel, image, True).apply_forward(image)
    np.testing.assert_allclose(actual[0], ndimage.convolve(image[0], kernel, mode="wrap"), atol=1e-5)


def test_downsampling_matches_pillow_and_projects_exactly(rng):
    image = rng.standard_normal((1, 240, 150), np.float32)
    operator = Downsampling(image.shape, (1, 120, 50), (2.0, 3.0))
    expected = np.asarray(Image.fromarray(image[0]).resize((50, 120), Image.BICUBIC))[None]
    np.testing.assert_allclose(operator.apply_forward(image), expected, atol=1e-5)
    projected = operator.apply_prox(np.zeros_like(image), expected, 0.0)
    np.testing.assert_allclose(operator.apply_forward(projected), expected, atol=1e-5)


def test_box_constraint_projects():
    constraint = BoxConstraint(np.array([-3.0, 0.5, 9.0, 2.0]), np.array([0, 0, 0, 1.0]), np.ones(4))
    np.testing.assert_array_equal(constraint.build_initial_estimate(), [0, 0.5, 1, 1])


def test_shrink_kernel_scales_gaussian_width():
    actual = shrink_kernel(make_gaussian_kernel(4), 0.5)
    np.testing.assert_allclose(actual, np.pad(make_gaussian_kernel(2), 8), atol=2e-3)


@pytest.mark.parametrize("shape", [(301, 403), (40, 70, 90)])
def test_cover_with_boxes_covers_each_true_sample_once_and_little_else(rng, shape):
    mask = np.zeros(shape, bool)
    mask[tuple(rng.integers(0, length, 6) for length in shape)] = True
    mask[tuple(np.linspace(0, length - 1, 500).astype(int) for length in shape)] = True
    counts = np.zeros(shape, int)
    for core, _ in cover_with_boxes(mask, 4, 10_000):
        counts[core] += 1
    assert counts.max() == 1
    assert counts[mask].all()
    assert counts.mean() < 0.35
