import numpy as np
import pytest

import circlet
from circlet.utils.metrics import compute_psnr

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def denoiser():
    from circlet.torch import Denoiser

    return Denoiser(preset="fast")


@pytest.fixture
def noisy(rng):
    return torch.from_numpy(rng.normal(size=(2, 3, 20, 22)).cumsum(axis=2).astype(np.float32))


@pytest.mark.parametrize("n_channels", [1, 2, 3])
def test_denoiser_matches_quality_of_denoise(denoiser, rng, photo, n_channels):
    clean = np.moveaxis(photo[:64, :64, :n_channels], -1, 0)
    noisy = clean + rng.normal(0, 20, clean.shape)
    axis_keyword = "channel_axis" if n_channels == 3 else "batch_axes"
    expected = compute_psnr(clean, circlet.denoise(noisy, 20, preset="fast", **{axis_keyword: 0}))
    actual = denoiser(torch.from_numpy(noisy)[None] / 255, 20 / 255, physics=None)[0] * 255
    assert compute_psnr(clean, actual.numpy()) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("sigma_shape", [(2,), (2, 1, 20, 22)])
def test_denoiser_gradient_matches_finite_differences(denoiser, rng, noisy, sigma_shape):
    inputs = [noisy.double(), torch.from_numpy(rng.uniform(1, 2, sigma_shape))]
    weights = torch.from_numpy(rng.normal(size=noisy.shape))
    for index, value in enumerate(inputs):

        def compute_loss(value, index=index):
            return (weights * denoiser(*inputs[:index], value, *inputs[index + 1 :])).sum()

        (gradient,) = torch.autograd.grad(compute_loss(leaf := value.clone().requires_grad_()), leaf)
        step = 1e-3 * gradient.sign()
        expected = (compute_loss(value + step) - compute_loss(value - step)) / 2
        assert float((gradient * step).sum()) == pytest.approx(float(expected), rel=0.03)


@pytest.mark.parametrize("shape", [(2,), (2, 1, 1, 1), (2, 3, 20, 22)])
def test_denoiser_accepts_sigma_per_item(denoiser, noisy, shape):
    sigma = torch.tensor([0.0, 2.0]).reshape(2, *[1] * (len(shape) - 1)).expand(shape)
    actual = denoiser(noisy, sigma)
    torch.testing.assert_close(actual[0], noisy[0], rtol=0, atol=0)
    torch.testing.assert_close(actual[1:], denoiser(noisy[1:], 2), rtol=0, atol=1e-3)


def test_denoiser_accepts_complex_input(denoiser, noisy):
    actual = denoiser(torch.complex(noisy[:1], noisy[1:]), 1)
    torch.testing.assert_close(torch.cat([actual.real, actual.imag]), denoiser(noisy, 1))


def test_denoiser_denoises_volume(denoiser):
    noise = torch.randn(1, 1, 12, 14, 16, generator=torch.Generator().manual_seed(0))
    assert denoiser(noise, 1).std() < 0.3


def test_denoiser_is_independent_of_autocast(denoiser, noisy):
    with torch.autocast("cpu"):
        actual = denoiser(noisy, 1)
    torch.testing.assert_close(actual, denoiser(noisy, 1), rtol=0, atol=0)
    assert denoiser(noisy.bfloat16(), 1).dtype == torch.bfloat16


def test_denoiser_stays_on_device_without_float64(denoiser):
    class RejectFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not isinstance(result, torch.Tensor) or result.dtype != torch.float64, function
            return result

    x = torch.zeros(1, 3, 16, 16, device="meta")  # any copy to the host fails on this device
    with RejectFloat64():
        assert denoiser(x, torch.ones_like(x)).is_meta


@pytest.mark.parametrize(
    ("shape", "sigma", "message"),
    [((9, 9), 1, "x must have shape"), ((2, 1, 9, 9), [1, 2, 3], "sigma must be one"), ((1, 1, 9, 9), -1, "negative")],
)
def test_denoiser_rejects_invalid_arguments(denoiser, shape, sigma, message):
    with pytest.raises(ValueError, match=message):
        denoiser(torch.zeros(shape), sigma)


def test_denoiser_rejects_model_that_is_not_differentiable():
    from circlet.torch import Denoiser

    with pytest.raises(ValueError, match="model must be a cascade"):
        Denoiser("self")(torch.zeros(1, 1, 9, 9), 1)
