"""Running a context cascade on the CPU: memory layout, and the division of each layer between threads."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np

from circlet.cascade import context_kernel as kernel
from circlet.cascade.context_kernel import BATCH, BlockWeights, PassWeights
from circlet.cascade.context_model import ContextArchitecture, Layer, Weights
from circlet.simd.vector import LANES, aligned_zeros
from circlet.utils.parallel import resolve_thread_count, thread_map
from circlet.utils.progress import track_progress
from circlet.utils.types import Array

MIN_PIXELS_PER_THREAD = 1 << 14
MAX_CACHED_FLOATS = 1 << 24  # a thread keeps a buffer up to this size, since new memory costs page faults

_thread_state = threading.local()


class _Grid:
    """The flattened positions of one level's patches."""

    def __init__(self, row_count: int, column_count: int) -> None:
        self.row_count = row_count
        self.column_count = column_count
        self.pitch = column_count + 2
        # The last batch may overrun. An odd number of cache lines keeps the channels in different cache sets.
        self.size = (((row_count + 2) * self.pitch + 2 * BATCH) // LANES + 1 | 1) * LANES
        self.positions = np.arange(self.pitch + 1, (row_count + 1) * self.pitch, BATCH)
        # Patches of consecutive bands overlap; those of every second band do not, and so can be added concurrently.
        band_length = max(4, (2 * self.pitch + 2) // BATCH + 1)
        self.band_indices = np.arange(len(self.positions)) // band_length
        self.mask = np.zeros(self.size, np.float32)
        self.view_interior(self.mask)[...] = 1

    def view_interior(self, state: Array) -> Array:
        """Return the real positions of `state`, shape (..., row_count, column_count)."""
        rows = state[..., self.pitch : (self.row_count + 1) * self.pitch]
        return rows.reshape(*state.shape[:-1], self.row_count, self.pitch)[..., 1:-1]


_get_grid = lru_cache(maxsize=12)(_Grid)


def _get_buffer(name: str, size: int) -> Array:
    """Return this thread's buffer of `size` finite floats."""
    buffer = getattr(_thread_state, name, ())
    if len(buffer) < size:
        buffer = aligned_zeros((size,), np.float32)
        if size <= MAX_CACHED_FLOATS:
            setattr(_thread_state, name, buffer)
    return np.asarray(buffer)[:size]


def _fold_pass_weights(layer: Layer, weights: Weights) -> PassWeights:
    folded = {name: weights[name][0].copy() for name in PassWeights._fields}
    filters = folded["filters"].reshape(len(folded["filters"]), layer.side**2, -1)
    filters = (filters - np.einsum("fsp->fp", filters)[:, None] / layer.side**2).reshape(len(filters), -1)
    folded["filters"] = filters * np.exp(weights["log_input_scale"].T)
    folded["synthesis"] = folded["synthesis"] * (
        np.exp(weights["log_output_scale"]) / (layer.side // layer.stride) ** 2
    )
    state_width = len(folded["output"]) - 2 * len(filters)
    folded["gate"][:, :-state_width] *= math.log(2)
    folded["output"][: len(filters)] /= math.log(2)
    folded["output_bias"][: len(filters)] /= math.log(2)
    return PassWeights(**folded)


class _Execution:
    """The state of one run."""

    def __init__(self, architecture: ContextArchitecture, planes: Array, n_jobs: int | None) -> None:
        _, height, width = planes.shape
        self.thread_count = max(1, min(resolve_thread_count(n_jobs), height * width // MIN_PIXELS_PER_THREAD))
        self.planes = planes
        self.noise = np.zeros(planes.shape, np.float32)
        self.grids = [_get_grid(height >> level, width >> level) for level in range(1, len(architecture.widths) + 1)]
        self.states = []
        for level, (grid, state_width) in enumerate(zip(self.grids, architecture.widths, strict=True)):
            self.states.append(_get_buffer(f"state{level}", state_width * grid.size).reshape(state_width, -1))
            self.states[-1].fill(0)
        work_sizes = [
            self.grids[layer.level].size * (len(self.states[layer.level]) if layer.code == "B" else 4 * layer.stride**2)
            for layer in architecture.layers
        ]
        self.work = _get_buffer("work", max(work_sizes))
        self.table_size = BATCH * max(sum(map(sum, layer.matrix_shapes.values())) for layer in architecture.layers)

    def _get_table(self) -> Array:
        return _get_buffer("table", self.table_size).reshape(-1, BATCH)

    def _run_ranges(self, function: Callable[[int, int], None], count: int) -> None:
        """Call ``function(start, stop)`` on one part of ``range(count)`` per thread."""
        if self.thread_count == 1:
            function(0, count)
            return
        bounds = [count * index // self.thread_count for index in range(self.thread_count + 1)]
        list(thread_map(lambda ends: function(*ends), pairwise(bounds), self.thread_count))

    def run_pass(self, layer: Layer, weights: Weights, next_retention: float) -> None:
        """Run a Wiener pass, and scale the noise by the retention of the next pass on the same planes."""
        grid = self.grids[layer.level]
        selection = slice(0, 1) if layer.code == "P" else slice(1, 3)
        noisy = self.planes[selection]
        noise = self.noise[selection]
        phase_count = len(noisy) * layer.stride**2
        phases, totals = self.work[: 2 * phase_count * grid.size].reshape(2, phase_count, -1)
        totals.fill(0)
        overhang = (layer.side - layer.stride) // 2
        steps = np.arange(layer.side // layer.stride) - 1
        offsets = (grid.pitch * steps[:, None, None] + steps[:, None] + grid.size * np.arange(phase_count)).ravel()
        layout = layer.stride, overhang, grid.pitch
        self._run_ranges(partial(kernel.split_phases, noisy, noise, *layout, phases), noisy.shape[1] + 2 * overhang)
        arguments = _fold_pass_weights(layer, weights), phases, offsets, grid.mask, self.states[layer.level], totals

        def run_bands(parity: int, start: int, stop: int) -> None:
            bands = grid.band_indices
            positions = grid.positions[(bands % 2 == parity) & (bands >= 2 * start) & (bands < 2 * stop)]
            kernel.run_wiener_pass(*arguments, self._get_table(), positions)

        for parity in range(2):
            self._run_ranges(partial(run_bands, parity), int(grid.band_indices[-1]) // 2 + 1)
        self._run_ranges(partial(kernel.merge_phases, totals, next_retention, *layout, noise), noisy.shape[1])

    def run_block(self, layer: Layer, weights: Weights) -> None:
        """Run a context block."""
        grid = self.grids[layer.level]
        state = self.states[layer.level]
        normalized = self.work[: state.size].reshape(state.shape)
        self._run_ranges(partial(kernel.normalize_state, state, normalized), grid.size // BATCH)
        block_weights = BlockWeights(*(weights[name][0] for name in BlockWeights._fields))
        arguments = block_weights, normalized, grid.pitch, grid.mask, state

        def run_batches(start: int, stop: int) -> None:
            kernel.run_context_block(*arguments, self._get_table(), grid.positions[start:stop])

        self._run_ranges(run_batches, len(grid.positions))

    def resample_state(self, layer: Layer, weights: Weights) -> None:
        """Move the state one level down or up."""
        is_upward = layer.code == "U"
        fine_level = layer.level - is_upward
        grid = self.grids[fine_level + 1]
        arguments = weights["matrix"][0], is_upward, grid.column_count, *self.states[fine_level : fine_level + 2]
        self._run_ranges(lambda *ends: kernel.resample_state(*arguments, self._get_table(), *ends), grid.row_count)


def execute_context_cascade(
    architecture: ContextArchitecture,
    weights: Sequence[Weights],
    planes: Array,
    n_jobs: int | None,
    *,
    predicts_error: bool = False,
) -> tuple[Array, Array | None]:
    """Estimate the noise in one image, as `context_reference.run_context_cascade` does.

    Parameters
    ----------
    architecture : ContextArchitecture
    weights : sequence of mapping
        From `ContextCascade.select_weights`.
    planes : ndarray of shape (1 or 3, height, width)
        C-contiguous finite float32. Height and width are multiples of ``architecture.alignment``.
    n_jobs : int or None
        Threads; the result does not depend on it.
    predicts_error : bool

    Returns
    -------
    noise : ndarray of the shape of `planes`
    log_error : ndarray of shape (2, height // 2, width // 2), or None unless `predicts_error`
    """
    execution = _Execution(architecture, planes, n_jobs)
    skipped_codes = "E" if len(planes) > 1 else "CE"
    steps = [step for step in zip(architecture.layers, weights, strict=True) if step[0].code not in skipped_codes]
    for index, (layer, layer_weights) in enumerate(track_progress(steps, len(steps), "layers")):
        if layer.code == "B":
            execution.run_block(layer, layer_weights)
        elif layer.code in "DU":
            execution.resample_state(layer, layer_weights)
        else:
            retentions = (later["retention"].item() for other, later in steps[index + 1 :] if other.code == layer.code)
            execution.run_pass(layer, layer_weights, next(retentions, 1.0))
    if not predicts_error:
        return execution.noise, None
    log_error = weights[-1]["error"][0] @ execution.states[0] + weights[-1]["error_bias"].T
    return execution.noise, execution.grids[0].view_interior(log_error)
