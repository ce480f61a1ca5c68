"""The experimental operators that ONNX removed in opset 10, and that ONNX Runtime still runs."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.frontends.onnx.operators.slicing import slice_
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Value, constant
from graphkiln.ops.arithmetic import cast, softplus, upcast
from graphkiln.ops.views import align_to_axis, narrow

operator("DynamicSlice")(slice_)


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return (x * beta).apply("tanh") * alpha


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return cast(softplus(upcast(x) * beta) * alpha, x.dtype)


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = (), node: Node) -> Value:
    if not bias:
        return x * scale
    node.guards.require_equal(x.shape[1], len(bias), "the input has {} channels, but bias has {} elements")
    return x * scale + align_to_axis(constant(list(bias), x.dtype), 1, x.rank)


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = (), node: Node) -> Value:
    """Import the Crop `node`, which crops `x` by `border`, (left, top, right, bottom), or to the extent `scale`.

    `scale` is the output's (height, width), and overrides right and bottom.
    """
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min((*border, *scale)) < 0:
        raise ShapeError(f"expected rank 4, 4 borders, 0 or 2 scales, all >= 0; got input={x}, {border=}, {scale=}")
    left, top, right, bottom = border
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        size = x.shape[axis]
        min_size = start + (scale[axis - 2] if scale else margin)
        node.guards.require_at_least(size, min_size, "input dimension is {}, but border and scale require {}")
        x = narrow(x, axis, start, scale[axis - 2] if scale else size - min_size)
    return x
