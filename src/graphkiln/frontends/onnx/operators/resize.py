"""The Resize operator and its predecessor Upsample."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir import Dim, Value, constant, dims, try_fold_constant
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter
from graphkiln.ops.resize import Alignment, AxisResize, ResizeMethod, Rounding, resize, scale_axis_in_float32
from graphkiln.ops.views import normalize_axis

_CROP = "tf_crop_and_resize"
_ALIGNMENTS = {
    "half_pixel": Alignment.HALF_PIXEL,
    "half_pixel_symmetric": Alignment.HALF_PIXEL_SYMMETRIC,
    "pytorch_half_pixel": Alignment.PYTORCH_HALF_PIXEL,
    "align_corners": Alignment.CORNERS,
    "asymmetric": Alignment.ASYMMETRIC,
    "tf_half_pixel_for_nn": Alignment.TF_HALF_PIXEL,
    _CROP: Alignment.CORNERS,
}
_ROUNDINGS = {
    "round_prefer_floor": Rounding.HALF_DOWN,
    "round_prefer_ceil": Rounding.HALF_UP,
    "floor": Rounding.DOWN,
    "ceil": Rounding.UP,
}


def _check_length(operand: Value, name: str, count: int) -> None:
    if operand.rank != 1 or operands.resolve_length(operand, name) != count:
        raise ShapeError(f"{name} must have {count} elements, but has shape {dims.format_shape(operand.shape)}")


def _parse_scales(input_sizes: Sequence[Dim], scales: Value) -> list[AxisResize]:
    _check_length(scales, "scales", len(input_sizes))
    if (values := try_fold_constant(scales)) is not None and not (values > 0).all():
        raise ShapeError(f"scales must be positive, got {values.tolist()}")
    return [scale_axis_in_float32(size, gather(scales, [constant(index)])) for index, size in enumerate(input_sizes)]


def _parse_sizes(input_sizes: Sequence[Dim], sizes: Value, policy: str) -> list[AxisResize]:
    """Return the resize target of each dimension in `input_sizes` for `sizes`, under the aspect ratio `policy`."""
    _check_length(sizes, "sizes", len(input_sizes))
    ratios = list(zip(operands.convert_to_dims(sizes, "sizes"), input_sizes, strict=True))
    sign = operands.parse_enum("keep_aspect_ratio_policy", policy, {"stretch": 0, "not_larger": 1, "not_smaller": -1})
    if not sign:
        return [AxisResize(new_size, new_size, size) for new_size, size in ratios]
    numerator, denominator = ratios[0]
    for new_size, size in ratios[1:]:
        is_tighter = dims.is_less(sign * new_size * denominator, sign * numerator * size)
        numerator = dims.select(is_tighter, new_size, numerator)
        denominator = dims.select(is_tighter, size, denominator)
    rounded = (dims.floordiv(2 * size * numerator + denominator, 2 * denominator) for size in input_sizes)
    return [AxisResize(size, numerator, denominator) for size in rounded]


def _apply_roi(targets: Sequence[AxisResize], roi: Value | None) -> list[AxisResize]:
    """Return `targets` with the crop windows from `roi`, which holds all starts and then all ends."""
    if roi is None or roi.size == 0:
        raise GraphkilnError(f"coordinate_transformation_mode={_CROP!r} requires a non-empty roi, got {roi}")
    _check_length(roi, "roi", 2 * len(targets))
    cropped = []
    for index, target in enumerate(targets):
        start, end = (gather(roi, [constant(offset)]) for offset in (index, index + len(targets)))
        is_uncropped = try_fold_constant(start) == 0 and try_fold_constant(end) == 1
        cropped.append(target if is_uncropped and target.integer_factor == 1 else replace(target, crop=(start, end)))
    return cropped


@operator("Resize", since=11)
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    input_sizes = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.size != 0:
        targets = _parse_sizes(input_sizes, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        targets = _parse_scales(input_sizes, scales)
    else:
        raise GraphkilnError(f"either scales or sizes must be non-empty, got {scales=} and {sizes=}")
    if coordinate_transformation_mode == _CROP:
        targets = _apply_roi(targets, roi)
    rounding = operands.parse_enum("nearest_mode", nearest_mode, _ROUNDINGS)
    linear, cubic = InterpolationFilter(), InterpolationFilter(cubic_coeff_a)
    filters: dict[str, InterpolationFilter | Rounding] = {"nearest": rounding, "linear": linear, "cubic": cubic}
    interpolation = operands.parse_enum("mode", mode, filters)
    alignment = operands.parse_enum("coordinate_transformation_mode", coordinate_transformation_mode, _ALIGNMENTS)
    method = ResizeMethod(interpolation, alignment, bool(antialias), bool(exclude_outside), extrapolation_value)
    return resize(x, dict(zip(axes, targets, strict=True)), method)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    factors = scales if isinstance(scales, Value) else constant(list(scales), FLOAT32)
    linear = InterpolationFilter()
    filters: dict[str, Any] = {"nearest": Rounding.BY_DIRECTION, "linear": linear, "bilinear": linear}
    method = ResizeMethod(operands.parse_enum("mode", mode, filters), Alignment.ASYMMETRIC)
    return resize(x, dict(enumerate(_parse_scales(x.shape, factors))), method)
