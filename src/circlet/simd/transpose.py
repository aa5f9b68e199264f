"""Transposition of small matrix blocks in registers."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.types.misc import CPointer
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from circlet.simd.vector import INT32, INT64, Intrinsic, Vector

SEGMENTS_PER_VECTOR = 4  # of 16 bytes each: on every supported CPU, a shuffle within segments is one instruction


@intrinsic
def transpose_block(
    typing_context: Context,
    source: CPointer,
    source_stride: types.Integer,
    target: CPointer,
    target_stride: types.Integer,
) -> Intrinsic:
    """Transpose a block that has one row per vector lane and is 16 bytes wide. Strides count items."""
    vector = Vector(source.dtype)
    n_columns = vector.lanes // SEGMENTS_PER_VECTOR

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        def emit_row_address(first: int, row: int, value_type: ir.Type) -> ir.Value:
            address = builder.gep(args[first], [builder.mul(args[first + 1], INT64(row))])
            return builder.bitcast(address, value_type.as_pointer())

        def emit_shuffle(a: ir.Value, b: ir.Value, indices: Sequence[int]) -> ir.Value:
            return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(indices))(list(indices)))

        # Segment s of vector i holds row s * n_columns + i, so only transpositions within segments remain.
        segment_type = ir.VectorType(vector.llvm.element, n_columns)
        block = []
        for i in range(n_columns):
            rows = [
                builder.load(emit_row_address(0, j, segment_type), align=1) for j in range(i, vector.lanes, n_columns)
            ]
            halves = [emit_shuffle(*rows[j : j + 2], range(2 * n_columns)) for j in (0, 2)]  # type: ignore[call-arg]
            block.append(emit_shuffle(halves[0], halves[1], range(vector.lanes)))
        half = n_columns // 2
        low = [i - i % n_columns + i % n_columns // 2 + i % 2 * vector.lanes for i in range(vector.lanes)]
        high = [index + half for index in low]
        for _ in range(n_columns.bit_length() - 1):  # each interleaving moves one bit of the row index to the column
            block = [emit_shuffle(block[i], block[i + half], indices) for i in range(half) for indices in (low, high)]
        for i, values in enumerate(block):
            builder.store(values, emit_row_address(2, i, vector.llvm), align=1)

    return types.none(source, types.intp, target, types.intp), emit
