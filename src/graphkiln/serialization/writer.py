"""Serialization of a graph to a .kiln file."""

from pathlib import Path
from typing import Any

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Graph, Input, Reduce, ShapeGuard, Symbol, Value, dims
from graphkiln.ir.control import SIZE_OUT_OF_RANGE_MESSAGE, BindSymbol, ControlFlow, If, Loop, Result
from graphkiln.serialization.attributes import AttributeEncoder
from graphkiln.serialization.container import ContainerWriter
from graphkiln.serialization.schema import GUARD_KEYS, OP_NAMES, Record


def write_model(graph: Graph, path: Path, *, metadata: dict[str, Any] | None = None) -> None:
    """Write `graph` and `metadata` to the file `path`. The write is not atomic."""
    container = ContainerWriter()
    description = {"main": _encode_main_graph(graph, AttributeEncoder(container.add_tensor))}
    container.save_file(description | {"metadata": metadata} if metadata else description, path)


def _encode_main_graph(graph: Graph, encoder: AttributeEncoder) -> Record:
    names = graph.output_names or [f"output_{index}" for index in range(len(graph.outputs))]
    record: Record = _encode_graph(graph, encoder) | {"names": list(names)}
    for symbol in dict.fromkeys(size for x in graph.inputs for size in x.shape if isinstance(size, Symbol)):
        if (stored_name := encoder.encode_value(symbol)) != symbol.name:
            record.setdefault("aliases", {})[stored_name] = symbol.name
        # Rewrites may have relied on the bounds of the symbol, which an input record cannot express.
        low, high = dims.get_bounds(symbol)
        for margin in [symbol - low] * (low > 0) + [high - symbol] * (high < dims.MAX_SIZE):
            guard = ShapeGuard(margin, False, SIZE_OUT_OF_RANGE_MESSAGE, (symbol,))
            record["checks"].append(_encode_guard(guard, encoder))
    return record


def _encode_graph(graph: Graph, encoder: AttributeEncoder) -> Record:
    """Return the record of `graph`, with its attributes encoded by `encoder`.

    A `Result` has no record: each result of its operand has a tensor index.
    """
    inputs, nodes, tensor_count = [], [], 0
    indices: dict[Value, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Result):
            indices[node] = indices[node.inputs[0]] + node.op.position
            continue
        indices[node] = tensor_count
        tensor_count += len(node.op.result_types) if isinstance(node.op, ControlFlow) else 1
        if isinstance(node.op, Input):
            inputs.append(encoder.encode_fields(node.op))
        else:
            name, attributes = _encode_operation(node, encoder)
            fields = {"attributes": attributes, "operands": [indices[x] for x in node.inputs], "sources": node.origins}
            nodes.append({"op": name} | {key: field for key, field in fields.items() if field})
    guards = [_encode_guard(guard, encoder) for guard in graph.guards]
    return {"inputs": inputs, "nodes": nodes, "outputs": [indices[x] for x in graph.outputs], "checks": guards}


def _encode_operation(node: Value, encoder: AttributeEncoder) -> tuple[str, Record]:
    """Return the wire name of the operation of `node`, and its attributes encoded by `encoder`."""
    op = node.op
    if isinstance(op, Reduce):  # the format has normalized axes only
        op = Reduce(op.combine, op.resolve_axes(node.rank))
    if isinstance(op, BindSymbol):
        low, high = dims.get_bounds(op.symbol)
        return "measure", {"symbol": encoder.encode_value(op.symbol), "low": low, "high": high}
    if isinstance(op, If | Loop):
        shapes = encoder.encode_value(tuple(result.shape for result in op.result_types))
        attributes = {"graphs": [_encode_graph(graph, encoder) for graph in op.graphs], "shapes": shapes}
        return ("loop", attributes | {"carried": op.state_count}) if isinstance(op, Loop) else ("if", attributes)
    if type(op) not in OP_NAMES:
        raise GraphkilnError(f"the .kiln format does not support the operation {op.kind!r}")
    return OP_NAMES[type(op)], encoder.encode_fields(op)


def _encode_guard(guard: ShapeGuard, encoder: AttributeEncoder) -> Record:
    values = (guard.expression, guard.is_equality, guard.message, guard.format_args, guard.node_name)
    return dict(zip(GUARD_KEYS, encoder.encode_value(values), strict=True))
