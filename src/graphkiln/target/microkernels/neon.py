"""The microkernels of NEON and of its extensions FEAT_DotProd and FEAT_FHM."""

from collections.abc import Sequence

import numpy as np

from graphkiln.ir import Array
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32
from graphkiln.llvm_ir.builder import Val
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import EXACT_INT8, EXACT_INT16, SCALED_FLOAT16, NumberFormat
from graphkiln.target.target import Target


class MlaMicrokernel(Microkernel):
    """Pairs of int16 products as two int32 multiply-adds, since NEON has no 16-bit dot product."""

    instruction, temporary_registers, word_throughput = "mla", 2, 0.5

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return [EXACT_INT16] if "neon" in target.features else ()

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        return accumulator + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


class SdotMicrokernel(Microkernel):
    """Dot products of four int8 pairs."""

    instruction = "sdot"

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return [EXACT_INT8] if "dotprod" in target.features else ()

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        operands = [accumulator, a.bitcast(INT8), b.bitcast(INT8)]
        return a.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", operands, INT32, self.lanes)


class FmlalMicrokernel(Microkernel):
    """Products of float16 with float32 accumulators. FMLAL reads the low half of a register, FMLAL2 the high half."""

    instruction = "fmlal"

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return [SCALED_FLOAT16] if "fp16fml" in target.features else ()

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        a, b = a.bitcast(FLOAT16), b.bitcast(FLOAT16)
        for index, name in enumerate(("fmlal", "fmlal2")):
            operands = [accumulator, b, a.shuffle([index] * a.lanes)]
            accumulator = a.code.call(f"llvm.aarch64.neon.{name}.v4f32.v8f16", operands, FLOAT32, self.lanes)
        return accumulator

    def _convert_to_16_bits(self, x: Val, factor: Val) -> Val:
        return (x * factor).to(FLOAT16).bitcast(np.dtype(np.uint16)).to(INT32)

    def arrange_b(self, operands: Array) -> Array:
        return operands.swapaxes(-2, -3)
