"""Conversions to and from the storage-only types: floats of 8 bits or fewer, and integers of 4 and 2 bits."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.ir import Bitcast, Cast, DType, Value, constant, dtypes
from graphkiln.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8
from graphkiln.ops.arithmetic import cast, clip, equal, is_nan, maximum, minimum, where
from graphkiln.ops.indexing import gather

#: The rounding mode of a conversion to a power of two. With "nearest", ties round up.
PowerRounding: TypeAlias = Literal["up", "down", "nearest"]

_SUB_BYTE_INTEGERS = tuple(map(np.dtype, (ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4)))
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_NAN = 127, 255
_iinfo: Any = ml_dtypes.iinfo


def is_integral(dtype: DType) -> bool:
    """Return whether `dtype` is an integer type, including the sub-byte ones."""
    return dtypes.is_integer(dtype) or dtype in _SUB_BYTE_INTEGERS


def get_integer_range(dtype: DType) -> tuple[int, int]:
    """Return the minimum and the maximum of the integer type `dtype`, which may be sub-byte."""
    info = _iinfo(dtype)
    return int(info.min), int(info.max)


def get_bit_width(dtype: DType) -> int:
    """Return the number of significant bits of `dtype`. A sub-byte type still occupies one byte per element."""
    if dtypes.get_kind(dtype) != "x":
        return 8 * dtype.itemsize
    return int((_iinfo if dtype in _SUB_BYTE_INTEGERS else dtypes.get_float_info)(dtype).bits)


def convert_dtype(x: Value, dtype: DType, saturate: bool = True, rounding: PowerRounding = "up") -> Value:
    """Convert `x` to `dtype` with `saturate` and `rounding`, rounding explicitly as a model's cast operator does.

    With `saturate`, a float of 8 bits or fewer never overflows. `rounding` applies to float8_e8m0fnu only.
    """
    if x.dtype == dtype:
        return x
    if dtypes.get_kind(x.dtype) == "x":
        x = _decode_storage_type(x)
    if dtypes.get_kind(dtype) != "x":
        return x if x.dtype == dtype else Cast(dtype)(x)
    if dtype in _SUB_BYTE_INTEGERS:
        encoded, (low, high) = cast(x, INT32), get_integer_range(dtype)
        if dtypes.is_float(x.dtype):  # as in ml_dtypes, only integers wrap: a float out of range becomes 0
            encoded = where((encoded >= low) & (encoded <= high), encoded, 0)
        encoded &= high - low
    else:
        # Double rounding would change ties, so a type that float32 cannot represent exactly is encoded from float64.
        x = cast(x, FLOAT32 if x.dtype == FLOAT32 or x.dtype.itemsize < 4 else FLOAT64)
        encoded = _encode_e8m0(x, saturate, rounding) if dtype == _E8M0 else _encode_float(x, dtype, saturate)
    return Bitcast(dtype)(cast(encoded, UINT8))


def reinterpret_bits(x: Value, dtype: DType) -> Value:
    """Reinterpret the bits of `x` as `dtype`, which must have the same bit width."""
    if get_bit_width(x.dtype) != get_bit_width(dtype):
        raise ShapeError(f"bitcast requires equal bit widths, got {x.dtype} and dtype={dtype}")
    if x.dtype == dtype:
        return x
    if dtype == dtypes.BOOL:
        return cast(reinterpret_bits(x, UINT8), dtype)
    return reinterpret_bits(cast(x, UINT8), dtype) if x.dtype == dtypes.BOOL else Bitcast(dtype)(x)


def _decode_storage_type(x: Value) -> Value:
    """Convert `x` from a storage-only type to an 8-bit integer or float32."""
    if x.dtype in _SUB_BYTE_INTEGERS:
        unused_bits = 8 - get_bit_width(x.dtype)
        return (Bitcast(INT8 if get_integer_range(x.dtype)[0] else UINT8)(x) << unused_bits) >> unused_bits
    with np.errstate(all="ignore"):
        table = np.arange(256, dtype=np.uint8).view(x.dtype).astype(FLOAT32)
    return gather(constant(table), [cast(Bitcast(UINT8)(x), INT32)])


def _encode_scalar(number: Any, dtype: DType) -> int:
    """Return the bit pattern of `number` in `dtype`."""
    with np.errstate(all="ignore"):
        return int(np.array(number, FLOAT32).astype(dtype).view(UINT8))


def _bitcast_to_integer(x: Value) -> tuple[Value, int, int]:
    """Return the float `x` as a signed integer, with its mantissa width and its exponent bias."""
    info = np.finfo(x.dtype)
    return Bitcast(INT32 if x.dtype == FLOAT32 else INT64)(x), int(info.nmant), int(info.maxexp) - 1


def _encode_float(x: Value, dtype: DType, saturate: bool) -> Value:
    """Return the bit pattern of `x` in the float type `dtype`, rounded to nearest even and clamped if `saturate`."""
    target = dtypes.get_float_info(dtype)
    max_encoding, sign_bit = _encode_scalar(target.max, dtype), 1 << (target.bits - 1)
    magnitude = minimum(x.apply("abs"), 2 * float(target.max))
    bits, mantissa_bits, bias = _bitcast_to_integer(magnitude)
    exponent = clip((bits >> mantissa_bits) - bias, int(target.minexp), int(target.maxexp))
    # Measured in ulps, the number rounds like an integer, and a carry propagates into the exponent.
    inverse_ulp = Bitcast(x.dtype)((bias + int(target.nmant) - exponent) << mantissa_bits)
    mantissa = cast((magnitude * inverse_ulp).apply("round"), bits.dtype)
    encoded = ((exponent - int(target.minexp)) << int(target.nmant)) + mantissa
    overflow = max_encoding if saturate else _encode_scalar(np.inf, dtype)
    encoded = minimum(encoded, overflow) if saturate else where(encoded > max_encoding, overflow, encoded)
    encoded = where(is_nan(x), _encode_scalar(np.nan, dtype), encoded)
    is_negative = _bitcast_to_integer(x)[0] < 0
    if _encode_scalar(-0.0, dtype) == 0:
        is_negative &= ~equal(encoded, 0)
    return where(is_negative, encoded | sign_bit, encoded)


def _encode_e8m0(x: Value, saturate: bool, rounding: PowerRounding) -> Value:
    """Return the float8_e8m0fnu bit pattern of the magnitude of `x`, rounded by `rounding`, clamped if `saturate`."""
    # In float64, even the smallest power is a normal number.
    magnitude = cast(x, FLOAT64).apply("abs")
    bits, mantissa_bits, bias = _bitcast_to_integer(magnitude)
    carry = {"up": 2**mantissa_bits - 1, "down": 0, "nearest": 2 ** (mantissa_bits - 1)}[rounding]
    encoded = maximum(((bits + carry) >> mantissa_bits) - bias + _E8M0_BIAS, 0)
    return where(magnitude < np.inf, minimum(encoded, _E8M0_NAN - saturate), _E8M0_NAN)
