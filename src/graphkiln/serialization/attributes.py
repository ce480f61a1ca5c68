"""The JSON encoding of operation attributes. Decoding checks each value against the annotation of its field.

A dimension is an integer, the name of a symbol, ``{"sum": [[coefficient, *factors], ...]}`` or ``{function: [a, b]}``.
"""

import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any

import numpy as np

from graphkiln.ir import Array, Dim, Op, Symbol, dims
from graphkiln.ir.value import get_wire_name
from graphkiln.serialization.schema import DTYPES, OP_NAMES, OP_SCHEMAS, Record, reject_unknown_keys

_NON_FINITE_FLOATS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


@functools.cache
def _get_attribute_fields(record_class: Any) -> dict[str, tuple[str, Any]]:
    """Map the wire name of each field of `record_class` that affects results to its Python name and annotation."""
    hints = typing.get_type_hints(record_class)
    return {get_wire_name(x): (x.name, hints[x.name]) for x in dataclasses.fields(record_class) if x.compare}


class AttributeEncoder:
    """An encoder for one file, in which each symbol gets a unique name. `add_tensor` stores and encodes an array."""

    def __init__(self, add_tensor: Callable[[Array], Record]) -> None:
        self._add_tensor = add_tensor
        self._symbol_names: dict[Symbol, str] = {}
        self._used_names: set[str] = set()

    def encode_value(self, value: Any) -> Any:
        """Return the JSON form of the attribute `value`."""
        match value:
            case None | bool() | str():
                return value
            case np.bool_():
                return bool(value)
            case Integral():
                return int(value)
            case Real():
                return float(value) if math.isfinite(value) else str(float(value))
            case Symbol():
                return self._get_symbol_name(value)
            case dims.Call():
                return {value.function: self.encode_value(value.arguments)}
            case dims.Polynomial():
                return {"sum": [self.encode_value((coefficient, *monomial)) for monomial, coefficient in value.terms]}
            case np.dtype():
                return value.name
            case np.ndarray():
                return self._add_tensor(value)
            case tuple():
                return list(map(self.encode_value, value))
            case Op():
                return {"op": OP_NAMES[type(value)], "attributes": self.encode_fields(value)}
        return self.encode_fields(value)

    def encode_fields(self, instance: Any) -> Record:
        """Return the JSON form of the fields of the dataclass `instance`."""
        fields = _get_attribute_fields(instance.__class__)
        return {key: self.encode_value(getattr(instance, name)) for key, (name, _) in fields.items()}

    def _get_symbol_name(self, symbol: Symbol) -> str:
        if symbol not in self._symbol_names:
            name = symbol.name
            while name in self._used_names:
                name += f"_{len(self._used_names)}"
            self._symbol_names[symbol] = name
            self._used_names.add(name)
        return self._symbol_names[symbol]


@dataclasses.dataclass(frozen=True)
class AttributeDecoder:
    """A decoder for one graph. Invalid data raises `ValueError`, `TypeError` or `KeyError`."""

    named_dims: Mapping[str, Dim]
    read_tensor: Callable[[Any], Array]

    def decode_value(self, hint: Any, data: Any, name: str) -> Any:
        """Return the value of the type `hint` that the JSON `data` encodes for the attribute `name`."""
        origin, hints = typing.get_origin(hint) or hint, typing.get_args(hint)
        if isinstance(data, dict) and "op" in data and issubclass(op_class := OP_SCHEMAS[data["op"]].op_class, hint):
            return self.decode_fields(op_class, data["attributes"])
        if origin in (UnionType, typing.Union):
            if data is None and NoneType in hints:
                return None
            return self.decode_dim(data) if dims.Polynomial in hints else self.decode_value(hints[0], data, name)
        if origin is tuple and isinstance(data, list):
            hints = hints[:1] * len(data) if hints[-1] is ... else hints
            return tuple(self.decode_value(*pair, name) for pair in zip(hints, data, strict=True))
        if dataclasses.is_dataclass(origin):
            return self.decode_fields(origin, data)
        if origin is np.dtype:
            return DTYPES[data]
        if origin is np.ndarray:
            return self.read_tensor(data)
        if origin is int:
            return decode_integer(data, name)
        if origin is float:
            return data if type(data) in (int, float) else _NON_FINITE_FLOATS[data]
        if type(data) is origin:
            return data
        raise TypeError(f"attribute {name!r} must have type {getattr(origin, '__name__', origin)}, got {data!r}")

    def decode_fields(self, record_class: Any, data: Record) -> Any:
        """Return the instance of the dataclass `record_class` whose fields `data` encodes."""
        fields = _get_attribute_fields(record_class)
        reject_unknown_keys(data, *fields)
        return record_class(**{fields[key][0]: self.decode_value(fields[key][1], data[key], key) for key in data})

    def decode_dim(self, data: Any) -> Dim:
        """Return the dimension that `data` encodes. Raise `KeyError` for a name that is not in `named_dims`."""
        if isinstance(data, str):
            return self.named_dims[data]
        if not isinstance(data, dict):
            return decode_integer(data, "a static dimension")
        ((function, arguments),) = data.items()
        if function != "sum":
            return dims.FUNCTIONS[function](*map(self.decode_dim, arguments))
        return dims.sum_dims([dims.product(map(self.decode_dim, term)) for term in arguments])


def decode_integer(data: Any, name: str) -> int:
    if type(data) is not int or not -(2**63) <= data < 2**63:
        raise ValueError(f"{name} must be a 64-bit integer, got {data!r}")
    return data


def decode_string(data: Any, name: str) -> str:
    if not isinstance(data, str):
        raise TypeError(f"{name} must be a string, got {data!r}")
    return data.encode().decode()  # rejects unpaired surrogates, which JSON can represent


def find_symbol_names(data: Any) -> set[str]:
    """Return the names of the symbols in `data`, an encoded dimension or a list of them."""
    if isinstance(data, dict | list):
        return set().union(*map(find_symbol_names, data.values() if isinstance(data, dict) else data))
    return {data} if isinstance(data, str) else set()
