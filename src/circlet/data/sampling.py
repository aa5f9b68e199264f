"""Sampling training patches from any number of signals in constant memory."""

import math
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from circlet.data.batches import get_row_dtype
from circlet.data.metadata import TrainingMetadata
from circlet.dsp.patches import view_patches
from circlet.dsp.transforms import view_as_real
from circlet.utils.axes import Axes
from circlet.utils.progress import track_progress
from circlet.utils.validation import Array, as_real_array, check_finite

EXTRACTION_BATCH_VALUES = 1 << 21
MAX_HYPERGEOMETRIC_COUNT = 10**9 - 1  # NumPy's limit

Signals = ArrayLike | Iterable[ArrayLike]


def iter_signals(signals: Any) -> Iterable[Any]:
    """Return `signals` as an iterable of signals. An array, or any object with a shape, is one signal."""
    return [signals] if hasattr(signals, "shape") else signals


def as_numeric_array(values: ArrayLike, name: str, *, allow_complex: bool) -> Array:
    """Validate `values` as `as_real_array` does, but accept a complex dtype if `allow_complex`."""
    array = np.asanyarray(values)
    if not allow_complex or array.dtype.kind != "c":
        return as_real_array(array, name)
    as_real_array(np.asarray(array.real), name)
    return np.asarray(np.ma.filled(array, np.nan))


def compute_observed_mean(rows: Array) -> Array:
    """Return the double-precision mean of `rows` along axis 1, which is kept, ignoring NaN; 0 if all are NaN."""
    dtype = np.result_type(rows.dtype, np.float64)
    means = rows.mean(axis=1, keepdims=True, dtype=dtype)
    if not np.isnan(means).any():
        return means
    n_observed = np.maximum((~np.isnan(rows)).sum(axis=1, keepdims=True), 1)
    return np.nansum(rows, axis=1, keepdims=True, dtype=dtype) / n_observed


class LazyPatches:
    """A matrix of patches that are extracted from their signals on indexing, which saves memory if they overlap.

    Attributes
    ----------
    sources : list of arrays of shape (*grid, *patch_shape, n_channels)
        Sliding-window views of the signals.
    locations : array of shape (n_rows, 2)
        For each row, the index of its source and its flat position in that source's grid.
    """

    def __init__(self, n_rows: int, row_shape: tuple[int, ...], dtype: np.dtype[Any], remove_mean: bool) -> None:
        self.row_shape = row_shape
        self.dtype = dtype
        self.remove_mean = remove_mean
        self.sources: list[Array] = []
        self.locations = np.zeros((n_rows, 2), np.int64)

    @property
    def shape(self) -> tuple[int, int]:
        """(n_rows, n_features)."""
        return len(self.locations), math.prod(self.row_shape)

    @property
    def nbytes(self) -> int:
        """Size of all rows as one array."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: slice | Array) -> Array:
        source_indices, positions = self.locations[index].T
        rows = np.empty((len(positions), self.shape[1]), self.dtype)
        order = np.argsort(source_indices)
        for slots in np.split(order, 1 + np.flatnonzero(np.diff(source_indices[order]))) if len(rows) else ():
            self.extract_patches(self.sources[source_indices[slots[0]]], positions[slots], rows, slots)
        return rows

    def extract_patches(self, source: Array, positions: Array, rows: Array, slots: Array) -> None:
        """Write the patches of `source` at `positions` to ``rows[slots]``."""
        grid_shape = source.shape[: -len(self.row_shape)]
        step = max(1, EXTRACTION_BATCH_VALUES // self.shape[1])
        for start in range(0, len(slots), step):
            batch = source[np.unravel_index(positions[start : start + step], grid_shape)]
            batch = batch.astype(get_row_dtype(source.dtype), copy=False).reshape(len(batch), -1, batch.shape[-1])
            if self.remove_mean:
                batch -= compute_observed_mean(batch)
            rows[slots[start : start + step]] = batch.reshape(len(batch), -1)


class _Reservoir:
    """A uniform sample, without replacement, of the patches of all signals added so far.

    It stores copies of the signals while they total under a quarter of the sample's size, and the rows after that.
    """

    def __init__(self, patches: LazyPatches, rng: np.random.Generator) -> None:
        self.patches = patches
        self.rng = rng
        self.rows: Array | None = None
        self.byte_budget = patches.nbytes // 4
        self.n_seen = 0

    def add_signal(self, signal: Array) -> None:
        capacity, n_features = self.patches.shape
        *patch_shape, n_channels = self.patches.row_shape
        self.byte_budget -= signal.nbytes
        is_lazy = self.byte_budget >= 0
        source = view_patches(signal.copy() if is_lazy else signal, patch_shape)  # the caller may reuse its buffer
        source = np.moveaxis(source, -1, 0)[..., None] if n_channels == 1 else source[None]
        n_stored = min(self.n_seen, capacity)
        slots, positions = self._draw_replacements(source.size // n_features, n_stored)
        if is_lazy:
            self.patches.locations[slots, 0] = len(self.patches.sources)
            self.patches.locations[slots, 1] = positions
            self.patches.sources.append(source)
            return
        if self.rows is None:
            self.rows = np.empty(self.patches.shape, self.patches.dtype)
            step = max(1024, n_stored // 16)
            for start in range(0, n_stored, step):
                span = slice(start, min(start + step, n_stored))
                self.rows[span] = self.patches[span]
            self.patches.sources.clear()
        self.patches.extract_patches(source, positions, self.rows, slots)

    def _draw_replacements(self, n_candidates: int, n_stored: int) -> tuple[Array, Array]:
        """Return the slots to write, and the position of the candidate patch for each."""
        sample_size = min(self.n_seen + n_candidates, self.patches.shape[0])
        if max(n_candidates, self.n_seen) <= MAX_HYPERGEOMETRIC_COUNT:
            n_accepted = self.rng.hypergeometric(n_candidates, self.n_seen, sample_size)
        else:
            n_accepted = min(n_candidates, self.rng.binomial(sample_size, n_candidates / (n_candidates + self.n_seen)))
        self.n_seen += n_candidates
        n_replaced = n_accepted - (sample_size - n_stored)
        slots = np.r_[n_stored:sample_size, self.rng.choice(n_stored, n_replaced, replace=False)]
        return slots, self.rng.choice(n_candidates, n_accepted, replace=False)

    def finalize_sample(self, max_bytes: float) -> Array | LazyPatches:
        rows = (self.patches.locations if self.rows is None else self.rows)[: self.n_seen]
        if self.n_seen < 2 * self.patches.shape[0]:  # otherwise the replacements have already mixed the signals
            self.rng.shuffle(rows.view(f"V{rows.strides[0]}").ravel())
        if self.rows is not None:
            return rows
        self.patches.locations = rows
        return self.patches if self.patches.nbytes > max_bytes else self.patches[:]


def draw_patches(
    signals: Signals,
    patch_shape: tuple[int, ...],
    n_patches: int,
    rng: np.random.Generator,
    *,
    n_channels: int = 1,
    channel_axis: int | None = None,
    sample_rate: float | None = None,
    max_bytes: float = math.inf,
    allow_complex: bool = False,
) -> tuple[Any, TrainingMetadata]:
    """Draw patches uniformly from all positions in all signals, by reservoir sampling.

    Parameters
    ----------
    signals : array or iterable of arrays
        Read once, one at a time. Signals smaller than a patch are skipped, and NaN is preserved.
    patch_shape : tuple of int
        Patches with two or three axes have their mean subtracted.
    n_patches : int
        The maximum number of patches.
    rng : Generator
    n_channels : int
        With 1, each channel of a signal yields its own patches; otherwise a patch contains all channels.
    channel_axis : int, optional
    sample_rate : float, optional
        Recorded in the metadata.
    max_bytes : float
        If the rows exceed this size and the signals are small, the rows are returned as `LazyPatches`.
    allow_complex : bool
        Accept complex signals, unless the first signal is real.

    Returns
    -------
    rows : array or LazyPatches of shape (at most n_patches, prod(patch_shape) * n_channels)
    metadata : TrainingMetadata
    """
    signal_iterable = iter_signals(signals)
    n_signals = len(signal_iterable) if isinstance(signal_iterable, Sized) else None
    remove_mean = len(patch_shape) > 1
    reservoir = None
    for values in track_progress(signal_iterable, n_signals, "reading"):
        signal = as_numeric_array(values, "signal", allow_complex=allow_complex)
        signal = _arrange_signal(signal, patch_shape, n_channels, channel_axis, sample_rate)
        if any(np.less(signal.shape[:-1], patch_shape)):
            continue
        if reservoir is None:
            first_channel_count = signal.shape[-1]
            first_dtype = signal.dtype
            allow_complex = first_dtype.kind == "c"
            patches = LazyPatches(n_patches, (*patch_shape, n_channels), get_row_dtype(first_dtype), remove_mean)
            reservoir = _Reservoir(patches, rng)
        reservoir.add_signal(signal)
    if reservoir is None:
        raise ValueError(f"no signal is as large as patch_shape={patch_shape}; pass more data or a smaller patch")
    rows = reservoir.finalize_sample(max_bytes)
    return rows, TrainingMetadata(
        n_channels=first_channel_count,
        sample_rate=None if sample_rate is None else float(sample_rate),
        scale=_estimate_rms(rows),
        full_scale=float(np.iinfo(first_dtype).max) if first_dtype.kind in "iu" else None,
        mean_removed=remove_mean,
    )


def _arrange_signal(
    signal: Array, patch_shape: tuple[int, ...], n_channels: int, channel_axis: int | None, sample_rate: float | None
) -> Array:
    """Validate `signal` and return it with shape (*signal_shape, n_signal_channels)."""
    check_finite(view_as_real(signal), allow_nan=True)
    axes = Axes.from_shape(signal.shape, channel_axis, sample_rate=sample_rate)
    if len(axes.signal) != len(patch_shape):
        raise ValueError(
            f"a signal of shape {signal.shape} has {len(axes.signal)} signal axes but patch_shape is {patch_shape}; "
            "change patch_shape, name the channels with channel_axis, or pass several signals as a list"
        )
    signal = axes.arrange(signal)
    if n_channels not in (1, signal.shape[-1]):
        raise ValueError(f"n_channels is {n_channels} but a signal has {signal.shape[-1]}; check channel_axis")
    return signal


def _estimate_rms(rows: Array | LazyPatches) -> float | None:
    """Return the root mean square of up to 1,000 evenly spaced rows, or None if it is zero."""
    magnitudes = np.abs(rows[:: 1 + rows.shape[0] // 1000]).astype(np.float64)
    return math.sqrt(np.nansum(magnitudes**2) / max(1, (~np.isnan(magnitudes)).sum())) or None
