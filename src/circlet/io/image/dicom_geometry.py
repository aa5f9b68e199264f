"""The order and the positions of DICOM slices (PS3.3, C.7.6.2), in the patient's LPS coordinates in millimeters."""

from dataclasses import dataclass

import numpy as np
from pydicom import Dataset

from circlet.utils.types import FloatArray

_POSITION_TOLERANCE = 1e-2  # millimeters
_STEP_TOLERANCE = 0.05  # fraction of the mean step
_DIRECTION_TOLERANCE = 1e-3
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


@dataclass(frozen=True)
class Frame:
    """One plane of a dataset."""

    dataset: Dataset
    index: int = 0

    def get_value(self, keyword: str, group_keyword: str) -> object:
        """Return an attribute from the frame's functional group `group_keyword`, the shared one, or the dataset."""
        per_frame = self.dataset.get("PerFrameFunctionalGroupsSequence") or []
        for groups in [
            *per_frame[self.index : self.index + 1],
            *(self.dataset.get("SharedFunctionalGroupsSequence") or []),
        ]:
            for group in groups.get(group_keyword) or []:
                if group.get(keyword) is not None:
                    return group.get(keyword)
        return self.dataset.get(keyword)

    def get_numbers(self, keyword: str, group_keyword: str, count: int) -> FloatArray | None:
        """Return `get_value` as an array of `count` numbers, or None if it is absent or malformed."""
        try:
            numbers = np.array(self.get_value(keyword, group_keyword), float).reshape(count)
        except (TypeError, ValueError):
            return None
        return numbers if np.isfinite(numbers).all() else None

    def get_position(self) -> FloatArray | None:
        """Return the center of the first pixel."""
        return self.get_numbers("ImagePositionPatient", "PlanePositionSequence", 3)

    def get_directions(self) -> FloatArray | None:
        """Return the unit vectors along a row and along a column, with shape (2, 3)."""
        directions = self.get_numbers("ImageOrientationPatient", "PlaneOrientationSequence", 6)
        return None if directions is None else directions.reshape(2, 3)

    def get_spacing(self) -> FloatArray | None:
        """Return the (x, y) pixel spacing."""
        spacing = self.get_numbers("PixelSpacing", "PixelMeasuresSequence", 2)
        return None if spacing is None else spacing[::-1]

    def get_pixel_steps(self) -> FloatArray | None:
        """Return the displacements to the next column and to the next row, with shape (2, 3)."""
        directions = self.get_directions()
        spacing = self.get_spacing()
        return None if directions is None or spacing is None else directions * spacing[:, None]


def arrange_frames(frames: list[Frame]) -> tuple[list[int], int, FloatArray | None]:
    """Sort `frames`, which are in acquisition order, into volumes.

    Returns
    -------
    order
        The indices of the frames, by volume and then along the slice normal.
    volume_count
        The number of volumes: time points, echoes or diffusion directions.
    step : ndarray of shape (3,), or None
        The displacement between slices. If the frames are not evenly spaced parallel slices, it is None, `order` is
        unchanged and `volume_count` is 1.
    """
    unordered = (list(range(len(frames))), 1, None)
    positions = [frame.get_position() for frame in frames]
    directions = [frame.get_directions() for frame in frames]
    if any(vector is None for vector in positions + directions):
        return unordered
    position_array = np.array(positions)
    direction_array = np.array(directions)
    if np.ptp(direction_array, axis=0).max() > _DIRECTION_TOLERANCE:
        return unordered
    depths = position_array @ np.cross(*direction_array[0])
    sorted_depths = np.sort(depths)
    slice_starts = sorted_depths[np.diff(sorted_depths, prepend=-np.inf) > _POSITION_TOLERANCE]
    slice_indices = np.searchsorted(slice_starts, depths, side="right") - 1
    if len(slice_starts) < 2 or np.ptp(np.bincount(slice_indices)):
        return unordered
    order = np.argsort(slice_indices, kind="stable").reshape(len(slice_starts), -1).T
    steps = np.diff(position_array[order], axis=1).reshape(-1, 3)
    step = steps.mean(axis=0)
    if np.abs(steps - step).max() > _STEP_TOLERANCE * np.linalg.norm(step):
        return unordered
    return order.ravel().tolist(), len(order), step


def build_affine(frame: Frame, step: FloatArray | None) -> FloatArray | None:
    """Return the 4x4 map from (x, y, z) indices to RAS millimeters, for a volume that starts at `frame`."""
    position = frame.get_position()
    pixel_steps = frame.get_pixel_steps()
    if position is None or pixel_steps is None:
        return None
    if step is None:
        thickness = frame.get_numbers("SliceThickness", "PixelMeasuresSequence", 1)
        normal = np.cross(*pixel_steps)
        step = normal / np.linalg.norm(normal) * (1 if thickness is None else thickness)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*pixel_steps, step, position])
    return _LPS_TO_RAS @ affine
