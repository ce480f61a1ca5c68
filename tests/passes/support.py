"""Helpers that build small graphs, optimize them, and verify that their results do not change."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from passes.error_bounds import assert_within_bounds, evaluate_with_bounds
from passes.graph_builder import generate_random_inputs

from graphkiln.ir import Graph, Input, Symbol, constant, interpret_graph
from graphkiln.passes import optimize

N, M = Symbol("n"), Symbol("m")


def create_input(*shape, dtype="float32", name="x"):
    return Input(name, np.dtype(dtype), shape)()


def create_weights(*shape, seed=0, dtype="float32"):
    return constant(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def create_float_constant(values):
    return constant(values, "float32")


def build_graph(*outputs):
    inputs = [node for node in Graph([], outputs).nodes if isinstance(node.op, Input)]
    names = [f"y{n}" for n in range(len(outputs))]
    return Graph(sorted(inputs, key=lambda x: x.serial), outputs, output_names=names)


@dataclass
class OptimizationResult:
    graph: Graph
    rewrite_counts: dict

    @property
    def output(self):
        return self.graph.outputs[0]

    @property
    def op_kinds(self):
        """The kinds of all nodes except inputs and constants, in topological order."""
        return [node.op.kind for node in self.graph.nodes if node.op.kind not in ("input", "constant")]

    @property
    def op_counts(self):
        return Counter(self.op_kinds)

    def get_only_node(self, kind):
        """Return the node of `kind`, of which there must be exactly one."""
        (node,) = [node for node in self.graph.nodes if node.op.kind == kind]
        return node


def verify_optimization(*outputs, **options):
    """Optimize the graph of `outputs` with `options`, and compare it with the original graph on random inputs."""
    graph = build_graph(*outputs)
    result, rewrite_counts = optimize(graph, **options)
    result.verify_invariants()
    for seed, has_edge_cases in ((0, False), (0, True), (1, True), (2, True)):
        arrays = generate_random_inputs(graph, seed, has_edge_cases)
        assert_within_bounds(interpret_graph(result, arrays), evaluate_with_bounds(graph, arrays, result))
    return OptimizationResult(result, rewrite_counts)
