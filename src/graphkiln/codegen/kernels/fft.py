"""The Stockham FFT for sizes whose prime factors are at most 7, and its twiddle factors.

A buffer has a plane of real parts and a plane of imaginary parts. It holds up to one vector of signals, interleaved:
sample ``i`` of signal ``b`` is at ``i * batch + b``. Vectors are never masked, so each plane has a vector of padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.codegen.vector_math import evaluate_polynomial
from graphkiln.ir import DType
from graphkiln.ir.dtypes import FLOAT64, INT32
from graphkiln.llvm_ir.builder import Function, Operand, Pointer, Val

#: Largest first, so that the fewest stages have a stride below the vector length.
RADICES = (7, 5, 4, 3, 2)
#: By element size in bytes: the Taylor terms that sine and cosine need for full precision up to pi / 4.
_TAYLOR_TERM_COUNTS = {4: 6, 8: 9}


@dataclass(frozen=True)
class Complex:
    """A complex scalar or vector in generated code."""

    real: Val
    imag: Val

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real.fma(other.real, -(self.imag * other.imag)), self.real.fma(other.imag, self.imag * other.real)
        )

    def multiply_by_real(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def fma(self, factor: float, term: Complex) -> Complex:
        return Complex(self.real.fma(factor, term.real), self.imag.fma(factor, term.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def multiply_by_minus_i(self) -> Complex:
        """Return this value multiplied by ``-i``."""
        return Complex(self.imag, -self.real)


@dataclass(frozen=True)
class ComplexArray:
    """A planar complex array, whose imaginary parts start `plane_stride` elements after its real parts."""

    base: Pointer
    plane_stride: Val

    def load_element(self, index: Val, lanes: int = 1) -> Complex:
        return Complex((self.base + index).load(lanes), (self.base + self.plane_stride + index).load(lanes))

    def store_element(self, index: Val, value: Complex) -> None:
        (self.base + index).store(value.real)
        (self.base + self.plane_stride + index).store(value.imag)


def get_lane_count(code: Function, dtype: DType) -> int:
    """Return the number of `dtype` elements in a vector register of `code`'s target."""
    return code.lanes * 4 // dtype.itemsize


def _compute_unit_root(numerator: Val, denominator: Val, dtype: DType) -> Complex:
    """Return the twiddle factor exp(-2 pi i * `numerator` / `denominator`) as `dtype`.

    Both operands are float64 integers. The reduction to a quadrant is exact, so the error does not grow with
    `denominator` and zeros are exact.
    """
    quadrant = (numerator * 4 / denominator).call_intrinsic("rint")
    angle = (numerator * 4 - quadrant * denominator) * (math.pi / 2 / denominator)
    terms = range(_TAYLOR_TERM_COUNTS[dtype.itemsize])
    cos = evaluate_polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in terms])
    sinc = evaluate_polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    root, quadrant_bits = Complex(cos.to(dtype), -(sinc * angle).to(dtype)), quadrant.to(INT32)
    for bit, rotate in ((1, Complex.multiply_by_minus_i), (2, lambda value: value.multiply_by_real(-1))):
        is_set, rotated = (quadrant_bits & bit).not_equals(0), rotate(root)
        root = Complex(is_set.select(rotated.real, root.real), is_set.select(rotated.imag, root.imag))
    return root


def fill_unit_roots(table: ComplexArray, count: Val, period: Val, get_exponent: Callable[[Val], Val]) -> None:
    """Fill `table` with `count` roots of unity of order `period`, whose exponents `get_exponent` returns.

    ``table[i] = exp(-2 pi i * get_exponent(i) / period)`` for each ``i < count``.
    """
    code = count.code
    lanes = get_lane_count(code, FLOAT64)
    with code.for_range(0, count, lanes) as start:
        exponent = get_exponent(code.constant_vector(range(lanes)) + start)
        table.store_element(start, _compute_unit_root(exponent.to(FLOAT64), period.to(FLOAT64), table.base.dtype))


def _emit_butterfly(inputs: Sequence[Complex]) -> list[Complex]:
    """Return the DFT of 2, 4 or an odd number of `inputs`."""
    radix = len(inputs)
    if radix == 2:
        return [inputs[0] + inputs[1], inputs[0] - inputs[1]]
    if radix == 4:
        even, odd = _emit_butterfly(inputs[::2]), _emit_butterfly(inputs[1::2])
        rotated = odd[1].multiply_by_minus_i()
        return [even[0] + odd[0], even[1] + rotated, even[0] - odd[0], even[1] - rotated]
    pairs = range(1, radix // 2 + 1)
    sums, differences = {n: inputs[n] + inputs[-n] for n in pairs}, {n: inputs[n] - inputs[-n] for n in pairs}
    outputs = [sum(sums.values(), inputs[0])] * radix
    for index in pairs:
        angle = math.tau * index / radix
        cosine_sum, sine_sum = inputs[0], differences[1].multiply_by_real(math.sin(angle))
        for n in pairs:
            cosine_sum = sums[n].fma(math.cos(angle * n), cosine_sum)
            sine_sum = sine_sum if n == 1 else differences[n].fma(math.sin(angle * n), sine_sum)
        rotated = sine_sum.multiply_by_minus_i()
        outputs[index], outputs[-index] = cosine_sum + rotated, cosine_sum - rotated
    return outputs


def _define_fft(code: Function, dtype: DType) -> None:
    """Emit the FFT for `dtype` into `code`. It alternates between two buffers, and returns the result's address."""
    lanes = get_lane_count(code, dtype)
    source, target = (code.add_variable(code.add_pointer_parameter(x).cast_to_address()) for x in ("source", "scratch"))
    twiddles = ComplexArray(code.add_pointer_parameter("twiddles", dtype), code.add_integer_parameter("twiddle_stride"))
    plane_stride, size, batch = map(code.add_integer_parameter, ("plane_stride", "size", "batch"))
    remaining, finished = code.add_variable(size), code.add_variable(1)
    for radix in RADICES:
        with code.while_loop() as break_unless:
            break_unless((remaining.value % radix).equals(0))
            inputs, outputs = (ComplexArray(x.value.cast_to_pointer(dtype), plane_stride) for x in (source, target))
            group_count, stride = remaining.value // radix, finished.value * batch
            input_stride, last_start = group_count * stride, (stride - lanes).max(0)
            with code.for_range(0, group_count) as group:
                factors = [twiddles.load_element(group * finished.value * index) for index in range(1, radix)]
                # The last vector overlaps its predecessor. If `stride` is below the vector length, the excess lanes
                # are stored to elements that later stores overwrite, because the store addresses ascend.
                with code.for_range(0, stride, lanes) as unclamped_start:
                    start = unclamped_start.min(last_start)
                    offsets = (group * stride + start + input_stride * index for index in range(radix))
                    first, *others = _emit_butterfly([inputs.load_element(offset, lanes) for offset in offsets])
                    for index, value in enumerate([first, *map(Complex.__mul__, others, factors)]):
                        outputs.store_element(group * stride * radix + start + stride * index, value)
            source.value, target.value = target.value, source.value
            remaining.value, finished.value = group_count, finished.value * radix
    code.ret(source.value)


def emit_fft(
    source: ComplexArray, scratch: ComplexArray, twiddles: ComplexArray, size: Val, batch: Val
) -> tuple[ComplexArray, ComplexArray]:
    """Transform the `batch` signals of positive length `size` in `source`, using `scratch` and `twiddles`.

    Return the buffer that holds the result, then the other buffer.
    """
    code, dtype, stride = size.code, source.base.dtype, source.plane_stride
    name = code.module.get_function("fft", _define_fft, dtype, returns=True)
    result = code.call(name, [source.base, scratch.base, twiddles.base, twiddles.plane_stride, stride, size, batch])
    other = source.base.cast_to_address() ^ scratch.base.cast_to_address() ^ result
    return ComplexArray(result.cast_to_pointer(dtype), stride), ComplexArray(other.cast_to_pointer(dtype), stride)
