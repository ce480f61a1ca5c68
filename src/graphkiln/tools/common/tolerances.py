"""Per-tensor tolerances: the relative error that rounding can explain in each tensor of a graph.

A tolerance follows the lowest floating-point precision among the tensor's ancestors. A quantization step can amplify a
rounding error to one quantization level. The interpreter measures that effect by perturbing the step's operand.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln import ir
from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, Graph, Symbol, Value, dtypes
from graphkiln.ir.graph import list_all_nodes, list_post_order
from graphkiln.ir.interpreter import Interpreter
from graphkiln.ops.attention import Attention
from graphkiln.ops.quantization import Dequantize, Quantize
from graphkiln.ops.quantized_linear import HalfProduct, WeightOnlyProduct
from graphkiln.tools.common.comparison import Difference, is_exact_type, measure_distance

FLOAT32_TOLERANCE, FLOAT16_TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 1e-2, 5e-2
#: The typical rounding error of a precision is at most this fraction of its tolerance.
ROUNDING_FRACTION = 0.1
FLOAT32_ROUNDING_ERROR = FLOAT32_TOLERANCE * ROUNDING_FRACTION
#: The smallest error that counts as a fault where a false positive would reject a model whose outputs match.
MIN_FAULT_ERROR = 1e-3
#: The tolerance of a quantized tensor is this multiple of the effect of the perturbation, up to a limit.
_AMPLIFICATION_MARGIN, _MAX_AMPLIFIED_TOLERANCE = 2.0, 0.3
#: Other runtimes requantize in fixed-point arithmetic, whose error is up to this fraction of a quantization level.
_FIXED_POINT_ERROR_STEPS = 0.25


class ErrorSources(NamedTuple):
    """The sources of numerical error among a tensor and its ancestors."""

    #: The tolerance of the lowest-precision floating-point arithmetic on input data; 0 if there is none.
    rounding_tolerance: float = 0.0
    has_input_data: bool = False
    is_dequantized: bool = False
    #: The first quantization step whose operand has a rounding error.
    quantization_step: Value | None = None
    #: The first node of a random operator.
    random_node: Value | None = None

    @property
    def tolerance(self) -> float:
        return max(self.rounding_tolerance, FLOAT32_TOLERANCE)


def _join_sources(all_sources: Iterable[ErrorSources]) -> ErrorSources:
    tolerances, has_data, is_dequantized, steps, random_nodes = zip(ErrorSources(), *all_sources, strict=True)
    step, random = (min(filter(None, nodes), key=lambda x: x.serial, default=None) for nodes in (steps, random_nodes))
    return ErrorSources(max(tolerances), any(has_data), any(is_dequantized), step, random)


def choose_fault_threshold(tolerance: float | None, default: float) -> float:
    """Return the error above which a rewrite or kernel is faulty: `tolerance`, or `default` if that is None.

    `tolerance` is clamped to at least `FLOAT32_ROUNDING_ERROR`.
    """
    return default if tolerance is None else max(tolerance, FLOAT32_ROUNDING_ERROR)


def _get_node_tolerance(node: Value, precision: str) -> float:
    """Return the tolerance of the arithmetic of `node` alone under `precision`; 0 if it does not round."""
    op = node.op
    if not dtypes.is_float(node.dtype) or op.is_data_movement or not node.inputs or isinstance(op, ir.Result):
        return 0.0
    if node.dtype == dtypes.BFLOAT16:
        return BFLOAT16_TOLERANCE
    is_half_gemm = isinstance(op, HalfProduct) or (isinstance(op, Attention) and op.allow_half)
    is_half_gemm |= precision == "half" and isinstance(op, ir.MatMul | ir.Conv | Attention | WeightOnlyProduct)
    return FLOAT16_TOLERANCE if is_half_gemm or node.dtype == dtypes.FLOAT16 else FLOAT32_TOLERANCE


def _is_quantization_step(node: Value) -> bool:
    """Return whether `node` rounds a float to an integer, or to a type of at most 8 bits."""
    if isinstance(node.op, ir.Elementwise):
        return node.op.name in ("round", "floor", "ceil")
    is_conversion = isinstance(node.op, Quantize) or (isinstance(node.op, ir.Cast) and dtypes.is_integer(node.dtype))
    return is_conversion and dtypes.is_float(node.inputs[0].dtype)


def analyze_error_sources(graph: Graph, precision: str) -> dict[Value, ErrorSources]:
    """Return the error sources of every node of `graph` and of its subgraphs, compiled with `precision`."""
    by_node: dict[Value, ErrorSources] = {}

    def visit_graph(graph: Graph, arguments: Sequence[ErrorSources]) -> list[ErrorSources]:
        by_node.update(zip(graph.inputs, arguments, strict=True))
        results: dict[Value, list[ErrorSources]] = {}
        for node in graph.nodes[len(arguments) :]:
            operands = [by_node[x] for x in node.inputs]
            if isinstance(node.op, ir.If):
                branches = (visit_graph(branch, operands[1:]) for branch in node.op.graphs)
                results[node] = [_join_sources([operands[0], *pair]) for pair in zip(*branches, strict=True)]
            elif isinstance(node.op, ir.Loop):
                results[node] = visit_loop(node.op, operands)
            if isinstance(node.op, ir.Result):
                by_node[node] = results[node.inputs[0]][node.op.position]
            else:
                by_node[node] = _propagate_sources(_join_sources(operands), node, precision)
        return [by_node[x] for x in graph.outputs]

    def visit_loop(op: ir.Loop, operands: Sequence[ErrorSources]) -> list[ErrorSources]:
        state, captured = list(operands[2 : 2 + op.state_count]), operands[2 + op.state_count :]
        while True:
            condition, *outputs = visit_graph(op.graphs[0], [ErrorSources(), *state, *captured])
            next_state = [_join_sources(pair) for pair in zip(state, outputs, strict=False)]
            if next_state == state:
                return [_join_sources([*operands[:2], condition, x]) for x in (*state, *outputs[op.state_count :])]
            state = next_state

    visit_graph(graph, [ErrorSources(has_input_data=True)] * len(graph.inputs))
    return by_node


def _propagate_sources(operands: ErrorSources, node: Value, precision: str) -> ErrorSources:
    if isinstance(node.op, ir.RunCount):
        return ErrorSources(has_input_data=True, random_node=node)
    if not operands.has_input_data:
        return operands
    # Quantize divides before it rounds.
    is_step = _is_quantization_step(node) and (operands.rounding_tolerance > 0 or isinstance(node.op, Quantize))
    return operands._replace(
        rounding_tolerance=max(operands.rounding_tolerance, _get_node_tolerance(node, precision)),
        is_dequantized=operands.is_dequantized or isinstance(node.op, Dequantize),
        quantization_step=operands.quantization_step or (node if is_step else None),
    )


class PerturbingInterpreter(Interpreter):
    """An interpreter that adds noise of the magnitude of a rounding error to the operand of each quantization step.

    Two runs with opposite values of `sign` move every element in both directions, so they find every near tie.
    """

    def __init__(self, sign: int, get_sources: Callable[[Value], ErrorSources | None], is_fixed_point: bool) -> None:
        super().__init__()
        self._sign, self._get_sources, self._is_fixed_point = sign, get_sources, is_fixed_point
        self._generator = np.random.default_rng(0)

    def evaluate_node(self, node: Value, operands: Sequence[Any]) -> Any:
        sources = self._get_sources(node) if _is_quantization_step(node) else None
        if sources is None or sources.quantization_step is None or not operands[0].size:
            return super().evaluate_node(node, operands)
        with np.errstate(all="ignore"):
            x = operands[0].astype(np.float64)
            finite = np.where(np.isfinite(x), abs(x), 0)
            amplitude = (finite + np.median(finite)) * sources.tolerance * ROUNDING_FRACTION
            if not isinstance(node.op, Quantize):
                amplitude = np.where(x == np.round(x), 0, amplitude)  # an integer is assumed to be exact
            elif self._is_fixed_point and sources.is_dequantized:
                amplitude += _FIXED_POINT_ERROR_STEPS * float(abs(operands[1]).min())
            noise = amplitude * self._sign * self._generator.choice((-1, 1), x.shape)
            return super().evaluate_node(node, [np.asarray(x + noise).astype(operands[0].dtype), *operands[1:]])


def compute_amplified_tolerance(perturbed_results: Iterable[Array], exact: Array) -> float:
    """Return the tolerance that covers the distance from `exact` of each of `perturbed_results`."""
    distances = (measure_distance(result, exact) for result in perturbed_results)
    return min(_AMPLIFICATION_MARGIN * max(filter(np.isfinite, distances), default=0.0), _MAX_AMPLIFIED_TOLERANCE)


class Subexpression:
    """The nodes that compute `root` from the exact arrays in `leaves`: one kernel, or one side of a rewrite."""

    def __init__(
        self, root: Value, leaves: Mapping[Value, Any], symbol_values: Mapping[Symbol, int], precision: str = "fp32"
    ) -> None:
        self._root, self._leaves, self._symbol_values = root, leaves, symbol_values
        self._nodes = list_post_order([root], lambda node: [x for x in node.inputs if x not in leaves], set())
        subgraphs = (subgraph for node in self._nodes for subgraph in node.op.get_subgraphs())
        all_nodes = [*self._nodes, *(node for subgraph in subgraphs for node in list_all_nodes(subgraph))]
        computed = [node for node in all_nodes if not node.is_constant_foldable]
        self._rounding_tolerance = max((_get_node_tolerance(node, precision) for node in computed), default=0.0)
        steps = filter(_is_quantization_step, computed)
        self._steps = {step: ErrorSources(self._rounding_tolerance, quantization_step=step) for step in steps}

    def compare_results(self, name: str, actual: Array, expected: Array, min_tolerance: float) -> Difference:
        """Compare the `actual` and `expected` values of the root, the tensor `name`, under at least `min_tolerance`.

        The tolerance allows for the rounding and the quantization steps of this subexpression's own nodes.
        """
        tolerance = max(self._rounding_tolerance, self._measure_amplification())
        tolerance = max(min_tolerance, tolerance if tolerance > FLOAT32_TOLERANCE else 0.0)
        difference = Difference.from_arrays(name, actual, expected, tolerance)
        if difference.matches or difference.remark or not is_exact_type(actual.dtype):
            return difference
        # Integer accumulators follow their quantized operands, and a comparison flips near a tie.
        is_amplified = self._steps and measure_distance(actual, expected) <= tolerance
        is_near_tie = self._rounding_tolerance and np.mean(actual != expected) <= tolerance
        return dataclasses.replace(difference, matches=bool(is_amplified or is_near_tie))

    def _measure_amplification(self) -> float:
        if not self._steps or any(isinstance(node.op, ir.Input) for node in self._nodes):
            return 0.0
        try:
            return compute_amplified_tolerance(map(self._evaluate_root, (1, -1)), self._evaluate_root(0))
        except GraphkilnError:  # the perturbation moved an index out of range
            return 0.0

    def _evaluate_root(self, sign: int) -> Array:
        interpreter, values = PerturbingInterpreter(sign, self._steps.get, is_fixed_point=False), dict(self._leaves)
        interpreter.symbol_values.update(self._symbol_values)
        for node in self._nodes:
            values[node] = interpreter.evaluate_node(node, [values[x] for x in node.inputs])
        result: Array = values[self._root]
        return result
