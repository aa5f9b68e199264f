"""The Poisson-Gaussian noise model of a calibrated sensor."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.fft

from circlet.io.signal_file import SignalFile
from circlet.noise.model import Noise
from circlet.pipeline.result import FileResult
from circlet.tasks.request import sample_windows
from circlet.utils.axes import Axes
from circlet.utils.types import Array
from circlet.utils.validation import check_positive

_BLOCK_SIDE = 8
_FLAT_FRACTION = 0.05
_MIN_FLAT_BLOCKS = 16


@dataclass(frozen=True)
class SensorCalibration:
    """A sensor whose variance at the stored value x is ``read_noise**2 + gain * (x - black_level)``.

    Attributes
    ----------
    gain : float
        Stored values per photoelectron.
    read_noise : float, optional
        The standard deviation without light, in stored values.
    black_level : float, optional
        The mean stored value without light.

    References
    ----------
    Foi, Trimeche, Katkovnik and Egiazarian, "Practical Poissonian-Gaussian noise modeling and fitting for single-image
    raw-data", IEEE Transactions on Image Processing, 2008.
    """

    gain: float
    read_noise: float | None = None
    black_level: float | None = None

    def __post_init__(self) -> None:
        check_positive(self.gain, "--gain")

    def build_noise(self, signal: SignalFile, result: FileResult) -> Noise:
        """Return the noise of `signal`, and report the calibration. Parameters that are None are fitted to `signal`."""
        if signal.n_axes == 1:
            raise ValueError("has one signal axis, but --gain is for images and volumes; use --sigma or --noise")
        read_noise = self.read_noise
        black_level = self.black_level
        if read_noise is None or black_level is None:
            axes = Axes.from_shape(signal.samples.shape, signal.channel_axis, signal.batch_axes)
            dark_mean, dark_variance = _measure_dark_blocks(
                sample_windows(axes.arrange(signal.samples), len(axes.batch))
            )
            if black_level is None:
                # Only read_noise**2 - gain * black_level is identifiable, so with neither given, take no read noise.
                read_noise = read_noise or 0.0
                black_level = dark_mean - max(dark_variance - read_noise**2, 0) / self.gain
            else:
                read_noise = math.sqrt(max(dark_variance - self.gain * (dark_mean - black_level), 0))
        # The same line, anchored at one photoelectron: a `Noise` with level 0 would mean no noise at any brightness.
        level = math.sqrt(read_noise**2 + self.gain**2)
        noise = Noise(np.array([level]), growth=np.array([self.gain]), brightness=np.array([black_level + self.gain]))
        message = f"gain {self.gain:g}, read noise {read_noise:.3g}, black level {black_level:.4g}"
        result.add(message, gain=self.gain, read_noise=read_noise, black_level=black_level)
        return noise


def _measure_dark_blocks(windows: Array) -> tuple[float, float]:
    """Return the mean and the noise variance of dark, flat blocks of `windows`, (n_windows, *shape, n_channels).

    Blocks are selected by their low DCT frequencies and measured at the high ones, whose noise is independent of the
    selection (Ponomarenko et al., "An automatic approach to lossy compression of AVIRIS images", IGARSS 2007).
    """
    planes = np.moveaxis(windows, -1, 0).astype(float)
    message = "is too small or too uniform to fit the sensor's offset; pass --read-noise and --black-level"
    if min(planes.shape[-2:]) < _BLOCK_SIDE:
        raise ValueError(message)
    blocks = np.lib.stride_tricks.sliding_window_view(planes, (_BLOCK_SIDE, _BLOCK_SIDE), axis=(-2, -1))
    step = _BLOCK_SIDE // 2
    blocks = blocks[..., ::step, ::step, :, :].reshape(-1, _BLOCK_SIDE, _BLOCK_SIDE)
    blocks = blocks[np.ptp(blocks, axis=(1, 2)) > 0]  # excludes constant padding and missing samples
    if not len(blocks):
        raise ValueError(message)
    means = blocks.mean(axis=(1, 2))
    blocks = blocks[means <= np.median(means)]  # excludes saturation
    powers = scipy.fft.dctn(blocks, axes=(1, 2), norm="ortho") ** 2
    frequencies = np.indices(powers.shape[1:]).sum(axis=0)
    texture = powers[:, (frequencies > 0) & (frequencies < _BLOCK_SIDE)].sum(axis=1)
    flattest = np.argsort(texture)[: max(_MIN_FLAT_BLOCKS, round(_FLAT_FRACTION * len(blocks)))]
    return float(blocks[flattest].mean()), float(powers[flattest][:, frequencies >= _BLOCK_SIDE].mean())
