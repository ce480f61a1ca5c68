"""The importer for .kiln files, which applies `shapes` and `keep` to the graph that `serialization` reads."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import interface
from graphkiln.frontends.common.dim_unification import build_unified_graph
from graphkiln.frontends.common.interface import ImportedModel, InputDeclaration, ModelFile
from graphkiln.frontends.common.nodes import INVALID_DATA_ERRORS
from graphkiln.frontends.common.retracing import Retracer
from graphkiln.ir import Dim, Graph, ShapeGuards, Symbol, Value, constant, dims, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.control import retrace_branch
from graphkiln.options import Shapes
from graphkiln.serialization.container import ContainerReader
from graphkiln.serialization.reader import read_graph, read_input_types


def import_file(file: ModelFile, shapes: Shapes | None, keep: Iterable[str]) -> ImportedModel:
    """Import the .kiln `file`, specialized on `shapes`, with the tensors `keep` as additional outputs."""
    try:
        container = ContainerReader(file.content, file.display_name)
        metadata = dict(container.description.get("metadata", {}).items())
        return ImportedModel(_import_main_graph(container, shapes, keep), metadata=metadata)
    except (*INVALID_DATA_ERRORS, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error) or "a node is malformed"
        raise GraphkilnError(f"{file.display_name} is a corrupt .kiln file: {cause}") from error


def _import_main_graph(container: ContainerReader, shapes: Shapes | None, keep: Iterable[str]) -> Graph:
    main = container.description["main"]
    inputs = interface.create_inputs([InputDeclaration(*x) for x in read_input_types(main)], shapes)

    def import_graph(record: dict[str, Any], inputs: list[Value]) -> Graph:
        return _add_kept_outputs(read_graph(container, record, inputs), keep)

    if "untied" not in container.description:
        return import_graph(main, _merge_shared_dims(main, inputs))
    # In version 1, `main` has one symbol for each name, and `untied` handles the runs in which such axes differ.
    general = build_unified_graph(inputs, functools.partial(import_graph, container.description["untied"]))
    try:
        specialized = import_graph(main, _merge_shared_dims(main, general.inputs))
    except ShapeError:  # `shapes` gives different sizes to axes of one name
        return general
    return _dispatch_on_shapes(specialized, general)


def _merge_shared_dims(record: dict[str, Any], inputs: Sequence[Value]) -> list[Value]:
    """Return `inputs` with one dimension for all axes that share a symbol in the graph `record`."""
    groups: dict[Any, list[Dim]] = {}
    for input_record, x in zip(record["inputs"], inputs, strict=True):
        for name, size in zip(input_record["shape"], x.shape, strict=True):
            groups.setdefault(name, []).append(size)
    replacements: dict[Symbol, Dim] = {}
    for group in groups.values():
        shared = next((size for size in group if isinstance(size, int)), group[0])
        replacements |= {size: shared for size in group if isinstance(size, Symbol)}
    return interface.rewrite_inputs(inputs, lambda size: dims.substitute(size, replacements))


def _add_kept_outputs(graph: Graph, keep: Iterable[str]) -> Graph:
    """Return `graph` with the inputs and outputs that `keep` names appended to its outputs."""
    tensors = graph.named_inputs | dict(zip(graph.output_names, graph.outputs, strict=True))
    try:
        names = interface.resolve_output_names(graph.output_names, keep, tensors)
    except GraphkilnError as error:
        raise GraphkilnError(f"{error} (a .kiln file has only the intermediates that its conversion kept)") from None
    if tuple(names) == graph.output_names:
        return graph
    return graph.replace_fields(outputs=[tensors[name] for name in names], output_names=names)


def _dispatch_on_shapes(specialized: Graph, general: Graph) -> Graph:
    """Return a graph that runs `specialized` if the inputs have its shapes, and `general` otherwise.

    The inputs of `specialized` are those of `general` with some symbols merged. It is faster, because it was optimized
    for equal dimensions, and its rounding may differ.
    """
    input_pairs = zip(specialized.inputs, general.inputs, strict=True)
    dim_pairs = [pair for a, b in input_pairs for pair in zip(a.shape, b.shape, strict=True)]
    if all(a == b for a, b in dim_pairs):
        return specialized

    def trace_branch(is_specialized: bool, guards: ShapeGuards) -> list[Value]:
        graph = specialized if is_specialized else general
        retracer = Retracer(lambda dim: dim, lambda inner_guards: (lambda dim: dim, inner_guards), guards)
        pairs = zip(retracer.retrace_graph(graph, general.inputs, graph.guards), general.outputs, strict=True)
        # Both branches use the same symbols for an output shape, unless it is data-dependent.
        unbacked = general.definers.keys()
        return [x if dims.collect_symbols(*y.shape) & unbacked else ensure_shape(x, y.shape) for x, y in pairs]

    mismatch_count, guards = dims.sum_dims(1 - dims.is_equal(a, b) for a, b in dim_pairs), ShapeGuards()
    outputs = retrace_branch(constant([dims.is_equal(mismatch_count, 0)], dtypes.BOOL), trace_branch, guards)
    return Graph(general.inputs, outputs, guards, general.output_names)
