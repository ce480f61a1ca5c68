"""Quantized tensors in .ms files. Operators compute in floating point, between a `Dequantize` and a `Quantize`."""

import re
from collections.abc import Sequence

import numpy as np

from graphkiln.frontends.common.flatbuffer_tables import Record
from graphkiln.frontends.mindspore.conversions import convert_to_dtype, convert_to_int
from graphkiln.ir import Array, DType, Value, constant, dtypes
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.indexing import gather
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize, list_quantization_operands

_MAX_VARIANCE_CORRECTION = 10


def is_quantized(tensor: Record, dtype: DType) -> bool:
    """Return whether `tensor`, whose value has `dtype`, holds quantized values.

    The converter leaves `inited` false for weights, and writes identity parameters for some ordinary integer tensors.
    """
    if not (params := tensor["quantization"]):
        return dtype == dtypes.INT8 and len(tensor["clusters"]) > 0
    return dtypes.is_integer(dtype) and (params[0]["inited"] or params[0]["scale"] != 1 or dtype in (np.int8, np.int16))


def get_channel_axis(op_type: str, attributes: Record, input_index: int, inputs: Sequence[Value], version: str) -> int:
    """Return the quantization axis of `inputs` at `input_index` for `op_type`, `attributes` and converter `version`.

    Only QuantDTypeCast stores the axis. Otherwise it follows from the consumer and the converter `version`.
    """
    if op_type == "QuantDTypeCast":
        return int(attributes["axis"])
    release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) or (2, 0)  # Lite 2.0 may write an empty version
    if op_type == "MatMulFusion" and input_index < 2:
        is_per_row = not attributes["transpose_a"] if input_index == 0 else attributes["transpose_b"]
        return -1 - is_per_row if release >= (1, 6) else int(not is_per_row)
    if op_type == "Conv2dTransposeFusion" and release >= (1, 8):
        return 0 if attributes["in_channel"] == attributes["out_channel"] == attributes["group"] else -1
    return convert_to_int(inputs[2]) if op_type == "Gather" and release >= (1, 6) else 0


def _get_channel_values(tensor: Record, field: str) -> Array:
    return np.array([channel[field] for channel in tensor["quantization"]], np.float64)


def _create_operands(tensor: Record, dtype: DType, scale_correction: object = 1) -> list[Value]:
    """Return the scale of `tensor` times `scale_correction`, and its zero point for quantized values of `dtype`."""
    scale = constant(_get_channel_values(tensor, "scale") * np.asarray(scale_correction), dtypes.FLOAT32)
    zero_point = _get_channel_values(tensor, "zero_point")
    low, high = dtypes.get_value_range(dtype)
    # A channel whose weights all have the same sign can have a zero point outside the range of `dtype`.
    is_in_range = ((low <= zero_point) & (zero_point <= high)).all()
    return list_quantization_operands(scale, constant(zero_point, dtype if is_in_range else dtypes.INT32))


def dequantize_operand(x: Value, tensor: Record, axis: int) -> Value:
    """Dequantize `x` with the codebook or the parameters of `tensor`. Per-channel parameters apply along `axis`."""
    if not tensor["quantization"]:
        return gather(constant(tensor["clusters"]), [cast(x, dtypes.INT32) + 128])
    granularity = Granularity(axis)
    if len(tensor["quantization"]) == 1:
        return Dequantize(dtypes.FLOAT32)(x, *_create_operands(tensor, x.dtype))
    # The converter stores per-channel corrections for the change in variance and mean that rounding causes.
    factors, shifts = _get_channel_values(tensor, "var_corr"), _get_channel_values(tensor, "mean_corr")
    factors[(factors < 0) | (factors > _MAX_VARIANCE_CORRECTION)] = 1
    weights = Dequantize(dtypes.FLOAT32, granularity)(x, *_create_operands(tensor, x.dtype, factors))
    return weights + granularity.broadcast_parameter(constant(shifts, dtypes.FLOAT32), x) if shifts.any() else weights


def quantize_result(x: Value, tensor: Record) -> Value:
    """Quantize a floating-point `x` if the output `tensor` is an 8-bit quantized tensor."""
    if tensor["quantization"] and dtypes.is_float(x.dtype):
        dtype = convert_to_dtype(tensor["data_type"])
        if dtype.itemsize == 1 and is_quantized(tensor, dtype):
            return Quantize(dtype)(x, *_create_operands(tensor, dtype))
    return x
