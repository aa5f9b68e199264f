"""A mixture as a prior: a user's, or one that is learned from the signal itself."""

import math
from dataclasses import dataclass

import numpy as np

from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import draw_patches
from circlet.dsp.patches import choose_stride, map_patches
from circlet.dsp.spectrum import resample_spectrum
from circlet.mixture.em import EMConfig, fit_mixture
from circlet.mixture.model import Mixture
from circlet.mixture.wiener import WienerFilter
from circlet.utils.backend import require_numpy
from circlet.utils.types import Array, EagerArray, Shape, Slices

OVERLAP = 16  # patches per sample
SELF_PATCH_SHAPES = {1: (32,), 2: (8, 8), 3: (4, 4, 4)}
SELF_PATCH_COUNT = 30_000
MAX_SCALE_RATIO = 16  # a signal whose scale differs from the model's by more than this is in other units


@dataclass(frozen=True)
class MixtureDenoiser:
    """A `ComponentDenoiser`: the posterior mean of each patch, averaged where patches overlap.

    Attributes
    ----------
    model : Mixture
    unit : float
        The unit of the planes, in the model's units.
    n_jobs : int or None
    """

    model: Mixture
    unit: float = 1.0
    n_jobs: int | None = None

    @property
    def alignment(self) -> Shape:
        return choose_stride(self.model.patch_shape, OVERLAP)

    def get_halo(self, is_guided: bool) -> Shape:
        return self.model.patch_shape

    def denoise_component(
        self, plane: EagerArray, spectrum: Array | None, guide: EagerArray | None, sigma: float, region: Slices | None
    ) -> Array:
        model_sigma = sigma * self.unit
        patch_shape = self.model.patch_shape
        noise = np.full(patch_shape, model_sigma**2 * _resample_to_patch(spectrum, patch_shape, self.model.boundary))
        noise.flat[0] += (
            1e6 * self.model.variances.max()
        )  # planes are centered, so a patch's mean carries no information
        wiener = WienerFilter(self.model, noise)
        scale = np.float32(model_sigma) if 1e-10 < model_sigma < 1e10 else np.float64(model_sigma)

        def estimate_patches(rows: Array) -> Array:
            means = rows.mean(axis=1, keepdims=True)
            estimates = wiener((rows - means) * scale) / scale
            return (estimates + (means - estimates.mean(axis=1, keepdims=True))).astype(np.float32, copy=False)

        signal = require_numpy(plane, "a mixture")[..., None]
        return map_patches(
            estimate_patches, signal, patch_shape=patch_shape, stride=self.alignment, n_jobs=self.n_jobs
        )[..., 0]


def fit_self_prior(
    windows: Array, spectrum: Array | None, is_noisy: bool, rng: np.random.Generator, n_jobs: int | None
) -> Mixture:
    """Fit a mixture to the clean patches of one plane.

    Parameters
    ----------
    windows : ndarray of shape (n_windows, *window_shape)
    spectrum : ndarray or None
        The power spectrum of their noise, which has unit variance. None means white.
    is_noisy : bool
        Whether the windows contain that noise.
    rng : Generator
    n_jobs : int or None
    """
    patch_shape = tuple(np.minimum(SELF_PATCH_SHAPES[windows.ndim - 1], windows.shape[1:]).tolist())
    rows = draw_patches(list(windows.astype(np.float64)), patch_shape, SELF_PATCH_COUNT, rng, channel_axis=False)[0]
    rows -= rows.mean(axis=1, keepdims=True)
    noise = _resample_to_patch(spectrum, patch_shape, "reflect") if is_noisy else None
    config = EMConfig(min(64, math.ceil(len(rows) / 200)), patch_shape, "reflect", max_iter=25, tol=0)
    return fit_mixture(PatchMatrix(rows, n_jobs), config, rng, noise)


def estimate_unit_ratio(metadata: TrainingMetadata, windows: Array) -> float:
    """Return the unit of `windows`, of shape (n_windows, *window_shape, n_channels), in the units of a model."""
    ratio = 1.0
    if metadata.full_scale and windows.dtype.kind in "iu":
        ratio = metadata.full_scale / np.iinfo(windows.dtype).max
    lag = min(4, windows.shape[-2] - 1)
    differences = np.subtract(windows[..., lag:, :], windows[..., : windows.shape[-2] - lag, :], dtype=np.float64)
    signal_std = math.sqrt(np.nansum(differences**2) / (2 * max(1, np.isfinite(differences).sum())))
    if (
        metadata.scale
        and signal_std
        and not 1 / MAX_SCALE_RATIO < ratio * signal_std / metadata.scale < MAX_SCALE_RATIO
    ):
        return metadata.scale / signal_std
    return ratio


def _resample_to_patch(spectrum: Array | None, patch_shape: Shape, boundary: str) -> Array | float:
    """Return the noise variance at each frequency of a patch's DFT or DCT."""
    if spectrum is None:
        return 1.0
    return resample_spectrum(spectrum, [np.arange(n) / (n if boundary == "periodic" else 2 * n) for n in patch_shape])
