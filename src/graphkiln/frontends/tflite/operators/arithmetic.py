"""Elementwise operators."""

import functools
import math

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.frontends.common import tensorflow_ops
from graphkiln.frontends.tflite.registry import Node, QuantMode, operator
from graphkiln.ir import Array, Value, constant, dtypes
from graphkiln.ir.value import elementwise
from graphkiln.ops import arithmetic
from graphkiln.ops.arithmetic import cast, clip, equal, maximum, minimum, where
from graphkiln.ops.low_precision import convert_dtype, reinterpret_bits
from graphkiln.ops.reductions import reduce
from graphkiln.ops.sorting import search_sorted
from graphkiln.ops.views import align_to_axis, reshape, unsqueeze

_ELEMENTWISE_NAMES = {
    "ABS": "abs", "ADD": "add", "CEIL": "ceil", "COS": "cos", "DIV": "div", "EQUAL": "equal", "EXP": "exp",
    "FLOOR": "floor", "LESS": "less", "LESS_EQUAL": "less_equal", "LOG": "log", "LOGICAL_AND": "and",
    "LOGICAL_NOT": "not", "LOGICAL_OR": "or", "LOGISTIC": "sigmoid", "MUL": "mul",
    "NEG": "neg", "ROUND": "round", "SIN": "sin", "SQRT": "sqrt", "SUB": "sub", "TANH": "tanh",
}  # fmt: skip
for _op_type, _elementwise_name in _ELEMENTWISE_NAMES.items():
    operator(_op_type)(functools.partial(elementwise, _elementwise_name))

operator("GREATER")(lambda a, b: a > b)
operator("GREATER_EQUAL")(lambda a, b: a >= b)
operator("NOT_EQUAL")(lambda a, b: ~equal(a, b))
operator("SQUARE")(tensorflow_ops.square)
operator("SQUARED_DIFFERENCE")(tensorflow_ops.squared_difference)
operator("RSQRT")(lambda x: 1 / x.apply("sqrt"))
operator("MAXIMUM", mode=QuantMode.RAW)(maximum)
operator("MINIMUM", mode=QuantMode.RAW)(minimum)
operator("BITWISE_XOR", mode=QuantMode.RAW)(lambda a, b: a ^ b)
operator("RIGHT_SHIFT", mode=QuantMode.RAW)(lambda a, b: a >> b)
operator("SIGN")(arithmetic.sign)
operator("POW")(arithmetic.power)
operator("ATAN2")(arithmetic.atan2)
operator("FLOOR_DIV")(tensorflow_ops.floor_div)
operator("FLOOR_MOD")(arithmetic.modulo)


@operator("ADD_N")
def add_n(first: Value, *others: Value) -> Value:
    return sum(others, first)


operator("SELECT_V2", mode=QuantMode.MOVEMENT)(where)


@operator("SELECT", mode=QuantMode.MOVEMENT)
def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Select from `if_true` or `if_false`. A rank-1 `condition` selects along the first axis."""
    selects_rows = condition.rank == 1 < if_true.rank
    return where(align_to_axis(condition, 0, if_true.rank) if selects_rows else condition, if_true, if_false)


@operator("BUCKETIZE")
def bucketize(x: Value, *, boundaries: Array) -> Value:
    x = x if dtypes.is_float(x.dtype) else cast(x, dtypes.FLOAT32)
    buckets = search_sorted(unsqueeze(constant(boundaries, x.dtype), [0]), reshape(x, (1, x.size)))
    return reshape(cast(buckets, dtypes.INT32), x.shape)


@operator("CAST", mode=QuantMode.RAW)
@operator("DEQUANTIZE")
def cast_to_output_dtype(x: Value, *, node: Node) -> Value:
    """Convert `x` to the output dtype of `node`. DEQUANTIZE receives dequantized values or 16-bit floats."""
    return convert_dtype(x, node.dtype)


@operator("BITCAST", mode=QuantMode.RAW)
def bitcast(x: Value, *, node: Node) -> Value:
    """Reinterpret `x` as the output dtype of `node`.

    The tensor with the smaller item size has an extra last axis of little-endian parts.
    """
    widths = x.dtype.itemsize, node.dtype.itemsize
    if widths[0] == widths[1]:
        return reinterpret_bits(x, node.dtype)
    part_count, wide_dtype = max(widths) // min(widths), np.dtype(f"u{max(widths)}")
    shifts = constant(np.arange(part_count) * 8 * min(widths), wide_dtype)
    bits = cast(reinterpret_bits(x, np.dtype(f"u{widths[0]}")), wide_dtype)
    if widths[0] > widths[1]:
        return reinterpret_bits(cast(unsqueeze(bits, [-1]) >> shifts, f"u{widths[1]}"), node.dtype)
    parts = reshape(bits, (*x.shape[:-1], part_count)) << shifts
    return reinterpret_bits(reduce(parts, "add", [-1], keepdims=False), node.dtype)


@operator("QUANTIZE")
def quantize(x: Value) -> Value:
    """Return `x` as float32. The translator then quantizes it with the output's parameters, like any result."""
    return cast(x, dtypes.FLOAT32)


@operator("DENSIFY", mode=QuantMode.RAW)
def densify(x: Value) -> Value:
    """Return `x` unchanged, because the parser has already densified it."""
    return x


@operator("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool = False) -> Value:
    """Quantize and dequantize `x` with `num_bits` over the range from `min` to `max`, one step fewer if `narrow_range`.

    The range is shifted so that 0 is exactly representable.
    """
    if not 2 <= num_bits <= 16 or not min < max:
        raise ShapeError(f"expected min < max and 2 <= num_bits <= 16, got min={min}, max={max}, num_bits={num_bits}")
    step_count = 2**num_bits - 1 - narrow_range
    scale = (np.float32(max) - np.float32(min)) / step_count
    zero_point = math.floor(np.clip(-min / scale, 0, step_count) + 0.5)
    low, high = float(-zero_point * scale), float((step_count - zero_point) * scale)
    return arithmetic.round_half_away((clip(x, low, high) - low) * float(1 / scale)) * float(scale) + low
