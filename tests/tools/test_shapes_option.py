"""Tests of `shapes` and `--shape`: single axes, named dimensions, and resized TFLite inputs."""

import json

import numpy as np
import onnx
import pytest
from onnx_frontend.text_models import generate_floats, parse_text_model, run_onnxruntime
from tflite_frontend.model_builder import (
    SAME,
    SubgraphBuilder,
    assert_outputs_close,
    generate_normal,
    run_graphkiln,
    run_litert,
)

import graphkiln
from graphkiln import GraphkilnError
from graphkiln.cli import main
from graphkiln.tools.convert import convert

PROTO = parse_text_model(
    "(float[batch, width] x, float[batch, width] z, float[?] v) => (y, w) { y = Add(x, z)  w = Neg(v) }"
)


@pytest.fixture(params=["onnx", "kiln"])
def source(request, tmp_path):
    onnx.save(PROTO, path := tmp_path / "model.onnx")
    if request.param == "kiln":
        convert(path, path := tmp_path / "model.kiln", check=False)
    return path


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"x": (None, 3)}, [("batch", 3), ("batch", 3), ("v_0",)]),
        ({"width": 3, "v_0": 5}, [("batch", 3), ("batch", 3), (5,)]),
        ({"x": (None, 3), "batch": 2}, [(2, 3), (2, 3), ("v_0",)]),
        ({"x": (2, 3), "z": (None, None)}, [(2, 3), ("batch", "width"), ("v_0",)]),
    ],
)
def test_shapes_specializes_single_axes_and_named_dimensions(source, shapes, expected):
    loaded = graphkiln.load(source, shapes=shapes)
    assert [x.shape for x in loaded.inputs] == expected
    feed = {"x": generate_floats(2, 3), "z": generate_floats(2, 3) + 1, "v": generate_floats(5)}
    np.testing.assert_equal(list(loaded.run(feed).values()), run_onnxruntime(PROTO, feed))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"height": 3}, "inputs are 'x', 'z', 'v', and its dimensions 'batch', 'width', 'v_0'"),
        ({"width": (3, 3)}, "'width' is a dimension"),
        ({"width": -1}, "'width' must be"),
        ({"x": 3}, "input 'x' must be a list"),
        ({"width": 3, "z": (1, 4)}, "sets 'width' to 3, but to 4 in input 'z'"),
    ],
)
def test_error_names_invalid_shapes_entry(shapes, message):
    with pytest.raises(GraphkilnError, match=message):
        graphkiln.load(PROTO, shapes=shapes)


def test_shape_flag_accepts_single_axes_and_named_dimensions(source, capsys):
    main(["inspect", str(source), "--json", "--shape", "x=?,3", "--shape", "batch=2", "--shape", "v=5"])
    assert [x["shape"] for x in json.loads(capsys.readouterr().out)["inputs"]] == [[2, 3], [2, 3], [5]]


def build_static_classifier(flat_shape):
    builder = SubgraphBuilder()
    image = builder.add_input(generate_normal(1, 4, 4, 2))
    geometry = {"padding": SAME, "stride_w": 2, "stride_h": 2}
    features = builder.add_op(
        "CONV_2D", image, generate_normal(3, 3, 3, 2), generate_normal(3), options="Conv2D", **geometry
    )
    flat = builder.add_op("RESHAPE", features, flat_shape)
    return builder.set_outputs(
        builder.add_op("FULLY_CONNECTED", flat, generate_normal(5, 12), None, options="FullyConnected")
    ).serialize_model()


@pytest.mark.parametrize(("flat_shape", "shape"), [([-1, 12], (3, None, None, None)), ([1, -1], (3, 4, 8, 2))])
def test_static_tflite_input_is_resized_as_in_litert(flat_shape, shape):
    content, feed = build_static_classifier(flat_shape), [generate_normal(3, 4, shape[2] or 4, 2)]
    assert_outputs_close(run_graphkiln(content, feed, shapes={"t0": shape}), run_litert(content, feed))


def test_tflite_reshape_to_constant_batch_rejects_resize_like_litert():
    content = build_static_classifier([1, 12])
    with pytest.raises(RuntimeError, match="RESHAPE"):
        run_litert(content, [generate_normal(3, 4, 4, 2)])
    with pytest.raises(GraphkilnError, match="cannot reshape 36 elements into 12"):
        graphkiln.load(content, shapes={"t0": (3, 4, 4, 2)})


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0, 0)])
def test_tflite_reshape_of_empty_tensor_ignores_zero_dimensions(shape):
    builder = SubgraphBuilder()
    content = builder.set_outputs(
        builder.add_op("RESHAPE", builder.add_input(generate_normal(*shape), dynamic_axes=(0, 1)), [0, -1])
    ).serialize_model()
    assert_outputs_close(run_graphkiln(content, builder.feed), run_litert(content, builder.feed))
