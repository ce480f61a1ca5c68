"""Composite operations: single nodes that are defined by a decomposition into other operations."""

from collections.abc import Sequence

from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.leaves import Input
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value


class Composite(Op):
    """An operation whose type rule, evaluator and default lowering all follow from `build_decomposition`."""

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        """Build the equivalent of this operation on `inputs` from simpler operations."""
        raise NotImplementedError

    def build_strict_decomposition(self, inputs: Sequence[Value]) -> Value:
        """Build the decomposition for `inputs` that rounds as the operator's definition does, even if it is slower."""
        return self.build_decomposition(inputs)

    def trace_graph(self, types: Sequence[TensorType]) -> Graph:
        """Return the decomposition as a graph whose inputs have `types`."""
        inputs = [Input("", *operand)() for operand in types]
        return Graph(inputs, [self.build_decomposition(inputs)])

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        graph = self.trace_graph([x.type for x in inputs])
        guards += graph.guards
        return graph.outputs[0].type

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return context.run_graph(self.trace_graph([TensorType(x.dtype, x.shape) for x in inputs]), inputs)[0]
