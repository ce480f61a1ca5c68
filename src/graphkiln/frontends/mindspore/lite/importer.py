"""Translation of a .ms file to a graph."""

import functools
from collections import ChainMap, Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import interface, nodes
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.flatbuffer_tables import Record
from graphkiln.frontends.common.interface import ImportedModel, InputDeclaration, ModelFile
from graphkiln.frontends.common.specialization import Bindings, PathCondition, Task, specialize_item, translate_tasks
from graphkiln.frontends.common.tagged_unions import convert_to_output, map_alternatives
from graphkiln.frontends.mindspore.conversions import Item, convert_to_dtype, deduplicate_names, flatten_item
from graphkiln.frontends.mindspore.lite import quantization, weights
from graphkiln.frontends.mindspore.lite.parser import get_op_type, parse_model
from graphkiln.frontends.mindspore.lite.schema import SCHEMA
from graphkiln.frontends.mindspore.operators.activations import apply_activation
from graphkiln.frontends.mindspore.registry import LITE, OPERATORS, Node
from graphkiln.ir import Graph, ShapeGuards, Value, constant, dtypes
from graphkiln.ir.value import allocate_serial
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.options import Shapes


def import_file(file: ModelFile, shapes: Shapes | None, keep: Iterable[str]) -> ImportedModel:
    """Import the .ms model in `file`, with its inputs specialized to `shapes` and the extra outputs `keep`."""
    model = parse_model(file)
    limits.count_nodes(len(model["nodes"]))
    unsupported = (node for node in model["nodes"] if OPERATORS.find_operator(get_op_type(node), LITE) is None)
    nodes.reject_unsupported_operators(Counter(map(_format_op_type, unsupported)))

    translator, guards = _Translator(model, ExternalData(file.path)), ShapeGuards()
    indices = {name: index for index, name in enumerate(translator.names)}
    names = interface.resolve_output_names((translator.names[index] for index in model["outputs"]), keep, indices)
    input_indices = model["inputs"].tolist()
    inputs = interface.create_inputs([translator.declare_input(index, shapes) for index in input_indices], shapes)
    bindings: Bindings = ChainMap(dict(zip(input_indices, inputs, strict=True)))
    tasks = map(translator.create_task, model["nodes"])
    translate_tasks(tasks, {indices[name] for name in names}, bindings, PathCondition(guards))
    outputs = [translator.get_output(indices[name], bindings) for name in names]
    return ImportedModel(Graph(inputs, outputs, guards, names), translator.external_data.files)


def _format_op_type(node: Record) -> str:
    custom_type = (node["primitive"]["attributes"] or {}).get("type")
    return f"Custom {custom_type!r}" if custom_type else get_op_type(node)


def _convert_attribute(field: object) -> Item:
    """Convert the decoded `field` to an item. Vectors, and tables of vectors, become tuples."""
    if isinstance(field, dict | list):
        return tuple(map(_convert_attribute, field.values() if isinstance(field, dict) else field))
    return tuple(field.tolist()) if isinstance(field, np.ndarray) else field


class _Translator:
    """The translator for the nodes of `model`.

    It uses only the quantization parameters of an intermediate tensor, whose declared shape and dtype may be stale.
    """

    def __init__(self, model: Record, external_data: ExternalData) -> None:
        self._tensors: list[Record] = model["tensors"]
        self._version: str = model["version"]
        self.external_data = external_data
        # Inputs and outputs come first, so that they keep their names if there are duplicates.
        order = list(dict.fromkeys([*model["inputs"].tolist(), *model["outputs"].tolist(), *range(len(self._tensors))]))
        names = deduplicate_names(self._tensors[index]["name"] or f"tensor{index}" for index in order)
        self.names = [name for _, name in sorted(zip(order, names, strict=True))]

    def declare_input(self, index: int, shapes: Shapes | None) -> InputDeclaration:
        """Return the declaration of the input tensor `index`. It is unranked if it has no dims but is in `shapes`."""
        name, tensor = self.names[index], self._tensors[index]
        shape = tuple(None if size < 0 else size for size in tensor["dims"].tolist())
        # The converter encodes an unknown shape and a scalar alike.
        is_unranked = not shape and isinstance(shapes, Iterable) and name in shapes
        return InputDeclaration(name, convert_to_dtype(tensor["data_type"]), None if is_unranked else shape)

    def _get_value(self, index: int, bindings: Bindings) -> Any:
        """Return the value of tensor `index` in `bindings`. A constant is bound on first use."""
        if index not in bindings:
            name, tensor = self.names[index], self._tensors[index]
            try:
                if len(tensor["data"]) or tensor["external"]:
                    array = weights.read_constant(tensor, self.external_data)
                elif 0 in tensor["dims"] or (not len(tensor["dims"]) and tensor["node_type"] == 0):
                    array = np.empty(0, convert_to_dtype(tensor["data_type"])).reshape(tensor["dims"].tolist() or [0])
                else:
                    raise GraphkilnError(f"tensor index {index} is used before it is defined")
            except GraphkilnError as error:
                raise GraphkilnError(f"tensor {name!r}: {error}") from None
            except nodes.INVALID_DATA_ERRORS as error:
                raise GraphkilnError(f"tensor {name!r} is corrupt: {error}") from None
            bindings[index] = constant(array)
        return bindings[index]

    def get_output(self, index: int, bindings: Bindings) -> Value:
        """Return tensor `index` of `bindings` in its declared dtype, which may be narrower than the compute dtype."""
        type_id = self._tensors[index]["data_type"]

        def cast_to_declared_dtype(x: Value) -> Value:
            is_wide = x.dtype in (dtypes.FLOAT32, dtypes.INT64)
            return (
                cast(x, dtype)
                if is_wide and type_id and (dtype := convert_to_dtype(type_id)).kind == x.dtype.kind
                else x
            )

        item = map_alternatives(cast_to_declared_dtype, self._get_value(index, bindings))
        output: Value = convert_to_output(item, self._tensors[index]["name"])
        return output

    def create_task(self, node: Record) -> Task:
        """Return the specialization task that translates `node`."""
        name = node["name"] or get_op_type(node)
        translate = functools.partial(self._translate_node, node, name)
        return Task(name, node["inputs"].tolist(), node["outputs"].tolist(), translate)

    def _translate_node(self, node: Record, name: str, bindings: Bindings, path: PathCondition) -> None:
        op_type, first_serial = get_op_type(node), allocate_serial()
        operator, record = OPERATORS.get_operator(op_type, LITE), node["primitive"]["attributes"]
        with nodes.wrap_node_errors(name, op_type):
            if record is None and SCHEMA.get_fields(op_type):
                raise GraphkilnError(f"the attribute table of {op_type} is missing")
            attributes = {key: _convert_attribute(field) for key, field in (record or {}).items()}
            context = Node(op_type, ShapeGuards(), path.simplify, [None] * len(node["outputs"]), is_lite=True)
            results = flatten_item(operator(context, self._get_operands(node, attributes, bindings, path), attributes))
            if attributes.get("activation_type") and not operator.has_parameter("activation_type"):
                results[0] = apply_activation(results[0], attributes["activation_type"])
            pairs = zip(node["outputs"].tolist(), results, strict=False)
            outputs = {index: quantization.quantize_result(x, self._tensors[index]) for index, x in pairs}
            bindings.update(outputs)
            nodes.record_provenance(list(outputs.values()), context.guards, name, first_serial, path.guards)

    def _get_operands(self, node: Record, attributes: Record, bindings: Bindings, path: PathCondition) -> list[Value]:
        """Return the inputs of `node` in `bindings`, specialized to `path` and dequantized according to `attributes`.

        Each input is upcast to its compute dtype.
        """
        inputs = [specialize_item(self._get_value(index, bindings), path) for index in node["inputs"].tolist()]
        operands = []
        for input_index, (tensor_index, x) in enumerate(zip(node["inputs"], inputs, strict=True)):
            if quantization.is_quantized(tensor := self._tensors[tensor_index], x.dtype):
                axis = quantization.get_channel_axis(get_op_type(node), attributes, input_index, inputs, self._version)
                x = quantization.dequantize_operand(x, tensor, axis)
            operands.append(upcast(x))
        return operands
