"""The integer microkernels of SSE2, AVX2, AVX-VNNI and AVX-512."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.ir.dtypes import INT8, INT16, INT32
from graphkiln.llvm_ir.builder import Val
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import EXACT_INT16, EXACT_UINT8, SCALED_INT16, NumberFormat
from graphkiln.target.target import Target
from graphkiln.target.x86 import X86Target

_INT16_FORMATS = [replace(x, is_inner_product=flag) for flag in (False, True) for x in (EXACT_INT16, SCALED_INT16)]


def _has_vnni(target: Target) -> bool:
    return ("avx512vnni" if target.lanes == 16 else "avxvnni") in target.features


class PmaddwdMicrokernel(Microkernel):
    """Pairs of int16 products, which take a temporary register and a separate addition."""

    instruction, temporary_registers = "pmaddwd", 2

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        if not isinstance(target, X86Target) or _has_vnni(target):
            return ()
        return _INT16_FORMATS if target.lanes > 4 else [EXACT_INT16]

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        name = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}[self.lanes]
        return accumulator + a.code.call(f"llvm.x86.{name}", [a.bitcast(INT16), b.bitcast(INT16)], INT32, self.lanes)


class VpdpwssdMicrokernel(Microkernel):
    """VNNI dot products of two int16 pairs."""

    instruction = "vpdpwssd"

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return _INT16_FORMATS if _has_vnni(target) else ()

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        operands = [accumulator, *(x.bitcast(INT16 if self.format.k_packing == 2 else INT8) for x in (a, b))]
        return a.code.call(f"llvm.x86.avx512.{self.instruction}.{32 * self.lanes}", operands, INT32, self.lanes)


class VpdpbusdMicrokernel(VpdpwssdMicrokernel):
    """VNNI dot products of four uint8 and four int8."""

    instruction = "vpdpbusd"

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return [EXACT_UINT8] if _has_vnni(target) else ()
