"""Gather and scatter, and the conversion of other indexing conventions to their one index tensor per axis."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Gather, Scatter, Shape, ShapeGuards, Value, dtypes, try_fold_symbolic
from graphkiln.ir.indexing import INDEX_OUT_OF_RANGE_MESSAGE
from graphkiln.ir.value import align_shapes
from graphkiln.ops.arithmetic import cast, where
from graphkiln.ops.creation import build_axis_iota
from graphkiln.ops.views import align_to_axis, narrow, normalize_axis, reshape, squeeze


def _normalize_indices(indices: Sequence[Value]) -> list[Value]:
    """Return `indices` as signed integers, with their dynamic broadcasts made explicit."""
    return align_shapes([cast(x, dtypes.INT64) if dtypes.get_kind(x.dtype) == "u" else x for x in indices])


def gather(data: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """Return ``data[:, ..., *indices]``, where the first of `indices` applies to `axis`."""
    return Gather(normalize_axis(axis, data.rank))(data, *_normalize_indices(indices))


def take(data: Value, indices: Value, axis: int, guards: ShapeGuards) -> Value:
    """Gather `indices` from `data` along `axis`. One constant index gives a view, and a range check in `guards`."""
    axis = normalize_axis(axis, data.rank)
    if indices.size != 1 or (array := try_fold_symbolic(indices)) is None or not isinstance(index := array.item(), int):
        return gather(data, [indices], axis)
    size = data.shape[axis]
    guards.require_at_least(size, index + 1 if index >= 0 else -index, INDEX_OUT_OF_RANGE_MESSAGE, index, size)
    row = narrow(data, axis, index if index >= 0 else size + index, 1)
    return reshape(row, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def scatter(data: Value, updates: Value, indices: Sequence[Value], axis: int = 0, combine: str | None = None) -> Value:
    """Return `data` with `updates` stored, or accumulated by `combine`, where `gather` reads `indices` from `axis`."""
    return Scatter(normalize_axis(axis, data.rank), combine)(data, updates, *_normalize_indices(indices))


def index_along_axis(indices: Value, axis: int, rank: int) -> list[Value]:
    """Return the `rank` index tensors that apply `indices` along `axis`, as in NumPy's ``take_along_axis``."""
    if indices.rank != rank:
        raise ShapeError(f"the indices have rank {indices.rank}, but the data has rank {rank}")
    axis = normalize_axis(axis, rank)
    return [indices if i == axis else build_axis_iota(size, i, rank) for i, size in enumerate(indices.shape)]


def split_coordinates(indices: Value, batch_axes: int = 0) -> list[Value]:
    """Return index tensors for `batch_axes` leading axes, then for each coordinate in the last axis of `indices`."""
    if not 0 <= batch_axes < indices.rank:
        raise ShapeError(f"indices of rank {indices.rank} cannot have batch_axes={batch_axes}")
    batch = [build_axis_iota(size, axis, indices.rank - 1) for axis, size in enumerate(indices.shape[:batch_axes])]
    return [*batch, *(squeeze(narrow(indices, -1, n, 1), [-1]) for n in range(int(indices.shape[-1])))]


def index_reversed_prefixes(shape: Shape, lengths: Value, batch_axis: int, time_axis: int) -> list[Value]:
    """Return index tensors for `shape` that reverse the first `lengths` steps on `time_axis`, along `batch_axis`."""
    rank = max(batch_axis, time_axis) + 1
    indices = [build_axis_iota(shape[axis], axis, rank) for axis in range(rank)]
    time = indices[time_axis]
    ends = align_to_axis(reshape(cast(lengths, time.dtype), (shape[batch_axis],)), batch_axis, rank)
    indices[time_axis] = where(time < ends, ends - 1 - time, time)
    return indices
