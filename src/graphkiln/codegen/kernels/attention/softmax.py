"""Softmax over a block of attention scores.

Rows are short, so finishing one row before the next would be bound by the latency of its reductions. Each stage
therefore runs over all rows, and the lanes of several rows are reduced together.
"""

import functools
import math
from collections.abc import Callable, Iterator

from graphkiln.codegen.vector_math import approximate_exp2, exp
from graphkiln.ir.dtypes import FLOAT32, FLOAT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.llvm_ir.vector_ops import reduce_vectors

#: The row count of a block is a multiple of this.
ROWS_PER_REDUCTION = 4
#: A sum over more keys is blocked.
KEYS_PER_BLOCK = 4096
#: The vectors whose exponentials are interleaved; the dependency chain of one exceeds a core's reorder window.
_INTERLEAVED_VECTORS = 4


def _reduce_rows(vectors: Pointer, row_count: Val, combine: Callable[[Val, Val], Val]) -> Iterator[tuple[Val, Val]]:
    """Yield the first row of each group of `row_count` `vectors`, and each row's reduction by `combine`."""
    lanes = vectors.code.lanes
    with vectors.code.for_range(0, row_count, ROWS_PER_REDUCTION) as first:
        rows = [(vectors + (first + row) * lanes).load(lanes) for row in range(ROWS_PER_REDUCTION)]
        yield first, reduce_vectors(rows, combine)


def define_softmax(code: Function, is_half: bool, zero_nan_rows: bool, is_strict: bool) -> None:
    """Emit into `code` the in-place softmax function for the options `is_half`, `zero_nan_rows` and `is_strict`.

    It replaces scores by their exponentials, and writes each row's inverse sum as its scale.

    Its `maxima` hold a vector of running maxima for each row, and must have room for as many float64.

    Args:
        is_half: the results are rounded to 16 bits afterwards, so a coarser exponential suffices.
        zero_nan_rows: a row with a NaN becomes 0.
        is_strict: sums in float64 and multiplies by the scale here, as the model specifies.
    """
    scores = code.add_pointer_parameter("scores", FLOAT32)
    row_count, row_stride, key_count = map(code.add_integer_parameter, ("row_count", "row_stride", "key_count"))
    maxima, scales = (code.add_pointer_parameter(name, FLOAT32) for name in ("maxima", "scales"))
    lanes, sums, degree = code.lanes, maxima.to(FLOAT64 if is_strict else FLOAT32), 3 if is_half else 5
    for first, shifts in _reduce_rows(maxima, row_count, Val.max):
        (scales + first).store(shifts)
    with code.for_range(0, row_count) as row:
        shift, total = scales[row], code.add_accumulator(sums.dtype)
        with code.for_range(0, key_count, KEYS_PER_BLOCK) as begin:
            end, block_total = (begin + KEYS_PER_BLOCK).min(key_count), code.add_accumulator(sums.dtype)
            bulk_end = end & -(_INTERLEAVED_VECTORS * lanes)
            for start, stop, width in ((begin, bulk_end, _INTERLEAVED_VECTORS * lanes), (bulk_end, end, lanes)):
                with code.for_range(start, stop, width) as key:
                    pointer = scores + (row * row_stride + key)
                    x = pointer.load(width) - shift
                    pointer.store(y := exp(x) if is_strict else approximate_exp2(x * math.log2(math.e), degree))
                    vectors = [y.shuffle(range(n, n + lanes)).to(sums.dtype) for n in range(0, width, lanes)]
                    block_total.value += functools.reduce(Val.__add__, vectors)
            total.value += block_total.value
        (sums + row * lanes).store(total.value)
    for first, row_sums in _reduce_rows(sums, row_count, Val.__add__):
        (scales + first).store(row_sums.equals(0).select(0, 1 / row_sums.to(FLOAT32)))
    if zero_nan_rows or is_strict:
        with code.for_range(0, row_count) as row:
            scale = scales[row]
            is_zeroed = scale.not_equals(scale) & int(zero_nan_rows)
            with code.if_then(is_zeroed | int(is_strict)):
                scales[row] = 1
                with code.for_range(0, key_count, lanes) as key:
                    pointer = scores + (row * row_stride + key)
                    pointer.store(is_zeroed.splat(lanes).select(0, pointer.load(lanes) * scale))
