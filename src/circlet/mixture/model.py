"""A circulant Gaussian mixture as a frozen dataclass."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from circlet.data.metadata import TrainingMetadata
from circlet.dsp.transforms import Transform, get_transform, view_as_complex
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array, Shape
from circlet.utils.validation import as_real_array, check_positive, check_shape

MAX_FEATURES = 1 << 22  # samples in a patch
MAX_VARIANCES = 1 << 27  # components times samples in a patch


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gaussians over patches, each with one variance per frequency bin (see `circlet.dsp.transforms`).

    A bin of variance 0 was zero in all training data. It has variance 0 in every component, and does not contribute to
    the likelihood. `pack_spectra` converts dense variances to the stored fields.

    Attributes
    ----------
    patch_shape : tuple of int
    boundary : {"periodic", "reflect"}
    weights : ndarray of shape (n_components,)
    stored_variances : ndarray of shape (n_components, n_bins) or (n_components, support_size)
        The variances of all bins or, in a sparse model, of the bins in `support`.
    support : ndarray of shape (n_components, support_size), or None
        In a sparse model, the bins whose variance is not the component's floor.
    floors : ndarray of shape (n_components,), or None
    zero_bins : ndarray of shape (n_zero_bins,), or None
        In a sparse model, the bins whose variance is 0.
    means : ndarray of shape (n_components, transform.size), or None
        Flattened patches; None for zero means.
    reconstruction_sigma : float or None
    total_weight : float
        The total weight of the training rows, relative to which further rows are weighted.
    origin : TrainingMetadata
    is_complex : bool
        Whether the Gaussians are complex and circularly symmetric. The variances are then those of the real part, which
        is half of `spectra`, and `means` has interleaved real and imaginary parts.
    """

    patch_shape: Shape
    boundary: str
    weights: Array
    stored_variances: Array
    support: Array | None = None
    floors: Array | None = None
    zero_bins: Array | None = None
    means: Array | None = None
    reconstruction_sigma: float | None = None
    total_weight: float = 1.0
    origin: TrainingMetadata = field(default_factory=TrainingMetadata)
    is_complex: bool = False

    def __post_init__(self) -> None:
        check_common_fields(self.patch_shape, self.weights, self.origin)
        if not isinstance(self.is_complex, bool):
            raise ValueError(f"is_complex must be a bool, got {self.is_complex!r}")
        n_components = len(self.weights)
        n_bins = self.transform.n_bins
        n_stored = n_bins if self.support is None else self.support.shape[-1]
        check_float_array(self.stored_variances, "variances", (n_components, n_stored), minimum=0)
        if self.support is not None:
            check_float_array(self.floors, "floors", (n_components,), minimum=0)
            for bins, n_axes in ((self.support, 2), (self.zero_bins, 1)):
                if bins is None or bins.ndim != n_axes or bins.dtype.kind != "u" or (bins >= n_bins).any():
                    raise ValueError(f"support and zero_bins must contain unsigned bin indices < {n_bins}")
        check_zero_variances(self.variances)
        if self.means is not None:
            check_float_array(self.means, "means", (n_components, self.transform.size))
        if self.reconstruction_sigma is not None:
            check_positive(self.reconstruction_sigma, "reconstruction_sigma")
        check_positive(self.total_weight, "total_weight")

    @property
    def transform(self) -> Transform:
        """The transform in which the covariances are diagonal."""
        return get_transform(self.patch_shape, self.boundary, self.is_complex)

    @property
    def is_sparse(self) -> bool:
        """Whether most bins are stored as one floor per component."""
        return self.support is not None

    @property
    def variances(self) -> Array:
        """The variance of each bin's coefficients, shape (n_components, n_bins)."""
        if self.support is None or self.floors is None:
            return self.stored_variances.astype(np.float64)
        variances = np.repeat(self.floors.astype(np.float64)[:, None], self.transform.n_bins, axis=1)
        np.put_along_axis(variances, self.support, self.stored_variances, axis=1)
        variances[:, self.zero_bins] = 0
        return variances

    @property
    def spectra(self) -> Array:
        """The variance of each frequency, shape (n_components, *patch_shape), with frequency zero first."""
        spectra = 2 * self.variances if self.is_complex else self.variances[:, self.transform.bin_indices]
        return spectra.reshape(-1, *self.patch_shape)

    @property
    def mean_patches(self) -> Array:
        """The flattened mean of each component, shape (n_components, n_features); complex in a complex model."""
        means = np.zeros((len(self.weights), self.transform.size)) if self.means is None else self.means.copy()
        return view_as_complex(means) if self.is_complex else means

    @property
    def filters(self) -> Array:
        """The whitening filters or, with `reconstruction_sigma`, the band-pass filters, in the shape of `spectra`.

        They have zero phase, and lag zero comes first. With the reflect boundary only lags >= 0 are included.
        """
        responses = np.sqrt(invert_positive(self.spectra))
        if self.reconstruction_sigma is not None:
            responses = np.sqrt(np.maximum(0, 1 - self.reconstruction_sigma * responses)) * (responses > 0)
        if self.boundary == "reflect":
            return reduce(_compute_symmetric_taps, self.patch_shape, responses)
        filters = np.fft.ifftn(responses, axes=range(1, responses.ndim))
        return filters if self.is_complex else filters.real

    @property
    def n_parameters(self) -> int:
        """The number of free weights, variances and means. The choice of a sparse model's support is not counted."""
        variances = self.variances
        has_variance = variances[0] > 0
        if self.reconstruction_sigma is not None:
            n_variances = (variances > self.reconstruction_sigma**2 / self.transform.n_parts * (1 + 1e-9)).sum()
        else:
            variances = variances[:, has_variance]
            n_variances = (variances > variances.min(axis=1, keepdims=True, initial=np.inf)).sum()
            n_variances += len(variances) * has_variance.any()
        n_means = 0 if self.means is None else len(variances) * self.transform.multiplicity[has_variance].sum()
        return int(len(variances) - 1 + n_variances + n_means)

    def replace_variances(self, variances: Array) -> Self:
        """Return a copy with `variances` of shape (n_components, n_bins)."""
        return replace(self, **pack_spectra(variances))

    def rescale(self, factor: float) -> Self:
        """Return the model of the rows multiplied by `factor`."""
        means = None if self.means is None else self.means * factor
        return replace(self, means=means, **pack_spectra(self.variances * factor**2))

    def draw_samples(self, n_samples: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return random rows, shape (n_samples, n_features), and the component of each."""
        labels = draw_labels(self.weights, n_samples, rng)
        deviations = np.sqrt(self.variances[:, self.transform.bin_indices])[labels]
        rows = self.transform.apply_inverse(deviations * rng.standard_normal(deviations.shape))
        if self.means is not None:
            rows += self.means[labels]
        return view_as_complex(rows) if self.is_complex else rows, labels


def draw_labels(weights: Array, n_samples: int, rng: np.random.Generator) -> Array:
    """Return `n_samples` component indices, drawn with probabilities `weights`."""
    return rng.choice(len(weights), n_samples, p=weights / weights.sum(dtype=np.float64))


def pack_spectra(variances: Array) -> dict[str, Any]:
    """Return the `Mixture` fields for `variances` of shape (n_components, n_bins): sparse if most are floors."""
    dense_fields = {"stored_variances": variances, "support": None, "floors": None, "zero_bins": None}
    has_variance = variances[0] > 0
    if not has_variance.any():
        return dense_fields
    floors = variances[:, has_variance].min(axis=1)
    support_size = (variances > floors[:, None]).sum(axis=1).max()
    if 2 * support_size > len(has_variance):
        return dense_fields
    index_dtype = np.uint16 if len(has_variance) <= 1 << 16 else np.uint32
    support = np.sort(np.argsort(variances <= floors[:, None], axis=1, kind="stable")[:, :support_size], axis=1)
    return {
        "stored_variances": np.take_along_axis(variances, support, axis=1),
        "support": support.astype(index_dtype),
        "floors": floors,
        "zero_bins": np.flatnonzero(~has_variance).astype(index_dtype),
    }


def convert_spectra_to_bins(spectra: Array, transform: Transform) -> Array:
    """Convert variances of frequencies, shape (..., n_features), to `Mixture.variances`, shape (..., n_bins)."""
    return spectra / 2 if transform.is_complex else transform.average_bins(spectra)


def parse_noise_variance(noise: ArrayLike | None, transform: Transform) -> Array:
    """Validate `noise`, one variance or one per frequency, and return its variance per bin, shape (n_bins,)."""
    n_features = math.prod(transform.patch_shape)
    variances = as_real_array(np.atleast_1d(0.0 if noise is None else noise), "noise").astype(np.float64)
    if variances.shape not in ((1,), (n_features,), transform.patch_shape):
        raise ValueError(
            f"noise has shape {variances.shape}; pass one variance, or a spectrum of shape {transform.patch_shape}"
        )
    if not (np.isfinite(variances) & (variances >= 0)).all():
        raise ValueError("noise is a variance, so it must be finite and >= 0")
    return convert_spectra_to_bins(np.broadcast_to(variances.ravel(), n_features), transform)


def check_size(n_components: int, n_features: int) -> None:
    """Raise ValueError if a mixture is empty or exceeds the limits."""
    if not 0 < n_components * n_features <= MAX_VARIANCES or n_features > MAX_FEATURES:
        raise ValueError(
            f"a mixture cannot have {n_components} components of {n_features} samples: the limits are "
            f"{MAX_FEATURES:,} samples, and {MAX_VARIANCES:,} in total; use fewer components or smaller patches"
        )


def check_zero_variances(variances: Array) -> None:
    """Raise ValueError if a frequency has variance 0 in some components (rows of `variances`) but not in all."""
    has_variance = variances > 0
    if (has_variance != has_variance[0]).any():
        raise ValueError("spectra may be 0 only at a frequency where they are 0 in all components")


def check_common_fields(patch_shape: Shape, weights: Array, origin: TrainingMetadata) -> None:
    """Validate the fields that all mixture models have."""
    if check_shape(patch_shape, "patch_shape") != patch_shape or not isinstance(origin, TrainingMetadata):
        raise ValueError("patch_shape must be a tuple, and origin a TrainingMetadata")
    check_size(len(weights), math.prod(patch_shape))
    check_float_array(weights, "weights", (len(weights),))
    if not (weights > 0).all() or abs(weights.sum(dtype=np.float64) - 1) > 1e-3:
        raise ValueError(f"weights must be > 0 and sum to 1, got minimum {weights.min():g} and sum {weights.sum():g}")


def check_float_array(array: Array | None, name: str, shape: Shape, minimum: float = -math.inf) -> None:
    """Raise ValueError unless `array` is a finite float array of `shape` with no item under `minimum`."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.shape != shape:
        raise ValueError(f"{name} must be a float array of shape {shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
    if (array < minimum).any():
        raise ValueError(f"{name} must be >= {minimum:g}, got {array.min():g}")


def _compute_symmetric_taps(responses: Array, length: int) -> Array:
    """Solve ``response[k] = tap[0] + 2 sum_j tap[j] cos(pi j k / length)`` along axis 1, and move that axis last."""
    responses = np.moveaxis(responses, 1, -1)
    padded_taps = np.fft.irfft(responses, 2 * length)  # sets the unconstrained response at k = length to 0
    return (padded_taps - padded_taps[..., [length]] * (-1.0) ** (np.arange(2 * length) - length))[..., :length]
