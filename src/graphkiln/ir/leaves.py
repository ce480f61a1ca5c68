"""The primitives without operands, other than constants."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.ir.dims import Dim, Shape
from graphkiln.ir.dtypes import INT64, Array, DType
from graphkiln.ir.guards import ShapeGuards
from graphkiln.ir.value import EvaluationContext, Op, TensorType, Value, require_nonnegative


@dataclass(frozen=True, eq=False)
class Input(Op, kind="input"):
    """An input of the model or of a subgraph."""

    name: str
    dtype: DType
    shape: Shape
    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.dtype, self.shape)


@dataclass(frozen=True)
class Iota(Op, kind="iota"):
    """The vector ``0, 1, ..., length - 1``."""

    length: Dim
    dtype: DType = INT64

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(self.dtype, require_nonnegative(guards, (self.length,)))

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return np.arange(context.evaluate_dim(self.length)).astype(self.dtype)

    def get_dim_attributes(self) -> Iterable[Dim]:
        return (self.length,)


@dataclass(frozen=True)
class RunCount(Op, kind="run_count"):
    """The number of earlier runs of the model, which makes random operations differ between runs."""

    is_foldable = False

    def infer_type(self, guards: ShapeGuards, inputs: Sequence[Value]) -> TensorType:
        return TensorType(INT64, ())

    def evaluate_arrays(self, context: EvaluationContext, inputs: Sequence[Array]) -> Array:
        return np.array(context.run_count, INT64)
