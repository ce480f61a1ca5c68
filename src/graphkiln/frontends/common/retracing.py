"""Retracing: rebuilding a graph with other dimensions. Types are inferred again, so newly constant values fold."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphkiln import ir
from graphkiln.frontends.common.dim_simplifier import is_short_formula
from graphkiln.ir import ControlFlow, Dim, Graph, Shape, ShapeGuard, ShapeGuards, Symbol, Value, dims, try_fold_symbolic
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import allocate_serial, assign_origins
from graphkiln.ops.control import LoopBodyResults, retrace_branch, trace_loop

DimRewrite: TypeAlias = Callable[[Dim], Dim]
#: Maps a subgraph's guards to the rewrite that holds inside it, and the guards to keep.
Refinement: TypeAlias = Callable[[Sequence[ShapeGuard]], tuple[DimRewrite, Sequence[ShapeGuard]]]


def rewrite_guard(guard: ShapeGuard, rewrite: DimRewrite) -> ShapeGuard:
    """Return `guard` with `rewrite` applied to its expression and its format arguments."""
    format_args = tuple(map(rewrite, guard.format_args))
    return dataclasses.replace(guard, expression=rewrite(guard.expression), format_args=format_args)


def _rewrite_attribute(attribute: Any, rewrite: DimRewrite) -> Any:
    if isinstance(attribute, dims.Polynomial):
        return rewrite(attribute)
    if type(attribute) is tuple:
        return tuple(_rewrite_attribute(item, rewrite) for item in attribute)
    if dataclasses.is_dataclass(attribute) and not isinstance(attribute, type):
        names = (field.name for field in dataclasses.fields(attribute))
        return dataclasses.replace(attribute, **{n: _rewrite_attribute(getattr(attribute, n), rewrite) for n in names})
    return attribute


def apply_view(view: ir.Reindex, x: Value) -> Value:
    """Return `view` applied to `x`, omitting any broadcast of a dimension to itself."""
    steps = []
    for count, step in zip(view.shape, view.steps, strict=True):
        # The step matters only where the count exceeds 1, and there this factor is 1.
        factor = 1 if isinstance(step, int) else dims.is_less(1, count)
        has_factor = isinstance(factor, dims.Polynomial) and dims.is_multiple(step, factor)
        steps.append(dims.floordiv(step, factor) if has_factor else step)
    view = dataclasses.replace(view, steps=tuple(steps))
    return x if view.get_permutation(x.shape) == tuple(range(x.rank)) else view(x)


class Retracer:
    """A builder that copies one graph with `rewrite` applied to its dimensions.

    `refine` extends the rewrite for each subgraph.
    """

    def __init__(self, rewrite: DimRewrite, refine: Refinement, guards: ShapeGuards) -> None:
        self._rewrite, self._refine, self._guards = rewrite, refine, guards
        #: The new dimension for each symbol that the graph defines.
        self._defined: dict[Symbol, Dim] = {}

    def retrace_graph(self, graph: Graph, inputs: Sequence[Value], graph_guards: Sequence[ShapeGuard]) -> list[Value]:
        """Return the outputs of `graph` for `inputs`, with `graph_guards` in place of its own guards."""
        values = {old: self._rename_axes(new, old.shape) for old, new in zip(graph.inputs, inputs, strict=True)}
        results: dict[Value, list[Value]] = {}
        for node in graph.nodes[len(inputs) :]:
            first_serial = allocate_serial()
            if isinstance(node.op, ir.Result):
                values[node] = results[node.inputs[0]][node.op.position]
            elif isinstance(node.op, ControlFlow):
                results[node] = self._retrace_control_flow(node.op, [values[x] for x in node.inputs])
                assign_origins(results[node], node.origins, first_serial)
            else:
                result = self._retrace_node(node, [values[x] for x in node.inputs])
                values[node] = ensure_shape(result, self._map_shape(node.shape))
                assign_origins([values[node]], node.origins, first_serial)
        for guard in graph_guards:
            self._guards.add_guard(rewrite_guard(guard, self._substitute_defined))
        return [values[x] for x in graph.outputs]

    def _substitute_defined(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._defined)

    def _map_dim(self, dim: Dim) -> Dim:
        return self._substitute_defined(self._rewrite(dim))

    def _map_shape(self, shape: Shape) -> Shape:
        return tuple(map(self._map_dim, shape))

    def _rename_axes(self, x: Value, old_shape: Shape) -> Value:
        shape = self._map_shape(old_shape)
        return x if shape == x.shape else ir.Reshape(shape)(x)

    def _retrace_node(self, node: Value, operands: list[Value]) -> Value:
        op: ir.Op = node.op
        if isinstance(op, ir.BindSymbol):
            return self._retrace_bind_symbol(op.symbol, *operands)
        if any(self._map_dim(size) != size for size in op.get_dim_attributes()):
            op = _rewrite_attribute(op, self._map_dim)
            if isinstance(op, ir.Reindex):
                return apply_view(op, *operands)
        elif operands and not node.guards:
            return node.replace_inputs(operands)
        return op(*operands, origins=node.origins)

    def _retrace_bind_symbol(self, symbol: Symbol, x: Value) -> Value:
        """Bind a copy of `symbol` to `x`, or substitute the expression in `x` if it has become short."""
        low, high = dims.get_bounds(symbol)
        array = try_fold_symbolic(x)
        if array is not None and is_short_formula(dim := array.item()) and dims.is_always_within(dim, low, high):
            self._defined[symbol] = dim
            return x
        self._defined[symbol] = renamed = Symbol(symbol.name, low, high)
        return ir.BindSymbol(renamed)(x)

    def _define_fresh_symbols(self, op: ControlFlow, old_shapes: Sequence[Shape], values: Sequence[Value]) -> None:
        for shape, x in zip(old_shapes, values, strict=True):
            for old, new in zip(shape, x.shape, strict=True):
                if isinstance(old, Symbol) and old in op.fresh_symbols:
                    self._defined[old] = new

    def _retrace_subgraph(self, graph: Graph, inputs: Sequence[Value], guards: ShapeGuards) -> list[Value]:
        rewrite, graph_guards = self._refine([rewrite_guard(guard, self._map_dim) for guard in graph.guards])
        retracer = Retracer(lambda dim: rewrite(self._map_dim(dim)), self._refine, guards)
        return retracer.retrace_graph(graph, inputs, graph_guards)

    def _restore_axes(self, op: ControlFlow, outputs: Sequence[Value]) -> list[Value]:
        """Reshape a subgraph's `outputs` to the dimensions that `op` has for them in the enclosing graph."""
        restored = []
        for x, result in zip(outputs, op.result_types, strict=True):
            pairs = zip(result.shape[len(result.shape) - x.rank :], x.shape, strict=True)
            shape = tuple(new if old in op.fresh_symbols else self._map_dim(old) for old, new in pairs)
            restored.append(ensure_shape(x, shape))
        return restored

    def _retrace_control_flow(self, op: ControlFlow, operands: list[Value]) -> list[Value]:
        def trace_branch(is_then_branch: bool, guards: ShapeGuards) -> list[Value]:
            return self._restore_axes(op, self._retrace_subgraph(op.graphs[not is_then_branch], operands[1:], guards))

        if isinstance(op, ir.Loop):
            results = self._retrace_loop(op, *operands)
        else:
            results = retrace_branch(operands[0], trace_branch, self._guards)
        self._define_fresh_symbols(op, [result.shape for result in op.result_types], results)
        return [ensure_shape(x, self._map_shape(old.shape)) for x, old in zip(results, op.result_types, strict=True)]

    def _retrace_loop(self, op: ir.Loop, max_iterations: Value, condition: Value, *operands: Value) -> list[Value]:
        (graph,), count = op.graphs, op.state_count

        def trace_body(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
            self._define_fresh_symbols(op, [result.shape for result in op.result_types[:count]], state)
            next_condition, *outputs = self._retrace_subgraph(graph, [iteration, *state, *operands[count:]], guards)
            outputs = self._restore_axes(op, outputs)
            return next_condition, outputs[:count], outputs[count:]

        return trace_loop(max_iterations, condition, operands[:count], trace_body)
