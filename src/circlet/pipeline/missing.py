"""Apply a task to a signal with missing samples (NaN, empty cells, nodata), which stay missing."""

import numpy as np

from circlet.utils.axes import Axes
from circlet.utils.types import Array, DaskArray

_REFLECTION_DEPTH = 32  # samples that a Dask chunk reads from its neighbors


def find_nan_mask(samples: object) -> Array | None:
    """Return the NaN mask of an in-memory array, or None if it has no NaN or is not in memory."""
    if isinstance(samples, np.ndarray) and np.isnan(samples.min()):
        return np.isnan(samples)
    return None


def fill_by_reflection(samples: Array | DaskArray, axes: Axes) -> Array:
    """Return a NumPy or Dask array with each NaN copied from its mirror image about the nearest known sample.

    Unlike interpolation this keeps the noise statistics, so a large hole does not bias a blind denoiser.
    """
    from scipy.ndimage import distance_transform_edt

    if not isinstance(samples, np.ndarray):
        depth = {axis: min(_REFLECTION_DEPTH, samples.shape[axis]) for axis in axes.signal}
        return samples.map_overlap(fill_by_reflection, depth, "none", meta=np.empty(0, samples.dtype), axes=axes)
    missing = np.isnan(samples)
    filled = np.where(missing, 0, samples)
    planes = np.moveaxis(axes.arrange(filled), -1, 0)
    masks = np.moveaxis(axes.arrange(missing), -1, 0)
    for index in np.ndindex(planes.shape[: len(axes.batch) + 1]):
        mask = masks[index]
        if not mask.any() or mask.all():
            continue
        positions = np.nonzero(mask)
        nearest = distance_transform_edt(mask, return_distances=False, return_indices=True)[:, mask]
        mirrored = (2 * nearest - positions).clip(0, np.array(mask.shape)[:, None] - 1)
        planes[index][positions] = planes[index][tuple(np.where(mask[tuple(mirrored)], nearest, mirrored))]
    return filled


def resize_nearest(array: Array, shape: tuple[int, ...]) -> Array:
    """Return `array` resampled to `shape` by nearest-neighbor interpolation."""
    for axis, (old_length, new_length) in enumerate(zip(array.shape, shape, strict=True)):
        if new_length != old_length:
            array = np.take(array, (2 * np.arange(new_length) + 1) * old_length // (2 * new_length), axis)
    return array
