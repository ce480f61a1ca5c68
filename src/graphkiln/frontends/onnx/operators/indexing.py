"""The operators that select or update elements by index, mask or value."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Value, dtypes
from graphkiln.ops import indexing, sorting
from graphkiln.ops.arithmetic import cast, floor_divide
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather, scatter, take
from graphkiln.ops.sorting import select_top_k
from graphkiln.ops.views import reshape, unsqueeze


@operator("Gather")
def gather_(data: Value, indices: Value, *, axis: int = 0, node: Node) -> Value:
    return take(data, indices, axis, node.guards)


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return gather(data, indexing.index_along_axis(indices, axis, data.rank))


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0, node: Node) -> Value:
    for size, expected in zip(indices.shape[:batch_dims], data.shape, strict=False):
        node.guards.require_equal(size, expected, "batch dimension is {} in indices, but {} in data")
    return gather(data, indexing.split_coordinates(indices, batch_dims))


def _scatter(data: Value, updates: Value, indices: Sequence[Value], reduction: str) -> Value:
    """Scatter `updates` into `data` at `indices`, combining them as the attribute `reduction` specifies."""
    combine = parse_enum("reduction", reduction, {"none": None, **{x: x for x in ("add", "mul", "max", "min", "mean")}})
    if data.dtype == dtypes.BOOL:
        combine = {"add": "max", "mul": "min"}.get(reduction, combine)
    if combine != "mean":
        return scatter(data, updates, indices, combine=combine)
    wide_dtype = f"{dtypes.get_kind(data.dtype)}8"
    total = scatter(cast(data, wide_dtype), cast(updates, wide_dtype), indices, combine="add")
    count = scatter(full(data.shape, 1, total.dtype), full(updates.shape, 1, total.dtype), indices, combine="add")
    return cast(total / count if dtypes.is_float(data.dtype) else floor_divide(total, count), data.dtype)


@operator("Scatter", "ScatterElements")
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(data, updates, indexing.index_along_axis(indices, axis, data.rank), reduction)


@operator("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if axis_indices := indexing.split_coordinates(indices):
        return _scatter(data, updates, axis_indices, reduction)
    # An empty tuple addresses the whole tensor.
    zeros = full(indices.shape[:-1], 0, dtypes.INT64)
    return reshape(_scatter(unsqueeze(data, [0]), updates, [zeros], reduction), data.shape)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ShapeError(f"batch_axis and time_axis must be 0 and 1, got {batch_axis} and {time_axis}")
    return gather(x, indexing.index_reversed_prefixes(x.shape, lengths, batch_axis, time_axis))


@operator("NonZero")
def nonzero(x: Value) -> Value:
    return sorting.nonzero(x)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    return gather(reshape(x, (-1,)) if axis is None else x, [sorting.flatnonzero(condition)], axis or 0)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> sorting.Unique:
    return sorting.unique(reshape(x, (-1,)) if axis is None else x, axis or 0, ascending=bool(sorted))


@operator("TopK")
def top_k_(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    return select_top_k(x, operands.convert_to_dim(k, "k"), axis, bool(largest))
