"""The primitives that change the element type."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln.errors import ShapeError
from graphkiln.ir import dims, dtypes
from graphkiln.ir.dtypes import BOOL, Array, DType
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, map_dims


@dataclass(frozen=True)
class Cast(Op, kind="cast"):
    """A conversion to `dtype`. Float to integer truncates, saturates and maps NaN to 0; integer to integer wraps."""

    dtype: DType
    #: Whether the cast only returns an operator's float32 result to the model's 16-bit type, so a user may bypass it.
    is_implicit: bool = field(default=False, repr=False)

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        if "x" in (dtypes.get_kind(self.dtype), dtypes.get_kind(inputs[0].dtype)):
            raise ShapeError(f"a direct cast from {inputs[0].dtype} to {self.dtype} is not supported")
        return TensorType(self.dtype, inputs[0].shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        (x,) = inputs
        if dtypes.is_float(x.dtype) and dtypes.is_integer(self.dtype):
            low, high = dtypes.get_value_range(self.dtype)
            finite = np.nan_to_num(x.astype(np.float64))
            return np.where(finite >= high, np.array(high, self.dtype), np.clip(finite, low, high).astype(self.dtype))
        return x.astype(self.dtype)

    def evaluate_dims(self, inputs: Sequence[Array]) -> Array | None:
        if self.dtype == BOOL:
            return map_dims(lambda dim: 1 - dims.is_equal(dim, 0), inputs)
        return inputs[0] if dtypes.is_integer(self.dtype) else None


@dataclass(frozen=True)
class Bitcast(Op, kind="bitcast"):
    """A reinterpretation of the operand's bits as `dtype`, which has the same width."""

    dtype: DType

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        if self.dtype.itemsize != inputs[0].dtype.itemsize or BOOL in (self.dtype, inputs[0].dtype):
            raise ShapeError(f"bitcast requires non-bool types of one width, got {inputs[0].dtype} and {self.dtype}")
        return TensorType(self.dtype, inputs[0].shape)

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return inputs[0].view(self.dtype)
