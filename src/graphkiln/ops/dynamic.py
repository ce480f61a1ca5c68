"""Operations whose shapes, axes or slice bounds are tensors that are known only at run time.

Each computes dimensions in small int64 tensors and binds them to unbacked symbols. Every result has a static rank.
"""

from collections.abc import Callable, Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Dim, Iota, Scan, Sort, Value, constant, dims
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ops.arithmetic import cast, clip, equal, maximum, where
from graphkiln.ops.control import extract_dim
from graphkiln.ops.creation import full
from graphkiln.ops.indexing import gather, scatter
from graphkiln.ops.reductions import reduce
from graphkiln.ops.views import multiply_nonzero_dims, narrow, reshape


def get_element(vector: Value, index: int) -> Value:
    """Return element `index` of `vector` as a scalar."""
    return reshape(narrow(vector, 0, index, 1), ())


def _extract_dims(vector: Value) -> list[Dim]:
    return [extract_dim(get_element(vector, index)) for index in range(int(vector.size))]


def scatter_to_axes(values: Value, axes: Value, defaults: Value) -> Value:
    """Return the vector `defaults`, which has one entry per axis, with `values` at the indices `axes`."""
    return scatter(defaults, reshape(cast(values, defaults.dtype), (-1,)), [reshape(axes, (-1,))])


def _build_axis_mask(axes: Value, rank: int) -> Value:
    return scatter_to_axes(full([axes.size], True, BOOL), axes, full([rank], False, BOOL))


def dynamic_reshape(x: Value, shape: Value, static_shape: Sequence[Dim | None]) -> Value:
    """Reshape `x` to the tensor `shape`, whose foldable elements are in `static_shape`. A -1 is inferred."""
    requested = reshape(cast(shape, INT64), (-1,))
    if None in static_shape and -1 not in static_shape:
        is_inferred = equal(requested, -1)
        factors = where(is_inferred, 1, requested)
        has_zero = equal(reduce(factors, "mul", [0]), 0)
        count = where(has_zero, constant(multiply_nonzero_dims(x.shape)), constant(x.size))
        requested = where(is_inferred, count / reduce(where(equal(factors, 0), 1, factors), "mul", [0]), requested)
    sizes = [extract_dim(get_element(requested, axis)) if n is None else n for axis, n in enumerate(static_shape)]
    return reshape(x, sizes)


def compact_shape(shape: Sequence[Dim], is_dropped: Value, rank: int) -> list[Dim]:
    """Return the first `rank` dimensions of `shape` for which the vector `is_dropped` is false."""
    kept = Sort(rank, descending=False)(cast(is_dropped, INT64))
    return _extract_dims(gather(constant(shape, INT64), [kept]))


def dynamic_squeeze(x: Value, axes: Value) -> Value:
    """Remove the axes of `x` that the tensor `axes` lists."""
    if (rank := x.rank - int(axes.size)) < 0:
        raise ShapeError(f"cannot squeeze {axes.size} axes of a tensor of rank {x.rank}")
    return reshape(x, compact_shape(x.shape, _build_axis_mask(axes, x.rank), rank))


def dynamic_unsqueeze(x: Value, axes: Value) -> Value:
    """Insert dimensions of 1 into `x` at the result axes that the tensor `axes` lists."""
    is_new = _build_axis_mask(axes, x.rank + int(axes.size))
    sources = where(is_new, 0, Scan("add", 0)(cast(~is_new, INT64)))
    return reshape(x, _extract_dims(gather(constant((1, *x.shape), INT64), [sources])))


def dynamic_reduce(x: Value, axes: Value, keepdims: bool, reduction: Callable[[Value, Sequence[int]], Value]) -> Value:
    """Apply `reduction` to `x` over the tensor `axes`. With `keepdims`, those axes are kept with size 1.

    Each axis is split into a kept and a reduced axis, one of which has size 1, so that the reduced axes are static.
    """
    is_reduced, shape = _build_axis_mask(axes, x.rank), constant(x.shape, INT64)
    kept_sizes, reduced_sizes = _extract_dims(where(is_reduced, 1, shape)), _extract_dims(where(is_reduced, shape, 1))
    split = reshape(x, [size for pair in zip(kept_sizes, reduced_sizes, strict=True) for size in pair])
    result = reduction(split, range(1, split.rank, 2))
    return result if keepdims else dynamic_squeeze(result, axes)


def flatten_around_axis(x: Value, axis: Value) -> Value:
    """Reshape `x` to rank 3: the axes before the scalar tensor `axis`, that axis, and the axes after it."""
    shape, all_axes = constant(x.shape, INT64), Iota(x.rank)()
    axis = gather(all_axes, [reshape(axis, ())])
    parts = (all_axes < axis, equal(all_axes, axis), all_axes > axis)
    return reshape(x, [extract_dim(reduce(where(part, shape, 1), "mul", [0])) for part in parts])


def dynamic_slice(x: Value, axis: int, start: Value, stop: Value, step: Value, max_count: int = dims.MAX_SIZE) -> Value:
    """Slice at most `max_count` elements of `x` along `axis` by the int64 scalars `start`, `stop` and `step`.

    Negative bounds count from the end, and both are clamped to the axis. `max_count` is an upper bound of the result's
    length that the caller has proved.
    """
    size = x.shape[axis]
    max_size = min(dims.get_bounds(size)[1], dims.MAX_SIZE)
    start, stop = (where(bound < 0, bound + size, bound) for bound in (start, stop))
    step = clip(step, -dims.MAX_SIZE, dims.MAX_SIZE)  # a larger step selects the same single element
    is_reversed = cast(step < 0, INT64)
    start, stop = clip(start, 0, size - is_reversed), clip(stop, -is_reversed, size - is_reversed)
    stride = extract_dim(step.apply("abs"), "step", low=1)
    count = (maximum(where(step < 0, start - stop, stop - start), 0) + (stride - 1)) / stride
    first = extract_dim(maximum(start, 0), "start", high=max_size)
    length = extract_dim(count, "slice", high=min(max_size, max_count))
    return narrow(x, axis, first, length, extract_dim(step, "step", low=-dims.MAX_SIZE))
