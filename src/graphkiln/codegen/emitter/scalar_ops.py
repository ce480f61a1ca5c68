"""The emitters of the scalar operations in `ir.scalars.TABLE`."""

import math
import operator
from collections.abc import Callable
from functools import partial

from graphkiln.codegen import vector_math
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.llvm_ir.builder import Val
from graphkiln.llvm_ir.types import get_bit_width


def _emit_division(a: Val, b: Val) -> Val:
    """Emit the division of `a` by `b`.

    Integer division by 0 gives 0 and by -1 negates, because the instruction could trap on both.
    """
    if a.dtype.kind == "f":
        return a / b
    is_negation = b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    return b.equals(0).select(0, is_negation.select(-a, a / (is_negation | b.equals(0)).select(1, b)))


def _emit_remainder(a: Val, b: Val) -> Val:
    if a.dtype.kind == "f":
        return vector_math.call_libm("fmod", a, b)
    return b.equals(0).select(0, a - _emit_division(a, b) * b)


def _emit_min_max(min_or_max: Callable[[Val, Val], Val], a: Val, b: Val) -> Val:
    """Emit `min_or_max` of `a` and `b` so that it propagates a NaN in either operand."""
    a, b = (b, a) if a.is_constant else (a, b)
    # If this selected `b`, not a literal NaN, LLVM would merge both selects and not emit a min or max instruction.
    return b.not_equals(b).select(math.nan, min_or_max(a, b)) if a.dtype.kind == "f" else min_or_max(a, b)


def _emit_shift(a: Val, count: Val, is_left: bool) -> Val:
    """Shift `a` by `count` bits, left if `is_left` and otherwise right.

    A count outside the bit width shifts all bits out.
    """
    is_in_range = (count >= 0) & (count < get_bit_width(a.dtype))
    shifted_out = a >> get_bit_width(a.dtype) - 1 if a.dtype.kind == "i" and not is_left else 0
    return is_in_range.select(a << count if is_left else a >> count, shifted_out)


_EMITTERS: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": Val.fma,
    "div": _emit_division,
    "rem": _emit_remainder,
    "max": partial(_emit_min_max, Val.max),
    "min": partial(_emit_min_max, Val.min),
    "neg": operator.neg,
    "abs": abs,
    **{name: operator.methodcaller("call_intrinsic", name) for name in ("floor", "ceil", "sqrt")},
    "round": operator.methodcaller("call_intrinsic", "rint"),
    "sigmoid": lambda x: 1 / (emit_scalar_op("exp", -x) + 1),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": partial(_emit_shift, is_left=True),
    "shr": partial(_emit_shift, is_left=False),
    "equal": Val.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": Val.select,
}


def emit_scalar_op(name: str, *operands: Val) -> Val:
    """Emit the operation `name` on each lane of `operands`. One without a vector implementation calls libm."""
    if name in _EMITTERS:
        return _EMITTERS[name](*operands)
    if name in vector_math.FUNCTIONS and operands[0].dtype == FLOAT32:
        return vector_math.FUNCTIONS[name](*operands)
    return vector_math.call_libm(name, *operands)


def emit_horizontal_reduction(name: str, vector: Val) -> Val:
    """Reduce the lanes of `vector` to a scalar with the operation `name`."""
    if name not in ("max", "min") or vector.dtype.kind != "f":
        return vector.reduce_lanes(_EMITTERS[name])
    result = vector.reduce_lanes(Val.max if name == "max" else Val.min)
    return vector.not_equals(vector).any().select(math.nan, result)
