"""A thread pool for kernels that release the GIL. Unlike Numba's threading layers, it is thread-safe and fork-safe."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain, islice
from numbers import Integral
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread_state = threading.local()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: -1 means one per usable core, -2 one fewer, and so on.

    None means -1, but at most `OMP_NUM_THREADS`, which Dask and joblib set in their worker processes.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a nonzero integer, or None for one thread per core, got {n_jobs!r}")
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None and (thread_limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        core_count = min(core_count, int(thread_limit))
    return max(1, core_count + 1 + (n_jobs or -1))


class _BlasLimit:
    """Limits BLAS to one thread. The limit is process-wide, so it is reference-counted."""

    def __init__(self) -> None:
        self.controller = ThreadpoolController()
        self.lock = threading.Lock()
        self.reference_count = 0
        self.active_limit = ExitStack()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Limit BLAS to one thread within this context."""
        with self.lock:
            if not self.reference_count:
                self.active_limit.enter_context(self.controller.limit(limits=1, user_api="blas"))
            self.reference_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.reference_count -= 1
                if not self.reference_count:
                    self.active_limit.close()


_blas_limit = _BlasLimit()
limit_blas_threads = _blas_limit.acquire


@cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "circlet", initializer=lambda: setattr(_thread_state, "is_worker", True))


def _reset_after_fork() -> None:
    _get_pool.cache_clear()
    _blas_limit.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def thread_map(function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, with at most two pending items per thread so that memory is bounded.

    Results are in order, so sums over them do not depend on the thread count. A call from a pool thread runs serially.
    """
    thread_count = resolve_thread_count(n_jobs)
    remaining_items = iter(items)
    first_items = deque(islice(remaining_items, min(2, thread_count)))
    is_serial = len(first_items) < 2 or getattr(_thread_state, "is_worker", False)
    all_items = chain((first_items.popleft() for _ in range(len(first_items))), remaining_items)
    with limit_blas_threads():
        if is_serial:
            yield from map(function, all_items)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for item in all_items:
                pending.append(_get_pool(thread_count).submit(function, item))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
