"""A dictionary as a prior: each patch is coded until its residual is at the noise level."""

from dataclasses import dataclass

import numpy as np

from circlet.dictionary.model import SparseModel
from circlet.dsp.patches import choose_stride
from circlet.noise.vst import ChannelScaler
from circlet.priors.base import PlaneNoise
from circlet.priors.dictionary import OVERLAP, denoise_with_dictionary
from circlet.utils.backend import require_numpy, to_device_of, to_numpy
from circlet.utils.types import Array, EagerArray, Shape, Slices


@dataclass(frozen=True)
class DictionaryDenoiser:
    """A `ComponentDenoiser` for a single-channel dictionary."""

    model: SparseModel
    n_jobs: int | None

    @property
    def alignment(self) -> Shape:
        return choose_stride(self.model.patch_shape, OVERLAP)

    def get_halo(self, is_guided: bool) -> Shape:
        return self.model.patch_shape

    def denoise_component(
        self, plane: EagerArray, spectrum: Array | None, guide: EagerArray | None, sigma: float, region: Slices | None
    ) -> Array:
        signal = require_numpy(plane, "a dictionary")[..., None]
        return denoise_with_dictionary(signal, self.model, np.ones(1), self.n_jobs)[..., 0]


@dataclass(frozen=True)
class JointDictionaryDenoiser:
    """A `Denoiser` for a dictionary whose generators span the channels. It codes them in the signal's own units."""

    model: SparseModel
    scaler: ChannelScaler
    n_jobs: int | None

    @property
    def halo(self) -> Shape:
        return self.model.patch_shape

    @property
    def alignment(self) -> Shape:
        return choose_stride(self.model.patch_shape, OVERLAP)

    def denoise_planes(self, planes: EagerArray, noise: PlaneNoise, *, region: Slices | None = None) -> EagerArray:
        sigma = noise.sigma * np.array([stabilizer.sigma for stabilizer in self.scaler.stabilizers])
        signal = to_numpy(self.scaler.to_signal(planes, planes.dtype))
        estimate = denoise_with_dictionary(signal, self.model, sigma, self.n_jobs)
        return self.scaler.to_planes(to_device_of(planes, estimate))
