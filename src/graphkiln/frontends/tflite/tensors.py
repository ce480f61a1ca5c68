"""The parser for TFLite tensors: dtype, shape, quantization parameters and data."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.flatbuffer_tables import Schema, decode_string, get_vector_element, read_vector
from graphkiln.frontends.tflite.sparsity import densify_tensor
from graphkiln.ir import Array, DType, Value, constant, dtypes
from graphkiln.ops.low_precision import get_bit_width, is_integral
from graphkiln.ops.quantization import PER_TENSOR, Dequantize, Granularity, Quantize, list_quantization_operands

#: In the order of the schema's `TensorType`. A string names an unsupported type.
_DTYPES: dict[int, Any] = dict(enumerate([
    np.float32, np.float16, np.int32, np.uint8, np.int64, "string", np.bool_, np.int16, np.complex64, np.int8,
    np.float64, np.complex128, np.uint64, "resource", "variant", np.uint32, np.uint16, ml_dtypes.int4,
    ml_dtypes.bfloat16, ml_dtypes.int2, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2,
]))  # fmt: skip
_BLOCKWISE_DETAILS_TYPE = 2
#: The tables and fields that are newer than the `tflite` package, which has no accessors for them.
EXTENSION_SCHEMA = Schema({
    "Model": "_ " * 8 + "groups:[ExternalBufferGroup] buffers:[ExternalBuffer]",
    "Tensor": "_ " * 10 + "external_buffer:u4",
    "ExternalBufferGroup": "name:str",
    "ExternalBuffer": "id:u4 group:u4 offset:u8 length:u8 packing:str",
    "BlockwiseQuantization": "scales:i4 zero_points:i4 block_size:i4",
})  # fmt: skip


@dataclass(frozen=True, eq=False)
class QuantParams:
    """The scales and zero points of one tensor."""

    scale: Array
    zero_point: Array
    granularity: Granularity = PER_TENSOR

    def is_equivalent(self, other: "QuantParams") -> bool:
        """Return whether `self` and `other` are both per-tensor, with the same scale and zero point."""
        is_per_tensor = self.scale.size == other.scale.size == 1
        return is_per_tensor and bool(self.scale == other.scale and self.zero_point == other.zero_point)

    def dequantize(self, x: Value) -> Value:
        return Dequantize(dtypes.FLOAT32, self.granularity)(x, *self._create_operands(x.dtype))

    def quantize(self, x: Value, dtype: DType) -> Value:
        return Quantize(dtype, self.granularity)(x, *self._create_operands(dtype))

    def _create_operands(self, dtype: DType) -> list[Value]:
        zero_point = self.zero_point.astype(dtype)
        # Converters write a zero point outside the range of `dtype` if the real range excludes 0.
        if not np.array_equal(zero_point.astype(np.int64), self.zero_point):
            zero_point = self.zero_point
        return list_quantization_operands(constant(self.scale, dtypes.FLOAT32), constant(zero_point))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor as the file declares it."""

    name: str
    type_code: int
    #: None marks a dynamic dimension.
    shape: tuple[int | None, ...]
    has_rank: bool
    #: Whether it is the state of a recurrent operator, which updates it in place.
    is_variable: bool
    #: A view of the file, unless the elements had to be unpacked.
    data: Array | None
    quantization: QuantParams | None

    @property
    def dtype(self) -> DType:
        return _parse_dtype(self.type_code)


def _is_supported_type(type_code: int) -> bool:
    return not isinstance(_DTYPES.get(type_code, ""), str)


def _parse_dtype(type_code: int) -> DType:
    if not _is_supported_type(type_code):
        raise GraphkilnError(f"tensor type {_DTYPES.get(type_code, type_code)} is not supported")
    dtype: DType = np.dtype(_DTYPES[type_code])
    return dtype


class TensorReader:
    """The reader for the tensors of the subgraph table `graph`. `read_buffer` returns a tensor table's bytes."""

    def __init__(self, graph: Any, read_buffer: Callable[[Any], Array]) -> None:
        self._get_table, self._read_buffer = functools.partial(get_vector_element, graph, "Tensors"), read_buffer

    def read_tensor(self, index: int) -> Tensor:
        """Parse the tensor at `index` of the subgraph."""
        table = self._get_table(index)
        name = decode_string(table.Name()) or f"tensor_{index}"
        try:
            sizes, signature = _read_shape(table), read_vector(table.ShapeSignatureAsNumpy)
            if len(signature) == len(sizes):
                sizes = [-1 if declared < 0 else size for size, declared in zip(sizes, signature, strict=True)]
            shape = tuple(None if size < 0 else size for size in sizes)
            has_rank, data = bool(shape) or table.HasRank(), self._read_data(table)
            return Tensor(name, table.Type(), shape, has_rank, table.IsVariable(), data, self._read_quantization(table))
        except GraphkilnError as error:
            raise GraphkilnError(f"tensor {name!r}: {error}") from None

    def _read_data(self, table: Any) -> Array | None:
        raw, shape, sparsity = self._read_buffer(table), _read_shape(table), table.Sparsity()
        if not raw.size and sparsity is None and (0 not in shape or not _is_supported_type(table.Type())):
            return None
        elements = _unpack_elements(raw, _parse_dtype(table.Type()))
        if sparsity is not None:
            return densify_tensor(elements, shape, sparsity)
        if min(shape, default=0) < 0 or len(elements) < math.prod(shape):
            raise GraphkilnError(f"shape {tuple(shape)} does not match its buffer, which has {len(elements)} elements")
        return elements[: math.prod(shape)].reshape(shape)

    def _read_quantization(self, table: Any) -> QuantParams | None:
        params = table.Quantization()
        if params is None or not _is_supported_type(table.Type()) or not is_integral(_parse_dtype(table.Type())):
            return None
        if params.DetailsType() == _BLOCKWISE_DETAILS_TYPE:
            return self._read_blockwise_quantization(params.Details(), _read_shape(table))
        if params.DetailsType():
            raise GraphkilnError(f"quantization details_type={params.DetailsType()} is not supported")
        scale, zero_point = read_vector(params.ScaleAsNumpy), read_vector(params.ZeroPointAsNumpy)
        if not scale.any():
            return None
        zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
        if scale.size == 1:
            return QuantParams(scale.reshape(()), zero_point.reshape(()))
        # The bias of a depthwise convolution may declare the quantized axis of its weights.
        axis = params.QuantizedDimension() if table.ShapeLength() > 1 else 0
        return QuantParams(scale, zero_point, Granularity(axis))

    def _read_blockwise_quantization(self, details: Any, shape: Sequence[int]) -> QuantParams:
        """Parse `details` for a tensor of `shape`. Blocks span the last axis, and the scales are a separate tensor."""
        fields = EXTENSION_SCHEMA.decode_table(details.Bytes, details.Pos, "BlockwiseQuantization")
        scale_index, zero_index, block_size = fields.values()
        scale = self._read_data(self._get_table(scale_index))
        zero_point = np.zeros_like(scale, np.int8) if zero_index < 0 else self._read_data(self._get_table(zero_index))
        if scale is None or zero_point is None or block_size < 1:
            raise GraphkilnError(f"blockwise quantization requires constant tensors and block_size >= 1, got {fields}")
        blocked_shape, granularity = (*shape[:-1], -1), Granularity(len(shape) - 1, block_size)
        return QuantParams(scale.reshape(blocked_shape), zero_point.reshape(blocked_shape), granularity)


def _read_shape(table: Any) -> list[int]:
    if table.ShapeLength() > limits.MAX_RANK:
        raise GraphkilnError(f"rank {table.ShapeLength()} exceeds the limit of {limits.MAX_RANK}")
    shape: list[int] = read_vector(table.ShapeAsNumpy).tolist()
    return shape


def _unpack_elements(raw: Array, dtype: DType) -> Array:
    """Return the bytes `raw` as elements of `dtype`. Sub-byte types are packed, least significant bits first."""
    if dtype == dtypes.BOOL:
        return raw.astype(dtype)
    if is_integral(dtype) and (bits := get_bit_width(dtype)) < 8:
        fields: Array = (raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        return fields.ravel().view(dtype)
    return raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
