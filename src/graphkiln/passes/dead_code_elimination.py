"""Dead code elimination (dead-code) in branches and loops. Elsewhere, a graph holds only live nodes."""

from dataclasses import replace

from graphkiln.ir import Graph, If, Loop, Result, Value, constant, dtypes
from graphkiln.rewrite import Context, match, rule


@rule(match([If, Loop]), "drop-unread-operands")
def remove_unused_captures(root: Value) -> Value | None:
    """Remove the captured values that no subgraph of `root` uses.

    They are the last operands of `root` and the last inputs of each subgraph, so negative indices address both.
    """
    assert isinstance(root.op, (If, Loop))
    capture_count = len(root.inputs) - (1 if isinstance(root.op, If) else 2 + root.op.state_count)
    subgraphs = root.op.graphs
    unused = {i for i in range(-capture_count, 0) if not any(g.use_counts[g.inputs[i]] for g in subgraphs)}
    if not unused:
        return None

    def filter_values(values: tuple[Value, ...]) -> list[Value]:
        return [value for index, value in enumerate(values, -len(values)) if index not in unused]

    op = root.op.replace_subgraphs([graph.replace_fields(inputs=filter_values(graph.inputs)) for graph in subgraphs])
    return op(*filter_values(root.inputs))


def _find_used_results(graph: Graph) -> set[tuple[Value, int]]:
    """Return the control flow node and the result index of each `Result` node in `graph`."""
    return {(node.inputs[0], node.op.position) for node in graph.nodes if isinstance(node.op, Result)}


@rule(match(If), "empty-unread-results")
def clear_unused_results(root: Value, context: Context) -> Value | None:
    """Replace the results of `root` that are unused in `context` with empty tensors.

    The other results therefore keep their indices. A result that defines a dimension symbol is live even if it has no
    user.
    """
    assert isinstance(root.op, If)
    op, used_results, empty = root.op, context.analysis(_find_used_results), constant([], dtypes.BOOL)
    dead = {
        index
        for index, result_type in enumerate(op.result_types)
        if (context.original_node, index) not in used_results and set(op.fresh_symbols).isdisjoint(result_type.shape)
    }
    result_types = tuple(empty.type if i in dead else result_type for i, result_type in enumerate(op.result_types))
    if result_types == op.result_types:
        return None
    subgraphs = tuple(
        graph.replace_fields(outputs=[empty if i in dead else x for i, x in enumerate(graph.outputs)])
        for graph in op.graphs
    )
    return replace(op, graphs=subgraphs, result_types=result_types)(*root.inputs)


RULES = (clear_unused_results, remove_unused_captures)
