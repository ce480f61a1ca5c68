"""MindIR's primitives for Python constructs: sequences, scalar arithmetic and the ordering of side effects."""

from collections.abc import Sequence

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.operands import resolve_length
from graphkiln.frontends.mindspore.conversions import Item, fold_scalar, promote_types
from graphkiln.frontends.mindspore.operators.arithmetic import apply_binary_op
from graphkiln.frontends.mindspore.registry import Node, both, lite, mindir
from graphkiln.ir import DType, Value, dims, dtypes
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.dynamic import get_element
from graphkiln.ops.views import reshape, stack

#: The tensor operator for each ``Scalar...`` primitive, by the suffix of its name.
_TENSOR_OP_TYPES = {
    "Add": "Add", "Sub": "Sub", "Mul": "Mul", "FloorDiv": "FloorDiv", "Floordiv": "FloorDiv", "Mod": "FloorMod",
    "Pow": "Pow", "Eq": "Equal", "Ne": "NotEqual", "Lt": "Less", "Le": "LessEqual", "Gt": "Greater",
    "Ge": "GreaterEqual", "Max": "Maximum", "Min": "Minimum",
}  # fmt: skip
_SCALAR_PRIMITIVES = {
    **{f"Scalar{suffix}": op_type for suffix, op_type in _TENSOR_OP_TYPES.items()},
    **{f"scalar_{suffix.lower()}": _TENSOR_OP_TYPES[suffix] for suffix in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")},
    "bool_and": "LogicalAnd",
    "bool_or": "LogicalOr",
}


@both("Depend")
@mindir("Load", "Identity", "identity", "StopGradient", "TensorMove", "Contiguous", "Clone", "mutable")
@mindir("ListToTuple", "TupleToList")
@lite("Dropout", "QuantDTypeCast")
def identity(x: Item, *ignored: Item) -> Item:
    return x


@mindir("Print")
def ignore_print(*ignored: Item) -> None:
    return None


@mindir("MakeTuple", "make_list", "MakeList")
def make_tuple(*elements: Item) -> Item:
    return elements


@mindir("TupleGetItem", "RealTupleGetItem", "list_getitem", "ListGetItem")
def get_item(elements: Sequence[Item], position: int) -> Item:
    if position >= len(elements):
        raise GraphkilnError(f"output index {position} is not supported: only {len(elements)} outputs are imported")
    return elements[position]


@mindir("tuple_setitem", "list_setitem")
def set_item(elements: Sequence[Item], position: int, element: Item) -> Item:
    updated = list(elements)
    updated[position] = element
    return tuple(updated)


@mindir("ListAppend")
def append_item(elements: Sequence[Item], element: Item) -> Item:
    return (*elements, element)


@mindir("SequenceAdd")
def concat_sequences(first: Sequence[Item], second: Sequence[Item]) -> Item:
    return (*first, *second)


@mindir("SequenceSlice")
def slice_sequence(elements: Sequence[Item], start: int | None, stop: int | None, step: int | None) -> Item:
    return elements[start:stop:step]


@mindir("sequence_len")
def get_sequence_length(elements: Sequence[Item]) -> int:
    return len(elements)


@mindir("tuple_equal", "list_equal")
def compare_sequences(first: Sequence[Item], second: Sequence[Item]) -> Item:
    is_equal: Item = len(first) == len(second)
    for a, b in zip(first, second, strict=False):
        is_equal = fold_scalar(apply_binary_op("LogicalAnd", is_equal, apply_binary_op("Equal", a, b)))
    return is_equal


@mindir(*_SCALAR_PRIMITIVES)
def import_scalar_binary(a: Item, b: Item, *, node: Node) -> Item:
    op_type = _SCALAR_PRIMITIVES[node.op_type]
    if op_type in ("FloorDiv", "FloorMod") and isinstance(a, dims.Polynomial) and isinstance(b, int) and b > 0:
        return node.simplify(a // b if op_type == "FloorDiv" else a % b)
    return fold_scalar(apply_binary_op(op_type, a, b))


@mindir("ScalarDiv")
def divide_scalars(a: Value, b: Value) -> Item:
    return fold_scalar(cast(a, dtypes.FLOAT64) / cast(b, dtypes.FLOAT64))


@mindir("ScalarUsub")
def negate_scalar(x: Value) -> Item:
    return fold_scalar(-x)


@mindir("BoolNot", "bool_not")
def logical_not(x: Value) -> Item:
    return fold_scalar(~cast(x, dtypes.BOOL))


@mindir("ScalarBool")
def convert_to_bool(x: Value) -> Item:
    return fold_scalar(cast(x, dtypes.BOOL))


@mindir("TensorToScalar", "ScalarCast")
def convert_to_scalar(x: Value, dtype: DType | None = None) -> Item:
    return fold_scalar(reshape(x if dtype is None else cast(x, dtype), ()))


@mindir("TensorToTuple", "TensorToList")
def convert_to_tuple(x: Value) -> Item:
    return tuple(fold_scalar(get_element(x, index)) for index in range(resolve_length(x, "the input tensor")))


@mindir("ScalarToTensor", "TupleToTensor", "ListToTensor")
def convert_to_tensor(x: Item, dtype: DType | None = None) -> Value:
    result = stack(promote_types(*x), 0) if isinstance(x, tuple) else promote_types(x)[0]
    return result if dtype is None else cast(result, dtype)


@mindir("JoinedStr")
def join_strings(*parts: Item) -> str:
    return "".join(map(str, parts))
