"""The algebra of strided views: the conditions under which two views compose or concatenate into one."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

from graphkiln.ir import Dim, Reindex, Reshape, Shape, Value, dims
from graphkiln.passes.expressions import MAX_MATCH_DEPTH

#: For one axis of a view: the operand axis that it traverses, if any, and the step along that axis.
AxisStep: TypeAlias = tuple[int | None, Dim]
BROADCAST_STEP: AxisStep = (None, 0)


def get_axis_steps(view: Reindex) -> list[AxisStep]:
    """Return the step of each axis of `view`, with `BROADCAST_STEP` for every unit axis."""
    return [
        BROADCAST_STEP if axis is None or size == 1 or step == 0 else (axis, step)
        for size, axis, step in zip(view.shape, view.axes, view.steps, strict=True)
    ]


def create_view(shape: Sequence[Dim], steps: Sequence[AxisStep], starts: Sequence[Dim]) -> Reindex:
    """Return the view of `shape` that starts at the operand index `starts` and advances by `steps`."""
    return Reindex(tuple(shape), tuple(axis for axis, _ in steps), tuple(step for _, step in steps), tuple(starts))


def compose_views(outer: Reindex, inner: Reindex) -> Reindex:
    """Return the view that equals `inner` followed by `outer`."""
    steps = [
        BROADCAST_STEP if axis is None or inner.axes[axis] is None else (inner.axes[axis], step * inner.steps[axis])
        for axis, step in zip(outer.axes, outer.steps, strict=True)
    ]
    return create_view(outer.shape, steps, inner.compute_source_index(outer.starts))


def group_reshape_axes(old_shape: Shape, new_shape: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Partition the axes of `old_shape` and `new_shape` into the smallest pairs of groups with equal element counts.

    Unit axes are omitted. Return None if there is no such partition.
    """
    if 0 in old_shape or 0 in new_shape:
        return None
    old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old_shape, new_shape))
    groups = []
    while old_axes and new_axes:
        if old_shape[old_axes[0]] == new_shape[new_axes[0]]:
            lengths: tuple[int, int] | None = (1, 1)
        else:
            old_sizes = enumerate(accumulate((old_shape[axis] for axis in old_axes), operator.mul), 1)
            new_sizes = enumerate(accumulate((new_shape[axis] for axis in new_axes), operator.mul), 1)
            new_lengths = {size: length for length, size in new_sizes}
            lengths = next(((length, new_lengths[size]) for length, size in old_sizes if size in new_lengths), None)
        if not lengths:
            return None
        groups.append((old_axes[: lengths[0]], new_axes[: lengths[1]]))
        old_axes, new_axes = old_axes[lengths[0] :], new_axes[lengths[1] :]
    return None if old_axes or new_axes else groups


def _compute_strides(shape: Shape, axes: Sequence[int]) -> dict[int, Dim]:
    """Return the row-major stride of each of the `axes` of `shape` within that group, outermost first."""
    return {axis: dims.product(shape[inner] for inner in axes[index + 1 :]) for index, axis in enumerate(axes)}


def fold_output_reshape(view: Reindex, shape: Shape) -> Reindex | None:
    """Return `view` followed by a reshape to `shape` as one view, or None.

    Any axis can be split, but only axes that are contiguous with each other can be merged.
    """
    if (groups := group_reshape_axes(view.shape, shape)) is None:
        return None
    old_steps, new_steps = get_axis_steps(view), [BROADCAST_STEP] * len(shape)
    for old_axes, new_axes in groups:
        source_axis, step = old_steps[old_axes[-1]]
        old_strides = _compute_strides(view.shape, old_axes)
        if any(old_steps[axis] != (source_axis, step * stride) for axis, stride in old_strides.items()):
            return None
        for axis, stride in _compute_strides(shape, new_axes).items():
            new_steps[axis] = (source_axis, step * stride)
    return create_view(shape, new_steps, view.starts)


def fold_input_reshape(view: Reindex, reshaped: Value) -> Reindex | None:
    """Return `view` of the `Reshape` node `reshaped` as a view of its operand; None if an index would carry over."""
    source_shape = reshaped.inputs[0].shape
    if (groups := group_reshape_axes(source_shape, reshaped.shape)) is None:
        return None
    old_steps, new_steps = get_axis_steps(view), [BROADCAST_STEP] * len(view.shape)
    starts: list[Dim] = [0] * len(source_shape)
    for source_axes, reshaped_axes in groups:
        source_strides = _compute_strides(source_shape, source_axes)
        reshaped_strides = _compute_strides(reshaped.shape, reshaped_axes)
        offset = dims.sum_dims(view.starts[axis] * stride for axis, stride in reshaped_strides.items())
        for source_axis, stride in source_strides.items():
            starts[source_axis] = offset if stride == 1 else dims.floordiv(offset, stride)
            offset -= starts[source_axis] * stride
        for view_axis, (axis, step) in enumerate(old_steps):
            if axis is not None and axis in reshaped_strides:
                new_steps[view_axis] = _find_outermost_step(step * reshaped_strides[axis], source_strides)
    result = create_view(view.shape, new_steps, starts)
    # The flat offset is in bounds, so the outermost axis of a group is in bounds if its inner axes are.
    inner_axes = (axis for source_axes, _ in groups for axis in source_axes[1:])
    return result if all(is_in_bounds(result, axis, source_shape[axis]) for axis in inner_axes) else None


def _find_outermost_step(distance: Dim, strides: dict[int, Dim]) -> AxisStep:
    """Express `distance` as a step along the outermost axis whose stride in `strides` divides it."""
    for axis, stride in strides.items():
        step = distance if stride == 1 else dims.floordiv(distance, stride)
        if step * stride == distance:
            return axis, step
    raise AssertionError(f"the innermost stride must be 1, got strides={strides}")


def is_in_bounds(view: Reindex, axis: int, size: Dim) -> bool:
    """Return whether `view` provably reads only the indices from 0 to `size` - 1 of the operand axis `axis`."""
    min_index = max_index = view.starts[axis]
    for (source_axis, step), count in zip(get_axis_steps(view), view.shape, strict=True):
        if source_axis == axis:
            if dims.is_always_le(0, step):
                max_index += step * (count - 1)
            elif dims.is_always_le(step, 0):
                min_index += step * (count - 1)
            else:
                return False
    return dims.is_always_le(0, min_index) and dims.is_always_le(max_index + 1, size)


def collapse_views(value: Value) -> tuple[Value, Reindex]:
    """Return the earliest tensor of which `value` is a single strided view, and that view."""
    view = create_view(value.shape, [(axis, 1) for axis in range(value.rank)], [0] * value.rank)
    for _ in range(MAX_MATCH_DEPTH):
        if isinstance(value.op, Reindex):
            view = compose_views(view, value.op)
        elif isinstance(value.op, Reshape) and (folded := fold_input_reshape(view, value)):
            view = folded
        else:
            break
        (value,) = value.inputs
    return value, view


def append_unit_axis(value: Value) -> Value:
    """Return `value` with a trailing unit axis, as a strided view of its earliest source."""
    source, view = collapse_views(value)
    return create_view((*value.shape, 1), [*get_axis_steps(view), BROADCAST_STEP], view.starts)(source)


def is_reshape(view: Reindex, source_shape: Shape) -> bool:
    """Return whether `view` reads each element of an operand of `source_shape` once and in row-major order."""
    if any(start != 0 for start in view.starts) or (groups := group_reshape_axes(source_shape, view.shape)) is None:
        return False
    steps = get_axis_steps(view)
    return all(
        len(source_axes) == 1 and steps[axis] == (source_axes[0], stride)
        for source_axes, view_axes in groups
        for axis, stride in _compute_strides(view.shape, view_axes).items()
    )


def remove_broadcast(value: Value, axes: Sequence[int] | None = None) -> Value:
    """Return `value` with dimension 1 on each of `axes`, by default all axes, along which it is broadcast."""
    if not isinstance(view := value.op, Reindex) or 0 in view.shape:
        return value
    steps, axes = get_axis_steps(view), range(value.rank) if axes is None else axes
    shape = tuple(1 if steps[axis] == BROADCAST_STEP and axis in axes else size for axis, size in enumerate(view.shape))
    return value if shape == view.shape else create_view(shape, steps, view.starts)(*value.inputs)


def _find_common_step(first: Reindex, second: Reindex, axis: int) -> AxisStep | None:
    """Return the step along `axis` that traverses `first` and continues through `second`, or None.

    Views hold resolved starts and counts, so negative indices and omitted bounds need no handling.
    """
    offsets = [b - a for a, b in zip(first.starts, second.starts, strict=True)]
    steps = {get_axis_steps(view)[axis] for view in (first, second) if view.shape[axis] != 1}
    if not steps:  # two single elements are evenly spaced at any distance
        steps = {(index, offset) for index, offset in enumerate(offsets) if offset != 0} or {BROADCAST_STEP}
    if len(steps) > 1:
        return None
    ((source_axis, step),) = steps
    expected: list[Dim] = [step * first.shape[axis] if index == source_axis else 0 for index in range(len(offsets))]
    return (source_axis, step) if offsets == expected else None


def merge_adjacent_views(first: Value, second: Value, axis: int) -> Value | None:
    """Return the concatenation of `first` and `second` along `axis` as one view, or None.

    The result reads exactly the elements that they read, so it is in bounds whenever they are.
    """
    if not isinstance(first.op, Reindex) or not isinstance(second.op, Reindex) or first.inputs != second.inputs:
        return None
    shape, steps, second_steps = list(first.shape), get_axis_steps(first.op), get_axis_steps(second.op)
    if any((shape[i], steps[i]) != (second.shape[i], second_steps[i]) for i in range(first.rank) if i != axis):
        return None
    if (step := _find_common_step(first.op, second.op, axis)) is None:
        return None
    shape[axis], steps[axis] = shape[axis] + second.shape[axis], step
    view, (source,) = create_view(shape, steps, first.op.starts), first.inputs
    return source if view.shape == source.shape and is_reshape(view, source.shape) else view(source)
