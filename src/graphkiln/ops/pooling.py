"""Pooling, and the sliding `Window` that it shares with convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from graphkiln import limits
from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Iota, Operand, Reshape, Shape, ShapeGuards, Value, constant, dims, dtypes
from graphkiln.ir.linear import count_windows
from graphkiln.ir.reductions import get_identity
from graphkiln.ops.arithmetic import cast, equal, is_nan, maximum, minimum, round_half_away, upcast, where
from graphkiln.ops.indexing import gather
from graphkiln.ops.reductions import mean, reduce
from graphkiln.ops.views import align_to_axis, pad, reshape, sliding_windows, squeeze, unsqueeze

T = TypeVar("T")
#: The cost of storing an element, in taps.
_STORE_COST_TAPS = 3
#: A window of this many strides is split into `_STAGE_TAPS` shorter windows.
_MIN_STAGED_EXTENT, _STAGE_TAPS = 48, 8


@dataclass(frozen=True)
class Window:
    """A sliding window over the last axes of a tensor. Each field has one entry per spatial axis."""

    kernel_shape: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    #: The padding at the start and at the end of each axis.
    before: Shape
    after: Shape

    def __post_init__(self) -> None:
        if any(dims.is_always_le(size, 0) for size in (*self.kernel_shape, *self.strides, *self.dilations)):
            raise ShapeError(f"kernel_shape, strides and dilations must be positive, got {self}")

    def apply_same_padding(self, spatial_shape: Shape, pad_more_before: bool = False) -> "Window":
        """Return this window with "same" padding for `spatial_shape`, larger at the start if `pad_more_before`.

        It gives ``ceil(size / stride)`` outputs. An odd total leaves its extra element at the end or, with
        `pad_more_before`, at the start.
        """
        axes = zip(spatial_shape, self.kernel_shape, self.strides, self.dilations, strict=True)
        totals = [
            dims.maximum((dims.ceildiv(size, stride) - 1) * stride + (taps - 1) * dilation + 1 - size, 0)
            for size, taps, stride, dilation in axes
        ]
        before = tuple((total + pad_more_before) // 2 for total in totals)
        return replace(self, before=before, after=tuple(a - b for a, b in zip(totals, before, strict=True)))

    def apply_ceil_mode(self, spatial_shape: Shape) -> "Window":
        """Return this window with end padding for a partial last position, unless it starts beyond `spatial_shape`."""
        after: list[Dim] = []
        for axis, size in enumerate(spatial_shape):
            stride, start, end = self.strides[axis], self.before[axis], self.after[axis]
            dilated_size = (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1
            last = dims.ceildiv(start + size + end - dilated_size, stride)
            last -= dims.is_less(start + size - 1, last * stride)
            exact = last * stride + dilated_size - start - size
            # Prefer a static amount if it gives the same output size for every input size.
            static = end + stride - 1
            after.append(static if isinstance(exact, dims.Polynomial) and static < dilated_size else exact)
        return replace(self, after=tuple(after))

    def compute_output_shape(self, guards: ShapeGuards, spatial_shape: Sequence[Dim]) -> list[Dim]:
        """Return the number of window positions on each axis of `spatial_shape`, adding to `guards` that it fits."""
        padded = (a + size + b for a, size, b in zip(self.before, spatial_shape, self.after, strict=True))
        axes = zip(padded, self.kernel_shape, self.strides, self.dilations, strict=True)
        return [count_windows(guards, *axis) for axis in axes]

    def split_into_passes(self) -> list["Window"]:
        """Return one window per axis if that is cheaper despite storing each pass, and otherwise this window."""
        axes, tap_count = range(len(self.kernel_shape)), dims.product(self.kernel_shape)
        costs = (
            (taps + _STORE_COST_TAPS) * math.prod(self.strides[axis + 1 :])
            for axis, taps in enumerate(self.kernel_shape)
            if taps != 1
        )
        if tap_count == 1 or not dims.is_always_le(dims.sum_dims(costs) + 1, tap_count):
            return [self]

        def restrict_window(axis: int) -> Window:
            def keep_entry(entries: tuple[T, ...], neutral: T) -> tuple[T, ...]:
                return tuple(entries[axis] if other == axis else neutral for other in axes)

            padding = keep_entry(self.before, 0), keep_entry(self.after, 0)
            return Window(keep_entry(self.kernel_shape, 1), keep_entry(self.strides, 1), self.dilations, *padding)

        return list(map(restrict_window, axes))

    def extract_patches(self, x: Value, fill: Operand) -> Value:
        """Pad `x` with `fill` and return a view of shape ``(..., *output_shape, *kernel_shape)``."""
        axes = zip(self.kernel_shape, x.shape[-len(self.kernel_shape) :], self.before, self.after, strict=True)
        oversized = (taps for taps, size, *padding in axes if padding != [0, 0] and not dims.is_always_le(taps, size))
        if math.prod(taps for taps in oversized if isinstance(taps, int)) > limits.MAX_PADDED_WINDOW_ELEMENTS:
            raise limits.LimitError(
                f"kernel_shape={self.kernel_shape} exceeds both its input and the limit of "
                f"{limits.MAX_PADDED_WINDOW_ELEMENTS:,} elements"
            )
        return sliding_windows(pad(x, self.before, self.after, fill), self.kernel_shape, self.strides, self.dilations)


def _reduce_patches(patches: Value, combine: str, window: Window) -> Value:
    return reduce(patches, combine, range(patches.rank - len(window.kernel_shape), patches.rank), keepdims=False)


def _pool_in_stages(x: Value, combine: str, window: Window) -> Value:
    """Pool `x` with `combine`. A long 1-D `window` recursively combines shorter ones: O(log extent) taps per result."""
    rank, fill = len(window.kernel_shape), get_identity(combine, x.dtype)
    axis, *other_axes = [axis for axis, taps in enumerate(window.kernel_shape) if taps != 1] or [0]
    extent, stride, dilation = window.kernel_shape[axis], window.strides[axis], window.dilations[axis]
    patches = window.extract_patches(x, fill)
    if other_axes or not isinstance(extent, int) or extent < _MIN_STAGED_EXTENT * stride:
        return _reduce_patches(patches, combine, window)

    def build_entries(entry: int, neutral: int) -> tuple[int, ...]:
        return tuple(entry if other == axis else neutral for other in range(rank))

    def resize_window(taps: int, spacing: int, strides: tuple[int, ...], skipped: int = 0, cropped: int = 0) -> Window:
        """Return an unpadded window of `taps` with `spacing` and `strides`, omitting `skipped` and `cropped` taps.

        These count the original taps that are ignored at the start and at the end.
        """
        padding = build_entries(-skipped * dilation, 0), build_entries(-cropped * dilation, 0)
        return Window(build_entries(taps, 1), strides, build_entries(spacing * dilation, 1), *padding)

    # An input that is too small is reported for the whole window, not for one stage.
    padded = pad(Reshape(x.shape)(x, guards=patches.guards), window.before, window.after, fill)
    part_extent, remainder = divmod(extent, _STAGE_TAPS)
    parts = _pool_in_stages(padded, combine, resize_window(part_extent, 1, (1,) * rank, cropped=remainder))
    result = _pool_in_stages(parts, combine, resize_window(_STAGE_TAPS, part_extent, window.strides))
    if not remainder:
        return result
    last_taps = resize_window(remainder, 1, window.strides, skipped=extent - remainder)
    return result.apply(combine, _pool_in_stages(padded, combine, last_taps))


def pool(x: Value, combine: str, window: Window) -> Value:
    """Reduce each position of `window` over `x` with `combine`: "add", "max" or "min". Padding is ignored."""
    result = upcast(x) if combine == "add" else x
    for part in window.split_into_passes():
        result = _pool_in_stages(result, combine, part)
    return cast(result, x.dtype)


def average_pool(x: Value, window: Window, counted_padding: tuple[Shape, Shape] | None = None) -> Value:
    """Average `x` over `window`. `counted_padding` is the start and end padding that counts toward the divisor.

    The average of integers is rounded to the nearest integer, with ties away from zero.
    """
    if dtypes.is_integer(x.dtype):
        return cast(round_half_away(average_pool(cast(x, dtypes.FLOAT64), window, counted_padding)), x.dtype)
    rank = len(window.kernel_shape)
    before, after = counted_padding or ((0,) * rank, (0,) * rank)
    total = pool(upcast(x), "add", window)
    count: Value | Dim = 1
    for axis, size in enumerate(x.shape[-rank:]):
        taps: Value | Dim = window.kernel_shape[axis]
        if not all(map(dims.is_always_le, (window.before[axis], window.after[axis]), (before[axis], after[axis]))):
            starts = Iota(total.shape[axis - rank])() * window.strides[axis] - window.before[axis]
            # The number of taps that lie before each end of the counted range.
            first, stop = (
                minimum((maximum(end - starts, 0) + (window.dilations[axis] - 1)) / window.dilations[axis], taps)
                for end in (-before[axis], size + after[axis])
            )
            taps = align_to_axis(cast(stop - first, total.dtype), axis, rank)
        count = taps if axis == 0 else count * taps
    return cast(total / count, x.dtype)


def max_pool_indices(x: Value, indices: Value, window: Window) -> Value:
    """Return, for each position of `window`, the smallest element of `indices` at which `x` has its maximum."""
    kernel_axes, sentinel = range(-len(window.kernel_shape), 0), dtypes.get_value_range(indices.dtype)[1]
    for part in window.split_into_passes():
        patches = part.extract_patches(x, get_identity("max", x.dtype))
        maxima = reduce(patches, "max", kernel_axes)
        is_maximum = equal(patches, maxima) | is_nan(patches) if dtypes.is_float(x.dtype) else equal(patches, maxima)
        candidates = where(is_maximum, part.extract_patches(indices, sentinel), constant(sentinel, indices.dtype))
        indices, x = _reduce_patches(candidates, "min", part), squeeze(maxima, kernel_axes)
    return indices


def adaptive_pool(x: Value, axis: int, count: int, use_max: bool) -> Value:
    """Return the mean or, with `use_max`, the maximum of each of `count` equal bins of `x` along `axis`.

    An element that overlaps two bins belongs to both.
    """
    if count < 1:
        raise ShapeError(f"the output size of an adaptive pooling must be positive, got {count}")
    size = x.shape[axis]
    if size % count == 0:
        bins = reshape(x, (*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]))
        return reduce(bins, "max", [axis + 1], keepdims=False) if use_max else mean(bins, [axis + 1], keepdims=False)
    bin_index = Iota(count)()
    starts, stops = bin_index * size / count, ((bin_index + 1) * size + (count - 1)) / count
    indices, last = unsqueeze(starts, [1]) + Iota(dims.ceildiv(size, count) + 1)(), unsqueeze(stops - 1, [1])
    taps = gather(upcast(x), [minimum(indices, last)], axis)
    if use_max:
        return cast(reduce(taps, "max", [axis + 1], keepdims=False), x.dtype)
    total = reduce(where(align_to_axis(indices <= last, axis, taps.rank), taps, 0), "add", [axis + 1], keepdims=False)
    return cast(total / align_to_axis(cast(stops - starts, total.dtype), axis, x.rank), x.dtype)
