"""The MindIR entry point: the model's inputs, outputs and their names."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping

import graphkiln.frontends.mindspore.operators  # noqa: F401 - registers the operators
from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import interface
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.interface import ImportedModel, InputDeclaration, ModelFile
from graphkiln.frontends.common.nodes import reject_unsupported_operators, wrap_node_errors
from graphkiln.frontends.common.tagged_unions import TaggedUnion, convert_to_output
from graphkiln.frontends.mindspore.conversions import Item, deduplicate_names, ensure_tensor, flatten_item
from graphkiln.frontends.mindspore.mindir.parser import UNKNOWN_RANK_DIMS, decode_string, parse_dtype, parse_model
from graphkiln.frontends.mindspore.mindir.schema import Message
from graphkiln.frontends.mindspore.mindir.translator import CONTROL_OP_TYPES, Scope, Translator, get_node_name
from graphkiln.frontends.mindspore.registry import MINDIR, OPERATORS
from graphkiln.ir import Graph, ShapeGuards, Value, dims
from graphkiln.options import Shapes


def import_file(file: ModelFile, shapes: Shapes | None, keep: Iterable[str]) -> ImportedModel:
    """Import the MindIR model in `file`, with its inputs specialized to `shapes` and the extra outputs `keep`.

    As in MindSpore Lite, an input has the name of its parameter, and an output the name of its node.
    """
    model, external_data = parse_model(file), ExternalData(file.path)
    translator, main = Translator(model, external_data), model.graph
    op_types = (translator.get_op_type(node) for graph in (main, *model.functions) for node in graph.nodes)
    supported = {None, *CONTROL_OP_TYPES, *OPERATORS.list_names(MINDIR)}
    reject_unsupported_operators(Counter(str(op_type) for op_type in op_types if op_type not in supported))

    input_names = deduplicate_names(_strip_graph_name(value_info.name) for value_info in main.inputs)
    inputs = interface.create_inputs(list(map(_declare_input, input_names, main.inputs)), shapes)
    scope: Scope = ChainMap({info.name: x for info, x in zip(main.inputs, inputs, strict=True)}, translator.constants)
    producers = {node.outputs[0]: node for node in main.nodes if node.op_type != b"Constant" and node.outputs}
    result_keys, guards = _find_results(main, producers, translator), ShapeGuards()
    keep = list(keep) if isinstance(keep, Iterator) else keep
    kept_keys = {key for key, node in producers.items() if _is_kept(get_node_name(node), keep)}
    translator.translate_main(main, {*result_keys, *kept_keys}, scope, guards)

    results: list[tuple[str, Value]] = []
    for key in result_keys:
        name = get_node_name(producers[key]) if key in producers else _strip_graph_name(key)
        with wrap_node_errors(name, "an output"):
            results += [(leaf, _convert_output(leaf, x)) for leaf, x in _name_leaves(name, scope[key]) if x is not None]
    outputs = dict(zip(deduplicate_names(name for name, _ in results), (x for _, x in results), strict=True))
    if not outputs:
        raise GraphkilnError(f"the main graph of {file.display_name} has no outputs")
    bound_keys = (key for key in producers if key in scope)
    leaves = (leaf for key in bound_keys for leaf in _name_leaves(get_node_name(producers[key]), scope[key]))
    tensors = {name: x for name, x in leaves if isinstance(x, Value | TaggedUnion)}
    tensors |= dict(zip(input_names, inputs, strict=True)) | outputs
    output_names = interface.resolve_output_names(outputs, keep, tensors)
    output_values = [_convert_output(name, tensors[name]) for name in output_names]
    return ImportedModel(Graph(inputs, output_values, guards, output_names), external_data.files)


def _strip_graph_name(qualified_name: bytes) -> str:
    return decode_string(qualified_name).split(":", 1)[-1]


def _declare_input(name: str, value_info: Message) -> InputDeclaration:
    try:
        if len(value_info.tensors) != 1:
            raise GraphkilnError(f"value_info.tensors must have exactly 1 element, got {len(value_info.tensors)}")
        sizes = tuple(value_info.tensors[0].dims)
        if any(size > dims.MAX_SIZE for size in sizes):
            raise GraphkilnError(f"dimension {max(sizes)} exceeds the limit of {dims.MAX_SIZE}")
        shape = None if sizes == UNKNOWN_RANK_DIMS else tuple(None if size < 0 else size for size in sizes)
        return InputDeclaration(name, parse_dtype(value_info.tensors[0].data_type), shape)
    except GraphkilnError as error:
        raise GraphkilnError(f"input {name!r}: {error}") from None


def _name_leaves(name: str, item: Item) -> list[tuple[str, Item]]:
    """Pair `item` with `name`, or each leaf of a tuple `item` with ``name:index``."""
    return [(f"{name}:{n}", x) for n, x in enumerate(flatten_item(item))] if isinstance(item, tuple) else [(name, item)]


def _is_kept(name: str, keep: object) -> bool:
    """Return whether `keep`, which is not validated yet, names a result of the node `name`."""
    return isinstance(keep, Iterable) and any(name in (x, x.rpartition(":")[0]) for x in keep if isinstance(x, str))


def _convert_output(name: str, item: Item) -> Value:
    """Convert `item` to a tensor for the output `name`, merging its rank specializations."""
    if isinstance(merged := convert_to_output(item, name), TaggedUnion):
        raise GraphkilnError(f"non-tensor output {name!r} depends on a dynamic rank: specialize it with `shapes`")
    return ensure_tensor(merged)


def _find_results(graph: Message, producers: Mapping[bytes, Message], translator: Translator) -> list[bytes]:
    """Return the leaf names of the result of `graph`, tracing `producers` with the op types from `translator`.

    The trace passes through tuples and `Depend` nodes.
    """
    results, worklist = [], [graph.outputs[0].name]
    while worklist:
        limits.count_nodes()
        node = producers.get(name := worklist.pop())
        op_type = None if node is None else translator.get_op_type(node)
        if node is not None and op_type in ("Depend", "MakeTuple", "make_list"):
            worklist += node.inputs[:1] if op_type == "Depend" else reversed(node.inputs)
        else:
            results.append(name)
    return results
