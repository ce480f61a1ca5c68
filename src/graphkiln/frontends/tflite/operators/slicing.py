"""Slice, split, concatenation and padding operators."""

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import slices, tensorflow_ops
from graphkiln.frontends.tflite import operands
from graphkiln.frontends.tflite.operands import read_axis, read_dims, read_paddings
from graphkiln.frontends.tflite.quantization import get_zero_value
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import Value
from graphkiln.ops import padding, views
from graphkiln.ops.low_precision import is_integral


@operator("CONCATENATION", mode=QuantMode.MOVEMENT)
def concatenation(*inputs: Value, axis: int = 0, node: Node) -> Value:
    """Concatenate `inputs` along `axis`, requantizing them to the output parameters of `node`.

    This is the only data movement operator that requantizes its inputs.
    """
    parts, output_params = list(inputs), node.outputs[0].quantization
    for index, (x, tensor) in enumerate(zip(inputs, node.inputs, strict=True)):
        params = tensor.quantization if tensor and is_integral(x.dtype) else None
        if params and output_params and not params.is_equivalent(output_params):
            parts[index] = output_params.quantize(params.dequantize(x), x.dtype)
    return views.stack(parts, 0) if not inputs[0].rank and axis == 0 else views.concat(parts, axis)


@operator("SPLIT", mode=QuantMode.MOVEMENT)
def split(axis: Value, x: Value, *, node: Node) -> list[Value]:
    part_count = len(node.outputs)
    return views.split_axis(x, read_axis(axis), [x.shape[read_axis(axis)] // part_count] * part_count, node.guards)


@operator("SPLIT_V", mode=QuantMode.MOVEMENT)
def split_v(x: Value, size_splits: Value, axis: Value, *, node: Node) -> list[Value]:
    return tensorflow_ops.split_by_sizes(x, read_dims(size_splits, "size_splits", low=-1), read_axis(axis), node)


@operator("SLICE", mode=QuantMode.MOVEMENT)
def import_slice(x: Value, begin: Value, size: Value, *, node: Node) -> Value:
    starts, sizes = read_dims(begin, "begin"), read_dims(size, "size", low=-1)
    for axis, start, count in zip(range(x.rank), starts, sizes, strict=True):
        x = tensorflow_ops.slice_by_size(x, axis, start, count, node)
    return x


@operator("STRIDED_SLICE", mode=QuantMode.MOVEMENT)
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
    node: Node,
) -> Value:
    masks = slices.SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask, offset)
    begin, end, strides = map(operands.promote_to_int64, (begin, end, strides))
    return slices.strided_slice(x, begin, end, strides, masks, node)


@operator("PAD", "PADV2", mode=QuantMode.MOVEMENT)
def pad(x: Value, paddings: Value, constant_value: Value | None = None, *, node: Node) -> Value:
    before, after = read_paddings(paddings, x.rank, node.guards)
    fill = get_zero_value(x, node.outputs[0]) if constant_value is None else constant_value
    if x.rank < 4:
        return views.pad(x, before, after, fill)
    # Padding in NCHW leaves no transpose between the pad and a following convolution, so the two can be fused.
    before, after = ([amounts[0], amounts[-1], *amounts[1:-1]] for amounts in (before, after))
    return operands.move_channels_last(views.pad(operands.move_channels_first(x), before, after, fill))


@operator("MIRROR_PAD", mode=QuantMode.MOVEMENT)
def mirror_pad(x: Value, paddings: Value, *, mode: int = 0, node: Node) -> Value:
    if mode not in (0, 1):
        raise ShapeError(f"mode must be 0 (REFLECT) or 1 (SYMMETRIC), got {mode}")
    map_indices = padding.mirror_indices if mode else padding.reflect_indices
    return padding.pad_by_indexing(x, *read_paddings(paddings, x.rank, node.guards), map_indices)
