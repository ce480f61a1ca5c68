"""Operators with TensorFlow's semantics, which TFLite and MindSpore share."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.errors import ShapeError
from graphkiln.frontends.common.operands import convert_to_dim
from graphkiln.frontends.common.registry import NodeContext
from graphkiln.ir import Dim, Shape, Value, dims, dtypes
from graphkiln.ir.movement import ensure_shape
from graphkiln.ops import arithmetic, creation, indexing, sorting, views
from graphkiln.ops.arithmetic import where
from graphkiln.ops.pooling import Window
from graphkiln.ops.resize import Alignment
from graphkiln.ops.transposed_conv import compute_uncropped_size


def floor_div(a: Value, b: Value) -> Value:
    return (a / b).apply("floor") if dtypes.is_float(a.dtype) else arithmetic.floor_divide(a, b)


def square(x: Value) -> Value:
    return x * x


def squared_difference(a: Value, b: Value) -> Value:
    return square(a - b)


def one_hot(indices: Value, depth: Value, on_value: Value, off_value: Value, axis: int) -> Value:
    mask = creation.one_hot(indices, convert_to_dim(depth, "depth"), axis)
    return where(mask, views.reshape(on_value, ()), views.reshape(off_value, ()))


def gather(x: Value, indices: Value, axis: int, batch_dims: int, node: NodeContext) -> Value:
    """Gather `indices` along `axis` of `x` for `node`. Both operands share their first `batch_dims` axes."""
    axis, batch_rank = views.normalize_axis(axis, x.rank), batch_dims + indices.rank * (batch_dims < 0)
    if not batch_rank:
        return indexing.take(x, indices, axis, node.guards)
    if not 0 < batch_rank <= min(axis, indices.rank):
        raise ShapeError(f"batch_dims={batch_dims} is out of range for axis={axis} and indices of rank {indices.rank}")
    indices = ensure_shape(indices, (*x.shape[:batch_rank], *indices.shape[batch_rank:]))
    indices = views.unsqueeze(indices, range(batch_rank, axis))
    return indexing.gather(x, [*(creation.build_axis_iota(x.shape[n], n, indices.rank) for n in range(axis)), indices])


def gather_nd(x: Value, indices: Value) -> Value:
    return indexing.gather(x, indexing.split_coordinates(indices))


def nonzero(x: Value) -> Value:
    """Return the coordinates of the nonzero elements of `x`, one row per element."""
    return views.transpose(sorting.nonzero(x), (1, 0))


def reverse_sequence(x: Value, lengths: Value, seq_dim: int, batch_dim: int) -> Value:
    batch_axis, time_axis = views.normalize_axis(batch_dim, x.rank), views.normalize_axis(seq_dim, x.rank)
    return indexing.gather(x, indexing.index_reversed_prefixes(x.shape, lengths, batch_axis, time_axis))


def unstack(x: Value, axis: int, count: int, node: NodeContext) -> list[Value]:
    return [views.squeeze(part, [axis]) for part in views.split_axis(x, axis, [1] * count, node.guards)]


def split_by_sizes(x: Value, sizes: Sequence[Dim], axis: int, node: NodeContext) -> list[Value]:
    """Split `x` along `axis` into parts of `sizes` for `node`. An entry of -1 takes the remaining elements."""
    remainder = x.shape[axis] - dims.sum_dims(dims.maximum(size, 0) for size in sizes)
    return views.split_axis(x, axis, [dims.select(dims.is_equal(n, -1), remainder, n) for n in sizes], node.guards)


def slice_by_size(x: Value, axis: int, begin: Dim, size: Dim, node: NodeContext) -> Value:
    """Slice `size` elements from `begin` along `axis` of `x` for `node`. A `size` of -1 extends to the end."""
    dim = x.shape[views.normalize_axis(axis, x.rank)]
    size = node.simplify(dims.select(dims.is_equal(size, -1), dim - begin, size))
    node.guards.require_at_least(begin, 0, "slice begin must be non-negative, got {}", begin)
    node.guards.require_at_least(dim, begin + size, "slice end {} exceeds the dimension {}", begin + size, dim)
    return views.narrow(x, axis, begin, size)


def compute_uncropped_shape(window: Window, input_dims: Shape) -> list[Dim]:
    """Return the spatial output shape of a transposed convolution of `input_dims` by `window`, before cropping."""
    axes = zip(input_dims, window.kernel_shape, window.strides, window.dilations, strict=True)
    return [compute_uncropped_size(*axis) for axis in axes]


def crop_window(window: Window, input_dims: Shape, output_dims: Sequence[Dim]) -> Window:
    """Set the trailing padding of `window` so that a transposed convolution maps `input_dims` to `output_dims`."""
    axes = zip(compute_uncropped_shape(window, input_dims), window.before, output_dims, strict=True)
    return replace(window, after=tuple(uncropped - before - dim for uncropped, before, dim in axes))


def get_resize_alignment(align_corners: bool, half_pixel_centers: bool) -> Alignment:
    """Return the coordinate transformation for the flags `align_corners` and `half_pixel_centers`."""
    return Alignment.CORNERS if align_corners else Alignment.HALF_PIXEL if half_pixel_centers else Alignment.ASYMMETRIC
