"""The int8 matrix multiplication microkernel of AArch64's FEAT_I8MM."""

from collections.abc import Sequence

import numpy as np

from graphkiln.ir import Array
from graphkiln.ir.dtypes import INT8, INT32, INT64
from graphkiln.llvm_ir.builder import Val, Variable
from graphkiln.target.microkernels.base import APointer, BLoader, Microkernel
from graphkiln.target.number_formats import EXACT_INT8, NumberFormat
from graphkiln.target.target import Target


class SmmlaMicrokernel(Microkernel):
    """SMMLA multiplies a 2 x 8 block of A by an 8 x 2 block of B, and accumulates a row-major 2 x 2 block of C.

    For each pair of rows and each four columns, the accumulator of the first row holds the block of the first two
    columns, and that of the second row holds the block of the last two.
    """

    instruction, temporary_registers = "smmla", 4
    instruction_rows = instruction_words = 2
    word_throughput = 2

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return [EXACT_INT8] if "i8mm" in target.features else ()

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        operands = [accumulator, a.bitcast(INT8), b.bitcast(INT8)]
        return a.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", operands, INT32, self.lanes)

    def emit(self, accumulators: Sequence[Sequence[Variable]], get_a: APointer, load_b: BLoader) -> None:
        rows = [get_a(row, 0).to(INT64).load().splat(2) for row in range(len(accumulators))]
        a_blocks = [upper.shuffle([0, 2], lower) for upper, lower in zip(rows[::2], rows[1::2], strict=True)]
        for column_pair in (0, 1):
            b_blocks = load_b()
            for a, vectors in zip(a_blocks, accumulators[column_pair::2], strict=True):
                for accumulator, b in zip(vectors, b_blocks, strict=True):
                    accumulator.value = self.multiply_add(accumulator.value, a, b)

    def permute_accumulators(self, accumulators: Sequence[Sequence[Variable]]) -> None:
        for upper_row, lower_row in zip(accumulators[::2], accumulators[1::2], strict=True):
            for upper, lower in zip(upper_row, lower_row, strict=True):
                x, y = upper.value, lower.value
                upper.value, lower.value = x.shuffle([0, 1, 4, 5], y), x.shuffle([2, 3, 6, 7], y)

    def arrange_b(self, operands: Array) -> Array:
        """Arrange `operands` so that each of the two rows of a step holds one pair of every four columns.

        Each column has 8 consecutive bytes.
        """
        return np.moveaxis(operands.reshape(*operands.shape[:-1], 2, 2), (-2, -3, -1), (-5, -4, -3))
