"""Tests of the mapping from kernel launches to graph nodes."""

import pytest

import graphkiln
from graphkiln.compiler import import_source
from graphkiln.ir.graph import list_all_nodes
from graphkiln.options import CompileOptions
from graphkiln.passes import optimize
from graphkiln.tools.common.launches import list_launches

GRAPHS = {
    "unnamed nodes": "(float[n, 4] x) => (y) { a = Sin(x) t = Transpose(x) b = MatMul(a, t) y = Cos(b) }",
    "data-dependent shape": """(float[n] x) => (y) {
        [sine] a = Sin(x) [indices] b = NonZero(a) [cast] c = Cast<to = 1>(b) [cosine] y = Cos(c) }""",
    "loop": """(float[n] x, int64 count) => (y) {
        z = Loop(count, , x) <body = body (i, c, a) => (c, b) { [sine] b = Sin(a) }> [cosine] y = Cos(z) }""",
}


@pytest.mark.parametrize("text", GRAPHS.values(), ids=GRAPHS)
def test_launches_match_compiled_kernels_and_leave_graph_unchanged(model_file, text):
    path, options = model_file(text), CompileOptions()
    graph = optimize(import_source(path, options).graph)[0]
    origins = {node: node.origins for node in list_all_nodes(graph)}
    launches = list_launches(graph, options)
    assert [launch.kernel for launch in launches] == list(graphkiln.load(path).kernels)
    assert {node: node.origins for node in list_all_nodes(graph)} == origins
    for kind in ("sin", "cos"):
        (node,) = (node for node in origins if node.op.kind == kind)
        assert [node in launch.nodes for launch in launches] == [kind in x.kernel.operations for x in launches]
        assert any(node in launch.nodes for launch in launches)
