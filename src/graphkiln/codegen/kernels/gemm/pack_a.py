"""Packing of up to MR rows of A into a scaled format: each row is equalized, scaled by its own norm, and converted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from graphkiln.ir import Dim, dims
from graphkiln.ir.dtypes import FLOAT32, INT32
from graphkiln.llvm_ir.builder import Function, Pointer, Val, Variable
from graphkiln.llvm_ir.vector_ops import iterate_vectors, reduce_vectors
from graphkiln.target.microkernels.base import Microkernel, compute_k_index
from graphkiln.target.number_formats import SCALED_FLOAT32_MAGNITUDE

#: A float32 sum of squares within these limits has neither overflowed nor lost terms to underflow.
SAFE_SQUARED_NORMS = (1e-24, 1e36)
#: The maximum fraction of a row of probabilities that rounding may change, if all elements round to the same side.
_MAX_ROUNDED_MASS = 2.0**-8
_EXPONENT_MASK, _ONE_BITS, _MIN_NORMAL = 0x7F800000, 0x3F800000, 2.0**-126
_MAX_MR = 8


class PackedALayout(NamedTuple):
    """The layout of a tile of packed A, in 32-bit words.

    It holds 8 row corrections and 8 row scales. For each vector of `lanes` K steps there follows one vector for each
    word of a step and each of the MR rows.
    """

    microkernel: Microkernel

    @classmethod
    def from_microkernel(cls, microkernel: Microkernel) -> Self:
        """Return the layout for `microkernel`. Layouts that differ only in NR are equal, so they share their code."""
        return cls(replace(microkernel, nr=microkernel.lanes))

    def count_words(self, k_size: Dim) -> Dim:
        vector_count = dims.ceildiv(self.microkernel.count_steps(k_size), self.microkernel.lanes)
        return 2 * _MAX_MR + vector_count * self.get_row_offset(0, self.microkernel.step_words)

    def get_corrections(self, tile: Pointer) -> Pointer:
        return tile.to(self.microkernel.format.accumulator)

    def get_scales(self, tile: Pointer) -> Pointer:
        return tile.to(FLOAT32) + _MAX_MR

    def get_step_offset(self, step: Val, word: Val | int = 0) -> Val:
        """Return the offset of `word` of K step `step` in the first row."""
        skipped = (step & -self.microkernel.lanes) * (self.microkernel.mr * self.microkernel.step_words - 1)
        return step + skipped + word * self.get_row_offset(0, 1) + 2 * _MAX_MR

    def get_row_offset(self, row: int, word: int) -> int:
        """Return the offset of `word` of `row` from the first word of the same step."""
        return (word * self.microkernel.mr + row) * self.microkernel.lanes

    def find_large_scale_rows(self, tile: Pointer, row_count: Val, max_scale: Val) -> Val:
        """Return a bit for each of the `row_count` rows of `tile` whose scale exceeds `max_scale`."""
        return pack_row_mask(self.get_scales(tile).load(_MAX_MR) > max_scale, row_count)

    def store_corrections(self, tile: Pointer, partial_sums: Sequence[Variable]) -> None:
        """Store in `tile` each row's correction, which is the sum of the lanes of its entry in `partial_sums`."""
        self.get_corrections(tile).store(reduce_rows([x.value for x in partial_sums], Val.__add__))


def reduce_rows(vectors: list[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """Return a vector whose lane ``n`` is the reduction by `combine` of row ``n``'s entry in `vectors`."""
    return reduce_vectors([vectors[row % len(vectors)] for row in range(_MAX_MR)], combine)


def pack_row_mask(condition: Val, row_count: Val) -> Val:
    """Return the first `row_count` lanes of `condition` as a bit mask."""
    return condition.pack_bit_mask() & (row_count.code.constant(1) << row_count) - 1


def is_safe_norm(squared_norm: Val) -> Val:
    return (squared_norm > SAFE_SQUARED_NORMS[0]) & (squared_norm < SAFE_SQUARED_NORMS[1])


def pack_a(
    layout: PackedALayout, rows: Pointer, row_count: Val, k_size: Val | int, factors: Pointer, tile: Pointer,
    are_probabilities: bool = False,
) -> Val:  # fmt: skip
    """Pack `row_count` `rows` of `k_size`, times `factors`, into `tile` in `layout`; return a mask of rejected rows.

    `rows` holds addresses. A row is rejected if its norm is 0 or unsafe. A row of zeros or with a NaN still gives
    correct results. If the rows `are_probabilities`, one is also rejected if its many small elements could round to one
    side, as beside a dominant element, and then no row is packed.
    """
    code, rejected_rows = rows.code, rows.code.add_variable(0)
    for is_single in code.if_else(row_count.equals(1)):
        key = layout, 1 if is_single else layout.microkernel.mr, are_probabilities
        name = code.module.get_function("pack_a", lambda *x: _PackGenerator(*x).emit_body(), *key, returns=True)
        rejected_rows.value = code.call(name, [rows, row_count, k_size, factors, tile])
    return rejected_rows.value


def compute_packed_index(microkernel: Microkernel, index: Val, k_size: Val) -> Val:
    """Return the position of element `index` of a row of `k_size` in the packed K order of `microkernel`.

    This is the inverse of `compute_k_index`.
    """
    k_step, lanes = microkernel.k_step, microkernel.lanes
    first_step = index // (k_step * lanes) * lanes
    step_count = ((k_size + (k_step - 1)) // k_step - first_step).min(lanes)
    offset = index - first_step * k_step
    return (first_step + offset % step_count) * k_step + offset // step_count


def compute_row_corrections(layout: PackedALayout, tile: Pointer, step_count: int) -> None:
    """Store the row corrections of `tile`, whose `step_count` steps are already in `layout`."""
    code, microkernel, lanes = tile.code, layout.microkernel, tile.code.lanes
    corrections = [code.add_accumulator(microkernel.format.accumulator) for _ in range(microkernel.mr)]
    with code.for_range(0, step_count, lanes) as step:
        first = tile.to(INT32) + layout.get_step_offset(step)
        for row, correction in enumerate(corrections):
            a0, a1 = ((first + layout.get_row_offset(row, word)).load(lanes) for word in (0, 1))
            correction.value = microkernel.multiply_add(correction.value, a0, a1)
    layout.store_corrections(tile, corrections)


def concatenate_taps(
    taps: Pointer, row_count: Val, tap_count: int, tap_size: int, buffer: Pointer, rows: Pointer
) -> None:
    """Copy `tap_count` `taps` of `tap_size` for each of `row_count` rows into `buffer`, and list the copies in `rows`.

    `taps` and `rows` hold addresses.
    """
    code = taps.code
    with code.for_range(0, row_count) as row:
        destination = buffer + row * (tap_count * tap_size + code.lanes)
        rows[row] = destination.cast_to_address()
        with code.for_range(0, tap_count) as tap:
            source = taps[row * tap_count + tap].cast_to_pointer(FLOAT32)
            for offset, mask in iterate_vectors(code, tap_size):
                (destination + tap * tap_size + offset).store((source + offset).load(code.lanes, mask))


class _PackGenerator:
    """The body of `pack_a` for `unrolled_rows` rows in lockstep. The last row replaces any that are missing."""

    def __init__(self, code: Function, layout: PackedALayout, unrolled_rows: int, are_probabilities: bool) -> None:
        self.code, self.layout, self.unrolled_rows = code, layout, unrolled_rows
        self.are_probabilities, self.rows = are_probabilities, code.add_pointer_parameter("rows")
        self.row_count, self.k_size = map(code.add_integer_parameter, ("row_count", "k_size"))
        self.factors, self.tile = (code.add_pointer_parameter(name, FLOAT32) for name in ("factors", "tile"))

    def _load_row_pointers(self) -> list[Pointer]:
        return [self.rows[(self.row_count - 1).min(row)].cast_to_pointer(FLOAT32) for row in range(self.unrolled_rows)]

    def emit_body(self) -> None:
        code, number_format, sources = self.code, self.layout.microkernel.format, self._load_row_pointers()
        squares, masses = ([code.add_accumulator(FLOAT32) for _ in sources] for _ in range(2))
        for offset, mask in iterate_vectors(code, self.k_size):
            factors = (self.factors + offset).load(code.lanes, mask)
            for source, square, mass in zip(sources, squares, masses, strict=True):
                x = (source + offset).load(code.lanes, mask) * factors
                square.value = x.fma(x, square.value)
                if self.are_probabilities:
                    mass.value += x
        squared_norm = reduce_rows([square.value for square in squares], Val.__add__)
        if number_format.k_packing == 1:  # a power of two, which rounds nothing; halving the exponent takes the root
            squared_scale = squared_norm * (2 / SCALED_FLOAT32_MAGNITUDE**2 / self.k_size.to(FLOAT32))
            exponent = (squared_scale.bitcast(INT32) + _ONE_BITS) >> 1 & _EXPONENT_MASK
            scale = (squared_scale > 0).select(exponent.bitcast(FLOAT32), squared_scale)
            inverse_scale = (2 * _ONE_BITS - exponent).bitcast(FLOAT32)
        else:  # no element exceeds the square root of its lane's sum
            limits, squared_peak = number_format.a_limits, reduce_rows([square.value for square in squares], Val.max)
            squared_scale = (squared_norm * limits.norm**-2).max(squared_peak * limits.peak**-2)
            scale = squared_scale.call_intrinsic("sqrt")
            inverse_scale = scale * (1 / squared_scale)
        rejected_rows = pack_row_mask(~is_safe_norm(squared_norm), self.row_count)
        if self.are_probabilities:
            max_error = scale * (self.k_size.to(FLOAT32) * 0.5)
            row_masses = reduce_rows([mass.value for mass in masses], Val.__add__)
            rejected_rows |= pack_row_mask(max_error > row_masses * _MAX_ROUNDED_MASS, self.row_count)
            with code.if_then(rejected_rows.not_equals(0)):
                code.ret(rejected_rows)
        self.layout.get_scales(self.tile).store(scale)
        self._store_words((squared_scale > _MIN_NORMAL).select(inverse_scale, 0))
        code.ret(rejected_rows)

    def _store_words(self, inverse_scales: Val) -> None:
        """Convert each row, times its lane of `inverse_scales`, and store its words and its correction."""
        code, layout, microkernel, lanes = self.code, self.layout, self.layout.microkernel, self.code.lanes
        k_step = microkernel.k_step
        step_count, sources = (self.k_size + (k_step - 1)) // k_step, self._load_row_pointers()
        row_factors = [inverse_scales.shuffle([row] * lanes) for row in range(self.unrolled_rows)]
        corrections = [code.add_accumulator(microkernel.format.accumulator) for _ in sources]

        def pack_steps(step: Val, offsets: list[Val], masks: Sequence[Val | None]) -> None:
            slots = [(at, mask, (self.factors + at).load(lanes, mask)) for at, mask in zip(offsets, masks, strict=True)]
            destination = self.tile + layout.get_step_offset(step)
            for row, source in enumerate(sources):
                values = [(source + at).load(lanes, mask) * factors for at, mask, factors in slots]
                words = microkernel.pack_a(values, row_factors[row])
                for index, word in enumerate(words):
                    (destination + layout.get_row_offset(row, index)).store(word)
                if microkernel.format.is_inner_product:
                    corrections[row].value = microkernel.multiply_add(corrections[row].value, *words[:2])

        bulk_steps = self.k_size // (k_step * lanes) * lanes
        with code.for_range(0, bulk_steps, lanes) as step:
            pack_steps(step, [step * k_step + slot * lanes for slot in range(k_step)], [None] * k_step)
        with code.if_then(bulk_steps < step_count):
            offsets = [compute_k_index(bulk_steps, slot, step_count, k_step, lanes, Val.min) for slot in range(k_step)]
            masks = [code.mask_first_lanes((self.k_size - at).min(step_count - bulk_steps), lanes) for at in offsets]
            pack_steps(bulk_steps, offsets, masks)
        if microkernel.format.is_inner_product:
            layout.store_corrections(self.tile, corrections)
