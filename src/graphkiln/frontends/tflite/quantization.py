"""Quantized operands and results, including the cases in which LiteRT ignores the declared parameters."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.tflite.tensors import Tensor
from graphkiln.ir import Operand, Value, constant, dtypes
from graphkiln.ops.low_precision import is_integral
from graphkiln.ops.quantization import Dequantize
from graphkiln.ops.views import reshape


def dequantize_operand(x: Any, tensor: Tensor | None, is_hybrid: bool) -> Any:
    """Dequantize `x` with the parameters of `tensor`, if it has any. If `is_hybrid`, uint8 weights hold int8."""
    if not isinstance(x, Value) or tensor is None or (params := tensor.quantization) is None:
        return x
    if is_hybrid and tensor.data is not None and x.dtype == dtypes.UINT8:
        return replace(params, zero_point=0 * params.zero_point).dequantize(constant(tensor.data.view(dtypes.INT8)))
    return params.dequantize(x) if is_integral(x.dtype) else x


def quantize_result(x: Value, tensor: Tensor) -> Value:
    """Quantize a floating-point `x` with the parameters of the output `tensor`, if it has any."""
    if not dtypes.is_float(x.dtype):
        return x
    if tensor.quantization is None and is_integral(tensor.dtype) and tensor.dtype.itemsize <= 2:
        raise GraphkilnError(f"output {tensor.name!r} has dtype {tensor.dtype} but no quantization scale")
    return tensor.quantization.quantize(x, tensor.dtype) if tensor.quantization else x


def dequantize_bias(bias: Value, factors: Sequence[Tensor | None], multiplier: float = 1.0) -> Value:
    """Return `bias` as a vector, dequantized by `multiplier` times the scales of `factors`.

    LiteRT adds an integer bias directly to the matmul accumulators and ignores its declared scale. `bias` is returned
    unchanged if it is not an integer tensor, or if a factor is quantized neither per tensor nor per channel.
    """
    quantized = bias.inputs[0] if isinstance(bias.op, Dequantize) else bias
    scales = [x.quantization.scale for x in factors if x and x.quantization and x.quantization.scale.ndim < 2]
    if quantized.dtype not in (dtypes.INT32, dtypes.INT64) or len(scales) < len(factors):
        return bias
    scale = constant(math.prod(scales) * multiplier, dtypes.FLOAT32)
    return Dequantize(dtypes.FLOAT32)(reshape(quantized, (quantized.size,)), scale)


def drop_zero_point(weights: Value) -> Value:
    """Dequantize int8 `weights` without their zero point, because LiteRT's kernels assume symmetric weights."""
    is_int8 = isinstance(weights.op, Dequantize) and weights.inputs[0].dtype == dtypes.INT8
    return weights.op(*weights.inputs[:2]) if is_int8 else weights


def get_zero_value(x: Value, tensor: Tensor) -> Operand:
    """Return the element that represents 0 in `x`: the zero point of `tensor` if `x` holds quantized values."""
    return tensor.quantization.zero_point if tensor.quantization and is_integral(x.dtype) else 0
