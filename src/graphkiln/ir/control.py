"""The primitives for control flow and for data-dependent shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Symbol
from graphkiln.ir.dtypes import BOOL, INT64, Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value

SIZE_OUT_OF_RANGE_MESSAGE = "the data-dependent dimension {} is out of range"
SCAN_SHAPE_MISMATCH_MESSAGE = "a scan output has different shapes in two iterations, which cannot be stacked"


@dataclass(frozen=True)
class BindSymbol(Op, kind="measure"):
    """The definition of the unbacked `symbol` as an int64 scalar. A value outside its bounds is an error."""

    symbol: Symbol
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        if inputs[0].type != TensorType(INT64, ()):
            raise ShapeError(f"the value of a dimension must be an int64 scalar, got {inputs[0]}")
        return inputs[0].type

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        low, high = dims.get_bounds(self.symbol)
        if not low <= int(inputs[0]) <= high:
            raise GraphkilnError(SIZE_OUT_OF_RANGE_MESSAGE.format(inputs[0]))
        context.symbol_values[self.symbol] = int(inputs[0])
        return inputs[0]

    def get_defined_symbols(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@dataclass(frozen=True)
class DynamicRank(Op, kind="dynamic_rank"):
    """A model output that has only the first `rank` axes of its operand. The other axes must have size 1.

    Inside the graph the result keeps the operand's shape; the caller of the model receives `rank` axes.
    """

    rank: Dim
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        (x,) = inputs
        guards.require_at_least(self.rank, 0, "the output rank must be at least 0, got {}", self.rank)
        guards.require_at_least(x.rank, self.rank, "the operand has rank {}, which is less than the output's rank {}")
        for axis, size in enumerate(x.shape):
            is_dropped = dims.is_less(self.rank, axis + 1)
            guards.require_equal(is_dropped * (size - 1), 0, "a dropped output dimension must be 1, got {}", size)
        return x.type

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return inputs[0]

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (self.rank,)


@dataclass(frozen=True, eq=False)
class ControlFlow(Op):
    """An operation with subgraphs and several results, each read through a `Result`.

    Each of `fresh_symbols` is a whole dimension in `result_types`, and is bound to that dimension of the result.
    """

    graphs: tuple[Graph, ...]
    result_types: tuple[TensorType, ...]
    fresh_symbols: tuple[Symbol, ...]
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(BOOL, ())

    def get_defined_symbols(self) -> tuple[Symbol, ...]:
        return self.fresh_symbols

    def get_dim_attributes(self) -> Iterable[Dim]:
        used = (symbol for graph in self.graphs for symbol in graph.free_symbols)
        return (*used, *(size for result in self.result_types for size in result.shape))

    def get_subgraphs(self) -> tuple[Graph, ...]:
        return self.graphs

    def replace_subgraphs(self, graphs: Sequence[Graph]) -> Op:
        return replace(self, graphs=tuple(graphs))

    def _bind_fresh_symbols(self, context: EvaluationContext, results: Sequence[Array]) -> None:
        """Bind `fresh_symbols` in `context` to the dimensions of `results`, which may be a prefix of all results."""
        for declared, array in zip(self.result_types, results, strict=False):
            for size, actual in zip(declared.shape, array.shape, strict=True):
                if isinstance(size, Symbol) and size in self.fresh_symbols:
                    context.symbol_values[size] = actual


@dataclass(frozen=True, eq=False)
class If(ControlFlow, kind="if"):
    """A conditional: ``graphs[0]`` if the first operand is true, else ``graphs[1]``, applied to the other operands."""

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Any:
        results = context.run_graph(self.graphs[0 if inputs[0] else 1], inputs[1:])
        self._bind_fresh_symbols(context, results)
        return results


@dataclass(frozen=True, eq=False)
class Loop(ControlFlow, kind="loop"):
    """A loop that runs its body at most ``limit`` times, while ``condition`` is true.

    The operands are ``limit, condition, *state, *captured``. The body maps ``iteration, *state, *captured`` to
    ``condition, *state, *scan_outputs``. The results are the final state and the stacked scan outputs.
    A state dimension that changes between iterations is one fresh symbol in the body's inputs and in the results.
    """

    state_count: int

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Any:
        limit, condition, *rest = inputs
        state, captured = rest[: self.state_count], rest[self.state_count :]
        scan_outputs: list[Sequence[Array]] = []
        while condition and len(scan_outputs) < limit:
            self._bind_fresh_symbols(context, state)
            iteration = np.array(len(scan_outputs), INT64)
            condition, *outputs = context.run_graph(self.graphs[0], [iteration, *state, *captured])
            state = outputs[: self.state_count]
            scan_outputs.append(outputs[self.state_count :])
        if len({tuple(x.shape for x in arrays) for arrays in scan_outputs}) > 1:
            raise GraphkilnError(SCAN_SHAPE_MISMATCH_MESSAGE)
        results = [*state, *map(np.stack, zip(*scan_outputs, strict=True))]
        for dtype, shape in self.result_types[len(results) :]:
            empty_shape = [0 if size in self.fresh_symbols else context.evaluate_dim(size) for size in shape]
            results.append(np.empty(empty_shape, dtype))
        self._bind_fresh_symbols(context, results)
        return results


@dataclass(frozen=True)
class Result(Op, kind="result"):
    """The result at index `position` of a `ControlFlow` operation."""

    position: int

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        assert isinstance(inputs[0].op, ControlFlow)
        return inputs[0].op.result_types[self.position]

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        result: Array = inputs[0][self.position]
        return result
