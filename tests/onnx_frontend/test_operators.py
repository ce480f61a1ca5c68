"""Tests of what ONNX's node tests omit: dynamic shapes, constant operands, old opsets and edge cases."""

import itertools

import numpy as np
import pytest
from onnx_frontend.text_models import (
    assert_matches_onnxruntime,
    generate_floats,
    make_int64_array,
    parse_text_model,
    run_graphkiln,
)

from graphkiln import GraphkilnError

INT64_MAX = 2**63 - 1


def format_int64_vector(name, *values):
    return f"int64[{len(values)}] {name} = {{{', '.join(map(str, values))}}}"


BOUNDS = [
    (1, 4, 1),
    (-2, INT64_MAX, 1),
    (0, -1, 2),
    (-1, -INT64_MAX, -1),
    (3, 0, -2),
    (-9, -INT64_MAX, -1),
    (5, 2, 1),
    (-INT64_MAX, INT64_MAX, 3),
]


@pytest.mark.parametrize(("start", "stop", "step"), BOUNDS)
def test_slice_supports_dynamic_axis(start, stop, step):
    constants = ", ".join(
        [
            format_int64_vector("a", start),
            format_int64_vector("b", stop),
            format_int64_vector("axes", -1),
            format_int64_vector("c", step),
        ]
    )
    proto = parse_text_model(f"(float[2, n] x) => (y) <{constants}> {{ y = Slice(x, a, b, axes, c) }}")
    assert_matches_onnxruntime(proto, *([generate_floats(2, n)] for n in (0, 1, 2, 3, 7, 12)))


def test_slice_supports_run_time_operands():
    proto = parse_text_model(
        "(float[m, n] x, int64[1] a, int64[1] b, int64[1] axes, int64[1] c) => (y) { y = Slice(x, a, b, axes, c) }"
    )
    cases = itertools.product([0, 1, 7], BOUNDS, [0, -1])
    assert_matches_onnxruntime(proto, *([generate_floats(4, n), [a], [b], [axis], [c]] for n, (a, b, c), axis in cases))


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1, ", "LpPool<p = 3, "])
@pytest.mark.parametrize(
    "window_attributes",
    [
        "kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1",
        "kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1",
        'kernel_shape = [3, 4], strides = [2, 3], auto_pad = "SAME_LOWER"',
        "kernel_shape = [2, 2], dilations = [2, 1], pads = [0, 1, 1, 0]",
    ],
)
def test_pooling_supports_dynamic_shapes(pool, window_attributes):
    proto = parse_text_model(f"(float[1, 2, h, w] x) => (y) {{ y = {pool}{window_attributes}>(x) }}")
    assert_matches_onnxruntime(proto, *([generate_floats(1, 2, size, size + 1)] for size in range(3, 9)))


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices_match_onnxruntime_on_ties(order):
    attributes = f"kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 0, 1], storage_order = {order}"
    proto = parse_text_model(f"(float[n, 2, h, w] x) => (y, i) {{ y, i = MaxPool<{attributes}>(x) }}")
    assert_matches_onnxruntime(proto, [generate_floats(2, 2, 5, 6).round()])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(0, 2, 1, 3), (1, 0, 0, 0)])
def test_pad_supports_dynamic_shapes(mode, pads):
    proto = parse_text_model(
        f'(float[m, n] x) => (y) <{format_int64_vector("p", *pads)}> {{ y = Pad<mode = "{mode}">(x, p) }}'
    )
    for x in (generate_floats(3, 5), generate_floats(1, 2)):
        np.testing.assert_array_equal(
            run_graphkiln(proto, x=x)[0], np.pad(x, list(zip(pads[:2], pads[2:], strict=True)), mode)
        )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_negative_pads_crop_input(mode):
    proto = parse_text_model(f'(float[m, n] x, int64[4] p) => (y) {{ y = Pad<mode = "{mode}">(x, p) }}')
    assert_matches_onnxruntime(proto, [generate_floats(4, 6), [-1, 2, 1, -2]])


@pytest.mark.parametrize("exponent", [0.5, 1, 2, 3, 4, -1, -2, -0.5, 0, 2.5])
def test_pow_with_constant_exponent_matches_onnxruntime(exponent):
    proto = parse_text_model(f"(float[n] x) => (y) <float[1, 1] e = {{{float(exponent)}}}> {{ y = Pow(x, e) }}")
    assert_matches_onnxruntime(proto, [np.float32([0.3, 2, -1.5, 0, 40])])


def test_integer_powers_are_exact():
    proto = parse_text_model("(int64[n] x, int64[n] e) => (y) { y = Pow(x, e) }")
    (y,) = run_graphkiln(
        proto, x=make_int64_array(3, -7, -1, -1, 2, 0, 1), e=make_int64_array(39, 21, 1001, -2, -1, 0, -5)
    )
    assert y.tolist() == [3**39, (-7) ** 21, -1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("opset", "outputs", "call"),
    [
        (7, "y", "Softmax<axis = 1>(x)"),
        (11, "y", "LogSoftmax<axis = -2>(x)"),
        (11, "y", "Hardmax(x)"),
        (7, "y", "Clip<min = -0.5>(x)"),
        (7, "y", "Slice<starts = [1, -3], ends = [9, -1], axes = [1, 2]>(x)"),
        (7, "y", 'Pad<pads = [0, 1, 0, 0, 0, 2], value = 1.5, mode = "constant">(x)'),
        (7, "y, z", "Split<axis = 1, split = [1, 3]>(x)"),
        (13, "y, z", "Split<axis = 1>(x)"),
        (18, "y, z", "Split<axis = 2, num_outputs = 2>(x)"),
        (11, "y", "Unsqueeze<axes = [-1, 0]>(x)"),
        (11, "y", "ReduceL2<axes = [-1, 0], keepdims = 0>(x)"),
        (11, "y", "ReduceLogSumExp<axes = [1]>(x)"),
        (11, "y", "ReduceMean(x)"),
        (13, "y", "ArgMin<axis = 2, select_last_index = 1>(x)"),
        (13, "y", "Flatten<axis = 3>(x)"),
        (9, "y", "BatchNormalization(x, c, c, c, c)"),
        (7, "y", "InstanceNormalization(x, c, c)"),
        (21, "y", "GroupNormalization<num_groups = 2>(x, c, c)"),
        (13, "y", "Tile(x, repeats)"),
        (13, "y", "Gather<axis = 2>(x, back)"),
        (14, "y", "CumSum<exclusive = 1, reverse = 1>(x, back)"),
        (14, "y", "Trilu<upper = 0>(x, back)"),
        (13, "y", "NonZero(x)"),
        (13, "y", 'Conv<auto_pad = "SAME_UPPER", strides = [2], group = 2>(x, w)'),
    ],
)
def test_operator_supports_dynamic_shapes(opset, outputs, call):
    constants = "float[4] c = {1, 2, 3, 4}, float[2, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64 back = {-1}"
    repeats = format_int64_vector("repeats", 2, 1, 3)
    text = f"(float[b, 4, n] x) => ({outputs}) <{constants}, {repeats}> {{ {outputs} = {call} }}"
    assert_matches_onnxruntime(
        parse_text_model(text, opset), [generate_floats(2, 4, 5)], [generate_floats(1, 4, 18).round()]
    )


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize("axis", ["", ", axis = 0", ", axis = -1"])
def test_unique_matches_onnxruntime(ascending, axis):
    proto = parse_text_model(
        f"(float[m, n] x) => (y, i, j, c) {{ y, i, j, c = Unique<sorted = {ascending}{axis}>(x) }}"
    )
    assert_matches_onnxruntime(
        proto, *([np.float32(generate_floats(*shape) > 0)] for shape in [(9, 2), (2, 9), (1, 1)])
    )


def test_data_dependent_dimensions_propagate_through_shape_arithmetic():
    proto = parse_text_model(f"""(float[n, 4] x, int64[1] rows) => (y, z)
    <{format_int64_vector("rest", -1, 2)}, int64 zero = {{0}}, int64 one = {{1}}> {{
        target = Concat<axis = 0>(rows, rest)
        y = Reshape(x, target)
        found = NonZero(y)
        count = Size(found)
        z = Range(zero, count, one)
    }}""")
    assert_matches_onnxruntime(
        proto, [generate_floats(3, 4).round(), [2]], [generate_floats(3, 4), [0]], [np.zeros((2, 4), "f"), [1]]
    )


def test_range_supports_positive_and_negative_delta():
    proto = parse_text_model("(int32 a, int32 b, int32 c) => (y) { y = Range(a, b, c) }")
    assert_matches_onnxruntime(proto, *np.int32([[0, 7, 3], [7, 0, -3], [7, 0, 3], [0, 6, 3], [0, -6, -3], [2, 2, 1]]))


def test_dynamic_dimensions_broadcast_at_run_time():
    proto = parse_text_model("(float[a, b] x, float[c] y, int64[2] s) => (z) { t = Add(x, y) z = Expand(t, s) }")
    assert_matches_onnxruntime(
        proto, [generate_floats(2, 1), generate_floats(3), [1, 3]], [generate_floats(1, 3), generate_floats(1), [4, 1]]
    )


@pytest.mark.parametrize(
    ("call", "operand", "message"),
    [
        ("Reshape(x, i)", [4, 2], "cannot reshape 6 elements into 8"),
        ("Reshape(x, i)", [-2, 3], "out of range"),
        ("Expand(x, i)", [3, 3], "does not broadcast"),
        ("Gather(x, i)", [0, 2], "index 2 is out of range"),
        ("ReduceSum(x, i)", [0, 5], "index 5 is out of range"),
        ("Squeeze(x, i)", [0, 1], "cannot reshape"),
        ("Tile(x, i)", [1, -1], "out of range"),
        ("Slice(x, i, i, i, i)", [0, 1], "out of range"),
        ("Gather(x, five)", [0, 0], "index 5 is out of range for an axis of size 2"),
    ],
)
def test_run_time_error_for_invalid_operand_names_node(call, operand, message):
    proto = parse_text_model(f"(float[n, 3] x, int64[2] i) => (y) <int64 five = {{5}}> {{ [bad] y = {call} }}")
    with pytest.raises(GraphkilnError, match=f"bad.*{message}"):
        run_graphkiln(proto, x=generate_floats(2, 3), i=make_int64_array(*operand))


def test_float16_reduction_accumulates_in_higher_precision():
    proto = parse_text_model("(float16[n] x) => (y, z) { y = ReduceSum(x) z = ReduceMean(x) }")
    assert [y.item() for y in run_graphkiln(proto, x=np.ones(60000, np.float16))] == [60000, 1]
