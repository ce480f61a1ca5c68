"""Image resizing operators."""

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.tensorflow_ops import get_resize_alignment
from graphkiln.frontends.tflite.operands import read_dims
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import Dim, Iota, Value, constant, dims
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.ops.arithmetic import cast, minimum, round_half_away
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter, sum_values
from graphkiln.ops.resize import AxisResize, ResizeMethod, resize
from graphkiln.ops.views import align_to_axis, repeat

#: The fixed-point units per pixel in LiteRT's int16 bilinear kernel.
_FIXED_POINT_SCALE = 1024


def _read_output_dims(x: Value, size: Value, node: Node) -> dict[int, Dim]:
    """Return the height and width in `size` by axis, guarding in `node` that they and those of `x` are nonzero."""
    if x.rank != 4:
        raise ShapeError(f"{node.op_type} requires an input of rank 4, got rank {x.rank}")
    output_dims = dict(zip((1, 2), read_dims(size, "size", low=1), strict=True))
    for axis, dim in output_dims.items():
        message = "resize requires nonzero dimensions, got input dimension {} and size {}"
        node.guards.require_at_least(dims.minimum(x.shape[axis], dim), 1, message, x.shape[axis], dim)
    return output_dims


@operator("RESIZE_BILINEAR", mode=QuantMode.OUTPUT_SCALE)
def resize_bilinear(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False, node: Node
) -> Value:
    output_dims = _read_output_dims(x, size, node)
    if node.dtype == np.int16:
        for axis, dim in output_dims.items():
            x = _resize_fixed_point(x, axis, dim, align_corners, half_pixel_centers)
        return x
    method = ResizeMethod(InterpolationFilter(), get_resize_alignment(align_corners, half_pixel_centers))
    return resize(x, {axis: AxisResize(dim, dim, x.shape[axis]) for axis, dim in output_dims.items()}, method)


def _resize_fixed_point(x: Value, axis: int, output_dim: Dim, align_corners: bool, half_pixel_centers: bool) -> Value:
    """Linearly resize `axis` of `x` to `output_dim` in fixed point, with `align_corners` and `half_pixel_centers`.

    The coordinates are those of LiteRT's int16 kernel. Rounding the coordinates to 1/1024 of a pixel changes a result
    by hundreds of quantization steps.
    """
    input_dim, inset = x.shape[axis], dims.is_less(1, output_dim) if align_corners else 0
    stride = dims.floordiv(_FIXED_POINT_SCALE * (input_dim - inset) + (output_dim - inset) // 2, output_dim - inset)
    offset = stride // 2 - _FIXED_POINT_SCALE // 2 if half_pixel_centers else 0
    coordinates = cast(Iota(output_dim)() * stride + offset, FLOAT32) * (1 / _FIXED_POINT_SCALE)
    return sum_values(
        gather(x, [tap.clamp_index(input_dim).source_index], axis) * align_to_axis(tap.weight, axis, x.rank)
        for tap in InterpolationFilter().compute_taps(coordinates)
    )


@operator("RESIZE_NEAREST_NEIGHBOR", mode=QuantMode.MOVEMENT)
def resize_nearest_neighbor(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False, node: Node
) -> Value:
    """Resize the input `x` of `node` to `size` by nearest neighbor, with `align_corners` and `half_pixel_centers`.

    The scale is a float32, as in LiteRT. Its rounding determines the source pixel at integer coordinates.
    """
    for axis, output_dim in _read_output_dims(x, size, node).items():
        input_dim = x.shape[axis]
        factor = AxisResize(output_dim, output_dim, input_dim).integer_factor
        if factor and not align_corners and (half_pixel_centers or factor.bit_count() == 1):
            x = repeat(x, axis, factor)
            continue
        inset = dims.is_less(1, output_dim) if align_corners else 0
        scale = constant(input_dim - inset, FLOAT32) / constant(output_dim - inset, FLOAT32)
        coordinates = (Iota(output_dim, FLOAT32)() + 0.5 * half_pixel_centers) * scale
        indices = cast(round_half_away(coordinates) if align_corners else coordinates, INT32)
        x = gather(x, [minimum(indices, input_dim - 1)], axis)
    return x
