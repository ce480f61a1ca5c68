"""The function around a microkernel: its K loop, its prefetches, and the loads and stores of its accumulators.

The function leaves its tile of C in L1, where the epilogue reads it. So one copy serves all kernels of a model, and an
epilogue is a short loop and not one copy for each register, which keeps compilation fast.
"""

from typing import NamedTuple, TypeAlias

from graphkiln.codegen.kernels.gemm.pack_a import PackedALayout
from graphkiln.codegen.kernels.gemm.panel_reader import PanelReader, compute_step_bytes
from graphkiln.ir import Dim
from graphkiln.ir.dtypes import FLOAT32, INT32, UINT8
from graphkiln.llvm_ir.builder import Function, Locality, Pointer, Val
from graphkiln.memory import CACHE_LINE_BYTES
from graphkiln.target.microkernels.base import Microkernel
from graphkiln.target.number_formats import QuantizedWeights, WeightFormat
from graphkiln.target.target import get_target

_B_PREFETCH_BYTES = 3072
#: The cache lines of packed A are not read in order, so the hardware prefetcher misses them.
_A_PREFETCH_BYTES = 1600
#: A dynamic row count is rounded up to one of these, or to MR, by repeating the last row.
_PARTIAL_ROW_COUNTS = (1, 2, 4)

#: Accumulators by row and first column.
Tile: TypeAlias = dict[tuple[int, int], Val]


class MicrokernelCall(NamedTuple):
    """The arguments of a microkernel function. Each combination of None fields gets a function without them."""

    #: At most MR. `c` must have room for MR rows in any case.
    row_count: Val
    #: Packed A; or an indirection buffer with the address of tap ``t`` of row ``r`` at ``r * a_stride + t``.
    a: Pointer
    #: The K steps in each tap.
    step_count: Val | int
    b: Pointer
    c: Pointer
    c_stride: Val | int
    tap_count: Val | None = None
    a_stride: Val | None = None
    #: The K step at which to start in each tap of A.
    first_step: Val | None = None
    #: Nonzero to initialize the accumulators from `c`, and to leave them unscaled for a later call.
    resumes: Val | None = None
    is_partial: Val | None = None
    #: Nonzero to start from 0 and add the result to `c`.
    adds_to_c: Val | None = None
    #: With packed A, the correction of each column; in a scaled format followed by the scale of each.
    headers: Pointer | None = None
    #: The first address to prefetch, and the bytes by which it advances in each step.
    prefetch_start: Pointer | None = None
    prefetch_stride: Val | None = None
    #: Receives compressed weights as float32, for later calls.
    upcast_b: Pointer | None = None


def is_steady_state(call: MicrokernelCall, microkernel: Microkernel) -> Val:
    """Return whether `call` has the MR rows of `microkernel`, and prefetches at most one cache line per step."""
    is_full = call.row_count.equals(microkernel.mr)
    return is_full if call.prefetch_stride is None else is_full & (call.prefetch_stride <= CACHE_LINE_BYTES)


def add_b_prefetch(
    call: MicrokernelCall, step_bytes: Val | int, stride: Val, steps: Val | int, tile: Val
) -> MicrokernelCall:
    """Make `call` prefetch, at `stride`, the share of tile `tile` in the next `steps` steps of B of `step_bytes` each.

    `tile` is the tile's index in its block, and `stride` comes from `compute_prefetch_stride`.
    """
    offset = (stride * (tile - 1) + step_bytes) * steps + _B_PREFETCH_BYTES
    return call._replace(prefetch_start=call.b.to(UINT8) + offset, prefetch_stride=stride)


def compute_prefetch_stride(step_bytes: Val | int, tile_count: Val) -> Val:
    """Return the bytes per step that each of `tile_count` tiles prefetches so that together they cover `step_bytes`."""
    return (tile_count + (step_bytes - 1)) // tile_count.max(1)


def call_microkernel(microkernel: Microkernel, weight_format: WeightFormat, m_size: Dim, call: MicrokernelCall) -> None:
    """Emit `call` of `microkernel` on weights in `weight_format`, for any one of the tiles of `m_size` rows."""
    code, mr, multiple = call.c.code, microkernel.mr, microkernel.instruction_rows
    module, arguments = code.module, [x for x in call if x is not None]
    counts = {min(m_size, mr), m_size % mr} - {0} if isinstance(m_size, int) else {*_PARTIAL_ROW_COUNTS, mr}
    row_counts = sorted({-(-count // multiple) * multiple for count in counts})
    signature = tuple(None if x is None else isinstance(x, Pointer) for x in call)
    step_lines = -(-compute_step_bytes(microkernel, weight_format) // CACHE_LINE_BYTES)
    step_lines += isinstance(weight_format, QuantizedWeights)

    def get_function(row_count: int, prefetch_lines: int = step_lines) -> str:
        key = microkernel, weight_format, signature, row_count, prefetch_lines
        return module.get_function("microkernel", _define_microkernel, *key)

    def define_dispatcher(name: str) -> None:
        callees, function = list(map(get_function, row_counts)), module.add_function(name)
        row_count = _add_parameters(function, signature).row_count
        for count, callee in zip(row_counts, callees, strict=True):
            with function.if_then(row_count <= count):
                function.call_void(callee, list(function.parameters.values()))
                function.ret()

    for is_steady in code.if_else(is_steady_state(call, microkernel)) if mr in row_counts else [False]:
        if is_steady:
            callee = get_function(mr, 1) if call.prefetch_start else get_function(mr)
        elif len(row_counts) == 1:
            callee = get_function(row_counts[0])
        else:
            key = microkernel, weight_format, signature, *row_counts, "dispatcher"
            callee = module.intern_symbol(key, "microkernel_dispatcher", define_dispatcher)
        code.call_void(callee, arguments)


def _add_parameters(code: Function, signature: tuple[bool | None, ...]) -> MicrokernelCall:
    """Add to `code` a pointer for each True in `signature`, and an integer for each False."""
    parameters = (
        None
        if is_pointer is None
        else code.add_pointer_parameter(name)
        if is_pointer
        else code.add_integer_parameter(name)
        for name, is_pointer in zip(MicrokernelCall._fields, signature, strict=True)
    )
    return MicrokernelCall._make(parameters)


def _get_c_pointer(call: MicrokernelCall, microkernel: Microkernel, row: int, column: int) -> Pointer:
    return call.c.to(microkernel.format.accumulator) + call.c.code.coerce_operand(call.c_stride) * row + column


def emit_k_loop(
    microkernel: Microkernel, weight_format: WeightFormat, call: MicrokernelCall, row_count: int, prefetch_lines: int
) -> Tile:
    """Emit the K loop of `call` to `microkernel` for `row_count` rows and `weight_format`, with `prefetch_lines`.

    Each step prefetches `prefetch_lines` cache lines. The result is the tile of accumulators.
    """
    code, number_format, lanes, nr = call.c.code, microkernel.format, microkernel.lanes, microkernel.nr
    columns, layout = range(0, nr, lanes), PackedALayout.from_microkernel(microkernel)
    word_dtype = FLOAT32 if number_format.k_packing == 1 else INT32
    accumulators = [[code.add_accumulator(number_format.accumulator) for _ in columns] for _ in range(row_count)]
    cells = [(row, column, x) for row in range(row_count) for column, x in zip(columns, accumulators[row], strict=True)]
    if number_format.is_inner_product:
        assert call.headers
        corrections = {column: (call.headers.to(number_format.accumulator) + column).load(lanes) for column in columns}
        row_corrections = [layout.get_corrections(call.a)[row] for row in range(row_count)]
        for row, column, accumulator in cells:
            accumulator.value = corrections[column] - row_corrections[row]
    if call.resumes is not None:
        with code.if_then(call.resumes.not_equals(0)):
            for row, column, accumulator in cells:
                accumulator.value = _get_c_pointer(call, microkernel, row, column).load(lanes)
    microkernel.permute_accumulators(accumulators)

    panel, upcast_offset = PanelReader(call.b, weight_format, nr), code.add_variable(0)
    prefetch_offset, first_step = (
        code.add_variable(0),
        code.coerce_operand(0 if call.first_step is None else call.first_step),
    )
    # A tile that prefetches several lines per step is one of few, and is bound by memory.
    is_non_temporal = prefetch_lines > 1 and get_target(code).has_fast_non_temporal_prefetch

    def load_b() -> list[Val]:
        vectors = panel.load_row()
        if call.upcast_b:
            for column, vector in zip(columns, vectors, strict=True):
                (call.upcast_b.to(FLOAT32) + upcast_offset.value + column).store(vector)
            upcast_offset.value += nr
        return vectors

    def count_words(steps: Val) -> Val:
        return steps * microkernel.step_words if microkernel.step_words > 1 else steps

    with code.for_range(0, 1 if call.tap_count is None else call.tap_count) as tap:
        if not number_format.has_packed_a:
            a_stride, last_row = code.coerce_operand(1 if call.a_stride is None else call.a_stride), call.row_count - 1
            # Only rounding up the row count adds rows that do not exist.
            rows = (last_row.min(n) if n > 2 or n % microkernel.instruction_rows else n for n in range(row_count))
            a_rows = [
                call.a[a_stride * row + tap].cast_to_pointer(word_dtype) + count_words(first_step) for row in rows
            ]
        panel.load_group_header()
        with code.for_range(0, call.step_count) as step:
            if call.prefetch_start and call.prefetch_stride is not None:
                for line in range(prefetch_lines):
                    address = call.prefetch_start.to(UINT8) + prefetch_offset.value + CACHE_LINE_BYTES * line
                    address.prefetch(Locality.NON_TEMPORAL if is_non_temporal else Locality.L2)
                prefetch_offset.value += call.prefetch_stride
            if number_format.has_packed_a:
                a = call.a.to(word_dtype) + layout.get_step_offset(first_step + step)
                if number_format.is_inner_product:
                    _prefetch_packed_a(call.a, first_step + step, microkernel)
                microkernel.emit(accumulators, lambda row, word: a + layout.get_row_offset(row, word), load_b)
            else:
                microkernel.emit(accumulators, lambda row, word: a_rows[row] + count_words(step) + word, load_b)
    microkernel.permute_accumulators(accumulators)
    return {(row, column): accumulator.value for row, column, accumulator in cells}


def _prefetch_packed_a(a: Pointer, step: Val, microkernel: Microkernel) -> None:
    step_bytes = 4 * microkernel.mr * microkernel.step_words
    for offset in range(0, step_bytes, CACHE_LINE_BYTES):
        (a.to(UINT8) + (step * step_bytes + (_A_PREFETCH_BYTES + offset))).prefetch(Locality.L1)


def apply_scales(microkernel: Microkernel, call: MicrokernelCall, row: int, column: int, accumulator: Val) -> Val:
    """Return `accumulator` times the scales of `call` at `row` and `column`, if `microkernel` has a scaled format.

    `column` is the column of the first lane.
    """
    if not microkernel.format.is_scaled:
        return accumulator
    assert call.headers
    column_scales = (call.headers.to(FLOAT32) + microkernel.nr + column).load(microkernel.lanes)
    row_scale = PackedALayout.from_microkernel(microkernel).get_scales(call.a)[row]
    # The column scale is moderate and comes first, so the product overflows only if the result does.
    return accumulator.to(FLOAT32) * column_scales * row_scale


def _define_microkernel(
    code: Function, microkernel: Microkernel, weight_format: WeightFormat, signature: tuple[bool | None, ...],
    row_count: int, prefetch_lines: int,
) -> None:  # fmt: skip
    call = _add_parameters(code, signature)
    tile = emit_k_loop(microkernel, weight_format, call, row_count, prefetch_lines)
    if microkernel.format.is_scaled:
        with code.if_then(code.coerce_operand(0 if call.is_partial is None else call.is_partial).equals(0)):
            for cell, result in [(cell, apply_scales(microkernel, call, *cell, x)) for cell, x in tile.items()]:
                _get_c_pointer(call, microkernel, *cell).store(result)
            code.ret()
    if call.adds_to_c is not None:
        with code.if_then(call.adds_to_c.not_equals(0)):
            for cell, accumulator in tile.items():
                (c := _get_c_pointer(call, microkernel, *cell)).store(c.load(microkernel.lanes) + accumulator)
            code.ret()
    for cell, accumulator in tile.items():
        _get_c_pointer(call, microkernel, *cell).store(accumulator)
