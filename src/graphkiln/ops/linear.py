"""Matrix multiplication, convolution and the determinant."""

from collections.abc import Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Conv, Dim, Iota, MatMul, ShapeGuards, Value, dims
from graphkiln.ir.movement import ensure_shape
from graphkiln.ir.value import align_shapes
from graphkiln.ops.arithmetic import cast, equal, upcast, where
from graphkiln.ops.control import LoopBodyResults, trace_loop
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather
from graphkiln.ops.pooling import Window
from graphkiln.ops.reductions import arg_reduce
from graphkiln.ops.views import align_to_axis, narrow, reshape, squeeze, unsqueeze


def matmul(a: Value, b: Value) -> Value:
    """Return the matmul of `a` and `b` as NumPy defines it: a vector `a` is a row, and a vector `b` a column."""
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b), [-2 if b.rank > 1 else -1])
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    return MatMul()(*(align_shapes([a, b], trailing=2) if a.rank and b.rank else (a, b)))


def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    before: Sequence[Dim] | None = None,
    after: Sequence[Dim] | None = None,
    groups: int = 1,
) -> Value:
    """Convolve `x` by `weight` in `groups` with `strides`, `dilations` and padding `before` and `after`; add `bias`.

    `x` is channels-first. The keywords are the attributes of `Conv`.
    """
    ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    op = Conv(tuple(strides or ones), tuple(dilations or ones), tuple(before or zeros), tuple(after or zeros), groups)
    result = op(x, weight)
    return result if bias is None else result + align_to_axis(bias, 1, x.rank)


def conv_with_window(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int, guards: ShapeGuards
) -> Value:
    """Convolve `x` with `weight` in `groups` over `window` and add `bias`; require a non-empty output in `guards`."""
    result = Conv(window.strides, window.dilations, window.before, window.after, groups)(x, weight)
    for size in result.shape[2:]:
        guards.require_at_least(size, 1, "the kernel exceeds the padded input: an output dimension is {}", size)
    return result if bias is None else result + align_to_axis(bias, 1, x.rank)


def determinant(x: Value) -> Value:
    """Return the determinant of each matrix in the last two axes of `x`, by elimination with partial pivoting."""
    if x.rank < 2:
        raise ShapeError(f"a determinant requires an input of rank 2 or more, got {x}")
    *batch_shape, size, _ = x.shape
    count = dims.product(batch_shape)
    matrices = reshape(ensure_shape(upcast(x), (*batch_shape, size, size)), (count, size, size))

    def eliminate_column(guards: ShapeGuards, iteration: Value, state: Sequence[Value]) -> LoopBodyResults:
        """Replace the matrix in `state` by its Schur complement in one `iteration`, adding shape checks to `guards`.

        The complement is one row and one column smaller.
        """
        matrix, product = state
        remaining = dims.maximum(matrix.shape[1] - 1, 0)
        guards.require_equal(matrix.shape[2], matrix.shape[1], "a determinant requires a square matrix, got {} by {}")
        guards.require_at_least(matrix.shape[1], 1, "the matrix has {} rows, but a pivot requires {}")
        batch, rows = unsqueeze(Iota(count)(), [1]), Iota(remaining)() + 1
        column, columns = squeeze(narrow(matrix, 2, 0, 1), [2]), narrow(matrix, 2, 1, remaining)
        pivot_row = arg_reduce(column.apply("abs"), "max", 1)
        pivot, others = gather(column, [batch, pivot_row]), where(equal(rows, pivot_row), 0, rows)
        factors = gather(column, [batch, others]) / where(equal(pivot, 0), 1, pivot)
        complement = gather(columns, [batch, others]) - unsqueeze(factors, [2]) * gather(columns, [batch, pivot_row])
        return True, [complement, product * squeeze(where(equal(pivot_row, 0), pivot, -pivot), [1])], []

    _, result = trace_loop(size, True, [matrices, full([count], 1, matrices.dtype)], eliminate_column)
    return cast(reshape(result, batch_shape), x.dtype)
