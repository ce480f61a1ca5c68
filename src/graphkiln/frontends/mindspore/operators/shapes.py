"""Operators that reshape, permute or repeat elements."""

from graphkiln.frontends.common.operands import (
    Integers,
    cast_to_int64_vector,
    convert_to_dims,
    fold_elements,
    resolve_length,
)
from graphkiln.frontends.common.squeeze import squeeze_unit_axes
from graphkiln.frontends.mindspore.conversions import Item, parse_enum_attribute
from graphkiln.frontends.mindspore.registry import Ints, Node, both, lite, mindir
from graphkiln.frontends.mindspore.windows import expand_ints
from graphkiln.ir import Dim, Value, dims
from graphkiln.ir.value import broadcast_shapes, broadcast_to
from graphkiln.ops import block_rearrangement, dynamic, views


@both("Reshape")
@mindir("View")
def reshape(x: Value, shape: Integers, *, node: Node) -> Value:
    target = fold_elements(shape, "shape")
    if node.is_lite:  # 0 copies the input dimension
        target = [x.shape[axis] if dim == 0 and x.size != 0 else dim for axis, dim in enumerate(target)]
    return dynamic.dynamic_reshape(x, cast_to_int64_vector(shape), target)


@both("Flatten")
def flatten(x: Value, axis: int = 1) -> Value:
    return views.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@mindir("FlattenExt")
def flatten_ext(x: Value, start_dim: int, end_dim: int) -> Value:
    first, last = (views.normalize_axis(axis, max(x.rank, 1)) for axis in (start_dim, end_dim))
    return views.reshape(x, (*x.shape[:first], dims.product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@both("Squeeze")
def squeeze(x: Value, axis: Ints) -> Value:
    """Remove the axes `axis` of `x`, except those whose dimension is provably not 1."""
    if not axis:
        return squeeze_unit_axes(x)
    return views.squeeze(x, [index for index in axis if not dims.is_never_equal(x.shape[index], 1)])


@both("ExpandDims")
@mindir("ExpandDimsView")
@lite("Unsqueeze")
def unsqueeze(x: Value, axis: Ints) -> Value:
    return views.unsqueeze(x, axis)


@mindir("Transpose", "TransposeView")
def transpose(x: Value, perm: Ints) -> Value:
    return views.transpose(x, perm or range(x.rank)[::-1])


@lite("Transpose")
def import_lite_transpose(x: Value, perm: Ints) -> Value:
    """Permute `x` by `perm`. The converter writes layout changes with a rank-4 `perm`, even if `x` has a lower rank."""
    if len(perm) == 4 and x.rank < 4:
        return views.transpose(x, (0, 2, 1)) if x.rank == 3 else x
    return transpose(x, perm)


@mindir("TransposeExt", "TransposeExtView")
def swap_axes(x: Value, first: int, second: int) -> Value:
    perm = list(range(x.rank))
    perm[first], perm[second] = perm[second], perm[first]
    return views.transpose(x, perm)


@both("BroadcastTo")
@mindir("BroadcastToView", "DynamicBroadcastTo")
def import_broadcast_to(x: Value, shape: Integers, *, node: Node) -> Value:
    """Broadcast `x` to `shape`, in which -1 keeps a dimension, as does 1 if `node` is a Lite node.

    Lite imports ONNX Expand as this operator.
    """
    requested = convert_to_dims(shape, "shape")
    target = tuple(x.shape[axis] if dim == -1 else dim for axis, dim in enumerate(requested, -len(requested)))
    return broadcast_to(x, broadcast_shapes(x.shape, target) if node.is_lite else target)


@mindir("Tile")
def tile(x: Value, multiples: Integers) -> Value:
    counts = convert_to_dims(multiples, "multiples")
    rank = max(x.rank, len(counts))
    return views.tile(views.unsqueeze(x, range(rank - x.rank)), [*[1] * (rank - len(counts)), *counts])


@lite("TileFusion")
def tile_fusion(x: Value, multiples: Integers, *, dims: Ints) -> Value:
    """Tile `x` by `multiples`. Models converted from Caffe list the repeated axes in `dims`."""
    if len(dims) != resolve_length(multiples, "multiples") or len(dims) > x.rank:
        return tile(x, multiples)
    counts: list[Dim] = [1] * x.rank
    for axis, count in zip(dims, convert_to_dims(multiples, "multiples"), strict=True):
        counts[axis] = count
    return views.tile(x, counts)


@both("ReverseV2")
def reverse_v2(x: Value, axis: Ints) -> Value:
    return views.flip(x, views.normalize_axes(axis, x.rank))


@mindir("Meshgrid")
def meshgrid(vectors: Item, indexing: Item) -> tuple[Value, ...]:
    axes = list(range(rank := len(vectors)))
    if parse_enum_attribute("indexing", indexing, ("ij", "xy")) == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(broadcast_to(views.align_to_axis(x, axis, rank), shape) for x, axis in zip(vectors, axes, strict=True))


@mindir("ChannelShuffle")
def channel_shuffle(x: Value, group: int) -> Value:
    batch, channels, *spatial = x.shape
    return views.reshape(views.move_axis(views.reshape(x, (batch, group, channels // group, *spatial)), 1, 2), x.shape)


@both("DepthToSpace", channels_first=True)
def depth_to_space(x: Value, block_size: int, mode: str = "") -> Value:
    return block_rearrangement.depth_to_space(x, block_size, channels_outermost=mode == "CRD")


@both("SpaceToDepth", channels_first=True)
def space_to_depth(x: Value, block_size: int) -> Value:
    return block_rearrangement.space_to_depth(x, block_size)


@both("SpaceToBatchND", channels_first=True)
@lite("SpaceToBatch", channels_first=True)
def space_to_batch(x: Value, block_shape: Ints, paddings: Ints) -> Value:
    padded = views.pad(x, paddings[::2], paddings[1::2])
    return block_rearrangement.space_to_batch(padded, expand_ints(block_shape, x.rank - 2, "block_shape"))


@both("BatchToSpaceND", channels_first=True)
@lite("BatchToSpace", channels_first=True)
def batch_to_space(x: Value, block_shape: Ints, crops: Ints) -> Value:
    uncropped = block_rearrangement.batch_to_space(x, expand_ints(block_shape, x.rank - 2, "block_shape"))
    return views.pad(uncropped, [-amount for amount in crops[::2]], [-amount for amount in crops[1::2]])
