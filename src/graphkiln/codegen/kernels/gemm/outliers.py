"""Outlier extraction for GEMM in a scaled format.

The error of a scaled format is proportional to the L2 norm of a row, so a few large elements cost all others their
precision. Such elements, and infinities, are removed from the row before it is packed. Their products with the
reference weights are added in float32 afterwards. The cost grows with their number, and no row affects another.
"""

from collections.abc import Iterator

from graphkiln.codegen.emitter import conversions
from graphkiln.codegen.kernels.gemm import pack_a as packing
from graphkiln.codegen.kernels.gemm.pack_a import SAFE_SQUARED_NORMS, PackedALayout, is_safe_norm, pack_a
from graphkiln.ir import DType
from graphkiln.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.llvm_ir.vector_ops import iterate_vectors
from graphkiln.target.number_formats import MIN_RESOLVED_COUNT

#: An entry of the outlier list is an int32 with the row above this bit and the packed K index below, and a float32.
_ROW_SHIFT = 16
#: Each iteration extracts the elements of at least this fraction of the row's maximum magnitude.
_EXTRACTED_FRACTION = 0.25
#: A row whose squares underflow is multiplied by this, which brings any normal float32 into the safe range.
_UPSCALING_FACTOR = 2.0**90


def has_enough_resolved(resolved: Val, nonzero: Val, k_size: Val, min_fraction: Val) -> Val:
    """Return whether `min_fraction` of the `nonzero` elements in a row of `k_size` are `resolved`; both count by lane.

    Zeros are exact, so they do not count. But a very sparse row has too few terms to average out rounded weights.
    """
    min_count = (k_size.to(FLOAT32) * min_fraction).min(MIN_RESOLVED_COUNT)
    resolved_count, nonzero_count = (counts.reduce_lanes(Val.__add__).to(FLOAT32) for counts in (resolved, nonzero))
    return resolved_count >= min_count.max(nonzero_count * min_fraction)


def pack_a_with_outliers(
    layout: PackedALayout, k_size: int, rows: Pointer, row_count: Val, factors: Pointer, min_fraction: Pointer,
    tile: Pointer, copies: Pointer, outliers: Pointer,
) -> Val:  # fmt: skip
    """Pack `row_count` rows of A, each of `k_size` elements, into `tile` in `layout`; return the outlier count.

    The outlier entries are written to the buffer `outliers`.
    `factors` are as for `pack_a`, and `min_fraction` is as for `has_enough_resolved`. The address in `rows` of a row
    with outliers is replaced by that of its copy in `copies`.
    """
    code, number_format = rows.code, layout.microkernel.format
    operand, resolution = number_format.operand, number_format.compute_resolution(k_size)
    threshold = resolution * number_format.compute_packed_norm(k_size)
    threshold_bits = round(threshold) if operand == INT16 else _get_bit_pattern(threshold, operand)
    name = code.module.get_function("pack_a_with_outliers", _define_pack_a_with_outliers, layout, returns=True)
    pointers = factors, min_fraction, tile, copies, outliers
    return code.call(name, [k_size, _get_bit_pattern(resolution, FLOAT32), threshold_bits, rows, row_count, *pointers])


def _get_bit_pattern(number: float, dtype: DType) -> int:
    return int(dtype.type(number).view(f"i{dtype.itemsize}"))


def _define_pack_a_with_outliers(code: Function, layout: PackedALayout) -> None:
    k_size, resolution_bits, threshold = map(code.add_integer_parameter, ("k_size", "resolution_bits", "threshold"))
    rows, row_count = code.add_pointer_parameter("rows"), code.add_integer_parameter("row_count")
    names = "factors", "min_fraction", "tile", "copies"
    factors, min_fraction, tile, copies = (code.add_pointer_parameter(name, FLOAT32) for name in names)
    outliers = code.add_pointer_parameter("outliers")
    unsafe_rows = pack_a(layout, rows, row_count, k_size, factors, tile)
    min_count = (k_size.to(FLOAT32) * min_fraction[0]).to(INT64) + 1
    suspect_rows = unsafe_rows | _find_unresolved_rows(layout, tile, row_count, k_size, threshold, min_count)
    outlier_count = code.add_variable(0)
    with code.if_then(suspect_rows.not_equals(0)):
        is_changed = code.add_variable(code.constant(0, BOOL))
        row_factors = code.alloca(FLOAT32, count=layout.microkernel.mr)
        with code.for_range(0, row_count) as row:
            row_factors[row] = 1
            with code.if_then((suspect_rows >> row & 1).not_equals(0)):
                copy = copies + row * (k_size + code.lanes)
                extractor = _OutlierExtractor(rows + row, k_size, factors, copy)
                resolution = resolution_bits.to(INT32).bitcast(FLOAT32)
                for index, value in extractor.extract_outliers(resolution, min_fraction[0]):
                    entry = outliers + outlier_count.value
                    position = row << _ROW_SHIFT | packing.compute_packed_index(layout.microkernel, index, k_size)
                    entry.to(INT32)[0], entry.to(FLOAT32)[1] = position.to(INT32), value
                    outlier_count.value += 1
                row_factors[row] = extractor.row_factor.value
                is_changed.value |= (extractor.row_factor.value < 1) | outlier_count.value.not_equals(0)
        with code.if_then(is_changed.value):
            pack_a(layout, rows, row_count, k_size, factors, tile)
            with code.for_range(0, row_count) as row:
                layout.get_scales(tile)[row] *= row_factors[row]
    code.ret(outlier_count.value)


def _find_unresolved_rows(
    layout: PackedALayout, tile: Pointer, row_count: Val, k_size: Val, threshold: Val, min_count: Val
) -> Val:
    """Flag the `row_count` rows of `tile` in `layout` where under `min_count` of `k_size` operands reach `threshold`.

    The result has a bit per row, and `threshold` is the bit pattern of the minimum magnitude counted. A typical row
    has enough such operands in its first segment, so the count stops early.
    """
    code, lanes, microkernel, k_step = tile.code, tile.code.lanes, layout.microkernel, layout.microkernel.k_step
    bits_dtype = INT32 if microkernel.format.k_packing == 1 else INT16
    is_float = microkernel.format.operand in (FLOAT16, FLOAT32)
    step_count, limit = (k_size + (k_step - 1)) // k_step, (threshold - 1).to(bits_dtype)
    segment_steps = (2 * min_count // k_step + (lanes - 1) & -lanes).max(lanes)
    failed_rows = code.add_variable(0)
    for is_single in code.if_else(row_count.equals(1)):
        zeros = code.constant(0, bits_dtype, lanes * microkernel.format.k_packing)
        counts = [code.add_variable(zeros) for _ in range(1 if is_single else microkernel.mr)]
        begin = code.add_variable(0)
        with code.while_loop() as break_unless:
            with code.for_range(begin.value, (begin.value + segment_steps).min(step_count), lanes) as step:
                first = tile.to(INT32) + layout.get_step_offset(step)
                for row, count in enumerate(counts):
                    for word in range(microkernel.step_words):
                        bits = (first + layout.get_row_offset(row, word)).to(bits_dtype).load(zeros.lanes)
                        magnitude = bits & (1 << 8 * bits_dtype.itemsize - 1) - 1 if is_float else abs(bits)
                        count.value += (magnitude > limit).to(bits_dtype)
            totals = packing.reduce_rows([count.value.bitcast(INT32) for count in counts], Val.__add__)
            failed_rows.value = packing.pack_row_mask(
                (totals & 0xFFFF) + (totals >> 16) < min_count.to(INT32), row_count
            )
            begin.value += segment_steps
            break_unless(failed_rows.value.not_equals(0) & (begin.value < step_count))
    return failed_rows.value


class _OutlierExtractor:
    """The generator that moves the row whose address is at `address` to `copy`, without its outliers."""

    def __init__(self, address: Pointer, k_size: Val, factors: Pointer, copy: Pointer) -> None:
        self.code, self.address, self.k_size, self.factors, self.copy = address.code, address, k_size, factors, copy
        #: The original row is the current one times this.
        self.row_factor = self.code.add_variable(self.code.constant(1, FLOAT32))

    def _iterate_row(self) -> Iterator[tuple[Val, Val, Val]]:
        """Yield the offset of each vector of the row, its elements, and their magnitudes after equalization."""
        source, lanes = self.address[0].cast_to_pointer(FLOAT32), self.code.lanes
        for offset, mask in iterate_vectors(self.code, self.k_size):
            x = (source + offset).load(lanes, mask)
            yield offset, x, abs(x * (self.factors + offset).load(lanes, mask))

    def extract_outliers(self, resolution: Val, min_fraction: Val) -> Iterator[tuple[Val, Val]]:
        """Yield the index and equalized value of each outlier, until `min_fraction` of the rest reach `resolution`."""
        code = self.code
        with code.while_loop() as break_unless:
            squares, maximum, nonzero, resolved = map(code.add_accumulator, (FLOAT32, FLOAT32, INT32, INT32))
            for _, _, magnitude in self._iterate_row():
                squares.value = magnitude.fma(magnitude, squares.value)
                maximum.value = maximum.value.max(magnitude)
                nonzero.value += (magnitude > 0).to(INT32)
            squared_norm, peak = squares.value.reduce_lanes(Val.__add__), maximum.value.reduce_lanes(Val.max)
            # A NaN makes the row's scale NaN, and so all its results.
            break_unless(squared_norm.equals(squared_norm) & (peak > 0))
            for is_tiny in code.if_else((squared_norm <= SAFE_SQUARED_NORMS[0]) & self.row_factor.value.equals(1)):
                if is_tiny:
                    self._upscale_row()
                    continue
                threshold = squared_norm.call_intrinsic("sqrt") * resolution
                for _, _, magnitude in self._iterate_row():
                    resolved.value += (magnitude >= threshold).to(INT32)
                is_resolved = has_enough_resolved(resolved.value, nonzero.value, self.k_size, min_fraction)
                break_unless(~(is_safe_norm(squared_norm) & is_resolved))
                yield from self._remove_elements(peak * _EXTRACTED_FRACTION)
            self.address[0] = self.copy.cast_to_address()

    def _upscale_row(self) -> None:
        """Multiply the row by `_UPSCALING_FACTOR`, dropping elements with all-zero weights, which could overflow."""
        for offset, x, magnitude in self._iterate_row():
            (self.copy + offset).store((magnitude > 0).select(x * _UPSCALING_FACTOR, 0))
        self.row_factor.value = 1 / _UPSCALING_FACTOR

    def _remove_elements(self, min_magnitude: Val) -> Iterator[tuple[Val, Val]]:
        """Yield the index and equalized value of each element of at least `min_magnitude`, and replace it by 0."""
        code = self.code
        for offset, x, magnitude in self._iterate_row():
            is_outlier = (magnitude >= min_magnitude) & (magnitude > 0)
            remaining_bits = code.add_variable(is_outlier.pack_bit_mask())
            with code.while_loop() as break_unless:
                break_unless(remaining_bits.value.not_equals(0))
                index = offset + remaining_bits.value.count_trailing_zeros()
                yield (
                    index,
                    self.address[0].cast_to_pointer(FLOAT32)[index] * self.factors[index] * self.row_factor.value,
                )
                remaining_bits.value &= remaining_bits.value - 1
            (self.copy + offset).store(is_outlier.select(0, x))


def define_outlier_matmul(code: Function, weight_dtype: DType, nr: int) -> None:
    """Emit into `code` the sparse matmul of outliers by `nr` columns of `weight_dtype`, added to a tile of C."""
    outliers, outlier_count = code.add_pointer_parameter("outliers"), code.add_integer_parameter("outlier_count")
    panel = code.add_pointer_parameter("panel", conversions.get_storage_dtype(weight_dtype))
    scales, c = (code.add_pointer_parameter(name, FLOAT32) for name in ("column_scales", "c"))
    with code.for_range(0, outlier_count) as number:
        entry = outliers + number
        position, value = entry.to(INT32)[0].to(INT64), entry.to(FLOAT32)[1]
        row, index = position >> _ROW_SHIFT, position & (1 << _ROW_SHIFT) - 1
        for column in range(0, nr, code.lanes):
            weight = conversions.convert_from_storage((panel + (index * nr + column)).load(code.lanes), weight_dtype)
            result = c + (row * nr + column)
            result.store((weight * (scales + column).load(code.lanes)).fma(value, result.load(code.lanes)))
