"""Prefetching of the operands and results of an epilogue, which overlaps with the microkernel before it."""

from contextlib import ExitStack

from graphkiln.codegen.kernels.base import KernelEmitter
from graphkiln.ir import dims
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.llvm_ir.builder import Val
from graphkiln.loop_ir.expr import Load, LoopVar, MemRef, find_exprs, find_indirect_indices, find_loop_vars
from graphkiln.loop_ir.indexing import compute_stride
from graphkiln.loop_ir.loop_nest import RowNest, count_iterations
from graphkiln.memory import CACHE_LINE_BYTES


def _find_streamed_refs(epilogue: RowNest) -> list[MemRef]:
    """Return the accesses of `epilogue` to tensors that have contiguous elements for each row."""
    refs = [access.ref for access in (*find_exprs(Load, epilogue.stores), *epilogue.stores)]
    return [
        ref
        for ref in dict.fromkeys(refs)
        if isinstance(ref.buffer, int)
        and compute_stride(ref.address, epilogue.column) == 1
        and not find_loop_vars(ref.address).isdisjoint(epilogue.rows[-1:])
        and not find_indirect_indices([ref.address])
    ]


def prefetch_epilogue(
    emitter: KernelEmitter,
    epilogue: RowNest,
    begin: Val,
    end: Val,
    panel: Val,
    nr: int,
    inner: tuple[LoopVar, ...] = (),
) -> None:
    """Prefetch with `emitter` the `nr` columns of `panel` for `epilogue`, in rows `begin` to `end` and loops `inner`.

    Tensors that fit in the caches are not prefetched.
    """
    refs, n_size = _find_streamed_refs(epilogue), epilogue.column.extent
    max_cached_bytes = 4 * emitter.target.l2_cache_bytes
    tensor_bytes = 4 * count_iterations(epilogue.rows) * count_iterations(inner) * n_size
    if not refs or dims.is_always_le(tensor_bytes, max_cached_bytes):
        return
    with emitter.if_then(emitter(tensor_bytes) > max_cached_bytes), ExitStack() as stack:
        stack.enter_context(emitter.emit_row_loop(epilogue.rows, [], begin, end))
        for loop in inner:
            stack.enter_context(emitter.emit_loop(loop, []))
        stack.enter_context(emitter.enter_scope({epilogue.column: panel * nr}))
        for ref in refs:
            start = emitter.emit_pointer(ref)
            for column in range(0, min(nr, get_size_hint(n_size)), CACHE_LINE_BYTES // ref.dtype.itemsize):
                (start + column).prefetch()
