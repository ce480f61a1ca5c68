"""Value range analysis: the minimum and maximum that the elements of an integer tensor can have."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from graphkiln import ir
from graphkiln.ir import DType, Graph, Value, dims, dtypes
from graphkiln.ir.graph import list_post_order
from graphkiln.ir.reductions import get_identity

#: An inclusive interval.
Range: TypeAlias = tuple[int, int]


def _compute_hull(values: Iterable[int]) -> Range:
    """Return the smallest range that contains `values`, or (0, 0) if there are none."""
    points = list(values) or [0]
    return min(points), max(points)


def _join_ranges(*ranges: Range) -> Range:
    return _compute_hull(bound for interval in ranges for bound in interval)


def _infer_div_range(a: Range, b: Range) -> Range:
    """Return the range of `a` divided by `b`. A quotient is at most its dividend in magnitude, and x / 0 is 0."""
    if a[0] >= 0 and b[0] >= 0:
        return 0, a[1] // max(b[0], 1)
    return -max(-a[0], a[1]), max(-a[0], a[1])


def _infer_rem_range(a: Range, b: Range) -> Range:
    max_magnitude = max(-b[0], b[1], 1) - 1
    return max(min(a[0], 0), -max_magnitude), min(max(a[1], 0), max_magnitude)


def _infer_and_range(a: Range, b: Range) -> Range | None:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else None


def _infer_or_range(a: Range, b: Range) -> Range | None:
    return (0, (1 << max(a[1], b[1]).bit_length()) - 1) if min(a[0], b[0]) >= 0 else None


#: The result range of each scalar operation on unbounded integers. A result outside its dtype wraps to any value.
TRANSFER_FUNCTIONS: dict[str, Callable[..., Range | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _compute_hull(m * n for m in a for n in b),
    "div": _infer_div_range,
    "rem": _infer_rem_range,
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "and": _infer_and_range,
    "or": _infer_or_range,
    "xor": _infer_or_range,
    "where": lambda _, true_range, false_range: _join_ranges(true_range, false_range),
}


def _get_dtype_range(dtype: DType) -> Range:
    low, high = dtypes.get_value_range(dtype)
    return int(low), int(high)


def is_representable(interval: Range, dtype: DType) -> bool:
    """Return whether `dtype` holds every integer in `interval`."""
    low, high = _get_dtype_range(dtype)
    return low <= interval[0] and interval[1] <= high


def _infer_reduction_range(node: Value, combine: str, axes: Iterable[int], operand: Range) -> Range | None:
    """Return the range of `node`, a `combine` reduction or scan over `axes` of values in the range `operand`.

    The range covers the partial results in any order.
    """
    min_count, max_count = dims.get_bounds(dims.product(node.inputs[0].shape[axis] for axis in axes))
    if combine == "add":
        return _compute_hull((0, operand[0] * max_count, operand[1] * max_count))
    if combine == "mul":
        return (min(operand[0], 0), 1) if operand[0] >= -1 and operand[1] <= 1 else None
    if min_count > 0 or isinstance(node.op, ir.Scan):
        return operand
    return _compute_hull((*operand, int(get_identity(combine, node.dtype))))


def _infer_range(node: Value, operands: list[Range]) -> Range | None:
    """Return the range of `node` without wraparound, given the ranges `operands`, or None if it is unknown."""
    match node.op:
        case ir.Constant(array):
            return (int(array.min()), int(array.max())) if array.size else (0, 0)
        case ir.Sizes(elements):
            return _join_ranges(*map(dims.get_bounds, elements))
        case ir.Iota(length):
            return 0, max(dims.get_bounds(length)[1] - 1, 0)
        case ir.Sort():
            return 0, max(dims.get_bounds(node.inputs[0].shape[-1])[1] - 1, 0)
    if len(operands) < len(node.inputs) or node.dtype == dtypes.BOOL:
        return None
    match node.op:
        case ir.Elementwise(name) if name in TRANSFER_FUNCTIONS:
            return TRANSFER_FUNCTIONS[name](*operands)
        case ir.Cast() | ir.Reshape() | ir.Reindex() | ir.Gather() | ir.BindSymbol():
            return operands[0]
        case ir.Concat() | ir.Pad():
            return _join_ranges(*operands)
        case ir.Reduce(combine) as reduction:
            return _infer_reduction_range(node, combine, reduction.resolve_axes(node.rank), operands[0])
        case ir.Scan(combine, axis):
            return _infer_reduction_range(node, combine, [axis], operands[0])
    return None


class RangeAnalysis:
    """A lazy, memoized range analysis of integer and bool nodes, including those built after `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.ranges: dict[Value, Range] = {}

    def get_range(self, value: Value) -> Range:
        """Return the range of the elements of `value`."""
        if value not in self.ranges:
            for node in list_post_order([value], self._list_unvisited_operands, set()):
                interval = _infer_range(node, [self.ranges[x] for x in node.inputs if x in self.ranges])
                if interval is None or not is_representable(interval, node.dtype):
                    interval = _get_dtype_range(node.dtype)
                self.ranges[node] = interval
        return self.ranges[value]

    def _list_unvisited_operands(self, node: Value) -> list[Value]:
        return [x for x in node.inputs if dtypes.get_kind(x.dtype) in "biu" and x not in self.ranges]
