"""Pytrees: nested containers of tensors (tuples, named tuples and dataclasses), and their flattening."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

from graphkiln.ir import Value


def _get_children(item: Any) -> tuple[Any, ...] | None:
    """Return the elements or constructor arguments of the container `item`, or None if it is a leaf."""
    if isinstance(item, tuple):
        return item
    if dataclasses.is_dataclass(item):
        return tuple(getattr(item, field.name) for field in dataclasses.fields(item) if field.init)
    return None


def flatten_tensors(item: Any) -> list[Value]:
    """Return the tensors in `item`, depth first."""
    if isinstance(item, Value):
        return [item]
    return [tensor for child in _get_children(item) or () for tensor in flatten_tensors(child)]


def replace_tensors(item: Any, tensors: Iterator[Value]) -> Any:
    """Return a copy of `item` that holds the next elements of `tensors`, in the order of `flatten_tensors`."""
    if isinstance(item, Value):
        return next(tensors)
    if (children := _get_children(item)) is None:
        return item
    replaced = [replace_tensors(child, tensors) for child in children]
    return tuple(replaced) if type(item) is tuple else type(item)(*replaced)


def get_structure(item: Any) -> Hashable:
    """Return a key that identifies `item` up to the dimensions and elements of its tensors."""
    if isinstance(item, Value):
        return item.dtype, item.rank
    children = _get_children(item)
    return item if children is None else (type(item), *map(get_structure, children))
