"""Tests of zeros in the target shape of Reshape."""

import numpy as np
import pytest
from onnx_frontend.text_models import assert_matches_onnxruntime, generate_floats, make_int64_array, parse_text_model

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.frontends import import_model
from graphkiln.ir import Input
from graphkiln.passes import optimize


def test_zero_from_other_input_shape_copies_dimension():
    proto = parse_text_model("(float[a, b] x, float[c, d] z) => (y) { shape = Shape(z)  y = Reshape(x, shape) }")
    pairs = [((2, 3), (0, 3)), ((2, 3), (0, 0)), ((5, 0), (0, 0)), ((2, 3), (3, 2)), ((0, 3), (0, 7))]
    assert_matches_onnxruntime(proto, *([generate_floats(*x), generate_floats(*z)] for x, z in pairs))


def test_computed_zero_with_minus_one_copies_dimension():
    graph = """(float[a, b, 2] x, float[c] z) => (y) <int64[1] two = {2}, int64[1] rest = {-1}> {
        length = Shape(z)  rows = Sub(length, two)  shape = Concat<axis = 0>(rows, rest)  y = Reshape(x, shape) }"""
    assert_matches_onnxruntime(
        parse_text_model(graph), *([generate_floats(4, 3, 2), generate_floats(length)] for length in (2, 5))
    )


def test_data_dependent_zero_copies_dimension():
    graph = """(float[4] x) => (y) <int64[1] rest = {-1}> {
        indices = NonZero(x)  count = Shape<start = 1>(indices)  shape = Concat<axis = 0>(count, rest)
        y = Reshape(indices, shape) }"""
    assert_matches_onnxruntime(parse_text_model(graph), [np.zeros(4, np.float32)], [generate_floats(4)])


MERGE_AND_SPLIT = """(float[batch, length, 4] x) => (y) <int64[2] flat = {-1, 4}, int64[1] rest = {-1}> {
    rows = Reshape(x, flat)  leading = Shape<end = 2>(x)  shape = Concat<axis = 0>(leading, rest)
    y = Reshape(rows, shape) }"""


def test_merge_and_split_reshapes_cancel():
    (output,) = optimize(import_model(parse_text_model(MERGE_AND_SPLIT)).graph)[0].outputs
    assert isinstance(output.op, Input)


def test_ambiguous_zero_for_empty_tensor_is_rejected():
    loaded = graphkiln.load(parse_text_model(MERGE_AND_SPLIT))
    assert loaded.run({"x": generate_floats(0, 3, 4)})["y"].shape == (0, 3, 4)
    with pytest.raises(GraphkilnError, match="allowzero=1"):
        loaded.run({"x": generate_floats(2, 0, 4)})


@pytest.mark.parametrize(
    "graph",
    [
        """(float[a, b, 4] x, int64[2] z) => (y) <int64[1] one = {1}, int64[1] rest = {-1}, int64[1] zero = {0}> {
            rows = Slice(z, zero, one)  shape = Concat<axis = 0>(rows, rest)  y = Reshape<allowzero = 1>(x, shape) }""",
        "(float[a, b, 4] x, int64[2] z) => (y) { y = Reshape<allowzero = 1>(x, z) }",
    ],
)
def test_minus_one_with_allowzero_ignores_zero_dimensions(graph):
    runs = ([generate_floats(*shape), make_int64_array(0, -1)] for shape in [(0, 3, 4), (0, 0, 4), (5, 0, 4)])
    assert_matches_onnxruntime(parse_text_model(graph), *runs)
