"""Operators that query a shape, or create a tensor from a shape and scalars."""

from graphkiln.frontends.common.operands import Integers, convert_to_dim, convert_to_dims
from graphkiln.frontends.common.tensorflow_ops import one_hot
from graphkiln.frontends.mindspore.conversions import Item, promote_types
from graphkiln.frontends.mindspore.registry import Node, both, lite, mindir
from graphkiln.ir import DType, Iota, Value, constant, dims, dtypes
from graphkiln.ir.value import broadcast_to
from graphkiln.ops import creation
from graphkiln.ops.arithmetic import cast, equal, where
from graphkiln.ops.dynamic import get_element
from graphkiln.ops.views import reshape


@mindir("Shape")
def import_shape_tuple(x: Value) -> Item:
    return x.shape


@lite("Shape")
@mindir("TensorShape", "DynamicShape")
def import_shape_tensor(x: Value) -> Value:
    return constant(x.shape, dtypes.INT64)


@both("Size")
def import_size(x: Value, *, node: Node) -> Item:
    return constant(x.size, dtypes.INT64) if node.is_lite else x.size


@both("Rank")
def import_rank(x: Value, *, node: Node) -> Item:
    return constant([x.rank], dtypes.INT64) if node.is_lite else x.rank


@mindir("Zeros", "Ones")
def import_zeros_or_ones(shape: Integers, dtype: DType | None = None, *, node: Node) -> Value:
    return creation.full(
        convert_to_dims(shape, "shape"), node.op_type == "Ones", dtypes.FLOAT32 if dtype is None else dtype
    )


@both("ZerosLike", "OnesLike")
@mindir("ZerosLikeExt", "OnesLikeExt")
def import_zeros_or_ones_like(x: Value, dtype: DType | None = None, *, node: Node) -> Value:
    return creation.full(x.shape, node.op_type.startswith("Ones"), x.dtype if dtype is None else dtype)


@both("FillV2")
@mindir("FillScalar", "FillTensor")
def fill_v2(shape: Integers, value: Value, dtype: DType | None = None) -> Value:
    return broadcast_to(reshape(value if dtype is None else cast(value, dtype), ()), convert_to_dims(shape, "shape"))


@lite("Fill")
def fill(value: Value, shape: Integers) -> Value:
    return fill_v2(shape, value)


@lite("ConstantOfShape")
def constant_of_shape(shape: Integers, *, value: Value, data_type: DType) -> Value:
    return fill_v2(shape, value, data_type)


@mindir("Range", "Arange")
def arange(start: Item, limit: Item, delta: Item, longest_or_type: Item = None) -> Value:
    return creation.arange(*promote_types(start, limit, delta))


@lite("Range")
def import_lite_range(*bounds: Value, start: int, limit: int, delta: int) -> Value:
    return arange(*bounds) if len(bounds) == 3 else arange(start, limit, delta)


@mindir("LinSpace")
def linspace(start: Value, stop: Value, steps: Value) -> Value:
    length = convert_to_dim(steps, "steps")
    return start + Iota(length, start.dtype)() * ((stop - start) / dims.maximum(length - 1, 1))


@mindir("Eye")
def eye(rows: Value, columns: Value, dtype: DType) -> Value:
    row_indices = creation.build_axis_iota(convert_to_dim(rows, "rows"), 0, 2)
    return cast(equal(row_indices, Iota(convert_to_dim(columns, "columns"))()), dtype)


@both("Triu", "Tril")
@mindir("TrilExt")
def import_triangular(x: Value, diagonal: Value, *, node: Node) -> Value:
    offsets, boundary = creation.build_diagonal_offsets(x), reshape(cast(diagonal, dtypes.INT64), ())
    return where(offsets >= boundary if node.op_type == "Triu" else offsets <= boundary, x, 0)


mindir("OneHot")(one_hot)


@lite("OneHot")
def import_lite_one_hot(indices: Value, depth: Value, values: Value, off: Value | None = None, *, axis: int) -> Value:
    if off is not None:
        return one_hot(indices, depth, values, off, axis)
    # As in ONNX, `values` holds the off value and the on value, and a negative index counts from the end.
    indices = where(indices < 0, indices + convert_to_dim(depth, "depth"), indices)
    return one_hot(indices, depth, get_element(values, 1), get_element(values, 0), axis)
