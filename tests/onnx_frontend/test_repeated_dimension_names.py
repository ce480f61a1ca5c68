"""Tests that input axes with the same name may differ wherever ONNX Runtime allows it."""

import itertools
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_frontend.text_models import (
    assert_matches_onnxruntime,
    create_onnxruntime_session,
    generate_floats,
    parse_text_model,
    run_onnxruntime,
)

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import interpret_graph
from graphkiln.passes import optimize
from graphkiln.serialization.writer import write_model

ATTENTION = """(float[batch, n, 8] q, float[batch, n, 8] k, float[batch, n, 8] v, float[batch, n, n] mask) => (y) {
    keys = Transpose<perm = [0, 2, 1]>(k)  product = MatMul(q, keys)  scores = Add(product, mask)
    weights = Softmax(scores)  y = MatMul(weights, v) }"""
#: The structure of optimum's merged decoders: the first step ignores the caches, whatever their shapes.
MERGED_DECODER = """(float[batch, new, 8] x, float[batch, source, 8] encoded, float[batch, past, 8] past_self,
    float[batch, source, 8] past_key, float[batch, source, 8] past_value, bool[1] use_cache) => (y, present) {
    y, present = If(use_cache) <
        then_branch = cached () => (cached_y, joined) {
            joined = Concat<axis = 1>(past_self, x)
            cached_keys = Transpose<perm = [0, 2, 1]>(past_key)  cached_scores = MatMul(x, cached_keys)
            cached_weights = Softmax(cached_scores)  cached_y = MatMul(cached_weights, past_value) },
        else_branch = first () => (first_y, copied) {
            copied = Identity(x)
            first_keys = Transpose<perm = [0, 2, 1]>(encoded)  first_scores = MatMul(x, first_keys)
            first_weights = Softmax(first_scores)  first_y = MatMul(first_weights, encoded) } > }"""
ATTENTION_SHAPES = [
    [(2, 3, 8), (2, 3, 8), (2, 3, 8), (2, 3, 3)],
    [(2, 3, 8), (2, 5, 8), (2, 5, 8), (1, 1, 5)],
    [(1, 1, 8), (2, 5, 8), (1, 5, 8), (2, 3, 1)],
    [(1, 3, 8), (1, 1, 8), (4, 5, 8), (1, 3, 5)],
]


def build_arrays(shapes):
    return [generate_floats(*shape) + index for index, shape in enumerate(shapes)]


def count_attention_kernels(source):
    return sum(kernel.kind == "attention" for kernel in graphkiln.load(source).kernels)


def test_attention_stays_fused_and_broadcasts_every_operand():
    proto = parse_text_model(ATTENTION)
    assert_matches_onnxruntime(proto, *map(build_arrays, ATTENTION_SHAPES))
    loaded = graphkiln.load(proto)
    assert [kernel.kind for kernel in loaded.kernels if kernel.kind != "loops"] == ["attention"]
    assert [x.shape for x in (loaded.inputs[3], *loaded.outputs)] == [("batch", "n", "n"), ("batch", "n", 8)]


def test_merged_decoder_accepts_placeholder_kv_caches():
    proto = parse_text_model(MERGED_DECODER)
    first_step = [*build_arrays([(2, 3, 8), (2, 6, 8), (1, 0, 8), (1, 1, 8), (3, 0, 8)]), [False]]
    later_step = [*build_arrays([(2, 1, 8), (0, 1, 8), (2, 3, 8), (1, 6, 8), (2, 6, 8)]), [True]]
    assert_matches_onnxruntime(proto, first_step, later_step)
    assert count_attention_kernels(proto) == 2


def test_same_named_height_and_width_may_differ():
    graph = """(float[1, 3, n, n] x, float[4, 3, 3, 3] w) => (y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, w)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(features) }"""
    assert_matches_onnxruntime(
        parse_text_model(graph), *(build_arrays([(1, 3, 6, width), (4, 3, 3, 3)]) for width in (6, 11))
    )


def test_axis_equated_with_other_name_broadcasts():
    graph = """(float[n, 2] a, float[m, 1] b, float[n, 3] c) => (y) { row = Concat<axis = 1>(a, b)  y = Add(row, c) }"""
    assert_matches_onnxruntime(parse_text_model(graph), build_arrays([(1, 2), (1, 1), (4, 3)]))


def test_deep_decoder_with_reshapes_keeps_simple_dimensions():
    # As in T5, each layer's length is a quotient of the previous one, so its expression doubles until symbols merge.
    layer_count = 24
    layers = (
        f"s{n} = Add(h{n}, cache{n})  r{n} = Reshape(s{n}, shape)  h{n + 1} = Add(h{n}, r{n})"
        for n in range(layer_count)
    )
    caches = ", ".join(f"float[batch, 1, 2] cache{n}" for n in range(layer_count))
    proto = parse_text_model(f"""(float[batch, length, 2] h0, {caches}) => (y) <int64[2] rest = {{-1, 2}}> {{
        rows = Shape<end = 1>(h0)  shape = Concat<axis = 0>(rows, rest)
        {" ".join(layers)}  y = Neg(h{layer_count}) }}""")
    graph = import_model(proto).graph
    assert graph.outputs[0].shape == graph.inputs[0].shape
    arrays = build_arrays([(2, 3, 2), *((1 + n % 2, 1, 2) for n in range(layer_count))])
    expected = run_onnxruntime(proto, dict(zip(graph.named_inputs, arrays, strict=True)))
    np.testing.assert_allclose(interpret_graph(graph, arrays), expected, rtol=1e-5)


def test_loop_captures_unequal_axes():
    graph = """(float[n, 2] a, float[n, 2] b, float[n, 2] c) => (y, steps) <int64 count = {3}, bool go = {1}> {
        y, steps = Loop(count, go, a) <body = body (int64 i, bool on, float[] state) => (bool next, float[] out, row) {
            next = Identity(on)  out = Add(state, b)  row = Concat<axis = 1>(b, c) }> }"""
    runs = (build_arrays([(rows, 2) for rows in counts]) for counts in [(3, 3, 3), (1, 4, 4), (4, 1, 1)])
    assert_matches_onnxruntime(parse_text_model(graph), *runs)


def test_import_falls_back_to_shared_symbols_for_constant_operand():
    graph = """(float[n] a, float[n] b) => (y) <int64[1] two = {2}, int64[1] zero = {0}, int64[3] sizes = {2, 2, 1}> {
        rows = Shape(a)  others = Shape(b)  difference = Sub(rows, others)  rank = Add(difference, two)
        shape = Slice(sizes, zero, rank)  square = Reshape(a, shape)  y = Transpose(square) }"""
    assert_matches_onnxruntime(parse_text_model(graph), build_arrays([(4,), (4,)]))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Concat<axis = 1>(a, b)", r"input 'b' has shape \(3, 4\), but dimension 'batch' of input 'a' is 2"),
        ("Add(a, b)", "'batch' is 2 in input 'a' and 3 in input 'b': dimension 3 does not broadcast to 2"),
    ],
)
def test_dimension_mismatch_error_names_inputs_and_values(node, message):
    loaded = graphkiln.load(parse_text_model(f"(float[batch, 4] a, float[batch, 4] b) => (y) {{ y = {node} }}"))
    with pytest.raises(GraphkilnError, match=message):
        loaded.run({"a": generate_floats(2, 4), "b": generate_floats(3, 4)})


@pytest.mark.parametrize("version", ["current", "first"])
def test_kiln_file_accepts_unequal_axes(version, tmp_path):
    proto, path = parse_text_model(ATTENTION), Path(__file__).parent.parent / "kiln" / "version1_untied.kiln"
    if version == "current":
        write_model(optimize(import_model(proto).graph)[0], path := tmp_path / "model.kiln")
    loaded = graphkiln.load(path)
    assert [x.shape for x in (loaded.inputs[3], *loaded.outputs)] == [("batch", "n", "n"), ("batch", "n", 8)]
    assert count_attention_kernels(path) >= 1
    for shapes in ATTENTION_SHAPES:
        feed = dict(zip(["q", "k", "v", "mask"], build_arrays(shapes), strict=True))
        np.testing.assert_allclose(loaded.run(feed)["y"], run_onnxruntime(proto, feed)[0], rtol=1e-4, atol=1e-5)
    specialized = graphkiln.load(path, shapes={name: array.shape for name, array in feed.items()})
    np.testing.assert_allclose(specialized.run(feed)["y"], run_onnxruntime(proto, feed)[0], rtol=1e-4, atol=1e-5)


#: Each maps tensors of shape (n, m) to one of that shape, if same-named axes are equal.
NODE_TEMPLATES = [
    "{y} = Add({a}, {b})",
    "{y} = Mul({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y} = Softmax<axis = 0>({a})",
    "{y} = Softmax<axis = 1>({a})",
    "{y} = CumSum({a}, axis)",
    "{y}_r = ReduceMean({a}, zero)  {y} = Add({y}_r, {b})",
    "{y}_r = ReduceMax({a}, one)  {y} = Add({y}_r, {b})",
    "{y}_s = Shape({b})  {y} = Expand({a}, {y}_s)",
    "{y}_s = Shape({b})  {y} = Reshape<allowzero = 1>({a}, {y}_s)",
    "{y}_s = Shape({b})  {y} = Slice({a}, origin, {y}_s)",
    "{y}_s = Size({b})  {y}_f = Cast<to = 1>({y}_s)  {y} = Mul({a}, {y}_f)",
    "{y}_t = Transpose({b})  {y}_p = MatMul({a}, {y}_t)  {y} = MatMul({y}_p, {c})",
    "{y}_s = Shape({a})  {y}_v = Reshape({a}, flat)  {y}_r = Relu({y}_v)  {y} = Reshape({y}_r, {y}_s)",
    "{y}_s = Shape({a})  {y}_t = Transpose({a})  {y} = Reshape({y}_t, {y}_s)",
    "{y}_j = Concat<axis = 0>({a}, {b})  {y}_r = ReduceSum({y}_j, zero)  {y} = Add({y}_r, {c})",
    "{y}_r = Slice({a}, flat, lowest, zero, flat)  {y} = Neg({y}_r)",
    """{y} = If(flag) <then_branch = yes () => ({y}_1) {{ {y}_1 = Add({a}, {b}) }},
        else_branch = no () => ({y}_2) {{ {y}_t = Transpose({b})  {y}_p = MatMul({y}_t, {c})
                                          {y}_2 = MatMul({a}, {y}_p) }}>""",
]


def build_random_model(generator):
    names, nodes = ["a", "b", "c"], []
    for index in range(generator.randint(2, 6)):
        template = generator.choice(NODE_TEMPLATES)
        operands = dict(zip("abc", generator.sample(names, 3), strict=True))
        # Every result is read, since ONNX Runtime also fails in nodes that no output needs.
        operands[generator.choice([key for key in "abc" if f"{{{key}}}" in template][:2])] = names[-1]
        nodes.append(template.format(y=f"t{index}", **operands))
        names.append(f"t{index}")
    graph = f"""(float[n, m] a, float[n, m] b, float[n, m] c, bool flag) => (y)
        <int64 axis = {{0}}, int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] flat = {{-1}},
         int64[1] lowest = {{-99}}, int64[2] origin = {{0, 0}}>
        {{ {" ".join(nodes)}  y = Neg({names[-1]}) }}"""
    return parse_text_model(graph)


def clear_input_dimensions(proto):
    """Return a copy of `proto` without dimension names, which ONNX Runtime's memory planner would rely on."""
    unnamed = onnx.ModelProto.FromString(proto.SerializeToString())
    for dimension in (dimension for x in unnamed.graph.input for dimension in x.type.tensor_type.shape.dim):
        dimension.Clear()
    return unnamed


@pytest.mark.parametrize("seed", range(25))
def test_random_graph_accepts_same_shapes_as_onnxruntime(seed):
    generator = random.Random(seed)
    proto = build_random_model(generator)
    graph, session = optimize(import_model(proto).graph)[0], create_onnxruntime_session(clear_input_dimensions(proto))
    graph.verify_invariants()
    has_branch = any(node.op_type == "If" for node in proto.graph.node)
    all_shapes = list(itertools.product(itertools.product((1, 2, 3), (1, 2, 4)), repeat=3))
    for shapes in [[(3, 4)] * 3, *generator.sample(all_shapes, 80)]:
        arrays = [*build_arrays(shapes), np.array(generator.random() < 0.5)]
        try:
            (expected,) = session.run(None, dict(zip(["a", "b", "c", "flag"], arrays, strict=True)))
        except Exception:  # ONNX Runtime's errors have no common base class
            if not has_branch:  # an If of which only the shape is read does not run
                with pytest.raises(GraphkilnError):
                    interpret_graph(graph, arrays)
        else:
            np.testing.assert_allclose(interpret_graph(graph, arrays)[0], expected, rtol=1e-3, atol=1e-3, strict=True)
