"""The interface between the GEMM driver and the multiply-accumulate instructions of each target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from graphkiln.ir import Array, Dim, dims
from graphkiln.ir.dtypes import INT32
from graphkiln.llvm_ir.builder import Pointer, Val, Variable
from graphkiln.target.number_formats import NumberFormat
from graphkiln.target.target import Target

#: Returns the address of one 32-bit word of A in the current K step, given the row and the word.
APointer: TypeAlias = Callable[[int, int], Pointer]
#: Loads the next row of the panel of B: NR words, as vectors.
BLoader: TypeAlias = Callable[[], list[Val]]

#: Added to a float32, this leaves the nearest integer in the low bits.
_ROUNDING_BIAS = 1.5 * 2**23
#: The measured speedup of the Winograd inner product; its bound is 1.5.
_INNER_PRODUCT_SPEEDUP = 1.4


@dataclass(frozen=True, repr=False)
class Microkernel(ABC):
    """The K loop body that accumulates an MR x NR tile of C in registers, with the packed layouts that it reads.

    A subclass stands for one multiply-add instruction. The defaults suit an instruction that multiplies one 32-bit word
    of A, broadcast to all lanes, by one word of B in each lane.
    """

    #: The mnemonic of the instruction.
    instruction: ClassVar[str]
    #: The vector registers that a step needs besides the accumulators and one row of B.
    temporary_registers: ClassVar[int] = 1
    #: The rows of A, and the words of each row, that one instruction reads.
    instruction_rows: ClassVar[int] = 1
    instruction_words: ClassVar[int] = 1
    #: The words of K that each lane accumulates in the time of one float32 multiply-add.
    word_throughput: ClassVar[float] = 1

    format: NumberFormat
    lanes: int
    mr: int
    nr: int

    @classmethod
    @abstractmethod
    def list_formats(cls, target: Target) -> Sequence[NumberFormat]:
        """Return the number formats that this class implements on `target`; none if `target` lacks the instruction."""

    @abstractmethod
    def multiply_add(self, accumulator: Val, a: Val, b: Val) -> Val:
        """Return `accumulator` plus the lane-wise dot products of the operands in the word vectors `a` and `b`."""

    def __repr__(self) -> str:
        return f"{self.name}_{self.mr}x{self.nr}"

    @property
    def name(self) -> str:
        return f"{self.instruction}_{self.format}"

    @property
    def step_words(self) -> int:
        """The words of each row of A, and the rows of the panel of B, that one K step consumes."""
        return 3 if self.format.is_inner_product else self.instruction_words

    @property
    def k_step(self) -> int:
        """The elements of K that one step consumes."""
        return self.format.k_packing * self.step_words

    @property
    def speed(self) -> float:
        """The peak throughput as a multiple of that of plain float32."""
        speedup = _INNER_PRODUCT_SPEEDUP if self.format.is_inner_product else 1
        return self.format.k_packing * self.word_throughput * speedup

    def count_steps(self, k_size: Dim) -> Dim:
        return dims.ceildiv(k_size, self.k_step)

    def emit(self, accumulators: Sequence[Sequence[Variable]], get_a: APointer, load_b: BLoader) -> None:
        """Emit one K step, which multiply-accumulates the operands from `get_a` and `load_b` into `accumulators`.

        `accumulators` holds a list of vectors for each row.
        """
        if self.format.is_inner_product:
            b_pairs = list(zip(load_b(), load_b(), strict=True))
            for row, vectors in enumerate(accumulators):
                a0, a1 = (get_a(row, word).load().splat(self.lanes) for word in (0, 1))
                for accumulator, (b0, b1) in zip(vectors, b_pairs, strict=True):
                    factors = self._add_operands(a0, b1), self._add_operands(a1, b0)
                    accumulator.value = self.multiply_add(accumulator.value, *factors)
        b_row = load_b()
        for row, vectors in enumerate(accumulators):
            a = get_a(row, self.step_words - 1).load().splat(self.lanes)
            for accumulator, b in zip(vectors, b_row, strict=True):
                accumulator.value = self.multiply_add(accumulator.value, a, b)

    def _add_operands(self, a: Val, b: Val) -> Val:
        return (a.bitcast(self.format.operand) + b.bitcast(self.format.operand)).bitcast(a.dtype)

    def permute_accumulators(self, accumulators: Sequence[Sequence[Variable]]) -> None:  # noqa: B027 - optional
        """Convert `accumulators` from row-major order to the register layout of `emit`, or back."""

    def pack_a(self, values: Sequence[Val], factor: Val) -> list[Val]:
        """Return the words of a scaled format that hold the `k_step` float32 vectors `values` times `factor`."""
        if self.format.k_packing == 1:
            return [x * factor for x in values]
        halves = (self._convert_to_16_bits(x, factor) for x in values)
        return [low & 0xFFFF | high << 16 for low, high in zip(halves, halves, strict=True)]

    def _convert_to_16_bits(self, x: Val, factor: Val) -> Val:
        """Return an int32 vector whose low halves hold `x` times `factor` in the operand type."""
        return x.fma(factor, _ROUNDING_BIAS).bitcast(INT32)

    def arrange_b(self, operands: Array) -> Array:
        """Return a view of `operands`, ``(..., step_words, k_packing, vectors, lanes)``, in the order of a panel.

        This is the one definition of the layout of B, for `pack_b` and for `emit_pack_b`.
        """
        return np.moveaxis(operands, -3, -1)

    def pack_b(self, matrix: Array) -> Array:
        """Pack the constant `matrix` ``(..., K, N)`` into rows of 32-bit words, padding K and N with zeros."""
        if self.format.k_packing == 1:
            return matrix
        matrix = pad_to_multiple(pad_to_multiple(matrix, -2, self.k_step), -1, self.lanes)
        *outer, _, n_size = matrix.shape
        blocks = matrix.reshape(-1, self.step_words, self.format.k_packing, n_size // self.lanes, self.lanes)
        arranged = self.arrange_b(blocks)
        packed = np.empty(arranged.shape, matrix.dtype)
        for index in range(packed.shape[-1]):  # NumPy copies slowly along a short last axis
            packed[..., index] = arranged[..., index]
        return packed.reshape(*outer, -1, n_size * self.format.k_packing).view(INT32)

    def emit_pack_b(self, words: Val) -> Val:
        """Rearrange the vector `words`, which `pack_a` made from one column in each lane, into the layout of B."""
        indices = np.arange(self.lanes * self.format.k_packing).reshape(1, 1, self.lanes, -1)
        order = self.arrange_b(np.moveaxis(indices, -1, 1)).ravel().tolist()
        return words if order == sorted(order) else words.bitcast(self.format.operand).shuffle(order)


def pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    """Pad the end of `axis` of `array` with zeros, up to a multiple of `multiple`."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, padding) if padding[axis][1] else array


def compute_k_index(step: Any, slot: Any, steps: Any, k_step: int, lanes: int, minimum: Callable[..., Any]) -> Any:
    """Return the K index that packed A holds in `slot` of `step`, given `steps`, `k_step`, `lanes` and `minimum`.

    There are `steps` steps with `k_step` slots each. Each vector of `lanes` steps reads its slots from consecutive
    source vectors, which are shorter in the last one. The arguments are arrays or generated values, and `minimum` is
    the matching elementwise function.
    """
    first_step = step & -lanes
    return first_step * (k_step - 1) + step + slot * minimum(steps - first_step, lanes)
