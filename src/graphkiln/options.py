"""The options that determine the generated code, and their validation."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from graphkiln.errors import GraphkilnError
from graphkiln.limits import MAX_DIMENSION

#: A shape in which None leaves an axis as the model declares it.
PartialShape: TypeAlias = tuple[int | None, ...]
#: Maps the name of an input to its shape, or the name of a dynamic dimension to its value.
Shapes: TypeAlias = Mapping[str, Sequence[int | None] | int]

_PRECISIONS = ("fp32", "half")


@dataclass(frozen=True)
class CompileOptions:
    """The options of `graphkiln.load` that determine the generated code.

    The constructor validates the fields and copies them into tuples and Python integers. The `repr` is part of the
    cache key, so it must not depend on whether the caller passed a list or an array.
    """

    precision: str = "fp32"
    shapes: Shapes | None = None
    keep: Sequence[str] = ()
    disable: Sequence[str] = ()
    cpu: str | None = None
    signature: str | None = None
    #: User-defined `rewrite.Rule` objects. The optimizer validates them, because a cache hit must not import it.
    rules: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.precision, str) or self.precision not in _PRECISIONS:
            raise GraphkilnError(f"unknown precision {self.precision!r}: expected one of {', '.join(_PRECISIONS)}")
        if not isinstance(self.cpu, str | None):
            raise GraphkilnError(f"cpu must be an LLVM CPU name such as 'haswell', got {self.cpu!r}")
        if not isinstance(self.signature, str | None):
            raise GraphkilnError(f"signature must be a string, got {self.signature!r}")
        if not isinstance(self.rules, Sequence):
            raise GraphkilnError(f"rules must be a list of rewrite rules, got {self.rules!r}")
        object.__setattr__(self, "shapes", normalize_shapes(self.shapes))
        object.__setattr__(self, "keep", _normalize_names("keep", self.keep))
        object.__setattr__(self, "disable", _normalize_names("disable", self.disable))
        object.__setattr__(self, "rules", tuple(self.rules))


def normalize_shapes(shapes: Shapes | None) -> dict[str, PartialShape | int]:
    """Validate `shapes` and return its entries as tuples and Python integers."""
    if not isinstance(shapes, Mapping | None):
        raise GraphkilnError(f"shapes must map input names to shapes or dimension names to integers, got {shapes!r}")
    return {name: _normalize_shape_entry(name, entry) for name, entry in (shapes or {}).items()}


def _normalize_shape_entry(name: str, entry: Any) -> PartialShape | int:
    if _is_dimension(entry):
        return int(entry)
    is_ordered = _is_flat_collection(entry) and not isinstance(entry, Set | Mapping | str)
    if not is_ordered or not all(dimension is None or _is_dimension(dimension) for dimension in entry):
        raise GraphkilnError(
            f"the shapes entry {name!r} must be a list of integers from 0 to {MAX_DIMENSION} or None, "
            f"or one such integer for a named dimension, got {entry!r}"
        )
    return tuple(None if dimension is None else int(dimension) for dimension in entry)


def _normalize_names(option_name: str, names: Sequence[str]) -> tuple[str, ...]:
    """Validate `names`, a string or a collection of strings given for `option_name`, and return it as a tuple."""
    names = (names,) if isinstance(names, str) else names
    if not _is_flat_collection(names) or not all(isinstance(name, str) for name in names):
        raise GraphkilnError(f"{option_name} must be a list of strings, got {names!r}")
    return tuple(map(str, names))


def _is_flat_collection(value: object) -> bool:
    return isinstance(value, Collection) and getattr(value, "ndim", 1) == 1


def _is_dimension(value: object) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) <= MAX_DIMENSION
