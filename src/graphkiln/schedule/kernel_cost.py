"""Estimates of a kernel's arithmetic and memory traffic, for the profiler and to keep small kernels on one thread."""

from collections.abc import Sequence

from graphkiln.ir import Dim, Value, dims
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.loop_nest import LoopNest, count_iterations
from graphkiln.schedule.kernels import DedicatedKernel, Kernel, SortKernel
from graphkiln.schedule.plan import Buffer, KernelCost
from graphkiln.schedule.tuned_kernels import AttentionKernel
from graphkiln.target.cost_model import VECTOR_ISSUE_WIDTH

_SORT_FLOPS_PER_KEY = 64


def _estimate_traffic(stores: Sequence[expr.Store], arguments: Sequence[Buffer]) -> Dim:
    """Estimate the bytes of `arguments` that `stores` read and write, counting each buffer at most once."""
    loops = {store.ref.buffer: expr.find_loop_vars(store.ref.address) for store in stores}
    loops |= {load.ref.buffer: load.free_vars for load in expr.find_exprs(expr.Load, stores)}
    counts = ((arguments[index], count_iterations(x)) for index, x in loops.items() if isinstance(index, int))
    return dims.sum_dims(dims.minimum(count, dims.product(x.shape)) * x.dtype.itemsize for x, count in counts)


def estimate_kernel_cost(kernel: Kernel, arguments: Sequence[Buffer], anchor: Value | None) -> KernelCost:
    """Estimate the cost of launching `kernel` on `arguments`. `anchor` is the main node of a tuned kernel."""
    if isinstance(kernel, LoopNest):
        flops = [count_iterations(x.free_vars.union(x.loops)) for x in expr.find_exprs(expr.Reduction, kernel.stores)]
        for node in expr.find_exprs(expr.Apply, kernel.stores):
            flops.append(count_iterations(node.free_vars) * -(-node.cost // VECTOR_ISSUE_WIDTH))
        return KernelCost(dims.sum_dims(flops), _estimate_traffic(kernel.stores, arguments))
    if isinstance(kernel, DedicatedKernel):
        traffic = dims.sum_dims(dims.product(buffer.shape) * buffer.dtype.itemsize for buffer in arguments)
        return KernelCost(kernel.op.estimate_flops(kernel.shapes), traffic)
    if isinstance(kernel, SortKernel):
        key_count = count_iterations(kernel.rows) * kernel.length
        return KernelCost(key_count * _SORT_FLOPS_PER_KEY, key_count * kernel.keys.dtype.itemsize)
    assert anchor
    if isinstance(kernel, AttentionKernel):
        multiply_adds = dims.product(anchor.shape[:-1]) * kernel.key.extent * (kernel.head_size + anchor.shape[-1])
    else:
        multiply_adds = anchor.size * kernel.reduction_size
    operand_bytes = dims.sum_dims(x.size * x.dtype.itemsize for x in anchor.inputs[:3])
    return KernelCost(2 * multiply_adds, operand_bytes + _estimate_traffic(kernel.epilogue.stores, arguments))
