"""The primitives whose indices are tensors: gather and scatter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.ir import dtypes, scalars
from graphkiln.ir.dims import Shape
from graphkiln.ir.dtypes import Array
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, infer_common_shape

INDEX_OUT_OF_RANGE_MESSAGE = "index {} is out of range for an axis of size {}"


def _infer_indexed_shape(guards: ShapeGuards, data: Value, indices: Sequence[Value], axis: int) -> Shape:
    """Return the shape of `data` indexed by `indices` from `axis` on, adding broadcast conditions to `guards`."""
    if not indices or axis + len(indices) > data.rank or not all(dtypes.get_kind(i.dtype) == "i" for i in indices):
        raise ShapeError(f"cannot index {data} from axis {axis} with indices={list(indices)}")
    index_shape = infer_common_shape(guards, [index.shape for index in indices])
    return (*data.shape[:axis], *index_shape, *data.shape[axis + len(indices) :])


def _build_numpy_index(data: Array, indices: Sequence[Array], axis: int) -> tuple[slice | Array, ...]:
    """Return the NumPy index that applies `indices` to `data` from `axis` on, after checking their range."""
    for index, size in zip(indices, data.shape[axis:], strict=False):
        invalid = index[(index < -size) | (index >= size)]
        if invalid.size:
            raise GraphkilnError(INDEX_OUT_OF_RANGE_MESSAGE.format(invalid.flat[0], size))
    return (*[slice(None)] * axis, *indices)


@dataclass(frozen=True)
class Gather(Op, kind="gather"):
    """Advanced indexing, ``data[:, ..., i, j]``, with one index operand for each axis from `axis` on.

    The indices broadcast as in `Elementwise`. A negative one counts from the end; one out of range is an error.
    """

    axis: int
    is_data_movement = True

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(inputs[0].dtype, _infer_indexed_shape(guards, inputs[0], inputs[1:], self.axis))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        data, *indices = inputs
        return np.asarray(data[_build_numpy_index(data, indices, self.axis)], data.dtype)


@dataclass(frozen=True)
class Scatter(Op, kind="scatter"):
    """A copy of the data in which the elements that `Gather` would select are overwritten, in row-major order.

    The operands are the data, the updates and the indices. `combine` names a scalar operation that accumulates instead.
    Floats are added in float64, so that many updates of one element do not lose precision.
    """

    axis: int
    combine: str | None = None

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        data, updates, *indices = inputs
        selected = _infer_indexed_shape(guards, data, indices, self.axis)
        if updates.dtype != data.dtype or updates.rank != len(selected):
            raise ShapeError(f"updates must have dtype {data.dtype} and rank {len(selected)}, got {updates}")
        if self.combine and dtypes.get_kind(data.dtype) not in scalars.TABLE[self.combine].dtype_kinds:
            raise ShapeError(f"combine={self.combine!r} is not defined for data of {data.dtype}")
        for size, expected in zip(updates.shape, selected, strict=True):
            guards.require_equal(size, expected, "updates has a dimension of {}, but the indices select {}")
        return data.type

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        data, updates, *indices = inputs
        is_float_sum = self.combine == "add" and dtypes.is_float(data.dtype)
        result = data.astype(np.float64 if is_float_sum else data.dtype)
        index = _build_numpy_index(data, indices, self.axis)
        if self.combine:
            scalars.get_ufunc(self.combine).at(result, index, updates.astype(result.dtype))  # type: ignore[arg-type]
        else:
            result[index] = updates
        return result.astype(data.dtype, copy=False)
