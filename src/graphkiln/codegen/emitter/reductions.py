"""The emitter of `Reduction` nodes. The order of the terms depends on shapes only, never on the thread count."""

from collections.abc import Sequence
from contextlib import ExitStack

from graphkiln.codegen.emitter.conversions import get_register_dtype
from graphkiln.codegen.emitter.loops import LoopEmitter
from graphkiln.codegen.emitter.memory_access import combine_masks
from graphkiln.codegen.emitter.scalar_ops import emit_horizontal_reduction, emit_scalar_op
from graphkiln.ir import Dim, dims, dtypes
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.reductions import get_identity
from graphkiln.llvm_ir.builder import Val
from graphkiln.loop_ir.expr import LoopVar, Reduction
from graphkiln.loop_ir.loop_nest import count_iterations
from graphkiln.loop_ir.transforms import specialize_interior

#: The maximum number of terms that an accumulator lane adds in sequence. It bounds the rounding error of any sum.
MAX_BLOCK_TERMS = 128
#: A mean within this relative distance of its first term is recomputed from the differences to that term.
PIVOT_TOLERANCE = 2.0**-10


def emit_reduction(emitter: LoopEmitter, reduction: Reduction) -> Val:
    """Emit `reduction` with `emitter`, adding a version without predicates if it reads padding.

    Most windows contain no padding.
    """
    code, vector = emitter.code, emitter.vector
    predicate, interior = specialize_interior(reduction, vector.loop if vector else None)
    if (is_interior := combine_masks(emitter.emit_conditions(predicate))) is None:
        return _emit_reduction_loops(emitter, reduction)
    lanes = vector.lanes if vector and vector.loop in reduction.free_vars else 1
    result = code.add_variable(code.constant(0, get_register_dtype(reduction.dtype), lanes))
    for is_then_branch in code.if_else(is_interior):
        with emitter.enter_scope():
            result.value = _emit_reduction_loops(emitter, interior if is_then_branch else reduction)
    return result.value


def _emit_reduction_loops(emitter: LoopEmitter, reduction: Reduction) -> Val:
    """Emit `reduction` with `emitter`: per lane if it depends on the vector loop, else vectorized on its last loop."""
    outer = emitter.vector
    emitter.hoist_invariants([reduction.term])
    emitter.vector = outer if outer and outer.loop in reduction.free_vars else None
    accumulator = _Accumulator(emitter, reduction)
    result = accumulator.emit_mean() if reduction.combine == "mean" else accumulator.reduce_terms()
    emitter.vector = outer
    return result


def _get_max_count(trip_counts: Sequence[Dim]) -> int:
    return dims.get_bounds(dims.product(trip_counts))[1]


class _Accumulator:
    def __init__(self, emitter: LoopEmitter, reduction: Reduction) -> None:
        self.emitter, self.code, self.loops, self.term = emitter, emitter.code, reduction.loops, reduction.term
        self.combine = "add" if reduction.combine == "mean" else reduction.combine
        self.dtype = get_register_dtype(reduction.dtype)
        self.is_per_lane = emitter.vector is not None
        self.lanes = emitter.vector.lanes if emitter.vector else emitter.choose_lane_count(self.loops[-1], 4)

    def emit_mean(self) -> Val:
        """Emit a mean that is exact if all terms are equal. Only terms with a large common offset are read twice."""
        emitter, code = self.emitter, self.code
        count = emitter(count_iterations(self.loops))
        estimate = self.reduce_terms() / count.to(self.dtype)
        mean = code.add_variable(estimate)
        with code.if_then(count > 0), emitter.enter_scope():
            with emitter.enter_scope(dict.fromkeys(self.loops, emitter(0))):
                pivot = emitter.emit_value(self.term)
            is_close = abs(estimate - pivot) < abs(pivot) * PIVOT_TOLERANCE
            with code.if_then(is_close.any()):
                mean.value = is_close.select(pivot + self.reduce_terms(pivot) / count.to(self.dtype), estimate)
        return mean.value

    def reduce_terms(self, pivot: Val | None = None) -> Val:
        """Emit the reduction of all terms, each minus `pivot`. Block sums of a long sum are added in float64."""
        emitter, code, loops = self.emitter, self.code, self.loops
        trip_counts = [loop.extent for loop in loops]
        if not self.is_per_lane:
            trip_counts[-1] = dims.ceildiv(trip_counts[-1], self.lanes)
        is_float_sum = self.combine == "add" and dtypes.is_float(self.dtype)
        if not is_float_sum or _get_max_count(trip_counts) <= MAX_BLOCK_TERMS:
            return self._emit_block(loops, pivot)
        # The loops after `level` fit in one block; the loop at `level` is split into blocks.
        level = max(n for n in range(len(loops)) if _get_max_count(trip_counts[n:]) > MAX_BLOCK_TERMS)
        block_size = MAX_BLOCK_TERMS // max(_get_max_count(trip_counts[level + 1 :]), 1)
        trip_count, lanes = emitter(trip_counts[level]), self.lanes if self.is_per_lane else 1
        total, result = (code.add_variable(code.constant(0, dtype, lanes)) for dtype in (FLOAT64, self.dtype))
        with ExitStack() as stack:
            for loop in loops[:level]:
                stack.enter_context(emitter.emit_loop(loop, [self.term]))
            emitter.hoist_invariants([self.term])
            with code.for_range(0, trip_count, block_size) as start, emitter.enter_scope():
                result.value = self._emit_block(loops[level:], pivot, start, (start + block_size).min(trip_count))
                # A dynamic axis is usually short, and its single block needs no conversion.
                with code.if_then(trip_count > (0 if level else block_size)):
                    total.value += result.value.to(FLOAT64)
                    result.value = total.value.to(self.dtype)
        return result.value

    def _emit_block(
        self, loops: Sequence[LoopVar], pivot: Val | None, start: Val | int = 0, stop: Val | None = None
    ) -> Val:
        """Emit the reduction of the terms minus `pivot` over `loops`, running the first from `start` to `stop`."""
        emitter, term = self.emitter, self.term
        identity = self.code.constant(get_identity(self.combine, term.dtype), self.dtype, self.lanes)
        total = self.code.add_variable(identity)

        def accumulate_term(mask: Val | None) -> None:
            value = emitter.emit_value(term) if pivot is None else emitter.emit_value(term) - pivot
            value = value if mask is None else mask.select(value, identity)
            total.value = emit_scalar_op(self.combine, total.value, value)

        with ExitStack() as stack:
            for loop in loops if self.is_per_lane else loops[:-1]:
                stack.enter_context(emitter.emit_loop(loop, [term], start, stop))
                start, stop = 0, None
            if self.is_per_lane:
                accumulate_term(None)
            else:
                for vector in emitter.emit_vector_loop(loops[-1], self.lanes, [term], start, stop):
                    accumulate_term(vector.mask)
        return total.value if self.is_per_lane else emit_horizontal_reduction(self.combine, total.value)
