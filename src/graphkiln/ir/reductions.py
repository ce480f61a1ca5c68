"""The primitives that combine elements along axes: reduce and scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir import dtypes, scalars
from graphkiln.ir.dtypes import Array, DType
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, infer_common_dtype


def get_identity(combine: str, dtype: DType) -> float:
    """Return the identity element of the reduction `combine` for `dtype`."""
    low, high = dtypes.get_value_range(dtype)
    return {"add": 0, "mul": 1, "max": low, "min": high}[combine]


@dataclass(frozen=True)
class Reduce(Op, kind="reduce"):
    """A reduction with "add", "mul", "max" or "min" over `axes`, which are kept with size 1.

    Floats also have "mean". Unlike a sum and a division, it is exact if all the elements are equal.
    """

    combine: str
    #: As the model wrote them, until `normalize-axes` has run: negative, unsorted, repeated, or None for all axes.
    #: That pass can be disabled, so read them through `resolve_axes`.
    axes: tuple[int, ...] | None

    def resolve_axes(self, rank: int) -> tuple[int, ...]:
        """Return the reduced axes of an operand of `rank`: non-negative, distinct and sorted."""
        axes = range(rank) if self.axes is None else self.axes
        return tuple(sorted({axis + rank if axis < 0 else axis for axis in axes}))

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        kinds = "f" if self.combine == "mean" else scalars.TABLE[self.combine].dtype_kinds
        dtype = infer_common_dtype(f"reduce {self.combine}", inputs, kinds)
        axes = self.resolve_axes(inputs[0].rank)
        return TensorType(dtype, tuple(1 if axis in axes else size for axis, size in enumerate(inputs[0].shape)))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        (x,) = inputs
        axes = self.resolve_axes(x.ndim)
        promoted = x.astype(np.float64) if dtypes.is_float(x.dtype) else x
        if self.combine == "mean":
            low, high = (Reduce(combine, axes).evaluate_arrays(context, [promoted]) for combine in ("min", "max"))
            count = math.prod(x.shape[axis] for axis in axes)
            return np.where(low == high, low, np.sum(promoted, axes, keepdims=True) / count)
        initial = np.array(get_identity(self.combine, x.dtype), promoted.dtype)[()]
        ufunc = scalars.get_ufunc(self.combine)
        return np.asarray(ufunc.reduce(promoted, axes, promoted.dtype, keepdims=True, initial=initial))

    def evaluate_dims(self, inputs: Sequence[Array]) -> Array | None:
        combine: np.ufunc = np.frompyfunc(scalars.TABLE[self.combine].evaluate_dims, 2, 1)  # type: ignore[arg-type]
        result = inputs[0]
        for axis in self.resolve_axes(result.ndim):
            result = combine.reduce(result, axis, keepdims=True)
        return result


@dataclass(frozen=True)
class Scan(Op, kind="scan"):
    """An inclusive prefix scan with `combine` along `axis`."""

    combine: str
    axis: int

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        kinds = scalars.TABLE[self.combine].dtype_kinds
        return TensorType(infer_common_dtype(f"scan {self.combine}", inputs, kinds), inputs[0].shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        x = dtypes.upcast_array(inputs[0])
        return np.asarray(scalars.get_ufunc(self.combine).accumulate(x, self.axis, x.dtype))
