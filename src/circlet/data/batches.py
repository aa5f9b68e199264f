"""Batched access to training rows, on this machine or on a Dask cluster.

Learning reduces to sums over rows. The sums run over batches of a fixed size in a fixed order, so the result does not
depend on the number of threads or workers.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from circlet.dsp.transforms import view_as_real
from circlet.utils.backend import is_dask_array
from circlet.utils.parallel import resolve_thread_count, thread_map
from circlet.utils.validation import Array, check_finite, get_float_dtype

BATCH_VALUES = 1 << 19
MIN_BATCH_ROWS = 1024  # enough to amortize the size of a batch's statistics
MAX_BATCH_ROWS = 8192  # few enough to balance the load between threads
CACHE_BYTES = 1 << 31  # larger data is read again on each pass, unless a cluster has the memory for it
READ_BYTES = 1 << 26  # total size of the batches that threads convert concurrently
MESSAGE_BYTES = 1 << 23  # Dask warns about larger tasks
FAN_IN = 8  # results that one task of a cluster sums

Statistics = TypeVar("Statistics", bound=tuple[Any, ...])
BatchLoader = Callable[[], object]
BatchConverter = Callable[[Array, Array], object]


class RowSource(Protocol):
    """A matrix that returns NumPy rows when it is indexed by a slice or an index array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: slice | Array, /) -> Array: ...


def get_row_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype in which rows of `dtype` are processed: float32, float64, complex64 or complex128."""
    if np.dtype(dtype).kind != "c":
        return get_float_dtype(dtype)
    return np.dtype(np.complex64 if np.can_cast(dtype, np.complex64) else np.complex128)


def choose_batch_size(n_features: int) -> int:
    """Return the number of rows per batch for rows of `n_features` samples."""
    return min(max(BATCH_VALUES // n_features, MIN_BATCH_ROWS), MAX_BATCH_ROWS)


class BatchCollection:
    """Batches of any type, each represented by a function that loads it, so that none has to be in memory.

    Parameters
    ----------
    parts : list
        The loaders or, if `is_remote`, a tuple ``(list_loaders, *delayed_arguments)`` for each Dask chunk. The task
        that uses a chunk calls `list_loaders`, since a scheduler would treat the list itself as cheap to transfer.
    is_remote : bool
    n_jobs : int or None
        Threads for local batches.
    """

    def __init__(self, parts: list[Any], is_remote: bool, n_jobs: int | None) -> None:
        self.parts = parts
        self.is_remote = is_remote
        self.n_jobs = resolve_thread_count(n_jobs)

    def sum_statistics(self, function: Callable[..., Statistics], *args: object) -> Statistics:
        """Sum ``function(batch, *args)``, a tuple or named tuple of arrays and numbers, over all batches."""
        if not self.is_remote:
            return _sum_batches(self.parts, partial(_call_with_args, function, args), self.n_jobs)
        from dask import delayed

        shared = delayed(partial(_call_with_args, function, args), traverse=False)  # one copy per worker
        sums = [delayed(_sum_chunk)(shared, *part) for part in self.parts]
        while len(sums) > FAN_IN:
            sums = [delayed(_sum_results)(sums[start : start + FAN_IN]) for start in range(0, len(sums), FAN_IN)]
        return delayed(_sum_results)(sums).compute()


class PatchMatrix(BatchCollection):
    """A matrix with one patch per row, read in C-contiguous batches of dtype ``get_row_dtype(X.dtype)``.

    Parameters
    ----------
    X : RowSource or Dask array of shape (n_rows, n_features)
        Real or complex. It may contain NaN; reading infinity raises ValueError.
    n_jobs : int, optional
        Threads for local batches.
    """

    def __init__(self, X: Any, n_jobs: int | None = None) -> None:
        if is_dask_array(X):
            X = (X.copy().compute_chunk_sizes() if np.isnan(X.shape).any() else X).rechunk({1: -1})
        self._matrix = X
        self.shape: tuple[int, int] = X.shape
        self.dtype = get_row_dtype(X.dtype)
        super().__init__(self._list_parts(None, None), is_dask_array(X), n_jobs)

    def take(self, indices: Array) -> Array:
        """Return the rows at `indices`, in that order, as one local array."""
        if not self.is_remote:
            return _convert_batch(self._matrix[indices])
        unique_indices, order = np.unique(indices, return_inverse=True)
        return _convert_batch(self._matrix[unique_indices].compute()[order])

    def map_batches(
        self, function: Callable[..., object], *args: object, weights: Array | None = None
    ) -> BatchCollection:
        """Return the batches ``function(batch, batch_weights, *args)``, cached where computed if memory allows.

        `weights` has shape (n_rows,) and defaults to ones.
        """
        parts = self._list_parts(partial(_call_with_args, function, args), weights)
        row_bytes = self.shape[1] * self.dtype.itemsize
        if self.shape[0] * row_bytes > (_get_cluster_cache_budget() if self.is_remote else CACHE_BYTES):
            return BatchCollection(parts, self.is_remote, self.n_jobs)
        if not self.is_remote:
            max_threads = max(1, READ_BYTES // (choose_batch_size(self.shape[1]) * row_bytes))
            return BatchCollection(_cache_batches(parts, min(self.n_jobs, max_threads)), False, self.n_jobs)
        from dask import delayed, persist

        cached_chunks = persist(*(delayed(_cache_chunk)(*part) for part in parts))
        return BatchCollection([(list, batches) for batches in cached_chunks], True, self.n_jobs)

    def _list_parts(self, convert: BatchConverter | None, weights: Array | None) -> list[Any]:
        if not is_dask_array(self._matrix):
            return _list_loaders(self._matrix, convert, weights)
        from dask import delayed

        shared = None if convert is None else delayed(convert, traverse=False)
        spans = pairwise(np.cumsum([0, *self._matrix.chunks[0]]))
        return [
            (_list_loaders, chunk, shared, None if weights is None else weights[start:stop])
            for chunk, (start, stop) in zip(self._matrix.to_delayed().ravel(), spans, strict=True)
            if stop > start
        ]


def send_to_cluster(matrix: RowSource) -> RowSource:
    """Return `matrix`, of shape (n_rows, n_features), as a Dask array on the current client's workers."""
    import dask.array
    from distributed import get_client

    client = get_client()
    n_rows, n_features = matrix.shape
    max_chunk_rows = max(1, MESSAGE_BYTES // (n_features * matrix.dtype.itemsize))
    step = min(max_chunk_rows, math.ceil(n_rows / max(1, sum(client.nthreads().values()))))
    chunks = (matrix[start : start + step] for start in range(0, n_rows, step))
    # Unlike scattered data, a task's argument stays with the scheduler, and so survives the loss of a worker.
    return dask.array.concatenate(
        [dask.array.from_delayed(client.submit(_convert_batch, c, pure=False), c.shape, c.dtype) for c in chunks]
    )


def add_statistics(first: Statistics, second: Statistics) -> Statistics:
    """Add two tuples or named tuples, item by item."""
    return getattr(first, "_make", tuple)(a + b for a, b in zip(first, second, strict=True))  # type: ignore[return-value]


def _list_loaders(matrix: RowSource, convert: BatchConverter | None, weights: Array | None) -> list[BatchLoader]:
    n_rows, n_features = matrix.shape
    step = choose_batch_size(n_features)
    return [partial(_load_batch, matrix, slice(i, i + step), convert, weights) for i in range(0, n_rows, step)]


def _load_batch(matrix: RowSource, span: slice, convert: BatchConverter | None, weights: Array | None) -> object:
    batch = _convert_batch(matrix[span])
    if convert is None:
        return batch
    return convert(batch, np.ones(len(batch)) if weights is None else weights[span])


def _convert_batch(rows: Array) -> Array:
    batch = np.ascontiguousarray(rows, get_row_dtype(rows.dtype))
    if batch.size:
        check_finite(view_as_real(batch), "X", allow_nan=True)
    return batch


def _call_with_args(function: Callable[..., Any], trailing_args: tuple[object, ...], *leading_args: object) -> Any:
    return function(*leading_args, *trailing_args)


class _CachedBatch:
    """A loader whose batch is already in memory."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def __call__(self) -> object:
        return self.batch

    def __sizeof__(self) -> int:
        """Report the arrays' size, by which a cluster schedules and spills data."""
        return sum(getattr(item, "nbytes", 0) for item in self.batch)


def _cache_batches(loaders: Sequence[BatchLoader], n_jobs: int) -> list[_CachedBatch]:
    return list(thread_map(lambda load: _CachedBatch(load()), loaders, n_jobs))


def _sum_batches(loaders: Sequence[BatchLoader], function: Callable[[object], Statistics], n_jobs: int) -> Statistics:
    return _sum_results(thread_map(lambda load: function(load()), loaders, n_jobs))


def _cache_chunk(list_loaders: Callable[..., Sequence[BatchLoader]], *args: object) -> list[_CachedBatch]:
    return _cache_batches(list_loaders(*args), 1)


def _sum_chunk(
    function: Callable[[object], Statistics], list_loaders: Callable[..., Sequence[BatchLoader]], *args: object
) -> Statistics:
    return _sum_batches(list_loaders(*args), function, 1)


def _sum_results(results: Iterable[Statistics]) -> Statistics:
    return reduce(add_statistics, results)


def _get_cluster_cache_budget() -> int:
    """Return half of the workers' total memory, in bytes."""
    if "distributed" not in sys.modules:
        return CACHE_BYTES
    try:
        client = sys.modules["distributed"].get_client()
    except ValueError:  # no cluster: Dask's threaded scheduler runs the tasks
        return CACHE_BYTES
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return sum(worker["memory_limit"] or CACHE_BYTES for worker in workers) // 2
