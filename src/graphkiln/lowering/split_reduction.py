"""Lowering of reductions and scans. Where a reduction is split depends on shapes only, never on the thread count."""

import math
from collections.abc import Iterable

from graphkiln.ir import Reduce, Scan, Value, dims, dtypes
from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.reductions import get_identity
from graphkiln.ir.size_hints import get_size_hint
from graphkiln.lowering.layout import Layouts
from graphkiln.lowering.lowered_ops import PartialReduce
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast, upcast

#: Fewer elements are not worth a second thread.
_MIN_PARALLEL_ELEMENTS = 1 << 16
#: The minimum number of elements for one task of the first stage, and the size of the chunks of one long axis.
_MIN_TASK_ELEMENTS, _CHUNK_ELEMENTS = 256, 1 << 12
#: Up to this many adjacent results, threads that divided them would each read a part of every few cache lines.
_MAX_SPLIT_INNER_SIZE = 512
#: This many independent outer reductions are parallel enough.
_MIN_PARALLEL_OUTER_SIZE = 4
_MAX_FLOAT32_SCAN_LENGTH = 128


def split_reduction(op: Reduce, node: Value, layouts: Layouts) -> Value:
    """Split the reduction `node` of `op` into two stages, given `layouts`, if it has too few results to parallelize.

    Otherwise return `node`.
    """
    (x,) = node.inputs

    def count_elements(axes: Iterable[int]) -> int:
        return math.prod(get_size_hint(x.shape[axis]) for axis in axes)

    order = [axis for axis in layouts.get_order(x) if x.shape[axis] != 1]
    reduced = [axis for axis in order if axis in op.resolve_axes(x.rank)]
    if not reduced:
        return node
    inner_size = count_elements(order[order.index(reduced[-1]) + 1 :])
    is_outer_parallel = count_elements(order[: order.index(reduced[0])]) >= _MIN_PARALLEL_OUTER_SIZE
    # An image of dynamic size is assumed to be large, which costs a small one a single launch.
    is_dynamic_image = inner_size > 1 and sum(not isinstance(x.shape[axis], int) for axis in reduced) > 1
    is_large = is_dynamic_image or count_elements(reduced) * inner_size >= _MIN_PARALLEL_ELEMENTS
    if not is_large or inner_size > _MAX_SPLIT_INNER_SIZE or (inner_size == 1 and is_outer_parallel):
        return node
    first_axes = [reduced.pop()]
    while len(reduced) > 1 and count_elements(first_axes) * inner_size < _MIN_TASK_ELEMENTS:
        first_axes.append(reduced.pop())
    if reduced and count_elements(first_axes) * inner_size < _MIN_PARALLEL_ELEMENTS:
        partial = PartialReduce(op.combine, tuple(sorted(first_axes)))(upcast(x))
    elif isinstance(length := x.shape[axis := first_axes[0]], int) and not is_outer_parallel:
        if op.combine == "mean":
            return node if x.dtype == FLOAT64 else _lower_mean_in_float64(op, x, layouts)
        chunk_size = _CHUNK_ELEMENTS // inner_size
        padding = [-length % chunk_size, *[0] * (x.rank - axis - 1)]
        padded = views.pad(upcast(x), [0] * len(padding), padding, get_identity(op.combine, x.dtype))
        chunks = views.reshape(padded, (*x.shape[:axis], -(-length // chunk_size), chunk_size, *x.shape[axis + 1 :]))
        partial = views.squeeze(PartialReduce(op.combine, (axis + 1,))(chunks), [axis + 1])
    else:
        return node
    return cast(op(partial), x.dtype)


def lower_scan(op: Scan, x: Value) -> Value:
    """Return the scan `op` of `x`. A long float sum cannot be blocked, so it accumulates in float64."""
    is_long = not dims.is_always_le(x.shape[op.axis], _MAX_FLOAT32_SCAN_LENGTH)
    is_float_sum = op.combine == "add" and dtypes.is_float(x.dtype)
    return cast(op(cast(x, FLOAT64) if is_long and is_float_sum else upcast(x)), x.dtype)


def _lower_mean_in_float64(op: Reduce, x: Value, layouts: Layouts) -> Value:
    """Return the mean `op` of `x` from a float64 sum that is split according to `layouts`.

    The result is exact for equal terms. The means of chunks of unequal length could not be averaged.
    """
    summation = Reduce("add", op.axes)
    total = split_reduction(summation, summation(cast(x, FLOAT64)), layouts)
    return cast(total / dims.product(x.shape[axis] for axis in op.resolve_axes(x.rank)), x.dtype)
