"""The mapping from kernel launches to the graph nodes that they compute."""

from dataclasses import replace
from typing import NamedTuple

from graphkiln.compiler import generate_llvm_ir
from graphkiln.ir import Graph, Value
from graphkiln.ir.graph import list_all_nodes, replace_origins
from graphkiln.options import CompileOptions
from graphkiln.program import KernelInfo
from graphkiln.target.registry import get_host_target


class Launch(NamedTuple):
    """A kernel launch and the nodes that it computes, in topological order."""

    kernel: KernelInfo
    nodes: list[Value]


def list_launches(graph: Graph, options: CompileOptions) -> list[Launch]:
    """Return the launches of the optimized `graph` under `options`, without generating machine code.

    Lowering rebuilds the nodes but propagates their origins. So each node's origin is set to its index, and the
    origins of a kernel are mapped back to nodes.
    """
    nodes = list_all_nodes(graph)
    indexed_graph = replace_origins(graph, {node: (str(index),) for index, node in enumerate(nodes)})
    launches = []
    for kernel in generate_llvm_ir(indexed_graph, get_host_target(options.cpu), options.precision).kernels:
        members = [nodes[index] for index in sorted(map(int, kernel.sources))]
        sources = dict.fromkeys(name for node in members for name in node.origins)
        launches.append(Launch(replace(kernel, sources=tuple(sources)), members))
    return launches
