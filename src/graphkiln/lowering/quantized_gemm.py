"""Lowering of matmuls and convolutions with quantized operands."""

import math
from dataclasses import replace

import numpy as np

from graphkiln.ir import Array, Bitcast, Conv, DType, MatMul, TensorType, Value, constant, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from graphkiln.lowering import convolution, winograd
from graphkiln.lowering.equalization import pack_exact_weights
from graphkiln.lowering.gemm import build_packed_matmul
from graphkiln.lowering.lowered_ops import PackedMatMul
from graphkiln.lowering.weight_packing import LoweringContext
from graphkiln.ops import views
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.quantized_linear import IntegerProduct, WeightOnlyProduct, get_channel_axis, get_filter_axis
from graphkiln.target.cost_model import estimate_tile_cost
from graphkiln.target.microkernels.base import pad_to_multiple
from graphkiln.target.number_formats import EXACT_INT16, FP32, NumberFormat, QuantizedWeights

#: With fewer filters, 8-bit weights do not repay an extra product that sums the inputs.
_MIN_SHIFTED_FILTERS = 64
#: Up to this many products of 8-bit values, a float32 sum is exact.
_MAX_EXACT_FLOAT32_TERMS = 256


def _flip_signedness(x: Value) -> Value:
    """Shift `x` by 128 from uint8 to int8 or back, which preserves differences."""
    return Bitcast(INT8)(x ^ 128) if x.dtype == UINT8 else Bitcast(UINT8)(x) ^ 128


def _pad_channels(x: Value, axis: int, multiple: int) -> Value:
    return views.pad(x, [0] * x.rank, [-x.shape[axis] % multiple * (other == axis % x.rank) for other in range(x.rank)])


def _get_reduced_axes(op: MatMul | Conv, weights: Array) -> tuple[int, ...]:
    return tuple(range(1, weights.ndim)) if isinstance(op, Conv) else (-2,)


def _sum_filters(op: MatMul | Conv, weights: Array, dtype: DType = INT32) -> Value:
    """Return the sum of each filter of `weights` in `dtype`, shaped to broadcast against the result of `op`."""
    sums = weights.sum(_get_reduced_axes(op, weights), dtype, keepdims=True)
    return constant(sums.swapaxes(0, 1) if isinstance(op, Conv) else sums)


def _subtract_zero_point(op: MatMul | Conv, product: Value, zero_point: Value, weights: Array) -> Value:
    """Subtract the contribution of the input's `zero_point` from `product`, the result of `op` with `weights`."""
    correction = cast(zero_point, INT32) * _sum_filters(op, weights)
    array = try_fold_constant(correction)
    return product - correction if array is None else product - constant(array) if array.any() else product


class IntegerLowering:
    """The exact lowering of 8-bit matmuls and convolutions. Its `weights` parameters have the zero point subtracted."""

    def __init__(self, context: LoweringContext) -> None:
        self._context, self._microkernels = context, context.microkernels
        #: The float32 value from which each int32 result was cast, if it was computed in float32.
        self.float_results: dict[Value, Value] = {}

    def try_lower_node(self, op: IntegerProduct, node: Value) -> Value | None:
        """Lower `node` of the integer operation `op` to a tuned kernel, or return None for non-constant weights."""
        x, _, zero_point, _ = node.inputs
        stored, weight_zero_point = try_fold_constant(node.inputs[1]), try_fold_constant(node.inputs[3])
        if stored is None or weight_zero_point is None or not stored.size:
            return None
        inner = op.contraction
        trailing = (1,) * (stored.ndim - 1) if isinstance(inner, Conv) else ()
        weights = stored.astype(np.int16) - weight_zero_point.reshape(-1, *trailing)
        is_exact_in_float32 = math.prod(weights.shape[1:]) <= _MAX_EXACT_FLOAT32_TERMS
        if isinstance(inner, Conv) and convolution.is_depthwise(inner, weights.shape) and is_exact_in_float32:
            float_weights = constant(weights.astype(FLOAT32))
            product = convolution.build_depthwise_conv(self._context, inner, node.shape, x, float_weights, zero_point)
            product -= cast(zero_point, FLOAT32) * _sum_filters(inner, weights, FLOAT32)
            self.float_results[result := cast(product, INT32)] = product
            return result
        return self._build_exact_op(inner, TensorType(INT32, node.shape), x, zero_point, weights)

    def _build_exact_op(
        self, op: MatMul | Conv, result: TensorType, x: Value, zero_point: Value, weights: Array
    ) -> Value:
        """Return `op` of `x` minus `zero_point` and `weights`, of type `result`, by the fastest exact algorithm."""
        fastest_format = self._microkernels.integer_format
        number_format = fastest_format if weights.min() >= -128 and weights.max() <= 127 else EXACT_INT16
        if isinstance(op, Conv):
            if op.groups > 1 and weights.shape[1] % number_format.k_packing:
                node = op(cast(x, INT32) - cast(zero_point, INT32), constant(weights.astype(INT32)))
                return convolution.lower_conv_to_loops(op, node)
            if product := self._try_build_winograd(op, result, x, zero_point, weights, number_format):
                return _subtract_zero_point(op, product, zero_point, weights)
        if number_format != fastest_format and (product := self._try_shift_weights(op, result, x, zero_point, weights)):
            return product
        if number_format == EXACT_INT16:
            x, zero_point = cast(x, INT16), cast(zero_point, INT16)
        elif x.dtype != number_format.operand:
            x, zero_point = _flip_signedness(x), _flip_signedness(zero_point)
        product = self._build_gemm(op, result, x, zero_point, weights, number_format)
        return _subtract_zero_point(op, product, zero_point, weights)

    def _try_shift_weights(
        self, op: MatMul | Conv, result: TensorType, x: Value, zero_point: Value, weights: Array
    ) -> Value | None:
        """Return `op` of `x` minus `zero_point` and the 9-bit `weights` shifted into int8, of type `result`, or None.

        Each filter has its own shift, which the sums of the inputs `x` compensate for.
        """
        if (isinstance(op, Conv) and op.groups > 1) or weights.shape[get_filter_axis(op)] < _MIN_SHIFTED_FILTERS:
            return None
        shifts = weights.min(_get_reduced_axes(op, weights), keepdims=True) + 128
        ones, shape = np.ones_like(weights.take([0], get_filter_axis(op))), list(result.shape)
        shape[get_channel_axis(op)] = 1
        input_sums = self._build_exact_op(op, TensorType(INT32, tuple(shape)), x, zero_point, ones)
        return self._build_exact_op(op, result, x, zero_point, weights - shifts) + input_sums * _sum_filters(op, shifts)

    def _build_gemm(
        self, op: MatMul | Conv, result: TensorType, x: Value, fill: Value, weights: Array, number_format: NumberFormat
    ) -> Value:
        """Return `op` of `x`, padded with `fill`, and `weights` as a GEMM in `number_format`, of type `result`."""
        k_axis, groups = (1, op.groups) if isinstance(op, Conv) else (-2, 1)
        k_size, n_size = weights.shape[k_axis], weights.shape[get_filter_axis(op)] // groups
        # The channels of one group cannot be padded.
        usable = (x for x in self._microkernels.filter_by_format(number_format) if groups == 1 or not k_size % x.k_step)
        microkernel = min(usable, key=lambda x: estimate_tile_cost(x, n_size) * int(x.count_steps(k_size)) * x.k_step)
        x = _pad_channels(x, get_channel_axis(op), microkernel.k_step)
        matrix = pad_to_multiple(weights.astype(f"i{number_format.operand.itemsize}"), k_axis, microkernel.k_step)
        if isinstance(op, Conv):
            matrix = np.asarray(try_fold_constant(convolution.reshape_to_gemm_weights(op, constant(matrix))))
        packed = self._context.wrap_panels(microkernel, constant(microkernel.pack_b(matrix)))
        if isinstance(op, Conv):
            return convolution.build_packed_conv(self._context, op, result, x, weights.shape[2:], packed, fill)
        return build_packed_matmul(self._context, result, x, packed)

    def _try_build_winograd(
        self, op: Conv, result: TensorType, x: Value, fill: Value, weights: Array, direct_format: NumberFormat
    ) -> Value | None:
        """Build `op` of `x`, `fill` and `weights` by exact Winograd, of type `result`, if faster than `direct_format`.

        `fill` is the padding value. Return None if a GEMM in `direct_format` is as fast. The transformed operands need
        16 bits, which halves the throughput, but there are up to 4 times fewer multiplications.
        """
        context, microkernels = self._context, self._microkernels
        transformed_format = replace(EXACT_INT16, is_inner_product=microkernels.has_inner_product)
        microkernel = microkernels.select_microkernel(transformed_format, len(weights))
        direct = microkernels.select_microkernel(direct_format, len(weights))
        multiple = EXACT_INT16.k_packing * (1 if context.target.has_mask_registers else context.target.lanes)
        weights = pad_to_multiple(weights, 1, multiple)
        for transforms in winograd.rank_transforms(op, weights.shape, result.shape[2:], direct, microkernel):
            if winograd.is_overflow_free(transforms, weights, x.dtype):
                matrices = pack_exact_weights(winograd.transform_weights(weights, transforms), microkernel)
                packed = context.wrap_panels(microkernel, *map(constant, matrices), is_winograd=True)
                padded = _pad_channels(x, 1, multiple)
                return convolution.build_winograd_conv(context, op, result, padded, transforms, packed, fill)
        return None


def lower_weight_only_matmul(context: LoweringContext, op: WeightOnlyProduct, node: Value) -> Value | None:
    """Lower `node` of `op` in `context` to a float32 GEMM that dequantizes its weights in registers.

    Return None unless the weights are constant.
    """
    x, arrays = upcast(node.inputs[0]), [array for x in node.inputs[1:] if (array := try_fold_constant(x)) is not None]
    if len(arrays) < len(node.inputs) - 1 or not arrays[0].size:
        return None
    (quantized, scales, *offsets), result = arrays, TensorType(FLOAT32, node.shape)
    (k_size, n_size), lanes = quantized.shape, context.target.lanes
    if op.bits == 8 and len(scales) == 1 and not offsets:
        packed = context.wrap_panels(context.microkernels.select_microkernel(FP32, n_size), constant(quantized))
        return build_packed_matmul(context, result, x, packed) * constant(scales[0])
    # One byte of 4-bit weights serves two vectors.
    microkernel = next(x for x in context.microkernels.filter_by_format(FP32) if x.nr // lanes % 2 == 0)
    group_size = min(op.group, k_size)

    def split_columns(array: Array) -> Array:
        return pad_to_multiple(array, 1, microkernel.nr).reshape(len(array), -1, microkernel.nr).swapaxes(0, 1)

    body = split_columns(pad_to_multiple(quantized, 0, group_size)).view(UINT8)
    if op.bits == 4:
        nibbles, offsets = (body + 8 & 15).reshape(len(body), -1, 2, lanes), [array - 8 * scales for array in offsets]
        body = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
    headers = (np.ascontiguousarray(split_columns(array)).view(UINT8) for array in (scales, *offsets))
    panels = np.concatenate([*headers, body.reshape(len(body), len(scales), -1)], -1)
    x = context.layouts.make_unit_stride(views.pad(x, [0], [-k_size % group_size]), -1)
    return PackedMatMul(result, microkernel, QuantizedWeights(op.bits, bool(offsets)), len(scales))(x, constant(panels))
