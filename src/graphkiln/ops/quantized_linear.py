"""Matrix multiplication and convolution with constant weights, in integer, weight-only and 16-bit formats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphkiln.errors import ShapeError
from graphkiln.ir import Composite, Conv, Dim, MatMul, Value
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.quantization import Granularity

BYTE_DTYPES = (INT8, UINT8)


def get_filter_axis(contraction: MatMul | Conv) -> int:
    """Return the output channel axis of the weights of `contraction`, a matmul or a convolution."""
    return 0 if isinstance(contraction, Conv) else -1


def get_channel_axis(contraction: MatMul | Conv) -> int:
    """Return the channel axis of the input and of the result of `contraction`, a matmul or a convolution."""
    return 1 if isinstance(contraction, Conv) else -1


def dequantize_grouped_weights(operands: Sequence[Value], granularity: Granularity) -> Value:
    """Return ``quantized * scales + offsets`` in float32 for `operands` of `granularity`. The offsets are optional."""
    quantized, *parameters = operands
    scales, *offsets = (granularity.broadcast_parameter(parameter, quantized) for parameter in parameters)
    weights = cast(quantized, FLOAT32) * scales
    return weights + offsets[0] if offsets else weights


@dataclass(frozen=True)
class _Contraction(Composite):
    contraction: MatMul | Conv

    def get_dim_attributes(self) -> Iterable[Dim]:
        return self.contraction.get_dim_attributes()


@dataclass(frozen=True)
class IntegerProduct(_Contraction, kind="integer_product"):
    """The int32 matmul or convolution of ``x - x_zero`` with ``weights - weight_zero``. Padding is a real zero.

    The operands are x and the weights, each int8 or uint8; ``x_zero``, a scalar of x's dtype that may be a run-time
    value; and ``weight_zero``, a constant of the weights' dtype that is a scalar or has one element per output channel.
    """

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x, weights, x_zero, weight_zero = inputs
        if x.dtype not in BYTE_DTYPES or weights.dtype not in BYTE_DTYPES:
            raise ShapeError(f"an integer GEMM requires int8 or uint8 operands, got {x.dtype} and {weights.dtype}")
        if (x_zero.dtype, weight_zero.dtype) != (x.dtype, weights.dtype) or x_zero.rank or weight_zero.rank > 1:
            raise ShapeError(f"the zero points {x_zero} and {weight_zero} do not match the operands {x} and {weights}")
        weight_zero = Granularity(get_filter_axis(self.contraction)).broadcast_parameter(weight_zero, weights)
        # float64 represents every such sum exactly, and NumPy multiplies it much faster than integers.
        centered = (cast(q, FLOAT64) - cast(zero, FLOAT64) for q, zero in ((x, x_zero), (weights, weight_zero)))
        return cast(cast(self.contraction(*centered), INT64), INT32)


@dataclass(frozen=True)
class WeightOnlyProduct(Composite, kind="weight_only_product"):
    """The weight-only quantized matmul ``x @ (quantized * scales + offsets)``, in the float dtype of x.

    The operands are x ``(..., m, k)``; int8 weights ``(k, n)`` within the signed range of `bits`; float32 scales
    ``(ceil(k / group), n)``; and optionally offsets of the same shape as the scales.
    """

    bits: int
    group: int

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x, quantized = inputs[:2]
        if self.bits not in (4, 8) or self.group < 1 or quantized.dtype != INT8 or quantized.rank != 2:
            raise ShapeError(f"{self} requires 2-D int8 weights, bits of 4 or 8 and group > 0, got {quantized}")
        weights = dequantize_grouped_weights(inputs[1:], Granularity(0, self.group))
        return cast(MatMul()(cast(x, FLOAT32), weights), x.dtype)


@dataclass(frozen=True)
class HalfProduct(_Contraction, kind="half_product"):
    """A float matmul or convolution that may run as with ``precision="half"``, regardless of the model's precision."""

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        return self.contraction(*inputs)
