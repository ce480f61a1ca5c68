"""Integer narrowing (narrow-int64)."""

import numpy as np
import pytest
from passes.support import M, N, build_graph, create_input, create_weights, verify_optimization

from graphkiln import GraphkilnError
from graphkiln.ir import Iota, Scan, interpret_graph
from graphkiln.ops.arithmetic import cast, maximum, minimum
from graphkiln.ops.indexing import gather
from graphkiln.ops.reductions import arg_reduce, reduce
from graphkiln.ops.views import concat, unsqueeze
from graphkiln.passes import optimize


def create_upcast_input(dtype, *shape):
    return cast(create_input(*shape, dtype=dtype), "int64")


def list_int64_op_kinds(graph):
    return [node.op.kind for node in graph.nodes if node.dtype == "int64"]


def test_causal_mask_needs_no_int64_or_cast():
    optimized = verify_optimization(Iota(M)() - 1 < unsqueeze(Iota(N)(), [1]), create_input(N, M))
    assert list_int64_op_kinds(optimized.graph) == []
    assert "cast" not in optimized.op_kinds


def test_position_ids_from_mask_index_table_in_int32():
    mask = create_upcast_input("bool", N, 8)
    optimized = verify_optimization(gather(create_weights(10, 4), [Scan("add", 1)(mask) * mask + 1]))
    assert (list_int64_op_kinds(optimized.graph), optimized.op_counts["cast"]) == ([], 1)


def test_argmax_is_upcast_only_at_output():
    optimized = verify_optimization(arg_reduce(create_input(N, 100), "max", 1) * 4 + 1)
    assert (list_int64_op_kinds(optimized.graph), optimized.output.dtype) == (["cast"], "int64")


def test_concat_between_int32_operations_needs_no_casts():
    x = create_upcast_input("int16", N)
    assert list_int64_op_kinds(verify_optimization(concat([x + 1, x * 3], 0) - 5).graph) == ["cast"]


def test_arithmetic_after_clamp_runs_in_int32():
    optimized = verify_optimization(minimum(maximum(create_input(N, dtype="int64"), 0), 1000) * 1000)
    assert [optimized.get_only_node(kind).dtype for kind in ("max", "min", "mul")] == ["int64", "int64", "int32"]


def test_gather_index_is_narrowed_for_other_users_and_still_checked():
    ids = create_input(N, dtype="int64")
    graph, _ = optimize(build_graph(gather(create_weights(10, 4), [ids]), ids * 2))
    assert "mul" not in list_int64_op_kinds(graph)
    assert interpret_graph(graph, [np.int64([-10, 9])])[1].tolist() == [-20, 18]
    with pytest.raises(GraphkilnError, match="out of range"):
        interpret_graph(graph, [np.int64([2**32])])


@pytest.mark.parametrize(
    "build_expression",
    [
        lambda: create_input(N, dtype="int64") + 1,
        lambda: create_upcast_input("int32", N) + 1,
        lambda: create_upcast_input("uint32", N) / 2,
        lambda: -create_upcast_input("int32", N),
        lambda: create_upcast_input("int32", N) / create_upcast_input("int8", N),
        lambda: create_upcast_input("int16", N) * 2**20 / 2**20,
        lambda: create_upcast_input("int8", N) << 40,
        lambda: reduce(create_upcast_input("int8", N), "add", [0]),
        lambda: reduce(create_upcast_input("int8", N), "max", [0]),  # the int64 minimum if N is 0
    ],
)
def test_narrowing_skips_values_that_may_overflow(build_expression):
    assert verify_optimization(build_expression()).rewrite_counts["narrow-int64"] == 0
