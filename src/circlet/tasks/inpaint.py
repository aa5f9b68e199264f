"""Inpainting: the interpolation of missing samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from circlet.operators.base import LeastSquares
from circlet.operators.masking import (
    Masking,
    cover_with_boxes,
    double_planes,
    halve_known,
    halve_planes,
    interpolate_smoothly,
    measure_hole_width,
)
from circlet.operators.texture import MIN_HOLE_WIDTH, iter_large_holes, synthesize_texture
from circlet.priors.factory import is_dictionary
from circlet.priors.options import TaskOptions
from circlet.serialization.pretrained import load_pretrained
from circlet.tasks.inverse import InversePrior, Schedule, has_tuned_prior
from circlet.tasks.request import TaskInput, sample_windows
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import (
    as_float32,
    get_namespace,
    get_result_dtype,
    is_dask_array,
    reject_non_finite,
    to_device_of,
    to_numpy,
    validate_array,
)
from circlet.utils.progress import track_progress
from circlet.utils.types import (
    AnyArray,
    Array,
    EagerArray,
    ModelLike,
    Preset,
    RandomState,
    SignalLike,
    overload_array_types,
)
from circlet.utils.validation import check_finite

# For scattered missing samples, for strokes and holes, and for mostly missing data.
TUNED_SCHEDULES = (
    Schedule(0.6, 0.091, 7, 2, (0.11, -0.3), (1.29, 2.6), (1.5, 1.25)),
    Schedule(0.55, 0.18, 11, 3, (-0.3, -0.25), (2.3, 3.2), (1.2, 1.33)),
    Schedule(1.1, 0.15, 12, 3, (-0.2, -0.2), (2.2, 3.0), (1.2, 1.33)),
)
GENERAL_SCHEDULES = (
    Schedule(0.5, 0.05, 12, 3, (0.25, 0.25), (1.2, 1.2)),
    Schedule(0.8, 0.05, 16, 4, (0.25, 0.25), (1.4, 1.4)),
    Schedule(0.9, 0.05, 18, 4, (0.25, 0.25), (1.5, 1.5)),
)
MIN_CLUSTERED_FRACTION = 0.45  # of a missing sample's neighbors that are missing too
MULTISCALE_WIDTH = 8  # holes this wide are initialized from a solution at half the size
BASE_HALOS = {2: 14, 3: 6}  # by the number of signal axes
MAX_BOX_SIZES = {2: 1 << 19, 3: 1 << 21}


@overload_array_types
def inpaint(
    signal: SignalLike,
    missing: SignalLike | Sequence[tuple[float, float]] | None = None,
    *,
    model: ModelLike | None = None,
    channel_axis: int | None = None,
    batch_axes: int | Sequence[int] = (),
    sample_rate: float | None = None,
    preset: Preset = "best",
    random_state: RandomState = 0,
    n_jobs: int | None = None,
) -> AnyArray:
    """Fill in scattered samples, scratches, text, holes, missing slices and dropouts.

    Holes of 25 samples or more in every direction continue the texture around them.

    Parameters
    ----------
    signal : array
        Values under the mask are ignored. NaN always counts as missing.
    missing : array of bool, or list of (start, stop), optional
        True, or not zero, where a sample is unknown. It has the signal's shape, with or without its channel and batch
        axes. For audio it may be ranges in seconds, and for a time series ranges of samples.
    model, channel_axis, batch_axes, sample_rate, preset, random_state, n_jobs
        As for `denoise`.

    Returns
    -------
    array
        Floats, in the shape and units of `signal`. The known samples are unchanged.

    Examples
    --------
    >>> import circlet, numpy as np
    >>> ramp = np.add.outer(np.arange(40.0), np.arange(40.0))
    >>> missing = np.random.default_rng(0).random(ramp.shape) < 0.3
    >>> bool(np.abs(circlet.inpaint(ramp * ~missing, missing) - ramp).mean() < 0.1)
    True
    """
    task = TaskInput(signal, channel_axis, batch_axes, sample_rate)
    options = task.resolve_options(model, preset, random_state, n_jobs)
    uses_dictionary = is_dictionary(options.model)
    if len(task.shape) == 1 and not uses_dictionary and _is_range_list(missing):
        return _inpaint_series(task, options, missing)  # type: ignore[arg-type]
    mask = _arrange_mask(missing, task)
    if uses_dictionary:
        return task.run_untiled(partial(_inpaint_with_dictionary, options), mask)
    if len(task.shape) == 1:
        return _inpaint_series(task, options, (), mask)
    return task.run(partial(plan_inpaint, options), mask)


def _is_range_list(missing: object) -> bool:
    return isinstance(missing, list | tuple) and all(isinstance(item, list | tuple) for item in missing)


def _arrange_mask(missing: SignalLike | None, task: TaskInput) -> AnyArray:
    """Return the mask in the canonical axis order, with all batch axes, and one channel or all."""
    mask = np.zeros(task.shape, bool) if missing is None else validate_array(missing, "missing") != 0
    axes = task.axes
    shape = tuple(task.signal.shape)
    all_axes = range(len(shape))
    for mask_axes in (all_axes, sorted((*axes.batch, *axes.signal)), axes.signal, sorted({*all_axes} - {*axes.batch})):
        if len(mask_axes) == mask.ndim and all(
            length == shape[axis] or (length == 1 and axis not in axes.signal)
            for length, axis in zip(mask.shape, mask_axes, strict=True)
        ):
            return task.arrange_auxiliary(mask[tuple(slice(None) if axis in mask_axes else None for axis in all_axes)])
    raise ValueError(
        f"missing has shape {tuple(mask.shape)}, expected the signal's shape {shape}, with or without its channel axis"
    )


def _inpaint_series(
    task: TaskInput, options: TaskOptions, time_ranges: Sequence[Sequence[float]], *mask: AnyArray
) -> AnyArray:
    from circlet.tasks.audio.inpaint import build_sample_indices, plan_audio_inpaint

    build_plan = partial(plan_audio_inpaint, task.sample_rate, options, time_ranges)
    return task.run(build_plan, build_sample_indices(task.array), *mask, on_host=True)


def _inpaint_with_dictionary(options: TaskOptions, signal: Array, missing: Array) -> Array:
    from circlet.priors.dictionary import inpaint_with_dictionary

    check_finite(np.where(missing, 0, signal), allow_nan=True)
    return inpaint_with_dictionary(signal, missing, options.model, options.n_jobs)  # type: ignore[arg-type]


def plan_inpaint(options: TaskOptions, signal: AnyArray, mask: AnyArray) -> TilePlan:
    """Plan `inpaint` for an image or volume of shape (*signal_shape, n_channels). `mask` has one channel or all."""
    is_missing = mask | (signal != signal)
    n_axes = signal.ndim - 1
    if any(bool(is_missing[..., channel].all()) for channel in range(signal.shape[-1])):
        raise ValueError("every sample of a channel is missing; check whether the mask is inverted")
    if n_axes == 3 and options.model is None and _measure_width(is_missing, (1, 2)) >= MULTISCALE_WIDTH:
        # The default prior may denoise slice by slice, which cannot fill a slice from its neighbors.
        options = replace(options, model=load_pretrained("volume" if options.preset == "best" else "volume-fast"))
    prior = InversePrior.from_windows(options, _interpolate_windows(signal, is_missing))
    width = _measure_width(is_missing, range(n_axes))
    # A hole's texture is searched further away than its structure is felt.
    halo = _compute_halo(width, n_axes) * (2 if 2 * width > MIN_HOLE_WIDTH else 1)
    schedules = TUNED_SCHEDULES if has_tuned_prior(options, n_axes) else GENERAL_SCHEDULES
    return TilePlan(partial(_inpaint_tile, prior, schedules), [halo] * n_axes)


def _compute_halo(hole_width: int, n_axes: int) -> int:
    return BASE_HALOS[n_axes] + 2 * hole_width


def _measure_width(is_missing: AnyArray, axes: Sequence[int]) -> int:
    if not is_dask_array(is_missing):
        return measure_hole_width(is_missing, axes)
    widths = is_missing.map_blocks(  # type: ignore[union-attr]
        lambda chunk: np.full([1] * chunk.ndim, measure_hole_width(chunk, axes)),
        chunks=(1,) * is_missing.ndim,
        dtype=int,
    )
    return 2 * int(widths.max().compute())  # a hole may continue in the next chunk


def _interpolate_windows(signal: AnyArray, is_missing: AnyArray) -> Array:
    """Return `sample_windows` of the signal, with the missing samples interpolated smoothly."""
    is_known = np.moveaxis(~sample_windows(is_missing), -1, 0).copy()
    channels = np.where(is_known, np.moveaxis(sample_windows(signal), -1, 0), 0).astype(np.float64, order="C")
    check_finite(channels)
    axes = tuple(range(1, channels.ndim))
    means = channels.sum(axis=axes, keepdims=True) / np.maximum(1, is_known.sum(axis=axes, keepdims=True))
    channels -= means
    scales = np.abs(channels * is_known).max(axis=axes, keepdims=True) + np.finfo(float).tiny
    planes = (channels * is_known / scales).astype(np.float32).reshape(-1, *channels.shape[2:])
    filled = interpolate_smoothly(planes, is_known.reshape(planes.shape))
    return np.moveaxis(filled.reshape(channels.shape) * scales + means, 0, -1)


def _inpaint_tile(prior: InversePrior, schedules: Sequence[Schedule], tile: EagerArray, mask: EagerArray) -> EagerArray:
    xp = get_namespace(tile)
    n_axes = tile.ndim - 1
    result = xp.asarray(tile, dtype=get_result_dtype(tile), copy=True)
    is_missing = mask | xp.isnan(result)
    result[is_missing] = 0
    reject_non_finite(result)
    missing_planes = xp.stack(xp.unstack(is_missing, axis=-1))
    width = measure_hole_width(missing_planes, range(1, tile.ndim))
    boxes = cover_with_boxes(xp.any(missing_planes, axis=0), _compute_halo(width, n_axes), MAX_BOX_SIZES[n_axes])
    for core, outer in track_progress(boxes, len(boxes), "regions") if len(boxes) > 1 else boxes:
        is_known = ~missing_planes[:, *outer]
        planes = _solve_box(prior, schedules, prior.scaler.to_planes(result[outer]) * is_known, is_known)
        inner = (slice(span.start - box.start, span.stop - box.start) for span, box in zip(core, outer, strict=True))
        result[core] = xp.where(is_missing[core], prior.scaler.to_signal(planes[:, *inner], result.dtype), result[core])
    if 2 * width > MIN_HOLE_WIDTH // 2:
        is_blank = to_numpy(xp.all(missing_planes, axis=0))
        for window, is_hole, hole_width in iter_large_holes(is_blank):
            planes = synthesize_texture(
                to_numpy(prior.scaler.to_planes(result[window])), is_blank[window], is_hole, hole_width
            )
            textured = prior.scaler.to_signal(to_device_of(tile, planes), result.dtype)
            result[window] = xp.where(to_device_of(tile, is_hole[..., None]), textured, result[window])
    return result


def _measure_clustering(is_known: EagerArray) -> float:
    """Return the fraction of a missing sample's neighbors that are missing too."""
    xp = get_namespace(is_known)
    fractions = halve_planes(as_float32(~is_known))
    cell_size = 2 ** (is_known.ndim - 1)
    mean_count = cell_size * float(xp.sum(fractions * fractions)) / max(float(xp.sum(fractions)), 1e-9)
    return max(0.0, (mean_count - 1) / (cell_size - 1))


def _solve_box(
    prior: InversePrior, schedules: Sequence[Schedule], planes: EagerArray, is_known: EagerArray
) -> EagerArray:
    operator = Masking(is_known)
    width = measure_hole_width(~is_known, range(1, planes.ndim))
    if width >= MULTISCALE_WIDTH and min(planes.shape[1:]) >= 4 * MULTISCALE_WIDTH:
        coarse = _solve_box(prior, schedules, *halve_known(planes, is_known))
        initial_estimate = operator.apply_prox(double_planes(coarse, planes.shape), planes, 0.0)
    else:
        initial_estimate = interpolate_smoothly(planes, is_known)
    is_clustered = _measure_clustering(is_known) > MIN_CLUSTERED_FRACTION
    is_mostly_missing = float(as_float32(is_known).mean()) < 0.5
    schedule = schedules[2 if is_mostly_missing else int(is_clustered)]
    return prior.solve(LeastSquares(operator, planes, 0.0, initial_estimate), schedule)
