"""The construction of the kernel descriptions for one fusion group."""

from collections.abc import Iterator

from graphkiln.ir import Dedicated, Scan, Scatter, Sort
from graphkiln.ir.reductions import get_identity
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import filter_loop_vars
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.loop_ir.transforms import build_loop_nest
from graphkiln.schedule.fusion import FusionGroup, list_scatter_reads
from graphkiln.schedule.inliner import Inliner
from graphkiln.schedule.kernels import DedicatedKernel, Kernel, SortKernel
from graphkiln.schedule.storage import Storage
from graphkiln.schedule.tuned_kernel_builder import build_tuned_kernel
from graphkiln.target.target import Target


def build_kernels(group: FusionGroup, storage: Storage, target: Target) -> Iterator[tuple[Kernel, Inliner]]:
    """Yield the kernels for `target` that compute `group` on the buffers of `storage`, in launch order.

    Each is paired with the inliner that holds its arguments.
    """
    inliner, root, op = Inliner(group, storage), group.root, group.root.op
    loops = group.list_loops(storage.layouts)
    kernel: Kernel
    if group.anchor:
        kernel = build_tuned_kernel(inliner, target)
    elif isinstance(op, Sort):
        row_start = (*group.index[:-1], 0)
        keys, result = inliner.get_memref(root.inputs[0], row_start), inliner.get_memref(root, row_start)
        kernel = SortKernel(filter_loop_vars(row_start), keys, root.inputs[0].shape[-1], result, op.count)
    elif isinstance(op, Dedicated):
        *operands, result = (inliner.get_memref(x, (0,) * x.rank) for x in (*root.inputs, root))
        kernel = DedicatedKernel(op, tuple(operands), tuple(x.shape for x in root.inputs), result)
    elif isinstance(op, Scan):
        kernel = _build_scan(op, inliner, target)
    elif isinstance(op, Scatter):
        if storage.views.get(root.inputs[0]) != storage.get_view(root):  # a loop may update its state in place
            copy = inliner.build_store(root, group.index, inliner.build_element(root.inputs[0], group.index))
            yield build_loop_nest([loops], [copy], target), inliner
            inliner = Inliner(group, storage)
        kernel = _build_scatter(op, inliner, target)
    else:
        rows = [loop for loop in loops if group.row_loops is None or loop in group.row_loops]
        kernel = build_loop_nest([rows, [x for x in loops if x not in rows]], inliner.build_stores(group.index), target)
    yield kernel, inliner


def _build_scan(op: Scan, inliner: Inliner, target: Target) -> LoopNest:
    """Build the loop nest of the scan `op` for `target`, with the expressions of `inliner`.

    It accumulates in a register if `op.axis` is innermost, and otherwise reloads the previous result.
    """
    root, index, loops = inliner.group.root, inliner.group.index, inliner.group.list_loops(inliner.storage.layouts)
    step, term = index[op.axis], inliner.build_element(root.inputs[0], index)
    if not isinstance(step, expr.LoopVar):
        return build_loop_nest([loops], [inliner.build_store(root, index, term)], target)
    total: expr.Expr = expr.PrefixScan(root.dtype, op.combine, step, term)
    if step is not loops[-1]:
        previous = inliner.get_memref(root, (*index[: op.axis], step - 1, *index[op.axis + 1 :]))
        identity, has_previous = expr.build_literal(get_identity(op.combine, root.dtype), root.dtype), (step - 1,)
        prefix = expr.build_select(has_previous, expr.Load(previous, has_previous), identity)
        total = expr.build_apply(op.combine, prefix, term)
    level = loops.index(step)
    bands = [loops[:level], [step], loops[level + 1 :]]
    return build_loop_nest(bands, [inliner.build_store(root, index, total)], target, sequential_band=1)


def _build_scatter(op: Scatter, inliner: Inliner, target: Target) -> LoopNest:
    """Build the updates of the scatter `op` for `target`, with the expressions of `inliner`.

    The loops over its indices are sequential, because indices may repeat.
    """
    root, reads = inliner.group.root, list_scatter_reads(inliner.group.root)
    index, (update, *indices) = reads[0].index, (inliner.build_element(read.operand, read.index) for read in reads)
    store = inliner.build_store(root, inliner.build_data_index(root, indices, op.axis, index), update, op.combine)
    end = len(index) - (root.rank - op.axis - len(indices))
    bands = [filter_loop_vars(part) for part in (index[: op.axis], index[op.axis : end], index[end:])]
    return build_loop_nest(bands, [store], target, sequential_band=1)
