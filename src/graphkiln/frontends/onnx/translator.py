"""Node-by-node graph translation: name lookup, operator calls, and inlining of functions and branches."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.nodes import NodeError, record_provenance, wrap_node_errors
from graphkiln.frontends.common.pytree import flatten_tensors
from graphkiln.frontends.common.specialization import Bindings, PathCondition, Task, specialize_item, translate_tasks
from graphkiln.frontends.common.tagged_unions import convert_to_output
from graphkiln.frontends.onnx.containers import Item
from graphkiln.frontends.onnx.parsed_graph import ParsedGraph, ParsedNode, get_function_key, get_opset_versions
from graphkiln.frontends.onnx.registry import OPERATORS, Node
from graphkiln.frontends.onnx.schemas import find_schema
from graphkiln.frontends.onnx.tensors import TensorReader
from graphkiln.ir import ShapeGuards, Value, constant
from graphkiln.ir.value import allocate_serial


@dataclass(frozen=True)
class Scope:
    """The names, opsets and call context that are visible to a node."""

    bindings: ChainMap[str, Item | None]
    opsets: Mapping[str, int]
    #: Inside a function: the attributes of the call, the name of the calling node, and the call depth.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    caller: str = ""
    call_depth: int = 0
    #: The nodes of a function body from the standard mean nothing to the user, so they take the caller's name.
    is_standard_function: bool = False
    #: The number of enclosing subgraphs.
    nesting_depth: int = 0

    def get_item(self, name: str) -> Item | None:
        """Return the value bound to `name`, or None for the empty name of an omitted input."""
        try:
            return self.bindings[name] if name else None
        except KeyError:
            raise GraphkilnError(f"tensor {name!r} is used before it is defined") from None

    def qualify_name(self, node: ParsedNode) -> str:
        """Return the name of `node` in errors and provenance, prefixed with the names of the calling nodes."""
        return self.caller if self.is_standard_function else f"{self.caller}/{node.name}" if self.caller else node.name


class ScopedGraph(NamedTuple):
    """A graph and the scope of its nodes. If an operator returns one, it is inlined in place of the node."""

    graph: ParsedGraph
    scope: Scope


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it translates the graph for the inputs in the call."""

    proto: GraphProto
    graph: ParsedGraph
    scope: Scope
    translator: Translator

    def bind_inputs(self, arguments: Sequence[Item] = ()) -> ScopedGraph:
        """Return the graph in a nested scope in which its inputs are bound to `arguments`."""
        graph, scope = self.graph, self.scope
        if len(arguments) != len(graph.inputs):
            raise GraphkilnError(f"subgraph {self.proto.name!r} has {len(graph.inputs)} inputs, got {len(arguments)}")
        local = self.translator.load_initializers(graph) | dict(zip(graph.inputs, arguments, strict=True))
        limits.check_nesting_depth(depth := scope.nesting_depth + 1)
        return ScopedGraph(graph, replace(scope, bindings=scope.bindings.new_child(local), nesting_depth=depth))

    def __call__(self, guards: ShapeGuards, *arguments: Item) -> list[Item]:
        return self.translator.translate_subgraph(self.bind_inputs(arguments), guards)


class Translator:
    """The translator for one model, whose tensors `reader` reads and whose local functions are `functions`."""

    def __init__(self, reader: TensorReader, functions: Sequence[FunctionProto]) -> None:
        self._reader = reader
        self._functions = {get_function_key(function): function for function in functions}
        self._initializers: dict[ParsedGraph, dict[str, Item | None]] = {}

    def load_initializers(self, graph: ParsedGraph) -> dict[str, Item | None]:
        """Return the initializers of `graph` as constants. Each graph's tensors are read only once."""
        if graph not in self._initializers:
            arrays = map(self._reader.read_tensor, graph.initializers.values())
            self._initializers[graph] = dict(zip(graph.initializers, map(constant, arrays), strict=True))
        return self._initializers[graph]

    def translate_main_graph(self, scoped: ScopedGraph, guards: ShapeGuards) -> list[Value]:
        """Translate the main graph `scoped`, add its shape guards to `guards`, and return its output tensors."""
        outputs = list(map(convert_to_output, self.translate_subgraph(scoped, guards), scoped.graph.outputs))
        for name, item in zip(scoped.graph.outputs, outputs, strict=True):
            if not isinstance(item, Value):
                raise GraphkilnError(f"output {name!r} must be a tensor, got a sequence or an empty optional")
        return outputs

    def translate_subgraph(self, scoped: ScopedGraph, guards: ShapeGuards) -> list[Item]:
        """Translate the graph `scoped`, add its shape guards to `guards`, and return its outputs."""
        outputs = self._translate_nodes(scoped, PathCondition(guards))
        if None in outputs:
            raise GraphkilnError(f"graph output {scoped.graph.outputs[outputs.index(None)]!r} has no value")
        return [x for x in outputs if x is not None]

    def _translate_nodes(self, scoped: ScopedGraph, path: PathCondition) -> list[Item | None]:
        graph, scope = scoped

        def create_task(node: ParsedNode) -> Task:
            translate = functools.partial(self._translate_node, node, scope)
            return Task(scope.qualify_name(node), node.list_dependencies(), list(filter(None, node.outputs)), translate)

        translate_tasks(map(create_task, graph.nodes), set(graph.outputs), scope.bindings, path)
        return [scope.get_item(name) for name in graph.outputs]

    def _translate_node(self, node: ParsedNode, scope: Scope, bindings: Bindings, path: PathCondition) -> None:
        """Translate `node` in `scope` on `path`, and bind its outputs in `bindings`."""
        scope = scope if bindings is scope.bindings else replace(scope, bindings=bindings)
        node_name = scope.qualify_name(node)
        with wrap_node_errors(node_name, node.op_type):
            result = self._expand_node(node, scope, path)
        outputs = self._translate_nodes(result, path) if isinstance(result, ScopedGraph) else result
        for index, name in enumerate(node.outputs):
            if name:
                if index >= len(outputs) or outputs[index] is None:
                    raise NodeError(f"node {node_name!r}: output {index} of {node.op_type} is not supported")
                bindings[name] = outputs[index]

    def _expand_node(self, node: ParsedNode, scope: Scope, path: PathCondition) -> ScopedGraph | Sequence[Item | None]:
        """Return the outputs of `node` in `scope` on `path`, or the function body or branch to inline for it."""
        inputs = [scope.get_item(name) for name in node.inputs]
        attributes = _resolve_attributes(node, scope)
        if self._functions and (function := self._functions.get(node.function_key)):
            return _bind_call(function, node, scope, inputs, attributes, is_standard=False)
        first_serial = allocate_serial()
        inputs = [specialize_item(x, path) for x in inputs]
        opset = scope.opsets.get(node.domain, 1)
        if schema := find_schema(node.domain, node.op_type, opset):
            schema.validate_node(node, inputs, attributes)
        if operator := OPERATORS.find_operator(node.op_type, node.domain, opset):
            context = Node(node.op_type, ShapeGuards(), path.simplify, scope.qualify_name(node), opset, node.outputs)
            keywords = {
                convert_to_snake_case(name): self._decode_attribute(x, node, scope) for name, x in attributes.items()
            }
            while inputs and inputs[-1] is None:
                inputs.pop()
            result = operator(context, inputs, keywords)
            outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
            tensors = [] if isinstance(result, ScopedGraph) else flatten_tensors(outputs)
            record_provenance(tensors, context.guards, context.name, first_serial, path.guards)
            return result if isinstance(result, ScopedGraph) else outputs
        if not (schema and schema.has_function):
            raise GraphkilnError(f"operator {node.op_type} is not supported in opset {opset}")
        input_names = [name if x is not None else "" for name, x in zip(node.inputs, inputs, strict=True)]
        proto = NodeProto(op_type=node.op_type, input=input_names, output=node.outputs, attribute=attributes.values())
        return _bind_call(schema.build_function(proto, inputs), node, scope, inputs, attributes, is_standard=True)

    def _decode_attribute(self, attribute: AttributeProto, node: ParsedNode, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._reader.read_tensor(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._reader.read_tensor(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                graph = node.subgraphs.get(attribute.name) or ParsedGraph.from_graph(attribute.g)
                return Subgraph(attribute.g, graph, scope, self)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in attribute.strings)
        value = helper.get_attribute_value(attribute)
        return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=1024)
def convert_to_snake_case(name: str) -> str:
    """Convert the attribute `name` to the name of the parameter that receives it."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _resolve_attributes(node: ParsedNode, scope: Scope) -> dict[str, AttributeProto]:
    """Return the attributes of `node`, with references resolved against the call in `scope`.

    A reference to an attribute that the caller omitted is omitted too.
    """
    for x in node.attributes:
        if not isinstance(x.name, str):  # protobuf returns bytes for invalid UTF-8
            raise GraphkilnError(f"attribute name {x.name!r} is not valid UTF-8")
    resolved = ((x.name, scope.attributes.get(x.ref_attr_name) if x.ref_attr_name else x) for x in node.attributes)
    # By convention, an attribute that starts with two underscores is private to some tool.
    return {name: attribute for name, attribute in resolved if attribute is not None and not name.startswith("__")}


def _bind_call(
    function: FunctionProto,
    node: ParsedNode,
    scope: Scope,
    inputs: Sequence[Item | None],
    attributes: Mapping[str, AttributeProto],
    is_standard: bool,
) -> ScopedGraph:
    """Return `function` bound to the `inputs` and `attributes` of `node`, nested in `scope` if `is_standard`.

    If `is_standard`, the body can also read the names of `scope`.
    """
    if (depth := scope.call_depth + 1) > limits.MAX_CALL_DEPTH:
        raise NodeError(f"function {node.op_type} calls itself or exceeds the call depth of {limits.MAX_CALL_DEPTH}")
    if len(inputs) > len(function.input):
        raise GraphkilnError(f"function {node.op_type} takes at most {len(function.input)} inputs, got {len(inputs)}")
    arguments = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
    # The standard's functions embed the subgraphs of their node, which may read names from the enclosing scope.
    bindings = scope.bindings.new_child(arguments) if is_standard else ChainMap(arguments)
    opsets = {**scope.opsets, **get_opset_versions(function.opset_import)}
    attributes = {**{default.name: default for default in function.attribute_proto}, **attributes}
    body_scope = Scope(bindings, opsets, attributes, scope.qualify_name(node), depth, is_standard, scope.nesting_depth)
    return ScopedGraph(ParsedGraph.from_function(function, node.outputs), body_scope)
