"""Casts, and conversions between each dtype's storage type and register type. 16-bit floats compute in float32."""

import numpy as np

from graphkiln.ir import DType, dtypes
from graphkiln.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, UINT8
from graphkiln.llvm_ir.builder import Val
from graphkiln.target.target import get_target

UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
_FLOAT32_EXPONENT_MASK = 0x7F800000


def get_storage_dtype(dtype: DType) -> DType:
    """Return the type with which elements of `dtype` are loaded and stored."""
    return UINT16 if dtype in (FLOAT16, BFLOAT16) else UINT8 if dtypes.get_kind(dtype) in "bx" else dtype


def get_register_dtype(dtype: DType) -> DType:
    """Return the type in which elements of `dtype` are computed."""
    return UINT8 if dtypes.get_kind(dtype) == "x" else dtypes.get_compute_dtype(dtype)


def convert_from_storage(stored: Val, dtype: DType) -> Val:
    """Convert `stored` from the storage type of `dtype` to its register type."""
    if dtype == BFLOAT16:
        return (stored.to(UINT32) << 16).bitcast(FLOAT32)
    if dtype == FLOAT16:
        is_native = get_target(stored.code).has_f16_conversion
        return stored.bitcast(FLOAT16).to(FLOAT32) if is_native else _decode_float16(stored.to(UINT32))
    return stored.to(BOOL) if dtype == BOOL else stored


def convert_to_storage(value: Val, dtype: DType) -> Val:
    """Convert `value` from the register type of `dtype` to its storage type, rounding to nearest even."""
    if dtype == BFLOAT16:
        bits = value.bitcast(UINT32)
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return (value.not_equals(value).select(bits | 0x400000, rounded) >> 16).to(UINT16)
    if dtype == FLOAT16:
        is_native = get_target(value.code).has_f16_conversion
        return value.to(FLOAT16).bitcast(UINT16) if is_native else _encode_float16(value).to(UINT16)
    return value.to(UINT8) if dtype == BOOL else value


def _decode_float16(bits: Val) -> Val:
    """Convert the float16 `bits` to float32 in software. No operand is a subnormal float32, which a run flushes."""
    shifted = (bits & 0x7FFF) << 13
    subnormal = ((shifted + (113 << 23)).bitcast(FLOAT32) - 2.0**-14).bitcast(UINT32)
    finite = (shifted < 1 << 23).select(subnormal, shifted + (112 << 23))
    magnitude = (shifted >= 0x7C00 << 13).select(shifted | _FLOAT32_EXPONENT_MASK, finite)
    return (magnitude | (bits & 0x8000) << 16).bitcast(FLOAT32)


def _encode_float16(value: Val) -> Val:
    """Convert the float32 `value` to float16 bits in software."""
    bits, magnitude = value.bitcast(UINT32), abs(value).bitcast(UINT32)
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (abs(value) + 0.5).bitcast(UINT32) - 0x3F000000  # the float32 ULP at 0.5 is the float16 subnormal ULP
    finite = (magnitude < 113 << 23).select(subnormal, normal.min(0x7C00))
    return (magnitude > _FLOAT32_EXPONENT_MASK).select(0x7E00, finite) | bits >> 16 & 0x8000


def emit_cast(value: Val, dtype: DType) -> Val:
    """Emit the `Cast` of `value` to `dtype`. A float saturates to an integer type's range, and NaN becomes 0."""
    if value.dtype.kind == "f" and dtypes.is_integer(dtype):
        low, high = dtypes.get_value_range(dtype)
        if dtype.itemsize <= 2:  # both bounds are exact floats, so each takes one instruction
            number = value.equals(value).select(value, 0) if low else value
            return (number > low).select(number, low).min(high).to(INT32).to(dtype)
        in_range = (value > low).select(value, (value <= low).select(low, value.code.constant(0, value.dtype)))
        return (value >= high + 1).select(high, in_range.to(dtype))
    value = value.to(get_register_dtype(dtype))
    return convert_from_storage(convert_to_storage(value, dtype), dtype) if dtype in (FLOAT16, BFLOAT16) else value


def emit_rounding_cast(value: Val, dtype: DType) -> Val:
    """Round `value` to the nearest integer and cast it to `dtype`, in one instruction where the target has one."""
    rounded = get_target(value.code).try_emit_saturating_round(value, dtype)
    return emit_cast(value.call_intrinsic("rint"), dtype) if rounded is None else rounded
