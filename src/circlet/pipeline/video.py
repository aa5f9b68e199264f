"""Restore the frames and the audio of a video. PyAV is imported only when a container is opened."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import circlet
from circlet.io import registry
from circlet.io.signal_file import FileFormatError, SignalFile, WriteOptions
from circlet.utils.progress import track_progress, use_progress_reporter
from circlet.utils.shell import import_extra
from circlet.utils.types import FloatArray

if TYPE_CHECKING:
    import av

    from circlet.io.video.video import FrameFilter, VideoInfo
    from circlet.priors.temporal import Frame, TemporalDenoiser

Item = TypeVar("Item")


def has_video(path: Path) -> bool:
    """Return whether the file at `path` is a container with a video stream."""
    return _read_video_info(path) is not None


def is_video_job(input_path: Path, output_path: Path) -> bool:
    """Return whether the input has a video stream, and the output's container can store one."""
    if not has_video(input_path):
        return False
    from circlet.io.video.formats import stores_video

    return stores_video(registry.get_suffix(output_path))


def process_video(
    input_path: Path,
    output_path: Path,
    *,
    frame_filter: "FrameFilter | None",
    audio_task: Callable[[SignalFile], SignalFile] | None,
    write_options: WriteOptions | None = None,
    scale_factor: float = 1,
    keeps_thumbnails: bool = True,
) -> tuple[str, dict[str, object]]:
    """Write a restored copy of a video, and return a message and JSON fields that describe it.

    Parameters
    ----------
    frame_filter
        From `build_temporal_filter` or `build_frame_filter`; None copies the video streams.
    audio_task
        Restores the default audio stream, if there is one; None copies the audio streams.
    write_options
        The bitrate and the sample type of the restored audio.
    scale_factor
        The factor by which `frame_filter` enlarges frames, for the size limit.
    keeps_thumbnails
        Whether to copy attached images. Pass False if `frame_filter` removes content.
    """
    from circlet.io.video.container import write_container
    from circlet.io.video.formats import get_output_format
    from circlet.io.video.video import check_frame_size

    info = _read_video_info(input_path)
    assert info is not None
    write_options = write_options or WriteOptions()
    frame_count = 0

    def filter_frames(frames: Iterator["av.VideoFrame"]) -> Iterator["av.VideoFrame"]:
        nonlocal frame_count
        assert frame_filter is not None
        for frame in track_progress(frame_filter(frames), info.frame_count, "frames"):
            frame_count += 1
            yield frame

    if frame_filter:
        check_frame_size(scale_factor * info.width, scale_factor * info.height)
    audio = None
    if audio_task and info.has_audio and get_output_format(registry.get_suffix(output_path)).audio_encoder:
        audio = registry.read_signal(input_path)
        registry.check_writable(audio, output_path, write_options)
        if frame_filter:
            with use_progress_reporter(None):  # the frames take far longer, and there is one progress bar
                audio = audio_task(audio)
        else:
            audio = audio_task(audio)
    elif frame_filter is None:
        raise FileFormatError("has no audio stream to restore")
    elif write_options != WriteOptions():
        raise FileFormatError("--bitrate and --dtype apply to the audio of a video, and none is restored")
    write_container(
        output_path, input_path, audio, filter_frames if frame_filter else None, write_options, keeps_thumbnails
    )
    parts = {"video": f"{frame_count:,} frames" if frame_filter else None, "audio": "audio" if audio else None}
    restored = {kind: text for kind, text in parts.items() if text}
    fields = {"restored_streams": list(restored), "n_frames": frame_count, "frame_shape": (info.height, info.width)}
    return f"restored {' and '.join(restored.values())}", fields


def build_temporal_denoiser(sigma: float | None = None, **keywords: Any) -> "TemporalDenoiser":
    """Return a video denoiser whose spatial passes are `circlet.denoise` with `keywords`."""
    from circlet.noise.model import Noise
    from circlet.priors.temporal import TemporalDenoiser

    def estimate_noise(planes: FloatArray) -> Noise:
        return circlet.estimate_noise(planes, channel_axis=0)

    def denoise_planes(planes: FloatArray, noise: Noise, **overrides: Any) -> FloatArray:
        with use_progress_reporter(None):
            return circlet.denoise(planes, noise=noise, channel_axis=0, **(keywords | overrides))

    denoise_pilot = partial(denoise_planes, preset="fast")
    return TemporalDenoiser(estimate_noise, denoise_pilot, denoise_planes, sigma, n_jobs=keywords.get("n_jobs"))


def build_temporal_filter(
    sigma: float | list[float] | None = None,
    *,
    strength: float = 1.0,
    max_attenuation_db: float | None = None,
    **keywords: Any,
) -> "FrameFilter":
    """Return the filter that denoises frames with their neighbors.

    The arguments are those of `circlet.denoise`. `sigma` is one number, in the stored values of every plane.
    """
    from circlet.io.video.frames import read_plane_groups, write_plane_groups
    from circlet.noise.model import compute_residual_gain

    if isinstance(sigma, list):
        raise ValueError(f"--sigma must be one number for video frames, got {sigma}")
    residual_gain = compute_residual_gain(max_attenuation_db, strength)
    denoiser = build_temporal_denoiser(sigma, strength=max(1.0, strength), **keywords)

    def filter_frames(frames: Iterator["av.VideoFrame"]) -> Iterator["av.VideoFrame"]:
        if residual_gain == 1 or sigma == 0:
            yield from frames
            return
        first_frame = next(frames, None)
        if first_frame is None:
            return
        inputs, outputs = _duplicate(itertools.chain([first_frame], frames))
        denoise = _denoise_fields if first_frame.interlaced_frame else type(denoiser).denoise_frames
        for estimate, frame in zip(denoise(denoiser, map(read_plane_groups, inputs)), outputs, strict=True):
            if residual_gain:
                pairs = zip(estimate, read_plane_groups(frame), strict=True)
                estimate = [group + residual_gain * (noisy - group) for group, noisy in pairs]
            yield write_plane_groups(frame, estimate)

    return filter_frames


def build_frame_filter(task: Callable[[SignalFile], SignalFile]) -> "FrameFilter":
    """Return the filter that applies `task` to each frame alone, as an upright RGB image with values in 0..255."""
    from circlet.io.video.frames import read_rgb, write_rgb

    def filter_frames(frames: Iterator["av.VideoFrame"]) -> Iterator["av.VideoFrame"]:
        for frame in frames:
            rgb = read_rgb(frame)
            with use_progress_reporter(None):
                result = task(SignalFile(rgb, "YXC", np.dtype(np.uint8)))
            yield write_rgb(frame, rgb, np.asarray(result.samples))

    return filter_frames


def read_video_frame(path: Path) -> SignalFile:
    """Return a frame near the middle of a video, as an upright RGB image with values in 0..255."""
    from circlet.io.video.frames import read_rgb
    from circlet.io.video.video import check_frame_size, iter_planar_frames

    info = _read_video_info(path)
    assert info is not None
    check_frame_size(info.width, info.height)
    frame = next(iter_planar_frames(path, info.stream_index, start_fraction=0.5), None)
    if frame is None:
        raise FileFormatError("its video stream has no frames")
    return SignalFile(read_rgb(frame), "YXC", np.dtype(np.uint8))


def _read_video_info(path: Path) -> "VideoInfo | None":
    file_format = registry.get_format(path)
    if file_format is None or file_format.kind != "video":
        return None
    return import_extra("circlet.io.video.video", "video", file_format.name).read_video_info(path)


def _denoise_fields(denoiser: "TemporalDenoiser", frames: Iterable["Frame"]) -> Iterator["Frame"]:
    """Denoise the even and the odd rows of interlaced frames, which were exposed at different times, separately."""

    def denoise_field(source: Iterable["Frame"], parity: int) -> Iterator["Frame"]:
        return denoiser.denoise_frames([group[:, parity::2].copy() for group in frame] for frame in source)

    for even_field, odd_field in zip(*map(denoise_field, _duplicate(frames), (0, 1)), strict=True):
        frame = [np.concatenate(fields, axis=1) for fields in zip(even_field, odd_field, strict=True)]
        for group, even_rows, odd_rows in zip(frame, even_field, odd_field, strict=True):
            group[:, ::2] = even_rows
            group[:, 1::2] = odd_rows
        yield frame


def _duplicate(items: Iterable[Item]) -> tuple[Iterator[Item], Iterator[Item]]:
    """Return two iterators over `items`. `itertools.tee` would hold dozens of consumed frames in its blocks."""
    source = iter(items)
    queues: tuple[deque[Item], deque[Item]] = (deque(), deque())

    def iter_queue(queue: deque[Item]) -> Iterator[Item]:
        while True:
            if not queue:
                item = next(source, None)
                if item is None:
                    return
                for other in queues:
                    other.append(item)
            yield queue.popleft()

    return iter_queue(queues[0]), iter_queue(queues[1])
