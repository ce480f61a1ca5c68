"""Conversions and type promotion for MindSpore operands: tensors, and in MindIR also Python scalars and tuples."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common import operands
from graphkiln.frontends.common.operands import Integers
from graphkiln.ir import DType, Value, constant, dims, dtypes, try_fold_constant, try_fold_symbolic
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.views import concat

#: A tensor, a Python number, a symbolic dimension, a string, a dtype, None, or a tuple of items.
Item: TypeAlias = Any
_Number = TypeVar("_Number", int, float)

#: MindSpore's `TypeId` values, starting at 30. The generic Int, UInt and Float have 32 bits.
_TYPE_IDS: tuple[str | DType, ...] = (
    "bool", "int32", "int8", "int16", "int32", "int64", "uint32", "uint8", "uint16", "uint32", "uint64",
    "float32", "float16", "float32", "float64", dtypes.BFLOAT16,
)  # fmt: skip
_DTYPES = {type_id: np.dtype(name) for type_id, name in enumerate(_TYPE_IDS, 30)}
_KIND_PRIORITIES = {"b": 0, "u": 1, "i": 1, "f": 2}


def convert_to_dtype(item: Item) -> DType:
    """Convert `item`, a dtype or a `TypeId`, to a dtype."""
    if isinstance(item, np.dtype):
        return item
    if (type_id := convert_to_int(item)) not in _DTYPES:
        raise GraphkilnError(f"MindSpore TypeId {type_id} is not supported")
    return _DTYPES[type_id]


def ensure_tensor(item: Item) -> Value:
    """Convert `item` to a tensor. Python floats become float32."""
    if isinstance(item, Value):
        return item
    if isinstance(item, tuple):
        has_floats = any(isinstance(element, float) for element in item)
        return (
            constant(item, dtypes.FLOAT32) if has_floats else operands.cast_to_int64_vector(convert_to_integers(item))
        )
    if not isinstance(item, int | float | dims.Polynomial):
        raise ShapeError(f"expected a tensor or a number, got {item!r}")
    return constant(item, dtypes.FLOAT32 if isinstance(item, float) else None)


def fold_scalar(x: Value) -> Item:
    """Return the single element of `x` as a Python number or a symbolic dimension, or `x` if it does not fold."""
    array = try_fold_constant(x) if x.dtype == dtypes.BOOL else try_fold_symbolic(x)
    return x if array is None else array.item()


def _convert_number(convert: Callable[[Item], _Number], item: Item) -> _Number:
    try:
        return convert(item)
    except TypeError:
        raise ShapeError(f"expected a number, got a value of type {type(item).__name__}") from None


def convert_to_float(item: Item) -> float:
    """Convert `item`, a number or a constant tensor of one element, to a float."""
    number = operands.require_constant(item, "the value").item() if isinstance(item, Value) else item
    return _convert_number(float, number)


def convert_to_int(item: Item) -> int:
    """Convert `item`, which must hold exactly one constant, to an int."""
    if len(values := read_constant_ints(item)) != 1:
        raise ShapeError(f"expected exactly 1 integer, got {values}")
    return values[0]


def convert_to_integers(item: Item) -> Integers:
    """Flatten `item` to a vector if it contains tensors, and otherwise to a tuple of ints and symbolic dimensions."""
    if isinstance(item, Value):
        return item
    elements = flatten_item(item)
    if any(isinstance(element, Value) for element in elements):
        return concat([operands.cast_to_int64_vector(ensure_tensor(element)) for element in elements], 0)
    return tuple(x if isinstance(x, dims.Polynomial) else _convert_number(int, x) for x in elements)  # type: ignore[misc]


def read_constant_ints(item: Item) -> list[int]:
    """Convert `item`, whose elements must be constants, to a flat list of ints."""
    return operands.require_constant_ints(convert_to_integers(item), "the value")


def flatten_item(item: Item) -> list[Item]:
    """Return the leaves of the nested tuple `item`, depth first."""
    return [leaf for element in item for leaf in flatten_item(element)] if isinstance(item, tuple) else [item]


def parse_enum_attribute(name: str, value: Item, choices: Sequence[str]) -> str:
    """Return the element of `choices` that the attribute `name` selects with `value`, an index or a string.

    An empty string in `choices` marks an unsupported index.
    """
    if isinstance(value, str) and value and value.lower() in choices:
        return value.lower()
    if isinstance(value, int) and 0 <= value < len(choices) and choices[value]:
        return choices[value]
    raise GraphkilnError(f"{name}={value!r} is not supported, expected one of {', '.join(filter(None, choices))}")


def promote_types(*items: Item) -> list[Value]:
    """Convert `items` to tensors of a common dtype.

    Floats take precedence over integers, and integers over bools. Within a kind, tensors precede Python numbers.
    """
    pairs = [(item, ensure_tensor(item)) for item in items]
    priorities = [(_KIND_PRIORITIES[dtypes.get_kind(x.dtype)], isinstance(item, Value)) for item, x in pairs]
    candidates = (x.dtype for (_, x), priority in zip(pairs, priorities, strict=True) if priority == max(priorities))
    dtype = functools.reduce(_promote_dtypes, candidates)
    return [constant(item, dtype) if isinstance(item, float) else cast(x, dtype) for item, x in pairs]


def _promote_dtypes(a: DType, b: DType) -> DType:
    return a if a == b else np.promote_types(dtypes.get_compute_dtype(a), dtypes.get_compute_dtype(b))


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with a numeric suffix appended to each repeated name."""
    suffix_counts: dict[str, int] = {}
    for base_name in names:
        name = base_name
        while name in suffix_counts:
            suffix_counts[base_name] += 1
            name = f"{base_name}_{suffix_counts[base_name]}"
        suffix_counts[name] = 0
    return list(suffix_counts)
