"""Resize and Upsample."""

import numpy as np
import pytest
from onnx_frontend.text_models import run_onnxruntime
from operators.single_node import (
    DynamicInput,
    Initializer,
    build_node_model,
    check_node,
    generate_floats,
    generate_integers,
    run_node,
    run_onnx_reference,
)

import graphkiln
from graphkiln import GraphkilnError, frontends, ir
from graphkiln.frontends import import_model

IMAGE = DynamicInput(generate_floats(2, 3, 7, 10), "n.hw")
COORDINATE_MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def create_scales(*factors):
    return Initializer(np.float32([1, 1, *factors]))


@pytest.mark.parametrize("coordinate_mode", COORDINATE_MODES)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_interpolates_in_each_coordinate_mode(mode, coordinate_mode):
    check_node(
        "Resize", [IMAGE, None, create_scales(2.5, 0.75)], mode=mode, coordinate_transformation_mode=coordinate_mode
    )


@pytest.mark.parametrize("coordinate_mode", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_resize_supports_integer_scales(rounding, coordinate_mode):
    options = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinate_mode}
    check_node("Resize", [IMAGE, None, create_scales(2, 4)], run_onnx_reference, **options)


def test_nearest_resize_by_integer_scale_is_view_with_polynomial_shape():
    graph = frontends.import_model(build_node_model("Resize", [IMAGE, None, create_scales(2, 3)])[0]).graph
    batch, channels, height, width = graph.inputs[0].shape
    assert graph.outputs[0].shape == (batch, channels, 2 * height, 3 * width)
    assert {type(node.op) for node in graph.nodes} == {ir.Input, ir.Reshape, ir.Reindex}


@pytest.mark.parametrize("factors", [np.float32([1, 1, 1, 0.7]), create_scales(1, 0.7)], ids=["input", "constant"])
def test_resize_output_size_tolerates_float32_scale_rounding(factors):
    check_node("Resize", [IMAGE, None, factors], mode="linear")


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_resize_supports_antialiasing(mode, exclude_outside):
    options = {"mode": mode, "antialias": 1, "exclude_outside": exclude_outside, "axes": [3, 2]}
    check_node("Resize", [IMAGE, None, None, Initializer(np.int64([3, 12]))], run_onnx_reference, **options)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_aspect_ratio_of_dynamic_shape(policy):
    options = {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": policy}
    check_node("Resize", [IMAGE, None, None, Initializer(np.int64([5, 5]))], run_onnx_reference, **options)


def test_crop_and_resize_extrapolates_outside_image():
    region = Initializer(np.float32([0, 0, -0.3, 0.2, 1, 1, 0.8, 1.4]))
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_node("Resize", [IMAGE, region, None, np.int64([2, 3, 5, 4])], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_supports_opsets_7_and_10(mode):
    check_node("Upsample", [IMAGE], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    check_node("Resize", [IMAGE, create_scales(0.6, 2)], opset=10, mode=mode)


def test_integer_resize_rounds_and_saturates():
    check_node(
        "Resize", [generate_integers(np.uint8, 1, 1, 5, 6), None, create_scales(2, 2)], run_onnx_reference, mode="cubic"
    )
    check_node(
        "Resize",
        [generate_integers(np.int32, 1, 1, 5, 6), None, create_scales(2, 2)],
        run_onnx_reference,
        mode="linear",
    )


@pytest.mark.parametrize("factors", [np.float32([1, 1, -1, 1]), create_scales(-1, 1)], ids=["input", "constant"])
def test_resize_rejects_negative_scale(factors):
    with pytest.raises(GraphkilnError, match="subject"):
        run_node("Resize", [IMAGE, None, factors])


@pytest.mark.parametrize("scale", [512 / 4485, 0.7, 1 / 3, 13 / 41, 1.1, 1.5])
def test_output_size_is_rounded_like_onnxruntime(scale):
    def build_model(length, axes):
        operands = [DynamicInput(np.ones((1, length), np.float32), axes), None, Initializer(np.float32([1, scale]))]
        return build_node_model("Resize", operands)

    dynamic_model = graphkiln.load(build_model(1, ".n")[0])
    for length in (10, 30, 41, 123, 410, 4485, 8970):
        proto, feeds = build_model(length, "")
        (expected,) = run_onnxruntime(proto, feeds)
        assert dynamic_model.run(feeds)["y0"].shape == expected.shape
        assert import_model(proto.SerializeToString()).graph.outputs[0].shape == expected.shape
