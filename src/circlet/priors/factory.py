"""From a model to a `Denoiser`. No other code of the image and volume tasks depends on a model's type.

The modules of mixtures and dictionaries are imported on demand, which keeps the start-up of the default path short.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.fft

from circlet.cascade.context_model import ContextCascade
from circlet.cascade.model import Cascade
from circlet.dictionary.model import SparseModel
from circlet.dsp.channels import ChannelGroup, group_channels
from circlet.noise.vst import ChannelScaler
from circlet.priors.base import ComponentDenoiser, Denoiser, PlaneNoise
from circlet.priors.multichannel import MultichannelDenoiser, PrincipalAxesDenoiser, project_noise
from circlet.priors.options import TaskOptions, load_blind_model, load_default_model
from circlet.priors.volume import VolumeDenoiser
from circlet.utils.types import Array, ResolvedModel


def build_denoiser(
    options: TaskOptions, windows: Array, scaler: ChannelScaler, noise: PlaneNoise | None = None
) -> Denoiser:
    """Build the denoiser of all channels of one signal.

    Parameters
    ----------
    options : TaskOptions
    windows : ndarray of shape (n_windows, *window_shape, n_channels)
        A sample of the signal, in its own units. It decides which channels are denoised jointly, and trains "self".
    scaler : ChannelScaler
        The conversion from the signal to the planes that the denoiser will get.
    noise : PlaneNoise, optional
        The noise that `windows` contain, with ``sigma=1``. None means that they are an initial estimate of the clean
        signal, and that the denoiser will remove white noise.
    """
    model = _select_model(options, windows.ndim - 2)
    if isinstance(model, SparseModel) and model.n_channels > 1:
        from circlet.priors.sparse import JointDictionaryDenoiser

        return JointDictionaryDenoiser(model, scaler, options.n_jobs)
    builder = _DenoiserBuilder(model, options, windows, scaler, noise)
    return _join_groups([(group.channels, builder.build_group_denoiser(group)) for group in builder.list_groups()])


def build_fixed_denoiser(options: TaskOptions, n_axes: int, n_channels: int) -> Denoiser:
    """Build a denoiser that does not adapt to a signal, and is differentiable on tensors.

    Three channels are denoised jointly, as RGB on opponent-color axes; any other number independently.
    """
    model = _select_model(options, n_axes)
    if not isinstance(model, Cascade):
        raise ValueError(
            "model must be a cascade to be differentiable; pass a pretrained image or volume model, or one from "
            "circlet.tune"
        )
    group_size = 3 if n_channels == 3 else 1
    axes = scipy.fft.idct(np.eye(group_size), norm="ortho", axis=0)
    denoiser = PrincipalAxesDenoiser(axes, [_build_cascade_denoiser(model, options.n_jobs)] * group_size)
    starts = range(0, n_channels, group_size)
    return _join_groups([(list(range(start, start + group_size)), denoiser) for start in starts])


def is_dictionary(model: ResolvedModel) -> bool:
    """Return whether `model` is a dictionary, which tasks can apply by sparse coding without a `Denoiser`."""
    return isinstance(model, SparseModel)


def is_joint_dictionary(model: ResolvedModel) -> bool:
    """Return whether `model` is a dictionary whose generators span several channels."""
    return isinstance(model, SparseModel) and model.n_channels > 1


def get_blind_model(options: TaskOptions, n_axes: int) -> ContextCascade | None:
    """Return the model that removes unknown noise from an image or from a volume's slices, if `options` select one."""
    if options.model is None and n_axes > 1:
        return load_blind_model(options.preset)
    return options.model if isinstance(options.model, ContextCascade) else None


def _build_cascade_denoiser(model: Cascade, n_jobs: int | None) -> ComponentDenoiser:
    from circlet.priors.cascade import CascadeDenoiser

    return CascadeDenoiser(model, n_jobs)


def _select_model(options: TaskOptions, n_axes: int) -> ResolvedModel:
    if isinstance(options.model, ContextCascade):
        raise ValueError(
            "model is a blind denoiser, which only denoise takes, without sigma or noise; omit model, or pass 'picture'"
        )
    return load_default_model(n_axes, options.preset) if options.model is None else options.model


def _join_groups(groups: list[tuple[list[int], Denoiser]]) -> Denoiser:
    return groups[0][1] if len(groups) == 1 else MultichannelDenoiser(groups)


@dataclass(frozen=True, eq=False)
class _DenoiserBuilder:
    """The arguments of `build_denoiser`, with the selected model."""

    model: ResolvedModel
    options: TaskOptions
    windows: Array
    scaler: ChannelScaler
    noise: PlaneNoise | None

    @cached_property
    def planes(self) -> Array:
        """The windows as planes of shape (n_channels, n_windows, *window_shape)."""
        return self.scaler.to_planes(self.windows)

    def list_groups(self) -> list[ChannelGroup]:
        """Return the groups of correlated channels."""
        n_channels = self.windows.shape[-1]
        if n_channels == 1:
            return [ChannelGroup([0], np.ones((1, 1)))]
        if self.noise is None:
            covariance = np.zeros((n_channels, n_channels))
        elif self.noise.cross_spectrum is None:
            covariance = np.eye(n_channels)
        else:
            covariance = self.noise.cross_spectrum.reshape(n_channels, n_channels, -1).mean(axis=-1)
        return group_channels(self.planes, covariance)

    def build_group_denoiser(self, group: ChannelGroup) -> Denoiser:
        """Return the denoiser of one group."""
        return PrincipalAxesDenoiser(group.axes, [self._build_component(group, axis) for axis in group.axes.T])

    def _build_component(self, group: ChannelGroup, axis: Array) -> ComponentDenoiser:
        n_jobs = self.options.n_jobs
        is_default_volume = self.options.model is None and self.windows.ndim == 5
        if isinstance(self.model, Cascade) and not is_default_volume:
            return _build_cascade_denoiser(self.model, n_jobs)
        if isinstance(self.model, SparseModel):
            from circlet.priors.sparse import DictionaryDenoiser

            return DictionaryDenoiser(self.model, n_jobs)
        if isinstance(self.model, Cascade | str):
            return self._fit_component(group, axis)
        from circlet.mixture.model import Mixture
        from circlet.priors.mixture import MixtureDenoiser, estimate_unit_ratio

        if not isinstance(self.model, Mixture):
            raise ValueError("model is an audio model, which only denoise takes; omit model, or pass a mixture")
        sigmas = [self.scaler.stabilizers[channel].sigma for channel in group.channels]
        plane_unit = math.hypot(*sigmas) / math.sqrt(len(sigmas))
        return MixtureDenoiser(self.model, plane_unit * estimate_unit_ratio(self.model.origin, self.windows), n_jobs)

    def _fit_component(self, group: ChannelGroup, axis: Array) -> ComponentDenoiser:
        """Return the default volume prior or the "self" prior, fitted to the windows along one principal axis."""
        n_jobs = self.options.n_jobs
        is_noisy = self.noise is not None
        relative_sigma, spectrum = project_noise((self.noise or PlaneNoise()).select_planes(group.channels), axis)
        scale = relative_sigma or 1
        windows = np.tensordot((axis / scale).astype(np.float32), self.planes[group.channels], 1)
        if isinstance(self.model, Cascade):
            slice_model = load_default_model(2, self.options.preset)
            assert isinstance(slice_model, Cascade)
            blend = VolumeDenoiser(
                _build_cascade_denoiser(self.model, n_jobs), _build_cascade_denoiser(slice_model, n_jobs)
            )
            return blend.fit_slice_weight(windows, spectrum, is_noisy)
        from circlet.priors.mixture import MixtureDenoiser, fit_self_prior

        rng = np.random.default_rng(self.options.random_state)
        return MixtureDenoiser(fit_self_prior(windows, spectrum, is_noisy, rng, n_jobs), 1 / scale, n_jobs)
