"""The conditions under which a rewrite may change the rounding of a result."""

from collections.abc import Iterable

from graphkiln.ir import Graph, Value
from graphkiln.ops.sensitivity import find_sensitive_values
from graphkiln.passes.expressions import POINTWISE_OPS
from graphkiln.rewrite import Context
from graphkiln.rewrite.provenance import VIEW_OPS


def _find_sensitive_roots(graph: Graph, sensitive_outputs: Iterable[Value] = ()) -> set[Value]:
    """Return the sensitive values of `graph`, given `sensitive_outputs`, and the views that may rebuild one.

    The rewrite of a view rebuilds values in sink-views, for example.
    """
    sensitive = find_sensitive_values(graph, sensitive_outputs)
    dependents: set[Value] = set()
    for node in graph.nodes:
        is_sinkable = isinstance(node.op, (*POINTWISE_OPS, *VIEW_OPS))
        if is_sinkable and (node in sensitive or not dependents.isdisjoint(node.inputs)):
            dependents.add(node)
    return sensitive | {node for node in dependents if isinstance(node.op, VIEW_OPS)}


def _find_sensitive_subgraph_roots(subgraph: Graph) -> set[Value]:
    """Find the sensitive roots of `subgraph` with all outputs taken as sensitive, since their users are unknown."""
    return _find_sensitive_roots(subgraph, subgraph.outputs)


def is_rounding_sensitive(context: Context) -> bool:
    """Return whether the node that `context` is rewriting is rounding-sensitive."""
    analyze = _find_sensitive_subgraph_roots if context.is_subgraph else _find_sensitive_roots
    return context.original_node in context.analysis(analyze)


def is_rounding_relaxed(root: Value, context: Context) -> bool:
    """Return whether a rewrite of `root` in `context` may add or remove a rounding step; never for 16-bit dtypes."""
    return root.dtype.itemsize > 2 and not is_rounding_sensitive(context)
