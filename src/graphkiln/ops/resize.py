"""Separable resizing, one axis at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction

import numpy as np

from graphkiln.ir import Dim, Iota, Value, constant, dims, dtypes, try_fold_constant
from graphkiln.ir.dtypes import FLOAT64, INT32
from graphkiln.ops.arithmetic import cast, clip, maximum, where
from graphkiln.ops.control import extract_dim
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter, Tap, get_interpolation_dtype, sum_values
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import align_to_axis, repeat, unsqueeze

#: A scale is read as a fraction with at most this denominator if that rounds to the same float32.
_MAX_SCALE_DENOMINATOR = 4096
#: A scale that is a multiple of the reciprocal of this gives exact float32 products with dimensions.
_EXACT_DENOMINATOR = 16


class Alignment(Enum):
    """The coordinate transformation from output to input elements."""

    #: Pixels are unit cells, and the outer edges of the first pixels coincide.
    HALF_PIXEL = auto()
    #: Like `HALF_PIXEL`, but an output of size 1 is the first input element.
    PYTORCH_HALF_PIXEL = auto()
    #: Like `HALF_PIXEL`, but the rounding error of the output size is split between both ends.
    HALF_PIXEL_SYMMETRIC = auto()
    #: The first elements coincide.
    ASYMMETRIC = auto()
    #: Like `ASYMMETRIC`, shifted by half an output element.
    TF_HALF_PIXEL = auto()
    #: The first elements coincide, and so do the last.
    CORNERS = auto()


class Rounding(Enum):
    """The rounding mode that selects the nearest neighbor."""

    HALF_DOWN = auto()
    HALF_UP = auto()
    DOWN = auto()
    UP = auto()
    #: Down when upsampling, and up when downsampling.
    BY_DIRECTION = auto()


@dataclass(frozen=True)
class AxisResize:
    """The output `size` of one axis, and its scale as the fraction ``scale_numerator / scale_denominator``."""

    size: Dim
    scale_numerator: Dim | Value
    scale_denominator: Dim = 1
    #: The region of interest, as two scalars from 0 to 1. It overrides the alignment.
    crop: tuple[Value, Value] | None = None

    @property
    def integer_factor(self) -> int | None:
        """The scale if it is a static positive integer and there is no crop, or else None."""
        if isinstance(self.scale_numerator, Value) or self.crop is not None:
            return None
        factor = dims.floordiv(self.scale_numerator, self.scale_denominator)
        is_exact = factor * self.scale_denominator == self.scale_numerator
        return factor if isinstance(factor, int) and factor > 0 and is_exact else None


@dataclass(frozen=True)
class ResizeMethod:
    """The resize options that apply to all axes."""

    #: The interpolation filter, or the rounding mode of nearest-neighbor resizing.
    filter: InterpolationFilter | Rounding
    alignment: Alignment = Alignment.HALF_PIXEL
    #: Whether to stretch the filter when downsampling.
    antialias: bool = False
    #: Whether taps outside the input get weight 0 instead of being clamped to the edge.
    exclude_outside: bool = False
    #: The extrapolation value for the part of a crop that is outside the input.
    fill: float = 0.0


def scale_axis(size: Dim, scale: Value) -> AxisResize:
    """Return the resize of an axis of `size` by the float32 scalar `scale`. The output size is rounded down."""
    array = try_fold_constant(scale)
    if array is None or not 0 < array < np.inf:
        return AxisResize(_extract_scaled_size(size, scale), scale)
    # A scale of 0.7 means 7/10; the float32 just below it would lose an element.
    ratio = Fraction(float(array)).limit_denominator(_MAX_SCALE_DENOMINATOR)
    if np.float32(float(ratio)) != array:
        ratio = Fraction(float(array))
    return AxisResize(size * ratio.numerator // ratio.denominator, ratio.numerator, ratio.denominator)


def scale_axis_in_float32(size: Dim, scale: Value) -> AxisResize:
    """Return `scale_axis` of `size` and `scale`, with their product first rounded to float32 as in ONNX Runtime."""
    target, array = scale_axis(size, scale), try_fold_constant(scale)
    if array is None or float(array * _EXACT_DENOMINATOR).is_integer():
        return target
    return replace(target, size=_extract_scaled_size(size, scale))


def _extract_scaled_size(size: Dim, scale: Value) -> Dim:
    return extract_dim(cast((scale * size).apply("floor"), dtypes.INT64), "resized")


def resize(x: Value, targets: Mapping[int, AxisResize], method: ResizeMethod) -> Value:
    """Resize the axes of `x` that are keys of `targets` by `method`."""
    changed = {axis: target for axis, target in targets.items() if target.integer_factor != 1}
    if not changed:
        return x
    is_interpolated = isinstance(method.filter, InterpolationFilter)
    result = cast(x, get_interpolation_dtype(x.dtype)) if is_interpolated else x
    extrapolation_masks = []
    # The gather along the last axis is the slowest, so it runs when the tensor is smallest.
    is_downsampled = all(dims.is_always_le(target.size, x.shape[axis]) for axis, target in changed.items())
    for axis in sorted(changed, reverse=not (is_downsampled or method.antialias)):
        size, target = x.shape[axis], changed[axis]
        if target.integer_factor and _is_repetition(method, target.integer_factor):
            result = repeat(result, axis, target.integer_factor)
            continue
        position = _compute_source_positions(size, target, method.alignment)
        result = _resample_axis(result, axis, position, target, method)
        if target.crop is not None:
            extrapolation_masks.append(align_to_axis((position < 0) | (position > size - 1), axis, x.rank))
    for mask in extrapolation_masks:
        result = where(mask, method.fill, result)
    return cast(result.apply("round") if is_interpolated and not dtypes.is_float(x.dtype) else result, x.dtype)


def _is_repetition(method: ResizeMethod, factor: int) -> bool:
    """Return whether upsampling by `factor` with `method` only repeats each input element."""
    if method.alignment in (Alignment.ASYMMETRIC, Alignment.TF_HALF_PIXEL):
        is_doubling = method.filter is Rounding.HALF_DOWN and factor == 2 and method.alignment is Alignment.ASYMMETRIC
        return is_doubling or method.filter in (Rounding.DOWN, Rounding.BY_DIRECTION)
    return method.alignment is not Alignment.CORNERS and method.filter in (Rounding.HALF_DOWN, Rounding.HALF_UP)


def _cast_to_float64(number: Dim | Value) -> Value:
    return cast(number, FLOAT64) if isinstance(number, Value) else constant(number, FLOAT64)


def _compute_source_positions(size: Dim, target: AxisResize, alignment: Alignment) -> Value:
    """Return the coordinate in an input axis of `size` of each output element of `target`, for `alignment`.

    It multiplies before it divides, in float64, so that integer and half-integer coordinates are exact.
    """
    index, last, steps = Iota(target.size, FLOAT64)(), _cast_to_float64(size - 1), _cast_to_float64(target.size - 1)
    if target.crop is not None:
        start, end = map(_cast_to_float64, target.crop)
        return where(steps > 0, start * last + index * (end - start) * last / steps, (start + end) * last * 0.5)
    if alignment is Alignment.CORNERS:
        return index * last / maximum(steps, 1)

    def divide_by_scale(coordinate: Value) -> Value:
        return coordinate * _cast_to_float64(target.scale_denominator) / _cast_to_float64(target.scale_numerator)

    if alignment is Alignment.ASYMMETRIC:
        return divide_by_scale(index)
    center = divide_by_scale(index + 0.5)
    if alignment is Alignment.TF_HALF_PIXEL:
        return center
    if alignment is Alignment.HALF_PIXEL_SYMMETRIC:
        return center - 0.5 + (_cast_to_float64(size) - divide_by_scale(_cast_to_float64(target.size))) * 0.5
    return where(steps > 0, center - 0.5, 0) if alignment is Alignment.PYTORCH_HALF_PIXEL else center - 0.5


def _round_positions(position: Value, rounding: Rounding, stride: Value) -> Value:
    """Round `position` to integers by `rounding`. `stride` is the input distance between output elements."""
    if rounding is Rounding.BY_DIRECTION:
        return where(stride > 1, position.apply("ceil"), position.apply("floor"))
    if rounding in (Rounding.DOWN, Rounding.UP):
        return position.apply("floor" if rounding is Rounding.DOWN else "ceil")
    return (position - 0.5).apply("ceil") if rounding is Rounding.HALF_DOWN else (position + 0.5).apply("floor")


def _resample_axis(x: Value, axis: int, position: Value, target: AxisResize, method: ResizeMethod) -> Value:
    """Resample `x` along `axis` to `target` at the input coordinates `position`, by `method`."""
    size, numerator, denominator = x.shape[axis], target.scale_numerator, target.scale_denominator
    stride = _cast_to_float64(denominator) / _cast_to_float64(numerator)
    if isinstance(method.filter, Rounding):
        nearest = _round_positions(position, method.filter, stride)
        return gather(x, [clip(cast(nearest, INT32), 0, size - 1)], axis)
    is_upsampled = not isinstance(numerator, Value) and dims.is_always_le(denominator, numerator)
    if method.antialias and not is_upsampled:
        return _resample_antialiased(x, axis, position, maximum(stride, 1), method)
    taps = [tap.apply_boundary(size, method.exclude_outside) for tap in method.filter.compute_taps(position)]
    if method.exclude_outside:
        weight_sum = sum_values(tap.weight for tap in taps)
        taps = [Tap(tap.source_index, tap.weight / weight_sum) for tap in taps]
    return sum_values(
        gather(x, [tap.source_index], axis) * align_to_axis(cast(tap.weight, x.dtype), axis, x.rank) for tap in taps
    )


def _resample_antialiased(x: Value, axis: int, position: Value, stretch: Value, method: ResizeMethod) -> Value:
    """Sample `x` along `axis` at `position`, with the filter of `method` stretched by the factor `stretch`.

    The number of taps depends on the scale, so they form an axis and are summed by a reduction.
    """
    assert isinstance(method.filter, InterpolationFilter)
    # Only for an empty result can the filter be much wider than the axis.
    stretch = where(_cast_to_float64(position.size) > 0, stretch, 1)
    radius = extract_dim(cast((stretch * method.filter.radius).apply("ceil"), dtypes.INT64), "radius", 1)
    position = unsqueeze(position, [1])
    indices = position.apply("floor") + (Iota(2 * radius, FLOAT64)() - (radius - 1))
    tap = Tap(cast(indices, INT32), method.filter.compute_weight((indices - position) / stretch))
    tap = tap.apply_boundary(x.shape[axis], method.exclude_outside)
    weights = cast(tap.weight / reduce(tap.weight, "add", [1]), x.dtype)
    terms = gather(x, [tap.source_index], axis) * align_to_axis(weights, axis, x.rank + 1)
    return reduce(terms, "add", [axis + 1], keepdims=False)
