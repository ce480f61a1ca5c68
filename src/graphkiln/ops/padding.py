"""Edge, wrap, reflect and symmetric padding, which read the tensor's own elements."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.ir import Dim, Iota, Value, constant, dims
from graphkiln.ops.arithmetic import clip, minimum, modulo
from graphkiln.ops.indexing import gather
from graphkiln.ops.views import align_to_axis, concat, pad

#: A function that maps the indices outside an axis of the given size into that axis.
IndexMapping: TypeAlias = Callable[[Value, Dim], Value]


def clamp_indices(indices: Value, size: Dim) -> Value:
    return clip(indices, 0, size - 1)


def wrap_indices(indices: Value, size: Dim) -> Value:
    return modulo(indices, constant(size))


def reflect_indices(indices: Value, size: Dim) -> Value:
    """Reflect `indices` into an axis of `size` without repeating its first and last element."""
    period = dims.maximum(2 * size - 2, 1)
    phase = indices.apply("abs").apply("rem", period)
    return minimum(phase, constant(period) - phase)


def mirror_indices(indices: Value, size: Dim) -> Value:
    """Reflect `indices` into an axis of `size`, repeating its first and last element."""
    phase = wrap_indices(indices, 2 * size)
    return minimum(phase, constant(2 * size - 1) - phase)


def pad_by_indexing(x: Value, before: Sequence[Dim], after: Sequence[Dim], map_indices: IndexMapping) -> Value:
    """Pad `x` by `before` and `after` with the elements that `map_indices` selects. Negative amounts crop first."""
    x = pad(x, [dims.minimum(amount, 0) for amount in before], [dims.minimum(amount, 0) for amount in after])
    starts, ends = ([dims.maximum(amount, 0) for amount in amounts] for amounts in (before, after))
    padded_axes = [axis for axis in range(x.rank) if (starts[axis], ends[axis]) != (0, 0)]
    if not padded_axes:
        return x
    first, last = padded_axes[0], padded_axes[-1]

    def build_indices(axis: int, start: Dim, count: Dim) -> Value:
        indices = Iota(count)() + start
        return map_indices(indices, x.shape[axis]) if axis in padded_axes else indices

    def gather_grid(*vectors: Value) -> Value:
        indices = [align_to_axis(vector, axis, len(vectors)) for axis, vector in enumerate(vectors)]
        return gather(x, indices, first) if indices else x

    *rows, columns = (build_indices(a, -starts[a], starts[a] + x.shape[a] + ends[a]) for a in range(first, last + 1))
    if last < x.rank - 1 or not isinstance(starts[last], int) or not isinstance(ends[last], int):
        return gather_grid(*rows, columns)
    # Along the last axis only the borders are gathered; the interior is a contiguous copy.
    borders = ((-starts[last], starts[last]), (x.shape[last], ends[last]))
    head, tail = ([gather_grid(*rows, build_indices(last, start, n))] if n != 0 else [] for start, n in borders)
    return concat([*head, gather_grid(*rows), *tail], last)
