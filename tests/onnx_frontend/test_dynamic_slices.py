"""Tests of Slice and Pad with run-time operands, compared with ONNX Runtime."""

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
from graphkiln.frontends import import_model

INT64_MAX = 2**63 - 1
#: starts, ends, axes, steps
SLICES = [
    ((1,), (3,), (2,), (1,)),
    ((-1, 0), (-INT64_MAX, INT64_MAX), (-1, 0), (-2, 2)),
    ((0, 1, 9), (2, -1, -9), (0, 2, 1), (1, 3, -1)),
    ((2,), (1,), (1,), (1,)),
    ((2, -1), (INT64_MAX, 2**31 - 1), (1, 2), (-1, -2)),
    ((), (), (), ()),
]


@pytest.mark.parametrize("operands", ["s, e", "s, e, a", "s, e, a, t", 's, e, "", t'])
@pytest.mark.parametrize("shape", ["3, 4, 5", "a, b, c"])
def test_slice_supports_operands_of_dynamic_length(operands, shape):
    inputs = f"float[{shape}] x, int64[i] s, int64[j] e, int64[k] a, int64[l] t"
    proto = parse_text_model(f"({inputs}) => (y) {{ y = Slice(x, {operands}) }}")
    assert_matches_onnxruntime(
        proto, *([generate_floats(3, 4, 5), *(make_int64_array(*column) for column in case)] for case in SLICES)
    )


def test_slice_supports_int32_operands_of_static_and_dynamic_length():
    proto = parse_text_model(
        "(float[3, 4] x, int32[k] s, int32[l] e) => (y) <int32[1] a = {1}> { y = Slice(x, s, e, a) }"
    )
    assert_matches_onnxruntime(proto, [generate_floats(3, 4), np.int32([1]), np.int32([-1])])
    assert import_model(proto).graph.outputs[0].shape[0] == 3
    with pytest.raises(GraphkilnError, match="equal lengths, got 2 and 1"):
        run_graphkiln(proto, x=generate_floats(3, 4), s=np.int32([0, 1]), e=np.int32([1]))


def test_backward_slice_to_max_int64_reaches_axis_start():
    constants = f"int64[1] s = {{-2}}, int64[1] e = {{{INT64_MAX}}}, int64[1] t = {{-1}}"
    assert_matches_onnxruntime(
        parse_text_model(f'(float[n] x) => (y) <{constants}> {{ y = Slice(x, s, e, "", t) }}'), [generate_floats(4)]
    )


def test_slice_with_more_bounds_than_axes_is_rejected():
    proto = parse_text_model("(float[3] x, int64[k] s) => (y) { y = Slice(x, s, s) }")
    with pytest.raises(GraphkilnError, match="out of range"):
        run_graphkiln(proto, x=generate_floats(3), s=make_int64_array(0, 0))


def test_slice_with_one_element_bounds_affects_only_first_axis():
    proto = parse_text_model("""(float[6, 4] x, int64[n] offsets, int64[1] i) => (y) <int64[1] one = {1}> {
        j = Add(i, one) k = Add(one, j) start = Slice(offsets, i, j) end = Slice(offsets, j, k)
        y = Slice(x, start, end) }""")
    assert_matches_onnxruntime(
        proto, *([generate_floats(6, 4), make_int64_array(0, 2, 5, 6), make_int64_array(i)] for i in (0, 1, -3, 7))
    )
    assert import_model(proto).graph.outputs[0].shape[1] == 4


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_supports_pads_of_dynamic_length(mode):
    proto = parse_text_model(
        f'(float[n, 4] x, int64[k] pads, float value) => (y) {{ y = Pad<mode = "{mode}">(x, pads, value) }}'
    )
    cases = [(0, 0, 0, 0), (1, 2, 2, 3), (-1, 1, 0, -1), (0, -1, 1, 2)]
    assert_matches_onnxruntime(
        proto, *([generate_floats(3, 4), make_int64_array(*pads), np.float32(7)] for pads in cases)
    )
    with pytest.raises(GraphkilnError, match=r"len\(pads\)=3 for 2 axes"):
        run_graphkiln(proto, x=generate_floats(3, 4), pads=make_int64_array(1, 1, 1), value=np.float32(0))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_supports_axes_of_dynamic_length(mode):
    node = f'y = Pad<mode = "{mode}">(x, pads, "", axes)'
    proto = parse_text_model(f"(float[2, n, 4] x, int64[k] pads, int64[l] axes) => (y) {{ {node} }}")
    cases = [((2, 1), (-1,)), ((1, 0, 2, 1), (1, 0))]
    assert_matches_onnxruntime(
        proto, *([generate_floats(2, 3, 4), make_int64_array(*pads), make_int64_array(*axes)] for pads, axes in cases)
    )


@pytest.mark.parametrize("concat_attributes", ["axis = 0", "axis = 1", "axis = 0, new_axis = 1"])
def test_loop_collects_slices_with_several_dynamic_axes(concat_attributes):
    proto = parse_text_model(f"""(float[5, 4] x, int64[n, k] starts, int64[n, l] ends, int64 count) => (y)
        <bool always = {{1}}> {{
        empty = SequenceEmpty()
        crops = Loop(count, always, empty) <body = b (int64 i, bool c, seq(float[]) old) => (more, new) {{
            more = Identity(c) s = Gather(starts, i) e = Gather(ends, i) crop = Slice(x, s, e)
            new = SequenceInsert(old, crop) }}>
        y = ConcatFromSequence<{concat_attributes}>(crops) }}""")
    starts = np.int64([[0, 1], [3, 0], [1, 1]])
    assert_matches_onnxruntime(proto, [generate_floats(5, 4), starts, starts + np.int64([2, 3]), 3])
    with pytest.raises(GraphkilnError, match="input_sequence has dimension 1 along axis 1"):
        run_graphkiln(
            proto,
            x=generate_floats(5, 4),
            starts=starts,
            ends=starts + np.int64([[1, 1], [2, 2], [1, 1]]),
            count=np.array(3),
        )
