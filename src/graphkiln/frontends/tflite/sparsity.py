"""Densification of sparse tensors. Each traversal level is dense or CSR, and an axis may be split into blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array, dims

#: By the schema's `SparseIndexVector` code.
_INDEX_VECTOR_CLASSES = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


def densify_tensor(elements: Array, shape: Sequence[int], sparsity: Any) -> Array:
    """Scatter `elements` into zeros of `shape`, at the indices that the table `sparsity` encodes."""
    level_count = sparsity.DimMetadataLength()
    if not len(shape) <= level_count <= 2 * len(shape) or not 0 <= math.prod(shape) <= dims.MAX_SIZE:
        raise GraphkilnError(f"sparse dim_metadata with {level_count} levels is invalid for shape {shape}")
    levels = [sparsity.DimMetadata(level) for level in range(level_count)]
    order = [sparsity.TraversalOrder(level) for level in range(level_count)]
    # The block axes follow the tensor's own axes, which then index whole blocks.
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in map(sparsity.BlockMap, range(level_count - len(shape))):
        block_size = levels[order.index(len(sizes))].DenseSize()
        sizes.append(block_size)
        strides.append(strides[axis])
        sizes[axis] //= block_size
        strides[axis] *= block_size
    if sorted(order) != list(range(level_count)) or math.prod(sizes) != math.prod(shape):
        raise GraphkilnError(f"sparse traversal_order={order} and blocked shape {sizes} do not match shape {shape}")

    offsets = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            # Every offset has a stored element or segment, so the file size bounds the offset count.
            if level.DenseSize() != sizes[axis] or len(offsets) * sizes[axis] > 8 * len(level._tab.Bytes):
                raise GraphkilnError(f"sparse dense_size={level.DenseSize()} does not match axis {axis} or its data")
            offsets = (offsets[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        lengths = np.diff(_read_index_vector(level.ArraySegmentsType(), level.ArraySegments()))
        indices = _read_index_vector(level.ArrayIndicesType(), level.ArrayIndices())
        if len(lengths) != len(offsets) or lengths.sum() != len(indices) or (lengths < 0).any():
            raise GraphkilnError(f"sparse array_segments must split {len(indices)} indices into {len(offsets)} rows")
        if (invalid := indices[(indices < 0) | (indices >= sizes[axis])]).size:
            raise GraphkilnError(f"sparse array_indices must be in [0, {sizes[axis]}), got {invalid[0]}")
        offsets = np.repeat(offsets, lengths) + indices * strides[axis]
    if len(elements) < len(offsets):
        raise GraphkilnError(f"sparsity indexes {len(offsets)} elements, but the buffer has {len(elements)}")
    dense = np.zeros(math.prod(shape), elements.dtype)
    dense[offsets] = elements[: len(offsets)]
    return dense.reshape(shape)


def _read_index_vector(type_code: int, table: Any) -> Array:
    vector = _INDEX_VECTOR_CLASSES[type_code]()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else (), np.int64)
