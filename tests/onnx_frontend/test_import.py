"""Tests of the options of `import_model`, the graph that it builds, and its errors for invalid models."""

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

from graphkiln import GraphkilnError, InferenceSession
from graphkiln.frontends import import_model
from graphkiln.ir import Symbol, try_fold_constant
from graphkiln.tools.convert import convert

TWO_INPUTS = parse_text_model(
    "(float[n, 3] a, float[n, ?] b) => (y) { [first] inner = Relu(a) y = Concat<axis = 1>(inner, b) }"
)


def import_input_shapes(proto=TWO_INPUTS, **options):
    return [x.shape for x in import_model(proto, **options).graph.inputs]


def test_same_named_axes_share_symbol_only_if_guards_require_it():
    (a, _), (b, unnamed) = import_input_shapes()
    assert a is b
    assert (repr(a), repr(unnamed)) == ("n", "b_1")
    (a,), (b,) = import_input_shapes(parse_text_model("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }"))
    assert a is not b


def test_negative_dimensions_are_dynamic():
    ((rows, columns),) = import_input_shapes(parse_text_model("(float[-1, -1] x) => (y) { y = Relu(x) }"))
    assert isinstance(rows, Symbol)
    assert rows is not columns


def test_specializing_named_axis_specializes_unlisted_inputs():
    assert import_input_shapes(shapes={"a": (5, 3)})[1][0] == 5
    independent = parse_text_model("(float[n] a, float[n] b) => (y) { y = Concat<axis = 0>(a, b) }")
    assert import_input_shapes(independent, shapes={"a": [2], "b": np.array([4])}) == [(2,), (4,)]


def test_input_of_unknown_rank_requires_shapes_entry():
    proto = parse_text_model("(float[] x) => (y) { y = Relu(x) }")
    with pytest.raises(GraphkilnError, match="rank of input 'x'"):
        import_model(proto)
    assert import_input_shapes(proto, shapes={"x": ()}) == [()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"c": (1, 3)}}, "inputs are 'a', 'b'"),
        ({"shapes": {"a": (1, 4)}}, r"shapes\['a'\] is \(1, 4\), but the model expects \(n, 3\)"),
        ({"shapes": {"a": (3,)}}, "expects"),
        ({"shapes": {"a": (-1, 3)}}, "must be a list of integers"),
        ({"shapes": {"a": (1.5, 3)}}, "must be a list of integers"),
        ({"shapes": {"a": 3}}, "must be a list of integers"),
        ({"shapes": [(1, 3)]}, "must map"),
        ({"keep": ["iner"]}, "similar names are 'inner'"),
        ({"keep": "inner"}, "must be a list"),
    ],
)
def test_import_rejects_invalid_options(options, message):
    with pytest.raises(GraphkilnError, match=message):
        import_model(TWO_INPUTS, **options)


def test_keep_appends_outputs_with_provenance():
    graph = import_model(TWO_INPUTS, keep=["inner", "y", "a"]).graph
    assert graph.output_names == ("y", "inner", "a")
    assert [x.origins for x in graph.outputs] == [("Concat y",), ("first",), ()]


def test_shape_arithmetic_folds_into_dimensions():
    graph = import_model(
        parse_text_model("""(float[b, n, 12] x) => (y)
            <int64 one = {1}, int64[1] zero = {0}, int64[2] heads = {-1, 4}> {
            shape = Shape(x)
            length = Gather(shape, one)
            lengths = Unsqueeze(length, zero)
            batch = Shape<end = 1>(x)
            target = Concat<axis = 0>(batch, lengths, heads)
            y = Reshape(x, target)
        }""")
    ).graph
    assert graph.outputs[0].shape == (*graph.inputs[0].shape[:2], 3, 4)
    assert not graph.guards
    assert len(graph.nodes) == 2


def test_guard_remains_after_node_is_folded():
    proto = parse_text_model("(float[n] x) => (y) <int64[2] s = {2, 3}> { [fold] r = Reshape(x, s) y = Shape(r) }")
    assert try_fold_constant(import_model(proto).graph.outputs[0]).tolist() == [2, 3]
    with pytest.raises(GraphkilnError, match=r"fold.*cannot reshape 5 elements into 6"):
        run_graphkiln(proto, x=generate_floats(5))


def test_import_sorts_nodes_and_ignores_dead_nodes():
    proto = parse_text_model("(float[2] x) => (y) { y = Neg(a) unused = local.Unknown(x) a = Abs(x) }")
    np.testing.assert_array_equal(run_graphkiln(proto, x=np.float32([1, -2]))[0], [-1, -2])


def test_long_node_chain_does_not_exceed_recursion_limit():
    chain = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(5000))
    assert len(import_model(parse_text_model(f"(float[2] x0) => (x5000) {{ {chain} }}")).graph.nodes) == 5001


def test_error_lists_all_unsupported_operators():
    proto = parse_text_model("""(float[2] x, bool c) => (y) {
        a = local.Unknown(x)
        b = local.Unknown(a)
        d = ai.onnx.ml.Binarizer(b)
        y = If(c) <then_branch = t () => (e) { e = StringConcat(d, d) }, else_branch = u () => (f) { f = Undefined(d) }>
    }""")
    with pytest.raises(
        GraphkilnError, match=r"StringConcat \(text.*Undefined.*ml\.Binarizer.*local\.Unknown in 2 nodes"
    ):
        import_model(proto)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[bad] y = Add(x, undefined)", "'undefined' is used before it is defined"),
        ("[bad] y = Add(x, y)", "'y' is used"),
        ("[bad] y = Add(x)", "cannot have 1 inputs"),
        ('[bad] y = Add("", x)', "input 0 of Add is missing"),
        ("[bad] y = Add(x, i)", "float32, int64"),
        ("[bad] y = MatMul(x, x)", "3 columns by one of 2 rows"),
        ("[bad] y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("[bad] y = Softmax<axis = 1.0>(x)", "'axis' must be of type INT"),
        ("[bad] y = Softmax<axle = 1>(x)", "no attribute 'axle'"),
        ("[bad] y = Concat(x, x)", "'axis' is missing"),
        ('[bad] y = Gelu<approximate = "fast">(x)', "one of none, tanh"),
        ("[bad] y = MaxPool<kernel_shape = [2]>(x)", "spatial axes"),
        ("[bad] y = DepthToSpace<blocksize = 2>(x)", "invalid inputs or attributes for DepthToSpace"),
        ('[bad] y = Constant<value_string = "a">()', "string"),
        ("s = SequenceConstruct(x) [bad] y = Relu(s)", "input 0 of Relu must be a tensor, got StaticSequence"),
    ],
)
def test_import_error_names_node_and_cause(nodes, message):
    with pytest.raises(GraphkilnError, match=f"^node 'bad': .*{message}"):
        import_model(parse_text_model(f"(float[2, 3] x, int64[n] i) => (y) {{ {nodes} }}"))


def test_import_rejects_unknown_opset():
    with pytest.raises(GraphkilnError, match="opset 999"):
        import_model(parse_text_model("(float[2] x) => (y) { y = Relu(x) }", opset=999))


HEADER = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def test_local_functions_support_attributes_defaults_and_nested_calls():
    functions = f"""
        {HEADER} Leak <slope: float = 0.5> (x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
        {HEADER} Both <slope> (x, s) => (y, z) {{ y = local.Leak<slope: float = @slope>(x) z = Reshape(x, s) }}"""
    graph = "(float[n] x, int64[2] s) => (a, b, c) { a = local.Leak(x) b, c = local.Both<slope = 0.25>(a, s) }"
    assert_matches_onnxruntime(
        parse_text_model(graph, functions=functions), [generate_floats(6), make_int64_array(-1, 2)]
    )


def test_import_rejects_recursive_function():
    functions = f"{HEADER} Recurse (x) => (y) {{ y = local.Recurse(x) }}"
    with pytest.raises(GraphkilnError, match="Recurse calls itself"):
        import_model(parse_text_model("(float[2] x) => (y) { y = local.Recurse(x) }", functions=functions))


def test_earlier_guards_simplify_slice_dimension():
    proto = parse_text_model("""(float[n] x) => (y) <int64[1] one = {1}, int64[1] zero = {0}, int64 first = {0}> {
        head = Gather(x, first)
        rest = Add(x, head)
        size = Shape(rest)
        end = Sub(size, one)
        y = Slice(rest, zero, end)
    }""")
    graph = import_model(proto).graph
    assert graph.outputs[0].shape == (graph.inputs[0].size - 1,)
    assert_matches_onnxruntime(proto, [generate_floats(1)], [generate_floats(4)])


def test_duplicate_output_is_returned_twice(tmp_path):
    proto, feed = parse_text_model("(float[2] x) => (y, y, z) { y = Neg(x)  z = Abs(x) }"), {"x": generate_floats(2)}
    onnx.save(proto, tmp_path / "model.onnx")
    convert(tmp_path / "model.onnx", tmp_path / "model.kiln")
    for source in (proto, tmp_path / "model.kiln"):
        np.testing.assert_equal(InferenceSession(source).run(None, feed), run_onnxruntime(proto, feed))


def test_import_rejects_attribute_that_operator_does_not_implement():
    proto = parse_text_model("(float[2] x) => (y) { y = com.microsoft.FastGelu<unknown = 1>(x) }")
    with pytest.raises(GraphkilnError, match="attribute 'unknown' of FastGelu is not supported"):
        import_model(proto)
