"""The reduction and cumulative operators."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphkiln.frontends.common.operands import Integers, is_constant_operand, require_constant_ints, resolve_length
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.ir import Value, dtypes
from graphkiln.ops import dynamic
from graphkiln.ops.arithmetic import cast, is_finite, upcast, where
from graphkiln.ops.reductions import arg_reduce, mean, reduce, scan
from graphkiln.ops.views import normalize_axis, reshape

Axes: TypeAlias = Sequence[int] | None


def _cast_to_float(x: Value) -> Value:
    return upcast(x) if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT64)


def _sum_squares(x: Value, axes: Axes, keepdims: bool) -> Value:
    return reduce(x * x, "add", axes, keepdims)


def _logsumexp(x: Value, axes: Axes, keepdims: bool) -> Value:
    x = _cast_to_float(x)
    maximum = reduce(x, "max", axes)
    shift = where(is_finite(maximum), maximum, 0)
    total = reduce((x - shift).apply("exp"), "add", axes, keepdims)
    return total.apply("log") + reshape(shift, total.shape)


_REDUCTIONS: dict[str, Callable[[Value, Axes, bool], Value]] = {
    "ReduceMax": lambda x, axes, keepdims: reduce(x, "max", axes, keepdims),
    "ReduceMin": lambda x, axes, keepdims: reduce(x, "min", axes, keepdims),
    "ReduceSum": lambda x, axes, keepdims: reduce(x, "add", axes, keepdims),
    "ReduceProd": lambda x, axes, keepdims: reduce(x, "mul", axes, keepdims),
    "ReduceMean": lambda x, axes, keepdims: mean(x, axes, keepdims, is_zero_if_empty=True),
    "ReduceL1": lambda x, axes, keepdims: reduce(x.apply("abs"), "add", axes, keepdims),
    "ReduceL2": lambda x, axes, keepdims: _sum_squares(_cast_to_float(x), axes, keepdims).apply("sqrt"),
    "ReduceSumSquare": lambda x, axes, keepdims: _sum_squares(upcast(x), axes, keepdims),
    "ReduceLogSum": lambda x, axes, keepdims: reduce(_cast_to_float(x), "add", axes, keepdims).apply("log"),
    "ReduceLogSumExp": _logsumexp,
}


@operator(*_REDUCTIONS)
def apply_reduction(
    x: Value, axes: Integers = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0, node: Node
) -> Value:
    function, keeps_dims = _REDUCTIONS[node.op_type], bool(keepdims)
    if not resolve_length(axes, "axes"):
        result = function(x, [] if noop_with_empty_axes else None, keeps_dims)
    elif isinstance(axes, Value) and not is_constant_operand(axes):
        result = dynamic.dynamic_reduce(x, axes, keeps_dims, lambda y, y_axes: function(y, y_axes, False))
    elif x.rank == 0:  # ONNX Runtime accepts the axes 0 and -1 of a scalar
        result = function(reshape(x, (1,)), require_constant_ints(axes, "axes"), False)
    else:
        result = function(x, require_constant_ints(axes, "axes"), keeps_dims)
    return cast(result, x.dtype)


@operator("ArgMax", "ArgMin")
def apply_arg_reduction(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node) -> Value:
    if x.rank == 0:
        x, keepdims = reshape(x, (1,)), 0
    node.guards.require_at_least(x.shape[normalize_axis(axis, x.rank)], 1, "axis has length {}, expected at least {}")
    return arg_reduce(x, node.op_type[-3:].lower(), axis, bool(keepdims), bool(select_last_index))


@operator("CumSum", "CumProd")
def apply_scan(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0, node: Node) -> Value:
    combine = "add" if node.op_type == "CumSum" else "mul"
    if is_constant_operand(axis):
        rows, (scan_axis,) = x, require_constant_ints(axis, "axis")
    else:
        rows, scan_axis = dynamic.flatten_around_axis(x, axis), 1
    return reshape(scan(rows, combine, scan_axis, bool(exclusive), bool(reverse)), x.shape)
