"""The vision operators: sampling at data-dependent coordinates, region pooling and non-maximum suppression."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.operators.convolution import parse_window
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator
from graphkiln.ir import Value, constant
from graphkiln.ops.detection import convert_centers_to_corners, suppress_overlaps
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter
from graphkiln.ops.roi_pooling import roi_align, roi_max_pool
from graphkiln.ops.sampling import PaddingMode, affine_grid, deformable_conv, grid_sample
from graphkiln.ops.views import align_to_axis, reshape, slice_axis

_LINEAR, _CUBIC = InterpolationFilter(), InterpolationFilter(-0.75)
_FILTERS = {"nearest": None, "linear": _LINEAR, "bilinear": _LINEAR, "cubic": _CUBIC, "bicubic": _CUBIC}
_PADDING_MODES = {"zeros": PaddingMode.ZEROS, "border": PaddingMode.NEAREST, "reflection": PaddingMode.MIRROR}


@operator("GridSample", since=16)
@operator("GridSample", domain=MICROSOFT)
def grid_sample_(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    border = parse_enum("padding_mode", padding_mode, _PADDING_MODES)
    return grid_sample(x, grid, parse_enum("mode", mode, _FILTERS), border, bool(align_corners))


@operator("AffineGrid", since=20)
def affine_grid_(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    if theta.rank != 3:
        raise ShapeError(f"theta must have rank 3, got {theta.rank}")
    return affine_grid(theta, tuple(operands.convert_to_dims(size, "size")[2:]), bool(align_corners))


@operator("DeformConv", since=19)
def deform_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = parse_window(x.shape[2:], weight.shape[2:], pads=pads, strides=strides, dilations=dilations)
    result = deformable_conv(x, weight, offsets, mask, window, group, offset_group)
    return result if bias is None else result + align_to_axis(bias, 1, x.rank)


@operator("RoiAlign", since=10)
def roi_align_(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: Node,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shifts = {"half_pixel": node.opset >= 16, "output_half_pixel": False}
    is_shifted = parse_enum("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    is_average = parse_enum("mode", mode.lower(), {"avg": True, "max": False})
    inputs = x, rois, batch_indices, (output_height, output_width)
    return roi_align(*inputs, scale=spatial_scale, samples=sampling_ratio, half_pixel=is_shifted, average=is_average)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    if len(pooled_shape) != 2:
        raise ShapeError(f"pooled_shape must have 2 elements, got {len(pooled_shape)}")
    batch_indices, boxes = gather(rois, [constant(0)], 1), slice_axis(rois, 1, 1, None)
    return roi_max_pool(x, boxes, batch_indices, (pooled_shape[0], pooled_shape[1]), spatial_scale)


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_boxes: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    limits = (max_boxes, iou_threshold, score_threshold)
    max_boxes, iou_threshold, score_threshold = (None if x is None or x.size == 0 else reshape(x, ()) for x in limits)
    corner_boxes = convert_centers_to_corners(boxes) if center_point_box else boxes
    return suppress_overlaps(corner_boxes, scores, max_boxes or constant(0), iou_threshold or 0.0, score_threshold)
