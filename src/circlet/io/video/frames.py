"""Access the samples of video frames, as planes in their own color space or as RGB."""

from collections.abc import Sequence

import av
import numpy as np
from av.video.reformatter import Interpolation

from circlet.io.signal_file import quantize_samples
from circlet.utils.types import Array, FloatArray

_RGB_SCALE = 257  # from 0..255 to 16 bits
_PRECISE_CONVERSION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)


def select_planar_format(pixel_format: av.VideoFormat) -> str:
    """Return the little-endian format with one plane per component that holds `pixel_format` without loss."""
    components = pixel_format.components
    bit_depth = max(component.bits for component in components)
    has_alpha = any(component.is_alpha for component in components)
    is_planar = len({component.plane for component in components}) == len(components) and not pixel_format.has_palette
    if is_planar and 8 <= bit_depth <= 16 and not pixel_format.is_big_endian:
        return pixel_format.name
    depth_suffix = "" if bit_depth <= 8 else f"{bit_depth if bit_depth in (10, 12) else 16}le"
    if len(components) == 1 and not pixel_format.has_palette:
        return f"gray{depth_suffix}"
    if pixel_format.is_rgb or pixel_format.has_palette or len(components) < 3:
        return f"{'gbrap' if has_alpha else 'gbrp'}{depth_suffix}"
    subsampling = {(1, 2): "422", (2, 2): "420"}.get(
        (4 // pixel_format.chroma_height(4), 4 // pixel_format.chroma_width(4)), "444"
    )
    return f"{'yuva' if has_alpha else 'yuv'}{subsampling}p{depth_suffix}"


def read_plane_groups(frame: av.VideoFrame) -> list[FloatArray]:
    """Return the stored values of a planar frame as float32 (channels, height, width): RGB, or luma and chroma."""
    return [np.array(planes, np.float32) for planes in _get_plane_groups(frame)]


def write_plane_groups(frame: av.VideoFrame, groups: Sequence[Array]) -> av.VideoFrame:
    """Replace the samples of `frame`, except alpha, by `groups`, and return it. All its properties are preserved."""
    frame.make_writable()
    max_value = 2 ** frame.format.components[0].bits - 1
    for planes, group in zip(_get_plane_groups(frame), groups, strict=True):
        for plane, values in zip(planes, group, strict=True):
            plane[:] = quantize_samples(values, plane.dtype, max_value=max_value)
    return frame


def read_rgb(frame: av.VideoFrame) -> FloatArray:
    """Return `frame` as it is displayed, with shape (height, width, 3) and values in 0..255."""
    samples = frame.reformat(format="rgb48le", dst_color_range="JPEG", interpolation=_PRECISE_CONVERSION).to_ndarray()
    return np.rot90(samples, round(frame.rotation / 90)) / np.float32(_RGB_SCALE)


def write_rgb(frame: av.VideoFrame, before: FloatArray, after: Array) -> av.VideoFrame:
    """Return `frame` changed from `before`, its `read_rgb`, to `after`, which may be larger.

    At the same size only the change is converted, so that the other pixels keep their exact values.
    """
    if after.shape != before.shape and frame.format.chroma_width(2) == 1:  # encoders reject an odd size
        after = after[: after.shape[0] // 2 * 2, : after.shape[1] // 2 * 2]
    groups = _convert_rgb(frame, after)
    if after.shape == before.shape:
        changes = [new - old for new, old in zip(groups, _convert_rgb(frame, before), strict=True)]
        groups = [group + change for group, change in zip(read_plane_groups(frame), changes, strict=True)]
    return write_plane_groups(frame.reformat(groups[0].shape[2], groups[0].shape[1]), groups)


def _convert_rgb(template: av.VideoFrame, rgb: Array) -> list[FloatArray]:
    samples = quantize_samples(np.rot90(rgb, -round(template.rotation / 90)), np.uint16, _RGB_SCALE)
    converted = av.VideoFrame.from_ndarray(samples, "rgb48le").reformat(
        format=template.format.name,
        src_color_range="JPEG",
        dst_colorspace=template.colorspace,
        dst_color_range=template.color_range,
        interpolation=_PRECISE_CONVERSION,
    )
    return read_plane_groups(converted)


def _get_plane_groups(frame: av.VideoFrame) -> list[list[Array]]:
    """Return views of the color planes, grouped by size and meaning."""
    views = []
    for component in frame.format.components[:3]:
        plane = frame.planes[component.plane]
        dtype = np.dtype(np.uint8 if component.bits <= 8 else "<u2")
        rows = np.frombuffer(memoryview(plane), dtype).reshape(-1, abs(plane.line_size) // dtype.itemsize)
        views.append(rows[:: np.sign(plane.line_size)][: plane.height, : plane.width])
    return [views] if frame.format.is_rgb or len(views) == 1 else [views[:1], views[1:]]
