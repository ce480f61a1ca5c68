"""The snapshot format of parameters and type annotations, without module paths or the names of internal classes."""

import dataclasses
import enum
import inspect
import typing
from types import NoneType, UnionType

import numpy as np

from graphkiln.ir import Op, dims
from graphkiln.ir.value import get_wire_name

_PLAIN_TYPES = {NoneType: "None", np.dtype: "dtype", np.ndarray: "tensor", dims.Polynomial: "symbolic"}
_PLAIN_TYPES |= {plain: plain.__name__ for plain in (bool, int, float, str)} | {typing.Any: "any"}
_PARAMETER_PREFIXES = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def format_value(value):
    """Return the text of a default `value`. A function or any other opaque object is an ellipsis."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, tuple | list):
        return f"({', '.join(map(format_value, value))})"
    if dataclasses.is_dataclass(value):
        return format_value([getattr(value, field.name) for field in dataclasses.fields(value)])
    return repr(value) if isinstance(value, bool | int | float | str | bytes | None) else "..."


def format_parameter(parameter):
    default = "" if parameter.default is parameter.empty else f"={format_value(parameter.default)}"
    return f"{_PARAMETER_PREFIXES.get(parameter.kind, '')}{parameter.name}{default}"


def format_signature(function):
    """Return the parameters of `function`, without `self`. The keys of `**options: Unpack[...]` are listed."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            parts.append(f"**{{{', '.join(typing.get_args(parameter.annotation)[0].__annotations__)}}}")
        elif parameter.name != "self":
            parts.append(format_parameter(parameter))
    return f"({', '.join(parts)})"


def format_fields(record_class, has_defaults=False):
    """Return `name: type` for each field of `record_class`; with `has_defaults`, as a .kiln file stores them."""
    hints = typing.get_type_hints(record_class)
    return [
        f"{get_wire_name(field)}: {format_type(hints[field.name], has_defaults)}"
        + (f" = {format_value(field.default)}" if has_defaults and field.default is not dataclasses.MISSING else "")
        for field in dataclasses.fields(record_class)
        if field.compare or not has_defaults
    ]


def format_type(hint, has_defaults=False):
    """Return the JSON structure of a value of type `hint`; with `has_defaults`, as a .kiln file stores it."""
    origin = typing.get_origin(hint) or hint
    if origin is typing.Literal:
        return "|".join(map(repr, typing.get_args(hint)))
    if origin in _PLAIN_TYPES:
        return _PLAIN_TYPES[origin]
    arguments = ["..." if x is ... else format_type(x, has_defaults) for x in typing.get_args(hint)]
    if origin in (UnionType, typing.Union):
        return "|".join(dict.fromkeys(arguments))
    if origin is dict:
        return f"{{NAME: {arguments[1]}}}"
    if arguments:
        return f"[{', '.join(arguments)}]"
    if issubclass(hint, Op) and hint.__subclasses__():
        return "operation"
    return f"{{{', '.join(format_fields(hint, has_defaults))}}}"
