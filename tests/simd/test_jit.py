import importlib
import sys

import numba
import pytest

KERNEL_SOURCE = """
from circlet.simd.jit import jit_kernel
from jit_callee import get_offset

@jit_kernel
def add_offset(x):
    return x + get_offset()
"""
CALLEE_SOURCE = """
from circlet.simd.jit import jit_subroutine

@jit_subroutine
def get_offset():
    return {offset}
"""


def unload_modules():
    for name in ("jit_caller", "jit_callee"):
        sys.modules.pop(name, None)


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that imports a kernel as a new process would."""
    from circlet.simd import jit

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "jit_caller.py").write_text(KERNEL_SOURCE)

    def import_kernel(offset=1):
        (tmp_path / "jit_callee.py").write_text(CALLEE_SOURCE.format(offset=offset))
        importlib.invalidate_caches()
        jit._hash_module_source.cache_clear()
        unload_modules()
        return importlib.import_module("jit_caller").add_offset

    yield import_kernel
    unload_modules()


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_kernel_repairs_corrupt_cache(import_kernel, tmp_path, pattern):
    import_kernel()(1)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:20])
    for expected_hit_count in (0, 1):
        kernel = import_kernel()
        assert kernel(1) == 2
        assert len(kernel.stats.cache_hits) == expected_hit_count


def test_kernel_runs_if_cache_becomes_unwritable(import_kernel, tmp_path):
    kernel = import_kernel()
    (directory,) = (tmp_path / "cache").iterdir()
    directory.rmdir()
    directory.touch()
    assert kernel(1) == 2


def test_kernel_recompiles_if_callee_changes(import_kernel):
    assert [import_kernel(offset)(1) for offset in (1, 5)] == [2, 6]


def test_kernel_names_variable_if_jit_is_disabled(import_kernel, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(ValueError, match="NUMBA_DISABLE_JIT"):
        import_kernel()(1)
