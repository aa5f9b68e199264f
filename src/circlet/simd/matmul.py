"""A matrix product for operands that are already in cache, callable from kernels.

BLAS repacks its operands on each call, which on matrices this small costs as much as the product. The output is
computed in register tiles (Goto and van de Geijn, "Anatomy of high-performance matrix multiplication", 2008). Each
element is summed in the order of the inner index, so its rounding does not depend on the tile that contains it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from circlet.simd.target import CPU_FEATURES, count_vector_registers
from circlet.simd.vector import INT64, Intrinsic, Vector, emit_call, emit_splat


class TileShapes(NamedTuple):
    """Register tiles, as a height in rows and widths in vectors. Each list of widths ends with 1."""

    heights: tuple[int, int, int]  # main tile; the tile for an even remainder, 2 rows lower; a single row
    widths: tuple[tuple[int, ...], ...]  # for each height


def choose_tile_shapes(cpu_features: str) -> TileShapes:
    """Return the largest tiles whose accumulators and operands fit in the registers of a CPU with these features."""
    n_registers = count_vector_registers(cpu_features)
    if n_registers >= 32:
        return TileShapes((6, 4, 1), ((4, 1), (4, 1), (4, 1)))
    if n_registers >= 8:
        row_width = 4 if "+avx" in cpu_features else 2  # NEON's FMA takes no operand from memory
        return TileShapes((6, 4, 1), ((1,), (1,), (row_width, 1)))
    return TileShapes((2, 2, 1), ((1,), (1,), (2, 1)))


class _Matrix(NamedTuple):
    """An operand in LLVM values. Strides are in bytes."""

    data: ir.Value
    row_stride: ir.Value
    column_stride: ir.Value

    def emit_address(self, builder: ir.IRBuilder, row: ir.Value, column: ir.Value) -> ir.Value:
        offset = builder.add(builder.mul(row, self.row_stride), builder.mul(column, self.column_stride))
        return builder.gep(self.data, [offset])


def _emit_tile(
    builder: ir.IRBuilder,
    vector: Vector,
    operands: list[_Matrix],
    n_terms: ir.Value,
    rows: list[ir.Value],
    columns: list[ir.Value],
    accumulate: bool,
) -> None:
    """Emit the loop over the inner index for these `rows` and the vectors that start at `columns`."""
    a, b, out = operands

    def emit_vector_address(matrix: _Matrix, row: ir.Value, column: ir.Value) -> ir.Value:
        return builder.bitcast(matrix.emit_address(builder, row, column), vector.llvm.as_pointer())

    targets = [emit_vector_address(out, row, column) for row in rows for column in columns]
    accumulators = [cgutils.alloca_once(builder, vector.llvm) for _ in targets]
    for target, accumulator in zip(targets, accumulators, strict=True):
        builder.store(builder.load(target, align=1) if accumulate else vector.llvm(0.0), accumulator)
    with cgutils.for_range(builder, n_terms) as loop:
        right_vectors = [builder.load(emit_vector_address(b, loop.index, column), align=1) for column in columns]
        for i, row in enumerate(rows):
            address = builder.bitcast(a.emit_address(builder, row, loop.index), vector.llvm.element.as_pointer())
            left = emit_splat(builder, vector, builder.load(address))
            for right, accumulator in zip(right_vectors, accumulators[i * len(columns) :], strict=False):
                total = emit_call(builder, "fmuladd", vector, left, right, builder.load(accumulator))
                builder.store(total, accumulator)
        latch = builder.block
    _disable_unrolling(builder.module, latch.terminator)
    for target, accumulator in zip(targets, accumulators, strict=True):
        builder.store(builder.load(accumulator), target, align=1)


def _disable_unrolling(module: ir.Module, back_edge: ir.Instruction) -> None:
    """Keep a loop rolled. One iteration saturates the FMA units; with two, LLVM hoists loads until it spills."""
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = ir.values.MDValue(module, [], name=str(len(module.metadata)))
    loop_id.operands = (loop_id, option)  # LLVM identifies a loop by a node that refers to itself
    back_edge.set_metadata("llvm.loop", loop_id)


def define_matmul(module: ir.Module, vector: Vector, cpu_features: str, accumulate: bool) -> ir.Function:
    """Return the product's LLVM function in `module`, defining it on first use.

    Its arguments are the data pointer and two strides of each of a, b and out, then the numbers of rows, terms and
    columns. It is never inlined, so a kernel compiles one copy whatever the layouts and the number of its calls.
    """
    name = f"circlet_matmul_{'add_' if accumulate else ''}{vector.dtype}"
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT64, INT64] * 3 + [INT64] * 3)
    function = cgutils.get_or_insert_function(module, signature, name)
    if not function.is_declaration:
        return function
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    item_size = INT64(vector.dtype.bitwidth // 8)
    operands = [_Matrix(*function.args[:3]), *(_Matrix(*function.args[i : i + 2], item_size) for i in (3, 6))]  # type: ignore[call-arg]
    n_rows, n_terms, n_columns = function.args[9:]
    shapes = choose_tile_shapes(cpu_features)

    # An even number of rows is split into main tiles and at most two lower ones: 8 = 4 + 4, 10 = 6 + 4.
    low_height = INT64(shapes.heights[1])
    n_even = builder.select(builder.icmp_signed("<", n_rows, low_height), INT64(0), builder.and_(n_rows, INT64(-2)))
    n_low_tiles = builder.urem(n_even, INT64(shapes.heights[0] // 2))
    row_bounds = [INT64(0), builder.sub(n_even, builder.mul(n_low_tiles, low_height)), n_even, n_rows]

    for height, widths, first_row, end_row in zip(*shapes, row_bounds, row_bounds[1:], strict=False):
        with builder.if_then(builder.icmp_signed("<", first_row, end_row)):
            first_column = INT64(0)
            for width in widths:
                step = INT64(width * vector.lanes)
                end_column = builder.sub(n_columns, builder.urem(n_columns, step))
                with (
                    cgutils.for_range_slice(builder, first_column, end_column, step) as (column, _),
                    cgutils.for_range_slice(builder, first_row, end_row, INT64(height)) as (row, _),
                ):
                    rows = [builder.add(row, INT64(i)) for i in range(height)]
                    columns = [builder.add(column, INT64(j * vector.lanes)) for j in range(width)]
                    _emit_tile(builder, vector, operands, n_terms, rows, columns, accumulate)
                first_column = end_column
    builder.ret_void()
    return function


def _type_matmul(a: types.Array, b: types.Array, out: types.Array, accumulate: bool) -> Intrinsic | None:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> None:
        arrays = [context.make_array(kind)(context, builder, arg) for kind, arg in zip((a, b, out), args, strict=True)]
        values = []
        for array in arrays:
            values += [builder.bitcast(array.data, cgutils.voidptr_t), *cgutils.unpack_tuple(builder, array.strides)]
        values += [*cgutils.unpack_tuple(builder, arrays[0].shape), builder.extract_value(arrays[2].shape, 1)]
        builder.call(define_matmul(builder.module, Vector(out.dtype), CPU_FEATURES, accumulate), values)  # type: ignore[arg-type]

    is_valid = a.dtype == b.dtype == out.dtype and a.ndim == b.ndim == out.ndim == 2
    return (types.none(a, b, out), emit) if is_valid else None


@intrinsic
def matmul(typing_context: Context, a: types.Array, b: types.Array, out: types.Array) -> Intrinsic | None:
    """Compute ``out[:] = a @ b`` inside a kernel.

    Parameters
    ----------
    a : array of shape (n_rows, n_terms)
        Any strides, so a transpose costs nothing. It alone sets `n_rows` and `n_terms`.
    b : array of shape (at least n_terms, at least n_columns)
        Contiguous rows, in the dtype of `a`.
    out : array of shape (at least n_rows, n_columns)
        Contiguous rows, in the dtype of `a`; `n_columns` is a multiple of the vector width.
    """
    return _type_matmul(a, b, out, accumulate=False)


@intrinsic
def matmul_add(typing_context: Context, a: types.Array, b: types.Array, out: types.Array) -> Intrinsic | None:
    """Compute ``out += a @ b`` inside a kernel. The operands are those of `matmul`."""
    return _type_matmul(a, b, out, accumulate=True)
