"""Sampling of an image at data-dependent positions: grid sampling and deformable convolution."""

from enum import Enum, auto

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, DType, Iota, Shape, ShapeGuards, Value, constant, dims
from graphkiln.ir.dtypes import INT32
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops import interpolation
from graphkiln.ops.arithmetic import cast, clip, maximum, upcast
from graphkiln.ops.creation import build_axis_iota
from graphkiln.ops.indexing import gather
from graphkiln.ops.interpolation import InterpolationFilter, Tap, gather_weighted_corners, sum_values
from graphkiln.ops.linear import matmul
from graphkiln.ops.pooling import Window
from graphkiln.ops.views import align_to_axis, move_axis, reshape, transpose, unsqueeze


class PaddingMode(Enum):
    """The values outside the image."""

    ZEROS = auto()
    NEAREST = auto()
    MIRROR = auto()


def grid_sample(
    x: Value, grid: Value, kernel: InterpolationFilter | None, padding_mode: PaddingMode, align_corners: bool
) -> Value:
    """Sample `x` at `grid` with the filter `kernel`, `padding_mode` and `align_corners`.

    `x` is ``(batch, channels, *spatial)`` and `grid` is ``(batch, *output_shape, axes)``. The coordinates range from -1
    to 1 and list the innermost axis first. A `kernel` of None takes the nearest element.
    """
    if x.rank < 3 or grid.rank != x.rank:
        raise ShapeError(f"the input and the grid must have the same rank of 3 or more, got {x} and {grid}")
    batch, _, *spatial = x.shape
    grid = upcast(ensure_shape(grid, (batch, *grid.shape[1:-1], len(spatial))))
    taps = []
    for axis, size in enumerate(spatial):
        coordinate = gather(grid, [constant(len(spatial) - 1 - axis)], -1)
        taps.append(_compute_grid_taps(coordinate, size, kernel, padding_mode, align_corners))
    image = move_axis(cast(x, interpolation.get_interpolation_dtype(x.dtype)), 1, -1)
    samples = sum_values(gather_weighted_corners(image, [build_axis_iota(batch, 0, grid.rank - 1)], taps))
    return cast(move_axis(samples, -1, 1), x.dtype)


def _compute_grid_taps(
    coordinate: Value, size: Dim, kernel: InterpolationFilter | None, padding_mode: PaddingMode, align_corners: bool
) -> list[Tap]:
    """Return the taps of `kernel` at `coordinate` on an axis of `size`, for `padding_mode` and `align_corners`.

    `coordinate` is normalized.
    """
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    extent = constant(span, coordinate.dtype)
    position = (coordinate + 1) * extent * 0.5 + low

    def reflect_position(value: Value) -> Value:
        period = maximum(extent, 1) * 2
        periods = ((value - low) / period).apply("round")
        return (value - low - periods * period).apply("abs") + low

    if kernel is None:
        taps = [Tap(cast(position.apply("round"), INT32), constant(1, position.dtype))]
    elif padding_mode is PaddingMode.MIRROR:
        taps = kernel.compute_taps(reflect_position(position))
    else:
        # An infinite position has no fractional part; beyond the filter's radius, all positions give the same result.
        taps = kernel.compute_taps(clip(position, -kernel.radius - 1, size + kernel.radius))
    if padding_mode is PaddingMode.MIRROR:
        taps = [Tap(cast(reflect_position(cast(tap.source_index, position.dtype)), INT32), tap.weight) for tap in taps]
    return [tap.apply_boundary(size, padding_mode is PaddingMode.ZEROS) for tap in taps]


def affine_grid(transform: Value, spatial: Shape, align_corners: bool) -> Value:
    """Return the sampling grid of shape `spatial` for the matrices `transform` and `align_corners`.

    `transform` is ``(batch, axes, axes + 1)``.
    """
    rank, batch = len(spatial), transform.shape[0]
    matrices = unsqueeze(upcast(ensure_shape(transform, (batch, rank, rank + 1))), range(1, rank + 1))
    grid = gather(matrices, [constant(rank)], -1)
    for axis, size in enumerate(spatial):
        coordinates = align_to_axis(_build_normalized_axis(size, matrices.dtype, align_corners), axis, rank + 1)
        grid += gather(matrices, [constant(rank - 1 - axis)], -1) * coordinates
    return cast(grid, transform.dtype)


def _build_normalized_axis(size: Dim, dtype: DType, align_corners: bool) -> Value:
    """Return the `dtype` coordinates from -1 to 1 of the elements of an axis of `size`, for `align_corners`."""
    doubled = Iota(size, dtype)() * 2
    return doubled / dims.maximum(size - 1, 1) - 1 if align_corners else (doubled + 1) / size - 1


def deformable_conv(
    x: Value, weight: Value, offsets: Value, mask: Value | None, window: Window, groups: int, offset_groups: int
) -> Value:
    """Convolve `x` with `weight` in `groups`, with `offsets` and `mask` in `offset_groups` on the taps of `window`.

    Each tap is shifted by `offsets` and scaled by `mask`.
    `offsets` is ``(batch, offset_groups * taps * axes, *output_shape)``, and `mask` lacks the factor ``axes``.
    """
    if min(groups, offset_groups) < 1:
        raise ShapeError(f"groups and offset_groups must be positive, got {groups} and {offset_groups}")
    batch, channels, *spatial = x.shape
    rank, taps, filters = len(spatial), dims.product(window.kernel_shape), weight.shape[0]
    output_shape = window.compute_output_shape(ShapeGuards(), spatial)

    def permute_by_tap(tensor: Value, components: int) -> Value:
        """Rearrange `tensor` so that its `components` per tap are the first axis.

        The result is ``(components, batch, *output_shape, *kernel_shape, offset_groups)``.
        """
        tensor = ensure_shape(upcast(tensor), (batch, offset_groups * taps * components, *output_shape))
        tensor = reshape(tensor, (batch, offset_groups, *window.kernel_shape, components, *output_shape))
        return transpose(tensor, (rank + 2, 0, *range(rank + 3, tensor.rank), *range(2, rank + 2), 1))

    shifts, axis_taps = permute_by_tap(offsets, rank), []
    for axis, size in enumerate(spatial):
        start = Iota(output_shape[axis])() * window.strides[axis] - window.before[axis]
        step = Iota(window.kernel_shape[axis])() * window.dilations[axis]
        regular = align_to_axis(start, axis, 2 * rank + 1) + align_to_axis(step, axis, rank + 1)
        position = gather(shifts, [constant(axis)]) + cast(regular, shifts.dtype)
        axis_taps.append([tap.apply_boundary(size, True) for tap in InterpolationFilter().compute_taps(position)])
    image = move_axis(reshape(upcast(x), (batch, offset_groups, channels // offset_groups, *spatial)), 2, -1)
    batch_indices = [build_axis_iota(batch, 0, 2 * rank + 2), Iota(offset_groups)()]
    columns = sum_values(gather_weighted_corners(image, batch_indices, axis_taps))
    if mask is not None:
        columns *= move_axis(permute_by_tap(mask, 1), 0, -1)
    pixels, depth = batch * dims.product(output_shape), channels // groups
    columns = transpose(reshape(columns, (pixels, taps, groups, depth)), (2, 0, 1, 3))
    weight = ensure_shape(upcast(weight), (filters, depth, *window.kernel_shape))
    weight = transpose(reshape(weight, (groups, filters // groups, depth, taps)), (0, 3, 2, 1))
    columns = reshape(columns, (groups, pixels, taps * depth))
    product = matmul(columns, reshape(weight, (groups, taps * depth, filters // groups)))
    return cast(move_axis(reshape(move_axis(product, 0, 1), (batch, *output_shape, filters)), -1, 1), x.dtype)
