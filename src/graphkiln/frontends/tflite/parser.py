"""The TFLite flatbuffer parser. It parses subgraphs on demand and copies no weights."""

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.flatbuffer_tables import decode_string, get_vector_element, read_vector
from graphkiln.frontends.common.interface import ModelFile
from graphkiln.frontends.common.nodes import INVALID_DATA_ERRORS
from graphkiln.frontends.tflite.tensors import EXTENSION_SCHEMA, Tensor, TensorReader
from graphkiln.ir import Array

_SCHEMA_VERSION = 3
#: The tensor index of an omitted optional input.
OMITTED_INPUT = -1


def _get_enum_names(enum_class: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum_class).items() if not name.startswith("_")}


BUILTIN_NAMES = _get_enum_names(tflite.BuiltinOperator)
_OPTIONS_NAMES, _OPTIONS2_NAMES = _get_enum_names(tflite.BuiltinOptions), _get_enum_names(tflite.BuiltinOptions2)


@dataclass(frozen=True)
class ParsedNode:
    #: The builtin operator's name in the schema, or the custom code.
    op_type: str
    is_custom: bool
    #: The name of the first output, because TFLite nodes are unnamed.
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    #: The builtin options by their schema names. A custom operator has only the bytes ``custom_options``.
    options: Mapping[str, Any]
    #: Tensors without data that hold the quantization parameters of the operator's internal values.
    intermediates: tuple[int, ...]

    @property
    def callees(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    nodes: tuple[ParsedNode, ...]


@dataclass(frozen=True)
class Signature:
    """A `SignatureDef`: an entry subgraph, and the tensor index for each input and output name."""

    subgraph_index: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


class Model:
    """A TFLite file, with its signatures and a cache of its parsed subgraphs."""

    def __init__(self, file: ModelFile) -> None:
        self._file, self._bytes = file, np.frombuffer(file.content, np.uint8)
        self._subgraphs: dict[int, Subgraph] = {}
        self.external_data = ExternalData(file.path)
        with self._wrap_parse_errors():
            self._root = root = tflite.Model.GetRootAs(file.content)
            if (version := root.Version()) != _SCHEMA_VERSION:
                raise GraphkilnError(f"{file.display_name} has TFLite schema {version}, expected {_SCHEMA_VERSION}")
            external = EXTENSION_SCHEMA.decode_table(file.content, root._tab.Pos, "Model")
            self._external_groups = external["groups"]
            self._external_buffers = {buffer["id"]: buffer for buffer in external["buffers"]}
            self._opcodes = [_parse_opcode(root.OperatorCodes(n)) for n in range(root.OperatorCodesLength())]
            tables = map(root.SignatureDefs, range(root.SignatureDefsLength()))
            self.signatures = {decode_string(table.SignatureKey()): _parse_signature(table) for table in tables}

    def get_subgraph(self, index: int) -> Subgraph:
        """Return the subgraph at `index`, parsing it on first use."""
        if index not in self._subgraphs:
            with self._wrap_parse_errors():
                self._subgraphs[index] = self._parse_subgraph(index)
        return self._subgraphs[index]

    @contextmanager
    def _wrap_parse_errors(self) -> Iterator[None]:
        """Report a failed read as a corrupt model. The generated accessors do not check offsets themselves."""
        try:
            yield
        except (*INVALID_DATA_ERRORS, struct.error) as error:
            message = f"{self._file.display_name} is a truncated or corrupt TFLite model: {error}"
            raise GraphkilnError(message) from error

    def _parse_subgraph(self, index: int) -> Subgraph:
        graph = get_vector_element(self._root, "Subgraphs", index)
        tensors = tuple(map(TensorReader(graph, self._read_buffer).read_tensor, range(graph.TensorsLength())))

        def read_indices(accessor: Any, min_index: int = 0) -> tuple[int, ...]:
            indices = read_vector(accessor)
            if indices.size and not min_index <= indices.min() <= indices.max() < len(tensors):
                raise IndexError(f"tensor indices {indices} are out of range for {len(tensors)} tensors")
            return tuple(indices.tolist())

        nodes = []
        for table in map(graph.Operators, range(graph.OperatorsLength())):
            op_type, is_custom = self._opcodes[table.OpcodeIndex()]
            inputs, outputs = read_indices(table.InputsAsNumpy, OMITTED_INPUT), read_indices(table.OutputsAsNumpy)
            options = {"custom_options": self._read_custom_options(table)} if is_custom else _parse_options(table)
            name = tensors[outputs[0]].name if outputs else op_type
            intermediates = read_indices(table.IntermediatesAsNumpy, OMITTED_INPUT)
            nodes.append(ParsedNode(op_type, is_custom, name, inputs, outputs, options, intermediates))
        return Subgraph(tensors, read_indices(graph.InputsAsNumpy), read_indices(graph.OutputsAsNumpy), tuple(nodes))

    def _read_buffer(self, tensor: Any) -> Array:
        """Return the bytes of the table `tensor`, from the model file or from an external file."""
        if buffer_id := EXTENSION_SCHEMA.decode_table(self._file.content, tensor._tab.Pos, "Tensor")["external_buffer"]:
            buffer = self._external_buffers[buffer_id]
            if buffer["packing"]:
                raise GraphkilnError(f"external buffer packing={buffer['packing']!r} is not supported")
            location = self._external_groups[buffer["group"]]["name"]
            return np.frombuffer(self.external_data.read_bytes(location, buffer["offset"], buffer["length"]), np.uint8)
        if (index := tensor.Buffer()) == 0:  # buffer 0 is empty by convention, and a file may omit it
            return self._bytes[:0]
        table = get_vector_element(self._root, "Buffers", index)
        return self._read_bytes(table.DataAsNumpy, table.Offset(), table.Size())

    def _read_custom_options(self, table: Any) -> bytes:
        offset, size = table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
        return self._read_bytes(table.CustomOptionsAsNumpy, offset, size).tobytes()

    def _read_bytes(self, inline_accessor: Any, offset: int, size: int) -> Array:
        """Return `size` bytes at the file `offset`, or the vector of `inline_accessor` if `offset` is at most 1.

        A flatbuffer is limited to 2 GiB, so larger models append their data after it.
        """
        if offset <= 1:
            return read_vector(inline_accessor)
        if offset + size > self._bytes.size:
            raise IndexError(f"a buffer with offset={offset} and size={size} exceeds the file size {self._bytes.size}")
        return self._bytes[offset : offset + size]


def _parse_opcode(table: Any) -> tuple[str, bool]:
    """Return the operator name in the `OperatorCode` `table`, and whether it is a custom code."""
    code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
    if code == tflite.BuiltinOperator.CUSTOM:
        return decode_string(table.CustomCode()), True
    return BUILTIN_NAMES.get(code, f"builtin code {code}"), False


def _parse_signature(table: Any) -> Signature:
    maps = map(table.Inputs, range(table.InputsLength())), map(table.Outputs, range(table.OutputsLength()))
    inputs, outputs = ({decode_string(entry.Name()): entry.TensorIndex() for entry in entries} for entries in maps)
    return Signature(table.SubgraphIndex(), inputs, outputs)


def _parse_options(operator: Any) -> dict[str, Any]:
    """Return the builtin options of the table `operator` by their schema names."""
    class_name, table = _OPTIONS_NAMES.get(operator.BuiltinOptionsType()), operator.BuiltinOptions()
    if table is None:
        class_name, table = _OPTIONS2_NAMES.get(operator.BuiltinOptions2Type()), operator.BuiltinOptions2()
    if table is None or class_name is None or class_name == "NONE":
        return {}
    options = getattr(tflite, class_name)()
    options.Init(table.Bytes, table.Pos)
    accessors = {name: getattr(options, method) for name, method in _get_accessor_names(class_name).items()}
    return {name: read_vector(x) if x.__name__.endswith("AsNumpy") else x() for name, x in accessors.items()}


@functools.cache
def _get_accessor_names(class_name: str) -> dict[str, str]:
    """Map each field of the generated class `class_name` to the method that reads the entire field."""
    members = vars(getattr(tflite, class_name)).items()
    methods = (name for name, method in members if callable(method) and method.__code__.co_argcount == 1)
    accessors = (name for name in methods if not name.endswith(("Length", "IsNone")))
    return {re.sub("(?<=.)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower(): name for name in accessors}
