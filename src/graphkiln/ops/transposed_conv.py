"""Transposed convolution and col2im."""

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Iota, Reshape, ShapeGuards, Value, dims
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, upcast
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import scatter
from graphkiln.ops.linear import conv
from graphkiln.ops.pooling import Window
from graphkiln.ops.views import align_to_axis, concat, flip, move_axis, narrow, pad, reshape, transpose

_MAX_OVERLAPPING_BLOCKS = 8
#: With fewer filters, a convolution of only some phases would leave vector lanes idle.
_MIN_SPLIT_FILTERS = 8


class _PhaseGroup(NamedTuple):
    """Consecutive phases of one axis that have the same number of taps."""

    first_phase: int
    phase_count: int
    tap_count: Dim


def compute_uncropped_size(size: Dim, taps: Dim, stride: int, dilation: int) -> Dim:
    """Return the output size before cropping, for `size` inputs and `taps` taps with `stride` and `dilation`."""
    return (size - 1) * stride + (taps - 1) * dilation + 1


def conv_transpose(x: Value, weight: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """Apply the transposed convolution with `weight` in `groups` to `x`, crop the padding of `window`, and add `bias`.

    `weight` is ``(channels, filters / groups, *kernel_shape)``. Along an axis, output ``q * stride + p`` is
    ``sum(x[q - t] * weight[t * stride + p])``, an ordinary convolution for each phase ``p``. Phases with the same tap
    count run as one convolution, and views interleave them.
    """
    rank = x.rank - 2
    if weight.rank != x.rank or groups < 1:
        raise ShapeError(f"expected equal ranks and positive groups, got x={x}, weight={weight} and groups={groups}")
    full_shape = map(compute_uncropped_size, x.shape[2:], window.kernel_shape, window.strides, window.dilations)
    output_shape = [size - a - b for size, a, b in zip(full_shape, window.before, window.after, strict=True)]
    axes = zip(window.kernel_shape, window.strides, window.dilations, strict=True)
    if any(_is_col2im_preferred(*axis, weight.shape[1] * groups) for axis in axes):
        return _convolve_by_col2im(x, weight, bias, window, groups, output_shape)
    batch, filters, dilations = x.shape[0], weight.shape[1], window.dilations
    bias_shape = (groups, *[1] * rank, filters)
    phase_groups = list(map(_group_phases, weight.shape[2:], window.strides))
    firsts, after = [], []
    for axis, stride in enumerate(window.strides):
        size, start = x.shape[axis + 2], window.before[axis]
        firsts.append(dims.minimum(start // stride, (phase_groups[axis][-1].tap_count - 1) * dilations[axis]))
        after.append(dims.maximum(dims.ceildiv(start + output_shape[axis], stride) - size, 0))

    def convolve_phases(selected: Sequence[_PhaseGroup]) -> Value:
        """Return ``(batch, groups, *phases, filters, *spatial)``, with all phases on the axes beyond `selected`."""
        if (axis := len(selected)) < rank:
            parts = [convolve_phases([*selected, group]) for group in phase_groups[axis]]
            return concat(parts, 2 + axis) if len(parts) > 1 else parts[0]
        shape = (groups, *(group.phase_count for group in selected), filters)
        biases = None if bias is None else reshape(broadcast_to(reshape(bias, bias_shape), shape), (-1,))
        before = [(selected[axis].tap_count - 1) * dilations[axis] - firsts[axis] for axis in range(rank)]
        phased = _select_phase_filters(weight, window.strides, groups, selected)
        result = conv(x, phased, biases, dilations=dilations, before=before, after=after, groups=groups)
        return reshape(result, (batch, *shape, *result.shape[2:]))

    result = convolve_phases([])
    sizes = (size * stride for size, stride in zip(result.shape[-rank:], window.strides, strict=True))
    interleaved = (axis for index in range(rank) for axis in (rank + 3 + index, 2 + index))
    result = reshape(transpose(result, (0, 1, rank + 2, *interleaved)), (batch, groups * filters, *sizes))
    for axis, stride in enumerate(window.strides):
        result = narrow(result, axis + 2, window.before[axis] - firsts[axis] * stride, output_shape[axis])
    return result


def _is_col2im_preferred(extent: Dim, stride: int, dilation: int, filters: Dim) -> bool:
    """Return whether col2im suits `filters` filters of `extent` taps with `stride` and `dilation`.

    It does if the phase filters would have gaps, be empty, or be too few to split.
    """
    is_uneven = isinstance(extent, int) and extent % stride != 0
    is_narrow = dims.is_always_le(extent, stride) or dims.is_always_le(filters + 1, _MIN_SPLIT_FILTERS)
    return min(stride, dilation) > 1 or (is_uneven and is_narrow)


def _group_phases(extent: Dim, stride: int) -> list[_PhaseGroup]:
    """Group the `stride` phases of an axis of `extent` taps by tap count.

    A dynamic `extent` is padded with zeros instead.
    """
    if not isinstance(extent, int) or extent % stride == 0:
        return [_PhaseGroup(0, stride, dims.ceildiv(extent, stride))]
    tap_count, remainder = divmod(extent, stride)
    return [_PhaseGroup(0, remainder, tap_count + 1), _PhaseGroup(remainder, stride - remainder, tap_count)]


def _select_phase_filters(weight: Value, strides: Sequence[int], groups: int, selected: Sequence[_PhaseGroup]) -> Value:
    """Return the filters of `weight` in `groups` for the `selected` phases of `strides`.

    They are ordered by group, phase and channel. In channels-last layout, each phase is then one whole pixel.
    """
    channels, filters, *extent = weight.shape
    rank = len(extent)
    taps = [dims.ceildiv(size, stride) for size, stride in zip(extent, strides, strict=True)]
    weight = pad(weight, [0] * rank, [t * s - size for t, s, size in zip(taps, strides, extent, strict=True)])
    split = (size for pair in zip(taps, strides, strict=True) for size in pair)
    weight = reshape(weight, (groups, channels // groups, filters, *split))
    weight = transpose(weight, (0, *range(4, weight.rank, 2), 2, 1, *range(3, weight.rank, 2)))
    for axis, (first_phase, phase_count, tap_count) in enumerate(selected):
        weight = narrow(narrow(weight, 1 + axis, first_phase, phase_count), axis - rank, 0, tap_count)
    weight = flip(weight, range(-rank, 0))
    return reshape(weight, (dims.product(weight.shape[: rank + 2]), *weight.shape[rank + 2 :]))


def _convolve_by_col2im(
    x: Value, weight: Value, bias: Value | None, window: Window, groups: int, output_shape: Sequence[Dim]
) -> Value:
    """Compute the transposed convolution of `x` with `weight`, `bias`, `window` and `groups` into `output_shape`.

    A pointwise convolution computes the output block of each pixel, and `col2im` sums the blocks.
    """
    rank, (channels, filters, *extent) = x.rank - 2, weight.shape
    block_size = filters * dims.product(extent)
    pointwise = move_axis(reshape(weight, (groups, channels // groups, block_size)), 1, 2)
    pointwise = reshape(pointwise, (groups * block_size, channels // groups, *[1] * rank))
    blocks = conv(upcast(x), upcast(pointwise), None, groups=groups)
    result = col2im(reshape(blocks, (*blocks.shape[:2], dims.product(x.shape[2:]))), output_shape, window)
    return cast(result if bias is None else result + align_to_axis(upcast(bias), 1, x.rank), x.dtype)


def _is_overlap_add_supported(extent: Dim, stride: int, dilation: int) -> bool:
    """Return whether `_overlap_add` supports `extent`, `stride` and `dilation` with few enough terms to unroll."""
    return min(stride, dilation) == 1 and isinstance(extent, int) and extent <= stride * _MAX_OVERLAPPING_BLOCKS


def _overlap_add(blocks: Value, tap_axis: int, block_axis: int, stride: int, dilation: int) -> Value:
    """Merge `tap_axis` of `blocks` into `block_axis` as a sum of slices shifted by `stride` and `dilation`.

    This needs no scatter.
    """
    extent, term_count = int(blocks.shape[tap_axis]), int(dims.ceildiv(blocks.shape[tap_axis], stride))
    blocks = move_axis(blocks, tap_axis, block_axis)
    trailing, terms = [0] * (blocks.rank - block_axis - 1), []
    for index in range(term_count):
        phases = narrow(blocks, block_axis, index * stride, min(stride, extent - index * stride))
        after = [(term_count - 1 - index) * dilation, stride - phases.shape[block_axis], *trailing]
        terms.append(pad(phases, [index * dilation, 0, *trailing], after))
    total = sum(terms[1:], terms[0])
    merged = total.shape[block_axis - 1] * stride
    return reshape(total, (*total.shape[: block_axis - 1], merged, *total.shape[block_axis + 1 :]))


def col2im(columns: Value, image_shape: Sequence[Dim], window: Window) -> Value:
    """Sum the blocks of `window` in `columns` ``(batch, channels * block_size, blocks)`` into `image_shape`."""
    if columns.rank != 3:
        raise ShapeError(f"the input of col2im must have rank 3, got {columns}")
    guards, rank = ShapeGuards(), len(image_shape)
    padded = [a + size + b for a, size, b in zip(window.before, image_shape, window.after, strict=True)]
    counts = window.compute_output_shape(guards, image_shape)
    guards.require_equal(columns.shape[2], dims.product(counts), "got {} blocks, but image_shape implies {}")
    prefix = (columns.shape[0], columns.shape[1] // dims.product(window.kernel_shape))
    blocks = Reshape((*prefix, *window.kernel_shape, *counts))(columns, guards=guards)
    if all(map(_is_overlap_add_supported, window.kernel_shape, window.strides, window.dilations)):
        image = blocks
        for axis in range(rank):
            image = _overlap_add(image, 2, 2 + rank, window.strides[axis], window.dilations[axis])
        extra = [size - covered - b for size, covered, b in zip(padded, image.shape[2:], window.after, strict=True)]
        return pad(image, [-a for a in window.before], extra)
    indices = []
    for axis, (taps, count) in enumerate(zip(window.kernel_shape, counts, strict=True)):
        offsets, starts = Iota(taps)() * window.dilations[axis], Iota(count)() * window.strides[axis]
        indices.append(align_to_axis(offsets, axis, 2 * rank) + align_to_axis(starts, axis, rank))
    image = scatter(full((*prefix, *padded), 0, columns.dtype), blocks, indices, 2, "add")
    return pad(image, [-a for a in window.before], [-b for b in window.after])
