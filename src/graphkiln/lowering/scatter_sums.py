"""Float64 accumulation for long scatter-adds, whose sums cannot be blocked because the indices decide their terms."""

from graphkiln.ir import Graph, Loop, Scatter, Value, dims, dtypes
from graphkiln.ops.arithmetic import cast

#: As for a block of a reduction, this many terms may be added in sequence in the tensor's own dtype.
_MAX_SEQUENTIAL_TERMS = 128


def upcast_scatter_sums(graph: Graph, state_count: int = 0) -> Graph:
    """Return `graph`, which has `state_count` loop states, with each long scatter-add computed in float64.

    A scatter-add is long if it may add many terms to one element. If `graph` is a loop body, `state_count` is its
    number of states. A scatter that updates one of them in place keeps its dtype, because casting would copy the whole
    state in each iteration.
    """
    states = dict(zip(graph.outputs[1 : 1 + state_count], graph.inputs[1:], strict=False))

    def upcast_node(old: Value, node: Value) -> Value:
        op = node.op
        if subgraphs := op.get_subgraphs():
            graphs = tuple(upcast_scatter_sums(x, op.state_count if isinstance(op, Loop) else 0) for x in subgraphs)
            return node if graphs == subgraphs else op.replace_subgraphs(graphs)(*node.inputs)
        if not (isinstance(op, Scatter) and op.combine == "add" and dtypes.is_float(node.dtype)):
            return node
        data, updates, *indices = node.inputs
        index_shape = updates.shape[op.axis : updates.rank - (data.rank - op.axis - len(indices))]
        is_in_place = states.get(old) is old.inputs[0] and graph.use_counts[old.inputs[0]] == 1
        if is_in_place or dims.is_always_le(dims.product(index_shape), _MAX_SEQUENTIAL_TERMS):
            return node
        return cast(op(cast(data, dtypes.FLOAT64), cast(updates, dtypes.FLOAT64), *indices), node.dtype)

    is_affected = any(isinstance(node.op, Scatter) or node.op.get_subgraphs() for node in graph.nodes)
    return graph.map_nodes(upcast_node) if is_affected else graph
