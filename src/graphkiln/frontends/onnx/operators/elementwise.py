"""The elementwise operators for arithmetic, comparison, logic and dtype conversion."""

import functools
import math
import operator as python_operator
from collections.abc import Callable

from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import DType, Value, constant, dtypes, try_fold_symbolic
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import arithmetic
from graphkiln.ops.arithmetic import cast, equal, is_nan, maximum, minimum, upcast, where
from graphkiln.ops.low_precision import PowerRounding, convert_dtype, reinterpret_bits
from graphkiln.ops.views import reshape

_MAX_SHAPE_TENSOR_SIZE = 64
#: The operators whose lowercase name is that of their elementwise function.
_UNARY = (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor", "Log",
    "Log1p", "Neg", "Not", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
)  # fmt: skip
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": python_operator.add,
    "Sub": python_operator.sub,
    "Mul": python_operator.mul,
    "Div": python_operator.truediv,
    "Pow": arithmetic.power,
    **dict.fromkeys(("And", "BitwiseAnd"), python_operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), python_operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), python_operator.xor),
    "Equal": equal,
    "Less": python_operator.lt,
    "LessOrEqual": python_operator.le,
    "Greater": python_operator.gt,
    "GreaterOrEqual": python_operator.ge,
}


def _simplify_dims(x: Value, node: Node) -> Value:
    """Return `x` with its symbolic elements simplified under the guards that precede `node`.

    Shape arithmetic must allow for negative operands, which earlier guards often rule out.
    """
    is_shape_tensor = x.is_constant_foldable and not dtypes.is_float(x.dtype) and x.size <= _MAX_SHAPE_TENSOR_SIZE
    if not is_shape_tensor or (array := try_fold_symbolic(x)) is None or array.dtype != object:
        return x
    return reshape(constant([node.simplify(element) for element in array.flat], x.dtype), x.shape)


@operator(*_UNARY)
def apply_unary_op(x: Value, *, node: Node) -> Value:
    return x.apply(node.op_type.lower())


@operator(*_BINARY)
def apply_binary_op(a: Value, b: Value, *, node: Node) -> Value:
    return _simplify_dims(_BINARY[node.op_type](a, b), node)


@operator("Erf")
def erf(x: Value) -> Value:
    return x.apply("erf") if dtypes.is_float(x.dtype) else cast(cast(x, dtypes.FLOAT32).apply("erf"), x.dtype)


@operator("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return ~x


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Sign")
def sign(x: Value) -> Value:
    return arithmetic.sign(x)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0, node: Node) -> Value:
    return _simplify_dims(a.apply("rem", b) if fmod else arithmetic.modulo(a, b), node)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    return x.apply(parse_enum("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), count)


@operator("Max", "Min")
def apply_extremum(*operands: Value, node: Node) -> Value:
    return functools.reduce(maximum if node.op_type == "Max" else minimum, operands)


@operator("Sum")
def sum_(*operands: Value) -> Value:
    return functools.reduce(python_operator.add, operands)


@operator("Mean")
def mean(*operands: Value) -> Value:
    return cast(sum_(*map(upcast, operands)) / len(operands), operands[0].dtype)


@operator("Where")
def where_(condition: Value, x: Value, y: Value) -> Value:
    return where(condition, x, y)


def _upcast_low_precision(x: Value) -> Value:
    return convert_dtype(x, dtypes.FLOAT32) if dtypes.get_kind(x.dtype) == "x" else x


@operator("IsNaN")
def is_nan_(x: Value) -> Value:
    return is_nan(_upcast_low_precision(x))


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = _upcast_low_precision(x)
    if detect_negative and detect_positive:
        return equal(x.apply("abs"), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return broadcast_to(constant(False), x.shape)


_ROUNDINGS: dict[str, PowerRounding] = {"up": "up", "down": "down", "nearest": "nearest"}


def _convert_dtype(x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    return convert_dtype(x, dtype, bool(saturate), parse_enum("round_mode", round_mode, _ROUNDINGS))


@operator("Cast", since=6)
def cast_(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert_dtype(x, parse_dtype(to), saturate, round_mode)


@operator("CastLike", since=15)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert_dtype(x, like.dtype, saturate, round_mode)


@operator("BitCast", since=26)
def bit_cast(x: Value, *, to: int) -> Value:
    return reinterpret_bits(x, parse_dtype(to))
