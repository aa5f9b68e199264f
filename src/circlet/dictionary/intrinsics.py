"""The inner loops of the coders, emitted as LLVM IR, which compiles several times faster than the same loops in Numba.

They take raw pointers to rows of `n_slots` items. The *best* slot has the highest score ``correlation**2 / norm``, so a
slot with an infinite norm scores 0.
"""

from collections.abc import Callable, Sequence
from typing import cast

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.types.misc import CPointer
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from circlet.simd.matmul import define_matmul
from circlet.simd.target import CPU_FEATURES
from circlet.simd.vector import INT32, INT64, Intrinsic, Vector, emit_call, emit_splat

MAX_UNROLLED_TERMS = 6  # up to this many directions, their weights and pointers fit the registers of AVX2
SCORE_OFFSET = 1e-30  # added to the numerator, so that a score is never 0 / 0


class _LoopEmitter:
    """Vector operations on raw pointers, and the argmax loop."""

    def __init__(self, builder: ir.IRBuilder, vector: Vector, n_slots: ir.Value) -> None:
        self.builder = builder
        self.vector = vector
        self.n_slots = n_slots

    def load(self, pointer: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.load(self._get_address(pointer, offset), align=1)

    def store(self, pointer: ir.Value, offset: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self._get_address(pointer, offset), align=1)

    def splat(self, scalar: ir.Value) -> ir.Value:
        return emit_splat(self.builder, self.vector, scalar)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return emit_call(self.builder, "fmuladd", self.vector, a, b, c)

    def emit_argmax(
        self, emit_body: Callable[[ir.Value, ir.Value], tuple[ir.Value, ir.Value]], is_reversed: bool = False
    ) -> ir.Value:
        """Loop over vectors; ``emit_body(index, offset)`` gives correlations and norms. Return a candidate slot.

        The loop is software-pipelined: an iteration divides the operands of the previous one, and compares the scores
        of the one before. A single dependency chain would be too long for the processor's scheduler to overlap.

        The two halves of a vector share one running maximum, so the best slot is the candidate or its counterpart in
        the upper half; `choose_half` decides.
        """
        builder = self.builder
        n_lanes = self.vector.lanes
        half = ir.VectorType(self.vector.llvm.element, n_lanes // 2)
        counter = ir.VectorType(ir.IntType(self.vector.dtype.bitwidth), n_lanes // 2)
        n_vectors = builder.udiv(self.n_slots, INT64(n_lanes))
        numerators = cgutils.alloca_once_value(builder, self.vector.llvm(0.0))
        denominators = cgutils.alloca_once_value(builder, self.vector.llvm(1.0))
        pending_scores = cgutils.alloca_once_value(builder, half(0.0))
        best_scores = cgutils.alloca_once_value(builder, half(0.0))
        best_steps = cgutils.alloca_once_value(builder, counter(0))
        pending_steps = cgutils.alloca_once_value(builder, counter(-2))

        def advance_pipeline() -> None:
            scores = builder.load(pending_scores)
            steps = builder.load(pending_steps)
            is_better = builder.fcmp_ordered(">", scores, builder.load(best_scores))
            builder.store(builder.select(is_better, scores, builder.load(best_scores)), best_scores)
            builder.store(builder.select(is_better, steps, builder.load(best_steps)), best_steps)
            builder.store(builder.add(steps, counter(1)), pending_steps)
            scores = builder.fdiv(builder.load(numerators), builder.load(denominators))
            low, high = (
                builder.shuffle_vector(scores, scores, ir.VectorType(INT32, half.count)([*range(i, i + half.count)]))
                for i in (0, half.count)
            )
            builder.store(builder.select(builder.fcmp_ordered(">", low, high), low, high), pending_scores)

        def get_vector_index(step: ir.Value) -> ir.Value:
            return builder.sub(builder.sub(n_vectors, INT64(1)), step) if is_reversed else step

        with cgutils.for_range(builder, n_vectors) as loop:
            advance_pipeline()
            index = get_vector_index(loop.index)
            correlations, norms = emit_body(index, builder.mul(index, INT64(n_lanes)))
            builder.store(self.fma(correlations, correlations, self.vector.llvm(SCORE_OFFSET)), numerators)
            builder.store(norms, denominators)
        advance_pipeline()
        advance_pipeline()

        scores = maximum = builder.load(best_scores)
        for distance in (1 << bit for bit in reversed(range(half.count.bit_length() - 1))):
            permutation = ir.VectorType(INT32, half.count)([lane ^ distance for lane in range(half.count)])
            partner = builder.shuffle_vector(maximum, maximum, permutation)
            maximum = builder.select(builder.fcmp_ordered(">", partner, maximum), partner, maximum)
        mask = builder.bitcast(builder.fcmp_ordered(">=", scores, maximum), ir.IntType(half.count))
        lane = builder.cttz(builder.zext(mask, INT64), cgutils.true_bit)
        index = get_vector_index(builder.zext(builder.extract_element(builder.load(best_steps), lane), INT64))
        return builder.add(builder.mul(index, INT64(n_lanes)), lane)

    def choose_half(self, candidate: ir.Value, correlations: ir.Value, norms: ir.Value) -> ir.Value:
        """Return the better of `candidate` and its counterpart in the upper half of its vector."""
        builder = self.builder
        slots = (candidate, builder.add(candidate, INT64(self.vector.lanes // 2)))
        scores = []
        for slot in slots:
            correlation = builder.load(builder.gep(correlations, [slot]))
            square = builder.fadd(builder.fmul(correlation, correlation), correlation.type(SCORE_OFFSET))
            scores.append(builder.fdiv(square, builder.load(builder.gep(norms, [slot]))))
        return builder.select(builder.fcmp_ordered(">=", *scores), *slots)

    def emit_hadamard(
        self, matrix: ir.Value, n_rows: ir.Value, row_stride: ir.Value, n_blocks: ir.Value, block_width: ir.Value
    ) -> None:
        """Apply the Walsh-Hadamard transform across the first `n_blocks` (1, 2 or 4) blocks of each row, in place."""
        builder = self.builder
        for size in (2, 4):
            with (
                builder.if_then(builder.icmp_signed("==", n_blocks, INT64(size))),
                cgutils.for_range(builder, n_rows) as row,
                cgutils.for_range_slice(builder, INT64(0), block_width, INT64(self.vector.lanes)) as (column, _),
            ):
                start = builder.gep(matrix, [builder.add(builder.mul(row.index, row_stride), column)])
                offsets = [builder.mul(block_width, INT64(block)) for block in range(size)]
                values = [self.load(start, offset) for offset in offsets]
                for bit in range(1, size // 2 + 1):
                    values = [
                        builder.fsub(values[i ^ bit], value) if i & bit else builder.fadd(value, values[i ^ bit])
                        for i, value in enumerate(values)
                    ]
                for offset, value in zip(offsets, values, strict=True):
                    self.store(start, offset, value)

    def _get_address(self, pointer: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(pointer, [offset]), self.vector.llvm.as_pointer())


def _define_intrinsic(name: str, argument_types: Sequence[types.Type], emit_body: Callable[..., ir.Value]) -> Intrinsic:
    """Type a call of a non-inlined function. Its first argument is n_slots, and its second points to floats.

    ``emit_body(emitter, *other_arguments)`` emits the body and returns the result. A separate function has all
    registers for its loop, and is compiled once per kernel.
    """
    vector = Vector(cast(CPointer, argument_types[1]).dtype)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        function_type = ir.FunctionType(INT64, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"circlet_{name}_{vector.dtype}")
        if function.is_declaration:
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            function.attributes.add("optsize")  # prevents unrolling, which only adds compile time and spills
            body = ir.IRBuilder(function.append_basic_block())
            body.ret(emit_body(_LoopEmitter(body, vector, function.args[0]), *function.args[1:]))
        return builder.call(function, args)

    return types.int64(*argument_types), emit


@intrinsic
def select_slot(
    typing_context: Context, n_slots: types.Integer, correlations: CPointer, source_norms: CPointer,
    min_norm: types.Float, norms: CPointer,
) -> Intrinsic:  # fmt: skip
    """Copy `source_norms` to `norms`, with infinity for those of at most `min_norm`, and return the best slot."""
    argument_types = (types.int64, correlations, source_norms, correlations.dtype, norms)
    return _define_intrinsic("select_slot", argument_types, _emit_select_slot)


def _emit_select_slot(
    emitter: _LoopEmitter, correlations: ir.Value, source_norms: ir.Value, min_norm: ir.Value, norms: ir.Value
) -> ir.Value:
    builder = emitter.builder
    threshold = emitter.splat(min_norm)

    def emit_body(index: ir.Value, offset: ir.Value) -> tuple[ir.Value, ir.Value]:
        norm = emitter.load(source_norms, offset)
        norm = builder.select(builder.fcmp_ordered(">", norm, threshold), norm, emitter.vector.llvm(float("inf")))
        emitter.store(norms, offset, norm)
        return emitter.load(correlations, offset), norm

    return emitter.choose_half(emitter.emit_argmax(emit_body), correlations, norms)


@intrinsic
def sweep_slots(
    typing_context: Context, n_slots: types.Integer, correlations: CPointer, norms: CPointer,
    gram_row: CPointer, gram_offsets: CPointer, n_terms: types.Integer, weights: CPointer,
    directions: CPointer, step: types.Float, norm_factor: types.Float,
) -> Intrinsic:  # fmt: skip
    """Apply one OMP step to all slots, and return the best one.

    ``u = directions[n_terms] = gram_row + weights @ directions[:n_terms]``; ``correlations += step * u``;
    ``norms += norm_factor * u**2``. Vector v of the Gram row starts at ``gram_row[gram_offsets[v]]``.
    """
    scalar = correlations.dtype
    argument_types = (
        types.int64, correlations, norms, gram_row, gram_offsets, types.int64, weights, directions,
        scalar, scalar,
    )  # fmt: skip
    return _define_intrinsic("sweep_slots", argument_types, _emit_sweep_slots)


def _emit_sweep_slots(
    emitter: _LoopEmitter, correlations: ir.Value, norms: ir.Value, gram_row: ir.Value, gram_offsets: ir.Value,
    n_terms: ir.Value, weights: ir.Value, directions: ir.Value, step: ir.Value,
    norm_factor: ir.Value,
) -> ir.Value:  # fmt: skip
    builder = emitter.builder
    steps = emitter.splat(step)
    norm_factors = emitter.splat(norm_factor)

    def get_direction(index: ir.Value) -> ir.Value:
        return builder.gep(directions, [builder.mul(emitter.n_slots, index)])

    def load_weight(index: ir.Value) -> ir.Value:
        return emitter.splat(builder.load(builder.gep(weights, [index])))

    def emit_loop(n_unrolled: int, has_more_terms: bool) -> ir.Value:
        terms = [(load_weight(INT64(i)), get_direction(INT64(i))) for i in range(n_unrolled)]
        new_direction = get_direction(n_terms)

        def emit_body(index: ir.Value, offset: ir.Value) -> tuple[ir.Value, ir.Value]:
            direction = emitter.load(gram_row, builder.load(builder.gep(gram_offsets, [index])))
            if has_more_terms:
                total = cgutils.alloca_once_value(builder, direction)
                with cgutils.for_range(builder, n_terms, start=INT64(n_unrolled)) as loop:
                    term = emitter.load(get_direction(loop.index), offset)
                    builder.store(emitter.fma(load_weight(loop.index), term, builder.load(total)), total)
                direction = builder.load(total)
            for weight, row in terms:
                direction = emitter.fma(weight, emitter.load(row, offset), direction)
            correlation = emitter.fma(direction, steps, emitter.load(correlations, offset))
            norm = emitter.fma(builder.fmul(direction, norm_factors), direction, emitter.load(norms, offset))
            emitter.store(new_direction, offset, direction)
            emitter.store(correlations, offset, correlation)
            emitter.store(norms, offset, norm)
            return correlation, norm

        # Alternating the direction starts each sweep on the vectors that are still in the first-level cache.
        return emitter.emit_argmax(emit_body, is_reversed=n_unrolled % 2 == 0)

    candidate = cgutils.alloca_once_value(builder, INT64(0))
    for n_unrolled in range(MAX_UNROLLED_TERMS + 1):
        with builder.if_then(builder.icmp_signed("==", n_terms, INT64(n_unrolled))):
            builder.store(emit_loop(n_unrolled, has_more_terms=False), candidate)
    with builder.if_then(builder.icmp_signed(">", n_terms, INT64(MAX_UNROLLED_TERMS))):
        builder.store(emit_loop(MAX_UNROLLED_TERMS - 1, has_more_terms=True), candidate)
    return emitter.choose_half(builder.load(candidate), correlations, norms)


@intrinsic
def correlate_batch(
    typing_context: Context, n_slots: types.Integer, rows: CPointer, n_rows: types.Integer,
    factors: CPointer, feature_blocks: CPointer, n_blocks: types.Integer, block_length: types.Integer,
    block_width: types.Integer, scratch: CPointer, out: CPointer,
) -> Intrinsic:  # fmt: skip
    """Store the inner products of `n_rows` rows with all slots in `out`; see `circlet.dictionary.correlation`.

    `feature_blocks` has shape (n_blocks, block_length). `scratch` holds as many blocks per row, each in whole vectors.
    """
    integer = types.int64
    argument_types = (integer, rows, integer, factors, feature_blocks, integer, integer, integer, scratch, out)
    return _define_intrinsic("correlate_batch", argument_types, _emit_correlate_batch)


def _emit_correlate_batch(
    emitter: _LoopEmitter, rows: ir.Value, n_rows: ir.Value, factors: ir.Value, feature_blocks: ir.Value,
    n_blocks: ir.Value, block_length: ir.Value, block_width: ir.Value, scratch: ir.Value, out: ir.Value,
) -> ir.Value:  # fmt: skip
    builder = emitter.builder
    n_lanes = emitter.vector.lanes
    item_size = INT64(emitter.vector.dtype.bitwidth // 8)
    block_stride = builder.and_(builder.add(block_length, INT64(n_lanes - 1)), INT64(-n_lanes))
    scratch_stride = builder.mul(n_blocks, block_stride)
    n_features = builder.mul(n_blocks, block_length)

    def advance(pointer: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return builder.gep(pointer, [builder.mul(index, stride)])

    with cgutils.for_range(builder, n_blocks) as block, cgutils.for_range(builder, block_length) as column:
        feature = builder.load(builder.gep(advance(feature_blocks, block.index, block_length), [column.index]))
        source = builder.gep(rows, [feature])
        target = builder.gep(advance(scratch, block.index, block_stride), [column.index])
        with cgutils.for_range(builder, n_rows) as row:
            builder.store(
                builder.load(advance(source, row.index, n_features)), advance(target, row.index, scratch_stride)
            )
    emitter.emit_hadamard(scratch, n_rows, scratch_stride, n_blocks, block_stride)

    # The last product is for the constant atom's slots, and takes the sum of the feature blocks.
    matmul = define_matmul(builder.module, emitter.vector, CPU_FEATURES, False)
    with cgutils.for_range(builder, builder.add(n_blocks, INT64(1))) as block:
        is_last = builder.icmp_signed("==", block.index, n_blocks)
        left = advance(scratch, builder.select(is_last, INT64(0), block.index), block_stride)
        operands = [
            (left, scratch_stride),
            *((advance(matrix, block.index, block_width), emitter.n_slots) for matrix in (factors, out)),
        ]
        arguments = []
        for pointer, stride in operands:
            arguments += [builder.bitcast(pointer, cgutils.voidptr_t), builder.mul(stride, item_size), item_size]
        n_remaining = builder.sub(emitter.n_slots, builder.mul(n_blocks, block_width))
        builder.call(matmul, [*arguments, n_rows, block_length, builder.select(is_last, n_remaining, block_width)])
    emitter.emit_hadamard(out, n_rows, emitter.n_slots, n_blocks, block_width)
    return n_rows


@intrinsic
def disable_loop_transforms(typing_context: Context) -> Intrinsic:
    """Keep LLVM from unrolling and vectorizing the short loops of the calling kernel, which halves its compile time."""
    return types.none(), lambda context, builder, signature, args: builder.function.attributes.add("optsize")
