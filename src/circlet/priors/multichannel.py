"""Denoisers of several channels, composed of denoisers of fewer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circlet.dsp.channels import mix_planes
from circlet.priors.base import ComponentDenoiser, Denoiser, PlaneNoise
from circlet.utils.backend import get_namespace
from circlet.utils.types import Array, EagerArray, Shape, Slices

MIN_RELATIVE_SIGMA = 1e-3  # a component with less noise than this, relative to the channels, is noise-free


@dataclass(frozen=True, eq=False)
class MultichannelDenoiser:
    """A `Denoiser` that denoises each group of channels independently.

    Attributes
    ----------
    groups : sequence of (list of int, Denoiser)
        The channel indices of each group, and its denoiser.
    """

    groups: Sequence[tuple[list[int], Denoiser]]

    @property
    def halo(self) -> Shape:
        return tuple(np.max([denoiser.halo for _, denoiser in self.groups], axis=0).tolist())

    @property
    def alignment(self) -> Shape:
        return tuple(np.lcm.reduce([denoiser.alignment for _, denoiser in self.groups]).tolist())

    def denoise_planes(self, planes: EagerArray, noise: PlaneNoise, *, region: Slices | None = None) -> EagerArray:
        estimate = get_namespace(planes).empty_like(planes)
        for channels, denoiser in self.groups:
            estimate[channels] = denoiser.denoise_planes(planes[channels], noise.select_planes(channels), region=region)
        return estimate


@dataclass(frozen=True, eq=False)
class PrincipalAxesDenoiser:
    """A `Denoiser` that rotates correlated planes onto their principal axes. The first component guides the others.

    Attributes
    ----------
    axes : ndarray of shape (n_planes, n_planes)
        Orthonormal columns, in order of decreasing variance.
    components : sequence of ComponentDenoiser
        One per axis.
    """

    axes: Array
    components: Sequence[ComponentDenoiser]

    @property
    def halo(self) -> Shape:
        is_guided = len(self.components) > 1
        return tuple(np.max([component.get_halo(is_guided) for component in self.components], axis=0).tolist())

    @property
    def alignment(self) -> Shape:
        return tuple(np.lcm.reduce([component.alignment for component in self.components]).tolist())

    def denoise_planes(self, planes: EagerArray, noise: PlaneNoise, *, region: Slices | None = None) -> EagerArray:
        component_noises = [project_noise(noise, axis) for axis in self.axes.T]
        scales = noise.sigma * np.array([relative_sigma or 1 for relative_sigma, _ in component_noises])
        rotated = mix_planes(planes, self.axes.T / scales[:, None])
        guide = None
        for index, (relative_sigma, spectrum) in enumerate(component_noises):
            estimate = rotated[index]
            if relative_sigma:
                is_guide = index == 0 and len(rotated) > 1  # the other components read it outside the region
                estimate = self.components[index].denoise_component(
                    estimate, spectrum, guide, float(scales[index]), None if is_guide else region
                )
            rotated[index] -= estimate  # only the noise is rotated back, so the rounding error is relative to it
            guide = estimate if guide is None else guide
        restored = mix_planes(rotated, -self.axes * scales)
        restored += planes
        return restored


def project_noise(noise: PlaneNoise, weights: Array) -> tuple[float, Array | None]:
    """Describe the noise of the plane ``weights @ planes``.

    Returns
    -------
    relative_sigma : float
        Its standard deviation divided by ``noise.sigma``; 0 if that is negligible.
    spectrum : ndarray or None
        Its power spectrum with mean 1; None if it is white.
    """
    power = noise.project_spectrum(weights)
    variance = float(power.mean())
    if variance <= MIN_RELATIVE_SIGMA**2:
        return 0.0, None
    return math.sqrt(variance), power / variance if np.ptp(power) > 1e-6 * variance else None
