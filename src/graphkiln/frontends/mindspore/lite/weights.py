"""Decoding of the constant tensors in a .ms file, including compressed quantized weights."""

import math

import numpy as np

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.flatbuffer_tables import Record
from graphkiln.frontends.mindspore.conversions import convert_to_dtype
from graphkiln.ir import Array, dims

#: Lite's `WeightQuantCompressType`, by code.
_COMPRESSION_NAMES = dict(enumerate(("NONE", "INDEXING", "SPARSE", "FSE", "BITPACKING", "FSE_INT", "FSE_INFER")))
_MAX_BIT_WIDTH = 16


def read_constant(tensor: Record, external_data: ExternalData) -> Array:
    """Return the decompressed elements of `tensor`, from the model file or from `external_data`."""
    dtype, shape, data = convert_to_dtype(tensor["data_type"]), tensor["dims"].tolist(), tensor["data"]
    limits.check_tensor_size("a constant", dtype, shape)
    if any(size < 0 for size in shape) or (count := math.prod(shape)) > dims.MAX_SIZE:
        raise ValueError(f"dims={shape} is out of range")
    for entry in tensor["external"][:1]:
        length = None if entry["length"] < 0 else entry["length"]
        data = np.frombuffer(external_data.read_bytes(entry["location"], entry["offset"], length), np.uint8)
    bit_width = tensor["quantization"][0]["bits"] if tensor["quantization"] else 8 * dtype.itemsize
    compression = "Huffman" if tensor["huffman"] else _COMPRESSION_NAMES.get(tensor["compression"])
    if compression == "INDEXING":
        values = _BitReader(data, bit_width).read_indexed_values(count)
    elif compression == "SPARSE":
        values = _decode_sparse_values(_BitReader(data, bit_width), count, tensor["quantization"])
    elif compression not in ("NONE", "BITPACKING"):
        raise GraphkilnError(
            f"weight compression {compression or tensor['compression']} is not supported: "
            "convert the model with a fixed bit_num and enable_encode=false"
        )
    elif 0 < bit_width < _MAX_BIT_WIDTH and bit_width != 8 and dtype.kind == "i":
        bits = np.unpackbits(data, bitorder="little")[: count * bit_width].reshape(count, bit_width)
        values = _pack_bits(bits[:, ::-1]) - 2 ** (bit_width - 1)
    elif len(data) < count * dtype.itemsize:
        raise ValueError(f"dims={shape} requires {count * dtype.itemsize} bytes of data, got {len(data)}")
    else:
        return np.frombuffer(data, dtype, count).reshape(shape)
    return values.astype(dtype).reshape(shape)


def _pack_bits(bits: Array) -> Array:
    """Return one integer per row of `bits`, which is ordered most significant bit first."""
    values = np.zeros(len(bits), np.int64)
    for column in bits.T:
        values = values << 1 | column
    return values


class _BitReader:
    """A most-significant-bit-first reader over `data`, whose quantized values have `value_bit_width` bits."""

    def __init__(self, data: Array, value_bit_width: int) -> None:
        if not 0 < value_bit_width <= _MAX_BIT_WIDTH:
            raise ValueError(f"quantization bits must be between 1 and {_MAX_BIT_WIDTH}, got {value_bit_width}")
        self._bits, self._value_bit_width = np.unpackbits(data), value_bit_width

    def read_integers(self, count: int, bit_width: int) -> Array:
        """Read `count` unsigned integers of `bit_width` bits."""
        if count * bit_width > len(self._bits):
            raise ValueError(f"compressed data is truncated: expected {count * bit_width} bits, got {len(self._bits)}")
        bits, self._bits = np.split(self._bits, [count * bit_width])
        return _pack_bits(bits.reshape(count, bit_width))

    def read_indexed_values(self, count: int) -> Array:
        """Read a table of distinct quantized values and `count` indices into it, and return the indexed values."""
        table_size = int(self.read_integers(1, self._value_bit_width)[0]) or 2**self._value_bit_width
        table: Array = self.read_integers(table_size, self._value_bit_width) - 2 ** (self._value_bit_width - 1)
        return table[self.read_integers(count, (table_size - 1).bit_length())]


def _decode_sparse_values(reader: _BitReader, count: int, quantization: list[Record]) -> Array:
    """Decode `count` values from `reader`, which stores only those that differ from the zero point in `quantization`.

    Each stored value comes with the length of the gap before it.
    """
    gap_bit_width, stored_count = int(reader.read_integers(1, 8)[0]), int(reader.read_integers(1, 32)[0])
    if not stored_count <= count <= (stored_count + 1) << gap_bit_width:
        raise ValueError(f"{stored_count} sparse values with {gap_bit_width}-bit gaps cannot encode {count} elements")
    stored_values = reader.read_indexed_values(stored_count)
    values = np.repeat([channel["zero_point"] for channel in quantization], count // len(quantization))
    values[np.cumsum(reader.read_integers(stored_count, gap_bit_width) + 1) - 1] = stored_values
    return values
