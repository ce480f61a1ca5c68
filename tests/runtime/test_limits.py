"""Models that exceed a limit or the available memory are rejected; models at the limits run."""

import numpy as np
import pytest
from onnx import SparseTensorProto, TensorProto, numpy_helper
from onnx_frontend.text_models import generate_floats, make_int64_array, parse_text_model, run_graphkiln
from runtime.models import assert_matches_reference, create_mlp

import graphkiln
from graphkiln import GraphkilnError, limits


def create_exponential_call_tree(depth):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    functions = [f"{header} F0 (x) => (y) {{ y = Cos(x) }}"]
    functions += (f"{header} F{n + 1} (x) => (y) {{ h = local.F{n}(x) y = local.F{n}(h) }}" for n in range(depth))
    return parse_text_model(f"(float[2] x) => (y) {{ y = local.F{depth}(x) }}", functions="\n".join(functions))


def create_nested_model(depth, operator):
    """Return `depth` nested `operator` nodes, built in place because protobuf's parser has a recursion limit."""
    templates = {
        "If": "(bool c, float[2] x) => (y) { y = If(c) <then_branch = t () => (y) { y = Neg(x) },"
        "else_branch = e () => (z) { z = Identity(x) }> }",
        "Loop": "(int64 n, float[2] x) => (y) { y = Loop(n, , x) <body = b (i, c, x) => (c, y) { y = Neg(x) }> }",
        "growing Loop": "(int64 n, float[2] x) => (y) { y = Loop(n, , x) <body = b (i, c, x) => (c, y) "
        "{ y = Concat<axis = 0>(x, x) }> }",
    }
    proto = parse_text_model(templates[operator])
    node = proto.graph.node[0]
    for _ in range(depth - 1):
        node = node.attribute[0].g.node[0]
        node.CopyFrom(parse_text_model(templates[operator]).graph.node[0])
    return proto


def create_model_with_initializer(tensor):
    proto = parse_text_model("(float[1] x) => (y) { y = Add(x, w) }")
    (proto.graph.initializer if isinstance(tensor, TensorProto) else proto.graph.sparse_initializer).append(tensor)
    return proto


def create_model_with_shape_operand(operator, *shape, output="y"):
    sizes = ", ".join(map(str, shape))
    return parse_text_model(f"(float[1] x) => ({output}) <int64[{len(shape)}] s = {{{sizes}}}> {{ y = {operator} }}")


_MILLION = 10**6
_SPARSE_ELEMENT = {
    "values": numpy_helper.from_array(generate_floats(1), "w"),
    "indices": numpy_helper.from_array(make_int64_array(0)),
}
OVERSIZED_MODELS = {
    "input": (parse_text_model(f"(float[{_MILLION},{_MILLION}] x) => (y) {{ y = Neg(x) }}"), "256 GiB"),
    "empty input": (parse_text_model(f"(float[0,{_MILLION},{_MILLION},{10**9}] x) => (y) {{ y = Neg(x) }}"), "256 GiB"),
    "constant": (create_model_with_initializer(TensorProto(name="w", data_type=1, dims=[_MILLION] * 2)), "256 GiB"),
    "sparse constant": (
        create_model_with_initializer(SparseTensorProto(dims=[_MILLION] * 2, **_SPARSE_ELEMENT)),
        "256 GiB",
    ),
    "filled": (create_model_with_shape_operand("ConstantOfShape(s)", _MILLION, _MILLION), "256 GiB"),
    "expanded": (create_model_with_shape_operand("Expand(x, s)", _MILLION, _MILLION), "256 GiB"),
    "input's rank": (parse_text_model(f"(float[{','.join('1' * 33)}] x) => (y) {{ y = Neg(x) }}"), "rank 33"),
    "result's rank": (create_model_with_shape_operand("Reshape(x, s)", *[1] * 100), "rank 100"),
    "axes": (
        create_model_with_shape_operand(
            "ConstantOfShape<value=int64[1] {0}>(s) z = ReduceSum(x, y)", 2**30, output="z"
        ),
        "65,536",
    ),
    "parts": (
        parse_text_model(f"(float[{2**30}] x) => (y) {{ s = SplitToSequence(x) y = SequenceLength(s) }}"),
        "250,000",
    ),
    "window": (parse_text_model(f"(float[1,3,n] x) => (y) {{ y = LRN<size={2**30}>(x) }}"), "1,048,576"),
    "calls": (create_exponential_call_tree(60), "250,000 nodes"),
    "branches": (create_nested_model(33, "If"), "nested"),
    "loops": (create_nested_model(33, "Loop"), "nested"),
    "extreme nesting": (create_nested_model(2000, "If"), "nested"),
}


@pytest.mark.parametrize("case", OVERSIZED_MODELS)
def test_load_rejects_model_exceeding_limit(case):
    proto, message_pattern = OVERSIZED_MODELS[case]
    with pytest.raises(GraphkilnError, match=message_pattern):
        graphkiln.load(proto)


def test_models_at_limits_run():
    x = generate_floats(2)
    np.testing.assert_array_equal(run_graphkiln(create_nested_model(32, "If"), c=np.array(True), x=x)[0], -x)
    np.testing.assert_array_equal(run_graphkiln(create_nested_model(32, "Loop"), n=np.array(1), x=x)[0], -x)
    assert run_graphkiln(create_model_with_shape_operand("Expand(x, s)", *[1] * 31, 2), x=x[:1])[0].shape == (
        *[1] * 31,
        2,
    )


def test_nested_loops_with_growing_state_stay_within_node_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 1000)
    x = generate_floats(2)
    np.testing.assert_array_equal(
        run_graphkiln(create_nested_model(32, "growing Loop"), n=np.array(1), x=x)[0], np.tile(x, 2)
    )
    np.testing.assert_array_equal(
        run_graphkiln(create_nested_model(3, "growing Loop"), n=np.array(2), x=x)[0], np.tile(x, 2**8)
    )


def test_node_limit_is_per_model_and_counts_unrolled_iterations(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 100)
    text = """(float[2] x) => (y) <int64 n = {%d}> { e = SequenceEmpty()
        s = Loop(n, , e) <body = b (i, c, a) => (c, b) { b = SequenceInsert(a, x) }>
        y = ConcatFromSequence<axis=0>(s) }"""
    assert [
        len(run_graphkiln(parse_text_model(text % trip_count), x=generate_floats(2))[0]) for trip_count in (60, 61)
    ] == [
        120,
        122,
    ]
    with pytest.raises(GraphkilnError, match="100 nodes"):
        graphkiln.load(parse_text_model(text % 200))


def test_oversized_shape_polynomial_is_evaluated_at_run_time():
    squares = " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(30))
    proto = parse_text_model(f"(float[n,m] x) => (s30) {{ s = Shape(x) s0 = ReduceSum(s) {squares} }}")
    assert run_graphkiln(proto, x=generate_floats(1, 2))[0].view(np.uint64) == pow(3, 2**30, 2**64)


def test_load_rejects_huge_file_and_device_without_reading(tmp_path):
    with open(tmp_path / "huge.onnx", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(GraphkilnError, match="64 GiB"):
        graphkiln.load(tmp_path / "huge.onnx")
    with pytest.raises(GraphkilnError, match="it is a device"):
        graphkiln.load("/dev/zero")


def test_huge_data_dependent_shape_raises_out_of_memory():
    loaded = graphkiln.load(parse_text_model("(float[1] x, int64[3] s) => (y) { y = Expand(x, s) }"))
    for size in (2**20, 2**31 - 1):
        with pytest.raises(GraphkilnError, match="out of memory"):
            loaded.run({"x": generate_floats(1), "s": make_int64_array(size, size, size)})
    assert loaded.run({"x": generate_floats(1), "s": make_int64_array(1, 2, 3)})["y"].shape == (1, 2, 3)


def test_allocation_failure_under_memory_limit_raises_error(run_script, save_model, tmp_path):
    proto, reference = create_mlp()
    assert_matches_reference(graphkiln.load(small := save_model(proto)), reference)
    graphkiln.load(large := save_model(create_mlp(2500)[0], "large.onnx"))
    with open(tmp_path / "zeros.onnx", "wb") as file:
        file.truncate(1 << 28)
    stdout = run_script(
        """
        import graphkiln.compiler
        small, large, zeros = sys.argv[1:]
        model, x = graphkiln.load(small, threads=2), np.ones((200_000, 64), np.float32)
        def call_with_memory_limit(additional_mb, function, argument):
            limit_memory(additional_mb)
            try:
                function(argument)
                print("ok")
            except graphkiln.GraphkilnError as error:
                print(error)
        call_with_memory_limit(4, model.run, {"x": x[:2000]})  # too little for a thread's stack
        call_with_memory_limit(20, model.run, {"x": x})
        call_with_memory_limit(80, model.run, {"x": x})
        call_with_memory_limit(10, graphkiln.load, large)
        call_with_memory_limit(100, graphkiln.load, zeros)
        call_with_memory_limit(300, model.run, {"x": x})
        """,
        *(small, large, tmp_path / "zeros.onnx"),
    )
    first, *failures, last = stdout.splitlines()
    assert (first, last) == ("ok", "ok")
    assert ["out of memory" in failure for failure in failures] == [True] * 4
