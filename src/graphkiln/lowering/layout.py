"""Layout assignment: the order of axes in memory that each tensor has if it is materialized.

Convolutions produce channels last, and every other operation follows its main operand, so a network is transposed only
at the model's inputs and outputs.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from graphkiln.ir import Concat, ControlFlow, Dedicated, Dim, Elementwise, Gather, Reindex, Result, Shape, Value
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.size_hints import LARGE_SIZE_HINT, get_size_hint
from graphkiln.loop_ir import indexing
from graphkiln.loop_ir.expr import LoopVar, get_loop_vars
from graphkiln.lowering.lowered_ops import Anchor, ConcatSlice, Copy

AxisOrder: TypeAlias = tuple[int, ...]


def compute_dense_strides(shape: Sequence[Dim], order: AxisOrder) -> Shape:
    """Return the strides of a dense tensor of `shape` whose axes are in `order`, outermost first."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def _get_shape_hint(value: Value) -> list[int]:
    return [max(get_size_hint(size, LARGE_SIZE_HINT), 1) for size in value.shape]


def _sort_axes_by_stride(strides: Sequence[int]) -> AxisOrder:
    """Return the axes by decreasing magnitude of `strides`. An axis of stride 0 follows its predecessor."""
    order = sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -abs(strides[axis]))
    for axis, stride in enumerate(strides):
        if not stride:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)


class Layouts:
    """The axis order of each value, which is chosen on first use."""

    def __init__(self) -> None:
        self._orders: dict[Value, AxisOrder] = {}
        #: The approximate number of distinct elements in each tensor.
        self._footprints: dict[Value, int] = {}
        self._copies: dict[tuple[Value, AxisOrder], Value] = {}

    def get_order(self, value: Value) -> AxisOrder:
        if value not in self._orders:
            for node in list_post_order([value], lambda node: [x for x in node.inputs if x not in self._orders], set()):
                size = math.prod(map(get_size_hint, node.shape))
                self._footprints[node] = min(size, self._footprints[node.inputs[0]]) if indexing.is_view(node) else size
                self._orders[node] = self._choose_order(node)
        return self._orders[value]

    def get_strides(self, value: Value) -> Shape:
        return compute_dense_strides(value.shape, self.get_order(value))

    def compute_view_strides(self, value: Value) -> list[Dim | None]:
        """Return the stride of each axis of the view `value` in its base: None if it varies, 0 for a dimension of 1."""
        index = get_loop_vars("i", value.shape)
        base, base_index = indexing.resolve_views(value, index)
        offset = indexing.compute_offset(base_index, self.get_strides(base))
        return [indexing.compute_stride(offset, loop) if isinstance(loop, LoopVar) else 0 for loop in index]

    def is_dense(self, value: Value, order: AxisOrder) -> bool:
        """Return whether `value` is contiguous in memory with its axes in `order`."""
        actual, expected = self.compute_view_strides(value), compute_dense_strides(value.shape, order)
        return all(size == 1 or actual[axis] == expected[axis] for axis, size in enumerate(value.shape))

    def make_dense(self, x: Value, order: AxisOrder | None = None) -> Value:
        """Return `x`, or a copy of it, contiguous in memory with its axes in `order`, which defaults to row-major."""
        order = order or tuple(range(x.rank))
        return x if self.is_dense(x, order) else self._copies.setdefault((x, order), Copy(order)(x))

    def make_unit_stride(self, x: Value, axis: int) -> Value:
        """Return `x`, or a copy of it, with stride 1 along `axis` and a constant stride along every other axis."""
        axis, strides = axis % x.rank, self.compute_view_strides(x)
        if None not in strides and (strides[axis] == 1 or x.shape[axis] == 1):
            return x
        return self.make_dense(x, (*(other for other in range(x.rank) if other != axis), axis))

    def _estimate_offset(self, view: Value, index: Sequence[Dim]) -> int:
        """Return the offset of the element `index` of `view` from its first element, at the size hints."""
        indices: list[Sequence[Dim]] = [[0] * view.rank, index]
        while indexing.is_view(view):
            op, (source,) = view.op, view.inputs
            if isinstance(op, Reindex):
                indices = [[get_size_hint(i, LARGE_SIZE_HINT) for i in op.compute_source_index(x)] for x in indices]
            else:
                flat_indices = [indexing.ravel_index(x, _get_shape_hint(view)) for x in indices]
                indices = [indexing.unravel_index(x, _get_shape_hint(source)) for x in flat_indices]
            view = source
        strides = compute_dense_strides(_get_shape_hint(view), self._orders[view])
        return int(indexing.compute_offset(indices[1], strides) - indexing.compute_offset(indices[0], strides))

    def _estimate_stride(self, view: Value, axis: int) -> int:
        """Return the first nonzero offset along `axis` of `view`, which may repeat each element several times."""
        steps = (1 << n for n in range((_get_shape_hint(view)[axis] - 1).bit_length()))
        indices = ([step * (other == axis) for other in range(view.rank)] for step in steps)
        return next(filter(None, (self._estimate_offset(view, index) for index in indices)), 0)

    def _choose_order(self, node: Value) -> AxisOrder:
        op, row_major, orders, sizes = node.op, tuple(range(node.rank)), self._orders, self._footprints
        if isinstance(op, (Copy, ConcatSlice, Anchor)):
            return op.order
        if node.rank < 2 or not node.inputs or isinstance(op, (ControlFlow, Result, Dedicated)):
            return row_major
        if indexing.is_view(node):
            return _sort_axes_by_stride([self._estimate_stride(node, axis) for axis in row_major])
        if isinstance(op, Gather):
            return orders[node.inputs[0]] if node.inputs[0].rank == node.rank else row_major
        candidates = [x for x in node.inputs if x.rank == node.rank]
        if isinstance(op, Concat):
            return max((orders[x] for x in candidates), key=lambda order: order != row_major)
        if isinstance(op, Elementwise):
            main = max(candidates, key=lambda x: (not x.is_constant_foldable, sizes[x], orders[x] != row_major))
            return orders[main] if main.shape == node.shape else row_major
        return orders[node.inputs[0]]
