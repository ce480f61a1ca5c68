"""The float32 microkernel, for every target."""

from collections.abc import Sequence

from graphkiln.llvm_ir.builder import Val
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import FP32, FP32_INNER_PRODUCT, NumberFormat
from graphkiln.target.target import Target


class FmaMicrokernel(Microkernel):
    """Fused multiply-add, or a multiplication and an addition on a CPU without it."""

    instruction = "fma"

    @classmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        return FP32, FP32_INNER_PRODUCT

    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        return a.fma(b, accumulator)


def get_float32_fallback(microkernel: Microkernel) -> Microkernel:
    """Return the plain float32 microkernel with the MR and NR of `microkernel`."""
    return FmaMicrokernel(FP32, microkernel.lanes, microkernel.mr, microkernel.nr)
