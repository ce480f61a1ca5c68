"""Decoders for the GGUF block formats that need no large codebook.

Each takes uint8 ``(block_count, byte_count)`` and returns float32 whose trailing axes, flattened, are one block.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphkiln.ir import Bitcast, DType, Iota, Value, constant, dims
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.indexing import gather
from graphkiln.ops.low_precision import convert_dtype
from graphkiln.ops.quantization import unpack_fields
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import concat, narrow, reshape, unsqueeze

_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockFormat(NamedTuple):
    """The size of one block, and its decoder."""

    element_count: int
    byte_count: int
    decode: Callable[[Value], Value]


def _read_bytes(blocks: Value, start: int, count: int) -> Value:
    return narrow(blocks, 1, start, count)


def _read_float(blocks: Value, start: int, dtype: DType = FLOAT16) -> Value:
    """Read the little-endian `dtype` at byte `start` of each of `blocks`, as float32."""
    word = np.dtype(f"u{dtype.itemsize}")
    shifted = cast(_read_bytes(blocks, start, dtype.itemsize), word) << Iota(dtype.itemsize, word)() * 8
    return cast(Bitcast(dtype)(reduce(shifted, "add", [1])), FLOAT32)


def _read_fields(blocks: Value, start: int, count: int, bits: int) -> Value:
    """Unpack `count` bytes from `start` of each of `blocks` into fields of `bits`, byte by byte."""
    return unpack_fields(_read_bytes(blocks, start, count), bits)


def _read_planes(blocks: Value, start: int, count: int, bits: int, plane_size: int) -> Value:
    """Unpack `count` bytes from `start` of each of `blocks` into fields of `bits`, in planes of `plane_size` bytes.

    Each run of `plane_size` bytes yields all its least significant fields first, then all the next ones, and so on.
    """
    runs = reshape(_read_bytes(blocks, start, count), (blocks.shape[0], count // plane_size, 1, plane_size))
    shifts = unsqueeze(Iota(8 // bits, UINT8)() * bits, [1])
    return reshape((runs >> shifts) & (2**bits - 1), (blocks.shape[0], count * 8 // bits))


def _cast_to_float(quantized: Value) -> Value:
    return cast(quantized, FLOAT32)


def _read_int8(blocks: Value, start: int, count: int) -> Value:
    return _cast_to_float(Bitcast(INT8)(_read_bytes(blocks, start, count)))


def _scale_groups(values: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Split `values` into one group per element of `scales`, multiply by that element, and subtract `offsets`."""
    grouped = reshape(values, (*scales.shape, dims.floordiv(values.shape[1], scales.shape[1])))
    scaled = grouped * unsqueeze(scales, [2])
    return scaled if offsets is None else scaled - unsqueeze(offsets, [2])


def _decode_q1_0(blocks: Value) -> Value:
    return (_cast_to_float(_read_fields(blocks, 2, 16, 1)) * 2 - 1) * _read_float(blocks, 0)


def _decode_q4_or_q5(blocks: Value, bits: int, has_offset: bool) -> Value:
    start = 4 if has_offset else 2
    quantized = _read_planes(blocks, start + 4 * (bits - 4), 16, 4, 16)
    if bits == 5:
        quantized |= _read_fields(blocks, start, 4, 1) << 4
    if has_offset:
        return _cast_to_float(quantized) * _read_float(blocks, 0) + _read_float(blocks, 2)
    return (_cast_to_float(quantized) - (1 << bits - 1)) * _read_float(blocks, 0)


def _decode_q2_k(blocks: Value) -> Value:
    packed, values = _read_bytes(blocks, 0, 16), _cast_to_float(_read_planes(blocks, 16, 64, 2, 32))
    scales = _cast_to_float(packed & 15) * _read_float(blocks, 80)
    return _scale_groups(values, scales, _cast_to_float(packed >> 4) * _read_float(blocks, 82))


def _decode_q3_k(blocks: Value) -> Value:
    quantized = _read_planes(blocks, 32, 64, 2, 32) | (_read_planes(blocks, 0, 32, 1, 32) << 2)
    scales = _read_planes(blocks, 96, 8, 4, 8) | (_read_planes(blocks, 104, 4, 2, 4) << 4)
    return _scale_groups(_cast_to_float(quantized) - 4, (_cast_to_float(scales) - 32) * _read_float(blocks, 108))


def _decode_q4_or_q5_k(blocks: Value, bits: int) -> Value:
    quantized = _read_planes(blocks, 16 + 32 * (bits - 4), 128, 4, 32)
    if bits == 5:
        quantized |= _read_planes(blocks, 16, 32, 1, 32) << 4

    def read_parameters(index: int) -> Value:
        """Read the eight 6-bit scales (`index` 0) or offsets (`index` 1), times the block's factor for them.

        The first four are the low bits of one byte each. The others are a nibble plus the high bits of those bytes.
        """
        first, nibbles = _read_bytes(blocks, 4 + 4 * index, 4), (_read_bytes(blocks, 12, 4) >> 4 * index) & 15
        return _cast_to_float(concat([first & 63, nibbles | ((first >> 6) << 4)], 1)) * _read_float(blocks, 2 * index)

    return _scale_groups(_cast_to_float(quantized), read_parameters(0), read_parameters(1))


def _decode_q6_k(blocks: Value) -> Value:
    quantized = _read_planes(blocks, 0, 128, 4, 64) | (_read_planes(blocks, 128, 64, 2, 32) << 4)
    return _scale_groups(_cast_to_float(quantized) - 32, _read_int8(blocks, 192, 16) * _read_float(blocks, 208))


def _read_iq4(blocks: Value, start: int, count: int) -> Value:
    return gather(constant(_IQ4_CODEBOOK, FLOAT32), [_read_planes(blocks, start, count, 4, 16)])


def _decode_iq4_xs(blocks: Value) -> Value:
    scales = _read_fields(blocks, 4, 4, 4) | (_read_fields(blocks, 2, 2, 2) << 4)
    return _scale_groups(_read_iq4(blocks, 8, 128), (_cast_to_float(scales) - 32) * _read_float(blocks, 0))


def _decode_mxfp4(blocks: Value) -> Value:
    values = convert_dtype(Bitcast(np.dtype(ml_dtypes.float4_e2m1fn))(_read_planes(blocks, 1, 16, 4, 16)), FLOAT32)
    # No exponent encodes NaN here, so all powers are halved to keep the largest one finite.
    halved_powers = constant(np.ldexp(1.0, np.arange(256) - 128), FLOAT32)
    return (values * 2) * gather(halved_powers, [_read_bytes(blocks, 0, 1)])


BLOCK_FORMATS: dict[str, BlockFormat] = {
    "q1_0": BlockFormat(128, 18, _decode_q1_0),
    "q2_0": BlockFormat(64, 18, lambda b: (_cast_to_float(_read_fields(b, 2, 16, 2)) - 1) * _read_float(b, 0)),
    "q4_0": BlockFormat(32, 18, partial(_decode_q4_or_q5, bits=4, has_offset=False)),
    "q4_1": BlockFormat(32, 20, partial(_decode_q4_or_q5, bits=4, has_offset=True)),
    "q5_0": BlockFormat(32, 22, partial(_decode_q4_or_q5, bits=5, has_offset=False)),
    "q5_1": BlockFormat(32, 24, partial(_decode_q4_or_q5, bits=5, has_offset=True)),
    "q8_0": BlockFormat(32, 34, lambda b: _read_int8(b, 2, 32) * _read_float(b, 0)),
    "q8_1": BlockFormat(32, 36, lambda b: _read_int8(b, 4, 32) * _read_float(b, 0)),
    "q2_k": BlockFormat(256, 84, _decode_q2_k),
    "q3_k": BlockFormat(256, 110, _decode_q3_k),
    "q4_k": BlockFormat(256, 144, partial(_decode_q4_or_q5_k, bits=4)),
    "q5_k": BlockFormat(256, 176, partial(_decode_q4_or_q5_k, bits=5)),
    "q6_k": BlockFormat(256, 210, _decode_q6_k),
    "q8_k": BlockFormat(256, 292, lambda b: _read_int8(b, 4, 256) * _read_float(b, 0, FLOAT32)),
    "iq4_nl": BlockFormat(32, 18, lambda b: _read_iq4(b, 2, 16) * _read_float(b, 0)),
    "iq4_xs": BlockFormat(256, 136, _decode_iq4_xs),
    "tq2_0": BlockFormat(256, 66, lambda b: (_cast_to_float(_read_planes(b, 0, 64, 2, 32)) - 1) * _read_float(b, 64)),
    "mxfp4": BlockFormat(32, 17, _decode_mxfp4),
}
