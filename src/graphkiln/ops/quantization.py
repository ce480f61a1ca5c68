"""Affine quantization: ``real = (quantized - zero_point) * scale``."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.errors import ShapeError
from graphkiln.ir import Composite, DType, Iota, Value, dims, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32, UINT8
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.arithmetic import cast, clip, equal, maximum, minimum, upcast, where
from graphkiln.ops.low_precision import convert_dtype, get_integer_range, is_integral
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import align_to_axis, narrow, normalize_axis, repeat, reshape, unsqueeze


@dataclass(frozen=True)
class Granularity:
    """The sharing of a scale: per tensor if it has one element, else per index or per `block` indices along `axis`."""

    axis: int = 0
    block: int = 0

    def broadcast_parameter(self, parameter: Value, x: Value) -> Value:
        """Return `parameter`, a scale or a zero point, shaped to broadcast against `x`."""
        if parameter.size == 1:
            return reshape(parameter, ())
        axis = normalize_axis(self.axis, x.rank)
        size = x.shape[axis]
        if self.block <= 0:
            return align_to_axis(ensure_shape(parameter, (size,)), axis, x.rank)
        blocks = ensure_shape(parameter, (*x.shape[:axis], dims.ceildiv(size, self.block), *x.shape[axis + 1 :]))
        return narrow(repeat(blocks, axis, self.block), axis, 0, size)


PER_TENSOR = Granularity()


@dataclass(frozen=True)
class Quantize(Composite, kind="quantize"):
    """Quantization to `dtype` of the operands x, scale and optional zero point. It divides in the scale's dtype."""

    dtype: DType
    granularity: Granularity = PER_TENSOR
    #: As in `convert_dtype`. Integers always saturate.
    saturate: bool = True

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        x, scale, *zero_points = inputs
        scaled = convert_dtype(x, scale.dtype) / self.granularity.broadcast_parameter(scale, x)
        scaled = upcast(scaled)
        if is_integral(self.dtype):
            scaled = scaled.apply("round")
        for zero_point in zero_points:
            scaled += self.granularity.broadcast_parameter(convert_dtype(zero_point, scaled.dtype), x)
        if is_integral(self.dtype) and not dtypes.is_integer(
            self.dtype
        ):  # a cast saturates only to the standard integers
            scaled = clip(scaled, *get_integer_range(self.dtype))
        return convert_dtype(scaled, self.dtype, self.saturate)


@dataclass(frozen=True)
class Dequantize(Composite, kind="dequantize"):
    """Dequantization to `dtype` of the operands quantized values, scale and optional zero point."""

    dtype: DType
    granularity: Granularity = PER_TENSOR

    def build_decomposition(self, inputs: Sequence[Value]) -> Value:
        quantized, *parameters = (convert_dtype(x, dtypes.get_compute_dtype(self.dtype)) for x in inputs)
        scale, *zero_points = (self.granularity.broadcast_parameter(parameter, quantized) for parameter in parameters)
        return cast((quantized - zero_points[0] if zero_points else quantized) * scale, self.dtype)


def list_quantization_operands(scale: Value, zero_point: Value | None) -> list[Value]:
    """Return `scale` and `zero_point` as operands of `Quantize` or `Dequantize`, omitting a zero point of 0."""
    array = None if zero_point is None else try_fold_constant(zero_point)
    is_zero = array is not None and not array.astype(FLOAT32).any()
    return [scale] if zero_point is None or is_zero else [scale, zero_point]


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """Return `x` as uint8, with the scale and zero point of the smallest range that contains 0 and all elements."""
    low, high = minimum(reduce(x, "min", None, keepdims=False), 0), maximum(reduce(x, "max", None, keepdims=False), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = Quantize(UINT8)(-low, scale)
    return Quantize(UINT8)(x, scale, zero_point), scale, zero_point


def unpack_fields(packed: Value, bits: int) -> Value:
    """Split each byte in the last axis of `packed` into fields of `bits` bits, least significant first."""
    if packed.dtype != UINT8 or bits not in (1, 2, 4, 8):
        raise ShapeError(f"unpacking requires uint8 and bits in (1, 2, 4, 8), got {packed.dtype} and bits={bits}")
    if bits == 8:
        return packed
    fields = (unsqueeze(packed, [-1]) >> Iota(8 // bits, UINT8)() * bits) & (2**bits - 1)
    return reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
