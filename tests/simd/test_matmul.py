import itertools
import re

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from circlet.simd.matmul import define_matmul, matmul, matmul_add
from circlet.simd.vector import Vector


def run_matmul(a, b, out, accumulate):
    if accumulate:
        matmul_add(a, b, out)
    else:
        matmul(a, b, out)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_matches_numpy_for_every_remainder(rng, dtype):
    matrix = numba.from_dtype(np.dtype(dtype))[:, :]
    multiply = numba.njit((matrix, matrix, matrix, numba.boolean))(run_matmul)
    for n_rows, accumulate in itertools.product(range(20), [False, True]):
        for n_terms, n_columns in (0, 16), (1, 16), (5, 80), (48, 64):
            a = rng.normal(size=(2 * n_terms + 4, 24)).astype(dtype).T[:n_rows, : 2 * n_terms : 2]
            b = rng.normal(size=(n_terms, n_columns)).astype(dtype)
            out = np.ones((n_rows + 1, n_columns), dtype)
            multiply(a, b, out, accumulate)
            np.testing.assert_allclose(out[:-1], a @ b + accumulate, atol=300 * np.finfo(dtype).eps)
            np.testing.assert_array_equal(out[-1], 1)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "multiply_add", "spill"),
    [
        ("x86_64-linux-gnu", "haswell", "+sse2,+avx,+avx2,+fma", "vfmadd", r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm"),
        ("x86_64-linux-gnu", "znver4", "+sse2,+avx,+avx512f", "vfmadd", r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm"),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", "fmla", r"\bq\d+,.*\[sp"),
        ("arm64-apple-darwin", "apple-m1", "+neon", "fmla", r"\bq\d+,.*\[sp"),
    ],
)
@pytest.mark.parametrize("dtype", [numba.float32, numba.float64], ids=str)
def test_matmul_keeps_vectors_in_registers(triple, cpu, features, multiply_add, spill, dtype):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3)
    except RuntimeError:
        pytest.skip(f"llvmlite was built without {triple}")
    module = ir.Module()
    module.triple = triple
    define_matmul(module, Vector(dtype), features, accumulate=False).linkage = ""
    compiled = binding.parse_assembly(str(module))
    pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    pass_builder.getModulePassManager().run(compiled, pass_builder)
    assembly = machine.emit_assembly(compiled)
    assert multiply_add in assembly
    assert not re.findall(spill, assembly)
