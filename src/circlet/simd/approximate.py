"""Short, continuous approximations of float32 functions, for kernels whose result tolerates an error of 1e-4."""

from llvmlite import ir

from circlet.simd.vector import INT32, Vector, define_elementwise, emit_call, emit_polynomial

MANTISSA_BITS = 23
ONE_BITS = 127 << MANTISSA_BITS
# Minimax polynomials on [0, 1] that are exact at both ends.
LOG2_COEFFICIENTS = (0.0, 1.43872491, -0.67777987, 0.32118297, -0.08212801)
EXP2_COEFFICIENTS = (1.0, 0.69589016, 0.22486509, 0.07924475)


@define_elementwise(1)
def approximate_log2(builder: ir.IRBuilder, vector: Vector, x: ir.Value) -> ir.Value:
    """Return ``log2(x)`` to within 1.2e-4, for finite x of at least 1."""
    integers = ir.VectorType(INT32, vector.lanes)
    offset = builder.sub(builder.bitcast(x, integers), integers(ONE_BITS))
    exponent = builder.sitofp(builder.lshr(offset, integers(MANTISSA_BITS)), vector.llvm)
    mantissa = builder.sitofp(builder.and_(offset, integers((1 << MANTISSA_BITS) - 1)), vector.llvm)
    coefficients = [value / 2.0 ** (MANTISSA_BITS * power) for power, value in enumerate(LOG2_COEFFICIENTS[1:], 1)]
    series = emit_polynomial(builder, vector, coefficients, mantissa)
    return emit_call(builder, "fmuladd", vector, series, mantissa, exponent)


@define_elementwise(1)
def approximate_exp2(builder: ir.IRBuilder, vector: Vector, x: ir.Value) -> ir.Value:
    """Return ``2**x`` to within a factor of 1.0002, for x from -100 to 100."""
    integers = ir.VectorType(INT32, vector.lanes)
    exponent = emit_call(builder, "floor", vector, x)
    series = emit_polynomial(builder, vector, EXP2_COEFFICIENTS, builder.fsub(x, exponent))
    exponent_bits = builder.shl(builder.fptosi(exponent, integers), integers(MANTISSA_BITS))
    return builder.bitcast(builder.add(builder.bitcast(series, integers), exponent_bits), vector.llvm)
