"""Packing of the keys and values of one attention head as the operand B: in float32, and from there in 16 bits."""

from graphkiln.codegen.emitter.memory_access import combine_masks
from graphkiln.codegen.kernels.base import KernelEmitter
from graphkiln.ir import Dim, dims
from graphkiln.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.llvm_ir.vector_ops import reduce_vectors, transpose_vectors
from graphkiln.schedule.tuned_kernels import AttentionKernel
from graphkiln.target.microkernels.base import Microkernel, compute_k_index

#: The squares of such magnitudes, and of their products with probabilities, are safe in float32.
_SAFE_MAGNITUDES = (1e-12, 1e12)
#: The minimum magnitude in the 16-bit format at which an element of the values counts as resolved.
_MIN_RESOLVED_VALUE = 128


def _is_safe_magnitude(x: Val) -> Val:
    return ((x > _SAFE_MAGNITUDES[0]) & (x < _SAFE_MAGNITUDES[1])) | x.equals(0)


class PackedOperand:
    """The scratch panels of the `k_size` x `n_size` operand B of one of attention's two GEMMs."""

    def __init__(self, emitter: KernelEmitter, microkernel: Microkernel, k_size: Dim, n_size: Dim) -> None:
        self.emitter, self.microkernel, self.k_size, self.nr = emitter, microkernel, k_size, microkernel.nr
        self.panel_count = dims.ceildiv(n_size, self.nr)
        self.padded_k_size = dims.ceildiv(k_size, microkernel.lanes) * microkernel.lanes
        self._panels = emitter.allocate_scratch(FLOAT32, self.panel_count * self.padded_k_size * self.nr)
        if microkernel.format.is_scaled:
            # A 16-bit panel starts with its column headers.
            row_count = microkernel.format.header_rows + microkernel.count_steps(k_size) * microkernel.step_words
            self._half_panel_words = row_count * self.nr
            self._half_panels = emitter.allocate_scratch(INT32, self.panel_count * self._half_panel_words)
            self.input_factors = emitter.allocate_scratch(FLOAT32, self.padded_k_size)
            self._row_factors = emitter.allocate_scratch(FLOAT32, self.padded_k_size)

    def get_panel(self, index: Val) -> Pointer:
        return self._panels + index * self.emitter(self.padded_k_size * self.nr)

    def get_half_panel(self, index: Val) -> Pointer:
        return self._half_panels + index * self.emitter(self._half_panel_words)

    def compute_max_scale(self) -> Val:
        """Return the maximum scale of a column in the 16-bit panels."""
        emitter, code, maximum = self.emitter, self.emitter.code, self.emitter.code.add_accumulator(FLOAT32)
        with code.for_range(0, emitter(self.panel_count)) as panel, emitter.for_range(0, self.nr, code.lanes) as column:
            maximum.value = maximum.value.max(
                (self.get_half_panel(panel).to(FLOAT32) + self.nr + column).load(code.lanes)
            )
        return maximum.value.reduce_lanes(Val.max)

    def pack_to_half(self, equalizes_rows: bool) -> Val:
        """Pack the 16-bit panels, with rows divided by their maximum if `equalizes_rows`.

        Return whether the panels are accurate.
        """
        emitter, code = self.emitter, self.emitter.code
        is_accurate = code.add_variable(code.constant(1, BOOL))
        with emitter.for_range(0, emitter(self.k_size), code.lanes) as first:
            peaks = self._compute_row_peaks(first) if equalizes_rows else code.constant(1, FLOAT32, code.lanes)
            is_accurate.value &= ~(~_is_safe_magnitude(peaks)).any()
            (self.input_factors + first).store(peaks)
            (self._row_factors + first).store((peaks > 0).select(1 / peaks, 0))
        name = code.module.get_function("pack_b", _define_pack_b, self.microkernel, equalizes_rows, returns=True)
        with emitter.for_range(0, emitter(self.panel_count)) as panel:
            arguments = (self.get_panel(panel), emitter(self.k_size), self._row_factors, self.get_half_panel(panel))
            is_accurate.value &= code.call(name, arguments).equals(0)
        return is_accurate.value

    def _compute_row_peaks(self, first: Val) -> Val:
        """Return the maximum magnitude of each row from `first` on, one per lane."""
        emitter, code, lanes = self.emitter, self.emitter.code, self.emitter.code.lanes
        peaks = [code.add_accumulator(FLOAT32) for _ in range(lanes)]
        with code.for_range(0, emitter(self.panel_count)) as panel, emitter.for_range(0, self.nr, lanes) as column:
            corner = self.get_panel(panel) + (first * self.nr + column)
            for row, peak in enumerate(peaks):
                peak.value = peak.value.max(abs((corner + row * self.nr).load(lanes)))
        is_inside = code.mask_first_lanes(emitter(self.k_size) - first, lanes)
        return is_inside.select(reduce_vectors([peak.value for peak in peaks], Val.max), 0)


def _define_pack_b(code: Function, microkernel: Microkernel, checks_resolution: bool) -> None:
    """Emit into `code` the packing of a float32 panel for `microkernel`, with a precision test if `checks_resolution`.

    The function returns 1 if a column is unsafe. With `checks_resolution`, a column is also unsafe if most of its
    nonzero elements are too small relative to the others.
    """
    source, k_size = code.add_pointer_parameter("source", FLOAT32), code.add_integer_parameter("k_size")
    factors, panel = code.add_pointer_parameter("row_factors", FLOAT32), code.add_pointer_parameter("panel", INT32)
    number_format, lanes, nr, k_step = microkernel.format, code.lanes, microkernel.nr, microkernel.k_step
    columns, limits = range(0, nr, lanes), number_format.b_limits
    squares, peaks = ([code.add_accumulator(FLOAT32) for _ in columns] for _ in range(2))

    def load_row(index: Val, factor: Val) -> list[Val]:
        return [(source + index * nr + column).load(lanes) * factor for column in columns]

    with code.for_range(0, k_size) as index:
        for x, square, peak in zip(load_row(index, factors[index]), squares, peaks, strict=True):
            square.value, peak.value = x.fma(x, square.value), peak.value.max(abs(x))
    pairs = list(zip(squares, peaks, strict=True))
    is_safe = combine_masks(_is_safe_magnitude(square.value.fma(0, peak.value)) for square, peak in pairs)
    scales = [(x.value.call_intrinsic("sqrt") * (1 / limits.norm)).max(y.value * (1 / limits.peak)) for x, y in pairs]
    inverses, step_count = [(scale > 0).select(1 / scale, 0) for scale in scales], (k_size + (k_step - 1)) // k_step
    corrections = [code.add_accumulator(number_format.accumulator) for _ in columns]
    #: The count of resolved elements minus that of the other nonzero ones.
    margins = [code.add_accumulator(INT32) for _ in columns]
    with code.for_range(0, step_count) as step:
        indices = [compute_k_index(step, slot, step_count, k_step, lanes, Val.min) for slot in range(k_step)]
        rows = [load_row(clamped := i.min(k_size - 1), (i < k_size).select(factors[clamped], 0)) for i in indices]
        for scale, margin, *values in zip(scales, margins, *rows, strict=True) if checks_resolution else ():
            for x in values:
                margin.value += (abs(x) > scale * _MIN_RESOLVED_VALUE).select(1, 0 - x.not_equals(0).to(INT32))
        for column, inverse, correction, *values in zip(columns, inverses, corrections, *rows, strict=True):
            words = microkernel.pack_a(values, inverse)
            if number_format.is_inner_product:
                correction.value = microkernel.multiply_add(correction.value, *words[:2])
            for row, word in enumerate(map(microkernel.emit_pack_b, words), number_format.header_rows):
                (panel + (step * microkernel.step_words + row) * nr + column).store(word)
    for column, correction, scale in zip(columns, corrections, scales, strict=True):
        (panel + column).store(-correction.value)
        (panel + nr + column).store(scale)
    assert is_safe is not None
    for margin in margins:
        is_safe &= margin.value >= 0
    code.ret((~is_safe).any().to(INT64))


def pack_keys(emitter: KernelEmitter, kernel: AttentionKernel, keys: PackedOperand) -> None:
    """Emit with `emitter` the transpose of the current head's keys of `kernel` into the float32 panels of `keys`."""
    code, lanes, nr = emitter.code, emitter.code.lanes, keys.nr
    with emitter.for_range(0, emitter(keys.panel_count * nr), lanes) as first:
        sources = []
        for lane in range(lanes):
            with emitter.enter_scope({kernel.key: (first + lane).min(emitter(kernel.key.extent - 1))}):
                sources.append(emitter.emit_pointer(kernel.keys))
        destination, has_tail = keys.get_panel(first // nr) + first % nr, keys.padded_k_size != keys.k_size
        with emitter.for_range(0, emitter.emit_dynamic_dim(keys.k_size), lanes) as offset:
            mask = code.mask_first_lanes(emitter(keys.k_size) - offset, lanes) if has_tail else None
            for lane, row in enumerate(transpose_vectors([(source + offset).load(lanes, mask) for source in sources])):
                (destination + (offset + lane) * nr).store(row)


def pack_values(emitter: KernelEmitter, kernel: AttentionKernel, values: PackedOperand) -> None:
    """Emit with `emitter` a copy of the current head's values of `kernel` into the float32 panels of `values`."""
    code, lanes, nr, n_size = emitter.code, emitter.code.lanes, values.nr, kernel.epilogue.column.extent
    keys = emitter.emit_loop(kernel.key, [])
    with keys as key, emitter.for_range(0, emitter.emit_dynamic_dim(values.panel_count)) as panel:
        for offset in range(0, nr, lanes):
            column = panel * nr + offset
            mask = None if values.panel_count * nr == n_size else code.mask_first_lanes(emitter(n_size) - column, lanes)
            destination = values.get_panel(panel) + (key * nr + offset)
            destination.store((emitter.emit_pointer(kernel.values) + column).load(lanes, mask))
