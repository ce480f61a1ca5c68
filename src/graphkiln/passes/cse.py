"""Common subexpression elimination (merge-duplicates)."""

from graphkiln.ir import Graph, Value
from graphkiln.rewrite import Context, capture, rule
from graphkiln.rewrite.patterns import COMMUTATIVE_KINDS, get_kind


def _create_expression_table(graph: Graph) -> dict[object, Value]:
    return {}


@rule(capture("root"), "reuse-equal-node")
def reuse_equal_node(root: Value, context: Context) -> Value | None:
    """Replace `root` with an earlier node of the same operation and operands, recorded in `context`.

    This is sound because operations have no side effects.
    """
    operands = frozenset(root.inputs) if get_kind(root) in COMMUTATIVE_KINDS else root.inputs
    return context.analysis(_create_expression_table).setdefault((root.op, operands, root.shape), root)


RULES = (reuse_equal_node,)
