"""The interfaces of priors.

*Planes* are the channels of a tile as one float32 array or tensor of shape ``(n_planes, *signal_shape)``, after
`circlet.noise.vst.ChannelScaler` has centered them and brought them to common units.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from circlet.utils.types import Array, EagerArray, Shape, Slices


@dataclass(frozen=True, eq=False)
class PlaneNoise:
    """Stationary Gaussian noise on planes.

    Attributes
    ----------
    sigma : float
        The standard deviation, in the units of the planes.
    cross_spectrum : ndarray of shape (n_planes, n_planes, *grid), optional
        The covariance between the planes at each DFT frequency of a grid, divided by ``sigma**2``. None means white
        noise that is independent between planes.
    """

    sigma: float = 1.0
    cross_spectrum: Array | None = None

    def select_planes(self, indices: Sequence[int]) -> "PlaneNoise":
        """Return the noise of a subset of the planes."""
        if self.cross_spectrum is None:
            return self
        return PlaneNoise(self.sigma, self.cross_spectrum[np.ix_(indices, indices)])

    def project_spectrum(self, weights: Array) -> Array:
        """Return the power spectrum of ``weights @ planes``, divided by ``sigma**2``. It has no axes if it is white."""
        if self.cross_spectrum is None:
            return np.asarray(weights @ weights)
        return np.einsum("i,ij...,j", weights, self.cross_spectrum, weights).clip(0)


class Denoiser(Protocol):
    """A prior over a group of planes, which it may treat jointly. `circlet.priors.factory` builds one from a model.

    The result on a tile equals that on the full signal if the tile starts at a multiple of `alignment` and has `halo`
    further samples on each side. Both have one entry per signal axis.
    """

    @property
    def halo(self) -> Shape: ...

    @property
    def alignment(self) -> Shape: ...

    def denoise_planes(self, planes: EagerArray, noise: PlaneNoise, *, region: Slices | None = None) -> EagerArray:
        """Return the estimate of the clean planes, as a new array of their shape and type.

        With `region`, which has one slice per signal axis, the result need only be finite outside it.
        """


class ComponentDenoiser(Protocol):
    """A prior over one plane. `circlet.priors.multichannel.PrincipalAxesDenoiser` makes a `Denoiser` of these."""

    @property
    def alignment(self) -> Shape: ...

    def get_halo(self, is_guided: bool) -> Shape:
        """Return the halo; with `is_guided`, that of the guide's estimate is included."""

    def denoise_component(
        self, plane: EagerArray, spectrum: Array | None, guide: EagerArray | None, sigma: float, region: Slices | None
    ) -> EagerArray:
        """Return the estimate of one plane.

        Parameters
        ----------
        plane : float32 array of shape signal_shape
            Divided by `sigma`, so that its noise has unit variance.
        spectrum : ndarray or None
            The noise power at each DFT frequency, with mean 1. None means white.
        guide : array or None
            The estimate of the first principal component.
        sigma : float
            The standard deviation of the noise before that division, in the units of the planes.
        region : tuple of slice or None
            As for `Denoiser.denoise_planes`.
        """
