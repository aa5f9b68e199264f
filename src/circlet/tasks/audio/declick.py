"""The declicking plan."""

from collections.abc import Callable
from functools import partial

from circlet.noise.clicks import ClickConfig, remove_clicks
from circlet.priors.options import TaskOptions
from circlet.tiling.audio import check_source, get_audio_rate, make_audio_plan, measure_peak
from circlet.tiling.plan import TilePlan
from circlet.utils.types import ArraySource, FloatArray

TILE_BLOCKS = 256


def plan_declick(source: ArraySource, sample_rate: float | None, options: TaskOptions) -> TilePlan:
    """Return the plan that removes clicks. See `circlet.declick`.

    Parameters
    ----------
    source : ArraySource of shape (n_samples, n_channels)
    sample_rate : float or None
    options : TaskOptions
        Its `model` must be None or "self".
    """
    check_source(source, sample_rate)
    if options.model is not None and options.model != "self":
        raise ValueError("declick estimates its model from the signal; omit model")
    config = ClickConfig.from_sample_rate(get_audio_rate(sample_rate))

    def declick_tile(rows: FloatArray, region: slice) -> FloatArray:
        declick_rows(rows, partial(remove_clicks, config=config))
        return rows[:, region]

    return make_audio_plan(
        declick_tile,
        source,
        tile_length=TILE_BLOCKS * config.block_length,
        halo=config.halo,
        alignment=config.block_length,
        n_jobs=options.n_jobs,
        label="declicking",
    )


def declick_rows(rows: FloatArray, declick_row: Callable[[FloatArray], FloatArray]) -> bool:
    """Apply `declick_row` to each normalized row of `rows`, (n_channels, n), in place. Return whether any changed."""
    is_changed = False
    for row in rows:
        normalized = row - row.mean()
        peak = row.dtype.type(measure_peak(normalized))
        normalized /= peak
        repaired = declick_row(normalized)
        if repaired is not normalized:
            row += (repaired - normalized) * peak
            is_changed = True
    return is_changed
