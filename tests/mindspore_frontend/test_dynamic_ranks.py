"""Tests of Squeeze without axes on dynamic dimensions, compared with NumPy."""

import numpy as np
import pytest
from mindspore_frontend.cases import assert_outputs_close
from mindspore_frontend.write_ms import assemble_model, create_node, encode_model, generate_input

import graphkiln
from graphkiln.frontends.mindspore.mindir.schema import Model

SHAPES = [(2, 3, 4), (1, 3, 4), (2, 3, 1), (1, 3, 1)]


def build_lite_model():
    record, _ = assemble_model(
        [
            create_node("Squeeze", generate_input(2, 3, 4), axis=[]),
            create_node("Neg"),
            create_node("Size", results=("int32",)),
        ]
    )
    record["tensors"][0]["dims"] = [-1, 3, -1]
    squeeze, negation, size = record["nodes"]
    negation["inputs"], size["inputs"] = squeeze["outputs"], negation["outputs"]
    return encode_model(record)


def add_node(model, graph, name, op_type, *inputs):
    if op_type[:1].isupper():
        primitive = model.primitives.add(name=op_type, op_type=op_type)
        primitive.attributes.add(name=b"axis", type=20)  # an empty tuple
    graph.nodes.add(outputs=[name], op_type=b"REF::" + op_type, inputs=inputs)


def build_mindir_model(is_in_function):
    model = Model(version=b"0.1.1", producer=b"MindSpore", release=b"2.0.0")
    main, function = model.graph, model.functions.add(name=b"function")
    main.inputs.add(name=b"x").tensors.add(dims=[-1, 3, -1], data_type=1)
    function.inputs.add(name=b"argument")
    function.outputs.add(name=b"result")
    add_node(model, function, b"result", b"Squeeze" if is_in_function else b"Neg", b"argument")
    add_node(model, main, b"inner", b"Neg" if is_in_function else b"Squeeze", b"x")
    add_node(model, main, b"closure", b"Partial", b"function", b"inner")
    add_node(model, main, b"y", b"closure")
    main.outputs.add(name=b"y")
    return model.SerializeToString()


def create_input(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_lite_squeeze_has_dynamic_rank():
    model = graphkiln.load(build_lite_model())
    for array in map(create_input, SHAPES):
        squeezed, negated, size = model.run({"x1": array}).values()
        assert_outputs_close([squeezed, negated], [array.squeeze(), -array.squeeze()])
        assert size == array.size


@pytest.mark.parametrize("is_in_function", [False, True])
def test_mindir_squeeze_has_dynamic_rank(is_in_function):
    model = graphkiln.load(build_mindir_model(is_in_function), keep=["inner"])
    for array in map(create_input, SHAPES):
        inner = -array if is_in_function else array.squeeze()
        assert_outputs_close(model.run({"x": array}).values(), [-array.squeeze(), inner])
