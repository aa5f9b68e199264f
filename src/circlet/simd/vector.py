"""Explicit 64-byte vectors for Numba kernels.

LLVM's auto-vectorizer stops at 32 bytes and skips most reductions. These vectors are plain LLVM types, which it splits
into the registers of the target CPU, so a kernel is written once for AVX-512, AVX2 and NEON. A loop that keeps over
`target.VECTOR_REGISTERS` vectors live spills to memory.

Vectors support ``+ - * /`` with each other and with scalars. There are no bounds checks: pad with `aligned_zeros`.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import CPointer
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray

VECTOR_BYTES = 64
LANES = VECTOR_BYTES // 4  # of float32; `count_lanes` gives the number for either float type
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

Intrinsic = tuple[Signature, Callable[..., ir.Value]]  # a typed signature and its code generator
VectorValue = Any  # annotates a vector or a raw pointer in a kernel; neither has a Python type


def round_up_to_lanes(n: int, dtype: DTypeLike) -> int:
    """Round `n` up to a multiple of the number of `dtype` items in a vector."""
    return n + -n % (VECTOR_BYTES // np.dtype(dtype).itemsize)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate zeros of `shape` and `dtype` that start on a cache line, so that no vector access spans two."""
    return _allocate_aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Like `aligned_zeros`, without initializing the items."""
    return _allocate_aligned(np.empty, shape, dtype)


def _allocate_aligned(
    allocate: Callable[..., NDArray[np.uint8]], shape: tuple[int, ...], dtype: DTypeLike
) -> NDArray[Any]:
    buffer = allocate(math.prod(shape) * np.dtype(dtype).itemsize + VECTOR_BYTES, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))  # faster than ``buffer.ctypes.data``
    return np.ndarray(shape, dtype, buffer, -address % VECTOR_BYTES)


def pad_to_vector_width(matrix: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Return an aligned copy of the 2-D `matrix` in `dtype`, its rows zero-padded to a multiple of the vector width."""
    padded = aligned_zeros((len(matrix), round_up_to_lanes(matrix.shape[1], dtype)), dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


class Vector(types.Type):
    """Numba's type for 64 bytes of floats, or for `n_vectors` consecutive vectors that are operated on as one."""

    def __init__(self, dtype: types.Float, n_vectors: int = 1) -> None:
        self.dtype = dtype
        self.lanes = n_vectors * 8 * VECTOR_BYTES // dtype.bitwidth
        self.llvm = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        super().__init__(f"Vector({dtype} x {self.lanes})")

    @classmethod
    def from_type(cls, like: "types.Array | Vector") -> "Vector":
        """Return `like` if it is a vector type, or the single vector of an array's or a pointer's dtype."""
        return like if isinstance(like, Vector) else cls(like.dtype)  # type: ignore[arg-type]


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def emit_call(
    builder: ir.IRBuilder, name: str, vector: Vector, *args: ir.Value, returns: ir.Type | None = None
) -> ir.Value:
    """Emit a call of the LLVM intrinsic `name`. `returns` is the scalar type of a reduction, which may reassociate."""
    signature = ir.FunctionType(returns or vector.llvm, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, args, fastmath=("fast",) if returns else ())


def emit_splat(builder: ir.IRBuilder, vector: Vector, scalar: ir.Value) -> ir.Value:
    """Emit a vector with `scalar` in each lane."""
    first = builder.insert_element(vector.llvm(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, vector.lanes)(None))


def _emit_item_address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> ir.Value:
    """Emit the address of ``args[0][args[1]]``. The index is a tuple with one entry per axis, or a flat offset."""
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, BaseTuple):
        entries = zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
        index = [context.cast(builder, entry, entry_type, types.intp) for entry, entry_type in entries]
        array = context.make_array(array_type)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array_type, array, index)
    is_pointer = isinstance(array_type, CPointer)
    data = args[0] if is_pointer else context.make_array(array_type)(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], index_type, types.intp)])


def _emit_load(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    address = _emit_item_address(context, builder, signature, args)
    return builder.load(builder.bitcast(address, signature.return_type.llvm.as_pointer()), align=1)


@intrinsic
def get_pointer(typing_context: Context, array: types.Array, index: types.Type) -> Intrinsic:
    """Return a raw pointer to the item where `load` would start. It can replace an array here, and supports ``[i]``.

    Unlike a slice it occupies one register, and negative indices do not wrap around.
    """
    return CPointer(array.dtype)(array, index), _emit_item_address


@intrinsic
def count_lanes(typing_context: Context, like: types.Array | Vector) -> Intrinsic:
    """Return the number of items in a vector with the dtype of `like`, as a compile-time constant."""
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, Vector.from_type(like).lanes)


@intrinsic
def load(typing_context: Context, array: types.Array, index: types.Type) -> Intrinsic:
    """Load the vector that starts at `index` (a tuple, or a flat offset) along the last, contiguous axis of `array`."""
    return Vector(array.dtype)(array, index), _emit_load  # type: ignore[arg-type]


@intrinsic(prefer_literal=True)
def load_wide(
    typing_context: Context, array: types.Array, index: types.Type, n_vectors: types.IntegerLiteral
) -> Intrinsic | None:
    """Load `n_vectors` consecutive vectors as one wide value, which all other operations accept.

    `n_vectors` is a compile-time constant and a power of two. A wide accumulator hides instruction latency.
    Do not read the same address at another width right afterwards: LLVM then extracts the lanes one by one.
    """
    if not isinstance(n_vectors, types.IntegerLiteral):
        return None
    return Vector(array.dtype, n_vectors.literal_value)(array, index, n_vectors), _emit_load  # type: ignore[arg-type]


@intrinsic
def store(typing_context: Context, array: types.Array, index: types.Type, value: Vector) -> Intrinsic | None:
    """Store the vector `value` where `load` would read it."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        address = _emit_item_address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, value.llvm.as_pointer()), align=1)

    return (types.none(array, index, value), emit) if isinstance(value, Vector) and value.dtype == array.dtype else None


@intrinsic
def prefetch(typing_context: Context, array: types.Array, index: types.Type) -> Intrinsic:
    """Request the cache line that `load` would read. An `index` out of bounds is harmless."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        emit_prefetch(builder, _emit_item_address(context, builder, signature, args))

    return types.none(array, index), emit


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emit a prefetch of `address` into the second-level cache, for reading."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)])


@intrinsic
def splat(typing_context: Context, like: types.Array | Vector, scalar: types.Number) -> Intrinsic:
    """Return a vector with the dtype of `like` and `scalar` in each lane."""
    vector = Vector.from_type(like)
    return vector(like, vector.dtype), lambda context, builder, signature, args: emit_splat(builder, vector, args[1])


@intrinsic
def get_lane_indices(typing_context: Context, like: types.Array | Vector) -> Intrinsic:
    """Return the vector 0, 1, 2, ... with the dtype of `like`."""
    vector = Vector.from_type(like)
    return vector(like), lambda *_: vector.llvm([float(i) for i in range(vector.lanes)])


def _broadcast_arguments(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> list[ir.Value]:
    vector = signature.return_type
    return [
        arg if arg_type == vector else emit_splat(builder, vector, context.cast(builder, arg, arg_type, vector.dtype))
        for arg_type, arg in zip(signature.args, args, strict=True)
    ]


def define_elementwise(n_args: int) -> Callable[[Callable[..., ir.Value]], Callable[..., VectorValue]]:
    """Return a decorator that makes an intrinsic of ``emit(builder, vector_type, *vectors)``. Scalars are broadcast."""

    def decorate(emit: Callable[..., ir.Value]) -> Callable[..., VectorValue]:
        def resolve_types(*arg_types: types.Type) -> Intrinsic:
            vector = next(arg_type for arg_type in arg_types if isinstance(arg_type, Vector))
            return vector(*arg_types), lambda context, builder, signature, args: emit(
                builder, vector, *_broadcast_arguments(context, builder, signature, args)
            )

        typer_by_arity = {
            1: lambda typing_context, a: resolve_types(a),
            2: lambda typing_context, a, b: resolve_types(a, b),
            3: lambda typing_context, a, b, c: resolve_types(a, b, c),
            4: lambda typing_context, a, b, c, d: resolve_types(a, b, c, d),
        }
        return intrinsic(typer_by_arity[n_args])  # type: ignore[no-any-return]

    return decorate


def _overload_operator(function: Callable[..., object], instruction: str) -> None:
    """Type and lower an operator directly: `numba.extending.overload` would compile a function per type pair."""

    def resolve_type(a: types.Type, b: types.Type) -> Vector | None:
        return next((arg_type for arg_type in (a, b) if isinstance(arg_type, Vector)), None)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        operands = _broadcast_arguments(context, builder, signature, args)
        return getattr(builder, instruction)(*operands, flags=("contract",))

    type_callable(function)(lambda typing_context: resolve_type)
    for operand_types in (Vector, Vector), (Vector, types.Type), (types.Type, Vector):
        lower_builtin(function, *operand_types)(emit)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload_operator(getattr(operator, _name), _instruction)
    _overload_operator(getattr(operator, f"i{_name}"), _instruction)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_polynomial(builder: ir.IRBuilder, vector: Vector, coefficients: Sequence[float], x: ir.Value) -> ir.Value:
    """Emit Horner's scheme. `coefficients` start with the constant term."""
    result = vector.llvm(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = emit_call(builder, "fmuladd", vector, result, x, vector.llvm(coefficient))
    return result


fma = define_elementwise(3)(lambda builder, vector, a, b, c: emit_call(builder, "fmuladd", vector, a, b, c))
absolute = define_elementwise(1)(lambda builder, vector, a: emit_call(builder, "fabs", vector, a))
sqrt = define_elementwise(1)(lambda builder, vector, a: emit_call(builder, "sqrt", vector, a))
maximum = define_elementwise(2)(lambda builder, _, a, b: _emit_maximum(builder, a, b))
minimum = define_elementwise(2)(lambda builder, _, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@define_elementwise(4)
def select_greater(
    builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    """Return ``if_true if a > b else if_false`` in each lane."""
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


@define_elementwise(1)
def exp(builder: ir.IRBuilder, vector: Vector, x: ir.Value) -> ir.Value:
    """Return ``exp(max(x, -50))`` for x up to 80. The lower limit keeps slow denormals out of later operations."""
    bitwidth = vector.dtype.bitwidth
    mantissa_bits, degree = (23, 6) if bitwidth == 32 else (52, 12)
    integers = ir.VectorType(ir.IntType(bitwidth), vector.lanes)
    x = _emit_maximum(builder, x, vector.llvm(-50.0))
    n = emit_call(builder, "rint", vector, builder.fmul(x, vector.llvm(1 / math.log(2))))
    remainder = emit_call(builder, "fmuladd", vector, n, vector.llvm(-math.log(2)), x)
    series = emit_polynomial(builder, vector, [1 / math.factorial(k) for k in range(degree + 1)], remainder)
    # Adding 1.5 * 2**mantissa_bits moves n to the low bits: AVX2 has no conversion from float64 to int64.
    n_in_low_bits = builder.bitcast(builder.fadd(n, vector.llvm(1.5 * 2.0**mantissa_bits)), integers)
    exponent = builder.shl(n_in_low_bits, integers(mantissa_bits))  # multiplies by 2**n
    return builder.bitcast(builder.add(builder.bitcast(series, integers), exponent), vector.llvm)


@define_elementwise(1)
def log(builder: ir.IRBuilder, vector: Vector, x: ir.Value) -> ir.Value:
    """Return the natural logarithm of x, which must be positive, finite and not denormal."""
    bitwidth = vector.dtype.bitwidth
    mantissa_bits, n_terms = (23, 4) if bitwidth == 32 else (52, 10)
    integers = ir.VectorType(ir.IntType(bitwidth), vector.lanes)
    # x = m * 2**n with sqrt(1/2) <= m < sqrt(2), and log(m) = 2 * artanh((m - 1) / (m + 1)).
    bits = builder.bitcast(x, integers)
    offset = builder.sub(bits, builder.bitcast(vector.llvm(math.sqrt(0.5)), integers))
    n = builder.ashr(offset, integers(mantissa_bits))
    m = builder.bitcast(builder.sub(bits, builder.shl(n, integers(mantissa_bits))), vector.llvm)
    ratio = builder.fdiv(builder.fsub(m, vector.llvm(1.0)), builder.fadd(m, vector.llvm(1.0)))
    series = emit_polynomial(builder, vector, [2 / (2 * k + 1) for k in range(n_terms)], builder.fmul(ratio, ratio))
    exponent = builder.sitofp(builder.trunc(n, ir.VectorType(INT32, vector.lanes)), vector.llvm)
    return emit_call(builder, "fmuladd", vector, ratio, series, builder.fmul(exponent, vector.llvm(math.log(2))))


@intrinsic
def reduce_sum(typing_context: Context, vector: Vector) -> Intrinsic:
    """Return the sum of the lanes."""
    scalar = vector.llvm.element
    return vector.dtype(vector), lambda context, builder, signature, args: emit_call(
        builder, "vector.reduce.fadd", vector, scalar(0.0), args[0], returns=scalar
    )


@intrinsic
def reduce_max(typing_context: Context, vector: Vector) -> Intrinsic:
    """Return the maximum of the lanes, none of which may be NaN."""
    return vector.dtype(vector), lambda context, builder, signature, args: emit_call(
        builder, "vector.reduce.fmax", vector, args[0], returns=vector.llvm.element
    )


def _emit_bitmask(builder: ir.IRBuilder, vector: Vector, comparison: str, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(builder.fcmp_ordered(comparison, a, b), ir.IntType(vector.lanes)), INT64)


@intrinsic
def compare_greater(typing_context: Context, a: Vector, b: Vector) -> Intrinsic:
    """Return an integer bitmask in which bit i is set if ``a[i] > b[i]``."""
    return types.int64(a, a), lambda context, builder, signature, args: _emit_bitmask(builder, a, ">", *args)


@intrinsic
def find_first_at_least(typing_context: Context, vector: Vector, threshold: types.Number) -> Intrinsic:
    """Return the index of the first lane that is at least `threshold`, or of the last lane if there is none."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        mask = _emit_bitmask(builder, vector, ">=", args[0], emit_splat(builder, vector, args[1]))
        return builder.cttz(builder.or_(mask, INT64(1 << vector.lanes - 1)), cgutils.true_bit)

    return types.int64(vector, vector.dtype), emit


@intrinsic
def extract_lane(typing_context: Context, vector: Vector, index: types.Integer) -> Intrinsic:
    """Return the item in lane `index`."""
    return vector.dtype(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)
