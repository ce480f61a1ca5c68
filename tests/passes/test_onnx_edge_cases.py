"""Small ONNX models that graph optimizers commonly miscompile, run through the public API."""

import numpy as np
import onnx.parser
import pytest

import graphkiln
from graphkiln.passes import PASSES

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
NAN, INF = np.nan, np.inf
ROW = list(range(10, 18))
BLOCK = np.arange(30).reshape(5, 3, 2)


def create_slice_concat_case(first, second):
    text = f"""(float[len] row) => (float[out] both)
        <int64[1] s0={{{first[0]}}}, int64[1] e0={{{first[1]}}},
         int64[1] s1={{{second[0]}}}, int64[1] e1={{{second[1]}}}>
        {{ head = Slice(row, s0, e0)  tail = Slice(row, s1, e1)  both = Concat<axis=0>(head, tail) }}"""
    return text, [ROW], [ROW[slice(*first)] + ROW[slice(*second)]]


#: The graph, the inputs and the expected outputs of each case.
EDGE_CASES = {
    "slice with end before start is empty": create_slice_concat_case((1, 5), (5, 3)),
    "a slice up to index 0 is empty": create_slice_concat_case((-3, 0), (0, 2)),
    "slices meet at a negative index": create_slice_concat_case((1, -3), (5, INT64_MAX)),
    "a backward slice reaches the first element": (
        f"""(float[8] row) => (float[4] back)
        <int64[1] s={{6}}, int64[1] e={{{INT64_MIN}}}, int64[1] a={{-1}}, int64[1] by={{-2}}>
        {{ back = Slice(row, s, e, a, by) }}""",
        [ROW], [[16, 14, 12, 10]],
    ),
    "int64 results beyond 32 bits": (
        "(int64[2] p, int64[2] q) => (int64[2] gap) { gap = Sub(p, q) }",
        [[7 * 10**12, -(2**31)], [1, 1]], [[7 * 10**12 - 1, -(2**31) - 1]],
    ),
    "only an intermediate needs 64 bits": (
        """(int16[1] small) => (int16[1] same) <int64 big={1000000}>
        { wide = Cast<to=7>(small)  up = Mul(wide, big)  down = Div(up, big)  same = Cast<to=5>(down) }""",
        [[30000]], [[30000]],
    ),
    "round-trip cast rounds": (
        "(double[1] fine) => (double[1] coarse) { single = Cast<to=1>(fine)  coarse = Cast<to=11>(single) }",
        [[1 + 2**-30]], [[1]],
    ),
    "noop_with_empty_axes disables the reduction": (
        "(float[5,3,2] t) => (float[5,3,2] same) { same = ReduceMax<noop_with_empty_axes=1>(t) }", [BLOCK], [BLOCK],
    ),
    "one negative axis is shared by two ranks": (
        """(float[5,3,2] t) => (float[5,2] once, float[2] twice) <int64[1] axis={-2}>
        { once = ReduceMin<keepdims=0>(t, axis)  twice = ReduceSum<keepdims=0>(once, axis) }""",
        [BLOCK], [BLOCK.min(1), BLOCK.min(1).sum(0)],
    ),
    "clip after relu keeps the relu's lower bound": (
        """(double[3] v) => (double[3] limited) <double low={-4}, double high={2}>
        { positive = Relu(v)  limited = Clip(positive, low, high) }""",
        [[-3, 1, 5]], [[0, 1, 2]],
    ),
    "activation is not fused into a scale that is an output": (
        """(float[2] v) => (float[2] active, float[2] plain) <float[2] gain={4,-2}, float[2] shift={1,3}>
        { product = Mul(gain, v)  plain = Add(shift, product)  active = Relu(plain) }""",
        [[2, 5]], [[9, 0], [9, -7]],
    ),
    "folding into a shared weight changes one user only": (
        """(float[1,1,2] v) => (float[1,1,2] normed, float[1,1,2] plain)
        <float[1,1,1] w={3}, float[1] gain={10}, float[1] shift={1}, float[1] mean={2}, float[1] variance={4}>
        { first = Conv(v, w)  normed = BatchNormalization<epsilon=0.0>(first, gain, shift, mean, variance)
          other = Neg(v)  plain = Conv(other, w) }""",
        [[[[2, 4]]]], [[[[21, 51]]], [[[-6, -12]]]],
    ),
    "bias broadcasts the matmul result": (
        """(float[1,3] v) => (float[2,2] wide) <float[3,1] w={1,1,2}, float[2,2] bias={1,2,3,4}>
        { product = MatMul(v, w)  wide = Add(bias, product) }""",
        [[[1, 2, 3]]], [[[10, 11], [12, 13]]],
    ),
    "zero padding is not folded into max pooling": (
        """(float[1,1,4] v) => (float[1,1,3] pooled) <int64[6] amounts={0,0,1,0,0,1}>
        { padded = Pad(v, amounts)  pooled = MaxPool<kernel_shape=[2], strides=[2]>(padded) }""",
        [[[[-1, -2, -3, -4]]]], [[[[0, -2, 0]]]],
    ),
    "a row masked with the lowest float is uniform": (
        "(float[1,4] s, float[4] mask) => (float[1,4] p) { masked = Add(mask, s)  p = Softmax(masked) }",
        [[[1, 2, 3, 4]], [np.finfo("float32").min] * 4], [[[0.25] * 4]],
    ),
    "matmul result exceeds the float16 range": (
        "(float[1,2] v) => (float[1,2] big) <float[2,2] w={512,0,1,-2048}> { big = MatMul(v, w) }",
        [[[2**20, 2**18]]], [[[2**29 + 2**18, -(2**29)]]],
    ),
    "identity that only a branch uses": (
        """(bool flag, float[2] v) => (float[2] chosen) { copy = Identity(v)  chosen = If(flag) <
            then_branch = yes () => (float[2] a) { a = Relu(copy) },
            else_branch = no () => (float[2] b) { b = Add(copy, copy) }> }""",
        [False, [-1, 2]], [[-2, 4]],
    ),
    "empty batch": (
        "(float[rows,3] v) => (float[rows,2] out) <float[3,2] w={1,2,3,4,5,6}> { out = MatMul(v, w) }",
        [np.zeros((0, 3))], [np.zeros((0, 2))],
    ),
    "either of two symbols may be 1": (
        "(float[i] p, float[j] q) => (float[k] product) { product = Mul(p, q) }", [[1, 2, 3], [5]], [[5, 10, 15]],
    ),
    "NaN propagates through a reduction": (
        "(float[3] v) => (float least) { least = ReduceMin<keepdims=0>(v) }", [[1, NAN, -7]], [NAN],
    ),
    "zero times infinity": (
        "(float[3] v) => (float[3] out) <float[1] zero={0}> { out = Mul(zero, v) }", [[-INF, NAN, 2]], [[NAN, NAN, 0]],
    ),
    "last average pooling window is clipped to the padded input": (
        """(float[1,1,4] v) => (float[1,1,2] means)
        { means = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1>(v) }""",
        [[[[3, 6, 9, 1]]]], [[[[6, 5]]]],
    ),
    "concat of the outputs of a split": (
        """(float[8] row) => (float[8] rotated) <int64[3] sizes={2,3,3}>
        { a, b, c = Split(row, sizes)  rotated = Concat<axis=-1>(b, c, a) }""",
        [ROW], [ROW[2:] + ROW[:2]],
    ),
}  # fmt: skip


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> edge_case {text}')


def run_model(model, inputs):
    return model.run({x.name: np.asarray(data, x.dtype) for x, data in zip(model.inputs, inputs, strict=True)})


@pytest.mark.parametrize("disable", [[], [x.name for x in PASSES]], ids=["optimized", "unoptimized"])
@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_gives_exact_result(name, disable):
    text, inputs, expected_outputs = EDGE_CASES[name]
    outputs = run_model(graphkiln.load(parse_model(text), disable=disable), inputs)
    for actual, expected in zip(outputs.values(), expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, np.asarray(expected, actual.dtype), strict=True)


def test_kept_scale_is_returned_without_activation():
    text = """(float[2] v) => (float[2] active) <float[2] gain={4,-2}> { plain = Mul(gain, v)  active = Relu(plain) }"""
    outputs = run_model(graphkiln.load(parse_model(text), keep=["plain"]), [[2, 5]])
    assert {name: array.tolist() for name, array in outputs.items()} == {"active": [8, 0], "plain": [8, -10]}
