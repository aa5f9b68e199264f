"""circlet's image and volume priors as a differentiable PyTorch module. Importing this module requires PyTorch."""

import torch

from circlet.priors import base
from circlet.priors.factory import build_fixed_denoiser
from circlet.priors.options import PRESETS, TaskOptions, check_model_compatibility, resolve_model
from circlet.priors.sigma_map import subtract_noise, whiten_signal
from circlet.utils.backend import disable_autocast, join_complex, split_complex
from circlet.utils.types import ModelLike, Preset
from circlet.utils.validation import check_choice

MIN_RELATIVE_SIGMA = 1e-9  # of an item's peak value; keeps the planes finite where sigma is 0


class Denoiser(torch.nn.Module):
    """Remove white Gaussian noise from a batch of images or volumes.

    The output is differentiable with respect to the input and to `sigma`. The module has no trainable parameters, runs
    on the device of its input in float32 regardless of `torch.autocast`, and has the interface of a deepinv denoiser.

    Parameters
    ----------
    model : cascade, path or name of a pretrained model, optional
        By default the pretrained model for images or for volumes, according to the input.
    preset : {"best", "fast"}
        Which pretrained model to use by default.

    Examples
    --------
    >>> noisy = (0.1 * torch.randn(2, 3, 32, 32)).requires_grad_()
    >>> estimate = Denoiser()(noisy, 0.1)
    >>> bool(estimate.std() < 0.03)
    True
    >>> estimate.square().sum().backward()
    """

    def __init__(self, model: ModelLike | None = None, *, preset: Preset = "best") -> None:
        super().__init__()
        check_choice(preset, "preset", PRESETS)
        self.options = TaskOptions(resolve_model(model), preset)

    def forward(self, x: torch.Tensor, sigma: torch.Tensor | float, **kwargs: object) -> torch.Tensor:
        """Return the estimate of the clean signals, with the shape, dtype and units of `x`.

        Parameters
        ----------
        x : Tensor of shape (batch, channel, height, width) or (batch, channel, depth, height, width)
            Floating-point or complex. Three channels are denoised jointly as RGB, and any other number independently.
        sigma : float or Tensor
            The standard deviation of the noise, in the units of `x`: one number, shape (batch,), or any shape that
            broadcasts to `x`. For complex input it is that of the real part, and of the imaginary part.
        **kwargs
            Ignored. deepinv passes further keywords to every denoiser.
        """
        if x.ndim not in (4, 5) or not x.numel():
            raise ValueError(f"x must have shape (batch, channel, *axes) with 2 or 3 axes, got {tuple(x.shape)}")
        if not (x.is_floating_point() or x.is_complex()):
            raise ValueError(f"x must be floating-point or complex, got {x.dtype}")
        check_model_compatibility(self.options.model, (*x.shape[2:], x.shape[1]))
        denoiser = build_fixed_denoiser(self.options, x.ndim - 2, x.shape[1])
        with disable_autocast(x):
            parts: torch.Tensor = split_complex(x) if x.is_complex() else x[None]
            parts = parts.to(torch.promote_types(parts.dtype, torch.float32))
            sigma = _broadcast_sigma(sigma, parts[0])
            estimates = [_denoise_item(denoiser, *item) for part in parts for item in zip(part, sigma, strict=True)]
            estimate = torch.stack(estimates).reshape(parts.shape)
            result: torch.Tensor = join_complex(estimate) if x.is_complex() else estimate[0]
            return result.to(x.dtype)


def _broadcast_sigma(sigma: torch.Tensor | float, x: torch.Tensor) -> torch.Tensor:
    """Return `sigma` with the axes and the batch length of `x`."""
    sigma = torch.as_tensor(sigma, dtype=x.dtype, device=x.device)
    shape = (*sigma.shape, *[1] * (x.ndim - 1)) if sigma.ndim == 1 else (*[1] * (x.ndim - sigma.ndim), *sigma.shape)
    if len(shape) > x.ndim or any(length not in (1, x_length) for length, x_length in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"sigma must be one number, have shape ({len(x)},), or broadcast to {tuple(x.shape)}; "
            f"got shape {tuple(sigma.shape)}"
        )
    if not sigma.is_meta and not bool(((sigma >= 0) & sigma.isfinite()).all()):
        raise ValueError("sigma must be finite and not negative")
    return sigma.reshape(shape).expand(len(x), *shape[1:])


def _denoise_item(denoiser: base.Denoiser, item: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    """Denoise one real item of shape (channel, *axes)."""
    axes = tuple(range(1, item.ndim))

    def estimate_unit_noise(signal: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        planes = ((signal - signal.mean(axes, keepdim=True)) / scale).float()
        return planes - denoiser.denoise_planes(planes, base.PlaneNoise())

    floor = (MIN_RELATIVE_SIGMA * item.detach().abs().amax()).clamp(min=torch.finfo(torch.float32).tiny ** 0.5)
    scale = sigma.clamp(min=floor)
    if sigma.shape[1:].numel() == 1:
        return item - sigma * estimate_unit_noise(item, scale)
    peak = scale.detach().amax(axes, keepdim=True)
    rms = peak * (scale / peak).square().mean(axes, keepdim=True).sqrt()
    signal = item.movedim(0, -1)
    relative_sigma = (sigma / rms).expand(-1, *item.shape[1:]).movedim(0, -1)
    noise = rms * estimate_unit_noise(torch.movedim(whiten_signal(signal, relative_sigma), -1, 0), rms)
    return torch.movedim(subtract_noise(signal, relative_sigma, noise.movedim(0, -1)), -1, 0)
