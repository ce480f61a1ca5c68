"""Region of interest (RoI) pooling into a fixed grid of bins.

The input is ``(batch, channels, height, width)``, and a region is a row ``(left, top, right, bottom)``. A loop handles
one region per iteration, so that the cost of a region depends only on its own sample count. The tensors of an iteration
are ``(bin row, bin column, sample row, sample column, channels)``.
"""

import functools
import math
from collections.abc import Callable, Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Iota, ShapeGuards, Value, constant
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops.arithmetic import cast, clip, maximum, minimum, round_half_away, upcast, where
from graphkiln.ops.control import LoopBodyResults, extract_dim, trace_loop
from graphkiln.ops.dynamic import get_element
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter, gather_weighted_corners, sum_values
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import align_to_axis, move_axis, reshape, unsqueeze

_BIN_RANK = 4
_SAMPLE_AXES = (2, 3)
_Pooler = Callable[[Value, Value, Value], Value]


def _map_regions(x: Value, regions: Value, images: Value, bins: tuple[int, int], pool_region: _Pooler) -> Value:
    """Stack the `bins` that `pool_region` computes from `x` for all `regions` and `images`, channels first.

    The call is ``pool_region(channels-last x, region, image index)``.
    """
    if x.rank != 4 or regions.rank != 2 or min(bins) < 1:
        raise ShapeError(f"x must be 4-D, regions 2-D and bins positive, got x={x}, regions={regions}, bins={bins}")
    count = regions.shape[0]
    image, regions = move_axis(upcast(x), 1, -1), upcast(ensure_shape(regions, (count, 4)))
    images = ensure_shape(cast(images, INT64), (count,))

    def build_body(guards: ShapeGuards, index: Value, state: Sequence[Value]) -> LoopBodyResults:
        return True, [], [pool_region(image, gather(regions, [index]), gather(images, [index]))]

    return cast(move_axis(trace_loop(count, True, [], build_body)[0], -1, 1), x.dtype)


def _get_edges(region: Value, axis: int) -> list[Value]:
    """Return the start and the end coordinate of `region` on the spatial `axis`."""
    return [get_element(region, column - axis) for column in (1, 3)]


def _extract_max_count(counts: Value) -> Dim:
    return extract_dim(maximum(reduce(cast(counts, INT64), "max", None), 1), "samples", 1)


def _reduce_masked_max(samples: Value, masks: Value) -> Value:
    """Return the maximum of the `samples` that `masks` selects in each bin, or 0 for a bin without any."""
    masks = unsqueeze(masks, [0, 1, -1])
    maxima = reduce(where(masks, samples, -math.inf), "max", _SAMPLE_AXES, keepdims=False)
    return where(reduce(masks, "max", _SAMPLE_AXES, keepdims=False), maxima, 0)


def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    bins: tuple[int, int],
    *,
    scale: float,
    samples: int,
    half_pixel: bool,
    average: bool = True,
) -> Value:
    """Pool `x` into the `bins` of `regions` of `images`, with `scale`, `samples`, `half_pixel` and `average`.

    Each bin pools `samples` by `samples` bilinear samples. `images` has the batch index of each region, and `scale`
    multiplies its coordinates. If `samples` is 0, there is about one per pixel. Unless `average`, the result is the
    maximum weighted corner of any sample.
    """

    def pool_region(image: Value, region: Value, image_index: Value) -> Value:
        taps, masks, counts = [], [], []
        for axis, size in enumerate(x.shape[2:]):
            start, end = (edge * scale - 0.5 * half_pixel for edge in _get_edges(region, axis))
            bin_size = (end - start if half_pixel else maximum(end - start, 1)) / bins[axis]
            count = constant(samples, bin_size.dtype) if samples > 0 else bin_size.apply("ceil")
            max_count = samples if samples > 0 else _extract_max_count(count)
            sample = align_to_axis(Iota(max_count, bin_size.dtype)(), axis + 2, _BIN_RANK)
            position = start + align_to_axis(Iota(bins[axis], bin_size.dtype)(), axis, _BIN_RANK) * bin_size
            position += (sample + 0.5) * bin_size / count
            is_inside = (sample < count) & (position >= -1) & (position <= size)
            axis_taps = InterpolationFilter().compute_taps(clip(position, 0, size - 1))
            taps.append([tap.clamp_index(size).apply_mask(is_inside) for tap in axis_taps])
            masks.append(sample < count)
            counts.append(count)
        corners = gather_weighted_corners(image, [image_index], taps)
        if average:
            total = reduce(sum_values(corners), "add", _SAMPLE_AXES, keepdims=False)
            return total * (1 / maximum(counts[0] * counts[1], 1))
        return _reduce_masked_max(functools.reduce(maximum, corners), masks[0] & masks[1])

    return _map_regions(x, regions, images, bins, pool_region)


def roi_max_pool(x: Value, regions: Value, images: Value, bins: tuple[int, int], scale: float) -> Value:
    """Return the maximum of `x` in each of the `bins` of `regions` of `images`, with coordinates times `scale`.

    The edges of a region are inclusive, and are rounded after scaling.
    """

    def pool_region(image: Value, region: Value, image_index: Value) -> Value:
        indices, is_filled = [], []
        for axis, size in enumerate(x.shape[2:]):
            start, end = (round_half_away(edge * scale) for edge in _get_edges(region, axis))
            bin_size = maximum(end - start + 1, 1) / bins[axis]
            bin_index = align_to_axis(Iota(bins[axis], bin_size.dtype)(), axis, _BIN_RANK)
            first = cast(clip((bin_index * bin_size).apply("floor") + start, 0, size), INT32)
            stop = cast(clip(((bin_index + 1) * bin_size).apply("ceil") + start, 0, size), INT32)
            offsets = align_to_axis(Iota(_extract_max_count(stop - first), INT32)(), axis + 2, _BIN_RANK)
            # A smaller bin repeats its last pixel, which does not change the maximum.
            indices.append(maximum(minimum(first + offsets, stop - 1), 0))
            is_filled.append(first < stop)
        pooled = reduce(gather(image, [image_index, *indices]), "max", _SAMPLE_AXES, keepdims=False)
        return where(reshape(is_filled[0] & is_filled[1], (*bins, 1)), pooled, 0)

    return _map_regions(x, regions, images, bins, pool_region)
