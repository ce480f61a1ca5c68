"""normalize-axes, and the consumers of a graph on which it has not run."""

import numpy as np
import pytest
from passes.support import build_graph, create_input, verify_optimization

from graphkiln import GraphkilnError
from graphkiln.compiler import compile_graph
from graphkiln.frontends import import_model
from graphkiln.ir import Reduce, format_graph
from graphkiln.ops.control import trace_if
from graphkiln.ops.reductions import arg_reduce, mean, reduce
from graphkiln.runtime import Model
from graphkiln.serialization.writer import write_model

AXES_CASES = pytest.mark.parametrize(
    ("axes", "normalized_axes"), [((-1,), (2,)), ((2, 0), (0, 2)), (None, (0, 1, 2)), ((1, -2), (1,))]
)


@AXES_CASES
def test_pass_rewrites_imported_axes(axes, normalized_axes):
    total = reduce(create_input(2, 3, 4), "add", axes)
    assert f"axes={axes}" in format_graph(build_graph(total))
    optimized = verify_optimization(total)
    assert (optimized.rewrite_counts["normalize-axes"], optimized.output.op) == (1, Reduce("add", normalized_axes))
    assert verify_optimization(total, disable=["normalize-axes"]).output.op == Reduce("add", axes)


@AXES_CASES
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 300, 400)], ids=["one-stage", "split"])
def test_compiled_reduction_accepts_unnormalized_axes(axes, normalized_axes, shape):
    array = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)
    model = Model(compile_graph(build_graph(reduce(create_input(*shape), "add", axes))), 1)
    np.testing.assert_array_equal(model.run({"x": array})["y0"], array.sum(normalized_axes, keepdims=True), strict=True)


@AXES_CASES
def test_kiln_file_stores_normalized_axes(axes, normalized_axes, tmp_path):
    write_model(build_graph(reduce(create_input(2, 3, 4), "add", axes)), tmp_path / "model.kiln")
    assert import_model(tmp_path / "model.kiln").graph.outputs[0].op == Reduce("add", normalized_axes)


def test_norm_is_recognized_with_pass_disabled():
    x = create_input(2, 8)
    assert verify_optimization(x / (mean(x * x, [-1]) + 0.125).apply("sqrt"), disable=["normalize-axes"]).op_kinds == [
        "rms_norm"
    ]


@pytest.mark.parametrize(("shape", "axes"), [((2, 3), [0, 1]), ((2, 3), []), ((), None)])
def test_pass_skips_normalized_and_empty_axes(shape, axes):
    assert verify_optimization(reduce(create_input(*shape), "max", axes)).rewrite_counts["normalize-axes"] == 0


def test_equal_reductions_merge_after_normalization():
    x = create_input(2, 3, 4)
    product = reduce(x, "add", [-1, 0]) * reduce(x, "add", [0, 2])
    assert verify_optimization(product).op_counts["reduce"] == 1
    assert verify_optimization(product, disable=["normalize-axes"]).op_counts["reduce"] == 2


def test_pass_covers_arg_reductions_in_subgraphs():
    x = create_input(2, 3)
    branches = [lambda guards, combine=combine: [arg_reduce(x, combine, -1)] for combine in ("max", "min")]
    assert verify_optimization(*trace_if(create_input(dtype="bool"), *branches)).rewrite_counts["normalize-axes"] == 2


def test_reduce_rejects_out_of_range_axis():
    with pytest.raises(GraphkilnError, match="axis -3 is out of range"):
        reduce(create_input(2, 3), "add", [-3])
