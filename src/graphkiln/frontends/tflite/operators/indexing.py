"""Gather, scatter, segment reduction and other indexing operators."""

import functools

from graphkiln.frontends.common import tensorflow_ops
from graphkiln.frontends.tflite.operands import read_dim, read_dims
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import Value, dims, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.reductions import get_identity
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import indexing, sorting, views
from graphkiln.ops.arithmetic import cast, clip, equal, maximum, where
from graphkiln.ops.creation import build_axis_iota, build_diagonal_offsets, full
from graphkiln.ops.dynamic import get_element
from graphkiln.ops.quantization import Dequantize
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import select_top_k

operator("GATHER_ND", mode=QuantMode.MOVEMENT)(tensorflow_ops.gather_nd)
operator("WHERE")(tensorflow_ops.nonzero)


@operator("GATHER", mode=QuantMode.MOVEMENT)
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0, node: Node) -> Value:
    return tensorflow_ops.gather(x, indices, axis, batch_dims, node)


@operator("EMBEDDING_LOOKUP", mode=QuantMode.HYBRID)
def embedding_lookup(indices: Value, table: Value, *, node: Node) -> Value:
    """Gather the rows `indices` of `table`, copying quantized values if the output of `node` has their dtype."""
    is_copy = isinstance(table.op, Dequantize) and table.inputs[0].dtype == node.dtype
    return indexing.gather(table.inputs[0] if is_copy else table, [indices])


@operator("SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, shape: Value) -> Value:
    """Scatter `updates` into zeros of `shape`, summing the updates of duplicate `indices`."""
    zeros, combine = full(read_dims(shape, "shape"), 0, updates.dtype), "max" if updates.dtype == dtypes.BOOL else "add"
    return indexing.scatter(zeros, updates, indexing.split_coordinates(indices), combine=combine)


@operator("SPARSE_TO_DENSE", mode=QuantMode.MOVEMENT)
def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    indices = indices if indices.rank == 2 else views.reshape(indices, (indices.size, 1))
    dense = broadcast_to(views.reshape(default, ()), read_dims(shape, "shape"))
    return indexing.scatter(dense, broadcast_to(values, indices.shape[:1]), indexing.split_coordinates(indices))


@operator("DYNAMIC_UPDATE_SLICE", mode=QuantMode.MOVEMENT)
def dynamic_update_slice(x: Value, update: Value, starts: Value, *, node: Node) -> Value:
    """Write `update` into `x` at `starts`, adding to `node` a shape guard that `update` fits in `x`.

    `starts` is clamped so that the update stays in bounds.
    """
    indices = []
    for axis, (dim, update_dim) in enumerate(zip(x.shape, update.shape, strict=True)):
        node.guards.require_at_least(dim, update_dim, "operand dimension {} is smaller than update dimension {}")
        indices.append(build_axis_iota(update_dim, axis, x.rank))
        if dim != update_dim:
            indices[axis] += clip(cast(get_element(starts, axis), dtypes.INT64), 0, dim - update_dim)
    # Trailing axes that are replaced entirely need no indices, so their rows are contiguous copies.
    indexed_rank = max((axis + 1 for axis in range(x.rank) if x.shape[axis] != update.shape[axis]), default=0)
    squeezed = [views.squeeze(index, range(indexed_rank - x.rank, 0)) for index in indices[:indexed_rank]]
    return indexing.scatter(x, update, squeezed) if indexed_rank else update


@operator("REVERSE_SEQUENCE", mode=QuantMode.MOVEMENT)
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return tensorflow_ops.reverse_sequence(x, lengths, seq_dim, batch_dim)


@operator("MATRIX_DIAG")
def matrix_diag(diagonal: Value) -> Value:
    return matrix_set_diag(full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG", mode=QuantMode.MOVEMENT)
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    diagonal = ensure_shape(diagonal, (*x.shape[:-2], dims.minimum(*x.shape[-2:])))
    row = views.pad(diagonal, [0], [x.shape[-1] - diagonal.shape[-1]])
    return where(equal(build_diagonal_offsets(x), 0), views.unsqueeze(row, [-2]), x)


@operator("UNIQUE")
def unique(x: Value, *, node: Node) -> list[Value]:
    result = sorting.unique(x, 0, ascending=False)
    return [result.values, cast(result.inverse, node.outputs[1].dtype)]


@operator("TOPK_V2", mode=QuantMode.MOVEMENT)
def topk_v2(x: Value, k: Value, *, node: Node) -> list[Value]:
    values, indices = select_top_k(x, read_dim(k, "k"), x.rank - 1)
    return [values, cast(indices, node.outputs[1].dtype)]


@operator("SEGMENT_SUM")
def segment_sum(x: Value, segment_ids: Value) -> Value:
    return _reduce_segments("add", x, segment_ids, maximum(reduce(segment_ids, "max", None), -1) + 1)


def _reduce_segments(combine: str, x: Value, segment_ids: Value, num_segments: Value) -> Value:
    """Reduce the rows of `x` with `combine` into `num_segments` segments, indexed by `segment_ids`.

    Negative ids map to an extra segment that is dropped.
    """
    initial, segment_count = get_identity(combine, x.dtype), read_dim(num_segments, "num_segments")
    if dtypes.is_float(x.dtype):
        float_info = dtypes.get_float_info(x.dtype)
        initial = max(min(initial, float(float_info.max)), float(float_info.min))
    accumulators = full((segment_count + 1, *x.shape[segment_ids.rank :]), initial, x.dtype)
    indices = maximum(cast(segment_ids, dtypes.INT64) + 1, 0)
    return views.narrow(indexing.scatter(accumulators, x, [indices], combine=combine), 0, 1, segment_count)


for _suffix, _combine in {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}.items():
    operator(f"UNSORTED_SEGMENT_{_suffix}")(functools.partial(_reduce_segments, _combine))
