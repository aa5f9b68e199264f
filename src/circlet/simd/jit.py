"""The decorators that compile kernels, and their disk cache."""

import gc
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import numba
from numba.core import caching
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.extending import is_jitted

from circlet.utils.files import open_temporary_file

Kernel = Callable[..., Any]

# All flags but "no NaN" and "no infinity": missing samples are NaN, and bounds may be infinite.
FAST_MATH = {"nsz", "arcp", "contract", "afn", "reassoc"}
_COMMON_OPTIONS = {"fastmath": FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}
_SUBROUTINE_OPTIONS = {**_COMMON_OPTIONS, "no_cpython_wrapper": True, "_nrt": False}


def jit_kernel(function: Kernel) -> Kernel:
    """Compile `function` on first use. It releases the GIL, and is cached on disk if a directory is writable."""
    return _build_kernel(function)


def jit_kernel_no_alloc(function: Kernel) -> Kernel:
    """Compile a `jit_kernel` that allocates nothing and returns no array, without reference counting."""
    return _build_kernel(function, _nrt=False)


def jit_subroutine(function: Kernel) -> Kernel:
    """Compile a function that allocates nothing and that only kernels call.

    It has no Python entry point and no reference counting, so it compiles faster and costs less to call.
    """
    return numba.njit(**_SUBROUTINE_OPTIONS)(function)


def jit_inline(function: Kernel) -> Kernel:
    """Compile a `jit_subroutine` that is always inlined, for calls from a hot loop."""
    return numba.njit(forceinline=True, **_SUBROUTINE_OPTIONS)(function)


def _build_kernel(function: Kernel, **options: bool) -> Kernel:
    if numba.config.DISABLE_JIT:
        return _raise_jit_disabled
    kernel = numba.njit(nogil=True, **_COMMON_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        kernel._cache = _KernelCache(function)
    kernel.compile = partial(_compile_without_gc, kernel.compile)
    return kernel


def _raise_jit_disabled(*_: object) -> NoReturn:
    raise ValueError(
        "NUMBA_DISABLE_JIT is set, but circlet's kernels only run compiled; unset that environment variable"
    )


def _compile_without_gc(compile_signature: Callable[[object], object], signature: object) -> object:
    """Pause the garbage collector, which would repeatedly scan the compiler's many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return compile_signature(signature)
    finally:
        if was_enabled:
            gc.enable()


class _LocatorMixin:
    """Overrides for each of Numba's cache locators."""

    _py_file: str
    get_cache_path: Callable[[], str]

    def __init__(self, function: Kernel, source_path: str) -> None:
        super().__init__(function, source_path)  # type: ignore[call-arg]
        self._module_name = function.__module__

    def ensure_cache_path(self) -> None:
        """Raise OSError at once if the directory is not writable. Numba's own probe uses `tempfile`."""
        directory = Path(self.get_cache_path())
        directory.mkdir(parents=True, exist_ok=True)
        open_temporary_file(directory).close()

    def get_source_stamp(self) -> tuple[bytes, ...]:
        """Hash the kernel's module and those that it compiles in. Numba's own stamp misses a change to a callee."""
        return tuple(map(_hash_module_source, sorted(_find_compiled_modules(self._module_name, set()))))


def _find_compiled_modules(name: str, found: set[str]) -> set[str]:
    """Add module `name` to `found`, and recursively the modules of the subroutines and intrinsics that it imports."""
    found.add(name)
    for value in list(vars(sys.modules[name]).values()):
        origin = getattr(value, "__module__", None) if callable(value) else None
        is_compiled = is_jitted(value) or type(value).__module__ == "numba.core.extending"  # the latter: an intrinsic
        if origin and origin not in found and (is_compiled or origin.startswith("circlet.simd.")):
            _find_compiled_modules(origin, found)
    return found


@cache
def _hash_module_source(name: str) -> bytes:
    return hashlib.sha256(Path(sys.modules[name].__file__ or sys.executable).read_bytes()).digest()


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    # In Numba's order: NUMBA_CACHE_DIR, __pycache__, the user's cache directory.
    _locator_classes = tuple(
        type(locator.__name__, (_LocatorMixin, locator), {}) for locator in caching.CacheImpl._locator_classes[:3]
    )


class _KernelCache(caching.FunctionCache):
    """A cache in which a corrupt entry is a miss, and a failed write is ignored."""

    _impl_class = _KernelCacheImpl

    def load_overload(self, signature: object, target_context: BaseContext) -> CompileResult | None:
        # Numba would import all of its lowering code here, but loading machine code only requires its runtime.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(signature, target_context)
        except Exception:  # unpickling corrupt data can raise any exception
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        with suppress(Exception):  # a full disk, or an index that is corrupt and cannot be replaced
            self._save_overload(signature, result)
