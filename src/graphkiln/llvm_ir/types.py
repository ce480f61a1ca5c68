"""The text forms of LLVM types and constants."""

import functools
import struct

from graphkiln.ir import DType

_FLOAT_TYPES_BY_BYTES = {2: "half", 4: "float", 8: "double"}


def get_bit_width(dtype: DType) -> int:
    """Return the width of `dtype` in a register, where a boolean has one bit."""
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


@functools.cache
def format_type(dtype: DType, lanes: int = 1) -> str:
    """Return the LLVM type of `lanes` elements of `dtype`."""
    element = _FLOAT_TYPES_BY_BYTES[dtype.itemsize] if dtype.kind == "f" else f"i{get_bit_width(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangle_type(dtype: DType, lanes: int) -> str:
    """Return the suffix, such as ``v8f32``, that overloads an intrinsic for `lanes` elements of `dtype`."""
    return f"{f'v{lanes}' * (lanes > 1)}{'f' if dtype.kind == 'f' else 'i'}{get_bit_width(dtype)}"


def format_literal(number: float, dtype: DType) -> str:
    """Return `number` as an LLVM constant of `dtype`; an integer wraps around."""
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    sign_bit = 1 << (get_bit_width(dtype) - 1)
    return str((int(number) + sign_bit) % (2 * sign_bit) - sign_bit)
