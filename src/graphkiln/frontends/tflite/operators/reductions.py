"""Reduction and scan operators."""

from collections.abc import Sequence

from graphkiln.frontends.common.operands import is_constant_operand, require_constant_ints
from graphkiln.frontends.tflite.operands import read_axis
from graphkiln.frontends.tflite.registry import Node, operator
from graphkiln.ir import Value
from graphkiln.ops import dynamic
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.reductions import arg_reduce, mean, reduce, scan
from graphkiln.ops.views import reshape

_COMBINERS = {
    "SUM": "add", "REDUCE_PROD": "mul", "REDUCE_MAX": "max", "REDUCE_MIN": "min", "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}  # fmt: skip


@operator("MEAN", *_COMBINERS)
def import_reduction(x: Value, axes: Value, *, keep_dims: bool = False, node: Node) -> Value:
    def reduce_axes(x: Value, axes: Sequence[int], keepdims: bool = False) -> Value:
        combine = _COMBINERS.get(node.op_type)
        return reduce(x, combine, axes, keepdims) if combine else mean(x, axes, keepdims)

    if not x.rank:
        return x
    if is_constant_operand(axes):
        return reduce_axes(x, require_constant_ints(axes, "axes"), keep_dims)
    return dynamic.dynamic_reduce(x, axes, keep_dims, reduce_axes)


@operator("ARG_MAX", "ARG_MIN")
def import_arg_reduction(x: Value, axis: Value, *, node: Node) -> Value:
    return cast(arg_reduce(x, "max" if node.op_type == "ARG_MAX" else "min", read_axis(axis), False), node.dtype)


@operator("CUMSUM")
def cumsum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    if is_constant_operand(axis):
        return scan(x, "add", read_axis(axis), exclusive, reverse)
    return reshape(scan(dynamic.flatten_around_axis(x, axis), "add", 1, exclusive, reverse), x.shape)
