"""The TFLite entry point: signature selection, and the model's inputs and outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import graphkiln.frontends.tflite.operators  # noqa: F401 - registers the operators
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import interface
from graphkiln.frontends.common.interface import ImportedModel, InputDeclaration, ModelFile
from graphkiln.frontends.common.tagged_unions import convert_to_output
from graphkiln.frontends.tflite.parser import OMITTED_INPUT, Model, ParsedNode, Signature, Subgraph
from graphkiln.frontends.tflite.registry import StateMode
from graphkiln.frontends.tflite.tensors import Tensor
from graphkiln.frontends.tflite.translator import Translator, check_operator_support, find_live_nodes, get_operator
from graphkiln.ir import Graph, ShapeGuards
from graphkiln.options import Shapes

_DEFAULT_SIGNATURE = "serving_default"


def import_file(file: ModelFile, shapes: Shapes | None, keep: Iterable[str]) -> ImportedModel:
    """Import the TFLite model in `file`, with its inputs specialized to `shapes` and the extra outputs `keep`.

    Only the declared shapes of the inputs are used. All other shapes are inferred.
    """
    model = Model(file)
    signature = _select_signature(model.signatures, file.signature)
    graph = model.get_subgraph(signature.subgraph_index)
    inputs = _assign_names(graph, dict.fromkeys(graph.inputs), signature.inputs)
    outputs = _assign_names(graph, graph.outputs, signature.outputs)
    if not outputs:
        raise GraphkilnError(f"subgraph {signature.subgraph_index} of {file.display_name} has no outputs")
    tensors = {tensor.name: index for index, tensor in enumerate(graph.tensors)} | inputs | outputs
    outputs = {name: tensors[name] for name in interface.resolve_output_names(outputs, keep, tensors)}
    nodes = find_live_nodes(graph, outputs.values())
    check_operator_support(model, nodes)
    for index in _find_exposed_state(graph, nodes):
        name = _make_unique_name(graph.tensors[index].name, inputs)
        inputs[name] = outputs[_make_unique_name(f"{name}_next", outputs)] = index

    declarations = [_declare_input(name, graph.tensors[index], shapes) for name, index in inputs.items()]
    input_values, guards = interface.create_inputs(declarations, shapes), ShapeGuards()
    arguments = dict(zip(inputs.values(), input_values, strict=True))
    results = Translator(model, signature.subgraph_index, guards).translate_subgraph(arguments, list(outputs.values()))
    output_values = list(map(convert_to_output, results, outputs))
    return ImportedModel(Graph(input_values, output_values, guards, list(outputs)), model.external_data.files)


def _select_signature(signatures: Mapping[str, Signature], name: str | None) -> Signature:
    if name is None:
        return signatures.get(_DEFAULT_SIGNATURE) or next(iter(signatures.values()), Signature(0, {}, {}))
    if name not in signatures:
        raise GraphkilnError(f"the model has no signature {name!r}: its signatures are {list(signatures)}")
    return signatures[name]


def _assign_names(graph: Subgraph, indices: Iterable[int], aliases: Mapping[str, int]) -> dict[str, int]:
    """Key the tensor `indices` of `graph`, in order, by their signature names in `aliases` or by their own names."""
    named: dict[str, int] = {}
    for index in indices:
        candidates = (name for name, target in aliases.items() if target == index and name not in named)
        named[_make_unique_name(next(candidates, "") or graph.tensors[index].name, named)] = index
    return named


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Add a suffix to `name` until it is not in `used_names`. TFLite allows duplicate tensor names."""
    while name in used_names:
        name = f"{name}_{len(used_names)}"
    return name


def _find_exposed_state(graph: Subgraph, nodes: Sequence[ParsedNode]) -> list[int]:
    """Return the indices in `graph` of the variable tensors of `nodes` that become inputs and outputs of the model."""
    single_step_nodes = (node for node in nodes if get_operator(node).state is StateMode.EXPOSED)
    indices = dict.fromkeys(index for node in single_step_nodes for index in node.inputs if index != OMITTED_INPUT)
    return [index for index in indices if graph.tensors[index].is_variable and index not in graph.inputs]


def _declare_input(name: str, tensor: Tensor, shapes: Shapes | None) -> InputDeclaration:
    try:
        if tensor.dtype.kind == "c":
            raise GraphkilnError(f"complex dtype {tensor.dtype} is not supported for a model input")
    except GraphkilnError as error:
        raise GraphkilnError(f"input {name!r}: {error}") from None
    # Older files encode a scalar and an unknown rank alike, so the input is a scalar unless `shapes` specializes it.
    is_unranked = not tensor.has_rank and isinstance(shapes, Mapping) and name in shapes
    return InputDeclaration(name, tensor.dtype, None if is_unranked else tensor.shape, is_resizable=True)
