"""GridSample, AffineGrid, ROI pooling and DeformConv."""

import numpy as np
import pytest
from operators.single_node import DynamicInput, Initializer, check_node, generate_floats, run_node, run_onnx_reference

from graphkiln import GraphkilnError

IMAGE = DynamicInput(generate_floats(2, 4, 7, 9), "n.hw")
REGIONS = np.float32([[0, 0, 16, 12], [3.3, 2.1, 9.9, 4.2], [-6, -5, 30, 7], [5, 5, 5.2, 5.1], [40, 40, 50, 50]])
BATCH_INDICES = np.int64([0, 1, 1, 0, 1])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_matches_onnxruntime(mode, padding, align_corners):
    grid = DynamicInput(generate_floats(2, 6, 11, 2) * 1.5, "mab")
    check_node("GridSample", [IMAGE, grid], mode=mode, padding_mode=padding, align_corners=align_corners)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_stays_in_bounds_for_non_finite_coordinates(padding):
    grid = np.float32([np.nan, 0, np.inf, -np.inf, 1e30, -1e30, 0, 0]).reshape(1, 1, 4, 2)
    (result,) = run_node("GridSample", [np.ones((1, 1, 3, 3), np.float32), grid], padding_mode=padding)
    assert result[0, 0, 0, 3] == 1
    if padding != "reflection":
        np.testing.assert_array_equal(result[0, 0, 0, 1:3], padding == "border")


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid_matches_onnxruntime(align_corners):
    check_node(
        "AffineGrid",
        [DynamicInput(generate_floats(2, 3, 4), "n"), np.int64([2, 1, 3, 4, 5])],
        align_corners=align_corners,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"sampling_ratio": 2},
        {"coordinate_transformation_mode": "output_half_pixel"},
        {"mode": "max"},
        {"opset": 10, "sampling_ratio": 1},
    ],
)
def test_roi_align_matches_onnxruntime(options):
    operands = [IMAGE, DynamicInput(REGIONS, "r"), DynamicInput(BATCH_INDICES, "s")]
    check_node("RoiAlign", operands, output_height=2, output_width=3, spatial_scale=0.5, **{"opset": 16} | options)


def test_roi_align_rejects_out_of_range_batch_index():
    with pytest.raises(GraphkilnError, match="out of range"):
        run_node("RoiAlign", [IMAGE, REGIONS, BATCH_INDICES * 2])


def test_max_roi_pool_matches_onnxruntime():
    regions = DynamicInput(np.column_stack([np.float32(BATCH_INDICES), REGIONS]), "r")
    check_node("MaxRoiPool", [IMAGE, regions], opset=21, pooled_shape=[2, 3], spatial_scale=0.5)


def test_deform_conv_matches_reference():
    operands = [
        IMAGE,
        Initializer(generate_floats(6, 2, 3, 2)),
        generate_floats(2, 24, 4, 8),
        Initializer(generate_floats(6)),
        generate_floats(2, 12, 4, 8),
    ]
    options = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_node("DeformConv", operands, run_onnx_reference, **options)
