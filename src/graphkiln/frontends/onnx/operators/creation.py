"""The operators that create tensors from constants and shapes."""

from typing import Any

import numpy as np

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.operands import convert_to_dims
from graphkiln.frontends.onnx.registry import Node, operator
from graphkiln.frontends.onnx.tensors import parse_dtype
from graphkiln.ir import Array, Operand, Value, constant, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops.arithmetic import cast, equal, where
from graphkiln.ops.control import extract_dim
from graphkiln.ops.creation import arange, build_diagonal_offsets, one_hot
from graphkiln.ops.dynamic import get_element
from graphkiln.ops.views import reshape


@operator("Constant")
def constant_(**attributes: Any) -> Value:
    if len(attributes) != 1:
        raise GraphkilnError(f"Constant must have exactly one attribute, got {list(attributes)}")
    name, data = attributes.popitem()
    if name.startswith("value_string"):
        raise GraphkilnError(f"attribute {name!r} is not supported: it has type string")
    return constant(data, dtypes.FLOAT32 if "float" in name else dtypes.INT64 if "int" in name else None)


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    return broadcast_to(constant(np.float32(0) if value is None else value.reshape(())), convert_to_dims(shape, "size"))


@operator("Shape")
def shape_(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], dtypes.INT64)


@operator("Size")
def size_(x: Value) -> Value:
    return constant(x.size, dtypes.INT64)


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return arange(start, limit, delta)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return cast(equal(build_diagonal_offsets(x), k), x.dtype if dtype is None else parse_dtype(dtype))


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    boundary: Operand = 0 if k is None else reshape(k, ())
    return where(build_diagonal_offsets(x) >= boundary if upper else build_diagonal_offsets(x) <= boundary, x, 0)


@operator("OneHot")
def one_hot_(indices: Value, depth: Value, values: Value, *, axis: int = -1, node: Node) -> Value:
    class_count, class_indices = extract_dim(depth, "depth"), cast(indices, dtypes.INT64)
    if node.opset >= 11:
        class_indices = where(class_indices < 0, class_indices + class_count, class_indices)
    values = reshape(values, (2,))
    return where(one_hot(class_indices, class_count, axis), get_element(values, 1), get_element(values, 0))
