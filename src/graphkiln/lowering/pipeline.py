"""The named steps that lower an optimized graph to the operations that the scheduler accepts."""

from collections.abc import Callable
from typing import NamedTuple

from graphkiln.ir import Dim, Graph, ShapeGuard
from graphkiln.ir.control import DynamicRank
from graphkiln.lowering.kernel_selection import KernelSelector
from graphkiln.lowering.layout import Layouts
from graphkiln.lowering.loop_state import rewrite_appending_loops
from graphkiln.lowering.scatter_sums import upcast_scatter_sums
from graphkiln.lowering.upcasting import upcast_intermediates
from graphkiln.lowering.weight_packing import LoweringContext
from graphkiln.ops.sensitivity import find_sensitive_values
from graphkiln.target.target import Target

LOWERING_STEPS = ("extract-dynamic-ranks", "append-in-place", "upcast-intermediates", "upcast-sums", "select-kernels")


class LoweredGraph(NamedTuple):
    graph: Graph
    layouts: Layouts
    #: The rank of each output whose rank varies between runs, by output index.
    dynamic_ranks: dict[int, Dim]


def lower_graph(
    graph: Graph, target: Target, precision: str = "fp32", observe: Callable[[str, Graph], object] | None = None
) -> LoweredGraph:
    """Lower `graph` for `target` and `precision`. `observe` receives the name and the result of each step."""
    context = LoweringContext(target)
    ranks = {index: x.op.rank for index, x in enumerate(graph.outputs) if isinstance(x.op, DynamicRank)}
    steps: list[Callable[[Graph], Graph]] = [
        lambda x: _extract_dynamic_ranks(x, ranks),
        lambda x: x.map_graphs(rewrite_appending_loops),
        lambda x: x.map_graphs(upcast_intermediates),
        upcast_scatter_sums,
        lambda x: KernelSelector(context, precision == "half", find_sensitive_values(x)).lower_graph(x),
    ]
    for name, run_step in zip(LOWERING_STEPS, steps, strict=True):
        graph = run_step(graph)
        if observe:
            observe(name, graph)
    return LoweredGraph(graph, context.layouts, ranks)


def _extract_dynamic_ranks(graph: Graph, ranks: dict[int, Dim]) -> Graph:
    """Return `graph` without its `DynamicRank` nodes, but with the nodes that define the symbols of `ranks`."""
    if not any(isinstance(node.op, DynamicRank) for node in graph.nodes):
        return graph
    # These guards always hold. They only keep the defining nodes alive.
    rank_guards = (ShapeGuard(x, False, f"output {index} has negative rank {{}}", (x,)) for index, x in ranks.items())
    graph = graph.replace_fields(guards=[*graph.guards, *rank_guards])
    return graph.map_nodes(lambda _, node: node.inputs[0] if isinstance(node.op, DynamicRank) else node)
