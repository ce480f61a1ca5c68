"""The kernel ABI: the emitter that every generator receives, and the task grid that it returns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphkiln.codegen.emitter.dimensions import ContextLayout
from graphkiln.codegen.emitter.expressions import ExprEmitter
from graphkiln.ir import Dim, DType, dims
from graphkiln.ir.dtypes import INT64, UINT8
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.loop_ir.expr import ACCUMULATORS, Load, LoopVar, estimate_instructions, find_exprs
from graphkiln.loop_ir.loop_nest import RowNest, get_root_exprs
from graphkiln.memory import CACHE_LINE_BYTES

_MAX_UNROLLED_EPILOGUE_INSTRUCTIONS = 40


def count_blocks(size: Dim, block_size: Dim) -> Dim:
    """Return the number of blocks of `block_size` that cover `size`, but at least 1."""
    return dims.maximum(dims.ceildiv(size, block_size), 1)


def is_epilogue_unrollable(epilogue: RowNest) -> bool:
    """Return whether `epilogue` is short enough to be emitted once for each accumulator register."""
    instruction_count = estimate_instructions(get_root_exprs(epilogue.stores), epilogue.column)
    return len(epilogue.rows) == 1 and instruction_count <= _MAX_UNROLLED_EPILOGUE_INSTRUCTIONS


class KernelEmitter(ExprEmitter):
    """The emitter of ``kernel(context, launch_arguments, begin, end, scratch)``, which runs tasks `begin` to `end`.

    The results must not depend on how the tasks are divided among calls.
    """

    def __init__(self, code: Function, layout: ContextLayout) -> None:
        super().__init__(code, layout)
        self.begin, self.end = map(code.add_integer_parameter, ("begin", "end"))
        self._scratch = code.add_pointer_parameter("scratch", UINT8)
        #: The first cache line is reserved: its first word is 0 when a thread starts on a launch.
        self.scratch_bytes: Dim = CACHE_LINE_BYTES

    def allocate_scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Reserve `count` elements of `dtype` in the thread's scratch memory."""
        start = self._scratch + self(self.scratch_bytes)
        self.scratch_bytes += dims.ceildiv(count * dtype.itemsize, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return start.to(dtype)

    @contextmanager
    def for_range(self, start: Val | int, stop: Val | int, step: int = 1) -> Iterator[Val]:
        """Emit `Function.for_range` from `start` to `stop` by `step`, with a scope for the body."""
        with self.code.for_range(start, stop, step) as index, self.enter_scope():
            yield index

    @contextmanager
    def if_then(self, condition: Val) -> Iterator[None]:
        """Emit `Function.if_then` on `condition`, with a scope for the body."""
        with self.code.if_then(condition), self.enter_scope():
            yield

    def if_else(self, condition: Val | None) -> Iterator[bool]:
        """Emit `Function.if_else` on `condition`, with a scope for each branch; for None, only the false branch."""
        for is_true in [False] if condition is None else self.code.if_else(condition):
            with self.enter_scope():
                yield is_true

    @contextmanager
    def iterate_tasks(self, *grid: Dim) -> Iterator[tuple[list[Val], Val, Val]]:
        """Emit `Function.iterate_flat_range` over this call's tasks in `grid`, with a scope for the body."""
        with self.code.iterate_flat_range(list(map(self, grid)), self.begin, self.end) as indices, self.enter_scope():
            yield indices

    @contextmanager
    def cache_packing(self, key: Val) -> Iterator[None]:
        """Run the body unless the thread's scratch memory still holds what the body packed for `key`."""
        packed_key = self._scratch.to(INT64)
        with self.if_then(packed_key[0].not_equals(key + 1)):
            packed_key[0] = key + 1
            yield

    def emit_register_epilogue(self, epilogue: RowNest, row: Val, accumulator: Val) -> None:
        """Emit the stores of `epilogue` for `row` and the current vector, whose value is in `accumulator`."""
        with self.enter_scope({epilogue.rows[0]: row}):
            self.emitted.update(
                {x: accumulator for x in find_exprs(Load, epilogue.stores) if x.ref.buffer == ACCUMULATORS}
            )
            self.emit_stores(epilogue.stores)

    def bind_loop_vars(self, loops: Sequence[LoopVar], flat_index: Val) -> None:
        """Bind `loops`, in the current scope, to the row-major iteration `flat_index`."""
        indices = self.code.unravel_index(flat_index, [self(loop.extent) for loop in loops])
        self.emitted.update(zip(loops, indices, strict=True))


class TaskGrid(NamedTuple):
    task_count: Dim
    #: The kernel's approximate throughput on one core, from which a launch estimates its cycles.
    flops_per_lane_cycle: int = 1
