"""Reductions and scans over axes."""

from collections.abc import Sequence

from graphkiln.ir import Dim, Iota, Reduce, Scan, Value, dims, dtypes
from graphkiln.ir.reductions import get_identity
from graphkiln.ops.arithmetic import cast, equal, is_nan, upcast, where
from graphkiln.ops.views import align_to_axis, flip, normalize_axes, normalize_axis, pad, squeeze


def reduce(x: Value, combine: str, axes: Sequence[int] | None, keepdims: bool = True) -> Value:
    """Reduce `x` over `axes`, or all if None, with `combine`, keeping the reduced axes if `keepdims`.

    `combine` is "add", "mul", "max", "min" or "mean".
    """
    normalized = tuple(range(x.rank)) if axes is None else normalize_axes(axes, x.rank)
    if not normalized:
        return x
    result = Reduce(combine, None if axes is None else tuple(map(int, axes)))(x)
    return result if keepdims else squeeze(result, normalized)


def mean(x: Value, axes: Sequence[int] | None, keepdims: bool = True, *, is_zero_if_empty: bool = False) -> Value:
    """Average `x` over `axes`, kept if `keepdims`; an empty float mean is NaN, or 0 with `is_zero_if_empty`.

    An `axes` of None means all axes.
    """
    count = x.size if axes is None else dims.product(x.shape[axis] for axis in normalize_axes(axes, x.rank))
    if dtypes.is_integer(x.dtype):
        return _compute_integer_mean(x, axes, keepdims, dims.maximum(count, 1))
    divisor = dims.maximum(count, 1) if is_zero_if_empty else count
    return cast(reduce(upcast(x), "add", axes, keepdims) / divisor, x.dtype)


def arg_reduce(x: Value, combine: str, axis: int, keepdims: bool = True, select_last: bool = False) -> Value:
    """Return the index of the first `combine` extreme of `x` along `axis`, kept if `keepdims`; last if `select_last`.

    `combine` is "max" or "min". NaN takes precedence over every number.
    """
    size = x.shape[normalize_axis(axis, x.rank)]
    is_extreme = equal(x, reduce(x, combine, [axis]))
    if dtypes.is_float(x.dtype):
        is_extreme |= is_nan(x)
    indices = where(is_extreme, align_to_axis(Iota(size)(), axis, x.rank), 0 if select_last else size - 1)
    return reduce(indices, "max" if select_last else "min", [normalize_axis(axis, x.rank)], keepdims)


def scan(x: Value, combine: str, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """Scan `x` along `axis` with `combine`, backward if `reverse`. If `exclusive`, a result omits its own element."""
    axis = normalize_axis(axis, x.rank)
    flipped = [axis] if reverse else []
    x = flip(x, flipped)
    if exclusive:
        trailing = [0] * (x.rank - axis - 1)
        x = pad(x, [1, *trailing], [-1, *trailing], get_identity(combine, x.dtype))
    return flip(Scan(combine, axis)(x), flipped)


def _compute_integer_mean(x: Value, axes: Sequence[int] | None, keepdims: bool, count: Dim) -> Value:
    """Return the exact mean of the `count` elements of `x` over `axes`, which are kept if `keepdims`.

    It is truncated toward zero, and exact even if the sum overflows.
    """
    if x.dtype.itemsize < 8:
        return cast(reduce(cast(x, dtypes.INT64), "add", axes, keepdims) / count, x.dtype)
    # No type is wider, so quotients and remainders are summed separately.
    remainders = reduce(x.apply("rem", count), "add", axes, keepdims)
    quotient = reduce(x / count, "add", axes, keepdims) + remainders / count
    remainder = remainders.apply("rem", count)
    return quotient + cast((quotient < 0) & (remainder > 0), x.dtype) - cast((quotient > 0) & (remainder < 0), x.dtype)
