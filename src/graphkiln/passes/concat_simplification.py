"""Simplification of concatenations (flatten-concats and slice-concat)."""

from graphkiln.ir import Concat, Graph, Op, Value
from graphkiln.passes.strided_views import merge_adjacent_views
from graphkiln.rewrite import Context, match, rule

#: Flattening copies the operand list, so without this limit a long chain would take quadratic time.
_MAX_INLINED_OPERANDS = 64


@rule(match(Concat), "flatten")
def flatten_concat(root: Value, context: Context) -> Value | None:
    """Inline the operands of `root` that are concatenations with one use in `context`.

    Concatenation on one axis is associative.
    """
    operands: list[Value] = []
    for x in root.inputs:
        is_nested = x.op == root.op and context.has_one_use(x) and len(x.inputs) < _MAX_INLINED_OPERANDS
        operands += x.inputs if is_nested else [x]
    return None if tuple(operands) == root.inputs else root.op(*operands)


def _create_concat_table(graph: Graph) -> dict[tuple[Op, tuple[Value, ...]], Value]:
    return {}


@rule(match(Concat), "extend-earlier")
def reuse_prefix_concat(root: Value, context: Context) -> Value | None:
    """Replace all operands of `root` but the last with an earlier concatenation of them, recorded in `context`.

    Each layer of a DenseNet block concatenates all previous results, and one copy can move all but the newest.
    """
    concats = context.analysis(_create_concat_table)
    prefix = concats.get((root.op, root.inputs[:-1])) if len(root.inputs) > 2 else None
    result = root.op(prefix, root.inputs[-1]) if prefix and context.uses(prefix) else None
    concats[root.op, root.inputs] = result or root
    return result


@rule(match(Concat), "join-slices")
def merge_adjacent_slices(root: Value) -> Value | None:
    """Merge the consecutive operands of `root` that are adjacent slices of one tensor, and remove empty operands."""
    assert isinstance(root.op, Concat)
    axis = root.op.axis
    nonempty = [x for x in root.inputs if x.shape[axis] != 0] or root.inputs[:1]
    operands = [nonempty[0]]
    for x in nonempty[1:]:
        if (merged := merge_adjacent_views(operands[-1], x, axis)) is None:
            operands.append(x)
        else:
            operands[-1] = merged
    if len(operands) == 1:
        return operands[0]
    return root.op(*operands) if len(operands) < len(root.inputs) else None


FLATTEN_RULES = (flatten_concat,)
SLICE_RULES = (merge_adjacent_slices, reuse_prefix_concat)
