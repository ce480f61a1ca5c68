"""Elementwise operations other than Python's operators and `Value.apply`."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from graphkiln.ir import Cast, DType, Operand, Value, constant, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT64, INT64
from graphkiln.ir.value import broadcast_shapes, broadcast_to, elementwise

_MAX_OPERATOR_NODES = 256
_POWER_EXPANSIONS: dict[float, Callable[[Value], Value]] = {
    0.5: lambda x: x.apply("sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}
#: A larger exponent overflows every integer type, unless the base is 0, 1 or -1.
_EXPONENT_BITS = 6


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Convert `x` to `dtype`. A cast that undoes `upcast` is implicit; `low_precision.convert_dtype` always rounds."""
    if x.dtype == (target := np.dtype(dtype)):
        return x
    return Cast(target, is_implicit=x.dtype == dtypes.get_compute_dtype(target) and _is_upcast_from(x, target))(x)


def _is_upcast_from(x: Value, dtype: DType) -> bool:
    """Return whether `x` is computed in its own type from a value of `dtype`, within `_MAX_OPERATOR_NODES` nodes."""
    nodes = [x]
    for node in itertools.islice(nodes, _MAX_OPERATOR_NODES):
        if isinstance(node.op, Cast) and node.inputs[0].dtype == dtype:
            return True
        nodes += [operand for operand in node.inputs if operand.dtype == x.dtype and operand not in nodes]
    return False


def upcast(x: Value) -> Value:
    """Convert `x` to float32 if it is a 16-bit float, for sums and statistics."""
    return cast(x, dtypes.get_compute_dtype(x.dtype))


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    return elementwise("where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("min", a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def equal(a: Operand, b: Operand) -> Value:
    return elementwise("equal", a, b)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def is_finite(x: Value) -> Value:
    return x.apply("abs") < math.inf


def sign(x: Value) -> Value:
    return where(x > 0, 1, x if dtypes.get_kind(x.dtype) == "u" else where(x < 0, -1, x))


def modulo(a: Value, b: Value) -> Value:
    """Return the remainder of ``a / b`` that has the sign of the divisor `b`."""
    remainder = a.apply("rem", b)
    if dtypes.get_kind(a.dtype) == "u":
        return remainder
    signed_zero = where(b < 0, constant(-0.0, a.dtype), 0) if dtypes.is_float(a.dtype) else None
    result = where(((remainder < 0) ^ (b < 0)) & ~equal(remainder, 0), remainder + b, remainder)
    return result if signed_zero is None else where(equal(remainder, 0), signed_zero, result)


def floor_divide(a: Value, b: Value) -> Value:
    """Return the quotient of the integers `a` and `b`, rounded down."""
    return a / b - cast(~equal(a.apply("rem", b), modulo(a, b)), a.dtype)


def softplus(x: Value) -> Value:
    """Return ``log(1 + exp(x))`` for each element of `x`, computed without overflow."""
    return maximum(x, 0) + (-x.apply("abs")).apply("exp").apply("log1p")


def power(x: Value, exponent: Value) -> Value:
    """Return `x` raised to `exponent`, in the dtype of `x`."""
    if exponent.size == 1 and (array := try_fold_constant(exponent)) is not None:
        number = float(array.item())
        if abs(number) in _POWER_EXPANSIONS and (dtypes.is_float(x.dtype) or number >= 1):
            result = _POWER_EXPANSIONS[abs(number)](upcast(x))
            result = cast(result if number > 0 else 1 / result, x.dtype)
            return broadcast_to(result, broadcast_shapes(x.shape, exponent.shape))
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(exponent.dtype):
        return _compute_integer_power(x, cast(exponent, INT64))
    needs_float64 = not dtypes.is_float(x.dtype) or exponent.dtype == FLOAT64
    compute_dtype = FLOAT64 if needs_float64 else dtypes.get_compute_dtype(x.dtype)
    return cast(cast(x, compute_dtype).apply("pow", cast(exponent, compute_dtype)), x.dtype)


def _compute_integer_power(x: Value, exponent: Value) -> Value:
    """Raise `x` to `exponent` by repeated squaring, because floats would round results above 2**53."""
    max_exponent = 2**_EXPONENT_BITS - 1
    bits = where((exponent < 0) | (exponent > max_exponent), (exponent & 1) + (max_exponent - 1), exponent)
    result, square = constant(1, x.dtype), x
    for bit in range(_EXPONENT_BITS):
        result = where(equal(bits & (1 << bit), 0), result, result * square)
        square = square * square
    return where((exponent < 0) & ~equal(x.apply("abs"), 1), 0, result)


def round_half_away(x: Value) -> Value:
    """Round `x` to the nearest integer, with ties away from zero."""
    return where(x < 0, (x - 0.5).apply("ceil"), (x + 0.5).apply("floor"))


def atan2(y: Value, x: Value) -> Value:
    """Return the arctangent of `y` over `x`, with the quadrants of C's ``atan2``."""

    def is_negative(number: Value) -> Value:
        return (number < 0) | (1 / number < 0)  # the reciprocal has the sign of a zero

    angle = where(equal(y, 0) & equal(x, 0), y, y / x).apply("atan")
    return where(is_negative(x), angle + where(is_negative(y), constant(-math.pi, x.dtype), math.pi), angle)
