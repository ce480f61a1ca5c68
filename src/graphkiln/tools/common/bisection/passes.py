"""The search for the pass and the rewrite rule that change a model's outputs."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphkiln.errors import GraphkilnError
from graphkiln.frontends import ImportedModel
from graphkiln.ir import Array, ControlFlow, Graph, Value
from graphkiln.ir.graph import list_all_nodes, list_post_order
from graphkiln.ir.interpreter import Interpreter
from graphkiln.options import CompileOptions
from graphkiln.passes import optimize
from graphkiln.rewrite import Rule
from graphkiln.tools.common.bisection.root_cause import RootCause, get_original_names
from graphkiln.tools.common.comparison import Difference, compare_tensors
from graphkiln.tools.common.reference import Arrays, Reference, compute_outputs, order_inputs
from graphkiln.tools.common.tolerances import FLOAT32_ROUNDING_ERROR, FLOAT32_TOLERANCE, Subexpression


class _RecordingInterpreter(Interpreter):
    """An interpreter that records the inputs of a graph and its subgraphs in one run, to evaluate new nodes on them."""

    def __init__(self, graph: Graph, feed: Arrays) -> None:
        super().__init__()
        self._graphs = {graph, *(subgraph for node in list_all_nodes(graph) for subgraph in node.op.get_subgraphs())}
        self._values: dict[Value, Any] = {}
        self.run_model(graph, order_inputs(graph, feed))
        self._graphs.clear()

    def run_graph(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        if graph in self._graphs:
            self._values.update(zip(graph.inputs, arrays, strict=True))
        return super().run_graph(graph, arrays)

    def try_evaluate_node(self, node: Value) -> Array | None:
        """Return the value of `node`; None in an untaken branch, or if a loop's last iteration has other shapes."""
        for pending in list_post_order([node], lambda x: [y for y in x.inputs if y not in self._values], set()):
            if pending not in self._values:
                try:
                    self._values[pending] = self.evaluate_node(pending, [self._values[x] for x in pending.inputs])
                except (GraphkilnError, NotImplementedError, ValueError, TypeError):
                    return None
        result: Array = self._values[node]
        return result

    def compare_rewrite(self, name: str, old: Value, new: Value, tolerance: float) -> Difference | None:
        """Compare the node `old`, the tensor `name`, with its replacement `new` under `tolerance`.

        Return None if the run does not reach `old`.
        """
        if isinstance(old.op, ControlFlow) or (expected := self.try_evaluate_node(old)) is None:
            return None
        if (actual := self.try_evaluate_node(new)) is None:
            return Difference(name, False, remark="cannot be computed")
        if (difference := Difference.from_arrays(name, actual, expected, FLOAT32_ROUNDING_ERROR)).matches:
            return difference
        # The replaced nodes may round to 16 bits, or quantize.
        ancestors = list_post_order([new], lambda x: x.inputs, set())
        leaves = {x: self._values[x] for x in ancestors if x in self._values and x is not old}
        return Subexpression(old, leaves, self.symbol_values).compare_results(name, actual, expected, tolerance)


class _Stage(NamedTuple):
    """One run of a pass, with the graphs before and after it."""

    name: str
    before: Graph
    after: Graph
    #: For each rewrite: the pass that owns the rule, the rule, the old node and its replacement.
    rewrites: list[tuple[str, Rule, Value, Value]]


def _record_stages(graph: Graph, options: CompileOptions) -> list[_Stage]:
    """Optimize `graph` under `options`, and return each run of a pass that rewrote a node."""
    stages: list[_Stage] = []
    rewrites: list[tuple[str, Rule, Value, Value]] = []

    def record_stage(name: str, result: Graph) -> None:
        if rewrites:
            stages.append(_Stage(name, stages[-1].after if stages else graph, result, rewrites.copy()))
            rewrites.clear()

    optimize(graph, options.disable, options.rules, record_stage, lambda *rewrite: rewrites.append(rewrite))
    return stages


def _compare_rewrites(imported: ImportedModel, stage: _Stage, feed: Arrays, tolerance: float) -> Iterator[RootCause]:
    """Yield a candidate cause in `imported` for each rewrite of `stage` that `feed` reaches, under `tolerance`."""
    interpreter = _RecordingInterpreter(stage.before, feed)
    for pass_name, rule, old, new in stage.rewrites:
        node, tensor = get_original_names(imported, old)
        if difference := interpreter.compare_rewrite(tensor, old, new, tolerance):
            detail = None if rule.name == pass_name else f"rule {rule.name!r}"
            yield RootCause("pass", pass_name, detail, node, difference)


def find_faulty_pass(
    imported: ImportedModel, reference: Reference, options: CompileOptions, min_tolerance: float
) -> RootCause | None:
    """Return the first pass on `imported` under `options` whose error against `reference` exceeds `min_tolerance`.

    A change of the magnitude of a rounding error is never attributed to a rewrite, however much the model amplifies it.
    """
    stages = _record_stages(imported.graph, options)
    tolerances = {name: max(tolerance, min_tolerance) for name, tolerance in reference.tolerances.items()}

    @functools.cache
    def find_mismatch(index: int) -> Difference | None:
        graph = stages[index].after
        try:
            differences = compare_tensors(compute_outputs(graph, reference.feed), reference.outputs, tolerances)
        except GraphkilnError as error:
            return Difference(graph.output_names[0], False, remark=f"cannot be computed: {error}")
        return next((x for x in differences if not x.matches), None)

    if not stages or not find_mismatch(len(stages) - 1):
        return None
    first_index = bisect.bisect(range(len(stages) - 1), False, key=lambda index: bool(find_mismatch(index)))
    # If the first pass that changes the outputs only rounds differently, it may mask a faulty pass after it.
    for index in range(first_index, len(stages)):
        candidates = []
        for candidate in _compare_rewrites(imported, stages[index], reference.feed, min_tolerance):
            if not candidate.difference.matches:
                return candidate
            candidates.append(candidate)
        if index != first_index or (mismatch := find_mismatch(index)) is None:
            continue
        # An error below the tolerance, but above the rounding error, can grow as it propagates to the outputs.
        largest = max(candidates, key=_get_float32_error, default=None)
        if largest and _get_float32_error(largest) > FLOAT32_ROUNDING_ERROR:
            return largest
        # A rewrite inside a loop is compared in the last iteration only, and one of a whole subgraph not at all.
        has_control_flow = any(isinstance(node.op, ControlFlow) for node in stages[index].before.nodes)
        is_unobserved = (has_control_flow or mismatch.remark) and not any(x.difference.max_error for x in candidates)
        if is_unobserved and not reference.error_sources[mismatch.name].quantization_step:
            return RootCause("pass", stages[index].name, None, None, mismatch)
    return None


def _get_float32_error(candidate: RootCause) -> float:
    """Return the relative error of the rewrite `candidate`; 0 if lower precision or an absolute tolerance covers it."""
    difference = candidate.difference
    error = difference.relative_error or 0.0
    return error if error <= (difference.tolerance or 0.0) <= FLOAT32_TOLERANCE else 0.0
