"""Algebraic simplification (simplify-arithmetic) that preserves NaN and infinity: a float ``x * 0`` stays."""

import math

import numpy as np

from graphkiln.ir import Cast, Constant, DType, Reduce, Value, constant, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import where
from graphkiln.passes.expressions import get_array, get_splat_value, is_normal, is_power_of_two, match_affine_op
from graphkiln.passes.range_analysis import RangeAnalysis
from graphkiln.passes.rounding_sensitivity import is_rounding_relaxed
from graphkiln.rewrite import Context, capture, match, rule, single_use
from graphkiln.rewrite.patterns import Kind, get_kind, list_operand_orders

x, y = capture("x"), capture("y")


def _is_identity_element(kind: Kind, scalar: float, dtype: DType) -> bool:
    """Return whether `scalar` is a right identity of the operation `kind` on `dtype`."""
    if kind in ("mul", "div"):
        return scalar == 1
    if kind in ("add", "sub") and dtypes.is_float(dtype):
        # Adding +0 turns -0 into +0, which changes the sign of the infinity that a later division gives.
        return scalar == 0 and (math.copysign(1, scalar) < 0) == (kind == "add")
    return dtype == dtypes.BOOL and scalar == 1 if kind == "and" else scalar == 0


@rule(match(["add", "sub", "mul", "div", "and", "or", "xor"]), "drop-trivial-operand")
def remove_trivial_operand(root: Value) -> Value | None:
    """Simplify `root` if an operand is the identity element or, for integers and bools, the absorbing element."""
    kind = get_kind(root)
    for x, other in list_operand_orders(root):
        if not other.is_constant_foldable or (scalar := get_splat_value(other)) is None:
            continue
        if _is_identity_element(kind, scalar, root.dtype):
            return broadcast_to(x, root.shape)
        is_absorbing_zero = kind in ("mul", "and") and scalar == 0 and not dtypes.is_float(root.dtype)
        if is_absorbing_zero or (kind == "or" and root.dtype == dtypes.BOOL):
            return broadcast_to(other, root.shape)
    return None


@rule(match(["neg", "not"], x), "cancel-double-negation")
def cancel_double_negation(root: Value, x: Value) -> Value | None:
    return x.inputs[0] if x.op == root.op else None


@rule(match(Reduce, x), "drop-reduction-of-one")
def remove_unit_axis_reduction(root: Value, x: Value) -> Value | None:
    return x if x.shape == root.shape else None


@rule(match("where"), "simplify-where")
def simplify_where(root: Value) -> Value | None:
    """Simplify the select `root` if its condition is constant or negated, or if both of its values are the same."""
    condition, true_value, false_value = root.inputs
    if (is_true := get_splat_value(condition)) is not None or true_value is false_value:
        return broadcast_to(true_value if is_true else false_value, root.shape)
    return where(condition.inputs[0], false_value, true_value) if get_kind(condition) == "not" else None


@rule(match(["less", "less_equal", "equal"]), "decide-comparison")
def fold_comparison(root: Value, context: Context) -> Value | None:
    """Fold the integer comparison `root` if the operand ranges in `context` determine its result.

    An example is a mask that masks no element.
    """
    if not dtypes.is_integer(root.inputs[0].dtype):
        return None
    (a_min, a_max), (b_min, b_max) = map(context.analysis(RangeAnalysis).get_range, root.inputs)
    is_always_true, is_always_false = {
        "less": (a_max < b_min, a_min >= b_max),
        "less_equal": (a_max <= b_min, a_min > b_max),
        "equal": (a_min == a_max == b_min == b_max, a_max < b_min or a_min > b_max),
    }[root.op.kind]
    return broadcast_to(constant(is_always_true), root.shape) if is_always_true or is_always_false else None


@rule(match("pow", x, y), "expand-power")
def expand_power(root: Value, x: Value, y: Value, context: Context) -> Value | None:
    """Expand `root`, `x` to the power `y`, if `y` is 1, 2 or -1, or if it is 3 and rounding is relaxed in `context`.

    The exponent 0.5 stays, because unlike sqrt it maps minus infinity to infinity.
    """
    if (exponent := get_splat_value(y)) in (1, 2, -1):
        return broadcast_to(x if exponent == 1 else x * x if exponent == 2 else 1 / x, root.shape)
    return broadcast_to(x * x * x, root.shape) if exponent == 3 and is_rounding_relaxed(root, context) else None


@rule(x / capture("y", match(Constant)), "multiply-by-reciprocal")
def multiply_by_reciprocal(root: Value, x: Value, y: Value, context: Context) -> Value | None:
    """Rewrite the division `root` as `x` times the reciprocal of the constant `y`, if `context` allows it.

    This is exact for powers of two, and otherwise adds one rounding.
    """
    if not dtypes.is_float(root.dtype) or root.is_constant_foldable:
        return None
    divisor = np.asarray(get_array(y), float)
    if not is_normal(divisor, y.dtype) or not is_normal(1 / divisor, y.dtype):
        return None
    is_allowed = np.all(is_power_of_two(divisor)) or is_rounding_relaxed(root, context)
    return x * constant(1 / divisor, y.dtype) if is_allowed else None


@rule(match("mul", single_use(capture("x", match("mul"))), match(Constant)), "merge-factors")
def merge_factors(root: Value, x: Value, context: Context) -> Value | None:
    """Merge the splat factors of `root` and its operand `x`, if that is exact or rounding is relaxed in `context`."""
    if not (outer := match_affine_op(root)) or outer.base is not x or not (inner := match_affine_op(x)):
        return None
    factor, is_exact = inner.slope * outer.slope, is_power_of_two(inner.slope) or is_power_of_two(outer.slope)
    is_allowed = is_normal(factor, root.dtype) and (is_exact or is_rounding_relaxed(root, context))
    return inner.base * factor if is_allowed else None


@rule(match(["max", "min"], x, y), "form-clamp")
def convert_min_max_to_clamp(root: Value, x: Value, y: Value) -> Value | None:
    if not dtypes.is_float(root.dtype) or (bound := get_splat_value(y)) is None or math.isnan(bound):
        return None
    return broadcast_to((Clamp(low=bound) if get_kind(root) == "max" else Clamp(high=bound))(x), root.shape)


@rule(match(Clamp, single_use(capture("x", match(Clamp)))), "merge-clamps")
def merge_clamps(root: Value, x: Value) -> Value:
    assert isinstance(root.op, Clamp)
    assert isinstance(x.op, Clamp)
    return x.op.compose_clamp(root.op)(*x.inputs)


def _is_lossless_cast(source: DType, target: DType) -> bool:
    """Return whether `target` represents every value of `source` exactly."""
    if dtypes.is_float(source):
        return dtypes.is_float(target) and target.itemsize > source.itemsize
    low, high = dtypes.get_value_range(source)
    if dtypes.is_float(target):
        return bool(max(-low, high) <= 2 ** (dtypes.get_float_info(target).nmant + 1))
    return dtypes.get_value_range(target)[0] <= low and high <= dtypes.get_value_range(target)[1]


@rule(match(Cast, x), "skip-lossless-cast")
def skip_lossless_cast(root: Value, x: Value) -> Value | None:
    """Remove the cast `root` if it keeps the dtype, or bypass its operand `x` if that is a lossless cast."""
    if x.dtype == root.dtype:
        return x
    if not isinstance(x.op, Cast) or not _is_lossless_cast((source := x.inputs[0]).dtype, x.dtype):
        return None
    # An out-of-range value saturates in a cast from a float, but wraps in a cast from another integer.
    is_saturating = dtypes.is_integer(source.dtype) and dtypes.is_float(x.dtype) and dtypes.is_integer(root.dtype)
    if is_saturating and not _is_lossless_cast(source.dtype, root.dtype):
        return None
    return source if source.dtype == root.dtype else root.op(source)


RULES = (
    remove_trivial_operand, cancel_double_negation, remove_unit_axis_reduction, simplify_where, fold_comparison,
    expand_power, multiply_by_reciprocal, merge_factors, convert_min_max_to_clamp, merge_clamps, skip_lossless_cast,
)  # fmt: skip
