"""Reading of FlatBuffers tables, from a schema description or through generated accessors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from graphkiln.ir import Array

#: A decoded table. Its scalar vectors are arrays that share the file's memory.
Record: TypeAlias = dict[str, Any]

SCALAR_TYPES = {
    "b1": number_types.BoolFlags,
    "i1": number_types.Int8Flags,
    "u1": number_types.Uint8Flags,
    "i4": number_types.Int32Flags,
    "u4": number_types.Uint32Flags,
    "i8": number_types.Int64Flags,
    "u8": number_types.Uint64Flags,
    "f4": number_types.Float32Flags,
    "f8": number_types.Float64Flags,
}
_OFFSET_BYTES = 4


class Field(NamedTuple):
    slot: int
    name: str
    type_name: str
    is_vector: bool
    default: float


class Schema:
    """The field layouts of a set of tables.

    Each entry of `tables` lists the fields in slot order, as ``name:type`` or ``name:type=default``, with ``_`` for a
    skipped slot. A type is a key of `SCALAR_TYPES`, ``str``, ``union`` or a table name; brackets make it a vector.
    A union follows its type tag, the field ``kind``, which `union_tables` maps to a table name.
    """

    def __init__(self, tables: Mapping[str, str], union_tables: Mapping[int, str] | None = None) -> None:
        self._fields = {name: list(_parse_fields(layout)) for name, layout in tables.items()}
        self._union_tables = union_tables or {}

    def get_fields(self, table_name: str) -> list[Field]:
        """Return the fields of the table `table_name`, or an empty list if the schema omits that table."""
        return self._fields.get(table_name, [])

    def decode_table(self, content: bytes, offset: int, table_name: str) -> Record:
        """Decode the `table_name` table at byte `offset` of `content`, including its nested tables."""
        table = Table(content, offset)
        record: Record = {}
        for field in self.get_fields(table_name):
            if field.type_name == "union":
                field = field._replace(type_name=self._union_tables.get(record["kind"], ""))
            record[field.name] = self._decode_field(table, field)
        return record

    def _decode_field(self, table: Table, field: Field) -> Any:
        content, type_name = table.Bytes, field.type_name
        offset, flags = table.Offset(4 + 2 * field.slot), SCALAR_TYPES.get(type_name)
        if field.is_vector and flags:
            return table.GetVectorAsNumpy(flags, offset) if offset else np.empty(0, type_name)
        if field.is_vector:
            start, count = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
            if (stop := start + count * _OFFSET_BYTES) > len(content):
                raise ValueError(f"vector {field.name!r} ends at byte {stop}, past the file size {len(content)}")
            return [self.decode_table(content, table.Indirect(n), type_name) for n in range(start, stop, _OFFSET_BYTES)]
        if flags:
            return table.Get(flags, table.Pos + offset) if offset else flags.py_type(field.default)
        if type_name == "str":
            return decode_string(table.String(table.Pos + offset)) if offset else ""
        return self.decode_table(content, table.Indirect(table.Pos + offset), type_name) if offset else None


def _parse_fields(layout: str) -> Iterator[Field]:
    for slot, declaration in enumerate(layout.split()):
        if declaration != "_":
            name, type_name, *default = declaration.replace("=", ":").split(":")
            yield Field(slot, name, type_name.strip("[]"), type_name.startswith("["), float(*default))


def read_vector(accessor: Callable[[], Any]) -> Array:
    """Return the array of the ``...AsNumpy`` method `accessor`, which itself returns 0 for an omitted vector."""
    vector = accessor()
    return vector if isinstance(vector, np.ndarray) else np.empty(0, np.uint8)


def get_vector_element(table: Any, field: str, index: int) -> Any:
    """Return element `index` of the vector `field` of `table`, with the bounds check that its accessor lacks."""
    if not 0 <= index < (length := getattr(table, f"{field}Length")()):
        raise IndexError(f"index {index} is out of range for {length} {field.lower()}")
    return getattr(table, field)(index)


def decode_string(raw: bytes | None) -> str:
    """Decode the optional string field `raw`, replacing invalid UTF-8."""
    return (raw or b"").decode(errors="replace")
