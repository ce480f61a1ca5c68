"""Operations that only rearrange elements. They have no run-time cost unless their result must be materialized."""

from collections.abc import Callable, Iterable, Sequence

from graphkiln.errors import ShapeError
from graphkiln.ir import Concat, Dim, Operand, Pad, Reindex, Reshape, ShapeGuards, Value, dims
from graphkiln.ir.linear import count_windows
from graphkiln.ir.value import broadcast_to, convert_to_value


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` of a tensor of `rank` as a non-negative index. Raise `ShapeError` if it is out of range."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Return `axes` of a tensor of `rank`: non-negative, distinct and sorted."""
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))


def multiply_nonzero_dims(shape: Iterable[Dim]) -> Dim:
    """Return the product of the nonzero dimensions of `shape`."""
    return dims.product(dims.maximum(size, 1) for size in shape)


def _infer_missing_dim(x: Value, others: Sequence[Dim]) -> Dim:
    """Return the dimension that -1 stands for in a reshape of `x` whose other dimensions are `others`.

    If one of those is 0, any value would fit. ONNX Runtime and LiteRT then ignore the zeros of both shapes.
    """
    divisor = dims.product(others)
    is_divisible = divisor != 0 and dims.is_multiple(dims.get_nominal_dim(x.size), dims.get_nominal_dim(divisor))
    if is_divisible or dims.is_never_equal(divisor, 0) or not all(isinstance(n, int | dims.Symbol) for n in others):
        return dims.floordiv(x.size, divisor)
    dividend = x.size + dims.is_equal(divisor, 0) * multiply_nonzero_dims(x.shape)
    return dims.floordiv(dividend, multiply_nonzero_dims(others))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """Reshape `x` to `shape`. One dimension may be -1, to be inferred."""
    if -1 in shape:
        inferred = _infer_missing_dim(x, [size for size in shape if size != -1])
        axis = list(shape).index(-1)
        shape = (*shape[:axis], inferred, *shape[axis + 1 :])
    return x if tuple(shape) == x.shape else Reshape(tuple(shape))(x)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Insert dimensions of 1 into `x` at `axes` of the result."""
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.rank + len(axes)):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """Remove `axes` of `x`, which must have size 1."""
    dropped, guards = normalize_axes(axes, x.rank), ShapeGuards()
    for axis in dropped:
        guards.require_equal(x.shape[axis], 1, "a squeezed dimension must be 1, got {}", x.shape[axis])
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)
    return Reshape(shape)(x, guards=guards) if dropped else x


def align_to_axis(x: Value, axis: int, rank: int) -> Value:
    """Reshape `x` so that its axes start at `axis` when it broadcasts against a tensor of `rank`."""
    return reshape(x, (*x.shape, *[1] * (rank - normalize_axis(axis, rank) - x.rank)))


def transpose(x: Value, order: Sequence[int]) -> Value:
    """Permute the axes of `x` into `order`."""
    order = [normalize_axis(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"order={order} is not a permutation of {x.rank} axes")
    if order == sorted(order):
        return x
    return Reindex(tuple(x.shape[axis] for axis in order), tuple(order), (1,) * x.rank, (0,) * x.rank)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    """Move the axis `source` of `x` to `destination`, keeping the order of the others."""
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """Return `count` elements of `x` along `axis`, from `start` by `step`.

    The caller must keep them in range; `slice_axis` clamps its bounds instead.
    """
    axis = normalize_axis(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    steps: list[Dim] = [1] * x.rank
    starts: list[Dim] = [0] * x.rank
    shape = list(x.shape)
    shape[axis], steps[axis], starts[axis] = count, step, start
    return Reindex(tuple(shape), tuple(range(x.rank)), tuple(steps), tuple(starts))(x)


def slice_axis(
    x: Value,
    axis: int,
    start: Dim | None,
    stop: Dim | None,
    step: int = 1,
    simplify: Callable[[Dim], Dim] = lambda dim: dim,
) -> Value:
    """Slice `x` along `axis` from `start` to `stop` by `step` as Python does; apply `simplify` to start and length."""
    if step == 0:
        raise ShapeError("the step of a slice must be nonzero, got 0")
    size = x.shape[normalize_axis(axis, x.rank)]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def resolve_bound(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        if step > 0 and (index in (0, size) or (isinstance(index, int) and index >= dims.MAX_SIZE)):
            return 0 if index == 0 else size
        from_end, from_start = dims.maximum(index + size, low), dims.minimum(index, high)
        return dims.select(dims.is_less(index, 0), from_end, from_start)

    first, last = resolve_bound(start, low if step > 0 else high), resolve_bound(stop, high if step > 0 else low)
    step = max(-dims.MAX_SIZE, min(step, dims.MAX_SIZE))  # a larger step selects the same single element
    distance = last - first if step > 0 else first - last
    if step < 0 or (first != 0 and last != size):  # otherwise the bounds cannot cross
        distance = dims.maximum(distance, 0)
    if step > 0 and last == size and isinstance(start, int) and start < 0:
        distance = dims.minimum(-start, size)  # the same value, in a form with tight interval bounds
    return narrow(x, axis, simplify(first), simplify(dims.ceildiv(distance, abs(step))), step)


def flip(x: Value, axes: Iterable[int]) -> Value:
    """Reverse `x` along `axes`."""
    for axis in axes:
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def repeat(x: Value, axis: int, times: Dim) -> Value:
    """Replace each element of `x` along `axis` by `times` consecutive copies."""
    axis = normalize_axis(axis, x.rank)
    if times == 1:
        return x
    head, size, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return reshape(broadcast_to(unsqueeze(x, [axis + 1]), (*head, size, times, *tail)), (*head, size * times, *tail))


def tile(x: Value, counts: Sequence[Dim]) -> Value:
    """Repeat the whole of `x` along each axis by its entry of `counts`."""
    if len(counts) != x.rank:
        raise ShapeError(f"counts must have {x.rank} entries, one per axis, got {len(counts)}")
    source_shape: list[Dim] = []
    tiled_shape: list[Dim] = []
    for count, size in zip(counts, x.shape, strict=True):
        source_shape += [size] if count == 1 else [1, size]
        tiled_shape += [size] if count == 1 else [count, size]
    tiled = broadcast_to(reshape(x, source_shape), tiled_shape)
    return reshape(tiled, [count * size for count, size in zip(counts, x.shape, strict=True)])


def split_axis(x: Value, axis: int, lengths: Sequence[Dim], guards: ShapeGuards) -> list[Value]:
    """Split `x` along `axis` into parts of `lengths`, adding to `guards` that those cover the axis."""
    size = x.shape[normalize_axis(axis, x.rank)]
    guards.require_equal(dims.sum_dims(lengths), size, "the split lengths sum to {}, but the axis has size {}")
    return [narrow(x, axis, dims.sum_dims(lengths[:index]), count) for index, count in enumerate(lengths)]


def sliding_windows(x: Value, window: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """Return the view of `window` sliding over the last axes of `x` with `strides` and `dilations`.

    Its shape is ``(..., *output_shape, *window)``.
    """
    batch_rank, guards = x.rank - len(window), ShapeGuards()
    spatial_axes = zip(x.shape[batch_rank:], window, strides, dilations, strict=True)
    shape = (*x.shape[:batch_rank], *(count_windows(guards, *axis) for axis in spatial_axes), *window)
    axes = (*range(x.rank), *range(batch_rank, x.rank))
    return Reindex(shape, axes, (*[1] * batch_rank, *strides, *dilations), (0,) * x.rank)(x, guards=guards)


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Value:
    """Pad the last axes of `x` by `before` and `after` with the scalar `fill`. A negative amount crops."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    zeros = (0,) * (x.rank - len(before))
    return Pad((*zeros, *before), (*zeros, *after))(x, reshape(convert_to_value(fill, x.dtype), ()))


def concat(tensors: Sequence[Value], axis: int) -> Value:
    """Concatenate `tensors` along `axis`."""
    return Concat(normalize_axis(axis, tensors[0].rank))(*tensors)


def stack(tensors: Sequence[Value], axis: int) -> Value:
    """Stack `tensors` along a new `axis`."""
    return concat([unsqueeze(x, [axis]) for x in tensors], axis)
