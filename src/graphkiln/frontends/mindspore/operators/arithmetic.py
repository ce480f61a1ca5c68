"""Elementwise arithmetic, comparison and logical operators."""

import functools
import math
import operator
from collections.abc import Callable

from graphkiln.frontends.common.tensorflow_ops import floor_div, square, squared_difference
from graphkiln.frontends.mindspore.conversions import Item, flatten_item, parse_enum_attribute, promote_types
from graphkiln.frontends.mindspore.registry import Node, both, lite, mindir
from graphkiln.ir import DType, Value, dtypes, try_fold_constant, try_fold_symbolic
from graphkiln.ops import arithmetic, low_precision
from graphkiln.ops.activations import Clamp
from graphkiln.ops.arithmetic import cast, equal, is_nan, maximum, minimum, where


def _cast_to_float(x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT32)


def _cast_to_bool(x: Value) -> Value:
    return cast(x, dtypes.BOOL)


def _apply_rounding(x: Value, function_name: str) -> Value:
    return x.apply(function_name) if dtypes.is_float(x.dtype) else x


def _round_toward_zero(x: Value) -> Value:
    return where(x < 0, _apply_rounding(x, "ceil"), _apply_rounding(x, "floor"))


_SHARED_UNARY_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Abs": lambda x: x.apply("abs"),
    "Neg": operator.neg,
    "Floor": lambda x: _apply_rounding(x, "floor"),
    "Ceil": lambda x: _apply_rounding(x, "ceil"),
    "Square": square,
    "Rsqrt": lambda x: 1 / _cast_to_float(x).apply("sqrt"),
    "Reciprocal": lambda x: 1 / _cast_to_float(x),
    "LogicalNot": lambda x: ~_cast_to_bool(x),
    "IsFinite": lambda x: arithmetic.is_finite(_cast_to_float(x)),
}
_MINDIR_UNARY_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Sign": arithmetic.sign,
    "Trunc": _round_toward_zero,
    "Erfc": lambda x: 1 - _cast_to_float(x).apply("erf"),
    "IsNan": is_nan,
    "IsInf": lambda x: equal(_cast_to_float(x).apply("abs"), math.inf),
}
#: Each row holds a function, its MindIR operator names and its Lite operator names.
_BINARY_TABLE: tuple[tuple[Callable[[Value, Value], Value], str, str], ...] = (
    (operator.add, "Add", "AddFusion"),
    (operator.sub, "Sub", "SubFusion"),
    (operator.mul, "Mul Muls", "MulFusion"),
    (arithmetic.power, "Pow PowTensorScalar PowScalarTensor", ""),
    (floor_div, "FloorDiv FloorDivScalar", "FloorDiv"),
    (arithmetic.modulo, "FloorMod RemainderTensorTensor RemainderTensorScalar RemainderScalarTensor", "FloorMod"),
    (lambda a, b: a.apply("rem", b), "Mod TruncateMod", "Mod"),
    (lambda a, b: _round_toward_zero(a / b), "TruncateDiv", ""),
    (lambda a, b: where(equal(b, 0), 0, a / b), "DivNoNan", ""),
    (squared_difference, "SquaredDifference", "SquaredDifference"),
    (lambda a, b: arithmetic.atan2(_cast_to_float(a), _cast_to_float(b)), "Atan2", ""),
    (maximum, "Maximum", "Maximum"),
    (minimum, "Minimum", "Minimum"),
    (equal, "Equal", "Equal"),
    (lambda a, b: ~equal(a, b), "NotEqual", "NotEqual"),
    (operator.lt, "Less LessScalar", "Less"),
    (operator.le, "LessEqual", "LessEqual"),
    (operator.gt, "Greater", "Greater"),
    (operator.ge, "GreaterEqual GreaterEqualScalar", "GreaterEqual"),
    (lambda a, b: _cast_to_bool(a) & _cast_to_bool(b), "LogicalAnd", "LogicalAnd"),
    (lambda a, b: _cast_to_bool(a) | _cast_to_bool(b), "LogicalOr", "LogicalOr"),
    (lambda a, b: _cast_to_bool(a) ^ _cast_to_bool(b), "LogicalXor", ""),
    (operator.and_, "BitwiseAnd", ""),
    (operator.or_, "BitwiseOr", ""),
    (operator.xor, "BitwiseXor", ""),
)
_BINARY_FUNCTIONS = {name: function for function, *names in _BINARY_TABLE for name in " ".join(names).split()}


def apply_binary_op(op_type: str, a: Item, b: Item) -> Value:
    """Apply the binary operator `op_type` to `a` and `b` after type promotion."""
    return _BINARY_FUNCTIONS[op_type](*promote_types(a, b))


@both(*_SHARED_UNARY_FUNCTIONS)
@mindir(*_MINDIR_UNARY_FUNCTIONS)
def import_unary(x: Value, *, node: Node) -> Value:
    return (_SHARED_UNARY_FUNCTIONS | _MINDIR_UNARY_FUNCTIONS)[node.op_type](x)


@both("Cos", "Erf", "Log", "Log1p", "Sin", "Sqrt")
@mindir("ACos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Exp", "Expm1", "Sinh", "Tan")
def import_math_function(x: Value, *, node: Node) -> Value:
    return _cast_to_float(x).apply(node.op_type.lower())


@mindir(*(name for _, names, _ in _BINARY_TABLE for name in names.split()))
@lite(*(name for _, _, names in _BINARY_TABLE for name in names.split()))
def import_binary(a: Item, b: Item, *, node: Node) -> Value:
    return apply_binary_op(node.op_type, a, b)


@both("RealDiv")
@mindir("Div", "Divs")
@lite("DivFusion")
def div(a: Item, b: Item, *, node: Node) -> Value:
    """Divide `a` by `b`, using true division if `node` declares a float output dtype.

    Integer division differs between MindSpore releases.
    """
    dividend, divisor = promote_types(a, b)
    is_true_division = any(dtype is not None and dtypes.is_float(dtype) for dtype in node.output_dtypes)
    return _cast_to_float(dividend) / _cast_to_float(divisor) if is_true_division else dividend / divisor


@mindir("DivMod", "DivMods")
def div_mod(a: Item, b: Item, rounding_mode: Item, *, node: Node) -> Value:
    if rounding_mode is None:
        return div(a, b, node=node)
    is_floor = parse_enum_attribute("rounding_mode", rounding_mode, ("", "trunc", "floor")) == "floor"
    return apply_binary_op("FloorDiv" if is_floor else "TruncateDiv", a, b)


@mindir("AddExt", "AddScalar", "SubExt", "SubScalar")
def import_scaled_add_sub(a: Item, b: Item, alpha: float, *, node: Node) -> Value:
    a, b = promote_types(a, b)
    return _BINARY_FUNCTIONS[node.op_type[:3]](a, b if alpha == 1 else b * alpha)


@both("AddN")
def add_n(*terms: Item) -> Value:
    return functools.reduce(operator.add, promote_types(*flatten_item(terms)))


@lite("Eltwise")
def eltwise(*operands: Value, mode: int) -> Value:
    return functools.reduce(_BINARY_FUNCTIONS[parse_enum_attribute("mode", mode, ("Mul", "Add", "Maximum"))], operands)


def _apply_scale_shift(x: Value, scale: float, shift: float) -> Value:
    x = x if scale == 1 else x * scale
    return x + shift if shift else x


@lite("PowFusion")
def pow_fusion(x: Value, exponent: Value, *, scale: float, shift: float) -> Value:
    return arithmetic.power(_apply_scale_shift(x, scale, shift), exponent)


@lite("ExpFusion")
def exp_fusion(x: Value, *, base: float, scale: float, shift: float) -> Value:
    log_base = 1 if base == -1 else math.log(base)
    return _apply_scale_shift(x, scale * log_base, shift * log_base).apply("exp")


@both("Round")
def import_round(x: Value, decimals: int = 0) -> Value:
    return _apply_rounding(x * 10.0**decimals, "round") / 10.0**decimals if decimals else _apply_rounding(x, "round")


@lite("Clip")
@mindir("ClampScalar", "ClampTensor", "ClipByValue")
def clamp(x: Value, min: Item = None, max: Item = None) -> Value:
    for bound, keyword, apply_bound in ((min, "low", maximum), (max, "high", minimum)):
        if bound is not None:
            x, bound = promote_types(x, bound)
            array = None if bound.rank else try_fold_constant(bound)
            x = apply_bound(x, bound) if array is None else Clamp(**{keyword: array.item()})(x)
    return x


@both("Select")
@lite("Where")
def select(condition: Value, if_true: Item, if_false: Item) -> Value:
    return where(_cast_to_bool(condition), *promote_types(if_true, if_false))


@mindir("MaskedFill")
def masked_fill(x: Value, mask: Value, fill: Value) -> Value:
    return where(mask, cast(fill, x.dtype), x)


@mindir("Lerp")
def lerp(start: Value, end: Value, weight: Value) -> Value:
    return start + (end - start) * cast(weight, start.dtype)


@mindir("NanToNum")
def nan_to_num(x: Value, nan: float | None, posinf: float | None, neginf: float | None) -> Value:
    max_finite = float(dtypes.get_float_info(x.dtype).max)
    result = where(equal(x, math.inf), max_finite if posinf is None else posinf, x)
    result = where(equal(x, -math.inf), -max_finite if neginf is None else neginf, result)
    return where(is_nan(x), nan or 0, result)


@both("Cast")
def import_cast(x: Value, dtype: DType, *, node: Node) -> Value:
    # Lite computes shapes in int32. Left in int64, where they cannot overflow, they stay symbolic.
    array = try_fold_symbolic(x) if node.is_lite and dtype == dtypes.INT32 else None
    return x if array is not None and array.dtype == object else low_precision.convert_dtype(x, dtype)
