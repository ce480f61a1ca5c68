"""Conversion of shape operands (dimensions, axes, bounds), which a model supplies as attributes or as inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from graphkiln import limits
from graphkiln.errors import GraphkilnError, ShapeError
from graphkiln.frontends.common.specialization import resolve_dim
from graphkiln.ir import Array, Dim, Value, constant, dims, dtypes, try_fold_constant, try_fold_symbolic
from graphkiln.ir.dtypes import INT64
from graphkiln.ir.folding import fold_static_elements
from graphkiln.ops.arithmetic import cast
from graphkiln.ops.control import extract_dim
from graphkiln.ops.views import narrow, reshape

#: A list of integers, as an input or an attribute.
Integers: TypeAlias = Value | Sequence[int]
Choice = TypeVar("Choice")

_MAX_DYNAMIC_LENGTH = 1024


def parse_enum(name: str, key: str, choices: Mapping[str, Choice]) -> Choice:
    """Return ``choices[key]``, or raise GraphkilnError for the attribute `name` if `key` is not a valid choice."""
    if key not in choices:
        raise GraphkilnError(f"{name} must be one of {', '.join(choices)}, got {key!r}")
    return choices[key]


def require_constant(operand: Value, name: str) -> Array:
    """Return the elements of `operand`, or raise GraphkilnError with its `name` if it is not a constant."""
    array = try_fold_constant(operand)
    if array is None:
        raise GraphkilnError(f"{name} must be a constant, got the run-time tensor {operand}")
    return array


def get_length(operand: Integers) -> Dim:
    """Return the element count of `operand`, which may be symbolic."""
    return operand.size if isinstance(operand, Value) else len(operand)


def _check_length_limit(operand: Integers, name: str) -> None:
    count, limit = get_length(operand), limits.MAX_SHAPE_OPERAND_ELEMENTS
    if isinstance(count, int) and count > limit:
        raise limits.LimitError(f"{name} has {count:,} elements, but the limit is {limit:,}")


def require_constant_ints(operand: Integers, name: str) -> list[int]:
    """Return the constant `operand` as a flat list of integers. `name` identifies it in errors."""
    _check_length_limit(operand, name)
    return [int(n) for n in (require_constant(operand, name).flat if isinstance(operand, Value) else operand)]


def is_constant_operand(operand: Integers | int | None) -> bool:
    """Return whether `operand` is an attribute, None, or a tensor that folds to a constant."""
    return not isinstance(operand, Value) or try_fold_constant(operand) is not None


def resolve_length(operand: Integers, name: str) -> int:
    """Return the element count of `operand`, which `name` identifies in errors.

    The node is translated once for each possible run-time count.
    """
    if not isinstance(operand, Value):
        return len(operand)
    try:
        return math.prod(resolve_dim(size, limits.MAX_DYNAMIC_RANK) for size in operand.shape)
    except GraphkilnError:
        raise GraphkilnError(f"the length of {name} must be static, got {operand.size}") from None


def cast_to_int64_vector(operand: Integers) -> Value:
    """Return `operand` as a flat int64 tensor."""
    return reshape(cast(operand, INT64), (-1,)) if isinstance(operand, Value) else constant(operand, INT64)


def fold_elements(operand: Integers, name: str) -> list[Dim | None]:
    """Return the elements of `operand` as dimensions, or None where data-dependent. `name` identifies it in errors."""
    _check_length_limit(operand, name)
    if not isinstance(operand, Value):
        return list(operand)
    if not dtypes.is_integer(operand.dtype):
        raise ShapeError(f"{name} must have an integer dtype, got {operand.dtype}")
    if (array := try_fold_symbolic(operand)) is not None:
        return list(array.ravel().tolist())
    if resolve_length(operand, name) > _MAX_DYNAMIC_LENGTH:
        raise GraphkilnError(f"{name} has {operand.size} run-time elements, but the limit is {_MAX_DYNAMIC_LENGTH}")
    return list(fold_static_elements(operand).flat)


def convert_to_dims(operand: Integers, name: str, low: int = 0, high: int = dims.MAX_SIZE) -> list[Dim]:
    """Return the elements of `operand`, called `name`, as dimensions, with the run-time bounds `low` and `high`.

    Each data-dependent element becomes an unbacked symbol, which must be between `low` and `high` at run time.
    """
    return [
        extract_dim(narrow(cast_to_int64_vector(operand), 0, index, 1), name, low, high) if element is None else element
        for index, element in enumerate(fold_elements(operand, name))
    ]


def convert_to_dim(operand: Value | int, name: str, low: int = 0, high: int = dims.MAX_SIZE) -> Dim:
    """Return the one-element `operand`, called `name`, as a dimension, with the run-time bounds `low` and `high`."""
    return extract_dim(operand, name, low, high) if isinstance(operand, Value) else operand
