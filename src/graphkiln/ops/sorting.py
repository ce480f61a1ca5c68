"""Sorting and searching: sort keys, top-k, binary search, nonzero and unique."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Bitcast, Dim, Iota, Scan, ShapeGuards, Sort, Value, constant, dims, dtypes
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ops.arithmetic import cast, equal, is_nan, upcast, where
from graphkiln.ops.control import LoopBodyResults, extract_dim, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather, index_along_axis, scatter
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import move_axis, narrow, pad, reshape, stack, unsqueeze

#: Up to this many boundaries, comparing with all of them is faster than gathering.
_MAX_LINEAR_SEARCH_LENGTH = 32


def compute_sort_keys(x: Value, descending: bool) -> Value:
    """Return signed integers that ascend as `x` does or, if `descending`, in reverse. NaN is the greatest value."""
    x = upcast(x)
    signed = np.dtype(f"i{max(x.dtype.itemsize, 4)}")
    low, high = dtypes.get_value_range(signed)
    if dtypes.is_float(x.dtype):
        bits = Bitcast(signed)(x)
        keys = where(is_nan(x), high, where(bits < 0, low - bits, bits))
    else:
        keys = cast(x, signed) ^ low if x.dtype == f"u{signed.itemsize}" else cast(x, signed)
    return ~keys if descending else keys


def select_top_k(x: Value, count: Dim, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Return the `count` `largest` or smallest elements of `x` along `axis`, in sorted order, and their indices."""
    indices = move_axis(Sort(count, largest)(move_axis(x, axis, -1)), -1, axis)
    return gather(x, index_along_axis(indices, axis, x.rank)), indices


def search_sorted(boundaries: Value, values: Value) -> Value:
    """Return, for each of `values`, the index of the first greater element in its row of `boundaries`.

    `boundaries` is ``(rows, boundary_count)`` and ascending in each row, and `values` is ``(rows, value_count)``.
    Where no boundary is greater the result is ``boundary_count``.
    """
    row_count, boundary_count = boundaries.shape
    if dims.is_always_le(boundary_count, _MAX_LINEAR_SEARCH_LENGTH):
        return reduce(cast(~(unsqueeze(values, [2]) < unsqueeze(boundaries, [1])), INT64), "add", [2], keepdims=False)
    rows = unsqueeze(Iota(row_count)(), [1])

    def bisect_ranges(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
        """Halve the index range in `state` that contains each result, as one loop `iteration` with `guards`.

        `state` has the ranges' starts and their common width.
        """
        first, width = state
        half = width >> 1
        is_below = values < gather(boundaries, [rows, first + half - 1])
        return width - half > 1, [where(is_below, first, first + half), width - half], []

    initial_state = [full(values.shape, 0, INT64), constant(boundary_count + 1, INT64)]
    return trace_loop(boundary_count, True, initial_state, bisect_ranges)[0]


def flatnonzero(mask: Value) -> Value:
    """Return the ascending indices at which the flattened bool tensor `mask` is true."""
    flat = reshape(mask, (-1,))
    ones = cast(flat, INT64)
    count = extract_dim(reduce(ones, "add", [0]), "selected", 0, min(dims.get_bounds(flat.size)[1], dims.MAX_SIZE))
    # All unselected indices are scattered to one extra element at the end.
    destinations = where(flat, Scan("add", 0)(ones) - 1, count)
    return narrow(scatter(full([count + 1], 0, INT64), Iota(flat.size)(), [destinations]), 0, 0, count)


def nonzero(x: Value) -> Value:
    """Return the coordinates of the nonzero elements of `x`, with one row per axis."""
    indices = flatnonzero(cast(x, BOOL))
    if not x.rank:
        return full([0, indices.size], 0, INT64)
    rows = []
    for size in reversed(x.shape[1:]):
        rows.append(indices.apply("rem", size))
        indices = indices / size
    return stack([indices, *reversed(rows)], 0)


class Unique(NamedTuple):
    """The results of `unique`."""

    values: Value
    #: The index of the first occurrence of each of `values`.
    first_indices: Value
    #: For each slice of the input, its index in `values`.
    inverse: Value
    counts: Value


def unique(x: Value, axis: int, ascending: bool) -> Unique:
    """Return the distinct slices of `x` along `axis`, sorted if `ascending` and otherwise by first occurrence."""
    slices = move_axis(x, axis, 0)
    length = slices.shape[0]
    rows = reshape(slices, (length, dims.product(slices.shape[1:])))
    order = _sort_rows(rows)
    rows = gather(rows, [order])
    is_new = reduce(~equal(rows, pad(rows, (1, 0), (-1, 0))), "max", [1], keepdims=False) | equal(Iota(length)(), 0)
    starts = flatnonzero(is_new)
    first_indices, counts = gather(order, [starts]), pad(starts, [0], [1], length)
    counts = narrow(counts, 0, 1, starts.size) - starts
    inverse = _apply_inverse_permutation(order, Scan("add", 0)(cast(is_new, INT64)) - 1)
    if not ascending:
        occurrence_order = Sort(starts.size, descending=False)(first_indices)
        inverse = gather(_apply_inverse_permutation(occurrence_order, Iota(starts.size)()), [inverse])
        first_indices, counts = gather(first_indices, [occurrence_order]), gather(counts, [occurrence_order])
    return Unique(gather(x, [first_indices], axis), first_indices, inverse, counts)


def _apply_inverse_permutation(permutation: Value, x: Value) -> Value:
    """Return the vector that gives `x` when gathered by `permutation`."""
    return scatter(full(x.shape, 0, x.dtype), x, [permutation])


def _sort_rows(rows: Value) -> Value:
    """Return the lexicographic argsort of `rows`: a stable sort by each column, from the last to the first."""
    length, width = rows.shape
    sort = Sort(length, descending=False)
    if width == 1:
        return sort(reshape(rows, (length,)))

    def sort_by_column(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
        column = gather(rows, [state[0], constant(width - 1) - iteration])
        return True, [gather(state[0], [sort(column)])], []

    return trace_loop(width, True, [Iota(length)()], sort_by_column)[0]
