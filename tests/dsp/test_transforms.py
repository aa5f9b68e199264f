import numpy as np
import pytest
import scipy.fft

from circlet.dsp.transforms import Transform, view_as_complex, view_as_real

# Dense, separable and FFT implementations, with odd and even lengths.
SHAPES = [(1,), (2,), (7,), (300,), (4, 5), (17, 16), (13, 21), (2, 3, 4), (7, 6, 7), (3, 140)]


def compute_reference_coefficients(patches, boundary):
    function = scipy.fft.fftn if boundary == "periodic" else scipy.fft.dctn
    return function(patches, axes=range(1, patches.ndim), norm="ortho").reshape(len(patches), -1)


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
@pytest.mark.parametrize("shape", SHAPES)
def test_transform_is_orthonormal(shape, boundary):
    transform = Transform(shape, boundary)
    identity = np.eye(transform.size)
    np.testing.assert_allclose(transform.matrix @ transform.matrix.T, identity, atol=1e-12)
    np.testing.assert_allclose(transform.apply_inverse(transform.apply_forward(identity)), identity, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
@pytest.mark.parametrize("shape", SHAPES)
def test_transform_matches_scipy(rng, shape, boundary, dtype):
    patches = rng.normal(size=(3, *shape))
    expected = compute_reference_coefficients(patches, boundary)
    coefficients = Transform(shape, boundary).apply_forward(patches.reshape(3, -1).astype(dtype))
    assert coefficients.dtype == dtype
    np.testing.assert_allclose(coefficients, expected.real - expected.imag, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
@pytest.mark.parametrize("shape", [(1,), (7,), (4, 5), (9, 10)])
def test_complex_transform_matches_scipy(rng, shape, boundary):
    patches = rng.normal(size=(3, *shape)) + 1j * rng.normal(size=(3, *shape))
    transform = Transform(shape, boundary, is_complex=True)
    rows = view_as_real(patches.reshape(3, -1))
    coefficients = transform.apply_forward(rows)
    expected = compute_reference_coefficients(patches, boundary)
    np.testing.assert_allclose(view_as_complex(coefficients), expected, atol=1e-12)
    np.testing.assert_allclose(transform.apply_inverse(coefficients), rows, atol=1e-12)
    np.testing.assert_allclose(transform.average_bins(coefficients**2), np.abs(expected) ** 2 / 2)


@pytest.mark.parametrize("shape", SHAPES)
def test_average_bins_of_squares_is_the_periodogram(rng, shape):
    transform = Transform(shape)
    patch = rng.normal(size=shape)
    periodogram = transform.average_bins(transform.apply_forward(patch.reshape(1, -1))[0] ** 2)
    expected = np.abs(np.fft.fftn(patch, norm="ortho")).ravel() ** 2
    np.testing.assert_allclose(periodogram[transform.bin_indices], expected)
    assert periodogram @ transform.multiplicity == pytest.approx(np.sum(patch**2))
