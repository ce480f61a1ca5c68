"""The search for the kernel that changes a model's outputs, or for the tensor in which rounding errors accumulate."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graphkiln.compiler import compile_graph
from graphkiln.frontends import ImportedModel
from graphkiln.ir import Array, ControlFlow, Graph, Value
from graphkiln.ir.graph import list_all_nodes
from graphkiln.ir.interpreter import Interpreter
from graphkiln.options import CompileOptions
from graphkiln.passes import optimize
from graphkiln.runtime import Model
from graphkiln.tools.common.bisection.root_cause import RootCause, get_original_names
from graphkiln.tools.common.comparison import Difference
from graphkiln.tools.common.launches import Launch, list_launches
from graphkiln.tools.common.reference import Arrays, compute_outputs, order_inputs
from graphkiln.tools.common.tolerances import Subexpression, analyze_error_sources


def _group_launches_by_result(graph: Graph, launches: Sequence[Launch]) -> dict[Value, list[Launch]]:
    """Group `launches` by the node of `graph` that they store. A branch or a loop counts as one node."""
    top_level_nodes = {node: node for node in graph.nodes}
    for node in reversed(graph.nodes):
        for control in (x for x in node.inputs if isinstance(x.op, ControlFlow)):
            top_level_nodes[control] = node
            for subgraph in control.op.get_subgraphs():
                top_level_nodes |= dict.fromkeys(list_all_nodes(subgraph), node)
    groups: dict[Value, list[Launch]] = {}
    for launch in launches:
        if launch.nodes and launch.nodes[-1] in top_level_nodes:
            groups.setdefault(top_level_nodes[launch.nodes[-1]], []).append(launch)
    return groups


class _LockstepInterpreter(Interpreter):
    """An interpreter that continues from the compiled results, and so measures each kernel's error in isolation."""

    def __init__(
        self, stored: Mapping[Value, Array], names: Mapping[Value, str], precision: str, min_tolerance: float
    ) -> None:
        super().__init__()
        self._stored, self._names, self._precision, self._min_tolerance = stored, names, precision, min_tolerance
        #: The inputs and the stored tensors, which are the operands of the launches.
        self._operands: dict[Value, Array] = {}
        self.differences: dict[Value, Difference] = {}

    def run_model(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        self._operands.update(zip(graph.inputs, arrays, strict=True))
        return super().run_model(graph, arrays)

    def evaluate_node(self, node: Value, operands: Sequence[Any]) -> Any:
        expected = super().evaluate_node(node, operands)
        if node not in self._stored:
            return expected
        name, actual = self._names[node], self._stored[node]
        if not (difference := Difference.from_arrays(name, actual, expected, self._min_tolerance)).matches:
            kernel = Subexpression(node, self._operands, self.symbol_values, self._precision)
            difference = kernel.compare_results(name, actual, expected, self._min_tolerance)
        self.differences[node] = difference
        self._operands[node] = actual if difference.matches else expected
        return self._operands[node]


def find_faulty_kernel(
    imported: ImportedModel, feed: Arrays, options: CompileOptions, tolerance: float | None, min_tolerance: float
) -> RootCause | None:
    """Return the first launch of `imported` under `options` that exceeds `min_tolerance` or `tolerance` on `feed`.

    Each launch is checked on its own operands. If none is faulty, return the first tensor whose accumulated rounding
    error exceeds `tolerance`, which defaults to that tensor's own. An error below `min_tolerance` is never attributed
    to a launch. The graph is recompiled with the result of each launch as an output; if that removes the mismatch, the
    result is None.
    """
    graph = optimize(imported.graph, options.disable, options.rules)[0]
    error_sources = analyze_error_sources(graph, options.precision)

    def check_launches(launches: Mapping[Value, Sequence[Launch]]) -> tuple[Value, RootCause] | None:
        """Expose the keys of `launches` as outputs, and return the first that diverges, with the cause."""
        if not (nodes := [node for node in graph.nodes if node in launches and not isinstance(node.op, ControlFlow)]):
            return None
        output_names = list(map(str, range(len(nodes))))
        instrumented = graph.replace_fields(outputs=nodes, output_names=output_names)
        outputs = Model(compile_graph(instrumented, options.cpu, options.precision)).run(feed)
        stored = dict(zip(nodes, outputs.values(), strict=True))
        names = {node: get_original_names(imported, node)[1] for node in nodes}
        lockstep = _LockstepInterpreter(stored, names, options.precision, min_tolerance)
        lockstep.run_model(instrumented, order_inputs(instrumented, feed))
        for node, difference in lockstep.differences.items():
            if not difference.matches:
                operations = _join_unique(name for kernel, _ in launches[node] for name in kernel.operations)
                kernels = _join_unique(kernel.name for kernel, _ in launches[node])
                return node, RootCause("kernel", kernels, operations, get_original_names(imported, node)[0], difference)
        errors = {node: difference.relative_error or 0.0 for node, difference in lockstep.differences.items()}
        max_error_node = max(errors, key=errors.__getitem__)
        for node, expected in zip(nodes, compute_outputs(instrumented, feed).values(), strict=True):
            limit = error_sources[node].tolerance if tolerance is None else tolerance
            if not (total := Difference.from_arrays(names[node], stored[node], expected, limit)).matches:
                kernels = _join_unique(kernel.name for kernel, _ in launches[max_error_node])
                max_error = f"{errors[max_error_node]:.1e}"
                return node, RootCause("rounding", kernels, max_error, get_original_names(imported, node)[0], total)
        return None

    groups = _group_launches_by_result(graph, list_launches(graph, options))
    if not (divergence := check_launches(groups)):
        return None
    node, cause = divergence
    if cause.kind == "kernel":  # one of its fused operations may only amplify the rounding error of another
        unfused = check_launches(groups | {member: [launch] for launch in groups[node] for member in launch.nodes})
        if unfused and unfused[1].kind == "rounding":
            return unfused[1]
    return cause


def _join_unique(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
