"""Tests of tensors whose rank is known only at run time, compared with ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_frontend.text_models import (
    assert_matches_onnxruntime,
    generate_floats,
    make_int64_array,
    parse_text_model,
    run_graphkiln,
    run_onnxruntime,
)

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import If, MatMul, interpret_graph
from graphkiln.ir.graph import list_all_nodes
from graphkiln.tools.convert import convert

CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] flat = {-1}, bool always = {1}>"


def build_model(inputs, nodes, outputs="y"):
    return parse_text_model(f"({inputs}) => ({outputs}) {CONSTANTS} {{ {nodes} }}")


def count_nodes(proto, op_type):
    return sum(isinstance(node.op, op_type) for node in list_all_nodes(import_model(proto).graph))


def test_squeeze_output_supports_several_dynamic_axes():
    proto = build_model("float[a, 1, b, 3, c] x", "y = Squeeze(x)")
    assert_matches_onnxruntime(
        proto, *([generate_floats(a, 1, b, 3, c)] for a, b, c in itertools.product((0, 1, 2), repeat=3))
    )


def test_interpreter_returns_dynamic_rank():
    graph = import_model(build_model("float[a, b] x", "y = Squeeze(x)")).graph
    for x in (generate_floats(1, 1), generate_floats(1, 3), generate_floats(3, 1), generate_floats(2, 3)):
        np.testing.assert_array_equal(interpret_graph(graph, [x])[0], x.squeeze(), strict=True)


@pytest.mark.parametrize(
    "consumer",
    [
        "y = Softmax<axis = 0>(s)",
        "y = Shape(s)",
        "y = Transpose(s)",
        "y = Concat<axis = 0>(s, s)",
        "y = Gather(s, zero)",
        "u = Unsqueeze(s, zero) y = Flatten(u)",
        "t = Transpose(s) y = MatMul(s, t)",
        "shape = Shape(s) f = Reshape(s, flat) g = Neg(f) y = Reshape(g, shape)",
        "shape = Shape(s) y = ConstantOfShape(shape)",
        "total = ReduceSum<keepdims = 0>(s) scale = Exp(total) y = Div(s, scale)",
        "list = SequenceConstruct(s, s) y = ConcatFromSequence<axis = 0, new_axis = 1>(list)",
        """shape = Shape(s) rank = Shape(shape) is_vector = Equal(rank, one)
        y = If(is_vector) <then_branch = a () => (u) { u = Unsqueeze(s, zero) },
            else_branch = b () => (v) { v = Neg(s) }>""",
    ],
)
def test_squeeze_consumer_is_specialized_per_rank(consumer):
    proto = build_model("float[n, 1, 3] x", f"r = Relu(x) s = Squeeze(r) {consumer}")
    assert_matches_onnxruntime(proto, [generate_floats(1, 1, 3)], [generate_floats(4, 1, 3)])


def test_squeeze_supports_data_dependent_dimension():
    nodes = "found = NonZero(x) i = Squeeze(found) y = Gather(table, i)"
    proto = build_model("float[4] x, float[4, 2] table", nodes, "y, i")
    masks = np.float32([[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]])
    assert_matches_onnxruntime(proto, *([mask, generate_floats(4, 2)] for mask in masks))


def test_cases_merge_once_ranks_agree():
    nodes = "s = Squeeze(x) shape = Concat<axis = 0>(flat, k) r = Reshape(s, shape) t = Neg(w) y = MatMul(r, t)"
    proto = build_model("float[n, 3, 1] x, float[3, 2] w", f"k = Constant<value_ints = [3]>() {nodes}")
    assert_matches_onnxruntime(
        proto, [generate_floats(1, 3, 1), generate_floats(3, 2)], [generate_floats(5, 3, 1), generate_floats(3, 2)]
    )
    assert count_nodes(proto, MatMul) == 1
    assert graphkiln.load(proto).outputs[0].shape == ("n", 2)


def test_independent_nodes_are_not_duplicated_per_case():
    proto = build_model(
        "float[n, 3] x, float[3, 3] w", "s = Squeeze(x) p = MatMul(w, w) q = ReduceSum(p, zero) y = Add(s, q)"
    )
    assert_matches_onnxruntime(
        proto, [generate_floats(1, 3), generate_floats(3, 3)], [generate_floats(2, 3), generate_floats(3, 3)]
    )
    assert count_nodes(proto, MatMul) == 1


def test_case_count_is_linear_in_independent_squeezes():
    names = [f"x{index}" for index in range(12)]
    nodes = "total0 = Squeeze(x0) " + " ".join(
        f"s{index} = Squeeze(x{index}) total{index} = Add(total{index - 1}, s{index})" for index in range(1, len(names))
    )
    proto = build_model(", ".join(f"float[n{name}, 2] {name}" for name in names), nodes, f"total{len(names) - 1}")
    graph = import_model(proto).graph
    for batches in ([1] * 12, [3] * 12, [1] * 11 + [3], [3, 1] * 6):
        arrays = [generate_floats(batch, 2) for batch in batches]
        (expected,) = run_onnxruntime(proto, dict(zip(names, arrays, strict=True)))
        np.testing.assert_allclose(interpret_graph(graph, arrays)[0], expected, rtol=1e-5, strict=True)
    assert count_nodes(proto, If) < 8 * len(names)


def test_concat_supports_many_dynamic_rank_inputs():
    names = [f"x{index}" for index in range(20)]
    squeezes = " ".join(f"s{name} = Squeeze({name})" for name in names)
    concat = f"y = Concat<axis = 0>({', '.join(f's{name}' for name in names)})"
    graph = import_model(build_model(", ".join(f"float[n{x}, 2] {x}" for x in names), f"{squeezes} {concat}")).graph
    for batch in (1, 3):
        arrays = [generate_floats(batch, 2) + index for index in range(len(names))]
        expected = np.concatenate([array.squeeze() for array in arrays])
        np.testing.assert_array_equal(interpret_graph(graph, arrays)[0], expected, strict=True)


def test_invalid_case_fails_only_when_selected():
    proto = build_model("float[n, 3] x", "s = Squeeze(x) [swap] y = Transpose<perm = [1, 0]>(s)")
    assert_matches_onnxruntime(proto, [generate_floats(2, 3)])
    assert count_nodes(proto, If) == 0
    with pytest.raises(GraphkilnError, match="cannot run: node 'swap'"):
        run_graphkiln(proto, x=generate_floats(1, 3))


def test_dynamic_rank_crosses_function_boundaries():
    functions = """<domain: "local", opset_import: ["" : 21]> Drop (a) => (b) { b = Squeeze(a) }
        <domain: "local", opset_import: ["" : 21]> Flip (a) => (b) { b = Transpose(a) }"""
    proto = parse_text_model("(float[n, m, 3] x) => (y) { s = local.Drop(x) y = local.Flip(s) }", functions=functions)
    assert_matches_onnxruntime(proto, *([generate_floats(n, m, 3)] for n, m in itertools.product((1, 2), repeat=2)))


LOOP = "y = Loop(count, always, x) <body = b (int64 i, bool c, state) => (more, next) {{ {} }}>"


@pytest.mark.parametrize(
    "body",
    [
        "more = Identity(c) next = Squeeze(state)",
        "more = Identity(c) total = ReduceSum<keepdims = 0>(state) next = Neg(total)",
        "more = Identity(c) s = Squeeze(x) total = ReduceSum<keepdims = 0>(state) next = Add(s, total)",
    ],
)
def test_loop_state_changes_rank(body):
    proto = build_model("float[n, 2] x, int64 count", LOOP.format(body))
    assert_matches_onnxruntime(proto, *([generate_floats(n, 2), count] for n in (1, 3) for count in (0, 1, 3)))


def test_loop_state_rank_count_is_limited():
    proto = build_model("float[2] x, int64 count", LOOP.format("more = Identity(c) next = Unsqueeze(state, zero)"))
    assert_matches_onnxruntime(proto, [generate_floats(2), 0], [generate_floats(2), 8])
    with pytest.raises(GraphkilnError, match="more than 9 different ranks"):
        run_graphkiln(proto, x=generate_floats(2), count=np.array(9))


SCAN_OUTPUT = """y = Loop(count, always) <body = b (int64 i, bool c) => (more, indices) {
    more = Identity(c) row = Gather(x, i) found = NonZero(row) indices = Squeeze(found) }>"""


def test_scan_output_supports_dynamic_rank():
    proto = build_model("float[2, 3] x, int64 count", SCAN_OUTPUT)
    assert_matches_onnxruntime(proto, [np.float32([[0, 1, 0], [0, 0, 1]]), 2], [np.float32([[1, 1, 0], [1, 0, 1]]), 2])
    with pytest.raises(GraphkilnError, match="cannot be stacked"):
        run_graphkiln(proto, x=np.float32([[0, 1, 0], [1, 0, 1]]), count=np.array(2))


def test_scan_body_squeezes_dynamic_axis():
    nodes = "y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [-1], body = b (row) => (s) { s = Squeeze(row) }>"
    compiled = graphkiln.load(build_model("float[4, n, 2] x", nodes))
    for x in (generate_floats(4, 1, 2), generate_floats(4, 3, 2)):
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], np.moveaxis(x.squeeze(), 0, -1), strict=True)


@pytest.mark.parametrize("trip_count", ["count", '""'])
def test_body_condition_ends_loop_without_condition_input(trip_count):
    nodes = f"""y = Loop({trip_count}, "", x) <body = b (int64 i, bool c, float state) => (more, next) {{
        limit = Constant<value_float = 100.0>() next = Add(state, state) more = Less(next, limit) }}>"""
    assert_matches_onnxruntime(build_model("float x, int64 count", nodes), [np.float32(3), 2], [np.float32(3), 20])


@pytest.mark.parametrize(
    ("node", "operands"),
    [
        ("Reshape(x, operand)", [(6,), (3, -1), (0, 2, 3, 1)]),
        ("Expand(x, operand)", [(1,), (2, 3), (4, 1, 1)]),
        ("ConstantOfShape(operand)", [(), (4,), (2, 0, 3)]),
        ("Unsqueeze(x, operand)", [(0,), (-1, 1)]),
        ("Squeeze(x, operand)", [(0,), (-3,), ()]),
        ("ReduceSum<keepdims = 0>(x, operand)", [(), (1,), (-1, 0)]),
        ("Tile(x, operand)", [(1, 2, 3)]),
    ],
)
def test_operator_supports_operand_of_dynamic_length(node, operands):
    proto = build_model("float[1, 2, 3] x, int64[k] operand", f"y = {node}")
    assert_matches_onnxruntime(proto, *([generate_floats(1, 2, 3), make_int64_array(*operand)] for operand in operands))


def test_operand_longer_than_limit_is_rejected():
    proto = build_model("float[1] x, int64[k] shape", "y = Reshape(x, shape)")
    with pytest.raises(GraphkilnError, match="is 9, outside the compiled range 0 to 8"):
        run_graphkiln(proto, x=generate_floats(1), shape=np.ones(9, np.int64))


def test_kiln_file_keeps_dynamic_rank(tmp_path):
    onnx.save(build_model("float[n, 3] x", "s = Squeeze(x) y = Relu(s)"), source := tmp_path / "model.onnx")
    conversion = convert(source, target := tmp_path / "model.kiln", output_type="float64")
    assert conversion.outputs[0].shape == ("...",)
    compiled = graphkiln.load(target)
    for x in (generate_floats(1, 3), generate_floats(2, 3)):
        np.testing.assert_array_equal(compiled.run({"x": x})["y"], np.float64(x.squeeze().clip(0)), strict=True)
    assert graphkiln.load(target, shapes={"x": (1, 3)}).run({"x": generate_floats(1, 3)})["y"].shape == (3,)


def test_session_reports_unknown_shape():
    proto = build_model("float[n, 3] x", "y = Squeeze(x)")
    session = graphkiln.InferenceSession(proto)
    assert session.model.outputs[0].shape == ("...",)
    assert session.get_outputs()[0].shape == []
