"""Gather, scatter and mask operators."""

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common import tensorflow_ops
from graphkiln.frontends.common.operands import Integers, convert_to_dims
from graphkiln.frontends.mindspore.conversions import Item, parse_enum_attribute
from graphkiln.frontends.mindspore.registry import Node, both, lite, mindir
from graphkiln.ir import Value
from graphkiln.ir.value import broadcast_shapes, broadcast_to
from graphkiln.ops import indexing, sorting
from graphkiln.ops.arithmetic import where
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather, scatter, take
from graphkiln.ops.views import reshape, unsqueeze

both("GatherNd")(tensorflow_ops.gather_nd)
both("ReverseSequence")(tensorflow_ops.reverse_sequence)
mindir("NonZero")(tensorflow_ops.nonzero)


@both("Gather")
def import_gather(x: Value, indices: Value, axis: int, batch_dims: int = 0, *, node: Node) -> Value:
    return tensorflow_ops.gather(x, indices, axis, batch_dims, node)


@mindir("IndexSelect")
def index_select(x: Value, axis: int, indices: Value, *, node: Node) -> Value:
    return take(x, reshape(indices, (-1,)), axis, node.guards)


@mindir("SelectExt", "SelectExtView")
def select_ext(x: Value, axis: int, index: Value, *, node: Node) -> Value:
    return take(x, index, axis, node.guards)


@mindir("Embedding")
def embedding(indices: Value, table: Value, padding_idx: Item, max_norm: Item, *training_options: Item) -> Value:
    if max_norm is not None:
        raise GraphkilnError(f"max_norm={max_norm!r} is not supported, only max_norm=None")
    return gather(table, [indices])


@mindir("EmbeddingLookup")
def embedding_lookup(table: Value, indices: Value, offset: int) -> Value:
    """Gather the rows ``indices - offset`` of `table`, with zeros for an out-of-bounds index."""
    rows = indices - offset
    in_bounds = (rows >= 0) & (rows < table.shape[0])
    return where(unsqueeze(in_bounds, range(1 - table.rank, 0)), gather(table, [where(in_bounds, rows, 0)]), 0)


@both("GatherD")
def gather_elements(x: Value, axis: int, indices: Value) -> Value:
    return gather(x, indexing.index_along_axis(indices, axis, x.rank))


@both("TensorScatterAdd")
@mindir("TensorScatterUpdate")
@lite("ScatterNdUpdate")
def tensor_scatter(x: Value, indices: Value, updates: Value, *, node: Node) -> Value:
    combine = None if node.op_type.endswith("Update") else "add"
    return scatter(x, updates, indexing.split_coordinates(indices), combine=combine)


@mindir("ScatterNd")
def scatter_nd(indices: Value, updates: Value, shape: Integers, *, node: Node) -> Value:
    return tensor_scatter(full(convert_to_dims(shape, "shape"), 0, updates.dtype), indices, updates, node=node)


@mindir("TensorScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: Item) -> Value:
    combine = "add" if parse_enum_attribute("reduction", reduction, ("none", "add")) == "add" else None
    return scatter(x, updates, indexing.index_along_axis(indices, axis, x.rank), combine=combine)


@mindir("MaskedSelect")
def masked_select(x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    return gather(reshape(broadcast_to(x, shape), (-1,)), [sorting.flatnonzero(broadcast_to(mask, shape))])
