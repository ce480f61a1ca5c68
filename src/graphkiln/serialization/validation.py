"""Validation of untrusted nodes: the invariants that type inference assumes of the code that builds a graph."""

import math
import string

from graphkiln.abi import MAX_ERROR_ARGUMENTS
from graphkiln.errors import ShapeError
from graphkiln.ir import Concat, Dim, Gather, Reduce, Reindex, Scan, Scatter, ShapeGuards, Sizes, Value, dims
from graphkiln.ops.normalization import LayerNorm, RmsNorm, Softmax

_OUT_OF_BOUNDS_MESSAGE = "a strided view is out of the bounds of its operand"


def validate_node(node: Value, guards: ShapeGuards) -> None:
    """Raise `ValueError`, or add to `guards`, unless the kernel of `node` provably stays within its operands."""
    match node.op:
        case Concat(axis) | Gather(axis) | Scatter(axis) | Scan(_, axis) | Softmax(axis):
            _validate_axes([axis], node)
        case Reduce(_, None):
            raise ValueError("a reduction must list its axes, got axes=null")
        case Reduce(_, tuple(axes)) | LayerNorm(axes) | RmsNorm(axes):
            _validate_axes(list(axes), node)
        case Sizes(elements, shape):
            if len(elements) != math.prod(shape) or min(shape, default=0) < 0:
                raise ValueError(f"a sizes node has {len(elements)} elements, which does not match shape={shape}")
        case Reindex() as view:
            _validate_axes(sorted({axis for axis in view.axes if axis is not None}), node)
            _validate_view(view, node.inputs[0], guards)
    combiners = (None, "add", "mul", "max", "min", *(["mean"] if isinstance(node.op, Reduce) else []))
    if isinstance(node.op, Reduce | Scan | Scatter) and node.op.combine not in combiners:
        raise ValueError(f"combine={node.op.combine!r} is not valid for {node.op.kind}")


def _validate_axes(axes: list[int], node: Value) -> None:
    if axes != sorted(set(axes).intersection(range(node.inputs[0].rank))):
        raise ValueError(f"axes={axes} are not sorted, distinct axes of {node.inputs[0]}")


def _validate_view(view: Reindex, operand: Value, guards: ShapeGuards) -> None:
    """Require in `guards` that every index of `view` is within `operand`."""
    index_ranges: list[tuple[Dim, Dim]] = [(start, start) for start in view.starts]
    margins: list[Dim] = []
    for count, axis, step in zip(view.shape, view.axes, view.steps, strict=True):
        if axis is not None and count != 1:
            low, high = index_ranges[axis]
            index_ranges[axis] = low + dims.minimum(step, 0) * (count - 1), high + dims.maximum(step, 0) * (count - 1)
            if not dims.is_always_within(step, -1, 1):  # their product must not wrap around in 64 bits
                margins += [dims.MAX_SIZE - count, dims.MAX_SIZE - step, dims.MAX_SIZE + step]
    for (low, high), size in zip(index_ranges, operand.shape, strict=True):
        margins += [low, size - 1 - high]
    for margin in margins:
        if not dims.is_always_le(0, margin):
            # An empty view reads nothing, so its start is irrelevant.
            for count in dict.fromkeys(view.shape):
                margin = dims.maximum(margin, -count) if dims.get_bounds(count)[0] < 1 else margin
            try:
                guards.require_at_least(margin, 0, _OUT_OF_BOUNDS_MESSAGE)
            except ShapeError:
                raise ValueError(_OUT_OF_BOUNDS_MESSAGE) from None


def validate_message(message: str, argument_count: int) -> None:
    """Raise `ValueError` unless `message` has only plain ``{}`` fields, at most `argument_count` of them.

    Any other replacement field could access attributes or allocate arbitrary amounts of memory.
    """
    fields = [field for _, *field in string.Formatter().parse(message) if field[0] is not None]
    if not len(fields) <= argument_count <= MAX_ERROR_ARGUMENTS or any(any(field) for field in fields):
        raise ValueError(f"the guard message {message!r} is not a plain format string for {argument_count} arguments")
