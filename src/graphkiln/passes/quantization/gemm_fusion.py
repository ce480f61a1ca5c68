"""Fusion of dequantization into matmuls and convolutions (form-quantized-products).

The matmul or convolution reads the quantized values, and the scales apply to its accumulators.
"""

import math
from typing import NamedTuple

import numpy as np

from graphkiln.ir import Array, Conv, MatMul, Pad, Value, constant, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, INT8
from graphkiln.ops import quantized_linear
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.low_precision import is_integral
from graphkiln.ops.quantization import Dequantize
from graphkiln.ops.quantized_linear import BYTE_DTYPES, IntegerProduct, WeightOnlyProduct
from graphkiln.ops.views import align_to_axis, normalize_axis, reshape
from graphkiln.passes.expressions import get_splat_value
from graphkiln.passes.quantization.qdq_propagation import is_per_tensor
from graphkiln.passes.weight_folding import fold_spatial_padding
from graphkiln.rewrite import capture, match, rule

_DEQUANTIZED_WEIGHTS = capture("weights", match(Dequantize))


class _QuantizedWeights(NamedTuple):
    values: Array
    scales: Array
    zero_points: Array
    #: The quantization axis, or None for per-tensor parameters.
    axis: int | None
    #: The number of elements along `axis` that share a scale in blockwise quantization; otherwise 0.
    block_size: int


def _match_quantized_weights(dequantized: Value) -> _QuantizedWeights | None:
    """Return the operands of `dequantized` if they are constant integers of at most 8 bits with finite scales."""
    assert isinstance(dequantized.op, Dequantize)
    dtype, compute_dtype = dequantized.inputs[0].dtype, dtypes.get_compute_dtype(dequantized.dtype)
    if not is_integral(dtype) or dtype.itemsize > 1 or compute_dtype != FLOAT32 or dequantized.size == 0:
        return None
    arrays = [array for operand in dequantized.inputs if (array := try_fold_constant(operand)) is not None]
    if len(arrays) < len(dequantized.inputs):
        return None
    values, *parameters = arrays
    scales, zero_points = (x.astype(FLOAT32) for x in (*parameters, np.zeros(()))[:2])
    if not np.isfinite(scales).all():
        return None
    values = values if dtype in BYTE_DTYPES else values.astype(INT8)
    if is_per_tensor(dequantized):
        return _QuantizedWeights(values, scales.reshape(()), zero_points.reshape(()), None, 0)
    axis, block_size = dequantized.op.granularity.axis, dequantized.op.granularity.block
    return _QuantizedWeights(values, scales, zero_points, normalize_axis(axis, values.ndim), max(block_size, 0))


@rule(match([MatMul, Conv], capture("x", match(Dequantize)), _DEQUANTIZED_WEIGHTS), "multiply-codes")
def fuse_integer_gemm(root: Value, x: Value, weights: Value) -> Value | None:
    """Compute the matmul or convolution `root` in int32 from the quantized operands of `x` and `weights`.

    Scales that are constant along K factor out.
    """
    op, (quantized_x, x_scale, *zero_point) = root.op, x.inputs
    assert isinstance(op, MatMul | Conv)
    x_zero_point = reshape(zero_point[0], ()) if zero_point else constant(0, quantized_x.dtype)
    if quantized_x.dtype not in BYTE_DTYPES or x_zero_point.dtype != quantized_x.dtype or not is_per_tensor(x):
        return None
    if (isinstance(op, MatMul) and weights.rank != 2) or (matched := _match_quantized_weights(weights)) is None:
        return None
    filter_axis = normalize_axis(quantized_linear.get_filter_axis(op), weights.rank)
    zero_points = matched.zero_points.astype(matched.values.dtype)
    if matched.block_size or matched.axis not in (None, filter_axis) or np.any(zero_points != matched.zero_points):
        return None
    if matched.values.size // matched.values.shape[filter_axis] * 255 * 255 >= 2**31:  # the accumulator may overflow
        return None
    weight_zero_point = constant(zero_points.flat[0] if np.all(zero_points == zero_points.flat[0]) else zero_points)
    accumulators = IntegerProduct(op)(quantized_x, constant(matched.values), x_zero_point, weight_zero_point)
    weight_scales = align_to_axis(constant(matched.scales), quantized_linear.get_channel_axis(op), root.rank)
    return cast(cast(accumulators, FLOAT32) * (reshape(cast(x_scale, FLOAT32), ()) * weight_scales), root.dtype)


@rule(match(MatMul, capture("x"), _DEQUANTIZED_WEIGHTS), "keep-weights-narrow")
def fuse_weight_only_matmul(x: Value, weights: Value) -> Value | None:
    """Multiply the float tensor `x` by the quantized operand of `weights`, which stays in 8 or 4 bits."""
    if weights.rank != 2 or (matched := _match_quantized_weights(weights)) is None:
        return None
    values, scales, zero_points, axis, block_size = matched
    k, n = values.shape
    if axis == 1 and block_size:
        return None
    group_size = min(block_size, k) or (1 if axis == 0 else k)
    scales, zero_points = (
        np.broadcast_to(a.reshape(-1, 1) if axis == 0 and a.ndim < 2 else a, (math.ceil(k / group_size), n))
        for a in (scales, zero_points)
    )
    if group_size == 1 < k:  # a scale per weight row is equivalent to a scale per channel of x
        if block_size or zero_points.any() or values.dtype != INT8:
            return None
        x = x * constant(scales[:, 0], x.dtype)
        scales, zero_points, group_size = np.ones_like(scales[:1]), zero_points[:1], k
    return _build_weight_only_matmul(x, values, scales, zero_points, group_size)


def _build_weight_only_matmul(x: Value, values: Array, scales: Array, zero_points: Array, group_size: int) -> Value:
    """Build the matmul of `x` and `values`, which have `scales` and `zero_points` per `group_size` rows.

    The values are shifted into the signed 4-bit or 8-bit range, by the zero point if possible.
    """
    low, high = int(values.min()), int(values.max())
    bits = 4 if high - low < 16 else 8
    half_range = 2 ** (bits - 1)
    shift = min(max(int(np.nan_to_num(zero_points.flat[0])), high - half_range + 1), low + half_range)
    signed = (values.astype(np.int16) - shift).astype(INT8) if shift else values.astype(INT8, copy=False)
    offsets = (shift - zero_points) * scales
    parameters = map(np.ascontiguousarray, (scales, offsets) if offsets.any() else (scales,))
    return WeightOnlyProduct(bits, group_size)(x, constant(signed), *map(constant, parameters))


@rule(match(IntegerProduct), "absorb-padding")
def fold_zero_point_padding(root: Value) -> Value | None:
    """Fold padding with the zero point into the integer convolution `root`, which pads with that value itself."""
    assert isinstance(root.op, IntegerProduct)
    conv, (padded, _, zero_point, _) = root.op.contraction, root.inputs
    fill = get_splat_value(padded.inputs[1]) if isinstance(padded.op, Pad) else None
    if not isinstance(conv, Conv) or fill is None or fill != get_splat_value(zero_point):
        return None
    folded = fold_spatial_padding(conv, padded)
    return IntegerProduct(folded[0])(folded[1], *root.inputs[1:]) if folded else None


RULES = (fuse_integer_gemm, fuse_weight_only_matmul, fold_zero_point_padding)
