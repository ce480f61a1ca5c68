"""Slice, split, concatenation and padding operators."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import slices, tensorflow_ops
from graphkiln.frontends.common.operands import (
    Integers,
    convert_to_dim,
    convert_to_dims,
    require_constant_ints,
    resolve_length,
)
from graphkiln.frontends.mindspore.conversions import Item, flatten_item, parse_enum_attribute, promote_types
from graphkiln.frontends.mindspore.registry import Ints, Node, both, lite, mindir
from graphkiln.ir import Dim, Value, dims
from graphkiln.ops import padding, views
from graphkiln.ops.arithmetic import cast

_INDEX_MAPPINGS = {
    "constant": None,
    "reflect": padding.reflect_indices,
    "symmetric": padding.mirror_indices,
    "edge": padding.clamp_indices,
    "circular": padding.wrap_indices,
}


@mindir("StridedSlice")
def strided_slice(
    x: Value,
    begin: Integers,
    end: Integers,
    strides: Integers,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    *,
    node: Node,
) -> Value:
    masks = slices.SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return slices.strided_slice(x, begin, end, strides, masks, node)


@lite("StridedSlice")
def import_lite_strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    *operands: Value,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    node: Node,
) -> Value:
    """Slice `x` from `begin` to `end` with the strides in `operands` and the five bit masks of `node`.

    The masks are `begin_mask`, `end_mask`, `ellipsis_mask`, `new_axis_mask` and `shrink_axis_mask`. For an ONNX Slice,
    `operands` holds the axes and the steps.
    """
    if len(operands) == 2:
        axes = require_constant_ints(operands[0], "axes") or range(resolve_length(begin, "begin"))
        return slices.slice_axes(x, axes, begin, end, operands[1], node)
    (strides,) = operands
    masks = slices.SliceMasks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return slices.strided_slice(x, begin, end, strides, masks, node)


@mindir("Slice")
@lite("SliceFusion")
def import_slice(x: Value, begin: Integers, size: Integers, *, axes: Ints | None = None, node: Node) -> Value:
    starts, counts = convert_to_dims(begin, "begin"), convert_to_dims(size, "size")
    for axis, start, count in zip(axes or range(len(starts)), starts, counts, strict=True):
        x = tensorflow_ops.slice_by_size(x, axis, start, count, node)
    return x


@mindir("Narrow", "NarrowView")
def narrow(x: Value, axis: int, start: Value, length: Value, *, node: Node) -> Value:
    begin = convert_to_dim(start, "start")
    begin += x.shape[axis] * dims.is_less(begin, 0)
    return tensorflow_ops.slice_by_size(x, axis, begin, convert_to_dim(length, "length"), node)


@mindir("SliceExt", "SliceExtView")
def slice_ext(x: Value, axis: int, start: Value, end: Value, step: Value, *, node: Node) -> Value:
    return slices.slice_axes(x, [axis], start, end, step, node)


@lite("Crop")
def crop(x: Value, reference: Value, *, axis: int, offsets: Ints, node: Node) -> Value:
    first_axis = views.normalize_axis(axis, x.rank)
    for index, offset in enumerate(offsets * (x.rank - first_axis) if len(offsets) == 1 else offsets, first_axis):
        x = tensorflow_ops.slice_by_size(x, index, offset, reference.shape[index], node)
    return x


@mindir("Concat")
def concat(tensors: Item, axis: int) -> Value:
    return views.concat(promote_types(*tensors), axis)


@mindir("Stack", "StackExt")
def stack(tensors: Item, axis: int) -> Value:
    return views.stack(promote_types(*tensors), axis)


@lite("Concat", "Stack")
def import_lite_concat_or_stack(*tensors: Value, axis: int, node: Node) -> Value:
    return stack(tensors, axis) if node.op_type == "Stack" else concat([x for x in tensors if x.shape != (0,)], axis)


@both("Unstack")
def unstack(x: Value, axis: int, *, node: Node) -> tuple[Value, ...]:
    return tuple(tensorflow_ops.unstack(x, axis, len(node.output_dtypes), node))


@mindir("Split")
def split(x: Value, axis: int, output_num: Item, *, node: Node) -> tuple[Value, ...]:
    part_count = len(node.output_dtypes)
    return tuple(views.split_axis(x, axis, [x.shape[axis] // part_count] * part_count, node.guards))


@mindir("SplitWithSize", "SplitWithSizeView")
def split_with_size(x: Value, size_splits: Integers, axis: int, *, node: Node) -> tuple[Value, ...]:
    return tuple(tensorflow_ops.split_by_sizes(x, convert_to_dims(size_splits, "size_splits"), axis, node))


def _split_into_chunks(x: Value, axis: int, chunk_size: Dim, node: Node) -> tuple[Value, ...]:
    """Split `x` along `axis` into one chunk of `chunk_size` per output of `node`. The last takes the remainder."""
    sizes = [chunk_size] * (len(node.output_dtypes) - 1)
    return tuple(views.split_axis(x, axis, [*sizes, x.shape[axis] - dims.sum_dims(sizes)], node.guards))


@mindir("SplitTensor", "SplitTensorView")
def split_tensor(x: Value, split_size: Value, axis: int, *, node: Node) -> tuple[Value, ...]:
    return _split_into_chunks(x, axis, convert_to_dim(split_size, "split_size"), node)


@mindir("Chunk", "ChunkView")
def chunk(x: Value, chunks: int, axis: int, *, node: Node) -> tuple[Value, ...]:
    return _split_into_chunks(x, axis, dims.ceildiv(x.shape[axis], chunks), node)


@lite("Split")
def import_lite_split(x: Value, size_splits: Integers, *, axis: int, node: Node) -> tuple[Value, ...]:
    if isinstance(size_splits, Value) or any(size_splits):
        return split_with_size(x, size_splits, axis, node=node)
    return chunk(x, len(node.output_dtypes), axis, node=node)


def _apply_padding(x: Value, pads: Sequence[Dim], mode: Item, fill: Value | None) -> Value:
    """Pad `x` by `pads` in `mode`, with the value `fill` in constant mode.

    `pads` holds a (before, after) pair for each of the trailing axes.
    """
    if len(pads) % 2 or len(pads) > 2 * x.rank:
        raise ShapeError(f"paddings must hold one pair for each of at most {x.rank} axes, got {len(pads)} values")
    pads = [*[0] * (2 * x.rank - len(pads)), *pads]
    if map_indices := _INDEX_MAPPINGS[parse_enum_attribute("mode", mode, list(_INDEX_MAPPINGS))]:
        return padding.pad_by_indexing(x, pads[::2], pads[1::2], map_indices)
    return views.pad(x, pads[::2], pads[1::2], 0 if fill is None else cast(fill, x.dtype))


def _read_paddings(paddings: Integers) -> list[Dim]:
    return convert_to_dims(paddings, "paddings", low=-dims.MAX_SIZE)


@mindir("Pad", "MirrorPad")
def pad(x: Value, paddings: Integers, mode: Item = "constant") -> Value:
    return _apply_padding(x, _read_paddings(paddings), mode, None)


@mindir("PadV3", "ConstantPadND")
def pad_v3(
    x: Value,
    paddings: Integers,
    fill: Value | None = None,
    *,
    mode: Item = "constant",
    paddings_contiguous: bool = True,
) -> Value:
    """Pad `x` in `mode` with `fill` by `paddings`, which holds pairs if `paddings_contiguous`.

    `paddings` starts at the last axis. If `paddings_contiguous` is false, all leading amounts precede all trailing
    amounts.
    """
    amounts = _read_paddings(paddings)
    rank = len(amounts) // 2
    before, after = (amounts[::2], amounts[1::2]) if paddings_contiguous else (amounts[:rank], amounts[rank:])
    return _apply_padding(x, flatten_item(tuple(zip(before, after, strict=True))[::-1]), mode, fill)


@lite("PadFusion")
def pad_fusion(x: Value, paddings: Integers, constant_value: Value, *, padding_mode: int) -> Value:
    mode = parse_enum_attribute("padding_mode", padding_mode, list(_INDEX_MAPPINGS)[:3])
    return _apply_padding(x, _read_paddings(paddings), mode, constant_value)
