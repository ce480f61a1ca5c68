"""Resizing and grid sampling operators."""

from collections.abc import Sequence
from typing import Any

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import Integers, convert_to_dims, require_constant
from graphkiln.frontends.common.tensorflow_ops import get_resize_alignment
from graphkiln.frontends.mindspore.conversions import Item, parse_enum_attribute
from graphkiln.frontends.mindspore.registry import Node, lite, mindir
from graphkiln.ir import Dim, Value, constant, dtypes
from graphkiln.ops.interpolation import InterpolationFilter
from graphkiln.ops.resize import Alignment, AxisResize, ResizeMethod, Rounding, resize, scale_axis
from graphkiln.ops.sampling import PaddingMode, grid_sample

_ALIGNMENTS = {
    "asymmetric": Alignment.ASYMMETRIC, "align_corners": Alignment.CORNERS, "half_pixel": Alignment.HALF_PIXEL,
}  # fmt: skip
_PADDING_MODES = {"zeros": PaddingMode.ZEROS, "border": PaddingMode.NEAREST, "reflection": PaddingMode.MIRROR}
_LINEAR = InterpolationFilter()


def _parse_alignment(mode: Item) -> Alignment:
    return _ALIGNMENTS[parse_enum_attribute("coordinate_transformation_mode", mode, list(_ALIGNMENTS))]


def _resize_nd(x: Value, output_dims: Sequence[Dim], method: ResizeMethod) -> Value:
    if len(output_dims) != x.rank - 2:
        raise ShapeError(f"size must have one element for each of {x.rank - 2} spatial axes, got {output_dims}")
    return resize(x, {axis: AxisResize(dim, dim, x.shape[axis]) for axis, dim in enumerate(output_dims, 2)}, method)


@mindir("ResizeNearestNeighbor", "ResizeNearestNeighborV2", channels_first=True)
def resize_nearest_neighbor(x: Value, size: Integers, align_corners: bool, half_pixel_centers: bool = False) -> Value:
    method = ResizeMethod(Rounding.DOWN, Alignment.TF_HALF_PIXEL if half_pixel_centers else Alignment.ASYMMETRIC)
    method = ResizeMethod(Rounding.HALF_UP, Alignment.CORNERS) if align_corners else method
    return _resize_nd(x, convert_to_dims(size, "size"), method)


@mindir("ResizeBilinear", "ResizeBilinearV2", "ResizeBicubic")
def resize_2d(x: Value, size: Integers, align_corners: bool, half_pixel_centers: bool = False, *, node: Node) -> Value:
    """Resize `x` to `size` with the linear or cubic filter of `node`, using `align_corners` and `half_pixel_centers`.

    As in TensorFlow, `half_pixel_centers` changes the cubic coefficient and excludes the taps outside the image.
    """
    is_cubic, alignment = node.op_type == "ResizeBicubic", get_resize_alignment(align_corners, half_pixel_centers)
    interpolation = InterpolationFilter(-0.5 if half_pixel_centers else -0.75) if is_cubic else _LINEAR
    method = ResizeMethod(interpolation, alignment, exclude_outside=is_cubic and half_pixel_centers)
    return _resize_nd(x, convert_to_dims(size, "size"), method)


@mindir("ResizeLinear1D")
def resize_linear_1d(x: Value, size: Integers, coordinate_transformation_mode: Item) -> Value:
    return _resize_nd(
        x, convert_to_dims(size, "size"), ResizeMethod(_LINEAR, _parse_alignment(coordinate_transformation_mode))
    )


@mindir("UpsampleNearest1D", "UpsampleNearest2D", "UpsampleNearest3D")
@mindir("UpsampleLinear1D", "UpsampleBilinear2D", "UpsampleTrilinear3D")
def upsample(x: Value, output_size: Integers | None, scales: Item, align_corners: bool = False, *, node: Node) -> Value:
    linear_method = ResizeMethod(_LINEAR, Alignment.CORNERS if align_corners else Alignment.HALF_PIXEL)
    method = ResizeMethod(Rounding.DOWN, Alignment.ASYMMETRIC) if "Nearest" in node.op_type else linear_method
    if output_size is not None and (output_dims := convert_to_dims(output_size, "output_size")):
        return _resize_nd(x, output_dims, method)
    axes = {axis: scale_axis(x.shape[axis], constant(scale, dtypes.FLOAT32)) for axis, scale in enumerate(scales, 2)}
    return resize(x, axes, method)


@lite("Resize", channels_first=True)
def import_lite_resize(
    x: Value,
    size: Value | None = None,
    *,
    method: int,
    new_height: int,
    new_width: int,
    coordinate_transform_mode: int,
    cubic_coeff: float,
) -> Value:
    """Resize `x` to `size` or `new_height` x `new_width` with `method`, `coordinate_transform_mode` and `cubic_coeff`.

    Lite's kernels ignore the node's other attributes.
    """
    alignment = _parse_alignment(coordinate_transform_mode)
    rounding = Rounding.HALF_UP if alignment is Alignment.CORNERS else Rounding.DOWN
    filters: dict[str, Any] = {"linear": _LINEAR, "nearest": rounding, "cubic": InterpolationFilter(cubic_coeff)}
    output_dims = [new_height, new_width] if size is None else _compute_output_dims(x, size)
    interpolation = filters[parse_enum_attribute("method", method, list(filters))]
    return _resize_nd(x, output_dims, ResizeMethod(interpolation, alignment))


def _compute_output_dims(x: Value, size: Value) -> list[Dim]:
    """Return the spatial output dimensions that the operand `size` specifies for `x`.

    `size` holds dimensions or float scales, for all NHWC axes or only the spatial ones, or Caffe's single zoom factor.
    """
    spatial_axes = slice(1, 3) if size.size == 4 else slice(None)
    if dtypes.is_float(size.dtype):
        scales = require_constant(size, "scales").ravel()[spatial_axes]
        doubled = (scale_axis(2 * dim, constant(scale)).size for dim, scale in zip(x.shape[2:], scales, strict=True))
        return [(dim + 1) // 2 for dim in doubled]  # rounds to the nearest integer
    values = convert_to_dims(size, "size")[spatial_axes]
    return [(dim - 1) * values[0] + 1 for dim in x.shape[2:]] if len(values) == 1 else values


@mindir("GridSampler2D")
def grid_sampler_2d(x: Value, grid: Value, interpolation_mode: Item, padding_mode: Item, align_corners: bool) -> Value:
    is_bilinear = parse_enum_attribute("interpolation_mode", interpolation_mode, ("bilinear", "nearest")) == "bilinear"
    padding = _PADDING_MODES[parse_enum_attribute("padding_mode", padding_mode, list(_PADDING_MODES))]
    return grid_sample(x, grid, _LINEAR if is_bilinear else None, padding, align_corners)
