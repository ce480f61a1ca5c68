"""The operator support check, which reports all unsupported operators of a model in one error."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import FunctionProto, defs

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.nodes import check_inlined_node_count, reject_unsupported_operators
from graphkiln.frontends.onnx import schemas
from graphkiln.frontends.onnx.parsed_graph import ParsedGraph, get_function_key, get_opset_versions
from graphkiln.frontends.onnx.registry import OPERATORS

_STRING_OPERATORS = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer")
_UNSUPPORTED_DOMAINS = {"ai.onnx.ml": "classical machine learning", "ai.onnx.preview.training": "training"}


def is_supported(domain: str, name: str, opset: int) -> bool:
    """Return whether operator `name` has an importer or a function body in version `opset` of `domain`."""
    if OPERATORS.find_operator(name, domain, opset):
        return True
    schema = schemas.find_schema(domain, name, opset)
    return schema is not None and schema.has_function and domain not in _UNSUPPORTED_DOMAINS


def check_operator_support(main: ParsedGraph, opsets: Mapping[str, int], functions: Sequence[FunctionProto]) -> None:
    """Raise GraphkilnError if `main`, or any of the `functions` that it calls, is not supported in `opsets`."""
    if opsets.get("", 1) > (newest := defs.onnx_opset_version()):
        raise GraphkilnError(f"opset {opsets['']} is newer than opset {newest} of the installed onnx package")
    local_functions = {get_function_key(function): function for function in functions}
    unvisited = dict(local_functions)
    unsupported: Counter[str] = Counter()
    pending: list[tuple[object, ParsedGraph, Mapping[str, int]]] = [(main, main, opsets)]
    calls: dict[object, Counter[Any]] = {}
    while pending:
        caller, graph, versions = pending.pop()
        calls[caller] = Counter(node.function_key for node in graph.walk_nodes())
        for key, count in calls[caller].items():
            domain, name, _ = key
            if function := unvisited.pop(key, None):
                function_opsets = {**opsets, **get_opset_versions(function.opset_import)}
                pending.append((key, ParsedGraph.from_function(function), function_opsets))
            elif key not in local_functions and not is_supported(domain, name, versions.get(domain, 1)):
                unsupported[_describe_operator(domain, name, versions.get(domain, 1))] += count
    reject_unsupported_operators(unsupported)
    check_inlined_node_count(calls)


def _describe_operator(domain: str, name: str, opset: int) -> str:
    qualified_name = f"{domain}.{name}" if domain else name
    if reason := "text" if name in _STRING_OPERATORS else _UNSUPPORTED_DOMAINS.get(domain):
        return f"{qualified_name} ({reason} is out of scope)"
    if versions := OPERATORS.versions.get((domain, name)):
        return f"{qualified_name} of opset {opset} (supported from opset {versions[-1].since})"
    return qualified_name
