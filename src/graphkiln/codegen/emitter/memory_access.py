"""Masked vector loads and stores: contiguous, strided, interleaved and gathered."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from graphkiln.codegen.emitter.conversions import UINT32
from graphkiln.ir.dtypes import BOOL, INT32, INT64
from graphkiln.llvm_ir.builder import Function, Pointer, Val
from graphkiln.loop_ir.transforms import MAX_SHUFFLE_STRIDE
from graphkiln.target.target import get_target

_FILL_BUFFER_BYTES = 2048

#: A function that emits a mask for any list of lane indices. Comparing again is far cheaper than shuffling a mask.
MaskBuilder: TypeAlias = Callable[[Sequence[int]], Val]
_Masks: TypeAlias = Sequence[MaskBuilder]


def combine_masks(masks: Iterable[Val | None]) -> Val | None:
    """Emit the conjunction of `masks`. None stands for all true, in the operands and in the result."""
    operands = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, operands) if operands else None


def create_threshold_mask(threshold: Val, lanes: int, is_below: bool) -> MaskBuilder:
    """Return the mask builder for those of `lanes` lanes below `threshold` if `is_below`, and else for the others."""
    clamped, compare = threshold.min(lanes).max(0).to(INT32), operator.lt if is_below else operator.ge
    return lambda lane_indices: compare(clamped.code.constant_vector(lane_indices, INT32), clamped)


def build_mask(masks: _Masks, lane_indices: Sequence[int]) -> Val | None:
    """Emit the conjunction of `masks` for `lane_indices`."""
    return combine_masks(mask(lane_indices) for mask in masks)


def _get_fill_buffer(code: Function, element: bytes) -> Pointer:
    """Return a constant buffer in the module of `code` that repeats `element`, for any vector load of padding."""
    if not any(element):
        return code.get_symbol(code.module.get_zeroed_global("zeros", _FILL_BUFFER_BYTES))
    words = np.frombuffer(element * (_FILL_BUFFER_BYTES // len(element)), np.int64).tolist()

    def define_global(name: str) -> None:
        elements = ", ".join(f"i64 {word}" for word in words)
        code.module.globals.append(f"@{name} = private constant [{len(words)} x i64] [{elements}], align 64")

    return code.get_symbol(code.module.intern_symbol(("fill", element), "fill", define_global))


def _is_shuffle_stride(code: Function, stride: object) -> bool:
    is_small = isinstance(stride, int) and 0 < abs(stride) <= MAX_SHUFFLE_STRIDE
    return is_small and get_target(code).has_masked_memory_access


def is_fill_supported(code: Function, stride: object) -> bool:
    """Return whether `load_strided` supports a `fill` element for `stride` on the target of `code`."""
    return stride in (0, 1) or _is_shuffle_stride(code, stride)


def _compute_span(code: Function, stride: int, lanes: int, masks: _Masks) -> tuple[int, list[int], Val | None]:
    """Emit into `code` the contiguous span that covers `lanes` elements with `stride`, restricted by `masks`.

    Return its offset, each element's lane, and its mask. The elements between lanes get the lane index `lanes`.
    """
    offset = min(0, stride * (lanes - 1))
    lane_by_index = {lane * stride - offset: lane for lane in range(lanes)}
    length = 1 << (lanes * abs(stride) - 1).bit_length()  # LLVM scalarizes a masked access of any other length
    lane_indices = [lane_by_index.get(index, lanes) for index in range(length)]
    is_lane = code.constant_vector([int(lane < lanes) for lane in lane_indices], BOOL) if abs(stride) > 1 else None
    return offset, lane_indices, combine_masks([is_lane, build_mask(masks, [lane % lanes for lane in lane_indices])])


def load_strided(
    pointer: Pointer, stride: Val | int, lanes: int, masks: _Masks, condition: Val | None, fill: bytes = b""
) -> Val:
    """Load `lanes` elements with `stride` from `pointer` under `masks`, or `fill` if `condition` is false.

    `pointer` may also be a vector of pointers. Lanes that `masks` exclude are 0. If the scalar `condition` is false,
    the others are `fill`, by default 0.
    """
    code = pointer.code
    if isinstance(stride, Val):  # usually a dynamic broadcast, whose stride turns out to be 1
        result = code.add_variable(code.constant(0, pointer.dtype, lanes))
        for is_contiguous in code.if_else(stride.equals(1)):
            source = pointer if is_contiguous else pointer + stride * code.constant_vector(range(lanes))
            result.value = load_strided(source, int(is_contiguous), lanes, masks, condition)
        return result.value

    def select_source(source: Pointer, is_enabled: Val | None) -> Pointer:
        return source if is_enabled is None else source.replace_pointer_if(~is_enabled, _get_fill_buffer(code, fill))

    if stride != 1 and _is_shuffle_stride(code, stride):
        offset, lane_indices, span_mask = _compute_span(code, stride, lanes, masks)
        span = select_source(pointer + offset, condition).load(len(lane_indices), span_mask)
        return span.shuffle([lane_indices.index(lane) for lane in range(lanes)])
    mask = build_mask(masks, range(lanes))
    if stride == 1:
        return select_source(pointer, condition).load(lanes, mask)
    if stride == 0 and pointer.lanes == 1:
        return select_source(pointer, combine_masks([condition, None if mask is None else mask.any()])).load()
    pointers = pointer + code.constant_vector([lane * stride for lane in range(lanes)]) if stride else pointer
    return pointers.load(lanes, combine_masks([mask, condition]))


def _permute_words(table: Val, indices: Val) -> Val:
    """Select the 32-bit elements `indices` from `table`, which fills four registers."""
    code, lanes = table.code, indices.lanes
    a, b, c, d = (table.shuffle(range(start, start + lanes)) for start in range(0, 4 * lanes, lanes))
    low, high = (get_target(code).emit_permute(x, y, indices) for x, y in ((a, b), (c, d)))
    return (indices < 2 * lanes).select(low, high)


def gather_from_byte_table(table: Pointer, indices: Val, mask: Val | None, condition: Val | None) -> Val:
    """Gather `indices` from the 256 bytes at `table`, where `mask` and `condition` hold.

    Permutes replace the gather if four registers hold the table.
    """
    lanes, indices = indices.lanes, indices.to(INT32)
    if not (get_target(table.code).has_permute and lanes == table.code.lanes) or condition is not None:
        return (table + indices).load(lanes, combine_masks([mask, condition]))
    return (_permute_words(table.to(INT32).load(4 * lanes), indices >> 2) >> ((indices & 3) << 3)).to(table.dtype)


def gather_from_row(row: Pointer, length: Val, indices: Val, mask: Val | None, condition: Val | None) -> Val:
    """Gather `indices` from the `length` elements at `row`, where `mask` and `condition` hold.

    Permutes replace the gather if the indices span a short range, as in a resize.
    """
    code, lanes, indices = row.code, indices.lanes, indices.to(INT32)
    if not (get_target(code).has_permute and lanes == code.lanes and row.dtype.itemsize == 4):
        return (row + indices).load(lanes, combine_masks([mask, condition]))
    first, result = indices.shuffle([0]), code.add_variable(code.constant(0, row.dtype, lanes))
    offsets = indices - first
    is_far = combine_masks([offsets.to(UINT32) >= 4 * lanes, mask])
    assert is_far is not None
    for needs_gather in code.if_else(is_far.any() if condition is None else is_far.any() | ~condition):
        if needs_gather:
            result.value = (row + indices).load(lanes, combine_masks([mask, condition]))
        else:
            window = (row + first).to(INT32).load(4 * lanes, code.mask_first_lanes(length - first.to(INT64), 4 * lanes))
            result.value = _permute_words(window, offsets).bitcast(row.dtype)
    return result.value


def store_strided(pointer: Pointer, stride: Val | int, value: Val, masks: _Masks) -> None:
    """Store the lanes of `value` that `masks` select, `stride` elements apart from `pointer`."""
    code, lanes = pointer.code, range(value.lanes)
    if value.lanes == 1 or pointer.lanes > 1 or (isinstance(stride, int) and stride == 1):
        pointer.store(value, build_mask(masks, lanes))
    elif isinstance(stride, int) and _is_shuffle_stride(code, stride):
        offset, lane_indices, span_mask = _compute_span(code, stride, value.lanes, masks)
        (pointer + offset).store(value.shuffle(lane_indices), span_mask)
    else:
        (pointer + code.constant_vector(lanes) * stride).store(value, build_mask(masks, lanes))


def store_interleaved(pointer: Pointer, values: Sequence[Val], masks: _Masks) -> None:
    """Store up to four `values` interleaved at `pointer`, in the lanes that `masks` select.

    The order is lane 0 of each value, then lane 1 of each, and so on.
    """
    lanes, count = values[0].lanes, len(values)
    a, b, c, d = (values[min(index, count - 1)] for index in range(4))
    low, high = (a, b) if count == 2 else (a.shuffle(range(2 * lanes), b), c.shuffle(range(2 * lanes), d))
    interleaved = low.shuffle([index * lanes + lane for lane in range(lanes) for index in range(count)], high)
    for start in range(0, count * lanes, lanes):
        indices = range(start, start + lanes)
        (pointer + start).store(interleaved.shuffle(indices), build_mask(masks, [index // count for index in indices]))
