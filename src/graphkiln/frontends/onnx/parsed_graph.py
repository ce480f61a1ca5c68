"""ONNX graphs and functions as topologically sorted node lists, with dead nodes removed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx
from onnx import FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from graphkiln import limits
from graphkiln.ir.graph import list_post_order


def decode_name(name: str | bytes) -> str:
    """Return `name` as a string. Protobuf returns bytes for a name that is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else decode_name(name)


def get_opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Return the version of each domain in `imports`. The default domain has the empty name."""
    return {_normalize_domain(entry.domain): entry.version for entry in imports}


def get_function_key(function: FunctionProto) -> tuple[str, str, str]:
    """Return the domain, name and overload that identify `function`."""
    return _normalize_domain(function.domain), function.name, function.overload


class ParsedNode:
    """A node whose frequently read fields are copied out of the protobuf."""

    __slots__ = ("attributes", "domain", "inputs", "op_type", "outputs", "proto", "subgraphs")

    def __init__(self, proto: NodeProto) -> None:
        self.proto, self.op_type, self.domain = proto, decode_name(proto.op_type), _normalize_domain(proto.domain)
        self.inputs: list[str] = proto.input[:]
        self.outputs: tuple[str, ...] = tuple(proto.output[:])
        self.attributes = proto.attribute[:]
        graphs = (x for x in self.attributes if x.type == onnx.AttributeProto.GRAPH and not x.ref_attr_name)
        self.subgraphs = {x.name: ParsedGraph.from_graph(x.g) for x in graphs}

    @property
    def name(self) -> str:
        return decode_name(self.proto.name) or f"{self.op_type} {next(filter(None, self.outputs), '')}"

    @property
    def function_key(self) -> tuple[str, str, str]:
        return self.domain, self.op_type, self.proto.overload

    def list_dependencies(self) -> list[str]:
        """Return the node's input names and the outer names that its subgraphs read."""
        if not self.subgraphs:
            return self.inputs
        return [*self.inputs, *(name for subgraph in self.subgraphs.values() for name in subgraph.outer_names)]


def get_initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """Return the dense and sparse initializers of `graph` by name."""
    return {**{x.name: x for x in graph.initializer}, **{x.values.name: x for x in graph.sparse_initializer}}


@dataclass(eq=False)
class ParsedGraph:
    """The live nodes of a graph or function, in topological order."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: list[ParsedNode]
    initializers: dict[str, TensorProto | SparseTensorProto] = field(default_factory=dict)
    #: The names that it reads from enclosing graphs.
    outer_names: list[str] = field(default_factory=list)

    @staticmethod
    def from_graph(graph: GraphProto, outputs: Sequence[str] | None = None) -> ParsedGraph:
        """Parse the part of `graph` that `outputs` depend on, by default its own outputs."""
        tensors = get_initializers(graph)
        inputs = [x.name for x in graph.input if x.name not in tensors]
        outputs = [x.name for x in graph.output] if outputs is None else outputs
        nodes = _sort_live_nodes(graph.node, outputs)
        read_names = dict.fromkeys([*(name for node in nodes for name in node.list_dependencies()), *outputs])
        defined = {"", *inputs, *tensors, *(name for node in nodes for name in node.outputs)}
        used = {name: tensor for name, tensor in tensors.items() if name in read_names}
        return ParsedGraph(inputs, outputs, nodes, used, [name for name in read_names if name not in defined])

    @staticmethod
    def from_function(function: FunctionProto, call_outputs: Sequence[str] | None = None) -> ParsedGraph:
        """Parse `function` for a call with the output names `call_outputs`.

        The standard's functions define only the outputs that have a name in the call.
        """
        name_pairs = zip(call_outputs or function.output, function.output, strict=False)
        outputs = [actual and formal for actual, formal in name_pairs]
        return ParsedGraph(function.input[:], outputs, _sort_live_nodes(function.node, outputs))

    def walk_nodes(self) -> Iterator[ParsedNode]:
        """Yield every node, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk_nodes()


def _sort_live_nodes(protos: Sequence[NodeProto], outputs: Iterable[str]) -> list[ParsedNode]:
    """Return the nodes of `protos` that `outputs` depend on, in topological order."""
    limits.check_node_count(len(protos))
    producers = {name: node for node in map(ParsedNode, protos) for name in node.outputs if name}

    def get_producers(names: Iterable[str]) -> list[ParsedNode]:
        return [producers[name] for name in names if name in producers]

    return list_post_order(get_producers(outputs), lambda node: get_producers(node.list_dependencies()), set())
