"""The quantization schemes. A scheme holds a layer's quantized weights, and builds the nodes that replace the layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from graphkiln.ir import Array, Gather, MatMul, Value, constant
from graphkiln.ir.dtypes import FLOAT32, INT8, UINT8
from graphkiln.ops import quantized_linear
from graphkiln.ops.arithmetic import cast, maximum, upcast
from graphkiln.ops.attention import Attention
from graphkiln.ops.quantization import Dequantize, Granularity, Quantize
from graphkiln.ops.quantized_linear import HalfProduct, IntegerProduct, WeightOnlyProduct, dequantize_grouped_weights
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import align_to_axis, narrow, reshape
from graphkiln.quantization.layers import Layer, get_gemm_op
from graphkiln.quantization.weight_quantization import GroupedWeights

#: Keeps the reciprocal of a dynamic scale finite.
_MIN_DYNAMIC_RANGE = 1e-30


class Scheme:
    """The base class of schemes. `format` is the scheme's name in the report."""

    format: str

    def build_replacement(self, node: Value) -> Value:
        """Return the value that replaces the layer `node`."""
        raise NotImplementedError


Plan: TypeAlias = dict[Layer, Scheme]


def _align_to_channels(vector: Array, node: Value) -> Value:
    """Return `vector` as a float32 constant that broadcasts along the channel axis of the GEMM `node`."""
    return align_to_axis(constant(vector, FLOAT32), quantized_linear.get_channel_axis(get_gemm_op(node)), node.rank)


class Half(Scheme):
    """The `half` precision, applied to one layer."""

    format = "half"

    def build_replacement(self, node: Value) -> Value:
        if isinstance(node.op, Attention):
            return replace(node.op, allow_half=True)(*node.inputs)
        return HalfProduct(get_gemm_op(node))(*node.inputs)


@dataclass(frozen=True, eq=False)
class WeightOnly(Scheme):
    """Weights of 8 or 4 `bits` with per-group scales, and float activations."""

    format: str
    bits: int
    weights: GroupedWeights

    def build_replacement(self, node: Value) -> Value:
        *fields, group_size = self.weights
        arrays = [array for array in fields if array is not None]
        if isinstance(node.op, MatMul):
            return WeightOnlyProduct(self.bits, group_size)(node.inputs[0], *(constant(array.T) for array in arrays))
        if isinstance(node.op, Gather):
            rows = [node.op(constant(array), node.inputs[1]) for array in arrays]
            return cast(dequantize_grouped_weights(rows, Granularity(-1, group_size)), node.dtype)
        # Each group becomes a row. Scales that are broadcast along K would be stored with one copy per weight.
        n, k = arrays[0].shape
        values = np.pad(arrays[0], [(0, 0), (0, -k % group_size)]).reshape(-1, group_size)
        operands = [constant(values), *(constant(array.ravel()) for array in arrays[1:])]
        weights = narrow(reshape(dequantize_grouped_weights(operands, Granularity(0)), (n, -1)), 1, 0, k)
        return node.op(node.inputs[0], reshape(cast(weights, node.dtype), node.inputs[1].shape))


@dataclass(frozen=True, eq=False)
class Int8Weights:
    """Symmetric int8 `values` in the layout of the GEMM operation, and a scale for each output channel."""

    values: Array
    scales: Array

    def build_gemm(self, node: Value, x: Value, zero_point: int) -> Value:
        """Return the GEMM `node` on the uint8 input `x` with `zero_point`, multiplied by the weight scales."""
        operands = x, constant(self.values), constant(zero_point, UINT8), constant(0, INT8)
        return cast(IntegerProduct(get_gemm_op(node))(*operands), FLOAT32) * _align_to_channels(self.scales, node)


@dataclass(frozen=True, eq=False)
class DynamicInt8(Scheme):
    """An int8 GEMM whose activation scales are computed at run time, for each matrix row or each image."""

    format = "int8"
    weights: Int8Weights
    #: The equalization factor of each input channel. The weights include its reciprocal.
    multipliers: Array | None
    #: For a matmul: the sum of each column of the weights, which allows asymmetric quantization of the rows.
    column_sums: Array | None
    #: For a matmul: the weights of the input channels that stay in float. Their multipliers are 0.
    outlier_weights: Mapping[int, Array]

    def build_replacement(self, node: Value) -> Value:
        float_input = upcast(node.inputs[0])
        x = float_input if self.multipliers is None else float_input * _align_to_channels(self.multipliers, node)
        if self.column_sums is None:
            scale = maximum(reduce(x.apply("abs"), "max", range(1, x.rank)), _MIN_DYNAMIC_RANGE) * (1 / 127)
            quantized = cast((x * (1 / scale) + 128).apply("round"), UINT8)
            return cast(self.weights.build_gemm(node, quantized, 128) * scale, node.dtype)
        low, high = (reduce(x, extremum, [x.rank - 1]) for extremum in ("min", "max"))
        scale = maximum(high - low, _MIN_DYNAMIC_RANGE) * (1 / 255)
        quantized = cast(((x - low) * (1 / scale)).apply("round"), UINT8)
        result = self.weights.build_gemm(node, quantized, 0) * scale + low * _align_to_channels(self.column_sums, node)
        for channel, weights in self.outlier_weights.items():
            result += narrow(float_input, -1, channel, 1) * _align_to_channels(weights, node)
        return cast(result, node.dtype)


@dataclass(frozen=True, eq=False)
class ActivationParams:
    """The quantization parameters that all consumers of an activation share: per-channel scales and one zero point."""

    axis: int
    scales: Array
    zero_point: int

    def quantize(self, x: Value) -> Value:
        op = Quantize(UINT8, Granularity(self.axis))
        return op(upcast(x), constant(self.scales), constant(self.zero_point, UINT8))

    def dequantize(self, x: Value) -> Value:
        return Dequantize(FLOAT32, Granularity(self.axis))(x, constant(self.scales), constant(self.zero_point, UINT8))


@dataclass(frozen=True, eq=False)
class StaticInt8(Scheme):
    """An int8 GEMM with calibrated activation scales. `bias_correction` cancels each output channel's mean error."""

    format = "int8"
    weights: Int8Weights
    params: ActivationParams
    bias_correction: Array

    def build_from_quantized(self, node: Value, x: Value) -> Value:
        """Return the replacement of the layer `node`, given its quantized input `x`, which other layers may share."""
        result = self.weights.build_gemm(node, x, self.params.zero_point)
        return cast(result + _align_to_channels(self.bias_correction, node), node.dtype)

    def build_replacement(self, node: Value) -> Value:
        return self.build_from_quantized(node, self.params.quantize(node.inputs[0]))
