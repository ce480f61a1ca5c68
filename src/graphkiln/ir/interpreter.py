"""The NumPy interpreter: the reference for rewrites and kernels. A loaded model never runs on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.ir import dims
from graphkiln.ir.control import ControlFlow, DynamicRank
from graphkiln.ir.dims import Symbol
from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.guards import ShapeGuard
from graphkiln.ir.value import EvaluationContext, Value


class Interpreter(EvaluationContext):
    """An evaluator of graphs, node by node."""

    def evaluate_node(self, node: Value, operands: Sequence[Any]) -> Any:
        """Return the result of `node` for the arrays `operands`. An error names the node's origin."""
        try:
            with np.errstate(all="ignore"):
                result = node.op.evaluate_arrays(self, operands)
                return result if isinstance(node.op, ControlFlow) else np.asarray(result).astype(node.dtype, copy=False)
        except GraphkilnError as error:
            if node.origins:
                raise GraphkilnError(f"node {node.origins[0]!r}: {error}") from None
            raise

    def run_model(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs of the main `graph` for `arrays`, whose shapes bind the symbols of its inputs."""
        for value, array in zip(graph.inputs, arrays, strict=True):
            pairs = zip(value.shape, array.shape, strict=True)
            self.symbol_values.update((dim, size) for dim, size in pairs if isinstance(dim, Symbol))
        for value, array in zip(graph.inputs, arrays, strict=True):
            if (value.dtype, self.evaluate_shape(value.shape)) != (array.dtype, array.shape):
                raise GraphkilnError(f"input {value} got an array of {array.dtype}{dims.format_shape(array.shape)}")
        return [
            array.reshape(array.shape[: self.evaluate_dim(x.op.rank)]) if isinstance(x.op, DynamicRank) else array
            for x, array in zip(graph.outputs, self.run_graph(graph, arrays), strict=True)
        ]

    def run_graph(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        values: dict[Value, Any] = dict(zip(graph.inputs, arrays, strict=True))
        unbound = set(graph.definers)
        pending = self._check_guards(graph.guards, unbound)
        use_counts = graph.use_counts.copy()
        for node in graph.nodes[len(arrays) :]:
            values[node] = self.evaluate_node(node, [values[x] for x in node.inputs])
            if node.op.get_defined_symbols():
                unbound.difference_update(node.op.get_defined_symbols())
                pending = self._check_guards(pending, unbound)
            assert isinstance(node.op, ControlFlow) or values[node].shape == self.evaluate_shape(node.shape), node
            for x in node.inputs:
                use_counts[x] -= 1
                if not use_counts[x]:
                    del values[x]
        return [values[x] for x in graph.outputs]

    def _check_guards(self, guards: Sequence[ShapeGuard], unbound: set[Symbol]) -> list[ShapeGuard]:
        """Check those of `guards` that use none of the `unbound` symbols, and return the others."""
        for guard in guards:
            if not guard.symbols & unbound:
                value = self.evaluate_dim(guard.expression)
                if value < 0 or (value and guard.is_equality):
                    raise GraphkilnError(guard.format_error(self.evaluate_shape(guard.format_args)))
        return [guard for guard in guards if guard.symbols & unbound]


def interpret_graph(graph: Graph, arrays: Sequence[Array], run_count: int = 0) -> list[Array]:
    """Return the outputs of the main `graph` for `arrays`, after `run_count` earlier runs.

    Each input dimension must be an integer or a symbol.
    """
    return Interpreter(run_count).run_model(graph, arrays)
