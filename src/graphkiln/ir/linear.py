"""The matrix multiplication and convolution primitives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.ir import dims, dtypes
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import Array
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, infer_common_dtype, infer_common_shape


@dataclass(frozen=True)
class MatMul(Op, kind="mat_mul"):
    """The matmul ``(..., m, k) @ (..., k, n)``. The leading axes broadcast as in `Elementwise`."""

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        a, b = inputs
        if min(a.rank, b.rank) < 2:
            raise ShapeError(f"matmul requires operands of rank 2 or more, got {a} and {b}")
        guards.require_equal(a.shape[-1], b.shape[-2], "cannot multiply a matrix of {} columns by one of {} rows")
        batch = infer_common_shape(guards, [a.shape[:-2], b.shape[:-2]])
        return TensorType(infer_common_dtype("matmul", inputs, "iuf"), (*batch, a.shape[-2], b.shape[-1]))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        a, b = map(dtypes.upcast_array, inputs)
        return np.asarray(a @ b)


def count_windows(guards: ShapeGuards, size: Dim, window: Dim, stride: int, dilation: int) -> Dim:
    """Count the positions of `window` with `stride` and `dilation` on a padded axis of `size`, adding to `guards`."""
    if stride < 1 or dilation < 1:
        raise ShapeError(f"stride and dilation must be positive, got stride={stride} and dilation={dilation}")
    dilated_size = (window - 1) * dilation + 1
    count = dims.floordiv(size - dilated_size, stride) + 1
    guards.require_at_least(count, 0, "the dilated kernel size {} exceeds the padded input size {}", dilated_size, size)
    return count


@dataclass(frozen=True)
class Conv(Op, kind="conv"):
    """The cross-correlation of ``(batch, channels, *space)`` with ``(filters, channels / groups, *window)``.

    `before` and `after` are the zero padding. The axis order is logical: lowering chooses the memory layout.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    groups: int = 1

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        x, weight = inputs
        spatial_ranks = {len(self.strides), len(self.dilations), len(self.before), len(self.after), weight.rank - 2}
        if spatial_ranks != {x.rank - 2} or x.rank < 3 or self.groups < 1:
            raise ShapeError(f"{self} is not valid for input={x} and weight={weight}")
        filters, channels, *window = weight.shape
        guards.require_equal(x.shape[1], channels * self.groups, "the input has {} channels, but the weights expect {}")
        guards.require_equal(filters % self.groups, 0, "groups={} does not divide {} filters", self.groups, filters)
        padded = (a + n + b for a, n, b in zip(self.before, x.shape[2:], self.after, strict=True))
        axes = zip(padded, window, self.strides, self.dilations, strict=True)
        space = (count_windows(guards, *axis) for axis in axes)
        return TensorType(infer_common_dtype("conv", inputs, "iuf"), (x.shape[0], filters, *space))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        x, weight = map(dtypes.upcast_array, inputs)
        padding = list(zip(context.evaluate_shape(self.before), context.evaluate_shape(self.after), strict=True))
        x = np.pad(x, [(0, 0), (0, 0), *((max(a, 0), max(b, 0)) for a, b in padding)])
        x = x[:, :, *(slice(max(-a, 0), b if b < 0 else None) for a, b in padding)]
        filters, channels, *window = weight.shape
        axes = list(zip(x.shape[2:], window, self.strides, self.dilations, strict=True))
        space = [int(count_windows(ShapeGuards(), *axis)) for axis in axes]
        pixel_count = int(np.prod(space))
        result = np.zeros((len(x), self.groups, filters // self.groups, pixel_count), x.dtype)
        for tap in np.ndindex(*window):
            spans = (slice(t * d, t * d + n * s, s) for t, n, (_, _, s, d) in zip(tap, space, axes, strict=True))
            patch = x[:, :, *spans].reshape(len(x), self.groups, channels, pixel_count)
            result += weight[(..., *tap)].reshape(self.groups, filters // self.groups, channels) @ patch
        return result.reshape(len(x), filters, *space)

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (*self.before, *self.after)
