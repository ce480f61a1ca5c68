"""Tests of convolution, matmul, pooling, resizing and detection operators, compared with LiteRT."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from tflite_frontend.model_builder import (
    RELU,
    RELU6,
    SAME,
    VALID,
    SubgraphBuilder,
    compare_with_litert,
    generate_normal,
)

import graphkiln

parametrize_padding = pytest.mark.parametrize("padding", [SAME, VALID])


@parametrize_padding
@pytest.mark.parametrize("dynamic_axes", [(), (0, 1, 2)])
def test_convolution_and_pooling_match_litert(padding, dynamic_axes):
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(2, 9, 8, 4), dynamic_axes=dynamic_axes)
    strided = {"padding": padding, "stride_h": 2, "stride_w": 3}
    dilated = {"padding": padding, "stride_h": 1, "stride_w": 1, "dilation_h_factor": 3, "dilation_w_factor": 2}
    pools = ["MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"]
    compare_with_litert(
        net,
        net.add_op(
            "CONV_2D",
            x,
            generate_normal(5, 2, 3, 4),
            generate_normal(5),
            options="Conv2D",
            fused_activation_function=RELU6,
            **strided,
        ),
        net.add_op("CONV_2D", x, generate_normal(6, 2, 3, 2), generate_normal(6), options="Conv2D", **dilated),
        net.add_op(
            "DEPTHWISE_CONV_2D",
            x,
            generate_normal(1, 3, 2, 8),
            generate_normal(8),
            options="DepthwiseConv2D",
            depth_multiplier=2,
            **dilated,
        ),
        net.add_op(
            "DEPTHWISE_CONV_2D",
            x,
            generate_normal(1, 3, 3, 4),
            generate_normal(4),
            options="DepthwiseConv2D",
            depth_multiplier=1,
            **strided,
        ),
        [net.add_op(name, x, options="Pool2D", filter_height=4, filter_width=3, **strided) for name in pools],
    )


@pytest.mark.parametrize(("padding", "sizes"), [(SAME, [[8, 9], [7, 7]]), (VALID, [[9, 8], [10, 9]])])
def test_transpose_conv_matches_litert(padding, sizes):
    net = SubgraphBuilder()
    x, weights = net.add_input(generate_normal(2, 4, 3, 5)), generate_normal(6, 3, 2, 5)
    options = {"options": "TransposeConv", "padding": padding, "stride_h": 2, "stride_w": 3}
    compare_with_litert(
        net,
        net.add_op(
            "TRANSPOSE_CONV",
            [2, *sizes[0], 6],
            weights,
            x,
            generate_normal(6),
            fused_activation_function=RELU,
            **options,
        ),
        net.add_op("TRANSPOSE_CONV", [2, *sizes[1], 6], weights, x, **options),
        net.add_op("TRANSPOSE_CONV", net.add_input(np.int32([2, *sizes[1], 6])), weights, x, **options),
    )


@pytest.mark.parametrize(("padding", "output_dims"), [(SAME, [8, 5, 6]), (VALID, [8, 7, 7])])
def test_conv_3d_matches_litert(padding, output_dims):
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(1, 4, 5, 3, 2))
    options = {"options": "Conv3D", "padding": padding, "stride_d": 2, "stride_h": 1, "stride_w": 2}
    compare_with_litert(
        net,
        net.add_op("CONV_3D", x, generate_normal(2, 2, 3, 2, 4), generate_normal(4), dilation_h_factor=2, **options),
        net.add_op(
            "CONV_3D_TRANSPOSE",
            [1, *output_dims, 4],
            generate_normal(2, 2, 3, 4, 2),
            x,
            generate_normal(4),
            dilation_h_factor=2,
            **options,
        ),
    )


def test_matmul_operators_match_litert():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(2, 3, 8))
    compare_with_litert(
        net,
        net.add_op(
            "FULLY_CONNECTED",
            x,
            generate_normal(5, 12),
            generate_normal(5),
            options="FullyConnected",
            fused_activation_function=RELU,
        ),
        net.add_op(
            "FULLY_CONNECTED",
            x,
            net.add_input(generate_normal(5, 8)),
            None,
            options="FullyConnected",
            keep_num_dims=True,
        ),
        net.add_op("BATCH_MATMUL", x, net.add_input(generate_normal(4, 1, 5, 8)), options="BatchMatMul", adj_y=True),
        net.add_op("BATCH_MATMUL", x, generate_normal(3, 2), options="BatchMatMul", adj_x=True),
    )


@pytest.mark.parametrize("flags", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
def test_resize_matches_litert(flags):
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(1, 4, 6, 2))
    # With a factor of 41, float32 coordinates round to just below an integer.
    sizes = [[8, 18], [164, 1], net.add_input(np.int32([3, 14]))]
    compare_with_litert(
        net,
        [net.add_op("RESIZE_BILINEAR", x, size, options="ResizeBilinear", **flags) for size in sizes],
        [net.add_op("RESIZE_NEAREST_NEIGHBOR", x, size, options="ResizeNearestNeighbor", **flags) for size in sizes],
    )


def test_space_to_depth_and_batch_match_litert():
    net = SubgraphBuilder()
    x = net.add_input(generate_normal(6, 4, 2, 8))
    compare_with_litert(
        net,
        net.add_op("SPACE_TO_DEPTH", x, options="SpaceToDepth", block_size=2),
        net.add_op("DEPTH_TO_SPACE", x, options="DepthToSpace", block_size=2),
        net.add_op("SPACE_TO_BATCH_ND", x, [3, 2], [[2, 0], [1, 1]]),
        net.add_op("SPACE_TO_BATCH_ND", net.add_input(generate_normal(2, 5, 3)), [2], [[0, 1]]),
        net.add_op("BATCH_TO_SPACE_ND", x, [3, 2], [[2, 0], [1, 1]]),
    )


@pytest.mark.parametrize(("padding", "output_dims"), [(1, (8, 9)), (2, (9, 10))])
def test_mediapipe_transpose_conv_matches_litert(padding, output_dims):
    net = SubgraphBuilder()
    x, out = net.add_input(generate_normal(1, 4, 3, 5)), net.add_tensor(shape=(1, *output_dims, 2))
    net.add_op(
        "Convolution2DTransposeBias",
        x,
        generate_normal(2, 3, 4, 5),
        generate_normal(2),
        custom=struct.pack("<3i", padding, 3, 2),
        out=out,
    )
    compare_with_litert(net, out, use_delegates=True)


def test_mediapipe_pooling_and_unpooling_match_litert():
    net, options = SubgraphBuilder(), struct.pack("<10i", 2, 2, 2, 2, 2, *[0] * 5)
    pooled, indices, unpooled = (net.add_tensor(shape=shape) for shape in [(1, 2, 3, 5), (1, 2, 3, 5), (1, 4, 6, 5)])
    net.add_op(
        "MaxPoolingWithArgmax2D", net.add_input(generate_normal(1, 4, 6, 5)), custom=options, out=[pooled, indices]
    )
    net.add_op("MaxUnpooling2D", pooled, indices, custom=options, out=unpooled)
    compare_with_litert(net, pooled, unpooled, use_delegates=True)


def test_nhwc_model_compiles_without_transpose_kernels():
    net, options = (
        SubgraphBuilder(),
        {"padding": VALID, "stride_h": 1, "stride_w": 1, "fused_activation_function": RELU6},
    )
    x = net.add_op(
        "CONV_2D",
        net.add_input(generate_normal(1, 9, 9, 16)),
        generate_normal(32, 1, 1, 16),
        generate_normal(32),
        options="Conv2D",
        **options,
    )
    x = net.add_op("PAD", x, [[0, 0], [1, 0], [0, 1], [0, 0]])
    x = net.add_op(
        "DEPTHWISE_CONV_2D", x, generate_normal(1, 3, 3, 32), generate_normal(32), options="DepthwiseConv2D", **options
    )
    x = net.add_op("CONV_2D", x, generate_normal(16, 1, 1, 32), generate_normal(16), options="Conv2D", **options)
    assert [kernel.kind for kernel in graphkiln.load(net.set_outputs(x).serialize_model()).kernels] == [
        "conv",
        "depthwise",
        "conv",
    ]


@pytest.mark.parametrize("score_threshold", [0.0, 9.0])
def test_non_max_suppression_matches_litert(score_threshold):
    net, corners = SubgraphBuilder(), generate_normal(20, 2) * 0.4
    # The IoU of the last two boxes equals the threshold.
    boxes = net.add_input(np.vstack([np.hstack([corners, corners + 1]), np.float32([[8, 8, 9, 10], [8, 8, 9, 9]])]))
    operands = (boxes, net.add_input(np.append(generate_normal(20), np.float32([5, 4]))), 15, 0.5, score_threshold)
    compare_with_litert(
        net,
        net.add_op("NON_MAX_SUPPRESSION_V4", *operands, out=[np.int32] * 2),
        net.add_op("NON_MAX_SUPPRESSION_V5", *operands, 0.0, out=[np.int32, np.float32, np.int32]),
    )


@pytest.mark.parametrize(
    ("use_regular_nms", "classes_per_detection", "max_detections"),
    [(False, 1, 4), (False, 2, 3), (True, 1, 4), (True, 1, 30)],
)
def test_detection_postprocess_matches_litert(use_regular_nms, classes_per_detection, max_detections):
    options = {
        "max_detections": max_detections, "max_classes_per_detection": classes_per_detection,
        "detections_per_class": 3, "num_classes": 3, "use_regular_nms": use_regular_nms,
        "nms_score_threshold": 0.2, "nms_iou_threshold": 0.3,
        "y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0,
    }  # fmt: skip
    net, anchors = SubgraphBuilder(), np.hstack([generate_normal(25, 2) * 0.5, np.ones((25, 2), np.float32)])
    operands = net.add_input(generate_normal(1, 25, 4)), net.add_input(generate_normal(1, 25, 4, seed=1)), anchors
    outputs = net.add_op(
        "TFLite_Detection_PostProcess", *operands, custom=flexbuffers.Dumps(options), out=[np.float32] * 4
    )
    assert compare_with_litert(net, outputs)[3] > 2


@pytest.mark.parametrize(
    ("sigma", "iou_threshold", "score_threshold", "max_output_size"),
    [(0.25, 1.0, 0.3, 40), (0.5, 0.4, 0.0, 200), (0.5, 0.5, 9.0, 5), (0.5, 0.5, 0.0, 0), (0.0, 0.0, 0.0, 5)],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_soft_suppression_matches_litert(sigma, iou_threshold, score_threshold, max_output_size, is_dynamic):
    net, corners = SubgraphBuilder(), generate_normal(90, 2)
    boxes, scores = net.add_input(np.hstack([corners + 1, corners])), net.add_input(np.abs(generate_normal(90)))
    sigma = net.add_input(np.array(sigma, np.float32)) if is_dynamic else sigma
    operands = (boxes, scores, max_output_size, iou_threshold, score_threshold, sigma)
    compare_with_litert(net, net.add_op("NON_MAX_SUPPRESSION_V5", *operands, out=[np.int32, np.float32, np.int32]))
