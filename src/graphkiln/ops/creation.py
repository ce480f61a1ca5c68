"""Creation of tensors from dimensions and scalars."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Cast, Dim, DType, Iota, Shape, Value, constant, dims, dtypes, try_fold_symbolic
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, equal, floor_divide, maximum, upcast
from graphkiln.ops.control import extract_dim
from graphkiln.ops.views import align_to_axis, reshape, unsqueeze


def full(shape: Sequence[Dim], fill: float, dtype: DType) -> Value:
    """Return a tensor of `shape` and `dtype` whose elements are all `fill`."""
    return broadcast_to(constant(fill, dtype), shape)


def build_axis_iota(size: Dim, axis: int, rank: int) -> Value:
    """Return the first `size` indices along `axis`, shaped to broadcast against a tensor of `rank`."""
    return align_to_axis(Iota(size)(), axis, rank)


def build_flat_indices(shape: Shape) -> Value:
    """Return a tensor of `shape` whose elements are their own row-major indices."""
    return reshape(Iota(dims.product(shape))(), shape)


def arange(start: Value, stop: Value, step: Value) -> Value:
    """Return the range from `start` to the exclusive `stop` by `step`, which have one element each."""
    dtype = start.dtype
    start, stop, step = (upcast(reshape(x, ())) for x in (start, stop, step))
    first, end, stride = map(_try_fold_integer, (start, stop, step))
    if stride == 0:
        raise ShapeError("the step of a range must be nonzero, got 0")
    if first is not None and end is not None and isinstance(stride, int):
        count = dims.maximum(dims.ceildiv(end - first if stride > 0 else first - end, abs(stride)), 0)
    elif dtypes.is_float(dtype):
        count = extract_dim(maximum(((stop - start) / step).apply("ceil"), 0), "range")
    else:
        distance = cast(stop, dtypes.INT64) - cast(start, dtypes.INT64)
        quotient = distance if stride == 1 else -floor_divide(-distance, cast(step, dtypes.INT64))
        count = extract_dim(maximum(quotient, 0), "range")
    if isinstance(count, int) and count > dims.MAX_SIZE:
        raise ShapeError(f"the range length {count} exceeds the maximum dimension {dims.MAX_SIZE}")
    result = Iota(count, start.dtype)()
    result = result if stride == 1 else result * step
    return cast(result if first == 0 else result + start, dtype)


def _try_fold_integer(x: Value) -> Dim | None:
    """Return the scalar `x` as a dimension, or None. Exporters often cast a dimension to a float for a range."""
    if isinstance(x.op, Cast) and dtypes.is_float(x.dtype) and dtypes.is_integer(x.inputs[0].dtype):
        x = x.inputs[0]
    number = None if (array := try_fold_symbolic(x)) is None else array.item()
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    return number


def build_diagonal_offsets(x: Value) -> Value:
    """Return ``column - row`` for each element of the last two axes of `x`."""
    if x.rank < 2:
        raise ShapeError(f"a diagonal requires an input of rank 2 or more, got {x}")
    return build_axis_iota(x.shape[-1], 1, 2) - build_axis_iota(x.shape[-2], 0, 2)


def one_hot(indices: Value, class_count: Dim, axis: int) -> Value:
    """Insert an `axis` of `class_count` bools that is true at `indices`, and all false for an index out of range."""
    expanded = unsqueeze(cast(indices, dtypes.INT64), [axis])
    return equal(expanded, build_axis_iota(class_count, axis, expanded.rank))
