"""Removing unknown noise from an image with a context cascade."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from circlet.cascade.context_descriptor import (
    OPPONENT_AXES,
    describe_image,
    has_clean_highlights,
    has_codec_blocks,
    is_stationary,
)
from circlet.cascade.context_model import ContextCascade
from circlet.cascade.context_runner import ConditionedCascade
from circlet.dsp.channels import group_channels, mix_planes
from circlet.noise.blocks import find_fill_value
from circlet.noise.mad import estimate_sigma_mad
from circlet.noise.outliers import find_impulse_values, replace_impulses, replace_outliers
from circlet.noise.vst import ChannelScaler, VarianceStabilizer
from circlet.utils.backend import get_namespace
from circlet.utils.parallel import limit_blas_threads
from circlet.utils.types import Array, EagerArray, Shape
from circlet.utils.validation import get_float_dtype

MIN_CORRELATION = 0.45  # of the detail of channels that are denoised jointly
MIN_SIGN_CORRELATION = 0.3
MAX_COLOR_SIGMA_RATIO = 3.0  # channels whose noise differs by more are not the colors of one image
# Removing texture costs more than leaving faint noise, so less is removed as the image becomes likelier to be clean.
NOISELESS_PROBABILITIES = (0.16, 0.28)  # at which all, and none, of the estimated noise is removed
MIN_OUTLIER = 30  # in units of the scale; the model removes smaller ones
MIN_OUTLIER_PEAKS = 8  # in units of the 99th percentile of the peaks, which is high in a field of sharp stars
MIN_SOURCE = 4  # the height of a peak that stands clear of the noise, in units of the scale
MIN_EXTREME_OUTLIER = 150  # in units of the MAD; a single photon can be up to this far above the read noise
MAD_SAMPLE_SIZE = 1 << 14
MIN_RELATIVE_SCALE = 1e-3  # a component with less detail than this, relative to the channels, is a rounding error


@dataclass(frozen=True, eq=False)
class _Component:
    """One run of the model: ``analysis @ planes[channels]`` is its input, and ``synthesis @ output`` their noise."""

    cascade: ConditionedCascade
    channels: list[int]
    analysis: Array
    synthesis: Array


@dataclass(frozen=True, eq=False)
class BlindDenoiser:
    """The denoiser of the tiles of one image, or the slices of one volume.

    Attributes
    ----------
    scaler : ChannelScaler
        Centers the channels, and divides them by their scale of noise and fine detail.
    components : sequence
        Three related channels are one component, on opponent-color axes. Other related channels are denoised along
        each of their principal axes, and unrelated ones separately.
    impulse_values : sequence of (float, float) or None
        The values of each channel's salt-and-pepper noise.
    mad_sigmas : ndarray of shape (n_channels,)
        A level of the noise that outliers do not affect.
    outlier_limits : ndarray of shape (n_channels,)
        The least excess of a hot pixel over its neighbors.
    has_sources : bool
        Whether the peaks have a power-law tail, as in a star field. Sharp peaks are then preserved.
    fill_value : ndarray of shape (n_channels,), or None
        The color of a constant border or mask, which is preserved exactly.
    halo, alignment : tuple of int
        As for a `Denoiser`.
    n_jobs : int or None
    """

    scaler: ChannelScaler
    components: Sequence[_Component]
    impulse_values: Sequence[tuple[float, float] | None]
    mad_sigmas: Array
    outlier_limits: Array
    has_sources: bool
    fill_value: Array | None
    halo: Shape
    alignment: Shape
    n_jobs: int | None

    @classmethod
    def from_windows(cls, model: ContextCascade, windows: Array, n_jobs: int | None) -> "BlindDenoiser":
        """Condition `model` on `windows` of shape (n_windows, height, width, n_channels), with sides of 8 or more."""
        fill_value = find_fill_value(windows)
        windows = windows.astype(get_float_dtype(windows.dtype), order="C")
        planes = np.moveaxis(windows.reshape(-1, *windows.shape[2:]), -1, 0)
        impulse_values = [find_impulse_values(plane) for plane in planes]
        for plane, values in zip(planes, impulse_values, strict=True):
            if values is not None:
                replace_impulses(plane, values)
        rows = windows[:, : windows.shape[1] // 4 * 4].reshape(-1, 4, *windows.shape[2:])
        rows = rows[:: max(1, rows[..., 0].size // MAD_SAMPLE_SIZE)]
        mad_sigmas = estimate_sigma_mad(rows)
        for plane, sigma in zip(planes, mad_sigmas.tolist(), strict=True):  # many such pixels would inflate the scale
            replace_outliers(plane, sigma, MIN_EXTREME_OUTLIER * sigma)
        with limit_blas_threads():
            descriptors, scales, centers = zip(*map(describe_image, np.moveaxis(windows, -1, 0)[:, None]), strict=True)
            scaler = ChannelScaler(
                [
                    VarianceStabilizer(center.item(), scale or np.inf)
                    for center, scale in zip(centers, scales, strict=True)
                ]
            )
            components = []
            for channels, analysis, group_planes in _list_projections(scaler, windows, np.array(scales)):
                descriptor, scale = descriptors[channels[0]], 1.0
                if group_planes is not None:
                    descriptor, scale, _ = describe_image(mix_planes(group_planes, analysis))
                if scale > MIN_RELATIVE_SCALE:
                    cascade = ConditionedCascade.from_descriptor(model, descriptor)
                    analysis = analysis / (scale * cascade.scale_factor)
                    gain = _choose_gain(cascade, descriptor)
                    if gain:
                        components.append(_Component(cascade, channels, analysis, gain * np.linalg.pinv(analysis)))
        views = _view_neighborhoods(np.moveaxis(rows, -1, 0).astype(np.float64))
        peaks = (views[4] - sum(views) / 9).reshape(len(scales), -1)
        troughs, large_peaks, extreme_peaks = np.quantile(peaks, [0.001, 0.99, 0.999], axis=1)
        limits = np.maximum(MIN_OUTLIER * np.array(scales), MIN_OUTLIER_PEAKS * large_peaks)
        is_heavy_tailed = extreme_peaks > 2 * np.maximum(large_peaks, -troughs)
        has_sources = bool((is_heavy_tailed & (large_peaks > MIN_SOURCE * np.array(scales))).all())
        architecture = model.architecture
        halo = architecture.compute_halo(len(scales) > 1) + 4  # for the tests of impulses and filled pixels
        return cls(
            scaler,
            components,
            impulse_values,
            mad_sigmas,
            limits,
            has_sources,
            fill_value,
            (halo, halo),
            (architecture.alignment,) * 2,
            n_jobs,
        )

    @property
    def scales(self) -> Array:
        """Each channel's unit in `scaler`; 0 for a constant channel."""
        return np.nan_to_num([stabilizer.sigma for stabilizer in self.scaler.stabilizers], posinf=0)

    def replace_outliers(self, image: EagerArray) -> None:
        """Replace the impulses of a float `image` of shape (height, width, n_channels), in place."""
        for channel, (sigma, limit) in enumerate(
            zip(self.mad_sigmas.tolist(), self.outlier_limits.tolist(), strict=True)
        ):
            if (values := self.impulse_values[channel]) is not None:
                replace_impulses(image[..., channel], values)
            replace_outliers(image[..., channel], sigma, limit)

    def denoise_in_place(self, image: EagerArray, error: Array | None = None) -> None:
        """Denoise a float `image` of shape (height, width, n_channels). `error` is as for `denoise_planes`."""
        self.replace_outliers(image)
        is_filled = None if self.fill_value is None else _find_filled_pixels(image, self.fill_value)
        planes = self.scaler.to_planes(image)
        estimate = self.denoise_planes(planes, error)
        if is_filled is not None:
            estimate = get_namespace(planes).where(is_filled, planes, estimate)
        if self.has_sources:
            estimate = get_namespace(planes).where(_find_peak_surroundings(planes), planes, estimate)
        self.scaler.add_correction(image, planes, estimate, 1.0)

    def denoise_planes(self, planes: EagerArray, error: Array | None = None) -> EagerArray:
        """Return the estimate of `planes`, which come from `scaler`.

        If `error` is given, the expected squared error of the estimate is added to it.
        """
        estimate = get_namespace(planes).asarray(planes, copy=True)
        for component in self.components:
            channels = component.channels
            inputs = mix_planes(planes if len(channels) == len(planes) else planes[channels], component.analysis)
            noise, input_error = component.cascade.extract_noise(inputs, self.n_jobs, predicts_error=error is not None)
            for channel, channel_noise in zip(channels, mix_planes(noise, component.synthesis), strict=True):
                estimate[channel] -= channel_noise
            if error is not None:
                error[channels] += mix_planes(input_error, component.synthesis**2)
        return estimate


def _choose_gain(cascade: ConditionedCascade, descriptor: Array) -> float:
    """Return the fraction of the estimated noise to remove."""
    if has_codec_blocks(descriptor) or is_stationary(descriptor):
        return 1.0
    probability = cascade.noiseless_probability * (2 if has_clean_highlights(descriptor) else 1)
    return float(np.interp(probability, NOISELESS_PROBABILITIES, (1, 0)))


def _find_filled_pixels(image: EagerArray, fill_value: Array) -> EagerArray:
    """Return the pixels that lie in a 3x3 square of `fill_value`."""
    xp = get_namespace(image)
    is_equal = xp.all(image == xp.asarray(fill_value.tolist(), dtype=image.dtype, device=image.device), axis=-1)
    return _dilate_interior(reduce(xp.logical_and, _view_neighborhoods(is_equal)))


def _find_peak_surroundings(planes: EagerArray) -> EagerArray:
    """Return the pixels within 1 of a peak that exceeds the mean of its 3x3 square by `MIN_SOURCE`, in any plane."""
    views = _view_neighborhoods(planes)
    return _dilate_interior(get_namespace(planes).any(views[4] - sum(views) / 9 > MIN_SOURCE, axis=0))


def _view_neighborhoods(values: EagerArray) -> list[EagerArray]:
    """Return the 9 shifts of the interior of `values`, whose last two axes are an image."""
    height, width = values.shape[-2:]
    return [values[..., i : height - 2 + i, j : width - 2 + j] for i, j in np.ndindex(3, 3)]


def _dilate_interior(is_center: EagerArray) -> EagerArray:
    """Return the pixels of an image that are within 1 of `is_center`, which is a mask of its interior."""
    xp = get_namespace(is_center)
    is_near = xp.zeros(tuple(length + 2 for length in is_center.shape), dtype=xp.bool, device=is_center.device)
    for view in _view_neighborhoods(is_near):
        view |= is_center
    return is_near


def _share_finest_detail(planes: Array) -> bool:
    """Return whether all `planes` step in the same direction more often than by chance, as demosaiced noise does."""
    signs = np.sign(np.diff(planes[:, :, ::4])).reshape(len(planes), -1)
    agreement = signs @ signs.T
    return bool(
        (agreement > MIN_SIGN_CORRELATION * np.sqrt(np.outer(agreement.diagonal(), agreement.diagonal()))).all()
    )


def _list_projections(
    scaler: ChannelScaler, windows: Array, scales: Array
) -> Iterator[tuple[list[int], Array, Array | None]]:
    """Yield the channels of each component, its matrix of shape (1 or 3, n_channels), and those channels' planes.

    The planes are None for a single channel. Constant channels are left out.
    """
    varied = np.flatnonzero(scales)
    if len(varied) < 2:
        yield from (([channel], np.ones((1, 1)), None) for channel in varied.tolist())
        return
    planes = scaler.to_planes(windows)
    min_correlation = 0 if len(varied) == 3 and _share_finest_detail(planes[varied]) else MIN_CORRELATION
    for group in group_channels(planes[varied], np.eye(len(varied)), min_correlation):
        channels = varied[group.channels].tolist()
        if len(channels) == 1:
            yield channels, np.ones((1, 1)), None
            continue
        group_planes = planes[channels]
        group_scales = scales[channels]
        is_color = len(channels) == 3 and group_scales.max() < MAX_COLOR_SIGMA_RATIO * group_scales.min()
        if is_color and not (group_planes == group_planes[0]).all():
            yield channels, OPPONENT_AXES.T * (group_scales / group_scales.max()), group_planes
        else:
            yield from ((channels, axis[None], group_planes) for axis in group.axes.T)
