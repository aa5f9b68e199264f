"""Detecting a 2x2 color filter mosaic in a single-channel image, and viewing its four phases as channels."""

import numpy as np

from circlet.utils.backend import get_namespace
from circlet.utils.types import Array, EagerArray

MIN_STEP_RATIO = 1.15  # of the steps between neighbors to those between pixels of one phase; at most 1 in other images
MIN_ALTERNATION = 0.5  # the share of the steps that alternates in sign throughout a run; 0.27 for white noise
RUN_LENGTH = 30
MIN_SIDE = 32
SAMPLE_ROW_COUNT = 64


def is_mosaic(windows: Array) -> bool:
    """Return whether `windows`, of shape (n_windows, height, width, n_channels), alternate along both axes."""
    if windows.shape[-1] > 1 or min(windows.shape[1:3]) < MIN_SIDE:
        return False
    for lines in (windows[..., 0], windows[..., 0].swapaxes(1, 2)):
        lines = lines[:, :: (len(lines) * lines.shape[1] // SAMPLE_ROW_COUNT) | 1].astype(np.float64)
        steps = [np.abs(lines[..., lag:] - lines[..., :-lag]) for lag in (1, 2)]
        limit = np.quantile(steps[0], 0.9)  # outliers and the edges of masks would dominate the means
        near, far = (np.minimum(step, limit).mean() for step in steps)
        runs = np.diff(lines).clip(-limit, limit)[..., : (lines.shape[-1] - 1) // RUN_LENGTH * RUN_LENGTH]
        alternation = np.abs(runs.reshape(-1, RUN_LENGTH) @ (-1.0) ** np.arange(RUN_LENGTH)).mean() / RUN_LENGTH
        if near <= MIN_STEP_RATIO * far or alternation <= MIN_ALTERNATION * near:
            return False
    return True


def split_phases(image: EagerArray) -> EagerArray:
    """Return `image`, of shape (..., height, width, 1), as four channels of half the size, rounded up."""
    rows, columns = (np.arange(length + length % 2) for length in image.shape[-3:-1])
    rows[image.shape[-3] :] -= 2
    columns[image.shape[-2] :] -= 2
    phases = [image[..., rows[i::2, None], columns[j::2], 0] for i, j in np.ndindex(2, 2)]
    return get_namespace(image).stack(phases, axis=-1)


def merge_phases(phases: EagerArray, height: int, width: int) -> EagerArray:
    """Invert `split_phases` for an image of shape (height, width, 1)."""
    xp = get_namespace(phases)
    blocks = xp.permute_dims(xp.reshape(phases, (*phases.shape[:2], 2, 2)), (0, 2, 1, 3))
    return xp.reshape(blocks, (2 * len(phases), -1, 1))[:height, :width]
