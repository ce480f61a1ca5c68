"""Unification of the symbols of same-named input axes, where the graph requires them to be equal.

Exporters use one name for axes that differ, so each axis is imported with its own symbol.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

from graphkiln import limits
from graphkiln.abi import MAX_ERROR_ARGUMENTS
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.broadcast_hoisting import hoist_broadcasts
from graphkiln.frontends.common.dim_equalities import has_repeated_name, infer_equalities
from graphkiln.frontends.common.dim_simplifier import is_short_formula
from graphkiln.frontends.common.interface import rewrite_inputs
from graphkiln.frontends.common.retracing import DimRewrite, Retracer
from graphkiln.ir import Dim, Graph, ShapeGuard, ShapeGuards, Symbol, Value, dims

#: The limit per dimension. An expression that doubles with each layer would make compile time exponential.
_MAX_FACTOR_COUNT = 4096


def build_unified_graph(inputs: list[Value], build_graph: Callable[[list[Value]], Graph]) -> Graph:
    """Return ``build_graph(inputs)`` with its dimensions unified.

    If that fails or its dimensions grow too large, the graph is built again with one symbol for each dimension name.
    """
    if not has_repeated_name(dims.collect_symbols(*(size for x in inputs for size in x.shape))):
        return build_graph(inputs)
    # An operand that must be a constant may be a difference of two such axes.
    with contextlib.suppress(GraphkilnError), limits.enforce_limits():
        graph = _unify_dimensions(build_graph(inputs))
        if all(is_short_formula(size, _MAX_FACTOR_COUNT) for size in _collect_dimensions(graph)):
            return graph
    return build_graph(rewrite_inputs(inputs, dims.get_nominal_dim))


def _collect_dimensions(graph: Graph) -> set[Dim]:
    inner = (_collect_dimensions(subgraph) for node in graph.nodes for subgraph in node.op.get_subgraphs())
    return {size for node in graph.nodes for size in node.shape}.union(*inner)


def _unify_dimensions(graph: Graph) -> Graph:
    """Return a copy of `graph` in which same-named axes share a symbol wherever the guards require them to be equal."""
    input_names: dict[Symbol, str] = {}
    for name, x in graph.named_inputs.items():
        for symbol in dims.collect_symbols(*x.shape):
            input_names.setdefault(symbol, name)

    def refine_dims(old_guards: Sequence[ShapeGuard]) -> tuple[DimRewrite, list[ShapeGuard]]:
        rewrite, kept_guards = infer_equalities(old_guards)
        return rewrite, [_add_input_names(guard, input_names) for guard in kept_guards]

    rewrite, old_guards = refine_dims(graph.guards)
    inputs, new_guards = rewrite_inputs(graph.inputs, rewrite), ShapeGuards()
    # Inputs that share a symbol are compared before a run starts, which replaces the guard.
    merged = {symbol for symbol in input_names if rewrite(symbol) is not symbol}
    old_guards = [guard for guard in old_guards if not guard.symbols & merged]
    outputs = Retracer(rewrite, refine_dims, new_guards).retrace_graph(graph, inputs, old_guards)
    return Graph(inputs, outputs, new_guards, graph.output_names).map_graphs(hoist_broadcasts)


def _add_input_names(guard: ShapeGuard, input_names: Mapping[Symbol, str]) -> ShapeGuard:
    """Prefix the message of `guard` with `input_names` and dimensions, if only unequal same-named axes violate it."""
    symbols = dims.sort_symbols(dims.collect_symbols(guard.expression) & input_names.keys())
    if not has_repeated_name(frozenset(symbols)) or dims.get_nominal_dim(guard.expression) != 0:
        return guard
    format_args: list[Symbol] = []
    clauses = []
    for nominal in dict.fromkeys(symbol.nominal for symbol in symbols):
        others = {symbol: symbol.nominal for symbol in symbols if symbol.nominal is not nominal}
        group = [symbol for symbol in symbols if symbol.nominal is nominal][: MAX_ERROR_ARGUMENTS - len(format_args)]
        if len(group) > 1 and dims.substitute(guard.expression, others) != 0:
            format_args += group
            sizes = " and ".join(f"{{}} in input {_escape_braces(repr(input_names[symbol]))}" for symbol in group)
            clauses.append(f"{_escape_braces(repr(nominal.name))} is {sizes}")
    if not clauses:
        return guard
    has_capacity = len(format_args) + len(guard.format_args) <= MAX_ERROR_ARGUMENTS
    cause, cause_sizes = (guard.message, guard.format_args) if has_capacity else ("dimension mismatch", ())
    message = f"{', '.join(clauses)}: {cause}"
    return dataclasses.replace(guard, message=message, format_args=(*format_args, *cause_sizes))


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
