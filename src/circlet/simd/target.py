"""Properties of the CPU that Numba compiles for."""

from numba.core import codegen, config

CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def count_vector_registers(cpu_features: str) -> int:
    """Return the number of 64-byte vectors that fit in the registers of a CPU with these LLVM features."""
    features = cpu_features.split(",")
    if "+avx512f" in features:
        return 32  # 32 registers of 64 bytes
    if "+sse2" in features and "+avx" not in features:
        return 4  # 16 registers of 16 bytes
    return 8  # AVX and AVX2: 16 registers of 32 bytes; NEON: 32 of 16 bytes


VECTOR_REGISTERS = count_vector_registers(CPU_FEATURES)
