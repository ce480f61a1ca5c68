"""The standard's operator schemas: inputs, attributes, and the function body of an operator that has one."""

import functools
from collections.abc import Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from graphkiln.errors import GraphkilnError
from graphkiln.frontends.onnx.parsed_graph import ParsedNode
from graphkiln.ir import Value


class Schema:
    """The schema of one operator in `opset`."""

    def __init__(self, schema: Any, opset: int) -> None:
        self._schema, self._opset = schema, opset
        attributes = schema.attributes
        self._attribute_types = {name: int(attribute.type) for name, attribute in attributes.items()}
        self._required_attributes = {name for name, attribute in attributes.items() if attribute.required}
        self._optional_inputs = [x.option == defs.OpSchema.FormalParameterOption.Optional for x in schema.inputs]
        self._input_counts = range(schema.min_input, schema.max_input + 1)
        self.has_function: bool = schema.has_function or schema.has_context_dependent_function

    def validate_node(self, node: ParsedNode, inputs: Sequence[object], attributes: dict[str, AttributeProto]) -> None:
        """Raise GraphkilnError if the `inputs` or `attributes` of `node` contradict the schema."""
        if len(inputs) not in self._input_counts:
            raise GraphkilnError(f"{node.op_type} of opset {self._opset} cannot have {len(inputs)} inputs")
        for index, x in enumerate(inputs):
            if x is None and not self._optional_inputs[min(index, len(self._optional_inputs) - 1)]:
                raise GraphkilnError(f"required input {index} of {node.op_type} is missing")
        for name, attribute in attributes.items():
            if name not in self._attribute_types:
                raise GraphkilnError(f"{node.op_type} of opset {self._opset} has no attribute {name!r}")
            if attribute.type != (expected := self._attribute_types[name]):
                expected_name, actual_name = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
                raise GraphkilnError(f"attribute {name!r} must be of type {expected_name}, got {actual_name}")
        for name in self._required_attributes - attributes.keys():
            raise GraphkilnError(f"required attribute {name!r} is missing")

    def build_function(self, node: NodeProto, inputs: Sequence[object]) -> FunctionProto:
        """Return the function body for `node` and its `inputs`, including the attribute defaults."""
        schema = self._schema
        is_context_free, dependent_versions = schema.has_function, schema.context_dependent_function_opset_versions
        versions = schema.function_opset_versions if is_context_free else dependent_versions
        version = max((version for version in versions if version <= self._opset), default=min(versions))
        if is_context_free:
            encoded = schema.get_function_with_opset_version(version)
        else:
            types = [_build_type_proto(x).SerializeToString() for x in inputs]
            get_function = schema.get_context_dependent_function_with_opset_version
            try:
                encoded = get_function(version, node.SerializeToString(), types)
            except (InferenceError, ValidationError, defs.SchemaError, RuntimeError) as error:  # onnx has no base error
                raise GraphkilnError(f"cannot build the function body of {node.op_type}: {error}") from None
        if not encoded:
            raise GraphkilnError(f"{node.op_type} has no function body in opset {self._opset} for inputs {inputs}")
        function: FunctionProto = FunctionProto.FromString(encoded)
        function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
        return function


def _build_type_proto(x: object) -> TypeProto:
    if not isinstance(x, Value):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> Schema | None:
    """Return the schema of operator `name` in version `opset` of `domain`, or None if there is none."""
    try:
        return Schema(defs.get_schema(name, opset, domain), opset)
    except (defs.SchemaError, TypeError):
        return None
