"""The linear algebra operators MatMul, Gemm, Einsum and Det."""

from typing import Any

from graphkiln.errors import ShapeError
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir import Value, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import linear
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.einsum import einsum
from graphkiln.ops.linear import determinant
from graphkiln.ops.views import move_axis, unsqueeze

operator("MatMul")(linear.matmul)


@operator("Gemm", since=7)
def gemm(a: Value, b: Value, c: Value | None = None, **attributes: Any) -> Value:
    """Import Gemm of `a`, `b` and the addend `c` with `attributes`, for the opsets before 29.

    `a` must be a matrix. As in ONNX Runtime, a vector is taken as one row.
    """
    return batched_gemm(unsqueeze(a, [0]) if a.rank == 1 else a, b, c, **attributes)


@operator("Gemm", since=29)
def batched_gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, trans_a: int = 0, trans_b: int = 0
) -> Value:
    if b.rank != 2:
        raise ShapeError(f"B must have rank 2, got {b}")
    result = linear.matmul(move_axis(a, -1, -2) if trans_a and a.rank > 1 else a, move_axis(b, 0, 1) if trans_b else b)
    has_fractional_factor = dtypes.is_integer(a.dtype) and (alpha % 1 or beta % 1)

    def apply_factor(x: Value, factor: float) -> Value:
        x = cast(x, dtypes.FLOAT64) if has_fractional_factor else x
        return x if factor == 1 else x * factor

    result = apply_factor(result, alpha)
    if c is not None and beta != 0:
        result = broadcast_to(result + apply_factor(c, beta), result.shape)
    return cast(result, a.dtype)


operator("Det", since=11)(determinant)


@operator("Einsum", since=12)
def einsum_(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)
