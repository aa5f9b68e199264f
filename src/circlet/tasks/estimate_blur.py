"""Blind estimation of a blur kernel."""

from collections.abc import Sequence

import numpy as np

from circlet.noise.mad import estimate_sigma_mad
from circlet.noise.photon import find_saturation_threshold
from circlet.operators.psf_estimation import estimate_kernel
from circlet.tasks.inverse import read_center
from circlet.tasks.request import TaskInput
from circlet.utils.types import AnyArray, Array, SignalLike

MAX_SAMPLE_COUNT = 1 << 22


def estimate_blur(
    signal: SignalLike, *, channel_axis: int | None = None, batch_axes: int | Sequence[int] = ()
) -> Array:
    """Estimate the kernel that `deblur` uses when it is given none.

    The candidates are an anisotropic Gaussian and, for images, a defocus disk of radius up to 20 and a camera shake
    of up to 35 pixels. The blur is taken as the same everywhere and in all channels.

    Parameters
    ----------
    signal : array
        An image or a volume.
    channel_axis, batch_axes
        As for `denoise`.

    Returns
    -------
    ndarray of shape (*batch_shape, *kernel_shape)
        Each kernel has a sum of 1 and its origin at index ``n // 2``. That of a sharp signal is a single 1.

    Examples
    --------
    >>> import circlet, numpy as np, scipy.ndimage, sklearn.datasets
    >>> image = sklearn.datasets.load_sample_image("china.jpg")[150:240, 150:400, 1] / 255
    >>> circlet.estimate_blur(image)
    array([[1.]])
    >>> kernel = circlet.estimate_blur(scipy.ndimage.gaussian_filter(image, 2))
    >>> round((2 * np.pi * kernel.max()) ** -0.5)  # the standard deviation
    2
    """
    task = TaskInput(signal, channel_axis, batch_axes, None)
    kernels = [estimate_item_kernel(task.array[index]) for index in np.ndindex(task.batch_shape)]
    shape = np.max([kernel.shape for kernel in kernels], axis=0)
    padded = [np.pad(kernel, (shape - kernel.shape)[:, None] // 2) for kernel in kernels]
    return np.reshape(padded, (*task.batch_shape, *shape))


def estimate_item_kernel(signal: AnyArray) -> Array:
    """Return the kernel of one image or volume of shape (*signal_shape, n_channels), from its central part."""
    if signal.ndim == 2:
        raise ValueError("the blur is estimated only for images and volumes; pass kernel for a signal with one axis")
    windows = read_center(signal, MAX_SAMPLE_COUNT)[None]
    thresholds = list(map(find_saturation_threshold, np.unstack(windows, axis=-1), estimate_sigma_mad(windows)))
    return estimate_kernel(windows, windows >= thresholds)
