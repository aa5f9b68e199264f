"""The default prior of volumes: a 3-D prior blended with a 2-D prior on each slice."""

import math
from dataclasses import dataclass, replace

import numpy as np

from circlet.dsp.spectrum import draw_correlated_noise
from circlet.optim.sure import fit_blend_weight
from circlet.priors.base import ComponentDenoiser
from circlet.tiling.plan import choose_tile_shape
from circlet.utils.backend import get_namespace
from circlet.utils.types import Array, EagerArray, Shape, Slices

SURE_SAMPLE_SIZE = 1 << 17
SURE_EPSILON = 0.1
MIN_BLEND_WEIGHT = 0.2  # a prior with a smaller weight does not gain enough to be worth running
CLEAN_SIGNAL_TO_NOISE = 5  # inverse problems run most iterations at about a fifth of the signal's standard deviation


@dataclass(frozen=True)
class VolumeDenoiser:
    """A `ComponentDenoiser`: ``(1 - slice_weight) * volume_denoiser + slice_weight * slice_denoiser``.

    Slices along the first axis that are far apart are denoised better one at a time.
    """

    volume_denoiser: ComponentDenoiser
    slice_denoiser: ComponentDenoiser
    slice_weight: float = 0.5

    @property
    def alignment(self) -> Shape:
        alignments = self._select_active(self.volume_denoiser.alignment, (1, *self.slice_denoiser.alignment))
        return tuple(np.lcm.reduce(alignments).tolist())

    def get_halo(self, is_guided: bool) -> Shape:
        halos = self._select_active(
            self.volume_denoiser.get_halo(is_guided), (0, *self.slice_denoiser.get_halo(is_guided))
        )
        return tuple(np.max(halos, axis=0).tolist())

    def denoise_component(
        self, plane: EagerArray, spectrum: Array | None, guide: EagerArray | None, sigma: float, region: Slices | None
    ) -> EagerArray:
        if self.slice_weight < 1:
            estimate = self.volume_denoiser.denoise_component(plane, spectrum, guide, sigma, region)
        else:
            estimate = get_namespace(plane).zeros_like(plane)
        if self.slice_weight == 0:
            return estimate
        slice_spectrum = None if spectrum is None else spectrum.mean(axis=0)
        slice_region = region[1:] if region else None
        for z in range(len(plane))[region[0] if region else slice(None)]:
            slice_guide = None if guide is None else guide[z]
            result = self.slice_denoiser.denoise_component(plane[z], slice_spectrum, slice_guide, sigma, slice_region)
            estimate[z] += self.slice_weight * (result - estimate[z])
        return estimate

    def fit_slice_weight(self, windows: Array, spectrum: Array | None, is_noisy: bool) -> "VolumeDenoiser":
        """Return the blend with the lowest SURE.

        Parameters
        ----------
        windows : float32 ndarray of shape (n_windows, *window_shape)
            If `is_noisy`, they contain noise of unit variance. Otherwise they have unit variance, and noise is added.
        spectrum : ndarray or None
            The noise's power spectrum.
        is_noisy : bool
        """
        windows = select_sure_windows(windows)
        if not is_noisy:
            noise = np.random.default_rng(1).standard_normal(windows.shape, np.float32)
            windows = CLEAN_SIGNAL_TO_NOISE * windows + noise
        rng = np.random.default_rng(0)
        probes = np.array([draw_correlated_noise(window.shape, spectrum, rng) for window in windows])

        def denoise_windows(slice_weight: float) -> Array:
            denoiser = replace(self, slice_weight=slice_weight)
            inputs = (*windows, *(windows + SURE_EPSILON * probes))
            estimates = [denoiser.denoise_component(window, spectrum, None, 1, None) for window in inputs]
            return np.array(estimates, np.float64).reshape(2, *windows.shape)

        weight = fit_blend_weight(windows, denoise_windows(0), denoise_windows(1), probes, SURE_EPSILON)
        return replace(self, slice_weight=round_blend_weight(weight))

    def _select_active(self, volume_value: Shape, slice_value: Shape) -> list[Shape]:
        weights = (1 - self.slice_weight, self.slice_weight)
        return [value for value, weight in zip((volume_value, slice_value), weights, strict=True) if weight]


def round_blend_weight(weight: float) -> float:
    """Round `weight` to a tenth, which keeps it stable across back ends, or to 0 or 1 if it is near them."""
    return round(weight, 1) if MIN_BLEND_WEIGHT <= weight <= 1 - MIN_BLEND_WEIGHT else float(weight > 0.5)


def select_sure_windows(windows: Array) -> Array:
    """Return about `SURE_SAMPLE_SIZE` samples of volume `windows`: the centers of those with the largest variance."""
    shape = windows.shape[1:4]
    crop_shape = choose_tile_shape(shape, SURE_SAMPLE_SIZE, (1, 2, 2))
    crops = windows[:, *(slice((n - side) // 2, (n + side) // 2) for n, side in zip(shape, crop_shape, strict=True))]
    order = np.argsort(-crops.reshape(len(crops), -1).std(axis=1))
    return crops[order[: max(1, SURE_SAMPLE_SIZE // math.prod(crop_shape))]]
