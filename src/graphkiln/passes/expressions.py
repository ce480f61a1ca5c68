"""Matchers for constants, affine maps, polynomials and products, independent of the order of the arithmetic."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyadd, polymul, polypow

from graphkiln.ir import Array, Bitcast, Cast, Constant, DType, Elementwise, Value, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import Clamp, Gelu, HardSwish, Silu
from graphkiln.ops.views import reshape
from graphkiln.rewrite import Context
from graphkiln.rewrite.patterns import get_kind
from graphkiln.rewrite.provenance import VIEW_OPS

POINTWISE_OPS = (Elementwise, Cast, Bitcast, Clamp, Gelu, Silu, HardSwish)
#: Bounds the work per node, which keeps every pass linear in the graph size.
MAX_MATCH_DEPTH = 8


def is_constant(value: Value) -> bool:
    return isinstance(value.op, Constant)


def get_array(value: Value) -> Array:
    """Return the elements of `value`, which must be a `Constant` node."""
    assert isinstance(value.op, Constant)
    return value.op.array


def skip_views(value: Value) -> Value:
    """Return the operand of the chain of views that ends in `value`, up to `MAX_MATCH_DEPTH` views deep."""
    for _ in range(MAX_MATCH_DEPTH):
        if not isinstance(value.op, VIEW_OPS):
            break
        value = value.inputs[0]
    return value


def get_splat_value(value: Value) -> Any:
    """Return the scalar that all elements of `value` equal if it is a constant or a view of one; otherwise None."""
    op = skip_views(value).op
    if not isinstance(op, Constant) or not op.array.size or dtypes.get_kind(op.array.dtype) == "x":
        return None
    if op.array.size > 1:
        bits = op.array.view(f"u{op.array.itemsize}")  # distinguishes +0 from -0
        if bits.flat[0] != bits.flat[-1] or np.any(bits != bits.flat[0]):
            return None
    return op.array.item(0)


def is_close(actual: float, expected: float, dtype: DType) -> bool:
    """Return whether `actual` is `expected`, up to rounding to `dtype` or to a literal of about six digits."""
    epsilon_count = 2 if dtype.itemsize == 2 else 32
    return math.isclose(actual, expected, rel_tol=epsilon_count * float(dtypes.get_float_info(dtype).eps))


def is_normal(values: Array | float, dtype: DType) -> bool:
    """Return whether all `values` are normal numbers of `dtype`: not zero, subnormal, infinite or NaN."""
    float_info, magnitudes = dtypes.get_float_info(dtype), np.abs(values)
    return bool(np.all((float(float_info.tiny) <= magnitudes) & (magnitudes <= float(float_info.max))))


def is_power_of_two(values: Array | float) -> Any:
    """Return for each of `values` whether its magnitude is a power of two, by which multiplication is exact."""
    return np.abs(np.frexp(values)[0]) == 0.5


def apply_factor(x: Value, factor: float) -> Value:
    """Return `x` times `factor`, without a new node if `factor` is 1."""
    return x if factor == 1 else x * factor


def expand_rank(value: Value, rank: int) -> Value:
    """Reshape `value` to `rank` with the leading unit axes that broadcasting would add."""
    return reshape(value, (*[1] * (rank - value.rank), *value.shape))


class Affine(NamedTuple):
    """The affine map ``slope * base + intercept``."""

    slope: float
    base: Value
    intercept: float


def match_affine_op(value: Value) -> Affine | None:
    """Match `value` as one operation between a finite splat constant and a float tensor of the same shape."""
    if (kind := get_kind(value)) not in ("add", "sub", "mul", "div", "neg") or not dtypes.is_float(value.dtype):
        return None
    if kind == "neg":
        return Affine(-1, value.inputs[0], 0)
    for is_swapped, (x, other) in enumerate((value.inputs, value.inputs[::-1])):
        if x.shape != value.shape or (scalar := get_splat_value(other)) is None or not math.isfinite(scalar):
            continue
        if kind == "add":
            return Affine(1, x, scalar)
        if kind == "sub":
            return Affine(-1, x, scalar) if is_swapped else Affine(1, x, -scalar)
        if scalar and not (kind == "div" and is_swapped):
            return Affine(scalar if kind == "mul" else 1 / scalar, x, 0)
    return None


def match_affine_chain(value: Value) -> Affine:
    """Compose the chain of operations with splat constants that ends in `value` into one affine map."""
    result = Affine(1, value, 0)
    for _ in range(MAX_MATCH_DEPTH):
        if (inner := match_affine_op(result.base)) is None:
            break
        result = Affine(result.slope * inner.slope, inner.base, result.intercept + result.slope * inner.intercept)
    return result


def match_polynomial(value: Value, x: Value, max_depth: int = MAX_MATCH_DEPTH) -> Array | None:
    """Return the coefficients of `value` as a polynomial in `x` of up to `max_depth` nested operations, or None.

    The coefficient of the lowest degree is first.
    """
    if value is x:
        return np.array([0.0, 1.0])
    if not max_depth or value.shape != x.shape or value.serial < x.serial:
        return None
    if affine := match_affine_op(value):
        inner = match_polynomial(affine.base, x, max_depth - 1)
        return None if inner is None else polyadd(inner * affine.slope, [affine.intercept])
    kind = get_kind(value)
    if kind not in ("add", "mul", "pow") or (left := match_polynomial(value.inputs[0], x, max_depth - 1)) is None:
        return None
    if kind == "pow":
        return polypow(left, int(exponent)) if (exponent := get_splat_value(value.inputs[1])) in (2, 3) else None
    if (right := match_polynomial(value.inputs[1], x, max_depth - 1)) is None:
        return None
    return polyadd(left, right) if kind == "add" else polymul(left, right)


@dataclass
class Product:
    """The factors of `root`: ``coefficient * product(numerators) / product(denominators)``."""

    root: Value
    coefficient: float
    numerators: list[Value]
    denominators: list[Value]

    def replace_factors(self, factors: list[Value], replacement: Value, multiplier: float = 1) -> Value | None:
        """Rebuild the product with `replacement` times `multiplier` instead of `factors`.

        Return None if the combined coefficient is not a normal number.
        """
        numerators, denominators = list(self.numerators), list(self.denominators)
        for factor in factors:
            (numerators if factor in numerators else denominators).remove(factor)
        if not is_normal(coefficient := multiplier * self.coefficient, self.root.dtype):
            return None
        result = replacement if is_close(coefficient, 1, self.root.dtype) else replacement * coefficient
        for factor in numerators:
            result *= factor
        for factor in denominators:
            result /= factor
        return broadcast_to(result, self.root.shape)


def flatten_product(root: Value, context: Context) -> Product:
    """Return the factors of the multiplications and divisions at `root` that have one use in `context`.

    An integer `root` has no factors.
    """
    product = Product(root, 1, [], [])
    worklist = [(root, True)] if dtypes.is_float(root.dtype) else []
    for _ in range(MAX_MATCH_DEPTH):
        if not worklist:
            break
        value, is_numerator = worklist.pop()
        if (kind := get_kind(value)) in ("mul", "div") and (value is root or context.has_one_use(value)):
            worklist += [(value.inputs[1], is_numerator == (kind == "mul")), (value.inputs[0], is_numerator)]
        elif (scalar := get_splat_value(value)) and math.isfinite(scalar):
            product.coefficient *= scalar if is_numerator else 1 / scalar
        else:
            (product.numerators if is_numerator else product.denominators).append(value)
    for value, is_numerator in worklist:
        (product.numerators if is_numerator else product.denominators).append(value)
    return product
