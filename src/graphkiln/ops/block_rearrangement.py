"""Rearrangement of the spatial blocks of ``(batch, channels, *spatial)`` into the channel or batch axis, and back."""

from collections.abc import Sequence

from graphkiln.ir import Value, dims
from graphkiln.ops.views import reshape, transpose


def _get_depth_permutation(channels_outermost: bool) -> tuple[int, ...]:
    """Return the axis order of the depth layout: CRD if `channels_outermost`, else DCR.

    It permutes (batch, channel, row, block row, column, block column).
    """
    return (0, 1, 3, 5, 2, 4) if channels_outermost else (0, 3, 5, 1, 2, 4)


def space_to_depth(x: Value, size: int, channels_outermost: bool = False) -> Value:
    """Move blocks of `size` by `size` pixels of `x` into channels, in CRD order if `channels_outermost`, else DCR."""
    batch, channels, height, width = x.shape
    rows, columns = height // size, width // size
    blocks = reshape(x, (batch, channels, rows, size, columns, size))
    stacked = transpose(blocks, _get_depth_permutation(channels_outermost))
    return reshape(stacked, (batch, channels * size**2, rows, columns))


def depth_to_space(x: Value, size: int, channels_outermost: bool = False) -> Value:
    """Invert `space_to_depth` of `x` with the same `size` and `channels_outermost`."""
    batch, depth, rows, columns = x.shape
    channels, order = depth // size**2, _get_depth_permutation(channels_outermost)
    blocks = (batch, channels, rows, size, columns, size)
    unstacked = transpose(reshape(x, [blocks[axis] for axis in order]), [order.index(axis) for axis in range(6)])
    return reshape(unstacked, (batch, channels, rows * size, columns * size))


def space_to_batch(x: Value, block: Sequence[int]) -> Value:
    """Split `x` into blocks of shape `block`, and make the index within a block the outermost part of the batch."""
    batch, channels, *spatial_shape = x.shape
    counts = [size // step for size, step in zip(spatial_shape, block, strict=True)]
    split = reshape(x, (batch, channels, *(size for pair in zip(counts, block, strict=True) for size in pair)))
    permuted = transpose(split, (*range(3, split.rank, 2), 0, 1, *range(2, split.rank, 2)))
    return reshape(permuted, (batch * dims.product(block), channels, *counts))


def batch_to_space(x: Value, block: Sequence[int]) -> Value:
    """Invert `space_to_batch` of `x` with the same `block`."""
    _, channels, *counts = x.shape
    batch, rank = x.shape[0] // dims.product(block), len(block)
    interleaved = (axis for index in range(rank) for axis in (rank + 2 + index, index))
    permuted = transpose(reshape(x, (*block, batch, channels, *counts)), (rank, rank + 1, *interleaved))
    return reshape(permuted, (batch, channels, *(count * step for count, step in zip(counts, block, strict=True))))
