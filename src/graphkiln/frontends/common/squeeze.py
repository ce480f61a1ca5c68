"""Squeeze without axes, whose result rank depends on the dynamic dimensions of its operand."""

from graphkiln.frontends.common.specialization import resolve_dim
from graphkiln.ir import Value, constant, dims
from graphkiln.ir.dtypes import INT64
from graphkiln.ops.dynamic import compact_shape
from graphkiln.ops.views import reshape


def squeeze_unit_axes(x: Value) -> Value:
    """Remove every axis of dimension 1 from `x`. The node is translated once for each possible result rank."""
    shape = [size for size in x.shape if size != 1]
    flags = [dims.is_equal(size, 1) for size in shape]
    candidates = [axis for axis, flag in enumerate(flags) if flag != 0]
    unit_count = resolve_dim(dims.sum_dims(flags), len(candidates))
    if unit_count == len(candidates):
        shape = [size for axis, size in enumerate(shape) if axis not in candidates]
    elif unit_count:
        span = slice(candidates[0], candidates[-1] + 1)
        shape[span] = compact_shape(shape[span], constant(flags[span], INT64), len(shape[span]) - unit_count)
    return reshape(x, shape)
