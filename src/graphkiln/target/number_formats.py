"""The number formats of GEMM operands, and the storage formats of packed weights."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from graphkiln.ir import DType
from graphkiln.ir.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8

#: Rounding errors grow with the square root of K, so a longer K uses no scaled format.
MAX_SCALED_K = 1 << 14
#: The magnitude to which float32 operands are scaled. It leaves headroom for float16 weights and for the scales.
SCALED_FLOAT32_MAGNITUDE = 256
#: The resolved elements that a row of A needs, unless K is small. See `NumberFormat.compute_resolution`.
MIN_RESOLVED_COUNT = 8
#: The minimum magnitude of a resolved operand after scaling. Its rounding error is about that of float16 in the 16-bit
#: formats, and 16 times that of float32 in the Winograd inner product.
_MIN_RESOLVED_MAGNITUDES = {INT16: 256, FLOAT16: 2.0**-8, FLOAT32: SCALED_FLOAT32_MAGNITUDE / 16}


class OperandLimits(NamedTuple):
    """Upper bounds on the L2 norm and on the maximum magnitude of a scaled 16-bit vector."""

    norm: float
    peak: float


@dataclass(frozen=True)
class NumberFormat:
    """The types in which a microkernel multiplies and accumulates. Integer weights are signed."""

    operand: DType
    accumulator: DType
    #: Each row of A and each column of B has its own scale.
    is_scaled: bool = False
    #: Two of every three products share one multiplication by the Winograd inner product: ``(a0 + b1) (a1 + b0)`` is
    #: ``a0 b0 + a1 b1`` plus a row correction and a column correction. That is faster where vector adders are idle.
    is_inner_product: bool = False

    def __str__(self) -> str:
        return "scaled_" * self.is_scaled + self.name + "_inner_product" * self.is_inner_product

    @property
    def name(self) -> str:
        return self.operand.name

    @property
    def is_exact(self) -> bool:
        return self.accumulator == INT32 and not self.is_scaled

    @property
    def has_packed_a(self) -> bool:
        """Whether the microkernel reads A from a packed buffer, and not through an indirection buffer."""
        return self.is_scaled or self.is_inner_product

    @property
    def header_rows(self) -> int:
        """The words that each column of B has besides its weights: its correction and its scale."""
        return self.has_packed_a + self.is_scaled

    @property
    def k_packing(self) -> int:
        """The number of operands in a 32-bit word."""
        return 4 // self.operand.itemsize

    @property
    def a_limits(self) -> OperandLimits:
        """With `b_limits`, these rule out accumulator overflow by the Cauchy-Schwarz inequality, rounding included.

        In the Winograd inner product, the sum of an element of A and one of B must also fit in 16 bits.
        """
        return OperandLimits(40_000, 21_800 if self.is_inner_product else 32_700)

    @property
    def b_limits(self) -> OperandLimits:
        return OperandLimits(53_400, 10_900 if self.is_inner_product else 32_700)

    def compute_packed_norm(self, k_size: int) -> float:
        """Return the L2 norm to which a row of `k_size` elements of A is scaled, within a small factor."""
        return SCALED_FLOAT32_MAGNITUDE * math.sqrt(k_size) if self.k_packing == 1 else self.a_limits.norm

    def compute_resolution(self, k_size: int, error_gain: float = 1) -> float:
        """Return the minimum resolved magnitude in a row of `k_size` with `error_gain`, as a fraction of its L2 norm.

        The error of a scaled format is proportional to that norm times `error_gain`, so smaller elements lose
        precision. The result is at most half of the root mean square, which many elements of a typical row exceed.
        """
        resolution = error_gain * _MIN_RESOLVED_MAGNITUDES[self.operand] / self.compute_packed_norm(k_size)
        return min(resolution, 0.5 / math.sqrt(k_size))


FP32 = NumberFormat(FLOAT32, FLOAT32)
FP32_INNER_PRODUCT = NumberFormat(FLOAT32, FLOAT32, is_scaled=True, is_inner_product=True)
SCALED_FLOAT16 = NumberFormat(FLOAT16, FLOAT32, is_scaled=True)
SCALED_INT16 = NumberFormat(INT16, INT32, is_scaled=True)
EXACT_UINT8, EXACT_INT8, EXACT_INT16 = (NumberFormat(operand, INT32) for operand in (UINT8, INT8, INT16))


@dataclass(frozen=True)
class QuantizedWeights:
    """Weights of 4 or 8 bits. Each group starts with a scale for each column, then any offsets; 4 bits add 8."""

    bits: int
    has_offsets: bool


#: The type of a panel's elements: the microkernel's words, a narrower type to upcast, or quantized values.
WeightFormat: TypeAlias = DType | QuantizedWeights
