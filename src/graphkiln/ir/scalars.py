"""The table of scalar operations that `Elementwise` applies."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from graphkiln.ir import dims
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import Array


@dataclass(frozen=True)
class ScalarOp:
    """The signature and the evaluators of one scalar operation."""

    arity: int
    #: The accepted values of `dtypes.get_kind`.
    dtype_kinds: str
    evaluate: Callable[..., Array]
    evaluate_dims: Callable[..., Dim] | None = None
    #: The approximate number of vector instructions.
    cost: int = 1
    is_comparison: bool = False
    is_commutative: bool = False


def _divide_arrays(a: Array, b: Array) -> Array:
    """Divide the array `a` by `b`. Integer division truncates, and gives 0 for a divisor of 0."""
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _divide_dims(a: Dim, b: Dim) -> Dim:
    """Divide the dimension `a` by `b`, truncating toward zero."""
    a_sign, b_sign = (1 - 2 * dims.is_less(operand, 0) for operand in (a, b))
    if isinstance(b_sign, int) and dims.floordiv(a, b) * b == a:
        return dims.floordiv(a, b)
    return dims.floordiv(a * a_sign, b * b_sign) * a_sign * b_sign


def _compute_power(x: Array, exponent: Array) -> Array:
    """Raise `x` to `exponent` as C's ``pow`` does.

    For a scalar 0.5, NumPy takes the root, which differs at -0 and -infinity.
    """
    return np.asarray(np.power(np.where((exponent == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), exponent))


def _compute_erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _compute_sigmoid(x: Array) -> Array:
    exponential = np.exp(-np.abs(x))
    result: Array = np.where(x < 0, exponential, 1) / (1 + exponential)
    return result


_LIBM_FUNCTIONS = {
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

TABLE: dict[str, ScalarOp] = {
    "add": ScalarOp(2, "iuf", np.add, operator.add, is_commutative=True),
    "sub": ScalarOp(2, "iuf", np.subtract, operator.sub),
    "mul": ScalarOp(2, "iuf", np.multiply, operator.mul, is_commutative=True),
    "div": ScalarOp(2, "iuf", _divide_arrays, _divide_dims, cost=6),
    # The remainder of "div": it has the sign of the dividend.
    "rem": ScalarOp(2, "iuf", np.fmod, lambda a, b: a - _divide_dims(a, b) * b, cost=50),
    "pow": ScalarOp(2, "f", _compute_power, cost=200),
    # Both propagate NaN.
    "max": ScalarOp(2, "biuf", np.maximum, dims.maximum, is_commutative=True),
    "min": ScalarOp(2, "biuf", np.minimum, dims.minimum, is_commutative=True),
    "neg": ScalarOp(1, "iuf", np.negative, operator.neg),
    "abs": ScalarOp(1, "iuf", np.abs, lambda a: dims.maximum(a, -a)),
    "floor": ScalarOp(1, "f", np.floor),
    "ceil": ScalarOp(1, "f", np.ceil),
    # Ties round to even.
    "round": ScalarOp(1, "f", np.rint),
    "sqrt": ScalarOp(1, "f", np.sqrt, cost=8),
    "exp": ScalarOp(1, "f", np.exp, cost=14),
    "expm1": ScalarOp(1, "f", np.expm1, cost=20),
    "log": ScalarOp(1, "f", np.log, cost=24),
    "log1p": ScalarOp(1, "f", np.log1p, cost=30),
    "tanh": ScalarOp(1, "f", np.tanh, cost=24),
    "erf": ScalarOp(1, "f", _compute_erf, cost=24),
    "sigmoid": ScalarOp(1, "f", _compute_sigmoid, cost=22),
    "sin": ScalarOp(1, "f", np.sin, cost=40),
    "cos": ScalarOp(1, "f", np.cos, cost=40),
    **{name: ScalarOp(1, "f", function, cost=200) for name, function in _LIBM_FUNCTIONS.items()},
    "and": ScalarOp(2, "biu", np.bitwise_and, is_commutative=True),
    "or": ScalarOp(2, "biu", np.bitwise_or, is_commutative=True),
    "xor": ScalarOp(2, "biu", np.bitwise_xor, is_commutative=True),
    "not": ScalarOp(1, "biu", np.invert),
    # A count outside the type's width shifts every bit out. "shr" keeps the sign of a signed type.
    "shl": ScalarOp(2, "iu", np.left_shift),
    "shr": ScalarOp(2, "iu", np.right_shift),
    "equal": ScalarOp(2, "biuf", np.equal, dims.is_equal, is_comparison=True, is_commutative=True),
    "less": ScalarOp(2, "biuf", np.less, dims.is_less, is_comparison=True),
    "less_equal": ScalarOp(2, "biuf", np.less_equal, lambda a, b: dims.is_less(a, b + 1), is_comparison=True),
    # The first operand is a bool condition.
    "where": ScalarOp(3, "biufx", np.where, dims.select),
}

#: The bitwise operations on dimensions that represent bools.
BOOLEAN_DIM_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.is_equal(a, b),
    "not": lambda a: 1 - a,
}


def get_ufunc(combine: str) -> np.ufunc:
    """Return the NumPy ufunc of the reduction operation `combine`."""
    return cast(np.ufunc, TABLE[combine].evaluate)
