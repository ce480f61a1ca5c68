"""The subset of the MindIR schema that the importer reads, following MindSpore's ``mind_ir.proto``."""

from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any

#: Each field is ``number:name:type``, with ``*`` if it is repeated. Strings are bytes, so invalid UTF-8 parses.
_MESSAGES = {
    "Model": "1:version:bytes 2:producer:bytes 5:release:bytes 7:graph:Graph 8:functions:Graph* "
    "10:little_endian:bool 12:primitives:Primitive*",
    "Graph": "1:nodes:Node* 2:name:bytes 3:parameters:Tensor* 5:inputs:ValueInfo* 6:outputs:ValueInfo*",
    "ValueInfo": "1:name:bytes 2:tensors:Tensor*",
    "Node": "1:inputs:bytes* 2:outputs:bytes* 4:op_type:bytes 5:attributes:Attribute* 7:scope:bytes",
    "Primitive": "1:name:bytes 2:op_type:bytes 3:attributes:Attribute*",
    "Attribute": "1:name:bytes 2:f:float 3:i:int64 4:d:double 5:s:bytes 8:floats:float* 9:doubles:double* "
    "10:ints:int64* 11:strings:bytes* 12:tensors:Tensor* 16:type:int32 17:values:Attribute*",
    "Tensor": "1:dims:int64* 2:data_type:int32 7:name:bytes 9:data:bytes 12:external:ExternalData "
    "16:compression:int32 17:quantization:Ignored*",
    "ExternalData": "1:location:bytes 2:offset:int64 3:length:int64",
    "Ignored": "",
}


def _build_model_class() -> Any:
    """Return the protobuf class of the "Model" message, built from `_MESSAGES`."""
    file, field_type = descriptor_pb2.FileDescriptorProto(name="mindir"), descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, type_name in (declaration.split(":") for declaration in fields.split()):
            field = message.field.add(name=name, number=int(number))
            field.label = field_type.LABEL_REPEATED if type_name.endswith("*") else field_type.LABEL_OPTIONAL
            if (type_name := type_name.removesuffix("*")) in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


Model = _build_model_class()
