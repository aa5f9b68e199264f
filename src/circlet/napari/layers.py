"""Read the axes, the visible region and the geometry of napari layers."""

from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels

from circlet.pipeline.regions import center_region
from circlet.utils.types import ArraySource, Slices

MAX_PREVIEW_SIDE = 512
_MAX_VOLUME_PREVIEW_SIDE = 192
_PREVIEW_DEPTH = 12
_MIN_PREVIEW_SIDE = 64  # the noise cannot be estimated from less
_MIN_DEPTH = 5  # as for the pages of a TIFF file
_LETTER_BY_LABEL = {"x": "X", "y": "Y", "z": "Z", "depth": "Z", "c": "C", "channel": "C", "t": "T", "time": "T"}
_COPIED_ATTRIBUTES = (
    *("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels"),
    *("rgb", "contrast_limits", "gamma", "colormap", "blending", "interpolation2d"),
)


def get_full_resolution(layer: Image | Labels) -> ArraySource:
    """Return the data of `layer`, or the first level of a multiscale layer."""
    return layer.data[0] if layer.multiscale else layer.data


def infer_layer_axes(layer: Image, viewer: ViewerModel) -> str:
    """Return one letter of `SignalFile.axes` per axis of the data of `layer`.

    The axis labels of the layer or the viewer decide. An unlabeled third-last axis is depth unless it is short, and
    other leading axes are batch axes.
    """
    label_pairs = zip(layer.axis_labels, viewer.dims.axis_labels[-layer.ndim :], strict=True)
    letters = [_LETTER_BY_LABEL.get(own.lower()) or _LETTER_BY_LABEL.get(shared.lower()) for own, shared in label_pairs]
    if "X" not in letters or "Y" not in letters:
        letters[-2:] = "YX"
    is_deep = layer.ndim > 2 and get_full_resolution(layer).shape[layer.ndim - 3] >= _MIN_DEPTH
    if is_deep and letters[-3] is None and "Z" not in letters:
        letters[-3] = "Z"
    axes = "".join(letter or "T" for letter in letters)
    return f"{axes}C" if layer.rgb else axes


def find_visible_region(layer: Image, viewer: ViewerModel, axes: str) -> Slices:
    """Return the visible part of the full-resolution data of `layer`, limited in size around its center.

    A hidden signal axis gets a slab around the current slice, and the channel axis is taken whole.
    """
    shape = get_full_resolution(layer).shape
    corners = layer.corner_pixels * layer.downsample_factors[layer.data_level]
    current_index = np.rint(layer.world_to_data(viewer.dims.point)).astype(int)
    displayed_axes = [axis - (viewer.dims.ndim - layer.ndim) for axis in viewer.dims.displayed]
    max_side = _MAX_VOLUME_PREVIEW_SIDE if "Z" in axes else MAX_PREVIEW_SIDE
    if len(displayed_axes) == 3:
        max_side = _MIN_PREVIEW_SIDE
    center = []
    size = []
    for axis, letter in enumerate(axes):
        if letter == "C" or axis >= layer.ndim:
            center.append(0)
            size.append(shape[axis])
        elif axis in displayed_axes:
            first, last = corners[:, axis]
            center.append(int(first + last + 1) // 2)
            size.append(int(np.clip(last - first + 1, _MIN_PREVIEW_SIDE, max_side)))
        else:
            center.append(int(current_index[axis]))
            size.append(1 if letter == "T" else _PREVIEW_DEPTH)
    return center_region(shape, center, size)


def build_layer_keywords(layer: Image, region: Slices) -> dict[str, Any]:
    """Return the `add_image` keywords that overlay an array on `region` of `layer`, with the same appearance."""
    keywords = {name: getattr(layer, name) for name in _COPIED_ATTRIBUTES}
    origin = [span.start for span in region[: layer.ndim]]
    keywords["translate"] = layer.affine.inverse(layer.data_to_world(origin))
    keywords["affine"] = layer.affine.affine_matrix.copy()
    return keywords
