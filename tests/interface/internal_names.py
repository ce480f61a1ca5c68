"""Listings of the names that reflection derives from Python identifiers and that files, dumps or lookups use."""

import importlib
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
from interface.formatting import format_fields, format_parameter

import graphkiln
from graphkiln import ir
from graphkiln.codegen.vector_math import FUNCTIONS
from graphkiln.frontends.mindspore import registry as mindspore_registry
from graphkiln.frontends.onnx import registry as onnx_registry
from graphkiln.frontends.tflite import registry as tflite_registry
from graphkiln.ir import scalars
from graphkiln.passes import PASSES
from graphkiln.serialization import schema

#: The MindSpore attributes that go to required parameters which are annotated like inputs.
_MINDSPORE_OPERAND_ATTRIBUTES = {
    "constant_value", "coordinate_transformation_mode", "diagonal", "format", "indexing", "interpolation_mode",
    "max_norm", "momentum", "output_num", "output_size", "output_type", "pad_mode", "padding_idx", "padding_mode",
    "reduction", "rounding_mode", "scales", "value",
}  # fmt: skip


def import_compiler_modules():
    """Import every module that can register an operator or define a subclass of `Op`."""
    for module in pkgutil.walk_packages(graphkiln.__path__, "graphkiln."):
        if module.name not in ("graphkiln.__main__", "graphkiln.ray_data"):
            importlib.import_module(module.name)


def list_kiln_format():
    yield f"version {schema.FORMAT_VERSION}"
    yield f"types: {' '.join(sorted(schema.DTYPES))}"
    yield f"size functions: {' '.join(sorted(ir.dims.FUNCTIONS))}"
    yield f"elementwise names: {' '.join(sorted(scalars.TABLE))}"
    yield f"input({', '.join(format_fields(ir.Input, has_defaults=True))})"
    for name, (op_class, min_operands, max_operands) in sorted(schema.OP_SCHEMAS.items()):
        yield f"{name}[{min_operands}..{max_operands}]({', '.join(format_fields(op_class, has_defaults=True))})"


def list_op_kinds():
    """Yield `Op.kind` of each concrete operation, followed by its name in .kiln files if it has one."""
    import_compiler_modules()
    op_classes = [ir.Op]
    for op_class in op_classes:
        op_classes += (x for x in op_class.__subclasses__() if x.__module__.startswith("graphkiln."))
    lines = set()
    for op_class in op_classes:
        kiln_name = schema.OP_NAMES.get(op_class)
        is_concrete = kiln_name or op_class is ir.Loop or set(op_class.__subclasses__()).isdisjoint(op_classes)
        if is_concrete and not issubclass(op_class, ir.Elementwise):  # whose kind is its `name` attribute
            lines.add(object.__new__(op_class).kind + (f" (.kiln: {kiln_name})" if kiln_name else ""))
    yield from sorted(lines)


def _format_operator(name, parameters):
    """Format the operator `name` with its `parameters`, omitting the name of a variadic one, which binds nothing."""
    parts = ("**" if x.kind is x.VAR_KEYWORD else format_parameter(x) for x in parameters if x.name != "node")
    return f"{name}({', '.join(sorted(parts))})"


def _get_parameters(operator):
    return inspect.signature(operator.function).parameters.values()


def list_onnx_attributes():
    """Yield the attributes of each ONNX operator, including positional parameters that some schema version names."""
    import_compiler_modules()
    schema_attributes = defaultdict(set)
    for definition in onnx.defs.get_all_schemas_with_history():
        schema_attributes[definition.domain, definition.name] |= {
            name.lower().replace("_", "") for name in definition.attributes
        }
    for (domain, name), versions in sorted(onnx_registry.OPERATORS.versions.items()):
        for operator in reversed(versions):
            attributes = [
                x
                for x in _get_parameters(operator)
                if x.kind >= x.KEYWORD_ONLY or x.name.replace("_", "") in schema_attributes[domain, name]
            ]
            yield _format_operator(f"{domain}.{name}-{operator.since}".lstrip("."), attributes)


def list_tflite_options():
    import_compiler_modules()
    for (domain, name), (operator,) in sorted(tflite_registry.OPERATORS.versions.items(), key=lambda x: x[0][::-1]):
        options = [x for x in _get_parameters(operator) if x.kind is x.KEYWORD_ONLY]
        yield _format_operator(f"{domain} {name}".lstrip(), options)


def _is_mindspore_attribute(parameter):
    """Return whether `parameter` can receive an attribute. The name of one that only receives inputs is private."""
    if parameter.kind is parameter.VAR_POSITIONAL:
        return False
    is_operand = parameter.annotation in (ir.Value, Any, Sequence[Any]) and parameter.default is parameter.empty
    return not is_operand or parameter.name in _MINDSPORE_OPERAND_ATTRIBUTES


def list_mindspore_attributes():
    import_compiler_modules()
    formats = defaultdict(list)
    for (format_name, name), (operator,) in sorted(mindspore_registry.OPERATORS.versions.items()):
        attributes = filter(_is_mindspore_attribute, _get_parameters(operator))
        formats[_format_operator(name, attributes)].append(format_name)
    for line, format_names in sorted(formats.items()):
        yield f"{line} {' '.join(format_names)}"


def list_passes():
    """Yield each pass in the order of execution, with the names of its rules."""
    for optimizer_pass in PASSES:
        yield f"{optimizer_pass.name}: {' '.join(rule.name for rule in optimizer_pass.rules)}"


def list_vectorized_functions():
    """Yield the operations that have a vector implementation. Any other is computed by a scalar call to libm."""
    yield from sorted(FUNCTIONS)
