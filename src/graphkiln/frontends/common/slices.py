"""The two slice conventions of model formats: TensorFlow's bit masks and ONNX's list of axes."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import Integers, cast_to_int64_vector, convert_to_dims, fold_elements
from graphkiln.frontends.common.registry import NodeContext
from graphkiln.ir import Dim, Elementwise, Reshape, Value, constant, dims, try_fold_constant
from graphkiln.ops import dynamic, views
from graphkiln.ops.arithmetic import where
from graphkiln.ops.indexing import take


class SliceMasks(NamedTuple):
    """The bit masks of a strided slice. Bit n of each mask applies to item n of the subscript."""

    #: The item's start or end is omitted.
    begin: int
    end: int
    #: The item is ``...``, None or a single index.
    ellipsis: int
    new_axis: int
    shrink_axis: int
    #: Every end is relative to its start.
    relative: bool = False


def strided_slice(
    x: Value, begin: Integers, end: Integers, strides: Integers, masks: SliceMasks, node: NodeContext
) -> Value:
    """Slice `x` for `node` by the Python subscript that `begin`, `end`, `strides` and `masks` encode.

    Each index describes one item of the subscript.
    """
    steps, axis = convert_to_dims(strides, "stride", low=-dims.MAX_SIZE - 1), 0
    starts, stops = (convert_to_dims(bounds, "bound", low=-dims.MAX_SIZE - 1) for bounds in (begin, end))
    if not len(starts) == len(stops) == len(steps):
        raise ShapeError(f"begin, end and strides differ in length: {len(starts)}, {len(stops)} and {len(steps)}")
    for index, step in enumerate(steps):
        bit = 1 << index
        start = None if masks.begin & bit else starts[index]
        if masks.ellipsis & bit:
            remaining_count = sum(not masks.new_axis >> other & 1 for other in range(index + 1, len(steps)))
            if masks.ellipsis != bit or x.rank - remaining_count < axis:
                raise ShapeError(f"ellipsis_mask={masks.ellipsis} is invalid for {len(steps)} items, rank {x.rank}")
            axis = x.rank - remaining_count
        elif masks.new_axis & bit:
            x, axis = views.unsqueeze(x, [axis]), axis + 1
        elif masks.shrink_axis & bit:
            x = take(x, constant(-dims.is_less(step, 0) if start is None else start), axis, node.guards)
        else:
            stop = None if masks.end & bit else stops[index]
            if masks.relative and stop is not None:
                first = -dims.is_less(step, 0) if start is None else start
                stop += first + dims.is_less(first, 0) * x.shape[axis]
            if isinstance(step, int):
                x = views.slice_axis(x, axis, start, stop, step, node.simplify)
            else:
                x = _slice_with_dynamic_step(x, axis, start, stop, step)
            axis += 1
    return x


def _slice_with_dynamic_step(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: Dim) -> Value:
    """Return ``x[start:stop:step]`` along `axis` with Python semantics, for a `step` of unknown sign."""
    size, stride = x.shape[views.normalize_axis(axis, x.rank)], constant(step)
    is_backward, before_start, after_end = stride < 0, constant(-size - 1), constant(size)
    first = where(is_backward, after_end, before_start) if start is None else constant(start)
    last = where(is_backward, before_start, after_end) if stop is None else constant(stop)
    # `dynamic_slice` would clamp such a start to the first element.
    last = where(is_backward & (first <= before_start), after_end, last)
    return dynamic.dynamic_slice(x, axis, first, last, stride)


def _find_distance(starts: Integers, ends: Integers, index: int) -> int | None:
    """Return ``ends[index] - starts[index]`` if the graph computes both from one tensor and it is not negative.

    A forward slice has at most that many elements, however its bounds wrap around or are clamped.
    """
    if not isinstance(starts, Value) or not isinstance(ends, Value):
        return None
    (start_base, start_offset), (end_base, end_offset) = (_split_offset(bound, index) for bound in (starts, ends))
    return end_offset - start_offset if start_base is end_base and end_offset >= start_offset else None


def _split_offset(x: Value, index: int) -> tuple[Value, int]:
    """Return a tensor and a constant whose sum equals `x` at the flat `index`."""
    offset = 0
    while True:
        if isinstance(x.op, Reshape):
            x = x.inputs[0]
            continue
        if isinstance(x.op, Elementwise) and x.op.name == "add":
            base, addend = sorted(x.inputs, key=lambda operand: operand.is_constant_foldable)
            array = try_fold_constant(addend)
            if array is not None and base.size == x.size and array.size in (1, x.size):
                x, offset = base, offset + int(array.flat[index % array.size])
                continue
        return x, offset


def slice_axes(
    x: Value, axes: Sequence[int], starts: Integers, ends: Integers, steps: Integers, node: NodeContext
) -> Value:
    """Slice `x` for `node` along `axes` from `starts` to `ends` by `steps`, with the semantics of ONNX's Slice."""
    bounds = (starts, ends, steps)
    axis_bounds = zip(axes, *(fold_elements(operand, "starts, ends or steps") for operand in bounds), strict=True)
    for index, (axis, start, stop, step) in enumerate(axis_bounds):
        axis = views.normalize_axis(axis, x.rank)
        if start is None or stop is None or not isinstance(step, int):
            first, last, stride = (dynamic.get_element(cast_to_int64_vector(operand), index) for operand in bounds)
            distance = _find_distance(starts, ends, index) if isinstance(step, int) and step > 0 else None
            x = dynamic.dynamic_slice(x, axis, first, last, stride, dims.MAX_SIZE if distance is None else distance)
            continue
        if step < 0 and start != -1:  # ONNX clamps a start below the axis; in Python the slice is empty
            start = dims.maximum(start, -x.shape[axis])
        # Only earlier guards show that a bound such as 2n - 1 is not negative, which keeps the dimension simple.
        x = views.slice_axis(x, axis, start, stop, step, node.simplify)
    return x
