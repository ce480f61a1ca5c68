"""Tests of graph construction, node immutability, constant folding and the interpreter."""

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.ir import Graph, Input, Iota, Scatter, Symbol, constant, interpret_graph, try_fold_symbolic
from graphkiln.ir.graph import list_all_nodes, replace_origins
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.control import extract_dim, trace_if
from graphkiln.ops.normalization import GroupNorm, RmsNorm, Softmax
from graphkiln.ops.views import reshape

N = Symbol("n")


def create_input(*shape, dtype="float32"):
    return Input("x", np.dtype(dtype), shape)()


def test_graph_lists_live_nodes_in_topological_order():
    x = create_input(N)
    negated, _unused = -x, x * 2
    total = negated + negated
    assert Graph([x], [total]).nodes == [x, negated, total]


def test_identity_map_returns_same_graph():
    x, flag = create_input(N), create_input(dtype="bool")
    graph = Graph([x, flag], trace_if(flag, lambda guards: [-x], lambda guards: [x]))
    assert graph.map_graphs(lambda subgraph: subgraph.map_nodes(lambda old, new: new)) is graph


def test_map_nodes_keeps_guards_of_removed_nodes():
    x = create_input(N)
    graph = Graph([x], [reshape(reshape(x, (2, 2)), (N,))])
    shortened = graph.map_nodes(lambda old, new: x if old is graph.outputs[0] else new)
    assert shortened.nodes == [x]
    with pytest.raises(GraphkilnError, match="cannot reshape 3 elements"):
        interpret_graph(shortened, [np.zeros(3, "float32")])


def test_map_nodes_keeps_symbol_definers():
    count = create_input(dtype="int64")
    graph = Graph([count], [Iota(extract_dim(-count))()])
    rebuilt = graph.map_nodes(lambda old, new: count * 2 if old.op.kind == "neg" else new)
    assert interpret_graph(rebuilt, [np.array(2)])[0].tolist() == [0, 1, 2, 3]


def test_replace_inputs_with_constants_enables_folding():
    node = (-create_input(2)).replace_inputs([constant([1, 2], "float32")])
    assert try_fold_symbolic(node).tolist() == [-1, -2]


def test_replace_inputs_infers_new_shape():
    assert (-create_input(2)).replace_inputs([create_input(N, 3)]).shape == (N, 3)


def test_pow_one_half_follows_c_at_negative_zero_and_infinity():
    x = Input("x", np.dtype("float32"), (3,))()
    (y,) = interpret_graph(Graph([x], [x.apply("pow", 0.5)]), [np.float32([-np.inf, -0.0, 4])])
    assert (y.tolist(), np.signbit(y).any()) == ([np.inf, 0, 2], False)


def test_rewritten_subgraph_does_not_define_outer_symbols():
    count, flag = create_input(dtype="int64"), create_input(dtype="bool")
    length = extract_dim(count)
    graph = Graph([count, flag], trace_if(flag, lambda guards: [-Iota(length)()], lambda guards: [Iota(length)()]))
    rewritten = graph.map_graphs(lambda g: g.map_nodes(lambda old, new: new * 2 if old.op.kind == "neg" else new))
    rewritten.verify_invariants()
    assert [node.op.kind for node in list_all_nodes(rewritten)].count("measure") == 1
    assert interpret_graph(rewritten, [np.array(3), np.array(True)])[0].tolist() == [0, -2, -4]


def test_replace_origins_copies_subgraphs_and_keeps_original():
    x, flag = create_input(N), create_input(dtype="bool")
    graph = Graph([x, flag], trace_if(flag, lambda guards: [-x], lambda guards: [x]))
    nodes = list_all_nodes(graph)
    copy = replace_origins(graph, {node: (str(index),) for index, node in enumerate(nodes)})
    assert [node.origins for node in list_all_nodes(copy)] == [(str(index),) for index in range(len(nodes))]
    assert not any(node.origins for node in nodes)


def test_foldability_is_independent_of_folding_attempts():
    dimensions = constant([N, 4]) + 1
    nodes = [constant(1.0) * 2, dimensions, cast(dimensions, "float32"), create_input(2)]
    expected = [True, True, False, False]
    assert [node.is_constant_foldable for node in nodes] == expected
    assert [try_fold_symbolic(node) is not None for node in nodes] == expected
    assert [node.is_constant_foldable for node in nodes] == expected


def test_float_cast_of_static_dimension_folds():
    assert try_fold_symbolic(cast(constant([N, 4]) - constant([N, 0]), "float32")).tolist() == [0.0, 4.0]


@pytest.mark.parametrize("op", [Softmax(1), RmsNorm((1,), 1e-5), GroupNorm(2, 1e-5)])
def test_strict_decomposition_ends_in_division(op):
    x = create_input(3, 4, 5)
    outputs = [op.build_strict_decomposition([x]), op.build_decomposition([x])]
    assert [output.op.kind for output in outputs] == ["div", "mul"]
    strict, default = interpret_graph(Graph([x], outputs), [np.sin(np.arange(60, dtype=np.float32)).reshape(x.shape)])
    np.testing.assert_allclose(strict, default, rtol=3e-7)


def test_scatter_add_accumulates_in_float64():
    data = constant([2.0**24], "float32")
    total = Scatter(0, "add")(data, constant(np.ones(4, np.float32)), constant([0, 0, 0, 0]))
    assert interpret_graph(Graph([], [total]), [])[0].tolist() == [2**24 + 4]


@pytest.mark.parametrize("field", ["inputs", "shape", "guards", "origins", "foldability"])
def test_node_fields_are_read_only(field):
    node = -create_input(2)
    with pytest.raises(AttributeError, match="immutable"):
        setattr(node, field, getattr(node, field))
