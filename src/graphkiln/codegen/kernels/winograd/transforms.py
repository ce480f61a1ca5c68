"""The input and output transforms of Winograd convolution: in float32, or exactly in integers."""

import functools
from collections.abc import Callable, Iterator, Sequence

from graphkiln.codegen.kernels.gemm.pack_a import PackedALayout
from graphkiln.ir import Array, DType
from graphkiln.ir.dtypes import FLOAT32, INT16, INT32
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.lowering.winograd import Transform, count_tile_elements, factor_output_scale
from graphkiln.target.microkernels.base import compute_k_index


def _emit_linear_combination(coefficients: Array, values: Sequence[Val]) -> Val:
    terms = [(c, x) for c, x in zip(coefficients.round(12).tolist(), values, strict=True) if c]
    (factor, first), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else x.fma(factor, total)
    return total


def _transform_input_line(axis: Transform, values: Sequence[Val]) -> list[Val]:
    """Apply the input transform of `axis` to `values`. Opposite points share their even and odd parts."""
    if axis.output_count == 1:
        return list(values)
    at_zero, *at_pairs, at_infinity = axis.matrices.input
    results = [_emit_linear_combination(at_zero, values)]
    for row in at_pairs[::2]:
        even, odd = (_emit_linear_combination(row[parity::2], values[parity::2]) for parity in (0, 1))
        results += [even + odd, even - odd]
    return [*results, _emit_linear_combination(at_infinity, values)]


def _transform_output_line(axis: Transform, values: Sequence[Val]) -> list[Val]:
    """Apply the output transform of `axis` to `values`. Even powers add opposite points; odd powers subtract them."""
    if axis.output_count == 1:
        return [functools.reduce(Val.__add__, values)]
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    merged = ([values[0], *(a + b for a, b in pairs), values[-1]], [values[0], *(a - b for a, b in pairs), values[-1]])
    rows = enumerate(axis.matrices.output)
    return [_emit_linear_combination(row[[0, *range(1, len(row), 2)]], merged[power % 2]) for power, row in rows]


def _transform_tile(
    transform_line: Callable[[Transform, Sequence[Val]], list[Val]], axes: Sequence[Transform],
    load: Callable[[int], Val], store: Callable[[int, Val], None],
) -> None:  # fmt: skip
    """Apply `transform_line` along all `axes`, calling `load` late and `store` early to limit register pressure."""
    width, size = axes[-1].tile_size, count_tile_elements(axes)
    lines = [transform_line(axes[-1], [load(start + i) for i in range(width)]) for start in range(0, size, width)]
    for column, values in enumerate(zip(*lines, strict=True)):
        for line, value in enumerate(transform_line(axes[-2], values) if len(axes) > 1 else values):
            store(line * len(lines[0]) + column, value)


def _iterate_channel_vectors(channels: Val, width: int, layout: PackedALayout | None) -> Iterator[tuple[Val, Val, Val]]:
    """Yield for each vector of `width` of the `channels` its first channel, its limit, and its offset in `layout`."""
    code, k_packing = channels.code, width // channels.code.lanes
    if layout is None:
        with code.for_range(0, channels, width) as channel:
            yield channel, channels - channel, channel // k_packing
        return
    step_words, k_step = layout.microkernel.step_words, layout.microkernel.k_step
    step_count = (channels + (k_step - 1)) // k_step
    with code.for_range(0, step_count, code.lanes) as step, code.for_range(0, step_words) as word:
        channel = compute_k_index(step, word, step_count, step_words, code.lanes, Val.min) * k_packing
        yield channel, ((step_count - step) * k_packing).min(channels - channel), layout.get_step_offset(step, word)


def define_input_transform(
    code: Function, axes: Sequence[Transform], dtype: DType, is_masked: bool, prefetch_distance: int,
    layout: PackedALayout | None,
) -> None:  # fmt: skip
    """Emit into `code` the input transform `axes` of a `dtype` tile, with `layout`, `is_masked`, `prefetch_distance`.

    It stores rows in `layout`, or else contiguously. `is_masked` permits a partial last vector, and `prefetch_distance`
    counts elements.
    """
    pixels, channels = code.add_pointer_parameter("pixels"), code.add_integer_parameter("channels")
    results, result_stride = code.add_pointer_parameter("results", INT32), code.add_integer_parameter("result_stride")
    operand_dtype = INT16 if axes[0].is_exact else FLOAT32
    width = code.lanes * 4 // operand_dtype.itemsize
    for channel, count, offset in _iterate_channel_vectors(channels, width, layout):
        mask, destination = code.mask_first_lanes(count, width) if is_masked else None, results + offset

        def load_pixel(index: int, channel: Val = channel, mask: Val | None = mask) -> Val:
            source = pixels[index].cast_to_pointer(dtype) + channel
            if prefetch_distance:
                (source + prefetch_distance).prefetch()
            return source.load(width, mask).to(operand_dtype)

        def store_result(index: int, value: Val, destination: Pointer = destination) -> None:
            (destination + result_stride * index).store(value)

        _transform_tile(_transform_input_line, axes, load_pixel, store_result)


def _divide_by_output_scale(value: Val, axes: Sequence[Transform]) -> Val:
    """Divide `value` by the output scale of `axes`. That is exact, so a modular inverse works despite wraparound."""
    odd_factor, shift = factor_output_scale(axes)
    return value * pow(odd_factor, -1, 2**32) >> shift


def define_output_transform(code: Function, axes: Sequence[Transform], nr: int) -> None:
    """Emit into `code` the output transform `axes` of `nr` channels of one tile."""
    is_exact = axes[0].is_exact
    products, results = (code.add_pointer_parameter(x, INT32 if is_exact else FLOAT32) for x in ("products", "results"))
    with code.for_range(0, nr, code.lanes) as column:

        def load_gemm_result(index: int) -> Val:
            return (products + column + index * nr).load(code.lanes)

        def store_pixel(index: int, value: Val) -> None:
            (results + column + index * nr).store(_divide_by_output_scale(value, axes) if is_exact else value)

        _transform_tile(_transform_output_line, axes, load_gemm_result, store_pixel)
