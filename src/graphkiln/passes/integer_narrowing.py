"""Integer narrowing (narrow-int64): an operation whose operands and result provably fit int32 runs in int32.

Each narrowed node is cast back to int64, and a narrowed user reads the operand of that cast. Casts therefore
remain only where an int64 value is required.
"""

from dataclasses import replace

from graphkiln import ir
from graphkiln.ir import Cast, Gather, Graph, Value, dims, dtypes
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ops.arithmetic import cast
from graphkiln.passes.expressions import MAX_MATCH_DEPTH, skip_views
from graphkiln.passes.range_analysis import TRANSFER_FUNCTIONS, RangeAnalysis, is_representable
from graphkiln.rewrite import Context, match, rule
from graphkiln.rewrite.provenance import VIEW_OPS


def _analyze_ranges(graph: Graph) -> RangeAnalysis:
    """Return a range analysis of `graph` in which each input that a gather uses as an index is in bounds.

    That holds in every run that does not raise an error.
    """
    analysis, inputs = RangeAnalysis(graph), set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Gather) and len(node.inputs) == 2 and node.inputs[1] in inputs:
            data, index = node.inputs
            if index.dtype == INT64 and dims.is_never_equal(data.size, 0):
                size = dims.get_bounds(data.shape[node.op.axis])[1]
                analysis.ranges[index] = (-size, size - 1) if size <= dims.MAX_SIZE else analysis.get_range(index)
    return analysis


def _is_upcast_from_int32(value: Value) -> bool:
    """Return whether `value` is a cast from int32 to int64, or a view of one."""
    source = skip_views(value)
    return value.dtype == INT64 and isinstance(source.op, Cast) and source.inputs[0].dtype == INT32


def _demote_value(value: Value, max_depth: int = MAX_MATCH_DEPTH) -> Value:
    """Convert the int64 `value` to int32, before up to `max_depth` views.

    Its elements must fit int32. A value of any other dtype is returned unchanged.
    """
    if value.dtype != INT64:
        return value
    if isinstance(value.op, ir.Constant):
        return ir.constant(value.op.array.astype(INT32))
    if isinstance(value.op, (ir.Iota, ir.Sizes)):
        return replace(value.op, dtype=INT32)()
    if isinstance(value.op, Cast) and not dtypes.is_float(value.inputs[0].dtype):
        return cast(value.inputs[0], INT32)
    if isinstance(value.op, VIEW_OPS) and max_depth:
        return value.op(_demote_value(value.inputs[0], max_depth - 1))
    return cast(value, INT32)


@rule(match([*TRANSFER_FUNCTIONS, "equal", "less", "less_equal", ir.Reduce, ir.Scan]), "narrow-arithmetic")
def demote_operation(root: Value, context: Context) -> Value | None:
    """Compute `root` in int32 if the range analysis in `context` proves that its int64 operands and result fit."""
    int64_values = [x for x in (root, *root.inputs) if x.dtype == INT64]
    if not int64_values or root.is_constant_foldable:
        return None
    if not all(is_representable(context.analysis(_analyze_ranges).get_range(x), INT32) for x in int64_values):
        return None
    return cast(root.op(*map(_demote_value, root.inputs)), root.dtype)


@rule(match([ir.Concat, ir.Pad]), "narrow-copy")
def demote_copy(root: Value, context: Context) -> Value | None:
    """Compute the copy `root` in int32 if its ranges in `context` fit and that removes a cast.

    A copy has no arithmetic to speed up.
    """
    return demote_operation.function(root, context) if any(map(_is_upcast_from_int32, root.inputs)) else None


@rule(match([Cast, Gather, ir.Scatter]), "read-narrow-operand")
def bypass_operand_upcast(root: Value) -> Value | None:
    """Pass int32 operands to the cast, gather or scatter `root`, which depends on their values but not their dtype."""
    start = {Cast: 0, Gather: 1, ir.Scatter: 2}[type(root.op)]
    if not any(map(_is_upcast_from_int32, root.inputs[start:])):
        return None
    operands = [_demote_value(x) if i >= start and _is_upcast_from_int32(x) else x for i, x in enumerate(root.inputs)]
    return cast(operands[0], root.dtype) if isinstance(root.op, Cast) else root.op(*operands)


RULES = (demote_operation, demote_copy, bypass_operand_upcast)
