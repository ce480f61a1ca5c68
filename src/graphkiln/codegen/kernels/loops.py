"""The generator of loop kernels, which compute elementwise operations, views, gathers and reductions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphkiln.codegen.emitter.conversions import get_register_dtype
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.transpose import emit_transpose
from graphkiln.ir import dims, dtypes
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.llvm_ir.builder import Pointer, Val
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import LoopVar, Reduction
from graphkiln.loop_ir.indexing import compute_stride
from graphkiln.loop_ir.loop_nest import LoopNest, count_iterations, get_root_exprs
from graphkiln.loop_ir.transforms import MAX_SHUFFLE_STRIDE

#: A batch of rows of this length fits in L1 together with its results.
_ROW_BATCH_SIZE, _MAX_BATCHED_ROW_ELEMENTS = 8, 768


def _choose_register_count(nest: LoopNest, vector_loop: LoopVar) -> int:
    """Choose the vector width along `vector_loop` of `nest`, as a multiple of the target's float32 lanes."""
    if any(vector_loop in reduction.free_vars for reduction in expr.find_exprs(Reduction, nest.stores)):
        return 4
    max_item_size = max(dtypes.get_compute_dtype(node.dtype).itemsize for node in expr.walk_exprs(nest.stores))
    is_contiguous = all(compute_stride(store.ref.address, vector_loop) == 1 for store in nest.stores)
    return max(4 // max_item_size, 1) if is_contiguous else 1


def _is_interleavable(nest: LoopNest, vector_loop: LoopVar, loop: LoopVar) -> bool:
    """Return whether the iterations of `loop` in `nest` store exactly the elements between `vector_loop`'s lanes."""
    if not isinstance(loop.extent, int) or not 1 < loop.extent <= MAX_SHUFFLE_STRIDE:
        return False
    addresses, result = [store.ref.address for store in nest.stores], nest.stores[0].ref.buffer
    is_dense = all((compute_stride(x, loop), compute_stride(x, vector_loop)) == (1, loop.extent) for x in addresses)
    reads_result = any(load.ref.buffer == result for load in expr.find_exprs(expr.Load, nest.stores))
    return is_dense and not reads_result and not expr.find_indirect_indices(addresses)


def _find_batched_reductions(nest: LoopNest) -> list[Reduction]:
    """Return the per-row reductions of `nest` in order, if they are so short that their latency would dominate."""
    rows, reductions = nest.parallel_loops, expr.find_exprs(Reduction, nest.stores)
    reductions = [x for x in reductions if x.free_vars <= set(rows) and not x.free_vars.isdisjoint(rows[-1:])]
    is_short = all(get_size_hint(count_iterations(x.loops)) <= _MAX_BATCHED_ROW_ELEMENTS for x in reductions)
    return reductions if is_short and len(reductions) + bool(nest.serial_loops) > 1 else []


@contextmanager
def _emit_row_batches(k: KernelEmitter, nest: LoopNest, reductions: Sequence[Reduction]) -> Iterator[None]:
    """Emit with `k` each of `reductions` for a batch of rows, and then the body of `nest` for those rows.

    The CPU overlaps the reductions of a batch.
    """
    roots, results = get_root_exprs(nest.stores), dict[Reduction, Pointer]()

    @contextmanager
    def emit_batch_loop(start: Val, stop: Val) -> Iterator[Val]:
        with k.emit_loop(nest.parallel_loops[-1], roots, start, stop) as row:
            k.emitted.update({reduction: array[row - start] for reduction, array in results.items()})
            yield row - start

    with (
        k.emit_flat_range(nest.parallel_loops, roots, k.begin, k.end) as (first_row, end_row),
        k.code.for_range(first_row, end_row, _ROW_BATCH_SIZE) as start,
    ):
        stop = (start + _ROW_BATCH_SIZE).min(end_row)
        for reduction in reductions:
            array = k.code.alloca(get_register_dtype(reduction.dtype), count=_ROW_BATCH_SIZE)
            with emit_batch_loop(start, stop) as index:
                array[index] = k.emit_value(reduction)
            results[reduction] = array
        with emit_batch_loop(start, stop):
            yield


def emit_loop_nest(k: KernelEmitter, nest: LoopNest) -> TaskGrid:
    """Emit `nest` with the emitter `k`: one task per iteration of its parallel loops, or per vector of iterations."""
    if nest.transposed_loads:
        return emit_transpose(k, nest)
    roots, parallel, vector_loop = get_root_exprs(nest.stores), nest.parallel_loops, nest.vector_loop
    lanes = k.choose_lane_count(vector_loop, _choose_register_count(nest, vector_loop)) if vector_loop else 1

    def emit_serial_loops(loops: Sequence[LoopVar]) -> None:
        if not loops:
            k.emit_stores(nest.stores)
        elif len(loops) == 1 and k.vector and _is_interleavable(nest, k.vector.loop, loops[0]):
            k.emit_interleaved_stores(nest.stores, loops[0])
        elif loops[0] is vector_loop:
            for _ in k.emit_vector_loop(loops[0], lanes, roots):
                emit_serial_loops(loops[1:])
        else:
            with k.emit_loop(loops[0], roots):
                emit_serial_loops(loops[1:])

    if vector_loop is None or vector_loop not in parallel:
        batched, task_count = _find_batched_reductions(nest), count_iterations(parallel)
        with _emit_row_batches(k, nest, batched) if batched else k.emit_row_loop(parallel, roots, k.begin, k.end):
            emit_serial_loops(nest.serial_loops)
    else:
        vector_count = dims.ceildiv(vector_loop.extent, lanes)
        with k.emit_flat_range(parallel, roots, k.begin, k.end, vector_count) as (start, stop):
            for _ in k.emit_vector_loop(vector_loop, lanes, roots, start, stop):
                emit_serial_loops(nest.serial_loops)
        task_count = count_iterations(parallel[:-1]) * vector_count
    return TaskGrid(task_count * dims.minimum(count_iterations(nest.serial_loops), 1))
