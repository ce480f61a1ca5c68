"""The quantization operators, and the matmuls and convolutions of quantized tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import parse_enum
from graphkiln.frontends.onnx.operators.convolution import conv
from graphkiln.frontends.onnx.registry import MICROSOFT, Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import Conv, DType, MatMul, Value, constant, dims, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8
from graphkiln.ops import gguf, quantization
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.linear import matmul
from graphkiln.ops.low_precision import convert_dtype
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize, list_quantization_operands
from graphkiln.ops.quantized_linear import BYTE_DTYPES, IntegerProduct
from graphkiln.ops.views import align_to_axis, reshape, unsqueeze


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = parse_dtype(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    if zero_point is not None and zero_point.dtype != dtype:
        raise ShapeError(f"output_dtype is {dtype}, but y_zero_point has dtype {zero_point.dtype}")
    if precision or not dtypes.is_float(scale.dtype):
        scale = convert_dtype(scale, parse_dtype(precision) if precision else FLOAT32)
    quantize = Quantize(dtype, Granularity(axis, block_size), bool(saturate))
    return quantize(x, *list_quantization_operands(scale, zero_point))


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = parse_dtype(output_dtype) if output_dtype else scale.dtype if dtypes.is_float(scale.dtype) else FLOAT32
    return Dequantize(dtype, Granularity(axis, block_size))(x, *list_quantization_operands(scale, zero_point))


operator("DynamicQuantizeLinear", since=11)(quantization.quantize_dynamically)


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT) -> Value:
    block_format = parse_enum("format", format, {f"gguf:{name}": x for name, x in gguf.BLOCK_FORMATS.items()})
    if x.dtype != UINT8 or shape[-1] % block_format.element_count:
        raise ShapeError(f"{format=} requires uint8 data and whole blocks per row, got {x} and {shape=}")
    blocks = reshape(x, (math.prod(shape) // block_format.element_count, block_format.byte_count))
    return cast(reshape(block_format.decode(blocks), shape), parse_dtype(output_dtype))


def _align_to_rows(parameter: Value) -> Value:
    return unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.size != 1 else parameter


def _align_to_channels(parameter: Value, axis: int, rank: int) -> Value:
    return reshape(parameter, ()) if parameter.size == 1 else align_to_axis(parameter, axis, rank)


def _subtract_zero_point(values: Value, zero_point: Value | None, dtype: DType) -> Value:
    converted = convert_dtype(values, dtype)
    return converted if zero_point is None else converted - convert_dtype(zero_point, dtype)


def _try_build_integer_op(
    unfused: Value, x: Value, weights: Value, x_zero: Value | None, weight_zero: Value | None
) -> Value:
    """Return `unfused`, a matmul or convolution of ``x - x_zero`` and ``weights - weight_zero``, as one integer op.

    It is returned unchanged if the operands do not allow that.
    """
    op = unfused.op
    if not isinstance(op, Conv | MatMul) or (isinstance(op, MatMul) and (x.rank < 2 or weights.rank != 2)):
        return unfused
    x_zero = constant(0, x.dtype) if x_zero is None else x_zero
    weight_zero = constant(0, weights.dtype) if weight_zero is None else weight_zero
    if not all(v.dtype in BYTE_DTYPES and v.dtype == zero.dtype for v, zero in ((x, x_zero), (weights, weight_zero))):
        return unfused

    zero_points = try_fold_constant(weight_zero)
    is_supported = weights.is_constant_foldable and x_zero.size == 1
    if not is_supported or zero_points is None or (zero_points.size != 1 and zero_points.ndim != 1):
        return unfused
    is_uniform = zero_points.size and np.all(zero_points == zero_points.flat[0])
    weight_zero = constant(zero_points.flat[0] if is_uniform else zero_points)
    return cast(IntegerProduct(op)(x, weights, reshape(x_zero, ()), weight_zero), unfused.dtype)


def build_integer_matmul(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None, dtype: DType) -> Value:
    """Return ``(a - a_zero) @ (b - b_zero)`` as `dtype`.

    For a small K the sums are exact in float32, whose kernels are faster if neither operand is constant.
    """
    compute_dtype = FLOAT32 if dims.is_always_le(a.shape[-1] if a.rank else 0, 2**24 // 255**2) else dtype
    centered_a = _subtract_zero_point(a, a_zero and _align_to_rows(a_zero), compute_dtype)
    unfused = matmul(centered_a, _subtract_zero_point(b, b_zero, compute_dtype))
    return cast(_try_build_integer_op(unfused, a, b, a_zero, b_zero), dtype)


def _build_integer_conv(
    x: Value, weight: Value, x_zero: Value | None, weight_zero: Value | None, dtype: DType, **attributes: Any
) -> Value:
    centered_x = _subtract_zero_point(x, x_zero and reshape(x_zero, ()), dtype)
    channel_zero = weight_zero and _align_to_channels(weight_zero, 0, weight.rank)
    unfused = conv(centered_x, _subtract_zero_point(weight, channel_zero, dtype), **attributes)
    return _try_build_integer_op(unfused, x, weight, x_zero, weight_zero)


def _requantize(accumulators: Value, accumulator_scale: Value, scale: Value, zero_point: Value) -> Value:
    """Quantize `accumulators`, whose unit is `accumulator_scale`, with `scale` and `zero_point`.

    Holding the accumulators in float32 adds no more error than this multiplication does.
    """
    rescaled = accumulators * (accumulator_scale / cast(scale, FLOAT32))
    return Quantize(zero_point.dtype)(rescaled, constant(1, FLOAT32), zero_point)


@operator("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return build_integer_matmul(a, b, a_zero, b_zero, INT32)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Value:
    return _build_integer_conv(x, weight, x_zero, weight_zero, INT32, node=node, **attributes)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero_point: Value
) -> Value:
    accumulator_scale = cast(_align_to_rows(a_scale), FLOAT32) * cast(b_scale, FLOAT32)
    return _requantize(build_integer_matmul(a, b, a_zero, b_zero, FLOAT32), accumulator_scale, scale, zero_point)


@operator("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> Value:
    accumulators = _build_integer_conv(x, weight, x_zero, weight_zero, FLOAT32, node=node, **attributes)
    if bias is not None:
        accumulators += align_to_axis(cast(bias, FLOAT32), 1, x.rank)
    return _requantize(accumulators, x_scale * _align_to_channels(weight_scale, 1, x.rank), scale, zero_point)
