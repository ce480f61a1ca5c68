"""Index maps from an element of a graph node to the operand elements that it reads, and strides of addresses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.ir import Concat, Dim, Gather, Pad, Reduce, Reindex, Reshape, Shape, Value, dims
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import LoopVar, Predicate

MultiIndex: TypeAlias = tuple[Dim, ...]


def compute_offset(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    """Return the offset of the element `index` in a tensor with `strides`."""
    return dims.sum_dims(component * stride for component, stride in zip(index, strides, strict=True))


def compute_stride(address: Dim, loop: dims.Atom) -> Dim | None:
    """Return the change of `address` per iteration of `loop`, or None if `address` is not affine in `loop`."""
    parts = dims.split_linear(address, loop)
    return None if parts is None or loop.symbols & dims.collect_symbols(*parts) else parts[0]


def compute_lane_stride(address: Dim, loop: LoopVar, lanes: int) -> Dim | None:
    """Return the stride of `address` within each vector of `lanes` iterations of `loop`, or None if it varies."""
    if loop in expr.find_loop_vars(*expr.find_indirect_indices([address])):
        return None
    if (stride := compute_stride(address, loop)) is not None:
        return stride
    # Not the emitter's lane variable: that one is created last, so its terms are added after the scalar ones.
    lane = expr.get_loop_var("symbolic_lane", lanes)
    return compute_stride(dims.substitute(address, {loop: loop * lanes + lane}), lane)


def ravel_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """Return the row-major offset of `index` in `shape`."""
    offset: Dim = 0
    for component, size in zip(index, shape, strict=True):
        offset = offset * size + component
    return offset


def unravel_index(offset: Dim, shape: Sequence[Dim]) -> MultiIndex:
    """Return the index of the element at row-major `offset` in `shape`."""
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        quotient = dims.floordiv(offset, size)
        index.append(offset - quotient * size)
        offset = quotient
    return (offset, *reversed(index))[: len(shape)]


def reshape_index(index: MultiIndex, shape: Shape, new_shape: Shape) -> MultiIndex:
    """Convert `index` from `shape` to `new_shape`. Groups of axes of equal element count are mapped independently."""
    old = [(component, size) for component, size in zip(index, shape, strict=True) if size != 1]
    new = [size for size in new_shape if size != 1]
    components: list[Dim] = []
    while old and new:
        prefixes = {dims.product(new[:rank]): rank for rank in range(1, len(new))}
        old_rank = next((n for n in range(1, len(old)) if dims.product(x for _, x in old[:n]) in prefixes), len(old))
        old_index, sizes = zip(*old[:old_rank], strict=True)
        new_rank = prefixes[dims.product(sizes)] if old_rank < len(old) else len(new)
        components += unravel_index(ravel_index(old_index, sizes), new[:new_rank])
        old, new = old[old_rank:], new[new_rank:]
    remaining = iter(components)
    return tuple(0 if size == 1 else next(remaining, 0) for size in new_shape)


def broadcast_index(index: Sequence[Dim], shape: Shape) -> MultiIndex:
    """Convert the result's `index` to an index into an implicitly broadcast operand of `shape`."""
    return tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape, strict=True))


def is_view(value: Value) -> bool:
    return isinstance(value.op, (Reshape, Reindex))


def _compute_source_index(view: Value, index: MultiIndex) -> MultiIndex:
    if isinstance(view.op, Reindex):
        return view.op.compute_source_index(index)
    return reshape_index(index, view.shape, view.inputs[0].shape)


def invert_view_index(view: Value, index: MultiIndex) -> MultiIndex | None:
    """Return the index in `view` of its operand's element `index`, or None if `view` is not a bijection."""
    op, (x,) = view.op, view.inputs
    if not isinstance(op, Reindex):
        return reshape_index(index, x.shape, view.shape)
    result: list[Dim] = [0] * view.rank
    unmapped = [axis for axis, size in enumerate(view.shape) if size != 1]
    for source_axis, (component, size) in enumerate(zip(index, x.shape, strict=True)):
        # The view's axes along one source axis must enumerate it like the digits of a mixed-radix number.
        axes: list[int] = []
        stride: Dim = 1
        while matches := [axis for axis in unmapped if (op.axes[axis], op.steps[axis]) == (source_axis, stride)]:
            axes.insert(0, unmapped.pop(unmapped.index(matches[0])))
            stride *= view.shape[axes[0]]
        if stride != size or op.starts[source_axis] != 0:
            return None
        for axis, digit in zip(axes, unravel_index(component, [view.shape[axis] for axis in axes]), strict=True):
            result[axis] = digit
    return None if unmapped else tuple(result)


def get_view_base(value: Value) -> Value:
    """Return the tensor that `value` is a chain of views of, or `value` itself if it is not a view."""
    while is_view(value):
        value = value.inputs[0]
    return value


def resolve_views(value: Value, index: MultiIndex) -> tuple[Value, MultiIndex]:
    """Return the view base of `value`, and the index in it of the element `index`."""
    while is_view(value):
        value, index = value.inputs[0], _compute_source_index(value, index)
    return value, index


def build_bounds_predicate(index: Dim, size: Dim) -> Predicate:
    """Return the predicate that `index` is at least 0 and less than `size`, without the terms that provably hold."""
    return tuple(term for term in (index, size - 1 - index) if not dims.is_always_le(0, term))


def is_never_true(predicate: Predicate) -> bool:
    return any(dims.is_always_le(term, -1) for term in predicate)


@dataclass(frozen=True)
class Read:
    """A read of `operand` at `index` where `predicate` holds, repeated over the reduction loops `loops`."""

    operand: Value
    index: MultiIndex
    predicate: Predicate = ()
    loops: tuple[LoopVar, ...] = ()


def list_reads(node: Value, index: MultiIndex) -> list[Read]:
    """Return the reads that compute the element `index` of `node`.

    A gather's data is omitted, because its indices select the element.
    """
    op = node.op
    if is_view(node):
        return [Read(node.inputs[0], _compute_source_index(node, index))]
    if isinstance(op, Pad):
        x, fill = node.inputs
        source = tuple(component - before for component, before in zip(index, op.before, strict=True))
        padded_axes = (axis for axis in range(x.rank) if (op.before[axis], op.after[axis]) != (0, 0))
        predicate = tuple(term for axis in padded_axes for term in build_bounds_predicate(source[axis], x.shape[axis]))
        return [Read(x, source, predicate), Read(fill, ())]
    if isinstance(op, Concat):
        reads, offset = [], index[op.axis]
        for x in node.inputs:
            source = (*index[: op.axis], offset, *index[op.axis + 1 :])
            reads.append(Read(x, source, build_bounds_predicate(offset, x.shape[op.axis])))
            offset -= x.shape[op.axis]
        return reads
    if isinstance(op, Reduce):
        (x,) = node.inputs
        axes = op.resolve_axes(x.rank)
        depth = max((loop.depth for loop in expr.find_loop_vars(*index)), default=0) + 1
        loops = expr.get_loop_vars("r", x.shape, depth)
        source = tuple(loops[axis] if axis in axes else component for axis, component in enumerate(index))
        return [Read(x, source, (), expr.filter_loop_vars(loops[axis] for axis in axes))]
    if isinstance(op, Gather):
        data, *indices = node.inputs
        selection_index = index[op.axis : node.rank - (data.rank - op.axis - len(indices))]
        return [Read(x, broadcast_index(selection_index, x.shape)) for x in indices]
    return [Read(x, broadcast_index(index, x.shape)) for x in node.inputs]
