"""Parsing of a MindIR file: the model message, tensors, attributes and declared result types."""

import math

import numpy as np
from google.protobuf.message import DecodeError

from graphkiln import limits
from graphkiln.errors import GraphkilnError
from graphkiln.frontends.common.external_data import ExternalData
from graphkiln.frontends.common.interface import ModelFile
from graphkiln.frontends.mindspore.conversions import Item
from graphkiln.frontends.mindspore.mindir.schema import Message, Model
from graphkiln.ir import DType, Value, constant, dims, dtypes

_DTYPES: dict[int, str | DType] = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 16: dtypes.BFLOAT16, 17: "float64",
}  # fmt: skip
_UNSUPPORTED_TYPE_NAMES = {8: "string", 14: "complex64", 15: "complex128", 18: "qint4x2"}
_COMPRESSION_NAMES = dict(enumerate(("INDEXING", "SPARSE", "FSE", "BIT_PACKING", "FSE_INT", "FSE_INFER"), 1))
# The codes of `AttributeProto.AttributeType`.
_FLOAT, _STRING, _BOOL, _DOUBLE, _TENSORS = 1, 8, 9, 11, 19
_INTEGER_TYPES, _SEQUENCE_TYPES, _MONAD_TYPES = (2, 3, 4, 5, 6, 7, 12, 13), (20, 21), (23, 24)

#: The prefix of an `op_type` that refers to a primitive or a closure by name.
REFERENCE_PREFIX = b"REF::"
UNKNOWN_RANK_DIMS = (-2,)
#: The token that MindIR passes between nodes to order their side effects.
MONAD = object()


def parse_model(file: ModelFile) -> Message:
    """Decode the model message in `file`, and reject corrupt files and unsupported releases."""
    try:
        model = Model.FromString(file.content)
    except DecodeError:
        model = Model()
    name, callees = file.display_name, [node.op_type for node in model.graph.nodes if node.op_type != b"Constant"]
    if model.release.startswith((b"0.", b"1.")) and not all(callee.startswith(REFERENCE_PREFIX) for callee in callees):
        raise GraphkilnError(f"{name} has MindSpore release {decode_string(model.release)!r}, expected 2.0 or later")
    if not model.graph.outputs or (callees and not model.primitives):
        raise GraphkilnError(f"{name} is a truncated or corrupt MindIR file: graph.outputs or primitives is empty")
    if model.HasField("little_endian") and not model.little_endian:
        raise GraphkilnError(f"{name} has little_endian=false: big-endian files are not supported")
    return model


def decode_string(raw: bytes) -> str:
    """Decode the string field `raw`, replacing invalid UTF-8."""
    return raw.decode(errors="replace")


def parse_dtype(data_type: int) -> DType:
    """Convert the `TensorProto.DataType` code `data_type` to a dtype."""
    if data_type not in _DTYPES:
        raise GraphkilnError(f"tensor data_type {_UNSUPPORTED_TYPE_NAMES.get(data_type, data_type)} is not supported")
    return np.dtype(_DTYPES[data_type])


def read_tensor(tensor: Message, external_data: ExternalData) -> Value:
    """Return the message `tensor` as a constant, with data from the model file or from `external_data`."""
    if compression := tensor.compression:
        raise GraphkilnError(f"weight compression {_COMPRESSION_NAMES.get(compression, compression)} is not supported")
    if tensor.quantization:
        raise GraphkilnError(f"quantized tensor {decode_string(tensor.name)!r} is supported only in .ms, not in MindIR")
    dtype, shape, data = parse_dtype(tensor.data_type), tuple(tensor.dims), tensor.data
    limits.check_tensor_size("a constant", dtype, shape)
    if tensor.HasField("external"):
        external = tensor.external
        data = external_data.read_bytes(decode_string(external.location), external.offset, external.length)
    if not all(0 <= size <= dims.MAX_SIZE for size in shape) or len(data) != math.prod(shape) * dtype.itemsize:
        raise GraphkilnError(f"corrupt tensor data: {len(data)} bytes do not match {dtype}{dims.format_shape(shape)}")
    return constant(np.frombuffer(data, dtype).reshape(shape))


def read_attributes(primitive: Message, external_data: ExternalData) -> dict[str, Item]:
    """Return the decoded attributes of `primitive` by name, reading external tensors from `external_data`."""
    return {decode_string(entry.name): read_attribute(entry, external_data) for entry in primitive.attributes}


def read_attribute(attribute: Message, external_data: ExternalData) -> Item:
    """Return the value of `attribute`, reading an external tensor from `external_data`.

    The result is None if no operator importer reads the attribute's type. A tuple element stores its value in a
    repeated field, and a scalar attribute in a singular one.
    """
    kind = attribute.type
    if kind in _SEQUENCE_TYPES:
        return tuple(read_attribute(element, external_data) for element in attribute.values)
    if kind == _TENSORS and attribute.tensors:
        tensor = attribute.tensors[0]
        is_dtype = not (tensor.dims or tensor.data or tensor.HasField("external"))
        return parse_dtype(tensor.data_type) if is_dtype else read_tensor(tensor, external_data)
    if kind in _INTEGER_TYPES or kind == _BOOL:
        value = next(iter(attribute.ints), attribute.i)
        return bool(value) if kind == _BOOL else value
    if kind in (_FLOAT, _DOUBLE):
        return next(iter([*attribute.floats, *attribute.doubles]), attribute.f if kind == _FLOAT else attribute.d)
    if kind == _STRING:
        return decode_string(next(iter(attribute.strings), attribute.s))
    return MONAD if kind in _MONAD_TYPES else None


def list_declared_results(node: Message) -> list[Message | None]:
    """Return the tensor message with the dtype and shape of each result of `node`, or None for a non-tensor."""
    for attribute in node.attributes:
        if attribute.name == b"shape":
            results = attribute.values if attribute.type in _SEQUENCE_TYPES else [attribute]
            return [x.tensors[0] if x.type == _TENSORS and x.tensors else None for x in results]
    return []
