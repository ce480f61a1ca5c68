"""The data movement primitives whose indices depend only on shapes. `Reindex`, the strided view, is in `value`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.ir import dims
from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import Array
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, Reindex, TensorType, Value, require_nonnegative


@dataclass(frozen=True)
class Reshape(Op, kind="reshape"):
    shape: Shape
    is_data_movement = True

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        require_nonnegative(guards, self.shape)
        guards.require_equal(inputs[0].size, dims.product(self.shape), "cannot reshape {} elements into {}")
        return TensorType(inputs[0].dtype, self.shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return inputs[0].reshape(context.evaluate_shape(self.shape))

    def get_dim_attributes(self) -> Iterable[Dim]:
        return self.shape


@dataclass(frozen=True)
class Pad(Op, kind="pad"):
    """Constant padding of the first operand with the second, a scalar. A negative amount crops."""

    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    is_data_movement = True

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        x, fill = inputs
        if fill.type != (x.dtype, ()) or not len(self.before) == len(self.after) == x.rank:
            raise ShapeError(f"cannot pad {x} with before={self.before}, after={self.after} and fill={fill}")
        shape = tuple(a + n + b for a, n, b in zip(self.before, x.shape, self.after, strict=True))
        return TensorType(x.dtype, require_nonnegative(guards, shape))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        x, fill = inputs
        before, after = map(context.evaluate_shape, (self.before, self.after))
        shape = [a + n + b for a, n, b in zip(before, x.shape, after, strict=True)]
        result = np.full(shape, fill, x.dtype)
        copied = [slice(max(a, 0), max(min(a + n, m), a, 0)) for a, n, m in zip(before, x.shape, shape, strict=True)]
        result[*copied] = x[*(slice(span.start - a, span.stop - a) for span, a in zip(copied, before, strict=True))]
        return result

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (*self.before, *self.after)


@dataclass(frozen=True)
class Concat(Op, kind="concat"):
    axis: int
    is_data_movement = True

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        first = inputs[0]
        shape = list(first.shape)
        for x in inputs[1:]:
            if x.rank != first.rank or x.dtype != first.dtype:
                raise ShapeError(f"cannot concatenate {first} and {x}: their ranks or dtypes differ")
            for axis, size in enumerate(x.shape):
                if axis == self.axis:
                    shape[axis] += size
                else:
                    shape[axis] = guards.require_equal(shape[axis], size, "concat operands have dimensions {} and {}")
        return TensorType(first.dtype, tuple(shape))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return np.concatenate(inputs, self.axis)


def ensure_shape(x: Value, shape: Shape) -> Value:
    """Return a view of `x` with the symbolic `shape`, with a run-time guard that ``x.shape == shape``."""
    if x.shape == shape:
        return x
    if x.rank != len(shape):
        raise ShapeError(f"the operand must have shape {dims.format_shape(shape)}, got {dims.format_shape(x.shape)}")
    guards = ShapeGuards()
    for actual, expected in zip(x.shape, shape, strict=True):
        guards.require_equal(actual, expected, "the operand has dimension {}, but its required shape has {}")
    return Reindex(shape, tuple(range(x.rank)), (1,) * x.rank, (0,) * x.rank)(x, guards=guards)
