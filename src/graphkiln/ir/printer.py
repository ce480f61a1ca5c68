"""The textual form of a graph, with one node per line."""

import dataclasses

from graphkiln.ir import dims
from graphkiln.ir.control import ControlFlow
from graphkiln.ir.graph import Graph
from graphkiln.ir.leaves import Input
from graphkiln.ir.value import Constant, Elementwise, Op, get_wire_name

_MAX_PRINTED_ELEMENTS = 8


def format_attributes(op: Op) -> list[str]:
    """Return the text of each attribute of `op` that a dump shows."""
    if isinstance(op, Constant):
        return [str(op.array.tolist()) if op.array.size <= _MAX_PRINTED_ELEMENTS else "..."]
    if isinstance(op, Input):
        return [repr(op.name)]
    if isinstance(op, (Elementwise, ControlFlow)) or not dataclasses.is_dataclass(op):
        return []
    return [f"{get_wire_name(field)}={getattr(op, field.name)}" for field in dataclasses.fields(op) if field.repr]


def format_graph(graph: Graph, indent: str = "") -> str:
    """Return the text of `graph` and its subgraphs, with `indent` before each line."""
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = []
    for node, name in names.items():
        arguments = ", ".join([*(names[x] for x in node.inputs), *format_attributes(node.op)])
        lines.append(f"{indent}{name}: {node.dtype}{dims.format_shape(node.shape)} = {node.op.kind}({arguments})")
        lines += (format_graph(subgraph, indent + "    ") for subgraph in node.op.get_subgraphs())
    lines.append(f"{indent}return {', '.join(names[x] for x in graph.outputs)}")
    return "\n".join(lines)
