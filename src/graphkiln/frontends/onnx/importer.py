"""The entry point of the ONNX frontend, which translates a model to a graph."""

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

import graphkiln.frontends.onnx.operators  # noqa: F401 - registers the operators
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import interface
from graphkiln.frontends.common.dim_unification import build_unified_graph
from graphkiln.frontends.common.interface import ImportedModel, InputDeclaration, ModelFile
from graphkiln.frontends.onnx.model_file import parse_model
from graphkiln.frontends.onnx.parsed_graph import ParsedGraph, decode_name, get_initializers, get_opset_versions
from graphkiln.frontends.onnx.support import check_operator_support
from graphkiln.frontends.onnx.tensors import TensorReader, parse_dtype
from graphkiln.frontends.onnx.translator import Scope, ScopedGraph, Translator
from graphkiln.ir import Graph, ShapeGuards, Value, dims
from graphkiln.options import Shapes


def import_file(source: ModelFile | ModelProto, shapes: Shapes | None, keep: Iterable[str]) -> ImportedModel:
    """Import the ONNX model `source`, specialized by `shapes` and with the tensors in `keep` as additional outputs.

    Only the declared types of the inputs are used, because the others are often stale.
    """
    model, path = parse_model(source)
    opsets = get_opset_versions(model.opset_import)
    if not opsets:
        raise GraphkilnError("opset_import is empty: the model is truncated or corrupt")
    tensor_names = _collect_tensor_names(model.graph) if keep else ()
    names = interface.resolve_output_names((x.name for x in model.graph.output), keep, tensor_names)
    main = ParsedGraph.from_graph(model.graph, names)
    check_operator_support(main, opsets, model.functions)

    value_infos = {x.name: x for x in model.graph.input if x.name in main.inputs}
    inputs = interface.create_inputs(list(map(_parse_input, value_infos.values())), shapes)
    reader = TensorReader(path)

    def translate_graph(inputs: list[Value]) -> Graph:
        translator, guards = Translator(reader, model.functions), ShapeGuards()
        bindings = ChainMap(translator.load_initializers(main) | dict(zip(value_infos, inputs, strict=True)))
        outputs = translator.translate_main_graph(ScopedGraph(main, Scope(bindings, opsets)), guards)
        return Graph(inputs, outputs, guards, list(map(decode_name, names)))

    graph = build_unified_graph(inputs, translate_graph)
    node_outputs = {node.name: decode_name(next(filter(None, node.outputs), "")) for node in main.walk_nodes()}
    return ImportedModel(graph, reader.external_data.files, node_outputs, _read_metadata(model))


def _read_metadata(model: ModelProto) -> dict[str, Any]:
    return {
        "producer_name": decode_name(model.producer_name),
        "graph_name": decode_name(model.graph.name),
        "domain": decode_name(model.domain),
        "description": decode_name(model.doc_string),
        "graph_description": decode_name(model.graph.doc_string),
        "custom_metadata_map": {decode_name(entry.key): decode_name(entry.value) for entry in model.metadata_props},
    } | ({"version": model.model_version} if model.HasField("model_version") else {})


def _collect_tensor_names(graph: GraphProto) -> set[str]:
    computed = (name for node in graph.node for name in node.output if name)
    return set(map(decode_name, [*computed, *(x.name for x in graph.input), *get_initializers(graph)]))


def _parse_input(value_info: ValueInfoProto) -> InputDeclaration:
    """Return the declaration of the input `value_info`. An optional tensor becomes a required input."""
    type_proto = value_info.type
    if type_proto.HasField("optional_type"):
        type_proto = type_proto.optional_type.elem_type
    try:
        if (kind := type_proto.WhichOneof("value")) != "tensor_type":
            raise GraphkilnError(f"type must be tensor_type, got {kind}")
        tensor = type_proto.tensor_type
        shape = tuple(map(_parse_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        return InputDeclaration(decode_name(value_info.name), parse_dtype(tensor.elem_type), shape)
    except GraphkilnError as error:
        raise GraphkilnError(f"input {value_info.name!r}: {error}") from None


def _parse_dimension(size: TensorShapeProto.Dimension) -> int | str | None:
    if size.dim_value > dims.MAX_SIZE:
        raise GraphkilnError(f"dim_value={size.dim_value} exceeds the maximum of {dims.MAX_SIZE}")
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return None if size.dim_param in ("", "?", "-1", "None") else decode_name(size.dim_param)
