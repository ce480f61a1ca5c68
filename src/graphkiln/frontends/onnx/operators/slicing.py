"""The operators that slice, concatenate and pad."""

import functools

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import Integers, cast_to_int64_vector, get_length, is_constant_operand
from graphkiln.frontends.common.slices import slice_axes
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Dim, Iota, Value, dims, try_fold_symbolic
from graphkiln.ir.dtypes import INT64
from graphkiln.ops import dynamic, padding, views
from graphkiln.ops.arithmetic import equal, where
from graphkiln.ops.creation import full

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@operator("Concat", since=4)
def concat(*inputs: Value, axis: int) -> Value:
    # Exporters use an empty vector as the initial value, regardless of the rank of the other inputs.
    non_empty = [x for x in inputs if x.shape != (0,)] or inputs[:1]
    views.normalize_axis(axis, non_empty[0].rank)
    return non_empty[0] if len(non_empty) == 1 else views.concat(non_empty, axis)


@operator("Split", since=2)
def split(x: Value, split: Integers = (), *, axis: int = 0, num_outputs: int | None = None, node: Node) -> list[Value]:
    size, part_count = x.shape[views.normalize_axis(axis, x.rank)], num_outputs or len(node.outputs)
    if not (lengths := operands.convert_to_dims(split, "split")):
        part_size = size // part_count if num_outputs is None else dims.ceildiv(size, part_count)
        last_size = part_size if num_outputs is None else size - part_size * (part_count - 1)
        lengths = [*[part_size] * (len(node.outputs) - 1), last_size]
    if not len(lengths) == part_count == len(node.outputs):
        raise ShapeError(f"split has {len(lengths)} entries and {num_outputs=}, expected {len(node.outputs)}")
    return views.split_axis(x, axis, lengths, node.guards)


@operator("Slice")
def slice_(
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
    *,
    node: Node,
) -> Value:
    present = [operand for operand in (starts, ends, axes, steps) if operand is not None]
    message = "starts, ends, axes and steps must have equal lengths, got {} and {}"
    count = functools.reduce(lambda a, b: node.guards.require_equal(a, b, message), map(get_length, present))
    if steps is not None:
        ends = _replace_open_ends(_set_length(ends, count), _set_length(steps, count))
    if isinstance(count, int):
        axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
        bounds = [_set_length(operand, count) for operand in (starts, ends, steps)]
        if is_constant_operand(axes):
            return slice_axes(x, operands.require_constant_ints(axes, "axes"), bounds[0], bounds[1], bounds[2], node)
    # Give every axis that may be sliced a start, an end and a step.
    axis_count = x.rank if axes is not None else min(x.rank, dims.get_bounds(count)[1])
    indices = Iota(count)() if axes is None else cast_to_int64_vector(_set_length(axes, count))

    def expand_operand(operand: Integers | None, default: int) -> Integers:
        if operand is None:
            return [default] * axis_count
        values = cast_to_int64_vector(_set_length(operand, count))
        return dynamic.scatter_to_axes(values, indices, full([axis_count], default, INT64))

    bounds = [expand_operand(starts, 0), expand_operand(ends, dims.MAX_SIZE), expand_operand(steps, 1)]
    return slice_axes(x, range(axis_count), bounds[0], bounds[1], bounds[2], node)


def _replace_open_ends(ends: Integers, steps: Integers) -> Integers:
    """Return `ends` with the maximum int32 or int64 replaced by the start of the axis where `steps` is negative.

    ONNX Runtime interprets these values that way.
    """
    if is_constant_operand(steps) and min(operands.require_constant_ints(steps, "steps"), default=1) > 0:
        return ends
    values = cast_to_int64_vector(ends)
    if (array := try_fold_symbolic(values)) is not None and set(array.flat).isdisjoint(_OPEN_ENDS):
        return ends
    is_open = equal(values, _OPEN_ENDS[0]) | equal(values, _OPEN_ENDS[1])
    return where(is_open & (cast_to_int64_vector(steps) < 0), -_OPEN_ENDS[1], values)


def _set_length(operand: Integers, count: Dim) -> Integers:
    """Return `operand` with the length `count`, which its own length must equal at run time."""
    return views.reshape(operand, (count,)) if isinstance(operand, Value) else operand


@operator("Pad", since=2)
def pad(
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    node: Node,
) -> Value:
    count = x.rank if axes is None else axes.size
    node.guards.require_equal(get_length(pads), 2 * count, "len(pads)={} for {} axes", get_length(pads), count)
    pads = _set_length(pads, 2 * count)
    if axes is not None and not is_constant_operand(axes):
        halves = [views.narrow(cast_to_int64_vector(pads), 0, start, count) for start in (0, count)]
        pads = views.concat([dynamic.scatter_to_axes(half, axes, full([x.rank], 0, INT64)) for half in halves], 0)
        axes = None
    amounts = operands.convert_to_dims(pads, "pad", low=-dims.MAX_SIZE)
    padded = range(x.rank) if axes is None else operands.require_constant_ints(axes, "axes")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for index, axis in enumerate(padded):
        axis = views.normalize_axis(axis, x.rank)
        before[axis], after[axis] = amounts[index], amounts[index + len(padded)]
    index_mappings = {"edge": padding.clamp_indices, "reflect": padding.reflect_indices, "wrap": padding.wrap_indices}
    if index_mapping := operands.parse_enum("mode", mode, {"constant": None, **index_mappings}):
        return padding.pad_by_indexing(x, before, after, index_mapping)
    return views.pad(x, before, after, 0 if value is None else value)
