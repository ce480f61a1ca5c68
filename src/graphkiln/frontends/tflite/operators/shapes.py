"""Operators that query a shape, or reshape, permute or repeat elements."""

from collections.abc import Sequence

from graphkiln.frontends.common import tensorflow_ops
from graphkiln.frontends.common.operands import fold_elements, is_constant_operand, require_constant_ints
from graphkiln.frontends.common.squeeze import squeeze_unit_axes
from graphkiln.frontends.tflite import operands
from graphkiln.frontends.tflite.operands import move_channels_first, move_channels_last, read_dims
from graphkiln.frontends.tflite.quantization import get_zero_value
from graphkiln.frontends.tflite.registry import Complex, Node, QuantMode, operator
from graphkiln.ir import Value, constant, dtypes
from graphkiln.ir.value import broadcast_shapes, broadcast_to
from graphkiln.ops import dynamic, views
from graphkiln.ops.block_rearrangement import batch_to_space, depth_to_space, space_to_batch, space_to_depth


@operator("SHAPE", mode=QuantMode.RAW, accepts_complex=True)
def import_shape(x: Value | Complex, *, node: Node) -> Value:
    return constant((x.real if isinstance(x, Complex) else x).shape, node.dtype)


@operator("RANK", mode=QuantMode.RAW)
def import_rank(x: Value) -> Value:
    return constant(x.rank, dtypes.INT32)


@operator("RESHAPE", mode=QuantMode.MOVEMENT)
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    if shape is None or shape.rank != 1 or not dtypes.is_integer(shape.dtype):
        static_shape = require_constant_ints(new_shape, "new_shape")
        return views.reshape(x, [] if static_shape == [0] else static_shape)  # old converters wrote a scalar as [0]
    shape = operands.promote_to_int64(shape)
    return dynamic.dynamic_reshape(x, shape, fold_elements(shape, "shape"))


@operator("SQUEEZE", mode=QuantMode.MOVEMENT)
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    axes = require_constant_ints(squeeze_dims, "squeeze_dims")
    return views.squeeze(x, axes) if axes else squeeze_unit_axes(x)


@operator("EXPAND_DIMS", mode=QuantMode.MOVEMENT)
def expand_dims(x: Value, axis: Value) -> Value:
    if is_constant_operand(axis):
        return views.unsqueeze(x, require_constant_ints(axis, "axis"))
    return dynamic.dynamic_unsqueeze(x, axis)


@operator("TRANSPOSE", mode=QuantMode.MOVEMENT)
def transpose(x: Value, perm: Value) -> Value:
    return views.transpose(x, require_constant_ints(perm, "perm"))


@operator("REVERSE_V2", mode=QuantMode.MOVEMENT)
def reverse_v2(x: Value, axes: Value) -> Value:
    return views.flip(x, views.normalize_axes(require_constant_ints(axes, "axes"), x.rank))


@operator("TILE", mode=QuantMode.MOVEMENT)
def tile(x: Value, multiples: Value) -> Value:
    return views.tile(x, read_dims(multiples, "multiples"))


@operator("BROADCAST_TO", mode=QuantMode.MOVEMENT)
def import_broadcast_to(x: Value, shape: Value) -> Value:
    return broadcast_to(x, read_dims(shape, "shape"))


@operator("BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value, *, node: Node) -> Value:
    shapes = [tuple(read_dims(shape, "shape")) for shape in (a, b)]
    result = broadcast_shapes(*shapes)
    for shape in shapes:
        node.guards.extend(broadcast_to(broadcast_to(constant(False), shape), result).guards)
    return constant(result, a.dtype)


@operator("PACK", mode=QuantMode.MOVEMENT)
def pack(*inputs: Value, axis: int = 0) -> Value:
    return views.stack(inputs, axis)


@operator("UNPACK", mode=QuantMode.MOVEMENT)
def unpack(x: Value, *, axis: int = 0, node: Node) -> list[Value]:
    return tensorflow_ops.unstack(x, axis, len(node.outputs), node)


@operator("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", mode=QuantMode.MOVEMENT)
def rearrange_blocks(x: Value, *, block_size: int, node: Node) -> Value:
    rearrange = space_to_depth if node.op_type == "SPACE_TO_DEPTH" else depth_to_space
    return move_channels_last(rearrange(move_channels_first(x), block_size))


@operator("SPACE_TO_BATCH_ND", mode=QuantMode.MOVEMENT)
def space_to_batch_nd(x: Value, block_shape: Value, paddings: Value, *, node: Node) -> Value:
    before, after = operands.read_paddings(paddings, x.rank - 2, node.guards)
    padded = views.pad(move_channels_first(x), before, after, get_zero_value(x, node.outputs[0]))
    return move_channels_last(space_to_batch(padded, require_constant_ints(block_shape, "block_shape")))


@operator("BATCH_TO_SPACE_ND", mode=QuantMode.MOVEMENT)
def batch_to_space_nd(x: Value, block_shape: Value, crops: Value, *, node: Node) -> Value:
    x = batch_to_space(move_channels_first(x), require_constant_ints(block_shape, "block_shape"))
    for axis, crop in enumerate(zip(*operands.read_paddings(crops, x.rank - 2, node.guards), strict=True), 2):
        x = views.narrow(x, axis, crop[0], x.shape[axis] - crop[0] - crop[1])
    return move_channels_last(x)
